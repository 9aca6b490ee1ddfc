//! The end of an attempt: what its pods go on to show, and for how long their trainers may still run.

use std::sync::Arc;

use super::start;
use crate::api::{ReplacedReplica, Stage, Stopping};
use crate::lifecycle::{
    CONFIRMATION_SECONDS, Change, EarlierTrainers, EndReason, IN_FLIGHT_SECONDS, Leaving, MAX_COUNT, Place,
    Pod, Query, Seconds, Trainer, Verdict, View, freshest_report, seconds, time,
};

/// Ends the attempt. From here on its pods belong to an earlier one, and so are deleted.
pub fn end(view: &View, ending: EndReason) -> Vec<Change> {
    let (run, stored) = (view.run, &view.job.status.progress);
    let (mut changes, mut earlier) = (Vec::from_iter(start::partial(view)), with_deleted_pods(view));
    if run.attempt.is_active() {
        let starts = run.ledger.spent.counters.starts.saturating_add(unseen_starts(view));
        changes.push(Change::MayHaveStarted(starts));
        earlier.stopping =
            Some(stopping(view, starts.saturating_add(run.attempt.awaits_first_start().into())));
    }
    if let (Some(stopping), EndReason::Superseded) = (&mut earlier.stopping, &ending) {
        stopping.superseded = true;
    }
    changes.extend([Change::End(ending), Change::EarlierTrainers(earlier)]);
    // A request for one of its pods may still be on its way, and must land before the next gang is made.
    let is_in_flight = stored.stage == Stage::Creating || stored.seats.iter().any(|replaced| !replaced.made);
    changes.extend(
        (is_in_flight && run.attempt.has_begun()).then_some(Change::BackOff(view.now + IN_FLIGHT_SECONDS)),
    );
    changes
}

/// Ends the run.
pub fn finish(view: &View, verdict: Verdict) -> Vec<Change> {
    let mut earlier = with_deleted_pods(view);
    // A failed run's pods are stopped where they are, and one may be force-deleted unseen while its ranks still save.
    let may_save = view.replicas.iter().any(|pod| pod.is_unconfirmed()) || !view.vanished().is_empty();
    if may_save && !matches!(verdict, Verdict::Succeeded) {
        earlier.stopping = Some(stopping(view, 0));
    }
    start::partial(view)
        .into_iter()
        .chain([Change::Finish(verdict), Change::EarlierTrainers(earlier)])
        .collect()
}

fn stopping(view: &View, starts_if_it_started: u32) -> Stopping {
    let (run, attempt) = (view.run.number, view.run.attempt_number);
    let pods = (pods(view, run, attempt).len() + vanished(view)).min(MAX_COUNT as usize) as u32;
    let grace = view.grace_seconds().or(view.plan.ok().map(|plan| plan.policy.grace_seconds));
    let (time, grace_seconds) = (time(view.now), grace.unwrap_or(0).min(MAX_COUNT));
    Stopping { run, attempt, pods, starts: starts_if_it_started, time, grace_seconds, superseded: false }
}

/// How many numbers the agents may have used for starts that nothing has shown. `MUSTER_RESTARTS` must never repeat.
fn unseen_starts(view: &View) -> u32 {
    // Agents skip the number of a start that they had prepared when a resize came.
    let reported_resizes = freshest_report(view.attempt_pods()).map_or(0, |report| report.resize_count);
    // A gang may have been made, and have gone, while no operator looked. But a run's first start must be number 0.
    let may_have_gone = view.run.attempt.stage() == Stage::Creating
        && view.replicas.is_empty()
        && view.run.ledger.spent.counters.starts > 0;
    u32::from(view.run.attempt.regroup().is_some() || may_have_gone)
        + view.gang.resize_count().saturating_sub(reported_resizes)
}

/// How many of the attempt's pods have gone before any kubelet saw them end.
fn vanished(view: &View) -> usize {
    let of_replica = |replaced: &ReplacedReplica| {
        let unconfirmed = replaced.ended..replaced.incarnation;
        let members = view.leaving_attempt().filter_map(|(_, member)| member);
        let seen =
            members.filter(|it| it.replica == replaced.replica && unconfirmed.contains(&it.incarnation));
        unconfirmed.len().saturating_sub(seen.count())
    };
    view.vanished().len() + view.gang.replaced.iter().map(of_replica).sum::<usize>()
}

/// A pod that never heard of its deletion trains with the others until they stop or start without it. So the wait for its
/// lease counts from now, and not from its deletion.
fn with_deleted_pods(view: &View) -> EarlierTrainers {
    let (gang, earlier) = (view.gang, view.run.earlier.clone());
    let unfenced = view.leaving_attempt().filter(|(_, member)| match member {
        Some(member) => {
            gang.replaced(member.replica).is_some_and(|replaced| replaced.ended <= member.incarnation)
        }
        None => gang.last_resize.as_ref().is_some_and(|resize| !resize.started),
    });
    let deleted = view.replicas.iter().map(|replica| replica.pod).filter(|pod| pod.is_deleted());
    let unconfirmed = unfenced.map(|(pod, _)| pod).chain(deleted).filter(|pod| pod.is_unconfirmed());
    let deadlines = unconfirmed.map(|pod| view.now + pod.fence_seconds());
    EarlierTrainers { deleted_pod_deadline: deadlines.max().or(earlier.deleted_pod_deadline), ..earlier }
}

