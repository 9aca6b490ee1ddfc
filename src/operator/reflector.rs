//! The objects that a controller reconciles, and its queue.

use std::fmt::Debug;
use std::sync::Arc;

use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::{Stream, StreamExt, stream};
use kube::Resource;
use kube::api::ObjectMeta;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::{Controller, controller, watcher};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::api::{Api, Error};
use super::watch::{Event, Scope, Watched, covers, follow, watch};
use crate::stored::version;

/// One store that the watches of several scopes fill. A relist by kube's reflector would drop the others' objects.
pub struct Reflector<K: Resource<DynamicType = ()> + Clone + 'static> {
    pub store: Store<K>,
    writer: Mutex<Writer<K>>,
    triggers: UnboundedSender<ObjectRef<K>>,
}

impl<K: Resource<DynamicType = ()> + Watched + Debug + Send + Sync> Reflector<K> {
    /// With the controller that reconciles its objects, this many at once.
    pub fn new(concurrency: u16) -> (Self, Controller<K>) {
        let mut writer = Writer::default();
        // Each object is reconciled by itself, so a controller need not wait for the whole list.
        writer.apply_watcher_event(&watcher::Event::InitDone);
        let (triggers, triggered) = unbounded();
        let controller = Controller::for_stream(stream::pending(), writer.as_reader())
            .with_config(controller::Config::default().concurrency(concurrency))
            .reconcile_on(triggered);
        (Self { store: writer.as_reader(), writer: Mutex::new(writer), triggers }, controller)
    }

    /// Has an object reconciled. That fails only while the operator shuts down.
    pub fn trigger(&self, key: ObjectRef<K>) {
        self.triggers.unbounded_send(key).ok();
    }

    /// Stores what `trim` leaves of one scope's objects, for ever, and triggers each that has changed or gone.
    pub async fn follow(&self, api: &Api, scope: &Scope, trim: fn(K) -> K) {
        let write = |object: K, event: fn(K) -> watcher::Event<K>| {
            let key = ObjectRef::from_obj(&object);
            // The two watches below can each be ahead of the other.
            if self.store.get(&key).is_none_or(|known| version(known.meta()) <= version(object.meta())) {
                self.writer.lock().apply_watcher_event(&event(object));
                self.trigger(key);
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
            watch(&objects, "", &mut objects.version().await?, handle).await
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

/// Drives a running controller, and calls `forget` for each object that it finds to be deleted.
pub async fn drive<K: Resource<DynamicType = ()>, T>(
    results: impl Stream<Item = Result<T, controller::Error<Error, watcher::Error>>>,
    forget: impl Fn(ObjectRef<K>),
) {
    let check = async |result| {
        if let Err(controller::Error::ObjectNotFound(gone)) = result {
            forget(ObjectRef::new(&gone.name).within(gone.namespace.as_deref().unwrap_or_default()));
        }
    };
    results.for_each(check).await;
}
