//! The sentences in a job's status. Text from pods ends up in terminals, so it is cleaned and bounded here.

use std::sync::Arc;

use super::reason::Remedy;
use super::{Pod, Reason, SidecarExit, Trainer};
use crate::api::{FailureRecord, Suspect, TrainingJobStatus};
use crate::plan::{Plan, Problem};
use crate::protocol::{Awaited, Cause, Charge, Failure, RestartWait};
use crate::scheduling::kueue::Admission;

pub const STARTING: &str = "Waiting for the pods to start";
pub const EARLIER_PODS: &str = "Waiting for earlier pods of this name to stop";
pub const OUTDATED_PODS: &str = "a new pod would differ from the others, since muster or its settings have changed: `muster restart` makes all anew";
/// An Event's note may have 1 kB.
const MAX_NOTE: usize = 1000;

pub fn problems(problems: &[Problem]) -> String {
    problems.iter().take(5).map(Problem::to_string).collect::<Vec<_>>().join("; ")
}

pub fn running(status: &TrainingJobStatus, concern: Option<String>) -> String {
    match status.failures.last() {
        _ if let Some(concern) = concern => format!("Running, but {concern}"),
        Some(failure) => format!("Running again{} after {}", avoiding(status), summary(failure)),
        None => "All ranks are running".into(),
    }
}

