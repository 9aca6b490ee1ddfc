use serde_json::{Value, json};

use super::PodView;
use super::fixtures::{pod, view, waiting_pod};
use crate::api::{ATTEMPT_LABEL, INCARNATION_LABEL, PLACE_ANNOTATION};

const TWO: &str = "replicas: 2";

fn names(pods: &[PodView]) -> Vec<&str> {
    pods.iter().map(|pod| &*pod.name).collect()
}

/// A status of the first run, in which the operator has noted this.
fn status(phase: &str, attempt: u32, mut progress: Value) -> Value {
    progress["replicas"] = json!(2);
    json!({"phase": phase, "run": 1, "attempt": attempt, "specHash": "any", "progress": progress})
}

#[test]
fn a_replica_is_its_newest_pod_and_the_pods_of_another_job_are_left_out() {
    let replacement = pod(1, json!({"metadata": {"name": "new", "labels": {INCARNATION_LABEL: "1"}}}));
    let place = json!({"run": 1, "attempt": 1, "spare": 0}).to_string();
    let spare = pod(2, json!({"metadata": {"name": "spare", "annotations": {PLACE_ANNOTATION: place}}}));
    let mut foreign = pod(0, json!({"metadata": {"name": "foreign", "labels": {ATTEMPT_LABEL: "9"}}}));
    foreign["metadata"]["ownerReferences"][0]["uid"] = json!("another");
    let progress = json!({
        "stage": "Created",
        "seats": [{"replica": 1, "incarnation": 1, "made": true}],
        "spares": {"next": 1, "waiting": [0]},
    });
    let pods = [pod(0, json!({})), pod(1, json!({})), replacement, spare, foreign];

    let view = view(TWO, status("Restarting", 1, progress), pods);

    assert_eq!((names(&view.replicas), names(&view.leaving)), (vec!["demo-0", "new"], vec!["demo-1"]));
    assert_eq!(Vec::from_iter(view.spares.iter().map(|spare| &*spare.name)), ["spare"]);
    assert!(view.pods().all(|pod| !pod.is_superseded));
}

#[test]
fn the_last_attempts_pods_are_the_replicas_until_the_next_attempt_has_one() {
    let old = || [pod(0, json!({})), pod(1, json!({}))];
    let between = view(TWO, status("Restarting", 2, json!({"stage": "Waiting"})), old());
    assert_eq!((names(&between.replicas), between.size), (vec!["demo-0", "demo-1"], None));
    assert!(between.pods().all(|pod| pod.is_superseded));

    let new = pod(1, json!({"metadata": {"name": "new", "labels": {ATTEMPT_LABEL: "2"}}}));
    let next =
        view(TWO, status("Restarting", 2, json!({"stage": "Creating"})), old().into_iter().chain([new]));
    assert_eq!((names(&next.replicas), names(&next.leaving)), (vec!["new"], vec!["demo-0", "demo-1"]));
    assert_eq!(next.size, Some(2));
}

#[test]
fn the_advice_for_an_overdue_step_does_not_depend_on_the_message() {
    let next = |message: &str, is_overdue: bool| {
        let mut status = status("Running", 1, json!({"stage": "Created"}));
        status["concerns"] = if is_overdue { json!([{"type": "NoProgress"}]) } else { json!([]) };
        status["message"] = json!(message);
        view(TWO, status, []).next
    };
    assert!(next("Any words", true).starts_with("`muster stacks demo -n team`"));
    assert!(
        next("Running again after ValueError: the rent is overdue", false).starts_with("`muster logs -f")
    );
}

#[test]
fn the_advice_for_a_waiting_pod_fits_its_obstacle() {
    let unscheduled = |why: &str| {
        let mut pod = waiting_pod(0, "ContainerCreating", "");
        pod["spec"] = json!({});
        pod["status"]["conditions"] = json!([{"type": "PodScheduled", "status": "False", "message": why}]);
        pod
    };
    for (pod, advice) in [
        (unscheduled(r#"persistentvolumeclaim "data" not found"#), "kubectl get pvc -n team"),
        (unscheduled("0/2 nodes are available: 2 Insufficient cpu."), "kubectl describe nodes"),
        (waiting_pod(0, "ErrImagePull", "no such image"), "Check the image's name"),
        (waiting_pod(0, "CreateContainerConfigError", "no such key"), "kubectl describe pod demo-0 -n team"),
        (waiting_pod(0, "ContainerCreating", ""), "waits for its output"),
    ] {
        let next = view(TWO, status("Starting", 1, json!({"stage": "Created"})), [pod]).next;
        assert!(next.contains(advice), "{next}");
    }
}

#[test]
fn the_json_has_what_follows_from_the_operators_notes_and_not_the_notes() {
    let [start, restart] = ["1970-01-01T00:00:10Z", "1970-01-01T00:01:00Z"];
    let progress = json!({
        "stage": "Created", "starts": 3, "forgiven": 1,
        "ranSeconds": 30, "runningTime": restart, "activeSeconds": 5, "activeTime": start,
    });
    let mut status = status("Running", 1, progress);
    (status["restarts"], status["disruptions"]) = (json!(2), json!(4));

    let view = view(TWO, status, []);

    let json = json!(view);
    assert_eq!(json["restarts"], json!({"charged": 1, "max": 3, "givenBack": 1, "free": 4}));
    assert_eq!((&json["status"]["restarts"], json["status"].get("progress")), (&json!(2), None));
    assert_eq!((view.running_time.unwrap().seconds_at(100), view.active_time.seconds_at(100)), (70, 95));
}

#[test]
fn each_rank_gets_its_node_and_a_replica_that_did_not_answer_stands_as_one() {
    let ranks = json!([{"rank": 3, "replica": 1, "state": "Running"}, {"rank": 2, "replica": 1, "state": "Sleeping"}]);
    let frames = json!([{"function": "load", "file": "data.py", "line": 31}]);
    let stacks = json!({"groups": [{"ranks": ranks, "frames": frames}], "unanswered": [0]});

    let view = view(TWO, status("Running", 1, json!({"stage": "Created"})), [pod(1, json!({}))])
        .with_stacks(serde_json::from_value(stacks).unwrap());

    let expected = json!([
        {"replica": 0, "state": "Unknown", "node": null, "location": null},
        {"rank": 2, "replica": 1, "state": "Sleeping", "node": "node1", "location": "in load (data.py:31)"},
        {"rank": 3, "replica": 1, "state": "Running", "node": "node1", "location": "in load (data.py:31)"},
    ]);
    assert_eq!(json!(view.ranks), expected);
}
