//! `muster validate`: every problem of every job, with no cluster.

use anyhow::Result;

use super::manifest::{self, Diagnostic, Manifest, Planned};
use super::output::{self, BAD, GOOD, count, paint};

pub fn run(options: &manifest::Options, namespace: Option<&str>) -> Result<u8> {
    let mut reading = options.read(namespace)?;
    if reading.manifests.iter().any(Manifest::has_parts) {
        output::note("reading the files as `muster submit` does: kubectl needs a whole job, with its kind");
    }
    let plans = reading.plan();
    let sweeps = plans.iter().filter(|planned| matches!(planned, Planned::Sweep(_))).count();
    let jobs = plans.len() - sweeps;
    let errors = reading.errors();

    let mut summary = vec![match errors {
        0 if sweeps == 0 => paint(GOOD, count(jobs, "valid job")),
        0 if jobs == 0 => paint(GOOD, count(sweeps, "valid sweep")),
        0 => paint(GOOD, format!("{}, {}", count(jobs, "valid job"), count(sweeps, "valid sweep"))),
        _ => paint(BAD, count(errors, "error")),
    }];
    let warnings = reading.diagnostics.len() - errors;
    summary.extend((warnings > 0).then(|| count(warnings, "warning")));
    summary.extend((reading.skipped > 0).then(|| count(reading.skipped, "other object") + " skipped"));

    let report: String = reading.diagnostics.iter().map(Diagnostic::show).collect();
    let printed = output::print_styled(report + &summary.join(", ") + "\n");
    // The verdict stands even if nobody reads to the end.
    if errors > 0 {
        return Ok(1);
    }
    printed?;
    Ok(0)
}
