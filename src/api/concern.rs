//! What muster notices about a job's training, and the rules that say what to do about it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::choice::choice;

choice! {
    /// A kind of concern.
    ConcernType {
        /// There has been no new step or loss for long.
        NoProgress,
        /// The ranks are in a deadlock.
        Hung,
        /// The job holds devices and does nothing.
        Idle,
        /// The loss is NaN or infinite.
        Diverged,
        /// A restart began again from the run's first step.
        StartedOver,
        /// The replicas train without a connection to each other.
        Disconnected,
        /// The program has an error that a restart would only repeat.
        ProgramError,
        /// A device is broken.
        HardwareError,
        /// A volume has no room.
        DiskFull,
        /// A pod's image is not found.
        ImageMissing,
    }
}

impl ConcernType {
    /// Whether it explains a rank's failure, and so has no duration.
    pub(crate) fn is_of_failure(self) -> bool {
        matches!(self, Self::ProgramError | Self::HardwareError | Self::DiskFull)
    }
}

choice! {
    /// What to do about a concern or a failure.
    RuleAction {
        /// Only say so. A failure is handled as any other.
        Report,
        /// Restart the ranks, charged.
        Restart,
        /// Replace the pod and avoid its node, free at first.
        ReplaceNode,
        /// Give up the pods until the job is resumed.
        Suspend,
        /// Fail the job.
        Fail,
    }
}

/// What to do about one kind of concern, or about failures with some text.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct FailureRule {
    /// NoProgress, Hung, Idle, Diverged, StartedOver, Disconnected, ProgramError, HardwareError, DiskFull or
    /// ImageMissing.
    pub when: Option<ConcernType>,
    /// Instead of `when`: a regular expression to find in one of a failed rank's last lines.
    #[schemars(length(min = 1, max = 512))]
    pub pattern: Option<String>,
    /// How long the concern must have lasted. Default: the kind's own time.
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub after_seconds: Option<u32>,
    /// Report, Restart, ReplaceNode, Suspend or Fail.
    pub action: RuleAction,
}

/// Something that muster has noticed about the training.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Concern {
    /// Its kind, as `when` in `failurePolicy.rules` names it.
    #[serde(rename = "type")]
    pub kind: String,
    /// When it began.
    pub since: Option<Time>,
    /// What was seen, and what to do next.
    pub message: String,
    /// The rank that it is about, if that is known.
    pub rank: Option<u32>,
    /// The node that it is about, if that is known.
    pub node: Option<String>,
}

impl Concern {
    /// Whether it is of this kind.
    pub fn is(&self, kind: ConcernType) -> bool {
        self.kind == kind.to_string()
    }
}
