//! After a failure, which ranks keep their grace period and which are killed early.

use std::io;
use std::net::TcpListener;

use serde_json::json;

use crate::gang::*;

/// Like a real collective, it runs no signal handler until it returns.
const COLLECTIVE: &str = "
import os, signal, time
def barrier(file):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    open('up.' + os.environ['RANK'], 'w')
    while not os.path.exists(file) and os.path.exists('orders.sh'): time.sleep(0.5)
";

const ANIMATION: &str = "
import time
def run():
    while True: print('-' * 999, sum(range(10**6)), flush=True); time.sleep(0.1)
";

/// `slowly` does something for longer than a rank that is stuck is given.
const PRELUDE: &str = "
import mmap, os, signal, socket, sys, threading, time
sys.path.append('site-packages')
from torch.distributed.c10d import barrier
signal.signal(signal.SIGTERM, lambda *_: open('term', 'w'))
def up(): open('up.' + os.environ['RANK'], 'w')
def after_sigterm(save):
    while not os.path.exists('term'): time.sleep(0.5)
    save()
    open('saved', 'w')
def slowly(work):
    end = time.time() + 12
    while time.time() < end: work()
def in_background(work):
    threading.Thread(target=after_sigterm, args=[lambda: slowly(work)]).start()
    barrier('saved')
";

/// A replica for each program, and one more whose rank crashes once those are up.
fn crash_beside(programs: &[&str]) -> Gang {
    let ups = String::from_iter((0..programs.len()).map(|rank| format!(" up.{rank}")));
    let script = format!("[ -e $RANK.py ] && exec python3 $RANK.py; await {ups}; echo boom; exit 7");
    with_programs(Gang::new(programs.len() as u32 + 1, 1, &script), programs)
}

fn with_programs(gang: Gang, programs: &[&str]) -> Gang {
    gang.write("site-packages/torch/distributed/c10d.py", COLLECTIVE);
    gang.write("site-packages/rich/live.py", ANIMATION);
    for (rank, program) in programs.iter().enumerate() {
        gang.write(&format!("{rank}.py"), &format!("{PRELUDE}\n{program}"));
    }
    let device = gang.path("nvidia0");
    gang.with("work.devices", json!([device])).with("metrics.auto", true)
}

fn was_killed_early(gang: &mut Gang) -> bool {
    let is_noted = gang.ending()["message"].as_str().unwrap().starts_with("muster: killed the ranks");
    assert_eq!(gang.read("0.err").contains("before their grace period is over"), is_noted);
    is_noted
}

#[test]
fn ranks_that_wait_for_a_crashed_peer_are_killed_early() {
    // The last is what NCCL makes of a rank. The grace period is 10 minutes.
    let animated =
        "import rich.live; threading.Thread(target=rich.live.run, daemon=True).start(); barrier('never')";
    for program in ["barrier('never')", animated, "device = open('nvidia0', 'w'); up()\nsum(range(10**13))"] {
        let mut gang = crash_beside(&[program]).start();
        assert!(was_killed_early(&mut gang), "{program}");
        assert!(gang.ending()["message"].as_str().unwrap().ends_with("\nboom"));
    }
}

#[test]
fn a_rank_that_saves_keeps_its_time_however_it_does_so_and_so_does_one_that_waits_for_it() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    std::thread::spawn(move || io::copy(&mut server.accept().unwrap().0, &mut io::sink()));
    let upload = format!(
        "out = socket.create_connection(('127.0.0.1', {port}))
in_background(lambda: (out.send(bytes(9999)), time.sleep(0.2)))"
    );
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let slow_reply = format!(
        "import http.client
def ask():
    call = http.client.HTTPConnection('{}', timeout=13)
    try: call.request('PUT', '/'); call.getresponse()
    except TimeoutError: pass
in_background(ask)",
        deaf.local_addr().unwrap()
    );
    let programs = [
        "up(); after_sigterm(lambda: slowly(lambda: None))",
        "up(); after_sigterm(lambda: time.sleep(12))",
        "up(); time.sleep(16); open('saved', 'w')",
        "out = open('checkpoint', 'wb', 0)\nin_background(lambda: (out.write(bytes(9999)), time.sleep(0.2)))",
        "out = mmap.mmap(-1, 1 << 30)\nin_background(lambda: (out.write(b'x' * 99999), time.sleep(0.2)))",
        &upload,
        &slow_reply,
        "device = open('nvidia0', 'w'); up()
def spin(until):
    while time.time() < until: pass
for step in range(1, 30): print('step', step, 'loss 1', flush=True); spin(time.time() + 0.5)
open('saved', 'w')",
    ];
    let gangs =
        programs.map(|program| crash_beside(&["barrier('saved'); open('committed', 'w')", program]).start());
    for (mut gang, program) in gangs.into_iter().zip(programs) {
        assert!(!was_killed_early(&mut gang) && gang.path("committed").exists(), "{program}");
    }
}

#[test]
fn after_a_hang_a_rank_that_stays_asleep_is_killed_early_too() {
    let gang = Gang::new(2, 1, "exec python3 $RANK.py");
    let mut gang = with_programs(gang, &["barrier('never')", "up(); time.sleep(100)"]).start();
    gang.await_files(&["up.0", "up.1"]);
    for replica in [0, 1] {
        gang.write(
            &format!("{replica}/muster/given/policy"),
            r#"{"hangTimeoutSeconds": 1, "graceSeconds": 600}"#,
        );
    }
    assert!(was_killed_early(&mut gang));
    assert_eq!(gang.ending()["cause"], "Hang");
}

#[test]
fn a_rank_that_saves_when_its_peers_container_is_killed_has_its_time() {
    let script = "[ $RESTARTS = 1 ] && exit; [ $RANK = 0 ] && exec python3 0.py; await never";
    let gang = Gang::new(2, 1, script).with("replaceable", true);
    let mut gang = with_programs(gang, &["up(); after_sigterm(lambda: time.sleep(12))"]).start();
    gang.await_files(&["up.0"]);
    gang.signal(1, rustix::process::Signal::KILL);
    gang.replace(1, true).wait().unwrap();
    assert_eq!(gang.wait(), [0, 0]);
    assert!(gang.path("saved").exists());
}
