//! The init container that copies the agent into a pod.

use serde_json::{Map, Value, json};

use crate::plan::{INSTALLER, Plan};
use crate::quantity::json_amount;

pub fn installer(plan: &Plan) -> Value {
    let template: Value = plan.pod.template.parse();
    let mut installer = json!({
        "name": INSTALLER,
        "image": plan.pod.agent_image.image,
        "imagePullPolicy": plan.pod.agent_image.pull_policy,
        "command": ["/muster-agent", "install", "/to/muster-agent"],
        "resources": resources(&template["spec"]["containers"][0]["resources"]),
        "volumeMounts": [{"name": "muster", "mountPath": "/to"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": true,
            "runAsNonRoot": !plan.pod.runs_as_root,
        },
    });
    // A seccomp profile can double this container's start time, so it gets one only if the trainer has its own.
    if plan.pod.own_seccomp {
        installer["securityContext"]["seccompProfile"] = json!({"type": "RuntimeDefault"});
    }
    installer
}

/// What the trainer asks for. That keeps the pod's QoS class and costs no quota, since the two never run together.
fn resources(trainer: &Value) -> Value {
    let millicpus = |list: &str| Some((json_amount(&trainer[list]["cpu"])? * 1000.0).ceil() as u64);
    // Under `cpuManagerPolicy: static`, a Guaranteed container with whole CPUs is given cores of its own. The trainer
    // would then be tied to their NUMA node, which was chosen without regard to its devices.
    let exclusive = millicpus("limits").filter(|&limit| {
        limit > 0 && limit.is_multiple_of(1000) && millicpus("requests").unwrap_or(limit) == limit
    });
    let mut resources = json!({});
    for list in ["limits", "requests"] {
        let Some(given) = trainer[list].as_object() else { continue };
        let kept =
            ["cpu", "memory", "ephemeral-storage"].into_iter().filter_map(|name| given.get_key_value(name));
        let mut kept: Map<_, _> = kept.map(|(name, quantity)| (name.clone(), quantity.clone())).collect();
        if let (Some(whole), Some(cpu)) = (exclusive, kept.get_mut("cpu")) {
            *cpu = json!(format!("{}m", whole - 1));
        }
        resources[list] = kept.into();
    }
    resources
}
