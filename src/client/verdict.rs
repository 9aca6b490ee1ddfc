//! Where a job stands, as words for people and as an exit code for scripts.

use crate::api::{Phase, TrainingJobStatus};
use crate::lifecycle::{self, Reason};

/// A job or a sweep has no phase until the operator has seen its last change.
pub fn phase_name(phase: Option<Phase>) -> String {
    phase.map_or("Pending".into(), |phase| format!("{phase:?}"))
}

/// The reason for the phase. `phase` is absent if the status is older than the job's last change.
pub fn message(phase: Option<Phase>, status: &TrainingJobStatus) -> &str {
    match (phase, status.phase) {
        (Some(_), _) => &status.message,
        (None, None) => "The operator has not seen this job yet",
        (None, Some(_)) => "The operator has not seen the last change yet",
    }
}

/// What a command that has waited for the job exits with, once the job has finished.
pub fn exit_code(phase: Option<Phase>, status: &TrainingJobStatus) -> Option<u8> {
    match phase? {
        Phase::Succeeded => Some(0),
        Phase::Failed => {
            // After a deadline, the last failure is one that the job recovered from.
            let last = status.failures.last();
            let ending =
                last.filter(|failure| failure.reason.parse::<Reason>().ok() == lifecycle::failure(status));
            Some(failure_code(ending.and_then(|failure| failure.exit_code)))
        }
        _ => None,
    }
}

/// What to exit with after a process has failed: its own code, or 1 if that is unknown or would not mean failure.
pub fn failure_code(exit_code: Option<i32>) -> u8 {
    exit_code.and_then(|code| u8::try_from(code).ok()).filter(|code| *code != 0).unwrap_or(1)
}
