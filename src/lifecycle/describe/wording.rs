//! The sentences in a job's status.

use std::sync::Arc;

use crate::api::{ConcernType, FailureRecord, Suspect, TrainingJobStatus};
use crate::lifecycle::{
    Holdup, MAX_NOTE, Mismatch, Pod, Reason, Remedy, Replica, SidecarExit, tail, telling_line, with_reason,
};
use crate::plan::Plan;
use crate::protocol::{Awaited, Charge, Policy, RestartWait};

pub const STARTING: &str = "Waiting for the pods to start";
pub const STUCK_AT_EXIT: &str =
    "Rank 0 exited 0, and muster ended the other ranks, which had finished but could not exit";
pub const EARLIER_PODS: &str = "Waiting for earlier pods of this name to stop";

pub fn mismatch(why: Mismatch) -> String {
    match why {
        Mismatch::AgentsStoppedWaiting => {
            "Making all new pods, since the agents have stopped waiting for a replacement"
        }
        Mismatch::AgentsMissedResize => {
            "Making all new pods, since the agents had given up before they heard of the new size"
        }
        Mismatch::MorePodsLost => "Making all new pods, since more have been lost",
        Mismatch::PodWouldDiffer => "Making all new pods, since a new one would differ from the others",
        Mismatch::ImageMoved => "Making all new pods, since the image's tag has moved",
        Mismatch::SecretDeleted => "Making new pods, since the job's Secret was deleted",
        Mismatch::AgentImageChanged => "Making new pods, since the agent's image has changed",
        Mismatch::Size(size) => return format!("Making all new pods, to resize to {}", replicas(size)),
    }
    .into()
}

pub fn running(status: &TrainingJobStatus) -> String {
    match status.failures.last() {
        Some(failure) => format!("Running again{} after {}", avoiding(status), summary(failure)),
        None => "All ranks are running".into(),
    }
}

pub fn restarting_in_place(RestartWait { replica, awaited, port }: RestartWait, gang: &[Replica]) -> String {
    let what = match awaited {
        Awaited::Ranks => "the ranks to save and exit".into(),
        Awaited::Device => format!("another process in replica {replica} to close its device"),
        Awaited::Sidecar => format!("a sidecar of replica {replica} to listen on port {port} again"),
    };
    let cause = sidecar_down(gang).map(|down| format!(": {down}")).unwrap_or_default();
    format!("Restarting in place, and waiting for {what}{cause}")
}

pub fn succeeded(plan: Option<&Plan>) -> &'static str {
    if plan.is_some_and(|plan| plan.work.ends_with_rank_zero) {
        "Rank 0 exited 0"
    } else {
        "Every rank exited 0"
    }
}

pub fn restarting(failure: &FailureRecord, status: &TrainingJobStatus) -> String {
    format!("{}{} after {}", action(failure), avoiding(status), summary(failure))
}

pub fn replicas(count: u32) -> String {
    format!("{count} replica{}", if count == 1 { "" } else { "s" })
}

pub fn resizing(size: u32) -> String {
    format!("Resizing to {}", replicas(size))
}

pub fn sidecar_exited(exit: &SidecarExit) -> String {
    with_reason(format!("has exited with code {}", exit.code), &exit.last_lines)
}

pub fn held_up(failure: &FailureRecord, holdup: &Holdup) -> String {
    format!("{} after {}: {}", action(failure), headline(failure), holdup.why)
}

fn action(failure: &FailureRecord) -> String {
    match failure.culprit().0 {
        _ if failure.remedy == Remedy::Spare.name() => "Using a spare".into(),
        _ if failure.remedy == Remedy::Shrink.name() => "Shrinking".into(),
        _ if failure.remedy != Remedy::ReplacePod.name() => "Restarting".into(),
        Some(pod) => format!("Replacing pod {pod}"),
        None => "Replacing a pod".into(),
    }
}

fn avoiding(status: &TrainingJobStatus) -> String {
    if status.avoided_nodes.is_empty() {
        String::new()
    } else {
        format!(", avoiding {},", avoided_nodes(status))
    }
}

pub fn avoided_nodes(status: &TrainingJobStatus) -> String {
    match &status.avoided_nodes[..] {
        [earlier @ .., last] if earlier.len() > 2 => format!("{last} and {} more nodes", earlier.len()),
        nodes => nodes.join(" and "),
    }
}

pub fn failed(failure: &FailureRecord, charge: Charge, policy: &Policy) -> String {
    let max_restarts = policy.max_restarts;
    match charge {
        Charge::Fatal if matches!(failure.reason.parse(), Ok(Reason::Unrunnable | Reason::ImageMissing)) => {
            summary(failure)
        }
        Charge::Fatal if failure.exit_code.is_some_and(|code| policy.fatal_exit_codes.contains(&code)) => {
            format!("Fatal exit code: {}", summary(failure))
        }
        Charge::Fatal if failure.concern == Some(ConcernType::ProgramError.to_string()) => {
            format!("A restart would only repeat the error: {}", summary(failure))
        }
        Charge::Fatal => format!("Failed by a rule: {}", summary(failure)),
        _ => format!("No restart left (maxRestarts is {max_restarts}): {}", summary(failure)),
    }
}

