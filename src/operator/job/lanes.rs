//! Shares memory and CPU between reconciles. Large jobs have a lane of their own, so small ones never wait for them.

use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::operator::api::{Error, Result};
use crate::stored::StoredJob;

/// The parsed size of the specs that one lane reconciles at once. A job that is larger goes alone.
const LANE_BYTES: usize = 4 << 20;
/// What even the smallest job counts as, so that a lane holds 64. Their requests share the limit in `Api`.
const MIN_BYTES: usize = LANE_BYTES / 64;
const MAX_SMALL_BYTES: usize = 512 << 10;
/// After sending this much in pods, a reconcile makes way for any that is waiting.
const TURN_BYTES: usize = 8 << 20;

pub struct Lanes {
    small: Lane,
    large: Lane,
}

struct Lane {
    /// One permit is spare, so zero available means that a job is waiting.
    bytes: Semaphore,
    threads: Semaphore,
}

/// One reconcile's place in a lane.
pub struct Turn<'a> {
    lane: &'a Lane,
    bytes: SemaphorePermit<'a>,
    sent: AtomicUsize,
}

/// What a job counts as in its lane.
pub fn weight(job: &StoredJob) -> usize {
    job.footprint().parsed_bytes.next_multiple_of(MIN_BYTES).clamp(MIN_BYTES, LANE_BYTES)
}

impl Lanes {
    pub fn new() -> Self {
        let lane = |threads| Lane { bytes: Semaphore::new(LANE_BYTES + 1), threads: Semaphore::new(threads) };
        Self { small: lane(2), large: lane(1) }
    }

    /// Waits for room, in order of arrival.
    pub async fn enter(&self, weight: usize) -> Result<Turn<'_>> {
        let lane = if weight > MAX_SMALL_BYTES { &self.large } else { &self.small };
        let bytes = lane.bytes.acquire_many(weight as u32).await.map_err(Error::other)?;
        Ok(Turn { lane, bytes, sent: AtomicUsize::new(0) })
    }
}

impl Turn<'_> {
    /// A job may be edited while it waits for its turn, or during it.
    pub fn has_room_for(&self, job: &StoredJob) -> bool {
        weight(job) <= self.bytes.num_permits()
    }

    pub fn count_sent(&self, bytes: usize) {
        self.sent.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn should_yield(&self) -> bool {
        self.sent.load(Ordering::Relaxed) >= TURN_BYTES && self.lane.bytes.available_permits() == 0
    }

    /// Runs work on a job's spec off the thread that serves all jobs. A panic becomes a message for the job's user.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, String> {
        let _thread = self.lane.threads.acquire().await;
        let result = tokio::task::spawn_blocking(work).await;
        result
            .map_err(|_| "muster hit a bug of its own on this spec: report it with the operator's log".into())
    }
}
