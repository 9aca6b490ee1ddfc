//! The job's `code`, and the folder within it in which the command starts.

use std::path::{Component, Path};

use super::identity::is_dns_label;
use super::{Findings, agent};
use crate::api::TrainingJobSpec;
use crate::protocol::{CODE, Code};

pub fn check(spec: &TrainingJobSpec, findings: &mut Findings) {
    let Some(code) = &spec.code else { return };
    agent::require("spec.code", spec, findings);
    if !code.sha256.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')) {
        findings.refuse(
            "spec.code.sha256",
            "must be hexadecimal, in lower case: let `muster submit --code` set it",
        );
    }
    for (index, _) in code.secrets.iter().enumerate().filter(|(_, name)| !name.split('.').all(is_dns_label)) {
        findings.refuse(
            format!("spec.code.secrets[{index}]"),
            "is not a Secret's name: let `muster submit --code` set it",
        );
    }
    if working_dir(spec).is_some_and(|folder| folder.components().any(|part| part == Component::ParentDir)) {
        findings.refuse("spec.workingDir", "must be a folder of the code, with no `..`, or an absolute path");
    }
}

pub fn plan(spec: &TrainingJobSpec) -> Option<Code> {
    let code = spec.code.as_ref()?;
    let working_dir = working_dir(spec).map(|folder| folder.display().to_string());
    Some(Code { sha256: code.sha256.clone(), parts: code.secrets.len(), working_dir })
}

/// The working folder as a path within the code, if it is there. The agent changes to it: as the container's
/// own, the runtime would create it first, and for root.
pub fn working_dir(spec: &TrainingJobSpec) -> Option<&Path> {
    spec.code.as_ref()?;
    let given = Path::new(spec.working_dir.as_deref().unwrap_or_default());
    if given.is_absolute() { given.strip_prefix(CODE).ok() } else { Some(given) }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use crate::plan::fixtures::*;

    fn with_code(spec: &str) -> String {
        format!("code: {{sha256: {}, secrets: [a]}}, {spec}", "f".repeat(64))
    }

    #[test]
    fn only_a_working_folder_outside_the_code_is_the_containers() {
        for (given, agents, containers) in [
            ("null", Some(""), None),
            ("src", Some("src"), None),
            ("/muster/code/src", Some("src"), None),
            ("/data", None, Some("/data")),
        ] {
            let plan = planned(&with_code(&format!("workingDir: {given}")));
            let trainer = &plan.pod.template.parse::<Value>()["spec"]["containers"][0];
            assert_eq!(trainer["workingDir"].as_str(), containers);
            assert_eq!(plan.work.code.unwrap().working_dir.as_deref(), agents);
        }
        assert_refused(&with_code("workingDir: ../bin"), "spec.workingDir", "no `..`");
    }

    #[test]
    fn code_needs_the_agent() {
        assert_refused(&with_code("launcher: {agent: false}"), "spec.code", "needs the agent");
    }
}
