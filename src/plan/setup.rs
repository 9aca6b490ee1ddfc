//! The job's `setup`: a command that has the pod's variables, but none of rank or size.

use super::{Findings, agent};
use crate::api::TrainingJobSpec;
use crate::protocol::{Launch, REPLICA_VARIABLE, Setup, Text, Variable};

/// Those of muster's variables that say nothing of rank or size.
const KEPT: [&str; 5] = ["MUSTER_JOB", "MUSTER_RUN", "MUSTER_RUN_ID", "PYTHONUNBUFFERED", "USER"];

pub fn check(spec: &TrainingJobSpec, findings: &mut Findings) {
    let Some(program) = spec.setup.first() else { return };
    agent::require("spec.setup", spec, findings);
    let is_shell_syntax = |word: &String| ["&&", "||", "|", ";", ">"].contains(&word.as_str());
    if program.contains(' ') || spec.setup.iter().any(is_shell_syntax) {
        findings
            .warn("spec.setup", "no shell reads this: give each word as an item, or write [sh, -c, '...']");
    }
}

/// `wiring` is what muster sets in the pod's spec, and `per_process` what the agent sets for the ranks.
pub fn plan(spec: &TrainingJobSpec, wiring: &[Variable], per_process: &[Variable]) -> Option<Setup> {
    if spec.setup.is_empty() {
        return None;
    }
    let is_kept =
        |variable: &&Variable| KEPT.contains(&&*variable.name) || matches!(variable.value, Text::Expand(_));
    let hidden = wiring.iter().filter(|variable| !is_kept(variable)).map(|variable| variable.name.clone());
    let launch = Launch {
        command: spec.setup.iter().map(|word| Text::user(word)).collect(),
        env: per_process.iter().filter(is_kept).cloned().collect(),
    };
    Some(Setup { launch, hidden: hidden.chain([REPLICA_VARIABLE.into()]).collect() })
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    #[test]
    fn setup_gets_the_users_variables_and_none_of_rank_or_size() {
        for launcher in ["PerDevice", "PerPod", "MPI", "JAX", "TensorFlow", "Ray"] {
            let env = "env: [{name: A, value: b}, {name: PATH, value: '$(PATH):/x'}]";
            let plan = planned(&format!("replicas: 2, launcher: {{type: {launcher}}}, setup: [make], {env}"));
            let setup = plan.work.setup.as_ref().unwrap();
            let mut names =
                Vec::from_iter(plan.process(&setup.launch, &met(&plan, &[])).unwrap().env.into_keys());
            names.retain(|name| !setup.hidden.contains(name));
            assert_eq!(
                names,
                ["A", "MUSTER_JOB", "MUSTER_RUN", "MUSTER_RUN_ID", "PATH", "PYTHONUNBUFFERED", "USER"],
                "{launcher}"
            );
        }
    }

    #[test]
    fn setup_needs_the_agent_and_has_no_shell() {
        assert_refused("setup: [make], launcher: {agent: false}", "spec.setup", "needs the agent");
        assert_warned("setup: [pip install rich]", "spec.setup", "no shell");
        assert_warned("setup: [make, '&&', make, install]", "spec.setup", "no shell");
    }
}
