//! The training's progress in a local run, from replica 0's termination message.

use std::fs;
use std::pin::pin;
use std::time::Duration;

use serde_json::json;

use super::machine::Machine;
use crate::api::Training;
use crate::cli::output;
use crate::cli::status::training::position;
use crate::lifecycle::training_status;
use crate::protocol::{REPORT_FILE, Sample};

const PERIOD: Duration = Duration::from_secs(15);
/// A poor trial runs on until its sweep has heard of it.
const TRIAL_PERIOD: Duration = Duration::from_millis(100);

pub struct Progress {
    path: String,
    sample: Sample,
    is_trial: bool,
}

impl Progress {
    pub fn new(machine: &Machine, is_trial: bool) -> Self {
        Self { path: machine.root(0) + REPORT_FILE, sample: Sample::default(), is_trial }
    }

    /// Says now and then how far the training is, until the attempt has ended.
    pub async fn follow<T>(&mut self, attempt: impl Future<Output = T>) -> T {
        let mut attempt = pin!(attempt);
        loop {
            let ended =
                tokio::time::timeout(if self.is_trial { TRIAL_PERIOD } else { PERIOD }, &mut attempt).await;
            let (said, told) = (self.summary(), self.for_sweep());
            if let Some(sample) = Sample::decode(&fs::read_to_string(&self.path).unwrap_or_default()) {
                self.sample = sample.after(&self.sample);
            }
            if let Ok(ended) = ended {
                self.sample.remaining_seconds = None;
                return ended;
            }
            if self.is_trial && self.for_sweep() != told {
                // If the sweep has gone, the ranks' next output ends this run.
                let _ =
                    output::print(format!("{}\n", json!({"phase": "Running", "training": self.training()})));
            } else if let Some(summary) =
                self.summary().filter(|summary| !self.is_trial && Some(summary) != said.as_ref())
            {
                // A rank's bar may be on the line, and will be drawn again.
                output::print_transient("");
                output::note(summary);
            }
        }
    }

    /// What a sweep must hear of at once: each rung that is reached, and until the metric comes, each step.
    fn for_sweep(&self) -> (Option<usize>, Option<u64>) {
        let rungs = self.sample.series.as_ref().map(|series| series.at_steps.len());
        (rungs, if rungs.is_none() { self.sample.step } else { None })
    }

    pub fn training(&self) -> Option<Training> {
        (!self.sample.is_empty()).then(|| training_status(self.sample.clone()))
    }

    /// Such as `step 120 of 500 (24%), 41m left, loss 0.57`.
    pub fn summary(&self) -> Option<String> {
        let training = self.training()?;
        let loss = training.loss.as_ref().map(|loss| format!("loss {loss}"));
        let parts = Vec::from_iter(position(&training).into_iter().chain(loss));
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}
