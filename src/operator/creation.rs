//! Makes an attempt's objects, and puts the API server's refusals into words.

use futures::future::join_all;
use futures::{StreamExt, stream};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::actions::{CONCURRENT_PODS, Hands};
use super::api::{self, Error};
use super::job::StoredJob;
use super::pod::{self, StoredPod};
use super::{Context, lock, queue};
use crate::api::TrainingJobStatus;
use crate::lifecycle::{Refusal, counters};
use crate::plan::Plan;
use crate::protocol::Keys;
use crate::render::{self, Attempt, Pods};

pub async fn create(
    hands: &Hands<'_>,
    plan: &Plan,
    replicas: &[u32],
    has_secret: &mut bool,
) -> Result<(), Refusal> {
    let (context, number) = (hands.context, hands.status.attempt);
    let (early, last) = replicas.split_at(pods_before_names(plan, hands.status, replicas.len()));
    let mut headless = render::headless_service(plan, number);
    let others = headless.take_if(|_| early.is_empty()).into_iter().chain(render::held_objects(plan, number));
    let others = others.map(|object| ensure(context, object));
    let (secret, others) = tokio::join!(offer_keys(hands, plan), join_all(others));
    *has_secret = secret?;
    let addresses = others.into_iter().collect::<Result<Vec<_>, _>>()?;
    let attempt = Attempt {
        number,
        counters: counters(hands.status),
        leader_address: addresses.into_iter().flatten().next(),
        placement: queue::placement(context, plan, hands.workload.as_ref()).await?,
    };
    let pods = Pods::new(plan, &attempt);
    if let Some(headless) = headless {
        create_pods(hands, &pods, early).await?;
        ensure(context, headless).await?;
    }
    create_pods(hands, &pods, last).await
}

/// How many of the missing pods to make before the headless Service. Kubernetes' endpoint controllers go through
/// all of a Service's pods at each new one, which for a large gang is as much work as making them.
fn pods_before_names(plan: &Plan, status: &TrainingJobStatus, missing: usize) -> usize {
    // What ended the last attempt may have been a refusal of this very Service.
    let never_ran = status.attempt > 1 && status.start_time.is_none();
    // Without the agent, ranks look each other's names up as soon as they start.
    if plan.agent && !never_ran { missing.saturating_sub(100) } else { 0 }
}

/// One pod goes first and each success allows three more, so a refusal costs few requests.
async fn create_pods(hands: &Hands<'_>, pods: &Pods<'_>, replicas: &[u32]) -> Result<(), Refusal> {
    let mut waiting = replicas.iter().copied().take_while(|_| !has_moved_on(hands.context, hands.job));
    let mut sent =
        stream::FuturesUnordered::from_iter(waiting.next().map(|replica| create_pod(hands, pods, replica)));
    let mut refusal = None;
    while let Some(result) = sent.next().await {
        // Those on their way are awaited, so that the next decision knows of every pod.
        refusal = refusal.or(result.err());
        if refusal.is_none() {
            let room = CONCURRENT_PODS.saturating_sub(sent.len()).min(3);
            sent.extend(waiting.by_ref().take(room).map(|replica| create_pod(hands, pods, replica)));
        }
    }
    refusal.map_or(Ok(()), Err)
}

/// Returns whether the job has a Secret. The operator cannot read one, so the first offer of keys stands.
async fn offer_keys(hands: &Hands<'_>, plan: &Plan) -> Result<bool, Refusal> {
    if !render::needs_keys(plan) {
        return Ok(false);
    }
    let keys =
        Keys::generate().map_err(|error| Refusal::Failed(format!("cannot make the job's keys: {error}")))?;
    match hands.context.api.create::<IgnoredAny>(render::secret(plan, &keys)).await {
        Err(error) if exists(&error) || (may_exist(&error) && hands.status.progress.has_secret) => Ok(true),
        result => result.map(|_| true).map_err(|error| refusal("Secret", &error)),
    }
}

