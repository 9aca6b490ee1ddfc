//! Makes an attempt's objects and pods.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::Secret;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::objects::{self, refusal, render_with};
use super::{CONCURRENT_PODS, Context, Key, workload};
use crate::api::{HeldKind, TrainingJobStatus};
use crate::lifecycle::{Refusal, Run, SecretState};
use crate::plan::Plan;
use crate::protocol::Keys;
use crate::render::{self, Attempt, Pods};
use crate::stored::StoredPod;

/// The pods that one job renders at a time, and those that it has in flight, each stay near this size.
const BATCH_BYTES: usize = 256 << 10;

/// What the numbers of the pods to make count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Replica,
    Spare,
}

/// One pod's objects, as JSON.
struct Rendered {
    name: String,
    /// Its volume claims, each with its name.
    claims: Vec<(String, String)>,
    pod: String,
}

impl Rendered {
    fn bytes(&self) -> usize {
        self.pod.len() + self.claims.iter().map(|(_, json)| json.len()).sum::<usize>()
    }
}

pub async fn create(
    context: Context<'_>,
    plan: &Arc<Plan>,
    replicas: &[u32],
    secret_state: &mut Option<SecretState>,
) -> Result<(), Refusal> {
    let (number, status) = (context.status.attempt, context.status);
    let (early, last) = replicas.split_at(pods_before_headless_service(plan, status, replicas.len()));
    let mut headless = render::headless_service(plan, number);
    let mut others =
        render_with(context.turn, plan, move |plan| Ok(render::held_objects(plan, number))).await?;
    if early.is_empty()
        && let Some(service) = headless.take()
    {
        others.insert(0, (HeldKind::Service, service));
    }
    let others = others.into_iter().map(|(kind, object)| objects::ensure(context, kind, object));
    let (secret, others) = tokio::join!(ensure_secret(context, plan, replicas), join_all(others));
    *secret_state = secret?;
    let addresses = others.into_iter().collect::<Result<Vec<_>, _>>()?;
    let attempt = attempt(context, plan, addresses.into_iter().flatten().next()).await?;
    if let Some(service) = headless {
        create_pods(context, plan, &attempt, Kind::Replica, early).await?;
        objects::ensure(context, HeldKind::Service, service).await?;
    }
    create_pods(context, plan, &attempt, Kind::Replica, last).await?;
    // The gang can train without this.
    if let Err(error) = workload::tie_to_pods(context, plan).await {
        tracing::warn!(%error, "if the job is deleted, its quota will go before its pods");
    }
    Ok(())
}

pub async fn attempt(
    context: Context<'_>,
    plan: &Arc<Plan>,
    leader_address: Option<String>,
) -> Result<Attempt, Refusal> {
    let run = Run::from(context.status);
    let lost = run.gang.replaced.iter().filter(|replaced| replaced.lost);
    Ok(Attempt {
        number: run.attempt_number,
        counters: run.ledger.agents_counters(),
        leader_address,
        placement: workload::placement(context, plan).await?,
        replacements: run.replacements(),
        lost_replicas: lost.map(|replaced| replaced.replica).collect(),
        avoided_nodes: run.ledger.nodes.avoided,
    })
}

/// Kubernetes' endpoint controllers go through all of a Service's pods at each new one, which for a large gang
/// is as much work as making them. So most of the missing pods are made before the Service.
fn pods_before_headless_service(plan: &Plan, status: &TrainingJobStatus, missing: usize) -> usize {
    // What ended the last attempt may have been a refusal of this very Service.
    let never_ran = status.attempt > 1 && status.start_time.is_none();
    // Without the agent, ranks look each other's names up as soon as they start.
    if plan.agent && !never_ran { missing.saturating_sub(100) } else { 0 }
}

