//! The verdicts of `muster run`, with real agents and plain Python for ranks.

use serde_json::{Value, json};

use crate::support::{Folder, Ran, job};

const PRELUDE: &str = r#"
import os, sys, threading, time
RANK, START = int(os.environ["RANK"]), int(os.environ["MUSTER_RESTARTS"])
with open("starts", "a") as file:
    file.write(f"{START}\n")
def train(steps, loss="0.5", pause=0):
    for step in steps:
        print(f"step {step} loss {loss}")
        time.sleep(pause)
"#;

struct Run {
    ran: Ran,
    status: Value,
    starts: usize,
}

fn run(replicas: u32, script: &str, policy: &str) -> Run {
    let spec = format!(
        "command: [python3, train.py]\nreplicas: {replicas}\nactiveDeadlineSeconds: 120\nfailurePolicy: {{{policy}}}"
    );
    let folder = Folder::with(job(&spec));
    folder.write("train.py", format!("{PRELUDE}{script}"));
    let ran = folder.muster("run -f job.yaml -o json");
    let status = serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{}", ran.err));
    let starts = std::collections::BTreeSet::from_iter(folder.read("starts").lines()).len();
    Run { ran, status, starts }
}

impl Run {
    /// The phase, the number of starts and the concerns.
    #[track_caller]
    fn is(self, phase: &str, starts: usize, concerns: &[&str]) -> Self {
        let kinds = self.status["concerns"].as_array().into_iter().flatten().map(|concern| &concern["type"]);
        let found = json!([self.status["phase"], self.starts, Vec::from_iter(kinds)]);
        assert_eq!(found, json!([phase, starts, concerns]), "{}\n{}", self.status, self.ran.err);
        self
    }
}

#[test]
fn a_program_that_cannot_start_anywhere_starts_once() {
    for script in [
        "time.sleep(3 * RANK)\nimport no_such_module",
        "compile('def', 'model.py', 'exec')",
        "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('data')\nparser.parse_args()",
        "os.execvp('sh', ['sh', '-c', 'pyhton train.py'])",
        "os.execvp('python3', ['python3', 'absent.py'])",
    ] {
        run(2, script, "").is("Failed", 1, &["ProgramError"]).ran.says("a restart would only repeat that");
    }
}

#[test]
fn an_error_that_is_unknown_or_passes_or_has_a_free_code_keeps_its_budget() {
    run(2, "raise KeyError('lr')", "").is("Failed", 4, &[]);
    run(2, "if RANK == 1 and START == 0: import no_such_module", "").is("Succeeded", 2, &[]);
    run(1, "train([1, 2])\nif START == 0: import no_such_module", "").is("Succeeded", 2, &["StartedOver"]);
    run(1, "if START == 0: import no_such_module", "freeExitCodes: [1]").is("Succeeded", 2, &[]);
}

#[test]
fn running_out_of_device_memory_at_one_step_starts_twice() {
    let fail_at =
        |step| format!("train(range(1, {step}))\nraise RuntimeError('CUDA out of memory. Tried {step}')");
    run(2, &fail_at("7"), "").is("Failed", 2, &["StartedOver", "ProgramError"]);
    run(1, &fail_at("7"), "restartStrategy: Recreate").is("Failed", 2, &["StartedOver", "ProgramError"]);
    run(1, &fail_at("7 + START"), "").is("Failed", 4, &["StartedOver"]);
    run(1, &fail_at("7"), "maxRestarts: 3").is("Failed", 4, &["StartedOver"]);
}

#[test]
fn a_broken_device_outweighs_its_peers_error_and_is_free() {
    let script = "if START == 0:\n  time.sleep(RANK / 2)\n  raise RuntimeError(['bad peer', 'uncorrectable ECC error encountered'][RANK])";
    let status = run(2, script, "maxRestarts: 0").is("Succeeded", 2, &[]).status;
    let failure = &status["failures"][0];
    assert_eq!(
        json!([failure["concern"], failure["rank"], failure["charged"]]),
        json!(["HardwareError", 1, false])
    );
}

