//! A gang that breaks comes back, at the right cost and with the right cause.

use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

use crate::gated::{gated, running, signal};
use crate::support::{Job, Manifest, Test, cluster, name, text, wait_until};

/// Ranks that checkpoint on SIGTERM, and exit 0 after it.
const OBLIGING: &str = "trap 'note saving; sleep 2; note saved; exit 0' TERM
    note start $MUSTER_RESTARTS; [ $MUSTER_RESTARTS != 0 ] || await never";

fn pod_on(job: &Job, node: &str) -> Value {
    job.pods().into_iter().find(|pod| pod["spec"]["nodeName"] == node).unwrap()
}

fn replica(pod: &Value) -> &str {
    text(&pod["metadata"]["labels"]["muster.dev/replica"])
}

#[test]
fn a_crash_is_restarted_in_place_and_blamed_on_the_first_rank_to_break() {
    let test = Test::start();
    let script = "note start $MUSTER_RESTARTS; [ $MUSTER_RESTARTS = 0 ] || { await go; exit 0; }
        await crash; if [ $RANK = 3 ]; then echo CUDA error; kill -SEGV $$; fi; sleep 0.5; exit 1";
    let job = test.submit(
        test.scripted("crash", script, "{replicas: 2, accelerator: {type: GPU, count: 2}}").across_nodes(),
    );
    job.reaches("Running");
    test.write("crash", "");
    job.noted(4, "start 1");

    let status = job.says("rank 3 (replica 1 on node");
    let failure = &status["failures"][0];
    assert_eq!((&failure["exitCode"], text(&failure["message"])), (&139.into(), "CUDA error"));
    assert_eq!(failure["pod"], name(&job.pods()[1]));
    wait_until("the Event", || {
        job.events().iter().any(|event| text(&event["message"]).contains("CUDA error"))
    });
    test.write("go", "");
    assert_eq!(job.reaches("Succeeded")["attempt"], 1);
    assert_eq!(job.account(), (vec!["Signal 1 charged".into()], 1, 0));
}

#[test]
fn a_relapse_or_the_recreate_strategy_gets_new_pods() {
    let test = Test::start();
    let script = "[ $RANK != $MUSTER_RESTARTS ]";
    let jobs = [("relapse", "InPlace", 2), ("recreate", "Recreate", 3)].map(|(name, strategy, attempts)| {
        let spec = format!("{{replicas: 2, failurePolicy: {{restartStrategy: {strategy}}}}}");
        (test.submit(test.scripted(name, script, &spec)), attempts)
    });
    for (job, attempts) in jobs {
        assert_eq!(job.reaches("Succeeded")["attempt"], attempts);
        assert_eq!(job.account(), (vec!["Error 0 charged".into(), "Error 1 charged".into()], 2, 0));
    }
}

#[test]
fn a_deleted_pod_restarts_all_ranks_for_free_after_they_have_saved_together() {
    let test = Test::start();
    // No rank gets past saving until all three are at it.
    let script = OBLIGING
        .replace("sleep 2", "touch /shared/$MUSTER_JOB.$RANK; for r in 0 1 2; do await $MUSTER_JOB.$r; done");
    let jobs =
        [("follower", true, 2), ("leader", true, 0), ("plain", false, 1)].map(|(name, agent, victim)| {
            let spec =
                format!("{{replicas: 3, launcher: {{agent: {agent}}}, failurePolicy: {{maxRestarts: 0}}}}");
            (test.submit(test.scripted(name, &script, &spec)), victim)
        });
    for (job, victim) in &jobs {
        job.noted(3, "start 0");
        job.reaches("Running");
        test.kubectl(&["delete", "pod", "--wait=false", name(&job.pods()[*victim])]);
    }
    for (job, victim) in jobs {
        assert_eq!(job.reaches("Succeeded")["attempt"], if job.name == "plain" { 2 } else { 1 });
        assert_eq!(job.account(), (vec![format!("Deleted {victim} free")], 0, 1));
        assert_eq!(job.notes(), ["start 0", "saving", "saved", "start 1"].map(|note| [note; 3]).concat());
    }
}

#[test]
fn the_loss_of_the_leaders_pod_without_warning_is_free() {
    let test = Test::start();
    let job =
        test.submit(test.scripted("abrupt", OBLIGING, "{replicas: 2, failurePolicy: {maxRestarts: 0}}"));
    job.noted(2, "start 0");
    test.kubectl(&["delete", "pod", "--force", "--grace-period=0", name(&job.pods()[0])]);
    job.reaches("Succeeded");
    assert_eq!(job.account(), (vec!["Deleted 0 free".into()], 0, 1));
}

