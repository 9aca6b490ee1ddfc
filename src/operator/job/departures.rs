//! The nodes that an autoscaler or a cloud has tainted because it is about to remove them.

use std::collections::HashMap;
use std::sync::Arc;

use crate::lifecycle::{Pod, Seconds};
use crate::operator::watch::Listing;
use crate::stored::StoredNode;

#[derive(Default)]
pub struct Departures {
    /// By the node's name.
    nodes: HashMap<String, Departure>,
    has_listed: bool,
}

struct Departure {
    node_uid: String,
    taint: Box<str>,
    /// When this operator first saw the taint. Kubernetes keeps no time for one that only stops scheduling.
    since: Seconds,
    /// Whether the taint was there before this operator.
    is_old: bool,
}

impl Departures {
    /// Takes in a node's state. Returns whether it has just got one of these taints.
    pub fn update(&mut self, node: &StoredNode, taints: &[String], now: Seconds) -> bool {
        let Some(taint) = node.taints().find(|key| taints.iter().any(|taint| taint == key)) else {
            self.remove(node);
            return false;
        };
        let is_new = !self.nodes.contains_key(node.name());
        if is_new {
            let (node_uid, is_old) = (node.metadata.uid.clone().unwrap_or_default(), !self.has_listed);
            let departure = Departure { node_uid, taint: taint.into(), since: now, is_old };
            self.nodes.insert(node.name().into(), departure);
        }
        is_new
    }

    pub fn remove(&mut self, node: &StoredNode) {
        self.nodes.remove(node.name());
    }

    pub fn remove_unlisted(&mut self, listing: &Listing) {
        self.has_listed = true;
        self.nodes.retain(|_, departure| listing.uids.contains(&departure.node_uid));
    }

    /// Sets [`Pod::departure`]. A pod that was made after the taint came is on that node because it tolerates the
    /// taint. It stays, or each of its replacements could go there and be replaced in turn.
    ///
    /// An upgrade restarts no job, so a pod with an earlier agent also stays if the taint came before this operator.
    pub fn mark(&self, pods: &mut [Arc<Pod>], agent_image: Option<&str>) {
        for pod in pods.iter_mut().filter(|pod| !pod.has_ended()) {
            if let Some(departure) = pod.node.as_deref().and_then(|node| self.nodes.get(node))
                && pod.creation_time <= departure.since
                && (!departure.is_old || (agent_image.is_some() && pod.agent_image.as_deref() == agent_image))
            {
                Arc::make_mut(pod).departure = Some(departure.taint.clone());
            }
        }
    }
}
