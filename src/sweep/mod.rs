//! What to do about a sweep: a pure function of its plan, its status, its trials' jobs and the time.
//!
//! The caller saves the new status before it takes any action. A trial's job is created suspended, and released
//! only once the status says that it exists. So a job that may have run is never created a second time, whatever
//! is deleted and whenever the operator stops.

mod plan;
mod ranking;
mod search;
#[cfg(test)]
mod simulation;
mod size;
mod space;
mod summary;
#[cfg(test)]
mod tests;
mod trial;

use std::collections::BTreeMap;

pub use self::plan::{MAX_SPEC_BYTES, SweepPlan, plan, too_large};
pub use self::ranking::best_first;
use self::search::Tried;
pub use self::space::Values;
pub use self::summary::refuse;
pub use self::trial::{Switch, TrialJob, manifest};
use crate::api::{Method, Phase, Take, TrainingSweepStatus, Trial, TrialState};
use crate::lifecycle::Seconds;

/// Choosing takes time, so any more are left to the next decision.
pub const MAX_NEW_TRIALS: usize = 10;

#[derive(Default)]
pub struct Observed {
    pub generation: i64,
    /// By name. The job of an active trial may be stale, but must be here unless it surely does not exist.
    pub jobs: BTreeMap<String, TrialJob>,
    /// Why a trial's job could not be created.
    pub refusal: Option<String>,
}

pub struct Decision {
    pub status: TrainingSweepStatus,
    /// Each is for the trial of this index.
    pub actions: Vec<(usize, Action)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Create its job, on [hold](Switch::Hold).
    Create,
    Switch(Switch),
}

pub fn decide(plan: &SweepPlan, before: &TrainingSweepStatus, observed: &Observed, now: Seconds) -> Decision {
    let mut status = TrainingSweepStatus { observed_generation: observed.generation, ..before.clone() };
    let job_of = |trial: &Trial| observed.jobs.get(&trial.trial);
    let trials = &mut status.trials;
    for trial in trials.iter_mut().filter(|trial| trial.state.is_active()) {
        follow(plan, trial, job_of(trial));
    }
    // The objective cannot be edited, so any edit of a failed sweep asks it to try further.
    let is_retried = before.phase == Some(Phase::Failed) && before.observed_generation != observed.generation;
    if is_retried || is_metric_reported(trials, observed) {
        for trial in trials.iter_mut() {
            trial.lacks_metric = false;
            trial.message.take_if(|_| trial.state.is_active());
        }
    }
    let has_met_target = summary::has_met_target(plan, trials);
    for (index, earlier) in before.trials.iter().enumerate() {
        let (trial, job) = (&trials[index], job_of(earlier));
        // A trial is judged once at each rung, when it gets there.
        let is_poor =
            || trial.rungs.len() > earlier.rungs.len() && !ranking::passes_rung(plan, trial, trials);
        match (trial.state, job) {
            (TrialState::Pending, _) if has_met_target => trials[index].state = TrialState::Stopped,
            (TrialState::Running, Some(job)) if !job.signals.is_complete && (has_met_target || is_poor()) => {
                record(plan, &mut trials[index], TrialState::Stopping, job);
            }
            _ => {}
        }
    }
    add_trials(plan, trials, MAX_NEW_TRIALS);
    let may_create = !plan.suspend && !summary::is_halted(plan, trials);
    let actions = trials
        .iter()
        .enumerate()
        .filter_map(|(index, trial)| Some((index, action(plan, trial, job_of(trial), may_create)?)));
    let actions = actions.collect();
    summary::summarise(plan, &mut status, observed, now);
    let order = best_first(plan, &status.trials);
    size::fit(&mut status, &order);
    Decision { status, actions }
}

