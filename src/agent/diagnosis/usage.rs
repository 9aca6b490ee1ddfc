//! What the agent's descendants have used so far. Two readings show whether they did anything in between.

use std::collections::{BTreeMap, BTreeSet};

use procfs_core::process::Io;
use rustix::process::Pid;

use super::traffic::tcp_bytes;
use crate::agent::processes::open_files;
use crate::process::{self, Stat};

/// Less than this between two readings, for each process, is a thread that sends heartbeats.
const IDLE_BYTES: u64 = 4 << 10;
const IDLE_PAGE_FAULTS: u64 = 64;
const IDLE_CPU_TICKS: u64 = 10;

pub struct Usage {
    processes: BTreeMap<i32, Counters>,
    /// `/proc` does not count what `send` and `recv` move.
    tcp_bytes: u64,
    /// What went to the log, which is no checkpoint.
    logged_bytes: u64,
}

struct Counters {
    stat: Stat,
    /// What it has read and written, pipes included.
    bytes: u64,
    /// A write counts only once it has returned.
    waits_for_storage: bool,
    has_device: bool,
}

impl Usage {
    /// `devices` are the starts of their files' paths. There is no reading if a counter is hidden.
    pub fn read(devices: &[String], logged_bytes: u64) -> Option<Self> {
        let (mut processes, mut sockets) = (BTreeMap::new(), BTreeSet::new());
        for stat in process::descendants().into_iter().filter(|stat| !stat.ended) {
            let io: Io = process::parse(stat.pid, "io")?;
            sockets.extend(open_files::sockets(stat.pid));
            let counters = Counters {
                stat,
                bytes: io.rchar.wrapping_add(io.wchar),
                waits_for_storage: stat.any_thread_waits_for_storage(),
                has_device: open_files::device(stat.pid, devices).is_some(),
            };
            processes.insert(stat.pid.as_raw_pid(), counters);
        }
        Some(Self {
            processes,
            logged_bytes,
            tcp_bytes: if sockets.is_empty() { 0 } else { tcp_bytes(&sockets)? },
        })
    }

    pub fn has_device(&self) -> bool {
        self.processes.values().any(|process| process.has_device)
    }

    pub fn is_idle_since(&self, earlier: &Self, is_drawing: impl Fn(Pid) -> bool) -> bool {
        let is_idle = |(now, before): (&Counters, &Counters)| {
            // Waiting for a device keeps a CPU busy, and so does an animated progress bar.
            let may_be_busy = now.has_device || is_drawing(now.stat.pid);
            (may_be_busy || now.stat.cpu_ticks.abs_diff(before.stat.cpu_ticks) < IDLE_CPU_TICKS)
                && now.stat.page_faults.abs_diff(before.stat.page_faults) < IDLE_PAGE_FAULTS
                && !(now.waits_for_storage || before.waits_for_storage)
        };
        let moved =
            self.bytes().abs_diff(earlier.bytes()).saturating_sub(self.logged_bytes - earlier.logged_bytes);
        self.processes.keys().eq(earlier.processes.keys())
            && self.processes.values().zip(earlier.processes.values()).all(is_idle)
            && moved < IDLE_BYTES * self.processes.len() as u64
    }

    fn bytes(&self) -> u64 {
        self.processes.values().map(|process| process.bytes).fold(self.tcp_bytes, u64::wrapping_add)
    }
}
