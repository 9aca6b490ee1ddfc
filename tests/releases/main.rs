//! The present programs, given what each release left in a cluster. `README.md` describes the files.
//!
//! Only the binaries and the public `api` types are used, so no change to the inside calls for a change here.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod agents;
mod operator;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use muster::api::{TrainingJob, TrainingSweep};
use serde::Deserialize;
use serde_json::{Value, json};

use self::operator::Operator;

const MUSTER: &str = env!("CARGO_BIN_EXE_muster");

/// A job or a sweep, and the objects that it owned.
#[derive(Clone)]
struct Stored {
    path: PathBuf,
    job: Value,
    objects: Vec<Value>,
}

impl Stored {
    fn read(path: PathBuf) -> Self {
        // Shown if the test fails.
        println!("{}", path.display());
        let text = fs::read_to_string(&path).unwrap();
        let mut lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
        Self { path, job: lines.next().unwrap(), objects: lines.collect() }
    }

    fn of_kind(&self, kind: &str) -> Vec<&Value> {
        self.objects.iter().filter(|object| object["kind"] == kind).collect()
    }

    fn pods(&self) -> Vec<&Value> {
        self.of_kind("Pod")
    }

    fn may_get_new_pods(&self) -> bool {
        let has_ended =
            |pod: &&Value| matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        !self.path.starts_with(last_release()) && !self.pods().iter().all(has_ended)
    }

    /// The job, or the sweep and its trials.
    fn with_status(&self) -> Vec<&Value> {
        [vec![&self.job], self.of_kind("TrainingJob")].concat()
    }
}

fn releases() -> impl Iterator<Item = PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/releases");
    include_str!("../../releases.txt").lines().map(move |commit| folder.join(&commit[..7]))
}

/// Only its running pods are promised to keep running.
fn last_release() -> PathBuf {
    releases().last().unwrap()
}

/// The files in this folder of every release.
fn stored(folder: &str) -> impl Iterator<Item = Stored> {
    let files = releases().flat_map(move |release| fs::read_dir(release.join(folder)).unwrap());
    files.map(|file| Stored::read(file.unwrap().path()))
}

/// Whether `actual` is `expected`, apart from fields that it has gained.
fn includes(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(name, value)| includes(&actual[name], value))
        }
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len()
                && actual.iter().zip(expected).all(|(one, other)| includes(one, other))
        }
        _ => actual == expected,
    }
}

#[track_caller]
fn assert_includes(actual: &Value, expected: &Value) {
    assert!(includes(actual, expected), "the release has {expected:#}\nand the present code {actual:#}");
}

/// The value with these fields removed at every depth.
fn without(value: &Value, names: &[&str]) -> Value {
    match value {
        Value::Object(fields) => {
            let kept = fields.iter().filter(|(name, _)| !names.contains(&name.as_str()));
            kept.map(|(name, value)| (name.clone(), without(value, names))).collect()
        }
        Value::Array(items) => items.iter().map(|item| without(item, names)).collect(),
        scalar => scalar.clone(),
    }
}

/// What a user can rely on in a status. Messages may be reworded, and conditions added.
fn promised(status: &Value) -> Value {
    let mut kept = status.as_object().unwrap().clone();
    kept.retain(|name, _| !["message", "observedGeneration", "conditions", "progress"].contains(&&**name));
    for condition in status["conditions"].as_array().unwrap() {
        kept.insert(format!("condition {}", condition["type"]), condition["status"].clone());
    }
    // The next start's MUSTER_RESTARTS.
    kept.insert("starts".into(), status["progress"]["starts"].clone());
    kept.into()
}

#[track_caller]
fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A program that ends with its test.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn spec_hashes_are_the_same() {
    for mut stored in stored("hashes") {
        let released = stored.job["status"].take();
        let status = Operator::start(&stored).status_when(|status| status["specHash"].is_string());
        assert_eq!(status["specHash"], released["specHash"]);
    }
}

#[test]
fn names_are_the_same() {
    for stored in stored("names") {
        let manifest = tempfile::NamedTempFile::new().unwrap();
        fs::write(&manifest, stored.job.to_string()).unwrap();
        let output = Command::new(MUSTER).args(["render", "-o", "json", "-f"]).arg(manifest.path()).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        let list: Value = serde_json::from_slice(&output.stdout).unwrap();
        for object in &stored.objects {
            // That label comes with Kueue's admission.
            let object = &without(object, &["kueue.x-k8s.io/podset"]);
            let rendered = list["items"].as_array().unwrap();
            assert!(rendered.iter().any(|one| includes(one, object)), "nothing is rendered like {object:#}");
        }
    }
}

