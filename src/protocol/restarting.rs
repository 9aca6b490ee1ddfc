//! What makes a restart cheap: a checkpoint to resume from, and standbys. And what it cost all the same.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

pub use crate::api::Checkpoint;

/// The variable that holds the match of `checkpoints.pattern`.
pub const CHECKPOINT_VARIABLE: &str = "MUSTER_CHECKPOINT";

/// Whether a replica has its standbys, or why not. A gang has the last of its replicas' answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString)]
pub enum Warmth {
    Ready,
    /// A standby has died.
    Ended,
    /// The running rank has imported nothing that is safe to import early.
    NoImports,
    LowMemory,
    NotPython,
    /// The launcher or the accelerator allows none.
    Launcher,
    TurnedOff,
}

/// How long a start took to get back to the step that the run had reached, or has taken so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CatchUp {
    /// In Unix seconds.
    pub start_time: i64,
    pub seconds: u32,
    /// How many steps it has shown that had been shown before.
    pub steps: u64,
}

impl CatchUp {
    /// How many a sample has. Several starts may come between two of the operator's polls.
    pub const MOST: usize = 3;
}
