//! How soon a new status must be saved.

use super::status::agents_meet;
use crate::api::{Stage, TrainingJobStatus};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Nothing has changed that the next decision would not work out again, so it can go with the next write.
    None,
    /// Only `ready`, `spares` or the message has changed, as they do with every pod of a starting gang.
    Low,
    /// Actions may rest on it.
    High,
}

pub fn urgency(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Urgency {
    let mut rest = new.clone();
    // The pods show that they have all been made, even after one is lost, and their start needs a write anyway.
    let stages = (old.progress.stage, new.progress.stage);
    if stages == (Stage::Creating, Stage::Created) && agents_meet(&new.progress) {
        rest.progress.stage = Stage::Creating;
        rest.progress.has_secret = old.progress.has_secret;
    }
    if rest == *old {
        return Urgency::None;
    }
    let rest = TrainingJobStatus {
        ready: old.ready.clone(),
        spares: old.spares.clone(),
        message: old.message.clone(),
        conditions: old.conditions.clone(),
        ..rest
    };
    if rest == *old { Urgency::Low } else { Urgency::High }
}
