//! The job's `checkpoints`.

use super::{Findings, agent};
use crate::api::TrainingJobSpec;
use crate::protocol::{CHECKPOINT_VARIABLE, Checkpoints, Text, references};

/// Each of these has another value in each start or each rank, and the gang resumes from one checkpoint.
const UNSTEADY: [&str; 5] = ["RANK", "LOCAL_RANK", "NODE_RANK", "MUSTER_RESTARTS", CHECKPOINT_VARIABLE];

pub fn plan(spec: &TrainingJobSpec, findings: &mut Findings) -> Checkpoints {
    let given = spec.checkpoints.clone().unwrap_or_default();
    if given.auto == Some(true) || given.pattern.is_some() {
        agent::require("spec.checkpoints", spec, findings);
    }
    match &given.pattern {
        Some(pattern) => check_pattern(pattern, findings),
        None if given.resume_args.is_empty() => {}
        None => findings.refuse(
            "spec.checkpoints.resumeArgs",
            "are added only when spec.checkpoints.pattern has a match: give a pattern",
        ),
    }
    let mut others = spec.command.iter().chain(&spec.args);
    if others.any(|word| references(word).contains(&CHECKPOINT_VARIABLE)) {
        let message =
            "$(MUSTER_CHECKPOINT) has no value in the first start: move it to spec.checkpoints.resumeArgs";
        findings.warn(if spec.args.is_empty() { "spec.command" } else { "spec.args" }, message);
    }
    Checkpoints {
        manual: given.auto == Some(false),
        pattern: given.pattern.as_deref().map(Text::user),
        resume_args: given.resume_args.iter().map(|word| Text::user(word)).collect(),
    }
}

fn check_pattern(pattern: &str, findings: &mut Findings) {
    let path = "spec.checkpoints.pattern";
    if let Err(error) = glob::Pattern::new(pattern) {
        findings.refuse(path, format!("{}: use `*`, `?` and `[0-9]` as in a shell", error.msg));
    }
    if let Some(name) = references(pattern).into_iter().find(|name| UNSTEADY.contains(name)) {
        findings
            .refuse(path, format!("$({name}) is not the same in all ranks and starts: write `*` instead"));
    }
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    #[test]
    fn settings_that_could_never_resume_are_refused() {
        for (spec, field, why) in [
            ("checkpoints: {resumeArgs: [--resume]}", "spec.checkpoints.resumeArgs", "give a pattern"),
            ("checkpoints: {pattern: '/ckpt/step-[0-9'}", "spec.checkpoints.pattern", "as in a shell"),
            ("checkpoints: {pattern: '/ckpt/$(RANK)/*'}", "spec.checkpoints.pattern", "$(RANK) is not"),
            ("checkpoints: {pattern: a}, launcher: {agent: false}", "spec.checkpoints", "needs the agent"),
        ] {
            assert_refused(spec, field, why);
        }
        assert!(planned("checkpoints: {auto: false}, launcher: {agent: false}").checkpoints.manual);
    }
}
