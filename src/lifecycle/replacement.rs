//! Replacing some of a gang's pods while the others keep their nodes.
//!
//! The operator only says who sits where. The agents' lease keeps old ranks from running beside new ones, so a
//! replacement can be made while the pod before it still saves, or while nothing is known of that pod.

use std::collections::BTreeSet;

use super::roster::{Roster, resizes};
use super::{Inputs, Pod, Role, Seconds, Trainer, ledger, seconds, time};
use crate::api::{Seat, Stage, TrainingJobStatus};
use crate::protocol::{Replacements, Report};

/// The status and each replacement's orders list the seats. Past this many, a new attempt begins with none.
const MAX_SEATS: usize = 48;

/// Whether the gang can go on once these replicas have new pods.
pub fn is_possible(
    inputs: Inputs,
    roster: &Roster,
    status: &TrainingJobStatus,
    lost: &BTreeSet<u32>,
) -> bool {
    let progress = &status.progress;
    let allowed = inputs.plan.is_ok_and(|plan| plan.is_replaceable() && plan.policy.in_place);
    // Pods of a release that could not wait for a replacement have no hash.
    let agents_wait = roster.gang.iter().all(|pod| pod.template_hash.is_some() && pod.verdict().is_none());
    // Only an agent that has worked in the gang can tell a new leader how long the old leases last.
    let has_survivor = roster.gang.iter().any(|pod| {
        pod.trainer == Trainer::Running && pod.unreachable_time.is_none() && !lost.contains(&pod.replica)
    });
    let seats = progress.seats.len() + lost.iter().filter(|replica| roster.seat(**replica).is_none()).count();
    // Survivors do not hold their devices for ever while one replacement after another is lost.
    let timeout = Seconds::from(inputs.job.controls.start_timeout_seconds());
    let is_overdue = seconds(&progress.replacing_time).is_some_and(|since| inputs.now >= since + timeout);
    (allowed && progress.stage == Stage::Created && agents_wait && has_survivor)
        && !(lost.is_empty() || seats > MAX_SEATS || is_overdue)
}

/// Gives these replicas their next incarnation. From here on their pods are leaving.
pub fn begin(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus, lost: &BTreeSet<u32>) {
    let progress = &mut status.progress;
    for &replica in lost {
        let old = roster.seat(replica).unwrap_or(Seat { replica, ..Seat::default() });
        let is_lost = old.lost
            || roster.pod(replica).is_some_and(|pod| pod.departure.is_some() || is_lost_by_silence(pod));
        let seat = Seat {
            incarnation: old.incarnation.saturating_add(1),
            made: false,
            started: false,
            lost: is_lost,
            spare: None,
            ..old
        };
        progress.seats.retain(|seat| seat.replica != replica);
        progress.seats.push(seat);
    }
    progress.seats.sort_by_key(|seat| seat.replica);
    progress.replacing_time = progress.replacing_time.take().or(time(inputs.now));
    progress.running_time = None;
    // Its kubelet may have confirmed a pod's end already, and a deleted pod is seen only once.
    note_ends(&Roster::new(inputs, status), status);
}

/// For a pod that must be replaced: whether that is because nothing is heard of it.
pub fn is_lost_by_silence(pod: &Pod) -> bool {
    !pod.has_ended() && (pod.unreachable_time.is_some() || !pod.was_interrupted())
}

/// Brings the seats up to date with their pods.
pub fn observe(roster: &Roster, status: &mut TrainingJobStatus) {
    for seat in &mut status.progress.seats {
        seat.made |= roster.pod(seat.replica).is_some();
    }
    note_ends(roster, status);
}

fn note_ends(roster: &Roster, status: &mut TrainingJobStatus) {
    for seat in &mut status.progress.seats {
        while roster.was_seen_to_end(seat.replica, seat.ended) {
            seat.ended += 1;
        }
    }
}

