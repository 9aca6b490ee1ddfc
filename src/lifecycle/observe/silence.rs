//! Which pods the agents have given up for their silence. They know that well before Kubernetes marks a dead node.

use std::collections::BTreeSet;

use crate::lifecycle::{Replica, View};

pub fn silent_replicas(view: &View) -> BTreeSet<u32> {
    let Some(leader) = view.replica(0) else { return BTreeSet::new() };
    // If replacements cannot reach the leader, and all older pods share its node, that node is given up.
    if is_leader_cut_off(view) {
        return older_pods(view).map(|pod| pod.replica).collect();
    }
    let of_leader = BTreeSet::from_iter(missed_by(&leader, view).chain(stranded(view)));
    let misses_leader = |pod: &Replica| missed_by(pod, view).any(|replica| replica == 0);
    // Where each side of a cut misses the other, the smaller one goes.
    let is_in_minority = of_leader.is_empty() || 2 * of_leader.len() > view.gang.size as usize;
    if !(is_in_minority && view.replicas.iter().any(misses_leader)) {
        return of_leader;
    }
    // Only the leader could have said which others went with its node.
    let beside_leader = view.replicas.iter().filter(|pod| pod.node == leader.node && !misses_leader(pod));
    beside_leader.map(|pod| pod.replica).collect()
}

/// Whether a replacement cannot reach the leader, and nothing shows that any pod on another node can.
pub fn is_leader_cut_off(view: &View) -> bool {
    let Some(leader) = view.replica(0) else { return false };
    stranded(view).next().is_some() && older_pods(view).all(|pod| pod.node == leader.node)
}

/// The replacements that cannot reach a leader which is alive, and has led its gang at this size.
fn stranded(view: &View) -> impl Iterator<Item = u32> {
    let leader = view.replica(0).filter(|leader| leader.answers && !view.gang.awaits(0));
    // A replacement's complaint is out of date once the leader has started the ranks with it.
    let led = leader.and_then(|leader| leader.pod.report.as_ref());
    let led = led.filter(|report| report.started_at.is_some() && !view.gang.has_started_in(report));
    let is_stranded = move |pod: &Replica| {
        view.gang.awaits(pod.replica)
            && led.is_some_and(|report| report.resize_count == pod.resize_count)
            && pod.report.as_ref().is_some_and(|report| report.cannot_reach_leader)
    };
    view.replicas.iter().filter(move |pod| is_stranded(pod)).map(|pod| pod.replica)
}

fn older_pods<'a>(view: &'a View) -> impl Iterator<Item = &'a Replica<'a>> {
    view.replicas.iter().filter(|pod| !view.gang.awaits(pod.replica))
}

/// The replicas whose present pods this one has not heard from for the lost timeout.
fn missed_by(pod: &Replica, view: &View) -> impl Iterator<Item = u32> {
    // A report of an earlier size names pods by the places that they had then.
    let report = pod.report.iter().filter(|report| report.resize_count == view.gang.resize_count());
    let silent = report.flat_map(|report| &report.silent);
    let present = silent.filter(|member| {
        view.replica(member.replica).is_some_and(|pod| pod.incarnation == member.incarnation)
    });
    present.map(|member| member.replica)
}
