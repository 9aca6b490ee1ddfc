//! The watches: jobs into a store, pods into the index, and Workloads as a nudge.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{self, FutureExt, Shared};
use futures::stream::{self, BoxStream, StreamExt};
use kube::Resource;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::core::{NamespaceResourceScope, PartialObjectMeta};
use kube::runtime::reflector::Lookup;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Event, watcher};

use super::index::Census;
use super::job::StoredJob;
use super::pod::StoredPod;
use super::{Context, Key, jittered, lock};
use crate::api::JOB_LABEL;

/// A page of whole pods is the operator's peak in memory.
const PAGE_SIZE: u32 = 250;

/// A namespace, or all of them.
pub type Scope = Option<String>;

/// Ends when a scope's pods have first been listed.
pub type Listed = Shared<oneshot::Receiver<()>>;

pub fn scopes(namespaces: &[String]) -> Vec<Scope> {
    let distinct: HashSet<_> = namespaces.iter().cloned().map(Some).collect();
    if distinct.is_empty() { vec![None] } else { distinct.into_iter().collect() }
}

fn covers(scope: &Scope, job: &Key) -> bool {
    scope.is_none() || *scope == job.namespace
}

/// A watch that logs its errors and carries on. A short, fixed pause keeps jobs from idling after an outage.
fn events<K>(api: kube::Api<K>, labels: &str) -> BoxStream<'static, Event<K>>
where
    K: Resource + Clone + serde::de::DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let path = api.resource_url().to_owned();
    let events = watcher(api, watcher::Config::default().labels(labels).page_size(PAGE_SIZE));
    let pause_on_error = move |event: watcher::Result<_>| {
        let pause = event.as_ref().err().map(|error| match error {
            watcher::Error::WatchError(status) if status.code == 410 => {
                tracing::info!(path, "the watch has expired; listing again");
                Duration::from_millis(200)
            }
            _ => {
                tracing::warn!(%error, path, "cannot watch");
                Duration::from_secs(5)
            }
        });
        async move {
            if let Some(pause) = pause {
                tokio::time::sleep(jittered(pause)).await;
            }
            event.ok()
        }
    };
    events.filter_map(pause_on_error).boxed()
}

fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
    context: &Context,
    scope: &Scope,
) -> kube::Api<K> {
    let client = context.api.client.clone();
    scope.as_ref().map_or_else(
        || kube::Api::all(client.clone()),
        |namespace| kube::Api::namespaced(client.clone(), namespace),
    )
}

/// One store for all scopes. A reflector's relist would drop the other scopes' jobs, so this does its own.
pub fn jobs(
    context: &Arc<Context>,
    scopes: &[Scope],
    pods_listed: Vec<Listed>,
    mut writer: Writer<StoredJob>,
) -> BoxStream<'static, watcher::Result<StoredJob>> {
    // Each job stands alone, so there is no need to wait for the whole list.
    writer.apply_watcher_event(&Event::Init);
    writer.apply_watcher_event(&Event::InitDone);
    let context = context.clone();
    // With an empty index, every gang would look lost. A namespace that cannot be listed holds up only itself.
    let watches = scopes.iter().zip(pods_listed).map(|(scope, listed)| {
        let jobs = events(api(&context, scope), "");
        listed.map(|_| jobs).flatten_stream().zip(stream::repeat(scope.clone()))
    });
    let mut unlisted = HashSet::new();
    let changes = stream::select_all(watches).filter_map(move |(event, scope): (Event<StoredJob>, _)| {
        let mut deleted = Vec::new();
        let changed = match event {
            Event::Apply(job) | Event::InitApply(job) => {
                unlisted.remove(&job.to_object_ref(()));
                writer.apply_watcher_event(&Event::Apply(job.clone()));
                Some(Ok(job))
            }
            Event::Delete(job) => {
                deleted.push(job);
                None
            }
            Event::Init => {
                let known = context.jobs.state().into_iter().map(|job| job.to_object_ref(()));
                unlisted.extend(known.filter(|job| covers(&scope, job)));
                None
            }
            Event::InitDone => {
                let vanished =
                    unlisted.extract_if(|job| covers(&scope, job)).filter_map(|job| context.jobs.get(&job));
                deleted.extend(vanished.map(Arc::unwrap_or_clone));
                None
            }
        };
        for job in deleted {
            lock(&context.memos).remove(&job.to_object_ref(()));
            context.trigger(job.to_object_ref(()));
            writer.apply_watcher_event(&Event::Delete(job));
        }
        future::ready(changed)
    });
    changes.boxed()
}

/// When each scope has been listed, and a future that keeps the index fresh for ever.
pub fn pods<'a>(context: &'a Context, scopes: &'a [Scope]) -> (Vec<Listed>, impl Future<Output = ()> + 'a) {
    let each = scopes.iter().map(|scope| {
        let (listed, when_listed) = oneshot::channel();
        (when_listed.shared(), index_pods(context, scope, listed))
    });
    let (listed, watches): (Vec<_>, Vec<_>) = each.unzip();
    (listed, future::join_all(watches).map(drop))
}

async fn index_pods(context: &Context, scope: &Scope, listed: oneshot::Sender<()>) {
    let (mut listed, mut census) = (Some(listed), Census::default());
    let mut events = events(api::<StoredPod>(context, scope), JOB_LABEL);
    while let Some(event) = events.next().await {
        let mut index = lock(&context.index);
        let changed = match event {
            Event::Apply(pod) | Event::InitApply(pod) => {
                census.saw(&pod);
                index.update(&pod)
            }
            Event::Delete(pod) => index.delete(&pod),
            Event::Init => {
                census = index.census(|job| covers(scope, job));
                None
            }
            Event::InitDone => {
                index
                    .close(std::mem::take(&mut census))
                    .into_iter()
                    .for_each(|job| context.trigger(Arc::unwrap_or_clone(job)));
                listed.take().map(|listed| listed.send(()));
                None
            }
        };
        // Every job gets a first pass anyway.
        if let Some(job) = changed.filter(|_| listed.is_none()) {
            context.trigger(job);
        }
    }
}

/// Passes read a job's Workload afresh, so only its name is needed here.
pub async fn workloads(context: &Context, scopes: &[Scope]) {
    context.queue_in_use.notified().await;
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("kueue.x-k8s.io", "v1beta2", "Workload"));
    let watches = scopes.iter().map(|scope| {
        let client = context.api.client.clone();
        let api: kube::Api<PartialObjectMeta<DynamicObject>> = match scope {
            Some(namespace) => kube::Api::namespaced_with(client, namespace, &kind),
            None => kube::Api::all_with(client, &kind),
        };
        events(api, JOB_LABEL)
    });
    let mut events = stream::select_all(watches);
    while let Some(event) = events.next().await {
        if let Event::Apply(workload) | Event::InitApply(workload) | Event::Delete(workload) = event
            && let Some(job) = workload.metadata.labels.as_ref().and_then(|labels| labels.get(JOB_LABEL))
        {
            context.trigger(Key::new(job).within(workload.metadata.namespace.as_deref().unwrap_or_default()));
        }
    }
}
