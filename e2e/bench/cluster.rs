//! The cluster under measurement.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::{Value, json};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const CONNECTIONS: usize = 32;

pub struct Cluster {
    pub client: kube::Client,
}

/// An object ready to post.
pub struct Post {
    path: String,
    body: Vec<u8>,
}

impl Post {
    pub fn new(namespace: &str, object: &Value) -> Self {
        let (version, kind) = (object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap());
        Self {
            path: collection(version, namespace, &format!("{}s", kind.to_lowercase())),
            body: object.to_string().into(),
        }
    }
}

fn collection(version: &str, namespace: &str, plural: &str) -> String {
    format!("/{}/{version}/namespaces/{namespace}/{plural}", if version == "v1" { "api" } else { "apis" })
}

/// Runs a program of the checkout, and gives its output.
pub fn run(program: &str, arguments: &[&str], input: &str) -> String {
    let mut command = Command::new(format!("{ROOT}/{program}"));
    let mut child = command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{program} {arguments:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn control(arguments: &[&str]) -> String {
    run("e2e/cluster", arguments, "")
}

/// How many of the operator's API writes so far have all these words, such as a namespace.
pub fn operator_writes(words: &[&str]) -> f64 {
    let writes = control(&["writes", "system:serviceaccount:muster-system:muster"]);
    writes.lines().filter(|write| words.iter().all(|word| write.contains(word))).count() as f64
}

pub fn training_job(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "muster.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": name}, "spec": spec})
}

/// What muster would make for these jobs.
pub fn rendered(jobs: &[Value]) -> Vec<Value> {
    let each = jobs.chunks(250).flat_map(|jobs| {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": jobs}).to_string();
        let mut list: Value =
            serde_json::from_str(&run("dist/bin/muster", &["render", "-f", "-", "-o", "json"], &list))
                .unwrap();
        std::mem::take(list["items"].as_array_mut().unwrap())
    });
    each.collect()
}

/// The baseline: an Indexed Job of such pods, and the headless Service by which they find each other.
pub fn indexed_job(name: &str, replicas: u32, mut pod: Value) -> [Value; 2] {
    pod["subdomain"] = json!(name);
    let service =
        json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"job-name": name}});
    let job = json!({"completionMode": "Indexed", "completions": replicas, "parallelism": replicas, "backoffLimit": 100, "template": {"spec": pod}});
    [
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service}),
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": job}),
    ]
}

pub async fn pause(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

/// Waits for a second in which the machine is four fifths idle, so that no round pays for the one before.
pub fn settle() {
    let idle = || {
        let uptime = std::fs::read_to_string("/proc/uptime").unwrap();
        uptime.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap()
    };
    let cores = std::thread::available_parallelism().unwrap().get() as f64;
    let is_quiet = |_| {
        let before = idle();
        std::thread::sleep(Duration::from_secs(1));
        idle() - before > 0.8 * cores
    };
    assert!((0..600).any(is_quiet), "the machine is busy with something else");
}

fn about(pid: u32, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

fn processes(program: &str) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").unwrap();
    let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(move |pid| {
        about(*pid, "cmdline").split('\0').next().unwrap().rsplit('/').next() == Some(program)
    })
}

/// A process of this cluster's control plane, whose network the benchmark is on.
pub fn component(program: &str) -> u32 {
    let network = |pid| std::fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    processes(program).find(|pid| network(*pid) == network(std::process::id())).unwrap()
}

impl Cluster {
    pub async fn connect() -> Self {
        control(&["controller-limits", "raised"]);
        // `e2e/cluster exec` has set KUBECONFIG; the user's own must never be picked up instead.
        assert!(
            std::env::var("KUBECONFIG").is_ok() && std::env::var("MUSTER_CLUSTER").is_ok(),
            "run `make bench`"
        );
        Self { client: kube::Client::try_default().await.unwrap() }
    }

    pub async fn send(&self, method: &str, path: &str, body: Vec<u8>) -> kube::Result<String> {
        let request =
            http::Request::builder().method(method).uri(path).header("content-type", "application/json");
        self.client.request_text(request.body(body).unwrap()).await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.send("GET", path, Vec::new())
            .await
            .map_or(Value::Null, |text| serde_json::from_str(&text).unwrap())
    }

    pub async fn post(&self, posts: Vec<Post>) {
        let each = async |post: Post| drop(self.send("POST", &post.path, post.body).await.unwrap());
        stream::iter(posts).for_each_concurrent(CONNECTIONS, each).await;
    }

    pub async fn namespace(&self) -> String {
        let name = format!("bench-{:06x}", fastrand::u32(..1 << 24));
        let namespace = json!({"metadata": {"name": name}}).to_string();
        self.send("POST", "/api/v1/namespaces", namespace.into()).await.unwrap();
        while self.get(&format!("/api/v1/namespaces/{name}/serviceaccounts/default")).await.is_null() {
            pause(0.1).await;
        }
        name
    }

    /// Removes jobs and pods that no node has, straight from etcd: the API server would take minutes.
    pub async fn wipe(&self, namespace: &str) {
        let kinds = ["muster.dev/trainingjobs", "jobs", "pods", "secrets"];
        let deletions = kinds.map(|kind| format!("del --prefix /registry/{kind}/{namespace}/\n")).concat();
        run(
            "e2e/cluster",
            &["exec", "etcdctl", "--command-timeout=1m", "txn"],
            &format!("\n{deletions}\n\n"),
        );
        self.clear(namespace).await;
    }

    pub async fn clear(&self, namespace: &str) {
        let kinds = [
            ("muster.dev/v1alpha1", "trainingjobs"),
            ("batch/v1", "jobs"),
            ("v1", "pods"),
            ("v1", "services"),
            ("v1", "secrets"),
        ];
        for (version, plural) in kinds.into_iter().chain([("discovery.k8s.io/v1", "endpointslices")]) {
            let path = collection(version, namespace, plural);
            while self.get(&format!("{path}?limit=1")).await["items"][0].is_object() {
                // The garbage collector is at the same objects, and may win.
                let _ = self
                    .send("DELETE", &format!("{path}?limit=500&propagationPolicy=Background"), Vec::new())
                    .await;
                pause(0.1).await;
            }
        }
    }

    /// The only operator's process.
    pub async fn operator(&self) -> u32 {
        let pods = self.get("/api/v1/namespaces/muster-system/pods").await;
        self.process(pods["items"][0]["metadata"]["name"].as_str().unwrap()).await
    }

    /// The process in one of the operator's pods, as this machine numbers it.
    pub async fn process(&self, pod: &str) -> u32 {
        let pod = self.get(&format!("/api/v1/namespaces/muster-system/pods/{pod}")).await;
        let uid = pod["metadata"]["uid"].as_str().unwrap();
        processes("muster").find(|pid| about(*pid, "cgroup").contains(uid)).unwrap()
    }

    pub async fn restart_operator(&self) {
        control(&["kubectl", "-n", "muster-system", "delete", "pods", "--all"]);
        control(&["kubectl", "-n", "muster-system", "rollout", "status", "deployment/muster"]);
        pause(2.0).await;
    }
}
