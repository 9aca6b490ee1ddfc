//! From a sweep to a [`SweepPlan`]: every default resolved, and every check made that needs no trial's own plan.

use serde_json::Value;

use super::search::grid_size;
use super::size;
use super::space::Space;
use crate::api::{Goal, Method, Take, TrainingSweepSpec, TrainingSweepStatus};
use crate::digest::digest;
use crate::plan::{Findings, Problem};
use crate::protocol::{Sample, is_name, number};

const MAX_NAME: usize = 58;
const MAX_TRIALS: u64 = 1000;
const MAX_RUNGS: usize = 10;
/// Every trial is a copy of the job.
pub const MAX_SPEC_BYTES: usize = 128 << 10;

#[derive(Clone, Debug)]
pub struct SweepPlan {
    pub name: String,
    pub space: Space,
    pub method: Method,
    pub seed: u64,
    /// The most trials that there will be.
    pub trials: usize,
    pub parallel_trials: usize,
    pub max_failed_trials: u32,
    pub metric: String,
    pub goal: Goal,
    pub take: Take,
    pub target: Option<f64>,
    /// The steps at which trials are compared. There are none without early stopping.
    pub rungs: Vec<u64>,
    pub factor: usize,
    pub suspend: bool,
    /// As it was written, since it may have fields that are newer than our libraries.
    pub job: Value,
    pub warnings: Vec<Problem>,
}

impl SweepPlan {
    /// A metric's value such that lower is better. There is none for NaN or an infinity.
    pub fn loss(&self, value: &str) -> Option<f64> {
        number(value).filter(|value| value.is_finite()).map(|value| self.signed(value))
    }

    pub fn signed(&self, value: f64) -> f64 {
        if self.goal == Goal::Maximize { -value } else { value }
    }
}

pub fn too_large() -> Problem {
    let message = format!("is larger than {} KiB: move the bulk to a file on a volume", MAX_SPEC_BYTES >> 10);
    Problem { field: "spec".into(), message }
}

/// `status` says what was settled when the sweep started.
pub fn plan(
    name: &str,
    uid: &str,
    json: &Value,
    status: &TrainingSweepStatus,
) -> Result<SweepPlan, Vec<Problem>> {
    let spec: TrainingSweepSpec = serde_path_to_error::deserialize(json).map_err(|error| {
        vec![Problem { field: format!("spec.{}", error.path()), message: error.inner().to_string() }]
    })?;
    let mut findings = Findings::default();
    check(name, &spec, &mut findings);
    let space = Space::new(&spec.parameters, &json["job"]["spec"]["hyperparameters"], &mut findings);
    let inferred =
        if lists_all_values(&spec) && spec.max_trials.is_none() { Method::Grid } else { Method::Bayes };
    let method = spec.method.or(status.method).unwrap_or(inferred);

    let factor = spec.early_stopping.as_ref().and_then(|early| early.factor).unwrap_or(3).max(2);
    let first = spec.early_stopping.as_ref().map(|early| early.min_steps);
    let rungs = std::iter::successors(first, |step| step.checked_mul(factor.into()));
    let rungs = Vec::from_iter(rungs.take_while(|step| *step <= Sample::MAX_STEP).take(MAX_RUNGS));
    let room = size::room_for_trials(name, space.bytes(), !rungs.is_empty());
    let trials = trials(&spec, method, &space, &mut findings);
    // A sweep that has started must go on, so an edit past this limit only takes it to the limit.
    if trials > room && status.trials.is_empty() {
        let fix = "lower maxTrials, or use fewer or shorter keys and values";
        findings
            .refuse("spec.parameters", format!("the status has room for the values of {room} trials: {fix}"));
    }
    if !findings.errors.is_empty() {
        return Err(findings.errors);
    }
    let own_seed = || u64::from_str_radix(&digest(uid, 16), 16).unwrap_or_default();
    Ok(SweepPlan {
        name: name.into(),
        space,
        method,
        seed: spec.seed.map_or_else(own_seed, i64::cast_unsigned),
        trials: trials.min(room),
        parallel_trials: spec.parallel_trials.unwrap_or(1) as usize,
        max_failed_trials: spec.max_failed_trials.unwrap_or(3),
        metric: spec.objective.metric,
        goal: spec.objective.goal.unwrap_or(Goal::Minimize),
        take: spec.objective.take.unwrap_or(Take::Last),
        target: spec.objective.target,
        rungs,
        factor: factor as usize,
        suspend: spec.suspend == Some(true),
        job: json["job"].clone(),
        warnings: findings.warnings,
    })
}

