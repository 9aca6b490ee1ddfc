//! Tells the processes that a stop has found from those that their parents have started since.
//!
//! A stop spares launchers, daemons and some wrappers until their ranks have ended. These may go on starting
//! helpers, and a stop that took each new one for a rank would never end.

use std::collections::HashMap;

use rustix::process::Pid;

use super::snapshot::Process;

/// Each parent has its own cut-off, since a Ray job that is still being submitted must get its SIGTERM too.
#[derive(Default)]
pub struct Latecomers {
    /// For each parent: the newest start time in the first snapshot that showed it with a child.
    cut_offs: HashMap<Option<Pid>, u64>,
}

impl Latecomers {
    pub fn observe(&mut self, trees: &[Process]) {
        let snapshot = Vec::from_iter(trees.iter().flat_map(Process::family).map(|process| process.stat));
        let newest = snapshot.iter().map(|process| process.start_time).max().unwrap_or(0);
        for process in snapshot {
            self.cut_offs.entry(process.parent).or_insert(newest);
        }
    }

    pub fn contains(&self, process: &Process) -> bool {
        self.cut_offs.get(&process.stat.parent).is_some_and(|cut_off| process.stat.start_time > *cut_off)
    }
}
