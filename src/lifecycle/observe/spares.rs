//! Pods with no place in the gang. They stand by for a lost replica, or for the gang to grow.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::AllowedSizes;
use crate::api::Spares;
use crate::lifecycle::{
    Change, Gang, Loss, Pod, Seconds, SpareRefusal, Trainer, View, line, seconds, time, with_reason,
};
use crate::plan::Plan;
use crate::protocol::{Cause, Failure};

/// How long after a spare has failed, or was refused, the next is made.
const RETRY_SECONDS: Seconds = 30;
const OUTDATED: &str = "a new pod would differ from the others, since muster or its settings have changed: `muster restart` makes all anew";

/// Whether a spare has its image, and has run its `setup`.
pub fn is_set_up(spare: &Pod) -> bool {
    spare.trainer == Trainer::Running
}

/// The spares that have a node and could join, the best first.
pub fn usable<'a>(view: &View<'a>) -> Vec<&'a Arc<Pod>> {
    // Kubernetes takes most of a minute to mark the other pods of a node that the gang has lost.
    let lost = view.leaving_attempt().filter(|(pod, member)| {
        pod.is_unconfirmed() && member.and_then(|it| view.gang.replaced(it.replica)).is_some_and(|it| it.lost)
    });
    let lost_nodes: BTreeSet<_> = lost.map(|(pod, _)| &pod.node).collect();
    let images: BTreeSet<_> = view.replicas.iter().filter_map(|pod| pod.image_id.as_ref()).collect();
    let has_other_image =
        |pod: &Pod| pod.image_id.as_ref().is_some_and(|id| !images.is_empty() && !images.contains(id));
    let mut spares = view.spares.clone();
    spares.retain(|pod| {
        pod.node.is_some() && !is_broken(pod) && !lost_nodes.contains(&pod.node) && !has_other_image(pod)
    });
    spares.sort_by_key(|pod| (view.run.ledger.nodes.avoids_node_of(pod), !is_set_up(pod), pod.spare));
    spares
}

/// Whether these replicas' places would all go to spares on other nodes, which have not failed the run.
pub fn can_stand_in(view: &View, lost: &BTreeSet<u32>) -> bool {
    let nodes =
        BTreeSet::from_iter(lost.iter().filter_map(|replica| Some(&view.replica(*replica)?.pod.node)));
    let is_elsewhere =
        |pod: &&Arc<Pod>| !nodes.contains(&pod.node) && !view.run.ledger.nodes.avoids_node_of(pod);
    usable(view).into_iter().filter(is_elsewhere).count() >= lost.len()
}

fn is_broken(spare: &Pod) -> bool {
    spare.was_interrupted() || spare.has_ended() || spare.unreachable_time.is_some()
}

/// Gives a spare to each replica whose replacement has no node yet.
pub fn stand_in(view: &View) -> Option<Vec<Change>> {
    let awaited = view.gang.replaced.iter().filter(|replaced| !replaced.started);
    let open: Vec<_> =
        awaited.filter(|it| view.replica(it.replica).is_none_or(|pod| pod.node.is_none())).collect();
    let spares = if open.is_empty() { Vec::new() } else { usable(view) };
    let mut changes = Vec::new();
    for (open, spare) in open.into_iter().zip(spares.iter().filter_map(|pod| pod.spare)) {
        let (replica, mut saved) = (open.replica, view.job.status.progress.seats.iter());
        // Once an incarnation has been saved its pod may have been made, and no two pods may have the same.
        if saved.any(|saved| (saved.replica, saved.incarnation) == (replica, open.incarnation)) {
            changes.push(Change::Replace(vec![Loss { replica, with_node: false }]));
        }
        changes.push(Change::UseSpare(replica, spare));
    }
    Some(changes).filter(|changes| !changes.is_empty())
}

/// Keeps as many spares as there is room for beside the gang.
pub fn replenish(view: &View, plan: &Plan, allowed: &AllowedSizes) -> Option<Change> {
    if !plan.is_replaceable() {
        return None;
    }
    let (mut spares, wanted) =
        (view.gang.spares.clone(), allowed.pods.saturating_sub(view.gang.size) as usize);
    let broken = Vec::from_iter(view.spares.iter().filter(|pod| is_broken(pod)));
    spares.waiting.retain(|number| broken.iter().all(|pod| pod.spare != Some(*number)));
    drop_surplus(view, &mut spares, wanted);
    let problem = match &view.outcomes.spare_refusal {
        Some(SpareRefusal::Outdated) => Some(OUTDATED.into()),
        Some(SpareRefusal::Refused(why)) => Some(why.clone()),
        // Whatever removed one that was never ready is likely to remove the next.
        None => broken.iter().rfind(|pod| !is_set_up(pod)).map(|pod| why_it_failed(pod)),
    };
    if let Some(problem) = problem {
        (spares.problem, spares.retry_time) = (Some(line(&problem)), time(view.now + RETRY_SECONDS));
    } else if may_be_made(view) {
        spares.retry_time = None;
        while spares.waiting.len() < wanted {
            spares.waiting.push(spares.next);
            spares.next = spares.next.saturating_add(1);
        }
        if view.spares.iter().filter(|pod| is_set_up(pod) && !is_broken(pod)).count() >= wanted {
            spares.problem = None;
        }
    }
    (spares != view.gang.spares).then(|| Change::Gang(Gang { spares, ..view.gang.clone() }))
}

/// The numbers of the spares to make now.
pub fn missing(view: &View) -> Vec<u32> {
    let made: BTreeSet<_> = view.spares.iter().filter_map(|pod| pod.spare).collect();
    let missing =
        Vec::from_iter(view.gang.spares.waiting.iter().copied().filter(|number| !made.contains(number)));
    if missing.is_empty() || may_be_made(view) { missing } else { Vec::new() }
}

/// The gang's own pods get the room first.
fn may_be_made(view: &View) -> bool {
    seconds(&view.gang.spares.retry_time).is_none_or(|retry| view.has_come(retry))
        && view.missing().next().is_none()
        && view.replicas.iter().all(|pod| pod.node.is_some())
        && view.leaving.iter().all(|(pod, _)| pod.is_deleted())
}

/// Gives up the least ready of any spares beyond the wanted number.
fn drop_surplus(view: &View, spares: &mut Spares, wanted: usize) {
    if spares.waiting.len() > wanted {
        let pod = |number: u32| view.spares.iter().find(|pod| pod.spare == Some(number));
        spares.waiting.sort_by_cached_key(|number| {
            pod(*number).map_or((true, true), |pod| (!is_set_up(pod), pod.node.is_none()))
        });
        spares.waiting.truncate(wanted);
    }
}

fn why_it_failed(spare: &Pod) -> String {
    let note = spare.rejection.as_ref().or(spare.disruption.as_ref());
    let (how, output) = match (note, spare.ending(), spare.exit()) {
        (Some(note), ..) => ("was stopped by the cluster".into(), &*note.message),
        _ if spare.is_deleted() => ("was deleted".into(), ""),
        (_, Some(Failure { cause: Cause::Setup, exit_code: Some(code), message, .. }), _) => {
            (format!("failed its setup with code {code}"), &**message)
        }
        (_, Some(ending), _) => ("failed".into(), &*ending.message),
        (.., Some(exit)) if exit.out_of_memory => ("ran out of memory".into(), ""),
        (.., Some(exit)) => (format!("exited with code {}", exit.code), &*exit.message),
        _ if spare.departure.is_some() => ("was on a node that is going".into(), ""),
        _ => ("lost its node".into(), ""),
    };
    with_reason(format!("pod {} {how}", spare.name), output)
}
