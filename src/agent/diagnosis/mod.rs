//! What the ranks are doing: [`find`] reads their stacks, [`liveness`] says whether they can still act, and
//! [`suspect`] picks the one that holds the others up. A [`reading`] adds what they wait for, and two of
//! those give each rank's [`posture`]. All ask [`Stack::classify`] what a stack means.
//!
//! Only an ancestor may read a process, so the agent does it itself, in threads that it can give up on.
//!
//! [`Stack::classify`]: crate::protocol::Stack::classify

mod caller;
mod find;
mod liveness;
mod posture;
mod python;
mod reading;
mod suspect;
#[cfg(test)]
mod tests;
mod traffic;
mod usage;

use std::sync::LazyLock;
use std::time::Duration;

use memchr::memmem::Finder;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

pub use caller::{Callers, print};
pub use find::{Found, read_ranks};
pub use liveness::liveness;
pub use posture::Reading;
pub use reading::Subject;
pub use traffic::Surroundings;
pub use usage::Usage;

use super::processes::{Process, Scope, ranks};
use super::threads;
use crate::protocol::TIMEOUT_NOTICES;

/// How long all the reading in one replica may take.
const PATIENCE: Duration = Duration::from_secs(7);

/// Limits the threads that read, those that have hung included.
static READERS: Semaphore = Semaphore::const_new(16);

/// Runs work that may hang or panic, as reading another process can.
async fn isolated<T: Send + 'static>(
    deadline: Instant,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let read = async {
        let permit = READERS.acquire().await.ok()?;
        threads::run("stacks", move || {
            let _held = permit;
            work()
        })
        .await
    };
    timeout_at(deadline, read).await.ok()?
}

pub async fn numbered_snapshot(scope: Scope, first_rank: u32) -> Option<Vec<Process>> {
    isolated(Instant::now() + PATIENCE / 3, move || ranks::numbered(&scope, first_rank)).await
}

pub async fn take_reading(
    subjects: Vec<Subject>,
    devices: Vec<String>,
    surroundings: Surroundings,
) -> Option<Reading> {
    isolated(Instant::now() + PATIENCE, move || reading::read(subjects, &devices, &surroundings)).await?
}

pub fn tells_of_timeout(output: &[u8]) -> bool {
    static FINDERS: LazyLock<[Finder; TIMEOUT_NOTICES.len()]> =
        LazyLock::new(|| TIMEOUT_NOTICES.map(Finder::new));
    FINDERS.iter().any(|finder| finder.find(output).is_some())
}
