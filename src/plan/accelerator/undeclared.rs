//! Devices that a job with no accelerator asks for in `spec.resources`. Such a job is not one for the CPU.

use std::collections::BTreeMap;

use super::Findings;
use crate::api::AcceleratorType::{self, CPU, GPU, NPU};
use crate::api::{Accelerator, TrainingJobSpec, Vendor};
use crate::quantity::amount;

/// The domains under which a site names one vendor's accelerators as it likes, such as `nvidia.com/a40`.
const DOMAINS: [(&str, AcceleratorType, Vendor); 5] = [
    ("nvidia.com/", GPU, Vendor::NVIDIA),
    ("amd.com/", GPU, Vendor::AMD),
    ("gpu.intel.com/", GPU, Vendor::Intel),
    ("huawei.com/", NPU, Vendor::Huawei),
    ("habana.ai/", NPU, Vendor::Intel),
];
/// Words in the names of network cards and other resources that nothing trains on.
const NOT_ACCELERATORS: &str = "cx efa eni fuse hca hostdev ib infiniband kvm mellanox mlnx mlnxnics monitoring \
    networking nic priority rdma roce sriov tun vnic";
const ACCELERATORS: &str = "accelerator accelerators gpu gpus npu npus tpu tpus";
/// Words in the names of resources that a vendor has beside its whole devices, such as a share of a GPU's memory.
const NOT_WHOLE_DEVICES: &str = "gpucores gpumem memory millicores tiles xrt";

/// What `spec.resources` holds of devices to train on, in a job whose `accelerator` names none.
#[derive(Clone, Debug, Default)]
pub enum Undeclared {
    #[default]
    Nothing,
    /// One vendor's resource, which stands for this accelerator.
    Implied(Box<Accelerator>),
    /// Devices that muster cannot count.
    Unknown,
}

impl Undeclared {
    pub fn find(spec: &TrainingJobSpec, findings: &mut Findings) -> Self {
        let family = spec.accelerator.as_ref().and_then(|given| given.type_);
        let mut requests = requests(spec);
        match family {
            None => {}
            // The job has said what it trains on, so only what is surely an accelerator is worth a word.
            Some(CPU) => requests.retain(|request| request.implied.is_some()),
            Some(_) => return Self::Nothing,
        }
        match &requests[..] {
            [] => Self::Nothing,
            [Request { field, name, implied: Some(accelerator) }] if family.is_none() => {
                let Accelerator { type_, vendor, count, .. } = accelerator;
                let written = serde_json::json!({"type": type_, "vendor": vendor, "count": count, "resourceName": name});
                findings.warn(field, format!("is taken for `accelerator: {written}`: write that instead"));
                Self::Implied(Box::new(accelerator.clone()))
            }
            _ => {
                let or_else = if family.is_none() { ", or else set its type to CPU" } else { "" };
                for Request { field, name, .. } in requests {
                    let message = format!(
                        "no ranks are started for {name}: if the job trains on it, ask for it in \
                         spec.accelerator with resourceName or deviceClassName{or_else}"
                    );
                    findings.warn(field, message);
                }
                Self::Unknown
            }
        }
    }

    pub fn implied(&self) -> Option<&Accelerator> {
        if let Self::Implied(accelerator) = self { Some(accelerator) } else { None }
    }
}

/// An extended resource or a claim that may be an accelerator.
struct Request<'a> {
    field: String,
    name: &'a str,
    implied: Option<Accelerator>,
}

fn requests(spec: &TrainingJobSpec) -> Vec<Request<'_>> {
    let Some(resources) = &spec.resources else { return Vec::new() };
    let mut extended = BTreeMap::new();
    for (list, quantities) in [("requests", &resources.requests), ("limits", &resources.limits)] {
        for (name, quantity) in quantities.iter().flatten() {
            let is_extended = name.contains('/') && !name.starts_with("kubernetes.io/");
            if is_extended && let Some(count) = amount(&quantity.0).filter(|count| *count > 0.0) {
                let field = format!("spec.resources.{list}.{name}");
                extended.insert(name, Request { field, name, implied: implied(name, count) });
            }
        }
    }
    let claims = resources.claims.iter().flatten().enumerate().map(|(index, claim)| Request {
        field: format!("spec.resources.claims[{index}]"),
        name: &claim.name,
        implied: None,
    });
    let is_other = |request: &Request| has_word(request.name, NOT_ACCELERATORS);
    // One claim can hold accelerators together with their network cards.
    let claims = claims.filter(|claim| !is_other(claim) || has_word(claim.name, ACCELERATORS));
    extended.into_values().filter(|request| !is_other(request)).chain(claims).collect()
}

fn implied(resource: &str, count: f64) -> Option<Accelerator> {
    let (_, family, vendor) = DOMAINS.into_iter().find(|(domain, ..)| resource.starts_with(domain))?;
    let counts_devices = count.fract() == 0.0 && count <= 1024.0 && !has_word(resource, NOT_WHOLE_DEVICES);
    counts_devices.then(|| Accelerator {
        type_: Some(family),
        vendor: Some(vendor),
        count: Some(count as u32),
        resource_name: Some(resource.into()),
        ..Accelerator::default()
    })
}

