//! Who has a session with the leader. While a pod is being replaced, its replica has two members.

use std::collections::{BTreeMap, BTreeSet};

use super::Peer;
use crate::protocol::{MemberId, Orders};

#[derive(Default)]
pub struct Members {
    replicas: u32,
    /// No pod before these may join.
    least_incarnations: BTreeMap<u32, u32>,
    pub all: BTreeSet<MemberId>,
    /// Those that have said `Ready`.
    pub peers: BTreeMap<MemberId, Peer>,
    /// Those that have been told of the gang, and so may have ranks.
    pub introduced: BTreeSet<MemberId>,
    pub dismissed: BTreeSet<MemberId>,
}

impl Members {
    pub fn new(orders: &Orders) -> Self {
        let least_incarnations = orders.replacements.incarnations.clone();
        Self { replicas: orders.rendezvous.replicas, least_incarnations, ..Self::default() }
    }

    /// Whether this pod may begin a session. One that is known to have been replaced may not.
    pub fn admits(&self, member: MemberId) -> bool {
        let least = self.least_incarnations.get(&member.replica).copied().unwrap_or(0);
        member.replica < self.replicas && member.incarnation >= least && !self.has(member)
    }

    pub fn has(&self, member: MemberId) -> bool {
        self.all.contains(&member)
    }

    pub fn add(&mut self, member: MemberId) {
        self.all.insert(member);
        self.refuse_before(member);
    }

    pub fn remove(&mut self, member: MemberId) {
        self.all.remove(&member);
        self.peers.remove(&member);
        self.introduced.remove(&member);
        self.dismissed.remove(&member);
        self.refuse_before(MemberId { incarnation: member.incarnation.saturating_add(1), ..member });
    }

    fn refuse_before(&mut self, member: MemberId) {
        let least = self.least_incarnations.entry(member.replica).or_default();
        *least = member.incarnation.max(*least);
    }

    /// A replica's members, the earliest first.
    pub fn of(&self, replica: u32) -> impl Iterator<Item = MemberId> {
        let [first, last] = [0, u32::MAX].map(|incarnation| MemberId { replica, incarnation });
        self.all.range(first..=last).copied()
    }

    /// Whether each replica has one member, which is ready. Counting is enough, since a member's `Ready` dismisses
    /// the earlier pods of its replica.
    pub fn is_whole(&self) -> bool {
        let replicas = self.replicas as usize;
        self.dismissed.is_empty() && self.all.len() == replicas && self.peers.len() == replicas
    }

    /// Those that have joined and are not ready. There is no answer until every replica has joined.
    pub fn unready(&self) -> Option<BTreeSet<MemberId>> {
        let unready = self.all.iter().copied().filter(|member| !self.peers.contains_key(member));
        (self.all.len() >= self.replicas as usize).then(|| unready.collect())
    }

    pub fn has_newcomers(&self) -> bool {
        self.introduced.len() < self.all.len()
    }

    /// How many pods came before the introduced ones.
    pub fn replacements(&self) -> u32 {
        self.introduced.iter().fold(0, |sum, member| member.incarnation.saturating_add(sum))
    }
}
