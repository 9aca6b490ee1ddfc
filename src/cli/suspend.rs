//! `muster suspend` and `muster resume`.

use anyhow::Result;
use serde_json::json;

use super::output;
use super::target::Target;

pub async fn run(target: &Target, suspend: bool) -> Result<()> {
    let (name, is_suspended, is_finished) = match target {
        Target::Job(job) => {
            let view = job.get().await?;
            (&job.name, Some(view.suspend), view.is_finished())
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
            let patch = json!({"spec": {"suspend": suspend}});
            match target {
                Target::Job(job) => job.patch(patch).await?,
                Target::Sweep(sweep) => sweep.patch(patch).await?,
            }
            if suspend { "suspended" } else { "resumed" }
        }
    };
    Ok(output::print(format!("{name} {effect}\n"))?)
}
