//! Resizes and spares. No agent answers here, so the operator goes by the pods alone.

use std::sync::Mutex;

use super::*;
use crate::protocol::{Cause, Failure, Report};

impl Cluster {
    fn spares(&self) -> Vec<String> {
        self.pods("a")
            .into_iter()
            .filter(|pod| !self.label(pod, "spare").is_null() && !self.is_deleted(pod))
            .collect()
    }

    fn label(&self, pod: &str, name: &str) -> Value {
        self.server.state().get("pods", pod)["metadata"]["labels"][format!("muster.dev/{name}")].take()
    }

    /// Gives a pod a node, and has its startup probe pass or not.
    fn bring_up(&self, pod: &str, started: bool) {
        let trainer = json!({"name": "trainer", "started": started, "state": {"running": {}}});
        let scheduled =
            json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": in_seconds(0)});
        let status = json!({"phase": "Running", "conditions": [scheduled], "containerStatuses": [trainer]});
        self.patch("pods", pod, json!({"spec": {"nodeName": pod}, "status": status}));
    }

    /// Starts a job of two replicas, and then asks for these sizes. Returns the spares that it gets.
    async fn wants(&self, spec: Value, spares: usize) -> Vec<String> {
        self.submit("a", json!({"spec": {"replicas": 2}}));
        self.runs("a", 2).await;
        self.patch(JOBS, "a", json!({"spec": spec}));
        self.until("the spares", || self.spares().len() == spares).await;
        self.spares()
    }

    fn size(&self) -> Value {
        self.status("a")["replicas"].take()
    }

    fn message_has(&self, words: &str) -> bool {
        self.status("a")["message"].as_str().is_some_and(|message| message.contains(words))
    }
}

#[tokio::test(start_paused = true)]
async fn a_gang_grows_once_when_it_has_run_for_long_enough_and_its_new_pods_are_ready() {
    let cluster = Cluster::start();
    let spares = cluster
        .wants(json!({"elastic": {"minReplicas": 2, "maxReplicas": 5, "growAfterSeconds": 100}}), 3)
        .await;
    cluster.bring_up(&spares[0], true);
    pass(90).await;
    assert_eq!(cluster.size(), 2, "it has not run for long enough");

    cluster.bring_up(&spares[1], true);
    cluster.bring_up(&spares[2], false);
    pass(20).await;
    assert_eq!(cluster.size(), 2, "more room has only just come");
    pass(30).await;
    assert_eq!((cluster.size(), cluster.status("a")["phase"].take()), (json!(4), json!("Running")));

    cluster.bring_up(&spares[2], true);
    pass(60).await;
    assert_eq!(cluster.size(), 4, "it has only just grown");
    pass(60).await;
    let status = cluster.status("a");
    assert_eq!(
        json!([status["ready"], status["progress"]["seating"]["number"], status["disruptions"]]),
        json!(["5/5", 2, 0])
    );
    let writes = cluster.count(Call::is_write);
    pass(700).await;
    assert_eq!(cluster.count(Call::is_write), writes);
}

#[tokio::test(start_paused = true)]
async fn a_size_at_which_the_job_does_not_plan_is_passed_over() {
    let cluster = Cluster::start();
    let derived = json!([{"name": "x", "expression": "6 // (replicas - 3)"}]);
    let elastic = json!({"minReplicas": 2, "shrinkAfterSeconds": 5});
    cluster
        .submit("a", json!({"spec": {"replicas": 4, "elastic": elastic, "derivedHyperparameters": derived}}));
    cluster.until("the pods", || cluster.pods("a").len() == 4).await;
    let pods = cluster.pods("a");
    pods[1..].iter().for_each(|pod| cluster.bring_up(pod, false));

    cluster.until("the shrink", || cluster.is_deleted(&pods[3])).await;
    assert_eq!(
        json!([cluster.size(), cluster.label(&pods[1], "replica"), cluster.label(&pods[2], "replica")]),
        json!([2, "1", "0"])
    );
}

#[tokio::test(start_paused = true)]
async fn a_job_starts_at_the_size_that_a_resource_quota_allows() {
    let cluster = Cluster::start();
    let mut left = 3;
    cluster.server.inject(move |call| {
        left -= i32::from(call.is("create", "pods"));
        (call.is("create", "pods") && left < 0).then_some(Fault::Refuse(403, "exceeded quota"))
    });
    cluster.submit("a", json!({"spec": {"replicas": 8, "elastic": {"minReplicas": 2}}}));
    cluster.until("the shrink", || cluster.size() == 3).await;
    cluster.runs("a", 3).await;
    cluster
        .until("the reason", || {
            cluster.message_has("with 3 of 8 replicas") && cluster.message_has("exceeded quota")
        })
        .await;
    assert_eq!(cluster.status("a")["attempt"], 1);
}

#[tokio::test(start_paused = true)]
async fn a_spare_that_fails_is_made_again_after_a_while_and_costs_the_job_nothing() {
    let cluster = Cluster::start();
    let first = cluster.wants(json!({"failurePolicy": {"spares": 1}}), 1).await;
    cluster.exit(&first[0], 1);
    pass(20).await;
    assert!(
        cluster.spares().is_empty() && cluster.message_has("a spare is missing: pod a-spare0"),
        "{}",
        cluster.status("a")
    );

    cluster.until("the next", || cluster.spares().len() == 1).await;
    cluster.bring_up(&cluster.spares()[0], true);
    cluster
        .until("it to count", || cluster.status("a")["spares"] == "1/1" && cluster.message_has("All ranks"))
        .await;
    cluster.patch(JOBS, "a", json!({"spec": {"failurePolicy": {"spares": 0}}}));
    cluster.until("it to go", || cluster.spares().is_empty()).await;
    let status = cluster.status("a");
    assert_eq!(json!([status["ready"], status["attempt"], status["failures"]]), json!(["2/2", 1, null]));
}

