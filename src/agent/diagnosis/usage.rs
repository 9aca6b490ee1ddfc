//! What the agent's descendants have used so far. Two readings show whether they did anything in between.

use std::collections::BTreeSet;

use procfs_core::process::Io;
use rustix::process::Pid;

use super::traffic::tcp_bytes;
use crate::agent::processes::open_files;
use crate::process::{self, Stat};

/// Less than this between two readings, for each process, is a thread that sends heartbeats.
const IDLE_BYTES: u64 = 4 << 10;
const IDLE_PAGE_FAULTS: u64 = 64;
const IDLE_CPU_TICKS: u64 = 10;

#[derive(Default)]
pub struct Usage {
    /// By rising id, each with whether it has a device open.
    processes: Vec<(Stat, bool)>,
    /// What they have read and written, pipes and sockets included.
    bytes: u64,
    /// What went to the log, which is no checkpoint.
    logged_bytes: u64,
    /// A write counts only once it has returned.
    waits_for_storage: bool,
}

impl Usage {
    /// `devices` are the starts of their files' paths. There is no reading if a counter is hidden.
    pub fn read(devices: &[String], logged_bytes: u64) -> Option<Self> {
        let (mut usage, mut sockets) = (Self { logged_bytes, ..Self::default() }, BTreeSet::new());
        for stat in process::descendants().into_iter().filter(|stat| !stat.ended) {
            let io: Io = process::parse(stat.pid, "io")?;
            sockets.extend(open_files::sockets(stat.pid));
            usage.bytes = usage.bytes.wrapping_add(io.rchar).wrapping_add(io.wchar);
            usage.waits_for_storage |= stat.any_thread_waits_for_storage();
            usage.processes.push((stat, open_files::device(stat.pid, devices).is_some()));
        }
        // `/proc` does not count what `send` and `recv` move.
        if !sockets.is_empty() {
            usage.bytes = usage.bytes.wrapping_add(tcp_bytes(&sockets)?);
        }
        Some(usage)
    }

    pub fn has_device(&self) -> bool {
        self.processes.iter().any(|(_, has_device)| *has_device)
    }

    pub fn is_idle_since(&self, earlier: &Self, is_drawing: impl Fn(Pid) -> bool) -> bool {
        let is_idle = |((now, has_device), (before, _)): (&(Stat, bool), &(Stat, bool))| {
            // Waiting for a device keeps a CPU busy, and so does an animated progress bar.
            let may_be_busy = *has_device || is_drawing(now.pid);
            now.pid == before.pid
                && (may_be_busy || now.cpu_ticks.abs_diff(before.cpu_ticks) < IDLE_CPU_TICKS)
                && now.page_faults.abs_diff(before.page_faults) < IDLE_PAGE_FAULTS
        };
        let moved =
            self.bytes.abs_diff(earlier.bytes).saturating_sub(self.logged_bytes - earlier.logged_bytes);
        !(self.waits_for_storage || earlier.waits_for_storage)
            && self.processes.len() == earlier.processes.len()
            && self.processes.iter().zip(&earlier.processes).all(is_idle)
            && moved < IDLE_BYTES * self.processes.len() as u64
    }
}
