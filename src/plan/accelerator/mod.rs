//! What each family of devices needs from a pod. A family is one file and one arm of [`plan`].

mod gpu;
mod ipu;
mod npu;
mod sharing;
mod tpu;
mod undeclared;

use serde_json::{Value, json};

pub use self::sharing::check_sharing;
pub use self::tpu::model_labelled as tpu_model;
pub use self::undeclared::Undeclared;
use super::environment::Variables;
use super::pod::EffectivePod;
use super::{Findings, Identity};
use crate::api::AcceleratorType::{CPU, GPU, IPU, NPU, TPU};
use crate::api::{ACCELERATOR_FIELDS, Accelerator, AcceleratorType, TrainingJobSpec};
use crate::json::merge;
use crate::protocol::{File, Share};

const MAX_REPLICAS: u32 = 10_000;
/// Kubernetes allocates no more devices than this to one ResourceClaim.
const MAX_CLAIMED: u32 = 32;

/// A job's devices, and what comes with them.
#[derive(Clone, Debug)]
pub struct Devices {
    pub family: AcceleratorType,
    /// Devices per replica.
    pub count: u32,
    pub replicas: u32,
    pub request: DeviceRequest,
    /// Selectors, tolerations and the like, as a pod template.
    pub template: Value,
    /// Replicas per TPU slice, where a slice has several.
    pub(super) slice_size: Option<u32>,
    pub(super) is_neuron: bool,
    pub(super) undeclared: Undeclared,
    pub(super) env: Variables,
    /// Variables that only a process that is one rank may have.
    pub(super) rank_env: Variables,
    pub(super) files: Vec<File>,
    pub(super) share: Option<Share>,
    /// Files that a dead rank leaves in the way of the next.
    pub(super) leftovers: Vec<&'static str>,
}

/// How a pod asks for its devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceRequest {
    Nothing,
    /// From a device plugin.
    Resource(String),
    /// Through Dynamic Resource Allocation, from this class.
    Claim(String),
}

/// What a family is given.
pub struct Given<'a> {
    /// The job's own, or else the one that its resources imply.
    pub accelerator: &'a Accelerator,
    pub undeclared: &'a Undeclared,
    pub spec: &'a TrainingJobSpec,
    pub identity: &'a Identity,
    pub pod: &'a EffectivePod,
    /// The replicas asked for, if any. A TPU's topology gives its own.
    pub size: Option<u32>,
    /// The site's node label for the model.
    pub model_label: Option<&'a str>,
}

pub fn plan(given: &Given, findings: &mut Findings) -> Devices {
    let family = given.accelerator.type_.unwrap_or(CPU);
    check_fields(given.accelerator, family, findings);
    let mut devices = match family {
        CPU => Devices { count: 0, ..Devices::new(given, None) },
        GPU => gpu::plan(given, findings),
        TPU => tpu::plan(given, findings),
        NPU => npu::plan(given, findings),
        IPU => ipu::plan(given),
    };
    if !(1..=MAX_REPLICAS).contains(&given.size.unwrap_or(1)) {
        findings.refuse("spec.replicas", "must be from 1 to 10,000");
    }
    if matches!(devices.request, DeviceRequest::Claim(_)) && devices.count > MAX_CLAIMED {
        let fix = "lower it and add replicas, or remove deviceClassName";
        findings
            .refuse("spec.accelerator.count", format!("a claim holds at most {MAX_CLAIMED} devices: {fix}"));
    }
    devices.replicas = devices.replicas.clamp(1, MAX_REPLICAS);
    devices
}

/// The family of a device plugin's resource, if muster knows it.
pub fn family_of(resource: &str) -> Option<AcceleratorType> {
    let prefixes = [
        (GPU, &["nvidia.com/mig-", "nvidia.com/gpu.", "gpu.intel.com/xe"][..]),
        (NPU, &["huawei.com/Ascend", "huawei.com/npu", npu::NEURON, npu::GAUDI]),
        (TPU, &[tpu::RESOURCE]),
        (IPU, &[ipu::RESOURCE]),
    ];
    let by_prefix =
        prefixes.iter().find(|(_, known)| known.iter().any(|prefix| resource.starts_with(prefix)));
    by_prefix.map(|(family, _)| *family).or(gpu::RESOURCES.contains(&resource).then_some(GPU))
}

fn check_fields(given: &Accelerator, family: AcceleratorType, findings: &mut Findings) {
    findings.refuse_unsuited("spec.accelerator", &json!(given), family, ACCELERATOR_FIELDS);
    if given.resource_name.is_some() && given.device_class_name.is_some() {
        let message = "devices come from a device plugin or from a claim: remove this or resourceName";
        findings.refuse("spec.accelerator.deviceClassName", message);
    }
    if given.resource_name.as_ref().is_some_and(|name| !name.contains('/')) {
        let message = "needs its vendor's domain, as in nvidia.com/mig-1g.10gb";
        findings.refuse("spec.accelerator.resourceName", message);
    }
}

impl Devices {
    /// Devices that need no more than `resource`, or whatever the job names in its place.
    fn new(given: &Given, resource: Option<&str>) -> Self {
        let Accelerator { count, resource_name, device_class_name, .. } = given.accelerator;
        let request = match (device_class_name, resource_name.as_deref().or(resource)) {
            (Some(class), _) => DeviceRequest::Claim(class.clone()),
            (None, Some(resource)) => DeviceRequest::Resource(resource.into()),
            (None, None) => DeviceRequest::Nothing,
        };
        Self {
            family: given.accelerator.type_.unwrap_or(CPU),
            count: count.unwrap_or(1).clamp(1, 1024),
            replicas: given.size.unwrap_or(1),
            request,
            template: json!({}),
            slice_size: None,
            is_neuron: false,
            undeclared: given.undeclared.clone(),
            env: Variables::default(),
            rank_env: Variables::default(),
            files: Vec::new(),
            share: None,
            leftovers: Vec::new(),
        }
    }

    /// Device nodes are tainted with their resource's name, by convention.
    fn tolerate(&mut self, taint: &str) {
        self.place(json!({"tolerations": [{"key": taint, "operator": "Exists", "effect": "NoSchedule"}]}));
    }

    fn select(&mut self, label: &str, value: &str) {
        self.place(json!({"nodeSelector": {label: value}}));
    }

    fn place(&mut self, spec: Value) {
        merge(&mut self.template, &json!({"spec": spec}));
    }

    /// Whether the ranks have nothing but the CPU to train on.
    pub(super) fn is_cpu_only(&self) -> bool {
        self.family == CPU && matches!(self.undeclared, Undeclared::Nothing)
    }

    pub fn total(&self) -> u32 {
        self.count.saturating_mul(self.replicas)
    }

    /// How the paths of the devices' files begin.
    pub(super) fn device_files(&self) -> &'static [&'static str] {
        match self.family {
            GPU => &["/dev/nvidia", "/dev/kfd", "/dev/dri/"],
            TPU => &["/dev/accel", "/dev/vfio/"],
            NPU => &["/dev/davinci", "/dev/neuron", "/dev/accel"],
            // IPUs are reached over the network.
            _ => &[],
        }
    }

    /// For `kubectl get`: `32 GPU`, or `CPU`.
    pub fn summary(&self) -> String {
        if self.family == CPU { CPU.to_string() } else { format!("{} {}", self.total(), self.family) }
    }

    /// What only this replica needs, as a pod template.
    pub fn template_for(&self, replica: u32, attempt_id: &str) -> Value {
        self.slice_size
            .map_or(Value::Null, |size| tpu::own_node_pool(&format!("{attempt_id}-{}", replica / size)))
    }
}
