//! What Kubeflow's PyTorchJob and MPIJob share: `runPolicy`, and each role's `restartPolicy`.

use serde_json::{Value, json};

use super::part::Part;
use crate::json::put;

/// A role's `restartPolicy`, with its controller's default.
pub fn restart_policy(role: &mut Part, default: &str) -> Part {
    let mut policy = role.part("restartPolicy");
    if !policy.exists() {
        policy.value = default.into();
    }
    policy
}

/// The Training Operator fails a job with its first failed pod under `Never`, whatever the limit is.
pub fn drop_unused_limit(policy: &mut Part, restart_policy: &Part) {
    if restart_policy.value == "Never" {
        policy.skip("backoffLimit", "Kubeflow restarts no pod whose restartPolicy is Never");
    }
}

/// `restart_policy` is that of the role whose failure fails the job.
pub fn convert(mut policy: Part, restart_policy: Part, spec: &mut Value) {
    for field in ["suspend", "activeDeadlineSeconds", "ttlSecondsAfterFinished"] {
        spec[field] = policy.take(field);
    }
    let limit = policy.number("backoffLimit");
    spec["failurePolicy"] = json!({"maxRestarts": limit});
    match restart_policy.value.as_str() {
        Some("Never") if limit.is_none() => spec["failurePolicy"]["maxRestarts"] = 0.into(),
        Some("ExitCode") => restart_policy.note(
            "",
            "every exit code now restarts the job: list those that should not in spec.failurePolicy.fatalExitCodes",
        ),
        Some(_) if limit.is_none() => {
            restart_policy.note("", "the job now restarts at most 3 times: see spec.failurePolicy.maxRestarts");
        }
        _ => {}
    }
    restart_policy.rest();
    // Under its other values too, the pods that have ended stay and none keeps running.
    if policy.take("cleanPodPolicy") == "All" {
        spec["podTTLSecondsAfterFinished"] = 0.into();
    }

    let mut scheduling = policy.part("schedulingPolicy");
    let class = scheduling.take("priorityClass");
    if !class.is_null() {
        put(spec, &["podTemplate", "spec", "priorityClassName"], class);
    }
    let queue = scheduling.take("queue");
    if !queue.is_null() {
        scheduling.note("queue", "is taken for one of Volcano's: see spec.scheduling");
        spec["scheduling"] = json!({"gang": "Volcano", "queue": queue});
    }
    scheduling
        .skip("minAvailable", "a gang is all of the replicas; spec.scheduling.gang chooses its scheduler");
    scheduling.skip("minResources", "muster adds up the replicas' requests");
}
