//! Google TPUs on GKE.
//!
//! torch_xla fills in `TPU_PROCESS_*`, `TPU_VISIBLE_CHIPS` and `CLOUD_TPU_TASK_ID` for each process only if
//! they are unset, so none of them is set here.

mod topology;

use serde_json::{Value, json};

use self::topology::{GENERATIONS, Generation, Topology};
use super::{Devices, Findings, Given, MAX_REPLICAS};
use crate::api::LauncherType;
use crate::protocol::Text;
use crate::suggest::one_of;

pub const RESOURCE: &str = "google.com/tpu";
const SLICE_LABEL: &str = "muster.dev/slice";

pub fn plan(given: &Given, findings: &mut Findings) -> Devices {
    let mut devices = Devices::new(given, Some(RESOURCE));
    let Some((generation, topology)) = slice_shape(given, findings) else { return devices };
    devices.count = chips_per_host(given, &topology, findings);
    let hosts = topology.chips() / devices.count;
    let slices = given.accelerator.slices.unwrap_or(1).max(1);
    devices.replicas = hosts.saturating_mul(slices);
    check_size(given, &devices, hosts, findings);

    devices.slice_size = (hosts > 1).then_some(hosts);
    devices.tolerate(RESOURCE);
    devices.select(given.model_label.unwrap_or("cloud.google.com/gke-tpu-accelerator"), generation.label);
    devices.select("cloud.google.com/gke-tpu-topology", &topology.to_string());
    devices.leftovers.push("/tmp/libtpu_lockfile");
    wire_workers(given, generation, hosts, &mut devices);
    describe_slice(generation, &topology, &mut devices);
    if slices > 1 {
        devices.env.set("MEGASCALE_NUM_SLICES", slices);
        devices.env.compute("MEGASCALE_SLICE_ID", format!("{{{{replica // {hosts}}}}}"));
        devices.env.compute("MEGASCALE_COORDINATOR_ADDRESS", host(given, "0"));
    }
    devices
}

/// The model whose nodes have this value in GKE's label.
pub fn model_labelled(label: &str) -> Option<&'static str> {
    GENERATIONS.iter().find(|generation| generation.label == label).map(|generation| generation.name)
}

fn slice_shape(given: &Given, findings: &mut Findings) -> Option<(&'static Generation, Topology)> {
    let model = given.accelerator.model.as_deref().unwrap_or_default();
    let generation = GENERATIONS.iter().find(|generation| generation.name.eq_ignore_ascii_case(model));
    if generation.is_none() {
        let models = one_of(GENERATIONS.iter().map(|generation| generation.name));
        findings.refuse("spec.accelerator.model", format!("a TPU needs a model: set it to {models}"));
    }
    let topology = given.accelerator.topology.as_deref().and_then(Topology::parse);
    if topology.is_none() {
        findings.refuse("spec.accelerator.topology", "a TPU needs a topology: set it to a shape such as 4x4");
    }
    let (generation, topology) = (generation?, topology?);
    if !generation.allows(&topology) {
        let nearest = one_of(generation.nearest(&topology));
        findings.refuse(
            "spec.accelerator.topology",
            format!("{} has no {topology} slice: try {nearest}", generation.name),
        );
        return None;
    }
    Some((generation, topology))
}

fn chips_per_host(given: &Given, topology: &Topology, findings: &mut Findings) -> u32 {
    let sizes = topology.host_sizes();
    let count = given.accelerator.count.unwrap_or(sizes[0]);
    if sizes.contains(&count) {
        return count;
    }
    let message = format!("is chips per host, which in a {topology} slice is {}: remove it", one_of(&sizes));
    findings.refuse("spec.accelerator.count", message);
    sizes[0]
}

