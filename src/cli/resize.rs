//! `muster resize`.

use anyhow::{Result, anyhow, ensure};
use serde_json::json;

use super::cluster;
use super::output::{self, count};
use super::target::Name;
use crate::client::{JobView, problems};
use crate::plan::{Plan, Site, plan};
use crate::suggest::one_of;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    name: Name,
    /// The number of replicas that the job should have
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    replicas: u32,
}

pub async fn run(Options { name, replicas }: &Options, cluster: &cluster::Options) -> Result<()> {
    let (handle, size) = (name.find(cluster).await?, *replicas);
    let (stored, name) = (handle.get_stored().await?, &handle.name);
    let refusal =
        |found: Vec<_>| anyhow!("{name} cannot have {}: {}", count(size, "replica"), problems(&found));
    let mut job = stored.parse().map_err(refusal)?;
    let elastic = job.spec.elastic.get_or_insert_default();
    let least = elastic.min_replicas.unwrap_or(1);
    ensure!(
        size >= least,
        "{name} needs at least {}: lower spec.elastic.minReplicas first",
        count(least, "replica")
    );
    let sizes: Vec<_> = elastic.sizes.iter().filter(|size| **size >= least).collect();
    ensure!(
        elastic.sizes.is_empty() || sizes.contains(&&size),
        "{name} may have {} replicas: choose one of those, or add {size} to spec.elastic.sizes",
        one_of(&sizes)
    );
    elastic.max_replicas = Some(size);
    let planned = plan(&job, 1, &Site::unknown()).map_err(refusal)?;
    let view = handle.get_with_pods().await?;
    handle.patch(json!({"spec": {"elastic": {"maxReplicas": size}}})).await?;

    let effect = effect(&view, &planned);
    Ok(output::print(format!("{name} {effect}\n"))?)
}

/// What the job will do about the size in the plan.
fn effect(view: &JobView, plan: &Plan) -> String {
    let (size, wanted) = (plan.replicas, count(plan.replicas, "replica"));
    let restart = plan.scheduling.kueue.as_ref().map(|_| format!("`muster restart {}`", view.name));
    match (view.size, restart) {
        _ if view.is_finished() => format!("has finished, and will have {wanted} if it runs again"),
        (None, _) => format!("will start with up to {wanted}"),
        (Some(present), _) if size == present => format!("has {wanted} already"),
        (Some(present), None) if !view.can_resize_in_place => {
            format!(
                "will stop now, and go from {present} to {wanted} in all new pods: its present ones cannot be resized"
            )
        }
        (Some(present), None) if size < present => format!("will shrink from {present} to {wanted}"),
        (Some(present), Some(restart)) if size < present => {
            format!("will shrink from {present} to {wanted}. It keeps its quota until {restart}")
        }
        (Some(present), Some(restart)) => {
            format!(
                "will grow from {present} to {wanted} if its queue admitted that many. If not, {restart} queues it again"
            )
        }
        (Some(present), None) => format!(
            "will grow from {present} to {wanted}, once the new pods are ready and the ranks have run for {} s",
            plan.elastic.grow_after_seconds
        ),
    }
}
