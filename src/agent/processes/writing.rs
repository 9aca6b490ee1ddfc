//! Tells a hung replica that is saving a checkpoint from one that is only stuck.

use std::fs;
use std::time::Duration;

use crate::agent::clock::now;
use crate::agent::coordination::Time;
use crate::process::{self, Stat};

const PERIOD: Duration = Duration::from_secs(1);
/// Less than this in a period is only logging.
const CHECKPOINT_BYTES: u64 = 64 << 10;

/// What the processes had written when the present period began.
pub struct Writing {
    since: Time,
    bytes: Option<u64>,
}

impl Writing {
    pub fn new(ranks: &[Stat]) -> Self {
        Self { since: now(), bytes: written(ranks) }
    }

    /// Whether a period has just ended in which more than a log was written. In doubt, the answer is yes.
    pub fn goes_on(&mut self, ranks: &[Stat]) -> bool {
        if now() < self.since + PERIOD {
            return false;
        }
        let before = std::mem::replace(self, Self::new(ranks));
        // The sum falls when a process ends.
        before.bytes.zip(self.bytes).is_none_or(|(before, after)| before.abs_diff(after) >= CHECKPOINT_BYTES)
    }
}

/// The bytes that the agent's descendants have written. A driver's ranks may be none of those.
fn written(ranks: &[Stat]) -> Option<u64> {
    let mut processes = process::descendants();
    processes.extend(ranks.iter().filter_map(|rank| Stat::read(rank.pid)));
    processes.sort_by_key(|process| process.pid.as_raw_pid());
    processes.dedup_by_key(|process| process.pid);
    processes.iter().filter(|process| !process.ended).map(written_by).sum()
}

/// It counts pipes and sockets too. A write counts only once it has returned, so a wait for the disk leaves it unknown.
fn written_by(process: &Stat) -> Option<u64> {
    let counters = fs::read_to_string(format!("/proc/{}/io", process.pid)).ok()?;
    let bytes = counters.lines().find_map(|line| line.strip_prefix("wchar: "))?.parse().ok();
    bytes.filter(|_| !process.any_thread_waits_for_disk())
}
