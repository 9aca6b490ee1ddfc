//! Applying a job again, unchanged or edited.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::gated::{fingerprint, finish, gated, running, signal, starts};
use crate::kueue::{Kueue, queued};
use crate::support::{Manifest, Test, wait_for, wait_until};
use crate::third_party;

/// Every field that says what runs, with values that the API server might not store as they were written.
const EVERYTHING: &str = "
args: [a]
env: [{name: A, value: a}]
envFrom: [{configMapRef: {name: absent, optional: true}}]
resources: {requests: {cpu: 0.5, memory: 64Mi}}
workingDir: /tmp
volumeClaimTemplates: []
replicas: 1
accelerator: {type: gpu, count: 1}
launcher: {type: PerDevice}
hyperparameters: {lr: 1.0e-5, steps: 1000000, unset: null, opt: {betas: [0.9, 0.99], unset: null}}
derivedHyperparameters: [{name: twice, expression: steps * 2}]
hyperparameterFormat: {style: Equals}
podTemplate: {metadata: {labels: {a: a}}, spec: {nodeSelector: null, terminationGracePeriodSeconds: 20}}
scheduling: {gang: None}";

/// Longer than the operator takes between two polls of a gang.
const IDLE: Duration = Duration::from_secs(4);

fn try_edit(test: &Test, manifest: &Manifest) -> Result<String, String> {
    test.try_kubectl(&["apply", "--dry-run=server", "-f", "-"], &manifest.to_string())
}

#[test]
fn an_edit_to_what_runs_is_refused_once_a_rank_has_started() {
    let test = Test::start();
    let manifest = gated(&test, "frozen", EVERYTHING);
    let job = test.submit(manifest.clone());
    running(&test, &job, 1);

    let edits = [
        ("image", "", json!("other")),
        ("command", "/1", json!("other")),
        ("args", "/0", json!("b")),
        ("env", "/0/value", json!("b")),
        ("envFrom", "/0/configMapRef/name", json!("other")),
        ("resources", "/requests/cpu", json!(0.25)),
        ("resources", "/requests/memory", json!("65Mi")),
        ("resources", "/requests/memory", Value::Null),
        ("workingDir", "", Value::Null),
        ("code", "", json!({"sha256": "f".repeat(64), "secrets": ["other"]})),
        ("setup", "", json!(["true"])),
        ("volumes", "/0/hostPath/path", json!("/other")),
        ("volumeMounts", "/0/readOnly", json!(true)),
        ("volumeClaimTemplates", "", json!([{"metadata": {"name": "data"}, "spec": {}}])),
        ("replicas", "", json!(2)),
        ("accelerator", "/count", json!(2)),
        ("launcher", "/type", json!("PerPod")),
        ("hyperparameters", "/lr", json!(2.0e-5)),
        ("hyperparameters", "/lr", Value::Null),
        ("hyperparameters", "/unset", json!(1)),
        ("hyperparameters", "/opt/betas/1", json!(0.999)),
        ("derivedHyperparameters", "/0/expression", json!("steps")),
        ("hyperparameterFormat", "/style", json!("Hydra")),
        ("podTemplate", "/metadata/labels/a", json!("b")),
        ("podTemplate", "/spec/terminationGracePeriodSeconds", json!(21)),
        ("podTemplate", "/spec/nodeSelector", json!({"a": "a"})),
        ("scheduling", "/gang", json!("KAI")),
        ("successPolicy", "", json!("RankZero")),
    ];
    for (field, within, value) in &edits {
        let mut edited = manifest.clone();
        *edited.0["spec"][field].pointer_mut(within).unwrap() = value.clone();
        let refusal = try_edit(&test, &edited).expect_err(&format!("{field}{within}"));
        assert!(refusal.contains(&format!("spec.{field}:")) && refusal.contains("to Rerun"), "{refusal}");
    }

    let editable = "
failurePolicy: {maxRestarts: 9}
elastic: {minReplicas: 1}
suspend: false
checkpoints: {auto: false}
metrics: {totalSteps: 9}
logs: {rankPrefix: false}
activeDeadlineSeconds: 9000
podTTLSecondsAfterFinished: 9000
ttlSecondsAfterFinished: 9000
updatePolicy: Reject";
    let before = fingerprint(&test, &job);
    test.apply(manifest.clone().with(editable));
    job.wait("the edit", |status| status["observedGeneration"] == 2);
    assert_eq!(fingerprint(&test, &job), before);

    let crd = muster::api::crd();
    let spec = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
    for field in spec["properties"].as_object().unwrap().keys() {
        let tried = edits.iter().any(|edit| edit.0 == field) || editable.contains(&format!("\n{field}:"));
        assert!(tried, "no edit of {field} was tried");
    }

    finish(&test, &job);
    job.succeeds();
    assert!(try_edit(&test, &manifest.with("args: [b]")).unwrap_err().contains("to Rerun"));
}

