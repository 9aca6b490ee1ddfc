//! Edits to a job's spec that let it run on one machine.

use std::path::Path;

use serde_json::Value;

use crate::api::{AcceleratorType, LauncherType, TrainingJobSpec};
use crate::json::{items, put};
use crate::plan::Plan;

/// `--replicas`. Returns a note if more had to change.
pub fn resize(spec: &mut Value, replicas: u32) -> Option<String> {
    put(spec, &["replicas"], replicas.into());
    put(spec, &["elastic"], Value::Null);
    spec["accelerator"].get("topology")?;
    put(spec, &["accelerator"], Value::Null);
    if spec["launcher"].get("type").is_none() {
        put(spec, &["launcher", "type"], "PerPod".into());
    }
    Some("a TPU's topology fixes its replicas, so --replicas runs the job on the CPU".into())
}

/// A sentence on what only a cluster can give.
pub fn ignored(spec: &TrainingJobSpec, plan: &Plan) -> String {
    let folder = working_dir(spec);
    let borrowed = !spec.env_from.is_empty() || spec.env.iter().any(|variable| variable.value_from.is_some());
    let fields = [
        ("the image", true),
        ("volumes", !spec.volumes.is_empty()),
        ("volumeClaimTemplates", !spec.volume_claim_templates.is_empty()),
        ("the request for devices", plan.devices.family != AcceleratorType::CPU),
        ("rankTable", plan.work.share.is_some()),
        ("resources", spec.resources.is_some()),
        ("workingDir", spec.working_dir.is_some() && folder.is_none()),
        ("code", spec.code.is_some()),
        ("valueFrom and envFrom", borrowed),
        ("logs.folder", plan.logs.folder.is_some()),
        ("podTemplate", spec.pod_template.is_some()),
        ("spares", plan.elastic.spares > 0),
        ("suspend", spec.suspend == Some(true)),
    ];
    let ignored: Vec<_> = fields.into_iter().filter(|(_, set)| *set).map(|(name, _)| name).collect();
    let (ignored, folder) = (ignored.join(", "), folder.unwrap_or("this folder"));
    format!("ignoring {ignored}; the command runs in {folder}, with this shell's variables")
}

/// This folder stands for the job's code, so a relative `workingDir` is within it.
pub fn working_dir(spec: &TrainingJobSpec) -> Option<&str> {
    spec.working_dir.as_deref().filter(|folder| Path::new(folder).is_relative() && Path::new(folder).is_dir())
}

/// Gives the job a port of its own, and drops what no agent could do here.
pub fn localise(spec: &mut Value, plan: &Plan, port: u16) {
    // A command that spells the port out would not follow a change.
    let old = plan.container.port.to_string();
    let mut words = items(&spec["command"]).chain(items(&spec["args"])).filter_map(Value::as_str);
    if !words.any(|word| word.contains(&old)) {
        put(spec, &["launcher", "port"], port.into());
        if let Some(env) = spec.get_mut("env").and_then(Value::as_array_mut) {
            env.retain(|variable| variable["name"] != "MASTER_PORT");
        }
    }
    if plan.work.share.is_some() {
        put(spec, &["accelerator", "rankTable"], Value::Null);
    }
    put(spec, &["code"], Value::Null);
    // With no CPUs named, the number of threads follows this machine. Devices stay, since they may give the ranks.
    for list in ["/resources/limits", "/resources/requests"] {
        if let Some(amounts) = spec.pointer_mut(list).and_then(Value::as_object_mut) {
            amounts.remove("cpu");
        }
    }
    if plan.logs.folder.is_some() {
        put(spec, &["logs", "folder"], Value::Null);
    }
    // A mount would keep muster from writing its own files at that path.
    if plan.launcher != LauncherType::SageMaker {
        put(spec, &["volumeMounts"], Value::Null);
    }
}
