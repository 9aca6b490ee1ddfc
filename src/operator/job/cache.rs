//! What the watches have shown of jobs, pods and nodes. Each change triggers a reconcile of its job.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::Key;
use super::departures::Departures;
use super::index::Index;
use crate::api::{HeldKind, JOB_LABEL};
use crate::object::type_of;
use crate::operator::api::{Api, Result};
use crate::operator::now;
use crate::operator::reflector::Reflector;
use crate::operator::watch::{self, Event, Scope};
use crate::stored::{StoredJob, StoredMetadata, StoredNode, StoredPod};

/// How often an operator that may not watch nodes asks again.
const FORBIDDEN_PAUSE: Duration = Duration::from_secs(60);

pub struct Cache {
    pub jobs: Reflector<StoredJob>,
    pub pods: Mutex<Index>,
    pub departures: Mutex<Departures>,
    /// Set by the first job that has a Workload. Until then none is watched, since Kueue may not be installed.
    pub kueue_in_use: SetOnce<()>,
}

impl Cache {
    pub fn new(jobs: Reflector<StoredJob>) -> Self {
        Self { jobs, pods: Mutex::default(), departures: Mutex::default(), kueue_in_use: SetOnce::new() }
    }

    /// Brings one job's pods up to date, without waiting for the watch.
    pub async fn refresh_pods(&self, api: &Api, job: &Key) -> Result<()> {
        let (pods, labels) =
            (api.of::<StoredPod>(job.namespace.as_deref()), format!("{JOB_LABEL}={}", job.name));
        let listing = watch::list(&pods, &labels, |pod| drop(self.pods.lock().update(&pod))).await?;
        self.pods.lock().mark_unlisted(&listing, |other| other == job);
        Ok(())
    }

    /// Watches one scope for ever. A namespace that cannot be listed holds up only its own jobs.
    pub async fn follow(&self, api: &Api, scope: &Scope, on_ready: impl Fn()) {
        let pods_listed = SetOnce::new();
        let jobs = async {
            // With an empty index, every gang would look lost.
            pods_listed.wait().await;
            tracing::info!(version = env!("CARGO_PKG_VERSION"), "watching TrainingJobs");
            on_ready();
            self.jobs.follow(api, scope, StoredJob::trim).await;
        };
        tokio::join!(self.follow_pods(api, scope, &pods_listed), jobs, self.follow_workloads(api, scope));
    }

    async fn follow_pods(&self, api: &Api, scope: &Scope, listed: &SetOnce<()>) {
        let handle = |event| {
            let changed = match event {
                Event::Changed(pod) => Vec::from_iter(self.pods.lock().update(&pod)),
                Event::Deleted(pod) => Vec::from_iter(self.pods.lock().delete(&pod)),
                Event::Listed(listing) => {
                    let _ = listed.set(());
                    self.pods.lock().mark_unlisted(&listing, |job| watch::covers(scope, &job.namespace))
                }
            };
            // After the first list every job is reconciled anyway.
            if listed.initialized() {
                changed.into_iter().for_each(|job| self.jobs.trigger(job));
            }
        };
        watch::follow(api.of::<StoredPod>(scope.as_deref()), JOB_LABEL, handle).await;
    }

    /// Watches for ever for nodes with these taints. Nothing else needs the permission, so an admin may withhold it.
    pub async fn follow_nodes(&self, api: &Api, taints: &[String]) {
        let handle = |event: Event<StoredNode>| match event {
            Event::Changed(node) => {
                if self.departures.lock().update(&node, taints, now().as_second()) {
                    self.pods.lock().jobs_on(node.name()).into_iter().for_each(|job| self.jobs.trigger(job));
                }
            }
            Event::Deleted(node) => self.departures.lock().remove(&node),
            Event::Listed(listing) => self.departures.lock().remove_unlisted(&listing),
        };
        let nodes = api.of::<StoredNode>(None);
        let error = watch::follow_until_forbidden(&nodes, "", handle).await;
        tracing::warn!(%error, "ranks will not be told to save when their node is going: set the chart's rbac.clusterReads");
        loop {
            *self.departures.lock() = Departures::default();
            tokio::time::sleep(FORBIDDEN_PAUSE).await;
            watch::follow_until_forbidden(&nodes, "", handle).await;
        }
    }

    /// A reconcile reads its job's Workload afresh, so only the job's name is needed here.
    async fn follow_workloads(&self, api: &Api, scope: &Scope) {
        self.kueue_in_use.wait().await;
        let handle = |event| {
            if let Event::Changed(StoredMetadata { metadata }) | Event::Deleted(StoredMetadata { metadata }) =
                event
                && let Some(job) = metadata.labels.as_ref().and_then(|labels| labels.get(JOB_LABEL))
            {
                self.jobs.trigger(Key::new(job).within(metadata.namespace.as_deref().unwrap_or_default()));
            }
        };
        watch::follow(api.of_type(type_of(HeldKind::Workload), scope.as_deref()), JOB_LABEL, handle).await;
    }
}
