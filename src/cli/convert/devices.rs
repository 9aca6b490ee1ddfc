//! A container's requests for devices as a TrainingJob's `accelerator`.

use serde_json::{Value, json};

use super::part::Part;
use crate::api::AcceleratorType::{self, GPU, NPU, TPU};
use crate::plan::{family_of, tpu_model};

/// A resource's domain, its vendor unless that is the default, and the resource that the vendor gets by default.
const VENDORS: [(&str, Option<&str>, &str); 6] = [
    ("nvidia.com/", None, "gpu"),
    ("amd.com/", Some("AMD"), "gpu"),
    ("gpu.intel.com/", Some("Intel"), "i915"),
    ("habana.ai/", Some("Intel"), "gaudi"),
    ("aws.amazon.com/", Some("AWS"), "neuron"),
    ("huawei.com/", None, "Ascend910"),
];

/// The accelerator, and the other resources.
pub fn split(mut resources: Part, pod: &mut Part) -> (Value, Value) {
    let (mut accelerator, mut chosen, mut rest) = (Value::Null, None, json!({}));
    for list in ["limits", "requests"] {
        let mut amounts = resources.part(list);
        let names = amounts.keys();
        for (name, family) in names.iter().filter_map(|name| Some((name, family_of(name)?))) {
            match amounts.number(name) {
                Some(0) => amounts.note(name, "is left out: it asks for none"),
                Some(count) if chosen.is_none() => {
                    (accelerator, chosen) = (describe(name, family, count, pod), Some(name.clone()));
                }
                Some(_) if chosen.as_ref() != Some(name) => {
                    amounts.note(name, "is left out: a job has one kind of device")
                }
                _ => {}
            }
        }
        rest[list] = amounts.rest();
    }
    rest["claims"] = resources.take("claims");
    (accelerator, rest)
}

fn describe(resource: &str, family: AcceleratorType, count: u64, pod: &mut Part) -> Value {
    let mut accelerator = json!({"type": family, "count": count});
    let vendor = VENDORS
        .iter()
        .find_map(|(domain, vendor, usual)| Some((resource.strip_prefix(domain)?, vendor, usual)));
    match (family, vendor) {
        (NPU, Some((model @ ("Ascend310" | "Ascend310P"), ..))) => accelerator["model"] = model.into(),
        (GPU | NPU, Some((name, vendor, usual))) => {
            accelerator["vendor"] = json!(vendor);
            accelerator["resourceName"] = json!((name != *usual).then_some(resource));
        }
        (TPU, _) => {
            let mut selector = pod.part("nodeSelector");
            let label = selector.take("cloud.google.com/gke-tpu-accelerator");
            accelerator["model"] = label.as_str().and_then(tpu_model).map_or(label, Value::from);
            accelerator["topology"] = selector.take("cloud.google.com/gke-tpu-topology");
            pod.value["nodeSelector"] = Some(selector.rest()).filter(|rest| *rest != json!({})).into();
        }
        _ => {}
    }
    accelerator
}
