//! The nodes that a run's later pods avoid.

use super::blame::Blame;
use super::roster::Roster;
use super::silence::is_leader_cut_off;
use super::{Inputs, Pod, Reason};
use crate::api::{FailureRecord, TrainingJobStatus};

const MAX_NODES: usize = 16;

/// Holds a failure against its node, if the node may have caused it.
pub fn hold_against(status: &mut TrainingJobStatus, failure: &FailureRecord) {
    let (Some(node), Some(reason)) = (failure.culprit().1, Reason::parse(&failure.reason)) else { return };
    if reason == Reason::NodeLost {
        avoid(status, node);
    } else if counts_against_node(reason, failure.charged) {
        if has_failed_before(status, node) {
            avoid(status, node);
        } else {
            remember(&mut status.progress.suspect_nodes, node);
        }
    }
}

fn counts_against_node(reason: Reason, is_charged: bool) -> bool {
    is_charged || matches!(reason, Reason::Refused | Reason::WrongArchitecture)
}

fn has_failed_before(status: &TrainingJobStatus, node: &str) -> bool {
    status.progress.suspect_nodes.iter().chain(&status.avoided_nodes).any(|known| known == node)
}

pub fn is_on_avoided_node(status: &TrainingJobStatus, pod: &Pod) -> bool {
    status.avoided_nodes.iter().any(|node| Some(&**node) == pod.node.as_deref())
}

/// Whether Kueue would send the next pod back to the node that this failure, not yet recorded, shows to be bad.
/// Kueue swaps a node that Kubernetes sees is dead, and knows of nothing else that is wrong with one.
pub fn is_pinned_to_bad_node(
    inputs: Inputs,
    roster: &Roster,
    status: &TrainingJobStatus,
    blame: &Blame,
    is_charged: bool,
) -> bool {
    let is_bad = match blame.culprit().and_then(|replica| roster.pod(replica)) {
        Some(pod) if blame.reason == Reason::NodeLost => {
            is_on_avoided_node(status, pod) || is_leader_cut_off(roster)
        }
        Some(pod) => {
            counts_against_node(blame.reason, is_charged)
                && pod.node.as_deref().is_some_and(|node| has_failed_before(status, node))
        }
        // The pods could not reach each other.
        None => {
            blame.reason == Reason::StartTimeout
                && roster.gang.iter().any(|pod| is_on_avoided_node(status, pod))
        }
    };
    is_bad && inputs.observed.quota.is_some_and(|quota| quota.pins_pods)
}

pub fn avoid(status: &mut TrainingJobStatus, node: &str) {
    status.progress.suspect_nodes.retain(|suspect| suspect != node);
    remember(&mut status.avoided_nodes, node);
}

/// Stops avoiding the nodes that were given up for their silence since the gang last ran.
pub fn forgive_lost(status: &mut TrainingJobStatus) {
    let since = &status.progress.replacing_time;
    let recent = status.failures.iter().filter(|failure| failure.time >= *since);
    for lost in recent.filter(|failure| Reason::parse(&failure.reason) == Some(Reason::NodeLost)) {
        status.avoided_nodes.retain(|node| Some(node) != lost.node.as_ref());
    }
}

fn remember(nodes: &mut Vec<String>, node: &str) {
    nodes.retain(|known| known != node);
    nodes.push(node.into());
    nodes.drain(..nodes.len().saturating_sub(MAX_NODES));
}
