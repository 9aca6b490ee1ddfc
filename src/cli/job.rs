//! One job in a cluster: reading it, watching it and changing it.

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
use crate::api::JOB_LABEL;
use crate::client::{Job, JobView, Pods};
use crate::stored::{StoredJob, StoredPod, StoredSweep};
use crate::suggest::nearest;

/// How long to wait for the pods' statuses to catch up with their job's.
pub const STATUS_LAG: Duration = Duration::from_secs(20);

/// Where a job is.
pub struct Handle {
    pub name: String,
    pub cluster: Connection,
}

impl Handle {
    fn selector(&self) -> String {
        format!("{JOB_LABEL}={}", self.name)
    }

    /// The job, without its pods.
    pub async fn get(&self) -> Result<JobView> {
        Ok(JobView::new(&self.get_job().await?, &Pods::default()))
    }

    pub async fn get_stored(&self) -> Result<StoredJob> {
        self.send(self.cluster.api::<StoredJob>().get(&self.name)).await
    }

    pub async fn get_with_pods(&self) -> Result<JobView> {
        Ok(JobView::new(&self.get_job().await?, &self.list_pods().await?))
    }

    async fn get_job(&self) -> Result<Job> {
        Job::read(&self.get_stored().await?)
    }

    async fn list_pods(&self) -> Result<Pods> {
        let mut pods = Pods::default();
        self.cluster.for_each(&self.cluster.api(), &self.selector(), |pod| pods.insert(&pod)).await?;
        Ok(pods)
    }

    /// For commands that read or enter containers, which a kubelet refuses until it has seen them start.
    pub async fn get_with_started_pods(&self) -> Result<JobView> {
        let began = Instant::now();
        loop {
            let view = self.get_with_pods().await?;
            if !view.has_lagging_pod || began.elapsed() > STATUS_LAG {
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
        let job = self.get_job().await?;
        let pods = if with_pods { self.list_pods().await? } else { Pods::default() };
        let job_changes = watch_object(self.cluster.api::<StoredJob>(), &self.name)
            .default_backoff()
            .map_ok(|job| Change::Job(job.map(Box::new)));
        let pod_watch = with_pods
            .then(|| watcher(self.cluster.api(), watcher::Config::default().labels(&self.selector())));
        let pod_changes =
            stream::iter(pod_watch).flatten().default_backoff().map_ok(|event| Change::Pod(event.into()));
        Ok(Watch {
            handle: self,
            view: JobView::new(&job, &pods),
            job,
            pods,
            relisted: Pods::default(),
            changes: stream::select(job_changes, pod_changes).ready_chunks(100).boxed_local(),
            outage: Outage::default(),
        })
    }
}

enum Change {
    Job(Option<Box<StoredJob>>),
    Pod(Box<Event<StoredPod>>),
}

/// A view that follows the cluster, through outages of the API server too.
pub struct Watch<'a> {
    handle: &'a Handle,
    pub view: JobView,
    job: Job,
    pods: Pods,
    /// The pods of a list that the watch has begun and not finished.
    relisted: Pods,
    changes: LocalBoxStream<'static, Vec<watcher::Result<Change>>>,
    outage: Outage,
}

impl Watch<'_> {
    /// Waits for news. Dropping the future loses none.
    pub async fn changed(&mut self) -> Result<()> {
        for change in self.changes.next().await.context("the watch ended")? {
            match change {
                // A job with a short time to live may end and vanish within one batch.
                Ok(Change::Job(None)) if self.job.is_finished() => {}
                Ok(Change::Job(None)) => bail!("the job {} was deleted", self.handle.name),
                Ok(Change::Job(Some(stored))) => {
                    self.outage = Outage::default();
                    self.job = Job::read(&stored)?;
                }
                Ok(Change::Pod(event)) => self.on_pod_event(*event),
                Err(error) => self.outage.tolerate(error, &self.handle.cluster)?,
            }
        }
        self.view = JobView::new(&self.job, &self.pods);
        Ok(())
    }

    /// Lists the pods afresh, since their watch may lag behind the job's. If that fails, they stay as last seen.
    pub async fn catch_up_on_pods(&mut self) {
        if let Ok(pods) = self.handle.list_pods().await {
            self.pods = pods;
            self.view = JobView::new(&self.job, &self.pods);
        }
    }

    fn on_pod_event(&mut self, event: Event<StoredPod>) {
        match event {
            Event::Init => self.relisted = Pods::default(),
            Event::InitApply(stored) => self.relisted.insert(&stored),
            Event::InitDone => self.pods = std::mem::take(&mut self.relisted),
            Event::Apply(stored) => self.pods.insert(&stored),
            Event::Delete(stored) => self.pods.remove(&stored.name_any()),
        }
    }
}
