//! Which pods the agents have given up for their silence. They know that well before Kubernetes marks a dead node.

use std::collections::BTreeSet;

use super::Pod;
use super::roster::Roster;

pub fn silent_replicas(roster: &Roster) -> BTreeSet<u32> {
    let Some(leader) = roster.pod(0) else { return BTreeSet::new() };
    if is_leader_cut_off(roster) {
        return survivors(roster).map(|pod| pod.replica).collect();
    }
    let of_leader = BTreeSet::from_iter(missed_by(leader, roster).chain(stranded(roster)));
    let misses_leader = |pod: &Pod| missed_by(pod, roster).any(|replica| replica == 0);
    // Where each side of a cut misses the other, the smaller one goes.
    let is_in_minority = of_leader.is_empty() || 2 * of_leader.len() > roster.replicas as usize;
    if !(is_in_minority && roster.gang.iter().any(|pod| misses_leader(pod))) {
        return of_leader;
    }
    // Only the leader could have said which others went with its node.
    let beside_leader = roster.gang.iter().filter(|pod| pod.node == leader.node && !misses_leader(pod));
    beside_leader.map(|pod| pod.replica).collect()
}

/// Whether a replacement cannot reach the leader, and nothing shows that any pod on another node can.
pub fn is_leader_cut_off(roster: &Roster) -> bool {
    let Some(leader) = roster.pod(0) else { return false };
    stranded(roster).next().is_some() && survivors(roster).all(|pod| pod.node == leader.node)
}

/// The replacements that cannot reach a leader which is alive, and has led its gang at this size.
fn stranded(roster: &Roster) -> impl Iterator<Item = u32> {
    let leader = roster.pod(0).filter(|leader| leader.answers && !roster.is_awaited(0));
    let led = leader.and_then(|leader| leader.report.as_ref()).filter(|report| report.started_at.is_some());
    let is_stranded = move |pod: &Pod| {
        roster.is_awaited(pod.replica)
            && led.is_some_and(|report| report.resize_count == pod.seating)
            && pod.report.as_ref().is_some_and(|report| report.cannot_reach_leader)
    };
    roster.gang.iter().filter(move |pod| is_stranded(pod)).map(|pod| pod.replica)
}

fn survivors<'a>(roster: &'a Roster) -> impl Iterator<Item = &'a Pod> {
    roster.gang.iter().map(|pod| &***pod).filter(|pod| !roster.is_awaited(pod.replica))
}

/// The replicas whose present pods this one has not heard from for the lost timeout.
fn missed_by(pod: &Pod, roster: &Roster) -> impl Iterator<Item = u32> {
    let silent = pod.report.iter().flat_map(|report| &report.silent);
    let present = silent
        .filter(|member| roster.pod(member.replica).is_some_and(|pod| pod.incarnation == member.incarnation));
    present.map(|member| member.replica)
}
