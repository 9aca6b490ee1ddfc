//! Stops one start's processes in steps: each step sends SIGTERM to some, and waits until those have ended.
//!
//! So no process gets the signal twice, and a trainer's helpers and wrappers live until it has saved.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group};

use super::latecomers::Latecomers;
use super::snapshot::{Process, Role, Scope};
use super::targets::Targets;
use super::tracer::Hold;
use super::{Children, ranks};
use crate::agent::clock::now;
use crate::agent::coordination::{Remains, Time};
use crate::process::{self, Stat};
use crate::protocol::ProcessState;

/// How long `tee` and `mpirun` have to pass on the last output and end by themselves.
const DRAIN: Duration = Duration::from_secs(1);

/// Who started the ranks.
#[derive(Clone, Copy)]
pub enum Starter<'a> {
    Agent,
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
    /// Those that have been asked to save in another way. They count as having had SIGTERM, and get none.
    asked: HashSet<Pid>,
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
    pub fn new(asked: HashSet<Pid>) -> Self {
        Self { began: now(), asked, ..Self::default() }
    }

    pub fn include_launchers(&mut self, children: &Children) {
        self.stage = Stage::Launchers;
        self.released = (!children.tracer.borrow().held_exits().is_empty()).then(now);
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
        let held = children.tracer.borrow().held_exits();
        let before = self.awaited.len();
        self.awaited.retain(|process| process.is_still_alive() && !held.contains(&process.pid));
        if self.awaited.len() < before {
            self.last_exit = Some(now());
        } else if before > 0 {
            return Remains::Ranks;
        }

        let mut trees = match starter {
            Starter::Wrapper(groups) => Scope::Groups(groups.to_vec()).snapshot(),
            Starter::Agent | Starter::Driver => children.scope().snapshot(),
        };
        count_as_trainers(&mut trees, &self.asked);
        self.late.observe(&trees);
        let (mut roots, spares_launchers) = match self.stage {
            Stage::Ranks => self.isolate_ranks(children, &trees, starter),
            Stage::Launchers | Stage::Kill => (trees.iter().collect(), false),
        };
        roots.retain(|root| !root.stat.ended && !held.contains(&root.pid));
        let is_awaited = |process: &Process| self.awaited.iter().any(|awaited| awaited.pid == process.pid);
        let due: Vec<_> =
            roots.iter().copied().filter(|root| !root.family().into_iter().any(is_awaited)).collect();
        self.carry_out(children, &due, &self.choose(&due));
        if self.stage == Stage::Launchers {
            self.release_launchers(children);
        }
        if !roots.is_empty() || !self.awaited.is_empty() {
            Remains::Ranks
        } else if !has_own_child(&children.scope()) {
            Remains::Nothing
        } else if spares_launchers {
            Remains::Launchers
        } else {
            Remains::Ranks
        }
    }

    /// Keeps the launchers from harming their ranks. Returns the trees to stop now, and whether it has left any out.
    fn isolate_ranks<'a>(
        &mut self,
        children: &Children,
        trees: &'a [Process],
        starter: Starter,
    ) -> (Vec<&'a Process>, bool) {
        let is_wrapped = matches!(starter, Starter::Wrapper(_));
        let has_daemon = trees.iter().any(|tree| tree.role == Role::Daemon);
        let has_driver = matches!(starter, Starter::Driver);
        let mpi_ranks = if is_wrapped || has_daemon { None } else { ranks::below_mpi(trees, has_driver) };
        for rank in mpi_ranks.iter().flatten().filter(|rank| !self.late.contains(rank)) {
            // mpirun kills the other ranks when it learns that one has ended.
            children.tracer.borrow_mut().trace(rank.pid, Hold::AtExit);
        }
        let has_mpi = mpi_ranks.is_some();
        let jobs = |tree: &'a Process| {
            if tree.role == Role::Daemon { ranks::below_daemon(tree) } else { vec![tree] }
        };
        let roots = mpi_ranks.unwrap_or_else(|| trees.iter().flat_map(jobs).collect());
        let mut roots =
            Vec::from_iter(roots.into_iter().flat_map(|root| self.bypass_launchers(children, root)));
        let spares_launchers = is_wrapped || has_daemon || has_mpi || !self.frozen.is_empty();
        // Latecomers are stopped with the launchers. Those of wrapped ranks would then get SIGKILL, so they go now.
        if spares_launchers && !is_wrapped {
            roots.retain(|root| !self.late.contains(root));
        }
        (roots, spares_launchers)
    }

    /// Freezes the launchers in a tree, and returns their ranks. A tree that has none is returned whole.
    ///
    /// torchrun would pass SIGTERM on to the ranks' DataLoader workers too, and kill the ranks after 30 s, or as soon
    /// as one of them has exited.
    fn bypass_launchers<'a>(&mut self, children: &Children, root: &'a Process) -> Vec<&'a Process> {
        let launchers = ranks::launchers(root, &self.frozen);
        for launcher in launchers.iter().filter(|launcher| self.frozen.insert(launcher.pid)) {
            send(launcher.pid, Signal::CONT);
            // Another thread of torchrun serves the store, which ranks need to make a new group for their save.
            if !children.tracer.borrow_mut().trace(launcher.pid, Hold::MainThread) {
                self.paused.insert(launcher.pid);
                send(launcher.pid, Signal::STOP);
            }
        }
        if launchers.is_empty() {
            vec![root]
        } else {
            launchers.into_iter().flat_map(ranks::below_launcher).collect()
        }
    }

    /// Call it after the signals have been sent, so that no launcher starts its ranks again and no script goes on.
    fn release_launchers(&mut self, children: &Children) {
        children.tracer.borrow_mut().release();
        for launcher in self.frozen.drain() {
            if self.paused.remove(&launcher) {
                send(launcher, Signal::CONT);
            }
        }
    }

    /// One rank's steps do not wait for another's. A process outside the ranks' trees, such as a daemon that
    /// one has started, may be a helper, so it is signalled only when every rank has ended.
    fn choose<'a>(&self, roots: &[&'a Process]) -> Targets<'a> {
        let among = |wanted: &dyn Fn(&Process) -> bool| {
            Targets::new(roots.iter().copied().filter(|root| wanted(root)), &self.late)
        };
        // The ranks' trees come first at the first step, and for as long as some process is still ending.
        let ranks_first = self.last_exit.is_none() || !self.awaited.is_empty();
        let mut targets = among(&|root| ranks_first && root.role != Role::Orphan);
        if targets.signal.is_empty() && self.awaited.is_empty() {
            // A wrapper that has exited may have left its trainer.
            targets = among(&|root| {
                !self.late.contains(root) && root.family().into_iter().any(Process::is_trainer)
            });
        }
        if targets.signal.is_empty() && self.awaited.is_empty() {
            targets = among(&|_| true);
        }
        let is_recent = |time: Option<Time>| time.is_some_and(|time| now() < time + DRAIN);
        // Like `tee`, a filter ends by itself when its input does.
        let is_filter =
            |it: &Process| self.pipes.contains(&it.streams[0]) && !it.is_shell() && !it.is_trainer();
        targets.signal.retain(|process| !(is_recent(self.last_exit) && is_filter(process)));
        targets.signal.retain(|process| !(is_recent(self.released) && process.is_mpi_launcher()));
        targets
    }

    fn carry_out(&mut self, children: &Children, roots: &[&Process], targets: &Targets) {
        for wrapper in &targets.pause {
            if self.paused.insert(wrapper.pid) {
                send(wrapper.pid, Signal::STOP);
            }
        }
        for process in roots.iter().flat_map(|root| root.family()) {
            if process.follows_ray_job() {
                self.last_exit = Some(now());
            }
            self.pipes.extend(process.output_pipes().cloned());
            if process.stat.state == ProcessState::Stopped && !self.paused.contains(&process.pid) {
                send(process.pid, Signal::CONT);
            }
        }
        let needs_signal = |process: &&Process| !self.asked.contains(&process.pid);
        let child_ranks = Vec::from_iter(targets.child_ranks.iter().copied().filter(needs_signal));
        for rank in &child_ranks {
            children.tracer.borrow_mut().trace(rank.pid, Hold::Nowhere);
            send(rank.pid, Signal::TERM);
        }
        await_delivery(children, &child_ranks);
        targets
            .signal
            .iter()
            .copied()
            .filter(needs_signal)
            .for_each(|process| send(process.pid, Signal::TERM));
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

/// A process that has been asked to save needs its helpers and its wrappers paused, as one that handles SIGTERM does.
fn count_as_trainers(trees: &mut [Process], asked: &HashSet<Pid>) {
    for process in trees {
        process.stat.catches_sigterm |= asked.contains(&process.pid);
        count_as_trainers(&mut process.children, asked);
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

fn has_own_child(scope: &Scope) -> bool {
    process::children_of(getpid()).into_iter().filter_map(Stat::read).any(|it| scope.role_of(&it).is_some())
}

/// It takes no snapshot, which may have to wait for a process's memory.
fn kill_all(children: &Children, rank_groups: &[Pid]) -> Remains {
    let own_group = Stat::read(getpid()).and_then(|stat| stat.group);
    let (all, scope) = (process::all(), children.scope());
    let mut doomed = Vec::from_iter(all.iter().filter(|child| scope.role_of(child).is_some()));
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
    children.tracer.borrow_mut().release();
    if rank_groups.is_empty() && groups.is_empty() { Remains::Nothing } else { Remains::Ranks }
}

fn send(pid: Pid, signal: Signal) {
    kill_process(pid, signal).ok();
}