#[test]
fn a_force_delete_does_not_cut_short_the_wait_for_a_grace_period_that_had_begun() {
    let test = Test::start();
    let script = "note start $MUSTER_RESTARTS; [ $MUSTER_RESTARTS = 0 ] || exec sleep 2
        trap 'note stopping' TERM; while :; do note saving; sleep 0.5; done";
    let job = test.submit(test.scripted(
        "slow",
        script,
        "podTemplate: {spec: {terminationGracePeriodSeconds: 50}}",
    ));
    job.noted(1, "saving");
    job.reaches("Running");
    test.kubectl(&["delete", "pods", "--all", "--wait=false"]);
    job.noted(1, "stopping");
    test.kubectl(&["delete", "pods", "--all", "--force", "--grace-period=0"]);

    job.reaches("Succeeded");
    assert_eq!(job.notes().last().unwrap(), "start 1", "two gangs ran at once");
    assert_eq!(job.account(), (vec!["Deleted 0 free".into()], 0, 1));
}

#[test]
fn a_start_that_was_never_seen_still_counts() {
    let test = Test::start();
    let script = "trap 'exit 143' TERM; note $MUSTER_RESTARTS; await never";
    // The kubelet says nothing of a container until its hook has ended.
    let hook = "{postStart: {exec: {command: [sh, -c, 'until [ -e /shared/stopped ]; do sleep 0.2; done']}}}";
    let jobs = [("forced", true), ("deleted", false), ("suspended", false)].map(|(name, agent)| {
        let pod = format!("{{spec: {{containers: [{{name: trainer, lifecycle: {hook}}}]}}}}");
        test.submit(test.scripted(
            name,
            script,
            &format!("{{launcher: {{agent: {agent}}}, podTemplate: {pod}}}"),
        ))
    });
    for job in &jobs {
        job.noted(1, "0");
    }
    let [forced, deleted, suspended] = &jobs;
    test.kubectl(&["delete", "pod", "--force", "--grace-period=0", name(&forced.pods()[0])]);
    test.kubectl(&["delete", "pod", "--wait=false", name(&deleted.pods()[0])]);
    suspended.patch("spec: {suspend: true}");
    suspended.wait("the edit", |status| status["observedGeneration"] == 2);
    test.write("stopped", "");
    wait_until("its pod to go", || suspended.pods().is_empty());
    suspended.patch("spec: {suspend: false}");

    wait_until("the next starts", || jobs.iter().all(|job| job.notes().len() == 2));
    assert_eq!(jobs.map(|job| job.notes()), [["0", "1"]; 3]);
}

#[test]
fn a_secret_that_is_deleted_before_the_pods_start_is_made_again() {
    let mut test = Test::start();
    test.afterwards(&["label", "node1", "example.org/keyless-"]);
    let spec = "
command: ['true']
replicas: 2
failurePolicy: {startTimeoutSeconds: 90}
podTemplate: {spec: {nodeSelector: {example.org/keyless: open}}}";
    let job = test.submit(Manifest::new("keyless", spec));
    wait_until("its pods", || job.pods().len() == 2);

    test.kubectl(&["delete", "secrets", "--all"]);
    cluster::run(&["label", "node1", "example.org/keyless=open"]);

    assert_eq!(job.succeeds().account(), (vec![], 0, 0));
}

#[test]
fn preemption_by_the_scheduler_is_free() {
    let mut test = Test::start();
    cluster::run(&["advertise", "node1", "example.org/contested=2"]);
    test.kubectl(&["create", "priorityclass", "urgent", "--value=100"]);
    test.afterwards(&["kubectl", "delete", "priorityclass", "urgent"]);
    let spec =
        "{accelerator: {type: GPU, resourceName: example.org/contested}, failurePolicy: {maxRestarts: 0}}";
    let job = test.submit(test.scripted("humble", OBLIGING, spec).with("replicas: 2"));
    job.noted(2, "start 0");

    test.submit(
        test.scripted("urgent", "true", spec).with("podTemplate: {spec: {priorityClassName: urgent}}"),
    )
    .succeeds();
    job.reaches("Succeeded");
    let (failures, restarts, disruptions) = job.account();
    assert!(failures[0].starts_with("Preempted") && (restarts, disruptions) == (0, 1), "{failures:?}");
}

#[test]
fn a_drain_is_free() {
    let mut test = Test::alone();
    test.afterwards(&["kubectl", "uncordon", "node2"]);
    let job = test.submit(
        test.scripted("drained", OBLIGING, "{replicas: 2, failurePolicy: {maxRestarts: 0}}").across_nodes(),
    );
    job.noted(2, "start 0");
    let victim = pod_on(&job, "node2");
    test.kubectl(&["drain", "node2", "--delete-emptydir-data", "--pod-selector=muster.dev/job=drained"]);

    job.reaches("Succeeded");
    assert_eq!(job.account(), (vec![format!("Evicted {} free", replica(&victim))], 0, 1));
    assert_eq!(job.notes().iter().filter(|note| *note == "saved").count(), 2);
}

