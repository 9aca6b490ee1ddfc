//! What the operator reports of a sweep. It is also all that it remembers.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use super::Phase;
use super::choice::choice;
use super::job::free_form;

/// The state of a sweep, and the result of each trial.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct TrainingSweepStatus {
    /// Running, Suspended, Succeeded or Failed; or Queued, while every trial under way waits for quota.
    pub phase: Option<Phase>,
    /// One line that says how far it is, or why it has ended.
    pub message: String,
    /// The generation of the spec that this status describes; -1 until the operator has seen the sweep.
    pub observed_generation: i64,
    /// The method, as given or as inferred when the first trial was chosen.
    pub method: Option<Method>,
    /// When the first trial was chosen.
    pub start_time: Option<Time>,
    /// When it succeeded or failed.
    pub completion_time: Option<Time>,
    /// Trials that are being created.
    pub pending: u32,
    /// Trials that are queued, running, suspended with the sweep, or being stopped.
    pub running: u32,
    /// Trials that ran to their end and reported the metric.
    pub succeeded: u32,
    /// Trials that were stopped early.
    pub stopped: u32,
    /// Trials that failed, or never reported the metric.
    pub failed: u32,
    /// Trials that were deleted before their result was read.
    pub lost: u32,
    /// The succeeded trial with the best value. It is never NaN or infinite.
    pub best: Option<BestTrial>,
    /// Every trial, in order. A result stays here when its job is deleted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<Trial>,
    /// As a job's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// The winner so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct BestTrial {
    /// Its TrainingJob's name.
    pub trial: String,
    /// Its result.
    pub value: String,
    /// The values that it was given.
    #[schemars(schema_with = "free_form")]
    pub parameters: Map<String, Value>,
}

/// One set of values, and what came of it.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Trial {
    /// Its TrainingJob's name: the sweep's, and a number from 1.
    pub trial: String,
    /// Where it stands.
    pub state: TrialState,
    /// The values that it was given.
    #[schemars(schema_with = "free_form")]
    pub parameters: Map<String, Value>,
    /// Its result, once it has ended. Until then, its job's status has the metric.
    pub value: Option<String>,
    /// The step at which it ended.
    pub step: Option<u64>,
    /// The metric at each of early stopping's comparisons that it has reached.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rungs: Vec<String>,
    /// Up to 12 values of the metric over its run. The worst trials lose theirs when the status is full.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub curve: Vec<String>,
    /// Why it failed, or has no result.
    pub message: Option<String>,
    /// Whether it has passed the first comparison, or its end, without the metric, which no other trial has
    /// reported either. No more trials start while one has this.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_metric: bool,
}

/// Where a trial stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum TrialState {
    /// Its values are chosen, and it has not run.
    #[default]
    Pending,
    /// Its job exists, and may run.
    Running,
    /// It is to be stopped early, and its ranks may still be saving.
    Stopping,
    /// It was stopped early. Its job is suspended.
    Stopped,
    /// Its job succeeded, and reported the metric.
    Succeeded,
    /// Its job failed, or never reported the metric.
    Failed,
    /// Its job was deleted before its result was read.
    Lost,
}

impl TrialState {
    /// Whether the trial counts towards `parallelTrials`. Any other state is final.
    pub fn is_active(self) -> bool {
        matches!(self, Self::Pending | Self::Running | Self::Stopping)
    }
}

choice! {
    /// How the next trial's values are chosen.
    Method {
        /// Every combination, in order.
        Grid,
        /// By chance.
        Random,
        /// By a tree-structured Parzen estimator.
        Bayes,
    }
}
