//! A lost pod is replaced alone, and its ranks never run beside the next start's.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Job, Manifest, Test, cluster, items, name, text, wait_for, wait_until};

/// Each rank notes its start five times a second, and goes on for a while after SIGTERM.
const LEDGER: &str = "trap 'left=5' TERM; left=-1
    while [ ! -e /shared/go -a $((left--)) != 0 ]; do note $MUSTER_RESTARTS $RANK; sleep 0.2; done
    [ ! -e /shared/go ] || echo step 9 loss 0.5";

fn ledger(test: &Test, name: &str, lost_seconds: u32) -> Manifest {
    let policy = format!("{{maxRestarts: 0, lostTimeoutSeconds: {lost_seconds}}}");
    test.scripted(name, LEDGER, &format!("{{replicas: 2, failurePolicy: {policy}}}"))
}

/// Waits for both ranks of this start.
#[track_caller]
fn both_write(job: &Job, start: u32) {
    (0..2).for_each(|rank| job.noted(1, &format!("{start} {rank}")));
}

#[track_caller]
fn assert_one_start_at_a_time(job: &Job) {
    let starts = Vec::from_iter(
        job.notes().iter().map(|note| note.split(' ').next().unwrap().parse::<u32>().unwrap()),
    );
    assert!(starts.is_sorted(), "{}: an old rank wrote after a new one had started: {starts:?}", job.name);
}

/// Puts the operator on node1, which no test loses.
pub fn shelter_operator(test: &Test) {
    if cluster::operator_pods().iter().any(|pod| pod["spec"]["nodeName"] != "node1") {
        test.kubectl(&["cordon", "node2"]);
        cluster::restart_operator();
        test.kubectl(&["uncordon", "node2"]);
    }
}

/// Runs jobs with each replica on the node given for it.
fn place<'a, const N: usize>(test: &'a Test, jobs: [(Manifest, [&str; 2]); N]) -> [Job<'a>; N] {
    shelter_operator(test);
    test.kubectl(&["cordon", "node1", "node2"]);
    let jobs = jobs.map(|(manifest, nodes)| {
        let job = test.submit(manifest);
        let pods = wait_for("its pods", || Some(job.pods()).filter(|pods| pods.len() == 2));
        let bindings = pods.iter().zip(nodes).map(|(pod, node)| {
            json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name(pod)}, "target": {"name": node}}).to_string()
        });
        test.try_kubectl(&["create", "-f", "-"], &bindings.collect::<String>()).unwrap();
        job
    });
    test.kubectl(&["uncordon", "node1", "node2"]);
    for job in &jobs {
        job.reaches("Running");
    }
    jobs
}

/// A test that has the cluster to itself, and leaves its nodes as they were.
pub fn disturbing() -> Test {
    let mut test = Test::alone();
    test.afterwards(&["kubectl", "wait", "--for=condition=Ready", "--timeout=5m", "node/node2"]);
    test.afterwards(&["kubectl", "uncordon", "node1", "node2"]);
    for undo in [["thaw", "node2"], ["reconnect", "node2"], ["filter", "node1"], ["filter", "node2"]] {
        test.afterwards(&undo);
    }
    test
}

/// The pod that stands for this replica now.
fn pod(job: &Job, replica: u32) -> Value {
    let label = replica.to_string();
    let is_current = |pod: &Value| {
        pod["metadata"]["labels"]["muster.dev/replica"] == *label
            && pod["metadata"]["deletionTimestamp"].is_null()
    };
    wait_for("its pod", || job.pods().into_iter().find(is_current))
}

fn uid(job: &Job, replica: u32) -> String {
    text(&pod(job, replica)["metadata"]["uid"]).into()
}

pub fn remedies(status: &Value) -> Vec<&str> {
    items(&status["failures"]).iter().map(|failure| text(&failure["remedy"])).collect()
}

