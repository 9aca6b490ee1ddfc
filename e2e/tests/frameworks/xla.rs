//! torch_xla on its CPU devices, between which no collective works.

use crate::pytorch::assert_one_gang;
use crate::support::{Manifest, Test, text};

fn example() -> Manifest {
    Manifest::example("xla").environment("xla")
}

#[test]
fn mp_fn_runs_on_four_devices() {
    let test = Test::start();
    let expected = [0, 1, 2, 3].map(|rank| format!("{rank} of 4 reached {}.000", rank + 1));
    assert_eq!(test.submit(example()).succeeds().printed("process "), expected);
}

#[test]
fn mp_fn_runs_on_one_device() {
    let test = Test::start();
    assert_one_gang(&test.submit(example().with("launcher: {processesPerReplica: 1}")), 1);
}

#[test]
fn a_script_with_no_mp_fn_is_told_so() {
    let test = Test::start();
    test.write("train_xla.py", "def main(): pass");
    let job = test.submit(test.share(example().with("failurePolicy: {maxRestarts: 0}"), "/workspace"));

    let status = job.reaches("Failed");
    assert!(text(&status["failures"][0]["message"]).contains("train_xla.py has no _mp_fn"), "{status}");
}

#[test]
fn ignite_on_xla() {
    let test = Test::start();
    let spec = "{replicas: 1, launcher: {type: XLA, processesPerReplica: 1}}";
    let job = test.submit(Manifest::example("ignite").environment("xla-2.6").with(spec));

    assert_one_gang(&job, 1);
    assert_eq!(job.printed("announced by "), ["rank 0"]);
    assert_eq!(job.printed("on xla-tpu: "), ["r0 sum 1 names ['r0'] last r0 even 1"]);
}