/// `muster render` shows only the first attempt of the first run.
#[test]
fn the_pods_of_a_later_run_and_attempt_have_the_same_names() {
    for release in releases() {
        let released = Stored::read(release.join("phases/restarting.jsonl"));
        let mut unmade = released.clone();
        unmade.objects.retain(|object| object["kind"] != "Pod");
        unmade.job["status"]["progress"]["stage"] = json!("Creating");

        let operator = Operator::start(&unmade);

        for pod in released.pods() {
            wait_for("the pod", || operator.current(pod).is_object().then_some(()));
            assert_includes(&operator.current(pod)["metadata"]["labels"], &pod["metadata"]["labels"]);
        }
    }
}

#[test]
fn a_job_or_a_sweep_in_any_phase_is_left_as_it_is() {
    for stored in stored("phases").filter(|stored| !stored.may_get_new_pods()) {
        let operator = Operator::start(&stored);

        for object in stored.with_status() {
            // Passes over one object take turns, so the second answer proves that the first pass is over.
            operator.edit(object);
            let status = operator.edit(object);
            assert_includes(&promised(&status), &promised(&object["status"]));
        }

        let mut disturbances = operator.writes();
        let changes_a_trial = |write: &str| write.contains("/trainingjobs") && !write.ends_with("/status");
        disturbances
            .retain(|write| write.starts_with("DELETE") || write.contains("/pods") || changes_a_trial(write));
        assert_eq!(disturbances, [""; 0]);
    }
}

/// This API server never removes a pod.
#[test]
fn no_pod_is_made_beside_those_of_an_older_release_and_no_restart_is_charged() {
    let older = Vec::from_iter(stored("phases").filter(Stored::may_get_new_pods));
    assert!(!older.is_empty());
    for stored in older {
        let operator = Operator::start(&stored);

        operator.edit(&stored.job);
        let status = operator.edit(&stored.job);

        for field in ["run", "restarts", "specHash"] {
            assert_eq!(status[field], stored.job["status"][field], "{field}");
        }
        assert!(!operator.writes().contains(&"POST /api/v1/pods".into()));
    }
}

#[test]
fn termination_messages_lead_to_the_same_verdict() {
    for earlier in stored("verdicts") {
        let finished =
            Stored::read(earlier.path.with_file_name("../phases").join(earlier.path.file_name().unwrap()));

        let operator = Operator::start(&Stored { objects: finished.objects, ..earlier });

        let status = operator.status_when(|status| status["phase"] != "Running");
        let released = without(&promised(&finished.job["status"]), &["time", "completionTime"]);
        assert_includes(&promised(&status), &released);
    }
}

#[test]
fn the_rust_types_read_every_job_and_sweep_and_lose_nothing_of_its_status() {
    for stored in ["hashes", "names", "phases"].into_iter().flat_map(stored) {
        for object in stored.with_status() {
            let status = match object["kind"].as_str().unwrap() {
                "TrainingSweep" => json!(TrainingSweep::deserialize(object).unwrap().status),
                _ => json!(TrainingJob::deserialize(object).unwrap().status),
            };
            assert_includes(&status, &object["status"]);
        }
    }
}

#[test]
fn agents_carry_out_the_same_orders_and_report_the_same() {
    let release = last_release();
    let printed = agents::end_as_released(&Stored::read(release.join("phases/succeeded.jsonl")));
    let mut ranks: Vec<_> = printed.lines().filter(|line| line.starts_with("[rank ")).collect();
    ranks.sort();
    assert_eq!(ranks, fs::read_to_string(release.join("succeeded.log")).unwrap().lines().collect::<Vec<_>>());

    agents::end_as_released(&Stored::read(release.join("phases/failed.jsonl")));

    // Its setup and its command fail unless the archive's folders, link and modes are as they were packed.
    let with_code = Vec::from_iter(stored("phases").filter(|stored| stored.job["spec"]["code"].is_object()));
    assert!(!with_code.is_empty());
    for stored in with_code {
        assert!(agents::end_as_released(&stored).contains("rank 1 has its code"));
    }
}
