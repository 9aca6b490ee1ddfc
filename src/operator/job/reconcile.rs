//! The cluster as `lifecycle`'s driver sees it during one pass over a job.

use std::collections::{BTreeMap, HashMap};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use kube::Resource;
use kube::runtime::controller::Action as Next;
use tokio::time::Instant;
use tracing::Instrument;

use super::{Key, Pass, Reconciler, actions, agents, labels, lanes, objects, planner, workload};
use crate::api::TrainingJobStatus;
use crate::lifecycle::driver::{self, Planned, World};
use crate::lifecycle::{self, Action, Job, Observed, Outcomes, Pod, Query, Seconds, Urgency};
use crate::operator::api::{Error, Result};
use crate::operator::metrics::Share;
use crate::operator::{events, jittered, now};
use crate::scheduling::kueue::Workload;
use crate::stored::{SpecSummary, StoredJob, version};

/// Every job is reconciled this often, in case an event was missed.
const RESYNC: Duration = Duration::from_secs(600);
const MAX_WRITE_INTERVAL: Duration = Duration::from_secs(8);

/// What one reconcile of a job leaves for the next. Losing it costs a little time and nothing else.
#[derive(Default)]
pub struct JobState {
    uid: Option<String>,
    /// The job as last written, until the watch catches up.
    written: Option<Arc<StoredJob>>,
    /// When the status was last saved, and how long a change to only `ready` or the message must wait after that.
    last_write: Option<(Instant, Duration)>,
    /// The summary of the spec, and the revision that it is of.
    pub spec: Option<(u64, SpecSummary)>,
    /// Whether the job plans at each size that has been tried, and the revision and the run that they are of.
    plans_at: ((u64, u32), BTreeMap<u32, bool>),
    /// Whether this operator has looked for pods that lost their labels before it began to watch.
    searched: bool,
    errors: u32,
    gauges: Vec<Share>,
}

impl JobState {
    fn catch_up(&mut self, watched: &StoredJob) {
        if self.uid != watched.metadata.uid {
            *self = Self { uid: watched.metadata.uid.clone(), ..Self::default() };
        }
        self.written.take_if(|written| version(&written.metadata) <= version(&watched.metadata));
    }
}

/// Drops what was kept for a deleted job.
pub fn forget(reconciler: &Reconciler, job: &Key) {
    reconciler.states.lock().remove(job);
    reconciler.plans.forget(job);
    reconciler.cache.pods.lock().forget_gone(job, |_| true);
}

pub async fn reconcile(job: Arc<StoredJob>, reconciler: Arc<Reconciler>) -> Result<Next> {
    let reconciler @ Reconciler { cache, metrics, .. } = &*reconciler;
    let (key, weight) = (Key::from_obj(&job), lanes::weight(&job));
    drop(job);
    agents::introduce(cache.pods.lock().take_unintroduced(&key));
    let turn = reconciler.lanes.enter(weight).await?;
    let Some(job) = cache.jobs.store.get(&key) else { return Ok(Next::await_change()) };

    let began = Instant::now();
    let mut state = reconciler.states.lock().remove(&key).unwrap_or_default();
    state.catch_up(&job);
    let job = state.written.clone().unwrap_or(job);
    let span = tracing::info_span!(parent: None, "pass", namespace = key.namespace, job = key.name);
    let (plan, workload, postponed) = Default::default();
    let mut pass = Pass { reconciler, turn, key, job, state, plan, workload, postponed };
    // The box keeps a reconcile small while it waits for its turn. A panic would stop the whole controller.
    let result = AssertUnwindSafe(Box::pin(pass.run())).catch_unwind().instrument(span.clone()).await;
    let result = result.unwrap_or_else(|_| Err(Error::other("the reconcile panicked")));

    let Pass { key, mut state, .. } = pass;
    state.errors = if result.is_ok() { 0 } else { state.errors + 1 };
    // These two codes mean that the job changed or went meanwhile, and the watch will say so.
    let failure = result.as_ref().err().filter(|error| !matches!(error.code(), Some(404 | 409)));
    if let Some(error) = failure {
        tracing::warn!(parent: &span, %error, "will try again");
    }
    metrics.reconciled(began.elapsed(), failure.is_some());
    if let Some(watched) = cache.jobs.store.get(&key) {
        // In a burst the next reconcile is far off, and every job would be in memory twice until then.
        state.catch_up(&watched);
        reconciler.states.lock().insert(key, state);
    }
    result.map(Next::requeue)
}

pub fn retry(job: Arc<StoredJob>, _: &Error, reconciler: Arc<Reconciler>) -> Next {
    let errors = reconciler.states.lock().get(&Key::from_obj(&job)).map_or(0, |state| state.errors);
    Next::requeue(jittered(Duration::from_millis(100 << errors.min(7))))
}

/// Why a pass stops before its end.
#[derive(derive_more::From)]
pub enum Stop {
    Requeue(Duration),
    #[from]
    Failed(Error),
}

impl Pass<'_> {
    /// Returns how long the job can be left alone.
    async fn run(&mut self) -> Result<Duration> {
        match driver::pass(self).await {
            Ok(wake) => Ok(self.postponed.into_iter().chain(wake.map(until)).fold(RESYNC, Duration::min)),
            Err(Stop::Requeue(delay)) => Ok(delay),
            Err(Stop::Failed(error)) => Err(error),
        }
    }
}

