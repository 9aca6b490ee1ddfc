//! The commands that work on a job in a cluster.

use serde_json::Value;

use crate::support::command_line::{MUSTER, kubeconfig_of_account, muster, start, start_muster};
use crate::support::{Manifest, Ran, Test, cluster, items, text, wait_until};

impl Ran {
    /// The ranks' lines, sorted.
    fn ranks(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.out.lines().filter(|line| line.starts_with("[rank ")).collect();
        lines.sort();
        lines
    }
}

/// Two replicas that run a script, which can see the test's folder at /shared.
fn scripted(test: &Test, script: &str, slots: u32) -> Manifest {
    test.write("rank.sh", script);
    let spec = format!(
        "{{command: [sh, /shared/rank.sh], replicas: 2, launcher: {{type: PerDevice, processesPerReplica: {slots}}}}}"
    );
    test.share(Manifest::new("job", &spec), "/shared")
}

#[test]
fn a_failure_is_explained_and_its_rank_found() {
    let test = Test::start();
    let script = r#"
        echo "hello from $RANK"; touch /shared/$RANK
        [ $RANK = 3 ] || exec sleep 600
        until [ -e /shared/0 -a -e /shared/1 -a -e /shared/2 ]; do sleep 0.1; done
        printf 'ValueError: \033[2Jbad batch\n'; exit 7"#;
    test.submit(
        scripted(&test, script, 2).with("{failurePolicy: {maxRestarts: 0}, hyperparameters: {lr: 0.1}}"),
    );
    muster(&test, "wait job", 7).says("Failed");

    let status = muster(&test, "status job", 0)
        .says("job  Failed")
        .says("sh /shared/rank.sh --lr 0.1")
        .says("Error: rank 3 (replica 1 on node")
        .says("| ValueError: bad batch")
        .says("Next: `muster logs --failed job");
    assert!(!status.out.contains('\u{1b}'));
    let facts: Value = serde_json::from_str(&muster(&test, "status job -o json", 0).out).unwrap();
    assert_eq!((items(&facts["replicas"]).len(), &facts["status"]["failures"][0]["rank"]), (2, &3.into()));

    let culprit = "[rank 3] hello from 3\n[rank 3] ValueError: \u{1b}[2Jbad batch\n";
    assert_eq!(muster(&test, "logs job --failed", 0).out, culprit);
    assert_eq!(muster(&test, "logs job --rank 2", 0).out, "[rank 2] hello from 2\n");
    assert_eq!(
        muster(&test, "logs job --replica 0", 0).ranks(),
        ["[rank 0] hello from 0", "[rank 1] hello from 1"]
    );
    assert_eq!(muster(&test, "logs job --max-log-requests 1", 0).ranks().len(), 5);
    for (rank, last) in [(2, "hello from 2"), (3, "ValueError: \u{1b}[2Jbad batch")] {
        let tailed = muster(&test, &format!("logs job --rank {rank} --tail 1"), 0).out;
        assert_eq!(tailed, format!("[rank {rank}] {last}\n"));
    }
    muster(&test, "logs job --rank 4", 1).says("has 4 ranks");

    test.kubectl(&["delete", "pods", "--all"]);
    muster(&test, "logs job --failed", 0).says("ValueError: bad batch");
    muster(&test, "logs job", 1).says("no pod of job has a log");
}

#[test]
fn logs_are_merged_in_order_of_time() {
    let test = Test::start();
    // The runtime stamps a line when it reads it, which on a busy machine is not at once.
    let script = r#"
        for turn in $RANK $((RANK + 2)); do
            until [ -e /shared/$turn ]; do sleep 0.1; done; echo "turn $turn"
        done"#;
    let job = test.submit(scripted(&test, script, 1));
    for turn in 0..4 {
        test.write(&turn.to_string(), "");
        wait_until("the turn", || job.printed("turn ").len() > turn);
    }
    muster(&test, "wait job", 0);
    let logs = muster(&test, "logs job", 0).out;
    let turns: Vec<_> = logs.lines().filter(|line| line.contains("turn")).collect();
    assert_eq!(turns, ["[rank 0] turn 0", "[rank 1] turn 1", "[rank 0] turn 2", "[rank 1] turn 3"]);
    assert_eq!(muster(&test, "logs job --tail 1", 0).ranks(), ["[rank 0] turn 2", "[rank 1] turn 3"]);
    let stamped = muster(&test, "logs job --rank 0 --tail 1 --timestamps", 0).out;
    assert!(stamped.split(' ').any(|word| word.parse::<k8s_openapi::jiff::Timestamp>().is_ok()), "{stamped}");

    muster(&test, "restart job", 0).says("will run again");
    assert_eq!(muster(&test, "logs job -f", 0).ranks().len(), 4);
    assert_eq!(job.status()["run"], 2);
}

