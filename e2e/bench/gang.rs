//! Real pods on real nodes: the time to start and to recover, and the writes that a job costs.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::future::join_all;
use serde_json::{Value, json};

use crate::cluster::{
    Cluster, Post, ROOT, control, indexed_job, operator_writes, pause, run, settle, training_job,
};
use crate::report::{figure, ratio};

#[derive(Clone, Copy)]
pub enum System {
    /// With this `lostTimeoutSeconds`.
    Muster(Option<u32>),
    MusterWithSpare,
    /// With this `restartPolicy`.
    IndexedJob(&'static str),
}

/// Four ranks of `meet.py`, in four pods.
pub struct Gang<'a> {
    cluster: &'a Cluster,
    pub namespace: String,
    notes: PathBuf,
    applied: f64,
}

pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

fn python_folder(environment: &str) -> String {
    format!("{}/{environment}", run("e2e/environments", &["folder"], "").trim())
}

/// A container that has one of `e2e/environments`, this folder as /bench and the cluster's as /shared, and the volumes that it needs.
pub fn python_pod(environment: &str) -> (Value, Value) {
    let (shared, python) = (control(&["folder"]).trim().to_owned(), python_folder(environment));
    let folders = [
        ("shared", &shared, "/shared"),
        ("python", &python, &python),
        ("bench", &format!("{ROOT}/e2e/bench"), "/bench"),
    ];
    let volumes = folders.map(|(name, folder, _)| json!({"name": name, "hostPath": {"path": folder}}));
    let mounts = folders.map(|(name, _, path)| json!({"name": name, "mountPath": path}));
    (json!({"image": "e2e/base:1", "volumeMounts": mounts}), json!(volumes))
}

/// The floor: seconds for four ranks to meet on loopback, with nothing around them.
fn bare_meeting() -> f64 {
    let (python, notes) = (python_folder("torch") + "/bin/python", tempfile::NamedTempFile::new().unwrap());
    settle();
    let began = now();
    let ranks = [0, 1, 2, 3].map(|rank| {
        let mut command = Command::new(&python);
        command.args(["-S", &format!("{ROOT}/e2e/bench/meet.py")]).arg(notes.path());
        command.envs([("RANK", &*rank.to_string()), ("WORLD_SIZE", "4"), ("MASTER_ADDR", "127.0.0.1")]);
        command.spawn().unwrap()
    });
    std::thread::sleep(Duration::from_secs(2));
    ranks.into_iter().for_each(|mut rank| drop(rank.kill().and_then(|()| rank.wait())));
    let notes = std::fs::read_to_string(notes).unwrap();
    notes.strip_prefix("met").unwrap().trim().parse::<f64>().unwrap() - began
}

