//! Reads and plans jobs' specs, and keeps the results that were costly to make.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::lanes::Turn;
use super::{Key, PlanFn};
use crate::lifecycle;
use crate::lifecycle::driver::Planned;
use crate::operator::api::{Api, Error, Result};
use crate::plan::Problem;
use crate::stored::{SpecSummary, StoredJob};

/// A plan that took less time than this is not kept, so that thousands of ordinary jobs take little memory.
const COSTLY: Duration = Duration::from_millis(25);
const CACHE_BYTES: usize = 48 << 20;
/// A plan is about as large as its spec, plus its command and variables, which planning limits.
const PLAN_OVERHEAD_BYTES: usize = 256 << 10;

pub struct Planner {
    plan: PlanFn,
    /// The most recently used comes last.
    cache: Mutex<Vec<Cached>>,
}

struct Cached {
    job: Key,
    revision: u64,
    run: u32,
    size: Option<u32>,
    planned: Planned,
    bytes: usize,
}

impl Planner {
    pub fn new(plan: PlanFn) -> Self {
        Self { plan, cache: Mutex::default() }
    }

    pub fn forget(&self, job: &Key) {
        self.cache.lock().retain(|cached| cached.job != *job);
    }

    /// What `lifecycle` decides on. `known` is the summary of the spec from the last call for this job.
    pub async fn plan(
        &self,
        api: &Api,
        turn: &Turn<'_>,
        stored: &Arc<StoredJob>,
        known: &mut Option<(u64, SpecSummary)>,
    ) -> Result<(lifecycle::Job, Planned)> {
        let revision = stored.footprint().revision;
        let mut whole = stored.clone();
        let spec = match known {
            Some((of, spec)) if *of == revision => spec.clone(),
            _ => {
                whole = with_spec(api, whole).await?;
                let job = whole.clone();
                let spec = turn.compute(move || job.spec_summary()).await.map_err(Error::Failed)?;
                known.insert((revision, spec)).1.clone()
            }
        };
        let job = stored
            .summary_with(spec)
            .map_err(|error| Error::other(format!("cannot read the status: {error}")))?;
        if job.is_over() {
            self.forget(&Key::from_obj(stored));
            return Ok((job, Err(Arc::default())));
        }
        let planned = self.plan_at(api, turn, whole, job.run(), job.size()).await?;
        Ok((job, planned))
    }

    /// The plan of a run at this size, or else at the one that the job wants.
    pub async fn plan_at(
        &self,
        api: &Api,
        turn: &Turn<'_>,
        stored: Arc<StoredJob>,
        run: u32,
        size: Option<u32>,
    ) -> Result<Planned> {
        let (key, footprint) = (Key::from_obj(&stored), stored.footprint());
        let revision = footprint.revision;
        let is_at_size = |cached: &Cached| {
            cached.size == size
                || (cached.size.is_none()
                    && cached.planned.as_ref().map_or(true, |plan| Some(plan.replicas) == size))
        };
        let cached = self.cache.lock().extract_if(.., |cached| cached.job == key).next();
        let cached = cached.filter(|cached| (cached.revision, cached.run) == (revision, run));
        if let Some(cached) = cached.filter(is_at_size) {
            return Ok(self.keep(cached));
        }
        let (whole, plan) = (with_spec(api, stored).await?, self.plan.clone());
        let timed = turn.compute(move || {
            let began = Instant::now();
            (plan(&whole, run, size), began.elapsed())
        });
        let (planned, took) = timed
            .await
            .unwrap_or_else(|message| (Err(vec![Problem { field: "spec".into(), message }]), COSTLY));
        let planned = planned.map(Arc::new).map_err(Arc::from);
        if took < COSTLY && !footprint.is_large() {
            return Ok(planned);
        }
        let bytes = footprint.bytes + PLAN_OVERHEAD_BYTES;
        Ok(self.keep(Cached { job: key, revision, run, size, planned, bytes }))
    }

    fn keep(&self, cached: Cached) -> Planned {
        let (mut cache, planned) = (self.cache.lock(), cached.planned.clone());
        cache.push(cached);
        while cache.iter().map(|cached| cached.bytes).sum::<usize>() > CACHE_BYTES {
            cache.remove(0);
        }
        planned
    }
}

/// A large spec is not held in memory, and is read when needed.
async fn with_spec(api: &Api, job: Arc<StoredJob>) -> Result<Arc<StoredJob>> {
    if !job.is_trimmed() {
        return Ok(job);
    }
    let whole: Arc<StoredJob> = api.of::<StoredJob>(job.namespace()).get(job.name()).await?;
    if whole.footprint().revision == job.footprint().revision { Ok(whole) } else { Err(Error::Outdated) }
}
