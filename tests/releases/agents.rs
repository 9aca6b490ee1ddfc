//! Real agents on loopback, given the orders in stored pods.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Process, Stored, assert_includes, wait_for, without};

/// Checks that an agent for each pod ends with that pod's exit code and termination message. Returns their output.
pub fn end_as_released(stored: &Stored) -> String {
    let folder = tempfile::tempdir().unwrap();
    let keys = rcgen::generate_simple_self_signed(["muster-agent".to_owned()]).unwrap();
    let roots: Vec<_> =
        (0..stored.pods().len()).map(|replica| folder.path().join(replica.to_string())).collect();
    let mut agents = Vec::new();
    for (replica, pod) in stored.pods().into_iter().enumerate() {
        let given = roots[replica].join("muster/given");
        fs::create_dir_all(&given).unwrap();
        fs::write(given.join("tls.crt"), keys.cert.pem()).unwrap();
        fs::write(given.join("tls.key"), keys.signing_key.serialize_pem()).unwrap();
        mount_code(stored, &roots[replica]);
        agents.push(start(pod, replica, &roots[replica]));
    }

    for ((pod, agent), root) in stored.pods().into_iter().zip(&mut agents).zip(&roots) {
        let released = &pod["status"]["containerStatuses"][0]["state"]["terminated"];
        let exit = wait_for("an agent to exit", || agent.0.try_wait().unwrap());
        assert_eq!(json!(exit.code()), released["exitCode"]);

        let message = fs::read_to_string(root.join("dev/termination-log")).unwrap();
        assert!(message.starts_with(r#"{"counters":"#), "a released operator would ignore {message}");
        let expected = without(&lines(released["message"].as_str().unwrap()), &["time", "startedAt"]);
        assert_includes(&lines(&message), &expected);
    }
    roots.iter().map(|root| fs::read_to_string(root.join("output")).unwrap()).collect()
}

/// As the kubelet does.
fn mount_code(stored: &Stored, root: &Path) {
    for (index, name) in stored.job["spec"]["code"]["secrets"].as_array().into_iter().flatten().enumerate() {
        let secret = stored.objects.iter().find(|object| object["metadata"]["name"] == *name).unwrap();
        let part = ByteString::deserialize(&secret["data"]["archive"]).unwrap();
        let folder = root.join("muster/code-parts");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(index.to_string()), part.0).unwrap();
    }
}

fn lines(message: &str) -> Value {
    message.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
}

fn address(replica: usize) -> String {
    format!("127.{}.255.{}", 1 + std::process::id() % 254, replica + 1)
}

fn start(pod: &Value, replica: usize, root: &Path) -> Process {
    let mut command = Command::new(env!("CARGO_BIN_EXE_muster-agent"));
    for variable in pod["spec"]["containers"][0]["env"].as_array().unwrap() {
        let name = variable["name"].as_str().unwrap();
        // As the kubelet does.
        let mut value = variable["value"].as_str().unwrap_or_default().replace("$$", "$");
        if name == "MUSTER_ORDERS" {
            let mut orders: Value = serde_json::from_str(&value).unwrap();
            orders["gang"]["leader"] = json!([address(0)]);
            value = orders.to_string();
        }
        command.env(name, value);
    }
    // In the cluster the ranks paused, so that their job could be seen running.
    command.env("PAUSE", "0").env("MUSTER_ADDRESS", address(replica)).env("MUSTER_ROOT", root);
    let output = File::create(root.join("output")).unwrap();
    Process(command.arg("run").stderr(output.try_clone().unwrap()).stdout(output).spawn().unwrap())
}
