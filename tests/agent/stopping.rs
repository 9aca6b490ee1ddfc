//! Being told to stop.

use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::gang::*;

/// A rank that notes each SIGTERM, and after the first saves until it is let go.
pub const SAVER: &str = "trap 'echo $RANK >> terms; touch term.$RANK' TERM; touch up.$RANK
    await term.$RANK go.$RANK; touch saved.$RANK";

#[test]
fn every_rank_gets_one_sigterm_and_time_to_save_and_that_is_never_success() {
    for first in [0, 1] {
        let mut gang = Gang::new(2, 2, SAVER).with("policy.maxRestarts", 3).start();
        gang.await_files(&["up.0", "up.1", "up.2", "up.3"]);
        gang.signal(first, Signal::TERM);
        gang.await_files(&["term.0", "term.1", "term.2", "term.3"]);
        gang.signal(0, Signal::TERM);
        gang.signal(1, Signal::INT);
        for rank in 0..4 {
            gang.write(&format!("go.{rank}"), "");
            gang.await_files(&[&format!("saved.{rank}")]);
        }
        assert_eq!(gang.wait(), [143, 143]);
        assert_eq!(gang.sorted_lines("terms"), ["0", "1", "2", "3"]);
        for replica in [0, 1] {
            assert_has(&gang.report(replica)["ending"], json!({"cause": "Stopped", "replica": first}));
            assert_has(&gang.report(replica)["counters"], json!({"starts": 1, "restarts": 0}));
        }
    }
}

#[test]
fn a_program_under_a_shell_that_dies_at_once_still_has_its_time() {
    let mut gang = Gang::new(1, 1, &format!("({SAVER}); true")).start();
    gang.await_files(&["up.0"]);
    gang.signal(0, Signal::TERM);
    gang.await_files(&["term.0"]);
    gang.write("go.0", "");
    assert_eq!(gang.wait(), [143]);
    assert_eq!((gang.read("terms").as_str(), gang.path("saved.0").exists()), ("0\n", true));
}

#[test]
fn a_rank_that_outlasts_the_grace_period_is_killed() {
    let gang = Gang::new(1, 1, "trap '' TERM; echo $$ > pid; touch up; await never");
    let mut gang = gang.with("policy.graceSeconds", 1).start();
    gang.await_files(&["up"]);
    gang.signal(0, Signal::TERM);
    assert_eq!(gang.wait(), [143]);
    assert!(!gang.is_alive("pid"));
}

#[test]
fn an_agent_that_is_still_waiting_for_its_peers_stops_too() {
    for replica in [0, 1] {
        let mut gang = Gang::new(2, 1, "true");
        gang.start_replica(replica);
        gang.connect(replica, STATUS_PORT);
        gang.signal(replica, Signal::TERM);
        assert_eq!(gang.wait(), [143]);
        assert_has(&gang.report(replica)["ending"], json!({"cause": "Stopped", "replica": replica}));
    }
}

#[test]
fn outside_a_pod_the_ranks_do_not_outlive_the_agents_parent() {
    let gang = Gang::new(1, 1, "echo $$ > pid; touch up; await never");
    let mut parent = gang.equip(Command::new("sh"), 0);
    assert!(parent.args(["-c", r#". ./orders.sh; "$0" run & await up"#, AGENT]).status().unwrap().success());
    eventually("the rank to go", || !gang.is_alive("pid"));
}
