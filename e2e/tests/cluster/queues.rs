//! Jobs in Kueue's queues.

use serde_json::json;

use crate::gated::{finish, gate, gated, running, signal, while_stopping};
use crate::kueue::{Kueue, is_real, kueue_object, local_queue, queued};
use crate::release;
use crate::replacing::{disturbing, remedies, shelter_operator};
use crate::support::cluster::{self, GPUS_PER_NODE, OPERATOR_USER};
use crate::support::{Job, Manifest, Test, items, name, text, wait_until};
use crate::third_party::{self, condition, objects};

const PATIENT: &str = "podTemplate: {spec: {terminationGracePeriodSeconds: 300}}";

#[track_caller]
fn waits(job: &Job, why: &str) {
    job.wait(why, |status| status["phase"] == "Queued" && text(&status["message"]).contains(why));
}

fn flavor(test: &Test, node: &str) -> String {
    let toleration = "{key: spot, operator: Exists, effect: NoSchedule}";
    let spec =
        format!("spec: {{nodeLabels: {{kubernetes.io/hostname: {node}}}, tolerations: [{toleration}]}}");
    kueue_object(test, "ResourceFlavor", node, &spec)
}

#[test]
fn a_job_is_admitted_evicted_requeued_and_finished() {
    let test = Test::start();
    third_party::install(&test);
    let (first, second) = (flavor(&test, "node1"), flavor(&test, "node2"));
    let job = test.submit(gate(&test, Manifest::example("kueue").with(PATIENT)));
    let kueue = Kueue(&test, &job.name);
    let nodes = || job.pods().iter().map(|pod| pod["spec"]["nodeName"].clone()).collect::<Vec<_>>();

    let workload = kueue.workload();
    let pod_set = &workload["spec"]["podSets"][0];
    assert_eq!((&workload["spec"]["queueName"], &pod_set["count"]), (&json!("research"), &json!(2)));
    assert_eq!(pod_set["template"]["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"], "1");
    assert_eq!(workload["metadata"]["ownerReferences"][0]["uid"], job.object()["metadata"]["uid"]);
    waits(&job, &kueue.hold_back());
    kueue.reserve(&first);
    waits(&job, "admission checks");
    assert!(test.operator_writes().iter().all(|write| write["resource"] != "pods"));

    kueue.pass_check(json!({"provisioned": "yes"}));
    running(&test, &job, 2);
    kueue.hears("PodsReady", "True", "Started");
    assert_eq!(nodes(), ["node1", "node1"]);
    let pod = &job.pods()[0];
    assert!(items(&pod["spec"]["tolerations"]).iter().any(|toleration| toleration["key"] == "spot"));
    assert_eq!(pod["metadata"]["annotations"]["provisioned"], "yes");
    assert_eq!(pod["metadata"]["annotations"]["kueue.x-k8s.io/workload"], name(&workload));
    assert!(pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"].is_null());

    while_stopping(
        &test,
        &job,
        || waits(&job, &kueue.preempt()),
        || {
            assert!(kueue.workload()["status"]["admission"].is_object(), "quota was freed under a live rank");
        },
    );
    let requeued = kueue.hears("Requeued", "True", "Preempted");
    assert!(requeued["status"]["admission"].is_null());
    assert_eq!(condition(&requeued, "QuotaReserved")["status"], "False");
    wait_until("the pods to go", || job.pods().is_empty());

    kueue.admit(Some(&second));
    running(&test, &job, 4);
    assert_eq!(nodes(), ["node2", "node2"]);
    finish(&test, &job);
    let status = job.reaches("Succeeded");
    assert_eq!((&status["restarts"], &status["disruptions"]), (&json!(0), &json!(1)));
    assert_eq!(kueue.hears("Finished", "True", "Succeeded")["metadata"]["uid"], workload["metadata"]["uid"]);
    assert_eq!(job.object()["metadata"]["generation"], 1);
}

#[test]
fn quota_survives_a_restart_and_is_given_up_on_suspension() {
    let test = Test::start();
    third_party::install(&test);
    let job = test.submit(queued(gated(&test, "kept", PATIENT)));
    let kueue = Kueue(&test, "kept");
    kueue.admit(None);
    running(&test, &job, 1);
    let before = kueue.hears("PodsReady", "True", "Started");

    let restart = || drop(test.kubectl(&["annotate", "tj", "kept", "muster.dev/restart=1"]));
    while_stopping(&test, &job, restart, || drop(kueue.hears("PodsReady", "False", "WaitForRecovery")));
    running(&test, &job, 2);
    let after = kueue.hears("PodsReady", "True", "Recovered");
    assert_eq!(after["metadata"]["uid"], before["metadata"]["uid"]);
    assert_eq!(after["status"]["admission"], before["status"]["admission"]);

    let suspend = || job.patch("spec: {suspend: true}");
    while_stopping(&test, &job, suspend, || assert_eq!(kueue.workloads().len(), 1));
    wait_until("the Workload to go", || kueue.workloads().is_empty());

    job.patch("spec: {suspend: false}");
    // The real one gives a reason at once.
    waits(&job, if is_real() { "is inactive" } else { "not admitted" });
    kueue.admit(None);
    running(&test, &job, 3);
    test.kubectl(&["delete", "workloads", "--all"]);
    wait_until("a job with no Workload to stop", || job.pods().is_empty());
    assert!(kueue.workload()["status"]["admission"].is_null());

    kueue.admit(None);
    running(&test, &job, 4);
    test.kubectl(&["label", "--overwrite", "tj", "kept", "kueue.x-k8s.io/queue-name=other"]);
    let queues = || kueue.workloads().iter().map(|one| one["spec"]["queueName"].clone()).collect::<Vec<_>>();
    wait_until("it to move to the other queue", || queues() == ["other"] && job.pods().is_empty());
    assert_eq!(job.status()["restarts"], 0);
}

#[test]
fn a_failed_job_keeps_its_quota_until_a_sleeping_rank_has_stopped() {
    let test = Test::start();
    third_party::install(&test);
    for agent in [true, false] {
        let spec =
            format!("{{replicas: 2, launcher: {{agent: {agent}}}, failurePolicy: {{maxRestarts: 0}}}}");
        let job = test.submit(queued(gated(&test, &format!("agent-{agent}"), &spec).with(PATIENT)));
        let kueue = Kueue(&test, &job.name);
        kueue.admit(None);
        running(&test, &job, 2);

        let crash = || signal(&test, &job, "exit.1", "1");
        while_stopping(&test, &job, crash, || assert!(condition(&kueue.workload(), "Finished").is_null()));

        kueue.hears("Finished", "True", "Failed");
        let pods = job.pods();
        assert!(
            pods.iter().all(|pod| pod["status"]["containerStatuses"][0]["state"]["terminated"].is_object())
        );
        assert!(job.log(&pods[1]).contains("rank 1 exits 1"));
    }
}

#[test]
fn a_running_job_with_a_bad_edit_says_so_and_still_obeys_an_eviction() {
    let test = Test::start();
    third_party::install(&test);
    let job = test.submit(queued(gated(&test, "edited", "launcher: {agent: false}")));
    let kueue = Kueue(&test, "edited");
    kueue.admit(None);
    running(&test, &job, 1);
    kueue.hears("PodsReady", "True", "Started");

    let overlap = r#"{"spec": {"failurePolicy": {"fatalExitCodes": [2], "freeExitCodes": [2]}}}"#;
    let refusal = test.try_kubectl(&["patch", "tj", "edited", "--type=merge", "-p", overlap], "");
    assert!(refusal.unwrap_err().contains("also fatal"));
    job.patch("spec: {failurePolicy: {hangTimeoutSeconds: 60}}");
    assert_eq!(job.says("hangTimeoutSeconds")["phase"], "Running");

    kueue.preempt();
    assert!(text(&job.reaches("Failed")["message"]).contains("hangTimeoutSeconds"));
    kueue.hears("Finished", "True", "Failed");
}

#[test]
fn a_running_job_that_loses_its_queue_label_still_obeys_an_eviction() {
    let test = Test::start();
    third_party::install(&test);
    let job = test.submit(queued(gated(&test, "unlabelled", PATIENT)));
    let kueue = Kueue(&test, "unlabelled");
    kueue.admit(None);
    running(&test, &job, 1);
    // A label alone would not raise the generation.
    job.patch(
        "{\"metadata\": {\"labels\": {\"kueue.x-k8s.io/queue-name\": null}}, \"spec\": {\"suspend\": false}}",
    );
    job.wait("the edit", |status| status["observedGeneration"] == 2);

    let holds_quota = || kueue.workloads().iter().any(|workload| workload["status"]["admission"].is_object());
    let evict = || drop(kueue.preempt());
    while_stopping(&test, &job, evict, || assert!(holds_quota(), "quota was freed under a live rank"));

    wait_until("the quota to be given back", || !holds_quota());
    assert_eq!(job.account(), (vec!["QueueEvicted null free".into()], 0, 1));
}

#[test]
fn while_workloads_cannot_be_read_only_new_pods_wait() {
    let mut test = Test::alone();
    third_party::install(&test);
    release::restore_afterwards(&mut test);
    let [finishing, crashing, suspended, losing] =
        ["finishing", "crashing", "suspended", "losing"].map(|name| {
            let job = test.submit(queued(gated(&test, name, "{}")));
            Kueue(&test, name).admit(None);
            job
        });
    for job in [&finishing, &crashing, &suspended, &losing] {
        running(&test, job, 1);
    }
    let rules = cluster::get("/apis/rbac.authorization.k8s.io/v1/clusterroles/muster")["rules"].take();
    let set_rules = |rules: &str| {
        test.kubectl(&["patch", "clusterrole", "muster", "--type=merge", &format!("--patch=rules: {rules}")]);
    };
    set_rules(&rules.to_string().replace(r#""workloads""#, r#""nothing""#));
    let can_read = ["auth", "can-i", "get", "workloads", "--as", OPERATOR_USER];
    wait_until("the permission to go", || test.try_kubectl(&can_read, "").is_err());

    finish(&test, &finishing);
    signal(&test, &crashing, "exit.0", "1");
    suspended.patch("spec: {suspend: true}");
    test.kubectl(&["delete", "pod", name(&losing.pods()[0])]);

    finishing.succeeds();
    crashing.wait("its restart", |status| status["restarts"] == 1 && status["phase"] == "Running");
    suspended.reaches("Suspended");
    wait_until("its pod to go", || suspended.pods().is_empty());
    assert!(text(&losing.says("Workload")["message"]).contains("forbidden"));
    assert!(losing.pods().is_empty());

    set_rules(&rules.to_string());
    running(&test, &losing, 2);
    assert_eq!(losing.account(), (vec!["Deleted 0 free".into()], 0, 1));
    Kueue(&test, "finishing").hears("Finished", "True", "Succeeded");
}

#[test]
fn the_workload_has_all_that_kueue_counts_and_orders_by() {
    let test = Test::start();
    third_party::install(&test);
    let spec = "
command: ['true']
accelerator: {type: GPU, deviceClassName: gpu.example.org}
podTemplate:
  metadata: {annotations: {kueue.x-k8s.io/podset-required-topology: example.org/rack}}
  spec: {containers: [{name: side, image: side, resources: {requests: {cpu: 0.25}}}]}";
    let mut manifest = queued(Manifest::new("urgent", spec));
    let labels = &mut manifest.0["metadata"]["labels"];
    labels["kueue.x-k8s.io/priority-class"] = json!(format!("{}-high", test.namespace));
    labels["kueue.x-k8s.io/max-exec-time-seconds"] = json!("600");
    waits(&test.submit(manifest), "Waiting for WorkloadPriorityClass");
    let class = kueue_object(&test, "WorkloadPriorityClass", "high", "value: 77");

    let spec = &Kueue(&test, "urgent").workload()["spec"];
    assert_eq!((&spec["priority"], &spec["maximumExecutionTimeSeconds"]), (&json!(77), &json!(600)));
    let reference = json!({"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": class});
    assert_eq!(spec["priorityClassRef"], reference);
    assert_eq!(spec["podSets"][0]["topologyRequest"]["required"], "example.org/rack");
    let pod = &spec["podSets"][0]["template"]["spec"];
    assert_eq!(pod["containers"][1]["resources"]["requests"]["cpu"], "0.25");
    let claims = objects(&test, "resource.k8s.io/v1", "resourceclaimtemplates", "urgent");
    assert_eq!(pod["resourceClaims"][0]["resourceClaimTemplateName"], name(&claims[0]));

    let of_pods = "{command: ['true'], podTemplate: {spec: {priorityClassName: system-cluster-critical}}}";
    test.submit(queued(Manifest::new("critical", of_pods)));
    let spec = &Kueue(&test, "critical").workload()["spec"];
    assert_eq!(spec["priority"], 2_000_000_000);
    assert_eq!(spec["priorityClassRef"]["group"], "scheduling.k8s.io");
}

#[test]
fn a_job_with_no_label_joins_the_default_queue_whole() {
    let test = Test::start();
    third_party::install(&test);
    local_queue(&test, "default");
    let job = test.submit(gated(&test, "unlabelled", "replicas: 2"));
    let kueue = Kueue(&test, "unlabelled");

    let spec = &kueue.workload()["spec"];
    assert_eq!((&spec["queueName"], &spec["podSets"][0]["count"]), (&json!("default"), &json!(2)));
    assert!(test.operator_writes().iter().all(|write| write["resource"] != "pods"));
    kueue.admit(None);
    running(&test, &job, 2);
    // Kueue has not queued the pods a second time.
    assert_eq!(test.kubectl(&["get", "workloads", "-o", "name"]).lines().count(), 1);
}

#[test]
fn a_deleted_job_keeps_its_quota_while_its_ranks_save() {
    let test = Test::start();
    third_party::install(&test);
    let job = test.submit(queued(gated(&test, "deleted", PATIENT)));
    let kueue = Kueue(&test, "deleted");
    kueue.admit(None);
    running(&test, &job, 1);

    let delete = || drop(test.kubectl(&["delete", "tj", "deleted"]));
    while_stopping(&test, &job, delete, || {
        // The Service has no owner but the job, so the garbage collector has been by when it is gone.
        wait_until("the Service to go", || test.list("services").is_empty());
        let workloads = kueue.workloads();
        assert!(
            workloads[0]["status"]["admission"].is_object() && condition(&workloads[0], "Finished").is_null()
        );
        assert!(workloads[0]["metadata"]["deletionTimestamp"].is_null());
    });
    wait_until("the Workload to go", || kueue.workloads().is_empty());
}

/// A flavor with which Kueue chooses each pod's node. Each node is a rack.
fn racks(test: &Test) -> String {
    for node in ["node1", "node2"] {
        cluster::run(&["label", node, "example.org/pool=all", &format!("example.org/rack=of-{node}")]);
    }
    let levels = "spec: {levels: [{nodeLabel: example.org/rack}, {nodeLabel: kubernetes.io/hostname}]}";
    let topology = kueue_object(test, "Topology", "racks", levels);
    let spec = format!("spec: {{topologyName: {topology}, nodeLabels: {{example.org/pool: all}}}}");
    kueue_object(test, "ResourceFlavor", "racks", &spec)
}

#[test]
#[ignore = "needs MUSTER_KUEUE"]
fn kueue_keeps_a_gang_within_one_rack() {
    let test = Test::start();
    third_party::install(&test);
    let flavor = racks(&test);
    let spec = "{replicas: 3, accelerator: {type: GPU, count: 1}, \
                podTemplate: {metadata: {annotations: {kueue.x-k8s.io/podset-required-topology: example.org/rack}}}}";
    let job = test.submit(queued(gated(&test, "racked", spec)));
    Kueue(&test, "racked").admit(Some(&flavor));
    running(&test, &job, 3);

    let pods = job.pods();
    let chosen = |pod: &serde_json::Value| pod["spec"]["nodeSelector"]["kubernetes.io/hostname"].clone();
    assert!(pods.iter().all(|pod| chosen(pod) == pods[0]["spec"]["nodeName"]), "{pods:?}");
}

#[test]
#[ignore = "needs MUSTER_KUEUE"]
fn kueue_places_a_job_on_another_node_after_a_bad_device() {
    let test = Test::start();
    third_party::install(&test);
    let script = "[ -e /shared/bad ] || echo $NODE >/shared/bad; [ $NODE != $(cat /shared/bad) ]";
    let spec = "{accelerator: {type: GPU, count: 1}, env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]}";
    let job = test.submit(queued(test.scripted("pinned", script, spec)));
    Kueue(&test, "pinned").open(&racks(&test), 1);

    let status = job.reaches("Succeeded");
    assert_eq!(
        (&status["restarts"], &status["avoidedNodes"]),
        (&json!(2), &json!([status["failures"][0]["node"]]))
    );
}

#[test]
#[ignore = "needs MUSTER_KUEUE"]
fn kueue_gives_a_job_its_bad_node_again_when_no_other_has_come() {
    let test = Test::start();
    third_party::install(&test);
    let spec = "{accelerator: {type: GPU, count: 1}, failurePolicy: {startTimeoutSeconds: 45},
        podTemplate: {spec: {nodeSelector: {example.org/rack: of-node1}}}}";
    let job = test.submit(queued(test.scripted("only", "[ $MUSTER_RESTARTS -ge 2 ]", spec)));
    Kueue(&test, "only").open(&racks(&test), 1);

    waits(&job, "only for other nodes than node1");
    job.reaches("Succeeded");
}

#[test]
#[ignore = "needs MUSTER_KUEUE"]
fn kueue_swaps_a_dead_node_and_the_other_pod_stays() {
    let mut test = disturbing();
    test.afterwards(&["advertise", "node1", &format!("nvidia.com/gpu={GPUS_PER_NODE}")]);
    third_party::install(&test);
    shelter_operator(&test);
    let spec = "{replicas: 2, accelerator: {type: GPU, count: 20}, launcher: {type: PerPod}, failurePolicy: {maxRestarts: 0}}";
    let job = test.submit(queued(gated(&test, "swapped", spec)));
    let kueue = Kueue(&test, "swapped");
    kueue.open(&racks(&test), 2);
    running(&test, &job, 2);
    let on_node1 = || Vec::from_iter(job.pods().into_iter().filter(|pod| pod["spec"]["nodeName"] == "node1"));
    let (survivor, workload) =
        (on_node1()[0]["metadata"]["uid"].take(), kueue.workload()["metadata"]["uid"].take());

    cluster::run(&["advertise", "node1", "nvidia.com/gpu=40"]);
    cluster::run(&["freeze", "node2"]);

    let status = running(&test, &job, 4);
    assert_eq!((remedies(&status), &status["attempt"]), (vec!["ReplacePod"], &json!(1)));
    assert!(on_node1().len() == 2 && on_node1().iter().any(|pod| pod["metadata"]["uid"] == survivor));
    assert_eq!(kueue.workload()["metadata"]["uid"], workload);
}

#[test]
#[ignore = "needs MUSTER_KUEUE"]
fn kueue_gets_back_the_quota_that_fills_no_size_or_slice() {
    let test = Test::start();
    third_party::install(&test);
    let slices = "{kueue.x-k8s.io/podset-slice-required-topology: example.org/rack, kueue.x-k8s.io/podset-slice-size: '2'}";
    let sliced = format!(
        "{{replicas: 4, elastic: {{minReplicas: 1}}, podTemplate: {{metadata: {{annotations: {slices}}}}}}}"
    );
    let submit = |name, spec: &str| {
        test.submit(queued(gated(&test, name, spec).with("accelerator: {type: GPU, count: 1}")))
    };
    let flavor = racks(&test);
    for (name, spec) in
        [("sliced", &*sliced), ("sized", "{replicas: 4, elastic: {minReplicas: 2, sizes: [2, 4]}}")]
    {
        let job = submit(name, spec);
        Kueue(&test, name).open(&flavor, 3);
        assert_eq!(running(&test, &job, 2)["replicas"], 2);
        job.says("its queue admitted 3 of 4 pods, it could use 2");

        let small = submit("small", "{}");
        finish(&test, &small);
        small.succeeds();
        assert_eq!(job.pods().len(), 2);
        test.kubectl(&["delete", "tj", "--all", "--cascade=foreground"]);
        wait_until("the quota to go back", || test.kubectl(&["get", "workloads", "-o", "name"]).is_empty());
    }
}

#[test]
#[ignore = "needs MUSTER_KUEUE"]
fn kueue_stops_a_job_at_its_time_limit_and_the_message_says_so() {
    let test = Test::start();
    third_party::install(&test);
    let mut manifest = queued(gated(&test, "limited", "{}"));
    manifest.0["metadata"]["labels"]["kueue.x-k8s.io/max-exec-time-seconds"] = json!("15");
    let job = test.submit(manifest);
    Kueue(&test, "limited").admit(None);

    waits(&job, "max-exec-time-seconds");
    wait_until("its pod to go", || job.pods().is_empty());
}