impl<'a> Gang<'a> {
    pub async fn apply(cluster: &'a Cluster, system: System) -> Self {
        let namespace = cluster.namespace().await;
        let shared = control(&["folder"]).trim().to_owned();
        let (mut main, volumes) = python_pod("torch");
        main["command"] = json!(["python", "-S", "/bench/meet.py", format!("/shared/{namespace}")]);
        let objects = match system {
            System::Muster(lost_seconds) => {
                main["failurePolicy"] = json!({"lostTimeoutSeconds": lost_seconds});
                (main["replicas"], main["volumes"]) = (json!(4), volumes);
                vec![training_job("gang", main)]
            }
            System::MusterWithSpare => {
                main["failurePolicy"] = json!({"spares": 1});
                main["elastic"] = json!({"growAfterSeconds": 2});
                (main["replicas"], main["volumes"]) = (json!(4), volumes);
                vec![training_job("gang", main)]
            }
            System::IndexedJob(restart) => {
                let index = json!({"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/job-completion-index']"}});
                main["name"] = json!("main");
                main["env"] = json!([
                    {"name": "RANK", "valueFrom": index},
                    {"name": "WORLD_SIZE", "value": "4"},
                    {"name": "MASTER_ADDR", "value": "gang-0.gang"},
                ]);
                indexed_job(
                    "gang",
                    4,
                    json!({"restartPolicy": restart, "containers": [main], "volumes": volumes}),
                )
                .into()
            }
        };
        let applied = now();
        for object in objects {
            cluster.post(vec![Post::new(&namespace, &object)]).await;
        }
        Self { cluster, notes: [&shared, &namespace].iter().collect(), namespace, applied }
    }

    /// When the ranks first noted this event after `since`.
    async fn noted(&self, event: &str, since: f64) -> f64 {
        loop {
            let notes = std::fs::read_to_string(&self.notes).unwrap_or_default();
            let mut times = notes.lines().filter_map(|note| note.strip_prefix(event)?.trim().parse().ok());
            if let Some(time) = times.find(|time| *time > since) {
                return time;
            }
            assert!(now() - since < 600.0, "no `{event}` in namespace {}", self.namespace);
            pause(0.1).await;
        }
    }

    pub async fn start(&self) -> f64 {
        self.noted("met", self.applied).await - self.applied
    }

    pub async fn crash(&self) -> f64 {
        pause(2.0).await;
        let asked = now();
        std::fs::write(self.notes.with_extension("crash"), "").unwrap();
        let crashed = self.noted("crashed", asked).await;
        self.noted("met", crashed).await - crashed
    }

    pub async fn delete_a_pod(&self) -> f64 {
        pause(2.0).await;
        let pods = format!("/api/v1/namespaces/{}/pods", self.namespace);
        let victim = self.cluster.get(&pods).await["items"][2]["metadata"]["name"].take();
        let deleted = now();
        self.cluster
            .send("DELETE", &format!("{pods}/{}", victim.as_str().unwrap()), Vec::new())
            .await
            .unwrap();
        self.noted("met", deleted).await - deleted
    }

    /// For how long the ranks are interrupted.
    async fn resize(&self, replicas: u32) -> f64 {
        pause(4.0).await;
        let asked = now();
        run("dist/bin/muster", &["resize", "-n", &self.namespace, "gang", &replicas.to_string()], "");
        let stopped = self.noted("stopped", asked).await;
        self.noted("met", stopped).await - stopped
    }
}

/// One list of figures for each measure, over the rounds. A gang that mostly waits can overlap the next.
async fn rounds<const N: usize>(
    cluster: &Cluster,
    system: System,
    (rounds, overlap): (usize, bool),
    measure: impl AsyncFn(&Gang) -> [f64; N],
) -> [Vec<f64>; N] {
    let round = async |delay: usize| {
        // Much depends on where the kubelet is in its one-second cycle.
        pause(delay as f64 * 8.0 + fastrand::f64()).await;
        let gang = Gang::apply(cluster, system).await;
        let figures = measure(&gang).await;
        cluster.clear(&gang.namespace).await;
        figures
    };
    let mut all = Vec::new();
    while all.len() < rounds {
        settle();
        all.extend(join_all((0..if overlap { rounds } else { 1 }).map(&round)).await);
    }
    std::array::from_fn(|measure| all.iter().map(|figures| figures[measure]).collect())
}

/// A rank that asks DNS too early waits out the cache, and a pod may just miss the kubelet's look at it. Both are
/// races, so this takes many rounds.
pub async fn start(cluster: &Cluster, count: usize) {
    let start = async |gang: &Gang| [gang.start().await];
    for (cache, count) in [("0", 10 * count), ("30", 5 * count)] {
        control(&["dns-cache", cache]);
        let [muster] = rounds(cluster, System::Muster(None), (count, false), start).await;
        let [job] = rounds(cluster, System::IndexedJob("Never"), (count, cache != "0"), start).await;
        for (system, times) in [("muster", &muster), ("Indexed Job", &job)] {
            figure(&format!("Apply until 4 ranks have met, DNS cache {cache}: {system}"), times, "s");
            figure("  rounds over 10 s", &[times.iter().filter(|time| **time > 10.0).count() as f64], "");
        }
        ratio("Indexed Job over muster", &job, &muster);
    }
}

