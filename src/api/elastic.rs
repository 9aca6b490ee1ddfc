//! The sizes at which a job may run, and what the operator remembers of its spares and resizes.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// The sizes at which the job may run, in replicas.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Elastic {
    /// The size wanted. Default: `replicas`.
    #[schemars(range(min = 1, max = 10_000))]
    pub max_replicas: Option<u32>,
    /// The least size that may run. Default: `maxReplicas`.
    #[schemars(range(min = 1, max = 10_000))]
    pub min_replicas: Option<u32>,
    /// The allowed sizes, such as [2, 4, 8]. Default: all from `minReplicas` to `maxReplicas`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), inner(range(min = 1, max = 10_000)))]
    pub sizes: Vec<u32>,
    /// How long pods may stay unscheduled before the gang starts or goes on without them. Default: 30.
    #[schemars(range(min = 0, max = 2_000_000_000))]
    pub shrink_after_seconds: Option<u32>,
    /// How long the ranks run before more pods may interrupt them. Default: 300.
    #[schemars(range(min = 0, max = 2_000_000_000))]
    pub grow_after_seconds: Option<u32>,
}

/// Which pod became which replica when the attempt was last resized.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct LastResize {
    /// How many times the attempt has been resized.
    pub number: u32,
    /// Each replica's first pod at this size, by the end of its name.
    pub pods: Vec<String>,
    /// Whether an agent has reported a start at this size, which shows that no earlier rank still runs.
    pub started: bool,
}

/// An attempt's spares, each by its number.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Spares {
    /// The number of the next.
    pub next: u32,
    /// Those that wait for a place in the gang.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waiting: Vec<u32>,
    /// Those that have a place, and whose ranks have yet to start.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub joining: Vec<u32>,
    /// Why the last one failed, or could not be made.
    pub problem: Option<String>,
    /// No more are made before this time.
    pub retry_time: Option<Time>,
}
