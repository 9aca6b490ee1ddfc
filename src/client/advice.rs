//! The next thing to try.

use super::pod::{Obstacle, PodView};
use crate::api::{ConcernType, Phase, TrainingJobStatus};
use crate::lifecycle::{self, Reason};

const CHECK_IMAGE: &str = "Check the image's name, and spec.podTemplate.spec.imagePullSecrets.";
const COMPARE_WITH_NODES: &str =
    "Compare spec.accelerator, spec.resources and any selector with `kubectl describe nodes`.";

/// What the advice depends on.
pub struct Situation<'a> {
    pub name: &'a str,
    pub namespace: &'a str,
    pub phase: Option<Phase>,
    pub status: &'a TrainingJobStatus,
    pub replicas: &'a [PodView],
}

impl Situation<'_> {
    pub fn next(&self) -> String {
        let Self { name, namespace, status, replicas, .. } = *self;
        let job = format!("{name} -n {namespace}");
        let last_failure =
            status.failures.last().map(|failure| failure.reason.parse().unwrap_or(Reason::Error));
        match self.phase {
            None => {
                "If this lasts, check the operator: `kubectl get pods -A -l app.kubernetes.io/name=muster`."
                    .into()
            }
            Some(Phase::Queued) => {
                format!("`kubectl describe workloads -n {namespace}` shows what the queue lacks.")
            }
            Some(Phase::Suspended) => format!("`muster resume {job}` starts it again."),
            Some(Phase::Succeeded) => {
                format!("`muster logs {job}` shows its output, and `muster restart {job}` runs it again.")
            }
            Some(Phase::Failed) => {
                after_failure(lifecycle::failure(status).or(last_failure).unwrap_or(Reason::Error), &job)
            }
            Some(_) if replicas.iter().any(|pod| pod.failing_sidecar.is_some()) => {
                format!("`muster logs --failed {job}` shows the sidecar's output.")
            }
            Some(Phase::Running)
                if status
                    .concerns
                    .iter()
                    .any(|it| it.is(ConcernType::NoProgress) || it.is(ConcernType::Hung)) =>
            {
                format!("`muster stacks {job}` shows where each rank is.")
            }
            Some(Phase::Running) => format!("`muster logs -f {job}` follows its output."),
            Some(phase) => {
                let waiting = replicas.iter().find_map(|pod| for_waiting_pod(pod, namespace));
                match (waiting, last_failure) {
                    (Some(advice), _) => advice,
                    (None, Some(reason)) if phase == Phase::Restarting => after_failure(reason, &job),
                    _ => format!("`muster logs -f {job}` waits for its output."),
                }
            }
        }
    }
}

fn for_waiting_pod(pod: &PodView, namespace: &str) -> Option<String> {
    Some(match pod.obstacle? {
        Obstacle::VolumeClaim => {
            format!("Compare the claims in spec.volumes with `kubectl get pvc -n {namespace}`.")
        }
        Obstacle::NoNode => COMPARE_WITH_NODES.into(),
        Obstacle::Image => CHECK_IMAGE.into(),
        Obstacle::Other => format!("`kubectl describe pod {} -n {namespace}` shows what it lacks.", pod.name),
    })
}

fn after_failure(reason: Reason, job: &str) -> String {
    let again = format!("`muster restart {job}`");
    match reason {
        Reason::InvalidSpec => {
            "Correct the manifest and apply it again. `muster validate -f FILE` lists its problems.".into()
        }
        Reason::CodeMissing => "Run `muster submit` again, and let it finish its upload.".into(),
        Reason::DeadlineExceeded => format!("Raise spec.activeDeadlineSeconds, then {again}."),
        Reason::OutOfMemory => {
            "Raise spec.resources.limits.memory, or use a smaller batch or fewer data workers.".into()
        }
        Reason::Hang => format!(
            "`muster logs --tail 20 {job}` shows where each rank stopped. If it was only slow, raise the timeout."
        ),
        Reason::Unrunnable => "Check that spec.command is in the image, and suits spec.launcher.type.".into(),
        Reason::StartTimeout => {
            "Mend what held the pods up, or raise startTimeoutSeconds if the image is slow to pull.".into()
        }
        Reason::NoProgress | Reason::Idle | Reason::Diverged | Reason::StartedOver | Reason::Disconnected => {
            format!(
                "A rule in spec.failurePolicy stopped it. `muster logs --tail 20 {job}` shows what it did last."
            )
        }
        Reason::ImageMissing => CHECK_IMAGE.into(),
        Reason::Unschedulable => COMPARE_WITH_NODES.into(),
        Reason::WrongArchitecture => {
            "Ask the cluster's admin to install muster from an image that has this node's architecture."
                .into()
        }
        Reason::StorageExceeded => "Write to a volume, or raise the limit on ephemeral-storage.".into(),
        Reason::Evicted => {
            "If the node was short of memory or disk, request what the job uses in spec.resources.".into()
        }
        Reason::Refused | Reason::ReplicaLost | Reason::NodeLost | Reason::NodeShutdown => {
            "Check that replica's node with `kubectl describe node`.".into()
        }
        Reason::NodeLeaving => {
            "The cloud or an autoscaler took a node back. A spare or an elastic size shortens the wait."
                .into()
        }
        Reason::Deleted | Reason::Stopped => {
            "A pod was stopped from outside. If you did not do that, see its Events and its probes.".into()
        }
        Reason::Preempted | Reason::QueueEvicted => {
            "The job was stopped from outside. If that happens often, give it a higher priority.".into()
        }
        Reason::Setup => format!("`muster logs --failed {job}` shows all that the replica wrote."),
        Reason::Error | Reason::Signal => {
            format!("`muster logs --failed {job}` shows the output of the rank that broke first.")
        }
    }
}
