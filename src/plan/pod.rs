//! The effective pod: the site's template, the job's own fields and its `podTemplate`, merged once.

use serde_json::{Value, json};

use super::code;
use super::site::AgentImage;
use crate::api::{MAIN_CONTAINER, TrainingJob};
use crate::json::{JsonText, items, merged};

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

/// The annotations by which Multus and GKE give a pod further networks.
const NETWORK_ANNOTATIONS: [&str; 2] = ["k8s.v1.cni.cncf.io/networks", "networking.gke.io/interfaces"];

/// All that the site and the user say about a job's pods, apart from the command and its variables.
#[derive(Clone, Debug)]
pub struct EffectivePod {
    /// The job's labels, which give way to muster's own.
    pub labels: JsonText,
    /// A pod template, which wins over what muster adds.
    pub template: JsonText,
    pub agent_image: AgentImage,
    pub host_network: bool,
    pub runs_as_root: bool,
    /// Whether the trainer has a seccomp profile of its own, apart from the pod's.
    pub own_seccomp: bool,
    pub priority_class: Option<String>,
    pub(super) several_interfaces: bool,
    pub(super) read_only_root: bool,
    pub(super) has_restarting_sidecar: bool,
    pub(super) grace_seconds: u32,
    mounts: Vec<String>,
}

impl EffectivePod {
    pub(super) fn new(job: &TrainingJob, site_template: &Value, agent_image: &AgentImage) -> Self {
        let spec = &job.spec;
        let working_dir = if code::working_dir(spec).is_none() { spec.working_dir.as_ref() } else { None };
        let own_fields = json!({"spec": {"volumes": spec.volumes, "containers": [{
            "name": MAIN_CONTAINER,
            "image": spec.image,
            "envFrom": Some(&spec.env_from).filter(|sources| !sources.is_empty()),
            "resources": spec.resources,
            "workingDir": working_dir,
            "volumeMounts": spec.volume_mounts,
        }]}});
        // The trainer comes first, and a container that one template names twice is merged.
        let trainer_first = json!({"spec": {"containers": [{"name": MAIN_CONTAINER}]}});
        let template = merged(&[&trainer_first, site_template, &own_fields, &json!(spec.pod_template)]);
        let pod = &template["spec"];
        let trainer = &pod["containers"][0];
        let mounts = items(&trainer["volumeMounts"]).filter_map(|mount| mount["mountPath"].as_str());
        let mut labels = job.metadata.labels.clone().unwrap_or_default();
        labels.retain(|key, _| !CLAIMING_LABELS.iter().any(|prefix| key.starts_with(prefix)));
        let (host_network, annotations) = (pod["hostNetwork"] == true, &template["metadata"]["annotations"]);
        Self {
            labels: JsonText::new(&labels),
            template: JsonText::new(&template),
            agent_image: agent_image.clone(),
            host_network,
            several_interfaces: host_network
                || NETWORK_ANNOTATIONS.iter().any(|key| annotations[key].is_string()),
            runs_as_root: pod["securityContext"]["runAsUser"] == 0,
            own_seccomp: trainer["securityContext"]["seccompProfile"].is_object(),
            priority_class: pod["priorityClassName"].as_str().map(str::to_owned),
            read_only_root: trainer["securityContext"]["readOnlyRootFilesystem"] == true,
            has_restarting_sidecar: items(&pod["initContainers"])
                .any(|init| init["restartPolicy"] == "Always"),
            grace_seconds: pod["terminationGracePeriodSeconds"]
                .as_u64()
                .map_or(30, |grace| grace.try_into().unwrap_or(u32::MAX)),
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
