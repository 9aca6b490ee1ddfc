//! A TrainingJob in the cluster, and what a user can see of it.

use serde_json::Value;

use super::{Test, cluster, name, text, wait_for};

/// Every method reads the cluster afresh.
pub struct Job<'a> {
    pub(super) test: &'a Test,
    /// Its name.
    pub name: String,
}

impl Job<'_> {
    /// The whole object, or null if it is gone.
    pub fn object(&self) -> Value {
        let namespace = &self.test.namespace;
        cluster::get(&format!("/apis/muster.dev/v1alpha1/namespaces/{namespace}/trainingjobs/{}", self.name))
    }

    /// Its status.
    pub fn status(&self) -> Value {
        self.object()["status"].clone()
    }

    /// Waits for a status of which `holds` is true, and gives it.
    #[track_caller]
    pub fn wait(&self, what: &str, mut holds: impl FnMut(&Value) -> bool) -> Value {
        wait_for(what, || Some(self.status()).filter(&mut holds))
    }

    /// Waits for a phase. It fails at once if the job ends in another.
    #[track_caller]
    pub fn reaches(&self, phase: &str) -> Value {
        let status =
            self.wait(phase, |status| [phase, "Succeeded", "Failed"].contains(&text(&status["phase"])));
        assert_eq!(status["phase"], phase, "{}", status["message"]);
        status
    }

    /// Waits for success with no restart on the way, which would hide a fault.
    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        let faultless = |status: &Value| super::items(&status["failures"]).is_empty();
        let status = self.wait("its end", |status| {
            !faultless(status) || ["Succeeded", "Failed"].contains(&text(&status["phase"]))
        });
        assert!(faultless(&status), "it failed: {}", status["failures"]);
        assert_eq!(status["phase"], "Succeeded", "{}", status["message"]);
        // One pod's end proves success, and another's kubelet may not serve its log yet.
        super::wait_until("every trainer to end", || self.pods().iter().all(trainer_has_ended));
        self
    }

    /// Its pods, by attempt and then by replica.
    pub fn pods(&self) -> Vec<Value> {
        let mut pods = self.test.list(&format!("pods?labelSelector=muster.dev/job%3D{}", self.name));
        let number = |pod: &Value, label: &str| text(&pod["metadata"]["labels"][label]).parse::<u32>().ok();
        pods.sort_by_key(|pod| (number(pod, "muster.dev/attempt"), number(pod, "muster.dev/replica")));
        pods
    }

    /// The main container's output in one pod; empty until it has started.
    pub fn log(&self, pod: &Value) -> String {
        let path =
            format!("/api/v1/namespaces/{}/pods/{}/log?container=trainer", self.test.namespace, name(pod));
        cluster::read(&path).unwrap_or_default()
    }

    /// The output of all its pods, one after another.
    pub fn logs(&self) -> String {
        self.pods().iter().map(|pod| self.log(pod)).collect()
    }

    /// What follows `marker` in each line of output that has it, sorted.
    pub fn printed(&self, marker: &str) -> Vec<String> {
        let logs = self.logs();
        let mut rests: Vec<_> =
            logs.lines().filter_map(|line| Some(line.split_once(marker)?.1.to_owned())).collect();
        rests.sort();
        rests
    }

    /// The Events about the job itself.
    pub fn events(&self) -> Vec<Value> {
        let selector = format!("involvedObject.kind%3DTrainingJob,involvedObject.name%3D{}", self.name);
        self.test.list(&format!("events?fieldSelector={selector}"))
    }

    /// Edits the job with a merge patch, in YAML.
    #[track_caller]
    pub fn patch(&self, patch: &str) {
        self.test.kubectl(&["patch", "trainingjob", &self.name, "--type=merge", "--patch", patch]);
    }
}

fn trainer_has_ended(pod: &Value) -> bool {
    let mut containers = super::items(&pod["status"]["containerStatuses"]).iter();
    containers.any(|container| container["name"] == "trainer" && container["state"]["terminated"].is_object())
}
