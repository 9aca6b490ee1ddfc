//! The last part of a decision: it removes earlier pods, a finished gang's containers, and reservations.

use std::sync::Arc;

use super::roster::Roster;
use super::{Action, Inputs, Pod, Role, Seconds, Todo, job, seating, seconds};
use crate::api::{Held, Phase, Stage, TrainingJobStatus};
use crate::scheduling;

/// After success the other agents exit by themselves. Stopping one sooner would mark its pod as failed.
const LINGER_SECONDS: Seconds = 30;

pub fn clean_up(inputs: Inputs, status: &mut TrainingJobStatus) -> Todo {
    let roster = Roster::new(inputs, status);
    let unseated_time = seating::deletion_time(&roster, status);
    let is_due = |pod: &&Arc<Pod>| pod.role != Role::Unseated || inputs.now >= unseated_time;
    let todo = act_on(roster.leaving.iter().copied().filter(is_due), Action::Delete).and(unlabel(&roster));
    let todo = todo.and(Todo::wait_until([unseated_time]));
    let release = hold_and_release(inputs, &roster, status);
    let Some(end) = seconds(&status.completion_time) else { return todo.and(release) };

    let controls = &inputs.job.controls;
    let [pod_expiry, job_expiry] =
        [controls.pod_ttl_seconds_after_finished, controls.ttl_seconds_after_finished]
            .map(|ttl| Some(end + Seconds::from(ttl?)));
    let has_come = |expiry: Option<Seconds>| expiry.is_some_and(|expiry| inputs.now >= expiry);
    let wind_down = if has_come(pod_expiry) {
        act_on(roster.gang.iter().copied(), Action::Delete)
    } else {
        let stop_time = if status.phase == Some(Phase::Succeeded) { end + LINGER_SECONDS } else { end };
        stop_gang(&roster, stop_time, inputs.now).and(Todo::wait_until(pod_expiry))
    };
    let expire =
        if has_come(job_expiry) { Todo::act(Action::DeleteJob) } else { Todo::wait_until(job_expiry) };
    todo.and(wind_down).and(release).and(expire)
}

/// A replaced pod that may never end would stay behind the gang's Services, beside its replacement.
fn unlabel(roster: &Roster) -> Todo {
    let lingers = |pod: &&Arc<Pod>| {
        // One whose node is going is still saving, for which its peers may look up its name.
        let is_given_up = roster
            .seat(pod.replica)
            .is_some_and(|seat| (seat.lost && pod.departure.is_none()) || seat.started)
            || (pod.role == Role::Unseated && pod.is_deleted() && pod.node.is_some());
        is_given_up && !pod.has_ended() && !pod.attempt_id.is_empty()
    };
    let pods: Vec<_> = roster.replaced.iter().copied().filter(lingers).cloned().collect();
    if pods.is_empty() { Todo::default() } else { Todo::act(Action::Unlabel(pods)) }
}

/// The action on those of the pods that are not being deleted already, if there are any.
fn act_on<'a>(pods: impl IntoIterator<Item = &'a Arc<Pod>>, action: fn(Vec<Arc<Pod>>) -> Action) -> Todo {
    let pods: Vec<_> = pods.into_iter().filter(|pod| !pod.is_deleted()).cloned().collect();
    if pods.is_empty() { Todo::default() } else { Todo::act(action(pods)) }
}

/// Stops a finished gang's sidecars at once, and its trainers from `stop_time`.
fn stop_gang(roster: &Roster, stop_time: Seconds, now: Seconds) -> Todo {
    let active = roster.gang.iter().copied().filter(|pod| !pod.finished && !pod.is_deleted());
    // Only a kubelet can stop a pod, so one that has none is deleted instead.
    let (stranded, active): (Vec<_>, Vec<_>) = active.partition(|pod| pod.node.is_none() || pod.is_lost(now));
    let alive = active.iter().filter(|pod| !pod.has_ended());
    let deadlines = Todo::wait_until(alive.flat_map(|pod| pod.lost_time().into_iter().chain([stop_time])));
    let due = |pod: &&Arc<Pod>| !pod.stopping && (pod.sidecars || (!pod.has_ended() && now >= stop_time));
    act_on(active.into_iter().filter(due), Action::Stop).and(act_on(stranded, Action::Delete)).and(deadlines)
}

/// An object is listed as held before it is made, and until it is known to be released.
fn hold_and_release(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) -> Todo {
    let wanted = wanted(inputs, status);
    let held = &mut status.progress.held;
    let unwanted: Vec<_> = held.iter().filter(|object| !wanted.contains(object)).cloned().collect();
    let new: Vec<_> = wanted.into_iter().filter(|object| !held.contains(object)).collect();
    held.extend(new);
    if unwanted.is_empty() {
        return Todo::default();
    }
    if !roster.are_ranks_gone(inputs.now) {
        return Todo::wait_until([roster.ranks_gone_by()]);
    }
    // A cache that shows the whole gang cannot be hiding a pod that still runs.
    let seen = roster.gang.iter().filter(|pod| !pod.gone).count();
    let shows_whole_gang = status.progress.stage == Stage::Created && seen == roster.replicas as usize;
    Todo { needs_live_view: !shows_whole_gang, ..Todo::act(Action::Release(unwanted)) }
}

fn wanted(inputs: Inputs, status: &TrainingJobStatus) -> Vec<Held> {
    match (status.phase, inputs.plan) {
        (Some(Phase::Succeeded | Phase::Failed | Phase::Suspended), _) => Vec::new(),
        (Some(Phase::Queued), Ok(plan)) => scheduling::held_in_queue(plan),
        (_, Ok(plan)) => job::workload(Some(plan), status)
            .into_iter()
            .chain(scheduling::held_with_pods(plan, status.attempt))
            .collect(),
        (_, Err(_)) => status.progress.held.clone(),
    }
}
