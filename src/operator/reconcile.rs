//! One pass over a job: look, decide, save the status, act; and again while the actions bring news.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use kube::core::ObjectList;
use kube::runtime::controller::Action as Next;
use kube::runtime::reflector::Lookup;
use tracing::Instrument;

use super::api::{self, Error, Result};
use super::job::StoredJob;
use super::pod::{self, StoredPod};
use super::view::is_later;
use super::{Context, Key, actions, introduce, jittered, lock, queue};
use crate::api::{JOB_LABEL, TrainingJobStatus};
use crate::lifecycle::{self, Action, Decision, Observed, Seconds, Urgency};
use crate::plan::Problem;

/// A net under missed events.
const RESYNC: Duration = Duration::from_secs(600);
const MAX_ROUNDS: usize = 6;
const MAX_PAUSE: Duration = Duration::from_secs(8);

/// What one pass over a job leaves for the next. Losing it costs a little time and nothing else.
#[derive(Default)]
pub struct Memo {
    /// The job as last written, until the watch catches up.
    written: Option<Arc<StoredJob>>,
    /// When a change to `ready` or the message alone may next be saved, and the pause before that.
    quiet: Option<(Instant, Duration)>,
    has_secret: bool,
    errors: u32,
}

impl Memo {
    fn catch_up(&mut self, watched: &StoredJob) {
        self.written.take_if(|written| !is_later(version(written), version(watched)));
    }
}

pub async fn reconcile(job: Arc<StoredJob>, context: Arc<Context>) -> Result<Next> {
    let (key, began) = (job.to_object_ref(()), Instant::now());
    introduce::queue(&context, &key);
    let mut memo = lock(&context.memos).remove(&key).unwrap_or_default();
    memo.catch_up(&job);
    let span = tracing::info_span!(parent: None, "pass", namespace = key.namespace, job = key.name);
    let mut pass =
        Pass { context: &context, key, job: memo.written.clone().unwrap_or(job), memo, current: false };
    let result = pass.run().instrument(span.clone()).await;

    let Pass { key, mut memo, .. } = pass;
    memo.errors = if result.is_ok() { 0 } else { memo.errors + 1 };
    // The job changed or went while the pass was under way, and the watch will say so.
    let failure = result.as_ref().err().filter(|error| !matches!(error.code(), Some(404 | 409)));
    failure.inspect(|error| tracing::warn!(parent: &span, %error, "will try again"));
    context.metrics.passed(began.elapsed(), failure.is_some());
    if let Some(watched) = context.jobs.get(&key) {
        // In a burst the next pass is far off, and every job would be in memory twice until then.
        memo.catch_up(&watched);
        lock(&context.memos).insert(key, memo);
    }
    result.map(Next::requeue)
}

pub fn retry(job: Arc<StoredJob>, _: &Error, context: Arc<Context>) -> Next {
    let errors = lock(&context.memos).get(&job.to_object_ref(())).map_or(0, |memo| memo.errors);
    Next::requeue(jittered(Duration::from_millis(100 << errors.min(7))))
}

struct Pass<'a> {
    context: &'a Context,
    key: Key,
    job: Arc<StoredJob>,
    memo: Memo,
    /// Whether the API server has confirmed, during this pass, that `job` is the latest.
    current: bool,
}

