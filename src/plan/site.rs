//! What a cluster's admin decides for all jobs.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::api::{AcceleratorType, GangScheduler};

/// The same as the chart's, for a site file or reused values that have none.
const DEPARTURE_TAINTS: [&str; 4] = [
    "karpenter.sh/disrupted",
    "ToBeDeletedByClusterAutoscaler",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/spot-itn",
];

/// The operator's settings, as the chart writes them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Site {
    pub agent: AgentImage,
    /// The gang scheduler of jobs that name none.
    pub gang: Option<GangScheduler>,
    pub accelerators: BTreeMap<AcceleratorType, AcceleratorDefaults>,
    departure_taints: Option<Vec<String>>,
    #[serde(skip)]
    pub(super) is_unknown: bool,
}

/// Where pods get the agent from.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct AgentImage {
    pub image: String,
    pub pull_policy: String,
    pub pull_secrets: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct AcceleratorDefaults {
    /// The node label whose value is `accelerator.model`.
    pub model_label: Option<String>,
    /// Merged under the job's own settings.
    pub pod_template: Option<Value>,
}

impl Default for AgentImage {
    fn default() -> Self {
        let image = concat!("muster:", env!("CARGO_PKG_VERSION")).into();
        Self { image, pull_policy: "IfNotPresent".into(), pull_secrets: Vec::new() }
    }
}

impl Site {
    /// The keys of the taints that a node gets when it is about to be removed.
    pub fn departure_taints(&self) -> Vec<String> {
        self.departure_taints.clone().unwrap_or_else(|| DEPARTURE_TAINTS.map(String::from).into())
    }

    /// For a client, which cannot read the operator's settings. Checks that depend on them are skipped.
    pub fn unknown() -> Self {
        Self { is_unknown: true, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_departure_taints_are_the_charts_unless_the_site_lists_its_own() {
        let values: Value = serde_saphyr::from_str(include_str!("../../charts/muster/values.yaml")).unwrap();
        let taints = |site| serde_saphyr::from_str::<Site>(site).unwrap().departure_taints();
        assert_eq!(Value::from(taints("departureTaints: null")), values["departureTaints"]);
        assert!(taints("departureTaints: []").is_empty());
    }
}
