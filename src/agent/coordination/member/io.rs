//! What a member is told, and what it asks for.

use crate::agent::coordination::{Past, Peer, Resumption, ToLeader, ToMember};
use crate::protocol::{Failure, MemberId};

#[derive(Debug)]
pub enum Input {
    /// What this replica's peers need to know of it, or why it cannot take part.
    Described(Result<Peer, Failure>),
    /// A session with this leader has begun. Any earlier leader has been given up for good.
    Joined(MemberId),
    /// Whether the session has a connection.
    Connected(bool),
    Told(ToMember),
    /// The agent was told to stop.
    Stop,
    /// The operator says that a replacement is on its way.
    Wait,
    /// The pod has been given a place in a gang of another size. It follows `Described`.
    Reassigned,
    /// News from this replica, for the leader.
    Local(ToLeader),
    /// Follows an [`Action::Terminate`], and each change thereafter.
    Remaining(Remains),
    /// The [deadline](super::Member::deadline) may have passed.
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Tell(ToLeader),
    Meet(Vec<Peer>),
    Move(Vec<(u32, Peer)>),
    Prepare {
        restarts: u32,
        false_starts: u32,
    },
    Resume(Box<Resumption>),
    Start,
    WarmUp,
    Tally,
    Inspect(u64),
    Probe(u64),
    /// Send SIGTERM to each rank.
    Terminate {
        /// After a failure nothing is saved for muster's sake, and it says [`ToLeader::Stopping`] until the ranks have gone.
        is_failure: bool,
    },
    /// Follows [`Remains::Launchers`], once no rank in any replica needs them.
    StopLaunchers,
    /// Send SIGKILL to everything.
    Kill,
    /// The same before the grace period is over, which the log must explain.
    KillBlocked,
    Exit(u8),
    /// Leave this gang for good, and take the new place.
    Reassign(Box<Past>),
}

/// What is still alive in a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remains {
    Ranks,
    /// Only a driver and its daemons, which the other replicas' ranks may still need.
    Launchers,
    Nothing,
}
