//! The job controller's Prometheus metrics. Their names and labels are part of the interface.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::api::AcceleratorType::*;
use crate::api::Phase::*;
use crate::api::{ConcernType, TrainingJobStatus};
use crate::lifecycle::{HEALTHY, Seconds, new_failures, new_remedies, seconds};
use crate::operator::metrics::{Gauges, Labels, Share, Shown, register};
use crate::plan::Plan;

const START_HELP: &str = "From leaving the queue until the ranks first start";
const RECOVERY_HELP: &str = "From a failure until the ranks start again";
const ERRORS_HELP: &str = "Passes that failed and will be tried again";

#[derive(Clone)]
pub struct Metrics {
    jobs: Gauges,
    devices: Gauges,
    concerns: Gauges,
    restarts: Family<Labels<2>, Counter>,
    remedies: Family<Labels<1>, Counter>,
    start: Histogram,
    recovery: Histogram,
    reconcile: Histogram,
    errors: Counter,
}

impl Metrics {
    pub fn new(to: &mut Registry) -> Self {
        let waits = || Histogram::new(exponential_buckets(1.0, 2.0, 13));
        let passes = Histogram::new(exponential_buckets(0.001, 4.0, 9));
        Self {
            jobs: register(to, "jobs", "TrainingJobs by phase", Family::default()),
            devices: register(to, "devices", "Devices of running jobs, by type", Family::default()),
            concerns: register(
                to,
                "concerns",
                "TrainingJobs that have a concern, by its type",
                Family::default(),
            ),
            restarts: register(to, "restarts", "Restarts, by the reason of the failure", Family::default()),
            remedies: register(to, "remedies", "What was done about failures", Family::default()),
            start: register(to, "start_duration_seconds", START_HELP, waits()),
            recovery: register(to, "recovery_duration_seconds", RECOVERY_HELP, waits()),
            reconcile: register(
                to,
                "reconcile_duration_seconds",
                "The length of one pass over a job",
                passes,
            ),
            errors: register(to, "reconcile_errors", ERRORS_HELP, Counter::default()),
        }
    }

    pub fn show(&self) -> [Shown; 3] {
        let phases = [Queued, Starting, Running, Restarting, Suspended, Succeeded, Failed];
        [
            Shown::new(&self.jobs, "phase", &phases),
            Shown::new(&self.devices, "type", &[GPU, TPU, NPU, IPU]),
            Shown::new(&self.concerns, "type", ConcernType::ALL),
        ]
    }

    /// Counts a job, its devices and its concerns for as long as the result is kept.
    pub fn count(&self, status: &TrainingJobStatus, plan: Option<&Plan>) -> Vec<Share> {
        let devices = match (status.phase, plan.map(|plan| &plan.devices)) {
            (Some(Running), Some(devices)) if devices.family != CPU => {
                Some(Share::of(&self.devices, "type", devices.family, devices.total().into()))
            }
            _ => None,
        };
        let phase = status.phase.map(|phase| Share::of(&self.jobs, "phase", phase, 1));
        let kinds =
            ConcernType::ALL.iter().filter(|kind| status.concerns.iter().any(|concern| concern.is(**kind)));
        kinds.map(|kind| Share::of(&self.concerns, "type", kind, 1)).chain(phase).chain(devices).collect()
    }

    pub fn reconciled(&self, took: Duration, failed: bool) {
        self.reconcile.observe(took.as_secs_f64());
        self.errors.inc_by(failed.into());
    }

    pub fn saved(&self, old: &TrainingJobStatus, new: &TrainingJobStatus) {
        let restarted = new_failures(old, new).filter(|failure| {
            (new.phase != Some(Failed) && !new.progress.suspended_by_rule)
                || Some(*failure) != new.failures.last()
        });
        for failure in restarted {
            let labels = [("reason", failure.reason.clone()), ("charged", failure.charged.to_string())];
            self.restarts.get_or_create(&labels).inc();
        }
        for remedy in new_remedies(old, new).filter_map(|failure| failure.remedy.clone()) {
            self.remedies.get_or_create(&[("remedy", remedy)]).inc();
        }
        // An agent may report the start before the replacement's own status shows it.
        let has_replaced = old.progress.replacing_time.is_some() && new.progress.replacing_time.is_none();
        if new.progress.starts <= old.progress.starts && !has_replaced {
            return;
        }
        let (histogram, since) = match old.start_time {
            None => (&self.start, seconds(&old.progress.active_time)),
            Some(_) => (&self.recovery, down_since(old, new)),
        };
        if let Some((since, started)) = since.zip(seconds(&new.progress.running_time)) {
            histogram.observe((started - since).max(0) as f64);
        }
    }
}

/// When the failure came that the ranks have now recovered from, if a failure is what stopped them.
fn down_since(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Option<Seconds> {
    let failed = seconds(&new.failures.last()?.time)?;
    // A restart on request leaves no record, so the last one may be of a failure long past.
    let stopped = match old.phase? {
        Running => seconds(&old.progress.running_time)?,
        Restarting => old
            .conditions
            .iter()
            .filter(|held| held.type_ != HEALTHY)
            .map(|held| held.last_transition_time.0.as_second())
            .min()?,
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
        let mut registry = Registry::with_prefix("muster");
        Metrics::new(&mut registry).saved(&old, &new);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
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
