//! Refuses what the kernel would: a process cannot start with too long a word or variable.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::sidecars::{self, MAX_SIDECARS};
use super::{Findings, Plan};
use crate::api::TrainingJobSpec;
use crate::json::items;
use crate::protocol::{Environment, Facts, ResolveError, Text, Variable};

/// Linux's limit on one word or variable, with the NUL that ends it.
const MAX_STRING: usize = 128 << 10;
const TOO_LONG: &str = "longer than 128 KiB, which no process can be given";
/// Words are measured as variables of this name, which no real variable can have.
const WORD: &str = "=";
/// The limit on a variable in the pod's spec. The rest is room for what only an attempt knows.
const MAX_VARIABLE: usize = 120 << 10;
/// Linux allows all variables together no more than this, whatever the limit on the stack.
const MAX_ENVIRONMENT: usize = 6 << 20;

pub fn check(plan: &Plan, spec: &TrainingJobSpec, findings: &mut Findings) {
    let limit = MAX_VARIABLE >> 10;
    let facts = Facts::new(plan.identity.hosts(plan.replicas), &[]);
    let env = match expanded(plan.container_variables(), Environment::new(), &facts) {
        Ok(env) => env,
        Err(Excess::One(name)) => return refuse_variable(&name, spec, findings),
        Err(excess) => return findings.refuse("spec.env", excess.to_string()),
    };
    for (name, _) in env.iter().filter(|(name, value)| name.len() + value.len() > MAX_VARIABLE) {
        refuse_variable(name, spec, findings);
    }
    if serde_json::to_string(&(&plan.work, &plan.metrics, &plan.logs, &plan.checkpoints))
        .is_ok_and(|work| work.len() > MAX_VARIABLE)
    {
        let message = format!(
            "with its hyperparameters is longer than {limit} KiB: move long text to a file on a volume"
        );
        findings.refuse("spec.command", message);
    }
    if findings.errors.is_empty() {
        check_processes(plan, spec, &env, findings);
        check_sidecars(plan, spec, &facts, findings);
    }
}

fn refuse_variable(name: &str, spec: &TrainingJobSpec, findings: &mut Findings) {
    let limit = MAX_VARIABLE >> 10;
    if let Some(index) = position(spec, name) {
        let message = format!("is longer than {limit} KiB: put it in a file on a volume");
        findings.refuse(format!("spec.env[{index}].value"), message);
    } else {
        let fix = "shorten the name, or shrink the job";
        findings.refuse("metadata.name", format!("{name} would be longer than {limit} KiB: {fix}"));
    }
}

/// The agent expands references again for each process, and fills in lists that grow with the gang.
fn check_processes(plan: &Plan, spec: &TrainingJobSpec, env: &Environment, findings: &mut Findings) {
    let measure = |address: fn(u32) -> String| {
        let facts =
            Facts::new((0..plan.replicas).map(address), &[]).at(plan.replicas - 1, 0, plan.work.slots);
        let mut launches = plan.work.ranks.iter().map(|ranks| &ranks.launch).chain([&plan.work.launch]);
        launches.try_for_each(|launch| {
            let words = launch.command.iter().map(|word| Variable::new(WORD, word.clone()));
            expanded(launch.env.iter().cloned().chain(words), env.clone(), &facts).map(drop)
        })
    };
    let shortest = |replica: u32| Ipv4Addr::from_bits(0x0a00_0000 + replica).to_string();
    let longest = |_| Ipv6Addr::from_bits(u128::MAX).to_string();
    match measure(shortest) {
        Err(Excess::One(name)) if name != WORD => match position(spec, &name) {
            Some(index) => findings.refuse(format!("spec.env[{index}].value"), Excess::One(name).to_string()),
            None => {
                findings.refuse("spec.replicas", format!("{name} would be {TOO_LONG}: use fewer replicas"))
            }
        },
        Err(excess) => findings.refuse("spec.command", excess.to_string()),
        Ok(()) if plan.replicas > 1 && measure(longest).is_err() => {
            let message = format!(
                "where pods have long addresses, as with IPv6, a variable will be {TOO_LONG}: use fewer replicas there"
            );
            findings.warn("spec.replicas", message);
        }
        Ok(()) => {}
    }
}

