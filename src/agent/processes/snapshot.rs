//! The pod's processes at one moment, as trees. Stops, stacks and `exec` all begin with such a snapshot.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Pid, getpid};

use super::place;
use crate::agent::python::{STANDBY_VARIABLE, variables_at_release};
use crate::agent::threads;
use crate::process::{self, Stat};
use crate::protocol::{ADDRESS_VARIABLE, Environment, ORDERS_VARIABLE};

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
    /// It waits for the next start, and is in no snapshot until then.
    Standby,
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

/// Whose processes a snapshot shows.
pub enum Scope {
    /// This agent's children. It knows the roles of those that it has started.
    Children(HashMap<Pid, Role>),
    /// These process groups. They need not descend from this agent: where replicas share a machine,
    /// replica 0's driver starts the ranks of all.
    Groups(Vec<Pid>),
    /// What the agent with this address has started, for a program that has only their variables to go by.
    Address(String),
}

impl Scope {
    /// The one test of what may be or hold a rank. A tree whose top has no role is in no snapshot, and is not killed.
    pub(super) fn role_of(&self, process: &Stat) -> Option<Role> {
        // The agent and what `kubectl exec` starts have the orders, which the agent's children never get.
        let is_outsider = |variables: &Environment| variables.contains_key(ORDERS_VARIABLE);
        let role = match self {
            Self::Children(started) => started.get(&process.pid).copied().or_else(|| {
                // Process 1 also adopts what `kubectl exec` leaves behind.
                let is_from_exec = || getpid().is_init() && is_outsider(&read_memory(process.pid).1);
                (process.parent == Some(getpid()) && !is_from_exec()).then_some(Role::Orphan)
            }),
            Self::Groups(groups) => {
                let role = if groups.contains(&process.pid) { Role::Other } else { Role::Orphan };
                groups.contains(&process.group?).then_some(role)
            }
            Self::Address(address) => {
                let (_, variables) = read_memory(process.pid);
                // A standby keeps its first variables when it is released, but not its input.
                let waits = || process::link(process.pid, "fd/0").is_some_and(|input| input.is_relative());
                let role = match place::belong_to_rank(&variables) {
                    _ if variables.contains_key(STANDBY_VARIABLE) && waits() => Role::Standby,
                    true => Role::Other,
                    false => Role::Launcher,
                };
                (variables.get(ADDRESS_VARIABLE) == Some(address) && !is_outsider(&variables)).then_some(role)
            }
        };
        role.filter(|role| *role != Role::Standby)
    }

    /// A tree for each process that has a role, unless its parent has one too.
    pub(super) fn snapshot(&self) -> Vec<Process> {
        let all = if let Self::Children(_) = self { process::descendants() } else { process::all() };
        let members =
            Vec::from_iter(all.iter().filter_map(|process| Some((process, self.role_of(process)?))));
        let is_top = |process: &Stat| !members.iter().any(|(parent, _)| Some(parent.pid) == process.parent);
        let tops = members.iter().filter(|(process, _)| is_top(process));
        tops.map(|(top, role)| Process::read(top, *role, &all, MAX_DEPTH)).collect()
    }
}

pub struct Process {
    pub pid: Pid,
    pub stat: Stat,
    pub role: Role,
    /// The file name of its first word: for a script, the interpreter.
    pub program: String,
    pub words: Vec<String>,
    /// As they were when it started.
    pub variables: Environment,
    pub executable: Option<PathBuf>,
    /// Its input, output and error. A pipe's name is the same at both ends.
    pub streams: [PathBuf; 3],
    /// The rank that it is or works for, in a snapshot from `ranks::numbered`.
    pub rank: Option<u32>,
    /// Whether its parent gave it its rank, and did not only pass its own on.
    pub is_placed: bool,
    /// Those that have not ended.
    pub children: Vec<Process>,
}

impl Process {
    fn read(stat: &Stat, role: Role, all: &[Stat], depth: u32) -> Self {
        let (pid, executable) = (stat.pid, process::link(stat.pid, "exe"));
        let (words, variables) = read_memory(pid);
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
            variables,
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

/// A process's arguments and variables are in its own memory, so reading them waits while it is in a page fault.
fn read_memory(process: Pid) -> (Vec<String>, Environment) {
    let (sender, receiver) = mpsc::channel();
    let read = move || {
        let [words, variables] = ["cmdline", "environ"].map(|file| process::read(process, file));
        let variables = variables.split('\0').filter_map(|entry| entry.split_once('='));
        let mut variables: Environment = variables.map(|(name, value)| (name.into(), value.into())).collect();
        variables.extend(variables_at_release(&variables).unwrap_or_default());
        sender.send((words.split_terminator('\0').map(String::from).collect(), variables)).ok();
    };
    // A pod that may have no more threads must still be stopped properly.
    threads::spawn("process-memory", read.clone()).unwrap_or_else(|_| read());
    receiver.recv_timeout(PATIENCE).unwrap_or_default()
}
