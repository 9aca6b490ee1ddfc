//! What follows from a sweep's trials: its counts, its best, its phase and its message.

use super::plan::SweepPlan;
use super::{Observed, ranking, search};
use crate::api::{BestTrial, Phase, TrainingSweepStatus, Trial, TrialState};
use crate::lifecycle::{self, Seconds, conditions_for, time};
use crate::plan::Problem;

fn count(trials: &[Trial], state: TrialState) -> u32 {
    trials.iter().filter(|trial| trial.state == state).count() as u32
}

pub fn has_met_target(plan: &SweepPlan, trials: &[Trial]) -> bool {
    let best = ranking::best(plan, trials).and_then(|best| plan.loss(best.value.as_ref()?));
    best.zip(plan.target).is_some_and(|(best, target)| best <= plan.signed(target))
}

fn has_failed_too_often(plan: &SweepPlan, trials: &[Trial]) -> bool {
    count(trials, TrialState::Failed) > plan.max_failed_trials
}

/// Why the objective seems to be misnamed, if it does.
fn missing_metric(trials: &[Trial]) -> Option<String> {
    let first = trials.iter().find(|trial| trial.lacks_metric)?;
    let why = first.message.as_deref().unwrap_or_default();
    Some(format!("no trial has reported the objective's metric. {}: {why}", first.trial))
}

/// Whether something is wrong that more trials would only repeat.
pub fn is_halted(plan: &SweepPlan, trials: &[Trial]) -> bool {
    has_failed_too_often(plan, trials) || trials.iter().any(|trial| trial.lacks_metric)
}

/// Whether more trials are to come, now or when there is room.
pub fn wants_more_trials(plan: &SweepPlan, trials: &[Trial]) -> bool {
    trials.len() < plan.trials && !has_met_target(plan, trials) && !is_halted(plan, trials)
}

pub fn summarise(plan: &SweepPlan, status: &mut TrainingSweepStatus, observed: &Observed, now: Seconds) {
    let trials = &status.trials;
    status.pending = count(trials, TrialState::Pending);
    status.running = count(trials, TrialState::Running) + count(trials, TrialState::Stopping);
    status.succeeded = count(trials, TrialState::Succeeded);
    status.stopped = count(trials, TrialState::Stopped);
    status.failed = count(trials, TrialState::Failed);
    status.lost = count(trials, TrialState::Lost);
    status.best = ranking::best(plan, trials).map(|best| BestTrial {
        trial: best.trial.clone(),
        value: best.value.clone().unwrap_or_default(),
        parameters: best.parameters.clone(),
    });
    if !trials.is_empty() {
        status.method = Some(plan.method);
        status.start_time = status.start_time.take().or(time(now));
    }
    // Pending trials stay so after too many failures, and start if the limit is raised.
    let will_start = status.pending > 0 && !is_halted(plan, trials);
    let is_over = status.running == 0 && !will_start && !wants_more_trials(plan, trials);
    let (phase, reason, message) =
        if is_over { verdict(plan, status) } else { progress(plan, status, observed) };
    conclude(status, phase, reason, message, now);
}

/// The status of a sweep whose spec does not plan. It keeps its trials.
pub fn refuse(
    mut status: TrainingSweepStatus,
    problems: &[Problem],
    generation: i64,
    now: Seconds,
) -> TrainingSweepStatus {
    status.observed_generation = generation;
    let message = lifecycle::problems(problems);
    conclude(&mut status, Phase::Failed, "InvalidSpec", message, now);
    status
}

fn conclude(status: &mut TrainingSweepStatus, phase: Phase, reason: &str, message: String, now: Seconds) {
    status.phase = Some(phase);
    status.message = lifecycle::line(&message);
    status.completion_time =
        if phase.is_finished() { status.completion_time.take().or(time(now)) } else { None };
    status.conditions =
        conditions_for(phase, reason, &status.message, &status.conditions, status.observed_generation, now);
}

fn progress(
    plan: &SweepPlan,
    status: &TrainingSweepStatus,
    observed: &Observed,
) -> (Phase, &'static str, String) {
    let active = status.pending + status.running;
    let is_queued = |trial: &&Trial| {
        observed.jobs.get(&trial.trial).is_some_and(|job| job.signals.phase == Some(Phase::Queued))
    };
    let queued =
        status.trials.iter().filter(|trial| trial.state.is_active()).filter(is_queued).count() as u32;
    let mut message = format!(
        "{} of {} trials have ended",
        status.trials.len() as u32 - active,
        plan.trials.max(status.trials.len())
    );
    if plan.suspend {
        return (Phase::Suspended, "Suspended", message);
    }
    message += &match &observed.refusal {
        _ if let Some(why) = missing_metric(&status.trials) => format!("; no more will start while {why}"),
        _ if has_failed_too_often(plan, &status.trials) => {
            format!("; no more will start, since {}", failures(plan, status))
        }
        Some(refusal) => format!("; {refusal}"),
        None if queued > 0 => format!("; {} running, {queued} queued", active - queued),
        None => format!("; {active} running"),
    };
    if queued == active { (Phase::Queued, "Queued", message) } else { (Phase::Running, "Running", message) }
}

fn verdict(plan: &SweepPlan, status: &TrainingSweepStatus) -> (Phase, &'static str, String) {
    let (trials, metric) = (&status.trials, &plan.metric);
    let has_met_target = has_met_target(plan, trials);
    if let Some(why) = missing_metric(trials) {
        return (Phase::Failed, "MetricMissing", format!("Stopped, since {why}"));
    }
    if !has_met_target && has_failed_too_often(plan, trials) {
        return (Phase::Failed, "TooManyFailures", format!("Stopped, since {}", failures(plan, status)));
    }
    let Some(BestTrial { trial, value, .. }) = &status.best else {
        let message = format!("No trial succeeded with a finite {metric}{}", last_failure(trials));
        return (Phase::Failed, "NoResult", message);
    };
    if has_met_target {
        let message = format!("{trial} has reached the target, with {metric} {value}");
        return (Phase::Succeeded, "TargetReached", message);
    }
    let among = match trials.len() {
        all if search::grid_size(&plan.space.axes) == Some(all as u64) => format!("all {all} combinations"),
        some => format!("{some} trials"),
    };
    (Phase::Succeeded, "Succeeded", format!("The best of {among} is {trial}, with {metric} {value}"))
}

fn failures(plan: &SweepPlan, status: &TrainingSweepStatus) -> String {
    format!(
        "{} failed (maxFailedTrials is {}){}",
        status.failed,
        plan.max_failed_trials,
        last_failure(&status.trials)
    )
}

fn last_failure(trials: &[Trial]) -> String {
    let last =
        trials.iter().rev().find_map(|trial| Some(format!(". {}: {}", trial.trial, trial.message.as_ref()?)));
    last.unwrap_or_default()
}
