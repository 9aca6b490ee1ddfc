//! Stops one start's processes in steps: each step sends SIGTERM to some, and waits until those have ended.
//!
//! So no process gets the signal twice, and a trainer's helpers and wrappers live until it has saved.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group};

use super::Children;
use super::latecomers::Latecomers;
use super::launchers::{launchers, ranks_of, ray_jobs};
use super::targets::{Targets, follows_ray_job, is_filter, is_mpi_launcher, is_trainer, mpi_ranks};
use super::tree::Process;
use crate::agent::clock::now;
use crate::agent::coordination::{Remains, Time};
use crate::process::{self, Stat, State};

/// How long `tee` and `mpirun` have to pass on the last output and end by themselves.
const DRAIN: Duration = Duration::from_secs(1);

/// Who started the ranks.
#[derive(Clone, Copy)]
pub enum Starter<'a> {
    Agent,
    /// The agent, beside this daemon. Like the launchers of an MPI, it stays until all ranks have ended.
    AgentWithDaemon(Pid),
    /// A driver that the user wrote.
    Driver,
    /// The rank wrapper, in these process groups.
    Wrapper(&'a [Pid]),
}

#[derive(Default)]
pub struct Stop {
    began: Time,
    stage: Stage,
    /// The processes that have had SIGTERM and are still alive.
    awaited: Vec<Stat>,
    late: Latecomers,
    paused: HashSet<Pid>,
    /// torchrun and its like, while the ranks save.
    frozen: HashSet<Pid>,
    /// The pipes into which the processes have been seen to write.
    pipes: BTreeSet<PathBuf>,
    /// When an awaited process last ended, or `ray job submit` was last seen.
    last_exit: Option<Time>,
    /// When MPI's launchers were allowed to see their ranks exit.
    released: Option<Time>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    /// Everything but the launchers, which the other replicas' ranks may still need.
    #[default]
    Ranks,
    Launchers,
    Kill,
}

impl Stop {
    pub fn new() -> Self {
        Self { began: now(), ..Self::default() }
    }

    pub fn include_launchers(&mut self, children: &Children) {
        self.stage = Stage::Launchers;
        self.released = children.tracer.borrow().holds_any().then(now);
    }

    pub fn kill(&mut self) {
        self.stage = Stage::Kill;
    }

    pub fn is_killing(&self) -> bool {
        self.stage == Stage::Kill
    }

    /// When to [`advance`](Self::advance) again. Only the exit of the agent's own child is noticed at once.
    pub fn interval(&self) -> Duration {
        ((now() - self.began) / 8).clamp(Duration::from_millis(2), Duration::from_millis(100))
    }

