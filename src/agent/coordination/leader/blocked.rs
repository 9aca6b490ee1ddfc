//! The members whose ranks cannot act on their SIGTERM.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::agent::coordination::Time;
use crate::protocol::MemberId;

/// How long a rank is given to notice that the collective in which it waited is over.
const WAKING: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Blocked {
    members: BTreeSet<MemberId>,
    /// Earlier readings do not count.
    valid_from: Time,
}

impl Blocked {
    pub fn hear(&mut self, member: MemberId, is_blocked: bool, now: Time) {
        if is_blocked && now >= self.valid_from {
            self.members.insert(member);
        } else {
            self.members.remove(&member);
        }
    }

    /// Ranks that have just exited may have released the others, with a last barrier after their save.
    pub fn note_exit(&mut self, now: Time) {
        *self = Self { members: BTreeSet::new(), valid_from: now + WAKING };
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Whether some of these members are blocked, and the rest dead.
    pub fn covers(&self, with_ranks: &BTreeSet<MemberId>, seems_dead: impl Fn(&MemberId) -> bool) -> bool {
        !with_ranks.is_disjoint(&self.members) && with_ranks.difference(&self.members).all(seems_dead)
    }
}