/// Brings an active trial in line with its job.
fn follow(plan: &SweepPlan, trial: &mut Trial, job: Option<&TrialJob>) {
    let Some(job) = job else {
        match trial.state {
            TrialState::Running => trial.state = TrialState::Lost,
            TrialState::Stopping => trial.state = TrialState::Stopped,
            _ => {}
        }
        return;
    };
    // The rung at which it was stopped stays its last, however far it gets while it saves.
    if trial.state != TrialState::Stopping && job.signals.rungs.len() > trial.rungs.len() {
        trial.rungs.clone_from(&job.signals.rungs);
    }
    (trial.message, trial.lacks_metric) = (None, false);
    let may_be_misnamed = !job.has_reported() && !job.has_diverged;
    match (job.signals.phase, trial.state) {
        (Some(Phase::Succeeded), _) if job.has_reported() => {
            record(plan, trial, TrialState::Succeeded, job);
            if trial.value.is_none() {
                trial.message = Some(format!("It has no result: its last {} could not be read", plan.metric));
            } else if job.has_diverged && plan.take == Take::Last {
                // A program that gives up on a NaN leaves the metric as it was before that.
                if trial.value.take_if(|value| plan.loss(value).is_some()).is_some() {
                    trial.message =
                        Some("It has no result: its training loss ended as NaN or infinite".into());
                }
            }
        }
        (Some(Phase::Succeeded), _) => {
            trial.message = Some(format!("It succeeded {}", job.without(&plan.metric)));
            trial.lacks_metric = may_be_misnamed;
            record(plan, trial, TrialState::Failed, job);
        }
        (Some(Phase::Failed), _) => {
            trial.message = Some(job.complaint.clone());
            record(plan, trial, TrialState::Failed, job);
        }
        (_, TrialState::Stopping) if job.signals.is_at_rest && !job.signals.is_held => {
            record(plan, trial, TrialState::Stopped, job);
        }
        (_, TrialState::Pending) => trial.state = TrialState::Running,
        // It runs on, since a program may evaluate less often than that.
        (_, TrialState::Running) if may_be_misnamed => {
            if let Some(rung) = plan.rungs.first().filter(|rung| job.step > Some(**rung)) {
                trial.message = Some(format!("It has passed step {rung} {}", job.without(&plan.metric)));
                trial.lacks_metric = true;
            }
        }
        _ => {}
    }
}

/// Whether any trial has shown that the program prints the objective under that name.
fn is_metric_reported(trials: &[Trial], observed: &Observed) -> bool {
    let has_reported = |trial: &Trial| {
        trial.state == TrialState::Succeeded || trial.value.is_some() || !trial.rungs.is_empty()
    };
    trials.iter().any(has_reported) || observed.jobs.values().any(TrialJob::has_reported)
}

fn record(plan: &SweepPlan, trial: &mut Trial, state: TrialState, job: &TrialJob) {
    trial.state = state;
    trial.value = job.value(plan.take);
    trial.step = job.step;
    trial.curve.clone_from(&job.curve);
}

fn add_trials(plan: &SweepPlan, trials: &mut Vec<Trial>, most: usize) {
    let room =
        plan.parallel_trials.saturating_sub(trials.iter().filter(|trial| trial.state.is_active()).count());
    if plan.suspend || room == 0 || !summary::wants_more_trials(plan, trials) {
        return;
    }
    let axes = &plan.space.axes;
    let tried = |trial: &Trial| {
        Some(Tried { point: plan.space.point(&trial.parameters)?, standing: ranking::standing(plan, trial) })
    };
    let mut history = Vec::from_iter(trials.iter().filter_map(tried));
    for index in (trials.len()..plan.trials).take(room.min(most)) {
        let point = match plan.method {
            Method::Grid => search::grid(axes, index as u64),
            Method::Random => search::random(axes, &history, plan.seed),
            Method::Bayes => search::bayes(axes, &history, plan.seed),
        };
        trials.push(Trial {
            trial: format!("{}-{}", plan.name, index + 1),
            parameters: plan.space.values(&point),
            ..Trial::default()
        });
        history.push(Tried { point, standing: None });
    }
}

/// A trial that a user has suspended stays so, since it is not on hold.
fn action(plan: &SweepPlan, trial: &Trial, job: Option<&TrialJob>, may_create: bool) -> Option<Action> {
    let Some(job) = job.map(|job| &job.signals) else {
        return (trial.state == TrialState::Pending && may_create).then_some(Action::Create);
    };
    let switch = match trial.state {
        TrialState::Running if plan.suspend => (!job.suspend).then_some(Switch::Hold),
        TrialState::Running => job.is_held.then_some(Switch::Release),
        TrialState::Stopping => (job.is_held || !job.suspend).then_some(Switch::Stop),
        _ => None,
    };
    switch.map(Action::Switch)
}

/// The first trials, as far as they depend on no result.
pub fn first_trials(plan: &SweepPlan) -> Vec<Trial> {
    let known =
        if plan.method == Method::Bayes { plan.trials.min(search::RANDOM_TRIALS) } else { plan.trials };
    let plan = SweepPlan { trials: known, parallel_trials: known, suspend: false, ..plan.clone() };
    let mut trials = Vec::new();
    add_trials(&plan, &mut trials, known);
    trials
}
