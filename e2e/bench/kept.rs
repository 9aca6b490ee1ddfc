//! The training time that real PyTorch loses to one schedule of faults, under muster and under torchrun.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::cluster::{Cluster, Post, control, indexed_job, pause, settle, training_job};
use crate::gang::{now, python_pod};
use crate::report::{figure, ratio};

const RANKS: u32 = 4;
const STEPS: u32 = 240;
/// Both systems take a step that lasts this long for a hang, and a peer that is silent for this long for dead.
const PATIENCE_SECONDS: u32 = 10;
/// A fault is over when the training is this far past the step at which it came.
const RECOVERY_STEPS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum System {
    Muster,
    Torchrun,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Crash,
    Eviction,
    Hang,
    DeadNode,
}

#[derive(Clone, Copy)]
struct Fault {
    kind: Kind,
    step: u32,
    rank: u32,
}

/// All pods begin on node1. The eviction moves one to node2, which is the node that dies.
fn schedule() -> Vec<Fault> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut kinds = [Kind::Crash, Kind::Crash, Kind::Eviction, Kind::Hang];
    rng.shuffle(&mut kinds);
    let kinds = kinds.into_iter().chain([Kind::DeadNode]).zip(0..);
    kinds
        .map(|(kind, turn)| Fault { kind, step: 20 + 40 * turn + rng.u32(..20), rank: rng.u32(1..RANKS) })
        .collect()
}

