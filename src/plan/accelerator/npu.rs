//! Huawei Ascend, AWS Neuron and Intel Gaudi.

use k8s_openapi::api::core::v1::EnvVar;
use serde_json::{Value, json};

use super::{DeviceRequest, Devices, Findings, Given};
use crate::api::{JOB_LABEL, Vendor};
use crate::json::merge;
use crate::plan::agent;
use crate::protocol::{File, Share, Text};
use crate::suggest::one_of;

pub const NEURON: &str = "aws.amazon.com/neuron";
pub const GAUDI: &str = "habana.ai/gaudi";
const RANK_TABLE: &str = "/muster/hccl.json";
const DEVICE_ANNOTATION: &str = "ascend.kubectl.kubernetes.io/ascend-910-configuration";
const SERVER_LABEL: &str = "accelerator-type";
const POLICY_ANNOTATION: &str = "huawei.com/schedule_policy";
/// Seconds for the annotation to appear.
const LONGEST_WAIT: u32 = 120;

struct Model {
    name: &'static str,
    resource: &'static str,
    /// NPUs that one pod may ask for. Empty where no rule is known.
    counts: &'static [u32],
    /// Values of the node label `accelerator-type`, which alone tells the 910 models apart.
    servers: &'static [&'static str],
    /// The pod label `ring-controller.atlas`, on models that train across nodes.
    ring: Option<&'static str>,
}

const MODELS: [Model; 5] = [
    Model {
        name: "Ascend910",
        resource: "huawei.com/Ascend910",
        counts: &[1, 2, 4, 8],
        servers: &["module", "half", "card"],
        ring: Some("ascend-910"),
    },
    Model {
        name: "Ascend910B",
        resource: "huawei.com/Ascend910",
        counts: &[1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16],
        servers: &["module-910b-8", "module-910b-16", "card-910b-2"],
        ring: Some("ascend-910b"),
    },
    Model {
        name: "Ascend910C",
        resource: "huawei.com/Ascend910",
        counts: &[1, 2, 4, 6, 8, 10, 12, 14, 16],
        servers: &["module-a3-16", "module-a3-16-super-pod", "module-a3-8-super-pod"],
        ring: Some("ascend-910b"),
    },
    Model { name: "Ascend310", resource: "huawei.com/Ascend310", counts: &[], servers: &[], ring: None },
    Model { name: "Ascend310P", resource: "huawei.com/Ascend310P", counts: &[], servers: &[], ring: None },
];

pub fn plan(given: &Given, findings: &mut Findings) -> Devices {
    let accelerator = given.accelerator;
    let resource = match accelerator.vendor.unwrap_or(Vendor::Huawei) {
        Vendor::Huawei => return ascend(given, findings),
        Vendor::AWS => NEURON,
        Vendor::Intel => GAUDI,
        other @ (Vendor::NVIDIA | Vendor::AMD) => {
            let message = format!("{other} makes GPUs: set type to GPU, or vendor to Huawei, AWS or Intel");
            findings.refuse("spec.accelerator.vendor", message);
            return Devices::new(given, None);
        }
    };
    for (field, set) in
        [("model", accelerator.model.is_some()), ("rankTable", accelerator.rank_table.is_some())]
    {
        if set {
            findings.refuse(format!("spec.accelerator.{field}"), "this is only for vendor Huawei: remove it");
        }
    }
    let mut devices = Devices::new(given, Some(resource));
    devices.tolerate(resource);
    if resource == NEURON {
        devices.is_neuron = true;
        devices.env.suggest("PJRT_DEVICE", Text::literal("NEURON"));
        let sized =
            given.spec.launcher.as_ref().is_some_and(|launcher| launcher.processes_per_replica.is_some());
        if !sized && accelerator.resource_name.is_none() {
            let message = "a Neuron device has several cores, each a rank: \
                           set launcher.processesPerReplica, or resourceName to aws.amazon.com/neuroncore";
            findings.warn("spec.accelerator.count", message);
        }
    }
    devices
}

