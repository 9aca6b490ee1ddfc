//! Kills the ranks when their lease or their grace period is over, if the rest of the agent has not.
//!
//! Ordinarily the coordinating thread decides on SIGKILL and the executor's sends it. Either can be stuck, so a
//! third thread watches the time. It takes no lock, and as a pod's first process it reads no file.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};

use crate::agent::clock::now;
use crate::agent::coordination::Time;
use crate::agent::system::calls::kill_all_others;
use crate::agent::threads;
use crate::process::children_of;

/// How long the executor has to send SIGKILL. With [`PERIOD`], it must stay well within the lease's margin.
const PATIENCE: Duration = Duration::from_millis(500);
const PERIOD: Duration = Duration::from_millis(250);

/// Both times are in milliseconds since the Unix epoch.
pub struct Fence {
    deadline: AtomicU64,
    /// When the executor last sent SIGKILL to every process.
    last_kill: AtomicU64,
}

impl Fence {
    pub fn start() -> io::Result<Arc<Self>> {
        let fence = Arc::new(Self { deadline: u64::MAX.into(), last_kill: 0.into() });
        let watched = fence.clone();
        threads::spawn("fence", move || {
            let mut enforced = u64::MAX;
            loop {
                std::thread::sleep(PERIOD);
                let deadline = watched.deadline.load(Relaxed);
                // Once is enough for each deadline, and what `kubectl exec` starts afterwards is no rank.
                if deadline != enforced && watched.is_overdue() && kill_descendants() {
                    enforced = deadline;
                }
            }
        })?;
        Ok(fence)
    }

    /// Sets the time from which no process may be alive.
    pub fn set(&self, deadline: Option<Time>) {
        self.deadline.store(deadline.map_or(u64::MAX, milliseconds), Relaxed);
    }

    /// Keeps the fence from acting while the executor does, since only the executor spares `kubectl exec`.
    pub fn note_kill(&self) {
        self.last_kill.store(milliseconds(now()), Relaxed);
    }

    /// Whether the deadline has passed and nobody is killing the processes. None may be started then.
    pub fn is_overdue(&self) -> bool {
        let since = milliseconds(now().saturating_sub(PATIENCE));
        self.deadline.load(Relaxed) <= since && self.last_kill.load(Relaxed) <= since
    }
}

fn milliseconds(time: Time) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Returns whether it is sure to have missed none.
fn kill_descendants() -> bool {
    if getpid().is_init() {
        kill_all_others();
        return true;
    }
    let mut generation = children_of(getpid());
    let were_none = generation.is_empty();
    while !generation.is_empty() {
        let send = |signal| {
            for process in &generation {
                kill_process(*process, signal).ok();
            }
        };
        // A stopped process trains no more, and unlike a dead one it still lists its children.
        send(Signal::STOP);
        let next = generation.iter().flat_map(|parent| children_of(*parent)).collect();
        send(Signal::KILL);
        generation = next;
    }
    were_none
}
