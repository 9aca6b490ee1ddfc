//! Which processes get SIGTERM first: the program that trains, and neither its wrappers nor its helpers.
//!
//! Only a program that handles SIGTERM can save. So the trainer is the topmost process that does, not counting
//! shells and known wrappers. What is below it is its helpers, and what is above it is paused.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use super::latecomers::Latecomers;
use super::tree::Process;

const SHELLS: [&str; 9] = ["busybox", "sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "fish"];
/// These handle SIGTERM only to pass it on, to too many processes or too few. They end when their child does.
const WRAPPERS: [&str; 7] = ["timeout", "dumb-init", "tini", "uv", "sudo", "su", "runuser"];
/// Open MPI's launchers and daemons. Like those of any MPI, they answer SIGTERM by killing their ranks.
const OPEN_MPI: [&str; 6] = ["mpirun", "orterun", "orted", "prterun", "prte", "prted"];
/// The same of MPICH and Intel MPI.
const HYDRA: [&str; 3] = ["mpiexec", "hydra_pmi_proxy", "hydra_bstrap_proxy"];

/// What to do with some processes at one step of a stop.
#[derive(Default)]
pub struct Targets<'a> {
    pub signal: Vec<&'a Process>,
    /// Ranks that a trainer started. They get SIGTERM too, and the trainer may pass on a second.
    pub child_ranks: Vec<&'a Process>,
    /// Paused, a wrapper can neither pass on a signal, nor run its next command, nor kill the other ranks.
    pub pause: Vec<&'a Process>,
    /// These go on, if an earlier step paused them.
    pub resume: Vec<&'a Process>,
}

impl<'a> Targets<'a> {
    pub fn new(roots: impl Iterator<Item = &'a Process>, late: &Latecomers) -> Self {
        let mut targets = Self::default();
        for root in roots {
            if !targets.add_trainers(root, late) {
                targets.add_family(root);
            }
        }
        targets
    }

    /// Says whether it found any.
    fn add_trainers(&mut self, process: &'a Process, late: &Latecomers) -> bool {
        if follows_ray_job(process) {
            // It passes on the job's last output, and ends when the job does.
            self.resume.push(process);
            return true;
        }
        if is_trainer(process) {
            self.signal.push(process);
            self.resume.push(process);
            self.child_ranks.extend(child_ranks(process));
            return true;
        }
        let place = self.pause.len();
        let mut found = false;
        for child in process.children.iter().filter(|child| !late.contains(&child.stat)) {
            found |= self.add_trainers(child, late);
        }
        if found && (is_shell(process) || !may_relay_output(process)) {
            self.pause.insert(place, process);
        } else if !found && is_shell(process) && process.stat.catches_sigterm {
            // The script itself is the trainer. Its trap runs only once its command has ended.
            self.add_family(process);
            return true;
        }
        found
    }

    fn add_family(&mut self, process: &'a Process) {
        let will_end = |process: &Process| is_wrapper(process) && !process.children.is_empty();
        let needs_signal = |process: &&Process| {
            !(process.stat.ended
                || process.stat.ignores_sigterm
                || will_end(process)
                || is_remote_shell(process))
        };
        self.resume.extend(process.family());
        self.signal.extend(process.family().into_iter().filter(needs_signal));
    }
}

pub fn is_trainer(process: &Process) -> bool {
    let stat = &process.stat;
    // One that blocks the signal takes it with sigwait or a signalfd.
    let handles = (stat.catches_sigterm || stat.blocks_sigterm) && !stat.ended && !stat.ignores_sigterm;
    handles && !is_shell(process) && !is_wrapper(process) && !is_remote_shell(process)
}

/// Copies of a trainer that listen for peers, as a collective library does and a data loader does not.
/// One in another process group has a launcher that signals it.
fn child_ranks(trainer: &Process) -> Vec<&Process> {
    let is_copy = |process: &Process| {
        process.executable == trainer.executable
            && process.stat.group == trainer.stat.group
            && is_trainer(process)
    };
    let mut ranks = Vec::new();
    for parent in trainer.family().into_iter().filter(|parent| parent.children.iter().any(is_copy)) {
        let inherited = parent.listeners();
        let listens = |child: &Process| child.listeners().iter().any(|socket| !inherited.contains(socket));
        ranks.extend(parent.children.iter().filter(|child| is_copy(child) && listens(child)));
    }
    ranks
}

/// The processes that an MPI's launcher or daemon has started, other than its own.
pub fn mpi_ranks(process: &Process) -> Vec<&Process> {
    let mut ranks = Vec::new();
    for child in &process.children {
        let is_mpi_itself = is_remote_shell(child) || child.family().into_iter().any(is_mpi_launcher);
        if is_mpi_launcher(process) && !is_mpi_itself {
            ranks.push(child);
        } else {
            ranks.extend(mpi_ranks(child));
        }
    }
    ranks
}

pub fn is_mpi_launcher(process: &Process) -> bool {
    // As in `mpiexec.hydra` and `mpirun.openmpi`.
    let name = process.program.split('.').next().unwrap_or_default();
    OPEN_MPI.contains(&name) || HYDRA.contains(&name)
}

/// Whether it reads one of these pipes, and so ends by itself when its input does, like `tee`.
pub fn is_filter(process: &Process, pipes: &BTreeSet<PathBuf>) -> bool {
    pipes.contains(&process.streams[0]) && !is_shell(process) && !is_trainer(process)
}

/// Whether it is a shell, a wrapper or one of the agent's own tools.
pub fn only_starts_others(process: &Process) -> bool {
    is_shell(process) || is_wrapper(process) || is_agent(process)
}

fn is_agent(process: &Process) -> bool {
    process.executable == fs::read_link("/proc/self/exe").ok()
}

fn is_shell(process: &Process) -> bool {
    SHELLS.contains(&&*process.program)
}

fn is_wrapper(process: &Process) -> bool {
    WRAPPERS.contains(&&*process.program)
}

/// Its command is stopped by the agent of the replica in which it runs.
fn is_remote_shell(process: &Process) -> bool {
    matches!(&*process.program, "ssh" | "muster-rsh") && is_agent(process)
}

/// Whether it is `ray job submit`. The job is stopped by the agent of the replica in which it runs.
pub fn follows_ray_job(process: &Process) -> bool {
    matches!(process.script(), "ray" | "ray.scripts.scripts")
        && process.words.windows(2).any(|pair| pair == ["job", "submit"])
}

/// Pausing a wrapper that reads its child's output would block the child.
fn may_relay_output(process: &Process) -> bool {
    // Pipes and sockets have no path.
    let needs_reader = |stream: &PathBuf| stream.is_relative() || stream.starts_with("/dev/pts");
    let children = process.children.iter().filter(|child| !child.stat.ended);
    children
        .flat_map(|child| &child.streams[1..])
        .any(|stream| needs_reader(stream) && !process.streams.contains(stream))
}
