//! What members tell the leader of their ranks' health. The state machines only carry it.

use serde::{Deserialize, Serialize};

use crate::protocol::Stacks;

/// What a replica has done since its last pulse. It costs no reading of a stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    pub has_stepped: bool,
    pub has_written: bool,
    /// Whether its count has shown its last step.
    pub is_count_finished: bool,
    pub loss: Loss,
    pub contact: Contact,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Loss {
    #[default]
    Finite,
    /// Its last value is not, since this step.
    NotFinite(Option<u64>),
    /// Three in a row were not, from this step on.
    Diverged(Option<u64>),
}

/// Whether a replica's ranks have had a connection to another replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Contact {
    #[default]
    Unknown,
    /// They had none between two steps.
    Alone,
    Connected,
}

/// A close look at a replica that makes no progress, compared with the look before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub stacks: Stacks,
    /// One for each rank that is alive. Absent if anything has moved or worked, or cannot be known.
    pub postures: Option<Vec<Posture>>,
    /// Whether its processes have used no CPU time or I/O to speak of. Absent if that is not known.
    pub is_idle: Option<bool>,
    /// Whether a shell has started rank 0's launcher, and so may have more to run after it.
    pub is_in_script: bool,
    pub has_traceback: bool,
}

/// How a rank that has not moved is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Posture {
    /// It sleeps in a collective.
    WaitsForPeers,
    /// It keeps a CPU busy in a collective, or with a device open.
    Spins,
    WaitsForLoader,
    /// It is in a process group's teardown, or in the interpreter's exit.
    Exits,
    /// It sleeps or is stopped, for nothing that will come from outside.
    Sleeps,
}
