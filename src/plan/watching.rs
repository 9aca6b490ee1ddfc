//! The job's `metrics` and `logs`: how its agents watch the ranks.

use super::environment::Variables;
use super::pod::EffectivePod;
use super::{Findings, Identity, agent};
use crate::api::{Goal, MetricPattern, TrainingJobSpec};
use crate::protocol::{File, Logs, METRICS_FILE, Metrics, Pattern, Text, Track, compile_pattern, is_name};

const TOKEN_FILE: &str = "/muster/progress-token";
const NAME_RULE: &str = "a metric's name has at most 64 letters, digits and `_-./@`: write `_` for a space";

pub fn metrics(spec: &TrainingJobSpec, findings: &mut Findings) -> Metrics {
    if spec.metrics.is_some() {
        agent::require("spec.metrics", spec, findings);
    }
    let given = spec.metrics.clone().unwrap_or_default();
    let track = given.track.unwrap_or_default();
    if track.name.as_ref().is_some_and(|name| !is_name(name)) {
        findings.refuse("spec.metrics.track.name", NAME_RULE);
    }
    Metrics {
        auto: is_auto(spec),
        patterns: given
            .patterns
            .into_iter()
            .enumerate()
            .map(|(at, given)| pattern(at, given, findings))
            .collect(),
        total_steps: given.total_steps,
        track: Track { name: track.name, maximize: track.goal == Some(Goal::Maximize), steps: track.steps },
    }
}

fn is_auto(spec: &TrainingJobSpec) -> bool {
    spec.metrics.as_ref().and_then(|given| given.auto).unwrap_or(true)
}

fn pattern(index: usize, MetricPattern { name, pattern }: MetricPattern, findings: &mut Findings) -> Pattern {
    let (path, pattern) = (format!("spec.metrics.patterns[{index}]"), Pattern { name, pattern });
    if !is_name(&pattern.name) {
        findings.refuse(format!("{path}.name"), NAME_RULE);
    }
    let problem = match groups(&pattern.pattern) {
        Ok(1) => return pattern,
        Ok(0) => r"has no group: put the value in brackets, as in `loss ([\d.]+)`".into(),
        Ok(groups) => format!("has {groups} groups: keep the value's, and write the others as `(?:...)`"),
        Err(problem) => problem,
    };
    findings.refuse(format!("{path}.pattern"), problem);
    pattern
}

/// How many groups a regular expression has, or what is wrong with it.
pub fn groups(pattern: &str) -> Result<usize, String> {
    compile_pattern(pattern).map(|compiled| compiled.captures_len() - 1).map_err(|error| match error {
        regex::Error::CompiledTooBig(_) => "is too large once compiled: use smaller repeat counts".into(),
        error => {
            let error = error.to_string();
            format!("is not a regular expression: {}", error.rsplit("error: ").next().unwrap_or_default())
        }
    })
}

pub fn logs(
    spec: &TrainingJobSpec,
    identity: &Identity,
    pod: &EffectivePod,
    findings: &mut Findings,
) -> Logs {
    if spec.logs.is_some() {
        agent::require("spec.logs", spec, findings);
    }
    let given = spec.logs.clone().unwrap_or_default();
    let is_kept = |folder: &str| pod.mounts_over(folder) && !folder.split('/').any(|part| part == "..");
    if given.folder.as_ref().is_some_and(|folder| !is_kept(folder)) {
        let message = "is on none of the job's volumes, so it would go with the pod: \
                       give a path within one of spec.volumeMounts";
        findings.refuse("spec.logs.folder", message);
    }
    Logs {
        folder: given.folder.map(|folder| format!("{folder}/{}/run-{}", identity.name, identity.run)),
        omit_rank_prefix: given.rank_prefix == Some(false),
        bars_as_lines: true,
    }
}

/// What tells a program where to report.
pub fn variables(spec: &TrainingJobSpec) -> Variables {
    let mut env = Variables::default();
    env.defer("MUSTER_METRICS", Text::path(METRICS_FILE));
    if is_auto(spec) {
        env.defer_suggestion("KUBEFLOW_TRAINER_SERVER_URL", Text::template("{{progress_url}}"));
        env.defer_suggestion("KUBEFLOW_TRAINER_SERVER_TOKEN", Text::path(TOKEN_FILE));
        // Rich, which draws Lightning's bar, otherwise writes nothing to a pipe until the training has ended.
        env.defer_suggestion("TTY_COMPATIBLE", Text::literal(1));
        env.defer_suggestion("TTY_INTERACTIVE", Text::literal(1));
    }
    env
}

/// Transformers posts only if it has a token, though the endpoint needs none.
pub fn files(spec: &TrainingJobSpec) -> Vec<File> {
    Vec::from_iter(
        is_auto(spec).then(|| File { path: Text::path(TOKEN_FILE), content: Text::literal("none") }),
    )
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    #[test]
    fn a_pattern_must_compile_within_the_limit_and_have_one_group() {
        let job = |pattern: &str| format!("metrics: {{patterns: [{{name: a, pattern: '{pattern}'}}]}}");
        assert_eq!(planned(&job(r"(?i)\w+ (?:cost|error)\s+([-\d.e]+)")).metrics.patterns.len(), 1);
        for (pattern, why) in [
            ("loss", "has no group"),
            ("(a)(b)", "has 2 groups"),
            ("loss (", "unclosed group"),
            (r"(?<=loss )(\d+)", "look-around"),
            (r"((?:\w{999}){999})", "too large"),
        ] {
            assert_refused(&job(pattern), "spec.metrics.patterns[0].pattern", why);
        }
        assert_refused("metrics: {track: {name: val loss}}", "spec.metrics.track.name", "`_` for a space");
    }

    #[test]
    fn the_log_folder_must_be_on_a_volume() {
        let volume = "volumes: [{name: v, emptyDir: {}}], volumeMounts: [{name: v, mountPath: /out}]";
        let job = |folder: &str| format!("{volume}, logs: {{folder: {folder}}}");
        let plan = planned(&job("/out/logs"));
        assert_eq!(plan.logs.folder, Some(format!("/out/logs/{}/run-1", plan.identity.name)));
        for folder in ["/outside", "out/logs", "/out/../tmp"] {
            assert_refused(&job(folder), "spec.logs.folder", "none of the job's volumes");
        }
    }

    #[test]
    fn watching_needs_the_agent() {
        for (field, spec) in [
            ("spec.metrics", "metrics: {totalSteps: 9}"),
            ("spec.logs", "logs: {rankPrefix: false}"),
            ("spec.failurePolicy.stepTimeoutSeconds", "failurePolicy: {stepTimeoutSeconds: 9}"),
        ] {
            assert_refused(&format!("launcher: {{agent: false}}, {spec}"), field, "needs the agent");
        }
    }
}