/// A pod's status lags its ranks by a second or so. If an attempt was ended in that gap, and its ranks turn
/// out to have succeeded, it becomes the current attempt again and its ending is taken back.
pub fn undo_if_succeeded(view: &View) -> Option<Vec<Change>> {
    // Without the agent, a trainer may exit 0 because it was told to stop.
    let stopping =
        view.run.earlier.stopping.as_ref().filter(|stopping| view.gang.has_agent && !stopping.superseded)?;
    pods(view, stopping.run, stopping.attempt).iter().find(|pod| pod.exited_zero())?;
    let was_paid_for = view.run.ledger.failures.last().is_some_and(|failure| failure.time == stopping.time);
    Some([Change::UndoEnd].into_iter().chain(was_paid_for.then_some(Change::Refund)).collect())
}

/// Keeps the record of earlier trainers up to date with the pods that are leaving.
pub fn track(view: &View) -> Result<Option<Vec<Change>>, Query> {
    let mut earlier = view.run.earlier.clone();
    for pod in view.observed.pods.iter().filter(|pod| pod.was_force_deleted()) {
        // If it was stopped first, or nobody saw it being deleted, it may just have been given its whole grace period.
        let known_end = if pod.has_deadline { None } else { pod.deletion_time };
        note_vanished(
            &mut earlier,
            known_end.unwrap_or(view.now + Seconds::from(pod.grace_seconds)),
            view.now,
        );
    }
    let start = track_stopping_attempt(view, &mut earlier)?;
    let changes = Vec::from_iter(
        start.into_iter().chain((earlier != view.run.earlier).then_some(Change::EarlierTrainers(earlier))),
    );
    Ok(Some(changes).filter(|changes| !changes.is_empty()))
}

/// Forgets the attempt that ended last once its trainers have gone. Returns a start of theirs that must be counted.
fn track_stopping_attempt(view: &View, earlier: &mut EarlierTrainers) -> Result<Option<Change>, Query> {
    let Some(stopping) = earlier.stopping.take() else { return Ok(None) };
    let pods = pods(view, stopping.run, stopping.attempt);
    let some_vanished = pods.len() < stopping.pods as usize;
    // If it ended while its pods were being made, one more may yet appear.
    let requests_landed =
        view.run.attempt.not_before().min(seconds(&stopping.time).map(|end| end + IN_FLIGHT_SECONDS));
    let is_over =
        view.has_come(pods.iter().map(|pod| pod.ranks_gone_by()).chain(requests_landed).max().unwrap_or(0));
    if is_over || some_vanished {
        view.confirm()?;
    }
    if some_vanished {
        note_vanished(earlier, view.now + Seconds::from(stopping.grace_seconds), view.now);
    }
    // `MUSTER_RESTARTS` must never repeat, so a start counts unless the pods show that there was none.
    let counts = pods.iter().any(|pod| pod.trainer == Trainer::Running)
        || ((is_over || some_vanished) && may_have_started(view, &pods, some_vanished));
    let starts_if_it_started = stopping.starts.min(MAX_COUNT);
    let is_new =
        stopping.run == view.run.number && starts_if_it_started > view.run.ledger.spent.counters.starts;
    earlier.stopping = (!is_over).then_some(Stopping { pods: pods.len() as u32, ..stopping });
    Ok((counts && is_new).then_some(Change::MayHaveStarted(starts_if_it_started)))
}

/// A vanished pod is seen once at most, so the status remembers for how long its trainer may live on.
fn note_vanished(earlier: &mut EarlierTrainers, grace_end: Seconds, now: Seconds) {
    let deadline = Some(grace_end + CONFIRMATION_SECONDS).filter(|deadline| *deadline > now);
    earlier.vanished_pod_deadline = earlier.vanished_pod_deadline.max(deadline);
}

/// The pods of the last attempt that began, less the spares that never had a place.
fn pods<'a>(view: &View<'a>, run: u32, attempt: u32) -> Vec<&'a Arc<Pod>> {
    // A new run has forgotten the gang of the one before.
    let had_place = |pod: &Pod| match (run == view.run.number).then(|| view.gang.place_of(pod)) {
        Some(Place::Replica(_)) => true,
        Some(Place::Leaving(Leaving::LaterStatus)) => false,
        _ => pod.member.is_some(),
    };
    view.non_spares().filter(|pod| (pod.run, pod.attempt) == (run, attempt) && had_place(pod)).collect()
}

/// For an attempt that ended before any start was seen.
fn may_have_started(view: &View, pods: &[&Arc<Pod>], some_vanished: bool) -> bool {
    if !view.gang.has_agent {
        return some_vanished || pods.iter().any(|pod| pod.has_run() || pod.is_unconfirmed());
    }
    // A leader that was seen to end has reported its starts. Any other may have made one, if every agent was up.
    let (leaders, members): (Vec<&Arc<Pod>>, Vec<_>) =
        pods.iter().filter(|pod| pod.member.is_some()).partition(|pod| pod.replica() == Some(0));
    // A leader that is stopped just as it orders a start may not report that, and a force-deleted member cannot.
    let start_unseen = pods.len() >= view.gang.size as usize
        && (leaders.iter().any(|pod| pod.is_unconfirmed())
            || members.iter().any(|pod| pod.was_force_deleted()));
    (some_vanished || start_unseen) && members.iter().all(|pod| pod.is_unconfirmed() || pod.report.is_some())
}
