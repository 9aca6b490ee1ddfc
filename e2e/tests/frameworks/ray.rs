//! The `Ray` launcher with the real Ray.

use crate::pytorch::assert_one_gang;
use crate::support::{Manifest, Test, text, wait_until};

/// Ray sizes its object store by the machine's memory, which all pods here share.
const SMALL: &str =
    "{launcher: {args: [--object-store-memory=100000000]}, resources: {requests: {cpu: 0.1}}}";

/// Notes the pod of a task on each node. With `kill`, the first start then has replica 1's raylet killed.
const ON_EVERY_NODE: &str = "
import os, signal, sys, time, ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

@ray.remote(num_cpus=0, max_retries=0)
def visit(kill):
    if kill and os.environ['NODE_RANK'] == '1':
        os.kill(int(os.environ['RAY_RAYLET_PID']), signal.SIGKILL)
    return os.environ['NODE_RANK']

ray.init()
kill = 'kill' in sys.argv and os.environ['MUSTER_RESTARTS'] == '0'
tasks = [visit.options(scheduling_strategy=On(node['NodeID'], soft=False)).remote(kill) for node in ray.nodes()]
if kill:
    # A program that shrugs off the loss, and exits 0.
    ray.wait(tasks, num_returns=len(tasks), timeout=20)
else:
    print('visited', *sorted(ray.get(tasks)))
";

const SAVING: &str = "
import pathlib, signal, sys, time, ray
ray.init()
state = ray.remote(lambda: 'saved')
def save(*_):
    pathlib.Path('/shared/ray.notes').write_text(ray.get(state.remote()))
    sys.exit()
signal.signal(signal.SIGTERM, save)
pathlib.Path('/shared/ray.notes').write_text('training')
time.sleep(600)
";

fn example() -> Manifest {
    Manifest::example("ray").with(SMALL).environment("ray").across_nodes()
}

fn running(test: &Test, script: &str, args: &str) -> Manifest {
    test.write("program.py", script);
    test.share(example().with(&format!("command: [python, /shared/program.py, {args}]")), "/shared")
}

#[test]
fn ray_train_forms_one_group_of_two_workers() {
    let test = Test::alone();
    assert_one_gang(&test.submit(example()), 2);
}

#[test]
fn a_dead_node_is_a_failure_and_then_a_task_runs_on_every_pod() {
    let test = Test::alone();
    let job = test.submit(running(&test, ON_EVERY_NODE, "kill"));

    let status = job.reaches("Succeeded");
    assert_eq!(status["restarts"], 1);
    assert!(text(&status["failures"][0]["message"]).contains("raylet"), "{status}");
    assert_eq!(job.printed("visited "), ["0 1"]);
}

#[test]
fn a_lost_pod_is_replaced_alone_and_its_node_joins_the_new_cluster() {
    let test = Test::alone();
    let script = ON_EVERY_NODE.replace(
        "ray.init()",
        "ray.init(); print('joined'); time.sleep(600 * (os.environ['MUSTER_RESTARTS'] == '0'))",
    );
    let job = test.submit(running(&test, &script, "visit"));
    wait_until("the cluster", || !job.printed("joined").is_empty());
    test.kubectl(&["delete", "pod", "--selector", "muster.dev/replica=1"]);

    assert_eq!(job.reaches("Succeeded")["attempt"], 1);
    assert_eq!(
        (job.account().0, job.printed("visited ")),
        (vec!["Deleted 1 free".into()], vec!["0 1".into()])
    );
}

#[test]
fn a_node_that_cannot_start_fails_the_job_with_its_cause() {
    let test = Test::start();
    let job = test
        .submit(example().with("{launcher: {args: [--no-such-option]}, failurePolicy: {maxRestarts: 0}}"));

    let status = job.reaches("Failed");
    assert!(status["failures"][0].to_string().contains("--no-such-option"), "{status}");
}

#[test]
fn the_nodes_outlast_a_program_that_saves_on_sigterm() {
    let test = Test::alone();
    let job = test.submit(running(&test, SAVING, "save"));
    job.noted(1, "training");

    job.patch("spec: {suspend: true}");
    job.lets_go();
    assert_eq!(job.notes(), ["saved"]);
}

#[test]
fn a_submitted_job_saves_on_sigterm() {
    let test = Test::alone();
    let command = "command: [ray, job, submit, --, python, /shared/program.py]";
    let job = test.submit(running(&test, SAVING, "save").with(command));
    job.noted(1, "training");

    job.patch("spec: {suspend: true}");
    job.lets_go();
    assert_eq!(job.notes(), ["saved"]);
}
