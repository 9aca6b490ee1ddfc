//! How trials compare: at their ends, and at the rungs of asynchronous successive halving.

use super::plan::SweepPlan;
use super::search::{Standing, ranked};
use crate::api::{Trial, TrialState};

/// A trial that ran to its end beats any that was stopped, and of those the one that came further is the better.
pub fn standing(plan: &SweepPlan, trial: &Trial) -> Option<Standing> {
    let (shortfall, value) = match trial.state {
        TrialState::Succeeded => (0, trial.value.as_ref()?),
        TrialState::Stopping | TrialState::Stopped => (
            plan.rungs.len().saturating_sub(trial.rungs.len()) + 1,
            trial.rungs.last().or(trial.value.as_ref())?,
        ),
        _ => return None,
    };
    Some(Standing { shortfall, loss: plan.loss(value)? })
}

/// The indices of the trials. Those with no standing come last, the active ones first among them.
pub fn best_first(plan: &SweepPlan, trials: &[Trial]) -> Vec<usize> {
    let last = |trial: &Trial| Standing { shortfall: usize::MAX, loss: (!trial.state.is_active()).into() };
    ranked(trials.iter().map(|trial| standing(plan, trial).unwrap_or_else(|| last(trial))).enumerate())
}

/// The best trial that ran to its end with a finite value.
pub fn best<'a>(plan: &SweepPlan, trials: &'a [Trial]) -> Option<&'a Trial> {
    let first = &trials[*best_first(plan, trials).first()?];
    standing(plan, first).is_some_and(|standing| standing.shortfall == 0).then_some(first)
}

/// Whether a trial is among the best of those that have reached its last rung: one in `factor`, and at least one.
pub fn passes_rung(plan: &SweepPlan, trial: &Trial, trials: &[Trial]) -> bool {
    let Some(rung) = trial.rungs.len().checked_sub(1) else { return true };
    let Some(own) = plan.loss(&trial.rungs[rung]) else { return false };
    // One that led and then broke down must not go on to stop all the sound ones.
    let sound = trials.iter().filter(|rival| rival.state.is_active() || standing(plan, rival).is_some());
    let rivals = Vec::from_iter(sound.filter_map(|rival| rival.rungs.get(rung)));
    let better = rivals.iter().filter(|value| plan.loss(value).is_some_and(|loss| loss < own)).count();
    better < (rivals.len() / plan.factor).max(1)
}
