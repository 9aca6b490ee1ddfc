//! Creates or finds the objects beside a job's pods, and puts the API server's refusals into words.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Pass;
use crate::api::{HeldKind, TrainingJobStatus};
use crate::json::merged;
use crate::lifecycle::{Refusal, SecretState};
use crate::object::type_of;
use crate::operator::api::{self, Collection, Error};
use crate::plan::Plan;
use crate::protocol::Keys;
use crate::render::{self, VOLUME_CLAIM};
use crate::scheduling::pod_group;
use crate::stored::StoredMetadata;

/// A pass whose job has a plan, with the saved status: all that objects are made from.
#[derive(Clone, Copy, derive_more::Deref)]
pub(super) struct Maker<'a> {
    #[deref]
    pub pass: &'a Pass<'a>,
    pub plan: &'a Arc<Plan>,
    pub status: &'a TrainingJobStatus,
}

impl Maker<'_> {
    /// Renders from the plan on one of the lane's threads. A panic there fails only this job.
    pub async fn render<T: Send + 'static>(
        self,
        render: impl FnOnce(&Plan) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let plan = self.plan.clone();
        self.turn.compute(move || render(&plan)).await.map_err(Refusal::Invalid)?
    }
}

/// Makes an object unless it exists. Returns its address, if it is a Service with one.
pub async fn ensure(pass: &Pass<'_>, kind: HeldKind, object: Value) -> Result<Option<String>, Refusal> {
    let (objects, name) = (pass.objects(kind), object["metadata"]["name"].as_str().unwrap_or_default());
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
pub async fn ensure_claim(pass: &Pass<'_>, name: &str, json: String) -> Result<(), Refusal> {
    let claims = pass.api.of_type(VOLUME_CLAIM, pass.job.namespace());
    let claim = claims.create_or_find::<StoredMetadata>(name, json).await;
    let claim = claim.map_err(|error| refusal(VOLUME_CLAIM.1, &error))?.metadata;
    let controller = claim.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
    let why = match controller {
        _ if claim.deletion_timestamp.is_some() => "is being deleted".into(),
        Some(other) if Some(&other.uid) != pass.job.metadata.uid.as_ref() => {
            format!(
                "belongs to another {} {}: delete the claim, or rename the template",
                other.kind, other.name
            )
        }
        _ => return Ok(()),
    };
    Err(Refusal::Denied(format!("Waiting for the PersistentVolumeClaim {name}, which {why}")))
}

/// The operator may not read a Secret, so it always tries to create it, if the job needs one.
pub async fn ensure_secret(maker: Maker<'_>, missing: &[u32]) -> Result<Option<SecretState>, Refusal> {
    if !maker.plan.needs_keys() {
        return Ok(None);
    }
    let keys =
        Keys::generate().map_err(|error| Refusal::Failed(format!("cannot make the job's keys: {error}")))?;
    let secret = render::secret(maker.plan, &keys).to_string();
    match maker.of::<Secret>().create::<IgnoredAny>(secret).await {
        Ok(_) if missing.len() < maker.plan.replicas as usize => Ok(Some(SecretState::Replaced)),
        Ok(_) => Ok(Some(SecretState::Present)),
        Err(error) if error.exists() || (error.may_exist() && maker.status.progress.has_secret) => {
            Ok(Some(SecretState::Present))
        }
        Err(error) => Err(refusal("Secret", &error)),
    }
}

/// A Secret of the job's code that does not exist, which would keep its pods from mounting their volumes.
///
/// The operator may not read a Secret. It may create one, and a dry run of that succeeds only if the name is free.
pub async fn find_missing_code(pass: &Pass<'_>) -> Option<String> {
    for name in &pass.plan.as_ref()?.code_secrets {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}});
        if pass.of::<Secret>().dry_run(secret.to_string()).await.is_ok() {
            return Some(name.clone());
        }
    }
    None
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