#[test]
fn waiting_outlasts_a_restart_of_the_api_server() {
    let test = Test::alone();
    test.submit(test.scripted("job", "await go", "{}")).reaches("Running");
    let waiter = start_muster(&test, "wait job");
    waiter.prints("Running");
    cluster::run(&["restart-api-server"]);
    test.write("go", "");
    waiter.exits(0);
}

#[test]
fn following_outlasts_a_restart_a_suspension_and_a_replacement_and_prints_each_line_once() {
    let test = Test::start();
    let script = r#"echo "start $MUSTER_RESTARTS"; until [ -e /shared/done ]; do sleep 0.1; done; echo end"#;
    let job = test.submit(scripted(&test, script, 1));
    let followers =
        ["logs job -f", "logs job -f --max-log-requests 1"].map(|arguments| start_muster(&test, arguments));
    let (waiter, watcher) = (start_muster(&test, "wait job"), start_muster(&test, "status job --watch"));
    let seen = |line: &str| {
        wait_until(line, || followers.iter().all(|follower| follower.out().matches(line).count() == 2))
    };

    seen("start 0");
    job.reaches("Running");
    muster(&test, "wait job --timeout 1s", 124);
    muster(&test, "restart job", 0);
    seen("start 1");
    job.wait("the second gang", |status| status["phase"] == "Running" && status["attempt"] == 2);
    muster(&test, "suspend job", 0).says("job suspended");
    wait_until("the watcher", || watcher.out().contains("job  Suspended"));
    muster(&test, "restart job", 1).says("muster resume job");
    muster(&test, "resume job", 0).says("job resumed");
    seen("start 2");
    job.reaches("Running");
    test.kubectl(&["delete", "pod", "--selector", "muster.dev/replica=1"]);
    seen("start 3");
    test.write("done", "");

    waiter.exits(0);
    watcher.exits(0).says("job  Succeeded");
    let lines = |rank| {
        ["end", "start 0", "start 1", "start 2", "start 3"].map(|line| format!("[rank {rank}] {line}"))
    };
    for follower in followers {
        assert_eq!(follower.exits(0).ranks(), [lines(0), lines(1)].concat());
    }
    assert_eq!(job.status()["restarts"], 0);
}

#[test]
fn status_says_why_a_job_does_not_start() {
    let test = Test::start();
    let job = test.submit(Manifest::new(
        "big",
        "{command: [python], replicas: 10, accelerator: {type: GPU, count: 999}}",
    ));
    let reason =
        "Insufficient nvidia.com/gpu. It would fit none of the present nodes even if they were empty";
    assert!(text(&job.says("Insufficient")["message"]).ends_with(reason));
    muster(&test, "status big", 0).says("0-9").says("Unscheduled").says("Insufficient nvidia.com/gpu");
    let waiter = start_muster(&test, "wait big");
    waiter.prints("big: ");
    test.kubectl(&["delete", "trainingjob", "big"]);
    waiter.exits(1).says("was deleted");

    test.submit(Manifest::new("invalid", "resources: {limits: {cpu: true}}"));
    muster(&test, "wait invalid", 1);
    muster(&test, "status invalid", 0).says("spec.resources").says("muster validate");
    muster(&test, "logs invalid -f", 0).says("Failed");
}

#[test]
fn kubectl_runs_it_as_a_plugin_and_a_stranger_is_told_what_is_missing() {
    let test = Test::start();
    test.submit(Manifest::new("resnet", "suspend: true")).reaches("Suspended");
    std::os::unix::fs::symlink(MUSTER, test.folder.join("kubectl-muster")).unwrap();
    let script = r#"PATH=$0:$PATH exec kubectl muster status resnet "$@""#;
    start(&test, &["sh", "-c", script, test.folder.to_str().unwrap()]).exits(0).says("resnet  Suspended");
    muster(&test, "status resent", 1).says("did you mean resnet?");

    let stranger = format!("status resnet {}", kubeconfig_of_account(&test));
    muster(&test, &stranger, 1).says("cannot get resource \"trainingjobs\"").says("ask an admin");

    test.kubectl(&["create", "role", "reader", "--verb=get,list", "--resource=pods,trainingjobs"]);
    let account = format!("--serviceaccount={}:default", test.namespace);
    test.kubectl(&["create", "rolebinding", "reader", "--role=reader", &account]);
    test.submit(Manifest::new("private", "command: [sleep, '600']")).reaches("Running");
    muster(&test, &stranger.replace("status resnet", "stacks private"), 1).says("pods/exec");
}
