//! Does what `lifecycle` decided.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::json;

use super::create::{Kind, create};
use super::{Context, join, try_each, workload};
use crate::api::{Held, HeldKind, Phase};
use crate::lifecycle::{Action, Outcomes, Pod, Refusal, SpareRefusal};
use crate::operator::api::Result;
use crate::plan::Plan;
use crate::render::{ATTEMPT_ID_LABEL, POLICY_ANNOTATION};
use crate::scheduling::kueue::WorkloadState;
use crate::stored::{StoredJob, StoredPod};

/// Returns the outcomes that no watch will report, if there are any.
pub async fn perform(
    context: Context<'_>,
    plan: Option<&Arc<Plan>>,
    actions: Vec<Action>,
) -> Result<Option<Outcomes>> {
    let mut outcomes: Option<Outcomes> = None;
    // Kueue or a scheduler being down must not hold up what does not need it, so these errors wait.
    let mut failure = None;
    for action in actions {
        match (action, plan) {
            (Action::Delete(pods), _) => try_each(pods, |pod| delete(context, pod)).await?,
            (Action::Stop(pods), _) => {
                let stop = json!({"spec": {"activeDeadlineSeconds": 1}});
                try_each(pods, |pod| context.patch_pod(pod, stop.clone())).await?;
            }
            (Action::Unlabel(pods), _) => {
                let unlabel = json!({"metadata": {"labels": {ATTEMPT_ID_LABEL: null}}});
                try_each(pods, |pod| context.patch_pod(pod, unlabel.clone())).await?;
            }
            (Action::Release(held), _) => {
                for object in held {
                    match release(context, &object).await {
                        Ok(()) => outcomes.get_or_insert_default().released.push(object),
                        Err(error) => failure = Some(error),
                    }
                }
            }
            (Action::UpdateWorkload(state), _) => {
                failure = workload::update(context, context.workload, state).await.err().or(failure);
            }
            (Action::JoinDefaultQueue, _) => match workload::join_default_queue(context).await {
                Err(error) if error.code() != Some(409) => {
                    let why = format!("cannot label it for its namespace's default LocalQueue: {error}");
                    outcomes.get_or_insert_default().refusal = Some(Refusal::Failed(why));
                }
                // The job has changed, which the watch will report.
                _ => {}
            },
            (Action::DeleteJob, _) => {
                let (name, uid) = (context.job.name(), context.job.metadata.uid.as_deref());
                context.of::<StoredJob>().delete::<IgnoredAny>(name, uid).await?;
                return Ok(None);
            }
            // The others are made from the plan.
            (_, None) => {}
            (Action::PatchPolicy(pods), Some(plan)) => {
                let change = |pod: Arc<Pod>| {
                    let policy = json!(pod.edited_policy(&plan.policy)).to_string();
                    context.patch_pod(pod, json!({"metadata": {"annotations": {POLICY_ANNOTATION: policy}}}))
                };
                try_each(pods, change).await?;
            }
            (Action::AllowAvoidedNodes, Some(plan)) => {
                failure = workload::allow_avoided_nodes(context, plan).await.err().or(failure);
            }
            (Action::CreateWorkload, Some(plan)) => {
                outcomes.get_or_insert_default().refusal = workload::create(context, plan).await.err();
            }
            (Action::EnsureSupportingObjects, Some(plan)) => {
                let Outcomes { refusal, secret, .. } = outcomes.get_or_insert_default();
                *refusal = create(context, plan, &[], secret).await.err();
            }
            (Action::Create(replicas), Some(plan)) => {
                let Outcomes { refusal, secret, .. } = outcomes.get_or_insert_default();
                *refusal = create(context, plan, &replicas, secret).await.err();
            }
            (Action::Replace(replicas), Some(plan)) => {
                let result = join::create(context, plan, Kind::Replica, &replicas).await;
                note_joining(result, outcomes.get_or_insert_default());
            }
            (Action::Assign { pods, leader }, Some(plan)) => {
                let result = join::assign(context, plan, pods, leader).await;
                note_joining(result, outcomes.get_or_insert_default());
            }
            (Action::CreateSpares(numbers), Some(plan)) => {
                outcomes.get_or_insert_default().spare_refusal =
                    match join::create(context, plan, Kind::Spare, &numbers).await {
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

async fn delete(context: Context<'_>, pod: Arc<Pod>) -> Result<()> {
    let answer = context.of::<StoredPod>().delete(&pod.name, Some(&pod.uid)).await?;
    answer.iter().for_each(|pod| context.cache.pods.lock().record_answer(pod));
    Ok(())
}

async fn release(context: Context<'_>, held: &Held) -> Result<()> {
    let objects = context.objects(held.kind);
    match context.status.phase {
        // Kueue keeps a finished Workload as a record, and frees its quota.
        Some(phase) if phase.is_finished() && held.kind == HeldKind::Workload => {
            let finished = WorkloadState::Finished { succeeded: phase == Phase::Succeeded };
            workload::update(context, objects.find(&held.name).await?.as_ref(), finished).await
        }
        _ => objects.delete::<IgnoredAny>(&held.name, None).await.and(Ok(())),
    }
}
