//! `muster run`, with real agents and shell scripts for ranks.

use std::io::Read;
use std::process::Child;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Folder, MUSTER, Ran, job, wait_until};

const RUN: &str = "run -f job.yaml";

/// A job of two replicas whose ranks run a script.
fn scripted(script: &str, slots: u32, spec: &str) -> Folder {
    let launcher = format!("launcher: {{type: PerDevice, processesPerReplica: {slots}}}");
    let folder = Folder::with(job(&format!("command: [sh, rank.sh]\nreplicas: 2\n{launcher}\n{spec}")));
    folder.write("rank.sh", script);
    folder
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

fn finish(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

/// Waits until the ranks have written this many process ids to `pids`.
fn pids(folder: &Folder, count: usize) -> Vec<String> {
    wait_until("the ranks", || folder.read("pids").split_whitespace().count() == count);
    folder.read("pids").split_whitespace().map(String::from).collect()
}

fn is_alive(pid: &String) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn each_rank_runs_once_and_its_lines_are_labelled() {
    let script = r#"printf '%s\n' "$RANK/$WORLD_SIZE $*"; printf "unfinished" >&2"#;
    let spec = "hyperparameters: {lr: 3e-4}\nvolumes: [{name: data, emptyDir: {}}]\nworkingDir: /absent";
    let ran = scripted(script, 2, spec).muster(RUN).exits(0).says("ignoring the image, volumes, workingDir");
    assert_eq!(ran.sorted_lines(), [0, 1, 2, 3].map(|rank| format!("[rank {rank}] {rank}/4 --lr 0.0003")));

    let ran = scripted(script, 1, "").muster(RUN).exits(0).says("[rank 1] unfinished\n");
    assert_eq!(ran.sorted_lines(), ["[rank 0] 0/2 ", "[rank 1] 1/2 "]);
}

#[test]
fn the_verdict_gives_the_last_step_and_loss_of_whichever_rank_printed_them() {
    let script = r#"[ $RANK != 3 ] || { echo "step 1/4 loss 2.5"; echo "step 2/4 loss 1.23456"; }"#;
    scripted(script, 2, "").muster(RUN).exits(0).says(" at step 2 of 4 (50%), loss 1.235\n");
    let ran = scripted(script, 2, "metrics: {auto: false}").muster(RUN).exits(0);
    assert!(!ran.err.contains("step"), "{}", ran.err);
}

#[test]
fn a_ranks_own_colours_pass_through_a_pipe() {
    let ran = scripted(r"printf '\033[1mloss\n'", 1, "").muster(RUN).exits(0);
    assert_eq!(ran.sorted_lines(), ["[rank 0] \x1b[1mloss", "[rank 1] \x1b[1mloss"]);
}

#[test]
fn a_flood_of_output_keeps_its_lines_whole() {
    let ran = scripted(r#"yes "$RANK-0123456789" | head -n 100000"#, 1, "").muster(RUN).exits(0);
    let mut lines = ran.sorted_lines();
    assert_eq!(lines.len(), 200_000);
    lines.dedup();
    assert_eq!(lines, ["[rank 0] 0-0123456789", "[rank 1] 1-0123456789"]);
}

#[test]
fn flags_shrink_a_job() {
    let spec = "command: [sh, rank.sh]\nreplicas: 512\naccelerator: {type: GPU, count: 8}\n\
                launcher: {type: PerDevice}\nhyperparameters: {epochs: 90}";
    let folder = Folder::with(job(spec));
    folder.write("rank.sh", r#"echo "$WORLD_SIZE $*""#);
    folder.muster(RUN).exits(1).says("shrink it with --replicas");
    let ran = folder.muster(&format!("{RUN} --replicas 1 --set epochs=1 --set spec.accelerator.count=1"));
    assert_eq!(ran.exits(0).out, "1 --epochs 1\n");
    folder.muster(&format!("{RUN} --set spec.replica=1")).exits(1).says("did you mean `replicas`?");
}

#[test]
fn jobs_for_devices_that_are_not_here_still_run() {
    for (accelerator, flags, world) in [
        ("{type: NPU, count: 8, rankTable: true}", "", "8"),
        ("{type: TPU, model: v5e, topology: 8x8}", "--replicas 2", "2"),
    ] {
        let folder =
            Folder::with(job(&format!("command: [printenv, WORLD_SIZE]\naccelerator: {accelerator}")));
        let ran = folder.muster(&format!("{RUN} --set launcher.type=PerDevice {flags}"));
        ran.exits(0).says(&format!("[rank 1] {world}\n"));
    }
}

#[test]
fn a_job_recovers_within_its_budget_and_else_exits_as_its_rank_did() {
    let script = r#"
        if [ "$MUSTER_RESTARTS" = 2 ]; then echo recovered; exit; fi
        if [ "$RANK" = 1 ]; then echo "broke on start $MUSTER_RESTARTS" >&2; exit 7; fi
        exec sleep 600"#;
    for strategy in ["InPlace", "Recreate"] {
        let run = |policy: &str| {
            scripted(script, 1, &format!("failurePolicy: {{restartStrategy: {strategy}, {policy}}}"))
                .muster(RUN)
        };
        run("maxRestarts: 2").exits(0).says("[rank 0] recovered").says("after 2 restarts");
        run("maxRestarts: 0, freeExitCodes: [7]").exits(0).says("after 2 restarts");
        run("maxRestarts: 1")
            .exits(7)
            .says("rank 1 (replica 1) exited with code 7")
            .says("  | broke on start 1");
        run("fatalExitCodes: [7]").exits(7).says("  | broke on start 0");
    }
}

#[test]
fn a_killed_agent_is_a_lost_replica_whose_ranks_do_not_survive() {
    let script = r#"
        [ "$MUSTER_RESTARTS" = 0 ] || exit 0
        if [ "$RANK" = 1 ]; then echo $PPID > agent; fi
        echo $$ >> pids; exec sleep 600"#;
    let folder = scripted(script, 1, "");
    let child = folder.command(RUN).spawn().unwrap();
    let ranks = pids(&folder, 2);
    kill_process(Pid::from_raw(folder.read("agent").trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    finish(child).exits(0).says("restarting: replica 1 was lost");
    assert!(!ranks.iter().any(is_alive));
}

#[test]
fn a_job_without_the_agent_runs_if_it_has_a_command() {
    let plain = Folder::with(job("command: [echo, $(RANK)]\nreplicas: 2\nlauncher: {agent: false}"));
    assert_eq!(plain.muster(RUN).exits(0).sorted_lines(), ["[rank 0] 0", "[rank 1] 1"]);
    Folder::with(job("")).muster(RUN).exits(1).says("entry point");
    Folder::with(job("command: [no-such-program]"))
        .muster(RUN)
        .says("no-such-program")
        .says("which is fatal");
}

#[test]
fn ctrl_c_lets_the_ranks_save_and_leaves_nothing_behind() {
    let script = r#"trap 'echo saved; exit 0' TERM; setsid sleep 600 & echo $$ $! $PPID >> pids; while :; do sleep 0.1; done"#;
    let folder = scripted(script, 2, "");
    let child = folder.command(RUN).spawn().unwrap();
    let processes = pids(&folder, 12);
    signal(&child, Signal::INT);
    assert_eq!(
        finish(child).exits(130).sorted_lines(),
        [0, 1, 2, 3].map(|rank| format!("[rank {rank}] saved"))
    );
    assert!(!processes.iter().any(is_alive));
    assert_eq!(std::fs::read_dir(folder.0.path()).unwrap().count(), 3, "the scratch folder is left");
}

#[test]
fn a_second_ctrl_c_does_not_wait_for_the_grace_period() {
    let script = r#"trap 'echo told >> told' TERM; echo $$ >> pids; while :; do sleep 0.1; done"#;
    let folder = scripted(script, 1, "podTemplate: {spec: {terminationGracePeriodSeconds: 86400}}");
    let child = folder.command(RUN).spawn().unwrap();
    let ranks = pids(&folder, 2);
    signal(&child, Signal::INT);
    wait_until("the first signal", || !folder.read("told").is_empty());
    signal(&child, Signal::INT);
    wait_until("the ranks to die", || !ranks.iter().any(is_alive));
    finish(child).exits(130);
}

#[test]
fn a_hang_up_stops_the_job_unless_it_runs_under_nohup() {
    let script = "echo $$ >> pids; until [ -e done ]; do sleep 0.1; done";
    let folder = scripted(script, 1, "");
    // `env` undoes a `nohup` around the tests themselves.
    let start = |wrapper: &[&str]| {
        let mut command = std::process::Command::new("env");
        command.arg("--default-signal=HUP").args(wrapper).arg(MUSTER).args(RUN.split(' '));
        let output = std::process::Stdio::piped;
        command.current_dir(folder.0.path()).stdout(output()).stderr(output()).spawn().unwrap()
    };
    let (plain, under_nohup) = (start(&[]), start(&["nohup"]));
    pids(&folder, 4);
    signal(&under_nohup, Signal::HUP);
    signal(&plain, Signal::HUP);
    finish(plain).exits(129);
    folder.write("done", "");
    finish(under_nohup).exits(0).says("succeeded");
}

#[test]
fn the_ranks_end_even_if_muster_is_killed() {
    let folder = scripted("echo $$ $PPID >> pids; exec sleep 600", 1, "");
    let child = folder.command(RUN).spawn().unwrap();
    let processes = pids(&folder, 4);
    signal(&child, Signal::KILL);
    finish(child);
    wait_until("the ranks to die", || !processes.iter().any(is_alive));
}

#[test]
fn a_deadline_or_a_closed_pipe_stops_the_job() {
    scripted("exec sleep 600", 1, "activeDeadlineSeconds: 1")
        .muster(RUN)
        .exits(1)
        .says("activeDeadlineSeconds");
    let folder = scripted("exec yes", 1, "");
    let mut child = folder.command(RUN).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    finish(child).exits(141);
}

#[test]
fn a_process_that_the_shell_started_is_spared() {
    let folder = scripted("true", 1, "");
    let script = format!("(while [ ! -e done ]; do sleep 0.1; done; echo alive) & exec \"$0\" {RUN}");
    let mut shell = std::process::Command::new("sh");
    let mut shell = shell
        .args(["-c", &script, MUSTER])
        .current_dir(folder.0.path())
        .stdout(std::process::Stdio::piped())
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    assert!(shell.wait().unwrap().success());
    folder.write("done", "");
    assert_eq!(finish(shell).out, "alive\n");
}

#[test]
fn two_runs_overlap_on_ports_of_their_own() {
    let script = r#"echo "$MASTER_ADDR:$MASTER_PORT" >> pids; until [ -e done ]; do sleep 0.1; done"#;
    let folder = scripted(script, 1, "env: [{name: MASTER_PORT, value: '23456'}]");
    let runs = [(); 2].map(|()| folder.command(RUN).spawn().unwrap());
    let mut masters = pids(&folder, 4);
    folder.write("done", "");
    for run in runs {
        finish(run).exits(0);
    }
    masters.sort();
    masters.dedup();
    assert!(masters.len() == 2 && masters.iter().all(|master| master.starts_with("127.")), "{masters:?}");
    assert!(masters.iter().any(|master| !master.ends_with(":23456")), "{masters:?}");
}

fn hyperparameter() -> impl Strategy<Value = Value> {
    prop_oneof![
        4 => r#"(\$\(RANK\)|\$\(HOME\)|\$\$|\$|\{\{rank\}\}|\{%|[-'"\\`;*~#=, \n\r\ta-cé日😀\u{1b}\u{7f}\u{85}]){0,12}"#.prop_map(Value::from),
        2 => "[^\\x00]{0,20}".prop_map(Value::from),
        1 => any::<i64>().prop_map(Value::from),
        1 => (prop::num::f64::NORMAL | prop::num::f64::SUBNORMAL | prop::num::f64::NEGATIVE | prop::num::f64::POSITIVE).prop_map(Value::from),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 16, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_process_receives_exactly_each_hyperparameter(
        values in prop::collection::vec(hyperparameter(), 40),
        agent in any::<bool>(),
        style in prop::sample::select(&["Flags", "Equals"]),
    ) {
        let given: serde_json::Map<_, _> = (10..).map(|index| format!("key{index}")).zip(values).collect();
        let manifest = json!({
            "apiVersion": "muster.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "demo"},
            "spec": {
                "image": "train:1",
                "command": ["sh", "-c", r#"printf '%s\0' "$MUSTER_HYPERPARAMETERS" "$@""#],
                "launcher": {"agent": agent},
                "hyperparameters": given,
                "hyperparameterFormat": {"style": style},
            },
        });
        let out = Folder::with(manifest.to_string()).muster(RUN).exits(0).out;
        let mut words = out.split_terminator('\0');
        let in_variable: Value = serde_json::from_str(words.next().unwrap()).unwrap();
        for (key, value) in &given {
            let flag = words.next().unwrap();
            let (flag, word) = flag.split_once('=').unwrap_or_else(|| (flag, words.next().unwrap()));
            prop_assert_eq!(flag, format!("--{key}"));
            if value.is_f64() {
                prop_assert_eq!((word.parse().ok(), in_variable[key].as_f64()), (value.as_f64(), value.as_f64()));
            } else {
                prop_assert_eq!(word, value.as_str().map_or(value.to_string(), String::from));
                prop_assert_eq!(&in_variable[key], value);
            }
        }
        prop_assert_eq!(words.next(), None);
    }
}

#[test]
fn a_hang_ends_with_the_odd_ranks_stack() {
    let program = r#"
import os, time
def load(): time.sleep(600)
open(f"up{os.getpid()}", "w").close()
while sum(name.startswith("up") for name in os.listdir()) < 4: time.sleep(0.05)
print("step 1 loss 2")
if os.environ["RANK"] == "2": load()
time.sleep(600)"#;
    let folder = scripted("python3 train.py", 2, "failurePolicy: {maxRestarts: 0, stepTimeoutSeconds: 5}");
    folder.write("train.py", program);
    let ran = folder.muster(RUN).exits(1).says("muster: the suspect is rank 2, in load (train.py:3)\n");
    ran.says("  | <module> (train.py:7)").says("ranks 0-1,3: in <module> (train.py:8)");
}

#[test]
fn a_lone_rank_on_a_terminal_can_use_a_debugger() {
    let folder = Folder::with(job("command: [python3, train.py]"));
    folder.write("train.py", "answer = 6 * 7\nbreakpoint()\nprint(answer + 1)\n");
    let user = r#"
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0: os.execv(sys.argv[1], [sys.argv[1], "run", "-f", "job.yaml"])
seen = b""
def read_until(word):
    global seen
    while word not in seen: seen += os.read(terminal, 99)
read_until(b"(Pdb) ")
os.write(terminal, b"answer += 57\nc\n")
read_until(b"100")
read_until(b"succeeded")
print("debugged")"#;
    let mut python = std::process::Command::new("python3");
    let ran = python.args(["-c", user, MUSTER]).current_dir(folder.0.path()).output().unwrap();
    Ran::from(ran).exits(0).says("debugged");
}

#[test]
fn with_json_the_status_is_all_of_standard_output() {
    let script = r#"echo "step 2/4 loss 0.5"; [ $RANK = 0 ] || { sleep 1; exit $1; }"#;
    for (code, phase) in [(0, "Succeeded"), (7, "Failed")] {
        let folder = scripted(script, 1, &format!("args: ['{code}']\nfailurePolicy: {{maxRestarts: 1}}"));
        let ran = folder.muster(&format!("{RUN} -o json")).exits(code).says("[rank 1] step 2/4");
        let status: Value = serde_json::from_str(&ran.out).unwrap();
        assert_eq!([&status["phase"], &status["training"]["metrics"]["loss"]], [phase, "0.5"]);
        assert_eq!(status["failures"][0]["exitCode"].as_i64().unwrap_or(0), i64::from(code));
        assert_eq!(status["restarts"], code.min(1));
    }
}

#[test]
fn setup_runs_once_before_any_rank_and_has_no_rank() {
    let setup = r#"setup: [sh, -c, 'sleep 0.3; echo "${RANK-}${WORLD_SIZE-}$MUSTER_JOB" >>made']"#;
    let folder = scripted("cat made; [ $MUSTER_RESTARTS = 1 ] || exit 3", 2, setup);
    let ran = folder.muster(RUN).exits(0);
    assert_eq!((folder.read("made").as_str(), ran.out.contains("[rank 3] demo")), ("demo\n", true));

    let failing = "setup: [sh, -c, 'echo no such wheel; exit 4']\nfailurePolicy: {maxRestarts: 0}";
    let ran = scripted("echo started", 1, failing).muster(RUN).exits(4).says("failed its setup with code 4");
    assert!(ran.err.contains("| no such wheel") && !ran.out.contains("started"), "{ran:?}");
}

#[test]
fn this_folder_stands_for_the_code() {
    let spec = format!("code: {{sha256: {}, secrets: [a]}}\nworkingDir: src", "f".repeat(64));
    let folder = scripted("echo outer", 1, &spec);
    folder.write("src/rank.sh", "echo inner");
    folder.muster(RUN).exits(0).says("code; the command runs in src").says("[rank 1] inner");
}

#[test]
fn each_run_has_one_id_of_its_own() {
    let setup = "setup: [sh, -c, 'echo $MUSTER_RUN_ID >>ids']\nargs: [$(MUSTER_RUN_ID)]";
    let folder = scripted("echo $1 >>ids; [ $MUSTER_RESTARTS = 1 ] || exit 3", 1, setup);
    for runs in 1..=2 {
        folder.muster(RUN).exits(0);
        let ids = folder.read("ids");
        assert_eq!(std::collections::BTreeSet::from_iter(ids.lines()).len(), runs, "{ids}");
    }
}

#[test]
fn devices_in_resources_give_the_ranks_as_in_a_cluster() {
    let spec = "command: [printenv, WORLD_SIZE]\nlauncher: {type: PerDevice}\nresources: {limits: {nvidia.com/a40: 2}}";
    assert_eq!(Folder::with(job(spec)).muster(RUN).exits(0).sorted_lines(), ["[rank 0] 2", "[rank 1] 2"]);
}
