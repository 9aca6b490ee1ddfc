//! A sweep's trials for people, the best first. All that comes from the sweep passes through `printable`.

use serde_json::{Value, json};

use crate::api::{Goal, Trial, TrialState};
use crate::cli::manifest::is_spec_field;
use crate::cli::output::{self, STRONG, cut, paint, printable, table, with_strong_header};
use crate::cli::parameters::{differences, in_full};
use crate::cli::plot::{plot, short};
use crate::client::{Hyperparameters, SweepView, TrialView};
use crate::sweep::{SweepPlan, best_first};
use crate::terminal_text::command_line;

/// Of the trials that have ended. Those under way are all shown.
const MAX_ROWS: usize = 20;
const MAX_FAILURES: usize = 3;

pub fn draw(view: &SweepView) -> String {
    let (status, name) = (&view.status, paint(STRONG, printable(&view.name)));
    let mut text = format!("{name}  {}\n{}\n", output::phase(status.phase), printable(&status.message));
    if let Some(plan) = &view.plan
        && !status.trials.is_empty()
    {
        text +=
            &format!("\n{}{}\n\n{}", paint(STRONG, "Search  "), printable(&search(plan)), trials(view, plan));
    }
    let ended = status.trials.iter().filter(|trial| !trial.state.is_active());
    let failed =
        Vec::from_iter(ended.rev().filter_map(|trial| Some((&trial.trial, trial.message.as_ref()?))));
    if let Some((latest, _)) = failed.first() {
        let lines = failed
            .iter()
            .take(MAX_FAILURES)
            .map(|(trial, why)| printable(&format!("  {trial}: {why}")) + "\n");
        text += &format!("\n{}\n{}", paint(STRONG, "Failures"), String::from_iter(lines));
        if let Some(namespace) = &view.namespace {
            text += &printable(&format!(
                "  `muster status {latest} -n {namespace}` shows its command and its last lines."
            ));
            text += "\n";
        }
    }
    if let Some(next) = next(view) {
        text += &format!("\n{}\n  {}\n", paint(STRONG, "To run the best again"), printable(&next));
    }
    text
}

pub fn facts(view: &SweepView) -> Value {
    json!({"name": view.name, "namespace": view.namespace, "status": view.status, "next": next(view)})
}

fn trials(view: &SweepView, plan: &SweepPlan) -> String {
    let all = &view.status.trials;
    let parameters = Vec::from_iter(
        all.iter().map(|trial| Hyperparameters::from_iter(plan.space.with_points(&trial.parameters))),
    );
    let mut differing = differences(&Vec::from_iter(&parameters));
    if let ([only], [line]) = (&all[..], &mut differing[..]) {
        *line = values(only, plan);
    }
    let (mut order, mut room) = (best_first(plan, all), 0..MAX_ROWS);
    order.retain(|index| all[*index].state.is_active() || room.next().is_some());
    let row = |index: &usize| {
        let trial = &all[*index];
        let TrialView { state, value, step, curve } = view.trial(trial, plan.take);
        [
            trial.trial.clone(),
            state,
            value.map_or("-".into(), |value| short(&value)),
            step.map_or("-".into(), |step| step.to_string()),
            if curve.len() > 1 { plot(curve.iter()) } else { String::new() },
            differing[*index].clone(),
        ]
    };
    let metric = cut(&plan.metric, 20).to_uppercase();
    let text = with_strong_header(table(
        ["TRIAL", "STATE", &metric, "STEP", "CURVE", "VALUES"],
        order.iter().map(row).collect(),
    ));
    match all.len() - order.len() {
        0 => text,
        more => text + &format!("and {more} more, which -o json has\n"),
    }
}

fn values(trial: &Trial, plan: &SweepPlan) -> String {
    in_full(&plan.space.with_points(&trial.parameters))
}

/// Such as `Bayes, for the lowest loss; 4 at a time; compared at steps 2, 6, 18, ...`.
pub fn search(plan: &SweepPlan) -> String {
    let goal = if plan.goal == Goal::Maximize { "highest" } else { "lowest" };
    let text = format!("{}, for the {goal} {}; {} at a time", plan.method, plan.metric, plan.parallel_trials);
    match plan.rungs[..] {
        [first, second, ..] => format!("{text}; compared at steps {first}, {second}, ..."),
        _ => text,
    }
}

/// A command that needs only the sweep, since the best trial's job may have been deleted.
fn next(view: &SweepView) -> Option<String> {
    let (best, plan) = (view.status.best.as_ref()?, view.plan.as_ref()?);
    let setting = |(key, value): (String, Value)| {
        let is_field = view.namespace.is_some() && is_spec_field(key.split('.').next().unwrap_or_default());
        ["--set".into(), format!("{}{key}={value}", if is_field { "hyperparameters." } else { "" })]
    };
    let settings =
        command_line(&Vec::from_iter(plan.space.with_points(&best.parameters).into_iter().flat_map(setting)));
    Some(match &view.namespace {
        Some(namespace) => format!(
            "kubectl get tsw {} -n {namespace} -o jsonpath={{.spec.job}} | muster submit -n {namespace} -f - {settings}",
            view.name
        ),
        None => format!(
            "muster {} --no-sweep {settings}",
            command_line(&Vec::from_iter(
                std::env::args_os().skip(1).map(|word| word.to_string_lossy().into())
            ))
        ),
    })
}

/// A line for each trial that has started, ended or been found to lack the metric since it was `known`.
pub fn news(known: &[Trial], view: &SweepView) -> Vec<String> {
    let Some(plan @ SweepPlan { metric, .. }) = &view.plan else { return Vec::new() };
    let changed = view.status.trials.iter().enumerate().filter(|(index, trial)| {
        known
            .get(*index)
            .is_none_or(|known| known.state != trial.state || (trial.lacks_metric && !known.lacks_metric))
    });
    let line = |(_, trial): (usize, &Trial)| {
        let result =
            trial.value.as_ref().map(|value| format!(", with {metric} {}", short(value))).unwrap_or_default();
        let what = match trial.state {
            TrialState::Pending | TrialState::Stopping => return None,
            TrialState::Running | TrialState::Succeeded if let Some(why) = &trial.message => {
                return Some(format!("{}: {why}", trial.trial));
            }
            TrialState::Running => format!("starts, with {}", values(trial, plan)),
            TrialState::Succeeded => format!("has succeeded{result}"),
            TrialState::Stopped => format!(
                "was stopped{}{result}",
                trial.step.map(|step| format!(" at step {step}")).unwrap_or_default()
            ),
            TrialState::Failed => format!("has failed: {}", trial.message.as_deref().unwrap_or_default()),
            TrialState::Lost => "was deleted before its result was read".into(),
        };
        Some(format!("{} {what}", trial.trial))
    };
    changed.filter_map(line).collect()
}
