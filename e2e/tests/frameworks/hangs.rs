//! Real PyTorch in a deadlock, which muster must end, and in what only looks like one, which it must spare.

use serde_json::{Value, json};

use crate::support::{Job, Manifest, Test, text};

const SCRIPT: &str = include_str!("stalling.py");
const DIRECT: &str = "command: [python, stalling.py]";
const TORCHRUN: &str = "command: [torchrun, stalling.py]";
const MPI: &str = "command: [python, stalling.py], launcher: {type: MPI}";

/// Two ranks, each beside a server. Only the time to a verdict is shortened.
fn submit<'a>(test: &'a Test, name: &str, launch: &str, stalls: &[&str]) -> Job<'a> {
    test.write("stalling.py", SCRIPT);
    let spec = format!(
        "{{{launch}, args: {stalls:?}, replicas: 2,
          failurePolicy: {{maxRestarts: 0, rules: [{{when: Hung, afterSeconds: 8, action: Restart}}]}}}}"
    );
    let mut manifest =
        Manifest::new(&name.replace('_', "-"), &spec).environment("torch").environment("openmpi5");
    manifest = test.share(manifest, "/workspace");
    let spec = &mut manifest.0["spec"];
    spec["podTemplate"]["spec"]["initContainers"] = json!([{
        "name": "server", "image": spec["image"], "restartPolicy": "Always", "volumeMounts": spec["volumeMounts"],
        "command": ["python", "/workspace/stalling.py", "serve"],
        "startupProbe": {"exec": {"command": ["wget", "-qO-", "127.0.0.1:8099"]}, "periodSeconds": 1, "failureThreshold": 600},
    }]);
    test.submit(manifest)
}

/// Where a stall of this name stays: at its function's last line.
fn place(stall: &str) -> String {
    let mut lines = (1..).zip(SCRIPT.lines()).skip_while(|(_, line)| *line != format!("def {stall}():"));
    let (blank, _) = lines.find(|(_, line)| line.is_empty()).unwrap();
    format!("{stall} (stalling.py:{})", blank - 1)
}

#[track_caller]
fn assert_ended(launch: &str, stall: &str) {
    let test = Test::start();
    let status = submit(&test, stall, launch, &[stall]).reaches("Failed");
    let failure = &status["failures"][0];
    let field = |name: &str| -> &Value { &failure[name] };
    if stall == "exception" {
        assert_eq!(json!([field("rank"), field("error")]), json!([1, "KeyError: 'lr'"]), "{status}");
        assert!(text(field("message")).contains(", in exception\n"), "{status}");
    } else {
        assert_eq!(json!([field("reason"), field("concern")]), json!(["Hang", "Hung"]), "{status}");
        let message = text(&status["message"]);
        assert!(message.contains("rank 1") && message.contains(&place(stall)), "{status}");
    }
}

macro_rules! ended {
    ($($stall:ident),*) => {$(
        mod $stall {
            #[test] fn is_ended() { super::assert_ended(super::DIRECT, stringify!($stall)) }
            #[test] fn is_ended_under_torchrun() { super::assert_ended(super::TORCHRUN, stringify!($stall)) }
            #[test] fn is_ended_under_mpi() { super::assert_ended(super::MPI, stringify!($stall)) }
        }
    )*};
}

ended!(deadlock, stuck_loader, stopped, mismatched, exception);

#[test]
fn a_job_under_torchrun_succeeds_though_its_last_rank_cannot_exit() {
    let test = Test::start();
    let status = submit(&test, "lingering", TORCHRUN, &["lingering"]).reaches("Succeeded");
    assert!(text(&status["message"]).ends_with("had finished but could not exit"), "{status}");
}

/// The deadlock at the end shows that the job was being watched all along.
#[track_caller]
fn assert_spared(stalls: &[&str]) {
    let test = Test::start();
    let job = submit(&test, "spared", DIRECT, &[stalls, &["deadlock"]].concat());
    let status = job.reaches("Failed");
    assert!(text(&status["message"]).contains(&place("deadlock")), "{status}");
    assert_eq!(job.printed("survived ").len(), stalls.len());
}

#[test]
fn a_rank_that_computes_is_spared() {
    assert_spared(&["debugger", "evaluation", "compile", "call-into-c", "child-computes", "notebook-server"]);
}

#[test]
fn a_rank_that_reads_or_writes_slowly_is_spared() {
    assert_spared(&[
        "download",
        "save",
        "download-in-thread",
        "child-writes",
        "loader-reads",
        "save-in-thread",
    ]);
}

#[test]
fn a_rank_that_waits_for_a_server_is_spared() {
    assert_spared(&[
        "slow-answer",
        "upload",
        "child-asks",
        "loader-asks",
        "slow-socket",
        "socket-in-thread",
        "polling",
    ]);
}