    /// Takes the next step if it is due, and says what is left. Call it until nothing is.
    pub fn advance(&mut self, children: &Children, starter: Starter) -> Remains {
        let rank_groups = if let Starter::Wrapper(groups) = starter { groups } else { &[] };
        if !children.reap() && rank_groups.is_empty() {
            return Remains::Nothing;
        }
        if self.stage == Stage::Kill {
            return kill_all(children, rank_groups);
        }
        let is_held = |pid| children.tracer.borrow().is_held(pid);
        let before = self.awaited.len();
        self.awaited.retain(|process| process.is_still_alive() && !is_held(process.pid));
        if self.awaited.len() < before {
            self.last_exit = Some(now());
        } else if before > 0 {
            return Remains::Ranks;
        }

        let all = if rank_groups.is_empty() { process::descendants() } else { process::all() };
        self.late.observe(&all);
        let is_root = |process: &&Stat| match starter {
            Starter::Wrapper(groups) => is_topmost_in(groups, process, &all),
            _ => children.includes(process),
        };
        let trees: Vec<_> = all.iter().filter(is_root).map(|root| Process::read(root, &all)).collect();
        let launched = if self.stage == Stage::Ranks { launched_ranks(&trees, starter) } else { None };
        let spares_launchers = launched.is_some();
        let mut roots = launched.unwrap_or_else(|| trees.iter().collect());
        roots.retain(|root| !root.stat.ended && !is_held(root.pid));
        let holds_exits =
            spares_launchers && !matches!(starter, Starter::Wrapper(_) | Starter::AgentWithDaemon(_));
        if holds_exits {
            // mpirun kills the other ranks when it learns that one has ended.
            for rank in roots.iter().filter(|rank| !self.late.contains(&rank.stat)) {
                children.tracer.borrow_mut().trace(rank.pid, true);
            }
        }
        if self.stage == Stage::Ranks {
            roots = roots.into_iter().flat_map(|root| self.bypass_launchers(children, root)).collect();
        }
        // What is started meanwhile is stopped with the launchers. The rank wrapper's are killed, so it is not left to them.
        if (spares_launchers || !self.frozen.is_empty())
            && self.stage == Stage::Ranks
            && !matches!(starter, Starter::Wrapper(_))
        {
            roots.retain(|root| !self.late.contains(&root.stat));
        }
        let is_awaited = |process: &Process| self.awaited.iter().any(|awaited| awaited.pid == process.pid);
        let due: Vec<_> =
            roots.iter().copied().filter(|root| !root.family().into_iter().any(is_awaited)).collect();
        let is_launched = |pid| trees.iter().all(|tree| tree.pid != pid);
        let targets = self
            .choose(&due, |pid| is_launched(pid) || children.has_started(pid) || rank_groups.contains(&pid));
        self.carry_out(children, &due, &targets);
        if due.iter().flat_map(|root| root.family()).any(follows_ray_job) {
            self.last_exit = Some(now());
        }
        if self.stage == Stage::Launchers {
            // Only now that its script is paused may mpirun end, or the script would run its next command.
            children.tracer.borrow_mut().release();
            self.thaw_launchers(children);
        }
        let ranks_gone = roots.is_empty() && self.awaited.is_empty();
        match (ranks_gone, all.iter().any(|process| children.includes(process))) {
            (true, false) => Remains::Nothing,
            (true, true) if spares_launchers || !self.frozen.is_empty() => Remains::Launchers,
            _ => Remains::Ranks,
        }
    }

    /// Freezes the launchers in a tree, and returns their ranks. A tree that has none is returned whole.
    fn bypass_launchers<'a>(&mut self, children: &Children, root: &'a Process) -> Vec<&'a Process> {
        let launchers = launchers(root, &self.frozen);
        for launcher in launchers.iter().filter(|launcher| self.frozen.insert(launcher.pid)) {
            send(launcher.pid, Signal::CONT);
            // Another thread of torchrun serves the store, which ranks need to make a new group for their save.
            if !children.tracer.borrow_mut().freeze(launcher.pid) {
                self.paused.insert(launcher.pid);
                send(launcher.pid, Signal::STOP);
            }
        }
        if launchers.is_empty() { vec![root] } else { launchers.into_iter().flat_map(ranks_of).collect() }
    }

    /// Call it after the signals have been sent, so that a launcher does not start its ranks again.
    fn thaw_launchers(&mut self, children: &Children) {
        for launcher in self.frozen.drain() {
            children.tracer.borrow_mut().thaw(launcher);
            if self.paused.remove(&launcher) {
                send(launcher, Signal::CONT);
            }
        }
    }

    /// One rank's steps do not wait for another's. A process outside the ranks' trees, such as a daemon that
    /// one has started, may be a helper, so it is signalled only when every rank has ended.
    fn choose<'a>(&self, roots: &[&'a Process], is_rank: impl Fn(Pid) -> bool) -> Targets<'a> {
        let among = |wanted: &dyn Fn(&Process) -> bool| {
            Targets::new(roots.iter().copied().filter(|root| wanted(root)), &self.late)
        };
        // The ranks' trees come first at the first step, and for as long as some process is still ending.
        let ranks_first = self.last_exit.is_none() || !self.awaited.is_empty();
        let mut targets = among(&|root| ranks_first && is_rank(root.pid));
        if targets.signal.is_empty() && self.awaited.is_empty() {
            // A wrapper that has exited may have left its trainer.
            targets =
                among(&|root| !self.late.contains(&root.stat) && root.family().into_iter().any(is_trainer));
        }
        if targets.signal.is_empty() && self.awaited.is_empty() {
            targets = among(&|_| true);
        }
        let is_recent = |time: Option<Time>| time.is_some_and(|time| now() < time + DRAIN);
        targets.signal.retain(|process| !(is_recent(self.last_exit) && is_filter(process, &self.pipes)));
        targets.signal.retain(|process| !(is_recent(self.released) && is_mpi_launcher(process)));
        targets
    }

    fn carry_out(&mut self, children: &Children, roots: &[&Process], targets: &Targets) {
        for wrapper in &targets.pause {
            if self.paused.insert(wrapper.pid) {
                send(wrapper.pid, Signal::STOP);
            }
        }
        for process in roots.iter().flat_map(|root| root.family()) {
            self.pipes.extend(process.output_pipes().cloned());
            if process.stat.state == State::Stopped && !self.paused.contains(&process.pid) {
                send(process.pid, Signal::CONT);
            }
        }
        for rank in &targets.child_ranks {
            children.tracer.borrow_mut().trace(rank.pid, false);
            send(rank.pid, Signal::TERM);
        }
        await_delivery(children, &targets.child_ranks);
        targets.signal.iter().for_each(|process| send(process.pid, Signal::TERM));
        let signalled = targets.signal.iter().chain(&targets.child_ranks);
        self.awaited.extend(signalled.map(|process| process.stat));
        // After the signal, so that a shell which goes on has it before its next command.
        for wrapper in &targets.resume {
            if self.paused.remove(&wrapper.pid) {
                send(wrapper.pid, Signal::CONT);
            }
        }
    }
}

