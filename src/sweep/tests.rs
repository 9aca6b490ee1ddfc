use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::search::Axis;
use super::trial::{Objective, Signals};
use super::*;
use crate::api::TrialState::*;
use crate::json::merge;
use crate::plan::Problem;

const RANGE: &str = "parameters: {lr: {min: 0.0001, max: 1, log: true}}";

fn try_plan(spec: &str) -> Result<SweepPlan, Vec<Problem>> {
    let mut json =
        json!({"objective": {"metric": "loss"}, "job": {"spec": {"image": "i", "command": ["python"]}}});
    merge(&mut json, &serde_saphyr::from_str(&format!("{{{spec}}}")).unwrap());
    plan("s", "uid", &json, &TrainingSweepStatus::default())
}

pub fn planned(spec: &str) -> SweepPlan {
    try_plan(spec).unwrap()
}

fn job(phase: Phase, value: Option<&str>, rungs: &[&str]) -> TrialJob {
    let signals = Signals {
        phase: Some(phase),
        rungs: rungs.iter().map(|value| (*value).into()).collect(),
        ..Signals::default()
    };
    TrialJob { signals, last: value.map(Into::into), complaint: "why".into(), ..TrialJob::default() }
}

/// Runs a sweep to its end, in which each job ends as soon as it exists.
fn finish(
    plan: &SweepPlan,
    mut status: TrainingSweepStatus,
    ending: impl Fn(usize, &Values) -> TrialJob,
) -> TrainingSweepStatus {
    loop {
        let active = status.trials.iter().enumerate().filter(|(_, trial)| trial.state.is_active());
        let jobs =
            active.map(|(index, trial)| (trial.trial.clone(), ending(index, &trial.parameters))).collect();
        status = decide(plan, &status, &Observed { jobs, ..Observed::default() }, 0).status;
        if status.phase.is_some_and(Phase::is_finished) {
            return status;
        }
    }
}

fn with_values(spec: &str, values: &[Option<&str>]) -> TrainingSweepStatus {
    let plan = planned(&format!("{RANGE}, maxTrials: {}, {spec}", values.len()));
    finish(&plan, Default::default(), |index, _| match values[index] {
        Some("fails") => job(Phase::Failed, Some("-9"), &[]),
        value => job(Phase::Succeeded, value, &[]),
    })
}

