//! How the training itself is watched, and what is seen of it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Checkpoint;
use super::choice::choice;

/// How the step and the metrics are learnt.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Metrics {
    /// Whether to read progress bars and lines such as `step 120 loss 0.57`, and to serve the endpoint that
    /// Transformers reports to. Default: true.
    pub auto: Option<bool>,
    /// Values to find in the ranks' output. They win over those that are found by themselves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub patterns: Vec<MetricPattern>,
    /// The steps of the whole run, for a program that does not say.
    #[schemars(range(min = 1, max = 9_007_199_254_740_991u64))]
    pub total_steps: Option<u64>,
    /// The metric whose curve and best value are kept. Default: the training loss, to minimize.
    pub track: Option<TrackedMetric>,
}

/// One value to find in a line of output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct MetricPattern {
    /// The metric's name. `step`, `total_steps` and `epoch` mean those.
    #[schemars(length(min = 1, max = 64))]
    pub name: String,
    /// A regular expression with one group, which is the value.
    #[schemars(length(min = 1, max = 512))]
    pub pattern: String,
}

/// The metric to follow.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TrackedMetric {
    /// Its name in `status.training.metrics`. Default: that of the training loss.
    #[schemars(length(min = 1, max = 64))]
    pub name: Option<String>,
    /// Minimize or Maximize. Default: Minimize.
    pub goal: Option<Goal>,
    /// Steps at which to keep its value: the first that comes at or after each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), inner(range(min = 0, max = 9_007_199_254_740_991u64)))]
    pub steps: Vec<u64>,
}

choice! {
    /// Which way a metric is better.
    Goal {
        /// Lower.
        Minimize,
        /// Higher.
        Maximize,
    }
}

/// Where the ranks' output goes, and how it looks.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Logs {
    /// A folder on one of the job's volumes. Each rank's output is also written to
    /// FOLDER/JOB/run-R/start-S/rank-N.log.
    #[schemars(length(min = 1, max = 1024))]
    pub folder: Option<String>,
    /// Whether a line begins with `[rank N]` where a pod has several ranks. Default: true.
    pub rank_prefix: Option<bool>,
}

/// What the program has shown of its training. What is not known is absent.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Training {
    /// The last step. A program that counts only epochs has those as its steps.
    pub step: Option<u64>,
    /// The first step after 0 that the run showed.
    pub first_step: Option<u64>,
    /// The steps of the whole run.
    pub total_steps: Option<u64>,
    /// The epoch, as the program numbers it.
    pub epoch: Option<f64>,
    /// The time left, at the pace since the ranks last started.
    pub remaining_seconds: Option<u64>,
    /// When the step or a metric last changed.
    pub update_time: Option<Time>,
    /// The last value of each metric, at most 32. A name is as printed, with `_` for spaces.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, String>,
    /// The PROGRESS column: a percentage, or the step if the total is not known.
    pub progress: Option<String>,
    /// The ETA column.
    pub eta: Option<String>,
    /// The LOSS column: the training loss, to four digits.
    pub loss: Option<String>,
    /// The metric that `curve`, `best` and `atSteps` are of.
    pub tracked: Option<String>,
    /// At most 64 of its values, to four digits, over the whole run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub curve: Vec<StepValue>,
    /// Its best value.
    pub best: Option<StepValue>,
    /// Its value at each of `metrics.track.steps` that has been reached.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub at_steps: Vec<StepValue>,
    /// The last checkpoint that muster knows of.
    pub checkpoint: Option<Checkpoint>,
    /// Ready if a restart would be warm. Otherwise why not: TurnedOff, Launcher, NotPython, NoImports, LowMemory
    /// or Ended.
    pub standbys: Option<String>,
}

/// A metric's value at one step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct StepValue {
    /// The step.
    pub step: u64,
    /// The value.
    pub value: String,
}
