//! The next thing to try.

use crate::api::Phase;
use crate::cli::job::View;
use crate::lifecycle::{Pod, Trainer};

const COMPARE_WITH_NODES: &str =
    "Compare spec.accelerator, spec.resources and any selector with `kubectl describe nodes`.";

pub fn next(view: &View) -> String {
    let job = format!("{} -n {}", view.name, view.namespace);
    let last_failure = view.status().failures.last().map(|failure| &*failure.reason);
    match view.phase() {
        None => "If this lasts, check the operator: `kubectl get pods -A -l app.kubernetes.io/name=muster`."
            .into(),
        Some(Phase::Queued) => {
            format!("`kubectl describe workloads -n {}` shows what the queue lacks.", view.namespace)
        }
        Some(Phase::Suspended) => format!("`muster resume {job}` starts it again."),
        Some(Phase::Succeeded) => {
            format!("`muster logs {job}` shows its output, and `muster restart {job}` runs it again.")
        }
        Some(Phase::Failed) => after_failure(view.failed_for().or(last_failure).unwrap_or_default(), &job),
        Some(Phase::Running) => format!("`muster logs -f {job}` follows its output."),
        Some(phase) => {
            match (view.gang().into_iter().find_map(|pod| unstick(pod, &view.namespace)), last_failure) {
                (Some(advice), _) => advice,
                (None, Some(reason)) if phase == Phase::Restarting => after_failure(reason, &job),
                _ => format!("`muster logs -f {job}` waits for its output."),
            }
        }
    }
}

fn unstick(pod: &Pod, namespace: &str) -> Option<String> {
    let Trainer::Waiting(Some(why)) = &pod.trainer else { return None };
    Some(if pod.node.is_none() {
        COMPARE_WITH_NODES.into()
    } else if why.contains("Image") {
        "Check the image's name, and spec.podTemplate.spec.imagePullSecrets.".into()
    } else {
        format!("`kubectl describe pod {} -n {namespace}` shows what it lacks.", pod.name)
    })
}

fn after_failure(reason: &str, job: &str) -> String {
    let again = format!("`muster restart {job}`");
    match reason {
        "InvalidSpec" => {
            "Correct the manifest and apply it again. `muster validate -f FILE` lists its problems.".into()
        }
        "DeadlineExceeded" => format!("Raise spec.activeDeadlineSeconds, then {again}."),
        "OutOfMemory" => {
            "Raise spec.resources.limits.memory, or use a smaller batch or fewer data workers.".into()
        }
        "Hang" => format!(
            "`muster logs --tail 20 {job}` shows where each rank stopped. If it was only quiet, raise hangTimeoutSeconds."
        ),
        "Unrunnable" => "Check that spec.command is in the image, and suits spec.launcher.type.".into(),
        "StartTimeout" => {
            "Mend what held the pods up, or raise startTimeoutSeconds if the image is slow to pull.".into()
        }
        "Unschedulable" => COMPARE_WITH_NODES.into(),
        "StorageExceeded" => "Write to a volume, or raise the limit on ephemeral-storage.".into(),
        "Evicted" => {
            "If the node was short of memory or disk, request what the job uses in spec.resources.".into()
        }
        "Refused" | "ReplicaLost" | "NodeLost" | "NodeShutdown" => {
            "Check that replica's node with `kubectl describe node`.".into()
        }
        "Deleted" | "Preempted" | "QueueEvicted" | "Stopped" => {
            "The job was stopped from outside. If that happens often, give it a higher priority.".into()
        }
        _ => format!("`muster logs --failed {job}` shows the output of the rank that broke first."),
    }
}
