//! What the operator writes to replace one pod.

use std::sync::Mutex;

use super::*;

fn others(cluster: &Cluster, before: &[String]) -> Vec<String> {
    cluster.pods("a").into_iter().filter(|pod| !before.contains(pod)).collect()
}

#[tokio::test(start_paused = true)]
async fn the_writes_for_one_replacement_do_not_grow_with_the_gang() {
    for replicas in [2, 150] {
        let cluster = Cluster::start();
        cluster.submit("a", json!({"spec": {"replicas": replicas}}));
        let first = cluster.runs("a", replicas).await;
        cluster.patch(JOBS, "a", json!({"metadata": {"labels": {"helm.sh/chart": "next"}}}));
        pass(20).await;
        let writes = cluster.count(Call::is_write);

        cluster.delete_pod(&first[1], None);
        cluster.until("the replacement", || others(&cluster, &first).len() == 1).await;
        cluster.exit(&first[1], 143);
        pass(2).await;
        let now = cluster.runs("a", replicas).await;
        pass(60).await;

        assert_eq!(first.iter().filter(|pod| now.contains(pod)).count(), replicas - 1);
        let writes = cluster.count(Call::is_write) - writes;
        assert!(writes <= 12, "{writes} writes for {replicas} replicas");
        let status = cluster.status("a");
        assert_eq!((&status["attempt"], &status["failures"][0]["remedy"]), (&json!(1), &json!("ReplacePod")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_nodes_pod_leaves_the_services_and_its_replacement_is_kept_off_that_node() {
    let cluster = Cluster::start();
    cluster.submit("a", json!({"spec": {"replicas": 2}}));
    let first = cluster.runs("a", 2).await;
    let unready = json!({"type": "Ready", "status": "False", "lastTransitionTime": in_seconds(0)});
    let conditions = json!([unready, {"type": "ContainersReady", "status": "True"}]);
    cluster.patch("pods", &first[0], json!({"status": {"conditions": conditions}}));
    cluster.until("the replacement", || others(&cluster, &first).len() == 1).await;
    pass(60).await;

    let [old, new] =
        [&first[0], &others(&cluster, &first)[0]].map(|pod| cluster.server.state().get("pods", pod));
    assert!(cluster.is_deleted(&first[0]) && old["metadata"]["labels"]["muster.dev/gang"].is_null(), "{old}");
    let affinity = &new["spec"]["affinity"];
    let barred = &affinity["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0];
    let selector = barred["labelSelector"]["matchLabels"].as_object().unwrap();
    assert!(selector.iter().all(|(label, value)| old["metadata"]["labels"][label] == *value), "{barred}");
    assert!(affinity["nodeAffinity"].to_string().contains(r#""values":["node"]"#), "{affinity}");
    assert_eq!(cluster.status("a")["avoidedNodes"], json!(["node"]));
}

#[tokio::test(start_paused = true)]
async fn once_the_site_renders_pods_otherwise_a_loss_makes_all_new_pods_and_counts_once() {
    let site = Arc::new(Mutex::new(Site::default()));
    let current = site.clone();
    let mut cluster =
        Cluster::planning_with(Arc::new(move |job, run, size| job.plan(run, size, &current.lock().unwrap())));
    cluster.submit("a", json!({"spec": {"replicas": 2}}));
    let first = cluster.runs("a", 2).await;
    site.lock().unwrap().agent.image = "muster:next".into();
    cluster.restart_operator();

    cluster.delete_pod(&first[0], None);
    cluster.until("the peer's deletion", || cluster.is_deleted(&first[1])).await;
    assert_eq!(cluster.pods("a"), first);
    first.iter().for_each(|pod| cluster.exit(pod, 143));
    cluster.runs("a", 2).await;

    let status = cluster.status("a");
    let outcome = json!([status["attempt"], status["disruptions"], status["failures"][0]["remedy"]]);
    assert_eq!(outcome, json!([2, 1, "NewPods"]));
}
