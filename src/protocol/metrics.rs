//! How the agent is to learn a job's step and metrics.

use regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::is_default;

/// The job's `metrics`, with its defaults filled in.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metrics {
    /// Whether to read the built-in formats, and to serve the progress endpoint.
    pub auto: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub patterns: Vec<Pattern>,
    pub total_steps: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub track: Track,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pattern {
    pub name: String,
    /// A regular expression whose one group is the value.
    pub pattern: String,
}

/// The metric whose history is kept.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Track {
    /// Absent for the training loss.
    pub name: Option<String>,
    pub maximize: bool,
    pub steps: Vec<u64>,
}

/// Compiles a user's regular expression.
pub fn compile_pattern(pattern: &str) -> Result<Regex, regex::Error> {
    /// The most memory that a compiled pattern may take. The time to match a line grows with it.
    const MAX_COMPILED: usize = 256 << 10;
    RegexBuilder::new(pattern).size_limit(MAX_COMPILED).dfa_size_limit(MAX_COMPILED).build()
}
