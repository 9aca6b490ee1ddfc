//! How a restarted program goes on where it was.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// How a restarted program goes on where it was.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Checkpoints {
    /// Whether the `Trainer` of Transformers or Lightning saves on a planned stop, and resumes on a restart.
    /// Default: true.
    pub auto: Option<bool>,
    /// The checkpoints of any other program, with `*` for what varies. Each start takes the match with the
    /// highest number, or else the newest, as MUSTER_CHECKPOINT. It turns `auto`'s resuming off.
    #[schemars(length(min = 1, max = 1024))]
    pub pattern: Option<String>,
    /// Words to go after the other arguments when `pattern` has a match, such as `$(MUSTER_CHECKPOINT)`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(max = 1024)))]
    pub resume_args: Vec<String>,
}

/// A checkpoint that the run has saved or resumed from.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its file or folder, in the pods.
    pub path: String,
    /// Its step, if that is known.
    pub step: Option<u64>,
}
