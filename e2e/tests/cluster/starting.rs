//! What can stand between a job and its first start.

use serde_json::json;

use crate::support::{BASE_IMAGE, Job, Manifest, Test, cluster, items, name, text, wait_for, wait_until};

const LARGE_GANG: &str = "{replicas: 105, command: ['true'], podTemplate: {spec: {schedulerName: none}}}";

/// A pod template in which every replica first runs this script.
fn before_the_trainer(script: &str) -> String {
    let mounts = json!([{"name": "shared", "mountPath": "/shared"}]);
    let init = json!({"name": "first", "image": BASE_IMAGE, "command": ["sh", "-c", script], "volumeMounts": mounts});
    json!({"podTemplate": {"spec": {"initContainers": [init]}}}).to_string()
}

#[test]
fn a_late_leader_costs_no_restart() {
    let test = Test::start();
    let script = r#"
[ "$RANK" != 0 ] || sleep 5
exec python -c '
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("total", int(total))
dist.destroy_process_group()'"#;
    let late = before_the_trainer("case $(hostname) in *-0) sleep 20 ;; esac");
    let job = test.submit(test.scripted("late", script, "replicas: 2").with(&late).environment("torch"));
    assert_eq!(job.succeeds().printed("total "), ["2", "2"]);
}

/// A job whose pods are let on to the nodes only after `meanwhile`.
fn starts_after(test: &Test, meanwhile: impl FnOnce()) -> Job<'_> {
    let spec = "{replicas: 3, podTemplate: {spec: {schedulingGates: [{name: held}]}}}";
    let job = test.submit(test.scripted("held", "note up", spec).across_nodes());
    wait_until("its pods", || job.pods().len() == 3);
    meanwhile();
    for pod in job.pods() {
        test.kubectl(&["patch", "pod", name(&pod), "--type=merge", "-p", "spec: {schedulingGates: null}"]);
    }
    job
}

#[test]
fn a_gang_meets_without_its_service() {
    let test = Test::start();
    let job = starts_after(&test, || drop(test.kubectl(&["delete", "services", "--all"])));
    assert_eq!(job.succeeds().notes(), ["up"; 3]);
}

#[test]
fn a_gang_meets_without_the_operator() {
    let mut test = Test::alone();
    test.restore_operator_afterwards();
    let job = starts_after(&test, || cluster::scale_operator(0));
    job.noted(3, "up");
    cluster::scale_operator(1);
    job.succeeds();
}

#[test]
fn a_large_gang_that_is_refused_its_names_makes_pods_only_once() {
    let test = Test::start();
    test.kubectl(&["create", "quota", "one", "--hard=services=1"]);
    wait_until("the quota", || test.list("resourcequotas")[0]["status"]["used"].is_object());
    let job = test.submit(Manifest::new("large", LARGE_GANG));
    let created = |resource: &str, code: u32| {
        let writes = test.operator_writes().into_iter();
        writes
            .filter(|write| {
                write["verb"] == "create" && write["resource"] == resource && write["code"] == code
            })
            .count()
    };
    job.says("exceeded quota");
    wait_until("another try", || created("services", 403) >= 3);
    assert_eq!(created("pods", 201), 5);
}

#[test]
fn a_large_gangs_names_come_late_unless_its_ranks_start_without_the_agent() {
    for (agent, pods_before_the_last_service) in [(true, 5), (false, 0)] {
        let test = Test::start();
        let job =
            test.submit(Manifest::new("large", LARGE_GANG).with(&format!("launcher: {{agent: {agent}}}")));
        wait_until("its pods", || job.pods().len() == 105);
        assert!(test.list("services").iter().any(|service| service["spec"]["clusterIP"] == "None"));

        let writes = test.operator_writes();
        let last_service = writes.iter().rposition(|write| write["resource"] == "services").unwrap();
        let pods = writes[..last_service].iter().filter(|write| write["resource"] == "pods");
        assert_eq!(pods.count(), pods_before_the_last_service);
    }
}

