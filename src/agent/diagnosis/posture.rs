//! Compares two readings of a replica that makes no progress. In any doubt, the answer is that something works.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::agent::coordination::{Posture, Time};
use crate::protocol::{Doing, Landmark, Stack};

/// Threads that log or send heartbeats may move this many bytes in a minute.
const QUIET_BYTES: u64 = 1 << 20;
/// Beside the log, they may move this many while a rank waits for a thread, which may be saving or uploading.
const QUIET_JOINED_BYTES: u64 = 64 << 10;
/// They may use this many hundredths of a core in each process, and a main thread that only polls this many.
const QUIET_PERCENT: u64 = 5;
const QUIET_MAIN_PERCENT: u64 = 1;
/// A thread that redraws a progress bar takes more.
const ANIMATED_PERCENT: u64 = 20;
/// The kernel counts CPU time in whole hundredths of a second.
const ROUNDING_TICKS: u64 = 2;
/// A rank that spins asks for no new memory, and one that compiles does.
const SPINNING_PAGE_FAULTS: u64 = 256;

/// What a replica's processes have done so far, and what its ranks wait for.
#[derive(Clone, Default)]
pub struct Reading {
    pub time: Time,
    /// By process id.
    pub processes: BTreeMap<i32, Counters>,
    pub ranks: BTreeMap<i32, Rank>,
    /// What all processes have read and written, sockets included.
    pub bytes: u64,
    /// How much of that went to the log.
    pub logged_bytes: u64,
    pub waits_for_storage: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Counters {
    /// With those of the children that it has reaped.
    pub cpu_ticks: u64,
    pub page_faults: u64,
}

#[derive(Clone, Default)]
pub struct Rank {
    pub stack: Stack,
    /// Every frame that was seen in any of its threads.
    pub all_threads: Stack,
    pub has_device: bool,
    pub main_cpu_ticks: u64,
    /// How often its main thread has gone to sleep.
    pub naps: u64,
    /// It changes whenever the rank may have talked to the outside. The kernel does not say which thread has.
    pub outside_traffic: u64,
    /// The bytes and the major faults of its main thread, and of the children that it waits for.
    pub io: u64,
    /// Whether that thread or one of those children is traced, or waits for a socket, a terminal or a file's lock.
    pub waits_for_outside: bool,
    /// Its connections to the outside that have had no answer since they last sent, each with its bytes so far.
    pub requests: BTreeSet<(u32, u64)>,
}

impl Reading {
    /// Whether no process has used CPU time or I/O to speak of.
    pub fn is_idle_since(&self, before: &Self) -> bool {
        self.has_moved_little(before) && self.busy_processes(before).next().is_none()
    }

    /// How each rank waits, if all do and nothing else works.
    pub fn postures_since(&self, before: &Self) -> Option<Vec<Posture>> {
        let only_ranks_are_busy = self.busy_processes(before).all(|pid| self.ranks.contains_key(&pid));
        if !(only_ranks_are_busy
            && self.has_moved_little(before)
            && self.ranks.keys().eq(before.ranks.keys()))
        {
            return None;
        }
        let posture = |((pid, rank), earlier): ((&i32, &Rank), &Rank)| {
            let used = |counter: fn(&Counters) -> u64| {
                Some(counter(self.processes.get(pid)?).abs_diff(counter(before.processes.get(pid)?)))
            };
            let allowed =
                if rank.all_threads.passes(Landmark::Animation) { ANIMATED_PERCENT } else { QUIET_PERCENT };
            let is_main_busy =
                rank.main_cpu_ticks.abs_diff(earlier.main_cpu_ticks) > self.ticks(before, QUIET_MAIN_PERCENT);
            if rank.stack != earlier.stack
                || rank.io != earlier.io
                || rank.all_threads.passes(Landmark::Debugger)
            {
                None
            } else if is_main_busy || used(|it| it.cpu_ticks)? > self.ticks(before, allowed) {
                (rank.may_spin() && used(|it| it.page_faults)? < SPINNING_PAGE_FAULTS)
                    .then_some(Posture::Spins)
            } else {
                rank.asleep(earlier)
            }
        };
        self.ranks.iter().zip(before.ranks.values()).map(posture).collect()
    }

    fn has_moved_little(&self, before: &Self) -> bool {
        let moved = self.bytes.abs_diff(before.bytes);
        let unlogged = moved.saturating_sub(self.logged_bytes.abs_diff(before.logged_bytes));
        let seconds = self.time.saturating_sub(before.time).as_secs() + 1;
        let has_joined = self.ranks.values().any(|rank| rank.stack.passes(Landmark::WaitsForThread));
        !self.waits_for_storage
            && moved < QUIET_BYTES * seconds / 60
            && (!has_joined || unlogged < QUIET_JOINED_BYTES * seconds / 60)
    }

    fn busy_processes<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = i32> {
        let earlier = |pid| before.processes.get(pid).map_or(0, |counters: &Counters| counters.cpu_ticks);
        let allowed = self.ticks(before, QUIET_PERCENT);
        self.processes
            .iter()
            .filter(move |(pid, now)| now.cpu_ticks.abs_diff(earlier(pid)) > allowed)
            .map(|it| *it.0)
    }

    /// This share of the time between the readings.
    fn ticks(&self, before: &Self, percent: u64) -> u64 {
        let elapsed: Duration = self.time.saturating_sub(before.time);
        ROUNDING_TICKS + elapsed.as_millis() as u64 * percent / 1000
    }
}

impl Rank {
    /// On a CPU, `backward` computes, though it also has DDP's collectives.
    fn may_spin(&self) -> bool {
        let is_in_collective = self.stack.classify() == Doing::WaitingForPeers
            && self.stack.frames.first().is_some_and(|frame| !frame.is(Landmark::Computes));
        !self.stack.frames.is_empty() && (self.has_device || is_in_collective)
    }

