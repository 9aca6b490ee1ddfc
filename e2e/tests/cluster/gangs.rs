//! Gang schedulers, played by the test: it binds the pods that ask for them.

use serde_json::json;

use crate::gated::{finish, gate, running, while_stopping};
use crate::kueue::{Kueue, queued};
use crate::support::{Job, Manifest, Test, cluster, name, text, wait_for, wait_until};
use crate::third_party::{self, COSCHEDULING, KAI, KUEUE, VOLCANO, objects};

/// Waits for the whole gang, and binds it.
fn schedule(test: &Test, job: &Job, size: usize) {
    let pods = wait_for("the whole gang", || Some(job.pods()).filter(|pods| pods.len() == size));
    for pod in pods.iter().filter(|pod| pod["spec"]["nodeName"].is_null()) {
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name(pod)}, "target": {"name": "node1"}});
        test.try_kubectl(&["create", "-f", "-"], &binding.to_string()).unwrap();
    }
}

#[test]
fn neither_a_finished_nor_a_suspended_job_holds_a_group() {
    let test = Test::start();
    third_party::install(&test);
    let groups = |job: &Job| objects(&test, VOLCANO, "podgroups", &job.name);
    let [finished, suspended] = ["finished", "suspended"].map(|name| {
        let job = test.submit(gate(&test, Manifest::example("volcano").named(name)));
        schedule(&test, &job, 2);
        job
    });
    for job in [&finished, &suspended] {
        running(&test, job, 2);
        let expected = json!({"minMember": 2, "minResources": {"nvidia.com/gpu": "2"}, "queue": "research"});
        assert_eq!(groups(job)[0]["spec"], expected);
    }

    finish(&test, &finished);
    let suspend = || suspended.patch("spec: {suspend: true}");
    while_stopping(&test, &suspended, suspend, || assert_eq!(groups(&suspended).len(), 1));
    finished.succeeds();
    wait_until("the groups to go", || groups(&finished).is_empty() && groups(&suspended).is_empty());

    wait_until("the pods to go", || suspended.pods().is_empty());
    suspended.patch("spec: {suspend: false}");
    wait_until("new pods", || !suspended.pods().is_empty());
    assert_eq!(groups(&suspended).len(), 1);
}

#[test]
fn a_replacement_joins_the_gangs_group_on_the_gangs_quota() {
    let test = Test::start();
    third_party::install(&test);
    let job = test.submit(queued(gate(&test, Manifest::example("volcano"))));
    let kueue = Kueue(&test, &job.name);
    kueue.admit(None);
    schedule(&test, &job, 2);
    running(&test, &job, 2);
    let uids = || {
        [kueue.workloads(), objects(&test, VOLCANO, "podgroups", &job.name)]
            .concat()
            .into_iter()
            .map(|object| object["metadata"]["uid"].clone())
    };
    let (before, first) = (Vec::from_iter(uids()), job.pods());

    test.kubectl(&["delete", "pod", name(&first[1])]);
    kueue.hears("PodsReady", "False", "WaitForRecovery");
    schedule(&test, &job, 2);
    running(&test, &job, 4);
    kueue.hears("PodsReady", "True", "Recovered");

    let pods = job.pods();
    assert_eq!((&pods[0]["metadata"]["uid"], Vec::from_iter(uids())), (&first[0]["metadata"]["uid"], before));
    for annotation in ["scheduling.k8s.io/group-name", "kueue.x-k8s.io/workload"] {
        assert_eq!(
            text(&pods[1]["metadata"]["annotations"][annotation]),
            first[1]["metadata"]["annotations"][annotation]
        );
    }
}

#[test]
fn a_job_waits_for_a_kind_that_is_installed_after_the_operator() {
    let test = Test::alone();
    third_party::uninstall(&test);
    cluster::restart_operator();
    let kinds = [("volcano", VOLCANO), ("coscheduling", COSCHEDULING), ("kai", KAI), ("kueue", KUEUE)];
    let jobs = kinds.map(|(name, api_version)| {
        let manifest = Manifest::new(name, "command: ['true']");
        let job = test.submit(match name {
            "kueue" => queued(manifest),
            gang => manifest.with(&format!("scheduling: {{gang: {gang}}}")),
        });
        let why = format!("{api_version}, which this cluster lacks");
        job.wait(&why, |status| text(&status["message"]).contains(&why));
        job
    });
    assert!(test.list("pods").is_empty());

    third_party::install(&test);

    Kueue(&test, "kueue").admit(None);
    jobs[..3].iter().for_each(|job| schedule(&test, job, 1));
    for job in &jobs {
        job.succeeds();
    }
}

#[test]
fn pods_join_their_group_as_each_scheduler_expects() {
    let test = Test::start();
    third_party::install(&test);
    let (annotation, label) = ("annotations", "labels");
    for (gang, api_version, scheduler, (place, key), queue) in [
        ("volcano", VOLCANO, "volcano", (annotation, "scheduling.k8s.io/group-name"), json!("named")),
        (
            "coscheduling",
            COSCHEDULING,
            "scheduler-plugins-scheduler",
            (label, "scheduling.x-k8s.io/pod-group"),
            json!(null),
        ),
        ("kai", KAI, "kai-scheduler", (annotation, "pod-group-name"), json!("labelled")),
    ] {
        let spec = format!("{{command: ['true'], replicas: 3, scheduling: {{gang: {gang}}}}}");
        let mut manifest = Manifest::new(gang, &spec).with("resources: {requests: {cpu: 0.5}}");
        match gang {
            "volcano" => manifest.0["spec"]["scheduling"]["queue"] = queue.clone(),
            "kai" => manifest.0["metadata"]["labels"] = json!({"kai.scheduler/queue": queue}),
            _ => {}
        }
        let job = test.submit(manifest);
        let pods = wait_for("the whole gang", || Some(job.pods()).filter(|pods| pods.len() == 3));

        let group = &objects(&test, api_version, "podgroups", gang)[0];
        assert_eq!((&group["spec"]["minMember"], &group["spec"]["queue"]), (&json!(3), &queue));
        assert_eq!(group["spec"]["stalenessGracePeriod"] == "1800s", gang == "kai");
        for pod in pods {
            assert_eq!(pod["spec"]["schedulerName"], scheduler);
            assert_eq!(pod["metadata"][place][key], name(group));
        }
    }
}
