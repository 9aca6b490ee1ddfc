//! Removes earlier pods, a finished gang's containers, and reservations.

use std::sync::Arc;

use super::Action;
use crate::api::{Held, Stage};
use crate::lifecycle::{Attempt, Finish, Leaving, Place, Pod, Query, Seconds, View, Wait, wanted_objects};
use crate::scheduling::kueue::Admission;

/// After success the other agents exit by themselves. Stopping one sooner would mark its pod as failed.
const LINGER_SECONDS: Seconds = 30;
/// How long a pod that a resize leaves out is kept. Its deletion would stop the ranks before the others know their places.
const LEFT_OUT_SECONDS: Seconds = 10;

pub fn clean_up(view: &View, wait: &Wait) -> Result<Vec<Action>, Query> {
    let mut actions = vec![delete_leaving(view), unlabel(view)];
    let release = release(view, wait)?;
    if let Attempt::Finished(Finish { time: Some(end), has_succeeded, .. }) = view.run.attempt {
        let controls = &view.job.controls;
        let has_expired = |ttl: Option<u32>| ttl.is_some_and(|ttl| view.has_come(end + Seconds::from(ttl)));
        if has_expired(controls.pod_ttl_seconds_after_finished) {
            actions.push(act_on(view.replicas.iter().map(|replica| replica.pod), Action::Delete));
        } else {
            actions.extend(stop_gang(view, if has_succeeded { end + LINGER_SECONDS } else { end }));
        }
        actions
            .extend([release, has_expired(controls.ttl_seconds_after_finished).then_some(Action::DeleteJob)]);
    } else {
        actions.push(release);
    }
    Ok(actions.into_iter().flatten().collect())
}

fn delete_leaving(view: &View) -> Option<Action> {
    let assigned_at = view.run.attempt.regroup().and_then(|regroup| regroup.assigned_at);
    let are_all_told =
        assigned_at.is_none_or(|time| view.unassigned().is_empty() && view.has_come(time + LEFT_OUT_SECONDS));
    let due = view.leaving.iter().filter(|(pod, why)| match why {
        Leaving::LeftOut => are_all_told,
        // Another operator may have begun this attempt since the job was read.
        Leaving::LaterStatus if !view.run.attempt.has_begun() => {
            (pod.run, pod.attempt) != (view.run.number, view.run.attempt_number)
        }
        _ => true,
    });
    act_on(due.map(|(pod, _)| *pod), Action::Delete)
}

/// A replaced pod that may never end would stay behind the gang's Services, beside its replacement.
fn unlabel(view: &View) -> Option<Action> {
    let given_up = view.leaving_attempt().filter(|(pod, member)| {
        match member.and_then(|it| view.gang.replaced(it.replica)) {
            // One whose node is going is still saving, for which its peers may look up its name.
            Some(replaced) => (replaced.lost && pod.departure.is_none()) || replaced.started,
            None => pod.is_deleted() && pod.node.is_some() && view.gang.place_of(pod) != Place::Spare,
        }
    });
    let lingering = given_up.map(|(pod, _)| pod).filter(|pod| !pod.has_ended() && !pod.attempt_id.is_empty());
    let pods = Vec::from_iter(lingering.cloned());
    (!pods.is_empty()).then_some(Action::Unlabel(pods))
}

/// The action on those of the pods that are not being deleted already, if there are any.
fn act_on<'a>(
    pods: impl IntoIterator<Item = &'a Arc<Pod>>,
    action: fn(Vec<Arc<Pod>>) -> Action,
) -> Option<Action> {
    let pods: Vec<_> = pods.into_iter().filter(|pod| !pod.is_deleted()).cloned().collect();
    (!pods.is_empty()).then(|| action(pods))
}

/// Stops a finished gang's sidecars at once, and its trainers from `stop_time`.
fn stop_gang(view: &View, stop_time: Seconds) -> [Option<Action>; 2] {
    let active =
        view.replicas.iter().map(|replica| replica.pod).filter(|pod| !pod.finished && !pod.is_deleted());
    // Only a kubelet can stop a pod, so one that has none is deleted instead.
    let (stranded, active): (Vec<_>, Vec<_>) =
        active.partition(|pod| pod.node.is_none() || pod.lost_time().is_some_and(|time| view.has_come(time)));
    let is_due = |pod: &&Arc<Pod>| {
        !pod.has_deadline && (pod.sidecars || (!pod.has_ended() && view.has_come(stop_time)))
    };
    [act_on(active.into_iter().filter(is_due), Action::Stop), act_on(stranded, Action::Delete)]
}

fn release(view: &View, wait: &Wait) -> Result<Option<Action>, Query> {
    let wanted = wanted_objects(view, wait);
    let held = view.run.held.iter().cloned().chain(late_workload(view, wait));
    let unwanted = Vec::from_iter(held.filter(|object| !wanted.contains(object)));
    if unwanted.is_empty() || !view.are_ranks_gone() {
        return Ok(None);
    }
    // A cache that shows the whole gang cannot be hiding a pod that still runs.
    let seen = view.replicas.iter().filter(|pod| !pod.gone).count();
    if view.run.attempt.stage() != Stage::Created || seen != view.gang.size as usize {
        view.confirm()?;
    }
    Ok(Some(Action::Release(unwanted)))
}

/// A request to make it may have landed only after it was given back.
fn late_workload(view: &View, wait: &Wait) -> Option<Held> {
    let exists = !matches!(view.observed.admission, None | Some(Admission::Absent | Admission::Unknown(_)));
    let workload = view.run.workload(view.plan.ok()).filter(|_| exists && matches!(wait, Wait::Resumption));
    workload
        .filter(|workload| !view.run.held.contains(workload) && !view.outcomes.released.contains(workload))
}
