//! Pods with no place in the gang. They stand by for a lost replica, or for the gang to grow.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::allowed_sizes::AllowedSizes;
use super::nodes::is_on_avoided_node;
use super::reason::Remedy;
use super::remedy::change_remedy;
use super::roster::Roster;
use super::{Action, Inputs, Pod, Seconds, SpareRefusal, Todo, Trainer, replacement, seconds, time, wording};
use crate::api::{Spares, TrainingJobStatus};

/// How long after a spare has failed, or was refused, the next is made.
const RETRY_SECONDS: Seconds = 30;

/// Whether a spare has its image, and has run its `setup`.
pub fn is_set_up(spare: &Pod) -> bool {
    spare.trainer == Trainer::Running
}

/// The spares that have a node and could join, the best first.
pub fn usable<'a>(roster: &Roster<'a>, status: &TrainingJobStatus) -> Vec<&'a Arc<Pod>> {
    // Kubernetes takes most of a minute to mark the other pods of a node that the gang has lost.
    let is_lost =
        |pod: &&&Arc<Pod>| pod.is_unconfirmed() && roster.seat(pod.replica).is_some_and(|seat| seat.lost);
    let lost_nodes: BTreeSet<_> = roster.replaced.iter().filter(is_lost).map(|pod| &pod.node).collect();
    let images: BTreeSet<_> = roster.gang.iter().filter_map(|pod| pod.image_id.as_ref()).collect();
    let has_other_image =
        |pod: &Pod| pod.image_id.as_ref().is_some_and(|id| !images.is_empty() && !images.contains(id));
    let mut spares = roster.spares.clone();
    spares.retain(|pod| {
        pod.node.is_some() && !is_spoilt(pod) && !lost_nodes.contains(&pod.node) && !has_other_image(pod)
    });
    spares.sort_by_key(|pod| (is_on_avoided_node(status, pod), !is_set_up(pod), pod.spare));
    spares
}

/// Whether these replicas' places would all go to spares on other nodes, which have not failed the run.
pub fn can_stand_in(roster: &Roster, status: &TrainingJobStatus, lost: &BTreeSet<u32>) -> bool {
    let nodes = BTreeSet::from_iter(lost.iter().filter_map(|replica| Some(&roster.pod(*replica)?.node)));
    let is_elsewhere = |pod: &&Arc<Pod>| !nodes.contains(&pod.node) && !is_on_avoided_node(status, pod);
    usable(roster, status).into_iter().filter(is_elsewhere).count() >= lost.len()
}

fn is_spoilt(spare: &Pod) -> bool {
    spare.was_interrupted() || spare.has_ended() || spare.unreachable_time.is_some()
}

/// Gives a spare to each replica whose replacement has no node yet. Returns whether it gave any.
pub fn fill_seats(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) -> bool {
    let is_open = |replica: &u32| {
        roster.is_awaited(*replica) && roster.pod(*replica).is_none_or(|pod| pod.node.is_none())
    };
    let open: Vec<_> = status.progress.seats.iter().map(|seat| seat.replica).filter(is_open).collect();
    if open.is_empty() {
        return false;
    }
    let spares = usable(roster, status);
    for (replica, spare) in open.into_iter().zip(&spares) {
        // Once an incarnation has been saved its pod may have been made, and no two pods may have the same.
        let saved = inputs.job.status.progress.seats.iter().find(|seat| seat.replica == replica);
        if saved.is_some_and(|seat| seat.incarnation == roster.incarnation(replica)) {
            replacement::begin(inputs, roster, status, &BTreeSet::from([replica]));
        }
        for seat in status.progress.seats.iter_mut().filter(|seat| seat.replica == replica) {
            (seat.spare, seat.made) = (spare.spare, true);
        }
        take(spare, status, inputs.now);
        change_remedy(status, Remedy::Spare);
        if let Some(failure) = status.failures.last().filter(|failure| failure.remedy == Remedy::Spare.name())
        {
            status.message = wording::line(&wording::restarting(failure, status));
        }
    }
    !spares.is_empty()
}

/// Notes that a waiting spare has a place now.
pub fn take(spare: &Pod, status: &mut TrainingJobStatus, now: Seconds) {
    let spares = status.progress.spares.get_or_insert_default();
    spares.waiting.retain(|number| Some(*number) != spare.spare);
    spares.joining.extend(spare.spare);
    status.progress.seated_time = time(now);
}

