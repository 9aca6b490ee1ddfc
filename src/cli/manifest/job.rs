//! Checks one job as the API server and the operator would, and plans it.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use serde_json::Value;

use super::{metadata, pod, schema};
use crate::plan::{self, Findings, Plan, Problem, Site};

/// Plans a job that muster has made from a valid one.
pub fn plan(json: Value, site: &Site) -> Result<Plan> {
    let planned = plan::plan(&serde_json::from_value(json)?, 1, site);
    planned
        .map_err(|problems| anyhow!("{}", Vec::from_iter(problems.iter().map(Problem::to_string)).join("; ")))
}

/// The plan, if the job is valid. Every problem joins the findings.
pub fn check_and_plan(mut json: Value, site: &Site, findings: &mut Findings) -> Option<Plan> {
    if !metadata::check_size(&json, findings) {
        return None;
    }
    let dropped = schema::check(&mut json, findings);
    metadata::check(&json, findings);
    json.as_object_mut()?.entry("metadata").or_insert_with(|| serde_json::json!({}));
    let planned = match serde_path_to_error::deserialize(json) {
        Ok(job) => plan::plan(&job, 1, site).map(|plan| (job.spec, plan)),
        Err(_) if !dropped.is_empty() => return None,
        Err(error) => {
            Err(vec![Problem { field: error.path().to_string(), message: error.inner().to_string() }])
        }
    };
    // A dropped field would be reported again, for being absent.
    let dropped: BTreeSet<_> = dropped.iter().map(|field| section(field)).collect();
    let fresh = |problem: &Problem| !dropped.contains(&section(&problem.field));
    match planned {
        Ok((spec, plan)) => {
            if dropped.is_empty() {
                pod::check(&spec, &plan, findings);
            }
            findings.warnings.extend(plan.warnings.iter().filter(|warning| fresh(warning)).cloned());
            findings.errors.is_empty().then_some(plan)
        }
        Err(problems) => {
            findings.errors.extend(problems.into_iter().filter(fresh));
            None
        }
    }
}

/// The first two steps of a path, such as `spec` and `env`.
fn section(field: &str) -> Vec<&str> {
    field.split(['.', '[']).take(2).collect()
}
