//! Kueue: the real one if `MUSTER_KUEUE` names it, and otherwise played by the test.
//!
//! The real one decides for itself, so each test has a ClusterQueue that is on hold until the test wants a decision.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};

use crate::support::cluster::{self, ROOT};
use crate::support::{Manifest, Test, items, name, text, wait_for, wait_until};
use crate::third_party::{KUEUE, condition, objects};

/// The quota of each test.
const PODS: u32 = 100;

/// It ends when its standard input closes.
static CONTROLLER: Mutex<Option<Child>> = Mutex::new(None);

pub fn is_real() -> bool {
    std::env::var_os("MUSTER_KUEUE").is_some()
}

pub fn start() {
    if is_real() {
        let mut command = Command::new(format!("{ROOT}/e2e/cluster"));
        command.args(["exec", &format!("{ROOT}/e2e/kueue")]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut controller = CONTROLLER.lock().unwrap_or_else(PoisonError::into_inner);
        let output = controller.insert(command.spawn().unwrap()).stdout.take().unwrap();
        assert!(BufReader::new(output).lines().next().is_some(), "Kueue did not start");
    }
}

pub fn stop() {
    if let Some(mut controller) = CONTROLLER.lock().unwrap_or_else(PoisonError::into_inner).take() {
        assert!(controller.wait().unwrap().success());
    }
}

/// Makes a cluster-wide object of Kueue that goes with the test's namespace, and gives its name.
pub fn kueue_object(test: &Test, kind: &str, suffix: &str, fields: &str) -> String {
    let namespace = &test.namespace;
    let uid = &cluster::get(&format!("/api/v1/namespaces/{namespace}"))["metadata"]["uid"];
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": namespace, "uid": uid});
    let name = format!("{namespace}-{suffix}");
    let metadata = json!({"name": name, "ownerReferences": [owner]});
    test.apply(format!("apiVersion: {KUEUE}\nkind: {kind}\nmetadata: {metadata}\n{fields}"));
    name
}

pub fn local_queue(test: &Test, name: &str) {
    let spec = format!("{{clusterQueue: {}-all}}", test.namespace);
    test.apply(format!("apiVersion: {KUEUE}\nkind: LocalQueue\nmetadata: {{name: {name}}}\nspec: {spec}"));
}

pub fn make_queues(test: &Test) {
    if is_real() {
        let flavor = kueue_object(test, "ResourceFlavor", "any", "");
        let spec = json!({
            "namespaceSelector": {},
            "stopPolicy": "Hold",
            "preemption": {"withinClusterQueue": "LowerPriority"},
            "resourceGroups": quota(&flavor),
        });
        kueue_object(test, "ClusterQueue", "all", &format!("spec: {spec}"));
        local_queue(test, "research");
    }
}

fn quota(flavor: &str) -> Value {
    quota_of_pods(flavor, PODS)
}

fn quota_of_pods(flavor: &str, pods: u32) -> Value {
    let names = ["pods", "cpu", "memory", "nvidia.com/gpu"];
    let amount = |name| if name == "pods" { pods.to_string() } else { "1Ti".into() };
    let resources = names.map(|name| json!({"name": name, "nominalQuota": amount(name)}));
    json!([{"coveredResources": names, "flavors": [{"name": flavor, "resources": resources}]}])
}

pub fn queued(mut manifest: Manifest) -> Manifest {
    manifest.0["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = json!("research");
    manifest
}

/// Kueue, as one job sees it.
pub struct Kueue<'a>(pub &'a Test, pub &'a str);

impl Kueue<'_> {
    pub fn workloads(&self) -> Vec<Value> {
        objects(self.0, KUEUE, "workloads", self.1)
    }

    #[track_caller]
    pub fn workload(&self) -> Value {
        wait_for("the Workload", || self.workloads().pop())
    }

    #[track_caller]
    pub fn hears(&self, kind: &str, status: &str, reason: &str) -> Value {
        let holds = |held: &Value| held["status"] == status && held["reason"] == reason;
        wait_for(reason, || Some(self.workload()).filter(|workload| holds(condition(workload, kind))))
    }

    /// Leaves the job waiting, and gives Kueue's words for why.
    pub fn hold_back(&self) -> String {
        if !is_real() {
            self.say(json!({}), &[("QuotaReserved", "False", "Pending")]);
        }
        let why = || text(&condition(&self.workload(), "QuotaReserved")["message"]).to_owned();
        wait_for("a reason to wait", || Some(why()).filter(|why| !why.is_empty()))
    }

    /// Reserves quota in a flavor, which is not an admission until [`Self::pass_check`].
    pub fn reserve(&self, flavor: &str) {
        if !is_real() {
            return self.play_reservation(json!({"nvidia.com/gpu": flavor}));
        }
        let check =
            kueue_object(self.0, "AdmissionCheck", "check", "spec: {controllerName: example.org/test}");
        let time = &self.workload()["metadata"]["creationTimestamp"];
        let active = json!({"type": "Active", "status": "True", "reason": "Active", "message": "", "lastTransitionTime": time});
        let patch = format!("--patch={}", json!({"status": {"conditions": [active]}}));
        self.0.kubectl(&["patch", "admissioncheck", &check, "--subresource=status", "--type=merge", &patch]);
        let checks = json!({"admissionChecks": [{"name": check}]});
        // A hold would take back a reservation that is not yet an admission.
        self.lift_hold(
            json!({"resourceGroups": quota(flavor), "admissionChecksStrategy": checks}),
            "QuotaReserved",
        );
    }

    /// Passes the admission check, which asks for these annotations on the pods.
    pub fn pass_check(&self, annotations: Value) {
        let workload = self.workload();
        let check = json!({"admissionChecks": [{
            "name": format!("{}-check", self.0.namespace), "state": "Ready", "message": "",
            "lastTransitionTime": workload["metadata"]["creationTimestamp"],
            "podSetUpdates": [{"name": workload["spec"]["podSets"][0]["name"], "annotations": annotations}],
        }]});
        if is_real() {
            self.say(check, &[]);
            self.decide(json!({}), "Admitted");
        } else {
            self.say(check, &[("Admitted", "True", "Admitted")]);
        }
    }

    pub fn admit(&self, flavor: Option<&str>) {
        if is_real() {
            let any = format!("{}-any", self.0.namespace);
            let spec =
                json!({"resourceGroups": quota(flavor.unwrap_or(&any)), "admissionChecksStrategy": null});
            self.decide(spec, "Admitted");
        } else {
            self.play_reservation(flavor.map_or(json!({}), |flavor| json!({"nvidia.com/gpu": flavor})));
            self.say(json!({}), &[("Admitted", "True", "Admitted")]);
        }
    }

    /// Admits this many of the job's pods, as when the quota has no room for more.
    pub fn admit_part(&self, pods: u32) {
        if is_real() {
            let groups = quota_of_pods(&format!("{}-any", self.0.namespace), pods);
            self.decide(json!({"resourceGroups": groups}), "Admitted");
        } else {
            let assignment = json!({"name": self.workload()["spec"]["podSets"][0]["name"], "count": pods});
            let admission = json!({"admission": {"clusterQueue": "all", "podSetAssignments": [assignment]}});
            self.say(
                admission,
                &[("QuotaReserved", "True", "QuotaReserved"), ("Admitted", "True", "Admitted")],
            );
        }
    }

    /// Leaves the real Kueue to decide from now on, with quota for this many pods of a flavor.
    pub fn open(&self, flavor: &str, pods: u32) {
        self.lift_hold(json!({"resourceGroups": quota_of_pods(flavor, pods)}), "Admitted");
    }

    /// Evicts the job, and gives Kueue's words for why.
    pub fn preempt(&self) -> String {
        if is_real() {
            let pod = json!({"spec": {"containers": [{"name": "a", "image": "a"}]}});
            self.0.apply(json!({
                "apiVersion": KUEUE, "kind": "Workload", "metadata": {"name": "urgent"},
                "spec": {"queueName": "research", "priority": 1000, "podSets": [{"count": PODS, "template": pod}]},
            }));
            self.decide(json!({}), "Evicted");
            self.0.kubectl(&["delete", "workload", "urgent"]);
        } else {
            self.say(json!({}), &[("Evicted", "True", "Preempted")]);
        }
        text(&condition(&self.workload(), "Evicted")["message"]).to_owned()
    }

    /// Changes the ClusterQueue, and lifts its hold until the Workload has this condition.
    fn decide(&self, spec: Value, kind: &str) {
        self.lift_hold(spec, kind);
        self.patch_queue(&json!({"stopPolicy": "Hold"}));
        let path = format!("/apis/{KUEUE}/clusterqueues/{}-all", self.0.namespace);
        wait_until("the hold", || condition(&cluster::get(&path), "Active")["status"] == "False");
    }

    fn lift_hold(&self, mut spec: Value, kind: &str) {
        spec["stopPolicy"] = json!("None");
        self.patch_queue(&spec);
        wait_until(kind, || condition(&self.workload(), kind)["status"] == "True");
    }

    fn patch_queue(&self, spec: &Value) {
        let queue = format!("{}-all", self.0.namespace);
        self.0.kubectl(&["patch", "clusterqueue", &queue, "--type=merge", &format!("--patch=spec: {spec}")]);
    }

    fn play_reservation(&self, flavors: Value) {
        let assignment = json!({"name": self.workload()["spec"]["podSets"][0]["name"], "flavors": flavors});
        let admission = json!({"admission": {"clusterQueue": "all", "podSetAssignments": [assignment]}});
        self.say(
            admission,
            &[("QuotaReserved", "True", "QuotaReserved"), ("Evicted", "False", "QuotaReserved")],
        );
    }

    /// Writes these fields and conditions, each a type, a status and a reason, to the Workload's status.
    fn say(&self, fields: Value, conditions: &[(&str, &str, &str)]) {
        wait_until("a write with no conflict", || {
            let workload = self.workload();
            let mut all = items(&workload["status"]["conditions"]).to_vec();
            all.retain(|held| conditions.iter().all(|(kind, ..)| held["type"] != *kind));
            all.extend(conditions.iter().map(|(kind, status, reason)| {
                json!({
                    "type": kind, "status": status, "reason": reason, "message": format!("because of {reason}"),
                    "lastTransitionTime": workload["metadata"]["creationTimestamp"],
                })
            }));
            let version = &workload["metadata"]["resourceVersion"];
            let mut patch = json!({"metadata": {"resourceVersion": version}, "status": fields});
            patch["status"]["conditions"] = json!(all);
            let patch = format!("--patch={patch}");
            let write =
                ["patch", "workloads", name(&workload), "--subresource=status", "--type=merge", &patch];
            let result = self.0.try_kubectl(&write, "");
            result.inspect_err(|error| assert!(error.contains("Conflict"), "{error}")).is_ok()
        });
    }
}
