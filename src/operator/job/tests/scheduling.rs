//! What Kueue, the gang schedulers and the nodes are asked for, and what their answers cost a job.

use super::*;

const QUEUE: &str = "kueue.x-k8s.io/queue-name";

impl Cluster {
    /// Waits until there is just one object of this resource.
    async fn only(&self, resource: &str) -> Value {
        self.until(resource, || self.names(resource).len() == 1).await;
        self.server.state().list(resource).next().unwrap().clone()
    }

    async fn set_admission(&self, condition: &str) {
        let conditions = json!([{"type": condition, "status": "True"}]);
        let status = json!({"admission": {"clusterQueue": "c"}, "conditions": conditions});
        let workload = self.only("workloads").await;
        self.patch("workloads", workload["metadata"]["name"].as_str().unwrap(), json!({"status": status}));
    }

    /// Admits the job with this assignment of its pod set.
    async fn admit(&self, assignment: Value) {
        let conditions = json!([{"type": "Admitted", "status": "True"}]);
        let status = json!({"admission": {"podSetAssignments": [assignment]}, "conditions": conditions});
        let workload = self.only("workloads").await;
        self.patch("workloads", workload["metadata"]["name"].as_str().unwrap(), json!({"status": status}));
    }

    fn workload(&self) -> Value {
        self.server.state().list("workloads").next().cloned().unwrap_or_default()
    }

    async fn says(&self, words: &str) {
        let says = || self.status("a")["message"].as_str().is_some_and(|message| message.contains(words));
        self.until(words, says).await;
    }

    /// Gives the one pod of a new job this status, and returns the job's status after its first failure.
    async fn first_failure(status: Value) -> Value {
        let cluster = Self::start();
        cluster
            .submit("a", json!({"spec": {"failurePolicy": {"maxRestarts": 0, "startTimeoutSeconds": 60}}}));
        cluster.only("pods").await;
        cluster.patch("pods", &cluster.pods("a")[0], json!({"spec": {"nodeName": "node"}, "status": status}));
        cluster.until("a failure", || cluster.status("a")["failures"].is_array()).await;
        cluster.status("a")
    }
}

fn queued(spec: Value) -> Value {
    json!({"metadata": {"labels": {QUEUE: "q"}}, "spec": spec})
}

fn default_queue() -> Value {
    json!({"metadata": {"name": "default"}})
}

