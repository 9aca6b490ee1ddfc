//! The nodes that a run's later pods avoid.

use crate::api::FailureRecord;
use crate::lifecycle::{Pod, Reason};
use crate::protocol::is_same_error;

const MAX_NODES: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Nodes {
    /// Those with one failure against them.
    pub suspect: Vec<String>,
    pub avoided: Vec<String>,
}

/// What one failure shows of its node.
enum NodeFinding {
    Bad,
    Suspect,
    Nothing,
    /// The cause is in no node.
    Cleared,
}

impl Nodes {
    /// Holds a failure against its node, or clears the nodes on which the same error has come before.
    pub fn weigh(&mut self, failure: &FailureRecord, earlier: &[FailureRecord]) {
        let Some(node) = failure.culprit().1 else { return };
        match self.finding(failure, earlier) {
            NodeFinding::Bad => self.avoid(node),
            NodeFinding::Suspect => remember(&mut self.suspect, node),
            NodeFinding::Nothing => {}
            NodeFinding::Cleared => {
                let failures_on =
                    |node: &String| Vec::from_iter(earlier.iter().filter(|it| it.culprit().1 == Some(node)));
                let is_cleared = |node: &String| {
                    let failures = failures_on(node);
                    !failures.is_empty() && failures.iter().all(|other| has_same_error(failure, other))
                };
                self.suspect.retain(|node| !is_cleared(node));
                self.avoided.retain(|node| !is_cleared(node));
            }
        }
    }

    /// Whether this failure, once recorded, shows its node to be bad.
    pub fn would_avoid(&self, failure: &FailureRecord, earlier: &[FailureRecord]) -> bool {
        matches!(self.finding(failure, earlier), NodeFinding::Bad)
    }

    fn finding(&self, failure: &FailureRecord, earlier: &[FailureRecord]) -> NodeFinding {
        let (Some(node), Ok(reason)) = (failure.culprit().1, failure.reason.parse()) else {
            return NodeFinding::Nothing;
        };
        let is_elsewhere = |other: &&FailureRecord| other.culprit().1.is_some_and(|other| other != node);
        let came_elsewhere = earlier.iter().filter(is_elsewhere).any(|other| has_same_error(failure, other));
        let counts = failure.charged || matches!(reason, Reason::Refused | Reason::WrongArchitecture);
        let is_known = self.suspect.contains(node) || self.avoided.contains(node);
        match failure.node_at_fault {
            _ if reason == Reason::NodeLost => NodeFinding::Bad,
            // Two nodes can each have a broken device, which gives one text.
            Some(true) if !failure.charged => NodeFinding::Bad,
            Some(false) => NodeFinding::Cleared,
            _ if came_elsewhere => NodeFinding::Cleared,
            Some(true) => NodeFinding::Bad,
            None if counts && is_known => NodeFinding::Bad,
            None if counts => NodeFinding::Suspect,
            None => NodeFinding::Nothing,
        }
    }

    pub fn avoids_node_of(&self, pod: &Pod) -> bool {
        self.avoided.iter().any(|node| Some(&**node) == pod.node.as_deref())
    }

    pub fn avoid(&mut self, node: &str) {
        self.suspect.retain(|suspect| suspect != node);
        remember(&mut self.avoided, node);
    }
}

/// A hang's error is the place where its suspect was.
fn has_same_error(one: &FailureRecord, other: &FailureRecord) -> bool {
    match (&one.suspect, &other.suspect, &one.error, &other.error) {
        (Some(one), Some(other), ..) if one.blamed && other.blamed => {
            !one.location.is_empty() && one.location == other.location
        }
        _ if one.signature.is_some() && one.signature == other.signature && one.step == other.step => true,
        (.., Some(one), Some(other)) => is_same_error(one, other),
        _ => false,
    }
}

fn remember(nodes: &mut Vec<String>, node: &str) {
    nodes.retain(|known| known != node);
    nodes.push(node.into());
    nodes.drain(..nodes.len().saturating_sub(MAX_NODES));
}
