//! What a gang's pods need beside them.

use serde_json::{Value, json};

use super::ATTEMPT_ID_LABEL;
use crate::api::{AcceleratorType, Held, HeldKind, REPLICA_LABEL};
use crate::json::merged;
use crate::object::{owned, type_of};
use crate::plan::{DeviceRequest, Plan};
use crate::protocol::{CERTIFICATE_FILE, COORDINATION_PORT, KEY_FILE, Keys};
use crate::scheduling::{self, pod_group};

/// The Services, and the claim template and PodGroup, if the job has them.
pub fn supporting_objects(plan: &Plan, attempt: u32) -> Vec<Value> {
    let held = held_objects(plan, attempt).into_iter().map(|(_, object)| object);
    headless_service(plan, attempt).into_iter().chain(held).collect()
}

/// The supporting objects that are deleted when the job has no pods, each with its kind.
pub fn held_objects(plan: &Plan, attempt: u32) -> Vec<(HeldKind, Value)> {
    let render = |held: &Held| match held.kind {
        HeldKind::Service => leader_service(plan, held, &plan.identity.attempt_id(attempt)),
        HeldKind::ClaimTemplate => claim_template(plan, held),
        _ => pod_group::pod_group(plan, held),
    };
    scheduling::held_with_pods(plan, attempt).iter().map(|held| (held.kind, render(held))).collect()
}

/// The `apiVersion` and `kind` of what [`volume_claims`] renders.
pub const VOLUME_CLAIM: (&str, &str) = ("v1", "PersistentVolumeClaim");

/// One replica's claims. They last as long as the job.
pub fn volume_claims(plan: &Plan, replica: u32) -> impl Iterator<Item = Value> {
    plan.volume_claims.iter().map(move |claim| {
        let mut own =
            owned(VOLUME_CLAIM, &plan.identity.volume_claim(&claim.volume, replica), &plan.identity);
        own["metadata"]["labels"][REPLICA_LABEL] = json!(replica.to_string());
        merged(&[&claim.template.parse(), &own])
    })
}

pub fn secret(plan: &Plan, keys: &Keys) -> Value {
    let mut secret = owned(("v1", "Secret"), &plan.identity.job_object_name(), &plan.identity);
    secret["immutable"] = json!(true);
    secret["stringData"] = json!({CERTIFICATE_FILE: keys.certificate, KEY_FILE: keys.key});
    secret
}

/// Both Services select one gang, since the pod of a dead node stays an endpoint for as long as it exists.
pub fn headless_service(plan: &Plan, attempt: u32) -> Option<Value> {
    let attempt_id = plan.identity.attempt_id(attempt);
    let mut service = owned(("v1", "Service"), &plan.identity.job_object_name(), &plan.identity);
    service["spec"] = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {ATTEMPT_ID_LABEL: attempt_id}});
    plan.may_have_peers().then_some(service)
}

/// Its address is known before any pod exists, so the agents meet without asking DNS, which caches "no such name".
fn leader_service(plan: &Plan, held: &Held, attempt_id: &str) -> Value {
    let mut service = owned(type_of(held.kind), &held.name, &plan.identity);
    service["spec"] = json!({
        "publishNotReadyAddresses": true,
        "selector": {ATTEMPT_ID_LABEL: attempt_id, REPLICA_LABEL: "0"},
        "ports": [{"name": "tcp-gang", "port": COORDINATION_PORT}],
    });
    service
}

fn claim_template(plan: &Plan, held: &Held) -> Value {
    let mut wanted = match plan.devices.family {
        // The TPU driver refuses part of a node. Kueue refuses `All`, and gets the count of a node's chips instead.
        AcceleratorType::TPU if plan.scheduling.kueue.is_none() => json!({"allocationMode": "All"}),
        _ => json!({"allocationMode": "ExactCount", "count": plan.devices.count}),
    };
    if let DeviceRequest::Claim(class) = &plan.devices.request {
        wanted["deviceClassName"] = json!(class);
    }
    let mut template = owned(type_of(held.kind), &held.name, &plan.identity);
    template["spec"] = json!({"spec": {"devices": {"requests": [{"name": "devices", "exactly": wanted}]}}});
    template
}
