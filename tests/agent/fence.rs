//! The lease holds, and is kept, while parts of the agent are stuck.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::gang::*;

const LEASE: Duration = Duration::from_secs(5);

/// Each rank is in a session of its own below a launcher, as under torchrun.
fn gang() -> Gang {
    let rank = ". ./orders.sh; trap '' TERM; echo $$ > pid.$RANK; touch up.$RANK; await go";
    let gang = Gang::new(2, 1, "setsid sh rank.sh; true").with("policy.lostTimeoutSeconds", LEASE.as_secs());
    gang.write("rank.sh", rank);
    gang.with("replaceable", true).with("logs.folder", "kept")
}

fn is_running(gang: &Gang, name: &str) -> bool {
    // An agent that is stuck does not reap what has been killed.
    let stat = fs::read_to_string(format!("/proc/{}/stat", gang.read(name).trim()));
    stat.is_ok_and(|stat| !stat.contains(") Z"))
}

/// The ids and the names of the threads that an agent always has.
fn threads(gang: &Gang, replica: u32) -> Vec<(i32, String)> {
    let threads = fs::read_dir(format!("/proc/{}/task", gang.pid(replica))).unwrap().flatten();
    let named = threads.filter_map(|thread| {
        let name = fs::read_to_string(thread.path().join("comm")).ok()?;
        Some((thread.file_name().to_str()?.parse().ok()?, name.trim().to_owned()))
    });
    named.filter(|(_, name)| name != "progress").collect()
}

/// Keeps one thread from running until it is dropped.
struct Frozen(i32);

#[allow(unsafe_code, reason = "rustix has no ptrace, and these requests take no pointers")]
impl Frozen {
    fn new(thread: i32) -> Self {
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, thread, 0usize, 0usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0usize, 0usize), 0);
            assert_eq!(libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL), thread);
        }
        Self(thread)
    }
}

#[allow(unsafe_code, reason = "as above")]
impl Drop for Frozen {
    fn drop(&mut self) {
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

#[test]
fn a_rank_ends_with_its_lease_whichever_thread_of_its_agent_is_stuck() {
    let names = ["muster-agent", "log", "fence", "given-files", "log-folder", "report", "executor"];
    let gangs = names.map(|_| gang().start());
    let mut frozen = Vec::new();
    for (index, gang) in gangs.iter().enumerate() {
        gang.await_files(&["up.0", "up.1"]);
        let threads = threads(gang, 1);
        assert_eq!(Vec::from_iter(threads.iter().map(|(_, name)| name)), names);
        frozen.push(Frozen::new(threads[index].0));
        gang.signal(0, Signal::STOP);
    }
    for (gang, name) in gangs.iter().zip(names) {
        eventually(&format!("the rank to end without the thread {name}"), || !is_running(gang, "pid.1"));
        kill_process(gang.pid(0), Signal::CONT).unwrap();
    }
}

#[test]
fn only_the_coordinating_thread_is_needed_to_keep_the_lease() {
    let mut gang = gang().start();
    gang.await_files(&["up.0", "up.1"]);
    let others = [0, 1].into_iter().flat_map(|replica| threads(&gang, replica).into_iter().skip(1));
    let frozen = Vec::from_iter(others.map(|(thread, _)| Frozen::new(thread)));
    sleep(2 * LEASE);
    drop(frozen);
    gang.write("go", "");
    assert_eq!(gang.wait(), [0, 0]);
    assert_eq!(gang.report(0)["counters"]["starts"], 1);
}

#[test]
fn files_that_cannot_be_opened_restart_nothing() {
    let mut gang = gang().with("metrics.auto", true);
    gang.write("rank.sh", &format!("echo step 1 loss 2; {}", gang.read("rank.sh")));
    let files = ["0/dev/termination-log", "1/dev/termination-log", "kept/start-1/rank-0.log"];
    let fifo = |gang: &Gang, name: &str| {
        fs::create_dir_all(gang.path(name).parent().unwrap()).unwrap();
        mkfifoat(CWD, gang.path(name), Mode::RWXU).unwrap();
    };
    files.iter().for_each(|name| fifo(&gang, name));
    gang = gang.start();
    gang.await_files(&["up.0", "up.1"]);
    fifo(&gang, "0/muster/given/policy");
    sleep(2 * LEASE);
    let status = gang.get(0, "/status", "secret").1;
    assert_has(&status, json!({"outcome": "Open", "pause": null}));
    assert_eq!((&status["counters"]["starts"], &status["sample"]["step"]), (&json!(1), &json!(1)));
    assert!(is_running(&gang, "pid.0") && is_running(&gang, "pid.1"));
}

#[test]
fn output_that_is_too_costly_to_read_restarts_nothing_and_its_last_values_arrive() {
    let pattern = |number| json!({"name": format!("m{number}"), "pattern": r"(?:\S+\s+){20}(\S+).*"});
    let floods = [
        ("timeout 8 yes 'step 5 loss 0.5 a=1'; echo; echo step 6 loss 0.25", 0),
        (r#"timeout 8 yes "$(seq -s ' ' 900)"; echo; echo step 6 loss 0.25"#, 32),
        (
            r#"file=$MUSTER_ROOT/muster/metrics.jsonl
            for i in $(seq 8); do yes '{"step": 5, "loss": 0.5}' | head -n 40000 >> $file; sleep 1; done
            echo '{"step": 6, "loss": 0.25}' >> $file"#,
            0,
        ),
    ];
    for (flood, patterns) in floods {
        let gang = Gang::new(2, 1, &format!("[ $RANK = 1 ] || {{ {flood}; }}")).with("metrics.auto", true);
        let gang = gang.with("metrics.patterns", Vec::from_iter((0..patterns).map(pattern)));
        let mut gang = gang.with("policy.lostTimeoutSeconds", LEASE.as_secs());
        for replica in [0, 1] {
            gang.start_with(replica, |agent| agent.stdout(std::process::Stdio::null()));
        }
        assert_eq!(gang.wait(), [0, 0], "{flood}");
        let sample = &gang.report(0)["sample"];
        assert_eq!((&sample["step"], &sample["metrics"]["loss"]), (&json!(6), &json!("0.25")), "{flood}");
    }
}

#[test]
fn a_metrics_file_that_is_blocked_as_the_ranks_finish_is_waited_for() {
    // A lease makes every other open wait, until its holder lets go.
    let hold = "import fcntl, os, signal, time
signal.signal(signal.SIGIO, signal.SIG_IGN)
file = os.open(os.environ['MUSTER_ROOT'] + '/muster/metrics.jsonl', os.O_WRONLY | os.O_APPEND)
while True:
    try: fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK); break
    except BlockingIOError: pass
os.write(file, b'{\"step\": 2}\\n'); open('held', 'w'); time.sleep(9)";
    let script = r#"echo '{"step": 1}' > $MUSTER_ROOT/muster/metrics.jsonl; sleep 1.5; echo; python3 hold.py & await held"#;
    let gang = Gang::new(1, 1, script).with("policy.hangTimeoutSeconds", 5);
    gang.write("hold.py", hold);
    let mut gang = gang.start();
    assert_eq!((gang.wait(), &gang.report(0)["sample"]["step"]), (vec![0], &json!(2)));
}
