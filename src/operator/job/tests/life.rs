//! A job's life on a healthy API server.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_job_runs_rests_succeeds_and_is_cleaned_up() {
    let cluster = Cluster::start();
    cluster.submit("a", json!({"spec": {"replicas": 2, "ttlSecondsAfterFinished": 100}}));
    let pods = cluster.runs("a", 2).await;
    assert_eq!([cluster.names("services").len(), cluster.names("secrets").len()], [2, 1]);

    pass(20).await;
    let writes = cluster.count(Call::is_write);
    pass(3600).await;
    assert_eq!(cluster.count(Call::is_write), writes, "it wrote at rest");

    pods.iter().for_each(|pod| cluster.exit(pod, 0));
    cluster.reaches("a", "Succeeded").await;
    pass(20).await;
    assert_eq!(cluster.names("services").len(), 1, "only the leader's Service is released");
    assert_eq!(cluster.count(|call| call.is("create", "events") && call.body["reason"] == "Succeeded"), 1);
    assert!(
        cluster.count(|call| call.is("patch", JOBS)) <= 7,
        "the status is written more often than it was"
    );
    assert_eq!(cluster.pods("a"), pods);
    cluster.until("its deletion", || cluster.names(JOBS).is_empty()).await;
}

#[tokio::test(start_paused = true)]
async fn making_the_pods_costs_one_write_of_the_status_and_a_deleted_one_is_still_a_loss() {
    let cluster = Cluster::start();
    cluster.submit("a", json!({"spec": {"replicas": 2}}));
    pass(3600).await;
    assert_eq!((cluster.pods("a").len(), cluster.count(|call| call.is("patch", JOBS))), (2, 1));

    cluster.delete_pod(&cluster.pods("a")[1], Some(0));
    cluster.until("a second attempt", || cluster.status("a")["attempt"] == 2).await;
    assert_eq!(cluster.status("a")["failures"][0]["reason"], "Deleted");
}

#[tokio::test(start_paused = true)]
async fn a_queued_job_has_pods_only_once_it_is_admitted() {
    let cluster = Cluster::start();
    cluster.submit("a", json!({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}}));
    cluster.reaches("a", "Queued").await;
    pass(60).await;
    assert!(cluster.pods("a").is_empty());

    let workload = cluster.names("workloads").remove(0);
    let admitted =
        json!({"admission": {"clusterQueue": "c"}, "conditions": [{"type": "Admitted", "status": "True"}]});
    cluster.patch("workloads", &workload, json!({"status": admitted}));
    cluster.exit(&cluster.runs("a", 1).await[0], 0);
    let finished =
        || cluster.server.state().get("workloads", &workload)["status"].to_string().contains("Finished");
    cluster.until("the quota given back", finished).await;
}

#[tokio::test(start_paused = true)]
async fn what_happened_while_the_watches_had_expired_is_caught_up_on() {
    let cluster = Cluster::start();
    cluster.submit("lost", json!({}));
    let pods = cluster.runs("lost", 1).await;

    cluster.server.state().expire_watches();
    cluster.delete_pod(&pods[0], Some(0));
    cluster.submit("new", json!({}));

    cluster.runs("new", 1).await;
    cluster.until("a second attempt", || cluster.status("lost")["attempt"] == 2).await;
}

#[tokio::test(start_paused = true)]
async fn a_trial_that_its_sweep_has_stopped_says_so() {
    let cluster = Cluster::start();
    let annotations = json!({crate::api::STOPPED_ANNOTATION: "true"});
    cluster.submit("a", json!({"metadata": {"annotations": annotations}, "spec": {"suspend": true}}));
    cluster.reaches("a", "Suspended").await;
    assert!(cluster.status("a")["message"].as_str().unwrap().starts_with("Stopped early by its sweep"));
}
