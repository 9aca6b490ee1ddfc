//! A job of each family is placed by the real scheduler, on nodes that only claim to have its devices.

use serde_json::{Value, json};

use crate::gated::{gated, running, signal};
use crate::support::cluster::ROOT;
use crate::support::page::split;
use crate::support::{BASE_IMAGE, Job, Manifest, Test, cluster, items, name, text, trainer, wait_for};

const DEVICE_ANNOTATION: &str = "ascend.kubectl.kubernetes.io/ascend-910-configuration";

fn node(pod: &Value) -> &str {
    text(&pod["spec"]["nodeName"])
}

fn address(pod: &Value) -> &str {
    text(&pod["status"]["podIP"])
}

fn nodes() -> Vec<String> {
    cluster::list("/api/v1/nodes").iter().map(|node| name(node).to_owned()).collect()
}

fn placed(job: &Job, replicas: usize) -> Vec<Value> {
    wait_for("the scheduler", || {
        Some(job.pods()).filter(|pods| pods.len() == replicas && pods.iter().all(|pod| !node(pod).is_empty()))
    })
}

#[test]
fn gpus_of_one_model_get_a_rank_each() {
    let test = Test::start();
    let chosen = nodes().pop().unwrap();
    cluster::run(&["label", &chosen, "nvidia.com/gpu.product=Tesla-T4"]);
    let job = test.submit(Manifest::example("gpu").with("accelerator: {model: Tesla-T4}"));

    let expected = (0..8).map(|rank| format!("{rank} of 8 on GPU {} of pod {}", rank % 4, rank / 4));
    assert_eq!(job.succeeds().printed("process "), Vec::from_iter(expected));
    assert!(job.pods().iter().all(|pod| node(pod) == chosen));
}

#[test]
fn the_manuals_nvlink_affinity_lets_a_new_attempt_leave_a_rack_where_a_pod_is_still_terminating() {
    let test = Test::start();
    let (_, blocks) = split(format!("{ROOT}/docs/accelerators/gpu.md").as_ref());
    let (_, block) = blocks.iter().find(|(_, block)| block.contains("gpu.clique")).unwrap();
    let affinity = serde_saphyr::from_str::<Value>(block).unwrap()["podTemplate"]["spec"]["affinity"].take();
    // The sidecar ignores SIGTERM, so its pod stays as one on a dead node does.
    let sidecar = json!({"name": "stays", "image": BASE_IMAGE, "command": ["sleep", "400"]});
    let pod = json!({
        "affinity": affinity,
        "nodeSelector": {"rack-works": "true"},
        "containers": [sidecar],
        "terminationGracePeriodSeconds": 400,
    });
    let label = |node: &str, works: bool| {
        cluster::run(&[
            "label",
            node,
            &format!("nvidia.com/gpu.clique={node}"),
            &format!("rack-works={works}"),
        ]);
    };
    let [broken, other] = [0, 1].map(|index| nodes().swap_remove(index));
    label(&broken, true);
    label(&other, false);
    let spec = format!("{{failurePolicy: {{restartStrategy: Recreate}}, podTemplate: {{spec: {pod}}}}}");
    let job = test.submit(gated(&test, "llama", &spec));
    running(&test, &job, 1);

    label(&broken, false);
    label(&other, true);
    signal(&test, &job, "exit.0", "1");

    assert_eq!(Vec::from_iter(placed(&job, 2).iter().map(node)), [&broken, &other]);
    test.kubectl(&["delete", "trainingjob", "llama"]);
    test.kubectl(&["delete", "pods", "--all", "--grace-period=1", "--wait=false"]);
}

#[test]
fn two_tpu_slices_land_on_two_node_pools() {
    let test = Test::start();
    cluster::simulate_tpu_pools();
    let job = test.submit(Manifest::example("tpu"));

    let pods = job.succeeds().pods();
    let pools: Vec<_> = pods.iter().map(node).collect();
    assert!(pools[0] == pools[1] && pools[1] != pools[2] && pools[2] == pools[3], "{pools:?}");
    for (replica, pod) in pods.iter().enumerate() {
        let (slice, worker) = (replica / 2, replica % 2);
        let peers = [address(&pods[2 * slice]), address(&pods[2 * slice + 1])].join(",");
        let expected = format!(
            "slice {slice} of 2, a v6e-8, worker {worker} of {peers}, led by {}\n",
            address(&pods[0])
        );
        assert!(job.log(pod).contains(&expected), "{expected}");
        assert_eq!(trainer(pod)["resources"]["limits"]["google.com/tpu"], "4");
    }
}