/// Notes the replacements whose ranks have started. When all have, the gang runs again.
pub fn notice_starts(roster: &Roster, status: &mut TrainingJobStatus, now: Seconds) {
    let progress = &mut status.progress;
    for seat in &mut progress.seats {
        if roster.pod(seat.replica).is_some_and(|pod| pod.has_started()) {
            // A spare's start may only have been presumed.
            let ended = if seat.spare.is_some() { seat.ended } else { seat.incarnation };
            *seat = Seat { started: true, ended, lost: false, ..*seat };
        }
    }
    if progress.replacing_time.is_none()
        || progress.seated_time.is_some()
        || !progress.seats.iter().all(|seat| seat.started)
    {
        return;
    }
    progress.replacing_time = None;
    let reported = ledger::freshest_report(roster.gang.iter().copied());
    let started =
        reported.filter(|report| tells_of_last_start(report, status)).and_then(|report| report.started_at);
    if started.is_none() {
        status.progress.starts = status.progress.starts.saturating_add(1);
    }
    ledger::record_start(status, started.unwrap_or(now).min(now));
}

/// Whether the report is of a start that had the present pods in their present places.
pub fn tells_of_last_start(report: &Report, status: &TrainingJobStatus) -> bool {
    report.started_at.is_some()
        && (report.resize_count, report.replacements) == (resizes(status), count(status))
}

/// Notes how long the replaced pods of an ending attempt may still run. One that never heard of its deletion works
/// with the others until its replacement has started, so the wait counts from now and not from the deletion.
pub fn note_unfenced(roster: &Roster, status: &mut TrainingJobStatus, now: Seconds) {
    let progress = &mut status.progress;
    let is_unfenced = |pod: &Pod| match pod.role {
        Role::Unseated => progress.seating.as_ref().is_some_and(|seating| !seating.started),
        _ => progress.seats.iter().any(|seat| seat.replica == pod.replica && seat.ended <= pod.incarnation),
    };
    let unfenced = roster.replaced.iter().filter(|pod| pod.is_unconfirmed() && is_unfenced(pod));
    let fence_time = unfenced.map(|pod| now + pod.fence_seconds()).max().and_then(time);
    progress.fence_time = fence_time.or(progress.fence_time.take());
}

/// How many pods of the attempt have been replaced at its present size.
pub fn count(status: &TrainingJobStatus) -> u32 {
    status.progress.seats.iter().fold(0, |sum, seat| seat.incarnation.saturating_add(sum))
}

/// What a pod that is made now must know of the attempt's replacements.
pub fn replacements(status: &TrainingJobStatus) -> Replacements {
    let seats = status.progress.seats.iter();
    Replacements {
        resize_count: resizes(status),
        incarnations: seats.clone().map(|seat| (seat.replica, seat.incarnation)).collect(),
        unconfirmed: seats.filter(|seat| seat.ended < seat.incarnation).map(|seat| seat.replica).collect(),
        paid: status.restarts.saturating_sub(ledger::agents_counters(status).restarts),
    }
}

/// Why the replacements that are under way cannot join the other pods, if they cannot.
pub fn obstacle(inputs: Inputs, roster: &Roster) -> Option<&'static str> {
    let images = |is_new: bool| {
        let pods = roster.gang.iter().filter(|pod| roster.is_awaited(pod.replica) == is_new);
        BTreeSet::from_iter(pods.filter_map(|pod| pod.image_id.as_deref()))
    };
    let (new_images, old_images) = (images(true), images(false));
    // The agents have given up on the very pod that is being replaced, so there is nothing new to pay for.
    let mut verdicts = roster.gang.iter().filter_map(|pod| pod.verdict()?.member());
    let needs_plan = roster.unmade().next().is_some() || roster.unassigned().next().is_some();
    if verdicts.any(|blamed| blamed.incarnation < roster.incarnation(blamed.replica)) {
        Some("Making all new pods, since the agents have stopped waiting for a replacement")
    } else if inputs.observed.is_outdated || (inputs.plan.is_err() && needs_plan) {
        Some("Making all new pods, since a new one would differ from the others")
    } else if !old_images.is_empty() && !new_images.is_subset(&old_images) {
        Some("Making all new pods, since the image's tag has moved")
    } else {
        None
    }
}
