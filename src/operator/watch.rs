//! Watches, in one namespace or in all. kube's watcher is not used, since it cannot limit a page in bytes.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use kube::Resource;
use kube::api::{ObjectMeta, WatchEvent};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher;
use serde::de::DeserializeOwned;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use super::api::{Api, Collection, Error, Result};
use super::{jittered, lock};
use crate::stored::version;

/// The API server ends a watch after 290 s, so one that lasts longer has lost its connection.
const WATCH_DEADLINE: Duration = Duration::from_secs(300);

/// A namespace, or all of them.
pub type Scope = Option<String>;

pub fn scopes(namespaces: &[String]) -> Vec<Scope> {
    let distinct: HashSet<_> = namespaces.iter().cloned().map(Some).collect();
    if distinct.is_empty() { vec![None] } else { distinct.into_iter().collect() }
}

pub fn covers(scope: &Scope, namespace: &Option<String>) -> bool {
    scope.is_none() || scope == namespace
}

pub enum Event<K> {
    /// It was listed, added or modified.
    Changed(K),
    Deleted(K),
    Listed(Listing),
}

/// A complete list, by which deletions that no watch showed are found.
pub struct Listing {
    pub version: String,
    pub uids: HashSet<String>,
}

impl Listing {
    /// Whether an object that was last seen at `version` has gone. One that is newer than the list has not.
    pub fn lacks(&self, uid: &str, version: u128) -> bool {
        !self.uids.contains(uid) && version <= self.version.parse().unwrap_or(0)
    }
}

