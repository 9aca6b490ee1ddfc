//! `muster restart`.

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::job::Handle;
use super::output;
use crate::api::RESTART_ANNOTATION;

pub async fn run(job: &Handle) -> Result<()> {
    let (view, name) = (job.get().await?, &job.name);
    ensure!(!view.suspend, "{name} is suspended: `muster resume {name}` starts it");
    job.patch(json!({"metadata": request()})).await?;
    let effect =
        if view.is_finished() { "will run again" } else { "will get new pods, with no restart charged" };
    Ok(output::print(format!("{name} {effect}\n"))?)
}

/// The metadata that asks for a restart.
pub fn request() -> Value {
    json!({"annotations": {RESTART_ANNOTATION: Timestamp::now().to_string()}})
}
