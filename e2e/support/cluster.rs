//! The cluster as a whole, reached through `e2e/cluster`.
//!
//! Writes go through kubectl, as a user's do. Reads go through one `kubectl proxy`, which makes polling cheap.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

use super::{items, wait_until};

/// The checkout.
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Where `e2e/deploy` installs the chart.
pub const OPERATOR_NAMESPACE: &str = "muster-system";
/// The operator's name in the audit log.
pub const OPERATOR_USER: &str = "system:serviceaccount:muster-system:muster";
/// Enough that tests which run side by side never wait for each other's devices.
pub const GPUS_PER_NODE: u32 = 32;

struct Connection {
    folder: PathBuf,
    socket: PathBuf,
    /// It ends when its standard input closes, which is when this process does.
    _proxy: Child,
}

static CONNECTION: LazyLock<Result<Connection, String>> = LazyLock::new(|| {
    let folder = script("cluster", &["folder"], "")?.trim().into();
    script("cluster", &["advertise", "all", &format!("nvidia.com/gpu={GPUS_PER_NODE}")], "")?;
    let socket = std::env::temp_dir().join(format!("muster-e2e-{}.socket", std::process::id()));
    let mut proxy = command("cluster");
    proxy.arg("proxy").arg(&socket).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    let proxy = proxy.spawn().map_err(|error| error.to_string())?;
    wait_until("kubectl proxy", || UnixStream::connect(&socket).is_ok());
    Ok(Connection { folder, socket, _proxy: proxy })
});

fn connection() -> &'static Connection {
    CONNECTION
        .as_ref()
        .unwrap_or_else(|error| panic!("these tests need a cluster (docs/testing.md): {error}"))
}

fn command(script: &str) -> Command {
    Command::new(Path::new(ROOT).join("e2e").join(script))
}

/// Runs a script of `e2e/`, and gives its output or its complaint.
pub fn script(name: &str, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut command = command(name);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // A script that fails before it reads says why on stderr.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(lossy(&output.stdout)) } else { Err(lossy(&output.stderr)) }
}

/// Runs a verb of `e2e/cluster`, such as `["freeze", "node1"]` or `["exec", "helm", "list"]`.
#[track_caller]
pub fn run(arguments: &[&str]) -> String {
    match script("cluster", arguments, "") {
        Ok(output) => output,
        Err(complaint) => panic!("e2e/cluster {arguments:?}: {complaint}"),
    }
}

/// The folder that the nodes share with this machine.
pub fn folder() -> &'static Path {
    &connection().folder
}

/// The body of a GET, if it succeeds.
pub fn read(path: &str) -> Option<String> {
    let mut stream = UnixStream::connect(&connection().socket).ok()?;
    // HTTP/1.0 has no chunks: the body is all that follows the header.
    write!(stream, "GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").ok()?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response).ok()?;
    let response = String::from_utf8_lossy(&response);
    let (header, body) = response.split_once("\r\n\r\n")?;
    (header.split(' ').nth(1) == Some("200")).then(|| body.to_owned())
}

/// An object, or null if there is none to be had.
pub fn get(path: &str) -> Value {
    read(path).and_then(|body| serde_json::from_str(&body).ok()).unwrap_or_default()
}

/// A collection. It waits out an absent API server, so that an empty answer always means empty.
pub fn list(path: &str) -> Vec<Value> {
    super::wait_for(path, || {
        Some(get(path)).filter(Value::is_object).map(|list| items(&list["items"]).to_vec())
    })
}

/// The operator's pods.
pub fn operator_pods() -> Vec<Value> {
    list(&format!("/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods"))
}

/// Runs no operator, or several, and waits until that is so.
pub fn scale_operator(replicas: usize) {
    let kubectl = |arguments: &[&str]| run(&[&["kubectl", "-n", OPERATOR_NAMESPACE], arguments].concat());
    kubectl(&["scale", "deployment/muster", &format!("--replicas={replicas}")]);
    kubectl(&["rollout", "status", "deployment/muster", "--timeout=5m"]);
    wait_until("the operator's pods", || operator_pods().len() == replicas);
}

/// Replaces the operator with a new process.
pub fn restart_operator() {
    scale_operator(0);
    scale_operator(1);
}

/// Makes each node a TPU v6e node pool, with chips enough that only affinity keeps two slices apart.
pub fn simulate_tpu_pools() {
    run(&["advertise", "all", "google.com/tpu=32"]);
    let shape =
        ["cloud.google.com/gke-tpu-accelerator=tpu-v6e-slice", "cloud.google.com/gke-tpu-topology=2x4"];
    for node in list("/api/v1/nodes") {
        let node = super::name(&node);
        run(&["label", node, shape[0], shape[1], &format!("cloud.google.com/gke-nodepool=pool-{node}")]);
    }
}
