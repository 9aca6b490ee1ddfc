//! Kubeflow's PyTorchJob.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::hosts::Hosts;
use super::part::Part;
use super::{elastic, pod, roles, run_policy};
use crate::json::{items, put};

pub fn convert(mut source: Part, name: &str) -> Result<Value> {
    let mut roles = source.part("pytorchReplicaSpecs");
    let (mut master, mut worker) = (roles.part("Master"), roles.part("Worker"));
    let count = |role: &mut Part| if role.exists() { role.number("replicas").unwrap_or(1) } else { 0 };
    let (masters, workers) = (count(&mut master), count(&mut worker));
    ensure!(masters > 0 || workers > 0, "spec.pytorchReplicaSpecs has no Master and no Worker");

    let first = format!("{name}-{}-0", if masters > 0 { "master" } else { "worker" });
    let (mut kept, mut other, role) =
        if workers > 0 { (worker, master, "Worker") } else { (master, worker, "Master") };
    let (mut template, restart_policy) =
        (kept.part("template"), run_policy::restart_policy(&mut kept, "OnFailure"));
    if other.exists() {
        let mut others = other.part("template");
        if masters > 0 && workers > 0 {
            keep_both_commands(&mut others, &mut template);
        }
        let own = roles::differences(&template.value, &others.value);
        if !own.is_empty() {
            template.note("", format!("replica 0 now has the {role}'s {} too", own.join(", ")));
        }
        roles::drop_for(others, &template.value, role);
        roles::drop_for(run_policy::restart_policy(&mut other, "OnFailure"), &restart_policy.value, role);
    }
    let mut spec = pod::convert(template, "pytorch", &Hosts { first, prefix: format!("{name}-worker-") })?;
    spec["replicas"] = masters.saturating_add(workers).into();
    spec["launcher"]["type"] = "PerPod".into();

    let mut elastic = source.part("elasticPolicy");
    let processes = source.number("nprocPerNode").or(elastic.number("nProcPerNode"));
    spec["launcher"]["processesPerReplica"] = processes.into();
    note_changed_counts(&mut source, processes, &spec);
    let mut policy = source.part("runPolicy");
    run_policy::drop_unused_limit(&mut policy, &restart_policy);
    if let Some(restarts) = elastic.number("maxRestarts") {
        policy.skip("backoffLimit", "elasticPolicy.maxRestarts is now the only limit on restarts");
        put(&mut policy.value, &["backoffLimit"], restarts.into());
    }
    run_policy::convert(policy, restart_policy, &mut spec);
    if elastic.exists() {
        // Kubeflow takes either bound for both.
        let (least, most) = (elastic.number("minReplicas"), elastic.number("maxReplicas"));
        let is_autoscaled = !elastic.value["metrics"].is_null();
        elastic::convert(&elastic, least.or(most).zip(most.or(least)), is_autoscaled, &mut spec);
    }
    // Kubeflow ends a job with its Master. With none, it ends an elastic job with any of its workers.
    if (masters > 0 || elastic.exists()) && (spec["replicas"] != 1 || !spec["elastic"].is_null()) {
        spec["successPolicy"] = "RankZero".into();
        if masters == 0 {
            elastic.note("", "the job now succeeds with its first worker, where any of them would do");
        }
    }
    elastic.skip("metrics", "the size follows the room in the cluster");
    for option in ["rdzvBackend", "rdzvHost", "rdzvPort", "rdzvId", "rdzvConf", "standalone"] {
        elastic.skip(option, "muster tells torchrun where its peers are");
    }
    Ok(spec)
}

/// Where the Master runs something else, as beside workers that only wait, a shell chooses by the replica.
fn keep_both_commands(master: &mut Part, worker: &mut Part) -> Option<()> {
    let (own, usual) = (main_container(master)?, main_container(worker)?);
    let (own_words, usual_words) = (words(own)?, words(usual)?);
    if own_words == usual_words {
        return None;
    }
    // The words stay out of the script, where the shell would parse whatever a `$(NAME)` in them stands for.
    let line = |first: usize, words: &[Value]| {
        String::from_iter((first..first + words.len()).map(|position| format!(" \"${{{position}}}\"")))
    };
    let (own_line, usual_line) = (line(1, &own_words), line(own_words.len() + 2, &usual_words));
    let script = format!("if [ \"$NODE_RANK\" = 0 ]; then\n  exec{own_line}\nfi\nexec{usual_line}\n");
    // The `;` shows a reader where the first command ends.
    let args = [own_words, vec![json!(";")], usual_words].concat();
    for container in [own, usual] {
        container["command"] = json!(["sh", "-c", script, "sh"]);
        container["args"] = json!(args);
    }
    master.note(
        "",
        "has a command of its own, so `sh` now runs that in replica 0, and the Worker's in the others",
    );
    Some(())
}

fn main_container(template: &mut Part) -> Option<&mut Value> {
    let containers = template.value.pointer_mut("/spec/containers")?.as_array_mut()?;
    let index = containers.iter().position(|container| container["name"] == "pytorch");
    containers.get_mut(index.unwrap_or(0))
}

/// There are none if the container runs its image's entry point.
fn words(container: &Value) -> Option<Vec<Value>> {
    container["command"].get(0)?;
    Some(items(&container["command"]).chain(items(&container["args"])).cloned().collect())
}

/// Where the program will see another number of processes than under Kubeflow.
fn note_changed_counts(source: &mut Part, processes: Option<u64>, spec: &Value) {
    let line = format!("{} {}", spec["command"], spec["args"]);
    let has_torchrun = line.contains("torchrun") || line.contains("torch.distributed.");
    // Kubeflow's default is `auto`, which torchrun takes for one process on each CPU if it sees no device.
    let is_auto = !source.take("nprocPerNode").is_null()
        || (processes.is_none()
            && has_torchrun
            && !line.contains("--nproc")
            && spec["accelerator"].is_null());
    if is_auto {
        source.note("nprocPerNode", "is left out: a pod now has one rank for each device, or one on the CPU");
    } else if processes > Some(1) && !has_torchrun {
        source.note("nprocPerNode", "$WORLD_SIZE now counts pods: $MUSTER_PROCESSES counts processes");
    }
}
