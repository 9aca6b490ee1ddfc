//! Checks a sweep, and its job at the corners of the space, so that a bad value is found before a device is used.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::job::check_and_plan;
use super::{metadata, schema};
use crate::api::TrainingSweepStatus;
use crate::cli::parameters::in_full;
use crate::json::put;
use crate::plan::{self, Findings, Identity, Problem, QUEUE_LABEL, Site};
use crate::sweep::{self, MAX_SPEC_BYTES, SweepPlan, Values};

/// About how many pairs of a corner and a size are planned, besides all the sizes of the first corner.
const MAX_PAIRS: usize = 2000;

pub fn check_and_plan_sweep(mut json: Value, site: &Site, findings: &mut Findings) -> Option<SweepPlan> {
    if json["spec"].to_string().len() > MAX_SPEC_BYTES {
        findings.errors.push(sweep::too_large());
        return None;
    }
    let dropped = schema::check_sweep(&mut json, findings);
    metadata::check(&json, findings);
    if json["metadata"]["labels"].get(QUEUE_LABEL).is_some()
        && json["spec"]["job"]["metadata"]["labels"].get(QUEUE_LABEL).is_none()
    {
        findings.warn(
            "metadata.labels",
            format!("{QUEUE_LABEL} queues no trial here: move it to spec.job.metadata.labels"),
        );
    }
    let identity = Identity::new(&serde_json::from_value(json["metadata"].clone()).unwrap_or_default(), 1);
    identity.check(findings);
    // A dropped field would be reported again, for being absent.
    if !dropped.is_empty() {
        return None;
    }
    let planned = sweep::plan(&identity.name, "", &json["spec"], &TrainingSweepStatus::default());
    let plan = planned.map_err(|problems| findings.errors.extend(problems)).ok()?;
    findings.warnings.extend(plan.warnings.clone());
    check_corners(&plan, site, findings);
    findings.errors.is_empty().then_some(plan)
}

fn check_corners(plan: &SweepPlan, site: &Site, findings: &mut Findings) {
    let corners = plan.space.corners();
    // By field and by whether it is an error: the first problem, its corner, and how many corners have one.
    let mut found = BTreeMap::<(String, bool), (String, &Values, usize)>::new();
    let mut sizes = None;
    for corner in &corners {
        let (mut job, mut own) = (sweep::manifest(plan, "", corner), Findings::default());
        // A bad name has been reported for the sweep, and should not be again for its trials.
        let name = if findings.errors.is_empty() { &plan.name } else { "a" };
        put(&mut job, &["metadata", "name"], format!("{name:.58}-1").into());
        match &sizes {
            None => sizes = some_sizes(&job, site, MAX_PAIRS / corners.len()),
            Some(sizes) if job["spec"]["elastic"].is_object() => {
                job["spec"]["elastic"]["sizes"] = json!(sizes)
            }
            Some(_) => {}
        }
        check_and_plan(job, site, &mut own);
        let errors = own.errors.into_iter().map(|error| (error, true));
        let problems = errors.chain(own.warnings.into_iter().map(|warning| (warning, false)));
        for (Problem { field, message }, is_error) in problems {
            found.entry((field, is_error)).or_insert((message, corner, 0)).2 += 1;
        }
    }
    for ((field, is_error), (mut message, corner, count)) in found {
        if count < corners.len() {
            message = format!("with {}: {message}", in_full(corner));
        }
        let field = match field.strip_prefix("spec.hyperparameters.").filter(|key| corner.contains_key(*key))
        {
            Some(key) => format!("spec.parameters.{key}"),
            None => format!("spec.job.{field}"),
        };
        if is_error { findings.refuse(field, message) } else { findings.warn(field, message) }
    }
}

/// About so many of the sizes at which a valid job may run, with the least and the greatest among them.
fn some_sizes(job: &Value, site: &Site, most: usize) -> Option<BTreeSet<u32>> {
    let elastic = plan::plan_at(&serde_json::from_value(job.clone()).ok()?, 1, None, site).ok()?.elastic;
    let spaced = elastic.sizes.iter().step_by(elastic.sizes.len().div_ceil(most.max(1)));
    Some(spaced.copied().chain([elastic.wanted()]).collect())
}
