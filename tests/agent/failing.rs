//! Blame, restarts in place, hangs and lost replicas.

use rustix::process::Signal;
use serde_json::json;

use crate::gang::*;

#[test]
fn the_failing_rank_is_named_with_its_last_lines_and_the_sleepers_are_stopped() {
    let script = "[ $RANK = 7 ] || await never; sleep 600 & printf 'step 1\nValueError: no' >&2; exit 3";
    let mut gang = Gang::new(4, 2, script).start();
    assert_eq!(gang.wait(), [3; 4]);
    for (replica, keeps_text) in [(0, true), (1, true), (2, false), (3, true)] {
        let message = if keeps_text { "step 1\nValueError: no" } else { "" };
        let expected = json!({"cause": "Exit", "rank": 7, "replica": 3, "exitCode": 3, "message": message});
        assert_has(&gang.report(replica)["ending"], expected);
    }
    assert_eq!(gang.read("0.err"), "muster: stopping: rank 7 in replica 3 exited with code 3\n");
}

#[test]
fn a_death_by_signal_is_told_from_an_exit_code() {
    let ending = Gang::new(2, 1, "[ $RANK = 0 ] || kill -USR1 $$").start().ending();
    assert_has(&ending, json!({"cause": "Signal", "rank": 1, "exitCode": 138}));
}

#[test]
fn a_peer_that_aborts_after_a_fatal_exit_is_not_blamed() {
    let script = r#"[ $RANK = 0 ] && { echo $$ > pid; touch up; exit 2; }
        await up; while kill -0 $(cat pid); do sleep 0.1; done; sleep 0.3; ulimit -c 0; kill -ABRT $$"#;
    let gang = Gang::new(1, 2, script).with("policy.maxRestarts", 3);
    let mut gang = gang.with("policy.fatalExitCodes", json!([2])).start();
    assert_has(&gang.ending(), json!({"cause": "Exit", "rank": 0, "exitCode": 2}));
    assert_eq!(gang.report(0)["counters"]["starts"], 1);
}

#[test]
fn a_failure_file_explains_better_than_the_output() {
    let gang = Gang::new(1, 1, "echo noise; echo 'bad data' > $MUSTER_ROOT/failure; exit 1");
    let ending = gang.with("work.failureFile", template("{{root}}/failure")).start().ending();
    assert_eq!(ending["message"], "bad data");
}

#[test]
fn a_restart_in_place_leaves_no_descendant_or_leftover_in_any_replica() {
    let script = r#"
        if [ $RESTARTS = 0 ]; then
            mkdir -p $MUSTER_ROOT/shm/deep; touch $MUSTER_ROOT/shm/deep/x $MUSTER_ROOT/lock
            ln -s $PWD $MUSTER_ROOT/shm/link
            setsid sh -c '. ./orders.sh; trap "" TERM; echo $$ >> strays; touch up.$RANK; await never' &
            await up.0 up.1
            echo crashed; exit $RANK
        fi
        for stray in $(cat strays); do kill -0 $stray && exit 9; done
        [ -d $MUSTER_ROOT/shm ] && [ -z "$(ls $MUSTER_ROOT/shm)" ] && [ ! -e $MUSTER_ROOT/lock ]"#;
    let gang = Gang::new(2, 1, script).with("work.leftovers", json!(["/shm", "/lock"]));
    let mut gang = gang.with("policy.maxRestarts", 2).with("policy.graceSeconds", 1).start();
    assert_eq!(gang.wait(), [0, 0]);
    let report = gang.report(1);
    assert_has(&report["counters"], json!({"starts": 2, "restarts": 1, "disruptions": 0}));
    assert_has(&report["recovered"][0], json!({"rank": 1, "charged": true, "message": "crashed"}));
    assert_eq!(gang.sorted_lines("strays").len(), 2);
}

