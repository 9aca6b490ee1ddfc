//! The parts of a Workload's status that the job's own controller must write.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{POD_SET, Workload};
use crate::json::{items, merge};

/// What Kueue must be told of the job's pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkloadState {
    NotReady,
    Ready,
    /// The job will never have more, so the rest of its quota can go back.
    Using {
        pods: u32,
    },
    /// No pod is left after an eviction, so the quota can go back.
    Vacated,
    Finished {
        succeeded: bool,
    },
}

impl Workload {
    /// The Workload with its status brought up to date, unless it is already.
    pub fn with_state(&self, state: WorkloadState, now: Timestamp) -> Option<Value> {
        let mut updated = self.clone();
        let has_run = self.is("PodsReady") || self.condition("PodsReady")["reason"] == "WaitForRecovery";
        let (ready, not_ready) =
            if has_run { ("Recovered", "WaitForRecovery") } else { ("Started", "WaitForStart") };
        match state {
            WorkloadState::Ready if self.is("PodsReady") => {}
            WorkloadState::Ready => updated.set("PodsReady", true, ready, now),
            WorkloadState::NotReady => updated.set("PodsReady", false, not_ready, now),
            WorkloadState::Finished { succeeded: true } => updated.set("Finished", true, "Succeeded", now),
            WorkloadState::Finished { succeeded: false } => updated.set("Finished", true, "Failed", now),
            WorkloadState::Using { pods } => updated.reclaim(self.count()?.saturating_sub(pods)),
            WorkloadState::Vacated => updated.vacate(now),
        }
        (updated.0 != self.0).then_some(updated.0)
    }

    /// Kueue refuses a lower number while the Workload has quota.
    fn reclaim(&mut self, count: u32) {
        if count > self.reclaimable() {
            merge(&mut self.0, &json!({"status": {"reclaimablePods": [{"name": POD_SET, "count": count}]}}));
        }
    }

    /// Kueue does not free an evicted job's quota: the job's controller does, when the pods have gone.
    fn vacate(&mut self, now: Timestamp) {
        let admitted =
            self.condition("Admitted")["lastTransitionTime"].as_str().and_then(|time| time.parse().ok());
        let ran = match admitted {
            Some(since) if self.is("Admitted") => now.duration_since(since).as_secs(),
            _ => 0,
        };
        let reason = self.condition("Evicted")["reason"].as_str().unwrap_or("Evicted").to_owned();
        let Some(status) = self.0["status"].as_object_mut() else { return };
        status.remove("admission");
        // It asks for all of its pods again.
        status.remove("reclaimablePods");
        let before = status.get("accumulatedPastExecutionTimeSeconds").and_then(Value::as_i64).unwrap_or(0);
        status.insert("accumulatedPastExecutionTimeSeconds".into(), before.saturating_add(ran.max(0)).into());
        self.set("QuotaReserved", false, "Pending", now);
        self.set("Admitted", false, "NoReservation", now);
        self.set("PodsReady", false, "WaitForStart", now);
        self.set("Requeued", ["Preempted", "NodeFailures"].contains(&&*reason), &reason, now);
    }

    pub(super) fn set(&mut self, kind: &str, holds: bool, reason: &str, now: Timestamp) {
        let (status, old) = (if holds { "True" } else { "False" }, self.condition(kind));
        if old["status"] == status && old["reason"] == reason {
            return;
        }
        let since = if old["status"] == status {
            old["lastTransitionTime"].clone()
        } else {
            json!(format!("{now:.0}"))
        };
        let mut conditions: Vec<_> =
            items(&self.0["status"]["conditions"]).filter(|old| old["type"] != kind).cloned().collect();
        conditions.push(json!({"type": kind, "status": status, "reason": reason, "message": "", "lastTransitionTime": since}));
        merge(&mut self.0, &json!({"status": {"conditions": conditions}}));
    }
}