fn lists_all_values(spec: &TrainingSweepSpec) -> bool {
    spec.parameters.values().all(|parameter| parameter.values.is_some())
}

/// No combination is tried twice, so there are never more trials than combinations.
fn trials(spec: &TrainingSweepSpec, method: Method, space: &Space, findings: &mut Findings) -> usize {
    let combinations = grid_size(&space.axes);
    match (method, combinations, spec.max_trials) {
        (Method::Grid, None, _) => {
            findings.refuse(
                "spec.method",
                "a grid cannot hold a real range: give that parameter values or a step",
            );
        }
        (Method::Grid, Some(size), _) if size > MAX_TRIALS => {
            let size = if size == u64::MAX { "too many".into() } else { size.to_string() };
            let fix = "list fewer values, or set maxTrials with the method Bayes or Random";
            findings.refuse(
                "spec.parameters",
                format!("the grid has {size} points, and the limit is {MAX_TRIALS}: {fix}"),
            );
        }
        (Method::Grid, ..) | (.., Some(_)) => {}
        // The method was inferred from a `maxTrials` that has since been removed.
        (_, Some(_), None) if spec.method.is_none() && lists_all_values(spec) => {}
        (.., None) => {
            findings.refuse("spec.maxTrials", "only a grid ends by itself: say how many trials to run")
        }
    }
    [combinations, spec.max_trials.map(u64::from)].into_iter().flatten().fold(MAX_TRIALS, u64::min) as usize
}

fn check(name: &str, spec: &TrainingSweepSpec, findings: &mut Findings) {
    if name.len() > MAX_NAME {
        let message =
            format!("is longer than {MAX_NAME} characters, which leaves no room for a trial's number");
        findings.refuse("metadata.name", message);
    }
    let metric = &spec.objective.metric;
    if !is_name(metric) {
        findings.refuse(
            "spec.objective.metric",
            "has at most 64 letters, digits and `_-./@`: write `_` for a space",
        );
    }
    let is_gain = ["acc", "auc", "f1", "reward", "score", "bleu"]
        .iter()
        .any(|word| metric.to_lowercase().contains(word));
    if is_gain && spec.objective.goal.is_none() {
        findings.warn(
            "spec.objective.goal",
            format!("the lowest {metric} will win: set it to Maximize or Minimize"),
        );
    }
    let job = &spec.job.spec;
    if job.suspend == Some(true) {
        findings.refuse("spec.job.spec.suspend", "move it to the sweep's spec.suspend");
    }
    if job.ttl_seconds_after_finished.is_some() {
        let message = "a trial could go before its result is read: use podTTLSecondsAfterFinished";
        findings.refuse("spec.job.spec.ttlSecondsAfterFinished", message);
    }
    if job.metrics.as_ref().is_some_and(|metrics| metrics.track.is_some()) {
        findings.warn("spec.job.spec.metrics.track", "is replaced by the sweep's objective: remove it");
    }
    let is_flag = |word: &String, key: &str| {
        word.strip_prefix("--").is_some_and(|flag| flag.split('=').next() == Some(key))
    };
    for key in spec
        .parameters
        .keys()
        .filter(|key| job.command.iter().chain(&job.args).any(|word| is_flag(word, key)))
    {
        findings.warn(
            format!("spec.parameters.{key}"),
            format!("the command has --{key} already: remove it there"),
        );
    }
}
