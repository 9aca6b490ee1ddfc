//! Reads and writes a job's Workload. Kueue writes its status too, so it is never read from a cache.

use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::api::{self, Result};
use super::{Context, creation};
use crate::api::{Held, HeldKind};
use crate::lifecycle::Refusal;
use crate::plan::Plan;
use crate::render::{self, Attempt, Pods};
use crate::scheduling::kueue::{self, Admission, Standing, Workload};
use crate::scheduling::type_of;

/// `None` for a job that names no queue, and `Some(None)` for one that has no Workload yet.
pub async fn look(
    context: &Context,
    namespace: Option<&str>,
    held: Option<Held>,
) -> Result<Option<Option<Workload>>> {
    let Some(held) = held else { return Ok(None) };
    let workload = context.api.find(&api::path(type_of(held.kind), namespace, &held.name)).await?;
    if workload.is_some() {
        context.queue_in_use.notify_one();
    }
    Ok(Some(workload))
}

pub fn admission(workload: &Option<Workload>) -> Admission {
    workload.as_ref().map_or(Admission::Absent, Workload::admission)
}

pub async fn enqueue(context: &Context, plan: &Plan) -> Result<(), Refusal> {
    let priority = match kueue::priority_class(plan) {
        Some(class) => read(context, (class.api_version, class.kind), class.name).await?["value"].as_i64(),
        None => None,
    };
    let claims =
        render::held_objects(plan, 1).filter(|object| object["kind"] == type_of(HeldKind::ClaimTemplate).1);
    for object in claims.chain(kueue::workload(plan, &sample_pod(plan)?, priority)) {
        creation::ensure(context, object).await?;
    }
    Ok(())
}

/// What an admitted Workload adds to its pods.
pub async fn placement(
    context: &Context,
    plan: &Plan,
    workload: Option<&Workload>,
) -> Result<Value, Refusal> {
    let Some(workload) = workload else { return Ok(Value::Null) };
    let mut flavors = Vec::new();
    for name in workload.flavors() {
        flavors.push(read(context, (kueue::API_VERSION, "ResourceFlavor"), name).await?);
    }
    workload.placement(&flavors, &sample_pod(plan)?).map_err(Refusal::Invalid)
}

pub async fn tell(context: &Context, workload: Option<&Workload>, standing: Standing) -> Result<()> {
    let Some(told) = workload.and_then(|workload| workload.told(standing, Timestamp::now())) else {
        return Ok(());
    };
    let path = format!(
        "{}/{}/status",
        api::collection_of(&told),
        told["metadata"]["name"].as_str().unwrap_or_default()
    );
    context.api.replace::<IgnoredAny>(&path, &told).await.map(drop)
}

fn sample_pod(plan: &Plan) -> Result<Value, Refusal> {
    Pods::new(plan, &Attempt::first()).pod(0).map_err(|error| Refusal::Invalid(error.to_string()))
}

async fn read(context: &Context, kind: (&str, &str), name: &str) -> Result<Value, Refusal> {
    let why = match context.api.find(&api::path(kind, None, name)).await {
        Ok(Some(found)) => return Ok(found),
        Ok(None) => "this cluster has none of that name".into(),
        Err(error) if error.code() == Some(403) => format!("set the chart's rbac.clusterReads: {error}"),
        Err(error) => error.to_string(),
    };
    Err(Refusal::Denied(format!("Waiting for {} {name}: {why}", kind.1)))
}