fn ascend(given: &Given, findings: &mut Findings) -> Devices {
    let name = given.accelerator.model.as_deref().unwrap_or(MODELS[0].name);
    let model = MODELS.iter().find(|model| model.name.eq_ignore_ascii_case(name)).unwrap_or_else(|| {
        findings
            .refuse("spec.accelerator.model", format!("must be {}", one_of(MODELS.map(|model| model.name))));
        &MODELS[0]
    });
    let mut devices = Devices::new(given, Some(model.resource));
    check_count(given, model, &devices, findings);
    check_precision(given, findings);
    place(given, model, &mut devices);

    devices.env.suggest("HCCL_WHITELIST_DISABLE", Text::literal(1));
    devices.env.defer_suggestion("HCCL_SOCKET_IFNAME", Text::template("{{interface}}"));
    if given.pod.host_network {
        devices.env.defer_suggestion("HCCL_IF_IP", Text::template("{{hosts[replica]}}"));
    }
    devices.env.set("RANK_SIZE", devices.total());
    devices.rank_env.compute("RANK_ID", "{{rank}}");
    devices.rank_env.compute("DEVICE_ID", "{{local_rank}}");
    devices.rank_env.compute("ASCEND_DEVICE_ID", "{{local_rank}}");
    if given.accelerator.rank_table == Some(true) {
        rank_table(given, model, &mut devices, findings);
    }
    devices
}

fn check_count(given: &Given, model: &Model, devices: &Devices, findings: &mut Findings) {
    let message = match given.accelerator.resource_name.as_deref() {
        Some(name) if name.starts_with("huawei.com/Ascend") && name.contains('-') && devices.count > 1 => {
            "a pod may have only one virtual NPU: set it to 1".to_owned()
        }
        Some(_) => return,
        None if !model.counts.is_empty() && !model.counts.contains(&devices.count) => {
            format!("must be {} on {}", one_of(model.counts), model.name)
        }
        None if model.name == "Ascend910C" && devices.count == 1 && devices.replicas > 1 => {
            "must be even on Ascend910C when there are several replicas".to_owned()
        }
        None => return,
    };
    findings.refuse("spec.accelerator.count", message);
}

/// Model scripts take any value that is not empty, even `0`, for "on", and raise if both are on.
fn check_precision(given: &Given, findings: &mut Findings) {
    let is_set = |variable: &EnvVar| {
        variable.value_from.is_some() || variable.value.as_ref().is_some_and(|value| !value.is_empty())
    };
    let on = |name| given.spec.env.iter().position(|variable| variable.name == name && is_set(variable));
    if let (Some(fp32), Some(hf32)) = (on("ALLOW_FP32"), on("ALLOW_HF32")) {
        let message = "ALLOW_FP32 and ALLOW_HF32 exclude each other, and even \"0\" means on: remove one";
        findings.refuse(format!("spec.env[{}]", fp32.max(hf32)), message);
    }
}

fn place(given: &Given, model: &Model, devices: &mut Devices) {
    if let Some(ring) = model.ring {
        merge(&mut devices.template, &json!({"metadata": {"labels": {"ring-controller.atlas": ring}}}));
    }
    if let Some(policy) = schedule_policy(given, model, devices) {
        merge(&mut devices.template, &json!({"metadata": {"annotations": {POLICY_ANNOTATION: policy}}}));
    }
    match (&given.accelerator.model, given.model_label) {
        (Some(_), Some(label)) => devices.select(label, model.name),
        // Exclude the other models instead of requiring this one, so that unlabelled nodes stay eligible.
        (Some(_), None) if !model.servers.is_empty() => {
            let others =
                MODELS.iter().filter(|other| other.name != model.name).flat_map(|other| other.servers);
            let rule =
                json!({"key": SERVER_LABEL, "operator": "NotIn", "values": others.collect::<Vec<_>>()});
            let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [rule]}]});
            devices.place(json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}));
        }
        _ => {}
    }
    // HCCL does not support collectives between two pods of one node.
    if devices.replicas > 1 {
        let apart = json!([{
            "labelSelector": {"matchLabels": {JOB_LABEL: given.identity.name}},
            "topologyKey": "kubernetes.io/hostname",
        }]);
        devices.place(json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}}));
    }
}