pub async fn list<K>(objects: &Collection<'_>, labels: &str, mut visit: impl FnMut(K)) -> Result<Listing>
where
    K: AsRef<ObjectMeta> + Clone + DeserializeOwned,
{
    let mut uids = HashSet::new();
    let visit = |object: K| {
        uids.extend(object.as_ref().uid.clone());
        visit(object);
    };
    Ok(Listing { version: objects.list(labels, visit).await?, uids })
}

/// A short, fixed pause after an error keeps jobs from idling after an outage.
const PAUSE: Duration = Duration::from_secs(5);

/// Lists and then watches for ever.
pub async fn follow<K>(objects: Collection<'_>, labels: &str, mut handle: impl FnMut(Event<K>))
where
    K: AsRef<ObjectMeta> + Clone + DeserializeOwned,
{
    loop {
        let error = follow_until_forbidden(&objects, labels, &mut handle).await;
        tracing::warn!(%error, path = objects.path(), "cannot watch");
        sleep(jittered(PAUSE)).await;
    }
}

/// Lists and then watches for as long as the operator may. Returns the refusal.
pub async fn follow_until_forbidden<K>(
    objects: &Collection<'_>,
    labels: &str,
    mut handle: impl FnMut(Event<K>),
) -> Error
where
    K: AsRef<ObjectMeta> + Clone + DeserializeOwned,
{
    let (path, mut version) = (objects.path(), None);
    loop {
        let result = match &mut version {
            Some(version) => {
                timeout(WATCH_DEADLINE, watch(objects, labels, version, &mut handle)).await.unwrap_or(Ok(()))
            }
            None => match list(objects, labels, |object| handle(Event::Changed(object))).await {
                Ok(listing) => {
                    version = Some(listing.version.clone());
                    handle(Event::Listed(listing));
                    continue;
                }
                Err(error) => Err(error),
            },
        };
        match result {
            Ok(()) => {}
            Err(error) if error.code() == Some(403) => return error,
            Err(error) if error.code() == Some(410) => {
                tracing::info!(path, "the watch has expired; listing again");
                version = None;
                sleep(jittered(Duration::from_millis(200))).await;
            }
            Err(error) => {
                tracing::warn!(%error, path, "cannot watch");
                let asked =
                    if let Error::Busy { retry_after, .. } = error { retry_after } else { Duration::ZERO };
                sleep(asked + jittered(PAUSE)).await;
            }
        }
    }
}

/// Follows changes from `version` on, and keeps that up to date, until the API server ends the watch.
async fn watch<K: AsRef<ObjectMeta> + Clone + DeserializeOwned>(
    objects: &Collection<'_>,
    labels: &str,
    version: &mut String,
    mut handle: impl FnMut(Event<K>),
) -> Result<()> {
    let mut events = pin!(objects.watch::<K>(labels, version).await?);
    let version_of = |object: &K| object.as_ref().resource_version.clone().unwrap_or_default();
    while let Some(event) = events.next().await {
        match event {
            Ok(WatchEvent::Added(object) | WatchEvent::Modified(object)) => {
                *version = version_of(&object);
                handle(Event::Changed(object));
            }
            Ok(WatchEvent::Deleted(object)) => {
                *version = version_of(&object);
                handle(Event::Deleted(object));
            }
            Ok(WatchEvent::Bookmark(bookmark)) => *version = bookmark.metadata.resource_version,
            Ok(WatchEvent::Error(status)) => return Err(Error::Refused(status.boxed())),
            // Watching again would meet the same object.
            Err(kube::Error::SerdeError(error)) => tracing::warn!(%error, "cannot read an object"),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// One store that the watches of several scopes fill. A relist by kube's reflector would drop the others' objects.
pub struct Reflector<K: Resource<DynamicType = ()> + Clone + 'static> {
    pub store: Store<K>,
    writer: Mutex<Writer<K>>,
}

impl<K: Resource<DynamicType = ()> + AsRef<ObjectMeta> + Clone + DeserializeOwned> Reflector<K> {
    pub fn new() -> Self {
        let mut writer = Writer::default();
        // Each object is reconciled by itself, so a controller need not wait for the whole list.
        writer.apply_watcher_event(&watcher::Event::InitDone);
        Self { store: writer.as_reader(), writer: Mutex::new(writer) }
    }

    /// Stores what `trim` leaves of one scope's objects, for ever, and names each that has changed or gone.
    pub async fn follow(&self, api: &Api, scope: &Scope, trim: fn(K) -> K, changed: impl Fn(ObjectRef<K>)) {
        let write = |object: K, event: fn(K) -> watcher::Event<K>| {
            let key = ObjectRef::from_obj(&object);
            // The two watches below can each be ahead of the other.
            if self.store.get(&key).is_none_or(|known| version(known.meta()) <= version(object.meta())) {
                lock(&self.writer).apply_watcher_event(&event(object));
                changed(key);
            }
        };
        let first_list = SetOnce::new();
        let handle = |event| match event {
            Event::Changed(object) => write(trim(object), watcher::Event::Apply),
            Event::Deleted(object) => write(object, watcher::Event::Delete),
            Event::Listed(listing) => {
                let _ = first_list.set(());
                for object in self.store.state() {
                    let ObjectMeta { namespace, uid, .. } = object.meta();
                    let uid = uid.as_deref().unwrap_or_default();
                    if covers(scope, namespace) && listing.lacks(uid, version(object.meta())) {
                        write(Arc::unwrap_or_clone(object), watcher::Event::Delete);
                    }
                }
            }
        };
        // Many large objects take long to list, and a new one should not wait for that. The main watch later
        // repeats all that this one shows, so an error here loses nothing.
        let watch_meanwhile = async {
            let objects = api.of::<K>(scope.as_deref());
            // Nothing has this label: only the present resource version is wanted.
            let mut version = objects.list("muster.dev/nothing", |_: K| {}).await?;
            watch(&objects, "", &mut version, handle).await
        };
        let during_first_list = async {
            tokio::select! {
                biased;
                _ = first_list.wait() => {}
                _ = watch_meanwhile => {}
            }
        };
        tokio::join!(follow(api.of::<K>(scope.as_deref()), "", handle), during_first_list);
    }
}
