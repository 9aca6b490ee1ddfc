//! What follows a failure: some new pods while the others keep their nodes, all new pods, or the end of the run.
//!
//! The operator only says which pod is which replica. The agents' lease keeps old ranks from running beside new ones,
//! so a replacement can be made while the pod before it still saves, or while nothing is known of that pod.

use std::collections::BTreeSet;

use super::blame::Blame;
use super::remedy::{Restart, remedy};
use super::silence::is_leader_cut_off;
use super::{spares, start, stopping};
use crate::api::{FailureRecord, RuleAction, Stage};
use crate::lifecycle::{
    Change, Cost, EndReason, Loss, Mismatch, Nodes, Pod, Reason, Remedy, Seconds, Verdict, View, seconds,
};
use crate::protocol::Charge;

/// The status and each replacement's orders list the replaced replicas. Past this many, a new attempt begins.
const MAX_REPLACED: usize = 48;

/// `lost` has the replicas whose pods cannot go on.
pub fn recover(view: &View, blame: Blame, lost: &BTreeSet<u32>, broken_since: Seconds) -> Vec<Change> {
    let pod = blame.replica.and_then(|replica| view.replica(replica));
    let node = pod.and_then(|pod| pod.pod.node.as_deref());
    let blame = &blame.after(view.run.ledger.failures.last(), node, &view.job.controls.failure_policy);
    let (spent, budget) = (view.run.ledger.spent, view.job.controls.budget());
    let charged = spent.after(view.uptime(), &budget).counters.is_charged(blame.charge);
    let is_pinned = is_pinned_to_bad_node(view, blame, charged);
    let mut changes = Vec::new();
    if blame.reason == Reason::NodeLost {
        changes.push(Change::Nodes(without_silent_nodes(view, lost, is_pinned)));
    }

    let record = |remedy| {
        Some(Box::new(FailureRecord { charged, ..blame.record_at(view.now, remedy, pod, &view.replicas) }))
    };
    if blame.action == Some(RuleAction::Suspend) {
        let cost = Cost {
            spent: spent.after(view.uptime(), &budget),
            failure: record(Remedy::Suspend),
            down_since: None,
        };
        return [stopping::end(view, EndReason::Suspended), vec![Change::Pay(cost), Change::SuspendByRule]]
            .concat();
    }

    // A drain takes a node's pods one after another, which is one disruption.
    let has_run = |replica: &u32| {
        !view.gang.awaits(*replica) || view.replica(*replica).is_some_and(|pod| pod.has_ranks())
    };
    if is_recovering(view) && blame.charge == Charge::Free && !lost.is_empty() && lost.iter().all(has_run) {
        changes.extend(match can_replace(view, lost) {
            true => replace(view, lost),
            false => stopping::end(view, EndReason::Mismatch(Mismatch::MorePodsLost)),
        });
        return changes;
    }

    let can_replace = can_replace(view, lost) && (!is_pinned || spares::can_stand_in(view, lost));
    let Some(Restart { remedy, spent, delay }) = remedy(blame, spent, view.uptime(), can_replace, &budget)
    else {
        changes.extend(stopping::finish(view, Verdict::NoRestart(blame.reason, blame.charge)));
        changes.push(Change::Pay(Cost { spent, failure: record(Remedy::None), down_since: None }));
        return changes;
    };
    if remedy == Remedy::ReplacePod {
        changes.extend(replace(view, lost));
    } else {
        changes.extend(stopping::end(view, EndReason::Failed));
        changes.extend(is_pinned.then_some(Change::MustRequeue(true)));
    }
    // A lost node is seen broken only after it has been silent for a while.
    let down_since = match pod {
        Some(pod) if blame.reason == Reason::NodeLost => pod.silent_since(broken_since),
        _ => broken_since,
    };
    changes.push(Change::Pay(Cost { spent, failure: record(remedy), down_since: Some(down_since) }));
    changes.extend((delay > 0).then(|| Change::BackOff(view.now + view.jittered(delay))));
    changes
}

/// Whether the ranks are stopped for a replacement, and not just for a resize that nothing forced.
pub fn is_recovering(view: &View) -> bool {
    view.run.attempt.regroup().is_some() && view.run.ledger.down_since.is_some()
}

