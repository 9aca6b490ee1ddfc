//! The end of an attempt: what its pods go on to show, and for how long their trainers may still run.

use std::sync::Arc;

use super::start;
use crate::api::{ReplacedReplica, Stage, Stopping};
use crate::lifecycle::{
    Attempt, CONFIRMATION_SECONDS, Change, Ending, Fence, IN_FLIGHT_SECONDS, Leaving, MAX_COUNT, Place, Pod,
    Query, Seconds, Trainer, Verdict, View, freshest_report, seconds, time,
};

/// Ends the attempt. From here on its pods belong to an earlier one, and so are deleted.
pub fn end(view: &View, ending: Ending) -> Vec<Change> {
    let (run, stored) = (view.run, &view.job.status.progress);
    let (mut changes, mut fence) = (Vec::from_iter(start::partial(view)), fence_for_replaced(view));
    if run.attempt.is_active() {
        let starts = run.ledger.counters.starts.saturating_add(unseen_starts(view));
        let pods = pods(view, run.number, run.attempt_number).len() + vanished(view);
        changes.push(Change::MayHaveStarted(starts));
        fence.stopping = Some(Stopping {
            run: run.number,
            attempt: run.attempt_number,
            pods: pods.min(MAX_COUNT as usize) as u32,
            starts: starts.saturating_add(run.attempt.awaits_first_start().into()),
            time: time(view.now),
            grace_seconds: view.grace_seconds().or(planned_grace(view)).unwrap_or(0).min(MAX_COUNT),
            superseded: false,
        });
    }
    if let (Some(stopping), Ending::Superseded) = (&mut fence.stopping, &ending) {
        stopping.superseded = true;
    }
    changes.extend([Change::End(ending), Change::Fence(fence)]);
    // A request for one of its pods may still be on its way, and must land before the next gang is made.
    let is_in_flight = stored.stage == Stage::Creating || stored.seats.iter().any(|replaced| !replaced.made);
    changes.extend(
        (is_in_flight && run.attempt.has_begun()).then_some(Change::BackOff(view.now + IN_FLIGHT_SECONDS)),
    );
    changes
}

/// Ends the run.
pub fn finish(view: &View, verdict: Verdict) -> Vec<Change> {
    let changes = [Change::Finish(verdict), Change::Fence(fence_for_replaced(view))];
    start::partial(view).into_iter().chain(changes).collect()
}

/// How many numbers the agents may have used for starts that nothing has shown. `MUSTER_RESTARTS` must never repeat.
fn unseen_starts(view: &View) -> u32 {
    // Agents skip the number of a start that they had prepared when a resize came.
    let reported_resizes = freshest_report(view.members()).map_or(0, |report| report.resize_count);
    u32::from(view.run.attempt.regroup().is_some())
        + view.gang.resize_count().saturating_sub(reported_resizes)
}

/// How many of the attempt's pods have gone before any kubelet saw them end.
fn vanished(view: &View) -> usize {
    let of_replica = |replaced: &ReplacedReplica| {
        let unconfirmed = replaced.ended..replaced.incarnation;
        let members = view.former().filter_map(|(_, member)| member);
        let seen =
            members.filter(|it| it.replica == replaced.replica && unconfirmed.contains(&it.incarnation));
        unconfirmed.len().saturating_sub(seen.count())
    };
    match view.run.attempt.stage() {
        Stage::Created => view.vanished().count() + view.gang.replaced.iter().map(of_replica).sum::<usize>(),
        Stage::Waiting | Stage::Creating => 0,
    }
}

fn planned_grace(view: &View) -> Option<u32> {
    Some(view.plan.ok()?.policy.grace_seconds)
}

/// A pod that never heard of its deletion trains with the others until they start without it. So the wait for its
/// lease counts from now, and not from its deletion.
fn fence_for_replaced(view: &View) -> Fence {
    let (gang, fence) = (view.gang, view.run.fence.clone());
    let unfenced = view.former().filter(|(_, member)| match member {
        Some(member) => {
            gang.replaced(member.replica).is_some_and(|replaced| replaced.ended <= member.incarnation)
        }
        None => gang.last_resize.as_ref().is_some_and(|resize| !resize.has_started),
    });
    let deadlines =
        unfenced.filter(|(pod, _)| pod.is_unconfirmed()).map(|(pod, _)| view.now + pod.fence_seconds());
    Fence { replaced_pod_deadline: deadlines.max().or(fence.replaced_pod_deadline), ..fence }
}