/// Keeps as many spares as there is room for beside the gang.
pub fn replenish(
    inputs: Inputs,
    roster: &Roster,
    allowed: &AllowedSizes,
    status: &mut TrainingJobStatus,
) -> Todo {
    let (now, wanted) = (inputs.now, allowed.pods.saturating_sub(roster.replicas) as usize);
    if wanted == 0 && status.progress.spares.is_none() {
        return Todo::default();
    }
    let spares = status.progress.spares.get_or_insert_default();
    drop_unwanted(roster, spares, wanted, now);
    if let Some(refusal) = &inputs.observed.spare_refusal {
        let why = match refusal {
            SpareRefusal::Outdated => wording::OUTDATED_PODS,
            SpareRefusal::Refused(why) => why,
        };
        back_off(spares, why, now);
    }
    if let Some(retry) = seconds(&spares.retry_time).filter(|retry| now < *retry) {
        return Todo::wait_until([retry]);
    }
    spares.retry_time = None;
    // The gang's own pods get the room first.
    let has_room = roster.missing().next().is_none()
        && roster.gang.iter().all(|pod| pod.node.is_some())
        && roster.leaving.iter().all(|pod| pod.is_deleted());
    if !has_room {
        return Todo::default();
    }
    while spares.waiting.len() < wanted {
        spares.waiting.push(spares.next);
        spares.next = spares.next.saturating_add(1);
    }
    let made: BTreeSet<_> = roster.spares.iter().filter_map(|pod| pod.spare).collect();
    let missing: Vec<_> = spares.waiting.iter().copied().filter(|number| !made.contains(number)).collect();
    if !missing.is_empty() {
        return Todo::act(Action::CreateSpares(missing));
    }
    if roster.spares.iter().all(|pod| is_set_up(pod)) {
        spares.problem = None;
    }
    Todo::default()
}

/// Gives up the spares that are broken, and the least ready of any beyond the wanted number.
fn drop_unwanted(roster: &Roster, spares: &mut Spares, wanted: usize, now: Seconds) {
    for pod in roster.spares.iter().filter(|pod| is_spoilt(pod)) {
        spares.waiting.retain(|number| Some(*number) != pod.spare);
        // Whatever removed one that was never ready is likely to remove the next.
        if !is_set_up(pod) {
            back_off(spares, &wording::spare_failed(pod), now);
        }
    }
    if spares.waiting.len() > wanted {
        let pod = |number: u32| roster.spares.iter().find(|pod| pod.spare == Some(number));
        spares.waiting.sort_by_cached_key(|number| {
            pod(*number).map_or((true, true), |pod| (!is_set_up(pod), pod.node.is_none()))
        });
        spares.waiting.truncate(wanted);
    }
}

fn back_off(spares: &mut Spares, why: &str, now: Seconds) {
    spares.problem = Some(wording::line(why));
    spares.retry_time = time(now + RETRY_SECONDS);
}

/// Why a running job has fewer replicas or spares than it wants, if it has.
pub fn shortfall(inputs: Inputs, roster: &Roster, status: &TrainingJobStatus) -> Option<String> {
    let plan = inputs.plan.ok()?;
    let (size, elastic) = (roster.replicas, &plan.elastic);
    let can_grow = AllowedSizes::new(inputs, plan).largest() > Some(size);
    let quota = inputs.observed.quota.and_then(|quota| quota.admitted.zip(quota.pods()));
    let holdup = roster.spares.iter().find_map(|pod| match &pod.trainer {
        Trainer::Waiting(why) => why.as_deref(),
        _ => None,
    });
    let why = match quota.filter(|(_, pods)| *pods < elastic.pods() && !can_grow) {
        Some((admitted, pods)) => Some(format!(
            "its queue admitted {admitted} of {} pods, {}and `muster restart` queues it again",
            elastic.pods(),
            if pods < admitted { format!("it could use {pods}, ") } else { String::new() }
        )),
        None => holdup.map(str::to_owned).or_else(|| status.progress.spares.as_ref()?.problem.clone()),
    };
    if size >= elastic.wanted() {
        return why.filter(|_| elastic.spares > 0).map(|why| format!("a spare is missing: {why}"));
    }
    let wait = || {
        format!(
            "it grows once more pods are ready and growAfterSeconds ({}) have passed",
            elastic.grow_after_seconds
        )
    };
    // The bounds have been raised under a running gang, which is not stopped for that.
    let too_few = match elastic.least() {
        least if size < least => format!(", which is below minReplicas ({least})"),
        _ => String::new(),
    };
    Some(format!("with {size} of {} replicas{too_few}: {}", elastic.wanted(), why.unwrap_or_else(wait)))
}
