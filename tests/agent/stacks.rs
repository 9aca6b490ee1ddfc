//! Where the ranks are, on request and before a stop.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::gang::*;

/// Rank 2 has a child, as a rank may, and is stuck in another function than the others.
const PROGRAM: &str = r#"
import os, subprocess, time

def stay(name):
    open(name, "w").close()
    while os.path.exists("orders.sh"):
        time.sleep(1)

def load():
    subprocess.Popen(["sleep", "20"])
    stay("up2")

rank = os.environ["RANK"]
print(f"step {rank} loss 1", flush=True)
load() if rank == "2" else stay(f"up{rank}")
"#;

fn stacks(gang: &Gang) -> Value {
    let output = Command::new(AGENT).arg("stacks").env("MUSTER_ROOT", gang.path("0")).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Each group as its ranks, then its functions or its note.
fn outline(stacks: &Value) -> Vec<String> {
    let list = |items: &Value, field| {
        Value::from_iter(items.as_array().unwrap().iter().map(|item| item[field].clone()))
    };
    let line = |group: &Value| {
        let place =
            if group["note"].is_null() { list(&group["frames"], "function") } else { group["note"].clone() };
        format!("{} {place}", list(&group["ranks"], "rank"))
    };
    stacks["groups"].as_array().unwrap().iter().map(line).collect()
}

#[track_caller]
fn assert_rank_2_is_odd(mut gang: Gang) -> Value {
    gang.write("train.py", PROGRAM);
    gang = gang.with("metrics.auto", true).start();
    gang.await_files(&["up0", "up1", "up2", "up3"]);
    let stacks = stacks(&gang);
    let groups = outline(&stacks);
    assert!(groups[0].starts_with(r#"[2] ["stay","load","<module>""#), "{groups:?}");
    assert!(groups[1].starts_with(r#"[0,1,3] ["stay","<module>""#) && groups.len() == 2, "{groups:?}");
    stacks
}

#[test]
fn python_is_found_behind_a_shell_a_pipe_and_a_wrapper_of_its_own() {
    let wrapper = r#"python3 -c 'import subprocess; subprocess.run(["python3", "train.py"])' | cat"#;
    let stacks = assert_rank_2_is_odd(Gang::new(2, 2, wrapper));
    assert_has(&stacks["groups"][0]["ranks"][0], json!({"replica": 1, "step": 2}));
    assert_has(&stacks["groups"][0]["frames"][1], json!({"file": "train.py", "line": 11, "library": false}));
}

#[test]
fn a_launchers_ranks_are_known_by_their_variables() {
    let launcher = "for rank in $RANK $((RANK + 1)); do RANK=$rank python3 train.py & done; wait";
    assert_rank_2_is_odd(Gang::new(2, 2, launcher).with("work.start", "EachReplica"));
}

#[test]
fn ranks_that_the_first_one_starts_are_known_by_their_slots() {
    let gang = Gang::new(2, 2, "python3 first.py").with("work.start", "EachReplica");
    let first = r#"
import os, subprocess, sys
if "SECOND" in os.environ: os.environ["RANK"] = str(int(os.environ["RANK"]) + 1)
else: subprocess.Popen([sys.executable, "first.py"], env={**os.environ, "SECOND": "1", "LOCAL_RANK": "1"})
exec(open("train.py").read())"#;
    gang.write("first.py", first);
    assert_rank_2_is_odd(gang);
}

#[test]
fn without_python_there_is_the_state_and_a_frozen_replica_is_named() {
    let script = "echo $$ >draft$RANK; mv draft$RANK pid$RANK; [ $RANK = 1 ] || exec sleep 60";
    let gang = Gang::new(3, 1, script).start();
    gang.await_files(&["pid0", "pid1", "pid2"]);
    eventually("rank 1 to be reaped", || !gang.is_alive("pid1"));
    let [first, last] =
        ["pid0", "pid2"].map(|name| Pid::from_raw(gang.read(name).trim().parse().unwrap()).unwrap());
    eventually("sleep", || std::fs::read_to_string(format!("/proc/{first}/comm")).unwrap() == "sleep\n");
    kill_process(first, Signal::STOP).unwrap();
    gang.signal(2, Signal::STOP);
    for process in [first, gang.pid(2)] {
        let stat = format!("/proc/{process}/stat");
        eventually("it to stop", || std::fs::read_to_string(&stat).unwrap().contains(") T"));
    }
    let stacks = stacks(&gang);
    [first, last].into_iter().for_each(|rank| kill_process(rank, Signal::KILL).unwrap());
    assert_eq!(outline(&stacks), [r#"[0] "sleep: stopped (not Python)""#, r#"[1] "exited with code 0""#]);
    assert_eq!(stacks["unanswered"], json!([2]));
}

#[test]
fn a_launcher_cannot_kill_its_ranks_between_a_timeout_and_the_reading_of_their_stacks() {
    let launcher = r#"RANK=2 python3 train.py & stuck=$!
        RANK=1 sh -c '. ./orders.sh; await up2; echo "Timed out waiting 9ms for recv operation to complete"; await paused' &
        await up2; until [ -e resumed ]; do sleep 0.02; done; kill -9 $stuck; exit 1"#;
    let gang = Gang::new(1, 4, &format!("trap 'touch paused resumed' CONT; {launcher}"));
    gang.write("train.py", PROGRAM);
    let mut gang = gang.with("work.start", "EachReplica").start();
    gang.wait();
    assert!(gang.read("0.err").contains("rank 2: in stay (train.py:7)"), "{}", gang.read("0.err"));
}

#[test]
fn a_rank_that_never_comes_to_the_store_is_blamed_for_the_timeout_of_those_that_wait_there() {
    // Neither times out before both wait, or the other would be one more suspect.
    let store = "
import os, time
def wait():
    open('up' + os.environ['RANK'], 'w')
    for name in 'up0', 'up1', 'up2':
        while not os.access(name, os.F_OK): time.sleep(0.1)
    print('DistStoreError: wait timeout after 600000ms, keys: /0', flush=True)
    time.sleep(1)
    os._exit(1)";
    let script = "[ $RANK = 2 ] && exec python3 train.py
        PYTHONPATH=$PWD/site-packages exec python3 -c 'from torch.distributed.store import wait; wait()'";
    let gang = Gang::new(3, 1, script);
    gang.write("site-packages/torch/distributed/store.py", store);
    gang.write("train.py", PROGRAM);
    assert_has(&gang.start().ending()["suspect"], json!({"rank": 2, "blamed": true}));
}
