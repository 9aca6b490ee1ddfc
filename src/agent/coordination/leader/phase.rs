//! What a leader is waiting for.

use std::collections::{BTreeMap, BTreeSet};

use crate::agent::coordination::Time;
use crate::agent::coordination::restart::InPlaceRestart;
use crate::protocol::{Failure, MemberId, RestartWait};

pub type Set = BTreeSet<MemberId>;

/// A `restart` is paid for when the ranks start. There is none if the operator pays, for a new pod.
pub enum Phase {
    /// Until every replica has one member, which runs nothing.
    Gathering {
        restart: Option<InPlaceRestart>,
        unhalted: Set,
    },
    Preparing {
        restart: Option<InPlaceRestart>,
        unprepared: Set,
        waits: BTreeMap<MemberId, RestartWait>,
    },
    Running {
        unfinished: Set,
        quiet: Set,
        stepping: Set,
    },
    /// A failure is weighed only once all have answered this `round`. A rank also fails when its peer is cut off.
    Collecting {
        unfinished: Set,
        blamed: Failure,
        until: Time,
        round: u64,
        /// When to take the stacks of the ranks that have outlived it.
        inspect_at: Option<Time>,
    },
    /// For a restart in place.
    Halting {
        restart: InPlaceRestart,
        unhalted: Set,
    },
    /// The ranks of all members stop together, since a pod is leaving or silent.
    Saving {
        restart: Option<InPlaceRestart>,
        unsaved: Set,
        unhalted: Set,
    },
    /// The attempt has its verdict.
    Ending {
        unsaved: Set,
    },
    Done,
}

impl Phase {
    /// Waits no longer for a member that has no process, or has left.
    pub fn forget(&mut self, member: MemberId) {
        match self {
            Self::Saving { unsaved, unhalted, .. } => {
                unsaved.remove(&member);
                unhalted.remove(&member);
            }
            Self::Gathering { unhalted: awaited, .. }
            | Self::Preparing { unprepared: awaited, .. }
            | Self::Running { unfinished: awaited, .. }
            | Self::Collecting { unfinished: awaited, .. }
            | Self::Halting { unhalted: awaited, .. }
            | Self::Ending { unsaved: awaited } => drop(awaited.remove(&member)),
            Self::Done => {}
        }
    }
}
