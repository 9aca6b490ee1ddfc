//! Kubeflow Trainer's TrainJob, which is laid over the runtime that it names.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::hosts::Hosts;
use super::mpi_job::driver_in_worker;
use super::part::Part;
use super::{elastic, pod};
use crate::api::LauncherType;
use crate::json::{items, merge};
use crate::quantity::amount;

/// The name of the replicated job that trains, and of its container.
const NODE: &str = "node";

pub fn convert(mut source: Part, name: &str, documents: &[Value]) -> Result<Value> {
    refuse_torchtune(&source.value)?;
    let runtime_name = source.value["runtimeRef"]["name"].as_str().unwrap_or_default().to_owned();
    let mut runtime = find_runtime(&mut source, documents)?;
    let (mut policy, mut trainer) = (runtime.part("mlPolicy"), source.part("trainer"));
    let (mut torch, mut mpi) = (policy.part("torch"), policy.part("mpi"));
    let mut outer = runtime.part("template");
    let mut job_set = outer.part("spec");
    let (node, launcher) = templates(&mut job_set);

    ensure!(node.is_some() || !runtime.exists(), "its runtime has no replicated job named {NODE}");

    let mut template = match (node, launcher) {
        (Some(node), Some(mut launcher)) => {
            // Under MPI, the job's own command is the launcher's.
            for field in ["command", "args"] {
                set_in_container(&mut launcher.value, json!({field: trainer.take(field)}));
            }
            driver_in_worker(launcher, node)?
        }
        (Some(node), None) => node,
        (None, _) => trainer.part(""),
    };
    let container = json!({
        "image": trainer.take("image"),
        "command": trainer.take("command"),
        "args": trainer.take("args"),
        "env": trainer.take("env"),
        "resources": trainer.take("resourcesPerNode"),
    });
    set_in_container(&mut template.value, container);
    for patch in patches(&mut source) {
        merge(&mut template.value, &patch);
    }
    merge(
        &mut template.value,
        &json!({"metadata": {"labels": source.take("labels"), "annotations": source.take("annotations")}}),
    );

    let resources = main_container(&template.value).map_or(Value::Null, |main| main["resources"].clone());
    let prefix = format!("{name}-{NODE}-");
    let mut spec = pod::convert(template, NODE, &Hosts { first: format!("{prefix}0-0"), prefix })?;
    pod::refuse_claimed_volumes(&job_set, &spec)?;
    // Either way, `numNodes` counts the pods that train.
    let launcher_trains = mpi.take("runLauncherAsNode") == true;
    let (own_nodes, usual_nodes) = (trainer.number("numNodes"), policy.number("numNodes"));
    spec["replicas"] = own_nodes.or(usual_nodes).unwrap_or(1).into();
    if launcher_trains && spec["replicas"] == 1 {
        mpi.note("runLauncherAsNode", "the job now has one pod, where Kubeflow added a node to the launcher");
    }
    let mut elastic = torch.part("elasticPolicy");
    if let Some(bounds) = elastic.number("minNodes").zip(elastic.number("maxNodes")) {
        // Kubeflow Trainer has no autoscaler.
        elastic::convert(&elastic, Some(bounds), false, &mut spec);
    }
    let has_devices = !spec["accelerator"].is_null();
    spec["launcher"]["processesPerReplica"] =
        processes_per_node([&mut trainer, &mut torch, &mut mpi], &resources, has_devices).into();
    let calls_mpirun = spec["command"][0]
        .as_str()
        .is_some_and(|program| program.contains("mpirun") || program.contains("mpiexec"));
    spec["launcher"]["type"] = json!(match policy.take("jax") {
        _ if mpi.exists() || calls_mpirun => LauncherType::Driver,
        Value::Null if runtime.exists() || !runtime_name.starts_with("jax") => LauncherType::PerPod,
        _ => LauncherType::JAX,
    });
    policy.skip(
        "xgboost",
        "set DMLC_TRACKER_URI to $(MASTER_ADDR), and XGBoost's other variables, in spec.env",
    );
    policy.skip("flux", "muster starts no Flux, so the command now runs once in each pod");
    mpi.skip("sshAuthMountPath", "muster needs no sshd and no keys");
    mpi.skip("mpiImplementation", "muster sets the variables of every MPI");
    job_set.skip("network", "muster makes its own Service");
    job_set.skip("successPolicy", "the job succeeds when every rank has exited 0");
    let restarts = job_set.part("failurePolicy").number("maxRestarts");
    spec["failurePolicy"] = json!({"maxRestarts": restarts.max(elastic.number("maxRestarts"))});
    for field in ["suspend", "activeDeadlineSeconds", "ttlSecondsAfterFinished"] {
        spec[field] = source.take(field);
    }
    source.skip("initializer", "fetch the dataset and the model in spec.setup, or in an init container");
    Ok(spec)
}

/// The manifests hold only part of what such a job runs.
fn refuse_torchtune(source: &Value) -> Result<()> {
    let command = &source["trainer"]["command"];
    let is_stock = source["runtimeRef"]["name"].as_str().is_some_and(|name| name.starts_with("torchtune-"));
    ensure!(
        *command != json!(["tune", "run"]) && !(is_stock && command.is_null()),
        "Kubeflow itself chooses torchtune's recipe and config, and its initializers download the model and the \
         dataset: write a TrainingJob with the whole `tune run` command, and `tune download` in spec.setup"
    );
    Ok(())
}