pub fn restarting_in_place(
    RestartWait { replica, awaited, port }: RestartWait,
    gang: &[&Arc<Pod>],
) -> String {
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

pub fn running_despite(found: &[Problem]) -> String {
    format!("Running, but it will fail when it next needs new pods: {}", problems(found))
}

pub fn code_missing(secret: &str) -> String {
    format!(
        "Its code is missing: the Secret {secret} was never uploaded, or has been deleted. Submit the job again"
    )
}

pub fn restored(message: &str) -> String {
    line(&format!("Restored as it had finished, and `muster restart` runs it again: {message}"))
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

pub fn spare_failed(spare: &Pod) -> String {
    let note = spare.rejection.as_ref().or(spare.disruption.as_ref());
    let (how, output) = match (note, spare.ending(), spare.exit()) {
        (Some(note), ..) => ("was stopped by the cluster".into(), &*note.message),
        _ if spare.is_deleted() => ("was deleted".into(), ""),
        (_, Some(Failure { cause: Cause::Setup, exit_code: Some(code), message, .. }), _) => {
            (format!("failed its setup with code {code}"), &**message)
        }
        (_, Some(ending), _) => ("failed".into(), &*ending.message),
        (.., Some(exit)) if exit.out_of_memory => ("ran out of memory".into(), ""),
        (.., Some(exit)) => (format!("exited with code {}", exit.code), &*exit.message),
        _ if spare.departure.is_some() => ("was on a node that is going".into(), ""),
        _ => ("lost its node".into(), ""),
    };
    with_reason(format!("pod {} {how}", spare.name), output)
}

/// Adds the line of `output` that is most likely to say why, if there is one.
fn with_reason(what: String, output: &str) -> String {
    match telling_line(output) {
        Some(why) => format!("{what}: {why}"),
        None => what,
    }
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

pub fn failed(failure: &FailureRecord, charge: Charge, max_restarts: u32) -> String {
    match charge {
        Charge::Fatal if Reason::parse(&failure.reason) == Some(Reason::Unrunnable) => summary(failure),
        Charge::Fatal => format!("Fatal exit code: {}", summary(failure)),
        _ => format!("No restart left (maxRestarts is {max_restarts}): {}", summary(failure)),
    }
}

/// Who broke and how, then the line most likely to say why.
fn summary(failure: &FailureRecord) -> String {
    match stuck_rank(failure).as_deref().or(telling_line(&failure.message)) {
        Some(why) => format!("{}: {why}", headline(failure)),
        None => headline(failure),
    }
}

/// The last line that names an exception, or else the last with a word. Warnings at exit often follow a traceback.
pub fn telling_line(output: &str) -> Option<&str> {
    let names_exception = |line: &&str| {
        // PyTorch puts `[rank1]: ` before each line of a traceback.
        let line = line
            .strip_prefix("[rank")
            .and_then(|rest| rest.split_once("]: "))
            .map_or(*line, |(_, rest)| rest);
        let name = line.split(':').next().unwrap_or_default();
        !name.contains(' ') && (name.ends_with("Error") || name.ends_with("Exception"))
    };
    let mut lines = output.lines().map(str::trim);
    lines.clone().rfind(names_exception).or_else(|| lines.rfind(|line| line.contains(char::is_alphanumeric)))
}

/// The suspect, if it explains the failure.
fn stuck_rank(failure: &FailureRecord) -> Option<String> {
    let is_hang = Reason::parse(&failure.reason) == Some(Reason::Hang);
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
    let Some(reason) = Reason::parse(&failure.reason) else { return format!("{who} failed") };
    let how = match reason {
        Reason::Error => &format!("exited with code {code}"),
        Reason::Signal => &format!("was killed by signal {}", code.saturating_sub(128)),
        Reason::OutOfMemory => "ran out of memory",
        Reason::Hang => "hung",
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
pub fn sidecar_down(gang: &[&Arc<Pod>]) -> Option<String> {
    gang.iter().find_map(|pod| {
        let exit = pod.failing_sidecar()?;
        Some(format!("the sidecar {} of replica {} {}", exit.name, pod.replica, sidecar_exited(exit)))
    })
}

pub fn orphans(pods: &[&Arc<Pod>]) -> String {
    let mut names: Vec<_> = pods.iter().map(|pod| &*pod.name).collect();
    names.sort_unstable();
    let rest = names.split_off(names.len().min(5)).len();
    let more = if rest > 0 { format!(" and {rest} more") } else { String::new() };
    format!(
        "Waiting for earlier pods of this name that no job owns: to start, delete {}{more}",
        names.join(", ")
    )
}

pub fn not_admitted(admission: &Admission) -> String {
    match admission {
        Admission::Evicted(why) => format!("evicted by Kueue: {why}"),
        Admission::Waiting(why) if !why.is_empty() => why.clone(),
        _ => "Kueue has not admitted it yet".into(),
    }
}

/// What keeps a gang from starting.
pub struct Holdup {
    pub replica: Option<u32>,
    pub why: String,
}

/// Once the start is `slow`, even a pod that gives no reason is named.
pub fn holdup(gang: &[&Arc<Pod>], slow: bool, has_setup: bool) -> Option<Holdup> {
    let waiting = gang.iter().filter_map(|pod| match &pod.trainer {
        Trainer::Waiting(why) if why.is_some() || slow => Some((pod, why.as_deref())),
        _ => None,
    });
    let Some((pod, why)) = waiting.min_by_key(|(_, why)| why.is_none()) else {
        // A replacement rightly waits for as long as the other ranks save.
        let slow = slow && gang.iter().all(|pod| pod.incarnation == 0);
        let why = if has_setup {
            "all pods are up, and either still run spec.setup or cannot reach each other: see their logs"
        } else {
            "all pods are up, but their agents have not met: see the logs of replica 0, and any NetworkPolicy"
        };
        return slow.then(|| Holdup { replica: None, why: why.into() });
    };
    let (replica, name) = (pod.replica, &pod.name);
    let why = match (&pod.node, why) {
        (None, Some(why)) => format!("replica {replica} cannot be scheduled: {why}"),
        (None, None) => format!("replica {replica} is waiting for the scheduler"),
        (Some(node), Some(why)) => format!("replica {replica} on {node} cannot start: {why}"),
        (Some(node), None) if let Some(objects) = &pod.unmounted => {
            format!("replica {replica} on {node} cannot mount its volumes: check that these exist: {objects}")
        }
        (Some(node), None) => {
            format!("replica {replica} on {node} is still being set up: see `kubectl describe pod {name}`")
        }
    };
    Some(Holdup { replica: Some(replica), why })
}

/// One printable line.
pub fn line(text: &str) -> String {
    note(&printable(text).split_whitespace().collect::<Vec<_>>().join(" "))
}

/// The start of a text, within an Event's limit.
pub fn note(text: &str) -> String {
    let text = printable(text);
    if text.len() > MAX_NOTE {
        format!("{}...", &text[..text.floor_char_boundary(MAX_NOTE - 3)])
    } else {
        text
    }
}

/// The printable end of a process's output.
pub fn last_lines(text: &str) -> String {
    tail(printable(text).trim_end(), Failure::MAX_MESSAGE).into()
}

fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

/// Without escape sequences, or any control character but newline and tab.
fn printable(text: &str) -> String {
    // Line by line, so that a sequence which is never closed cannot swallow the rest.
    let plain = |line| {
        let letters = anstream::adapter::strip_str(line).flat_map(str::chars);
        letters.filter(|letter| !letter.is_control() || *letter == '\t').collect::<String>()
    };
    text.split('\n').map(plain).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_telling_line_is_the_exception_whatever_follows_it() {
        let traceback =
            "[rank1]:     x = 1 / 0\n[rank1]:         ^^^^^\n[rank1]: ZeroDivisionError: division by zero";
        let output = format!("{traceback}\nWarning: destroy_process_group() was not called");
        assert_eq!(telling_line(&output), Some("[rank1]: ZeroDivisionError: division by zero"));
        assert_eq!(telling_line("no such file\n  ^^^^"), Some("no such file"));
    }

    #[test]
    fn a_pods_text_cannot_drive_a_terminal_or_fill_the_status() {
        assert_eq!(line("\x1b[1;31mred\x1b[0m\r\n\x1b]0;title\x07 \u{9b}next"), "red next");
        assert!(line(&"é".repeat(5000)).len() <= MAX_NOTE);
        let kept = last_lines(&("é".repeat(5000) + "\nthe end\n"));
        assert!(kept.len() <= Failure::MAX_MESSAGE && kept.ends_with("\nthe end"));
    }
}