/// How the server's chips are wired, for Huawei's Volcano, which otherwise applies the first 910's rules.
fn schedule_policy(given: &Given, model: &Model, devices: &Devices) -> Option<&'static str> {
    if devices.request != DeviceRequest::Resource(model.resource.into()) {
        return None;
    }
    // The annotation outranks these two, which that scheduler also reads, so it must agree with them.
    let template: Value = given.pod.template.parse();
    let server = template["spec"]["nodeSelector"][SERVER_LABEL].as_str();
    let in_super_pod = template["metadata"]["annotations"]["sp-block"].is_string();
    match (model.name, server) {
        ("Ascend910B", None) if devices.count <= 8 => Some("chip8-node8"),
        ("Ascend910B", Some("module-910b-8")) => Some("chip8-node8"),
        ("Ascend910B", None | Some("module-910b-16")) => Some("chip8-node16"),
        ("Ascend910C", Some("module-a3-8-super-pod")) => Some("chip2-node8-sp"),
        ("Ascend910C", Some("module-a3-16-super-pod")) => Some("chip2-node16-sp"),
        ("Ascend910C", _) if in_super_pod => Some("chip2-node16-sp"),
        ("Ascend910C", None | Some("module-a3-16")) => Some("chip2-node16"),
        _ => None,
    }
}

