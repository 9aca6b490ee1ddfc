//! How a local run ended: as a verdict for people, as a status, and as an exit code.

use tokio::signal::unix::SignalKind;

use super::stops::Stop;
use crate::api::{FailureRecord, Phase, Training, TrainingJobStatus};
use crate::cli::output::{self, BAD, GOOD, count};
use crate::cli::signals;
use crate::client::failure_code;
use crate::lifecycle::{Blame, Seconds, headline, suspicion, time};
use crate::plan::Plan;
use crate::protocol::Charge;
use crate::render::Attempt;

/// The message of a job or a sweep that a signal has ended.
pub const STOPPED: &str = "Stopped before its end";
const PAST_DEADLINE: &str = "the run took longer than activeDeadlineSeconds";

pub enum Ending {
    Succeeded,
    Failed(Box<Blame>),
    Stopped(Stop),
}

pub struct Outcome {
    pub ending: Ending,
    /// The last one.
    pub attempt: Attempt,
    pub start_time: Seconds,
    pub end_time: Seconds,
}

impl Outcome {
    pub fn exit_code(&self) -> u8 {
        match &self.ending {
            Ending::Succeeded => 0,
            Ending::Failed(blame) => failure_code(blame.exit_code),
            Ending::Stopped(Stop::Signal(signal)) => signals::exit_code(*signal),
            Ending::Stopped(Stop::ClosedPipe) => signals::exit_code(SignalKind::pipe()),
            Ending::Stopped(Stop::Deadline) => 1,
        }
    }

    /// `progress` says how far the training came.
    pub fn report(&self, plan: &Plan, progress: Option<String>) {
        let reached = progress.map(|progress| format!(" at {progress}")).unwrap_or_default();
        let took = output::span(self.end_time - self.start_time) + &reached;
        match &self.ending {
            Ending::Succeeded => {
                let restarts = match self.attempt.counters.restarts + self.attempt.counters.disruptions {
                    0 => String::new(),
                    restarts => format!(", after {}", count(restarts, "restart")),
                };
                output::print_message(GOOD, "muster", format_args!("succeeded in {took}{restarts}"));
            }
            Ending::Failed(blame) => {
                output::print_message(BAD, "muster", format!("failed in {took}: {}", why(blame, plan)));
                quote(&blame.message);
                if let Some(suspect) = blame.record(&[]).suspect {
                    output::note(suspicion(&suspect));
                    quote(&suspect.stack);
                }
            }
            Ending::Stopped(Stop::Deadline) => {
                output::print_message(BAD, "muster", format_args!("failed: {PAST_DEADLINE}"));
            }
            Ending::Stopped(_) => {}
        }
    }

    /// What the job would have in a cluster, as far as that applies here.
    pub fn status(&self, plan: &Plan, training: Option<Training>) -> TrainingJobStatus {
        let (phase, message, failure) = match &self.ending {
            Ending::Succeeded => (Phase::Succeeded, crate::lifecycle::succeeded(Some(plan)).into(), None),
            Ending::Failed(blame) => {
                let failure = FailureRecord { time: time(self.end_time), charged: true, ..blame.record(&[]) };
                (Phase::Failed, why(blame, plan), Some(failure))
            }
            Ending::Stopped(Stop::Deadline) => (Phase::Failed, PAST_DEADLINE.into(), None),
            Ending::Stopped(_) => (Phase::Suspended, STOPPED.into(), None),
        };
        TrainingJobStatus {
            phase: Some(phase),
            message,
            launcher: Some(plan.launcher.to_string()),
            processes: Some(plan.processes),
            run: 1,
            attempt: self.attempt.number,
            restarts: self.attempt.counters.restarts,
            disruptions: self.attempt.counters.disruptions,
            start_time: time(self.start_time),
            completion_time: if phase.is_finished() { time(self.end_time) } else { None },
            training,
            failures: Vec::from_iter(failure),
            ..TrainingJobStatus::default()
        }
    }
}

fn why(blame: &Blame, plan: &Plan) -> String {
    let headline = headline(&blame.record(&[]));
    match blame.charge {
        Charge::Fatal => format!("{headline}, which is fatal"),
        _ => format!("{headline}, with no restart left (maxRestarts is {})", plan.policy.max_restarts),
    }
}

fn quote(text: &str) {
    text.lines().for_each(|line| output::print_stderr(format!("  | {}\n", output::printable(line))));
}
