//! What makes a restart cheap: a checkpoint to resume from, and standbys.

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
