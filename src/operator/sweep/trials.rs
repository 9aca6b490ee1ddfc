//! The jobs that sweeps own, as last seen.

use std::collections::HashMap;

use kube::ResourceExt;
use parking_lot::Mutex;

use super::Key;
use crate::api::SWEEP_LABEL;
use crate::operator::api::Api;
use crate::operator::watch::{self, Event, Scope, covers};
use crate::stored::{StoredJob, version};
use crate::sweep::TrialJob;

/// A job's namespace and name.
type JobKey = (Option<String>, String);

#[derive(Clone)]
pub struct Seen {
    /// With its UID.
    pub sweep: Key,
    uid: String,
    pub version: u128,
    pub job: TrialJob,
}

impl Seen {
    /// Nothing if no sweep controls the job.
    pub fn new(job: &StoredJob) -> Option<Self> {
        let owner = job.owner_references().iter().find(|owner| owner.controller == Some(true))?;
        Some(Self {
            sweep: Key::from_owner_ref(job.namespace(), owner, ())?,
            uid: job.uid().unwrap_or_default(),
            version: version(&job.metadata),
            job: job.as_trial(),
        })
    }
}

#[derive(Default)]
pub struct Trials(Mutex<HashMap<JobKey, Seen>>);

impl Trials {
    pub fn get(&self, namespace: &Option<String>, name: &str) -> Option<Seen> {
        self.0.lock().get(&(namespace.clone(), name.into())).cloned()
    }

    /// Runs for ever, and names each sweep that has something to decide. A new step or loss alone is no such thing.
    pub async fn follow(&self, api: &Api, scope: &Scope, changed: impl Fn(Key)) {
        let handle = |event: Event<StoredJob>| {
            let mut jobs = self.0.lock();
            let (job, after) = match event {
                Event::Changed(job) => (job.metadata.clone(), Seen::new(&job)),
                Event::Deleted(job) => (job.metadata, None),
                Event::Listed(listing) => {
                    let gone = jobs.extract_if(|(namespace, _), seen| {
                        covers(scope, namespace) && listing.lacks(&seen.uid, seen.version)
                    });
                    return gone.for_each(|(_, seen)| changed(seen.sweep));
                }
            };
            let key = (job.namespace, job.name.unwrap_or_default());
            let before = match &after {
                Some(seen) => jobs.insert(key, seen.clone()),
                None => jobs.remove(&key),
            };
            let signals = |seen: &Seen| (seen.uid.clone(), seen.job.signals.clone());
            if before.as_ref().map(signals) != after.as_ref().map(signals) {
                before.into_iter().chain(after).for_each(|seen| changed(seen.sweep));
            }
        };
        watch::follow(api.of::<StoredJob>(scope.as_deref()), SWEEP_LABEL, handle).await;
    }
}
