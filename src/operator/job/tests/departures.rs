//! Nodes that give notice that they are going.

use super::*;

const KARPENTER: &str = "karpenter.sh/disrupted";

impl Cluster {
    /// Runs a job with replica 1 on the node `spot`. Returns its pods.
    async fn runs_on_spot(&self) -> Vec<String> {
        self.add("nodes", json!({"metadata": {"name": "spot"}}));
        self.submit("a", json!({"spec": {"replicas": 2, "failurePolicy": {"maxRestarts": 0}}}));
        let pods = self.runs("a", 2).await;
        self.patch("pods", &pods[1], json!({"spec": {"nodeName": "spot"}}));
        pods
    }

    fn taint(&self, key: &str) {
        self.patch("nodes", "spot", json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}));
    }
}

#[tokio::test(start_paused = true)]
async fn each_notice_replaces_that_nodes_pod_free_and_a_cordon_does_not() {
    for taint in Site::default().departure_taints() {
        let cluster = Cluster::start();
        let pods = cluster.runs_on_spot().await;
        for other in ["node.kubernetes.io/unschedulable", "DeletionCandidateOfClusterAutoscaler"] {
            cluster.taint(other);
            pass(100).await;
        }
        assert_eq!(cluster.status("a")["phase"], "Running");

        cluster.taint(&taint);
        pass(1).await;
        assert_eq!([cluster.is_deleted(&pods[0]), cluster.is_deleted(&pods[1])], [false, true]);
        let status = cluster.status("a");
        let failure = &status["failures"][0];
        assert_eq!(
            [&failure["reason"], &failure["remedy"], &failure["node"]],
            ["NodeLeaving", "ReplacePod", "spot"]
        );
        assert_eq!(
            json!([status["restarts"], status["disruptions"], status["avoidedNodes"]]),
            json!([0, 1, null])
        );
        let saving = cluster.server.state().get("pods", &pods[1]);
        assert!(saving["metadata"]["labels"]["muster.dev/gang"].is_string(), "its name must still resolve");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_tolerates_the_taint_and_has_no_other_node_is_left_there() {
    let cluster = Cluster::start();
    let pods = cluster.runs_on_spot().await;
    cluster.taint(KARPENTER);
    let trainer = json!({"name": "trainer", "started": true, "state": {"running": {}}});
    let running = json!({"spec": {"nodeName": "spot"}, "status": {"containerStatuses": [trainer]}});
    for _ in 0..5 {
        pass(5).await;
        for pod in cluster.pods("a").iter().filter(|pod| **pod != pods[0]) {
            match cluster.is_deleted(pod) {
                true => cluster.exit(pod, 143),
                false => cluster.patch("pods", pod, running.clone()),
            }
        }
    }
    pass(700).await;
    let status = cluster.status("a");
    assert!(status["phase"] == "Running" && status["disruptions"].as_u64() <= Some(2), "{status}");
}

#[tokio::test(start_paused = true)]
async fn without_the_permission_jobs_run_and_a_notice_is_acted_on_once_it_is_granted() {
    let cluster = Cluster::start();
    cluster.server.inject(|call| (call.resource == "nodes").then_some(Fault::Refuse(403, "Forbidden")));
    let pods = cluster.runs_on_spot().await;
    cluster.taint(KARPENTER);
    pass(600).await;
    assert_eq!(cluster.status("a")["phase"], "Running");
    assert!(cluster.count(|call| call.resource == "nodes") <= 11);

    cluster.server.inject(|_| None);
    cluster.until("the pod to be stopped", || cluster.is_deleted(&pods[1])).await;
}

#[tokio::test(start_paused = true)]
async fn a_taint_from_before_an_upgrade_restarts_no_job() {
    let mut cluster = Cluster::start();
    let pods = cluster.runs_on_spot().await;
    cluster.stop_operator();
    cluster.taint(KARPENTER);
    let earlier = json!({"metadata": {"annotations": {"muster.dev/agent-image": "muster:0.2.0"}}});
    pods.iter().for_each(|pod| cluster.patch("pods", pod, earlier.clone()));
    cluster.restart_operator();
    pass(600).await;
    assert!(cluster.status("a")["phase"] == "Running" && !cluster.is_deleted(&pods[1]));
}