/// Waits until each traced rank has taken its SIGTERM. While that one is held for the tracer, a second
/// from the rank's parent would go to an untraced thread, and could not be dropped.
fn await_delivery(children: &Children, ranks: &[&Process]) {
    let deadline = now() + Duration::from_millis(200);
    while ranks.iter().any(|rank| children.tracer.borrow().awaits_sigterm(rank.pid)) && now() < deadline {
        std::thread::sleep(Duration::from_micros(200));
        children.reap();
    }
}

/// The ranks alone, if an MPI or a daemon is at work here and must outlast them.
fn launched_ranks<'a>(trees: &'a [Process], starter: Starter) -> Option<Vec<&'a Process>> {
    match starter {
        Starter::Wrapper(_) => return Some(trees.iter().collect()),
        Starter::AgentWithDaemon(daemon) => {
            let ranks = |tree: &'a Process| if tree.pid == daemon { ray_jobs(tree) } else { vec![tree] };
            return Some(trees.iter().flat_map(ranks).collect());
        }
        Starter::Agent | Starter::Driver => {}
    }
    let ranks: Vec<_> = trees.iter().flat_map(mpi_ranks).collect();
    // A driver's ranks may all be in other replicas. Elsewhere, a daemon with no ranks is a trainer's helper.
    let has_launcher = || trees.iter().flat_map(Process::family).any(is_mpi_launcher);
    (!ranks.is_empty() || (matches!(starter, Starter::Driver) && has_launcher())).then_some(ranks)
}

/// Whether a process is in one of these groups, and its parent is not. It need not descend from this agent:
/// where replicas share a machine, replica 0's driver starts the ranks of all.
fn is_topmost_in(groups: &[Pid], process: &Stat, all: &[Stat]) -> bool {
    let is_in = |process: &Stat| process.group.is_some_and(|group| groups.contains(&group));
    is_in(process) && !all.iter().any(|parent| Some(parent.pid) == process.parent && is_in(parent))
}

fn kill_all(children: &Children, rank_groups: &[Pid]) -> Remains {
    children.tracer.borrow_mut().release();
    let own_group = Stat::read(getpid()).and_then(|stat| stat.group);
    let all = process::all();
    let mut doomed = Vec::from_iter(all.iter().filter(|child| children.includes(child)));
    // A launcher that a disk holds up is slow to die, and its ranks must not wait for that.
    for parent in 0..all.len() {
        let Some(parent) = doomed.get(parent).map(|parent| parent.pid) else { break };
        doomed.extend(all.iter().filter(|child| child.parent == Some(parent)));
    }
    let groups = doomed.iter().filter_map(|process| process.group);
    let groups: Vec<_> = groups.filter(|group| Some(*group) != own_group).collect();
    for group in rank_groups.iter().chain(&groups) {
        kill_process_group(*group, Signal::KILL).ok();
    }
    if rank_groups.is_empty() && groups.is_empty() { Remains::Nothing } else { Remains::Ranks }
}

fn send(pid: Pid, signal: Signal) {
    kill_process(pid, signal).ok();
}
