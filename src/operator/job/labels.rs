//! Puts back the labels by which muster knows a pod, when someone has edited them.
//!
//! A watch or a list by label cannot tell such a pod from a deleted one, and the next gang would start beside it.
//! Its name cannot be edited, and says what its labels must be, unless an annotation does.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Pass, try_each};
use crate::api::TrainingJobStatus;
use crate::lifecycle::{Pod, Run};
use crate::operator::api::{Error, Result};
use crate::plan::Identity;
use crate::protocol::MemberId;
use crate::render::Place;
use crate::stored::{StoredJob, StoredPod};

/// A name holds only a hash of its run, attempt and incarnation. This many of the latest of each are tried.
const SEARCHED_ATTEMPTS: u32 = 1000;
const SEARCHED_INCARNATIONS: u32 = 8;
const MAX_PASSES: usize = 5;

/// Looks for the latest attempt's missing pods, whose labels may have gone while no operator was watching.
pub async fn find_missing(pass: &Pass<'_>, status: &TrainingJobStatus) -> Result<()> {
    let run = Run::from(status);
    let (number, attempt, size) = match &run.earlier.stopping {
        _ if run.attempt.has_begun() => (run.number, run.attempt_number, run.gang.size),
        // A new run has forgotten the size of the one before.
        Some(stopping) if stopping.run != run.number => (stopping.run, stopping.attempt, stopping.pods),
        Some(stopping) => (run.number, stopping.attempt, run.gang.size),
        None => return Ok(()),
    };
    let known = pass.cache.pods.lock().pods(&pass.key);
    let known: HashSet<_> = known.iter().map(|pod| &*pod.name).collect();
    let mut names = run.gang.pod_names(&Identity::new(&pass.job.metadata, number), attempt, size);
    names.retain(|name| !known.contains(&**name));
    try_each(names, |name: String| async move { repair(pass, status, &name).await.and(Ok(())) }).await
}

/// The job's pods, once each that has vanished or has wrong labels has been looked up.
pub async fn verified_pods(pass: &Pass<'_>, status: &TrainingJobStatus) -> Result<Vec<Arc<Pod>>> {
    for _ in 0..MAX_PASSES {
        let unverified = pass.cache.pods.lock().unverified(&pass.key);
        if unverified.is_empty() {
            return Ok(pass.cache.pods.lock().pods(&pass.key));
        }
        let verify = |pod: Arc<Pod>| async move {
            let exists = repair(pass, status, &pod.name).await?.is_some_and(|uid| *uid == *pod.uid);
            pass.cache.pods.lock().mark_verified(&pass.key, &pod, exists);
            Ok::<_, Error>(())
        };
        try_each(unverified, verify).await?;
    }
    Err(Error::other("its pods keep vanishing or losing their labels"))
}

/// Returns the UID of the pod that has this name, if there is one. Only the job's own is touched.
async fn repair(pass: &Pass<'_>, status: &TrainingJobStatus, name: &str) -> Result<Option<String>> {
    let pods = pass.of::<StoredPod>();
    let Some(mut pod) = pods.find::<StoredPod>(name).await? else { return Ok(None) };
    if pod.owner().map(|owner| &owner.uid) != pass.job.metadata.uid.as_ref() {
        return Ok(pod.metadata.uid);
    }
    if pod.is_mislabelled()
        && let Some(place) = pod.annotated_place().or_else(|| place_from_name(&pass.job, status, name))
    {
        tracing::warn!(pod = name, "putting back labels that were edited");
        let labels = Value::from_iter(place.labels(&Identity::new(&pass.job.metadata, place.run)));
        let patch = json!({"metadata": {"uid": pod.metadata.uid, "labels": labels}});
        let Some(patched) = pods.patch(name, &patch).await? else { return Ok(None) };
        pod = patched;
    }
    pass.cache.pods.lock().record_answer(&pod);
    Ok(pod.metadata.uid)
}

fn place_from_name(job: &StoredJob, status: &TrainingJobStatus, name: &str) -> Option<Place> {
    let replica = name.rsplit('-').nth(1)?.parse().ok()?;
    // The status may be a step behind the pods.
    let (run, attempt) = (status.run, status.attempt.saturating_add(1));
    let runs = [(run, attempt), (run.saturating_add(1), 1), (run.saturating_sub(1), SEARCHED_ATTEMPTS)];
    let latest = Run::from(status).gang.incarnation(replica).saturating_add(1);
    let incarnations = (latest.saturating_sub(SEARCHED_INCARNATIONS)..=latest).chain([0]);
    runs.into_iter().find_map(|(run, last)| {
        let identity = Identity::new(&job.metadata, run);
        let attempts = (last.saturating_sub(SEARCHED_ATTEMPTS)..=last).rev();
        let mut pods = attempts.flat_map(|attempt| {
            incarnations.clone().map(move |incarnation| (attempt, MemberId { replica, incarnation }))
        });
        let (attempt, member) = pods.find(|(attempt, member)| identity.pod(*member, *attempt) == name)?;
        Some(Place { run, attempt, member: Some(member), ..Place::default() })
    })
}
