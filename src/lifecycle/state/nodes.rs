//! The nodes that a run's later pods avoid.

use crate::api::FailureRecord;
use crate::lifecycle::{Pod, Reason};

const MAX_NODES: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Nodes {
    /// Those with one failure against them.
    pub suspect: Vec<String>,
    pub avoided: Vec<String>,
}

impl Nodes {
    /// Holds a failure against its node, if the node may have caused it.
    pub fn hold_against(&mut self, failure: &FailureRecord) {
        let (Some(node), Ok(reason)) = (failure.culprit().1, failure.reason.parse()) else {
            return;
        };
        if reason == Reason::NodeLost || self.has_failed_again(node, reason, failure.charged) {
            self.avoid(node);
        } else if counts_against_node(reason, failure.charged) {
            remember(&mut self.suspect, node);
        }
    }

    /// Whether such a failure would not be the first to count against this node.
    pub fn has_failed_again(&self, node: &str, reason: Reason, is_charged: bool) -> bool {
        counts_against_node(reason, is_charged)
            && self.suspect.iter().chain(&self.avoided).any(|known| known == node)
    }

    pub fn avoids_node_of(&self, pod: &Pod) -> bool {
        self.avoided.iter().any(|node| Some(&**node) == pod.node.as_deref())
    }

    pub fn avoid(&mut self, node: &str) {
        self.suspect.retain(|suspect| suspect != node);
        remember(&mut self.avoided, node);
    }
}

fn counts_against_node(reason: Reason, is_charged: bool) -> bool {
    is_charged || matches!(reason, Reason::Refused | Reason::WrongArchitecture)
}

fn remember(nodes: &mut Vec<String>, node: &str) {
    nodes.retain(|known| known != node);
    nodes.push(node.into());
    nodes.drain(..nodes.len().saturating_sub(MAX_NODES));
}