fn check_sidecars(plan: &Plan, spec: &TrainingJobSpec, facts: &Facts, findings: &mut Findings) {
    for (path, container) in sidecars::given(spec).take(MAX_SIDECARS) {
        let env =
            items(&container["env"]).filter_map(|set| Some((set["name"].as_str()?, set["value"].as_str()?)));
        let words = items(&container["command"]).chain(items(&container["args"]));
        let texts = env.chain(words.filter_map(|word| Some((WORD, word.as_str()?))));
        let own = texts.map(|(name, text)| Variable::new(name, Text::user(text)));
        if let Err(excess) = expanded(plan.sidecar_variables().chain(own), Environment::new(), facts) {
            return findings.refuse(path, excess.to_string());
        }
    }
}

fn position(spec: &TrainingJobSpec, name: &str) -> Option<usize> {
    spec.env.iter().position(|given| given.name == name)
}

#[derive(Debug, thiserror::Error)]
enum Excess {
    /// The variable of this name, or a word.
    #[error("with its references expanded is {}: put the text in a file on a volume", TOO_LONG)]
    One(String),
    #[error("with its references expanded is larger than 6 MiB, which no process can be given")]
    All,
}

/// Adds variables one at a time, since a thousand short references can expand to a hundred megabytes.
fn expanded(
    variables: impl Iterator<Item = Variable>,
    mut env: Environment,
    facts: &Facts,
) -> Result<Environment, Excess> {
    let mut bytes = 0;
    for Variable { name, value, .. } in variables {
        // The kernel counts a variable's name and `=` too.
        let prefix = if name == WORD { 0 } else { name.len() + 1 };
        let value = match value.resolve(facts, &|name| env.get(name).map(String::as_str)) {
            Ok(value) if prefix + value.len() < MAX_STRING => value,
            Ok(_) | Err(ResolveError::TooLong) => return Err(Excess::One(name)),
            // It needs what only a gang that has met can know.
            Err(ResolveError::Template(_)) => continue,
        };
        bytes += prefix + value.len();
        if bytes > MAX_ENVIRONMENT {
            return Err(Excess::All);
        }
        env.insert(name, value);
    }
    Ok(env)
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    #[test]
    fn a_variable_that_lists_the_gang_must_fit() {
        let workers = |replicas: u32| format!("replicas: {replicas}, launcher: {{type: TensorFlow}}");
        assert_eq!(planned(&workers(2000)).warnings, []);
        assert_warned(&workers(6000), "spec.replicas", "IPv6");
        assert_refused(&workers(8000), "spec.replicas", "TF_CONFIG would be longer than 128 KiB");
        let twice = format!("{}, args: ['$(TF_CONFIG)$(TF_CONFIG)']", workers(4000));
        assert_refused(&twice, "spec.command", "128 KiB");
    }

    #[test]
    fn a_reference_may_not_expand_past_the_kernels_limit() {
        let long = format!("{{name: A, value: {}}}", "x".repeat(65_535));
        assert_eq!(
            started(&planned(&format!("env: [{long}], args: [$(A)$(A)x]")), 0, 0).words[2].len(),
            131_071
        );
        for agent in [true, false] {
            let job = |more: &str| format!("launcher: {{agent: {agent}}}, env: [{long}, {more}");
            assert_refused(&job("], args: [$(A)$(A)xx]"), "spec.command", "128 KiB");
            assert_refused(&job("{name: B, value: $(A)$(A)}]"), "spec.env[1].value", "120 KiB");
        }
        assert_refused(
            &format!("env: [{long}, {{name: B, value: $(B)$(A)$(A)}}]"),
            "spec.env[1].value",
            "128 KiB",
        );
        let init = format!("{{name: a, image: i, env: [{long}], args: [$(A)$(A)$(A)]}}");
        let template = format!("podTemplate: {{spec: {{initContainers: [{init}]}}}}");
        assert_refused(&template, "spec.podTemplate.spec.initContainers[0]", "128 KiB");
    }
}
