//! `JAX`: what `jax.distributed.initialize()` needs to work with no arguments.

use super::{Recipe, Request, pytorch};
use crate::api::AcceleratorType;
use crate::protocol::Text;

pub fn recipe(request: &Request, command: Vec<Text>) -> Recipe {
    let mut recipe = pytorch::per_pod(request, command);
    let env = &mut recipe.env;
    // JAX reads neither, but scripts that were written for Kubeflow pass them to it.
    env.set("JAX_NUM_PROCESSES", request.devices.replicas);
    env.compute("JAX_PROCESS_ID", "{{replica}}");
    env.compute("JAX_COORDINATOR_ADDRESS", format!("{{{{hosts[0]|bracketed}}}}:{}", request.port));
    // On a TPU, JAX reads the accelerator's own variables.
    if request.devices.family == AcceleratorType::TPU {
        return recipe;
    }
    // JAX detects Open MPI, and takes the process's id and their number from its variables.
    env.set("OMPI_MCA_orte_hnp_uri", "muster");
    env.set("OMPI_COMM_WORLD_SIZE", request.devices.replicas);
    env.compute("OMPI_COMM_WORLD_RANK", "{{replica}}");
    env.set("OMPI_COMM_WORLD_LOCAL_RANK", 0);
    // Under MPI it would take only the device of its local rank.
    if request.devices.count > 0 {
        let ids: Vec<_> = (0..request.devices.count).map(|id| id.to_string()).collect();
        env.set("JAX_LOCAL_DEVICE_IDS", ids.join(","));
    }
    recipe
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    #[test]
    fn one_process_sees_all_of_its_pods_devices() {
        let plan = planned("replicas: 2, accelerator: {type: GPU, count: 3}, launcher: {type: jax}");
        let expected = "JAX_COORDINATOR_ADDRESS=10.0.0.1:29500 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 \
                        JAX_LOCAL_DEVICE_IDS=0,1,2 MUSTER_PROCESSES=2 JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=1";
        assert_env(&started(&plan, 1, 0), expected);
    }

    #[test]
    fn a_tpu_is_left_to_its_own_detector() {
        let plan = planned("accelerator: {type: TPU, model: v6e, topology: 4x4}, launcher: {type: JAX}");
        let expected = "TPU_WORKER_ID=1 JAX_PROCESS_ID=1 JAX_NUM_PROCESSES=4 !OMPI_MCA_orte_hnp_uri !JAX_LOCAL_DEVICE_IDS";
        assert_env(&started(&plan, 1, 0), expected);
    }
}
