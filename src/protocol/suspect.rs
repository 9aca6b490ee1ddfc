//! The rank that seems to have held a failed gang up.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::is_default;

/// A rank that was somewhere else than its peers when the gang failed.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Suspect {
    pub rank: Option<u32>,
    pub replica: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub incarnation: u32,
    /// Whether the failure counts against its pod, since the others were waiting for it.
    pub blamed: bool,
    pub location: String,
    pub stack: String,
}

/// What the ranks have shown of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    Hang,
    /// A collective has timed out, in a gang of this many ranks.
    Timeout(usize),
    /// A rank has exited, in a gang of this many.
    Crash(usize),
}

impl Suspect {
    const MAX_LOCATION: usize = 200;
    const MAX_STACK: usize = 640;

    /// What is fit for a status. The stack loses its outermost lines.
    pub fn bounded(mut self) -> Self {
        self.location.truncate(self.location.floor_char_boundary(Self::MAX_LOCATION));
        if self.stack.len() > Self::MAX_STACK {
            self.stack.truncate(self.stack.floor_char_boundary(Self::MAX_STACK));
            self.stack.truncate(self.stack.rfind('\n').unwrap_or(self.stack.len()));
        }
        self
    }
}
