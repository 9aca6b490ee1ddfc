//! Reads and writes a job's Workload, and reads the objects that Kueue's admission refers to.

use k8s_openapi::api::coordination::v1::Lease;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Pass;
use super::objects::{self, Maker};
use crate::api::{Held, HeldKind};
use crate::lifecycle::{DefaultQueue, Refusal};
use crate::operator::api::{Api, Error, Result};
use crate::operator::now;
use crate::plan::{Plan, QUEUE_LABEL};
use crate::render::{self, Attempt, Pods};
use crate::scheduling::kueue::{self, Admission, Workload, WorkloadState};
use crate::scheduling::priority::{self, Priority};
use crate::scheduling::quota_lease;
use crate::stored::StoredJob;

const DEFAULT_QUEUE: &str = "default";

/// Kueue writes a Workload's status too, so it is never read from a cache.
pub async fn observe(pass: &Pass<'_>, held: Option<Held>) -> (Option<Admission>, Option<Workload>) {
    let Some(held) = held else { return (None, None) };
    match pass.objects(held.kind).find::<Workload>(&held.name).await {
        Ok(Some(workload)) => {
            let _ = pass.cache.kueue_in_use.set(());
            (Some(workload.admission()), Some(workload))
        }
        Ok(None) => (Some(Admission::Absent), None),
        Err(error) => (Some(Admission::Unknown(error.to_string())), None),
    }
}

/// Looks for the LocalQueue that takes the namespace's unlabelled jobs.
pub async fn default_queue(pass: &Pass<'_>) -> DefaultQueue {
    let queues = pass.api.of_type((kueue::API_VERSION, "LocalQueue"), pass.job.namespace());
    match queues.find::<IgnoredAny>(DEFAULT_QUEUE).await {
        Ok(Some(_)) => DefaultQueue::Found,
        Ok(None) => DefaultQueue::Absent,
        // An admin who uses no Kueue may withhold this permission, and that must not stop every job.
        Err(error) if error.code() == Some(403) => DefaultQueue::Absent,
        Err(error) => DefaultQueue::Unreadable(format!("cannot look for a default LocalQueue: {error}")),
    }
}

/// Labels the job, as Kueue's webhook does its own kinds. Only the label stops Kueue from queueing each pod alone.
pub async fn join_default_queue(pass: &Pass<'_>) -> Result<()> {
    let version = &pass.job.metadata.resource_version;
    let patch = json!({"metadata": {"resourceVersion": version, "labels": {QUEUE_LABEL: DEFAULT_QUEUE}}});
    pass.of::<StoredJob>().patch::<IgnoredAny>(pass.job.name(), &patch).await.and(Ok(()))
}

pub async fn create(maker: Maker<'_>) -> Result<(), Refusal> {
    let priority = find_priority(&maker.api, maker.plan).await?;
    // A job that is only being resumed does not wait for other nodes.
    let is_recovering = maker.status.progress.down_time.is_some();
    let avoided_nodes = if is_recovering { maker.status.avoided_nodes.clone() } else { Vec::new() };
    let rendered = maker.render(move |plan| {
        let claims =
            render::held_objects(plan, 1).into_iter().filter(|(kind, _)| *kind == HeldKind::ClaimTemplate);
        let mut workload = kueue::workload(plan, &sample_pod(plan)?, Some(&priority));
        if let Some(workload) = &mut workload {
            kueue::exclude_nodes(workload, &avoided_nodes);
        }
        Ok(Vec::from_iter(claims.chain(workload.map(|workload| (HeldKind::Workload, workload)))))
    });
    for (kind, object) in rendered.await? {
        objects::ensure(maker.pass, kind, object).await?;
    }
    Ok(())
}

pub async fn allow_avoided_nodes(maker: Maker<'_>) -> Result<()> {
    let plain = maker.render(|plan| Ok(kueue::workload(plan, &sample_pod(plan)?, None))).await;
    let plain = plain.map_err(|refusal| Error::other(refusal.why()))?;
    let Some((workload, plain)) = maker.workload.as_ref().zip(plain) else { return Ok(()) };
    let patch = workload.without_exclusion(&plain);
    maker.objects(HeldKind::Workload).patch::<IgnoredAny>(workload.name(), &patch).await.and(Ok(()))
}

