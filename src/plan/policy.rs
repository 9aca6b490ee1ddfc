//! The settings that may change under a running job.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use super::{Findings, agent, launcher, watching};
use crate::api::{ConcernType, FailurePolicy, FailureRule, RestartStrategy, TrainingJobSpec};
use crate::protocol::Policy;

pub const START_TIMEOUT_SECONDS: u32 = 1800;

/// The editable fields of a spec. They are read apart from the rest, which may no longer plan, and apart from each
/// other: a value that only a later version knows must not clear `suspend` or a deadline.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Controls {
    #[serde(deserialize_with = "readable_fields")]
    pub failure_policy: FailurePolicy,
    #[serde(deserialize_with = "or_default")]
    pub suspend: bool,
    #[serde(deserialize_with = "or_default")]
    pub active_deadline_seconds: Option<u32>,
    #[serde(deserialize_with = "or_default", rename = "podTTLSecondsAfterFinished")]
    pub pod_ttl_seconds_after_finished: Option<u32>,
    #[serde(deserialize_with = "or_default")]
    pub ttl_seconds_after_finished: Option<u32>,
}

fn or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(field: D) -> Result<T, D::Error> {
    Ok(T::deserialize(Value::deserialize(field)?).unwrap_or_default())
}

fn readable_fields<'de, D: Deserializer<'de>>(policy: D) -> Result<FailurePolicy, D::Error> {
    let mut fields: Map<String, Value> = or_default(policy)?;
    fields.retain(|name, value| FailurePolicy::deserialize(json!({name: value})).is_ok());
    Ok(FailurePolicy::deserialize(fields).unwrap_or_default())
}

impl Controls {
    /// The restart budget. How the agent restarts and stops is in the plan's policy.
    pub fn budget(&self) -> Policy {
        budget(&self.failure_policy)
    }

    pub fn start_timeout_seconds(&self) -> u32 {
        self.failure_policy.start_timeout_seconds.unwrap_or(START_TIMEOUT_SECONDS)
    }
}

fn budget(given: &FailurePolicy) -> Policy {
    Policy {
        max_restarts: given.max_restarts.unwrap_or(3),
        fatal_exit_codes: given.fatal_exit_codes.clone(),
        free_exit_codes: given.free_exit_codes.clone(),
        reset_after_seconds: given.reset_after_seconds,
        rules: given.rules.clone(),
        ..Policy::default()
    }
}

pub fn plan(spec: &TrainingJobSpec, grace_seconds: u32, findings: &mut Findings) -> Policy {
    let given = spec.failure_policy.clone().unwrap_or_default();
    let needs_agent = [
        ("restartStrategy", given.restart_strategy == Some(RestartStrategy::InPlace)),
        ("warmRestart", given.warm_restart == Some(true)),
        ("hangTimeoutSeconds", given.hang_timeout_seconds.is_some()),
        ("stepTimeoutSeconds", given.step_timeout_seconds.is_some()),
        ("lostTimeoutSeconds", given.lost_timeout_seconds.is_some()),
        ("rules", given.rules.iter().any(|rule| rule.when != Some(ConcernType::ImageMissing))),
    ];
    for (field, _) in needs_agent.iter().filter(|(_, set)| *set) {
        agent::require(&format!("spec.failurePolicy.{field}"), spec, findings);
    }
    for (index, rule) in given.rules.iter().enumerate() {
        check_rule(rule, &format!("spec.failurePolicy.rules[{index}]"), findings);
    }
    if let Some(code) = given.free_exit_codes.iter().find(|code| given.fatal_exit_codes.contains(code)) {
        findings
            .refuse("spec.failurePolicy.freeExitCodes", format!("{code} is also fatal: keep it in one list"));
    }
    for (field, codes) in
        [("fatalExitCodes", &given.fatal_exit_codes), ("freeExitCodes", &given.free_exit_codes)]
    {
        if !codes.is_empty() && launcher::hides_exit_codes(spec) {
            let message = "torchrun turns every exit code into 1: start the script with `python` instead";
            findings.warn(format!("spec.failurePolicy.{field}"), message);
        }
    }
    if spec.ttl_seconds_after_finished.is_some() {
        let message = "a GitOps tool that heals drift runs a deleted job again, for ever: \
                       under one, use podTTLSecondsAfterFinished";
        findings.warn("spec.ttlSecondsAfterFinished", message);
    }
    Policy {
        in_place: agent::is_used(spec) && given.restart_strategy != Some(RestartStrategy::Recreate),
        cold_restart: given.warm_restart == Some(false),
        hang_timeout_seconds: given.hang_timeout_seconds,
        step_timeout_seconds: given.step_timeout_seconds,
        lost_timeout_seconds: given.lost_timeout_seconds,
        grace_seconds,
        ..budget(&given)
    }
}

fn check_rule(rule: &FailureRule, path: &str, findings: &mut Findings) {
    if rule.when.is_some() == rule.pattern.is_some() {
        findings.refuse(format!("{path}.when"), "a rule needs exactly one of when and pattern");
    }
    if let Some(Err(problem)) = rule.pattern.as_deref().map(watching::groups) {
        findings.refuse(format!("{path}.pattern"), problem);
    }
    if rule.after_seconds.is_some() && rule.when.is_none_or(ConcernType::is_of_failure) {
        findings
            .refuse(format!("{path}.afterSeconds"), "a rank that has failed cannot be waited for: remove it");
    }
}

#[cfg(test)]
mod tests {
    use super::Controls;

    #[test]
    fn one_unreadable_field_leaves_the_others_in_force() {
        let spec = r#"{
            "suspend": true, "activeDeadlineSeconds": 60, "podTTLSecondsAfterFinished": "1h", "ttlSecondsAfterFinished": 5,
            "failurePolicy": {"restartStrategy": "Newer", "maxRestarts": 9, "fatalExitCodes": [2], "freeExitCodes": {}}
        }"#;
        let controls: Controls = serde_json::from_str(spec).unwrap();
        assert!(controls.suspend);
        assert_eq!(controls.active_deadline_seconds, Some(60));
        assert_eq!(
            (controls.pod_ttl_seconds_after_finished, controls.ttl_seconds_after_finished),
            (None, Some(5))
        );
        assert_eq!((controls.budget().max_restarts, controls.budget().fatal_exit_codes), (9, vec![2]));
        assert!(
            serde_json::from_str::<Controls>(r#"{"failurePolicy": 1, "suspend": true}"#).unwrap().suspend
        );
    }
}
