//! Whether a job's pods have the agent.

use super::Findings;
use crate::api::{LauncherType, TrainingJobSpec};

/// The agent cannot know an image's entry point, so it needs a command. SageMaker's has a default.
pub fn is_used(spec: &TrainingJobSpec) -> bool {
    let has_default = spec.launcher.as_ref().and_then(|given| given.type_) == Some(LauncherType::SageMaker);
    !is_turned_off(spec) && (has_default || !spec.command.is_empty())
}

/// Refuses `field` unless the job has the agent.
pub fn require(field: &str, spec: &TrainingJobSpec, findings: &mut Findings) {
    if is_turned_off(spec) {
        findings.refuse(field, "needs the agent: remove `agent: false` from spec.launcher");
    } else if !is_used(spec) {
        findings.refuse(field, "needs the agent, which cannot know an image's entry point: set spec.command");
    }
}

fn is_turned_off(spec: &TrainingJobSpec) -> bool {
    spec.launcher.as_ref().is_some_and(|given| given.agent == Some(false))
}
