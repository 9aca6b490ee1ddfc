//! The objects by which a job reserves room: Kueue's Workload, a gang scheduler's PodGroup, and a claim template.

pub mod kueue;
pub mod pod_group;
pub mod priority;
pub mod quota_lease;

use serde_json::{Value, json};

use crate::api::{Held, HeldKind};
use crate::plan::{DeviceRequest, Plan};

/// What must exist while a job has pods, and be given back when it has none.
pub fn held_with_pods(plan: &Plan, attempt: u32) -> Vec<Held> {
    let identity = &plan.identity;
    let service =
        (plan.agent && plan.may_have_peers()).then(|| (HeldKind::Service, identity.leader_service()));
    let group =
        pod_group::kind(plan.scheduling.gang_scheduler).map(|kind| (kind, pod_group::name(plan, attempt)));
    let others = [service, group].into_iter().flatten().map(|(kind, name)| Held { kind, name });
    claim_template(plan).into_iter().chain(others).collect()
}

/// What must exist while a job waits for Kueue, which counts a claim's devices from its template.
pub fn held_in_queue(plan: &Plan) -> Vec<Held> {
    kueue::held(plan).into_iter().chain(claim_template(plan)).collect()
}

/// The node selector term that matches every node but these.
pub fn other_nodes(nodes: &[String]) -> Value {
    // A node's name need not be its host name label. A rule on a field takes one value.
    let rule = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    json!({"matchFields": Vec::from_iter(nodes.iter().map(rule))})
}

fn claim_template(plan: &Plan) -> Option<Held> {
    matches!(plan.devices.request, DeviceRequest::Claim(_))
        .then(|| Held { kind: HeldKind::ClaimTemplate, name: plan.identity.run_object_name() })
}
