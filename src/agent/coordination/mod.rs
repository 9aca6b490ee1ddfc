//! The coordination protocol, as two state machines with no I/O.
//!
//! Every agent is a [`Member`], and replica 0's is the [`Leader`] too. The two talk in a session, whose messages
//! arrive in order however often its connection breaks. Ranks run only under a [`lease`].
//!
//! | The leader says | Each member answers |
//! |---|---|
//! | | `Ready` |
//! | `Met`, or `Moved` if it has heard that before | |
//! | `Heartbeat`, every 1 to 3 s; then `Grant` | `Alive` |
//! | `Prepare` | `Waiting` if something holds it up, then `Prepared`. Replica 0 may first say `Resuming` |
//! | `Resume`, which passes that on | |
//! | `Start` | `Failed` for each process that fails, then `Finished` |
//! | `WarmUp`, at the first step | |
//! | `Probe`, while the gang makes no progress | `Probed` |
//! | `Inspect`, for a user or before a failure's stop | `Inspected` |
//! | `Halt`, to restart in place | `Halted` |
//! | `Pause`, to replace a pod, which gets `Dismiss`; `Halt` once all have saved | `Saved`, then `Halted` |
//! | `Pause` too, then `Bye`, when a member has said `Disband` for a resize | `Saved`, then `Halted` |
//! | `End` | `Saved` |
//! | `KillBlocked`, during a failure's stop, once no member's `Stopping` shows a rank that can act | |
//! | `Bye`, which ends the session | |

mod diagnosis;
mod leader;
mod lease;
mod member;
mod members;
mod restart;
mod signs;
#[cfg(test)]
mod simulation;
mod takeover;
#[cfg(test)]
mod tests;
mod witnesses;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use leader::{Event, Leader};
pub use lease::heartbeat_period;
pub use member::{Action, Input, Member, Remains};
pub use signs::{Contact, Loss, Posture, Probe, Pulse};

use crate::protocol::{
    Cause, Checkpoint, Checkpoints, Failure, MemberId, Report, RestartWait, Sample, Stacks, Update,
};

/// Time since the Unix epoch, on a clock that never steps.
pub type Time = Duration;

/// Raise it when a message changes so that an older agent would misread it.
/// `End` and the first message on a connection must stay readable by every version, for a refusal to be understood.
pub const VERSION: u32 = 3;

/// How much longer a cut may last when all ranks on this side of it have exited 0. Those on the other side have
/// probably finished too, and giving them up would run the job again.
const FINISHED_PATIENCE: Duration = Duration::from_secs(60);
/// How long after SIGKILL is due a member gives up waiting for its processes and its leader.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

/// What a member tells the leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToLeader {
    /// The member runs nothing, and can start.
    Ready(Box<Arrival>),
    /// The answer to the heartbeat of this round.
    Alive(u64),
    Waiting(RestartWait),
    /// From replica 0, unless it is the default.
    Resuming(Box<Resumption>),
    Prepared,
    Failed(Failure),
    /// Rank 0 has exited 0, in a job that ends with it.
    RankZeroSucceeded,
    /// Every process has exited. `ranks` counts those of a driver's that succeeded here.
    Finished {
        ranks: u32,
    },
    /// Whether the replica has written nothing for the hang timeout.
    Quiet(bool),
    /// Whether the replica has had a new step within the step timeout. One that has had no step says nothing.
    Stepping(bool),
    /// The state machines only carry this, and [`ToMember::Sample`].
    Trained(Box<Update>),
    /// The Python package has seen a step. The output may show none for a while yet.
    Training,
    Pulse(Pulse),
    /// The answer to the `Probe` of this round.
    Probed(u64, Probe),
    /// A rank has written that a collective timed out.
    TimedOut,
    /// The answer to the `Inspect` of this round.
    Inspected(u64, Stacks),
    /// What the ranks are doing with their grace period after a failure. It is said every few seconds.
    Stopping(Activity),
    /// The ranks are gone, though launchers may remain.
    Saved,
    /// Every process is gone.
    Halted,
    /// A process outlived SIGKILL.
    Stuck,
    /// The member has a place in a gang of another size, so this one must stop.
    Disband,
}

