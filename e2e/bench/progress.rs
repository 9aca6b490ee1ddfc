//! The status writes of very many jobs that all make progress. The benchmark plays their kubelet and their agents.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::cluster::{Cluster, Post, operator_writes, pause, settle};
use crate::gang::now;
use crate::report::{figure, megabytes};
use crate::scale::jobs;

const JOBS: u32 = 2500;
/// The control plane's, whose network the benchmark is on.
const ADDRESS: &str = "10.200.0.10";
const STATUS_PORT: u16 = 29391;
/// Longer than the time between two writes of one job.
const MEASURED_SECONDS: f64 = 150.0;

/// Answers as the leader that is asked would, at 1,000 steps a second. `gangs` has each job's attempt id, by its UID.
fn answer(mut stream: TcpStream, gangs: &HashMap<String, String>, began: f64) -> Option<()> {
    let head = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let gang = head.filter_map(|line| gangs.get(line.strip_prefix("authorization: Bearer ")?)).last()?;
    let sample =
        json!({"time": now() as i64, "step": ((now() - began) * 1000.0) as u64, "metrics": {"loss": "0.5"}});
    let body = json!({"counters": {"starts": 1}, "startedAt": began as i64, "sample": sample});
    write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\nmuster-gang: {gang}\r\n\r\n{body}").ok()
}

pub async fn measure(cluster: &Cluster) {
    cluster.restart_operator().await;
    let namespace = cluster.namespace().await;
    cluster.post(jobs(JOBS, 1).iter().map(|job| Post::new(&namespace, job)).collect()).await;
    let path = format!("/api/v1/namespaces/{namespace}/pods");
    settle();
    let Value::Array(pods) = cluster.get(&path).await["items"].take() else { panic!("no list of pods") };
    assert_eq!(pods.len(), JOBS as usize);

    let gangs = HashMap::from_iter(pods.iter().map(|pod| {
        let text = |pointer| pod.pointer(pointer).unwrap().as_str().unwrap().to_owned();
        (text("/metadata/ownerReferences/0/uid"), text("/metadata/labels/muster.dev~1gang"))
    }));
    let (listener, began) = (TcpListener::bind((ADDRESS, STATUS_PORT)).unwrap(), now());
    std::thread::spawn(move || {
        listener.incoming().flatten().filter_map(|call| answer(call, &gangs, began)).count()
    });
    let start = async |mut pod: Value| {
        let trainer = json!({"name": "trainer", "started": true, "state": {"running": {}}});
        pod["status"] = json!({"phase": "Running", "podIP": ADDRESS, "containerStatuses": [trainer]});
        let path = format!("{path}/{}/status", pod["metadata"]["name"].as_str().unwrap());
        cluster.send("PUT", &path, pod.to_string().into()).await.unwrap();
    };
    stream::iter(pods).for_each_concurrent(32, start).await;
    // By then every job has had its first step written.
    pause(45.0).await;

    let writes = || operator_writes(&[&namespace]);
    let (since, before) = (now(), writes());
    pause(MEASURED_SECONDS).await;
    let (until, after) = (now(), writes());
    let all = cluster.get(&format!("/apis/muster.dev/v1alpha1/namespaces/{namespace}/trainingjobs")).await;
    let steps = all["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| job["status"]["training"]["step"].as_f64().unwrap());
    let oldest = now() - began - steps.reduce(f64::min).unwrap() / 1000.0;
    figure(
        &format!("API writes a second, for {JOBS} jobs that make progress"),
        &[(after - before) / (until - since)],
        "",
    );
    figure("  the age of the oldest step in a status", &[oldest], "s");
    figure("  operator's memory", &[megabytes(cluster.operator().await, "VmRSS")], "MB");
    cluster.wipe(&namespace).await;
    settle();
}
