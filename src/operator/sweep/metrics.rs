//! The sweep controller's Prometheus metrics. Their names and labels are part of the interface.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use crate::api::Phase::{self, *};
use crate::api::TrainingSweepStatus;
use crate::operator::metrics::{Gauges, Labels, Share, Shown, register};

#[derive(Clone, Default)]
pub struct Metrics {
    sweeps: Gauges,
    trials: Family<Labels<1>, Counter>,
}

impl Metrics {
    pub fn new(to: &mut Registry) -> Self {
        Self {
            sweeps: register(to, "sweeps", "TrainingSweeps by phase", Family::default()),
            trials: register(to, "trials", "Trials that have ended, by state", Family::default()),
        }
    }

    pub fn show(&self) -> Shown {
        Shown::new(&self.sweeps, "phase", &[Queued, Running, Suspended, Succeeded, Failed])
    }

    /// Counts a sweep for as long as the result is kept.
    pub fn count(&self, phase: Phase) -> Share {
        Share::of(&self.sweeps, "phase", phase, 1)
    }

    pub fn saved(&self, old: &TrainingSweepStatus, new: &TrainingSweepStatus) {
        for (before, after) in old.trials.iter().zip(&new.trials) {
            if before.state.is_active() && !after.state.is_active() {
                self.trials.get_or_create(&[("state", format!("{:?}", after.state))]).inc();
            }
        }
    }
}
