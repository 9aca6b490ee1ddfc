//! Jobs whose ranks end only when the test lets them, so that no assertion races with a rank.

use serde_json::Value;

use crate::support::{Job, Manifest, Test, wait_until};

/// A rank exits with the code in `JOB.exit` or `JOB.exit.RANK`. After SIGTERM it stays while `JOB.linger` exists.
const SCRIPT: &str = r#"#!/bin/sh
at=/shared/$MUSTER_JOB
trap 'touch $at.stopping; while [ -e $at.linger ]; do sleep 0.3; done; exit 143' TERM
echo >>$at.starts
until code=$(cat $at.exit $at.exit.$RANK 2>/dev/null); [ -n "$code" ]; do sleep 0.3; done
rm -f $at.exit.$RANK
echo "rank $RANK exits $code"
exit $code
"#;

/// Gives `manifest` that command.
pub fn gate(test: &Test, manifest: Manifest) -> Manifest {
    if !test.folder.join("gated").exists() {
        test.write("gated", SCRIPT);
    }
    test.share(manifest.with("command: [sh, /shared/gated]"), "/shared")
}

pub fn gated(test: &Test, name: &str, spec: &str) -> Manifest {
    gate(test, Manifest::new(name, spec))
}

/// Writes `JOB.SIGN`.
pub fn signal(test: &Test, job: &Job, sign: &str, content: &str) {
    test.write(&format!("{}.{sign}", job.name), content);
}

pub fn finish(test: &Test, job: &Job) {
    signal(test, job, "exit", "0");
}

/// Ranks that the job has ever started.
pub fn starts(test: &Test, job: &Job) -> usize {
    std::fs::read(test.folder.join(format!("{}.starts", job.name))).map_or(0, |lines| lines.len())
}

/// Waits until the job is Running and that many ranks have reached their loop.
#[track_caller]
pub fn running(test: &Test, job: &Job, ranks: usize) -> Value {
    wait_until("the ranks", || starts(test, job) >= ranks);
    job.reaches("Running")
}

/// Runs `stop`, and then `meanwhile` while a rank that it sent SIGTERM to is still alive.
pub fn while_stopping(test: &Test, job: &Job, stop: impl FnOnce(), meanwhile: impl FnOnce()) {
    let file = |sign: &str| test.folder.join(format!("{}.{sign}", job.name));
    signal(test, job, "linger", "");
    stop();
    wait_until("SIGTERM", || file("stopping").exists());
    meanwhile();
    std::fs::remove_file(file("stopping")).unwrap();
    std::fs::remove_file(file("linger")).unwrap();
}

/// What changes if the job's gang is disturbed in any way.
pub fn fingerprint(test: &Test, job: &Job) -> (Vec<Value>, [Value; 4], usize) {
    let (pods, status) = (job.pods(), job.status());
    let counters = ["run", "attempt", "restarts", "disruptions"].map(|counter| status[counter].clone());
    (pods.iter().map(|pod| pod["metadata"]["uid"].clone()).collect(), counters, starts(test, job))
}
