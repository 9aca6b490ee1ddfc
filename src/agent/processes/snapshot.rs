//! The pod's processes at one moment, as trees. Stops and stacks both begin with such a snapshot.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Pid, getpid};

use crate::agent::threads;
use crate::process::{self, Stat};
use crate::protocol::{Environment, ORDERS_VARIABLE};

/// One process that a disk holds up must not keep its siblings from their SIGTERM.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_DEPTH: u32 = 100;

/// Why a process is there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The agent has started it as this rank.
    Rank(u32),
    /// The agent has started it to start several ranks.
    Launcher,
    /// The agent has started it beside the ranks, as a Ray node. It stays until all ranks have ended.
    Daemon,
    /// Its parent has ended.
    Orphan,
    /// Such as a remote shell's command, or any process below the top of a tree.
    Other,
}

impl Role {
    pub fn rank(self) -> Option<u32> {
        if let Self::Rank(rank) = self { Some(rank) } else { None }
    }
}

/// The roles of the processes that the agent has started.
pub struct Roles(pub(super) HashMap<Pid, Role>);

impl Roles {
    /// There is none unless the agent has started the process, or adopted it from one that it started.
    pub(super) fn of(&self, process: &Stat) -> Option<Role> {
        // Process 1 also adopts what `kubectl exec` leaves behind. That has the orders, which ours never get.
        let is_from_exec = || getpid().is_init() && variables(process.pid).contains_key(ORDERS_VARIABLE);
        match self.0.get(&process.pid) {
            Some(role) => Some(*role),
            None if process.parent == Some(getpid()) && !is_from_exec() => Some(Role::Orphan),
            None => None,
        }
    }
}

/// A tree for each of the agent's children.
pub fn of_children(roles: &Roles) -> Vec<Process> {
    let all = process::descendants();
    all.iter().filter_map(|top| Some(Process::read(top, roles.of(top)?, &all, MAX_DEPTH))).collect()
}

/// The trees in these process groups. They need not descend from this agent: where replicas share a machine,
/// replica 0's driver starts the ranks of all.
pub(super) fn of_groups(groups: &[Pid]) -> Vec<Process> {
    let all = process::all();
    let members =
        Vec::from_iter(all.iter().filter(|it| it.group.is_some_and(|group| groups.contains(&group))));
    let tops = members.iter().filter(|top| !members.iter().any(|parent| Some(parent.pid) == top.parent));
    let role = |top: &Stat| if groups.contains(&top.pid) { Role::Other } else { Role::Orphan };
    tops.map(|top| Process::read(top, role(top), &all, MAX_DEPTH)).collect()
}

pub struct Process {
    pub pid: Pid,
    pub stat: Stat,
    pub role: Role,
    /// The file name of its first word: for a script, the interpreter.
    pub program: String,
    pub words: Vec<String>,
    pub executable: Option<PathBuf>,
    /// Its input, output and error. A pipe's name is the same at both ends.
    pub streams: [PathBuf; 3],
    /// The rank that it is or works for, once [`ranks::number`](super::ranks::number) has run.
    pub rank: Option<u32>,
    /// Whether its parent gave it its rank, and did not only pass its own on.
    pub is_placed: bool,
    /// Those that have not ended.
    pub children: Vec<Process>,
}

impl Process {
    fn read(stat: &Stat, role: Role, all: &[Stat], depth: u32) -> Self {
        let (pid, executable) = (stat.pid, process::link(stat.pid, "exe"));
        let words = read_memory(pid, "cmdline");
        let program =
            words.first().map(String::as_str).or(executable.as_ref().and_then(|path| path.to_str()));
        let children = all.iter().filter(|child| depth > 0 && child.parent == Some(pid) && !child.ended);
        Self {
            pid,
            stat: *stat,
            role,
            // A login shell's name starts with a dash.
            program: program.map_or("", file_name).trim_start_matches('-').into(),
            words,
            executable,
            streams: ["fd/0", "fd/1", "fd/2"].map(|name| process::link(pid, name).unwrap_or_default()),
            rank: None,
            is_placed: false,
            children: children.map(|child| Self::read(child, Role::Other, all, depth - 1)).collect(),
        }
    }

    /// Itself and its descendants, parents first.
    pub fn family(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.children.iter().flat_map(Self::family)).collect()
    }

    /// For an interpreter: the file name of the script that it runs, or the module's name.
    pub fn script(&self) -> &str {
        self.words.iter().skip(1).find(|word| !word.starts_with('-')).map_or("", |word| file_name(word))
    }

    /// Those of its output and error that are pipes.
    pub fn output_pipes(&self) -> impl Iterator<Item = &PathBuf> {
        self.streams[1..].iter().filter(|stream| stream.to_string_lossy().starts_with("pipe:"))
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// A process's variables as they were when it started.
pub(super) fn variables(process: Pid) -> Environment {
    let split = |entry: String| entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
    read_memory(process, "environ").into_iter().filter_map(split).collect()
}

/// A process's arguments and variables are in its own memory, so reading them waits while it is in a page fault.
fn read_memory(process: Pid, file: &'static str) -> Vec<String> {
    let (sender, receiver) = mpsc::channel();
    let read = move || drop(sender.send(process::read(process, file)));
    // A pod that may have no more threads must still be stopped properly.
    threads::spawn("process-memory", read.clone()).unwrap_or_else(|_| read());
    receiver.recv_timeout(PATIENCE).unwrap_or_default().split_terminator('\0').map(String::from).collect()
}
