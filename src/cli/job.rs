//! One job in a cluster: reading it, watching it and changing it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use futures::stream::{self, LocalBoxStream};
use futures::{StreamExt, TryStreamExt};
use kube::ResourceExt;
use kube::api::{ListParams, Patch};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watch_object, watcher};
use serde_json::Value;

use super::cluster::{Connection, Outage, by_us, is_unknown_resource};
use crate::api::{JOB_LABEL, Phase, TrainingJobStatus};
use crate::lifecycle::{self, Pod, Reason, Role, Trainer};
use crate::plan::{Plan, Site};
use crate::stored::{StoredJob, StoredPod, StoredSweep};
use crate::suggest::nearest;

/// How long to wait for the pods' statuses to catch up with their job's.
pub const STATUS_LAG: Duration = Duration::from_secs(20);

/// Where a job is.
pub struct Handle {
    pub name: String,
    pub cluster: Connection,
}

/// A job and its pods, as last seen.
pub struct View {
    pub name: String,
    pub namespace: String,
    pub job: lifecycle::Job,
    /// Absent if the spec is not valid.
    pub plan: Option<Plan>,
    /// By name. Some may be left from an earlier job of this name.
    pub pods: BTreeMap<Box<str>, Pod>,
}

pub fn summary(stored: &StoredJob) -> Result<lifecycle::Job> {
    stored.summary().context("cannot read the job's status: upgrade muster to the operator's version")
}

impl View {
    fn new(stored: &StoredJob) -> Result<Self> {
        let job = summary(stored)?;
        Ok(Self {
            name: stored.name_any(),
            namespace: stored.metadata.namespace.clone().unwrap_or_default(),
            plan: stored.plan(job.status.run.max(1), job.size(), &Site::unknown()).ok(),
            job,
            pods: BTreeMap::new(),
        })
    }

    pub fn status(&self) -> &TrainingJobStatus {
        &self.job.status
    }

    /// The phase, unless the operator has yet to see the last edit or request to restart.
    pub fn phase(&self) -> Option<Phase> {
        let (job, status) = (&self.job, self.status());
        if job.asks_restart(status) || status.observed_generation < job.generation {
            None
        } else {
            status.phase
        }
    }

    pub fn is_finished(&self) -> bool {
        self.phase().is_some_and(Phase::is_finished)
    }

    /// Why the run failed, if it did.
    pub fn failed_for(&self) -> Option<Reason> {
        lifecycle::failure(self.status())
    }

    /// What a command that has waited for the job exits with.
    pub fn exit_code(&self) -> u8 {
        if self.phase() == Some(Phase::Succeeded) {
            return 0;
        }
        // After a deadline, the last failure is one that the job recovered from.
        let last = self.status().failures.last();
        let ending = last.filter(|failure| Reason::parse(&failure.reason) == self.failed_for());
        super::failure_code(ending.and_then(|failure| failure.exit_code))
    }

    pub fn own_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().filter(|pod| *pod.job_uid == self.job.uid)
    }

    /// The newest pod of each replica in the newest attempt, at its latest size.
    pub fn gang(&self) -> Vec<&Pod> {
        let replicas = || self.own_pods().filter(|pod| pod.role == Role::Replica);
        let newest = replicas().map(|pod| (pod.run, pod.attempt, pod.seating)).max();
        let mut gang: Vec<_> =
            replicas().filter(|pod| Some((pod.run, pod.attempt, pod.seating)) == newest).collect();
        gang.sort_by_key(|pod| (pod.replica, Reverse(pod.incarnation)));
        gang.dedup_by_key(|pod| pod.replica);
        gang
    }

    /// One pod can show that the gang has started, or ended, before another pod's kubelet has reported its start.
    pub fn has_lagging_pod(&self) -> bool {
        let gang = self.gang();
        let has_started = match self.phase() {
            Some(Phase::Running | Phase::Succeeded) => true,
            Some(Phase::Failed) => gang.iter().any(|pod| pod.has_met()),
            _ => false,
        };
        let is_unreported = |pod: &Pod| {
            pod.trainer == Trainer::Waiting(None)
                && pod.node.is_some()
                && pod.unreachable_time.is_none()
                && !pod.finished
        };
        has_started && gang.into_iter().any(is_unreported)
    }

    /// A replica's pod, while its main container runs.
    pub fn running_pod(&self, replica: u32) -> Option<&Pod> {
        let is_up = |pod: &Pod| matches!(pod.trainer, Trainer::Running | Trainer::Meeting);
        self.gang().into_iter().find(|pod| pod.replica == replica && is_up(pod))
    }
}

impl Handle {
    fn selector(&self) -> String {
        format!("{JOB_LABEL}={}", self.name)
    }

    /// The job, without its pods.
    pub async fn get(&self) -> Result<View> {
        View::new(&self.get_stored().await?)
    }

