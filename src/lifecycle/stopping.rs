//! An attempt that has ended: what its pods go on to show, and for how long their trainers may still run.

use std::sync::Arc;

use super::pod::CONFIRMATION_SECONDS;
use super::roster::Roster;
use super::status::IN_FLIGHT_SECONDS;
use super::{Inputs, Pod, Role, Seconds, Todo, Trainer, ledger, seconds, time};
use crate::api::{Phase, Progress, Stage, Stopping, TrainingJobStatus};

/// A pod's status lags its ranks by a second or so. If an attempt was ended in that gap, and its ranks turn
/// out to have succeeded, it becomes the current attempt again and its ending is taken back.
pub fn undo_if_succeeded(inputs: Inputs, status: &mut TrainingJobStatus) {
    let progress = &mut status.progress;
    // Without the agent, a trainer may exit 0 because it was told to stop.
    let succeeded = |stopping: &mut Stopping| {
        progress.agent && !stopping.superseded && pods(inputs, stopping).iter().any(|pod| pod.exited_zero())
    };
    let Some(stopping) = progress.stopping.take_if(succeeded) else { return };
    status.attempt = stopping.attempt;
    progress.stage = Stage::Created;
    // The pod's report counts the start again.
    progress.starts = stopping.starts.saturating_sub(1);
    if status.failures.last().is_some_and(|failure| failure.time == stopping.time) {
        ledger::refund(status);
    }
}

/// Accounts for the stopping attempt's trainers, and forgets the attempt once none is left that can be watched.
pub fn track_stopping_pods(inputs: Inputs, status: &mut TrainingJobStatus) -> Todo {
    note_vanished_after_failure(inputs, status);
    let (now, progress) = (inputs.now, &mut status.progress);
    for pod in inputs.observed.pods.iter().filter(|pod| pod.was_force_deleted()) {
        // If nobody saw it being deleted, it may just have been given its whole grace period.
        note_straggler(progress, pod.deletion_time.unwrap_or(now + Seconds::from(pod.grace_seconds)), now);
    }
    let Some(mut stopping) = progress.stopping.take() else { return Todo::default() };
    let pods = pods(inputs, &stopping);
    let some_vanished = pods.len() < stopping.pods as usize;
    if some_vanished {
        note_straggler(progress, now + Seconds::from(stopping.grace_seconds), now);
    }
    // If it ended while its pods were being made, one more may yet appear.
    let requests_landed =
        seconds(&progress.retry_time).min(seconds(&stopping.time).map(|end| end + IN_FLIGHT_SECONDS));
    let over_time = pods.iter().map(|pod| pod.ranks_gone_by()).chain(requests_landed).max().unwrap_or(0);
    let is_over = now >= over_time;

    // `MUSTER_RESTARTS` must never repeat, so a start counts unless the pods show that there was none.
    let shows_start = pods.iter().any(|pod| pod.trainer == Trainer::Running);
    if stopping.run == status.run
        && (shows_start || ((is_over || some_vanished) && may_have_started(&pods, some_vanished, progress)))
    {
        progress.starts = progress.starts.max(stopping.starts);
    }
    if !is_over {
        stopping.pods = pods.len() as u32;
        progress.stopping = Some(stopping);
    }
    Todo { needs_live_view: is_over || some_vanished, ..Todo::wait_until([over_time]) }
}

/// A failed run's pods are stopped where they are, and one may be force-deleted unseen while its ranks still save.
fn note_vanished_after_failure(inputs: Inputs, status: &mut TrainingJobStatus) {
    let is_releasing = status.phase == Some(Phase::Failed) && !status.progress.held.is_empty();
    if let Some(end) = seconds(&status.completion_time)
        && is_releasing
        && status.progress.stage == Stage::Created
        && let roster = Roster::new(inputs, status)
        && roster.has_vanished_pods()
    {
        let grace = roster.grace_seconds().max(inputs.plan.ok().map(|plan| plan.policy.grace_seconds));
        note_straggler(&mut status.progress, end + grace.map_or(0, Seconds::from), inputs.now);
    }
}

/// A vanished pod is seen once at most, so the status remembers for how long its trainer may live on.
fn note_straggler(progress: &mut Progress, grace_end: Seconds, now: Seconds) {
    if grace_end + CONFIRMATION_SECONDS > now {
        progress.straggler_time = progress.straggler_time.take().max(time(grace_end + CONFIRMATION_SECONDS));
    }
}

fn pods<'a>(inputs: Inputs<'a>, stopping: &Stopping) -> Vec<&'a Arc<Pod>> {
    let own =
        inputs.observed.pods.iter().filter(|pod| *pod.job_uid == inputs.job.uid && pod.role != Role::Spare);
    own.filter(|pod| (pod.run, pod.attempt) == (stopping.run, stopping.attempt)).collect()
}

fn may_have_started(pods: &[&Arc<Pod>], some_vanished: bool, progress: &Progress) -> bool {
    if !progress.agent {
        return some_vanished || pods.iter().any(|pod| pod.has_run() || pod.is_unconfirmed());
    }
    // A leader that was seen to end has reported its starts. Any other may have made one, if every agent was up.
    let (leaders, members): (Vec<&Arc<Pod>>, Vec<_>) =
        pods.iter().filter(|pod| pod.role != Role::Unseated).partition(|pod| pod.replica == 0);
    // A leader that is stopped just as it orders a start may not report that, and a force-deleted member cannot.
    let start_unseen = pods.len() >= progress.replicas as usize
        && (leaders.iter().any(|pod| pod.is_unconfirmed())
            || members.iter().any(|pod| pod.was_force_deleted()));
    (some_vanished || start_unseen) && members.iter().all(|pod| pod.is_unconfirmed() || pod.report.is_some())
}
