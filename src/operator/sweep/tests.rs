//! The sweep controller against an API server in memory, on a paused clock. A test plays the job controller.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{Metrics, control};
use crate::operator::api::Api;
use crate::operator::fake::{ApiServer, Fault};

const JOBS: &str = "trainingjobs";
const SWEEPS: &str = "trainingsweeps";

fn start_operator(server: &ApiServer) -> JoinHandle<()> {
    tokio::spawn(control(Api::new(server.client()), &[None], Metrics::default()))
}

fn submit(server: &ApiServer) {
    let job = json!({"spec": {"image": "i", "command": ["python"]}});
    let spec = json!({"objective": {"metric": "loss"}, "parameters": {"lr": {"values": [1, 2, 3]}}, "parallelTrials": 2, "job": job});
    server.state().create(SWEEPS, json!({"metadata": {"name": "s"}, "spec": spec})).unwrap();
}

async fn settle() {
    tokio::time::sleep(Duration::from_secs(30)).await;
}

fn status(server: &ApiServer) -> Value {
    server.state().get(SWEEPS, "s")["status"].take()
}

/// The jobs that may run.
fn released(server: &ApiServer) -> Vec<Value> {
    let state = server.state();
    let jobs = state.list(JOBS).filter(|job| job["spec"]["suspend"].is_null() && job["status"].is_null());
    jobs.map(|job| job["metadata"]["name"].clone()).collect()
}

fn succeed(server: &ApiServer, job: &str, loss: &str) {
    let training = json!({"tracked": "loss", "metrics": {"loss": loss}});
    server
        .state()
        .patch(JOBS, job, &json!({"status": {"phase": "Succeeded", "training": training}}))
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_sweep_runs_its_trials_in_turn_keeps_their_results_and_then_writes_nothing() {
    let server = ApiServer::default();
    let operator = start_operator(&server);
    submit(&server);
    settle().await;
    assert_eq!(released(&server), ["s-1", "s-2"]);
    for (suspend, expected) in [(true, &[][..]), (false, &["s-1", "s-2"])] {
        server.state().patch(SWEEPS, "s", &json!({"spec": {"suspend": suspend}})).unwrap();
        settle().await;
        assert_eq!(released(&server), expected);
    }
    succeed(&server, "s-2", "0.5");
    settle().await;

    operator.abort();
    for job in ["s-1", "s-2"] {
        server.state().delete(JOBS, job, &Value::Null).unwrap();
    }
    succeed(&server, "s-3", "0.7");
    start_operator(&server);
    settle().await;

    let status = status(&server);
    assert_eq!([&status["phase"], &status["trials"][0]["state"]], ["Succeeded", "Lost"]);
    assert_eq!(status["best"], json!({"trial": "s-2", "value": "0.5", "parameters": {"lr": 2}}));
    let calls = server.state().calls.len();
    start_operator(&server);
    settle().await;
    assert!(server.state().calls[calls..].iter().all(|call| !call.is_write()));
}

#[tokio::test(start_paused = true)]
async fn a_sweep_waits_for_a_taken_name_a_quota_or_a_policy_and_says_so() {
    let server = ApiServer::default();
    server.state().create(JOBS, json!({"metadata": {"name": "s-1"}, "spec": {"suspend": true}})).unwrap();
    start_operator(&server);
    submit(&server);
    settle().await;
    assert!(
        status(&server)["message"].as_str().unwrap().ends_with("waiting for another job named s-1 to go")
    );

    server.state().delete(JOBS, "s-1", &Value::Null).unwrap();
    for (code, why) in [(403, "exceeded quota"), (422, "a policy denied it"), (400, "a webhook denied it")] {
        server.inject(move |call| call.is("create", JOBS).then_some(Fault::Refuse(code, why)));
        settle().await;
        assert!(status(&server)["message"].as_str().unwrap().ends_with(&format!("refused s-1: {why}")));
    }

    server.inject(|_| None);
    settle().await;
    assert_eq!(released(&server), ["s-1", "s-2"]);
    assert_eq!(status(&server)["message"], "0 of 3 trials have ended; 2 running");
}

#[tokio::test(start_paused = true)]
async fn a_sweep_that_has_failed_with_a_pending_trial_is_at_rest() {
    let server = ApiServer::default();
    server.state().create(JOBS, json!({"metadata": {"name": "s-2"}, "spec": {"suspend": true}})).unwrap();
    submit(&server);
    server.state().patch(SWEEPS, "s", &json!({"spec": {"maxFailedTrials": 0}})).unwrap();
    start_operator(&server);
    settle().await;
    server.state().patch(JOBS, "s-1", &json!({"status": {"phase": "Failed"}})).unwrap();
    settle().await;
    let status = status(&server);
    assert_eq!([&status["phase"], &status["pending"]], [&json!("Failed"), &json!(1)]);

    let reads = || server.state().calls.iter().filter(|call| call.is("get", SWEEPS)).count();
    let before = reads();
    tokio::time::sleep(Duration::from_secs(600)).await;
    assert_eq!(reads(), before);
}

#[tokio::test(start_paused = true)]
async fn a_trial_that_can_never_be_created_fails() {
    let server = ApiServer::default();
    server.inject(|call| call.is("create", JOBS).then_some(Fault::Refuse(400, "cannot be handled as a job")));
    start_operator(&server);
    submit(&server);
    settle().await;
    let status = status(&server);
    assert_eq!([&status["phase"], &status["failed"]], [&json!("Failed"), &json!(3)]);
    assert!(status["message"].as_str().unwrap().ends_with("refused s-3: cannot be handled as a job"));
}

#[tokio::test(start_paused = true)]
async fn a_trial_that_is_stopped_is_marked_so() {
    let server = ApiServer::default();
    submit(&server);
    server.state().patch(SWEEPS, "s", &json!({"spec": {"objective": {"target": 1}}})).unwrap();
    start_operator(&server);
    settle().await;
    succeed(&server, "s-2", "0.5");
    settle().await;
    let job = server.state().get(JOBS, "s-1");
    assert_eq!(job["metadata"]["annotations"], json!({"muster.dev/stopped": "true"}));
    assert_eq!(job["spec"]["suspend"], true);
}

#[tokio::test(start_paused = true)]
async fn the_controller_waits_quietly_for_its_crd() {
    let server = ApiServer::default();
    server.inject(|call| (call.resource == SWEEPS).then_some(Fault::Refuse(404, "NotFound")));
    let operator = start_operator(&server);
    settle().await;
    assert!(!operator.is_finished() && server.state().calls.len() < 5);

    server.inject(|_| None);
    submit(&server);
    settle().await;
    assert_eq!(released(&server), ["s-1", "s-2"]);
}