#[test]
fn pytorch_ends_with_the_same_weights_and_keeps_its_other_pod_through_each_kind_of_loss() {
    let test = disturbing();
    let digits = |name: &str| {
        let spec = format!(
            "{{accelerator: {{count: 1}}, hyperparameters: {{epochs: 50, checkpoints: /shared/{name}}}}}"
        );
        test.share(Manifest::example("digits").named(name).environment("torch").with(&spec), "/shared")
    };
    let weights = test.submit(digits("calm")).succeeds().printed("weight norms ");
    let spec = "{hyperparameters: {pause: 0.7}, failurePolicy: {lostTimeoutSeconds: 10}, resources: {limits: {cpu: 1, memory: 700Mi}}}";
    let [job] = place(&test, [(digits("stormy").with(spec), ["node1", "node2"])]);
    let saved = || std::fs::read(test.folder.join("stormy/digits.pt")).ok();
    // Each blow falls on a gang that has made progress since the last.
    let lose = |replica: u32, reason: &str, blow: &dyn Fn(&str)| {
        let before = saved();
        wait_until("an epoch", || saved() != before);
        let (victim, survivor) = (pod(&job, replica), uid(&job, 1 - replica));
        blow(name(&victim));
        let status = job.wait(reason, |status| {
            let last = items(&status["failures"]).last().unwrap_or(&Value::Null);
            last["pod"] == name(&victim) && last["downSeconds"].is_number()
        });
        let failure = items(&status["failures"]).last().unwrap();
        assert_eq!([&failure["reason"], &failure["remedy"]], [reason, "ReplacePod"]);
        assert_eq!((uid(&job, 1 - replica), &status["attempt"]), (survivor, &json!(1)));
    };
    let delete = |victim: &str| drop(test.kubectl(&["delete", "pod", "--wait=false", victim]));

    test.kubectl(&["cordon", "node1"]);
    lose(1, "Evicted", &|victim| {
        test.evict(victim);
    });
    // On cgroup v1 the kernel kills one process, and the whole pod dies only if that is the agent.
    lose(1, "OutOfMemory", &|victim| {
        let fill = "echo 1000 >/proc/1/oom_score_adj; exec dd if=/dev/zero of=/dev/shm/fill bs=1M count=1000";
        test.try_kubectl(&["exec", victim, "--", "sh", "-c", fill], "").unwrap_err();
    });
    test.kubectl(&["uncordon", "node1"]);
    lose(1, "NodeLost", &|_| drop(cluster::run(&["freeze", "node2"])));
    cluster::run(&["thaw", "node2"]);
    assert_eq!(job.says("avoiding node2")["avoidedNodes"], json!(["node2"]));

    // An avoided node is still used when no other will do.
    test.kubectl(&["cordon", "node1"]);
    lose(0, "Deleted", &delete);
    test.kubectl(&["uncordon", "node1"]);
    lose(0, "NodeLost", &|_| drop(cluster::run(&["cut", "node2"])));
    cluster::run(&["reconnect", "node2"]);

    let status = job.reaches("Succeeded");
    job.lets_go();
    assert_eq!([&status["restarts"], &status["disruptions"]], [1, 4]);
    assert_eq!((job.printed("weight norms "), weights.len()), (weights.clone(), 1));
    let reasons = Vec::from_iter(job.events().iter().map(|event| text(&event["reason"]).to_owned()));
    assert!(
        ["ReplacingPod", "AvoidingNode"].iter().all(|reason| reasons.contains(&reason.to_string())),
        "{reasons:?}"
    );
}

