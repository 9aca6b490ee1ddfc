//! Finds the ranks below torchrun and its like, and the jobs below a Ray node.
//!
//! Such a launcher must not pass SIGTERM on. It would send it to the ranks' DataLoader workers too, and kill
//! the ranks after 30 s, or as soon as one of them has exited.

use std::collections::HashSet;

use rustix::process::Pid;

use super::targets::is_trainer;
use super::tree::Process;

/// Their scripts and modules.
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

/// The launchers in a tree. One whose ranks have ended may no longer look like one, so `known` has those found before.
pub fn launchers<'a>(process: &'a Process, known: &HashSet<Pid>) -> Vec<&'a Process> {
    if known.contains(&process.pid) || is_launcher(process) {
        return vec![process];
    }
    let below: Vec<_> = process.children.iter().flat_map(|child| launchers(child, known)).collect();
    // A rank may run a launcher as its helper, as for an evaluation. Unlike a wrapper, it listens for peers.
    let is_rank = || is_trainer(process) && !process.listeners().is_empty();
    if below.is_empty() || is_rank() { Vec::new() } else { below }
}

fn is_launcher(process: &Process) -> bool {
    // `accelerate` trains in its own process on one TPU, and its children are then only forked workers.
    let is_named = LAUNCHERS.contains(&process.script())
        && process.children.iter().any(|child| child.words != process.words);
    let has_torchrun_inside = || {
        process.children.iter().any(|child| child.has_variable(TORCHRUN_VARIABLE))
            && !process.has_variable(TORCHRUN_VARIABLE)
    };
    is_trainer(process) && (is_named || has_torchrun_inside())
}

/// A launcher's children, less those that end only after it: a `tee` of its output, and Python's resource tracker.
pub fn ranks_of(launcher: &Process) -> impl Iterator<Item = &Process> {
    let reads_output = |child: &Process| launcher.output_pipes().any(|pipe| *pipe == child.streams[0]);
    let is_tracker = |child: &Process| child.script().starts_with("from multiprocessing.resource_tracker ");
    let is_rank = move |child: &&Process| !(child.stat.ended || reads_output(child) || is_tracker(child));
    launcher.children.iter().filter(is_rank)
}

/// The commands that were submitted to a Ray node as jobs.
pub fn ray_jobs(node: &Process) -> Vec<&Process> {
    let is_watchdog = |process: &Process| process.script() == RAY_WATCHDOG;
    let parents =
        node.family().into_iter().filter(|it| it.program.starts_with(RAY_SUPERVISOR) || is_watchdog(it));
    parents.flat_map(|parent| &parent.children).filter(|child| !is_watchdog(child)).collect()
}
