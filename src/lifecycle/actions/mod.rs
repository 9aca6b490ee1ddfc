//! The third step of a decision: what to ask of the cluster, for a run that has caught up with its pods.

mod cleanup;

use std::net::IpAddr;
use std::sync::Arc;

use super::observe::{AllowedSizes, Wait, spares};
use super::{Attempt, Change, DefaultQueue, Pod, Query, Seconds, View};
use crate::api::{Held, Phase};
use crate::scheduling::kueue::{self, Admission, WorkloadState};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Delete(Vec<Arc<Pod>>),
    /// Ends the pods' containers and keeps their logs.
    Stop(Vec<Arc<Pod>>),
    /// Gives the pods' agents the plan's failure policy.
    PatchPolicy(Vec<Arc<Pod>>),
    /// Takes pods that have been replaced out of the gang's Services.
    Unlabel(Vec<Arc<Pod>>),
    Release(Vec<Held>),
    UpdateWorkload(WorkloadState),
    CreateWorkload,
    /// Lets a waiting Workload have the avoided nodes that it excludes.
    AllowAvoidedNodes,
    /// Labels the job for its namespace's default LocalQueue.
    JoinDefaultQueue,
    /// Makes the Secret, the Services and the PodGroup that the attempt needs.
    EnsureSupportingObjects,
    /// Does that, and then makes these replicas.
    Create(Vec<u32>),
    /// Makes the next pods of these replicas, if they would be like the gang's others.
    Replace(Vec<u32>),
    /// Makes the spares with these numbers, if they would be like the gang's pods.
    CreateSpares(Vec<u32>),
    /// Tells running pods which replicas they are, if their orders would be like those that they were made with.
    Assign {
        pods: Vec<(Arc<Pod>, u32)>,
        leader: Option<IpAddr>,
    },
    DeleteJob,
}

pub fn actions(view: &View, changes: &[Change], wait: &Wait) -> Result<Vec<Action>, Query> {
    // Clean-up goes first, since the other actions may need what it frees.
    let mut actions = cleanup::clean_up(view, wait)?;
    let is_refused = view.outcomes.refusal.is_some();
    let cannot_read_queue = matches!(view.observed.admission, Some(Admission::Unknown(_)))
        || matches!(view.observed.default_queue, Some(DefaultQueue::Unreadable(_)));
    if is_refused || cannot_read_queue {
        view.wake_at(Some(view.retry_time()));
    }
    match wait {
        Wait::Nothing | Wait::Resumption => return Ok(actions),
        Wait::DefaultQueue | Wait::Quota if is_refused || cannot_read_queue => {}
        Wait::DefaultQueue => actions.push(Action::JoinDefaultQueue),
        Wait::Requeue if view.are_ranks_gone() && view.run.earlier.stopping.is_none() => {
            view.confirm()?;
            actions.push(Action::Release(Vec::from_iter(view.run.workload(view.plan.ok()))));
        }
        Wait::Quota => actions.extend(ask_for_quota(view)?),
        Wait::Start(_) | Wait::Ranks => {
            let is_recheck = changes.iter().any(|change| matches!(change, Change::Recheck(_)));
            actions.extend(is_recheck.then_some(Action::EnsureSupportingObjects));
            actions.extend(patch_policy(view));
            actions.extend(make_pods(view));
        }
        Wait::Requeue | Wait::Turn | Wait::Evidence => {}
    }
    if view.observed.admission == Some(Admission::Admitted) && !matches!(wait, Wait::Requeue) {
        let was_running = view.job.status.phase == Some(Phase::Running);
        let is_running = matches!(wait, Wait::Ranks) || (matches!(wait, Wait::Evidence) && was_running);
        actions.push(Action::UpdateWorkload(if is_running {
            WorkloadState::Ready
        } else {
            WorkloadState::NotReady
        }));
        actions.extend(return_unusable_quota(view)?);
    }
    Ok(actions)
}

fn make_pods(view: &View) -> Vec<Action> {
    let Ok(plan) = view.plan else { return Vec::new() };
    // If the size has just changed, the next decision has the plan for it.
    if plan.replicas != view.gang.size || !view.has_quota() {
        return Vec::new();
    }
    let may_ask = view.outcomes.refusal.is_none();
    if matches!(view.run.attempt, Attempt::Creating) {
        return Vec::from_iter(
            (may_ask && !view.awaits_foreign_pods()).then(|| Action::Create(view.missing().collect())),
        );
    }
    let pods = Vec::from_iter(view.unassigned().iter().map(|pod| (pod.pod.clone(), pod.replica)));
    let leader = view.replica(0).and_then(|leader| leader.address);
    let (unmade, spares) = (view.unmade(), spares::missing(view));
    let assign = (may_ask && !pods.is_empty()).then_some(Action::Assign { pods, leader });
    let replace =
        (may_ask && !unmade.is_empty() && !view.is_backing_off()).then_some(Action::Replace(unmade));
    let add_spares = (plan.is_replaceable() && !spares.is_empty()).then_some(Action::CreateSpares(spares));
    [assign, replace, add_spares].into_iter().flatten().collect()
}

/// Brings an edit of the failure policy to a running gang's agents.
fn patch_policy(view: &View) -> Option<Action> {
    view.run.attempt.running_since()?;
    let policy = &view.plan.ok()?.policy;
    let pods = view.replicas.iter().map(|replica| replica.pod).chain(view.spares.iter().copied());
    let outdated = Vec::from_iter(pods.filter(|pod| pod.edited_policy(policy).is_some()).cloned());
    (!outdated.is_empty()).then_some(Action::PatchPolicy(outdated))
}

fn ask_for_quota(view: &View) -> Result<Option<Action>, Query> {
    // A job that fits only with its avoided nodes must still run, or fail, in the end.
    let timeout = Seconds::from(view.job.controls.start_timeout_seconds());
    let excluding_since = view.observed.quota.and_then(|quota| quota.excluding_since);
    Ok(match view.observed.admission {
        _ if !view.are_ranks_gone() => None,
        Some(Admission::Absent) if !view.orphans().is_empty() => None,
        Some(Admission::Absent) => view.plan.ok().and_then(kueue::held).map(|_| Action::CreateWorkload),
        Some(Admission::Evicted(_)) => {
            view.confirm()?;
            Some(Action::UpdateWorkload(WorkloadState::Vacated))
        }
        _ => excluding_since
            .is_some_and(|since| view.has_come(since + timeout))
            .then_some(Action::AllowAvoidedNodes),
    })
}

/// Kueue may admit any number of pods, and the job may have no size for it. Quota that is returned never comes back,
/// so a job keeps what it has only stopped using because its bounds were lowered.
fn return_unusable_quota(view: &View) -> Result<Option<Action>, Query> {
    let (Some(quota), Ok(plan)) = (view.observed.quota, view.plan) else { return Ok(None) };
    let allowed = AllowedSizes::new(view, plan)?;
    let in_use =
        view.non_spares().chain(view.spares.iter().copied()).filter(|pod| view.now < pod.ranks_gone_by());
    let has_surplus = quota.suits(plan) && allowed.largest().is_some() && quota.admitted > Some(allowed.pods);
    let using = WorkloadState::Using { pods: allowed.pods };
    Ok((has_surplus && in_use.count() <= allowed.pods as usize).then_some(Action::UpdateWorkload(using)))
}
