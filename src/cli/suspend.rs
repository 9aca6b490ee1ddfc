//! `muster suspend` and `muster resume`.

use anyhow::Result;
use serde_json::json;

use super::target::Target;
use super::{output, restart};

pub async fn run(target: &Target, suspend: bool) -> Result<()> {
    let mut patch = json!({"spec": {"suspend": suspend}});
    let (name, is_suspended, is_finished) = match target {
        Target::Job(job) => {
            let view = job.get().await?;
            let lifts_rule = view.suspended_by_rule && !suspend;
            if lifts_rule {
                patch["metadata"] = restart::request();
            }
            (&job.name, Some(view.suspend || lifts_rule), view.is_finished())
        }
        Target::Sweep(sweep) => {
            let view = sweep.get().await?;
            // A spec that this version cannot plan is patched either way.
            (&sweep.name, view.plan.as_ref().map(|plan| plan.suspend), view.is_finished())
        }
    };
    let effect = match (suspend, is_suspended) {
        (true, _) if is_finished => "has finished, so there is nothing to suspend",
        (true, Some(true)) => "is suspended already",
        (false, Some(false)) => "is not suspended",
        _ => {
            match target {
                Target::Job(job) => job.patch(patch).await?,
                Target::Sweep(sweep) => sweep.patch(patch).await?,
            }
            if suspend { "suspended" } else { "resumed" }
        }
    };
    Ok(output::print(format!("{name} {effect}\n"))?)
}