#[test]
fn no_old_rank_writes_after_a_new_one_whichever_side_is_cut_and_whenever_the_cut_heals() {
    let test = disturbing();
    // The cut heals after 20 s: once some jobs have recovered, while others do, and before the last notices.
    let timeouts = [10, 10, 14, 15, 16, 17, 18, 19, 30];
    let jobs = std::array::from_fn::<_, 9, _>(|at| {
        let nodes = if at % 2 == 0 { ["node1", "node2"] } else { ["node2", "node1"] };
        (ledger(&test, &format!("cut-{at}"), timeouts[at]), nodes)
    });
    let jobs = place(&test, jobs);
    let pods = |job: &Job| [uid(job, 0), uid(job, 1)];
    let first_pods = Vec::from_iter(jobs.iter().map(pods));
    cluster::run(&["cut", "node2"]);
    sleep(Duration::from_secs(20));
    cluster::run(&["reconnect", "node2"]);

    let (patient, others) = jobs.split_last().unwrap();
    for job in others {
        // A restart in place that begins as the cut heals can be overtaken by a replacement, which is start 2.
        wait_until("both ranks to start again", || {
            let notes = job.notes();
            (1..=2).any(|start| (0..2).all(|rank| notes.contains(&format!("{start} {rank}"))))
        });
    }
    wait_until("the old pods to go", || {
        jobs.iter().all(|job| job.pods().len() == 2 && job.status()["phase"] == "Running")
    });
    test.write("go", "");
    for (at, job) in jobs.iter().enumerate() {
        assert_eq!(job.reaches("Succeeded")["attempt"], 1);
        let kept = [0, 1].map(|replica| pods(job)[replica] == first_pods[at][replica]);
        // The pod on node1 stays, unless the cut heals in time for the operator to hear both sides: then the leader does.
        assert!(kept[at % 2] || (timeouts[at] > 15 && kept[0]), "{}: {kept:?}", job.name);
        assert_one_start_at_a_time(job);
    }
    assert_eq!([jobs[0].account().0, jobs[1].account().0], [["NodeLost 1 free"], ["NodeLost 0 free"]]);
    assert_eq!((patient.account(), pods(patient)), ((vec![], 0, 0), first_pods[8].clone()));
}

#[test]
fn a_reset_restarts_nothing_and_a_loss_in_one_direction_never_has_two_starts_at_once() {
    let test = disturbing();
    let jobs = place(
        &test,
        [
            (ledger(&test, "leader-mute", 10), ["node2", "node1"]),
            (ledger(&test, "member-mute", 10), ["node1", "node2"]),
        ],
    );
    let to_leader = ["-p", "tcp", "--dport", "29390"];
    for node in ["node1", "node2"] {
        cluster::run(
            &[&["filter", node][..], &to_leader, &["-j", "REJECT", "--reject-with", "tcp-reset"]].concat(),
        );
        sleep(Duration::from_secs(2));
        cluster::run(&["filter", node]);
    }
    sleep(Duration::from_secs(12));
    assert!(
        jobs.iter().all(|job| job.notes().iter().all(|note| note.starts_with("0 "))),
        "a reset restarted the ranks"
    );

    // Nothing that node2's pods send gets out, though they still hear the others and their kubelet is well.
    test.kubectl(&["cordon", "node2"]);
    cluster::run(&["filter", "node2", "-o", "eth0", "-j", "DROP"]);
    for job in &jobs {
        both_write(job, 1);
    }
    test.write("go", "");
    for job in &jobs {
        assert_eq!(remedies(&job.reaches("Succeeded")), ["ReplacePod"]);
        assert_one_start_at_a_time(job);
    }
}

#[test]
fn a_leader_that_only_its_peers_cannot_reach_is_replaced_unless_its_ranks_have_finished() {
    let test = disturbing();
    let script = "note $MUSTER_RESTARTS $RANK; until [ -e /shared/finish ]; do sleep 0.2; done";
    let short = test.scripted("short", script, "{replicas: 2, failurePolicy: {lostTimeoutSeconds: 10}}");
    let [long, short] = place(&test, [ledger(&test, "long", 10), short].map(|job| (job, ["node2", "node1"])));
    test.kubectl(&["cordon", "node2"]);
    cluster::run(&["filter", "node2", "-p", "tcp", "--dport", "29390", "-j", "DROP"]);
    test.write("finish", "");
    long.wait("new pods", |status| status["attempt"] == 2);
    cluster::run(&["filter", "node2"]);

    assert_eq!((short.reaches("Succeeded")["attempt"].as_u64(), short.notes().len()), (Some(1), 2));
    test.write("go", "");
    let status = long.reaches("Succeeded");
    assert_eq!((&status["avoidedNodes"], &status["restarts"]), (&json!(["node2"]), &json!(0)));
    assert_one_start_at_a_time(&long);
}

