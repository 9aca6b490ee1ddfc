//! One reconcile of a job: observe, decide, save the status, act; and again while actions have an outcome.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use kube::Resource;
use kube::runtime::controller::Action as Next;
use tokio::time::Instant;
use tracing::Instrument;

use super::cache::Cache;
use super::lanes::{self, Lanes, Turn};
use super::metrics::Metrics;
use super::planner::Planner;
use super::sizes::TriedSizes;
use super::{Context, Key, PlanFn, actions, agents, code, labels, workload};
use crate::api::TrainingJobStatus;
use crate::lifecycle::{self, Action, Decision, Observed, Seconds, Urgency};
use crate::operator::api::{Api, Error, Result};
use crate::operator::metrics::Share;
use crate::operator::{events, jittered, lock, now};
use crate::plan::Plan;
use crate::scheduling::kueue::{Quota, Workload};
use crate::stored::{SpecSummary, StoredJob, version};

/// Every job is reconciled this often, in case an event was missed.
const RESYNC: Duration = Duration::from_secs(600);
const MAX_DECISIONS: usize = 6;
/// After trying this many sizes in a row, a job makes way for others.
const MAX_SIZES_TRIED: usize = 32;
const MAX_WRITE_INTERVAL: Duration = Duration::from_secs(8);

pub struct Reconciler {
    pub api: Api,
    pub cache: Cache,
    planner: Planner,
    lanes: Lanes,
    metrics: Metrics,
    states: Mutex<HashMap<Key, JobState>>,
}

/// What one reconcile of a job leaves for the next. Losing it costs a little time and nothing else.
#[derive(Default)]
struct JobState {
    uid: Option<String>,
    /// The job as last written, until the watch catches up.
    written: Option<Arc<StoredJob>>,
    /// When the status was last saved, and how long a change to only `ready` or the message must wait after that.
    last_write: Option<(Instant, Duration)>,
    /// The summary of the spec, and the revision that it is of.
    spec: Option<(u64, SpecSummary)>,
    sizes: TriedSizes,
    /// Whether this operator has looked for pods that lost their labels before it began to watch.
    searched: bool,
    errors: u32,
    gauges: [Option<Share>; 2],
}

impl JobState {
    fn catch_up(&mut self, watched: &StoredJob) {
        if self.uid != watched.metadata.uid {
            *self = Self { uid: watched.metadata.uid.clone(), ..Self::default() };
        }
        self.written.take_if(|written| version(&written.metadata) <= version(&watched.metadata));
    }
}

impl Reconciler {
    pub fn new(api: Api, cache: Cache, plan: PlanFn, metrics: Metrics) -> Self {
        let planner = Planner::new(plan);
        Self { api, cache, planner, lanes: Lanes::new(), metrics, states: Mutex::default() }
    }

    /// Drops what was kept for a deleted job.
    pub fn forget(&self, job: &Key) {
        lock(&self.states).remove(job);
        self.planner.forget(job);
        self.cache.pods().forget_gone(job, |_| true);
    }
}

pub async fn reconcile(job: Arc<StoredJob>, reconciler: Arc<Reconciler>) -> Result<Next> {
    let Reconciler { cache, metrics, .. } = &*reconciler;
    let (key, weight) = (Key::from_obj(&job), lanes::weight(&job));
    drop(job);
    agents::introduce(cache.pods().take_unintroduced(&key));
    let turn = &reconciler.lanes.enter(weight).await?;
    let Some(job) = cache.jobs.store.get(&key) else { return Ok(Next::await_change()) };

    let began = Instant::now();
    let mut state = lock(&reconciler.states).remove(&key).unwrap_or_default();
    state.catch_up(&job);
    let job = state.written.clone().unwrap_or(job);
    let span = tracing::info_span!(parent: None, "pass", namespace = key.namespace, job = key.name);
    let mut reconcile = Reconcile { reconciler: &reconciler, turn, job, state: &mut state, confirmed: false };
    // The box keeps a reconcile small while it waits for its turn. A panic would stop the whole controller.
    let result = AssertUnwindSafe(Box::pin(reconcile.run())).catch_unwind().instrument(span.clone()).await;
    let result = result.unwrap_or_else(|_| Err(Error::other("the reconcile panicked")));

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
        lock(&reconciler.states).insert(key, state);
    }
    result.map(Next::requeue)
}

