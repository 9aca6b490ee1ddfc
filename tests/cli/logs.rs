//! `muster logs`, against a stand-in for an API server whose pods' statuses lag behind their job's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use crate::cluster::served_by;
use crate::support::Folder;

/// A job of three replicas. Replica 1 shows as started only after its pod has been listed `lag` times.
fn cluster(status: Value, pods: u32, lag: u32) -> Folder {
    let listings = Arc::new(AtomicU32::new(0));
    served_by(move |_, path| {
        let body = match path.rsplit('/').collect::<Vec<_>>()[..] {
            ["log", pod, ..] => json!(pod),
            ["pods", ..] => {
                let lags = listings.fetch_add(1, Ordering::Relaxed) < lag;
                let items: Value = (0..pods).map(|replica| pod(replica, lags && replica == 1)).collect();
                json!({"metadata": {}, "items": items})
            }
            _ => {
                let spec = json!({"image": "i", "command": ["echo"], "replicas": 3});
                json!({"metadata": {"name": "job", "uid": "u"}, "spec": spec, "status": status})
            }
        };
        Some((200, body))
    })
}

pub fn pod(replica: u32, is_waiting: bool) -> Value {
    let labels = json!({"muster.dev/run": "1", "muster.dev/replica": replica.to_string()});
    let owner = json!({"apiVersion": "muster.dev/v1alpha1", "kind": "TrainingJob", "name": "job", "uid": "u", "controller": true});
    let state =
        if is_waiting { json!({"waiting": {"reason": "PodInitializing"}}) } else { json!({"running": {}}) };
    json!({
        "metadata": {"name": format!("job-{replica}"), "uid": "p", "labels": labels, "ownerReferences": [owner]},
        "spec": {"nodeName": "node"},
        "status": {"containerStatuses": [{"name": "trainer", "state": state, "started": !is_waiting}]},
    })
}

#[test]
fn a_pod_that_is_known_to_have_started_is_read_once_its_kubelet_says_so() {
    for phase in ["Running", "Succeeded", "Failed"] {
        let status = json!({"phase": phase});
        let ran = cluster(status.clone(), 3, 2).muster("logs job").exits(0);
        assert_eq!(
            ran.sorted_lines(),
            [0, 1, 2].map(|rank| format!("[rank {rank}] \"job-{rank}\"")),
            "{phase}"
        );
        assert_eq!(ran.err, "");
        cluster(status, 3, 2).muster("logs job --rank 1").exits(0).says("job-1");
    }
}

#[test]
fn replicas_that_have_no_log_are_named() {
    let ran = cluster(json!({"phase": "Starting"}), 2, 1).muster("logs job").exits(0);
    assert_eq!(ran.says("these of the 3 replicas have no log: 1-2").out, "[rank 0] \"job-0\"\n");
    let ran = cluster(json!({"phase": "Succeeded"}), 2, 0).muster("logs job --replica 0").exits(0);
    assert_eq!(ran.err, "");
}
