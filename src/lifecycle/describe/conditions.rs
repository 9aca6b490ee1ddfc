//! The conditions that follow from a phase: muster's own, and those that kstatus reads for Flux and Helm.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use crate::api::{Phase, TrainingJobStatus};
use crate::lifecycle::{Reason, Seconds, time};

/// GitOps tools do not read this one, so a concern never makes a release look broken.
pub const HEALTHY: &str = "Healthy";

fn for_phase(phase: Phase) -> &'static [(&'static str, bool)] {
    match phase {
        Phase::Queued | Phase::Starting | Phase::Restarting => &[("Reconciling", true), ("Ready", false)],
        Phase::Running => &[("Ready", true)],
        // With no `Ready` at all, kstatus takes a suspended job for a settled one.
        Phase::Suspended => &[("Suspended", true)],
        Phase::Succeeded => &[("Succeeded", true), ("Finished", true), ("Ready", true)],
        Phase::Failed => &[("Failed", true), ("Finished", true), ("Stalled", true), ("Ready", false)],
    }
}

/// Brings the conditions in line with the phase. A failed run keeps the `reason` that it was given once.
pub fn update(status: &mut TrainingJobStatus, reason: Option<Reason>, generation: i64, now: Seconds) {
    let Some(phase) = status.phase else { return };
    let stored = find(&status.conditions, "Failed").map(|condition| condition.reason.clone());
    let reason = reason.map(|reason| reason.to_string()).or(stored).unwrap_or_else(|| format!("{phase:?}"));
    let health = find(&status.conditions, HEALTHY).cloned();
    status.conditions = conditions_for(phase, &reason, &status.message, &status.conditions, generation, now);
    status.conditions.extend(health);
}

/// A job with a concern is not healthy. One without is, if its ranks run or have succeeded.
pub fn update_health(status: &mut TrainingJobStatus, generation: i64, now: Seconds) {
    let health = match (status.concerns.first(), status.phase) {
        (Some(concern), _) => Some((false, &*concern.kind, &*concern.message)),
        (None, Some(Phase::Running | Phase::Succeeded)) => Some((true, "NoConcern", "")),
        (None, _) => None,
    };
    let health = health.map(|(holds, reason, message)| {
        condition((HEALTHY, holds), reason, message, &status.conditions, generation, now)
    });
    status.conditions.retain(|condition| condition.type_ != HEALTHY);
    status.conditions.extend(health);
}

/// A condition that is unchanged from `before` keeps its transition time.
pub fn conditions_for(
    phase: Phase,
    reason: &str,
    message: &str,
    before: &[Condition],
    generation: i64,
    now: Seconds,
) -> Vec<Condition> {
    for_phase(phase).iter().map(|kind| condition(*kind, reason, message, before, generation, now)).collect()
}

fn condition(
    (kind, holds): (&str, bool),
    reason: &str,
    message: &str,
    before: &[Condition],
    generation: i64,
    now: Seconds,
) -> Condition {
    let holds = if holds { "True" } else { "False" };
    let since =
        find(before, kind).filter(|old| old.status == holds).map(|old| old.last_transition_time.clone());
    Condition {
        type_: kind.into(),
        status: holds.into(),
        reason: reason.into(),
        message: message.into(),
        last_transition_time: since.or(time(now)).unwrap_or(Time(Default::default())),
        observed_generation: Some(generation),
    }
}

fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}
