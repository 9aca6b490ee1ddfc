//! The real libraries work out the right topology from the variables of a TPU job.

use crate::support::{Job, Manifest, Test, cluster, text};

/// What torch_xla does in the process of a host's third chip, before it would load libtpu.
const TORCH_XLA: &str = "
import os
assert os.environ['TPU_SKIP_MDS_QUERY']
from torch_xla._internal import tpu
tpu.configure_topology(2, 4)
names = 'CLOUD_TPU_TASK_ID TPU_VISIBLE_CHIPS TPU_PROCESS_PORT TPU_PROCESS_BOUNDS TPU_PROCESS_ADDRESSES'
print('derived', tpu.version(), *map(os.environ.get, names.split()))
";

/// JAX believes that it has a TPU, and is kept from the metadata server. The processes then really meet.
const JAX: &str = "
import jax
from jax._src.clusters import cloud_tpu_cluster as tpu
from jax.experimental.multihost_utils import process_allgather
def refuse(key): raise AssertionError(f'asked the metadata server for {key}')
tpu.running_in_cloud_tpu_vm, tpu.get_metadata = True, refuse
jax.distributed.initialize()
print('process', jax.process_index(), 'gathered', process_allgather(jax.process_index()))
";

/// Each node plays a whole node pool.
fn submit<'a>(test: &'a Test, environment: &str, script: &str, spec: &str) -> Job<'a> {
    cluster::simulate_tpu_pools();
    test.write("probe.py", script);
    let manifest = Manifest::example("tpu").environment(environment).with("command: [python, probe.py]");
    test.submit(test.share(manifest.with(spec), "/workspace"))
}

#[test]
fn torch_xla_derives_its_processes() {
    let test = Test::alone();
    let job = submit(&test, "xla", TORCH_XLA, "accelerator: {slices: 1}");

    let derived = job.succeeds().printed("derived ");
    let pods = job.pods();
    let ports = |pod: &serde_json::Value| {
        [8476, 8477, 8478, 8479].map(|port| format!("{}:{port}", text(&pod["status"]["podIP"]))).join(",")
    };
    let addresses = format!("{},{}", ports(&pods[0]), ports(&pods[1]));
    assert_eq!(derived, [2, 6].map(|task| format!("6 {task} 2 8478 2,4,1 {addresses}")));
}

#[test]
fn jax_detects_two_slices() {
    let test = Test::alone();
    let job = submit(&test, "jax-tensorflow", JAX, "launcher: {type: JAX}");

    job.succeeds();
    for (replica, pod) in job.pods().iter().enumerate() {
        assert!(job.log(pod).contains(&format!("process {replica} gathered [0 1 2 3]")));
    }
    assert_eq!(job.pods().len(), 4);
}