fn npus() -> Manifest {
    cluster::run(&["advertise", "all", "huawei.com/Ascend910=8"]);
    Manifest::example("npu")
}

/// Plays the device plugin.
fn annotate(test: &Test, pod: &Value, content: &str) {
    test.kubectl(&["annotate", "pod", name(pod), &format!("{DEVICE_ANNOTATION}={content}")]);
}

#[test]
fn two_replicas_share_one_rank_table() {
    let test = Test::start();
    let job = test.submit(npus());
    let device =
        |server, id| json!({"device_id": format!("{id}"), "device_ip": format!("198.51.100.{server}{id}")});
    for (server, pod) in placed(&job, 2).iter().enumerate() {
        let devices = Vec::from_iter((0..8).map(|id| device(server + 1, id)));
        let host = format!("192.0.2.{server}");
        annotate(
            &test,
            pod,
            &json!({"server_id": pod["metadata"]["uid"], "host_ip": host, "devices": devices}).to_string(),
        );
    }

    let mut ranks = Vec::from_iter((0..16).map(|rank| format!("{rank} of 16 on NPU {}", rank % 8)));
    ranks.sort();
    assert_eq!(job.succeeds().printed("process "), ranks);
    let pods = job.pods();
    assert_ne!(node(&pods[0]), node(&pods[1]));
    let servers = [0, 1].map(|server| {
        let mut devices = Vec::from_iter((0..8).map(|id| device(server + 1, id)));
        devices
            .iter_mut()
            .zip(server * 8..)
            .for_each(|(device, rank)| device["rank_id"] = rank.to_string().into());
        let host = format!("192.0.2.{server}");
        json!({"server_id": host, "host_ip": host, "container_ip": address(&pods[server]), "device": devices})
    });
    let expected =
        json!({"status": "completed", "version": "1.0", "server_count": "2", "server_list": servers});
    let tables =
        job.printed("table ").into_iter().map(|table| serde_json::from_str::<Value>(&table).unwrap());
    assert_eq!(Vec::from_iter(tables), [expected.clone(), expected]);
}

#[test]
fn a_survivors_rank_table_gets_the_replacements_devices() {
    let test = Test::start();
    let script = r#"echo "table $MUSTER_RESTARTS $(cat $RANK_TABLE_FILE)"; [ $MUSTER_RESTARTS = 1 ] || exec sleep 600"#;
    let spec = json!({"command": ["sh", "-c", script], "accelerator": {"count": 1}});
    let job = test.submit(npus().with(&spec.to_string()));
    let give_device = |pod: &Value, number: u32| {
        let devices = json!([{"device_id": "0", "device_ip": format!("198.51.100.{number}")}]);
        annotate(
            &test,
            pod,
            &json!({"server_id": format!("192.0.2.{number}"), "devices": devices}).to_string(),
        );
    };
    let pods = placed(&job, 2);
    give_device(&pods[0], 1);
    give_device(&pods[1], 2);
    job.reaches("Running");
    test.kubectl(&["delete", "pod", name(&pods[1])]);
    give_device(&placed(&job, 2)[1], 3);

    job.reaches("Succeeded");
    job.lets_go();
    let log = job.log(&pods[0]);
    let table = log.split_once("table 1 ").unwrap().1;
    assert!(table.contains("198.51.100.3") && !table.contains("198.51.100.2"), "{table}");
}

#[test]
fn a_missing_or_bad_device_annotation_is_a_clear_failure() {
    let test = Test::start();
    let alone = npus().with("{replicas: 1, accelerator: {count: 1}, failurePolicy: {maxRestarts: 0}}");
    let unaddressed = r#"{"server_id": "s", "devices": [{"device_id": "0", "device_ip": "-1"}]}"#;
    let bad = [("garbled", "{", "is not JSON"), ("unaddressed", unaddressed, "hccn_tool")].map(
        |(name, content, words)| {
            let annotation =
                json!({"podTemplate": {"metadata": {"annotations": {DEVICE_ANNOTATION: content}}}});
            (test.submit(alone.clone().named(name).with(&annotation.to_string())), words)
        },
    );
    // The agent waits for a tenth of the start timeout.
    let missing = test.submit(alone.named("missing").with("failurePolicy: {startTimeoutSeconds: 100}"));

    for (job, words) in bad.into_iter().chain([(missing, "has no annotation")]) {
        let status = job.reaches("Failed");
        let message = text(&status["message"]);
        assert!(message.contains(words), "{message}");
        assert_eq!(message.matches(DEVICE_ANNOTATION).count(), 1, "{message}");
        assert!(!job.logs().contains("on NPU"), "a rank started");
    }
}

