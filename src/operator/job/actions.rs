//! Does what `lifecycle` decided.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::json;

use super::create::Kind;
use super::objects::Maker;
use super::{Pass, try_each, workload};
use crate::api::{Held, HeldKind, Phase, TrainingJobStatus};
use crate::lifecycle::{Action, Outcomes, Pod, Refusal, SpareRefusal};
use crate::operator::api::Result;
use crate::render::{ATTEMPT_ID_LABEL, POLICY_ANNOTATION};
use crate::scheduling::kueue::WorkloadState;
use crate::stored::{StoredJob, StoredPod};

/// Returns the outcomes that no watch will report, if there are any.
pub async fn perform(
    pass: &Pass<'_>,
    status: &TrainingJobStatus,
    actions: Vec<Action>,
) -> Result<Option<Outcomes>> {
    let mut outcomes: Option<Outcomes> = None;
    // Kueue or a scheduler being down must not hold up what does not need it, so these errors wait.
    let mut failure = None;
    for action in actions {
        match (action, pass.plan.as_ref().map(|plan| Maker { pass, plan, status })) {
            (Action::Delete(pods), _) => try_each(pods, |pod| delete(pass, pod)).await?,
            (Action::Stop(pods), _) => {
                let stop = json!({"spec": {"activeDeadlineSeconds": 1}});
                try_each(pods, |pod| pass.patch_pod(pod, stop.clone())).await?;
            }
            (Action::Unlabel(pods), _) => {
                let unlabel = json!({"metadata": {"labels": {ATTEMPT_ID_LABEL: null}}});
                try_each(pods, |pod| pass.patch_pod(pod, unlabel.clone())).await?;
            }
            (Action::Release(held), _) => {
                for object in held {
                    match release(pass, &object, status.phase).await {
                        Ok(()) => outcomes.get_or_insert_default().released.push(object),
                        Err(error) => failure = Some(error),
                    }
                }
            }
            (Action::UpdateWorkload(state), _) => {
                failure = workload::update(pass, pass.workload.as_ref(), state).await.err().or(failure);
            }
            (Action::JoinDefaultQueue, _) => match workload::join_default_queue(pass).await {
                Err(error) if error.code() != Some(409) => {
                    let why = format!("cannot label it for its namespace's default LocalQueue: {error}");
                    outcomes.get_or_insert_default().refusal = Some(Refusal::Failed(why));
                }
                // The job has changed, which the watch will report.
                _ => {}
            },
            (Action::DeleteJob, _) => {
                let (name, uid) = (pass.job.name(), pass.job.metadata.uid.as_deref());
                pass.of::<StoredJob>().delete::<IgnoredAny>(name, uid).await?;
                return Ok(None);
            }
            // The others are made from the plan.
            (_, None) => {}
            (Action::PatchPolicy(pods), Some(maker)) => {
                let change = |pod: Arc<Pod>| {
                    let policy = json!(pod.edited_policy(&maker.plan.policy)).to_string();
                    pass.patch_pod(pod, json!({"metadata": {"annotations": {POLICY_ANNOTATION: policy}}}))
                };
                try_each(pods, change).await?;
            }
            (Action::AllowAvoidedNodes, Some(maker)) => {
                failure = workload::allow_avoided_nodes(maker).await.err().or(failure);
            }
            (Action::CreateWorkload, Some(maker)) => {
                outcomes.get_or_insert_default().refusal = workload::create(maker).await.err();
            }
            (Action::EnsureSupportingObjects, Some(maker)) => {
                let Outcomes { refusal, secret, .. } = outcomes.get_or_insert_default();
                *refusal = maker.create(&[], secret).await.err();
            }
            (Action::Create(replicas), Some(maker)) => {
                let Outcomes { refusal, secret, .. } = outcomes.get_or_insert_default();
                *refusal = maker.create(&replicas, secret).await.err();
            }
            (Action::Replace(replicas), Some(maker)) => {
                note_joining(maker.join(Kind::Replica, &replicas).await, outcomes.get_or_insert_default());
            }
            (Action::Assign { pods, leader }, Some(maker)) => {
                note_joining(maker.assign(pods, leader).await, outcomes.get_or_insert_default());
            }
            (Action::CreateSpares(numbers), Some(maker)) => {
                let result = maker.join(Kind::Spare, &numbers).await;
                outcomes.get_or_insert_default().spare_refusal = match result {
                    Ok(were_made) => (!were_made).then_some(SpareRefusal::Outdated),
                    Err(refusal) => Some(SpareRefusal::Refused(refusal.why().into())),
                };
            }
        }
    }
    match failure {
        Some(error) if outcomes.is_none() => Err(error),
        _ => Ok(outcomes),
    }
}

fn note_joining(result: Result<bool, Refusal>, outcomes: &mut Outcomes) {
    match result {
        Ok(has_joined) => outcomes.is_outdated |= !has_joined,
        Err(refusal) => outcomes.refusal = Some(refusal),
    }
}

async fn delete(pass: &Pass<'_>, pod: Arc<Pod>) -> Result<()> {
    let answer = pass.of::<StoredPod>().delete(&pod.name, Some(&pod.uid)).await?;
    answer.iter().for_each(|pod| pass.cache.pods.lock().record_answer(pod));
    Ok(())
}

async fn release(pass: &Pass<'_>, held: &Held, phase: Option<Phase>) -> Result<()> {
    let objects = pass.objects(held.kind);
    match phase {
        // Kueue keeps a finished Workload as a record, and frees its quota.
        Some(phase) if phase.is_finished() && held.kind == HeldKind::Workload => {
            let finished = WorkloadState::Finished { succeeded: phase == Phase::Succeeded };
            workload::update(pass, objects.find(&held.name).await?.as_ref(), finished).await
        }
        _ => objects.delete::<IgnoredAny>(&held.name, None).await.and(Ok(())),
    }
}
