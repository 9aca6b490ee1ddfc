//! Watches, in one namespace or in all. kube's watcher is not used, since it cannot limit a page in bytes.

use std::collections::HashSet;
use std::time::Duration;

use futures::{AsyncBufReadExt, TryStreamExt};
use kube::api::{ObjectMeta, WatchEvent};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use super::api::{Collection, Error, Result};
use super::jittered;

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

/// A kind of object that can be watched.
pub trait Watched: AsRef<ObjectMeta> + Clone + DeserializeOwned {}
impl<K: AsRef<ObjectMeta> + Clone + DeserializeOwned> Watched for K {}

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

pub async fn list<K: Watched>(
    objects: &Collection<'_>,
    labels: &str,
    mut visit: impl FnMut(K),
) -> Result<Listing> {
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
pub async fn follow<K: Watched>(objects: Collection<'_>, labels: &str, mut handle: impl FnMut(Event<K>)) {
    loop {
        let error = follow_until_forbidden(&objects, labels, &mut handle).await;
        tracing::warn!(%error, path = objects.path(), "cannot watch");
        sleep(jittered(PAUSE)).await;
    }
}

/// Lists and then watches for as long as the operator may. Returns the refusal.
pub async fn follow_until_forbidden<K: Watched>(
    objects: &Collection<'_>,
    labels: &str,
    mut handle: impl FnMut(Event<K>),
) -> Error {
    let (path, mut version) = (objects.path(), None);
    loop {
        let list_and_watch = async {
            if version.is_none() {
                let listing = list(objects, labels, |object| handle(Event::Changed(object))).await?;
                version = Some(listing.version.clone());
                handle(Event::Listed(listing));
            }
            let events = watch(objects, labels, version.get_or_insert_default(), &mut handle);
            timeout(WATCH_DEADLINE, events).await.unwrap_or(Ok(()))
        };
        match list_and_watch.await {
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
pub async fn watch<K: Watched>(
    objects: &Collection<'_>,
    labels: &str,
    version: &mut String,
    mut handle: impl FnMut(Event<K>),
) -> Result<()> {
    let mut events = objects.watch(labels, version).await?.lines();
    let version_of = |object: &K| object.as_ref().resource_version.clone().unwrap_or_default();
    while let Some(line) = events.try_next().await.map_err(kube::Error::ReadEvents)? {
        match serde_json::from_str(&line) {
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
            Err(error) => tracing::warn!(%error, "cannot read an object"),
        }
    }
    Ok(())
}
