//! Finds this replica's ranks, whatever started them, and reads where each is.
//!
//! Only an ancestor may read a process, so the agent does it itself, in threads that it can give up on.

mod caller;
mod find;
mod python;
mod timeouts;
mod tree;

use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

pub use caller::{Callers, print};
pub use find::Found;
pub use timeouts::tells_of_timeout;
pub use tree::{Launched, Tree};

use super::threads;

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

pub async fn trees(launched: Launched) -> Option<Vec<Tree>> {
    isolated(Instant::now() + PATIENCE / 3, move || Tree::read_all(&launched)).await
}

/// The process that stands for each rank.
pub async fn ranks(trees: &[Tree]) -> Vec<Found> {
    find::ranks(trees, Instant::now() + PATIENCE).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reader_that_panics_or_hangs_gives_no_answer_and_stops_no_other() {
        let (_never, wait) = std::sync::mpsc::channel::<()>();
        let after = |seconds| Instant::now() + Duration::from_secs(seconds);
        assert_eq!(isolated(after(0), move || wait.recv().is_ok()).await, None);
        assert_eq!(isolated(after(600), || Vec::<u8>::new()[0]).await, None);
        assert_eq!(isolated(after(600), || 7).await, Some(7));
    }
}
