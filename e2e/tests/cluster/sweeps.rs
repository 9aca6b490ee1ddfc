//! Sweeps, whose trials are real gangs.

use serde_json::{Value, json};

use crate::kueue::{Kueue, queued};
use crate::support::command_line::{MUSTER, muster, start, start_muster};
use crate::support::{BASE_IMAGE, Manifest, Test, cluster, items, name, text, wait_for, wait_until};
use crate::{gitops, release, third_party};

/// A sweep of this job, under its name and with its labels.
fn sweep_of(Manifest(job): Manifest, spec: &str) -> Value {
    let mut spec: Value = serde_saphyr::from_str(spec).unwrap();
    let labels = job["metadata"].get("labels").cloned().unwrap_or(json!({}));
    spec["job"] = json!({"metadata": {"labels": labels}, "spec": job["spec"]});
    json!({"apiVersion": "muster.dev/v1alpha1", "kind": "TrainingSweep", "metadata": {"name": name(&job)}, "spec": spec})
}

fn object(test: &Test, sweep: &str) -> Value {
    cluster::get(&format!("/apis/muster.dev/v1alpha1/namespaces/{}/trainingsweeps/{sweep}", test.namespace))
}

#[track_caller]
fn awaits(test: &Test, sweep: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    wait_for(what, || Some(object(test, sweep)["status"].take()).filter(&holds))
}

fn states(status: &Value) -> Vec<&str> {
    items(&status["trials"]).iter().map(|trial| text(&trial["state"])).collect()
}

#[test]
fn a_sweep_of_pytorch_gangs_waits_in_the_queue_stops_the_poor_and_finds_the_good_learning_rate() {
    let test = Test::start();
    third_party::install(&test);
    let job = Manifest::example("digits")
        .environment("torch")
        .with("{accelerator: {count: 1}, hyperparameters: {epochs: 24, pause: 0.5}}");
    let spec = "{objective: {metric: loss}, parameters: {lr: {values: [0.01, 0.00001, 0.1, 100]}}, earlyStopping: {minSteps: 2, factor: 4}}";
    test.apply(sweep_of(queued(job), spec));

    for number in 1..=4 {
        let trial = format!("digits-{number}");
        awaits(&test, "digits", "its turn", |status| {
            status["phase"] == "Queued" && states(status).len() == number
        });
        assert!(test.job(&trial).pods().is_empty());
        Kueue(&test, &trial).admit(None);
    }
    muster(&test, "wait digits", 0);

    let status = object(&test, "digits")["status"].take();
    assert_eq!(states(&status), ["Succeeded", "Stopped", "Succeeded", "Stopped"]);
    assert_eq!(status["best"]["parameters"], json!({"lr": 0.1}));
    assert_eq!(status["best"]["value"], test.job("digits-3").status()["training"]["metrics"]["loss"]);
    assert!(status["trials"][1]["step"].as_u64().unwrap() < 24 && test.job("digits-2").pods().is_empty());
    let screen = muster(&test, "status digits", 0).out;
    assert!(
        screen.lines().find(|line| line.starts_with("digits-")).unwrap().ends_with("lr=0.1")
            && screen.contains('█'),
        "{screen}"
    );
    assert_eq!(
        gitops::health(&test, &object(&test, "digits")),
        format!("Healthy: {}", text(&status["message"]))
    );
    muster(&test, "logs digits", 1).says("name a trial");
}

#[test]
fn a_preemption_a_dead_operator_and_deletions_lose_no_result_and_run_nothing_twice() {
    let test = Test::alone();
    let script = r#"note "start $2"; await "go-$2"; echo "step 1 loss $2"; note "end $2""#;
    let script = format!("MUSTER_JOB=all\n{script}");
    let sweep = sweep_of(
        test.scripted("s", &script, "{}"),
        "{objective: {metric: loss}, parameters: {x: {values: [3, 1, 4, 2]}}, parallelTrials: 2, maxTrials: 3, method: Grid}",
    );
    let all = test.job("all");
    test.apply(&sweep);
    all.noted(2, "start");
    test.job("s-1").reaches("Running");
    test.kubectl(&["delete", "pod", "--selector", "muster.dev/job=s-1"]);
    all.noted(2, "start 3");
    muster(&test, "suspend s", 0).says("s suspended");
    wait_until("its pods to go", || test.list("pods").is_empty());
    muster(&test, "resume tsw/s", 0);
    all.noted(5, "start");

    test.write("go-1", "");
    all.noted(1, "start 4");
    cluster::scale_operator(0);
    test.kubectl(&["delete", "tj", "s-2", "s-3"]);
    test.write("go-3", "");
    all.noted(1, "end 3");
    cluster::scale_operator(1);
    let status = awaits(&test, "s", "its end", |status| status["phase"] == "Succeeded");
    assert_eq!(
        (states(&status), &status["best"]["trial"]),
        (vec!["Succeeded", "Succeeded", "Lost"], &json!("s-2"))
    );

    let before = object(&test, "s");
    test.apply(&sweep);
    assert_eq!(object(&test, "s"), before);
    test.write("go-2", "");
    test.kubectl(&["patch", "tsw", "s", "--type=merge", "--patch", "spec: {maxTrials: 4}"]);
    muster(&test, "wait s", 0).says("The best of all 4 combinations is s-2, with loss 1");
    let starts = |value: u32| all.notes().iter().filter(|note| **note == format!("start {value}")).count();
    assert_eq!([3, 1, 4, 2].map(starts), [3, 2, 1, 1]);
    let row = test.kubectl(&["get", "tsw", "--no-headers"]);
    assert_eq!(Vec::from_iter(row.split_whitespace().take(7)), ["s", "Succeeded", "0", "3", "0", "0", "1"]);

    test.kubectl(&["delete", "tsw", "s"]);
    wait_until("its trials to go", || test.kubectl(&["get", "tj", "-oname"]).is_empty());
}

