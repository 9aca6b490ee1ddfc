//! Pods that no scheduler takes: how fast they are made, and the operator's memory.

use std::time::Instant;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{self, Event, watcher};
use serde_json::{Value, json};

use crate::cluster::{Cluster, Post, indexed_job, pause, rendered, training_job};
use crate::report::{figure, megabytes, ratio};

fn jobs(count: u32, replicas: u32) -> Vec<Value> {
    let spec = json!({"image": "e2e/base:1", "command": ["true"], "replicas": replicas, "podTemplate": {"spec": {"schedulerName": "none"}}});
    (0..count).map(|index| training_job(&format!("job-{index}"), spec.clone())).collect()
}

/// The objects that muster would make, under labels that keep the operator from seeing them.
fn floor(jobs: &[Value]) -> Vec<Value> {
    let disguised =
        rendered(jobs).into_iter().map(|object| object.to_string().replace("muster.dev/", "direct.dev/"));
    disguised.map(|object| serde_json::from_str(&object).unwrap()).collect()
}

fn indexed_jobs(count: u32, replicas: u32) -> Vec<Value> {
    let main = json!({"name": "main", "image": "e2e/base:1", "command": ["true"]});
    let pod = json!({"schedulerName": "none", "restartPolicy": "Never", "containers": [main]});
    (0..count).flat_map(|index| indexed_job(&format!("job-{index}"), replicas, pod.clone())).collect()
}

/// Seconds from the first request until a watch has shown this many pods.
async fn until_pods_exist(cluster: &Cluster, namespace: &str, objects: &[Value], pods: u32) -> f64 {
    let posts = objects.iter().map(|object| Post::new(namespace, object)).collect();
    let api = kube::Api::<PartialObjectMeta<Pod>>::namespaced(cluster.client.clone(), namespace);
    let events = watcher(api, watcher::Config::default());
    let mut seen = std::collections::HashSet::new();
    let new = events.try_filter(|event| {
        std::future::ready(matches!(event, Event::Apply(pod) | Event::InitApply(pod) if seen.insert(pod.metadata.uid.clone())))
    });
    let began = Instant::now();
    tokio::join!(cluster.post(posts), new.take(pods as usize).for_each(async |event| drop(event.unwrap())));
    began.elapsed().as_secs_f64()
}

/// The time to make the pods, and the operator's memory with them in the cluster.
async fn round(cluster: &Cluster, objects: &[Value], pods: u32) -> (f64, f64) {
    let namespace = cluster.namespace().await;
    let time = until_pods_exist(cluster, &namespace, objects, pods).await;
    pause(2.0).await;
    let memory = megabytes(cluster.operator().await, "VmRSS");
    cluster.clear(&namespace).await;
    (time, memory)
}

pub async fn create(cluster: &Cluster, pods: u32, rounds: usize) {
    for (count, replicas) in [(1, pods), (pods / 4, 4)] {
        let shape = format!("Creating {count} x {replicas} pods");
        let jobs = jobs(count, replicas);
        let mut systems = vec![("floor", floor(&jobs)), ("muster", jobs)];
        // At the larger size the question is only how muster scales.
        systems.extend((pods <= 1000).then(|| ("Indexed Job", indexed_jobs(count, replicas))));
        let mut results = vec![(Vec::new(), Vec::new()); systems.len()];
        for _ in 0..rounds {
            cluster.restart_operator().await;
            for ((_, objects), result) in systems.iter().zip(&mut results) {
                result.extend([round(cluster, objects, pods).await]);
            }
        }
        for ((system, _), (times, _)) in systems.iter().zip(&results) {
            figure(&format!("{shape}: {system}"), times, "s");
        }
        ratio("muster over the floor", &results[1].0, &results[0].0);
        figure("  operator's memory, with these pods", &results[1].1, "MB");
        figure("  operator's memory, with as many unrelated pods", &results[0].1, "MB");
    }
    if pods > 1000 {
        small_job_beside(cluster, pods, rounds).await;
    }
}

async fn small_job_beside(cluster: &Cluster, pods: u32, rounds: usize) {
    let (large, small) = (cluster.namespace().await, cluster.namespace().await);
    cluster.post(vec![Post::new(&large, &jobs(1, pods)[0])]).await;
    let mut times = Vec::new();
    for (index, job) in jobs(rounds as u32, 4).into_iter().enumerate() {
        pause(1.0).await;
        times.push(until_pods_exist(cluster, &small, &[job], 4 * (index as u32 + 1)).await);
    }
    let job = cluster.get(&format!("/apis/muster.dev/v1alpha1/namespaces/{large}/trainingjobs/job-0")).await;
    assert_eq!(job["status"]["progress"]["stage"], "Creating", "the large job was done too soon");
    figure(&format!("Creating 4 pods while a job of {pods} is being created"), &times, "s");
    cluster.clear(&large).await;
    cluster.clear(&small).await;
}

pub async fn churn(cluster: &Cluster) {
    cluster.restart_operator().await;
    let operator = cluster.operator().await;
    figure("Operator's memory, idle", &[megabytes(operator, "VmRSS")], "MB");
    for wave in 1..=8 {
        round(cluster, &jobs(250, 1), 250).await;
        if wave % 2 == 0 {
            figure(
                &format!("  after {} jobs have come and gone", wave * 250),
                &[megabytes(operator, "VmRSS")],
                "MB",
            );
        }
    }
}