fn has_word(name: &str, list: &str) -> bool {
    let mut words = name.split(|letter: char| !letter.is_ascii_alphabetic());
    words.any(|word| list.split(' ').any(|listed| listed.eq_ignore_ascii_case(word)))
}

#[cfg(test)]
mod tests {
    use crate::api::LauncherType::PerPod;
    use crate::plan::fixtures::*;
    use crate::render::{Attempt, Pods};

    fn holding(resources: &str) -> String {
        format!("replicas: 2, resources: {{{resources}}}")
    }

    #[test]
    fn a_vendors_own_domain_implies_its_family() {
        for (resources, summary) in [
            ("limits: {nvidia.com/a40: 4}", "8 GPU"),
            ("requests: {nvidia.com/GA102GL_A10: 4}, limits: {nvidia.com/GA102GL_A10: 4}", "8 GPU"),
            ("limits: {amd.com/cpx_nps4: 4, rdma/hca_shared_devices_a: 1, nvidia.com/a40: 0}", "8 GPU"),
            ("limits: {gpu.intel.com/max: 4}", "8 GPU"),
            ("limits: {huawei.com/ascend-1980: 4}", "8 NPU"),
            ("limits: {habana.ai/greco: 4}", "8 NPU"),
        ] {
            let plan = planned(&holding(resources));
            assert_eq!(plan.devices.summary(), summary, "{resources}");
            assert_env(&started(&plan, 1, 3), "RANK=7 WORLD_SIZE=8 !ACCELERATE_USE_CPU");
        }
    }

    #[test]
    fn the_accelerator_that_the_warning_gives_makes_the_same_pod() {
        let bare = planned(&holding("limits: {amd.com/mi300x: 4}"));
        assert_eq!(bare.warnings[0].field, "spec.resources.limits.amd.com/mi300x");
        let written =
            planned(&format!("replicas: 2, {}", bare.warnings[0].message.split('`').nth(1).unwrap()));
        assert_eq!(written.warnings, []);
        let [bare, written] = [bare, written].map(|plan| Pods::new(&plan, &Attempt::first()).pod(1).unwrap());
        for field in ["containers", "tolerations"] {
            assert_eq!(bare["spec"][field], written["spec"][field]);
        }
    }

    #[test]
    fn a_command_that_may_not_be_one_rank_still_starts_once_in_each_pod() {
        for command in ["command: [sh, run.sh]", "launcher: {agent: false}"] {
            let plan = planned(&format!("{}, {command}", holding("limits: {nvidia.com/a40: 4}")));
            assert_eq!(plan.launcher, PerPod);
            assert_env(&started(&plan, 1, 0), "PET_NPROC_PER_NODE=4");
        }
    }

    #[test]
    fn any_other_device_is_named_and_the_job_is_not_forced_onto_the_cpu() {
        for (resources, field, name) in [
            ("limits: {example.org/dcu: 4}", "limits.example.org/dcu", "example.org/dcu"),
            ("requests: {ibm.com/aiu_pf: 1}", "requests.ibm.com/aiu_pf", "ibm.com/aiu_pf"),
            ("limits: {nvidia.com/gpumem: 512}", "limits.nvidia.com/gpumem", "nvidia.com/gpumem"),
            ("limits: {nvidia.com/a40: 1, nvidia.com/t4: 1}", "limits.nvidia.com/t4", "nvidia.com/t4"),
            ("claims: [{name: rdma}, {name: cards}]", "claims[1]", "cards"),
            ("claims: [{name: gpu-nic}]", "claims[0]", "gpu-nic"),
        ] {
            assert_warned(&holding(resources), &format!("spec.resources.{field}"), name);
            assert_env(&started(&planned(&holding(resources)), 1, 0), "WORLD_SIZE=2 !ACCELERATE_USE_CPU");
        }
        let contrary = holding("limits: {nvidia.com/a40: 4}") + ", accelerator: {type: CPU}";
        assert_warned(&contrary, "spec.resources.limits.nvidia.com/a40", "no ranks");
        assert_env(&started(&planned(&contrary), 1, 0), "WORLD_SIZE=2 !ACCELERATE_USE_CPU");
    }

    #[test]
    fn a_job_with_only_a_network_card_or_that_says_so_stays_on_the_cpu() {
        for spec in [
            holding("limits: {cpu: 2, hugepages-2Mi: 1Gi, kubernetes.io/batch-cpu: 1000}"),
            holding("limits: {vpc.amazonaws.com/efa: 4, nvidia.com/mlnxnics: 8, nvidia.com/ib0: 1}"),
            holding("limits: {example.org/licence: 1}") + ", accelerator: {type: CPU}",
        ] {
            assert_eq!(planned(&spec).warnings, []);
            assert_env(&started(&planned(&spec), 1, 0), "WORLD_SIZE=2 ACCELERATE_USE_CPU=true");
        }
    }

    #[test]
    fn a_job_with_an_accelerator_may_hold_anything_beside_it() {
        let spec = holding("limits: {nvidia.com/other: 4}, claims: [{name: channel}]");
        let plan = planned(&(spec + ", accelerator: {type: GPU}"));
        assert_eq!((plan.processes, plan.warnings), (2, vec![]));
    }
}
