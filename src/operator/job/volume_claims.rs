//! Makes a replica's PersistentVolumeClaims. Kubernetes deletes them with the job, which owns them.

use kube::core::ObjectMeta;

use super::Context;
use super::objects::refusal;
use crate::lifecycle::Refusal;
use crate::render::VOLUME_CLAIM;
use crate::stored::StoredMetadata;

/// Makes a claim, unless there is one of its name that this job may use.
pub async fn ensure(context: Context<'_>, name: &str, json: String) -> Result<(), Refusal> {
    let claims = context.api.of_type(VOLUME_CLAIM, context.job.namespace());
    let claim = claims.create_or_find::<StoredMetadata>(name, json).await;
    let claim = claim.map_err(|error| refusal(VOLUME_CLAIM.1, &error))?;
    match obstacle(&claim.metadata, context.job.metadata.uid.as_deref()) {
        Some(why) => {
            Err(Refusal::Denied(format!("Waiting for the PersistentVolumeClaim {name}, which {why}")))
        }
        None => Ok(()),
    }
}

/// Why a job may not use a claim. As in a StatefulSet, it may use one that someone made for it beforehand.
fn obstacle(claim: &ObjectMeta, job_uid: Option<&str>) -> Option<String> {
    if claim.deletion_timestamp.is_some() {
        return Some("is being deleted".into());
    }
    let mut owners = claim.owner_references.iter().flatten();
    let other = owners.find(|owner| owner.controller == Some(true) && Some(&*owner.uid) != job_uid)?;
    Some(format!(
        "belongs to another {} {}: delete the claim, or rename the template",
        other.kind, other.name
    ))
}
