//! The job and its spec.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar, ResourceRequirements, VolumeMount};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use super::{
    Accelerator, Checkpoints, DerivedHyperparameter, Elastic, FailurePolicy, HyperparameterFormat, Launcher,
    Logs, Metrics, Scheduling, SuccessPolicy, TrainingJobStatus, UpdatePolicy,
};

// Clippy takes two printer columns of one type for a repeated attribute.
#[allow(clippy::duplicated_attributes)]
/// What to run, on what, and what to do when it breaks.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "muster.dev", version = "v1alpha1", kind = "TrainingJob", namespaced, shortname = "tj")]
#[kube(status = "TrainingJobStatus", derive = "PartialEq", derive = "Default")]
#[kube(selectable = ".status.phase")]
#[kube(doc = "A gang of pods that train one model together.")]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.ready"))]
#[kube(printcolumn(name = "Accelerator", type_ = "string", json_path = ".status.accelerator"))]
#[kube(printcolumn(name = "Restarts", type_ = "integer", json_path = ".status.restarts"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Progress", type_ = "string", json_path = ".status.training.progress"))]
#[kube(printcolumn(name = "ETA", type_ = "string", json_path = ".status.training.eta"))]
#[kube(printcolumn(name = "Loss", type_ = "string", json_path = ".status.training.loss"))]
#[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = 1))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct TrainingJobSpec {
    /// The container image of every replica.
    #[schemars(length(min = 1, max = 1024))]
    pub image: String,
    /// The program and its first arguments, as in a container. `$(NAME)` expands per process, so `$(RANK)`
    /// and `$(LOCAL_RANK)` work. Default: the image's entry point, run once per pod without the agent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub command: Vec<String>,
    /// Words after the command and before the hyperparameters. `$(NAME)` expands per process.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub args: Vec<String>,
    /// Variables, as in a container. They win over muster's own, and `$(NAME)` expands per process. RANK,
    /// LOCAL_RANK, WORLD_SIZE, NODE_RANK and MASTER_ADDR are refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub env: Vec<EnvVar>,
    /// ConfigMaps and Secrets to take variables from, as in a container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub env_from: Vec<EnvFromSource>,
    /// CPU, memory and other resources of each replica, as in a container. Devices belong in `accelerator`.
    pub resources: Option<ResourceRequirements>,
    /// The folder in which the command starts. Default: the image's, or with `code` /muster/code, which a
    /// relative one is then within.
    #[schemars(length(max = 4096))]
    pub working_dir: Option<String>,
    /// A folder that each pod unpacks into /muster/code. `muster submit --code` fills this in.
    pub code: Option<Code>,
    /// A command that runs once in each pod, before any rank, and not again on a restart in place. It has the
    /// pod's variables, but none of rank or size.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub setup: Vec<String>,
    /// Volumes, as in a pod.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "free_form_list")]
    pub volumes: Vec<Map<String, Value>>,
    /// A PersistentVolumeClaim for each replica, as in a StatefulSet. Each template's name is a volume to
    /// mount. The claims outlive the pods, and are deleted with the job.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub volume_claim_templates: Vec<VolumeClaimTemplate>,
    /// Where the volumes appear, as in a container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 200))]
    pub volume_mounts: Vec<VolumeMount>,
    /// The number of pods. Default: 1, or on a TPU the hosts of all slices.
    #[schemars(range(min = 1, max = 10_000))]
    pub replicas: Option<u32>,
    /// Lets the number of pods change within a run. Default: it stays `replicas`. Editable at any time.
    pub elastic: Option<Elastic>,
    /// The devices of each replica. Default: none, the CPU.
    pub accelerator: Option<Accelerator>,
    /// How the command is started. Default: inferred from its first word.
    pub launcher: Option<Launcher>,
    /// Any keys and values. They follow `args`, sorted by key, as literal text, and are in
    /// MUSTER_HYPERPARAMETERS as JSON. Nulls are left out.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub hyperparameters: Map<String, Value>,
    /// Hyperparameters computed in order from earlier ones and from the size of the job.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub derived_hyperparameters: Vec<DerivedHyperparameter>,
    /// How hyperparameters become arguments. Default: `--key value`.
    pub hyperparameter_format: Option<HyperparameterFormat>,
    /// Any other pod setting, merged over what muster renders.
    pub pod_template: Option<PodTemplate>,
    /// Gang scheduling. Default: the operator's setting. Kueue is chosen by the label
    /// `kueue.x-k8s.io/queue-name`.
    pub scheduling: Option<Scheduling>,
    /// How the step and the metrics are learnt. Default: from the ranks' output. Editable, for pods made
    /// afterwards.
    pub metrics: Option<Metrics>,
    /// Where the ranks' output goes besides the pods' logs. Editable, for pods made afterwards.
    pub logs: Option<Logs>,
    /// How a restarted program goes on where it was. Default: by itself with Transformers and Lightning.
    /// Editable, for pods made afterwards.
    pub checkpoints: Option<Checkpoints>,
    /// AllRanks (the default) succeeds when every rank has exited 0. RankZero succeeds when rank 0 has, and the
    /// others then get SIGTERM and the grace period.
    pub success_policy: Option<SuccessPolicy>,
    /// When to restart and when to give up. Editable at any time.
    pub failure_policy: Option<FailurePolicy>,
    /// True stops the pods and keeps the job; false resumes it. No restart is charged. Editable at any
    /// time.
    pub suspend: Option<bool>,
    /// Fails the run after this long, not counting time suspended or queued. Editable at any time.
    #[schemars(range(min = 1, max = 2_000_000_000))]
    pub active_deadline_seconds: Option<u32>,
    /// Deletes the pods this long after the end and keeps the job: the clean-up for GitOps. Editable at any
    /// time.
    #[serde(rename = "podTTLSecondsAfterFinished")]
    #[schemars(range(min = 0, max = 2_000_000_000))]
    pub pod_ttl_seconds_after_finished: Option<u32>,
    /// Deletes the job this long after the end. A GitOps tool that heals drift would then run it again.
    /// Editable at any time.
    #[schemars(range(min = 0, max = 2_000_000_000))]
    pub ttl_seconds_after_finished: Option<u32>,
    /// An edit to what runs starts a new run. Reject (the default) refuses such an edit once a rank has
    /// started, unless the job has failed. Rerun always allows it.
    pub update_policy: Option<UpdatePolicy>,
}

