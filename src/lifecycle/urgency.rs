//! How soon a new status must be saved.

use crate::api::{Stage, TrainingJobStatus};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Only `ready`, `spares` or the message has changed, as they do with every pod of a starting gang.
    Low,
    /// The stage has become `Created`, which a later decision can work out again from the pods.
    Medium,
    /// Actions may rest on it.
    High,
}

pub fn urgency(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Urgency {
    let mut rest = TrainingJobStatus {
        ready: old.ready.clone(),
        spares: old.spares.clone(),
        message: old.message.clone(),
        conditions: old.conditions.clone(),
        ..new.clone()
    };
    if rest == *old {
        return Urgency::Low;
    }
    rest.progress.stage = Stage::Creating;
    rest.progress.has_secret = old.progress.has_secret;
    if new.progress.stage == Stage::Created && rest == *old { Urgency::Medium } else { Urgency::High }
}
