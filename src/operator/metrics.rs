//! Prometheus metrics. Their names and labels are part of the interface.

use std::sync::Mutex;
use std::time::Duration;

use kube::runtime::reflector::Store;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::job::StoredJob;
use super::lock;
use crate::api::Phase::{self, *};
use crate::api::TrainingJobStatus;
use crate::lifecycle::{Seconds, new_failures, seconds};

type Labels<const N: usize> = [(&'static str, String); N];

pub struct Metrics {
    registry: Registry,
    /// Set while this operator leads. A standby reports no jobs, so that a sum over replicas is right.
    store: Mutex<Option<Store<StoredJob>>>,
    leader: Gauge,
    jobs: Family<Labels<1>, Gauge>,
    devices: Family<Labels<1>, Gauge>,
    restarts: Family<Labels<2>, Counter>,
    start: Histogram,
    recovery: Histogram,
    reconcile: Histogram,
    errors: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        let waits = || Histogram::new(exponential_buckets(1.0, 2.0, 13));
        let mut metrics = Self {
            registry: Registry::with_prefix("muster"),
            store: Mutex::default(),
            leader: Gauge::default(),
            jobs: Family::default(),
            devices: Family::default(),
            restarts: Family::default(),
            start: waits(),
            recovery: waits(),
            reconcile: Histogram::new(exponential_buckets(0.001, 4.0, 9)),
            errors: Counter::default(),
        };
        let Self { registry, leader, jobs, devices, restarts, start, recovery, reconcile, errors, .. } =
            &mut metrics;
        registry.register("leader", "1 on the operator that acts, 0 on a standby", leader.clone());
        registry.register("jobs", "TrainingJobs by phase", jobs.clone());
        registry.register("devices", "Devices of running jobs, by type", devices.clone());
        registry.register("restarts", "Restarts, by the reason of the failure", restarts.clone());
        registry.register(
            "start_duration_seconds",
            "From leaving the queue until the ranks first start",
            start.clone(),
        );
        registry.register(
            "recovery_duration_seconds",
            "From a failure until the ranks start again",
            recovery.clone(),
        );
        registry.register(
            "reconcile_duration_seconds",
            "The length of one pass over a job",
            reconcile.clone(),
        );
        registry.register("reconcile_errors", "Passes that failed and will be tried again", errors.clone());
        metrics
    }

    pub fn report_on(&self, store: Option<Store<StoredJob>>) {
        self.leader.set(store.is_some().into());
        self.jobs.clear();
        self.devices.clear();
        *lock(&self.store) = store;
    }

    pub fn passed(&self, took: Duration, failed: bool) {
        self.reconcile.observe(took.as_secs_f64());
        self.errors.inc_by(failed.into());
    }

    pub fn saved(&self, old: &TrainingJobStatus, new: &TrainingJobStatus) {
        let restarted = new_failures(old, new)
            .filter(|failure| new.phase != Some(Failed) || Some(*failure) != new.failures.last());
        for failure in restarted {
            self.restarts
                .get_or_create(&[
                    ("reason", failure.reason.clone()),
                    ("charged", failure.charged.to_string()),
                ])
                .inc();
        }
        let Some(started) =
            seconds(&new.progress.running_time).filter(|_| new.progress.starts > old.progress.starts)
        else {
            return;
        };
        let (histogram, since) = match old.start_time {
            None => (&self.start, seconds(&old.progress.active_time)),
            Some(_) => (&self.recovery, down_since(old, new)),
        };
        if let Some(since) = since {
            histogram.observe((started - since).max(0) as f64);
        }
    }

    pub fn encode(&self) -> String {
        if let Some(store) = &*lock(&self.store) {
            self.count(store);
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }

    /// Counting when asked cannot drift, as a running total could.
    fn count(&self, store: &Store<StoredJob>) {
        let jobs = |phase: Phase| self.jobs.get_or_create(&[("phase", format!("{phase:?}"))]).clone();
        let devices = |family: &str| self.devices.get_or_create(&[("type", family.into())]).clone();
        let phases = [Queued, Starting, Running, Restarting, Suspended, Succeeded, Failed].map(jobs);
        for gauge in phases.into_iter().chain(["GPU", "TPU", "NPU", "IPU"].map(devices)) {
            gauge.set(0);
        }
        for status in store.state().iter().filter_map(|job| job.status().ok()) {
            status.phase.map(|phase| jobs(phase).inc());
            let in_use = status.accelerator.as_deref().filter(|_| status.phase == Some(Running));
            if let Some((count, family)) = in_use.and_then(|summary| summary.split_once(' ')) {
                devices(family).inc_by(count.parse().unwrap_or(0));
            }
        }
    }
}

/// When the failure came that the ranks have now recovered from, if a failure is what stopped them.
fn down_since(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Option<Seconds> {
    let failed = seconds(&new.failures.last()?.time)?;
    // A restart on request leaves no record, so the last one may be of a failure long past.
    let stopped = match old.phase? {
        Running => seconds(&old.progress.running_time)?,
        Restarting => old.conditions.iter().map(|held| held.last_transition_time.0.as_second()).min()?,
        _ => return None,
    };
    (failed >= stopped).then_some(failed)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn at(minute: u32) -> String {
        format!("2030-01-01T00:{minute:02}:00Z")
    }

    /// The seconds of recovery counted for a job that failed at minute 10 and runs again from minute 12.
    fn recovery(phase: &str, since: u32) -> String {
        let status = |fields: Value| serde_json::from_value::<TrainingJobStatus>(fields).unwrap();
        let condition = json!({"type": "Ready", "status": "", "reason": "", "message": "", "lastTransitionTime": at(since)});
        let old = status(json!({
            "phase": phase, "startTime": at(0), "conditions": [condition],
            "progress": {"starts": 1, "runningTime": (phase == "Running").then(|| at(since))},
        }));
        let new = status(json!({
            "phase": "Running", "failures": [{"time": at(10), "reason": "Error", "charged": true}],
            "progress": {"starts": 2, "runningTime": at(12)},
        }));
        let metrics = Metrics::new();
        metrics.saved(&old, &new);
        let text = metrics.encode();
        text.lines()
            .find_map(|line| line.strip_prefix("muster_recovery_duration_seconds_sum "))
            .unwrap()
            .into()
    }

    #[test]
    fn only_a_restart_after_a_failure_is_a_recovery() {
        assert_eq!(recovery("Running", 0), "120.0", "in place");
        assert_eq!(recovery("Restarting", 10), "120.0", "with new pods");
        assert_eq!(recovery("Restarting", 11), "0.0", "on request");
        assert_eq!(recovery("Starting", 10), "0.0", "after a wait in the queue");
    }
}
