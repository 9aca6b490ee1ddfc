//! The objects by which a job reserves room: Kueue's Workload, a gang scheduler's PodGroup, and their kin.

pub mod gang;
pub mod kueue;

use serde_json::{Value, json};

use crate::api::{Held, HeldKind, JOB_LABEL, TrainingJob};
use crate::plan::{Identity, Plan, Request};

/// The `apiVersion` and `kind` of a held object.
pub fn type_of(kind: HeldKind) -> (&'static str, &'static str) {
    match kind {
        HeldKind::Service => ("v1", "Service"),
        HeldKind::ClaimTemplate => ("resource.k8s.io/v1", "ResourceClaimTemplate"),
        HeldKind::Workload => (kueue::API_VERSION, "Workload"),
        HeldKind::VolcanoGroup => ("scheduling.volcano.sh/v1beta1", "PodGroup"),
        HeldKind::CoschedulingGroup => ("scheduling.x-k8s.io/v1alpha1", "PodGroup"),
        HeldKind::KaiGroup => ("scheduling.run.ai/v2alpha2", "PodGroup"),
    }
}

/// What must exist while a job has pods, and be given back when it has none.
pub fn held_with_pods(plan: &Plan) -> Vec<Held> {
    let identity = &plan.identity;
    let service = (plan.agent && plan.replicas > 1).then(|| (HeldKind::Service, identity.leader_service()));
    let group = gang::kind(plan.gang).map(|kind| (kind, identity.of_run()));
    let others = [service, group].into_iter().flatten().map(|(kind, name)| Held { kind, name });
    claim_template(plan).into_iter().chain(others).collect()
}

/// What must exist while a job waits for Kueue, which counts a claim's devices from its template.
pub fn held_in_queue(plan: &Plan) -> Vec<Held> {
    kueue::held(plan).into_iter().chain(claim_template(plan)).collect()
}

fn claim_template(plan: &Plan) -> Option<Held> {
    matches!(plan.devices.request, Request::Claim(_))
        .then(|| Held { kind: HeldKind::ClaimTemplate, name: plan.identity.of_run() })
}

/// The start of an object that belongs to a job.
pub fn owned((api_version, kind): (&str, &str), name: &str, identity: &Identity) -> Value {
    let mut object = json!({
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, "labels": {JOB_LABEL: identity.name}},
    });
    if let Some(namespace) = &identity.namespace {
        object["metadata"]["namespace"] = json!(namespace);
    }
    if !identity.uid.is_empty() {
        object["metadata"]["ownerReferences"] = json!([{
            "apiVersion": <TrainingJob as kube::Resource>::api_version(&()),
            "kind": <TrainingJob as kube::Resource>::kind(&()),
            "name": identity.name,
            "uid": identity.uid,
            "controller": true,
            "blockOwnerDeletion": true,
        }]);
    }
    object
}
