//! How a local run ended: as a verdict for people, as a status, and as an exit code.

use itertools::Itertools;
use tokio::signal::unix::SignalKind;

use super::stops::Stop;
use crate::api::{Concern, ConcernType, FailureRecord, Phase, RuleAction, Training, TrainingJobStatus};
use crate::cli::concerns::Warner;
use crate::cli::output::{self, BAD, GOOD, count};
use crate::cli::signals;
use crate::client::failure_code;
use crate::lifecycle::{
    Blame, MAX_FAILURES, Remedy, STUCK_AT_EXIT, Seconds, concerns, headline, suspicion, time,
};
use crate::plan::Plan;
use crate::protocol::Charge;
use crate::render::Attempt;

/// The message of a job or a sweep that a signal has ended.
pub const STOPPED: &str = "Stopped before its end";
const PAST_DEADLINE: &str = "the run took longer than activeDeadlineSeconds";

pub enum Ending {
    Succeeded {
        is_stuck_at_exit: bool,
    },
    Failed(Box<Blame>),
    /// By a rule.
    Suspended(Box<Blame>),
    Stopped(Stop),
}

pub struct Outcome {
    pub ending: Ending,
    /// The last one.
    pub attempt: Attempt,
    pub start_time: Seconds,
    pub end_time: Seconds,
    /// Those that last.
    pub concerns: Vec<Concern>,
    /// Those that were restarted, oldest first.
    pub failures: Vec<FailureRecord>,
}

impl Outcome {
    pub fn exit_code(&self) -> u8 {
        match &self.ending {
            Ending::Succeeded { .. } => 0,
            Ending::Failed(blame) | Ending::Suspended(blame) => failure_code(blame.exit_code),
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
            Ending::Succeeded { is_stuck_at_exit } => {
                if *is_stuck_at_exit {
                    output::note(STUCK_AT_EXIT);
                }
                let restarts = match self.attempt.counters.restarts + self.attempt.counters.disruptions {
                    0 => String::new(),
                    restarts => format!(", after {}", count(restarts, "restart")),
                };
                output::print_message(GOOD, "muster", format_args!("succeeded in {took}{restarts}"));
            }
            Ending::Failed(blame) | Ending::Suspended(blame) => {
                let verb = if matches!(self.ending, Ending::Failed(_)) { "failed" } else { "stopped" };
                output::print_message(BAD, "muster", format!("{verb} in {took}: {}", why(blame, plan)));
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
        Warner::default().warn("warning", &self.all_concerns());
    }

    /// The failure that ended the run.
    fn last_failure(&self) -> Option<FailureRecord> {
        let (blame, remedy) = match &self.ending {
            Ending::Failed(blame) => (blame, Remedy::None),
            Ending::Suspended(blame) => (blame, Remedy::Suspend),
            Ending::Succeeded { .. } | Ending::Stopped(_) => return None,
        };
        Some(FailureRecord {
            charged: remedy == Remedy::None,
            ..blame.record_at(self.end_time, remedy, None, &[])
        })
    }

    fn all_concerns(&self) -> Vec<Concern> {
        let of_failure = self.last_failure().as_ref().and_then(concerns::of_failure);
        self.concerns.iter().cloned().chain(of_failure).unique_by(|concern| concern.kind.clone()).collect()
    }

    /// What the job would have in a cluster, as far as that applies here.
    pub fn status(&self, plan: &Plan, training: Option<Training>) -> TrainingJobStatus {
        let (phase, message) = match &self.ending {
            Ending::Succeeded { is_stuck_at_exit: true } => (Phase::Succeeded, STUCK_AT_EXIT.into()),
            Ending::Succeeded { .. } => (Phase::Succeeded, crate::lifecycle::succeeded(Some(plan)).into()),
            Ending::Failed(blame) => (Phase::Failed, why(blame, plan)),
            Ending::Suspended(blame) => (Phase::Suspended, why(blame, plan)),
            Ending::Stopped(Stop::Deadline) => (Phase::Failed, PAST_DEADLINE.into()),
            Ending::Stopped(_) => (Phase::Suspended, STOPPED.into()),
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
            concerns: self.all_concerns(),
            failures: self.failures.iter().cloned().chain(self.last_failure()).tail(MAX_FAILURES).collect(),
            ..TrainingJobStatus::default()
        }
    }
}

fn why(blame: &Blame, plan: &Plan) -> String {
    let headline = headline(&blame.record(&[]));
    match blame.charge {
        _ if blame.action == Some(RuleAction::Suspend) => {
            format!("{headline}, and a rule says to suspend it")
        }
        Charge::Fatal if blame.concern == Some(ConcernType::ProgramError) => {
            format!("{headline}, and a restart would only repeat that")
        }
        Charge::Fatal if blame.action.is_some() => format!("{headline}, and a rule says to fail it"),
        Charge::Fatal => format!("{headline}, which is fatal"),
        _ => format!("{headline}, with no restart left (maxRestarts is {})", plan.policy.max_restarts),
    }
}

fn quote(text: &str) {
    text.lines().for_each(|line| output::print_stderr(format!("  | {}\n", output::printable(line))));
}