#[test]
fn a_pattern_in_the_last_lines_chooses_the_action() {
    let script = "print('shard 12 is corrupt')\nsys.exit(5)";
    let rule = |action| format!(r"rules: [{{pattern: 'shard \d+ is corrupt', action: {action}}}]");
    run(2, script, &rule("Fail")).is("Failed", 1, &[]).ran.exits(5).says("a rule says to fail it");
    run(2, script, &rule("Suspend")).is("Suspended", 1, &[]);
    run(1, "sys.exit(5)", &rule("Fail")).is("Failed", 4, &[]);
}

#[test]
fn a_loss_that_is_not_finite_is_reported_or_fails_the_job() {
    let script = "train([1, 2])\ntrain(range(3, 9), 'nan')";
    let reported = run(1, script, "").is("Succeeded", 1, &["Diverged"]);
    reported.ran.says("Diverged: the loss became NaN or infinite at step 3");
    let failed = run(1, script, "rules: [{when: Diverged, action: Fail}]").is("Failed", 1, &["Diverged"]);
    assert_eq!(failed.status["failures"][0]["reason"], "Diverged");
    run(1, "train([1], 'inf')\ntrain([2, 3])", "").is("Succeeded", 1, &[]);
}

#[test]
fn a_restart_that_resumes_has_not_started_over() {
    let script = |first| format!("train(range({first}, 100 + START))\nsys.exit(START == 0)");
    run(1, &script("1 + 50 * START"), "").is("Succeeded", 2, &[]);
    let over = run(1, &script("1"), "").is("Succeeded", 2, &["StartedOver"]);
    over.ran.says("a restart fell from step 99 back to the run's first");
}

#[test]
fn a_rank_that_a_thread_keeps_from_exiting_has_failed_with_its_traceback() {
    let script = "threading.Thread(target=time.sleep, args=[600]).start()\ntrain([1, 2])\n{}['lr']";
    let status = run(1, script, "maxRestarts: 0").is("Failed", 1, &[]).status;
    assert_eq!(
        json!([status["failures"][0]["rank"], status["failures"][0]["error"]]),
        json!([0, "KeyError: 'lr'"])
    );
}

#[test]
fn a_caught_exception_before_a_long_last_thread_is_no_failure() {
    let script = "import traceback\ntry: {}['lr']\nexcept KeyError: traceback.print_exc()\ntime.sleep(1)\n\
                  train([1, 2])\nthreading.Thread(target=time.sleep, args=[13]).start()";
    run(1, script, "").is("Succeeded", 1, &[]);
}

#[test]
fn a_caught_exception_before_a_thread_that_trains_is_no_failure() {
    let script = "import traceback\ntry: import apex\nexcept ImportError: traceback.print_exc()\n\
                  threading.Timer(4, train, [range(1, 10), '0.5', 1]).start()";
    run(1, script, "").is("Succeeded", 1, &[]);
}

#[test]
fn a_finished_job_succeeds_though_a_rank_cannot_exit() {
    let script = "if RANK == 0: train([1, 2])\nelse: threading.Thread(target=threading.Event().wait).start()";
    let done = run(2, script, "rules: [{when: Hung, afterSeconds: 4, action: Fail}]").is("Succeeded", 1, &[]);
    done.ran.says("had finished but could not exit");
}

#[test]
fn a_rule_that_cannot_work_is_refused_with_its_field() {
    for (rule, problem) in [
        ("{action: Fail}", "rules[0].when: a rule needs exactly one of when and pattern"),
        ("{pattern: '(', action: Fail}", "rules[0].pattern: is not a regular expression"),
        ("{when: DiskFull, afterSeconds: 5, action: Fail}", "rules[0].afterSeconds: a rank that has failed"),
        ("{when: Hang, action: Fail}", "Hung"),
    ] {
        let folder = Folder::with(job(&format!("command: [x]\nfailurePolicy: {{rules: [{rule}]}}")));
        folder.muster("validate -f job.yaml").exits(1).says(problem);
    }
}
