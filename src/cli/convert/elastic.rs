//! Kubeflow's `elasticPolicy`. Its bounds only tell torchrun how many nodes to accept, and make no pods.

use serde_json::{Value, json};

use super::node_count::{self, Bounds};
use super::part::Part;

/// `spec` has the number of pods that the source asks for. Only an autoscaler changes that.
pub fn convert(policy: &Part, bounds: Option<Bounds>, is_autoscaled: bool, spec: &mut Value) {
    let pods = spec["replicas"].as_u64().unwrap_or(1);
    let (least, most) = bounds.unwrap_or((pods, pods));
    let could_run = if is_autoscaled { most } else { pods };
    if let Some(env) = spec["env"].as_array_mut()
        && let Some(index) = env.iter().position(|variable| variable["name"] == "PET_NNODES")
    {
        env.remove(index);
        policy.note("", "the variable PET_NNODES is left out: Kubeflow replaces it, and so does muster");
    }
    // The launcher's own count wins over the variable that Kubeflow sets.
    let (least, most) = node_count::take_from_launcher(policy, spec).unwrap_or((least, most));
    let size = could_run.min(most);
    if size != pods || size != most || bounds.is_some_and(|(_, most)| most != size) {
        let (least, most) = bounds.unwrap_or((least, most));
        let why = match is_autoscaled {
            true => "the job now takes as many as there is room for, up to",
            false => "with no autoscaler, Kubeflow trains on",
        };
        policy.note(
            "",
            format!("allows {least} to {most} replicas, and the job asks for {pods}: {why} {size}"),
        );
    }
    spec["replicas"] = pods.max(least).min(size).into();
    if least >= size {
        return;
    }
    match node_count::fixed(spec) {
        Some(count) => policy.note(
            "",
            format!(
                "the job now keeps {} replicas, since `{count}` would not follow its size: to let that change, \
                 write $(MUSTER_REPLICAS) there, and add spec.elastic",
                spec["replicas"]
            ),
        ),
        None => spec["elastic"] = json!({"minReplicas": least, "maxReplicas": size}),
    }
}
