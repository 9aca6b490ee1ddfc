//! What each rank of a start is doing: its stack, its step and when it last wrote.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Start;
use crate::agent::clock::now;
use crate::agent::coordination::{Time, ToLeader};
use crate::agent::stacks::{self, Found, Launched};
use crate::process::Stat;
use crate::protocol::{Group, RankState, Stack, Stacks};

/// All ranks that wait for one time out at about the same moment, which needs only one look.
const TIMEOUT_SPACING: Duration = Duration::from_secs(60);
/// How long the stacks wait for the ranks' latest steps.
const STEPS_PATIENCE: Duration = Duration::from_millis(500);
/// The leader waits 10 s at most for the other replicas' readings.
const RECENT: Duration = Duration::from_secs(12);
/// For how long a reading answers further requests.
const FRESH: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Inspection {
    /// The rank, if any, of each process that the agent has started.
    launched: RefCell<BTreeMap<i32, Option<u32>>>,
    /// When each rank last wrote. A launcher's output is under `None`.
    output_times: RefCell<BTreeMap<Option<u32>, Time>>,
    exit_codes: RefCell<BTreeMap<u32, i32>>,
    timeout_time: RefCell<Option<Time>>,
    paused: RefCell<Vec<Stat>>,
    latest: Mutex<Option<(Time, Stacks)>>,
}

impl Inspection {
    pub fn note_launch(&self, pid: Pid, rank: Option<u32>) {
        self.launched.borrow_mut().insert(pid.as_raw_pid(), rank);
    }

    pub fn resume_launchers(&self) {
        for launcher in self.paused.take().into_iter().filter(Stat::is_still_alive) {
            kill_process(launcher.pid, Signal::CONT).ok();
        }
    }

    fn pause(&self, launcher: Stat) {
        if kill_process(launcher.pid, Signal::STOP).is_ok() {
            self.paused.borrow_mut().push(launcher);
        }
    }
}

impl Start {
    pub fn note_exit(self: &Rc<Self>, rank: u32, code: i32) {
        self.inspection.exit_codes.borrow_mut().insert(rank, code);
        if code == 0 {
            self.progress.note_exit(rank);
        }
        if (rank, code) == (0, 0) && self.context.settings.orders.work.ends_with_rank_zero {
            let start = self.clone();
            spawn_local(async move { start.tell_after_result(ToLeader::RankZeroSucceeded).await });
        }
    }

    /// Takes the stacks as soon as a collective times out. By the time that a launcher exits, it has killed its ranks.
    pub(super) fn note_output(self: &Rc<Self>, rank: Option<u32>, bytes: &[u8]) {
        let (inspection, now) = (&self.inspection, now());
        inspection.output_times.borrow_mut().insert(rank, now);
        let mut last = inspection.timeout_time.borrow_mut();
        if last.is_none_or(|last| now >= last + TIMEOUT_SPACING) && stacks::tells_of_timeout(bytes) {
            *last = Some(now);
            self.tell(ToLeader::TimedOut);
            let start = self.clone();
            spawn_local(async move { start.inspect().await });
        }
    }

    /// `None` if even the list of processes cannot be read.
    pub async fn inspect(&self) -> Option<Stacks> {
        let inspection = &self.inspection;
        let mut latest = inspection.latest.lock().await;
        if let Some((_, stacks)) = latest.as_ref().filter(|(time, _)| now() < *time + FRESH) {
            return Some(stacks.clone());
        }
        let trees = self.trees().await?;
        // The rank that timed out is about to exit, and its launcher would then kill the others before they are read.
        if inspection.timeout_time.borrow().is_some_and(|time| now() < time + FRESH) && !self.is_stopping() {
            trees.iter().flat_map(stacks::Tree::launchers).for_each(|launcher| inspection.pause(launcher));
        }
        let found = stacks::ranks(&trees).await;
        inspection.resume_launchers();
        timeout(STEPS_PATIENCE, self.progress.catch_up(false)).await.ok();
        Some(latest.insert((now(), self.grouped(found))).1.clone())
    }

    /// Where the ranks are just now.
    pub(super) async fn find_ranks(&self) -> Option<Vec<Found>> {
        Some(stacks::ranks(&self.trees().await?).await)
    }

    /// The reading that the leader asked for before it stopped the ranks, if it did.
    pub(super) fn recent_inspection(&self) -> Option<Stacks> {
        let (time, stacks) = self.inspection.latest.try_lock().ok()?.clone()?;
        (now() < time + RECENT).then_some(stacks)
    }

    async fn trees(&self) -> Option<Vec<stacks::Tree>> {
        let (ranks, daemon) = (self.inspection.launched.borrow().clone(), self.daemon.get());
        stacks::trees(Launched { ranks, daemon, first_rank: self.facts.rank }).await
    }

    pub(super) fn grouped(&self, found: Vec<Found>) -> Stacks {
        let exit_codes = self.inspection.exit_codes.borrow();
        let is_alive = |process: &Found| process.rank.is_none_or(|rank| !exit_codes.contains_key(&rank));
        let alive =
            found.into_iter().filter(is_alive).map(|it| (it.rank, format!("{:?}", it.state), it.stack));
        let exited =
            exit_codes.iter().map(|(rank, code)| (Some(*rank), "Exited".into(), Stack::exited(*code)));
        let (mut stacks, output_times) = (Stacks::default(), self.inspection.output_times.borrow());
        for (rank, state, stack) in alive.chain(exited) {
            let output_time = output_times.get(&rank).or(output_times.get(&None));
            let ranks = vec![RankState {
                rank,
                replica: self.facts.replica,
                state,
                step: rank.and_then(|rank| self.progress.step_of(rank)),
                silent_seconds: output_time.map(|time| now().saturating_sub(*time).as_secs()),
            }];
            stacks.add(Group { ranks, stack });
        }
        stacks
    }
}
