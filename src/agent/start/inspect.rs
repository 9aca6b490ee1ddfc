//! What each rank of a start is doing: its stack, its step and when it last wrote.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::Start;
use crate::agent::clock::now;
use crate::agent::coordination::{Activity, Input, Time, ToLeader};
use crate::agent::diagnosis::{self, Found, Usage, liveness, read_ranks};
use crate::agent::processes::Process;
use crate::agent::threads;
use crate::process::{self, Stat};
use crate::protocol::{Group, ProcessState, RankState, Stack, Stacks};

/// All ranks that wait for one time out at about the same moment, which needs only one look.
const TIMEOUT_SPACING: Duration = Duration::from_secs(60);
/// How long the stacks wait for the ranks' latest steps.
const STEPS_PATIENCE: Duration = Duration::from_millis(500);
/// The leader waits 10 s at most for the other replicas' readings.
const RECENT: Duration = Duration::from_secs(12);
/// For how long a reading answers further requests.
const FRESH: Duration = Duration::from_secs(2);
/// How long the SIGTERM after a failure waits for the stacks from before it.
const SIGNAL_PATIENCE: Duration = Duration::from_secs(1);
/// Time for the processes that do not catch the signal to end.
const SETTLING: Duration = Duration::from_secs(1);
/// For how long the processes must have been idle to count as stuck.
const WINDOW: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Inspection {
    /// When each rank last wrote. A launcher's output is under `None`.
    output_times: RefCell<BTreeMap<Option<u32>, Time>>,
    exit_codes: RefCell<BTreeMap<u32, i32>>,
    timeout_time: RefCell<Option<Time>>,
    paused: RefCell<Vec<Stat>>,
    latest: Mutex<Option<(Time, Stacks)>>,
}

impl Inspection {
    pub fn resume_launchers(&self) {
        for launcher in self.paused.take().into_iter().filter(Stat::is_still_alive) {
            kill_process(launcher.pid, Signal::CONT).ok();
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
        if last.is_none_or(|last| now >= last + TIMEOUT_SPACING) && diagnosis::tells_of_timeout(bytes) {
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
        let trees = self.snapshot().await?;
        // The rank that timed out is about to exit, and its launcher would then kill the others before they are read.
        if inspection.timeout_time.borrow().is_some_and(|time| now() < time + FRESH) && !self.is_stopping() {
            let processes = trees.iter().flat_map(Process::family);
            for launcher in processes.filter(|it| it.children.iter().any(|child| child.is_placed)) {
                kill_process(launcher.pid, Signal::STOP).ok();
                inspection.paused.borrow_mut().push(launcher.stat);
            }
        }
        let found = read_ranks(&trees).await;
        inspection.resume_launchers();
        timeout(STEPS_PATIENCE, self.progress.catch_up(false)).await.ok();
        Some(latest.insert((now(), self.grouped(&found))).1.clone())
    }

    /// Notes where the ranks are before their SIGTERM. The task that it returns tells the member whether they can act.
    pub async fn watch_liveness(self: Rc<Self>) -> Option<JoinHandle<()>> {
        // The stacks of a daemon's workers are not read, so nothing would be known of those.
        if !self.context.settings.orders.work.daemon.is_empty()
            || !process::descendants().iter().any(|process| process.catches_sigterm)
        {
            return None;
        }
        let start = self.clone();
        let mut reading =
            spawn_local(async move { Some(start.grouped(&read_ranks(&start.snapshot().await?).await)) });
        let in_time = match timeout(SIGNAL_PATIENCE, &mut reading).await {
            Ok(stacks) => Some(stacks.ok()??),
            Err(_) => self.recent_inspection(),
        };
        let signal_time = now();
        Some(spawn_local(async move {
            // Most of a slow reading is spent in finding Python, so it may show the ranks just after the signal.
            let before = match in_time {
                Some(stacks) => stacks,
                None => reading.await.ok().flatten().unwrap_or_default(),
            };
            sleep(SETTLING).await;
            let mut earlier = self.usage().await;
            loop {
                sleep(WINDOW).await;
                let usage = self.usage().await;
                let mut activity = Activity::CanAct;
                if let (Some(earlier), Some(usage)) = (&earlier, &usage)
                    && !self.has_stepped_since(signal_time).await
                    && let Some(trees) = self.snapshot().await
                {
                    let ranks = read_ranks(&trees).await;
                    activity = liveness(&ranks, [&before, &self.grouped(&ranks)], [earlier, usage]);
                }
                self.context.input(Input::Local(ToLeader::Stopping(activity)));
                earlier = usage;
            }
        }))
    }

    /// The reading that the leader asked for before it stopped the ranks, if it did.
    fn recent_inspection(&self) -> Option<Stacks> {
        let (time, stacks) = self.inspection.latest.try_lock().ok()?.clone()?;
        (now() < time + RECENT).then_some(stacks)
    }

    /// A rank whose device sets the pace is nearly always at one line, but it goes on printing steps.
    async fn has_stepped_since(&self, time: Time) -> bool {
        let elapsed = now().saturating_sub(time);
        self.progress.catch_up(true).await;
        self.progress.stillness().is_some_and(|stillness| stillness < elapsed)
    }

    async fn usage(&self) -> Option<Usage> {
        let (devices, logged) = (self.context.settings.orders.work.devices.clone(), self.output_bytes.get());
        threads::run("usage", move || Usage::read(&devices, logged)).await?
    }

    pub(super) async fn snapshot(&self) -> Option<Vec<Process>> {
        diagnosis::numbered_snapshot(self.context.children.scope(), self.facts.rank).await
    }

    pub(super) fn grouped(&self, found: &[Found]) -> Stacks {
        let exit_codes = self.inspection.exit_codes.borrow();
        let is_alive = |it: &&Found| it.process.rank.is_none_or(|rank| !exit_codes.contains_key(&rank));
        let alive = found
            .iter()
            .filter(is_alive)
            .map(|it| (it.process.rank, it.process.stat.state, it.stack.clone()));
        let exited =
            exit_codes.iter().map(|(rank, code)| (Some(*rank), ProcessState::Exited, Stack::exited(*code)));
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