#[tokio::test(start_paused = true)]
async fn an_unlabelled_job_joins_the_default_queue_whole() {
    for labels in [json!({}), json!({QUEUE: ""})] {
        let cluster = Cluster::start();
        cluster.add("localqueues", default_queue());
        cluster.submit("a", json!({"metadata": {"labels": labels}, "spec": {"replicas": 2}}));

        let spec = &cluster.only("workloads").await["spec"];
        assert_eq!((&spec["queueName"], &spec["podSets"][0]["count"]), (&json!("default"), &json!(2)));
        assert_eq!(cluster.server.state().get(JOBS, "a")["metadata"]["labels"][QUEUE], "default");
        pass(60).await;
        assert!(cluster.pods("a").is_empty());

        cluster.set_admission("Admitted").await;
        cluster.runs("a", 2).await;
        assert!(cluster.status("a")["failures"].is_null());
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_job_joins_a_new_default_queue_only_when_it_needs_new_pods() {
    let mut cluster = Cluster::start();
    cluster.submit("a", json!({}));
    let pods = cluster.runs("a", 1).await;
    cluster.add("localqueues", default_queue());
    cluster.restart_operator();
    pass(3600).await;
    assert!(cluster.names("workloads").is_empty() && !cluster.is_deleted(&pods[0]));

    cluster.exit(&pods[0], 1);
    cluster.only("workloads").await;
    let status = cluster.status("a");
    assert_eq!(status["failures"][0]["reason"], "Error");
    assert_eq!((&status["restarts"], &status["disruptions"]), (&json!(1), &json!(0)));
    assert_eq!(cluster.count(|call| call.is("create", "pods")), 1);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_cannot_join_the_default_queue_says_why_and_makes_no_pods() {
    type Matches = fn(&Call) -> bool;
    let refusals: [(Matches, _, _); 2] = [
        (|call| call.resource == "localqueues", 500, "cannot look for"),
        (|call| call.is("patch", JOBS) && call.body.is_object(), 403, "cannot label"),
    ];
    for (refused, code, words) in refusals {
        let cluster = Cluster::start();
        cluster.add("localqueues", default_queue());
        cluster.server.inject(move |call| refused(call).then_some(Fault::Refuse(code, "no")));
        cluster.submit("a", json!({}));
        cluster.says(words).await;
        pass(60).await;
        assert!(cluster.pods("a").is_empty());

        cluster.server.inject(|_| None);
        cluster.only("workloads").await;
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_run_under_a_role_that_was_written_for_the_first_release() {
    let cluster = Cluster::start();
    cluster.server.inject(|call| {
        let is_new =
            ["localqueues", "leases"].contains(&&*call.resource) || call.is("list", "priorityclasses");
        is_new.then_some(Fault::Refuse(403, "Forbidden"))
    });
    cluster.submit("plain", json!({}));
    cluster.submit("queued", queued(json!({})));
    assert_eq!(cluster.only("workloads").await["spec"]["priority"], 0);
    cluster.set_admission("Admitted").await;
    cluster.runs("plain", 1).await;
    cluster.runs("queued", 1).await;
}

#[tokio::test(start_paused = true)]
async fn a_job_that_names_no_class_gets_the_default_priority() {
    let cluster = Cluster::start();
    for (name, value, is_default) in [("low", 1, false), ("raced", 9, true), ("usual", 5, true)] {
        let class = json!({"metadata": {"name": name}, "value": value, "globalDefault": is_default});
        cluster.add("priorityclasses", class);
    }
    cluster.submit("a", queued(json!({})));
    let spec = &cluster.only("workloads").await["spec"];
    assert_eq!(spec["priority"], 5);
    assert_eq!(
        spec["priorityClassRef"],
        json!({"group": "scheduling.k8s.io", "kind": "PriorityClass", "name": "usual"})
    );
}

#[tokio::test(start_paused = true)]
async fn a_stored_jobs_annotations_reach_its_workload_and_its_group() {
    let cluster = Cluster::start();
    let provisioning = "provreq.kueue.x-k8s.io/maxRunDurationSeconds";
    let mut job = queued(json!({"scheduling": {"gang": "KAI"}}));
    job["metadata"]["annotations"] =
        json!({provisioning: "600", "kai.scheduler/topology": "hall", "other": "x"});
    cluster.submit("a", job);
    assert_eq!(cluster.only("workloads").await["metadata"]["annotations"], json!({provisioning: "600"}));
    cluster.set_admission("Admitted").await;
    assert_eq!(cluster.only("podgroups").await["spec"]["topologyConstraint"], json!({"topology": "hall"}));
}

#[tokio::test(start_paused = true)]
async fn the_pods_own_the_workload_through_a_lease_until_its_quota_is_given_back() {
    let cluster = Cluster::start();
    cluster.submit("a", queued(json!({"replicas": 2})));
    cluster.set_admission("Admitted").await;
    let pods = cluster.runs("a", 2).await;
    let owners = |object: &Value| {
        let owners = crate::json::items(&object["metadata"]["ownerReferences"]);
        Vec::from_iter(owners.map(|owner| owner["name"].as_str().unwrap().to_owned()))
    };
    assert_eq!(owners(&cluster.only("leases").await), pods);
    assert_eq!(owners(&cluster.only("workloads").await), ["a", &cluster.names("leases")[0]]);

    cluster.set_admission("Evicted").await;
    // The pods never go, as on a dead node.
    pass(600).await;
    assert_eq!(owners(&cluster.only("workloads").await), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_claim_of_tpus_has_a_count_for_kueue() {
    let cluster = Cluster::start();
    let tpu = json!({"type": "TPU", "model": "v6e", "topology": "4x4", "deviceClassName": "tpu.google.com"});
    cluster.submit("a", queued(json!({"accelerator": tpu})));
    let template = cluster.only("resourceclaimtemplates").await;
    let request = &template["spec"]["spec"]["devices"]["requests"][0]["exactly"];
    assert_eq!((&request["allocationMode"], &request["count"]), (&json!("ExactCount"), &json!(4)));
}

#[tokio::test(start_paused = true)]
async fn a_claim_on_a_cluster_without_dra_names_the_version() {
    let cluster = Cluster::start();
    let is_claim = |call: &Call| call.resource == "resourceclaimtemplates";
    cluster.server.inject(move |call| is_claim(call).then_some(Fault::Refuse(404, "NotFound")));
    cluster.submit("a", json!({"spec": {"accelerator": {"type": "GPU", "deviceClassName": "gpu"}}}));
    cluster.says("Kubernetes has from 1.34").await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_on_a_dead_node_is_no_member_of_the_next_gangs_coscheduling_group() {
    let cluster = Cluster::start();
    cluster.submit("a", json!({"spec": {"replicas": 2, "scheduling": {"gang": "Coscheduling"}}}));
    let old = cluster.runs("a", 2).await;
    cluster.delete_pod(&old[0], None);
    cluster.exit(&old[1], 1);
    let new_pods = || cluster.pods("a").iter().filter(|pod| !old.contains(pod)).count();
    cluster.until("the next gang", || new_pods() == 2).await;

    let group = cluster.only("podgroups").await;
    assert!(cluster.pods("a").contains(&old[0]));
    for pod in cluster.pods("a") {
        let labels = cluster.server.state().get("pods", &pod)["metadata"]["labels"].take();
        assert_eq!(labels["scheduling.x-k8s.io/pod-group"] == group["metadata"]["name"], !old.contains(&pod));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_kueue_has_failed_is_free() {
    let condition =
        json!({"type": "TerminatedByKueue", "status": "True", "reason": "UnschedulableOnAssignedNode"});
    let status = Cluster::first_failure(json!({"phase": "Failed", "conditions": [condition]})).await;
    assert_eq!((&status["phase"], &status["disruptions"]), (&json!("Restarting"), &json!(1)));
}

#[tokio::test(start_paused = true)]
async fn an_image_for_another_architecture_is_named_and_musters_own_is_free() {
    let ended = |list: &str, name: &str, message: &str| {
        let state = json!({"terminated": {"exitCode": 255, "message": message, "finishedAt": in_seconds(0)}});
        json!({"phase": "Failed", list: [{"name": name, "state": state}]})
    };
    let init = |name, message| ended("initContainerStatuses", name, message);
    let trainer = |message| ended("containerStatuses", "trainer", message);
    let unpulled = |image: &str| {
        let message =
            format!("failed to pull and unpack image \"{image}\": no match for platform in manifest");
        let state = json!({"waiting": {"reason": "ErrImagePull", "message": message}});
        let scheduled =
            json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": in_seconds(0)});
        json!({"conditions": [scheduled], "initContainerStatuses": [{"name": "init", "state": state}]})
    };
    for (pod, reason) in [
        (init("muster", "exec /muster-agent: exec format error\n"), "WrongArchitecture"),
        (init("muster", "exec user process caused: exec format error"), "WrongArchitecture"),
        (trainer("exec container process `/muster/muster-agent`: Exec format error"), "WrongArchitecture"),
        (unpulled(&Site::default().agent.image), "WrongArchitecture"),
        (init("fetch", "exec /bin/sh: exec format error\n"), "Unrunnable"),
        (trainer("exec /usr/bin/python: exec format error\n"), "Unrunnable"),
        (unpulled("i"), "Unrunnable"),
        (trainer("Traceback\nOSError: [Errno 8] Exec format error\n"), "Error"),
    ] {
        let status = Cluster::first_failure(pod).await;
        assert_eq!(status["failures"][0]["reason"], reason, "{status}");
        assert_eq!(status["phase"] == "Restarting", reason == "WrongArchitecture");
        assert_eq!(status["message"].as_str().unwrap().contains("CPU architecture"), reason != "Error");
    }
}

#[tokio::test(start_paused = true)]
async fn a_partly_admitted_job_runs_at_the_largest_size_that_plans_and_makes_no_pod_for_another() {
    for (least, most, expression, size) in [
        (8, 16, "{8: 4, 16: 2}[replicas]", 8),
        (8, 16, "6 // (replicas - 15)", 14),
        (2, 100, "{2: 4, 100: 2}[replicas]", 2),
    ] {
        let mut cluster = Cluster::start();
        let derived = json!([{"name": "x", "expression": expression}]);
        let elastic = json!({"minReplicas": least, "growAfterSeconds": 0});
        cluster.submit(
            "a",
            queued(json!({"replicas": most, "elastic": elastic, "derivedHyperparameters": derived})),
        );
        cluster.admit(json!({"count": most - 1})).await;
        cluster.runs("a", size).await;
        cluster.restart_operator();
        pass(700).await;
        assert_eq!(cluster.count(|call| call.is("create", "pods")), size, "{expression}");
    }
}

#[tokio::test(start_paused = true)]
async fn quota_that_no_size_can_use_goes_back_until_the_job_queues_again() {
    let cluster = Cluster::start();
    let elastic = json!({"minReplicas": 2, "sizes": [2, 4, 8]});
    cluster.submit("a", queued(json!({"replicas": 8, "elastic": elastic})));
    cluster.admit(json!({"count": 7})).await;
    let pods = cluster.runs("a", 4).await;
    cluster.says("admitted 7 of 8 pods, it could use 4").await;
    assert_eq!(cluster.workload()["status"]["reclaimablePods"], json!([{"name": "main", "count": 4}]));

    cluster.patch(JOBS, "a", json!({"spec": {"elastic": {"sizes": null}}}));
    pass(60).await;
    assert_eq!(cluster.pods("a"), pods, "it grew into quota that it had given back");

    cluster.set_admission("Evicted").await;
    cluster.until("the quota to go", || cluster.workload()["status"]["admission"].is_null()).await;
    assert!(cluster.workload()["status"]["reclaimablePods"].is_null());
}

#[tokio::test(start_paused = true)]
async fn a_job_that_kueue_has_pinned_to_a_bad_node_queues_for_others_and_in_the_end_for_any() {
    let cluster = Cluster::start();
    let policy = json!({"restartStrategy": "Recreate", "startTimeoutSeconds": 200});
    cluster.submit("a", queued(json!({"failurePolicy": policy})));
    cluster.admit(json!({"topologyAssignment": {"levels": ["kubernetes.io/hostname"]}})).await;
    let uid = || cluster.workload()["metadata"]["uid"].take();
    let first = uid();
    for attempt in 1..=2 {
        cluster.until("the next pod", || cluster.count(|call| call.is("create", "pods")) == attempt).await;
        assert_eq!(uid(), first);
        cluster.exit(&cluster.runs("a", 1).await[0], 1);
    }

    cluster.says("only for other nodes than node").await;
    let affinity = || cluster.workload()["spec"]["podSets"][0]["template"]["spec"]["affinity"].take();
    let rule = json!({"key": "metadata.name", "operator": "NotIn", "values": ["node"]});
    let required = &affinity()["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    assert_eq!(required["nodeSelectorTerms"], json!([{"matchFields": [rule]}]));
    let second = uid();
    assert_ne!(second, first);

    pass(190).await;
    assert!(affinity().is_object());
    pass(20).await;
    assert_eq!((affinity(), uid()), (Value::Null, second));
    assert_eq!(cluster.status("a")["message"], "Queued: Kueue has not admitted it yet");
}

#[tokio::test(start_paused = true)]
async fn kais_group_follows_the_start_timeout_and_is_made_on_a_kai_that_lacks_the_field() {
    let cluster = Cluster::start();
    cluster.server.inject(|call| {
        let is_unknown =
            call.is("create", "podgroups") && call.body["spec"]["stalenessGracePeriod"].is_string();
        is_unknown.then_some(Fault::Refuse(400, "strict decoding error"))
    });
    cluster.submit("a", json!({"spec": {"replicas": 2, "scheduling": {"gang": "KAI"}}}));
    let pods = cluster.runs("a", 2).await;
    assert_eq!(cluster.only("podgroups").await["spec"]["stalenessGracePeriod"], "1800s");

    cluster.patch(JOBS, "a", json!({"spec": {"failurePolicy": {"startTimeoutSeconds": 7200}}}));
    cluster.delete_pod(&pods[1], None);
    cluster.until("the replacement", || cluster.pods("a").len() == 3).await;
    assert_eq!(cluster.only("podgroups").await["spec"]["stalenessGracePeriod"], "7200s");
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_that_never_lets_the_trainer_start_is_in_the_failure_with_its_last_lines() {
    let exit = json!({"exitCode": 1, "message": "mounting\nno bucket\n", "finishedAt": in_seconds(0)});
    let waiting = json!({"waiting": {"reason": "CrashLoopBackOff"}});
    let sidecar = json!({"name": "cache", "state": waiting, "lastState": {"terminated": exit}});
    let scheduled = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": in_seconds(0)});
    let pod = json!({"phase": "Pending", "conditions": [scheduled], "initContainerStatuses": [sidecar]});
    let failure = &Cluster::first_failure(pod).await["failures"][0];
    assert_eq!([&failure["reason"], &failure["sidecar"]], ["StartTimeout", "cache"]);
    assert!(failure["message"].as_str().unwrap().ends_with("\nmounting\nno bucket"), "{failure}");
}