/// The operator may not read a Secret, so it always tries to create it, if the job needs one.
async fn ensure_secret(
    context: Context<'_>,
    plan: &Plan,
    missing: &[u32],
) -> Result<Option<SecretState>, Refusal> {
    if !plan.needs_keys() {
        return Ok(None);
    }
    let keys =
        Keys::generate().map_err(|error| Refusal::Failed(format!("cannot make the job's keys: {error}")))?;
    let secret = render::secret(plan, &keys).to_string();
    match context.of::<Secret>().create::<IgnoredAny>(secret).await {
        Ok(_) if missing.len() < plan.replicas as usize => Ok(Some(SecretState::Replaced)),
        Ok(_) => Ok(Some(SecretState::Present)),
        Err(error) if error.exists() || (error.may_exist() && context.status.progress.has_secret) => {
            Ok(Some(SecretState::Present))
        }
        Err(error) => Err(refusal("Secret", &error)),
    }
}

/// One pod goes first and each success allows three more, so a refusal costs few requests.
pub async fn create_pods(
    context: Context<'_>,
    plan: &Arc<Plan>,
    attempt: &Attempt,
    kind: Kind,
    mut numbers: &[u32],
) -> Result<(), Refusal> {
    let (mut rendered, mut sent) = (VecDeque::new(), FuturesUnordered::new());
    let (mut result, mut allowed) = (Ok(()), 1);
    loop {
        while allowed > 0 && result.is_ok() && !is_outdated(context) && !context.turn.should_yield() {
            if rendered.is_empty() && !numbers.is_empty() {
                let (attempt, rest) = (attempt.clone(), numbers.to_vec());
                let render = move |plan: &Plan| render_batch(plan, &attempt, kind, &rest);
                match render_with(context.turn, plan, render).await {
                    Ok(batch) => rendered = batch,
                    Err(refusal) => result = Err(refusal),
                }
                numbers = &numbers[rendered.len()..];
            }
            let Some(next) = rendered.pop_front() else { break };
            let most_in_flight = (BATCH_BYTES / next.bytes()).min(CONCURRENT_PODS);
            context.turn.count_sent(next.bytes());
            sent.push(create_pod(context, next));
            allowed = if sent.len() < most_in_flight { allowed - 1 } else { 0 };
        }
        // Those on their way are awaited, so that the next decision knows of every pod.
        let Some(answer) = sent.next().await else { return result };
        result = result.and(answer);
        allowed = 3;
    }
}

/// The first few of these pods, as JSON.
fn render_batch(
    plan: &Plan,
    attempt: &Attempt,
    kind: Kind,
    numbers: &[u32],
) -> Result<VecDeque<Rendered>, Refusal> {
    let named = |object: Value| {
        (object["metadata"]["name"].as_str().unwrap_or_default().to_owned(), object.to_string())
    };
    let (pods, mut batch, mut bytes) = (Pods::new(plan, attempt), VecDeque::new(), 0);
    for &number in numbers {
        let pod = if kind == Kind::Spare { pods.spare(number) } else { pods.pod(number) };
        let (name, pod) = named(pod.map_err(|error| Refusal::Invalid(error.to_string()))?);
        // A job with spares has no claims.
        let next = Rendered { name, claims: render::volume_claims(plan, number).map(named).collect(), pod };
        bytes += next.bytes();
        batch.push_back(next);
        if bytes >= BATCH_BYTES {
            break;
        }
    }
    Ok(batch)
}

/// A large gang takes long to make, and its job may be edited or deleted meanwhile.
fn is_outdated(Context { cache, job, .. }: Context) -> bool {
    let Some(latest) = cache.jobs.store.get(&Key::from_obj(job)) else { return true };
    latest.metadata.uid != job.metadata.uid || latest.metadata.generation > job.metadata.generation
}

async fn create_pod(context: Context<'_>, Rendered { name, claims, pod }: Rendered) -> Result<(), Refusal> {
    for (name, json) in claims {
        objects::ensure_claim(context, &name, json).await?;
    }
    let pods = context.of::<StoredPod>();
    let made = match pods.create(pod).await {
        // An earlier request got through, though its answer did not.
        Err(error) if error.exists() => pods.get(&name).await,
        result => result,
    };
    context.cache.pods.lock().record_answer(&made.map_err(|error| refusal("Pod", &error))?);
    Ok(())
}
