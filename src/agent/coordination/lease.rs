//! The lease under which ranks run. It keeps a cut-off pod's ranks from running beside those of its replacement.
//!
//! The leader renews its own lease with a round of heartbeats that every holder must answer, and then grants each
//! what is left of it. A holder counts that from when it answered, so its lease never outlasts the leader's. When a
//! lease expires, its holder kills its ranks. It follows that:
//!
//! - The leader knows when a silent member's ranks are gone.
//! - Any one holder that stops answering knows when the ranks of all are gone, and can tell the next leader.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Time, ToMember};
use crate::protocol::{MemberId, Policy};

/// Waited after a lease's expiry, for SIGKILL to take effect and for clocks that run apart.
const MARGIN: Duration = Duration::from_secs(2);

/// Longer in a large gang, whose leader hears from every member in each round.
pub fn heartbeat_period(replicas: u32) -> Duration {
    Duration::from_millis(2 * u64::from(replicas)).clamp(Duration::from_secs(1), Duration::from_secs(3))
}

/// The leader's side.
#[derive(Default)]
pub struct Lease {
    period: Duration,
    pub holders: BTreeSet<MemberId>,
    pub round: u64,
    began: Time,
    length: Duration,
    /// The holders that have yet to answer this round.
    awaited: BTreeSet<MemberId>,
    /// The last round that all answered.
    granted: u64,
    expiry: Time,
}

impl Lease {
    pub fn new(replicas: u32) -> Self {
        Self { period: heartbeat_period(replicas), ..Self::default() }
    }

    pub fn remove(&mut self, holder: MemberId) {
        self.holders.remove(&holder);
        self.awaited.remove(&holder);
    }

    /// Begins a round, in place of any that is open. Returns its heartbeat, unless nobody holds the lease.
    pub fn renew(&mut self, now: Time, policy: &Policy) -> Option<ToMember> {
        if self.holders.is_empty() {
            return None;
        }
        // A break can begin a whole period after the last round. An edit must not shorten what was granted.
        let length = Duration::from_secs(policy.lost_seconds().into()) + self.period;
        self.length = length.max(self.expiry.saturating_sub(now));
        self.round += 1;
        self.began = now;
        self.awaited.clone_from(&self.holders);
        Some(ToMember::Heartbeat { round: self.round, length: self.length })
    }

    pub fn hear(&mut self, holder: MemberId, round: u64) {
        if round == self.round {
            self.awaited.remove(&holder);
        }
    }

    /// Closes the round if all have answered, and returns its grant.
    pub fn grant(&mut self, now: Time) -> Option<ToMember> {
        if !self.is_open() || !self.awaited.is_empty() {
            return None;
        }
        self.granted = self.round;
        self.expiry = self.began + self.length;
        Some(ToMember::Grant { round: self.round, length: self.expiry.saturating_sub(now) })
    }

    /// Whether every holder has answered this round or a later one.
    pub fn is_answered(&self, round: u64) -> bool {
        self.granted >= round
    }

    /// Whether every holder has enough of a lease left to start on.
    pub fn is_fresh(&self, now: Time) -> bool {
        self.holders.is_empty() || (!self.is_open() && now + self.length / 2 < self.expiry)
    }

    pub fn renewal_time(&self) -> Option<Time> {
        (!self.is_open() && !self.holders.is_empty()).then_some(self.began + self.period)
    }

    /// When to give up on those that have not answered.
    pub fn silence_time(&self) -> Option<Time> {
        let was_running = self.expiry > self.began;
        let end = if was_running { self.expiry } else { self.began + self.length };
        // A round for a newcomer may begin just before the lease ends, and all must have time to answer it.
        Some(end.max(self.doubt_time()?))
    }

    /// The holders whose answers are overdue.
    pub fn silent(&self, now: Time) -> impl Iterator<Item = MemberId> {
        let overdue = if now >= self.began + self.period { self.awaited.iter() } else { Default::default() };
        overdue.copied()
    }

    /// From when those that have not answered are likelier dead than slow.
    pub fn doubt_time(&self) -> Option<Time> {
        self.is_open().then_some(self.began + 4 * self.period)
    }

    pub fn seems_dead(&self, holder: &MemberId, now: Time) -> bool {
        self.doubt_time().is_some_and(|time| now >= time) && self.awaited.contains(holder)
    }

    /// Whether none of these holders has answered the open round.
    pub fn awaits_all(&self, holders: &BTreeSet<MemberId>) -> bool {
        holders.is_subset(&self.awaited)
    }

    /// From when no holder has a rank, unless the lease is renewed before.
    pub fn ranks_gone_by(&self) -> Time {
        self.expiry + MARGIN
    }

    fn is_open(&self) -> bool {
        self.granted < self.round
    }
}

/// A member's side.
#[derive(Default)]
pub struct Holding {
    /// The last round that it answered, and when.
    answered: (u64, Time),
    term: Term,
    /// From when no holder has a rank, unless this one answers again.
    pub ranks_gone_by: Time,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Term {
    #[default]
    None,
    Until(Time),
    /// It has expired, and nothing has been heard from a leader since.
    Lapsed,
}

impl Holding {
    pub fn expiry(&self) -> Option<Time> {
        if let Term::Until(expiry) = self.term { Some(expiry) } else { None }
    }

    pub fn has_lapsed(&self) -> bool {
        self.term == Term::Lapsed
    }

    pub fn answer(&mut self, round: u64, length: Duration, now: Time) {
        self.answered = (round, now);
        self.ranks_gone_by = self.ranks_gone_by.max(now.saturating_add(length).saturating_add(MARGIN));
    }

    pub fn accept(&mut self, round: u64, length: Duration) {
        let (answered, time) = self.answered;
        let granted = (round == answered).then(|| time.saturating_add(length));
        self.term = self.expiry().max(granted).map_or(Term::None, Term::Until);
    }

    pub fn lapse(&mut self) {
        self.term = Term::Lapsed;
    }

    pub fn forget_lapse(&mut self) {
        self.term = self.expiry().map_or(Term::None, Term::Until);
    }

    /// For a member that has no ranks, and a new leader.
    pub fn give_back(&mut self) {
        if !self.has_lapsed() {
            self.term = Term::None;
        }
    }
}