#[test]
fn an_edit_starts_a_new_run_before_a_start_after_a_failure_or_with_rerun() {
    let test = Test::start();
    let version = |number: u32| {
        gated(
            &test,
            "edited",
            &format!("{{hyperparameters: {{v: {number}}}, failurePolicy: {{maxRestarts: 0}}}}"),
        )
    };
    let job = test.submit(version(1).with("podTemplate: {spec: {nodeSelector: {no-such: node}}}"));
    wait_until("a pod", || !job.pods().is_empty());

    test.apply(version(2));
    assert_eq!(running(&test, &job, 1)["run"], 2);
    signal(&test, &job, "exit.0", "1");
    job.reaches("Failed");

    test.apply(version(3));
    assert_eq!(running(&test, &job, 2)["run"], 3);

    test.apply(version(4).with("updatePolicy: Rerun"));
    let status = running(&test, &job, 3);
    assert_eq!((&status["run"], &status["restarts"]), (&json!(4), &json!(0)));
    wait_until("one gang", || job.pods().len() == 1);
}

fn never_drifts(mode: &str) {
    let test = Test::start();
    third_party::install(&test);
    let manifests = [
        queued(gated(&test, "queued", EVERYTHING)),
        gated(&test, "running", EVERYTHING),
        gated(&test, "finished", EVERYTHING).with("updatePolicy: Rerun"),
    ];
    let all = json!({"apiVersion": "v1", "kind": "List", "items": manifests.map(|manifest| manifest.0)});
    let kubectl = |verb: &str| test.try_kubectl(&[verb, mode, "-f", "-"], &all.to_string());
    kubectl("apply").unwrap();
    let jobs = ["queued", "running", "finished"].map(|name| test.job(name));
    Kueue(&test, "queued").workload();
    running(&test, &jobs[1], 1);
    finish(&test, &jobs[2]);
    jobs[2].succeeds();
    let state = || (jobs.each_ref().map(|job| job.object()), test.operator_writes());
    let settled = wait_for("the operator to fall silent", || {
        let before = state();
        sleep(IDLE);
        (state() == before).then_some(before)
    });

    assert_eq!(kubectl("diff"), Ok(String::new()));
    kubectl("apply").unwrap();
    sleep(IDLE);

    assert_eq!(state(), settled);
    assert!(settled.0.iter().all(|job| job["metadata"]["generation"] == 1 && job["status"]["run"] == 1));
}

#[test]
fn client_side_apply_never_drifts() {
    never_drifts("--server-side=false");
}

#[test]
fn server_side_apply_never_drifts() {
    never_drifts("--server-side=true");
}

#[test]
fn server_side_apply_can_remove_a_label_after_the_operator_has_written_status() {
    let test = Test::start();
    let plain = Manifest::new("labelled", "{command: ['true'], suspend: true}");
    let mut labelled = plain.clone();
    labelled.0["metadata"]["labels"] = json!({"team": "a"});
    labelled.0["metadata"]["annotations"] = json!({"note": "a"});
    let apply =
        |manifest: Manifest| test.try_kubectl(&["apply", "--server-side", "-f", "-"], &manifest.to_string());
    apply(labelled).unwrap();
    test.job("labelled").reaches("Suspended");

    apply(plain).unwrap();

    let metadata = &test.job("labelled").object()["metadata"];
    assert!(metadata["labels"].is_null() && metadata["annotations"].is_null(), "{metadata}");
}

/// Client-side apply drops a null and other writers keep it, which the API server takes for an edit.
#[test]
fn a_null_that_comes_or_goes_starts_no_run() {
    let test = Test::start();
    let manifest = gated(&test, "nulls", EVERYTHING).with("updatePolicy: Rerun");
    test.try_kubectl(&["create", "-f", "-"], &manifest.to_string()).unwrap();
    let job = test.job("nulls");
    running(&test, &job, 1);
    let before = fingerprint(&test, &job);

    test.apply(manifest);

    job.wait("the edit", |status| status["observedGeneration"] == 2);
    assert_eq!(fingerprint(&test, &job), before);
}

/// As after an upgrade of a library that spells some number differently.
#[test]
fn a_stored_hash_that_differs_with_no_edit_starts_no_run() {
    let test = Test::start();
    let jobs = ["finished", "running"].map(|name| test.submit(gated(&test, name, "{}")));
    finish(&test, &jobs[0]);
    jobs[0].succeeds();
    running(&test, &jobs[1], 1);
    for job in jobs {
        let (before, stored) = (fingerprint(&test, &job), job.status());

        let patch = "--patch=status: {specHash: other}";
        test.kubectl(&["patch", "tj", &job.name, "--subresource=status", "--type=merge", patch]);

        let status = job.wait("the true hash", |status| status["specHash"] == stored["specHash"]);
        assert_eq!((fingerprint(&test, &job), &status["phase"]), (before, &stored["phase"]));
    }
}

#[test]
fn a_job_whose_pods_have_expired_runs_once_however_often_it_is_applied() {
    let test = Test::start();
    let manifest = gated(&test, "once", "podTTLSecondsAfterFinished: 1");
    let job = test.submit(manifest.clone());
    finish(&test, &job);
    job.succeeds();
    wait_until("the pods to go", || {
        test.apply(&manifest);
        job.pods().is_empty()
    });

    test.apply(&manifest);
    // An edit that the operator has seen proves that it has looked at the job since.
    test.apply(manifest.with("podTTLSecondsAfterFinished: 2"));
    let status = job.wait("the edit", |status| status["observedGeneration"] == 2);

    assert_eq!((&status["phase"], &status["run"]), (&json!("Succeeded"), &json!(1)));
    assert_eq!((starts(&test, &job), job.pods().len()), (1, 0));
}
