//! The reasons and remedies in `status.failures`, and a failed job's reason. Their names are part of the interface.

use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

use crate::api::TrainingJobStatus;
use crate::protocol::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Reason {
    // What an agent can see.
    Error,
    Signal,
    OutOfMemory,
    Hang,
    ReplicaLost,
    Stopped,
    Setup,
    Unrunnable,
    // What the cluster does to a pod or to a gang.
    Deleted,
    Preempted,
    Evicted,
    NodeLost,
    NodeShutdown,
    NodeLeaving,
    Refused,
    WrongArchitecture,
    StorageExceeded,
    QueueEvicted,
    StartTimeout,
    Unschedulable,
    // What ends a run with no pod to blame.
    InvalidSpec,
    DeadlineExceeded,
    CodeMissing,
}

impl Reason {
    /// `None` for a reason that a later operator wrote.
    pub fn parse(stored: &str) -> Option<Self> {
        Self::deserialize(StrDeserializer::<Error>::new(stored)).ok()
    }
}

/// Why the run failed, if it did. Stored jobs have that only in their conditions.
pub fn failure(status: &TrainingJobStatus) -> Option<Reason> {
    Reason::parse(&status.conditions.iter().find(|condition| condition.type_ == "Failed")?.reason)
}

impl std::fmt::Display for Reason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, formatter)
    }
}

impl From<Cause> for Reason {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Exit | Cause::Unknown => Self::Error,
            Cause::Signal => Self::Signal,
            Cause::OutOfMemory => Self::OutOfMemory,
            Cause::Hang => Self::Hang,
            Cause::Lost => Self::ReplicaLost,
            Cause::Stopped | Cause::Reassigned => Self::Stopped,
            Cause::Setup => Self::Setup,
            Cause::Unrunnable => Self::Unrunnable,
        }
    }
}

/// What was done about a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    InPlace,
    ReplacePod,
    Spare,
    Shrink,
    NewPods,
    /// The run fails.
    None,
}

impl Remedy {
    /// As a failure's `remedy` holds it.
    pub fn name(self) -> Option<String> {
        Some(format!("{self:?}"))
    }
}