    fn asleep(&self, earlier: &Self) -> Option<Posture> {
        let stack = &self.stack;
        let is_requesting = |rank: &Self| rank.all_threads.passes(Landmark::Request);
        let awaits_answer = self.waits_for_outside
            || stack.passes(Landmark::WaitsForOutside)
            || (is_requesting(self) && is_requesting(earlier))
            || !self.requests.is_disjoint(&earlier.requests);
        match stack.classify() {
            _ if stack.passes(Landmark::Teardown) || stack.passes(Landmark::ExitBarrier) => {
                Some(Posture::Exits)
            }
            Doing::WaitingForPeers => Some(Posture::WaitsForPeers),
            _ if awaits_answer => None,
            Doing::Exiting | Doing::Ended => Some(Posture::Exits),
            _ if stack.passes(Landmark::WaitsAtExit) => Some(Posture::Exits),
            _ if stack.frames.is_empty() => None,
            _ if stack.passes(Landmark::WaitsForLoader) => Some(Posture::WaitsForLoader),
            // It may be asking a server again and again.
            _ if self.naps != earlier.naps && self.outside_traffic != earlier.outside_traffic => None,
            _ => Some(Posture::Sleeps),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Posture::*;
    use super::*;

    const COLLECTIVE: &str = "torch/distributed/distributed_c10d.py";
    const BACKWARD: &str = "torch/autograd/graph.py";

    fn at(file: &str) -> Stack {
        let frames = json!([{"file": file, "library": file != "train.py"}, {"file": "train.py"}]);
        serde_json::from_value(json!({"frames": frames})).unwrap()
    }

    /// The posture of a rank, process 1, which has a child and is in this file at two readings 15 s apart.
    fn posture(file: &str, change: impl Fn(&mut Reading, &mut Rank)) -> Option<Posture> {
        let mut rank = Rank { stack: at(file), requests: [(7, 100)].into(), ..Rank::default() };
        let processes = [(1, Counters::default()), (2, Counters::default())].into();
        let before = Reading { processes, ranks: [(1, rank.clone())].into(), ..Reading::default() };
        let mut now = Reading { time: Duration::from_secs(15), ..before.clone() };
        rank.requests.clear();
        change(&mut now, &mut rank);
        now.ranks.insert(1, rank);
        Some(now.postures_since(&before)?[0])
    }

    fn burn(reading: &mut Reading, pid: i32, cpu_ticks: u64) {
        reading.processes.get_mut(&pid).unwrap().cpu_ticks = cpu_ticks;
    }

    #[test]
    fn a_rank_sleeps_beside_heartbeats_and_not_beside_any_sign_of_work() {
        let heartbeats = |now: &mut Reading, rank: &mut Rank| {
            (now.bytes, rank.requests) = (100_000, [(7, 200)].into());
            rank.outside_traffic = 30;
            burn(now, 1, 30);
        };
        assert_eq!(posture("train.py", heartbeats), Some(Sleeps));
        let signs: [fn(&mut Reading, &mut Rank); 11] = [
            |now, _| now.bytes = 1 << 20,
            |now, _| now.waits_for_storage = true,
            |now, _| burn(now, 1, 300),
            |now, _| burn(now, 2, 300),
            |_, rank| rank.main_cpu_ticks = 50,
            |_, rank| rank.io = 1,
            |_, rank| (rank.naps, rank.outside_traffic) = (3, 1),
            |_, rank| rank.stack.frames[0].line = 2,
            |_, rank| rank.waits_for_outside = true,
            |_, rank| rank.requests = [(7, 100)].into(),
            |_, rank| rank.all_threads = at("pdb.py"),
        ];
        for (index, sign) in signs.into_iter().enumerate() {
            assert_eq!(posture("train.py", sign), None, "{index}");
        }
        assert_eq!(posture("train.py", |_, rank| rank.naps = 15), Some(Sleeps));
        let joined = |logged_bytes| {
            move |now: &mut Reading, _: &mut Rank| (now.bytes, now.logged_bytes) = (60_000, logged_bytes)
        };
        let pool = "concurrent/futures/_base.py";
        assert_eq!([60_000, 0].map(|logged| posture(pool, joined(logged))), [Some(Sleeps), None]);
        let animated = |ticks| {
            move |now: &mut Reading, rank: &mut Rank| {
                rank.all_threads = at("rich/live.py");
                burn(now, 1, ticks);
            }
        };
        assert_eq!([150, 1500].map(|ticks| posture("train.py", animated(ticks))), [Some(Sleeps), None]);
        assert_eq!(posture("ssl.py", |_, _| {}), None);
    }

    #[test]
    fn a_busy_rank_spins_only_in_a_collective_or_on_a_device() {
        let busy = |has_device, page_faults| {
            move |now: &mut Reading, rank: &mut Rank| {
                now.processes.insert(1, Counters { cpu_ticks: 1500, page_faults });
                (rank.main_cpu_ticks, rank.has_device) = (1500, has_device);
            }
        };
        assert_eq!(posture(COLLECTIVE, |_, _| {}), Some(WaitsForPeers));
        assert_eq!(posture(COLLECTIVE, busy(false, 0)), Some(Spins));
        assert_eq!(posture("train.py", busy(true, 0)), Some(Spins));
        assert_eq!(posture("train.py", busy(true, 9999)), None);
        assert_eq!(posture("train.py", busy(false, 0)), None);
        assert_eq!(posture(BACKWARD, busy(false, 0)), None);
    }
}