impl World for Pass<'_> {
    type Error = Stop;

    fn now(&self) -> Seconds {
        now().as_second()
    }

    async fn look(&mut self, observed: &mut Observed) -> Result<(Job, Planned), Stop> {
        if self.job.metadata.deletion_timestamp.is_some() {
            return Err(Stop::Requeue(RESYNC));
        } else if !self.turn.has_room_for(&self.job) {
            return Err(Stop::Requeue(Duration::ZERO));
        }
        let (job, planned) = planner::plan(self).await?;
        let plan = planned.as_deref().ok();
        (observed.admission, self.workload) = workload::observe(self, job.workload(plan)).await;
        observed.quota = self.workload.as_ref().and_then(Workload::quota);
        if !self.state.searched && !job.is_over() {
            labels::find_missing(self, &job.status).await?;
            self.state.searched = true;
        }
        observed.pods = labels::verified_pods(self, &job.status).await?;
        self.cache.departures.lock().mark(&mut observed.pods, plan.and_then(|plan| plan.agent_image()));
        let tried_for = (self.job.footprint().revision, job.run());
        if self.state.plans_at.0 != tried_for {
            self.state.plans_at = (tried_for, BTreeMap::new());
        }
        observed.plans_at.clone_from(&self.state.plans_at.1);
        self.state.gauges = self.metrics.count(&job.status, plan);
        self.plan = planned.clone().ok();
        Ok((job, planned))
    }

    async fn answer(&mut self, query: Query, observed: &mut Observed) -> Result<(), Stop> {
        match query {
            Query::LiveView => {
                self.cache.refresh_pods(&self.api, &self.key).await?;
                self.reread_job().await?;
                observed.live = true;
            }
            Query::DefaultQueue => observed.default_queue = Some(workload::default_queue(self).await),
            Query::MissingCode => observed.missing_code = Some(objects::find_missing_code(self).await),
            Query::PlansAt(size) => {
                let (_, run) = self.state.plans_at.0;
                let planned = planner::plan_at(self, self.job.clone(), run, Some(size)).await?;
                if let Err(problems) = &planned {
                    tracing::warn!(size, "passing over a size: {}", lifecycle::problems(problems));
                }
                self.state.plans_at.1.insert(size, planned.is_ok());
            }
        }
        Ok(())
    }

    async fn save(
        &mut self,
        old: &TrainingJobStatus,
        new: &TrainingJobStatus,
        urgency: Urgency,
    ) -> Result<bool, Stop> {
        let interval = match (urgency, self.state.last_write) {
            (Urgency::Low, Some((at, interval))) if at.elapsed() < interval => {
                self.postponed = Some(interval.saturating_sub(at.elapsed()));
                return Ok(false);
            }
            (Urgency::Low, Some((_, interval))) => MAX_WRITE_INTERVAL.min(interval * 2),
            _ => Duration::from_secs(1),
        };
        let written: StoredJob = self.of::<StoredJob>().set_status(&self.job.metadata, new).await?;
        self.job = Arc::new(written.trim());
        self.state.written = Some(self.job.clone());
        (self.state.last_write, self.postponed) = (Some((Instant::now(), interval)), None);

        if (old.phase, old.run, old.attempt) != (new.phase, new.run, new.attempt) {
            let phase = new.phase.map(tracing::field::debug);
            tracing::info!(phase, run = new.run, attempt = new.attempt, "{}", new.message);
        }
        self.metrics.saved(old, new);
        for event in lifecycle::events(old, new, self.plan.as_ref().map_or(&[], |plan| &plan.warnings)) {
            events::publish(&self.api, &self.job.object_ref(&()), event).await;
        }
        Ok(true)
    }

    async fn reread_job(&mut self) -> Result<bool, Stop> {
        let job: StoredJob = self.of::<StoredJob>().get(self.job.name()).await?;
        let has_changed = job.metadata.resource_version != self.job.metadata.resource_version;
        self.job = Arc::new(job.trim());
        Ok(has_changed)
    }

    fn forget(&mut self, pods: &[Arc<Pod>]) {
        let seen: HashMap<_, _> = pods.iter().map(|pod| (&pod.uid, pod)).collect();
        self.cache.pods.lock().forget_gone(&self.key, |pod| seen.get(&pod.uid) == Some(&pod));
    }

    async fn act(
        &mut self,
        status: &TrainingJobStatus,
        actions: Vec<Action>,
    ) -> Result<Option<Outcomes>, Stop> {
        if self.turn.should_yield() {
            return Err(Stop::Requeue(Duration::ZERO));
        }
        let outcomes = actions::perform(self, status, actions).await?;
        // A large gang's events are left to pile up, since each reconcile goes through all its pods. They never
        // stop, so a debounce would put the job off for ever.
        if outcomes.is_none() && status.progress.replicas >= 100 {
            tokio::time::sleep(Duration::from_micros(50) * status.progress.replicas).await;
        }
        Ok(outcomes)
    }
}

fn until(time: Seconds) -> Duration {
    let milliseconds = time.saturating_mul(1000).saturating_sub(now().as_millisecond());
    Duration::from_millis(milliseconds.try_into().unwrap_or(0))
}
