//! The training time that a stock Transformers script loses to faults, under muster and under torchrun.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::cluster::{Cluster, Post, control, indexed_job, pause, settle, training_job};
use crate::gang::{now, python_pod};
use crate::report::{figure, ratio};

/// Where hangs and dead nodes come, both systems take a step that lasts this long for the one, and silence for the other.
const PATIENCE_SECONDS: u32 = 10;
/// A fault is over when the training is this far past the step at which it came.
const RECOVERY_STEPS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum System {
    Muster,
    MusterWithoutStandbys,
    MusterWithSpare,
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

struct Trial {
    ranks: u32,
    steps: u32,
    /// muster's.
    failure_policy: Value,
    faults: Vec<Fault>,
}

/// All pods begin on node1. The eviction moves one to node2, which is the node that dies.
pub async fn five_faults(cluster: &Cluster, rounds: usize) {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut kinds = [Kind::Crash, Kind::Crash, Kind::Eviction, Kind::Hang];
    rng.shuffle(&mut kinds);
    let kinds = kinds.into_iter().chain([Kind::DeadNode]).zip(0..);
    let faults =
        kinds.map(|(kind, turn)| Fault { kind, step: 20 + 40 * turn + rng.u32(..20), rank: rng.u32(1..4) });
    let failure_policy = json!({"maxRestarts": 100, "stepTimeoutSeconds": PATIENCE_SECONDS, "lostTimeoutSeconds": PATIENCE_SECONDS});
    let trial = Trial { ranks: 4, steps: 240, failure_policy, faults: faults.collect() };
    compare(cluster, &trial, &[System::Muster, System::Torchrun], rounds).await;
}

/// With default settings. Each fault comes halfway between two checkpoints.
pub async fn two_faults(cluster: &Cluster, rounds: usize) {
    let faults = [(Kind::Eviction, 30), (Kind::Crash, 90)].map(|(kind, step)| Fault { kind, step, rank: 1 });
    let trial = Trial { ranks: 2, steps: 105, failure_policy: json!({}), faults: faults.into() };
    let systems = [System::Muster, System::MusterWithoutStandbys, System::MusterWithSpare, System::Torchrun];
    compare(cluster, &trial, &systems, rounds).await;
}

fn objects(trial: &Trial, system: System, namespace: &str) -> Vec<Value> {
    let (ranks, (mut main, volumes)) = (trial.ranks, python_pod("libraries"));
    let script = |timeout: u32| {
        [
            "/bench/train.py".into(),
            format!("/shared/{namespace}"),
            trial.steps.to_string(),
            timeout.to_string(),
        ]
    };
    if system != System::Torchrun {
        main["command"] = json!([&["python".to_owned()][..], &script(1800)].concat());
        // As for torchrun. The pods share two cores, and ask for none.
        main["env"] = json!([{"name": "OMP_NUM_THREADS", "value": "1"}]);
        main["failurePolicy"] = trial.failure_policy.clone();
        match system {
            System::MusterWithoutStandbys => main["failurePolicy"]["warmRestart"] = json!(false),
            System::MusterWithSpare => main["failurePolicy"]["spares"] = json!(1),
            System::Muster | System::Torchrun => {}
        }
        (main["replicas"], main["volumes"]) = (json!(ranks), volumes);
        return vec![training_job("gang", main)];
    }
    let torchrun = format!(
        "torchrun --nnodes={ranks} --max-restarts=100 --monitor-interval=0.1 --rdzv-backend=c10d --rdzv-endpoint=gang-0.gang \
         --local-addr=$(ADDRESS) --rdzv-conf=keep_alive_interval=2,keep_alive_max_attempt=5"
    );
    main["command"] =
        Value::from_iter(torchrun.split(' ').map(str::to_owned).chain(script(PATIENCE_SECONDS)));
    main["name"] = json!("main");
    main["env"] = json!([
        {"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "GLOO_SOCKET_IFNAME", "value": "eth0"},
        {"name": "RESUMES", "value": "1"},
        {"name": "ACCELERATE_USE_CPU", "value": "true"},
        {"name": "OMP_NUM_THREADS", "value": "1"},
        // In a store that outlives them, restarted ranks would find the addresses of the ranks before.
        {"name": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "value": "1"},
    ]);
    // By default a pod stays on a dead node for five minutes.
    let tolerations = ["not-ready", "unreachable"].map(|taint| {
        json!({"key": format!("node.kubernetes.io/{taint}"), "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0})
    });
    let pod = json!({"restartPolicy": "OnFailure", "containers": [main], "volumes": volumes, "tolerations": tolerations});
    let mut objects = indexed_job("gang", ranks, pod);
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

async fn train(cluster: &Cluster, trial: &Trial, system: System, faults: &[Fault]) -> Notes {
    let namespace = cluster.namespace().await;
    let notes = Notes([control(&["folder"]).trim(), &namespace].iter().collect());
    settle();
    for object in objects(trial, system, &namespace) {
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
    notes.await_step(trial.steps).await;
    if faults.iter().any(|fault| fault.kind == Kind::DeadNode) {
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
    let label = if system == System::Torchrun {
        "batch.kubernetes.io/job-completion-index"
    } else {
        "muster.dev/replica"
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

/// Prints each system's losses, and the first one's against the last one's.
async fn compare(cluster: &Cluster, trial: &Trial, systems: &[System], rounds: usize) {
    control(&["dns-cache", "0"]);
    schedule_on("node1");
    cluster.restart_operator().await;
    let mut totals = Vec::new();
    for &system in systems {
        let (calm, mut storms) = (train(cluster, trial, system, &[]).await, Vec::new());
        for _ in 0..rounds {
            storms.push(train(cluster, trial, system, &trial.faults).await);
        }
        let of_storms = |measure: &dyn Fn(&Notes) -> f64| Vec::from_iter(storms.iter().map(measure));
        let lost = |storm: &Notes, fault: Fault| storm.around(fault) - calm.around(fault);
        for &fault in &trial.faults {
            let name = format!("Time lost to {:?} at step {}: {system:?}", fault.kind, fault.step);
            figure(&name, &of_storms(&|storm| lost(storm, fault)), "s");
            let began = |storm: &Notes| storm.time("began", storm.step(fault.step)).unwrap();
            let waited = of_storms(&|storm| began(storm) - storm.step(fault.step));
            figure("  until rank 0's program began again", &waited, "s");
            let loaded = of_storms(&|storm| storm.time("stepped", began(storm)).unwrap() - began(storm));
            figure("  from then until its next step", &loaded, "s");
        }
        let total = of_storms(&|storm| trial.faults.iter().map(|fault| lost(storm, *fault)).sum());
        let undisturbed = calm.step(trial.steps) - calm.step(1);
        figure(&format!("{} steps with no fault: {system:?}", trial.steps), &[undisturbed], "s");
        figure(&format!("Time lost to all faults: {system:?}"), &total, "s");
        totals.push(total);
    }
    ratio("muster over torchrun", &totals[0], &totals[totals.len() - 1]);
    control(&["kubectl", "uncordon", "node2"]);
    control(&["dns-cache", "30"]);
}
