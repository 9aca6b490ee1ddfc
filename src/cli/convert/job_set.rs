//! A JobSet of one replicated job.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::hosts::Hosts;
use super::part::Part;
use super::pod;
use crate::api::MAIN_CONTAINER;

pub fn convert(mut source: Part, name: &str) -> Result<Value> {
    let mut roles = source.list("replicatedJobs");
    let (Some(mut role), []) = (roles.pop(), &roles[..]) else {
        bail!(
            "a TrainingJob has one kind of pod: only a JobSet with one item in spec.replicatedJobs converts"
        );
    };
    let prefix = format!("{name}-{}-", role.take("name").as_str().unwrap_or_default());
    let jobs = role.number("replicas").unwrap_or(1);
    let mut template = role.part("template");
    let mut job = template.part("spec");
    let pods = job.number("parallelism").unwrap_or(1);
    if job.number("completions").is_some_and(|completions| completions != pods) {
        bail!("completions differs from parallelism, so these pods are no gang: keep them in a Job");
    }
    job.take("completionMode");

    let mut spec =
        pod::convert(job.part("template"), MAIN_CONTAINER, &Hosts { first: format!("{prefix}0-0"), prefix })?;
    pod::refuse_claimed_volumes(&source, &spec)?;
    spec["replicas"] = jobs.saturating_mul(pods).into();
    spec["launcher"]["type"] = "PerPod".into();
    pod::keep_completion_index(&mut spec);
    if jobs > 1 {
        role.note(
            "replicas",
            "these jobs are now one gang, and JOB_COMPLETION_INDEX counts through all of it",
        );
        if spec["accelerator"]["type"] == "TPU" {
            spec["accelerator"]["slices"] = jobs.into();
        }
    }

    let mut policy = source.part("failurePolicy");
    spec["failurePolicy"] = json!({"maxRestarts": policy.number("maxRestarts").unwrap_or(0)});
    policy.skip(
        "rules",
        "preemption costs no restart; see spec.failurePolicy.fatalExitCodes and freeExitCodes",
    );
    policy.skip(
        "restartStrategy",
        "muster restarts in place unless spec.failurePolicy.restartStrategy says otherwise",
    );
    if job.number("backoffLimit") != Some(0) {
        job.note(
            "backoffLimit",
            "a failed pod is no longer tried again alone: see spec.failurePolicy.maxRestarts",
        );
    }
    spec["activeDeadlineSeconds"] = job.take("activeDeadlineSeconds");
    for field in ["suspend", "ttlSecondsAfterFinished"] {
        spec[field] = source.take(field);
    }
    source.skip("network", "muster makes its own Service");
    source.skip("coordinator", "$(MASTER_ADDR) names replica 0");
    source.skip("successPolicy", "the job succeeds when every rank has exited 0");
    Ok(spec)
}