fn objects(system: System, namespace: &str) -> Vec<Value> {
    let (mut main, volumes) = python_pod();
    let script = |timeout: u32| {
        ["/bench/train.py".into(), format!("/shared/{namespace}"), STEPS.to_string(), timeout.to_string()]
    };
    if system == System::Muster {
        main["command"] = json!([&["python".to_owned()][..], &script(1800)].concat());
        main["failurePolicy"] = json!({"maxRestarts": 100, "stepTimeoutSeconds": PATIENCE_SECONDS, "lostTimeoutSeconds": PATIENCE_SECONDS});
        (main["replicas"], main["volumes"]) = (json!(RANKS), volumes);
        return vec![training_job("gang", main)];
    }
    let torchrun = format!(
        "torchrun --nnodes={RANKS} --max-restarts=100 --monitor-interval=0.1 --rdzv-backend=c10d --rdzv-endpoint=gang-0.gang \
         --local-addr=$(ADDRESS) --rdzv-conf=keep_alive_interval=2,keep_alive_max_attempt=5"
    );
    main["command"] =
        Value::from_iter(torchrun.split(' ').map(str::to_owned).chain(script(PATIENCE_SECONDS)));
    main["name"] = json!("main");
    main["env"] = json!([
        {"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "GLOO_SOCKET_IFNAME", "value": "eth0"},
        {"name": "OMP_NUM_THREADS", "value": "1"},
        // In a store that outlives them, restarted ranks would find the addresses of the ranks before.
        {"name": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "value": "1"},
    ]);
    // By default a pod stays on a dead node for five minutes.
    let tolerations = ["not-ready", "unreachable"].map(|taint| {
        json!({"key": format!("node.kubernetes.io/{taint}"), "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0})
    });
    let pod = json!({"restartPolicy": "OnFailure", "containers": [main], "volumes": volumes, "tolerations": tolerations});
    let mut objects = indexed_job("gang", RANKS, pod);
    // Otherwise the Job controller waits 10 s or more before it replaces a deleted pod.
    objects[1]["spec"]["backoffLimitPerIndex"] = json!(100);
    objects.into()
}

/// What rank 0 has noted.
struct Notes(PathBuf);

impl Notes {
    /// When this was first noted after `since`.
    fn time(&self, event: &str, since: f64) -> Option<f64> {
        let notes = std::fs::read_to_string(&self.0).unwrap_or_default();
        let mut times =
            notes.lines().filter_map(|note| note.strip_prefix(event)?.strip_prefix(' ')?.parse().ok());
        times.find(|time| *time > since)
    }

    fn step(&self, step: u32) -> f64 {
        self.time(&format!("step{step}"), 0.0).unwrap()
    }

    async fn await_step(&self, step: u32) {
        let began = now();
        while self.time(&format!("step{step}"), 0.0).is_none() {
            assert!(now() - began < 300.0, "no step {step} in {}", self.0.display());
            pause(0.02).await;
        }
    }

    fn around(&self, fault: Fault) -> f64 {
        self.step(fault.step + RECOVERY_STEPS) - self.step(fault.step)
    }
}

async fn train(cluster: &Cluster, system: System, faults: &[Fault]) -> Notes {
    let namespace = cluster.namespace().await;
    let notes = Notes([control(&["folder"]).trim(), &namespace].iter().collect());
    settle();
    for object in objects(system, &namespace) {
        cluster.post(vec![Post::new(&namespace, &object)]).await;
    }
    for fault in faults {
        notes.await_step(fault.step).await;
        match fault.kind {
            Kind::Crash => {
                std::fs::write(notes.0.with_extension(format!("crash{}", fault.rank)), "").unwrap()
            }
            Kind::Hang => std::fs::write(notes.0.with_extension(format!("hang{}", fault.rank)), "").unwrap(),
            Kind::Eviction => {
                schedule_on("node2");
                evict(cluster, system, &namespace, fault.rank).await;
                notes.await_step(fault.step + 2 * RECOVERY_STEPS).await;
                schedule_on("node1");
            }
            Kind::DeadNode => drop(control(&["freeze", "node2"])),
        }
    }
    notes.await_step(STEPS).await;
    if !faults.is_empty() {
        control(&["thaw", "node2"]);
        control(&["kubectl", "wait", "--for=condition=Ready", "node/node2"]);
    }
    cluster.clear(&namespace).await;
    notes
}

fn schedule_on(node: &str) {
    control(&["kubectl", "cordon", if node == "node1" { "node2" } else { "node1" }]);
    control(&["kubectl", "uncordon", node]);
}

async fn evict(cluster: &Cluster, system: System, namespace: &str, index: u32) {
    let label = if system == System::Muster {
        "muster.dev/replica"
    } else {
        "batch.kubernetes.io/job-completion-index"
    };
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    let name = cluster.get(&format!("{pods}?labelSelector={label}%3D{index}")).await["items"][0]["metadata"]
        ["name"]
        .take();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    cluster
        .send("POST", &format!("{pods}/{}/eviction", name.as_str().unwrap()), eviction.to_string().into())
        .await
        .unwrap();
}

pub async fn measure(cluster: &Cluster) {
    control(&["dns-cache", "0"]);
    schedule_on("node1");
    cluster.restart_operator().await;
    let (faults, mut totals) = (schedule(), Vec::new());
    for system in [System::Muster, System::Torchrun] {
        let (calm, stormy) = (train(cluster, system, &[]).await, train(cluster, system, &faults).await);
        let lost = |fault: Fault| stormy.around(fault) - calm.around(fault);
        for &fault in &faults {
            figure(
                &format!("Time lost to {:?} at step {}: {system:?}", fault.kind, fault.step),
                &[lost(fault)],
                "s",
            );
            let struck = stormy.step(fault.step);
            let began = stormy.time("began", struck);
            if let Some((began, loaded)) = began.zip(began.and_then(|began| stormy.time("loaded", began))) {
                figure("  until rank 0's program began again", &[began - struck], "s");
                figure("  from then until all had loaded PyTorch and the checkpoint", &[loaded - began], "s");
            }
        }
        totals.push(faults.iter().map(|fault| lost(*fault)).sum::<f64>());
        figure(&format!("{STEPS} steps with no fault: {system:?}"), &[calm.step(STEPS) - calm.step(1)], "s");
        figure(&format!("Time lost to all faults: {system:?}"), &totals[totals.len() - 1..], "s");
    }
    ratio("muster over torchrun", &totals[..1], &totals[1..]);
    control(&["kubectl", "uncordon", "node2"]);
    control(&["dns-cache", "30"]);
}
