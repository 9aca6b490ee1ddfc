//! Resizes and spares, on nodes whose devices can run out.

use serde_json::{Value, json};

use crate::kueue::{Kueue, queued};
use crate::support::command_line::muster;
use crate::support::{Job, Manifest, Test, cluster, items, name, text, wait_for, wait_until};
use crate::third_party;

/// Each rank notes its place five times a second. It needs its peers to save, as a collective does.
const LEDGER: &str = r#"trap 'stop=1' TERM
    until [ -e /shared/go -o -n "$stop" ]; do note $MUSTER_RESTARTS $RANK/$WORLD_SIZE $* $(cat /tmp/setup); sleep 0.2; done
    [ -z "$stop" ] || { sleep 0.5; note $MUSTER_RESTARTS saved; }"#;

fn ledger(test: &Test, spec: &str) -> Manifest {
    let common = "{setup: [bash, -c, 'echo -n x >>/tmp/setup'], failurePolicy: {maxRestarts: 0},
        derivedHyperparameters: [{name: accum, expression: 12 // processes}]}";
    test.scripted("job", LEDGER, common).with(spec)
}

/// Gives the nodes this many of a device that only this test uses, and returns the spec that asks for one.
fn devices(test: &Test, counts: [u32; 2]) -> String {
    let resource = format!("example.org/d{}", test.namespace.rsplit('-').next().unwrap());
    for (node, count) in ["node1", "node2"].into_iter().zip(counts) {
        cluster::run(&["advertise", node, &format!("{resource}={count}")]);
        let offered =
            || cluster::get(&format!("/api/v1/nodes/{node}"))["status"]["allocatable"][&resource].clone();
        wait_until("the devices", || text(&offered()) == count.to_string());
    }
    format!("accelerator: {{type: GPU, count: 1, resourceName: {resource}}}")
}

/// Waits until every rank of this size runs with that size's value, in a pod that was set up once.
#[track_caller]
fn runs_at(job: &Job, size: u32) -> Vec<Value> {
    job.wait("the size", |status| status["phase"] == "Running" && status["replicas"] == size);
    let since = job.notes().len();
    wait_until("every rank", || {
        let notes = job.notes();
        let ends = |rank| format!(" {rank}/{size} --accum {} x", 12 / size);
        (0..size).all(|rank| notes[since..].iter().any(|note| note.ends_with(&ends(rank))))
    });
    let pods = wait_for("dense replicas", || Some(replicas(job)).filter(|pods| pods.len() == size as usize));
    let labels = pods.iter().map(|pod| text(&pod["metadata"]["labels"]["muster.dev/replica"]).to_owned());
    assert_eq!(Vec::from_iter(labels), Vec::from_iter((0..size).map(|replica| replica.to_string())));
    pods
}

fn labelled(job: &Job, label: &str) -> Vec<Value> {
    let mut pods = job.pods();
    pods.retain(|pod| {
        pod["metadata"]["labels"][label].is_string() && pod["metadata"]["deletionTimestamp"].is_null()
    });
    pods
}

fn replicas(job: &Job) -> Vec<Value> {
    labelled(job, "muster.dev/replica")
}

fn names(pods: &[Value]) -> Vec<&str> {
    pods.iter().map(name).collect()
}

/// Lets the ranks finish, and checks that no two starts overlapped and that nothing was charged.
#[track_caller]
fn finish(test: &Test, job: &Job) -> Value {
    test.write("go", "");
    let status = job.reaches("Succeeded");
    let starts = Vec::from_iter(
        job.notes().iter().map(|note| note.split(' ').next().unwrap().parse::<u32>().unwrap()),
    );
    assert!(starts.is_sorted(), "an old rank wrote after a new one had started: {starts:?}");
    assert_eq!(status["restarts"], 0);
    status
}

fn remedies(status: &Value) -> Vec<&str> {
    items(&status["failures"]).iter().map(|failure| text(&failure["remedy"])).collect()
}

#[test]
fn a_job_that_had_no_elastic_is_resized_and_keeps_its_pods() {
    let test = Test::start();
    let job = test.submit(ledger(&test, "replicas: 4"));
    let four = runs_at(&job, 4);

    assert_eq!(muster(&test, "resize job 2", 0).out, "job will shrink from 4 to 2 replicas\n");
    assert_eq!(names(&runs_at(&job, 2)), names(&four[..2]));
    assert_eq!(job.notes().iter().filter(|note| *note == "0 saved").count(), 4);

    job.patch("spec: {elastic: {growAfterSeconds: 0}}");
    muster(&test, "resize job 3", 0);
    assert_eq!(names(&runs_at(&job, 3)[..2]), names(&four[..2]));
    let variables = muster(&test, "exec job --rank 2 -- env", 0).out;
    assert!(
        ["RANK=2", "WORLD_SIZE=3"].iter().all(|set| variables.lines().any(|line| line == *set)),
        "{variables}"
    );
    assert!(muster(&test, "status job --ranks", 0).out.lines().count() > 3);

    muster(&test, "resize job 1", 0);
    assert_eq!(names(&runs_at(&job, 1)), names(&four[..1]));
    job.patch("spec: {elastic: {minReplicas: 1, sizes: [1, 2, 4]}}");
    assert!(muster(&test, "resize job 3", 1).err.contains("may have 1, 2 or 4 replicas"));
    muster(&test, "resize job 2", 0);
    runs_at(&job, 2);

    let status = finish(&test, &job);
    assert_eq!(
        (&status["attempt"], &status["disruptions"], &status["failures"]),
        (&json!(1), &json!(0), &Value::Null)
    );
    assert_eq!(job.events().iter().filter(|event| event["reason"] == "Resizing").count(), 4);
}

#[test]
fn a_job_starts_small_grows_into_room_and_shrinks_after_a_loss() {
    let test = Test::start();
    let spec = "{replicas: 4, elastic: {minReplicas: 2, sizes: [2, 3, 4], shrinkAfterSeconds: 3, growAfterSeconds: 1}}";
    let accelerator = devices(&test, [1, 1]);
    let job = test.submit(ledger(&test, spec).with(&accelerator));
    let two = runs_at(&job, 2);
    job.says("with 2 of 4 replicas: 0/2 nodes are available");

    devices(&test, [2, 2]);
    let four = runs_at(&job, 4);
    assert_eq!(names(&four[..2]), names(&two));

    // Replica 0's device goes with it.
    devices(&test, if four[0]["spec"]["nodeName"] == "node1" { [1, 2] } else { [2, 1] });
    test.kubectl(&["delete", "pod", "--wait=false", name(&four[0])]);
    assert_eq!(names(&runs_at(&job, 3)), [name(&four[3]), name(&four[1]), name(&four[2])]);

    wait_until("a pod that waits for room", || labelled(&job, "muster.dev/spare").len() == 1);
    let status = finish(&test, &job);
    assert_eq!((remedies(&status), &status["attempt"]), (vec!["Shrink"], &json!(1)));
    assert!(status["failures"][0]["downSeconds"].is_number());
    wait_until("the waiting pod to go", || job.pods().len() == 3);
}

#[test]
fn with_every_device_taken_a_spare_takes_the_place_of_the_leader_and_of_a_middle_replica() {
    let test = Test::start();
    let accelerator = devices(&test, [3, 2]);
    let job = test.submit(ledger(&test, "{replicas: 3, failurePolicy: {spares: 3}}").with(&accelerator));
    let mut gang = runs_at(&job, 3);
    job.wait("the spares that fit", |status| status["spares"] == "2/3" && status["ready"] == "3/3");
    job.says("a spare is missing: 0/2 nodes are available");
    let rival = test.submit(Manifest::new("rival", "command: [sleep, '600']").with(&accelerator));
    rival.says("cannot be scheduled");

    for replica in [0, 1] {
        let spares = labelled(&job, "muster.dev/spare");
        let victim = name(&gang[replica]).to_owned();
        test.kubectl(&["delete", "pod", "--wait=false", &victim]);
        job.wait("the recovery", |status| {
            items(&status["failures"])
                .last()
                .is_some_and(|last| last["pod"] == victim && last["downSeconds"].is_number())
        });
        let after = runs_at(&job, 3);
        assert!(names(&spares).contains(&name(&after[replica])));
        gang[replica] = after[replica].clone();
        assert_eq!(names(&after), names(&gang));
    }

    devices(&test, [4, 3]);
    job.wait("new spares", |status| status["spares"] == "3/3");
    let status = finish(&test, &job);
    assert_eq!((remedies(&status), &status["attempt"]), (vec!["Spare", "Spare"], &json!(1)));
    wait_until("the spares to go", || job.pods().len() == 3);
}

#[test]
fn kueue_admits_part_of_a_job_and_a_restart_queues_it_again() {
    let test = Test::start();
    third_party::install(&test);
    let spec = "{replicas: 4, elastic: {minReplicas: 2, sizes: [2, 4], growAfterSeconds: 0}, failurePolicy: {spares: 2}}";
    let job = test.submit(queued(ledger(&test, spec)));
    let kueue = Kueue(&test, &job.name);
    let first = kueue.workload();
    let pod_set = &first["spec"]["podSets"][0];
    assert_eq!([&pod_set["minCount"], &pod_set["count"]], [2, 6]);

    kueue.admit_part(3);
    runs_at(&job, 2);
    job.says("its queue admitted 3 of 6 pods");
    job.wait("its one spare", |status| status["spares"] == "1/2");
    assert_eq!(job.pods().len(), 3);

    muster(&test, "restart job", 0);
    wait_until("a new Workload", || kueue.workload()["metadata"]["uid"] != first["metadata"]["uid"]);
    assert_eq!(job.status()["phase"], "Queued");
    kueue.admit_part(4);
    runs_at(&job, 4);
    assert_eq!(job.pods().len(), 4);
    finish(&test, &job);
}

#[test]
fn a_job_that_no_node_could_take_says_so() {
    let test = Test::start();
    let job = test
        .submit(ledger(&test, "{replicas: 2, elastic: {minReplicas: 1}, resources: {requests: {cpu: 500}}}"));
    job.says("would fit none of the present nodes even if they were empty");
}
