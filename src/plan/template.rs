//! The user's pod template: what it may not set, and what planning must know of it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::{Findings, merge};
use crate::api::{MAIN_CONTAINER, TrainingJobSpec};

/// Prefixes of the labels by which other tools claim an object. On a pod they would invite a second owner.
const CLAIMING_LABELS: [&str; 7] = [
    "kueue.x-k8s.io/",
    "argocd.argoproj.io/",
    "app.kubernetes.io/instance",
    "kustomize.toolkit.fluxcd.io/",
    "helm.toolkit.fluxcd.io/",
    "applyset.kubernetes.io/",
    "muster.dev/",
];

/// Settings of the site's and the user's templates that change what muster adds.
#[derive(Clone, Debug)]
pub struct PodSettings {
    pub host_network: bool,
    pub runs_as_root: bool,
    pub read_only_root: bool,
    /// Whether the trainer has a seccomp profile of its own, apart from the pod's.
    pub own_seccomp: bool,
    pub grace_seconds: u32,
    pub priority_class: Option<String>,
    mounts: Vec<String>,
}

impl PodSettings {
    pub(super) fn of(spec: &TrainingJobSpec, site_template: &Value) -> Self {
        let mut template = site_template.clone();
        merge(&mut template, &json!(spec.pod_template));
        let pod = &template["spec"];
        let trainer = items(&pod["containers"]).find(|container| container["name"] == MAIN_CONTAINER);
        let trainer = trainer.unwrap_or(&Value::Null);
        let site_mounts = items(&trainer["volumeMounts"]).filter_map(|mount| mount["mountPath"].as_str());
        let mounts = spec.volume_mounts.iter().map(|mount| mount.mount_path.as_str()).chain(site_mounts);
        Self {
            host_network: pod["hostNetwork"] == true,
            runs_as_root: pod["securityContext"]["runAsUser"] == 0,
            read_only_root: trainer["securityContext"]["readOnlyRootFilesystem"] == true,
            own_seccomp: trainer["securityContext"]["seccompProfile"].is_object(),
            grace_seconds: pod["terminationGracePeriodSeconds"]
                .as_u64()
                .map_or(30, |grace| grace.try_into().unwrap_or(u32::MAX)),
            priority_class: pod["priorityClassName"].as_str().map(str::to_owned),
            mounts: mounts.map(|path| path.trim_end_matches('/').to_owned()).collect(),
        }
    }

    /// Whether one of the user's own volumes is at or above this path.
    pub(super) fn mounts_over(&self, path: &str) -> bool {
        self.mounts.iter().any(|mount| std::path::Path::new(path).starts_with(mount) && mount != "/dev")
    }

    /// The names of the user's volumes directly in this folder.
    pub(super) fn mounts_in(&self, folder: &str) -> impl Iterator<Item = &str> {
        let names = self.mounts.iter().filter_map(move |mount| mount.strip_prefix(folder)?.strip_prefix('/'));
        names.filter(|name| !name.contains('/'))
    }
}

pub(super) fn inherited_labels(metadata: &ObjectMeta) -> BTreeMap<String, String> {
    let mut labels = metadata.labels.clone().unwrap_or_default();
    labels.retain(|key, _| !CLAIMING_LABELS.iter().any(|prefix| key.starts_with(prefix)));
    labels
}

pub(super) fn check(spec: &TrainingJobSpec, findings: &mut Findings) {
    let Some(template) = &spec.pod_template else { return };
    for key in template.metadata.iter().flat_map(|metadata| metadata.labels.keys()) {
        let field = format!("spec.podTemplate.metadata.labels.{key}");
        if key.starts_with("muster.dev/") {
            findings.refuse(field, "muster finds its pods by these labels: remove it");
        } else if key == "kueue.x-k8s.io/queue-name" {
            findings.refuse(field, "would queue each pod alone: move it to the job's metadata.labels");
        }
    }
    for (field, value) in template.spec.iter().filter(|(_, value)| !value.is_null()) {
        let path = format!("spec.podTemplate.spec.{field}");
        match field.as_str() {
            "volumes" | "activeDeadlineSeconds" => findings.refuse(path, format!("move it to spec.{field}")),
            "hostname" | "subdomain" => findings.refuse(path, "muster names each replica itself: remove it"),
            "restartPolicy" if value != "Never" => {
                findings.refuse(path, "the gang restarts as one: remove it and use spec.failurePolicy");
            }
            "containers" | "initContainers" if !value.is_array() => findings.refuse(path, "must be a list"),
            "containers" | "initContainers" => {
                for (index, container) in items(value).enumerate() {
                    check_container(&format!("{path}[{index}]"), container, spec, findings);
                }
            }
            _ => {}
        }
    }
}

fn check_container(path: &str, container: &Value, spec: &TrainingJobSpec, findings: &mut Findings) {
    let has = |field: &str| !container[field].is_null();
    if container["name"] != MAIN_CONTAINER {
        if container["name"] == "muster" {
            findings
                .refuse(format!("{path}.name"), "is the name of muster's own init container: choose another");
        } else if !has("image") || !has("name") {
            let fix = "give it a name and an image, or name it `trainer` to mean the main container";
            findings.refuse(path, format!("is not a whole container: {fix}"));
        }
        return;
    }
    for field in ["image", "command", "args", "env", "envFrom", "resources", "workingDir", "volumeMounts"] {
        if has(field) {
            findings.refuse(format!("{path}.{field}"), format!("move it to spec.{field}"));
        }
    }
    let agent_needs =
        if super::launcher::has_agent(spec) { &["startupProbe", "terminationMessagePath"][..] } else { &[] };
    for field in agent_needs.iter().filter(|field| has(field)) {
        findings.refuse(format!("{path}.{field}"), "the agent reports through this: remove it");
    }
    if has("restartPolicy") && container["restartPolicy"] != "Never" {
        findings.refuse(format!("{path}.restartPolicy"), "the gang restarts as one: use spec.failurePolicy");
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