#[test]
fn an_operator_that_cannot_reach_the_agents_or_is_down_recovers_late_but_rightly() {
    let mut test = disturbing();
    test.restore_operator_afterwards();
    let [unreached, forsaken, waiting] = place(
        &test,
        ["unreached", "forsaken", "waiting"].map(|name| (ledger(&test, name, 30), ["node2"; 2])),
    );
    let delete = |job: &Job, replica| test.kubectl(&["delete", "pod", name(&pod(job, replica))]);
    let survivors = [uid(&unreached, 1), uid(&waiting, 0)];

    test.kubectl(&["cordon", "node1"]);
    cluster::run(&["filter", "node1", "-p", "tcp", "--dport", "29391", "-j", "DROP"]);
    delete(&unreached, 0);
    both_write(&unreached, 1);
    unreached.wait("its recovery", |status| status["failures"][0]["downSeconds"].is_number());
    test.kubectl(&["uncordon", "node1"]);

    cluster::scale_operator(0);
    delete(&forsaken, 1);
    wait_until("the survivor to give its node up", || forsaken.pods()[0]["status"]["phase"] == "Failed");
    delete(&waiting, 1);
    cluster::scale_operator(1);
    for job in [&forsaken, &waiting] {
        both_write(job, 1);
    }
    test.write("go", "");
    for (job, victim, remedy) in
        [(&unreached, 0, "ReplacePod"), (&forsaken, 1, "NewPods"), (&waiting, 1, "ReplacePod")]
    {
        assert_eq!(remedies(&job.reaches("Succeeded")), [remedy]);
        assert_eq!(job.account(), (vec![format!("Deleted {victim} free")], 0, 1));
        assert_one_start_at_a_time(job);
    }
    assert_eq!([uid(&unreached, 1), uid(&waiting, 0)], survivors);
    assert_eq!(unreached.status()["training"]["loss"], "0.5", "the final values need no status port");
}

#[test]
fn all_ranks_save_when_a_node_gives_notice_and_its_pod_moves_though_it_tolerates_the_taint() {
    let mut test = disturbing();
    test.afterwards(&["kubectl", "patch", "node", "node2", "--type=merge", "--patch=spec: {taints: null}"]);
    let script = "trap 'note saving; await saved; note saved; exit 143' TERM; note start $MUSTER_RESTARTS
        [ $MUSTER_RESTARTS != 0 ] || await never";
    let spec = "{replicas: 2, failurePolicy: {maxRestarts: 0}, podTemplate: {spec: {tolerations: [{key: karpenter.sh/disrupted, operator: Exists}]}}}";
    let [job] = place(&test, [(test.scripted("spot", script, spec), ["node1", "node2"])]);
    let survivor = uid(&job, 0);

    test.kubectl(&["taint", "node", "node2", "karpenter.sh/disrupted:NoSchedule"]);
    job.noted(2, "saving");
    wait_until("the replacement", || pod(&job, 1)["spec"]["nodeName"] == "node1");
    test.write("saved", "");

    assert_eq!(remedies(&job.reaches("Succeeded")), ["ReplacePod"]);
    assert_eq!((job.account(), uid(&job, 0)), ((vec!["NodeLeaving 1 free".into()], 0, 1), survivor));
    assert_eq!(job.notes(), ["start 0", "saving", "saved", "start 1"].map(|note| [note; 2]).concat());
}

