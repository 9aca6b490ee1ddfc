//! A trial's TrainingJob: the one to create, and the little that decisions need to know of one.

use kube::Resource;
use serde_json::{Value, json};

use super::plan::SweepPlan;
use super::space::{Values, is_nested};
use crate::api::{
    HOLD_ANNOTATION, Phase, STOPPED_ANNOTATION, SWEEP_LABEL, Take, TrainingJob, TrainingJobStatus,
};
use crate::json::{items, put, without_nulls};
use crate::protocol::{has_diverged, number};

const CURVE_POINTS: usize = 12;
const MAX_MESSAGE: usize = 300;

/// The job as it runs.
pub fn manifest(plan: &SweepPlan, name: &str, values: &Values) -> Value {
    let mut job = json!({
        "apiVersion": TrainingJob::api_version(&()),
        "kind": TrainingJob::kind(&()),
        "metadata": plan.job["metadata"],
        "spec": plan.job["spec"],
    });
    put(&mut job, &["metadata", "name"], name.into());
    put(&mut job, &["metadata", "labels", SWEEP_LABEL], plan.name.as_str().into());
    for (key, value) in values {
        let is_nested = is_nested(key, &plan.job["spec"]["hyperparameters"]);
        let path = if is_nested { key.split('.').collect() } else { vec![key.as_str()] };
        put(&mut job, &[&["spec", "hyperparameters"], &path[..]].concat(), value.clone());
    }
    let given = items(&plan.job["spec"]["hyperparameterFormat"]["floats"]).filter_map(Value::as_str);
    let floats = std::collections::BTreeSet::from_iter(given.chain(plan.space.floats()));
    if !floats.is_empty() {
        put(&mut job, &["spec", "hyperparameterFormat", "floats"], json!(floats));
    }
    // With no name, the agent follows the training loss by whichever name it has.
    let track = json!({
        "name": Some(&plan.metric).filter(|metric| *metric != "loss"),
        "goal": plan.goal,
        "steps": Some(&plan.rungs).filter(|rungs| !rungs.is_empty()),
    });
    put(&mut job, &["spec", "metrics", "track"], without_nulls(&track));
    job
}

/// What a sweep asks of a trial's job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    /// Suspend it, for the sweep to resume later.
    Hold,
    Release,
    /// Suspend it for good.
    Stop,
}

impl Switch {
    /// A merge patch.
    pub fn patch(self) -> Value {
        let mark = |switch| (self == switch).then_some("true");
        let annotations = json!({HOLD_ANNOTATION: mark(Self::Hold), STOPPED_ANNOTATION: mark(Self::Stop)});
        json!({"metadata": {"annotations": annotations}, "spec": {"suspend": (self != Self::Release).then_some(true)}})
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrialJob {
    pub signals: Signals,
    pub step: Option<u64>,
    /// The objective's last value, and its best.
    pub last: Option<String>,
    pub best: Option<String>,
    pub curve: Vec<String>,
    /// Why it failed, or else the metrics that it reported in place of the objective.
    pub complaint: String,
    /// Whether its training loss is NaN or infinite, so that it may have given up before its last evaluation.
    pub has_diverged: bool,
}

/// The part of a [`TrialJob`] whose change calls for a decision.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signals {
    pub phase: Option<Phase>,
    pub suspend: bool,
    /// Whether it is the sweep that has suspended it, and so may resume it.
    pub is_held: bool,
    /// Whether it is suspended, and none of its ranks runs any more.
    pub is_at_rest: bool,
    /// Whether it has taken its last step, so that stopping it would save nothing.
    pub is_complete: bool,
    /// The objective at each rung that it has reached.
    pub rungs: Vec<String>,
    pub objective: Objective,
}

/// Whether a trial has printed the objective.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Objective {
    /// The step's logarithm calls for a decision now and then, in case the trial has passed the first rung.
    Awaited { log_step: Option<u32> },
    /// Its last value may still be unknown.
    Reported,
}

impl Default for Objective {
    fn default() -> Self {
        Self::Awaited { log_step: None }
    }
}

impl TrialJob {
    /// `is_current` says whether the status describes the job's present spec.
    pub fn new(status: &TrainingJobStatus, suspend: bool, is_held: bool, is_current: bool) -> Self {
        let training = status.training.clone().unwrap_or_default();
        let last = training.tracked.as_ref().and_then(|name| training.metrics.get(name)).cloned();
        let stride = training.curve.len().div_ceil(CURVE_POINTS).max(1);
        let mut curve =
            Vec::from_iter(training.curve.into_iter().rev().step_by(stride).map(|point| point.value));
        curve.reverse();
        let mut complaint = match status.phase {
            Some(Phase::Failed) => status.message.clone(),
            _ if last.is_some() => String::new(),
            _ => Vec::from_iter(training.metrics.into_keys()).join(", "),
        };
        complaint.truncate(complaint.floor_char_boundary(MAX_MESSAGE));
        // Seven digits tell trials apart, and keep the status small.
        let rung = |value: &str| number(value).map_or(f32::NAN, |value| value as f32);
        let signals = Signals {
            phase: status.phase,
            suspend,
            is_held,
            is_at_rest: suspend
                && is_current
                && status.phase == Some(Phase::Suspended)
                && status.progress.stopping.is_none(),
            is_complete: training.total_steps.is_some() && training.step >= training.total_steps,
            rungs: training.at_steps.iter().map(|point| format!("{:?}", rung(&point.value))).collect(),
            objective: match training.tracked {
                Some(_) => Objective::Reported,
                None => Objective::Awaited { log_step: training.step.and_then(u64::checked_ilog2) },
            },
        };
        Self {
            signals,
            step: training.step,
            last,
            best: training.best.map(|best| best.value),
            curve,
            complaint,
            has_diverged: training.loss.as_deref().is_some_and(has_diverged)
                || status.concerns.iter().any(|concern| concern.is(crate::api::ConcernType::Diverged)),
        }
    }

    pub fn has_reported(&self) -> bool {
        self.last.is_some() || self.signals.objective == Objective::Reported
    }

    /// Such as `without val_loss: it reported only eval_loss`.
    pub fn without(&self, metric: &str) -> String {
        match &*self.complaint {
            "" => format!("without {metric}: it reported no metric"),
            others => format!("without {metric}: it reported only {others}"),
        }
    }

    /// Stands for a job that the API server will never accept.
    pub fn rejected(mut complaint: String) -> Self {
        complaint.truncate(complaint.floor_char_boundary(MAX_MESSAGE));
        Self {
            signals: Signals { phase: Some(Phase::Failed), ..Signals::default() },
            complaint,
            ..Self::default()
        }
    }

    /// A program that counts no steps has only a last value.
    pub fn value(&self, take: Take) -> Option<String> {
        if take == Take::Best && self.best.is_some() { self.best.clone() } else { self.last.clone() }
    }
}