/// What the leader tells the members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToMember {
    Met(Vec<Peer>),
    /// The replicas that have new pods.
    Moved(Vec<(u32, Peer)>),
    Heartbeat {
        round: u64,
        /// The leader's own lease ends no later than this from now, unless the member answers a later round.
        length: Duration,
    },
    Grant {
        round: u64,
        /// From when the member answered the round.
        length: Duration,
    },
    Prepare {
        /// The earlier starts of this run, charged or not: the ranks' `MUSTER_RESTARTS`.
        restarts: u32,
        /// The [false starts](crate::protocol::Evidence::is_false_start) since the last step.
        false_starts: u32,
    },
    Resume(Box<Resumption>),
    Start(Box<Report>),
    /// The ranks are training, so standbys may be made.
    WarmUp,
    /// The driver has exited. Each other replica answers `Finished`, with its count of successful ranks.
    Tally,
    /// Say where the ranks are, in this round.
    Inspect(u64),
    /// Say what they have done since the round before this one.
    Probe(u64),
    Halt,
    /// Stop the ranks together with the others', and wait for the gang to be whole again.
    Pause(Failure),
    /// Stop the ranks and exit, for another pod to take this replica.
    Dismiss(Failure),
    /// No rank that is left in the gang can act on its SIGTERM, so none needs the rest of its grace period.
    KillBlocked,
    /// For replica 0 alone, whose report the operator reads.
    Silent(Vec<MemberId>),
    /// For replica 0 alone too.
    Waiting(Option<RestartWait>),
    /// The gang's training so far, for the member's termination message. It comes just before `End`.
    Sample(Box<Sample>),
    End(Box<Report>),
    Bye {
        /// Whether no rank of the gang can be running, so that the next leader need not wait for a lease.
        all_halted: bool,
    },
}

/// What a replica's ranks have done since their SIGTERM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// One of them may be saving, or about to.
    #[default]
    CanAct,
    /// None has moved, computed or done I/O. That is so in a deadlock, but also in a long sleep.
    Still,
    /// The same, and each is waiting in a collective or for its device.
    Blocked,
}

/// How one start goes on from the last. Replica 0 decides for all, since a pod made later may have other settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resumption {
    pub settings: Checkpoints,
    /// How many of the newest checkpoints to pass over.
    pub skipped: u32,
    /// The match of the pattern.
    pub checkpoint: Option<Checkpoint>,
}

/// What a member brings to a leader.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    pub peer: Peer,
    pub report: Report,
    /// Whether it has worked under an earlier leader, and so knows how long that one's leases can last.
    pub is_survivor: bool,
    /// For how much longer they can.
    pub old_leases: Duration,
    /// Whether the earlier pods of its replica are known to run nothing.
    pub earlier_pods_ended: bool,
}

/// What a pod brings from its last place to its next. A spare brings the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Past {
    pub report: Option<Report>,
    /// The last start that it prepared for.
    pub prepared: Option<u32>,
    /// Whether this pod was in the last gang that ran, so that it knows when that gang's leases end.
    pub is_survivor: bool,
    /// For how much longer those can last.
    pub old_leases: Duration,
}

/// What the gang knows of one replica.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Peer {
    pub address: String,
    /// Only where there is a remote shell, which accepts it for the address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    #[serde(skip_serializing_if = "serde_json::Value::is_null")]
    pub share: serde_json::Value,
}

/// A failure of a whole replica.
pub fn failure(cause: Cause, replica: u32, message: impl Into<String>) -> Failure {
    let mut message = message.into();
    message.truncate(message.floor_char_boundary(Failure::MAX_MESSAGE));
    Failure { cause, replica: Some(replica), message, ..Failure::default() }
}

/// Says in a failure's message that its ranks did not get their whole grace period.
fn note_early_kill(failure: &mut Failure) {
    const NOTE: &str = "muster: killed the ranks that were stuck and could not act on SIGTERM\n";
    // The note goes first, since the message's last line is the one that explains the failure.
    let lines = failure.message.strip_prefix(NOTE).unwrap_or(&failure.message);
    let excess = (NOTE.len() + lines.len()).saturating_sub(Failure::MAX_MESSAGE);
    failure.message = format!("{NOTE}{}", &lines[lines.ceil_char_boundary(excess)..]).trim_end().into();
}

/// A failure of this pod, at this time, that needs no words.
fn failure_of(member: MemberId, cause: Cause, now: Time) -> Failure {
    Failure { time: unix_seconds(now), incarnation: member.incarnation, ..failure(cause, member.replica, "") }
}

pub fn unix_seconds(time: Time) -> i64 {
    time.as_secs().cast_signed()
}