#[test]
fn a_grid_has_every_combination_once_and_exact_steps() {
    let plan =
        planned("method: Grid, parameters: {a: {values: [x, [1]]}, b: {min: -0.1, max: 0.2, step: 0.1}}");
    let values = first_trials(&plan).into_iter().map(|trial| Value::from(trial.parameters).to_string());
    let expected =
        [r#""x""#, "[1]"].map(|a| ["-0.1", "0", "0.1", "0.2"].map(|b| format!(r#"{{"a":{a},"b":{b}}}"#)));
    assert_eq!(Vec::from_iter(values), expected.concat());
}

#[test]
fn a_pending_trial_does_not_start_after_too_many_failures_until_the_limit_is_raised() {
    let allowing =
        |failures| planned(&format!("{RANGE}, maxTrials: 2, parallelTrials: 2, maxFailedTrials: {failures}"));
    let chosen = decide(&allowing(0), &Default::default(), &Observed::default(), 0).status;
    let jobs = [("s-1".into(), job(Phase::Failed, None, &[]))].into();

    let failed = decide(&allowing(0), &chosen, &Observed { jobs, ..Observed::default() }, 0);
    assert_eq!((failed.status.phase, failed.actions), (Some(Phase::Failed), vec![]));

    let resumed = decide(&allowing(1), &failed.status, &Observed::default(), 0);
    assert_eq!((resumed.status.phase, resumed.actions), (Some(Phase::Running), vec![(1, Action::Create)]));
}

#[test]
fn bad_spaces_are_refused_with_their_field() {
    let huge =
        Vec::from_iter((0..40).map(|key| format!("parameter_{key}: {{values: [1, 2, 3, 4]}}"))).join(", ");
    for (spec, problem) in [
        ("parameters: {a: {min: 2, max: 1}}, maxTrials: 1", "spec.parameters.a: min must be less"),
        ("parameters: {a: {min: 0, max: 1, log: true}}, maxTrials: 1", "spec.parameters.a: with log"),
        (
            "parameters: {a: {min: 0.5, max: 3, integer: true}}, maxTrials: 1",
            "spec.parameters.a: with integer",
        ),
        ("parameters: {a: {min: 0, max: 1, step: 2}}, maxTrials: 1", "spec.parameters.a: step"),
        ("parameters: {a: {values: [1], min: 0, max: 1}}", "spec.parameters.a: has both"),
        ("parameters: {a: {values: [1, 1]}}", "spec.parameters.a: a value is listed twice"),
        ("parameters: {a: {min: 5e-324, max: 1, step: 0.1, log: true}}", "spec.parameters.a: with log"),
        (
            "parameters: {a: {min: 8999999999999045, max: 8999999999999084, step: 20, log: true}}",
            "spec.parameters.a: with log",
        ),
        (
            "parameters: {a: {values: [1]}, a.b: {values: [1]}}, job: {spec: {hyperparameters: {a: {}}}}",
            "spec.parameters.a.b: is within another",
        ),
        (&format!("parameters: {{a{}: {{values: [1]}}}}", ".".repeat(200)), "spec.parameters.a..."),
        (RANGE, "spec.maxTrials: only a grid"),
        (&format!("{RANGE}, method: Grid"), "spec.method: a grid cannot"),
        (&format!("parameters: {{{huge}}}"), "spec.parameters: the grid has too many points"),
        (
            &format!("parameters: {{{huge}}}, maxTrials: 1000, earlyStopping: {{minSteps: 1}}"),
            "spec.parameters: the status has room",
        ),
    ] {
        let found = try_plan(spec).unwrap_err()[0].to_string();
        assert!(found.starts_with(problem), "{spec}: {found}");
    }
}

#[test]
fn a_trial_has_its_values_where_the_job_has_those_keys() {
    let parameters =
        "parameters: {opt.lr: {min: 0, max: 1}, a.b: {values: [1]}, smoothing: {values: [0, 0.1]}}";
    let job =
        "job: {metadata: {labels: {team: a}}, spec: {hyperparameters: {opt: {lr: 5, beta: 1}, epochs: 3}}}";
    let plan =
        planned(&format!("{parameters}, {job}, maxTrials: 2, earlyStopping: {{minSteps: 2, factor: 4}}"));
    let job = manifest(&plan, "s-1", &plan.space.corners()[0]);
    assert_eq!(job["metadata"], json!({"name": "s-1", "labels": {"team": "a", "muster.dev/sweep": "s"}}));
    assert_eq!(
        job["spec"]["hyperparameters"],
        json!({"opt": {"lr": 0, "beta": 1}, "a.b": 1, "smoothing": 0, "epochs": 3})
    );
    assert_eq!(job["spec"]["hyperparameterFormat"]["floats"], json!(["opt.lr", "smoothing"]));
    assert_eq!(job["spec"]["metrics"]["track"]["steps"].as_array().unwrap()[..3], [2, 8, 32]);
}

#[test]
fn nan_a_missing_metric_and_a_failure_are_never_the_best() {
    let values = [Some("NaN"), None, Some("fails"), Some("-inf"), Some("inf"), Some("2"), Some("1")];
    for (goal, best) in [("Minimize", "s-7"), ("Maximize", "s-6")] {
        let status = with_values(&format!("objective: {{goal: {goal}}}"), &values);
        assert_eq!(
            (status.phase, &*status.best.unwrap().trial, status.failed),
            (Some(Phase::Succeeded), best, 2)
        );
        assert_eq!(
            status.trials[1].message.as_deref(),
            Some("It succeeded without loss: it reported only why")
        );
    }
    let status = with_values("", &[Some("NaN")]);
    assert_eq!(
        (status.phase, status.best, &*status.conditions[0].reason),
        (Some(Phase::Failed), None, "NoResult")
    );
}

#[test]
fn a_trial_whose_last_value_was_withdrawn_has_no_result_and_is_no_failure() {
    let plan = planned(&format!("{RANGE}, maxTrials: 2, maxFailedTrials: 0"));
    let status = finish(&plan, Default::default(), |index, _| {
        let mut job = job(Phase::Succeeded, (index == 1).then_some("9"), &[]);
        (job.best, job.signals.objective) = (Some("0.1".into()), Objective::Reported);
        job
    });
    assert_eq!(
        (&*status.message, &status.trials[0].value),
        ("The best of 2 trials is s-2, with loss 9", &None)
    );
}

#[test]
fn a_trial_that_gave_up_on_a_nan_does_not_win_with_its_earlier_value() {
    let plan = planned(&format!("{RANGE}, maxTrials: 2"));
    let status = finish(&plan, Default::default(), |index, _| TrialJob {
        has_diverged: index == 0,
        ..job(Phase::Succeeded, Some(["0.5", "0.55"][index]), &[])
    });
    assert_eq!((&*status.best.unwrap().trial, &status.trials[0].value), ("s-2", &None));
}

#[test]
fn a_misnamed_objective_ends_the_sweep_at_its_first_trial_until_it_is_edited() {
    let plan = planned(&format!("{RANGE}, maxTrials: 9"));
    let failed = finish(&plan, Default::default(), |_, _| job(Phase::Succeeded, None, &[]));
    assert_eq!((failed.trials.len(), &*failed.conditions[0].reason), (1, "MetricMissing"));
    assert_eq!(decide(&plan, &failed, &Observed::default(), 0).status, failed);
    let edited = Observed { generation: 2, ..Observed::default() };
    assert_eq!(decide(&plan, &failed, &edited, 0).actions, [(1, Action::Create)]);

    let gives_up_at_first = |index, _: &Values| match index {
        0 => TrialJob { has_diverged: true, ..job(Phase::Succeeded, None, &[]) },
        _ => job(Phase::Succeeded, Some("1"), &[]),
    };
    assert_eq!(finish(&plan, Default::default(), gives_up_at_first).succeeded, 8);
}

#[test]
fn no_trial_starts_while_one_has_passed_the_first_rung_without_the_metric() {
    let plan = planned(&format!("{RANGE}, maxTrials: 9, parallelTrials: 2, earlyStopping: {{minSteps: 5}}"));
    let next = |status: &TrainingSweepStatus, value, other| {
        let late = TrialJob { step: Some(6), ..job(Phase::Running, value, &[]) };
        let jobs = [("s-1".into(), late), ("s-2".into(), job(other, None, &[]))].into();
        decide(&plan, status, &Observed { jobs, ..Observed::default() }, 0).status
    };
    let chosen = decide(&plan, &Default::default(), &Observed::default(), 0).status;
    let held = next(&next(&chosen, None, Phase::Running), None, Phase::Failed);
    assert_eq!((held.phase, held.trials.len()), (Some(Phase::Running), 2));
    assert!(
        held.message.ends_with("s-1: It has passed step 5 without loss: it reported only why"),
        "{held:?}"
    );

    let released = next(&held, Some("1"), Phase::Failed);
    assert_eq!((released.trials.len(), &released.trials[0].message), (3, &None));
}

#[test]
fn a_sweep_whose_trials_all_fail_stops_early_and_a_raised_limit_takes_it_further() {
    let failed = with_values("", &[Some("fails"); 9]);
    assert_eq!(failed.message, "Stopped, since 4 failed (maxFailedTrials is 3). s-4: why");

    let raised = planned(&format!("{RANGE}, maxTrials: 9, maxFailedTrials: 4"));
    let resumed = decide(&raised, &failed, &Observed::default(), 0).status;
    assert_eq!((resumed.phase, &resumed.completion_time), (Some(Phase::Running), &None));
    let status = finish(&raised, resumed, |_, _| job(Phase::Succeeded, Some("1"), &[]));
    assert_eq!((status.succeeded, &status.trials[..4]), (5, &failed.trials[..]));
}

#[test]
fn the_target_ends_the_sweep_and_stops_the_other_trials() {
    let plan = planned(&format!(
        "{RANGE}, maxTrials: 9, parallelTrials: 3, objective: {{goal: Maximize, target: 0.9}}"
    ));
    let started = decide(&plan, &Default::default(), &Observed::default(), 0).status;
    let jobs = [
        ("s-1".into(), job(Phase::Running, Some("1"), &[])),
        ("s-2".into(), job(Phase::Succeeded, Some("0.9"), &[])),
    ];
    let Decision { status, actions } =
        decide(&plan, &started, &Observed { jobs: jobs.into(), ..Observed::default() }, 0);
    assert_eq!(Vec::from_iter(status.trials.iter().map(|trial| trial.state)), [Stopping, Succeeded, Stopped]);
    assert_eq!(actions, [(0, Action::Switch(Switch::Stop))]);
    assert_eq!(
        decide(&plan, &status, &Observed::default(), 0).status.message,
        "s-2 has reached the target, with loss 0.9"
    );
}

#[test]
fn one_trial_in_three_passes_a_rung_and_a_complete_one_is_never_stopped() {
    let plan = planned(&format!("{RANGE}, maxTrials: 7, parallelTrials: 7, earlyStopping: {{minSteps: 1}}"));
    let started = decide(&plan, &Default::default(), &Observed::default(), 0).status;
    let mut jobs =
        ["3", "1", "NaN", "2", "5", "4", "9"].map(|value| job(Phase::Running, Some(value), &[value]));
    jobs[6].signals.is_complete = true;
    let jobs = started.trials.iter().map(|trial| trial.trial.clone()).zip(jobs).collect();
    let status = decide(&plan, &started, &Observed { jobs, ..Observed::default() }, 0).status;
    let states = Vec::from_iter(status.trials.iter().map(|trial| trial.state));
    assert_eq!(states, [Stopping, Running, Stopping, Running, Stopping, Stopping, Running]);
}

#[test]
fn a_trial_that_led_and_then_broke_down_stops_no_other() {
    let plan = planned(&format!("{RANGE}, maxTrials: 3, parallelTrials: 3, earlyStopping: {{minSteps: 1}}"));
    let started = decide(&plan, &Default::default(), &Observed::default(), 0).status;
    let jobs =
        [(Phase::Failed, "1"), (Phase::Succeeded, "NaN")].map(|(phase, last)| job(phase, Some(last), &["1"]));
    let jobs = jobs.into_iter().chain([job(Phase::Running, Some("5"), &["5"])]);
    let jobs = started.trials.iter().map(|trial| trial.trial.clone()).zip(jobs).collect();
    assert_eq!(
        decide(&plan, &started, &Observed { jobs, ..Observed::default() }, 0).status.trials[2].state,
        Running
    );
}

#[test]
fn bayes_beats_chance_and_repeats_itself_from_the_same_seed() {
    let run = |method: &str, seed: u32| {
        let space = "lr: {min: 1.0e-6, max: 1, log: true}, layers: {min: 1, max: 30, integer: true}, opt: {values: [a, b, c]}";
        let plan = planned(&format!(
            "parameters: {{{space}}}, maxTrials: 60, parallelTrials: 2, method: {method}, seed: {seed}"
        ));
        finish(&plan, Default::default(), |_, values| {
            let [lr, layers] = ["lr", "layers"].map(|key| values[key].as_f64().unwrap());
            let loss =
                (lr.log10() + 4.0).powi(2) + (layers - 8.0).abs() / 5.0 + f64::from(values["opt"] != "c");
            job(Phase::Succeeded, Some(&loss.to_string()), &[])
        })
    };
    let total = |method| {
        (0..10).map(|seed| run(method, seed).best.unwrap().value.parse::<f64>().unwrap()).sum::<f64>()
    };
    assert!(total("Bayes") * 3.0 < total("Random"), "{} against {}", total("Bayes"), total("Random"));
    assert_eq!(run("Bayes", 1), run("Bayes", 1));
    assert_ne!(run("Bayes", 1).trials[0], run("Bayes", 2).trials[0]);
}

#[test]
fn no_combination_is_tried_twice() {
    for method in ["Random", "Bayes"] {
        let space = "a: {values: [1, 2, 3]}, b: {min: 1, max: 12, integer: true, log: true}";
        let plan = planned(&format!("parameters: {{{space}}}, maxTrials: 99, method: {method}"));
        let status = finish(&plan, Default::default(), |_, values| {
            job(Phase::Succeeded, Some(&values["b"].to_string()), &[])
        });
        let distinct = std::collections::HashSet::<&Values>::from_iter(
            status.trials.iter().map(|trial| &trial.parameters),
        );
        assert_eq!((distinct.len(), status.trials.len()), (36, 36));
    }
}

#[test]
fn a_thousand_trials_fit_the_status_and_the_best_keep_their_curves() {
    let space =
        Vec::from_iter((0..10).map(|key| format!("parameter_{key}: {{min: 1.0e-9, max: 1, log: true}}")))
            .join(", ");
    let plan = planned(&format!(
        "parameters: {{{space}}}, maxTrials: 1000, method: Random, earlyStopping: {{minSteps: 1}}"
    ));
    let long = "-1.2345678901234567e-100";
    let ended = |(index, trial): (usize, Trial)| Trial {
        state: if index % 2 == 0 { Succeeded } else { Failed },
        value: Some(long.into()),
        step: Some(1 << 52),
        rungs: vec![long[..14].into(); 10],
        curve: vec![long[..10].into(); 12],
        message: (index % 2 == 1).then(|| "\"".repeat(300)),
        ..trial
    };
    let trials = Vec::from_iter(first_trials(&plan).into_iter().enumerate().map(ended));
    let fitted = |trials: &[Trial]| {
        decide(
            &plan,
            &TrainingSweepStatus { trials: trials.into(), ..Default::default() },
            &Observed::default(),
            0,
        )
        .status
    };
    let status = fitted(&trials);
    assert!(serde_json::to_string(&status).unwrap().len() < 512 << 10);
    assert!(
        status
            .trials
            .iter()
            .zip(&trials)
            .all(|(kept, trial)| (&kept.value, &kept.parameters) == (&trial.value, &trial.parameters))
    );
    let fewer = fitted(&trials[..600]);
    assert_eq!([&fewer.trials[0], &fewer.trials[599]].map(|trial| trial.curve.len()), [12, 0]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 150, ..ProptestConfig::default() })]

    #[test]
    fn any_range_that_plans_gives_values_within_it(
        (digits, exponent) in (-999..999_i32, -324..14_i32),
        width in prop_oneof![-16..3_i32, -300..3],
        (log, steps, integer) in (any::<bool>(), prop::option::of(1..1_000_000_u32), any::<bool>()),
    ) {
        let min = f64::from(digits) * 10_f64.powi(if integer { exponent.rem_euclid(13) } else { exponent });
        let max = min + (min.abs().max(1e-300) * 10_f64.powi(width)).max(f64::from(integer) * 7.0);
        let step = if integer { None } else { steps.map(|steps| (max - min) / f64::from(steps)) };
        let range = json!({"min": min, "max": if integer { max.ceil() } else { max }, "log": log, "integer": integer, "step": step});
        let Ok(plan) = try_plan(&format!("parameters: {{x: {}}}, maxTrials: 14", crate::json::without_nulls(&range))) else { return Ok(()) };
        let Axis::Range { min, max, .. } = plan.space.axes[0] else { unreachable!() };
        for trial in finish(&plan, Default::default(), |index, _| job(Phase::Succeeded, Some(&index.to_string()), &[])).trials {
            let value = trial.parameters["x"].as_f64().unwrap();
            prop_assert!((min..=max).contains(&value) && (!integer || trial.parameters["x"].is_i64()), "{value} in {range}");
        }
    }
}
