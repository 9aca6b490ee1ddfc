//! How soon a new status must be saved.

use super::Run;
use crate::api::{Stage, TrainingJobStatus};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Only `ready`, `spares` or the message has changed, as they do with every pod of a starting gang.
    Low,
    /// Actions may rest on it.
    High,
}

/// `None` if nothing has changed that the next decision would not work out again.
pub fn urgency(old: &TrainingJobStatus, new: &TrainingJobStatus) -> Option<Urgency> {
    let mut rest = new.clone();
    // Agents start no rank before all pods exist. So the pods can show that all were made, even after one is lost.
    let stages = (old.progress.stage, new.progress.stage);
    if stages == (Stage::Creating, Stage::Created) && Run::from(new).gang.agents_meet() {
        rest.progress.stage = Stage::Creating;
        rest.progress.has_secret = old.progress.has_secret;
    }
    if rest == *old {
        return None;
    }
    let rest = TrainingJobStatus {
        ready: old.ready.clone(),
        spares: old.spares.clone(),
        message: old.message.clone(),
        conditions: old.conditions.clone(),
        ..rest
    };
    Some(if rest == *old { Urgency::Low } else { Urgency::High })
}