/// Who broke and how, then the line most likely to say why.
pub fn summary(failure: &FailureRecord) -> String {
    match stuck_rank(failure).as_deref().or(failure.error.as_deref()).or(telling_line(&failure.message)) {
        Some(why) => format!("{}: {why}", headline(failure)),
        None => headline(failure),
    }
}

/// The suspect, if it explains the failure.
fn stuck_rank(failure: &FailureRecord) -> Option<String> {
    let is_hang = failure.reason.parse() == Ok(Reason::Hang);
    failure.suspect.as_ref().filter(|suspect| suspect.blamed || is_hang).map(suspicion)
}

/// Such as `the suspect is rank 2 on node-b, in load (data.py:31)`.
pub fn suspicion(Suspect { rank, replica, node, location, .. }: &Suspect) -> String {
    let who = rank.map_or(format!("in replica {replica}"), |rank| format!("rank {rank}"));
    let node = node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    format!("the suspect is {who}{node}{}{location}", if location.is_empty() { "" } else { ", " })
}

/// Who broke and how, then as many of its last lines as fit an Event.
pub fn in_full(failure: &FailureRecord) -> String {
    let headline = Vec::from_iter([headline(failure)].into_iter().chain(stuck_rank(failure))).join("; ");
    let lines = tail(&failure.message, MAX_NOTE.saturating_sub(headline.len() + 2));
    if lines.is_empty() { headline } else { format!("{headline}:\n{lines}") }
}

/// Who broke and how.
pub fn headline(failure: &FailureRecord) -> String {
    let node = failure.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    let who = match (failure.rank, failure.replica) {
        (Some(rank), Some(replica)) => format!("rank {rank} (replica {replica}{node})"),
        (_, Some(replica)) => format!("replica {replica}{node}"),
        (_, None) => "the gang".into(),
    };
    let code = failure.exit_code.unwrap_or_default();
    // A later operator may have written a reason that this one does not know.
    let Ok(reason) = failure.reason.parse() else { return format!("{who} failed") };
    let how = match reason {
        Reason::Error => &format!("exited with code {code}"),
        Reason::Signal => &format!("was killed by signal {}", code.saturating_sub(128)),
        Reason::OutOfMemory => "ran out of memory",
        Reason::Hang => "hung",
        Reason::NoProgress | Reason::Idle | Reason::Diverged | Reason::StartedOver | Reason::Disconnected => {
            "was stopped"
        }
        Reason::ImageMissing => "has no image",
        Reason::ReplicaLost => "was lost",
        Reason::Stopped => "was told to stop",
        Reason::Setup if failure.exit_code.is_some() => &format!("failed its setup with code {code}"),
        Reason::Setup | Reason::Unrunnable | Reason::InvalidSpec | Reason::CodeMissing => "could not run",
        Reason::StartTimeout if failure.sidecar.is_some() => "did not start in time",
        Reason::StartTimeout | Reason::Unschedulable => return "the gang did not start in time".into(),
        Reason::Deleted => "was deleted",
        Reason::Preempted => "was preempted",
        Reason::Evicted => "was evicted",
        Reason::NodeLost => "lost its node",
        Reason::NodeShutdown => "was stopped by its node's shutdown",
        Reason::NodeLeaving => "was on a node that is going",
        Reason::Refused => "was refused by the kubelet",
        Reason::WrongArchitecture => "cannot run muster's own image",
        Reason::StorageExceeded => "passed its storage limit",
        Reason::QueueEvicted => "lost its quota",
        Reason::DeadlineExceeded => "ran out of time",
    };
    match &failure.sidecar {
        Some(sidecar) => format!("{who} {how} when its sidecar {sidecar} had failed"),
        None => format!("{who} {how}"),
    }
}

/// Names a sidecar that has failed and is not running.
pub fn sidecar_down(gang: &[Replica]) -> Option<String> {
    gang.iter().find_map(|pod| {
        let exit = pod.failing_sidecar()?;
        Some(format!("the sidecar {} of replica {} {}", exit.name, pod.replica, sidecar_exited(exit)))
    })
}

/// Names the ownerless pods that a job must wait for, if there are any.
pub fn orphans(pods: &[&Arc<Pod>]) -> Option<String> {
    let mut names: Vec<_> = pods.iter().map(|pod| &*pod.name).collect();
    names.sort_unstable();
    let rest = names.split_off(names.len().min(5)).len();
    let more = if rest > 0 { format!(" and {rest} more") } else { String::new() };
    let names = names.join(", ");
    (!pods.is_empty()).then(|| {
        format!("Waiting for earlier pods of this name that no job owns: to start, delete {names}{more}")
    })
}
