//! Which processes of a snapshot are ranks.
//!
//! The stacks and `exec` need their numbers, which come from their variables. A stop must also reach ranks that have
//! no such variables, so it asks which launchers they are below.

use std::collections::HashSet;

use rustix::process::Pid;

use super::open_files::listeners;
use super::place::Place;
use super::snapshot::{Process, Role, Scope};

/// The scripts and modules of torchrun and its like.
const LAUNCHERS: [&str; 7] = [
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "deepspeed.launcher.launch",
];
/// Only torchrun sets this for its children. It reveals a program that has torchrun built in, such as `tune run`.
const TORCHRUN_VARIABLE: &str = "TORCHELASTIC_MAX_RESTARTS";
/// The title of the process in which a Ray node starts a submitted job.
const RAY_SUPERVISOR: &str = "ray::JobSupervisor";
/// Recent Ray puts this script between the supervisor and the job. It catches SIGTERM, and does nothing.
const RAY_WATCHDOG: &str = "job_process.py";

/// A snapshot in which each process has its rank, less the daemon's. `first_rank` is that of the replica's first slot.
pub fn numbered(scope: &Scope, first_rank: u32) -> Vec<Process> {
    let mut trees = scope.snapshot();
    trees.retain(|tree| tree.role != Role::Daemon && !tree.stat.ended);
    for top in &mut trees {
        top.rank = match top.role {
            Role::Rank(_) | Role::Launcher | Role::Daemon | Role::Standby => top.role.rank(),
            Role::Orphan | Role::Other => Place::of(&top.variables).rank,
        };
        number_children(top, first_rank);
    }
    trees
}

pub(super) fn number_children(parent: &mut Process, first_rank: u32) {
    let (inherited, parents_rank) = (Place::of(&parent.variables), parent.rank);
    let is_parent_below_torchrun = is_below_torchrun(parent);
    let mut places = parent.children.iter().map(|child| Place::of(&child.variables));
    let gives_ranks = places.any(|place| place.rank.is_some() && place.rank != inherited.rank);
    for child in &mut parent.children {
        let place = Place::of(&child.variables);
        let given = match (place.rank, place.local_rank) {
            // A launcher's own `RANK` may happen to be that of its first child.
            (Some(rank), _) if place.rank != inherited.rank || (gives_ranks && rank == first_rank) => {
                Some(rank)
            }
            (Some(rank), _) if is_below_torchrun(child) && !is_parent_below_torchrun => Some(rank),
            (_, Some(slot)) if place.local_rank != inherited.local_rank => {
                // Lightning's first rank starts the replica's others, and gives them only a local rank.
                if slot > 0 {
                    parent.rank.get_or_insert(first_rank);
                }
                Some(first_rank.saturating_add(slot))
            }
            _ => None,
        };
        (child.rank, child.is_placed) = (given.or(parents_rank), given.is_some());
        number_children(child, first_rank);
    }
}

/// torchrun and its like, in a tree. One whose ranks have ended may no longer look like one, so `known` has those
/// found before.
pub(super) fn launchers<'a>(process: &'a Process, known: &HashSet<Pid>) -> Vec<&'a Process> {
    if known.contains(&process.pid) || is_launcher(process) {
        return vec![process];
    }
    let below: Vec<_> = process.children.iter().flat_map(|child| launchers(child, known)).collect();
    // A rank may run a launcher as its helper, as for an evaluation. Unlike a wrapper, it listens for peers.
    let is_rank = || process.is_trainer() && !listeners(process.pid).is_empty();
    if below.is_empty() || is_rank() { Vec::new() } else { below }
}

fn is_launcher(process: &Process) -> bool {
    // `accelerate` trains in its own process on one TPU, and its children are then only forked workers.
    let is_named = LAUNCHERS.contains(&process.script())
        && process.children.iter().any(|child| child.words != process.words);
    let has_torchrun_inside = process.children.iter().any(is_below_torchrun) && !is_below_torchrun(process);
    process.is_trainer() && (is_named || has_torchrun_inside)
}

fn is_below_torchrun(process: &Process) -> bool {
    process.variables.contains_key(TORCHRUN_VARIABLE)
}

/// A launcher's children, less those that end only after it: a `tee` of its output, and Python's resource tracker.
pub(super) fn below_launcher(launcher: &Process) -> impl Iterator<Item = &Process> {
    let reads_output = |child: &Process| launcher.output_pipes().any(|pipe| *pipe == child.streams[0]);
    let is_tracker = |child: &Process| child.script().starts_with("from multiprocessing.resource_tracker ");
    launcher.children.iter().filter(move |child| !reads_output(child) && !is_tracker(child))
}

/// Copies of a trainer that listen for peers, as a collective library does and a data loader does not.
/// One in another process group has a launcher that signals it.
pub(super) fn below_trainer(trainer: &Process) -> Vec<&Process> {
    let is_copy = |process: &Process| {
        process.executable == trainer.executable
            && process.stat.group == trainer.stat.group
            && process.is_trainer()
    };
    let mut ranks = Vec::new();
    for parent in trainer.family().into_iter().filter(|parent| parent.children.iter().any(is_copy)) {
        let inherited = listeners(parent.pid);
        let listens = |child: &Process| listeners(child.pid).iter().any(|socket| !inherited.contains(socket));
        ranks.extend(parent.children.iter().filter(|child| is_copy(child) && listens(child)));
    }
    ranks
}

/// What an MPI's launchers and daemons have started, other than the MPI's own, if one is at work and must outlast that.
pub(super) fn below_mpi(trees: &[Process], has_driver: bool) -> Option<Vec<&Process>> {
    let is_mpi_itself =
        |child: &Process| child.is_remote_shell() || child.family().into_iter().any(Process::is_mpi_launcher);
    let launchers = Vec::from_iter(trees.iter().flat_map(Process::family).filter(|it| it.is_mpi_launcher()));
    let children = launchers.iter().flat_map(|launcher| &launcher.children);
    let ranks = Vec::from_iter(children.filter(|child| !is_mpi_itself(child)));
    // A driver's ranks may all be in other replicas. Elsewhere, an MPI daemon with no ranks is a trainer's helper.
    (!ranks.is_empty() || (has_driver && !launchers.is_empty())).then_some(ranks)
}

/// The commands that were submitted to a Ray node as jobs.
pub(super) fn below_daemon(node: &Process) -> Vec<&Process> {
    let is_watchdog = |process: &Process| process.script() == RAY_WATCHDOG;
    let parents =
        node.family().into_iter().filter(|it| it.program.starts_with(RAY_SUPERVISOR) || is_watchdog(it));
    parents.flat_map(|parent| &parent.children).filter(|child| !is_watchdog(child)).collect()
}