async fn find_priority(api: &Api, plan: &Plan) -> Result<Priority, Refusal> {
    if let Some((kind, name)) = priority::named_class(plan) {
        return Ok(Priority::of(kind, &read(api, kind, name).await?));
    }
    let mut defaults = Vec::new();
    let keep_default = |class: Value| defaults.extend(Priority::by_default(&class));
    match api.of_type(priority::POD_CLASS, None).list("", keep_default).await {
        // An operator that is confined to some namespaces may not know the default class.
        Err(error) if error.code() != Some(403) => {
            Err(Refusal::Failed(format!("Cannot look for the default PriorityClass: {error}")))
        }
        // Of two defaults, Kueue takes the lower.
        _ => Ok(defaults.into_iter().min_by_key(|priority| priority.value).unwrap_or_default()),
    }
}

/// What an admitted Workload adds to its pods.
pub async fn placement(maker: Maker<'_>) -> Result<Value, Refusal> {
    let Some(workload) = &maker.workload else { return Ok(Value::Null) };
    let mut flavors = Vec::new();
    for name in workload.flavors() {
        flavors.push(read(&maker.api, (kueue::API_VERSION, "ResourceFlavor"), name).await?);
    }
    workload.placement(&flavors, &maker.render(sample_pod).await?).map_err(Refusal::Invalid)
}

/// Makes the Workload outlast a deleted job for as long as the current attempt's pods do.
pub async fn tie_to_pods(maker: Maker<'_>) -> Result<()> {
    let Some(workload) = &maker.workload else { return Ok(()) };
    let mut pods = maker.cache.pods.lock().pods(&maker.key);
    let (identity, attempt) = (&maker.plan.identity, maker.status.attempt);
    let attempt_id = identity.attempt_id(attempt);
    pods.retain(|pod| *pod.attempt_id == attempt_id && !pod.gone);
    pods.sort_by_key(|pod| pod.member);
    let pods = pods.iter().map(|pod| (&*pod.name, &*pod.uid));
    let Some(lease) = quota_lease::lease(identity, attempt, pods) else { return Ok(()) };
    match maker.of::<Lease>().create::<Value>(lease.to_string()).await {
        Ok(lease) => set_lease(maker.pass, workload, Some(&lease)).await,
        Err(error) if error.exists() => Ok(()),
        Err(error) => Err(error),
    }
}

async fn set_lease(pass: &Pass<'_>, workload: &Workload, lease: Option<&Value>) -> Result<()> {
    if let Some(patch) = quota_lease::owners_patch(workload.metadata(), lease) {
        pass.objects(HeldKind::Workload).patch::<IgnoredAny>(workload.name(), &patch).await?;
    }
    Ok(())
}

pub async fn update(pass: &Pass<'_>, workload: Option<&Workload>, state: WorkloadState) -> Result<()> {
    let Some(workload) = workload else { return Ok(()) };
    if let Some(updated) = workload.with_state(state, now()) {
        pass.objects(HeldKind::Workload).replace_status(workload.name(), &updated).await?;
    }
    // A pod on a dead node may stay for ever, and must not keep a deleted job in the queue.
    if state == WorkloadState::Vacated { set_lease(pass, workload, None).await } else { Ok(()) }
}

fn sample_pod(plan: &Plan) -> Result<Value, Refusal> {
    Pods::new(plan, &Attempt::first()).pod(0).map_err(|error| Refusal::Invalid(error.to_string()))
}

async fn read(api: &Api, kind: (&str, &str), name: &str) -> Result<Value, Refusal> {
    let why = match api.of_type(kind, None).find(name).await {
        Ok(Some(found)) => return Ok(found),
        Ok(None) => "this cluster has none of that name".into(),
        Err(error) if error.code() == Some(403) => format!("set the chart's rbac.clusterReads: {error}"),
        Err(error) => error.to_string(),
    };
    Err(Refusal::Denied(format!("Waiting for {} {name}: {why}", kind.1)))
}
