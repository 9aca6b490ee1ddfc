//! `muster run` with real NCCL. It needs one NVIDIA GPU, and a `python` with PyTorch, Lightning and scikit-learn.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../../../tests/cli/ran.rs"]
mod ran;
#[allow(dead_code)]
#[path = "../../../tests/cli/support.rs"]
mod support;

use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{Folder, Ran, job, wait_until};

/// Four replicas share the GPU. NCCL allows that only if it takes them for four machines, and then uses sockets.
const GANG: &str = "
replicas: 4
accelerator: {type: GPU, count: 1}
activeDeadlineSeconds: 300
env:
- {name: NCCL_HOSTID, value: replica-$(NODE_RANK)}
- {name: NCCL_SOCKET_IFNAME, value: lo}";
const ENDS_AT_A_HANG: &str = "failurePolicy: {stepTimeoutSeconds: 15, maxRestarts: 0}";

fn start(spec: &str, flags: &str) -> (Folder, Child) {
    assert!(Command::new("nvidia-smi").output().is_ok_and(|it| it.status.success()), "there is no GPU");
    let folder = Folder::with(job(&format!("{spec}{GANG}")));
    folder.write("digits.py", include_str!("../../../examples/digits.py"));
    folder.write("ddp.py", include_str!("ddp.py"));
    folder.write("trainer.py", include_str!("trainer.py"));
    let mut command = folder.command(&format!("run -f job.yaml -o json {flags}"));
    command.envs(std::env::vars().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
    let child = command.spawn().unwrap();
    (folder, child)
}

fn run(spec: &str, flags: &str) -> Ran {
    let (_folder, child) = start(spec, flags);
    child.wait_with_output().unwrap().into()
}

/// The suspect of the failure that ended the run.
fn suspect(ran: &Ran) -> Value {
    serde_json::from_str::<Value>(&ran.out).unwrap()["failures"][0]["suspect"].take()
}

#[test]
fn four_ranks_reach_the_weights_of_one() {
    let [one, four] = [1, 4].map(|replicas| {
        let ran = run("command: [python, digits.py, --epochs, '3']", &format!("--replicas {replicas}"));
        let log = ran.exits(0).says(&format!("rank 0 of {replicas} on cuda:0")).err;
        let norms = log.lines().find_map(|line| line.split_once("weight norms ")).unwrap().1;
        serde_json::from_str::<[f64; 4]>(norms).unwrap()
    });
    assert!(one.iter().zip(four).all(|(one, four)| (one - four).abs() < 1e-9), "{one:?} {four:?}");
}

#[test]
fn a_killed_ranks_gang_starts_again_and_finds_its_memory_free() {
    run("command: [python, ddp.py, kill]", "")
        .exits(0)
        .says("restarting in place: rank 2 in replica 2 died of signal 9")
        .says("after 1 restart");
}

#[test]
fn a_stop_lets_all_ranks_save_at_one_step() {
    let (folder, child) = start("command: [python, ddp.py, endless]", "");
    wait_until("the training", || !folder.read("training").is_empty());
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    Ran::from(child.wait_with_output().unwrap()).exits(130);
    let steps = [0, 1, 2, 3].map(|rank| folder.read(&format!("saved.{rank}")).parse::<u32>().unwrap());
    assert_eq!(steps, [steps[0]; 4]);
}

#[test]
fn nccls_timeout_is_put_down_to_the_rank_whose_loader_is_stuck() {
    for program in ["python", "torchrun"] {
        run(&format!("command: [{program}, ddp.py, timeout]"), "")
            .exits(0)
            .says("Watchdog caught collective operation timeout")
            .says("; the suspect is rank 2, in read_shard (ddp.py:")
            .says("after 1 restart");
    }
}

#[test]
fn lightnings_ranks_do_not_wait_out_the_grace_period_after_a_crash() {
    let ran = run("command: [python, trainer.py, raise]", "").exits(0).says("after 1 restart");
    assert!(
        ran.err.contains("still here after 1 s") && !ran.err.contains("still here after 25 s"),
        "{}",
        ran.err
    );
}

#[test]
fn lightnings_stuck_rank_is_named_behind_a_shell() {
    for (fault, replicas) in [("sleep", 4), ("freeze", 4), ("sleep", 2)] {
        let command =
            format!("command: [sh, -c, 'python trainer.py {fault} | cat']\nlauncher: {{type: PerDevice}}");
        let ran = run(&format!("{command}\n{ENDS_AT_A_HANG}"), &format!("--replicas {replicas}")).exits(1);
        let suspect = suspect(&ran);
        assert_eq!(suspect["rank"], 1, "{}", ran.err);
        assert_eq!(suspect["blamed"], replicas > 2, "{}", ran.err);
    }
}

#[test]
fn a_kernel_that_does_not_return_is_not_put_down_to_the_rank_that_draws_the_bar() {
    let ran = run(&format!("command: [python, trainer.py, kernel]\n{ENDS_AT_A_HANG}"), "").exits(1);
    assert_eq!(suspect(&ran.says("no new step").says("muster: ranks 1-3: in ")), Value::Null);
}
