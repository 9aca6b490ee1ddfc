//! Keeps a run's later pods off the nodes that have failed it.

use serde_json::{Value, json};

use super::Attempt;
use crate::api::{ATTEMPT_LABEL, JOB_LABEL, REPLICA_LABEL, RUN_LABEL};
use crate::plan::Identity;
use crate::scheduling::other_nodes;

/// A preference, so that a job which fits nowhere else still runs.
pub fn avoided_nodes(attempt: &Attempt) -> Value {
    if attempt.avoided_nodes.is_empty() {
        return Value::Null;
    }
    let preferred = json!([{"weight": 100, "preference": other_nodes(&attempt.avoided_nodes)}]);
    json!({"spec": {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}}})
}

/// The scheduler takes a dead node for healthy for most of a minute, so a replacement is barred from the node of
/// the pod before it. The bar lifts by itself if that node comes back and removes the pod.
pub fn lost_node(identity: &Identity, attempt: &Attempt, replica: u32) -> Value {
    if !attempt.lost_replicas.contains(&replica) {
        return Value::Null;
    }
    let labels = json!({
        JOB_LABEL: identity.name,
        RUN_LABEL: identity.run.to_string(),
        ATTEMPT_LABEL: attempt.number.to_string(),
        REPLICA_LABEL: replica.to_string(),
    });
    let required =
        json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}]);
    json!({"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}})
}