#[test]
fn a_submitted_sweep_has_its_code_and_its_best_trial_runs_again_as_printed() {
    let test = Test::start();
    test.write("project/fit.sh", r#"echo "epoch 1 train_loss $2""#);
    let submit = format!(
        "submit --image {BASE_IMAGE} --name s --code project --sweep x=2.5,1.0 --parallel-trials 2 --follow -- sh fit.sh"
    );

    let ran = muster(&test, &submit, 0).says("s-1 has succeeded, with loss 2.5");

    let listed = muster(&test, "list", 0).says("tsw/s").says("2/2");
    assert_eq!(
        [listed.out.lines().count(), muster(&test, "list -l muster.dev/sweep=s", 0).out.lines().count()],
        [2, 3]
    );
    test.kubectl(&["delete", "tj", "--all"]);
    let again = format!("muster() {{ {MUSTER} \"$@\"; }}; {} --follow", ran.out.lines().last().unwrap());
    start(&test, &["sh", "-c", &again]).exits(0).says("train_loss 1.0\n");

    let submit = |command: &str| {
        let flags = "--sweep x=1,2,3 --set maxFailedTrials=0 --follow";
        start_muster(&test, &format!("submit --image {BASE_IMAGE} {flags} -- {command}"))
    };
    let (failing, silent) = (submit("false"), submit("true"));
    failing.exits(1).says("1 failed (maxFailedTrials is 0)");
    silent.exits(1).says("no trial has reported the objective's metric").says("it reported no metric");
}

#[test]
fn bad_ranges_and_edits_are_refused_at_apply() {
    let test = Test::start();
    let sweep = |spec: &str| {
        sweep_of(
            Manifest::new("s", "command: [sleep, '600']"),
            &format!("{{objective: {{metric: loss}}, {spec}}}"),
        )
    };
    for (parameter, rest, words) in [
        ("{min: 1, max: 0.5}", "maxTrials: 1", "min must be less than max"),
        ("{min: 0, max: 1, log: true}", "maxTrials: 1", "min must be above 0"),
        ("{min: 0.5, max: 4, integer: true}", "maxTrials: 1", "must be whole"),
        ("{min: 0, max: 4, step: 0}", "maxTrials: 1", "step must be above 0"),
        ("{min: 0}", "maxTrials: 1", "needs both min and max"),
        ("{values: [1], log: true}", "", "are for a range"),
        ("{values: [1], min: 0, max: 1}", "maxTrials: 1", "must validate one and only one schema"),
        ("{values: []}", "", "at least 1 items"),
        ("{min: 0, max: 1}", "", "say how many trials"),
        ("{min: 0, max: 1}", "method: grid", "cannot hold a real range"),
        ("{min: 0, max: 1}", "maxTrials: 1001", "less than or equal to 1000"),
    ] {
        let sweep = sweep(&format!("parameters: {{x: {parameter}}}, {rest}"));
        let refusal = test.try_apply(&sweep).unwrap_err();
        assert!(refusal.contains(words), "{parameter}: {refusal}");
        test.write("sweep.json", &sweep.to_string());
        muster(&test, "validate -f sweep.json", 1);
    }

    test.apply(sweep("parameters: {x: {values: [1, 1]}}"));
    assert!(
        text(&awaits(&test, "s", "the refusal", |status| status["phase"] == "Failed")["message"])
            .contains("listed twice")
    );
    let mended =
        "parameters: {x: {values: [1, [a], {b: true}]}, z: {min: 1, max: 4, integer: true}}, method: Grid";
    test.apply(sweep(mended));
    awaits(&test, "s", "its start", |status| status["running"] == 1);
    test.apply(sweep(&format!("{mended}, maxFailedTrials: 9")));
    for edit in [mended.replace("[a]", "[c]"), format!("{mended}, seed: 1")] {
        assert!(test.try_apply(sweep(&edit)).unwrap_err().contains("this sweep has started"), "{edit}");
    }
}

#[test]
fn an_operator_without_the_crd_serves_jobs_and_then_sweeps_once_it_is_there() {
    let mut test = Test::alone();
    let mut crd: Value =
        serde_json::from_str(&test.kubectl(&["get", "crd", "trainingsweeps.muster.dev", "-ojson"])).unwrap();
    crd["metadata"]
        .as_object_mut()
        .unwrap()
        .retain(|field, _| ["name", "labels", "annotations"].contains(&&**field));
    test.write("crd.json", &crd.to_string());
    let file = test.folder.join("crd.json");
    let install = ["kubectl", "apply", "--server-side", "--field-manager=helm", "-f", file.to_str().unwrap()];
    test.afterwards(&install);
    test.kubectl(&["delete", "crd", "trainingsweeps.muster.dev"]);
    cluster::restart_operator();

    test.submit(Manifest::new("job", "command: ['true']")).succeeds();
    muster(&test, "list", 0).says("job");
    let submit =
        format!("submit --image {BASE_IMAGE} --sweep x=1 --follow -- sh -c 'echo step 1 loss 2 \"$@\"' sh");
    muster(&test, &submit, 1).says("upgrade its CRDs");
    let leader = release::leader();
    assert_eq!(release::log(&leader).matches("sweeps are not served").count(), 1);

    cluster::run(&install);
    test.kubectl(&["wait", "crd/trainingsweeps.muster.dev", "--for=condition=Established"]);
    muster(&test, &submit, 0);
    for series in [r#"muster_sweeps{phase="Succeeded"}"#, r#"muster_trials_total{state="Succeeded"}"#] {
        wait_until(series, || release::metric(&leader, series) == Some(1.0));
    }
}
