//! Pods that no scheduler takes: how fast they are made, and the operator's memory.

use std::time::Instant;

use futures::StreamExt;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{self, Event, watcher};
use serde_json::{Value, json};

use crate::cluster::{Cluster, Post, indexed_job, pause, rendered, settle, training_job};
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

/// Posts the objects in each namespace. Gives the seconds until watches have shown this many pods in each.
async fn until_pods_exist(cluster: &Cluster, namespaces: &[String], objects: &[Value], pods: u32) -> f64 {
    let posts = namespaces
        .iter()
        .flat_map(|namespace| objects.iter().map(|object| Post::new(namespace, object)))
        .collect();
    let watch = async |namespace: &String| {
        let api = kube::Api::<PartialObjectMeta<Pod>>::namespaced(cluster.client.clone(), namespace);
        let mut seen = std::collections::HashSet::new();
        let new = watcher(api, watcher::Config::default()).filter(|event| {
            std::future::ready(matches!(event, Ok(Event::Apply(pod) | Event::InitApply(pod)) if seen.insert(pod.metadata.uid.clone())))
        });
        new.take(pods as usize).count().await
    };
    let began = Instant::now();
    tokio::join!(cluster.post(posts), join_all(namespaces.iter().map(watch)));
    began.elapsed().as_secs_f64()
}

/// The time to make the pods, and the operator's memory with them in the cluster.
async fn round(cluster: &Cluster, namespaces: u32, objects: &[Value], pods: u32) -> (f64, f64) {
    let namespaces = join_all((0..namespaces).map(|_| cluster.namespace())).await;
    let time = until_pods_exist(cluster, &namespaces, objects, pods).await;
    settle();
    let memory = megabytes(cluster.operator().await, "VmRSS");
    join_all(namespaces.iter().map(|namespace| cluster.wipe(namespace))).await;
    settle();
    (time, memory)
}

pub async fn create(cluster: &Cluster, pods: u32, rounds: usize) {
    // Kubernetes' endpoint controllers do work that grows with the square of a namespace's Services.
    for (namespaces, count, replicas) in [(1, 1, pods), (pods / 1000, 250, 4)] {
        let shape = format!("Creating {} x {replicas} pods", namespaces * count);
        let jobs = jobs(count, replicas);
        let mut systems = vec![("floor", floor(&jobs)), ("muster", jobs)];
        // At the larger size the question is only how muster scales.
        systems.extend((pods <= 1000).then(|| ("Indexed Job", indexed_jobs(count, replicas))));
        let mut results = vec![(Vec::new(), Vec::new()); systems.len()];
        for _ in 0..rounds {
            cluster.restart_operator().await;
            for ((_, objects), result) in systems.iter().zip(&mut results) {
                result.extend([round(cluster, namespaces, objects, count * replicas).await]);
            }
        }
        for ((system, _), (times, _)) in systems.iter().zip(&results) {
            figure(&format!("{shape}: {system}"), times, "s");
        }
        ratio("muster over the floor", &results[1].0, &results[0].0);
        figure("  operator's memory, with these pods", &results[1].1, "MB");
        figure("  operator's memory, with as many unrelated pods", &results[0].1, "MB");
    }
}

pub async fn small_beside_large(cluster: &Cluster, rounds: usize) {
    let (large, small) = (cluster.namespace().await, [cluster.namespace().await]);
    cluster.post(vec![Post::new(&large, &jobs(1, 10_000)[0])]).await;
    let mut times = Vec::new();
    for (index, job) in jobs(rounds as u32, 4).into_iter().enumerate() {
        pause(1.0).await;
        times.push(until_pods_exist(cluster, &small, &[job], 4 * (index as u32 + 1)).await);
    }
    let job = cluster.get(&format!("/apis/muster.dev/v1alpha1/namespaces/{large}/trainingjobs/job-0")).await;
    assert_eq!(job["status"]["progress"]["stage"], "Creating", "the large job was done too soon");
    figure("Creating 4 pods while a job of 10000 is being created", &times, "s");
    cluster.wipe(&large).await;
    cluster.wipe(&small[0]).await;
    settle();
}

pub async fn churn(cluster: &Cluster) {
    cluster.restart_operator().await;
    let operator = cluster.operator().await;
    figure("Operator's memory, idle", &[megabytes(operator, "VmRSS")], "MB");
    for wave in 1..=8 {
        round(cluster, 1, &jobs(250, 1), 250).await;
        if wave % 2 == 0 {
            figure(
                &format!("  after {} jobs have come and gone", wave * 250),
                &[megabytes(operator, "VmRSS")],
                "MB",
            );
        }
    }
}
