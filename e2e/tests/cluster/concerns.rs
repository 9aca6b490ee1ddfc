//! Concerns on their way to the user, and the verdicts that need an operator.

use serde_json::{Value, json};

use crate::release::{leader, metric};
use crate::support::command_line::{muster, start_muster};
use crate::support::{Job, Manifest, Test, items, text, wait_until};

fn condition<'a>(status: &'a Value, kind: &str) -> &'a Value {
    items(&status["conditions"]).iter().find(|condition| condition["type"] == kind).unwrap()
}

#[track_caller]
fn has_concern(job: &Job, kind: &str) -> Value {
    job.wait(kind, |status| items(&status["concerns"]).iter().any(|concern| concern["type"] == kind))
}

#[test]
fn a_concern_reaches_everyone_and_stays_after_the_end() {
    let test = Test::start();
    let script = "for step in 1 2 3 4; do echo step $step loss nan; done; await go";
    let job = test.submit(test.scripted("job", script, "{}"));
    let follower = start_muster(&test, "logs -f job");

    let status = has_concern(&job, "Diverged");
    let health =
        ["Healthy", "Ready"].map(|kind| condition(&status, kind)).map(|it| [&it["status"], &it["reason"]]);
    assert_eq!(json!(health), json!([["False", "Diverged"], ["True", "Running"]]));
    wait_until("its Event", || job.events().iter().any(|event| event["reason"] == "Diverged"));
    wait_until("the gauge", || metric(&leader(), r#"muster_concerns{type="Diverged"}"#) >= Some(1.0));
    follower.prints("Diverged: the loss became NaN or infinite at step 1. Lower");
    muster(&test, "list", 0).says("Running (Diverged)");
    muster(&test, "status job", 0).says("Concerns\n  Diverged: ");

    test.write("go", "");
    job.succeeds();
    muster(&test, "wait job", 0).says("job: Diverged: ");
}

#[test]
fn an_import_error_starts_once_and_avoids_no_node() {
    let test = Test::start();
    let spec = "{command: [python, -c, 'import no_such_module'], replicas: 2, launcher: {type: PerDevice}}";
    let status =
        test.submit(Manifest::new("job", spec).environment("torch").across_nodes()).reaches("Failed");
    let found = json!([status["progress"]["starts"], status["concerns"][0]["type"], status["avoidedNodes"]]);
    assert_eq!(found, json!([1, "ProgramError", null]), "{status}");
    assert!(text(&status["message"]).ends_with("No module named 'no_such_module'"), "{status}");
}

#[test]
fn running_out_of_device_memory_at_one_step_starts_twice_and_avoids_no_node() {
    let test = Test::start();
    let script = "echo step 7 loss 0.5; [ $RANK = 0 ] && await never; echo 'RuntimeError: CUDA out of memory.'; exit 1";
    let status = test.submit(test.scripted("job", script, "{replicas: 2}").across_nodes()).reaches("Failed");
    let found =
        json!([status["progress"]["starts"], status["failures"][1]["concern"], status["avoidedNodes"]]);
    assert_eq!(found, json!([2, "ProgramError", null]), "{status}");
}

/// Replica 1 writes this line and exits for as long as it is on its first node. Gives the job's account.
#[track_caller]
fn moves_off_its_node(line: &str) -> (Vec<String>, u64, u64) {
    let test = Test::start();
    let script = format!(
        r#"if [ $RANK = 1 ]; then
             [ -e /shared/bad ] || echo $NODE >/shared/bad
             [ $NODE = $(cat /shared/bad) ] && echo "{line}" && exit 1
           fi
           [ $MUSTER_RESTARTS = 0 ] && sleep 5; exit 0"#
    );
    let spec = "{replicas: 2, env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]}";
    let job = test.submit(test.scripted("job", &script, spec));
    let status = job.reaches("Succeeded");
    let bad = std::fs::read_to_string(test.folder.join("bad")).unwrap();
    assert_eq!(
        json!([status["avoidedNodes"], status["failures"][0]["remedy"]]),
        json!([[bad.trim()], "ReplacePod"])
    );
    job.account()
}

#[test]
fn an_import_error_on_one_node_moves_that_pod() {
    let account = moves_off_its_node("ModuleNotFoundError: No module named 'apex'");
    assert_eq!(account, (vec!["Error 1 charged".into()], 1, 0));
}

#[test]
fn a_broken_device_moves_its_pod_for_free() {
    let account = moves_off_its_node("RuntimeError: CUDA error: uncorrectable ECC error encountered");
    assert_eq!(account, (vec!["Error 1 free".into()], 0, 1));
}

#[test]
fn a_full_volume_is_named() {
    let test = Test::start();
    let spec = "{failurePolicy: {maxRestarts: 0}, volumes: [{name: small, emptyDir: {medium: Memory, sizeLimit: 1Mi}}],
        command: [sh, -c, 'sleep 1; head -c 9000000 /dev/zero >/ckpt/model 2>&-'], volumeMounts: [{name: small, mountPath: /ckpt}]}";
    let status = has_concern(&test.submit(Manifest::new("job", spec)), "DiskFull");
    assert!(text(&status["message"]).ends_with("the volume at /ckpt has no room"), "{status}");
}

#[test]
fn a_rule_suspends_an_idle_job_until_it_is_resumed() {
    let test = Test::start();
    let spec = "{accelerator: {type: GPU, count: 1}, failurePolicy: {rules: [{when: Idle, afterSeconds: 6, action: Suspend}]}}";
    let job = test.submit(test.scripted("job", "[ $MUSTER_RESTARTS = 0 ] && sleep 99999; exit 0", spec));
    let status = job.reaches("Suspended");
    assert_eq!(
        json!([status["concerns"][0]["type"], job.object()["spec"]["suspend"]]),
        json!(["Idle", null])
    );
    job.lets_go();
    muster(&test, "resume job", 0).says("job resumed");
    job.wait("its success", |status| status["phase"] == "Succeeded");
    assert_eq!(job.account(), (vec!["Idle null free".into()], 0, 0));
}

#[test]
fn a_job_that_starts_over_in_new_pods_says_so() {
    let test = Test::start();
    let script =
        "for step in $(seq 91); do echo step $step/100 loss 0.5; done; exit $((MUSTER_RESTARTS == 0))";
    let job = test.submit(test.scripted("job", script, "{failurePolicy: {restartStrategy: Recreate}}"));
    job.reaches("Succeeded");
    assert!(text(&has_concern(&job, "StartedOver")["concerns"][0]["message"]).contains("from step 91 back"));
}

#[test]
fn a_missing_image_is_reported_and_then_fails_the_job_once() {
    let test = Test::start();
    let spec =
        "{command: ['true'], podTemplate: {spec: {containers: [{name: trainer, imagePullPolicy: Never}]}}}";
    let job = test.submit(Manifest::new("job", spec).image("e2e/absent:1"));
    assert_eq!(has_concern(&job, "ImageMissing")["phase"], "Starting");
    job.patch("spec: {failurePolicy: {startTimeoutSeconds: 1}}");
    assert_eq!(job.reaches("Failed")["attempt"], 1);
    assert_eq!(job.account(), (vec!["ImageMissing 0 charged".into()], 0, 0));
}