#[tokio::test(start_paused = true)]
async fn a_spare_that_became_a_replica_gets_its_labels_back_from_a_new_operator() {
    let mut cluster = Cluster::start();
    let spare = &cluster.wants(json!({"failurePolicy": {"spares": 1}}), 1).await[0];
    cluster.bring_up(spare, true);
    cluster.delete_pod(&cluster.pods("a")[1], None);
    cluster.until("its place", || cluster.label(spare, "replica") == "1").await;
    cluster.reaches("a", "Running").await;
    let labels = || cluster.server.state().get("pods", spare)["metadata"]["labels"].take();
    let before = labels();

    cluster.stop_operator();
    cluster.patch("pods", spare, json!({"metadata": {"labels": null}}));
    cluster.restart_operator();
    pass(30).await;
    assert_eq!(cluster.server.state().get("pods", spare)["metadata"]["labels"], before);
    assert_eq!(cluster.status("a")["disruptions"], 1);
}

#[tokio::test(start_paused = true)]
async fn after_an_upgrade_only_a_resize_that_the_user_needs_makes_all_new_pods() {
    let site = Arc::new(Mutex::new(Site::default()));
    let current = site.clone();
    let cluster =
        Cluster::planning_with(Arc::new(move |job, run, size| job.plan(run, size, &current.lock().unwrap())));
    cluster.wants(json!({}), 0).await;
    site.lock().unwrap().agent.image = "muster:next".into();

    cluster.patch(JOBS, "a", json!({"spec": {"elastic": {"minReplicas": 2, "maxReplicas": 3}}}));
    pass(100).await;
    assert!(
        cluster.message_has("`muster restart`") && cluster.pods("a").len() == 2,
        "{}",
        cluster.status("a")
    );
    cluster.patch(JOBS, "a", json!({"spec": {"elastic": {"minReplicas": 3}}}));
    let first = cluster.pods("a");
    cluster.until("the old pods to stop", || first.iter().all(|pod| cluster.is_deleted(pod))).await;
    first.iter().for_each(|pod| cluster.delete_pod(pod, Some(0)));
    cluster.until("new pods", || cluster.pods("a").len() == 3).await;
    let status = cluster.status("a");
    assert_eq!(json!([status["replicas"], status["attempt"], status["restarts"]]), json!([3, 2, 0]));
}

#[tokio::test(start_paused = true)]
async fn a_pod_group_asks_for_the_least_size_and_follows_a_resize() {
    let cluster = Cluster::start();
    let spec = json!({"replicas": 4, "elastic": {"minReplicas": 3}, "accelerator": {"type": "GPU"}, "scheduling": {"gang": "Volcano"}});
    cluster.submit("a", json!({"spec": spec}));
    cluster.runs("a", 4).await;
    let asks = || {
        let group = cluster.server.state().list("podgroups").next().unwrap()["spec"].clone();
        json!([group["minMember"], group["minResources"]["nvidia.com/gpu"]])
    };
    assert_eq!(asks(), json!([3, "3"]));
    cluster.patch(JOBS, "a", json!({"spec": {"elastic": {"minReplicas": null, "maxReplicas": 2}}}));
    cluster.until("the smaller group", || asks() == json!([2, "2"])).await;
}

#[tokio::test(start_paused = true)]
async fn a_gang_that_its_scheduler_has_no_room_for_asks_again_when_its_least_size_is_lowered() {
    let cluster = Cluster::start();
    cluster.submit("a", json!({"spec": {"replicas": 4, "scheduling": {"gang": "Volcano"}}}));
    cluster.until("the pods", || cluster.pods("a").len() == 4).await;
    let first = cluster.pods("a");
    cluster.patch(JOBS, "a", json!({"spec": {"elastic": {"minReplicas": 2}}}));
    cluster.until("a new attempt", || cluster.status("a")["attempt"] == 2).await;
    pass(1).await;
    first.iter().filter(|pod| cluster.is_deleted(pod)).for_each(|pod| cluster.delete_pod(pod, Some(0)));
    pass(100).await;
    let least = cluster.server.state().list("podgroups").next().unwrap()["spec"]["minMember"].clone();
    assert_eq!(json!([least, cluster.status("a")["attempt"], cluster.pods("a").len()]), json!([2, 2, 4]));
}

#[tokio::test(start_paused = true)]
async fn a_spare_whose_setup_fails_without_a_word_is_said_to_have_done_that() {
    let cluster = Cluster::start();
    let spare = &cluster.wants(json!({"failurePolicy": {"spares": 1}}), 1).await[0];
    let ending = Failure { cause: Cause::Setup, exit_code: Some(7), ..Failure::default() };
    let message = Report { ending: Some(ending), ..Report::default() }.encode(&Default::default());
    let trainer = json!({"name": "trainer", "state": {"terminated": {"exitCode": 1, "message": message}}});
    cluster.patch("pods", spare, json!({"status": {"phase": "Failed", "containerStatuses": [trainer]}}));
    cluster.until("the reason", || cluster.message_has("failed its setup with code 7")).await;
}

#[tokio::test(start_paused = true)]
async fn a_gang_that_is_smaller_than_its_new_least_size_says_so() {
    let cluster = Cluster::start();
    cluster.wants(json!({"elastic": {"minReplicas": 3, "maxReplicas": 4}}), 2).await;
    cluster
        .until("the reason", || cluster.message_has("with 2 of 4 replicas, which is below minReplicas (3)"))
        .await;
}