/// A large gang takes long to make, and its job may be edited or deleted meanwhile.
fn has_moved_on(context: &Context, job: &StoredJob) -> bool {
    let latest = context.jobs.get(&kube::runtime::reflector::ObjectRef::from_obj(job));
    latest.is_none_or(|latest| {
        latest.metadata.uid != job.metadata.uid || latest.metadata.generation > job.metadata.generation
    })
}

async fn create_pod(hands: &Hands<'_>, pods: &Pods<'_>, replica: u32) -> Result<(), Refusal> {
    let api = &hands.context.api;
    let pod = pods.pod(replica).map_err(|error| Refusal::Invalid(error.to_string()))?;
    let path =
        api::path(pod::KIND, hands.job.namespace(), pod["metadata"]["name"].as_str().unwrap_or_default());
    let made: StoredPod = match api.create(pod).await {
        // An earlier request got through, though its answer did not.
        Err(error) if exists(&error) => api.read(&path).await,
        result => result,
    }
    .map_err(|error| refusal("Pod", &error))?;
    lock(&hands.context.index).anticipate(&made);
    Ok(())
}

/// Makes an object unless it exists. Returns its address, if it is a Service with one.
pub async fn ensure(context: &Context, object: Value) -> Result<Option<String>, Refusal> {
    let kind = object["kind"].as_str().unwrap_or_default().to_owned();
    let path = format!(
        "{}/{}",
        api::collection_of(&object),
        object["metadata"]["name"].as_str().unwrap_or_default()
    );
    let api_version = object["apiVersion"].as_str().unwrap_or_default().to_owned();
    let selector = object["spec"]["selector"].clone();
    let made: api::Result<Value> = match context.api.create(object).await {
        Err(error) if may_exist(&error) => {
            let found = match &*kind {
                "Service" => context.api.patch(&path, &json!({"spec": {"selector": selector}})).await,
                _ => context.api.find(&path).await,
            };
            found.and_then(|found| found.ok_or(error))
        }
        result => result,
    };
    let made = made.map_err(|error| match error.code() {
        Some(404) => Refusal::Denied(format!(
            "Waiting for {kind} of {api_version}, which this cluster lacks: install its controller"
        )),
        _ => refusal(&kind, &error),
    })?;
    let address = made["spec"]["clusterIP"].as_str();
    Ok(address.filter(|address| *address != "None").map(str::to_owned))
}

fn exists(error: &Error) -> bool {
    matches!(error, Error::Refused(status) if status.is_already_exists())
}

/// A full quota refuses an object before the API server looks whether that very object fills it.
fn may_exist(error: &Error) -> bool {
    exists(error) || error.code() == Some(403)
}

pub fn refusal(kind: &str, error: &Error) -> Refusal {
    let Error::Refused(status) = error else {
        return Refusal::Failed(format!("Cannot create a {kind}: {error}"));
    };
    let message = format!("The API server refused a {kind}: {error}");
    // Admission policies answer with these codes too, but name no field, and an admin can change them.
    let names_field =
        status.details.iter().flat_map(|details| &details.causes).any(|cause| !cause.field.is_empty());
    match status.code {
        400 if status.message.contains("cannot be handled as") => {
            Refusal::Invalid(malformed(kind, &status.message))
        }
        422 if names_field => Refusal::Invalid(malformed(kind, &status.message)),
        400 | 403 | 404 | 413 | 422 => Refusal::Denied(message),
        _ => Refusal::Failed(message),
    }
}

/// The API server names the pod's fields. Only `volumes` and `podTemplate` can bring it one that it does not know.
fn malformed(kind: &str, message: &str) -> String {
    let Some((_, unknown)) = message.split_once("strict decoding error: ").filter(|_| kind == "Pod") else {
        return format!("The spec or its podTemplate makes an invalid {kind}: {message}");
    };
    let unknown = unknown
        .replace("\"spec.", "\"spec.podTemplate.spec.")
        .replace(".podTemplate.spec.volumes", ".volumes");
    format!("{unknown}: check the spelling with `muster validate`")
}
