//! One agent is replaced, and the others stay.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::gang::*;
use crate::stopping::SAVER;

/// Three replicas whose ranks run `first` at the first start, and later note the addresses of their gang.
fn gang(first: &str) -> Gang {
    let script = format!("if [ $RESTARTS = 0 ]; then {first}; else echo $RESTARTS $HOSTS >> again; fi");
    let mut gang = Gang::new(3, 1, &script).with("replaceable", true);
    let env = gang.orders["work"]["launch"]["env"].as_array_mut().unwrap();
    env.push(json!({"name": "HOSTS", "value": template("{{hosts|join(' ')}}")}));
    gang
}

/// As the operator would, after a replacement.
fn introduce(gang: &Gang) {
    for replica in [1, 2] {
        assert_eq!(gang.request(replica, &format!("PUT /leader/{}", gang.address(0)), "secret").0, 200);
    }
}

type Streams = Arc<Mutex<Vec<Arc<TcpStream>>>>;

/// Has the members reach their first leader through a proxy, until the file `closed` exists.
pub fn proxy(gang: &mut Gang) -> Streams {
    let (address, leader, closed) =
        (gang.address(100), (gang.address(0), COORDINATION_PORT), gang.path("closed"));
    let listener = TcpListener::bind((&*address, COORDINATION_PORT)).unwrap();
    gang.orders["gang"]["leader"] = json!([address]);
    let streams = Streams::default();
    let open = streams.clone();
    thread::spawn(move || {
        for near in listener.incoming().flatten().filter(|_| !closed.exists()) {
            let Ok(far) = TcpStream::connect(&leader) else { continue };
            let ends = [near, far].map(Arc::new);
            for (from, to) in [(0, 1), (1, 0)].map(|(from, to)| (ends[from].clone(), ends[to].clone())) {
                thread::spawn(move || io::copy(&mut &*from, &mut &*to));
            }
            open.lock().unwrap().extend(ends);
        }
    });
    streams
}

pub fn reset(streams: &Streams) {
    streams.lock().unwrap().drain(..).for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
}

#[track_caller]
fn assert_ran_again(gang: &mut Gang) {
    assert_eq!(gang.wait(), [0; 3]);
    assert_eq!(
        gang.sorted_lines("again"),
        vec![format!("1 {}", [0, 1, 2].map(|at| gang.address(at)).join(" ")); 3]
    );
    assert_has(&gang.report(0)["counters"], json!({"starts": 2, "restarts": 0, "disruptions": 0}));
}

#[test]
fn a_replacement_comes_while_all_save_together_and_starts_when_the_last_has() {
    for leaver in [0, 2] {
        let mut gang = gang(SAVER).start();
        gang.await_files(&["up.0", "up.1", "up.2"]);
        gang.signal(leaver, Signal::TERM);
        gang.await_files(&["term.0", "term.1", "term.2"]);
        let mut old = gang.replace(leaver, false);
        introduce(&gang);
        for rank in 0..3 {
            assert_eq!(gang.get(leaver, "/started", "").0, 503);
            gang.write(&format!("go.{rank}"), "");
            gang.await_files(&[&format!("saved.{rank}")]);
        }
        assert_eq!(old.wait().unwrap().code(), Some(143));
        assert_ran_again(&mut gang);
        assert_eq!(gang.sorted_lines("terms"), ["0", "1", "2"]);
    }
}

#[test]
fn a_killed_agent_is_replaced_without_a_wait_once_its_end_is_confirmed() {
    for victim in [0, 1] {
        let mut gang = gang("touch up.$RANK; await never").with("policy.lostTimeoutSeconds", 600).start();
        gang.await_files(&["up.0", "up.1", "up.2"]);
        gang.signal(victim, Signal::KILL);
        gang.replace(victim, true).wait().unwrap();
        introduce(&gang);
        assert_ran_again(&mut gang);
    }
}

#[test]
fn the_gang_names_a_silent_agent_which_cannot_come_back_once_it_is_replaced() {
    for (victim, witness) in [(0, 1), (1, 0)] {
        let gang = gang("echo $$ > pid.$RANK; touch up.$RANK; await never");
        let mut gang = gang.with("policy.lostTimeoutSeconds", 5).start();
        gang.await_files(&["up.0", "up.1", "up.2"]);
        let frozen = gang.pid(victim);
        gang.signal(victim, Signal::STOP);
        let silent = json!([{"replica": victim, "incarnation": 0}]);
        eventually("the gang to give it up", || gang.get(witness, "/status", "secret").1["silent"] == silent);
        eventually("the survivors' ranks to go", || !gang.is_alive("pid.2"));
        let mut old = gang.replace(victim, false);
        introduce(&gang);
        assert_ran_again(&mut gang);

        rustix::process::kill_process(frozen, Signal::CONT).unwrap();
        eventually("its rank to be killed", || !gang.is_alive(&format!("pid.{victim}")));
        old.kill().and_then(|()| old.wait()).unwrap();
        assert_eq!(gang.sorted_lines("again").len(), 3);
    }
}

