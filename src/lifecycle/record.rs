//! The run's counters and its list of failures.

use std::sync::Arc;

use super::blame::Blame;
use super::{Pass, Pod, Seconds, Trainer, seconds, time, wording};
use crate::api::{FailureRecord, Stage, TrainingJobStatus};
use crate::protocol::{Counters, Report};

const MAX_FAILURES: usize = 5;
/// Pods supply counters, and status must stay within what the API server takes for an integer.
const MAX_COUNT: u32 = 2_000_000_000;

pub fn counters(status: &TrainingJobStatus) -> Counters {
    let (restarts, disruptions) = (status.restarts, status.disruptions);
    Counters { starts: status.progress.starts, restarts, disruptions, excused: status.progress.excused }
}

fn setbacks(counters: &Counters) -> u32 {
    counters.restarts.saturating_add(counters.disruptions)
}

impl Pass<'_> {
    /// Learns of the starts and restarts that the agents made on their own.
    pub(super) fn absorb_reports(&mut self) {
        let (run, attempt) = self.current();
        // A gang that was told to stop reports only when it has, which is after its attempt has ended.
        let between = self.step.status.progress.stage == Stage::Waiting;
        let pods = self
            .own_pods()
            .filter(|pod| (pod.run, pod.attempt.saturating_add(between.into())) == (run, attempt));
        let reports = pods.filter_map(|pod| pod.report.as_deref());
        let freshness =
            |report: &&Report| (setbacks(&report.counters), report.counters.starts, report.recovered.len());
        let Some(report) = reports.max_by_key(freshness) else { return };

        let (known, told) = (counters(&self.step.status), report.counters);
        let unrecorded = told.restarts.saturating_sub(known.restarts) as usize
            + told.disruptions.saturating_sub(known.disruptions) as usize;
        for failure in &report.recovered[report.recovered.len().saturating_sub(unrecorded)..] {
            let blame = Blame::reported(failure, &self.job.controls.budget());
            self.record_failure(blame, failure.charged, failure.time.min(self.now));
        }
        self.record_counters(Counters {
            starts: known.starts.max(told.starts),
            restarts: known.restarts.max(told.restarts),
            disruptions: known.disruptions.max(told.disruptions),
            excused: if unrecorded > 0 { told.excused } else { known.excused },
        });
        if let Some(started) = report.started_at.filter(|_| told.starts > known.starts && !between) {
            self.record_start(started.min(self.now));
        }
    }

    /// Counts the attempt's first start, unless a report has told of it.
    pub(super) fn notice_start(&mut self) {
        if self.step.status.progress.running_time.is_none() {
            self.record_start(self.now);
            self.step.status.progress.starts = self.step.status.progress.starts.saturating_add(1);
        }
    }

    /// A gang can end before it is ever seen running whole.
    pub(super) fn notice_brief_start(&mut self) {
        let agent = self.step.status.progress.agent;
        let has_run = |pod: &&Arc<Pod>| {
            pod.trainer == Trainer::Running || pod.exited_zero() || (!agent && pod.exit().is_some())
        };
        if self.gang().iter().any(has_run) {
            self.notice_start();
        }
    }

    /// Whether the ranks' last start had, by this time, lasted long enough to clear the back-off.
    pub(super) fn was_steady(&self, at: Seconds) -> bool {
        let started = seconds(&self.step.status.progress.running_time);
        started.is_some_and(|since| at - since >= Counters::STEADY_SECONDS.into())
    }

    fn record_start(&mut self, at: Seconds) {
        if self.was_steady(at) {
            self.step.status.progress.setbacks = 0;
        }
        let status = &mut self.step.status;
        status.progress.running_time = time(at);
        status.start_time = time(seconds(&status.start_time).unwrap_or(at));
    }

    pub(super) fn record_counters(&mut self, counters: Counters) {
        let status = &mut self.step.status;
        (status.restarts, status.disruptions) =
            (counters.restarts.min(MAX_COUNT), counters.disruptions.min(MAX_COUNT));
        (status.progress.starts, status.progress.excused) =
            (counters.starts.min(MAX_COUNT), counters.excused.min(MAX_COUNT));
    }

    pub(super) fn record_failure(&mut self, blame: Blame, charged: bool, at: Seconds) -> FailureRecord {
        let pod = self.gang().into_iter().find(|pod| Some(pod.replica) == blame.replica);
        let failure = FailureRecord {
            time: time(at),
            reason: blame.reason.into(),
            charged,
            rank: blame.rank.map(|rank| rank.min(MAX_COUNT)),
            replica: blame.replica.map(|replica| replica.min(MAX_COUNT)),
            pod: pod.map(|pod| pod.name.to_string()),
            node: pod.and_then(|pod| pod.node.as_deref()).map(str::to_owned),
            exit_code: blame.exit_code,
            message: wording::last_lines(&blame.message),
        };
        let failures = &mut self.step.status.failures;
        failures.insert(failures.partition_point(|earlier| earlier.time <= failure.time), failure.clone());
        failures.drain(..failures.len().saturating_sub(MAX_FAILURES));
        failure
    }
}
