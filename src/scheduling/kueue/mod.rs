//! Kueue. muster owns the job's Workload, so no pod exists while it is queued and nobody edits its spec.

mod placement;
mod request;
mod status;
#[cfg(test)]
mod tests;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

pub use self::request::{exclude_nodes, held, workload};
pub use self::status::WorkloadState;
use crate::api::HeldKind;
use crate::json::items;
use crate::object::type_of;
use crate::plan::{Plan, TIME_LIMIT_LABEL, slice_size};

pub const API_VERSION: &str = type_of(HeldKind::Workload).0;
const POD_SET: &str = "main";
/// A copy of `minCount`, which Kueue removes if its partial admission is turned off.
const MIN_COUNT_ANNOTATION: &str = "muster.dev/min-count";
/// The nodes that the Workload's template keeps off.
const EXCLUDED_NODES_ANNOTATION: &str = "muster.dev/excluded-nodes";

/// Where a job stands in its queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    /// It has no Workload.
    Absent,
    Waiting(String),
    Admitted,
    /// It must stop its pods, and then give its quota back.
    Evicted(String),
    /// Its Workload cannot be read, for this reason.
    Unknown(String),
}

/// What a Workload asks for, and what it has been given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub least: u32,
    pub most: u32,
    pub admitted: Option<u32>,
    /// How many of the admitted pods have been given back, or are left over from whole slices.
    pub unusable: u32,
    /// Whether Kueue has chosen each pod's node.
    pub pins_pods: bool,
    /// Since when it has been waiting with some nodes excluded, in seconds since the Unix epoch.
    pub excluding_since: Option<i64>,
}

impl Quota {
    /// How many pods the job may have, once it has been admitted.
    pub fn pods(self) -> Option<u32> {
        Some(self.admitted?.saturating_sub(self.unusable))
    }

    /// Whether it asks for what the job wants now. A Workload's counts cannot be edited once it has quota.
    pub fn suits(self, plan: &Plan) -> bool {
        (self.least, self.most) == (plan.elastic.least(), plan.elastic.pods())
    }
}

/// A Workload as the API server has it.
#[derive(Clone, Debug, Deserialize)]
pub struct Workload(Value);

fn number(count: &Value) -> Option<u32> {
    count.as_u64()?.try_into().ok()
}

impl Workload {
    pub fn metadata(&self) -> &Value {
        &self.0["metadata"]
    }

    pub fn name(&self) -> &str {
        self.metadata()["name"].as_str().unwrap_or_default()
    }

    pub fn admission(&self) -> Admission {
        let has_quota = self.0["status"]["admission"].is_object();
        let message = |kind: &str| self.condition(kind)["message"].as_str().unwrap_or_default().to_owned();
        if has_quota && self.is("Evicted") {
            Admission::Evicted(message("Evicted"))
        } else if has_quota && self.is("Admitted") {
            Admission::Admitted
        } else if has_quota {
            Admission::Waiting("quota is reserved, and admission checks are pending".into())
        } else if self.0["spec"]["active"] == false {
            Admission::Waiting(self.deactivation())
        } else {
            Admission::Waiting(message("QuotaReserved"))
        }
    }

    pub fn quota(&self) -> Option<Quota> {
        let most = self.count()?;
        let admitted =
            self.assignment().is_object().then(|| number(&self.assignment()["count"]).unwrap_or(most));
        let least = self.metadata()["annotations"][MIN_COUNT_ANNOTATION]
            .as_str()
            .and_then(|least| least.parse().ok());
        let topology = &self.assignment()["topologyAssignment"];
        // Kueue finds nodes only for whole slices, and leaves any further pod gated.
        let request = &self.0["spec"]["podSets"][0]["topologyRequest"];
        let slice = if topology.is_object() { slice_size(request) } else { 1 };
        let kept = most.saturating_sub(self.reclaimable());
        Some(Quota {
            least: least.unwrap_or(most),
            most,
            admitted,
            unusable: admitted.map_or(0, |pods: u32| pods - kept.min(pods - pods % slice)),
            pins_pods: items(&topology["levels"]).any(|level| level == "kubernetes.io/hostname"),
            excluding_since: if admitted.is_none() { self.excluding_since() } else { None },
        })
    }

    fn count(&self) -> Option<u32> {
        number(&self.0["spec"]["podSets"][0]["count"])
    }

    /// The pods that were given back. Kueue subtracts them from the count that was asked for, not from the one that it admitted.
    fn reclaimable(&self) -> u32 {
        number(&self.0["status"]["reclaimablePods"][0]["count"]).unwrap_or(0)
    }

    fn excluding_since(&self) -> Option<i64> {
        self.metadata()["annotations"].get(EXCLUDED_NODES_ANNOTATION)?;
        let times =
            [&self.condition("QuotaReserved")["lastTransitionTime"], &self.metadata()["creationTimestamp"]];
        times.into_iter().find_map(|time| time.as_str()?.parse().ok()).map(Timestamp::as_second)
    }

    /// Why it is deactivated, and the way on. Kueue never admits it again by itself.
    fn deactivation(&self) -> String {
        let (evicted, limit) = (self.condition("Evicted"), &self.0["spec"]["maximumExecutionTimeSeconds"]);
        let [reason, message] =
            ["reason", "message"].map(|field| evicted[field].as_str().unwrap_or_default());
        let way_on = "to queue it again, suspend the job and resume it";
        if reason.contains("MaximumExecutionTimeExceeded") {
            format!(
                "it has used up the {limit} s of its label {TIME_LIMIT_LABEL}: {way_on}, which starts the time afresh"
            )
        } else if reason.starts_with("DeactivatedDueTo") {
            format!("its Workload is deactivated ({message}): {way_on}")
        } else {
            format!("its Workload is deactivated: {way_on}")
        }
    }

    fn assignment(&self) -> &Value {
        &self.0["status"]["admission"]["podSetAssignments"][0]
    }

    fn condition(&self, kind: &str) -> &Value {
        items(&self.0["status"]["conditions"])
            .find(|condition| condition["type"] == kind)
            .unwrap_or(&Value::Null)
    }

    fn is(&self, kind: &str) -> bool {
        self.condition(kind)["status"] == "True"
    }
}