#[test]
fn a_member_that_dials_again_while_it_saves_goes_back_to_the_leader_that_is_leaving() {
    let mut gang = gang(SAVER).with("policy.lostTimeoutSeconds", 600);
    let streams = proxy(&mut gang);
    let mut gang = gang.start();
    gang.await_files(&["up.0", "up.1", "up.2"]);
    gang.signal(0, Signal::TERM);
    gang.await_files(&["term.0", "term.1", "term.2"]);
    let mut old = gang.replace(0, false);
    gang.connect(0, COORDINATION_PORT);
    introduce(&gang);
    // A member's other routes now lead only to the new leader.
    gang.write("closed", "");
    reset(&streams);
    thread::sleep(Duration::from_secs(1));
    (0..3).for_each(|rank| gang.write(&format!("go.{rank}"), ""));

    // Only a leader that has heard that all ranks are gone spares its successor the wait for the lease.
    assert_eq!(old.wait().unwrap().code(), Some(143));
    assert_ran_again(&mut gang);
}

#[test]
fn connections_that_are_reset_again_and_again_lose_nothing_and_restart_nothing() {
    let mut gang = gang("touch up.$RANK; await go");
    let streams = proxy(&mut gang);
    let mut gang = gang.start();
    gang.await_files(&["up.0", "up.1", "up.2"]);
    for _ in 0..20 {
        eventually("both members to dial", || streams.lock().unwrap().len() >= 4);
        thread::sleep(Duration::from_millis(50));
        reset(&streams);
    }
    gang.write("go", "");
    assert_eq!(gang.wait(), [0; 3]);
    assert_has(&gang.report(0)["counters"], json!({"starts": 1}));
}

#[test]
fn an_agent_that_is_told_to_stop_on_the_way_to_a_new_place_does_not_take_it() {
    let gang = Gang::new(1, 1, "echo $$ > pid; echo line; touch up; await never");
    let gang = gang.with("replaceable", true).with("logs.folder", "kept");
    // Storage that is stuck holds the agent up between its two places.
    gang.write("kept/start-1/other", "");
    rustix::fs::mkfifoat(rustix::fs::CWD, gang.path("kept/start-1/rank-0.log"), rustix::fs::Mode::RWXU)
        .unwrap();
    gang.write("0/muster/given/assignment", "");
    let mut gang = gang.start();
    gang.await_files(&["up"]);

    let mut orders = gang.orders.clone();
    orders["replacements"] = json!({"seating": 1});
    gang.write("next", &json!({"replica": 0, "orders": orders, "env": {}}).to_string());
    std::fs::rename(gang.path("next"), gang.path("0/muster/given/assignment")).unwrap();
    eventually("its rank to be stopped", || !gang.is_alive("pid"));
    thread::sleep(Duration::from_secs(1));
    gang.signal(0, Signal::TERM);

    assert_eq!(gang.wait(), [143]);
    assert!(!gang.read("0.err").contains("now replica"));
}

#[test]
fn a_new_place_is_taken_though_its_file_could_not_be_read_for_a_while() {
    let mut gang =
        Gang::new(1, 1, "[ $RESTARTS = 1 ] || { touch up; await never; }").with("replaceable", true).start();
    gang.await_files(&["up"]);
    thread::sleep(Duration::from_millis(300));
    let mut orders = gang.orders.clone();
    orders["replacements"] = json!({"seating": 1});
    gang.write("0/muster/given/assignment", &json!({"replica": 0, "orders": orders, "env": {}}).to_string());
    assert_eq!(gang.wait(), [0]);
}

#[test]
fn a_restart_waits_until_a_device_is_closed() {
    let gang =
        Gang::new(1, 1, "touch up.$RESTARTS; await crash; [ $RESTARTS = 1 ]").with("policy.maxRestarts", 2);
    let device = gang.path("nvidia0");
    let held = std::fs::File::create(&device).unwrap();
    let mut gang = gang.with("work.devices", json!([device])).start();
    gang.write("crash", "");
    eventually("the wait", || gang.read("0.err").contains("to close"));
    assert!(gang.path("up.0").exists() && !gang.path("up.1").exists());
    eventually("the report", || gang.get(0, "/status", "").1["restartWait"]["awaited"] == "Device");
    drop(held);
    assert_eq!(gang.wait(), [0]);
}