/// Like many Ascend scripts, it takes its place from flags and has a master address of its own.
const TOLD_BY_FLAGS: &str = "
import argparse, json, torch, torch.distributed as dist
parser = argparse.ArgumentParser()
parser.add_argument('--local_rank', type=int)
parser.add_argument('--world_size', type=int)
parser.add_argument('--schedule', type=json.loads)
parser.add_argument('--fused', action='store_true')
given = parser.parse_args()
dist.init_process_group('gloo', 'tcp://127.0.0.3:46000', world_size=given.world_size, rank=given.local_rank)
dist.all_reduce(total := torch.tensor(given.local_rank + 1))
print('total', total.item(), given.schedule, given.fused)
dist.destroy_process_group()
";

#[test]
fn a_script_that_takes_its_rank_as_a_flag_needs_no_wrapper() {
    let test = Test::start();
    test.write("train.py", TOLD_BY_FLAGS);
    let spec = r#"
command: [python, train.py, --local_rank, $(LOCAL_RANK)]
replicas: 1
accelerator: {count: 2, rankTable: false}
hyperparameters: {base-lr: 0.25, fused: true}
derivedHyperparameters:
- {name: world_size, expression: processes}
- {name: schedule, expression: "{'peak': base_lr * world_size}"}
hyperparameterFormat: {switches: [fused], omit: [base-lr]}"#;
    let job = test.submit(test.share(npus().with(spec).environment("torch"), "/workspace"));

    assert_eq!(job.succeeds().printed("total "), ["3 {'peak': 0.5} True"; 2]);
}

#[test]
fn ipus_come_from_cards_or_from_a_partition() {
    let test = Test::start();
    let chosen = nodes().pop().unwrap();
    cluster::run(&["advertise", &chosen, "c600.graphcore.ai/ipu=4"]);
    let cards = test.submit(Manifest::example("ipu"));
    let pod_system = "accelerator: {count: 64, vipu: {host: vipu.example.org}}";
    let partition = test.submit(Manifest::example("ipu").named("remote").with(pod_system));

    assert_eq!(cards.succeeds().printed("cache "), ["/muster/cache"]);
    assert_eq!(node(&cards.pods()[0]), chosen);
    let [given] = &partition.succeeds().printed("partition ")[..] else { panic!("not one line") };
    assert!(given.starts_with("remote-") && given.ends_with(" at vipu.example.org:8090"), "{given}");
}

/// No driver runs on the node, so the pods get their devices and then wait.
#[test]
fn a_device_class_gives_each_pod_a_claim() {
    let mut test = Test::start();
    let (class, chosen) = (format!("{}.example.org", test.namespace), nodes().pop().unwrap());
    test.afterwards(&["kubectl", "delete", "deviceclass,resourceslice", &class]);
    test.apply(format!(
        "
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {{name: {class}}}
spec: {{selectors: [{{cel: {{expression: device.driver == '{class}'}}}}]}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {{name: {class}}}
spec:
  driver: {class}
  nodeName: {chosen}
  pool: {{name: pool, generation: 1, resourceSliceCount: 1}}
  devices: [{{name: a}}, {{name: b}}, {{name: c}}, {{name: d}}]"
    ));
    let claiming = format!("accelerator: {{count: 2, deviceClassName: {class}}}");
    let pods = placed(&test.submit(Manifest::example("gpu").with(&claiming)), 2);

    assert!(pods.iter().all(|pod| node(pod) == chosen && trainer(pod)["resources"]["limits"].is_null()));
    let claims =
        cluster::list(&format!("/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims", test.namespace));
    let allocated =
        claims.iter().map(|claim| items(&claim["status"]["allocation"]["devices"]["results"]).len());
    assert_eq!(Vec::from_iter(allocated), [2, 2]);
}