    pub async fn get_stored(&self) -> Result<StoredJob> {
        self.send(self.cluster.api::<StoredJob>().get(&self.name)).await
    }

    pub async fn get_with_pods(&self) -> Result<View> {
        let mut view = self.get().await?;
        let pods = self.cluster.list(&self.cluster.api(), &self.selector(), |pod| pod_entry(&pod)).await?;
        view.pods.extend(pods);
        Ok(view)
    }

    /// For commands that read or enter containers, which a kubelet refuses until it has seen them start.
    pub async fn get_with_started_pods(&self) -> Result<View> {
        let began = Instant::now();
        loop {
            let view = self.get_with_pods().await?;
            if !view.has_lagging_pod() || began.elapsed() > STATUS_LAG {
                return Ok(view);
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    pub async fn patch(&self, patch: Value) -> Result<()> {
        self.send(self.cluster.api::<StoredJob>().patch(&self.name, &by_us(), &Patch::Merge(patch))).await?;
        Ok(())
    }

    async fn send<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        match self.cluster.answer(request).await? {
            Err(kube::Error::Api(status)) if status.code == 404 => Err(self.explain_absence().await),
            other => other.map_err(|error| self.cluster.explain(&error)),
        }
    }

    async fn explain_absence(&self) -> anyhow::Error {
        let Self { name, cluster } = self;
        if cluster.api::<StoredSweep>().get_metadata(name).await.is_ok() {
            return anyhow!("{name} is a sweep, and this is for one job: name a trial, such as {name}-1");
        }
        let names: Vec<_> =
            match cluster.api::<StoredJob>().list_metadata(&ListParams::default().limit(500)).await {
                Err(error) if is_unknown_resource(&error) => return cluster.explain(&error),
                list => list.iter().flatten().map(ResourceExt::name_any).collect(),
            };
        let fix = match nearest(name, names.iter().map(String::as_str)) {
            Some(meant) => format!("did you mean {meant}?"),
            None => "`muster list -A` lists them all, and -n chooses the namespace".into(),
        };
        anyhow!("there is no job {name} in namespace {}: {fix}", cluster.namespace)
    }

    pub async fn watch(&self, with_pods: bool) -> Result<Watch<'_>> {
        let view = if with_pods { self.get_with_pods().await? } else { self.get().await? };
        let job = watch_object(self.cluster.api::<StoredJob>(), &self.name)
            .default_backoff()
            .map_ok(|job| Change::Job(job.map(Box::new)));
        let pods = with_pods
            .then(|| watcher(self.cluster.api(), watcher::Config::default().labels(&self.selector())));
        let pods = stream::iter(pods).flatten().default_backoff().map_ok(|event| Change::Pod(event.into()));
        let changes = stream::select(job, pods).ready_chunks(100).boxed_local();
        Ok(Watch { handle: self, view, changes, relisted: BTreeMap::new(), outage: Outage::default() })
    }
}

fn pod_entry(stored: &StoredPod) -> Option<(Box<str>, Pod)> {
    stored.summary().map(|pod| (pod.name.clone(), pod))
}

enum Change {
    Job(Option<Box<StoredJob>>),
    Pod(Box<Event<StoredPod>>),
}

/// A view that follows the cluster, through outages of the API server too.
pub struct Watch<'a> {
    handle: &'a Handle,
    pub view: View,
    changes: LocalBoxStream<'static, Vec<watcher::Result<Change>>>,
    relisted: BTreeMap<Box<str>, Pod>,
    outage: Outage,
}

impl Watch<'_> {
    /// Waits for news. Dropping the future loses none.
    pub async fn changed(&mut self) -> Result<()> {
        for change in self.changes.next().await.context("the watch ended")? {
            match change {
                // A job with a short time to live may end and vanish within one batch.
                Ok(Change::Job(None)) if self.view.is_finished() => {}
                Ok(Change::Job(None)) => bail!("the job {} was deleted", self.handle.name),
                Ok(Change::Job(Some(stored))) => {
                    self.outage = Outage::default();
                    let pods = std::mem::take(&mut self.view.pods);
                    self.view = View { pods, ..View::new(&stored)? };
                }
                Ok(Change::Pod(event)) => self.on_pod_event(*event),
                Err(error) => self.outage.tolerate(error, &self.handle.cluster)?,
            }
        }
        Ok(())
    }

    fn on_pod_event(&mut self, event: Event<StoredPod>) {
        match event {
            Event::Init => self.relisted.clear(),
            Event::InitApply(stored) => self.relisted.extend(pod_entry(&stored)),
            Event::InitDone => self.view.pods = std::mem::take(&mut self.relisted),
            Event::Apply(stored) => self.view.pods.extend(pod_entry(&stored)),
            Event::Delete(stored) => {
                self.view.pods.remove(&*stored.name_any());
            }
        }
    }
}