pub async fn recover(cluster: &Cluster, count: usize) {
    control(&["dns-cache", "0"]);
    let all = async |gang: &Gang| [gang.start().await, gang.crash().await, gang.delete_a_pod().await];
    let crash = async |gang: &Gang| [gang.start().await, gang.crash().await];
    let many = (2 * count + 1, false);
    let [started, recovered, replaced] = rounds(cluster, System::Muster(None), many, all).await;
    let [_, in_place] = rounds(cluster, System::IndexedJob("OnFailure"), many, crash).await;
    let [_, new_pods] = rounds(cluster, System::IndexedJob("Never"), (count, true), crash).await;
    control(&["dns-cache", "30"]);
    figure("A crash until all have met again: muster", &recovered, "s");
    figure(
        "  the same ranks' start on loopback, alone",
        &Vec::from_iter((0..many.0).map(|_| bare_meeting())),
        "s",
    );
    for (policy, job) in [("Never", new_pods), ("OnFailure", in_place)] {
        figure(&format!("A crash until all have met again: Indexed Job, restartPolicy {policy}"), &job, "s");
        ratio("Indexed Job over muster", &job, &recovered);
    }
    figure("A pod's deletion until all have met again: muster", &replaced, "s");
    figure("  the same gangs' fresh start", &started, "s");
}

pub async fn elastic(cluster: &Cluster, count: usize) {
    let lose = async |gang: &Gang| {
        gang.start().await;
        // By then a spare is ready.
        pause(3.0).await;
        gang.delete_a_pod().await
    };
    let alone = async |gang: &Gang| [lose(gang).await];
    let all = async |gang: &Gang| [lose(gang).await, gang.resize(2).await, gang.resize(4).await];
    let [replaced] = rounds(cluster, System::Muster(None), (count, false), alone).await;
    let [spared, shrunk, grown] = rounds(cluster, System::MusterWithSpare, (count, false), all).await;
    figure("A pod's deletion until all have met again: with no spare", &replaced, "s");
    figure("A pod's deletion until all have met again: with a spare", &spared, "s");
    ratio("no spare over a spare", &replaced, &spared);
    figure("SIGTERM until all have met again: a resize from 4 to 2", &shrunk, "s");
    figure("SIGTERM until all have met again: a resize from 2 to 4", &grown, "s");
}

pub async fn dead_node(cluster: &Cluster, count: usize) {
    control(&["kubectl", "cordon", "node2"]);
    cluster.restart_operator().await;
    control(&["kubectl", "uncordon", "node2"]);
    let freeze = async |gang: &Gang| {
        gang.start().await;
        pause(3.0).await;
        let pods = cluster.get(&format!("/api/v1/namespaces/{}/pods", gang.namespace)).await;
        let on_node2 =
            pods["items"].as_array().unwrap().iter().filter(|pod| pod["spec"]["nodeName"] == "node2");
        assert_eq!(on_node2.count(), 2);

        let frozen = now();
        control(&["freeze", "node2"]);
        let met = gang.noted("met", frozen).await;
        control(&["thaw", "node2"]);
        control(&["kubectl", "wait", "--for=condition=Ready", "node/node2"]);
        [met - frozen]
    };
    for lost_seconds in [None, Some(10)] {
        let [times] = rounds(cluster, System::Muster(lost_seconds), (count, false), freeze).await;
        let timeout = lost_seconds.map_or("the default".into(), |seconds| seconds.to_string());
        figure(
            &format!("A node's freezing until all have met again, lostTimeoutSeconds {timeout}"),
            &times,
            "s",
        );
    }
}

