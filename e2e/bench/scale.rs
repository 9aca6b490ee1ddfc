//! Pods that no scheduler takes: how fast they are made, and the operator's memory.

use std::time::Instant;

use futures::StreamExt;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{self, Event, watcher};
use serde_json::{Value, json};

use crate::cluster::{Cluster, Post, component, indexed_job, pause, rendered, settle, training_job};
use crate::report::{cpu_seconds, figure, megabytes, ratio};

/// An operator puts a status write off for less than this.
const LATE_WRITE_SECONDS: f64 = 9.0;

pub fn jobs(count: u32, replicas: u32) -> Vec<Value> {
    let spec = json!({"image": "e2e/base:1", "command": ["true"], "replicas": replicas, "podTemplate": {"spec": {"schedulerName": "none"}}});
    (0..count).map(|index| training_job(&format!("job-{index}"), spec.clone())).collect()
}

/// The objects that muster would make, in its order, under labels that keep the operator from seeing them.
fn floor(jobs: &[Value]) -> Vec<Value> {
    let mut objects = rendered(jobs);
    if jobs.len() == 1 {
        let headless =
            objects.remove(objects.iter().position(|object| object["spec"]["clusterIP"] == "None").unwrap());
        objects.insert(objects.len() - 100, headless);
    }
    let disguised =
        objects.into_iter().map(|object| object.to_string().replace("muster.dev/", "direct.dev/"));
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

#[derive(Clone)]
pub struct Round {
    pub seconds: f64,
    /// Seconds that the API server, the controller manager and the operator used meanwhile.
    cpu: [f64; 3],
    /// Seconds that the API server used until it was idle again, so that writes which were put off count too.
    pub whole_cost: f64,
    /// The operator's, with the pods in the cluster.
    pub memory: f64,
}

pub async fn round(cluster: &Cluster, namespaces: u32, objects: &[Value], pods: u32) -> Round {
    let namespaces = join_all((0..namespaces).map(|_| cluster.namespace())).await;
    let operator = cluster.operator().await;
    let processes = [component("kube-apiserver"), component("kube-controller-manager"), operator];
    settle();
    let before = processes.map(cpu_seconds);
    let seconds = until_pods_exist(cluster, &namespaces, objects, pods).await;
    let cpu = std::array::from_fn(|index| cpu_seconds(processes[index]) - before[index]);
    pause(LATE_WRITE_SECONDS).await;
    settle();
    let whole_cost = cpu_seconds(processes[0]) - before[0];
    let memory = megabytes(operator, "VmRSS");
    join_all(namespaces.iter().map(|namespace| cluster.wipe(namespace))).await;
    settle();
    Round { seconds, cpu, whole_cost, memory }
}

pub async fn create(cluster: &Cluster, pods: u32, rounds: usize) {
    // Kubernetes' endpoint controllers do work that grows with the square of a namespace's Services.
    for (namespaces, count, replicas) in [(1, 1, pods), (pods / 1000, 250, 4)] {
        let shape = format!("Creating {} x {replicas} pods", namespaces * count);
        let jobs = jobs(count, replicas);
        let mut systems = vec![("floor", floor(&jobs)), ("muster", jobs)];
        // At the larger size the question is only how muster scales.
        systems.extend((pods <= 1000).then(|| ("Indexed Job", indexed_jobs(count, replicas))));
        let mut results = vec![Vec::new(); systems.len()];
        for _ in 0..rounds {
            for ((_, objects), result) in systems.iter().zip(&mut results) {
                cluster.restart_operator().await;
                result.push(round(cluster, namespaces, objects, count * replicas).await);
            }
        }
        let of =
            |system: usize, pick: &dyn Fn(&Round) -> f64| Vec::from_iter(results[system].iter().map(pick));
        let seconds = |system| of(system, &|round| round.seconds);
        for (system, (name, _)) in systems.iter().enumerate() {
            figure(&format!("{shape}: {name}"), &seconds(system), "s");
            for (index, process) in ["API server", "controller manager", "operator"].iter().enumerate() {
                figure(&format!("  CPU time of the {process}"), &of(system, &|round| round.cpu[index]), "s");
            }
        }
        ratio("muster over the floor", &seconds(1), &seconds(0));
        figure("  operator's memory, with these pods", &of(1, &|round| round.memory), "MB");
        figure("  operator's memory, with as many unrelated pods", &of(0, &|round| round.memory), "MB");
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
    let last = format!("/api/v1/namespaces/{large}/pods?labelSelector=muster.dev/replica%3D9999");
    assert_eq!(cluster.get(&last).await["items"], json!([]), "the large job was done too soon");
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
