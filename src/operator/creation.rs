//! Makes an attempt's objects, and puts the API server's refusals into words.

use futures::future::try_join_all;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::actions::{CONCURRENT_PODS, Hands};
use super::api::{self, Error};
use super::job::StoredJob;
use super::pod::{self, StoredPod};
use super::{Context, lock, queue};
use crate::lifecycle::{Refusal, counters};
use crate::plan::Plan;
use crate::protocol::Keys;
use crate::render::{self, Attempt, Pods};

pub async fn create(hands: &Hands<'_>, plan: &Plan, replicas: &[u32]) -> Result<(), Refusal> {
    let (context, number) = (hands.context, hands.status.attempt);
    // The operator cannot read Secrets, so it offers new keys each time and the first offer stands.
    let keys = render::needs_keys(plan).then(Keys::generate).transpose();
    let keys = keys.map_err(|error| Refusal::Failed(format!("cannot make the job's keys: {error}")))?;
    let objects = render::supporting_objects(plan, number, keys.as_ref());
    let addresses = try_join_all(objects.into_iter().map(|object| ensure(context, object))).await?;
    let attempt = Attempt {
        number,
        counters: counters(hands.status),
        leader_address: addresses.into_iter().flatten().next(),
        placement: queue::placement(context, plan, hands.workload.as_ref()).await?,
    };
    let pods = Pods::new(plan, &attempt);

    // One pod goes first and each success allows three more, so a refusal costs few requests.
    let mut waiting = replicas.iter().copied();
    let mut sent =
        stream::FuturesUnordered::from_iter(waiting.next().map(|replica| create_pod(hands, &pods, replica)));
    let mut refusal = None;
    while let Some(result) = sent.next().await {
        // Those on their way are awaited, so that the next decision knows of every pod.
        refusal = refusal.or(result.err());
        if refusal.is_none() {
            let room = CONCURRENT_PODS.saturating_sub(sent.len()).min(3);
            sent.extend(waiting.by_ref().take(room).map(|replica| create_pod(hands, &pods, replica)));
        }
        if has_moved_on(context, hands.job) {
            waiting.by_ref().for_each(drop);
        }
    }
    refusal.map_or(Ok(()), Err)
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
    let made: api::Result<Option<Value>> = match context.api.create(object).await {
        Err(error) if exists(&error) && kind == "Service" => {
            context.api.patch(&path, &json!({"spec": {"selector": selector}})).await
        }
        Err(error) if exists(&error) => Ok(None),
        result => result,
    };
    let made = made.map_err(|error| match error.code() {
        Some(404) => Refusal::Denied(format!(
            "Waiting for {kind} of {api_version}, which this cluster lacks: install its controller"
        )),
        _ => refusal(&kind, &error),
    })?;
    let address = made.as_ref().and_then(|made| made["spec"]["clusterIP"].as_str());
    Ok(address.filter(|address| *address != "None").map(str::to_owned))
}

fn exists(error: &Error) -> bool {
    matches!(error, Error::Refused(status) if status.is_already_exists())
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