#[test]
fn two_gangs_on_the_nodes_own_network_are_kept_apart() {
    let test = Test::start();
    let submit = |name| {
        let spec = "{replicas: 2, podTemplate: {spec: {hostNetwork: true}}}";
        test.submit(test.scripted(name, "note $MASTER_ADDR; await go", spec))
    };
    let first = submit("first");
    first.reaches("Running");
    let second = submit("second");
    second.says("free ports");
    assert!(second.notes().is_empty());

    test.write("go", "");
    for job in [first, second] {
        let leader = job.succeeds().pods().remove(0);
        assert_eq!(job.notes(), [text(&leader["status"]["hostIP"]); 2]);
    }
}

/// `make test` runs this on an IPv6 cluster too. Neither cluster's domain is `cluster.local`.
#[test]
fn every_address_parses_and_answers() {
    let test = Test::start();
    let script = r#"
exec python -c '
import os, socket, sys, time, urllib.parse
if (os.environ["MUSTER_JOB"], os.environ["RANK"], os.environ["MUSTER_RESTARTS"]) == ("agent", "1", "0"):
    sys.exit(3)
url = urllib.parse.urlsplit(os.environ["URL"])
if os.environ["RANK"] == "0":
    server = socket.create_server(("", url.port), family=socket.AF_INET6, dualstack_ipv6=True)
    print("heard", server.accept()[0].recv(9).decode())
else:
    while os.system("test -e /shared/go"):
        time.sleep(0.2)
    while True:
        try:
            sys.exit(socket.create_connection((url.hostname, url.port), 2).sendall(b"hello"))
        except OSError:
            time.sleep(0.5)'"#;
    let spec = "{replicas: 2, env: [{name: URL, value: 'tcp://$(MASTER_ADDR):$(MASTER_PORT)'}]}";
    let [agent, plain] = [("agent", "launcher: {agent: true}"), ("plain", "launcher: {agent: false}")].map(
        |(name, launcher)| {
            test.submit(test.scripted(name, script, spec).with(launcher).environment("torch").across_nodes())
        },
    );
    // Only the operator's call to the leader can tell of a restart in place.
    agent.says("exited with code 3");
    test.write("go", "");
    for job in [agent, plain] {
        job.reaches("Succeeded");
        job.lets_go();
        assert_eq!(job.printed("heard "), ["hello"]);
        assert!(!json!(job.pods()).to_string().contains("cluster.local"));
    }
}

#[test]
fn an_image_that_one_replica_cannot_pull_is_named_and_frees_the_rest() {
    let test = Test::start();
    let spec = "{replicas: 4, accelerator: {type: GPU}, failurePolicy: {maxRestarts: 0}}";
    let held_back = before_the_trainer("until [ -e /shared/go ]; do sleep 0.2; done");
    let job = test.submit(test.scripted("pull", "note started", spec).with(&held_back));
    let last = wait_for("the pods", || job.pods().into_iter().nth(3));
    test.kubectl(&["set", "image", &format!("pod/{}", name(&last)), "trainer=localhost:1/absent:1"]);
    test.write("go", "");

    assert!(text(&job.says("absent:1")["message"]).starts_with("replica 3"));
    job.patch("spec: {failurePolicy: {startTimeoutSeconds: 1}}");
    assert!(text(&job.reaches("Failed")["message"]).contains("absent:1"));
    job.lets_go();
    assert_eq!((job.account().0, job.notes().len()), (vec!["StartTimeout 3 charged".into()], 0));
}

#[test]
fn part_of_a_gang_does_not_sit_on_a_quota() {
    let test = Test::start();
    // The job's own Secret and Services fill their quota, which must not stop its second try.
    let quota = |pods: u32| {
        let hard = json!({"pods": pods, "secrets": 1, "services": 2});
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": hard}}).to_string()
    };
    test.apply(quota(2));
    wait_until("the quota", || test.list("resourcequotas")[0]["status"]["hard"].is_object());
    let job = test.submit(test.scripted("quota", "note started", "replicas: 4"));
    job.says("exceeded quota: q");
    wait_until("the pods to be given back", || job.pods().is_empty());

    test.apply(quota(4));
    assert_eq!(job.succeeds().notes().len(), 4);
    assert_eq!(job.account(), (vec![], 0, 0));
}

