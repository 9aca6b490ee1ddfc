//! Two operators: how long the standby takes to lead.

use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::cluster::{Cluster, control, pause};
use crate::report::figure;

fn scale(replicas: u32) {
    control(&[
        "kubectl",
        "-n",
        "muster-system",
        "scale",
        "deployment/muster",
        &format!("--replicas={replicas}"),
    ]);
}

async fn leader(cluster: &Cluster) -> Value {
    let mut lease = cluster.get("/apis/coordination.k8s.io/v1/namespaces/muster-system/leases/muster").await;
    lease["spec"]["holderIdentity"].take()
}

/// Seconds from sending the leader this signal until the other operator holds the Lease.
async fn after(cluster: &Cluster, signal: Signal) -> f64 {
    cluster.restart_operator().await;
    let old = leader(cluster).await;
    let process = Pid::from_raw(cluster.process(old.as_str().unwrap()).await.cast_signed()).unwrap();
    let began = Instant::now();
    kill_process(process, signal).unwrap();
    while [&old, &Value::Null, &"".into()].contains(&&leader(cluster).await) {
        pause(0.05).await;
    }
    let took = began.elapsed().as_secs_f64();
    kill_process(process, Signal::CONT).ok();
    took
}

pub async fn measure(cluster: &Cluster, rounds: usize) {
    scale(2);
    for (name, signal) in [("shuts down", Signal::TERM), ("freezes", Signal::STOP)] {
        let mut times = Vec::new();
        for _ in 0..rounds {
            times.push(after(cluster, signal).await);
        }
        figure(&format!("The leading operator {name}, until the standby leads"), &times, "s");
    }
    scale(1);
    cluster.restart_operator().await;
}
