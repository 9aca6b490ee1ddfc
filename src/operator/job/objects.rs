//! Creates the objects beside a job's pods, and puts the API server's refusals into words.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Context;
use super::lanes::Turn;
use crate::api::HeldKind;
use crate::json::merged;
use crate::lifecycle::Refusal;
use crate::object::type_of;
use crate::operator::api::{self, Collection, Error};
use crate::plan::Plan;
use crate::render::VOLUME_CLAIM;
use crate::scheduling::pod_group;
use crate::stored::StoredMetadata;

/// Renders from a plan on one of the lane's threads. A panic there fails only this job.
pub async fn render_with<T: Send + 'static>(
    turn: &Turn<'_>,
    plan: &Arc<Plan>,
    render: impl FnOnce(&Plan) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let plan = plan.clone();
    turn.compute(move || render(&plan)).await.map_err(Refusal::Invalid)?
}

/// Makes an object unless it exists. Returns its address, if it is a Service with one.
pub async fn ensure(context: Context<'_>, kind: HeldKind, object: Value) -> Result<Option<String>, Refusal> {
    let (objects, name) = (context.objects(kind), object["metadata"]["name"].as_str().unwrap_or_default());
    let made = match kind {
        HeldKind::Service => ensure_service(&objects, name, &object).await,
        _ if is_group(kind) => ensure_group(&objects, name, object.clone()).await,
        _ => objects.create_or_find(name, object.to_string()).await,
    };
    let is_claim = kind == HeldKind::ClaimTemplate;
    let (api_version, kind) = type_of(kind);
    let made = made.map_err(|error| match error.code() {
        Some(404) if is_claim => Refusal::Denied(format!(
            "Waiting for {api_version}, which Kubernetes has from 1.34: upgrade the cluster, \
             or remove spec.accelerator.deviceClassName to get the devices from a device plugin"
        )),
        Some(404) => Refusal::Denied(format!(
            "Waiting for {kind} of {api_version}, which this cluster lacks: install its controller"
        )),
        _ => refusal(kind, &error),
    })?;
    Ok(address(&made))
}

/// A Service outlives attempts, and must select the current one's pods.
async fn ensure_service(services: &Collection<'_>, name: &str, service: &Value) -> api::Result<Value> {
    let selector = json!({"spec": {"selector": service["spec"]["selector"]}});
    match services.create(service.to_string()).await {
        Err(error) if error.may_exist() => services.patch(name, &selector).await?.ok_or(error),
        result => result,
    }
}

/// A PodGroup follows edits to the job's least size and to its start timeout.
async fn ensure_group(groups: &Collection<'_>, name: &str, mut group: Value) -> api::Result<Value> {
    let newer_fields = pod_group::split_off_newer_fields(&mut group);
    let mut made: Value = groups.create_or_find(name, group.to_string()).await?;
    if made["spec"]["minMember"] != group["spec"]["minMember"] {
        made = groups.patch(name, &json!({"spec": group["spec"]})).await?.ok_or(Error::Outdated)?;
    }
    if let Some(patch) = newer_fields.filter(|patch| merged(&[&made, patch]) != made) {
        groups.patch::<Value>(name, &patch).await?;
    }
    Ok(made)
}

/// Makes a replica's claim, unless there is one of its name that this job may use. As in a StatefulSet, it may use
/// one that someone made for it beforehand. Kubernetes deletes the others with the job, which owns them.
pub async fn ensure_claim(context: Context<'_>, name: &str, json: String) -> Result<(), Refusal> {
    let claims = context.api.of_type(VOLUME_CLAIM, context.job.namespace());
    let claim = claims.create_or_find::<StoredMetadata>(name, json).await;
    let claim = claim.map_err(|error| refusal(VOLUME_CLAIM.1, &error))?.metadata;
    let controller = claim.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    let why = match controller {
        _ if claim.deletion_timestamp.is_some() => "is being deleted".into(),
        Some(other) if Some(&other.uid) != context.job.metadata.uid.as_ref() => {
            format!(
                "belongs to another {} {}: delete the claim, or rename the template",
                other.kind, other.name
            )
        }
        _ => return Ok(()),
    };
    Err(Refusal::Denied(format!("Waiting for the PersistentVolumeClaim {name}, which {why}")))
}

pub fn is_group(kind: HeldKind) -> bool {
    matches!(kind, HeldKind::VolcanoGroup | HeldKind::CoschedulingGroup | HeldKind::KaiGroup)
}

pub fn address(service: &Value) -> Option<String> {
    service["spec"]["clusterIP"].as_str().filter(|address| *address != "None").map(str::to_owned)
}

pub fn refusal(kind: &str, error: &Error) -> Refusal {
    let message = format!("The API server refused a {kind}: {error}");
    match error {
        _ if error.is_malformed() => Refusal::Invalid(malformed(kind, &error.to_string())),
        Error::Refused(status) if matches!(status.code, 400 | 403 | 404 | 413 | 422) => {
            Refusal::Denied(message)
        }
        Error::Refused(_) => Refusal::Failed(message),
        _ => Refusal::Failed(format!("Cannot create a {kind}: {error}")),
    }
}

/// The API server names the pod's fields. Only `volumes` and `podTemplate` can bring it one that it does not know.
fn malformed(kind: &str, message: &str) -> String {
    let ("Pod", Some((_, unknown))) = (kind, message.split_once("strict decoding error: ")) else {
        return format!("The spec or its podTemplate makes an invalid {kind}: {message}");
    };
    let unknown = unknown
        .replace("\"spec.", "\"spec.podTemplate.spec.")
        .replace(".podTemplate.spec.volumes", ".volumes");
    format!("{unknown}: check the spelling with `muster validate`")
}
