//! The Events that a change of status is worth. They are sent only once it is saved.

use super::wording;
use crate::api::{FailureRecord, Phase, TrainingJobStatus};
use crate::lifecycle::input::text;
use crate::lifecycle::{Reason, Remedy, failure};
use crate::plan::Problem;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub warning: bool,
    pub reason: String,
    pub note: String,
}

/// The failures in a job's first status come from a backup, and are not new.
pub fn new_failures<'a>(
    old: &'a TrainingJobStatus,
    new: &'a TrainingJobStatus,
) -> impl Iterator<Item = &'a FailureRecord> {
    new.failures.iter().filter(|failure| old.phase.is_some() && earlier_record(old, failure).is_none())
}

/// The failures whose remedy is new, or has changed.
pub fn new_remedies<'a>(
    old: &'a TrainingJobStatus,
    new: &'a TrainingJobStatus,
) -> impl Iterator<Item = &'a FailureRecord> {
    let is_new = |failure: &&FailureRecord| {
        earlier_record(old, failure).is_none_or(|earlier| earlier.remedy != failure.remedy)
    };
    new.failures.iter().filter(move |failure| old.phase.is_some() && is_new(failure))
}

/// What came of a failure is filled in after it has been recorded.
fn earlier_record<'a>(old: &'a TrainingJobStatus, failure: &FailureRecord) -> Option<&'a FailureRecord> {
    let cause = |record: &FailureRecord| FailureRecord {
        remedy: None,
        down_seconds: None,
        ..record.without_losses()
    };
    old.failures.iter().find(|earlier| cause(earlier) == cause(failure))
}

pub fn events(old: &TrainingJobStatus, new: &TrainingJobStatus, warnings: &[Problem]) -> Vec<Event> {
    let mut events = Vec::new();
    let mut add = |warning, reason: &str, note: &str| {
        events.push(Event { warning, reason: reason.into(), note: text::note(note) });
    };
    if old.run != new.run {
        warnings.iter().take(5).for_each(|warning| add(true, "SuspectSpec", &warning.to_string()));
    }
    new_failures(old, new).for_each(|failure| add(true, &failure.reason, &wording::in_full(failure)));
    for concern in &new.concerns {
        let is_known = old.run == new.run && old.concerns.iter().any(|known| known.kind == concern.kind);
        let has_event = new_failures(old, new).any(|failure| failure.reason == concern.kind);
        if old.phase.is_some() && !is_known && !has_event {
            add(true, &concern.kind, &concern.message);
        }
    }
    for failure in new_remedies(old, new) {
        if failure.remedy == Remedy::ReplacePod.name() {
            add(false, "ReplacingPod", &wording::restarting(failure, new));
        } else if failure.remedy == Remedy::Spare.name() {
            add(false, "UsingSpare", &wording::restarting(failure, new));
        }
    }
    let resizes = |status: &TrainingJobStatus| status.progress.seating.as_ref().map(|resize| resize.number);
    if (old.run, old.attempt) == (new.run, new.attempt) && resizes(old) < resizes(new) {
        let (from, to) = (old.progress.replicas, wording::replicas(new.progress.replicas));
        add(false, "Resizing", &format!("Resizing from {from} to {to}"));
    }
    let avoided =
        new.avoided_nodes.iter().filter(|node| old.phase.is_some() && !old.avoided_nodes.contains(node));
    let avoided: Vec<_> = avoided.map(String::as_str).collect();
    if !avoided.is_empty() {
        add(
            true,
            "AvoidingNode",
            &format!("This run's later pods will stay off {} if they can", avoided.join(" and ")),
        );
    }
    let is_invalid = failure(new) == Some(Reason::InvalidSpec);
    match new.phase {
        _ if (old.run, old.phase) == (new.run, new.phase) => {}
        Some(Phase::Succeeded) => add(false, "Succeeded", &new.message),
        Some(Phase::Suspended) => add(false, "Suspended", &new.message),
        Some(Phase::Failed) => add(true, if is_invalid { "InvalidSpec" } else { "Failed" }, &new.message),
        _ => {}
    }
    events
}