impl Pass<'_> {
    /// Returns how long the job can be left alone.
    async fn run(&mut self) -> Result<Duration> {
        let mut observed = Observed { has_secret: self.memo.has_secret, ..Observed::default() };
        for _ in 0..MAX_ROUNDS {
            if self.job.metadata.deletion_timestamp.is_some() {
                return Ok(RESYNC);
            }
            let job = self
                .job
                .summary()
                .map_err(|error| Error::other(format!("cannot read the status: {error}")))?;
            let plan =
                if job.is_over() { Err(Vec::new()) } else { self.job.plan(job.run(), &self.context.site) };
            let workload =
                queue::look(self.context, self.job.namespace(), job.workload(plan.as_ref().ok())).await?;
            observed.admission = workload.as_ref().map(queue::admission);
            observed.pods = lock(&self.context.index).pods(&self.key);

            let decision = lifecycle::decide(
                &job,
                plan.as_ref().map_err(Vec::as_slice),
                &observed,
                Timestamp::now().as_second(),
            );
            let Decision::Proceed(step) = decision else {
                self.refresh_pods().await?;
                self.refresh_job(&mut observed).await?;
                observed.live = true;
                continue;
            };
            let doubts = plan.as_ref().map_or(&[][..], |plan| &plan.warnings);
            let postponed = self.save(&job.status, &step.status, doubts).await?;
            if !self.current
                && step.actions.iter().any(needs_current_job)
                && self.refresh_job(&mut observed).await?
            {
                continue;
            }
            let seen_gone: HashSet<_> =
                observed.pods.iter().filter(|pod| pod.gone).map(|pod| &pod.uid).collect();
            lock(&self.context.index).forget_gone(&self.key, |pod| seen_gone.contains(&pod.uid));

            let hands = actions::Hands {
                context: self.context,
                job: &self.job,
                status: &step.status,
                plan: plan.as_ref().ok(),
                workload: workload.flatten(),
            };
            let Some(news) = hands.perform(step.actions).await? else {
                gather_events(observed.pods.len()).await;
                return Ok([postponed, step.wake.map(until)]
                    .into_iter()
                    .flatten()
                    .fold(RESYNC, Duration::min));
            };
            (observed.refusal, observed.released) = (news.refusal, news.released);
            observed.has_secret |= news.has_secret;
            self.memo.has_secret = observed.has_secret;
        }
        Ok(Duration::from_secs(1))
    }

    /// Saves a changed status, or says for how long a slight change is put off.
    async fn save(
        &mut self,
        old: &TrainingJobStatus,
        new: &TrainingJobStatus,
        doubts: &[Problem],
    ) -> Result<Option<Duration>> {
        if old == new {
            return Ok(None);
        }
        let urgency = lifecycle::urgency(old, new);
        // Other jobs' pods go first.
        if urgency == Urgency::Medium && self.context.api.is_busy() {
            return Ok(Some(jittered(MAX_PAUSE)));
        }
        let pause = match self.memo.quiet.filter(|_| urgency == Urgency::Low) {
            Some((until, _)) if until > Instant::now() => {
                return Ok(Some(until.saturating_duration_since(Instant::now())));
            }
            Some((_, pause)) => MAX_PAUSE.min(pause * 2),
            None => Duration::from_secs(1),
        };
        self.job = Arc::new(self.context.api.set_status(&self.job.path(), version(&self.job), new).await?);
        (self.memo.written, self.memo.quiet) =
            (Some(self.job.clone()), Some((Instant::now() + pause, pause)));
        self.current = true;

        if (old.phase, old.run, old.attempt) != (new.phase, new.run, new.attempt) {
            tracing::info!(
                phase = new.phase.map(tracing::field::debug),
                run = new.run,
                attempt = new.attempt,
                "{}",
                new.message
            );
        }
        self.context.metrics.saved(old, new);
        for event in lifecycle::events(old, new, doubts) {
            actions::publish(self.context, &self.job, event).await;
        }
        Ok(None)
    }

    /// Returns whether the job has changed.
    async fn refresh_job(&mut self, observed: &mut Observed) -> Result<bool> {
        let job = self.context.api.read::<StoredJob>(&self.job.path()).await?;
        let changed = version(&job) != version(&self.job);
        // What became of one spec's objects says nothing of another's.
        if (&job.metadata.uid, job.metadata.generation)
            != (&self.job.metadata.uid, self.job.metadata.generation)
        {
            *observed = Observed::default();
        }
        (self.job, self.current) = (Arc::new(job), true);
        Ok(changed)
    }

    async fn refresh_pods(&self) -> Result<()> {
        let pods = api::collection(pod::KIND, self.job.namespace());
        let mut census = lock(&self.context.index).census(|job| *job == self.key);
        let mut token = String::new();
        loop {
            let page =
                format!("{pods}?labelSelector={JOB_LABEL}%3D{}&limit=250&continue={token}", self.key.name);
            let page: ObjectList<StoredPod> = self.context.api.read(&page).await?;
            let mut index = lock(&self.context.index);
            for pod in &page.items {
                census.saw(pod);
                index.update(pod);
            }
            let Some(next) = page.metadata.continue_.filter(|next| !next.is_empty()) else { break };
            token = next;
        }
        lock(&self.context.index).close(census);
        Ok(())
    }
}

/// Pods are deleted by UID, which a stale view cannot get wrong. These actions go by name.
fn needs_current_job(action: &Action) -> bool {
    matches!(action, Action::Create(_) | Action::Enqueue | Action::Release(_) | Action::DeleteJob)
}

/// A pass costs as much as its gang is large, and a large gang's events never stop. A debounce would starve it.
async fn gather_events(pods: usize) {
    if pods >= 100 {
        tokio::time::sleep(Duration::from_micros(50 * pods as u64)).await;
    }
}

fn version(job: &StoredJob) -> Option<&str> {
    job.metadata.resource_version.as_deref()
}

fn until(time: Seconds) -> Duration {
    let milliseconds = time.saturating_mul(1000).saturating_sub(Timestamp::now().as_millisecond());
    Duration::from_millis(milliseconds.try_into().unwrap_or(0))
}