/// A pod's status lags its ranks by a second or so. If an attempt was ended in that gap, and its ranks turn
/// out to have succeeded, it becomes the current attempt again and its ending is taken back.
pub fn undo_if_succeeded(view: &View) -> Option<Vec<Change>> {
    // Without the agent, a trainer may exit 0 because it was told to stop.
    let stopping =
        view.run.fence.stopping.as_ref().filter(|stopping| view.gang.has_agent && !stopping.superseded)?;
    pods(view, stopping.run, stopping.attempt).iter().find(|pod| pod.exited_zero())?;
    let was_paid_for = view.run.ledger.failures.last().is_some_and(|failure| failure.time == stopping.time);
    Some([Change::UndoEnd].into_iter().chain(was_paid_for.then_some(Change::Refund)).collect())
}

/// Accounts for trainers that may outlive their pods, and forgets the stopping attempt once none of its can be watched.
pub fn track(view: &View) -> Result<Option<Vec<Change>>, Query> {
    let (run, now) = (view.run, view.now);
    // If nobody saw a pod being deleted, it may just have been given its whole grace period.
    let force_deleted = view.observed.pods.iter().filter(|pod| pod.was_force_deleted());
    let grace_ends =
        force_deleted.map(|pod| pod.deletion_time.unwrap_or(now + Seconds::from(pod.grace_seconds)));
    let mut grace_end = grace_ends.max().max(vanished_after_failure(view));
    let (mut stopping, mut changes) = (run.fence.stopping.clone(), Vec::new());
    if let Some(old) = stopping.take() {
        let pods = pods(view, old.run, old.attempt);
        let some_vanished = pods.len() < old.pods as usize;
        // If it ended while its pods were being made, one more may yet appear.
        let requests_landed =
            run.attempt.not_before().min(seconds(&old.time).map(|end| end + IN_FLIGHT_SECONDS));
        let is_over = view
            .has_come(pods.iter().map(|pod| pod.ranks_gone_by()).chain(requests_landed).max().unwrap_or(0));
        if is_over || some_vanished {
            view.confirm()?;
        }
        grace_end = grace_end.max(some_vanished.then_some(now + Seconds::from(old.grace_seconds)));
        // `MUSTER_RESTARTS` must never repeat, so a start counts unless the pods show that there was none.
        let counts = pods.iter().any(|pod| pod.trainer == Trainer::Running)
            || ((is_over || some_vanished) && may_have_started(view, &pods, some_vanished));
        if counts && old.run == run.number && old.starts.min(MAX_COUNT) > run.ledger.counters.starts {
            changes.push(Change::MayHaveStarted(old.starts));
        }
        stopping = (!is_over).then_some(Stopping { pods: pods.len() as u32, ..old });
    }
    // A vanished pod is seen once at most, so the status remembers for how long its trainer may live on.
    let deadline = grace_end.map(|end| end + CONFIRMATION_SECONDS).filter(|deadline| *deadline > now);
    let fence =
        Fence { stopping, vanished_pod_deadline: deadline.max(run.fence.vanished_pod_deadline), ..run.fence };
    changes.extend((fence != run.fence).then_some(Change::Fence(fence)));
    Ok(Some(changes).filter(|changes| !changes.is_empty()))
}

/// A failed run's pods are stopped where they are, and one may be force-deleted unseen while its ranks still save.
fn vanished_after_failure(view: &View) -> Option<Seconds> {
    let Attempt::Finished(finish) = view.run.attempt else { return None };
    let is_releasing = !finish.has_succeeded && finish.stage == Stage::Created && !view.run.held.is_empty();
    let grace = view.grace_seconds().max(planned_grace(view)).map_or(0, Seconds::from);
    (is_releasing && view.vanished().next().is_some()).then_some(finish.time? + grace)
}

/// The pods of the last attempt that began, less the spares that never had a place.
fn pods<'a>(view: &View<'a>, run: u32, attempt: u32) -> Vec<&'a Arc<Pod>> {
    // A new run has forgotten the gang of the one before.
    let had_place = |pod: &Pod| match (run == view.run.number).then(|| view.gang.place_of(pod)) {
        Some(Place::Replica(_)) => true,
        Some(Place::Leaving(Leaving::LaterStatus)) => false,
        _ => pod.member.is_some(),
    };
    view.trainers().filter(|pod| (pod.run, pod.attempt) == (run, attempt) && had_place(pod)).collect()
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