fn rank_table(given: &Given, model: &Model, devices: &mut Devices, findings: &mut Findings) {
    let field = "spec.accelerator.rankTable";
    agent::require(field, given.spec, findings);
    if agent::is_used(given.spec) && (model.ring.is_none() || given.accelerator.device_class_name.is_some()) {
        findings
            .refuse(field, "is built from what the Ascend 910 device plugin writes on the pod: remove it");
    }
    let template = format!(
        "{{% set count, annotation = {}, '{DEVICE_ANNOTATION}' %}}{}",
        devices.count,
        include_str!("rank_table.json.jinja")
    );
    devices.files.push(File { path: Text::path(RANK_TABLE), content: Text::Template(template) });
    // Give up well before the start timeout, so that the failure can name the missing annotation.
    let start_timeout = given.spec.failure_policy.as_ref().and_then(|policy| policy.start_timeout_seconds);
    let wait_seconds = start_timeout.map_or(LONGEST_WAIT, |seconds| (seconds / 10).clamp(5, LONGEST_WAIT));
    devices.share = Some(Share { annotation: DEVICE_ANNOTATION.into(), wait_seconds });
    devices.env.text("RANK_TABLE_FILE", Text::path(RANK_TABLE));
    devices.env.suggest("HCCL_CONNECT_TIMEOUT", Text::literal(600));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fixtures::*;

    const TABLE: &str = "replicas: 2, accelerator: {type: NPU, count: 2, rankTable: true}";

    fn annotation(node: u8, ids: [u8; 2]) -> Value {
        let devices =
            ids.map(|id| json!({"device_id": id.to_string(), "device_ip": format!("198.51.{node}.{id}")}));
        json!({"server_id": "a-pod-uid", "host_ip": format!("192.0.2.{node}"), "devices": devices, "rack_id": 0})
    }

    fn table(second: Value) -> Result<String, String> {
        let plan = planned(TABLE);
        written(&plan, &met(&plan, &[annotation(1, [0, 1]), second]), RANK_TABLE)
    }

    #[test]
    fn the_rank_table_lists_every_device_in_rank_order() {
        let table: Value = serde_json::from_str(&table(annotation(2, [4, 5])).unwrap()).unwrap();
        assert_eq!((&table["status"], &table["version"]), (&json!("completed"), &json!("1.0")));
        assert_eq!(table["server_count"], "2");
        let second = json!({
            "server_id": "192.0.2.2",
            "host_ip": "192.0.2.2",
            "container_ip": "10.0.0.2",
            "device": [
                {"device_id": "4", "device_ip": "198.51.2.4", "rank_id": "2"},
                {"device_id": "5", "device_ip": "198.51.2.5", "rank_id": "3"},
            ],
        });
        assert_eq!(table["server_list"][1], second);
    }

    #[test]
    fn a_bad_annotation_is_named() {
        let mut unaddressed = annotation(2, [0, 1]);
        unaddressed["devices"][1]["device_ip"] = "-1".into();
        for (annotation, words) in [
            (json!([]), "server_id and devices"),
            (json!({"server_id": "s", "devices": "ab"}), "server_id and devices"),
            (json!({"server_id": "s", "devices": []}), "lists 0 devices, not 2"),
            (json!({"server_id": "s", "devices": [1, 2]}), "no device_id or device_ip"),
            (unaddressed, "no device_id or device_ip"),
        ] {
            let error = table(annotation).unwrap_err();
            assert!(
                error.contains("replica 1") && error.contains(DEVICE_ANNOTATION) && error.contains(words),
                "{error}"
            );
        }
    }

    #[test]
    fn each_rank_has_its_device() {
        let expected = "RANK_ID=3 DEVICE_ID=1 ASCEND_DEVICE_ID=1 RANK_SIZE=4 RANK_TABLE_FILE=/muster/hccl.json \
                        !HCCL_IF_IP !ASCEND_VISIBLE_DEVICES";
        assert_env(&started(&planned(TABLE), 1, 1), expected);
        let on_host = planned(&format!("{TABLE}, podTemplate: {{spec: {{hostNetwork: true}}}}"));
        assert_env(&started(&on_host, 1, 0), "HCCL_IF_IP=10.0.0.2");
    }

    #[test]
    fn huaweis_scheduler_is_told_how_the_chips_are_wired() {
        let on = |server: &str| format!("spec: {{nodeSelector: {{{SERVER_LABEL}: {server}}}}}");
        for (accelerator, template, policy) in [
            ("model: Ascend910B, count: 6", String::new(), Some("chip8-node8")),
            ("model: Ascend910B, count: 12", String::new(), Some("chip8-node16")),
            ("model: Ascend910B, count: 8", on("module-910b-16"), Some("chip8-node16")),
            ("model: Ascend910B, count: 2", on("card-910b-2"), None),
            ("model: Ascend910B, resourceName: huawei.com/Ascend910-2c", String::new(), None),
            ("model: Ascend910C, count: 6", String::new(), Some("chip2-node16")),
            ("model: Ascend910C, count: 8", on("module-a3-8-super-pod"), Some("chip2-node8-sp")),
            (
                "model: Ascend910C, count: 16",
                "metadata: {annotations: {sp-block: '32'}}".into(),
                Some("chip2-node16-sp"),
            ),
            ("count: 8", String::new(), None),
        ] {
            let plan =
                planned(&format!("accelerator: {{type: NPU, {accelerator}}}, podTemplate: {{{template}}}"));
            let annotations = &plan.devices.template["metadata"]["annotations"];
            assert_eq!(annotations[POLICY_ANNOTATION].as_str(), policy, "{accelerator}, {template}");
        }
    }

    #[test]
    fn only_the_910c_may_go_on_an_eight_chip_super_pod_server() {
        for (model, is_excluded) in [("Ascend910", true), ("Ascend910B", true), ("Ascend910C", false)] {
            let devices = planned(&format!("accelerator: {{type: NPU, model: {model}}}")).devices;
            let affinity = devices.template["spec"]["affinity"].to_string();
            assert_eq!(affinity.contains("module-a3-8-super-pod"), is_excluded, "{model}");
        }
    }

    #[test]
    fn other_vendors_have_their_resources() {
        for (vendor, resource) in [("AWS", NEURON), ("intel", GAUDI)] {
            let plan = planned(&format!("accelerator: {{type: NPU, vendor: {vendor}}}"));
            assert_eq!(plan.devices.request, DeviceRequest::Resource(resource.into()));
        }
        assert_warned("accelerator: {type: NPU, vendor: AWS}", "spec.accelerator.count", "neuroncore");
    }

    #[test]
    fn mistakes_are_refused() {
        assert_refused("accelerator: {type: NPU, count: 3}", "spec.accelerator.count", "1, 2, 4 or 8");
        assert_refused(
            "replicas: 2, accelerator: {type: NPU, model: ascend910c}",
            "spec.accelerator.count",
            "even",
        );
        assert_refused("accelerator: {type: NPU, model: 910B}", "spec.accelerator.model", "Ascend910B");
        assert_refused("accelerator: {type: NPU, vendor: AWS, model: x}", "spec.accelerator.model", "Huawei");
        assert_refused(
            &format!("{TABLE}, launcher: {{type: PerPod, agent: false}}"),
            "spec.accelerator.rankTable",
            "agent",
        );
        let both =
            "accelerator: {type: NPU}, env: [{name: ALLOW_FP32, value: '1'}, {name: ALLOW_HF32, value: '0'}]";
        assert_refused(both, "spec.env[1]", "remove one");
    }
}
