//! The step and the metrics, and the copies of the ranks' output.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::gang::*;

fn watched(replicas: u32, slots: u32, script: &str) -> Gang {
    Gang::new(replicas, slots, script).with("metrics.auto", true)
}

#[test]
fn the_leader_has_any_ranks_step_and_every_replica_has_the_last() {
    let script = r#"[ $RANK = 5 ] || { await go; exit; }
        echo "step 1/9 loss 2"; await go; printf "step 9/9 loss 1""#;
    let mut gang = watched(3, 2, script).start();
    eventually("the step", || gang.get(0, "/status", "secret").1["sample"]["step"] == 1);
    assert_eq!(gang.get(0, "/status", "").1.get("sample"), None);

    gang.write("go", "");
    assert_eq!(gang.wait(), [0; 3]);
    for replica in 0..3 {
        assert_has(&gang.report(replica)["sample"], json!({"step": 9, "metrics": {"loss": "1"}}));
    }
    assert_eq!(gang.report(0)["sample"]["series"]["curve"], json!([[1, "2"], [9, "1"]]));
}

#[test]
fn the_step_that_a_rank_prints_as_it_stops_is_kept() {
    let mut gang = watched(1, 1, "trap 'echo step 7 loss 1; exit' TERM; touch up; await never").start();
    gang.await_files(&["up"]);
    gang.signal(0, rustix::process::Signal::TERM);
    gang.wait();
    assert_eq!(gang.report(0)["sample"]["step"], 7);
}

#[test]
fn a_restart_in_place_goes_on_with_the_curve() {
    let script = r#"[ $RESTARTS = 0 ] && { for step in 1 2 3; do echo "step $step loss 5"; done; exit 1; }
        echo "step 3 loss 4""#;
    let mut gang = watched(1, 1, script).with("policy.maxRestarts", 2).start();
    assert_eq!(gang.wait(), [0]);
    assert_eq!(gang.report(0)["sample"]["series"]["curve"], json!([[1, "5"], [2, "5"], [3, "4"]]));
}

