//! The operator as a service: failover and outages.

use std::fs::File;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::gated::{fingerprint, finish, gated, running};
use crate::release::{self, chart, leader, metric};
use crate::support::cluster::{self, OPERATOR_NAMESPACE, ROOT};
use crate::support::{Manifest, Test, name, text, wait_for, wait_until};

const TOOK_OVER: &str = "took the lease";

/// The replica that does not lead, once it is ready.
fn standby(leader: &str) -> Value {
    let stands_by = |pod: &Value| {
        name(pod) != leader
            && pod["metadata"]["deletionTimestamp"].is_null()
            && pod["status"]["containerStatuses"][0]["ready"] == true
    };
    wait_for("a standby", || cluster::operator_pods().into_iter().find(stands_by))
}

/// The time of the last line that has these words.
fn logged(pod: &str, words: &str) -> String {
    wait_for(words, || {
        Some(release::log(pod).lines().rfind(|line| line.contains(words))?.split(' ').next()?.into())
    })
}

#[test]
fn a_standby_takes_over_from_a_leader_that_stops_or_is_cut_off() {
    let mut test = Test::alone();
    let values = "
replicas: 2
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: DoNotSchedule
    labelSelector: {matchLabels: {app.kubernetes.io/name: muster}}
    matchLabelKeys: [pod-template-hash]";
    release::upgrade(&mut test, &chart(), values);
    let first = leader();
    let second = name(&standby(&first)).to_owned();
    wait_until("the leader's metrics", || metric(&first, "muster_leader") == Some(1.0));
    assert_eq!(metric(&second, "muster_leader"), Some(0.0));
    assert_eq!(metric(&second, r#"muster_jobs{phase="Running"}"#), None);

    test.kubectl(&["delete", "pod", &first, "-n", OPERATOR_NAMESPACE]);
    let second = leader();
    logged(&second, "watching TrainingJobs");
    assert!(!release::log(&second).contains(TOOK_OVER), "a clean shutdown must hand the Lease over");

    let third = standby(&second);
    let (third, safe) = (name(&third), text(&third["spec"]["nodeName"]));
    let cut = if safe == "node1" { "node2" } else { "node1" };
    test.afterwards(&["reconnect", cut]);
    cluster::run(&["cut", cut]);
    let spec = format!("{{command: ['true'], podTemplate: {{spec: {{nodeName: {safe}}}}}}}");
    test.submit(Manifest::new("orphan", &spec)).succeeds();
    assert_eq!(leader(), third);

    cluster::run(&["reconnect", cut]);
    assert!(logged(&second, "no longer leading") < logged(third, TOOK_OVER), "two led at once");
    assert_eq!(metric(&second, "muster_leader"), Some(0.0));
}

#[test]
fn the_operator_and_its_jobs_ride_out_an_api_server_restart() {
    let test = Test::alone();
    let job = test.submit(gated(&test, "long", "replicas: 2"));
    running(&test, &job, 2);
    let container = || {
        let pod = cluster::operator_pods().into_iter().find(|pod| name(pod) == leader()).unwrap();
        pod["status"]["containerStatuses"][0]["containerID"].clone()
    };
    let before = (fingerprint(&test, &job), container());

    cluster::run(&["restart-api-server"]);

    finish(&test, &job);
    test.submit(Manifest::new("after", "command: ['true']")).succeeds();
    job.succeeds();
    assert_eq!((fingerprint(&test, &job), container()), before);
}

/// An operator outside the cluster, with a kubeconfig and no Lease.
struct Outside(Child);

impl Drop for Outside {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn what_happened_while_a_watch_had_expired_is_caught_up_on() {
    let mut test = Test::alone();
    test.restore_operator_afterwards();
    cluster::scale_operator(0);
    let log = test.folder.join("operator.log");
    let mut command = Command::new(format!("{ROOT}/e2e/cluster"));
    command.args(["exec", env!("CARGO_BIN_EXE_muster"), "operator", "--listen-port=0"]);
    command.args(["--watch-namespace", &test.namespace]).env("RUST_LOG", "info");
    let operator = Outside(command.stderr(File::create(&log).unwrap()).spawn().unwrap());
    let [lost, finished] = ["lost", "finished"].map(|name| test.submit(gated(&test, name, "{}")));
    running(&test, &lost, 1);
    running(&test, &finished, 1);

    // A restarted API server has no history from before its start. A watch that had the very last write could
    // still resume, so the pods must have stopped changing.
    test.kubectl(&["wait", "--for=condition=Ready", "--timeout=5m", "pods", "--all"]);
    kill_process(Pid::from_child(&operator.0), Signal::STOP).unwrap();
    test.kubectl(&["create", "configmap", "later-than-any-watch"]);
    cluster::run(&["restart-api-server"]);
    finish(&test, &finished);
    test.kubectl(&["delete", "pods", "-l", "muster.dev/job=lost", "--force"]);
    let new = test.submit(Manifest::new("new", "command: ['true']"));
    kill_process(Pid::from_child(&operator.0), Signal::CONT).unwrap();

    finished.succeeds();
    new.succeeds();
    assert_eq!(running(&test, &lost, 2)["attempt"], 2);
    let log = std::fs::read_to_string(log).unwrap();
    for kind in ["pods", "trainingjobs"] {
        assert!(log.lines().any(|line| line.contains("has expired") && line.contains(kind)), "{log}");
    }
}