fn replace(view: &View, lost: &BTreeSet<u32>) -> Vec<Change> {
    let loss = |&replica: &u32| {
        let with_node =
            view.replica(replica).is_some_and(|pod| pod.departure.is_some() || is_lost_by_silence(&pod));
        Loss { replica, with_node }
    };
    // The back-off of a replacement that has yet to be made goes on.
    let back_off = if view.unmade().is_empty() { None } else { view.run.attempt.not_before() };
    let start = start::partial(view);
    start
        .into_iter()
        .chain([Change::Replace(lost.iter().map(loss).collect())])
        .chain(back_off.map(Change::BackOff))
        .collect()
}

/// Whether the gang can go on once these replicas have new pods.
fn can_replace(view: &View, lost: &BTreeSet<u32>) -> bool {
    let (attempt, gang) = (&view.run.attempt, view.gang);
    let is_allowed = view.plan.is_ok_and(|plan| plan.is_replaceable() && plan.policy.in_place);
    let agents_wait =
        view.replicas.iter().all(|pod| pod.template_hash.is_some() && pod.gang_ending().is_none());
    let has_survivor = view.replicas.iter().any(|pod| pod.is_survivor() && !lost.contains(&pod.replica));
    let replaced =
        gang.replaced.len() + lost.iter().filter(|replica| gang.replaced(**replica).is_none()).count();
    // Survivors do not hold their devices for ever while one replacement after another is lost.
    let timeout = Seconds::from(view.job.controls.start_timeout_seconds());
    let is_overdue = attempt.regroup().is_some_and(|regroup| view.now >= regroup.since + timeout);
    (is_allowed && attempt.stage() == Stage::Created && agents_wait && has_survivor)
        && !(lost.is_empty() || replaced > MAX_REPLACED || is_overdue)
}

/// For a pod that must be replaced: whether that is because nothing is heard of it.
fn is_lost_by_silence(pod: &Pod) -> bool {
    !pod.has_ended() && (pod.unreachable_time.is_some() || !pod.was_interrupted())
}

/// The run's nodes, once it avoids those of the lost pods that are silent.
fn without_silent_nodes(view: &View, lost: &BTreeSet<u32>, is_pinned: bool) -> Nodes {
    let (ledger, since) = (&view.run.ledger, view.run.attempt.regroup().map(|regroup| regroup.since));
    let mut nodes = ledger.nodes.clone();
    // If the leader was the one that was cut off, the nodes that it gave up were good. But a pinned replacement was on
    // the same node as before, so either node may be the bad one.
    if is_leader_cut_off(view) && !is_pinned {
        let recent = ledger.failures.iter().filter(|failure| seconds(&failure.time) >= since);
        for given_up in recent.filter(|failure| failure.reason.parse() == Ok(Reason::NodeLost)) {
            nodes.avoided.retain(|node| Some(node) != given_up.node.as_ref());
        }
    }
    let silent =
        lost.iter().filter_map(|replica| view.replica(*replica)).filter(|pod| is_lost_by_silence(pod));
    silent.filter_map(|pod| pod.pod.node.as_deref()).for_each(|node| nodes.avoid(node));
    nodes
}

/// Whether Kueue would send the next pod back to the node that this failure, not yet recorded, shows to be bad.
/// Kueue swaps a node that Kubernetes sees is dead, and knows of nothing else that is wrong with one.
fn is_pinned_to_bad_node(view: &View, blame: &Blame, is_charged: bool) -> bool {
    let nodes = &view.run.ledger.nodes;
    let is_bad = match blame.culprit().and_then(|replica| view.replica(replica)) {
        Some(pod) if blame.reason == Reason::NodeLost => {
            nodes.avoids_node_of(&pod) || is_leader_cut_off(view)
        }
        Some(_) => {
            let record = blame.record_at(
                view.now,
                Remedy::None,
                blame.replica.and_then(|it| view.replica(it)),
                &view.replicas,
            );
            nodes.would_avoid(&FailureRecord { charged: is_charged, ..record }, &view.run.ledger.failures)
        }
        // The pods could not reach each other.
        None => {
            blame.reason == Reason::StartTimeout && view.replicas.iter().any(|pod| nodes.avoids_node_of(pod))
        }
    };
    is_bad && view.observed.quota.is_some_and(|quota| quota.pins_pods)
}