fn check_size(given: &Given, devices: &Devices, hosts: u32, findings: &mut Findings) {
    let replicas = devices.replicas;
    if replicas > MAX_REPLICAS {
        findings
            .refuse("spec.accelerator.slices", format!("makes {replicas} replicas, and the limit is 10,000"));
    } else if hosts == 1 && replicas > 1 {
        findings.refuse("spec.accelerator.slices", "needs slices of several hosts: choose a larger topology");
    } else if given.size.is_some_and(|size| size != replicas) {
        findings.refuse("spec.replicas", format!("must be {replicas}, one for each TPU host: remove it"));
    }
}

fn wire_workers(given: &Given, generation: &Generation, hosts: u32, devices: &mut Devices) {
    let workers = |suffix: &str| {
        let first = format!("replica - replica % {hosts}");
        let each = if hosts == 1 { "localhost".into() } else { host(given, "peer") };
        format!(
            "{{% for peer in range({first}, {first} + {hosts}) %}}{each}{suffix}{{% if not loop.last %}},{{% endif %}}{{% endfor %}}"
        )
    };
    devices.env.suggest("PJRT_DEVICE", Text::literal("TPU"));
    devices.env.compute("TPU_WORKER_ID", format!("{{{{replica % {hosts}}}}}"));
    devices.env.compute("TPU_WORKER_HOSTNAMES", workers(""));
    devices
        .env
        .compute("TPU_NAME", format!("{}-{{{{replica // {hosts}}}}}", given.identity.job_object_name()));
    let launcher = given.spec.launcher.as_ref().and_then(|launcher| launcher.type_);
    if generation.name == "tpu7x" && hosts > 1 && launcher == Some(LauncherType::JAX) {
        devices.env.compute("TPU_PROCESS_ADDRESSES", workers(":8476"));
        devices.env.set("TPU_PROCESS_PORT", 8476);
    }
}

/// The node should set these. Where it does not, the libraries would go asking a metadata server.
fn describe_slice(generation: &Generation, topology: &Topology, devices: &mut Devices) {
    let [chip_bounds, host_bounds] = topology.bounds(devices.count);
    for (name, value) in [
        ("TPU_SKIP_MDS_QUERY", "true".into()),
        (
            "TPU_ACCELERATOR_TYPE",
            format!("{}-{}", generation.type_prefix, topology.chips() * generation.cores_per_chip),
        ),
        ("TPU_TOPOLOGY", topology.to_string()),
        ("TPU_CHIPS_PER_HOST_BOUNDS", chip_bounds),
        ("TPU_HOST_BOUNDS", host_bounds),
    ] {
        devices.env.suggest(name, Text::Literal(value));
    }
}

/// A template for one replica's host. The libraries append `:port` to it, which an IPv6 address cannot take.
fn host(given: &Given, index: &str) -> String {
    let name = format!("{}-{{{{{index}}}}}.{}", given.identity.stem(), given.identity.job_object_name());
    format!("{{% if ':' in hosts[{index}] %}}{name}{{% else %}}{{{{hosts[{index}]}}}}{{% endif %}}")
}

