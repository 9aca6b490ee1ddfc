//! Reads and plans jobs' specs, and keeps the results that were costly to make.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Key, Pass};
use crate::lifecycle;
use crate::lifecycle::driver::Planned;
use crate::operator::api::{Error, Result};
use crate::plan::Problem;
use crate::stored::StoredJob;

/// A plan that took less time than this is not kept, so that thousands of ordinary jobs take little memory.
const COSTLY: Duration = Duration::from_millis(25);
const CACHE_BYTES: usize = 48 << 20;
/// A plan is about as large as its spec, plus its command and variables, which planning limits.
const PLAN_OVERHEAD_BYTES: usize = 256 << 10;

/// The costly plans. The most recently used comes last.
#[derive(Default)]
pub struct Plans(Mutex<Vec<Cached>>);

struct Cached {
    job: Key,
    revision: u64,
    run: u32,
    size: Option<u32>,
    planned: Planned,
    bytes: usize,
}

impl Plans {
    pub fn forget(&self, job: &Key) {
        self.0.lock().retain(|cached| cached.job != *job);
    }

    fn keep(&self, cached: Cached) -> Planned {
        let (mut cache, planned) = (self.0.lock(), cached.planned.clone());
        cache.push(cached);
        while cache.iter().map(|cached| cached.bytes).sum::<usize>() > CACHE_BYTES {
            cache.remove(0);
        }
        planned
    }
}

/// What `lifecycle` decides on.
pub async fn plan(pass: &mut Pass<'_>) -> Result<(lifecycle::Job, Planned)> {
    let revision = pass.job.footprint().revision;
    let mut whole = pass.job.clone();
    let spec = match &pass.state.spec {
        Some((of, spec)) if *of == revision => spec.clone(),
        _ => {
            whole = with_spec(pass, whole).await?;
            let job = whole.clone();
            let spec = pass.turn.compute(move || job.spec_summary()).await.map_err(Error::Failed)?;
            pass.state.spec.insert((revision, spec)).1.clone()
        }
    };
    let unreadable = |error| Error::other(format!("cannot read the status: {error}"));
    let job = pass.job.summary_with(spec).map_err(unreadable)?;
    if job.is_over() {
        pass.plans.forget(&pass.key);
        return Ok((job, Err(Arc::default())));
    }
    let planned = plan_at(pass, whole, job.run(), job.size()).await?;
    Ok((job, planned))
}

/// The plan of a run at this size, or else at the one that the job wants.
pub async fn plan_at(pass: &Pass<'_>, job: Arc<StoredJob>, run: u32, size: Option<u32>) -> Result<Planned> {
    let footprint = job.footprint();
    let revision = footprint.revision;
    let is_at_size = |cached: &Cached| {
        cached.size == size
            || (cached.size.is_none()
                && cached.planned.as_ref().map_or(true, |plan| Some(plan.replicas) == size))
    };
    let cached = pass.plans.0.lock().extract_if(.., |cached| cached.job == pass.key).next();
    let cached = cached.filter(|cached| (cached.revision, cached.run) == (revision, run));
    if let Some(cached) = cached.filter(is_at_size) {
        return Ok(pass.plans.keep(cached));
    }
    let (whole, plan) = (with_spec(pass, job).await?, pass.plan_fn.clone());
    let timed = pass.turn.compute(move || {
        let began = Instant::now();
        (plan(&whole, run, size), began.elapsed())
    });
    let (planned, took) =
        timed.await.unwrap_or_else(|message| (Err(vec![Problem { field: "spec".into(), message }]), COSTLY));
    let planned = planned.map(Arc::new).map_err(Arc::from);
    if took < COSTLY && !footprint.is_large() {
        return Ok(planned);
    }
    let bytes = footprint.bytes + PLAN_OVERHEAD_BYTES;
    Ok(pass.plans.keep(Cached { job: pass.key.clone(), revision, run, size, planned, bytes }))
}

/// A large spec is not held in memory, and is read when needed.
async fn with_spec(pass: &Pass<'_>, job: Arc<StoredJob>) -> Result<Arc<StoredJob>> {
    if !job.is_trimmed() {
        return Ok(job);
    }
    let whole: Arc<StoredJob> = pass.of::<StoredJob>().get(job.name()).await?;
    if whole.footprint().revision == job.footprint().revision { Ok(whole) } else { Err(Error::Outdated) }
}
