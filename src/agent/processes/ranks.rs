//! Which processes of a snapshot are ranks: below which launchers they are, and what their numbers are.

use std::collections::HashSet;

use rustix::process::Pid;

use super::open_files::listeners;
use super::snapshot::{Process, Role, variables};
use crate::protocol::Environment;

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
/// These launchers' ranks may inherit a `RANK` that is not their own.
const MPI_RANK_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK"];
/// The title of the process in which a Ray node starts a submitted job.
const RAY_SUPERVISOR: &str = "ray::JobSupervisor";
/// Recent Ray puts this script between the supervisor and the job. It catches SIGTERM, and does nothing.
const RAY_WATCHDOG: &str = "job_process.py";

/// A process's place in the gang, as its variables give it.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub mpi_rank: Option<u32>,
    pub rank: Option<u32>,
    pub local_rank: Option<u32>,
}

impl Place {
    pub fn new(variables: &Environment) -> Self {
        let number = |name| variables.get(name)?.parse().ok();
        let mpi_rank = MPI_RANK_VARIABLES.into_iter().find_map(number);
        Self { mpi_rank, rank: number("RANK"), local_rank: number("LOCAL_RANK") }
    }

    /// The rank that an MPI has given counts instead of `RANK` and `LOCAL_RANK`.
    fn of(process: &Process) -> Self {
        let place = Self::new(&variables(process.pid));
        if place.mpi_rank.is_some() {
            Self { rank: place.mpi_rank, local_rank: None, ..place }
        } else {
            place
        }
    }
}

/// Gives each process of a tree its rank. `first_rank` is that of the replica's first slot.
pub fn number(top: &mut Process, first_rank: u32) {
    let place = Place::of(top);
    top.rank = match top.role {
        Role::Rank(_) | Role::Launcher | Role::Daemon => top.role.rank(),
        Role::Orphan | Role::Other => place.rank,
    };
    number_children(top, place, first_rank);
}

fn number_children(parent: &mut Process, inherited: Place, first_rank: u32) {
    let (places, parents_rank) = (Vec::from_iter(parent.children.iter().map(Place::of)), parent.rank);
    let gives_ranks = places.iter().any(|place| place.rank.is_some() && place.rank != inherited.rank);
    for (child, place) in parent.children.iter_mut().zip(places) {
        let given = match (place.rank, place.local_rank) {
            // A launcher's own `RANK` may happen to be that of its first child.
            (Some(rank), _) if place.rank != inherited.rank || (gives_ranks && rank == first_rank) => {
                Some(rank)
            }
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
        number_children(child, place, first_rank);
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
    let is_below_torchrun = |process: &Process| variables(process.pid).contains_key(TORCHRUN_VARIABLE);
    let has_torchrun_inside =
        || process.children.iter().any(is_below_torchrun) && !is_below_torchrun(process);
    process.is_trainer() && (is_named || has_torchrun_inside())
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

/// The processes in a tree that an MPI's launcher or daemon has started, other than the MPI's own.
pub(super) fn below_mpi(tree: &Process) -> Vec<&Process> {
    let is_mpi_itself =
        |child: &Process| child.is_remote_shell() || child.family().into_iter().any(Process::is_mpi_launcher);
    let launchers = tree.family().into_iter().filter(|process| process.is_mpi_launcher());
    launchers.flat_map(|launcher| &launcher.children).filter(|child| !is_mpi_itself(child)).collect()
}

/// The commands that were submitted to a Ray node as jobs.
pub(super) fn below_daemon(node: &Process) -> Vec<&Process> {
    let is_watchdog = |process: &Process| process.script() == RAY_WATCHDOG;
    let parents =
        node.family().into_iter().filter(|it| it.program.starts_with(RAY_SUPERVISOR) || is_watchdog(it));
    parents.flat_map(|parent| &parent.children).filter(|child| !is_watchdog(child)).collect()
}
