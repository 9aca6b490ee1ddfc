//! Creates the objects beside a job's pods, and puts the API server's refusals into words.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Context;
use super::lanes::Turn;
use crate::api::HeldKind;
use crate::lifecycle::Refusal;
use crate::object::type_of;
use crate::operator::api::{self, Error};
use crate::plan::Plan;
use crate::render;
use crate::scheduling;

const STALENESS_FIELD: &str = "stalenessGracePeriod";

/// Renders from a plan on one of the lane's threads. A panic there fails only this job.
pub async fn render_with<T: Send + 'static>(
    turn: &Turn<'_>,
    plan: &Arc<Plan>,
    render: impl FnOnce(&Plan) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let plan = plan.clone();
    turn.compute(move || render(&plan)).await.map_err(Refusal::Invalid)?
}

/// The objects that a job holds while it has pods, each with its kind.
pub fn held(plan: &Plan, attempt: u32) -> Vec<(HeldKind, Value)> {
    let kinds = scheduling::held_with_pods(plan, attempt).into_iter().map(|held| held.kind);
    kinds.zip(render::held_objects(plan, attempt)).collect()
}

/// Makes an object unless it exists. Returns its address, if it is a Service with one.
pub async fn ensure(
    context: Context<'_>,
    kind: HeldKind,
    mut object: Value,
) -> Result<Option<String>, Refusal> {
    // A create is refused for a field that the server lacks, as an older KAI does this one. A patch is not.
    let staleness =
        object.get_mut("spec").and_then(Value::as_object_mut).and_then(|spec| spec.remove(STALENESS_FIELD));
    let objects = context.objects(kind);
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    let made: api::Result<Value> = match objects.create(object.to_string()).await {
        Err(error) if may_exist(&error) => {
            let found: api::Result<Option<Value>> = match kind {
                // A Service outlives attempts, and must select the current one's pods.
                HeldKind::Service => {
                    objects.patch(name, &json!({"spec": {"selector": object["spec"]["selector"]}})).await
                }
                _ => objects.find(name).await,
            };
            match found {
                Ok(Some(group))
                    if is_group(kind) && group["spec"]["minMember"] != object["spec"]["minMember"] =>
                {
                    let patched = objects.patch(name, &json!({"spec": object["spec"]})).await;
                    patched.and_then(|patched| patched.ok_or(error))
                }
                found => found.and_then(|found| found.ok_or(error)),
            }
        }
        result => result,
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
    if let Some(period) = staleness.filter(|period| made["spec"][STALENESS_FIELD] != *period) {
        let patch = json!({"spec": {STALENESS_FIELD: period}});
        objects.patch::<Value>(name, &patch).await.map_err(|error| refusal(kind, &error))?;
    }
    Ok(address(&made))
}

pub fn is_group(kind: HeldKind) -> bool {
    matches!(kind, HeldKind::VolcanoGroup | HeldKind::CoschedulingGroup | HeldKind::KaiGroup)
}

pub fn address(service: &Value) -> Option<String> {
    service["spec"]["clusterIP"].as_str().filter(|address| *address != "None").map(str::to_owned)
}

pub fn exists(error: &Error) -> bool {
    matches!(error, Error::Refused(status) if status.is_already_exists())
}

/// A full quota refuses a create before the API server checks whether the object already exists.
pub fn may_exist(error: &Error) -> bool {
    exists(error) || error.code() == Some(403)
}

pub fn refusal(kind: &str, error: &Error) -> Refusal {
    let Error::Refused(status) = error else {
        return Refusal::Failed(format!("Cannot create a {kind}: {error}"));
    };
    let message = format!("The API server refused a {kind}: {error}");
    // Admission policies answer with these codes too, but name no field, and an admin can change them.
    let names_field =
        status.details.iter().flat_map(|details| &details.causes).any(|cause| !cause.field.is_empty());
    match status.code {
        400 if status.message.contains("cannot be handled as") => {
            Refusal::Invalid(malformed(kind, &status.message))
        }
        422 if names_field => Refusal::Invalid(malformed(kind, &status.message)),
        400 | 403 | 404 | 413 | 422 => Refusal::Denied(message),
        _ => Refusal::Failed(message),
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