#[test]
fn the_policy_decides_whether_to_restart_and_at_what_cost() {
    for (policy, starts, restarts, disruptions) in [
        (json!({"inPlace": true, "maxRestarts": 5}), 2, 1, 0),
        (json!({"inPlace": true, "maxRestarts": 1}), 1, 0, 0),
        (json!({"inPlace": true, "maxRestarts": 0}), 1, 0, 0),
        (json!({"inPlace": false, "maxRestarts": 5}), 1, 0, 0),
        (json!({"inPlace": true, "maxRestarts": 5, "fatalExitCodes": [7]}), 1, 0, 0),
        (json!({"inPlace": true, "maxRestarts": 0, "freeExitCodes": [7]}), 2, 0, 1),
    ] {
        let mut gang = Gang::new(2, 1, "exit 7").with("policy", policy).start();
        assert_eq!(gang.wait(), [7, 7]);
        let expected = json!({"starts": starts, "restarts": restarts, "disruptions": disruptions});
        assert_has(&gang.report(1)["counters"], expected);
    }
}

#[test]
fn an_edit_to_the_policy_counts_unless_it_is_unreadable() {
    for (edit, code) in [(r#"{"inPlace": true, "maxRestarts": 2}"#, 0), ("{", 1)] {
        let mut gang = Gang::new(1, 1, "touch up; await go; [ $RESTARTS = 1 ]").start();
        gang.await_files(&["up"]);
        gang.write("0/muster/given/policy", edit);
        // The agent looks at the file each second, and does not say when it has.
        std::thread::sleep(std::time::Duration::from_secs(2));
        gang.write("go", "");
        assert_eq!(gang.wait(), [code]);
    }
}

#[test]
fn silence_is_a_hang_only_when_no_rank_writes() {
    let script =
        "[ $RANK = 0 ] || { for i in $(seq 60); do printf .; sleep 0.1; done; touch talked; }; await never";
    let mut gang = Gang::new(2, 1, script).with("policy.hangTimeoutSeconds", 4).start();
    assert_has(&gang.ending(), json!({"cause": "Hang", "rank": null, "exitCode": null}));
    assert!(gang.path("talked").exists());
}

#[test]
fn a_hang_timeout_can_be_added_to_a_job_that_already_hangs() {
    let mut gang = Gang::new(1, 1, "touch up; await never").start();
    gang.await_files(&["up"]);
    gang.write("0/muster/given/policy", r#"{"hangTimeoutSeconds": 1}"#);
    assert_eq!(gang.ending()["cause"], "Hang");
}

#[test]
fn a_killed_agent_leaves_its_counters_and_ends_the_attempt() {
    for (killed, survivor) in [(0, 1), (1, 0)] {
        let script = "[ $RESTARTS = 1 ] || exit 1; echo $$ > pid.$RANK; touch up.$RANK; await never";
        let mut gang = Gang::new(2, 1, script)
            .with("policy.maxRestarts", 5)
            .with("policy.lostTimeoutSeconds", 5)
            .start();
        gang.await_files(&["up.0", "up.1"]);
        // The message is written on a thread that the ranks do not wait for.
        let message = format!("{killed}/dev/termination-log");
        eventually("the second start's message", || gang.read(&message).contains(r#""starts":2"#));
        gang.signal(killed, Signal::KILL);
        assert_eq!(gang.wait()[survivor as usize], 1);
        assert!(!gang.is_alive(&format!("pid.{survivor}")));
        assert_has(&gang.report(survivor)["ending"], json!({"cause": "Lost", "replica": killed}));
        assert_eq!(gang.report(killed)["outcome"], "Open");
        assert_has(&gang.report(killed)["counters"], json!({"starts": 2, "restarts": 1}));
    }
}

#[test]
fn a_killed_agent_leaves_its_ranks_last_lines_which_no_caller_sees() {
    let mut gang = Gang::new(3, 1, "echo loading; sleep 0.1; echo batch $RANK >&2; await never")
        .with("policy.lostTimeoutSeconds", 5)
        .start();
    let second_line = |gang: &Gang| gang.read("2/dev/termination-log").lines().nth(1).map(str::to_owned);
    let expected = Some(json!("loading\nbatch 2").to_string());
    eventually("the last lines", || second_line(&gang) == expected);
    assert!(!gang.get(2, "/status", "secret").1.to_string().contains("batch"));
    gang.signal(2, Signal::KILL);
    assert_eq!(gang.wait()[2], -1);
    assert_eq!(second_line(&gang), expected);
}