#[test]
fn several_pods_and_then_a_replacement_are_lost_while_the_ranks_still_save() {
    let test = Test::start();
    let script = "trap 'note saving; await saved; exit 0' TERM; note start $MUSTER_RESTARTS; [ $MUSTER_RESTARTS != 0 ] || await never";
    let spec = "{replicas: 3, failurePolicy: {maxRestarts: 0}, podTemplate: {spec: {terminationGracePeriodSeconds: 600}}}";
    let job = test.submit(test.scripted("many", script, spec));
    // The leader reports the start before the kubelets do, and only they show that a pod is a survivor.
    job.wait("all pods to be ready", |status| status["phase"] == "Running" && status["ready"] == "3/3");
    let (victims, survivor) = ([0, 2].map(|replica| pod(&job, replica)), uid(&job, 1));

    test.kubectl(&["delete", "pod", "--wait=false", name(&victims[0]), name(&victims[1])]);
    job.noted(3, "saving");
    job.says("Replacing pod many-");
    wait_until("both replacements to be up", || {
        [0, 2].iter().all(|replica| pod(&job, *replica)["status"]["phase"] == "Running")
    });
    test.kubectl(&["delete", "pod", name(&pod(&job, 0))]);
    assert_eq!(pod(&job, 0)["metadata"]["labels"]["muster.dev/incarnation"], "2");
    test.write("saved", "");

    assert_eq!(job.reaches("Succeeded")["attempt"], 1);
    assert_eq!((uid(&job, 1), job.account().2), (survivor, 2));
    assert_eq!(job.notes(), ["start 0", "saving", "start 1"].map(|note| [note; 3]).concat());
}

#[test]
fn a_rank_that_always_fails_on_one_node_succeeds_on_another_however_late_it_fails() {
    let test = Test::start();
    let script =
        "[ $RANK = 1 ] || exit 0; [ -e /shared/$MUSTER_JOB.bad ] || echo $NODE >/shared/$MUSTER_JOB.bad
        [ $NODE != $(cat /shared/$MUSTER_JOB.bad) ] || { sleep $AFTER; exit 1; }";
    let jobs = [("soon", 10), ("late", 65)].map(|(name, after)| {
        let node = "{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}";
        test.submit(test.scripted(
            name,
            script,
            &format!("{{replicas: 2, env: [{node}, {{name: AFTER, value: '{after}'}}]}}"),
        ))
    });
    for job in jobs {
        let status = job.reaches("Succeeded");
        assert_eq!((remedies(&status), &status["attempt"]), (vec!["InPlace", "ReplacePod"], &json!(1)));
        assert_eq!(
            (&status["avoidedNodes"], &status["restarts"]),
            (&json!([status["failures"][0]["node"]]), &json!(2))
        );
    }
}

#[test]
fn a_leaders_half_that_is_cut_off_is_fenced_before_the_other_half_goes_on_without_it() {
    let test = disturbing();
    // With its one port each, no node has room for a second pod of the job.
    let spec = "podTemplate: {spec: {containers: [{name: trainer, ports: [{containerPort: 7000, hostPort: 7000}]}]}}";
    let [job] = place(&test, [(ledger(&test, "job", 10).with(spec), ["node2", "node1"])]);
    both_write(&job, 0);
    job.patch("spec: {elastic: {minReplicas: 1, shrinkAfterSeconds: 0, growAfterSeconds: 0}}");
    let survivor = uid(&job, 1);

    cluster::run(&["cut", "node2"]);
    job.noted(1, "1 0");
    let status = job.wait("one replica", |status| status["phase"] == "Running" && status["replicas"] == 1);
    assert_eq!((remedies(&status), uid(&job, 0)), (vec!["Shrink"], survivor.clone()));

    // The operator can do without the agents' port.
    cluster::run(&["filter", "node1", "-p", "tcp", "--dport", "29391", "-j", "DROP"]);
    cluster::run(&["reconnect", "node2"]);
    both_write(&job, 2);
    job.wait("both replicas", |status| status["phase"] == "Running" && status["ready"] == "2/2");
    test.write("go", "");
    let status = job.reaches("Succeeded");
    assert_eq!((&status["attempt"], &status["restarts"], uid(&job, 0)), (&json!(1), &json!(0), survivor));
    assert_one_start_at_a_time(&job);
}