#[test]
fn a_node_that_is_cut_off_is_left_behind_and_its_rank_never_meets_the_new_gang() {
    let mut test = Test::alone();
    test.afterwards(&["kubectl", "wait", "--for=condition=Ready", "--timeout=5m", "node/node2"]);
    test.afterwards(&["reconnect", "node2"]);
    // The operator must not be on the node that is lost.
    test.afterwards(&["kubectl", "uncordon", "node2"]);
    test.kubectl(&["cordon", "node2"]);
    cluster::restart_operator();
    let spec = "{replicas: 2, failurePolicy: {maxRestarts: 0}, podTemplate: {spec: {terminationGracePeriodSeconds: 2}}}";
    // In these the leader is on the healthy node, and its rank fails first, as when its collective breaks.
    let peers = ["InPlace", "Recreate"].map(|strategy| {
        let name = strategy.to_lowercase();
        let apart = format!(
            "
failurePolicy: {{restartStrategy: {strategy}}}
podTemplate:
  spec:
    affinity:
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          - {{topologyKey: kubernetes.io/hostname, labelSelector: {{matchLabels: {{muster.dev/job: {name}}}}}}}"
        );
        let peer = test.submit(gated(&test, &name, spec).with(&apart));
        wait_until("its leader's node", || peer.pods().first().is_some_and(|pod| pod["spec"]["nodeName"] == "node1"));
        peer
    });
    test.kubectl(&["uncordon", "node2"]);

    let script = "note start $MUSTER_RESTARTS; while [ ! -e /shared/go ]; do note beat $MUSTER_RESTARTS; sleep 1; done";
    let job = test.submit(test.scripted("island", script, spec).across_nodes());
    job.reaches("Running");
    for peer in &peers {
        running(&test, peer, 2);
    }
    test.kubectl(&["wait", "--for=condition=Ready", "--timeout=5m", "pods", "--all"]);
    let victim = pod_on(&job, "node2");
    cluster::run(&["cut", "node2"]);
    sleep(Duration::from_secs(1));
    for peer in &peers {
        signal(&test, peer, "exit.0", "1");
    }

    for peer in &peers {
        peer.wait("the blame", |status| status["failures"].is_array());
        assert_eq!(peer.account(), (vec!["NodeLost 1 free".into()], 0, 1));
    }
    job.noted(2, "start 1");
    assert!(job.pods().iter().any(|pod| name(pod) == name(&victim)), "no kubelet can have confirmed its end");
    cluster::run(&["reconnect", "node2"]);
    wait_until("the old pod to go", || job.pods().len() == 2);
    test.write("go", "");
    job.reaches("Succeeded");
    assert_eq!(job.account(), (vec![format!("NodeLost {} free", replica(&victim))], 0, 1));
    assert!(job.notes().iter().skip_while(|note| *note != "start 1").all(|note| note.ends_with(" 1")));
}

#[test]
fn pytorch_ends_with_the_same_weights_after_a_kill_an_eviction_and_a_dead_operator() {
    let test = Test::alone();
    let digits = |name: &str| {
        let spec = format!(
            "{{accelerator: {{count: 1}}, hyperparameters: {{epochs: 24, checkpoints: /shared/{name}}}}}"
        );
        test.share(Manifest::example("digits").named(name).environment("torch").with(&spec), "/shared")
            .across_nodes()
    };
    let calm = test.submit(digits("calm"));
    let job = test.submit(digits("stormy").with("hyperparameters: {pause: 0.7}"));
    // Each blow falls on a gang that has made progress since the last.
    let training_in = |start: u32| {
        job.wait("the start", |status| status["phase"] == "Running" && status["progress"]["starts"] == start);
        let saved = || std::fs::read(test.folder.join("stormy/digits.pt")).ok();
        let before = saved();
        wait_until("an epoch", || saved() != before);
        job.pods()
    };

    let pods = training_in(1);
    test.kubectl(&["exec", name(&pods[1]), "--", "killall", "-KILL", "python"]);
    training_in(2);
    test.evict(name(&pods[0]));
    job.wait("the eviction", |status| status["disruptions"] == 1);
    cluster::run(&[
        "kubectl",
        "-n",
        cluster::OPERATOR_NAMESPACE,
        "delete",
        "pods",
        "--all",
        "--force",
        "--grace-period=0",
    ]);
    training_in(3);

    job.reaches("Succeeded");
    job.lets_go();
    assert_eq!(job.account(), (vec!["Signal 1 charged".into(), "Evicted 0 free".into()], 1, 1));
    let weights = calm.succeeds().printed("weight norms ");
    assert_eq!((job.printed("weight norms "), weights.len()), (weights.clone(), 1));
}
