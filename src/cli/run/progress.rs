//! The training's progress in a local run, from replica 0's termination message.

use std::fs;
use std::pin::pin;
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde_json::json;

use super::machine::Machine;
use crate::api::{Concern, Training};
use crate::cli::concerns::Warner;
use crate::cli::output;
use crate::cli::status::training::position;
use crate::lifecycle::{Blame, concerns, training_status};
use crate::protocol::{CatchUp, Failure, Policy, REPORT_FILE, Reach, Report, Sample};

const PERIOD: Duration = Duration::from_secs(1);
/// How often the step is worth a line.
const SUMMARY_PERIOD: Duration = Duration::from_secs(15);
/// A poor trial runs on until its sweep has heard of it.
const TRIAL_PERIOD: Duration = Duration::from_millis(100);

pub struct Progress {
    path: String,
    sample: Sample,
    /// Of all the run's starts, the oldest first.
    pub catch_ups: Vec<CatchUp>,
    is_trial: bool,
    concerns: Vec<Concern>,
    warner: Warner,
}

impl Progress {
    pub fn new(machine: &Machine, is_trial: bool) -> Self {
        Self {
            path: machine.root(0) + REPORT_FILE,
            sample: Sample::default(),
            catch_ups: Vec::new(),
            is_trial,
            concerns: Vec::new(),
            warner: Warner::default(),
        }
    }

    /// Says now and then how far the training is, until the attempt has ended.
    pub async fn follow<T>(&mut self, attempt: impl Future<Output = T>) -> T {
        let mut attempt = pin!(attempt);
        let (mut said, mut said_at) = (self.summary(), Instant::now());
        loop {
            let ended =
                tokio::time::timeout(if self.is_trial { TRIAL_PERIOD } else { PERIOD }, &mut attempt).await;
            let told = self.for_sweep();
            let message = fs::read_to_string(&self.path).unwrap_or_default();
            if let Some(sample) = Sample::decode(&message) {
                self.note_concerns(&sample, ended.is_err());
                self.catch_ups
                    .retain(|old| sample.catch_ups.iter().all(|new| new.start_time != old.start_time));
                self.catch_ups.extend(&sample.catch_ups);
                self.sample = sample.after(&self.sample);
            }
            if ended.is_err() && !self.is_trial {
                self.warn(Report::decode(&message).and_then(|mut report| report.recovered.pop()));
            }
            if let Ok(ended) = ended {
                self.sample.remaining_seconds = None;
                return ended;
            }
            if self.is_trial && self.for_sweep() != told {
                // If the sweep has gone, the ranks' next output ends this run.
                let _ =
                    output::print(format!("{}\n", json!({"phase": "Running", "training": self.training()})));
            } else if let Some(summary) = self.summary().filter(|summary| Some(summary) != said.as_ref())
                && !self.is_trial
                && said_at.elapsed() >= SUMMARY_PERIOD
            {
                // A rank's bar may be on the line, and will be drawn again.
                output::print_transient("");
                output::note(&summary);
                (said, said_at) = (Some(summary), Instant::now());
            }
        }
    }

    fn note_concerns(&mut self, sample: &Sample, is_running: bool) {
        let findings = sample.concerns.iter().filter(|finding| is_running || finding.kind.is_lasting());
        let kept =
            self.concerns.drain(..).filter(|old| concerns::outlives_its_start(old, !sample.is_empty()));
        self.concerns =
            findings.map(concerns::of_finding).chain(kept).unique_by(|it| it.kind.clone()).collect();
    }

    /// `recovered` is the last failure that was restarted in place.
    fn warn(&mut self, recovered: Option<Failure>) {
        let record = recovered.map(|failure| Blame::reported(&failure, &Policy::default()).record(&[]));
        let of_failure = record.as_ref().and_then(concerns::of_failure);
        self.warner.warn("warning", &Vec::from_iter(self.concerns.iter().cloned().chain(of_failure)));
    }

    /// Those that stay once the run has ended.
    pub fn lasting_concerns(&self) -> Vec<Concern> {
        self.concerns.iter().filter(|concern| concerns::outlives_its_start(concern, false)).cloned().collect()
    }

    pub fn reach(&self) -> Option<Reach> {
        self.sample.reach()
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