pub fn retry(job: Arc<StoredJob>, _: &Error, reconciler: Arc<Reconciler>) -> Next {
    let errors = lock(&reconciler.states).get(&Key::from_obj(&job)).map_or(0, |state| state.errors);
    Next::requeue(jittered(Duration::from_millis(100 << errors.min(7))))
}

struct Reconcile<'a> {
    reconciler: &'a Reconciler,
    turn: &'a Turn<'a>,
    job: Arc<StoredJob>,
    state: &'a mut JobState,
    /// Whether the API server has confirmed, during this reconcile, that `job` is the latest.
    confirmed: bool,
}

impl Reconcile<'_> {
    /// Returns how long the job can be left alone.
    async fn run(&mut self) -> Result<Duration> {
        let Reconciler { api, cache, planner, metrics, .. } = self.reconciler;
        let (turn, key) = (self.turn, &Key::from_obj(&self.job));
        let mut observed = Observed::default();
        for _ in 0..MAX_DECISIONS {
            if self.job.metadata.deletion_timestamp.is_some() {
                return Ok(RESYNC);
            }
            if !turn.has_room_for(&self.job) {
                return Ok(Duration::ZERO);
            }
            let (job, planned) = planner.plan(api, turn, &self.job, &mut self.state.spec).await?;
            let plan = planned.as_deref().ok();
            self.state.gauges = metrics.count(job.status.phase, plan);
            let context = Context { api, cache, turn, job: &self.job, status: &job.status };
            let (admission, workload) = workload::observe(context, job.workload(plan)).await;
            observed.admission = admission;
            observed.quota = workload.as_ref().and_then(Workload::quota);
            if !self.state.searched && !job.is_over() {
                labels::find_missing(context).await?;
                self.state.searched = true;
            }
            observed.pods = labels::verified_pods(context).await?;
            cache.departures().mark(&mut observed.pods, plan.and_then(|plan| plan.agent_image()));
            observed.missing_code = code::find_missing(context, plan, &observed.pods).await;
            self.state.sizes.catch_up(self.job.footprint().revision, job.run());
            // Otherwise spares would be made to grow to a size that cannot run.
            if let Some((plan, pods)) = plan.zip(observed.quota.and_then(Quota::pods))
                && !self.find_size_that_plans(plan, pods).await?
            {
                return Ok(Duration::ZERO);
            }
            observed.invalid_sizes = self.state.sizes.invalid();

            let plan_or_problems = planned.as_deref().map_err(|problems| &**problems);
            let decision = lifecycle::decide(&job, plan_or_problems, &observed, now().as_second());
            let Decision::Proceed(step) = decision else {
                cache.refresh_pods(api, key).await?;
                self.refresh_job(&mut observed).await?;
                observed.live = true;
                continue;
            };
            if observed.admission.is_none() && step.begins_attempt(&job.status) {
                observed.default_queue = workload::default_queue(api, &self.job).await;
                if observed.default_queue.is_some() {
                    continue;
                }
            }
            let size = plan.and_then(|plan| step.new_size(plan));
            if let Some((plan, size)) = plan.zip(size) {
                if !self.find_size_that_plans(plan, size).await? {
                    return Ok(Duration::ZERO);
                }
                if self.state.sizes.invalid() != observed.invalid_sizes {
                    continue;
                }
            }
            let postponed = self.save(&job.status, &step.status, plan).await?;
            if turn.should_yield() {
                return Ok(Duration::ZERO);
            }
            if !self.confirmed
                && step.actions.iter().any(goes_by_name)
                && self.refresh_job(&mut observed).await?
            {
                continue;
            }
            if !step.needs_deleted_pods() {
                let gone = observed.pods.iter().filter(|pod| pod.gone);
                let seen: HashMap<_, _> = gone.map(|pod| (&pod.uid, pod)).collect();
                cache.pods().forget_gone(key, |pod| seen.get(&pod.uid) == Some(&pod));
            }

            let context = Context { api, cache, turn, job: &self.job, status: &step.status };
            let (plan, workload) = (planned.as_ref().ok(), workload.as_ref());
            let mut next = Observed { live: observed.live, ..Observed::default() };
            if !actions::perform(context, plan, workload, step.actions, &mut next).await? && size.is_none() {
                gather_events(observed.pods.len()).await;
                return Ok(postponed.into_iter().chain(step.wake.map(until)).fold(RESYNC, Duration::min));
            }
            observed = next;
        }
        Ok(Duration::from_secs(1))
    }

    /// Tries the allowed sizes from `most` down until one plans. Returns false if it has yet to find one.
    async fn find_size_that_plans(&mut self, plan: &Plan, most: u32) -> Result<bool> {
        let Reconciler { api, planner, .. } = self.reconciler;
        for _ in 0..MAX_SIZES_TRIED {
            let Some(size) = self.state.sizes.next(plan, most) else { return Ok(true) };
            let planned =
                planner.plan_at(api, self.turn, self.job.clone(), plan.identity.run, Some(size)).await?;
            if let Err(problems) = &planned {
                tracing::warn!(size, "passing over a size: {}", lifecycle::problems(problems));
            }
            self.state.sizes.record(size, planned.is_ok());
        }
        Ok(false)
    }

    /// Saves a changed status, or says for how long a slight change is put off.
    async fn save(
        &mut self,
        old: &TrainingJobStatus,
        new: &TrainingJobStatus,
        plan: Option<&Plan>,
    ) -> Result<Option<Duration>> {
        let Reconciler { api, metrics, .. } = self.reconciler;
        let interval = match (lifecycle::urgency(old, new), self.state.last_write) {
            (Urgency::None, _) => return Ok(None),
            (Urgency::Low, Some((at, interval))) if at.elapsed() < interval => {
                return Ok(Some(interval.saturating_sub(at.elapsed())));
            }
            (Urgency::Low, Some((_, interval))) => MAX_WRITE_INTERVAL.min(interval * 2),
            _ => Duration::from_secs(1),
        };
        let (jobs, version) =
            (api.of::<StoredJob>(self.job.namespace()), &self.job.metadata.resource_version);
        let written: StoredJob = jobs.set_status(self.job.name(), version.as_deref(), new).await?;
        self.job = Arc::new(written.trim());
        self.confirmed = true;
        self.state.written = Some(self.job.clone());
        self.state.last_write = Some((Instant::now(), interval));

        if (old.phase, old.run, old.attempt) != (new.phase, new.run, new.attempt) {
            let phase = new.phase.map(tracing::field::debug);
            tracing::info!(phase, run = new.run, attempt = new.attempt, "{}", new.message);
        }
        metrics.saved(old, new);
        for event in lifecycle::events(old, new, plan.map_or(&[], |plan| &plan.warnings)) {
            events::publish(api, &self.job.object_ref(&()), event).await;
        }
        Ok(None)
    }

    /// Reads the job from the API server. Returns whether it has changed.
    async fn refresh_job(&mut self, observed: &mut Observed) -> Result<bool> {
        let jobs = self.reconciler.api.of::<StoredJob>(self.job.namespace());
        let job: StoredJob = jobs.get(self.job.name()).await?;
        let (old, new) = (&self.job.metadata, &job.metadata);
        let changed = new.resource_version != old.resource_version;
        // A refusal or a release applies only to the spec that it was made for.
        if new.uid != old.uid || new.generation != old.generation {
            *observed = Observed::default();
        }
        self.job = Arc::new(job.trim());
        self.confirmed = true;
        Ok(changed)
    }
}

/// An action that goes by name needs the latest job. Pods are changed by UID, which a stale view cannot get wrong.
fn goes_by_name(action: &Action) -> bool {
    matches!(
        action,
        Action::Create(_)
            | Action::Replace(_)
            | Action::CreateSpares(_)
            | Action::Assign { .. }
            | Action::CreateWorkload
            | Action::Release(_)
            | Action::DeleteJob
    )
}

/// Lets a large gang's events pile up, since each reconcile goes through all its pods. Those events never stop,
/// so a debounce would put the job off for ever.
async fn gather_events(pods: usize) {
    if pods >= 100 {
        tokio::time::sleep(Duration::from_micros(50 * pods as u64)).await;
    }
}

fn until(time: Seconds) -> Duration {
    let milliseconds = time.saturating_mul(1000).saturating_sub(now().as_millisecond());
    Duration::from_millis(milliseconds.try_into().unwrap_or(0))
}
