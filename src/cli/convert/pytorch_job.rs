//! Kubeflow's PyTorchJob.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::hosts::Hosts;
use super::part::Part;
use super::pod;
use super::{roles, run_policy};

pub fn convert(mut source: Part, name: &str) -> Result<Value> {
    let mut roles = source.part("pytorchReplicaSpecs");
    let (mut master, mut worker) = (roles.part("Master"), roles.part("Worker"));
    let count = |role: &mut Part| if role.exists() { role.number("replicas").unwrap_or(1) } else { 0 };
    let (masters, workers) = (count(&mut master), count(&mut worker));
    ensure!(masters > 0 || workers > 0, "spec.pytorchReplicaSpecs has no Master and no Worker");

    let first = format!("{name}-{}-0", if masters > 0 { "master" } else { "worker" });
    let (mut kept, mut other, role) =
        if workers > 0 { (worker, master, "Worker") } else { (master, worker, "Master") };
    let (template, restart_policy) = (kept.part("template"), kept.part("restartPolicy"));
    if other.exists() {
        let others = other.part("template");
        let own = roles::differences(&template.value, &others.value);
        if !own.is_empty() {
            template.note("", format!("replica 0 now has the {role}'s {} too", own.join(", ")));
        }
        roles::drop_for(others, &template.value, role);
        roles::drop_for(other.part("restartPolicy"), &restart_policy.value, role);
    }
    let mut spec = pod::convert(template, "pytorch", &Hosts { first, prefix: format!("{name}-worker-") })?;
    spec["replicas"] = masters.saturating_add(workers).into();
    spec["launcher"]["type"] = "PerPod".into();

    let mut elastic = source.part("elasticPolicy");
    let processes = source.number("nprocPerNode").or(elastic.number("nProcPerNode"));
    spec["launcher"]["processesPerReplica"] = processes.into();
    source.skip("nprocPerNode", "a pod now has one rank for each device, or one on the CPU");
    run_policy::convert(source.part("runPolicy"), restart_policy, &mut spec);
    if let Some(restarts) = elastic.number("maxRestarts") {
        spec["failurePolicy"]["maxRestarts"] = restarts.into();
    }
    // Kubeflow takes either bound for both, and gives them to torchrun as numbers of nodes.
    let (least, most) = (elastic.number("minReplicas"), elastic.number("maxReplicas"));
    if least.or(most).is_some() {
        spec["elastic"] = json!({"minReplicas": least.or(most), "maxReplicas": most.or(least)});
    }
    elastic.skip("metrics", "the size follows the room in the cluster");
    for option in ["rdzvBackend", "rdzvHost", "rdzvPort", "rdzvId", "rdzvConf", "standalone"] {
        elastic.skip(option, "muster tells torchrun where its peers are");
    }
    Ok(spec)
}