/// As Kubeflow counts them. With none, there is one for each device.
fn processes_per_node(
    [trainer, torch, mpi]: [&mut Part; 3],
    resources: &Value,
    has_devices: bool,
) -> Option<u64> {
    let requested = |is_wanted: fn(&str) -> bool| {
        let amounts =
            ["requests", "limits"].into_iter().filter_map(|list| resources[list].as_object()).flatten();
        let mut counts = amounts.filter(|(name, _)| is_wanted(name)).filter_map(|(_, value)| {
            value.as_f64().or_else(|| amount(value.as_str()?)).map(|count| count.ceil() as u64)
        });
        counts.find(|count| *count > 0).filter(|count| *count > 1)
    };
    let [own, for_torch, for_mpi] = [&mut *trainer, torch, mpi].map(|part| part.number("numProcPerNode"));
    let mut count = own.or(for_torch).or(for_mpi);
    if mpi.exists() && own.is_none() && for_mpi.is_none_or(|count| count == 1) {
        count = requested(|name| name.to_lowercase().contains("gpu")).or(Some(1));
    } else if torch.exists() && count.is_none() && !has_devices {
        count = requested(|name| name == "cpu");
    }
    for part in [trainer, torch] {
        match count {
            Some(count) => part.skip("numProcPerNode", &format!("a pod now has {count} ranks")),
            None => part.skip("numProcPerNode", "a pod now has one rank for each device, or one on the CPU"),
        }
    }
    count
}

/// The spec of the runtime, as a part named after the reference to it. It is absent if no file has it.
fn find_runtime(source: &mut Part, documents: &[Value]) -> Result<Part> {
    let mut reference = source.part("runtimeRef");
    let [name, kind, _] = ["name", "kind", "apiGroup"].map(|field| reference.take(field));
    let name = name.as_str().context("spec.runtimeRef.name is missing")?;
    let kind = kind.as_str().unwrap_or("ClusterTrainingRuntime");
    let found =
        documents.iter().find(|document| document["kind"] == kind && document["metadata"]["name"] == name);
    let mut runtime = source.part("runtimeRef");
    let fix = format!("give it with a second -f, from `kubectl get {} {name} -o yaml`", kind.to_lowercase());
    match found {
        Some(found) => runtime.value = found["spec"].clone(),
        None => {
            let is_given = |field: &str| !source.value["trainer"][field].is_null();
            ensure!(
                is_given("image") && is_given("command"),
                "the image or the command is in the runtime: {fix}"
            );
            runtime.note(
                "",
                format!("the runtime's settings are left out, and spec.launcher is a guess: {fix}"),
            );
        }
    }
    Ok(runtime)
}

/// The pod templates of the runtime's nodes, and of its MPI launcher.
fn templates(job_set: &mut Part) -> (Option<Part>, Option<Part>) {
    let (mut node, mut launcher) = (None, None);
    for mut role in job_set.list("replicatedJobs") {
        let slot = match role.take("name").as_str().unwrap_or_default() {
            NODE => &mut node,
            "launcher" => &mut launcher,
            other => {
                role.discard(&format!(
                    "a TrainingJob has one kind of pod. Do what {other} did in spec.setup"
                ));
                continue;
            }
        };
        role.number("replicas");
        let mut job = role.part("template");
        // Its one label tells Kubeflow which job this is.
        let mut metadata = job.part("metadata");
        metadata.part("labels").take("trainer.kubeflow.org/trainjob-ancestor-step");
        *slot = Some(job.part("spec").part("template"));
    }
    (node, launcher)
}

/// The container that trains.
fn main_container(template: &Value) -> Option<&Value> {
    let containers = &template["spec"]["containers"];
    items(containers).find(|container| container["name"] == NODE).or(containers.get(0))
}

/// Lays fields over that container.
fn set_in_container(template: &mut Value, mut fields: Value) {
    fields["name"] = main_container(template).map_or(NODE.into(), |main| main["name"].clone());
    merge(template, &json!({"spec": {"containers": [fields]}}));
}

/// The job's changes to the nodes' pod template, in the three forms that Kubeflow's releases have had.
fn patches(source: &mut Part) -> Vec<Value> {
    const OTHER_POD: &str = "it is not for the pods that train";
    let mut patches = Vec::new();
    for (field, is_whole_template) in [("podSpecOverrides", false), ("podTemplateOverrides", true)] {
        for mut given in source.list(field) {
            let targets = Vec::from_iter(given.list("targetJobs").iter_mut().map(|job| job.take("name")));
            if targets.iter().any(|name| name == NODE) {
                patches.push(if is_whole_template { given.rest() } else { json!({"spec": given.rest()}) });
            } else {
                given.discard(OTHER_POD);
            }
        }
    }
    for mut given in source.list("runtimePatches") {
        given.take("manager");
        given.take("time");
        for mut role in given.part("trainingRuntimeSpec").part("template").part("spec").list("replicatedJobs")
        {
            if role.take("name") == NODE {
                patches.push(role.part("template").part("spec").take("template"));
            } else {
                role.discard(OTHER_POD);
            }
        }
    }
    patches
}
