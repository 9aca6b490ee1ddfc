//! How a replica's pods are told apart, when one has replaced another within an attempt.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// One pod of an attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MemberId {
    pub replica: u32,
    /// How many pods the replica had before this one.
    pub incarnation: u32,
}

/// What the operator knew of the attempt's replacements when it made a pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Replacements {
    /// How many times the attempt had been resized. Incarnations count from 0 again after each.
    #[serde(rename = "seating")]
    pub resize_count: u32,
    /// The incarnation of each replica that has been replaced.
    pub incarnations: BTreeMap<u32, u32>,
    /// The replicas with an earlier pod that no kubelet has seen end. Its ranks may run until their lease expires.
    pub unconfirmed: BTreeSet<u32>,
    /// The charged restarts that the operator has paid for. The agents' counters leave them out.
    pub paid: u32,
}

impl Replacements {
    /// The latest pod of this replica.
    pub fn member(&self, replica: u32) -> MemberId {
        MemberId { replica, incarnation: self.incarnations.get(&replica).copied().unwrap_or(0) }
    }
}
