//! Short ways for tests to view a job.

use serde_json::{Value, json};

use super::{Job, JobView, Pods};
use crate::api::{ATTEMPT_LABEL, REPLICA_LABEL, RUN_LABEL};
use crate::json::merge;
use crate::plan::fixtures::manifest;

/// The job of [`manifest`] with a status that is up to date, and these pods.
pub fn view(spec: &str, status: Value, pods: impl IntoIterator<Item = Value>) -> JobView {
    let mut job = manifest(spec);
    job["status"] = json!({"observedGeneration": 1});
    merge(&mut job["status"], &status);
    let job = Job::read(&serde_json::from_str(&job.to_string()).unwrap()).unwrap();
    let mut stored = Pods::default();
    for pod in pods {
        stored.insert(&serde_json::from_value(pod).unwrap());
    }
    JobView::new(&job, &stored)
}

/// A pod of that job's first attempt, whose agent waits for the others, with `over` laid over it.
pub fn pod(replica: u32, over: Value) -> Value {
    let labels = json!({RUN_LABEL: "1", ATTEMPT_LABEL: "1", REPLICA_LABEL: replica.to_string()});
    let owner = json!({
        "apiVersion": "muster.dev/v1alpha1", "kind": "TrainingJob", "name": "demo", "uid": "uid-1", "controller": true,
    });
    let mut pod = json!({
        "metadata": {"name": format!("demo-{replica}"), "uid": "pod", "labels": labels, "ownerReferences": [owner]},
        "spec": {"nodeName": format!("node{replica}")},
        "status": {"containerStatuses": [{"name": "trainer", "state": {"running": {}}}]},
    });
    merge(&mut pod, &over);
    pod
}

/// A pod whose kubelet gives this reason for not starting it.
pub fn waiting_pod(replica: u32, reason: &str, message: &str) -> Value {
    let mut pod = pod(replica, json!({}));
    pod["status"]["containerStatuses"][0]["state"] =
        json!({"waiting": {"reason": reason, "message": message}});
    pod
}
