//! Which pod is which replica, once spares have been used or the gang has been resized.
//!
//! The status alone says so, and a pod's own metadata follows. A pod goes from spare to replica to unseated, and
//! never back. So a pod that has run and is still a replica has been one of every gang since, none of which could
//! run without it. It knows when their leases end, and no agent starts at a new size without such a pod.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use super::roster::{Roster, is_later, is_of_last_gang, is_waiting_spare, resizes};
use super::{
    Action, Inputs, NEVER, NO_REPLICA, Observed, Pod, Role, Seconds, Todo, Trainer, remedy, replacement,
    seconds, time, wording,
};
use crate::api::TrainingJobStatus;
use crate::protocol::{Cause, MemberId, Report};

/// After this long, a leader that does not answer is taken to be behind a NetworkPolicy, and to have started.
const POLL_SECONDS: Seconds = 10;
/// The same for one that has answered before. Its node may have died, which Kubernetes shows within this time.
const NODE_SECONDS: Seconds = 60;
/// How long an unseated pod is kept. Deleting it sooner could stop the ranks before the others know their places.
const UNSEATED_SECONDS: Seconds = 10;

/// What was seen, with each of the attempt's pods in the place that the status gives it.
pub fn view<'a>(inputs: Inputs<'a>, status: &TrainingJobStatus) -> Cow<'a, Observed> {
    let mut observed = placed(inputs, status);
    if let Some(spares) = status.progress.spares.as_ref().filter(|spares| !spares.joining.is_empty()) {
        let is_joining = |pod: &Pod| {
            pod.trainer == Trainer::Running
                && pod.spare.is_some_and(|number| spares.joining.contains(&number))
        };
        for pod in observed.to_mut().pods.iter_mut().filter(|pod| is_joining(pod)) {
            Arc::make_mut(pod).trainer = Trainer::Meeting;
        }
    }
    observed
}

fn placed<'a>(Inputs { job, observed, .. }: Inputs<'a>, status: &TrainingJobStatus) -> Cow<'a, Observed> {
    let (progress, mut placed) = (&status.progress, Cow::Borrowed(observed));
    if progress.seating.is_none() && progress.spares.is_none() {
        return placed;
    }
    let firsts: HashMap<_, _> =
        progress.seating.iter().flat_map(|seating| &seating.pods).map(String::as_str).zip(0..).collect();
    for (index, pod) in observed.pods.iter().enumerate().filter(|(_, pod)| *pod.job_uid == job.uid) {
        if is_of_last_gang(pod, status)
            && !is_later(pod, status)
            && let Some(pod) = corrected(pod, firsts.get(pod.short_name()).copied(), status)
        {
            placed.to_mut().pods[index] = Arc::new(pod);
        }
    }
    placed
}

/// The pod as the status has it, if that differs. `first_of` is the replica that the last resize gave it.
fn corrected(pod: &Pod, first_of: Option<u32>, status: &TrainingJobStatus) -> Option<Pod> {
    let (progress, seating) = (&status.progress, resizes(status));
    let own = (pod.role == Role::Replica && pod.seating == seating).then(|| pod.member());
    let as_spare = progress.seats.iter().find(|seat| seat.spare.is_some() && seat.spare == pod.spare);
    let member = (as_spare.map(|seat| MemberId { replica: seat.replica, incarnation: seat.incarnation }))
        .or(first_of.map(|replica| MemberId { replica, incarnation: 0 }))
        .or(own);
    let role = match member {
        Some(_) if member == own => Role::Replica,
        Some(_) => Role::Unassigned,
        None if is_waiting_spare(pod, status) => Role::Spare,
        None => Role::Unseated,
    };
    // A report of an earlier size names pods by the places that they had then.
    let is_stale = |report: &Report| report.resize_count != seating && !report.silent.is_empty();
    if role == pod.role && !pod.report.as_deref().is_some_and(is_stale) {
        return None;
    }
    let MemberId { replica, incarnation } =
        member.unwrap_or(MemberId { replica: NO_REPLICA, incarnation: 0 });
    let mut pod = Pod { role, replica, incarnation, ..pod.clone() };
    if let Some(report) = pod.report.as_deref_mut().filter(|report| is_stale(report)) {
        report.silent.clear();
    }
    Some(pod)
}

/// Notes that the ranks have started in their new places. No probe shows that, since each has passed before.
pub fn notice_start(inputs: Inputs, status: &mut TrainingJobStatus) -> Todo {
    let Some(seated_time) = seconds(&status.progress.seated_time) else { return Todo::default() };
    let observed = placed(inputs, status);
    let roster = Roster::new(Inputs { observed: &observed, ..inputs }, status);
    let mut reports = roster.gang.iter().filter_map(|pod| pod.report.as_deref());
    let is_reported = reports.any(|report| replacement::tells_of_last_start(report, status));
    let are_all_up = roster.missing().next().is_none()
        && roster
            .gang
            .iter()
            .all(|pod| pod.role == Role::Replica && pod.is_ready() && pod.unreachable_time.is_none());
    let (answers, has_answered) =
        roster.pod(0).map_or((false, false), |leader| (leader.answers, leader.report.is_some()));
    let presumed_time = seated_time + if has_answered { NODE_SECONDS } else { POLL_SECONDS };
    let is_presumed = are_all_up && !answers && inputs.now >= presumed_time;
    if !(is_reported || is_presumed) {
        return Todo::wait_until([presumed_time]);
    }
    let progress = &mut status.progress;
    progress.seated_time = None;
    if let Some(spares) = &mut progress.spares {
        spares.joining.clear();
    }
    // Only a report proves that the pods before them run nothing.
    if is_reported {
        progress.seats.iter_mut().for_each(|seat| seat.ended = seat.incarnation);
        progress.seating.iter_mut().for_each(|seating| seating.started = true);
    }
    Todo::default()
}

/// Whether a pod's agent has ended the attempt for want of a peer that it had at an earlier size.
pub fn gave_up_before_resize(pod: &Pod, status: &TrainingJobStatus) -> bool {
    pod.report.as_ref().is_some_and(|report| report.resize_count < resizes(status))
        && pod
            .verdict()
            .is_some_and(|verdict| matches!(verdict.cause, Cause::Lost | Cause::Stopped | Cause::Reassigned))
}

/// Tells the pods that have a new place.
pub fn assign(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) -> Todo {
    let pods: Vec<_> = roster.unassigned().cloned().collect();
    match &inputs.observed.refusal {
        _ if pods.is_empty() => Todo::default(),
        None => {
            status.progress.seated_time = status.progress.seated_time.take().and(time(inputs.now));
            Todo::act(Action::Assign { pods, leader: roster.pod(0).and_then(|leader| leader.address) })
        }
        Some(refusal) => {
            status.message = wording::line(refusal.why());
            Todo::wait_until([remedy::retry_time(inputs, status)])
        }
    }
}

/// When the unseated pods may be deleted.
pub fn deletion_time(roster: &Roster, status: &TrainingJobStatus) -> Seconds {
    match seconds(&status.progress.seated_time) {
        None => 0,
        Some(_) if roster.unassigned().next().is_some() => NEVER,
        Some(seated_time) => seated_time + UNSEATED_SECONDS,
    }
}
