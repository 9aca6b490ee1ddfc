//! The kinds of Kueue and the gang schedulers, whose controllers the tests play.
//!
//! Their real CRDs are used if `MUSTER_THIRD_PARTY_CRDS` names a folder of them, and otherwise schemaless ones.

use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};

use crate::support::{Manifest, Test, cluster, items, name, wait_for, wait_until};

pub const KUEUE: &str = "kueue.x-k8s.io/v1beta2";
pub const VOLCANO: &str = "scheduling.volcano.sh/v1beta1";
pub const COSCHEDULING: &str = "scheduling.x-k8s.io/v1alpha1";
pub const KAI: &str = "scheduling.run.ai/v2alpha2";

const KINDS: [(&str, &str, &str, &str); 6] = [
    (KUEUE, "Workload", "workloads", "Namespaced"),
    (KUEUE, "ResourceFlavor", "resourceflavors", "Cluster"),
    (KUEUE, "WorkloadPriorityClass", "workloadpriorityclasses", "Cluster"),
    (VOLCANO, "PodGroup", "podgroups", "Namespaced"),
    (COSCHEDULING, "PodGroup", "podgroups", "Namespaced"),
    (KAI, "PodGroup", "podgroups", "Namespaced"),
];

static INSTALLED: Mutex<bool> = Mutex::new(false);

fn schemaless() -> String {
    let crds = KINDS.map(|(api_version, kind, plural, scope)| {
        let (group, version) = api_version.split_once('/').unwrap();
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [{
                "name": version, "served": true, "storage": true, "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
            }]},
        })
    });
    json!({"apiVersion": "v1", "kind": "List", "items": crds}).to_string()
}

pub fn install(test: &Test) {
    let mut installed = INSTALLED.lock().unwrap_or_else(PoisonError::into_inner);
    if !*installed {
        let source = std::env::var("MUSTER_THIRD_PARTY_CRDS").unwrap_or("-".into());
        test.try_kubectl(&["apply", "--server-side", "-f", &source], &schemaless()).unwrap();
        for (api_version, _, plural, _) in KINDS {
            wait_until(plural, || cluster::read(&format!("/apis/{api_version}/{plural}")).is_some());
        }
        *installed = true;
    }
}

/// Only for a test that runs alone.
pub fn uninstall(test: &Test) {
    *INSTALLED.lock().unwrap_or_else(PoisonError::into_inner) = false;
    test.try_kubectl(&["delete", "--ignore-not-found", "-f", "-"], &schemaless()).unwrap();
}

/// The test's objects of one kind that belong to a job.
pub fn objects(test: &Test, api_version: &str, plural: &str, job: &str) -> Vec<Value> {
    let namespace = &test.namespace;
    cluster::list(&format!(
        "/apis/{api_version}/namespaces/{namespace}/{plural}?labelSelector=muster.dev/job%3D{job}"
    ))
}

/// Makes a cluster-wide object of Kueue for the length of the test, and gives its name.
pub fn kueue_object(test: &mut Test, kind: &str, suffix: &str, fields: &str) -> String {
    let name = format!("{}-{suffix}", test.namespace);
    test.apply(format!("apiVersion: {KUEUE}\nkind: {kind}\nmetadata: {{name: {name}}}\n{fields}"));
    test.afterwards(&["kubectl", "delete", kind, &name]);
    name
}

pub fn queued(mut manifest: Manifest) -> Manifest {
    manifest.0["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = json!("research");
    manifest
}

/// A condition of a job or a Workload, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"]).iter().find(|held| held["type"] == kind).unwrap_or(&Value::Null)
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

    /// Writes these fields and conditions, each a type, a status and a reason, to the Workload's status.
    pub fn say(&self, fields: Value, conditions: &[(&str, &str, &str)]) {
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

    /// Reserves quota, which is not yet an admission.
    pub fn reserve(&self, flavors: Value) {
        let assignment = json!({"name": self.workload()["spec"]["podSets"][0]["name"], "flavors": flavors});
        let admission = json!({"admission": {"clusterQueue": "all", "podSetAssignments": [assignment]}});
        self.say(
            admission,
            &[("QuotaReserved", "True", "QuotaReserved"), ("Evicted", "False", "QuotaReserved")],
        );
    }

    pub fn admit(&self, flavors: Value) {
        self.reserve(flavors);
        self.say(json!({}), &[("Admitted", "True", "Admitted")]);
    }
}