#[test]
fn a_refusal_by_pod_security_is_quoted_until_it_is_lifted() {
    let test = Test::start();
    let label = |level| {
        test.kubectl(&[
            "label",
            "--overwrite",
            "namespace",
            &test.namespace,
            &format!("pod-security.kubernetes.io/enforce={level}"),
        ])
    };
    label("restricted");
    let job = test.submit(Manifest::new("root", "command: ['true']"));
    job.says("violates PodSecurity");
    label("privileged");
    job.succeeds();
}

#[test]
fn a_gang_that_cannot_fit_gives_way_to_one_that_can() {
    let test = Test::start();
    cluster::run(&["advertise", "all", "example.org/scarce=1"]);
    let spec =
        "{accelerator: {type: GPU, resourceName: example.org/scarce}, failurePolicy: {maxRestarts: 0}}";
    let large = test.submit(test.scripted("large", "note started", spec).with("replicas: 3"));
    large.says("Insufficient example.org/scarce");
    let small = test.submit(test.scripted("small", "note started", spec).with("replicas: 2"));
    small.says("Insufficient example.org/scarce");

    large.patch("spec: {failurePolicy: {startTimeoutSeconds: 1}}");
    small.succeeds();
    let (failures, restarts, _) = large.account();
    assert!(
        failures[0].starts_with("Unschedulable") && restarts == 0 && large.notes().is_empty(),
        "{failures:?}"
    );
}

#[test]
fn the_kubelets_refusals_are_free_and_ever_further_apart() {
    let test = Test::start();
    // With its node named, a pod reaches the kubelet without the scheduler's check.
    cluster::run(&["advertise", "node2", "example.org/single=1"]);
    let spec = "{command: ['true'], accelerator: {type: GPU, count: 2, resourceName: example.org/single}, \
                launcher: {type: PerPod}, failurePolicy: {maxRestarts: 0}, podTemplate: {spec: {nodeName: node2}}}";
    let job = test.submit(Manifest::new("refused", spec));
    let status = job.wait("five refusals", |status| status["disruptions"] == 5);
    assert_eq!(job.account(), (vec!["Refused 0 free".into(); 5], 0, 5));
    assert!(text(&status["message"]).contains("node2"), "{status}");
    let time = |time| text(time).parse::<k8s_openapi::jiff::Timestamp>().unwrap().as_second();
    assert!(time(&status["progress"]["retryTime"]) - time(&status["failures"][4]["time"]) >= 8);
}

#[test]
fn with_the_operator_down_a_bad_job_is_refused_and_a_good_one_waits() {
    let test = Test::alone();
    cluster::scale_operator(0);
    let refusal = test.try_apply(Manifest::new("bad", "accelerator: {type: GPU, topology: 2x2}"));
    let good = test.submit(Manifest::new("good", "command: ['true']"));
    let unseen = good.status();
    cluster::scale_operator(1);

    assert!(refusal.unwrap_err().contains("spec.accelerator.topology"));
    assert_eq!(unseen, json!({"observedGeneration": -1}));
    let status = good.succeeds().status();
    let conditions = Vec::from_iter(items(&status["conditions"]).iter().map(|it| text(&it["type"])));
    assert_eq!(conditions, ["Succeeded", "Finished", "Ready", "Healthy"]);
}

#[test]
fn the_crds_can_be_applied_twice_from_the_client() {
    let test = Test::start();
    for kind in ["job", "sweep"] {
        // Under another group, so that the chart's own copy is left alone.
        let crd = std::fs::read_to_string(format!("{}/crds/training{kind}s.yaml", cluster::ROOT)).unwrap();
        let crd = crd
            .replace("muster.dev", "copy.example.org")
            .replace(&format!("training{kind}"), &format!("copied{kind}"));
        let crd = crd.replace("- tj", "- cpj").replace("- tsw", "- cps");
        let applied = [test.try_apply(&crd), test.try_apply(&crd)];
        test.kubectl(&["delete", "crd", &format!("copied{kind}s.copy.example.org")]);
        assert!(applied[0].as_ref().unwrap().contains("created") && applied[1].is_ok(), "{applied:?}");
    }
}
