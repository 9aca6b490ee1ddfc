//! The reasons and remedies in `status.failures`, and a failed job's reason. Their names are part of the interface.

use strum::{Display, EnumString};

use crate::api::TrainingJobStatus;
use crate::protocol::Cause;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString)]
pub enum Reason {
    // What an agent can see.
    #[default]
    Error,
    Signal,
    OutOfMemory,
    Hang,
    ReplicaLost,
    Stopped,
    Setup,
    Unrunnable,
    // The concerns for which a rule has stopped the ranks.
    NoProgress,
    Idle,
    Diverged,
    StartedOver,
    Disconnected,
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
    ImageMissing,
    // What ends a run with no pod to blame.
    InvalidSpec,
    DeadlineExceeded,
    CodeMissing,
}

/// Why the run failed, if it did. Stored jobs have that only in their conditions.
pub fn failure(status: &TrainingJobStatus) -> Option<Reason> {
    status.conditions.iter().find(|condition| condition.type_ == "Failed")?.reason.parse().ok()
}

impl From<Cause> for Reason {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Exit | Cause::Concern | Cause::Unknown => Self::Error,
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
    /// The job has no pods until it is resumed.
    Suspend,
    /// The run fails.
    None,
}

impl Remedy {
    /// As a failure's `remedy` holds it.
    pub fn name(self) -> Option<String> {
        Some(format!("{self:?}"))
    }
}