/// The pods name no real scheduler, and the benchmark plays their kubelet.
pub async fn replacement_writes(cluster: &Cluster, replicas: usize) {
    let namespace = cluster.namespace().await;
    let pod = json!({"spec": {"schedulerName": "none"}});
    let spec = json!({"image": "none", "command": ["true"], "replicas": replicas, "podTemplate": pod});
    cluster.post(vec![Post::new(&namespace, &training_job("job", spec))]).await;
    let (pods, job) = (
        format!("/api/v1/namespaces/{namespace}/pods"),
        format!("/apis/muster.dev/v1alpha1/namespaces/{namespace}/trainingjobs/job"),
    );
    let start_pending = async |starts: u32| {
        while cluster.get(&job).await["status"]["progress"]["starts"] != starts
            || cluster.get(&job).await["status"]["phase"] != "Running"
        {
            let mut pending = cluster.get(&format!("{pods}?fieldSelector=status.phase%3DPending")).await;
            for pod in pending["items"].as_array_mut().unwrap() {
                let trainer = json!({"name": "trainer", "started": true, "state": {"running": {}}});
                (pod["status"]["phase"], pod["status"]["containerStatuses"]) =
                    (json!("Running"), json!([trainer]));
                let path = format!("{pods}/{}/status", pod["metadata"]["name"].as_str().unwrap());
                cluster.send("PUT", &path, pod.to_string().into()).await.unwrap();
            }
            pause(2.0).await;
        }
        pause(10.0).await;
    };
    let count = || operator_writes(&[&namespace]);
    start_pending(1).await;
    let before = count();
    cluster
        .send("DELETE", &format!("{pods}?labelSelector=muster.dev/replica%3D1"), Vec::new())
        .await
        .unwrap();
    start_pending(2).await;
    figure(&format!("API writes to recover one pod of {replicas}"), &[count() - before], "");
    cluster.wipe(&namespace).await;
}

/// Of a job that prints about 1,000 steps a second, and then none.
pub async fn progress_writes(cluster: &Cluster) {
    let namespace = cluster.namespace().await;
    let script = r#"while ((SECONDS < 75)); do for _ in {1..100}; do echo "step $((++step)) loss 0.$RANDOM"; done; sleep 0.09; done
        sleep 600"#;
    let job = training_job("job", json!({"image": "e2e/base:1", "command": ["bash", "-c", script]}));
    cluster.post(vec![Post::new(&namespace, &job)]).await;
    let path = format!("/apis/muster.dev/v1alpha1/namespaces/{namespace}/trainingjobs/job");
    let mut marks = Vec::new();
    for seconds in [10.0, 60.0, 30.0, 40.0] {
        pause(seconds).await;
        marks.push(operator_writes(&[&namespace]));
    }
    let steps = cluster.get(&path).await["status"]["training"]["step"].as_f64().unwrap();
    figure(&format!("API writes in 60 s of {:.0} steps a second", steps / 75.0), &[marks[1] - marks[0]], "");
    figure("  in 40 s with no new step", &[marks[3] - marks[2]], "");
    cluster.clear(&namespace).await;
}

pub async fn writes(cluster: &Cluster) {
    for replicas in [4, 40] {
        let namespace = cluster.namespace().await;
        let job = training_job(
            "job",
            json!({"image": "e2e/base:1", "command": ["sleep", "10"], "replicas": replicas}),
        );
        cluster.post(vec![Post::new(&namespace, &job)]).await;
        let path = format!("/apis/muster.dev/v1alpha1/namespaces/{namespace}/trainingjobs/job");
        let done =
            |job: Value| job["status"]["phase"] == "Succeeded" && job["status"]["progress"]["held"].is_null();
        while !done(cluster.get(&path).await) {
            pause(0.5).await;
        }
        let count = |word: &str| operator_writes(&[&namespace, word]);
        pause(1.0).await;
        let all = count("");
        figure(
            &format!("API writes for a job of {replicas} pods, beyond its pods"),
            &[all - f64::from(replicas)],
            "",
        );
        figure("  of them, to its status", &[count("trainingjobs")], "");
        pause(10.0).await;
        figure("  more, in 10 s at rest", &[count("") - all], "");
        cluster.clear(&namespace).await;
    }
}
