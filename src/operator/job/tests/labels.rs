//! Pods whose labels are edited while their trainers run.

use super::*;

fn labels(cluster: &Cluster, pod: &str) -> Value {
    cluster.server.state().get("pods", pod)["metadata"]["labels"].take()
}

/// Each label removed, each with a wrong value, and all of them removed.
fn edits() -> Vec<Value> {
    let keys = ["job", "run", "attempt", "replica", "gang"].map(|key| format!("muster.dev/{key}"));
    let each = keys.iter().flat_map(|key| [json!({key: null}), json!({key: "7"}), json!({key: "x"})]);
    each.chain([Value::Null]).collect()
}

#[derive(Clone, Copy, Debug)]
enum Operator {
    Up,
    Down,
    WatchExpired,
}

#[tokio::test(start_paused = true)]
async fn edited_labels_are_put_back_and_nothing_restarts() {
    for (spec, replicas) in [(json!({"replicas": 3}), 3), (json!({"command": null}), 1)] {
        let mut cluster = Cluster::start();
        cluster.submit("a", json!({"spec": spec}));
        let pods = cluster.runs("a", replicas).await;
        pass(20).await;
        let (pod, status) = (&pods[replicas - 1], cluster.status("a"));
        let before = labels(&cluster, pod);
        for operator in [Operator::Up, Operator::Down, Operator::WatchExpired] {
            for edit in edits() {
                match operator {
                    Operator::Up => {}
                    Operator::Down => cluster.restart_operator(),
                    Operator::WatchExpired => cluster.server.state().expire_watches(),
                }
                cluster.patch("pods", pod, json!({"metadata": {"labels": edit}}));
                pass(60).await;
                let after = (labels(&cluster, pod), cluster.pods("a"), cluster.status("a"));
                assert_eq!(after, (before.clone(), pods.clone(), status.clone()), "{operator:?} {edit}");
            }
        }
        pods.iter().for_each(|pod| cluster.exit(pod, 0));
        cluster.reaches("a", "Succeeded").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_stopping_pod_that_loses_its_labels_still_holds_up_the_next_attempt() {
    for restart in [false, true] {
        let mut cluster = Cluster::start();
        cluster
            .submit("a", json!({"spec": {"podTemplate": {"spec": {"terminationGracePeriodSeconds": 200}}}}));
        let pods = cluster.runs("a", 1).await;
        cluster.patch(JOBS, "a", json!({"metadata": {"annotations": {"muster.dev/restart": "1"}}}));
        cluster.until("its deletion", || cluster.is_deleted(&pods[0])).await;
        if restart {
            cluster.restart_operator();
        }
        cluster.patch("pods", &pods[0], json!({"metadata": {"labels": null}}));

        pass(150).await;
        assert_eq!(cluster.pods("a"), pods, "restart: {restart}");
        cluster.exit(&pods[0], 143);
        cluster.runs("a", 1).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_of_the_run_before_that_lost_its_labels_unwatched_is_still_deleted() {
    let mut cluster = Cluster::start();
    cluster.submit("a", json!({"spec": {"updatePolicy": "Rerun"}}));
    let pods = cluster.runs("a", 1).await;
    cluster.server.inject(|call| call.is("delete", "pods").then_some(Fault::Refuse(500, "InternalError")));
    cluster.patch(JOBS, "a", json!({"spec": {"args": ["edited"]}}));
    cluster.until("the next run", || cluster.status("a")["run"] == 2).await;

    cluster.restart_operator();
    cluster.server.inject(|_| None);
    cluster.patch("pods", &pods[0], json!({"metadata": {"labels": null}}));

    cluster.until("its deletion", || cluster.is_deleted(&pods[0])).await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_another_owner_has_under_a_replicas_name_is_left_alone() {
    let mut cluster = Cluster::start();
    cluster.submit("a", json!({}));
    let pods = cluster.runs("a", 1).await;
    cluster.restart_operator();
    cluster.delete_pod(&pods[0], Some(0));
    cluster.server.state().create("pods", json!({"metadata": {"name": pods[0]}})).unwrap();

    cluster.until("a second attempt", || cluster.status("a")["attempt"] == 2).await;
    assert_eq!(labels(&cluster, &pods[0]), Value::Null);
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_a_pod_under_another_name_does_not_freeze_its_job() {
    let cluster = Cluster::start();
    cluster.submit("a", json!({}));
    let pods = cluster.runs("a", 1).await;
    let mut copy = cluster.server.state().get("pods", &pods[0]);
    copy["metadata"]["name"] = json!("debug");
    cluster.server.state().create("pods", copy).unwrap();
    pass(5).await;

    cluster.patch(JOBS, "a", json!({"spec": {"suspend": true}}));
    cluster.until("both deletions", || cluster.is_deleted(&pods[0]) && cluster.is_deleted("debug")).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_operator_does_not_look_for_pods_that_are_accounted_for() {
    let mut cluster = Cluster::start();
    cluster.submit("a", json!({"spec": {"replicas": 3}}));
    let pods = cluster.runs("a", 3).await;
    cluster.patch(JOBS, "a", json!({"spec": {"suspend": true}}));
    pass(5).await;
    pods.iter().for_each(|pod| cluster.exit(pod, 143));
    pass(60).await;

    let lookups = cluster.count(|call| call.is("get", "pods"));
    cluster.restart_operator();
    pass(60).await;
    assert_eq!(cluster.count(|call| call.is("get", "pods")), lookups);
}