#[test]
fn the_metrics_file_is_read_with_the_formats_off_and_a_pipe_in_its_place_stops_nothing() {
    let script = r#"file=$MUSTER_ROOT/muster/metrics.jsonl; echo "step 99 loss 99"
        [ $RANK = 0 ] && { mkfifo $file; exit; }
        printf '{"step": 1, "total_steps": 5}\nnonsense\n{"step": 2, "loss": 0.5}' >>$file"#;
    let mut gang = Gang::new(2, 1, script).start();
    assert_eq!(gang.wait(), [0; 2]);
    assert_has(&gang.report(0)["sample"], json!({"step": 2, "totalSteps": 5, "metrics": {"loss": "0.5"}}));
    assert!(gang.read("1.err").contains(r#"skipping "nonsense" in $MUSTER_METRICS"#));
}

#[test]
fn the_endpoint_takes_posts_only_at_its_own_path() {
    let gang = watched(1, 1, "echo $PROGRESS_URL >draft; mv draft url; await go");
    let mut gang = gang.with("work.launch.env", variables(&["progress_url"])).start();
    gang.await_files(&["url"]);
    let url = gang.read("url");
    let (address, path) = url.trim().strip_prefix("http://").unwrap().split_once('/').unwrap();
    let post = |path: &str, step: &str| {
        let body =
            json!({"trainerStatus": {"metrics": [{"name": "current_step", "value": step}]}}).to_string();
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "POST /{path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer[9..12].to_owned()
    };
    assert_eq!([post(path, "7"), post("guess", "8")], ["200", "400"]);
    gang.write("go", "");
    assert_eq!(gang.wait(), [0]);
    assert_eq!(gang.report(0)["sample"]["step"], 7);
}

#[test]
fn the_step_timeout_begins_with_the_first_step_and_other_output_does_not_put_it_off() {
    let script = r#"[ $RANK = 1 ] && sleep 4 && touch stepped && echo "step 1 loss 2"
        while [ -e orders.sh ]; do echo waiting; sleep 0.1; done"#;
    let mut gang = watched(2, 1, script).with("policy.stepTimeoutSeconds", 2).start();
    assert_has(
        &gang.ending(),
        json!({"cause": "Hang", "message": "there was no new step for stepTimeoutSeconds"}),
    );
    assert!(gang.path("stepped").exists());
}

#[test]
fn the_step_timeout_spares_a_job_that_has_taken_its_last_step() {
    let script = "echo step 4/5 loss 2; echo step 5/5 loss 1; sleep 4";
    assert_eq!(watched(1, 1, script).with("policy.stepTimeoutSeconds", 2).start().wait(), [0]);
}

#[test]
fn nested_bars_share_one_line_of_a_pods_log() {
    let script = r"printf '\router\n\rinner 1\033[A\n\rinner 2\033[A\router\n'";
    let mut gang = Gang::new(1, 1, script).with("logs.barsAsLines", true).start();
    assert_eq!((gang.wait(), &*gang.read("0.out")), (vec![0], "\router\n\rinner 1\rinner 2\router\n"));
}

#[test]
fn a_bar_becomes_a_line_where_only_lines_are_shown() {
    let script = r"printf '\r10%%\r\033[1m20%%'; await never";
    let gang = Gang::new(1, 1, script).with("logs.barsAsLines", true).start();
    eventually("the bar", || !gang.read("0.out").is_empty());
    assert_eq!(gang.read("0.out"), "20%\n");
}

#[test]
fn each_start_of_each_rank_has_a_file_and_lines_can_go_without_a_prefix() {
    let script = r#"echo "out $RANK"; touch up$RANK; await up0 up1; [ $RESTARTS = 1 ] && seq 50000"#;
    let logs = json!({"folder": "kept", "omitRankPrefix": true});
    let mut gang = Gang::new(1, 2, script).with("policy.maxRestarts", 2).with("logs", logs).start();
    assert_eq!(gang.wait(), [0]);
    let numbers = String::from_iter((1..=50_000).map(|number| format!("{number}\n")));
    for rank in 0..2 {
        assert_eq!(gang.read(&format!("kept/start-1/rank-{rank}.log")), format!("out {rank}\n"));
        assert!(gang.read(&format!("kept/start-2/rank-{rank}.log")) == format!("out {rank}\n{numbers}"));
    }
    assert_eq!(gang.sorted_lines("0.out")[100_000..], ["out 0", "out 0", "out 1", "out 1"]);
}

#[test]
fn storage_that_is_full_or_stuck_holds_up_no_rank() {
    let mut gangs = ["full", "stuck"].map(|fault| {
        let gang = Gang::new(1, 1, "head -c 40000000 /dev/zero").with("logs.folder", "kept");
        gang.write("kept/start-1/other", "");
        let file = gang.path("kept/start-1/rank-0.log");
        match fault {
            "full" => std::os::unix::fs::symlink("/dev/full", file).unwrap(),
            _ => rustix::fs::mkfifoat(rustix::fs::CWD, file, rustix::fs::Mode::RWXU).unwrap(),
        }
        gang.start()
    });
    gangs.iter_mut().for_each(|gang| assert_eq!(gang.wait(), [0]));
    assert_eq!(gangs[0].read("0.err").matches("No space left").count(), 1);
}

#[test]
fn a_log_whose_end_was_dropped_says_so() {
    let gang = Gang::new(1, 1, "head -c 40000000 /dev/zero").with("logs.folder", "kept");
    gang.write("kept/start-1/other", "");
    let path = gang.path("kept/start-1/rank-0.log");
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
    // Open for writing too, it does not end each time that the agent closes it.
    let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
    let mut gang = gang.start();
    eventually("all output", || std::fs::metadata(gang.path("0.out")).unwrap().len() >= 40_000_000);

    let reader = std::thread::spawn(|| BufReader::new(file).lines().nth(1).unwrap().unwrap());
    assert_eq!(gang.wait(), [0]);
    eventually("the notice", || reader.is_finished());
    assert_eq!(reader.join().unwrap(), "muster: output is missing here, since the storage was too slow");
}

#[test]
fn a_flood_does_not_hide_the_last_value_of_the_tracked_metric() {
    for lines in [30_000, 1_000_000] {
        let flood = format!("yes 'step 5 loss 1' | head -n {lines}");
        let script = format!("echo val_loss 0.5; sleep 2; {flood}; echo val_loss 9; {flood}");
        let mut gang = watched(1, 1, &script).with("metrics.track.name", "val_loss").start();
        assert_eq!(gang.wait(), [0]);
        assert_eq!(gang.report(0)["sample"]["metrics"]["val_loss"], "9", "{lines}");
    }
}

#[test]
fn steps_that_are_lost_in_a_flood_are_no_hang() {
    let script = "echo step 1 loss 1; sleep 2; timeout 9 yes 'a=1 b=2 c=3'; true";
    let mut gang = watched(1, 1, script).with("policy.stepTimeoutSeconds", 5);
    gang.start_with(0, |agent| agent.stdout(std::process::Stdio::null()));
    assert_eq!(gang.wait(), [0]);
}