/// A gzipped tar archive, in Secrets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Code {
    /// The archive's SHA-256, in hexadecimal. A pod unpacks no other bytes.
    #[schemars(length(min = 64, max = 64))]
    pub sha256: String,
    /// The Secrets that hold the archive's parts, in order, each under the key `archive`.
    #[schemars(length(min = 1, max = 4), inner(length(min = 1, max = 253)))]
    pub secrets: Vec<String>,
}

/// What each replica's PersistentVolumeClaim is made from.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeClaimTemplate {
    /// Ignored, as in a StatefulSet.
    #[schemars(length(max = 63))]
    pub api_version: Option<String>,
    /// Ignored, as in a StatefulSet.
    #[schemars(length(max = 63))]
    pub kind: Option<String>,
    /// The volume's name, and the claims' labels and annotations.
    pub metadata: VolumeClaimMetadata,
    /// The spec of a PersistentVolumeClaim.
    #[schemars(schema_with = "free_form")]
    pub spec: Map<String, Value>,
}

/// The metadata that a claim template may set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct VolumeClaimMetadata {
    /// The volume's name in `volumeMounts`. A claim is named NAME-JOB-REPLICA.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// Labels, besides muster's own.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Annotations.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// Pod settings that have no field of their own in the job.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodTemplate {
    /// Labels and annotations for every pod.
    pub metadata: Option<PodTemplateMetadata>,
    /// Part of a pod's spec. Lists merge by their Kubernetes keys, and tolerations are appended. The main
    /// container is `trainer`; what has a field in the job is refused here.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "free_form")]
    pub spec: Map<String, Value>,
}

/// The metadata that a pod template may set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodTemplateMetadata {
    /// Labels, besides the job's own.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Annotations.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// The schema of a map whose content the API server should not judge.
pub(super) fn free_form(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

fn free_form_list(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "maxItems": 200, "items": free_form(generator)})
}
