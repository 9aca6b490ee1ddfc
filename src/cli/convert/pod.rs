//! A pod template as the fields of a TrainingJob's spec.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::devices;
use super::hosts::Hosts;
use super::part::Part;
use crate::api::{MAIN_CONTAINER, RESERVED_VARIABLES};
use crate::json::{items, put, without_nulls};

/// `main` is the name that the former operator expects of the container that trains.
pub fn convert(mut template: Part, main: &str, hosts: &Hosts) -> Result<Value> {
    let (mut metadata, mut pod) = (template.part("metadata"), template.part("spec"));
    let mut containers = pod.list("containers");
    ensure!(!containers.is_empty(), "a pod template has no containers");
    let mut init_containers = pod.list("initContainers");
    containers.iter_mut().chain(&mut init_containers).for_each(|container| hosts.rename(container));
    let index = containers.iter().position(|container| container.value["name"] == main);
    if index.is_none() && containers.len() > 1 {
        pod.note("containers", "the first is taken for the one that trains, and the others for sidecars");
    }
    let mut trainer = containers.remove(index.unwrap_or(0));

    let mut spec = json!({"env": environment(&mut trainer), "volumes": pod.take("volumes")});
    for field in ["image", "command", "args", "envFrom", "workingDir", "volumeMounts"] {
        spec[field] = trainer.take(field);
    }
    (spec["accelerator"], spec["resources"]) = devices::split(trainer.part("resources"), &mut pod);
    if spec["command"].is_null() {
        trainer.note(
            "",
            "has no command, so the job runs without the agent: name the image's entry point in \
            spec.command, for restarts in place and progress",
        );
    } else {
        trainer.skip("startupProbe", "the agent reports through its own");
        trainer.skip("terminationMessagePath", "the agent reports through its own");
    }
    let (master_ports, ports): (Vec<_>, Vec<_>) =
        trainer.list("ports").into_iter().partition(|port| port.value["name"] == "pytorchjob-port");
    let number =
        |mut port: Part| ["containerPort", "name", "protocol"].map(|field| port.take(field))[0].clone();
    spec["launcher"] = json!({"port": master_ports.into_iter().map(number).next()});
    let ports = Vec::from_iter(ports.into_iter().map(Part::rest));

    trainer.take("name");
    let mut trainer = trainer.rest();
    put(&mut trainer, &["ports"], if ports.is_empty() { Value::Null } else { ports.into() });
    let has_settings = without_nulls(&trainer) != json!({});
    trainer["name"] = MAIN_CONTAINER.into();
    let containers =
        has_settings.then_some(trainer).into_iter().chain(containers.into_iter().map(Part::rest));

    pod.skip("hostname", "muster names each replica itself");
    pod.skip("subdomain", "muster names each replica itself");
    pod.skip("activeDeadlineSeconds", "spec.activeDeadlineSeconds limits the whole job");
    if pod.take("restartPolicy").as_str().is_some_and(|policy| policy != "Never") {
        pod.note("restartPolicy", "is left out: the ranks restart together, as spec.failurePolicy allows");
    }
    let mut pod = pod.rest();
    put(&mut pod, &["containers"], containers.collect());
    if !init_containers.is_empty() {
        put(&mut pod, &["initContainers"], init_containers.into_iter().map(Part::rest).collect());
    }
    let metadata = json!({"labels": metadata.take("labels"), "annotations": metadata.take("annotations")});
    spec["podTemplate"] = json!({"metadata": metadata, "spec": pod});
    Ok(spec)
}

fn environment(container: &mut Part) -> Value {
    let (mut kept, mut later) = (Vec::new(), HashSet::new());
    for mut variable in container.list("env").into_iter().rev() {
        let name = variable.value["name"].as_str().unwrap_or_default().to_owned();
        let source = variable.value["valueFrom"]["fieldRef"]["fieldPath"].as_str().unwrap_or_default();
        if RESERVED_VARIABLES.contains(&&*name) {
            variable.discard(&format!("muster sets {name} itself"));
        } else if !later.insert(name) {
            variable.discard("a later item has the same name");
        } else if source.ends_with("/job-completion-index']") {
            variable.note("valueFrom", "is now $(NODE_RANK), the pod's index in the whole job");
            variable.take("valueFrom");
            variable.value["value"] = "$(NODE_RANK)".into();
            kept.push(variable.rest());
        } else {
            kept.push(variable.rest());
        }
    }
    kept.into_iter().rev().collect()
}

/// A JobSet can make a claim, and give it to its pods as a volume that their template does not list.
pub fn refuse_claimed_volumes(job_set: &Part, spec: &Value) -> Result<()> {
    let names = |list| HashSet::<_>::from_iter(items(list).map(|item| &item["name"]));
    let (mounted, listed) = (names(&spec["volumeMounts"]), names(&spec["volumes"]));
    let claims = items(&job_set.value["volumeClaimPolicies"]).flat_map(|policy| items(&policy["templates"]));
    for name in claims.map(|claim| &claim["metadata"]["name"]) {
        ensure!(
            listed.contains(name) || !mounted.contains(name),
            "JobSet's volumeClaimPolicies makes the volume {name}, which muster cannot: create that claim, put in \
             it what any initializer did, and add it to the pods' volumes"
        );
    }
    Ok(())
}

/// Gives each container the variable that an Indexed Job sets, which a script in the image may read.
pub fn keep_completion_index(spec: &mut Value) {
    const NAME: &str = "JOB_COMPLETION_INDEX";
    let give = |container: &mut Value| {
        if container.get("image").is_some()
            && items(&container["env"]).all(|variable| variable["name"] != NAME)
        {
            let variable = json!({"name": NAME, "value": "$(NODE_RANK)"});
            container["env"] = [variable].into_iter().chain(items(&container["env"]).cloned()).collect();
        }
    };
    give(spec);
    for list in ["/podTemplate/spec/containers", "/podTemplate/spec/initContainers"] {
        spec.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten().for_each(give);
    }
}