/// A slice is one node pool, and selectors cannot tell two pools of one shape apart.
pub fn own_node_pool(slice: &str) -> Value {
    let pools = |expressions: Value| {
        json!({"requiredDuringSchedulingIgnoredDuringExecution": [{
            "labelSelector": {"matchExpressions": expressions},
            "namespaceSelector": {},
            "topologyKey": "cloud.google.com/gke-nodepool",
        }]})
    };
    let rule = |operator| json!({"key": SLICE_LABEL, "operator": operator, "values": [slice]});
    json!({
        "metadata": {"labels": {SLICE_LABEL: slice}},
        "spec": {"affinity": {
            "podAffinity": pools(json!([rule("In")])),
            "podAntiAffinity": pools(json!([{"key": SLICE_LABEL, "operator": "Exists"}, rule("NotIn")])),
        }},
    })
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;
    use crate::protocol::Facts;

    fn tpu(fields: &str) -> String {
        format!("accelerator: {{type: TPU, {fields}}}")
    }

    #[test]
    fn the_topology_gives_replicas_chips_and_bounds() {
        for (fields, replicas, chips, kind, bounds) in [
            ("model: v5e, topology: 1x1", 1, 1, "v5litepod-1", "1,1,1"),
            ("model: v5e, topology: 2x4", 2, 4, "v5litepod-8", "1,2,1"),
            ("model: v6e, topology: 2x4, count: 8", 1, 8, "v6e-8", "1,1,1"),
            ("model: v6e, topology: 4x4", 4, 4, "v6e-16", "2,2,1"),
            ("model: v4, topology: 2x2x4", 4, 4, "v4-32", "1,1,4"),
            ("model: v4, topology: 8x4x4", 32, 4, "v4-256", "4,2,4"),
            ("model: v5p, topology: 2x2x1", 1, 4, "v5p-8", "1,1,1"),
            ("model: tpu7x, topology: 1x1x1", 1, 1, "tpu7x-2", "1,1,1"),
        ] {
            let plan = planned(&tpu(fields));
            assert_eq!((plan.replicas, plan.devices.count), (replicas, chips), "{fields}");
            assert_env(
                &started(&plan, 0, 0),
                &format!("TPU_ACCELERATOR_TYPE={kind} TPU_HOST_BOUNDS={bounds}"),
            );
        }
    }

    #[test]
    fn workers_count_within_their_slice() {
        let plan = planned(&tpu("model: v6e, topology: 2x4, slices: 2"));
        let expected = "TPU_WORKER_ID=1 TPU_WORKER_HOSTNAMES=10.0.0.3,10.0.0.4 MEGASCALE_SLICE_ID=1 MEGASCALE_NUM_SLICES=2 \
                        MEGASCALE_COORDINATOR_ADDRESS=10.0.0.1 !TPU_PROCESS_ADDRESSES !TPU_PROCESS_PORT !CLOUD_TPU_TASK_ID \
                        !TPU_VISIBLE_CHIPS !TPU_PROCESS_BOUNDS !TPU_CHIPS_PER_PROCESS_BOUNDS";
        assert_env(&started(&plan, 3, 0), expected);
        assert_ne!(started(&plan, 1, 0).env["TPU_NAME"], started(&plan, 2, 0).env["TPU_NAME"]);
    }

    #[test]
    fn ipv6_workers_go_by_name() {
        let plan = planned(&tpu("model: v6e, topology: 2x4"));
        let facts = Facts::new(["fd00::1", "fd00::2"], &[]);
        let process = plan.process(&plan.work.launch, &facts).unwrap();
        assert_eq!(process.env["TPU_WORKER_HOSTNAMES"], plan.identity.hosts(2).join(","));
    }

    #[test]
    fn only_jax_on_tpu7x_gets_process_addresses() {
        let plan = planned(&format!("{}, launcher: {{type: JAX}}", tpu("model: tpu7x, topology: 2x2x2")));
        assert_env(&started(&plan, 1, 0), "TPU_PROCESS_ADDRESSES=10.0.0.1:8476,10.0.0.2:8476");
    }

    #[test]
    fn mistakes_are_refused() {
        for (fields, field, words) in [
            ("model: v5e, topology: 3x4", "topology", "2x4 or 4x4"),
            ("model: v5e, topology: 2x2x4", "topology", "4x4"),
            ("model: v5p, topology: 8x4x4", "topology", "4x4x8"),
            ("model: v4, topology: 4000000x4000000x4", "topology", "has no"),
            ("model: v4, topology: big", "topology", "such as 4x4"),
            ("model: v3, topology: 2x2", "model", "v4, v5e, v5p, v6e or tpu7x"),
            ("model: v5e, topology: 4x4, count: 16", "count", "chips per host"),
            ("model: v5e, topology: 2x2, slices: 2", "slices", "several hosts"),
            ("model: v5e, topology: 16x16, slices: 200", "slices", "10,000"),
        ] {
            assert_refused(&tpu(fields), &format!("spec.accelerator.{field}"), words);
        }
        assert_refused(
            &format!("replicas: 2, {}", tpu("model: v5e, topology: 4x4")),
            "spec.replicas",
            "must be 4",
        );
    }
}
