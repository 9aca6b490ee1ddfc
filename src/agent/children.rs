//! Starts, signals and reaps the agent's processes.
//!
//! The agent is a subreaper, so a descendant whose parent dies becomes its child. It therefore never walks a
//! tree: killing its children until it has none leaves no descendant.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process_group, wait};
use tokio::sync::oneshot;

use crate::protocol::ORDERS_VARIABLE;

/// Places in `/proc/PID/stat`, counted from after the name.
const PARENT: usize = 1;
const GROUP: usize = 2;

#[derive(Default)]
pub struct Children {
    waiters: RefCell<HashMap<Pid, oneshot::Sender<ExitStatus>>>,
    /// The process groups that have had their one SIGTERM.
    terminated: RefCell<HashSet<Pid>>,
}

impl Children {
    /// Starts a process in a group of its own. Its status comes through the receiver, not the `Child`.
    pub fn spawn(&self, command: &mut Command) -> io::Result<(Child, oneshot::Receiver<ExitStatus>)> {
        let child = command.env_remove(ORDERS_VARIABLE).process_group(0).spawn()?;
        let (sender, receiver) = oneshot::channel();
        self.waiters.borrow_mut().insert(Pid::from_child(&child), sender);
        self.adopt(Pid::from_child(&child));
        Ok((child, receiver))
    }

    /// Notes a new process group, whose number may have been another's.
    pub fn adopt(&self, group: Pid) {
        self.terminated.borrow_mut().remove(&group);
    }

    /// Reaps every child that has exited, and says whether others remain.
    pub fn reap(&self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    if let Some(waiter) = self.waiters.borrow_mut().remove(&pid) {
                        waiter.send(ExitStatus::from_raw(status.as_raw())).ok();
                    }
                }
                Ok(None) => return true,
                Err(Errno::INTR) => {}
                Err(_) => return false,
            }
        }
    }

    /// Signals a process group; with SIGTERM, only the first time.
    pub fn signal(&self, group: Pid, signal: Signal) {
        if signal != Signal::TERM || self.terminated.borrow_mut().insert(group) {
            kill_process_group(group, signal).ok();
        }
    }

    /// The process groups of the children that the agent started or inherited from those.
    pub fn groups(&self) -> Vec<Pid> {
        if !self.reap() {
            return Vec::new();
        }
        let started = |child: &Pid| self.waiters.borrow().contains_key(child);
        let ours = list_children().into_iter().filter(|child| started(child) || !is_visitor(*child));
        let own_group = relative(getpid(), GROUP);
        ours.filter_map(|child| relative(child, GROUP)).filter(|group| Some(*group) != own_group).collect()
    }
}

/// The code that a shell would give.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

fn list_children() -> Vec<Pid> {
    // Only the main thread starts processes, and orphans go to it. Not every kernel has this file.
    if let Ok(list) = fs::read_to_string("/proc/thread-self/children") {
        return list.split_whitespace().filter_map(parse_pid).collect();
    }
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes = entries.filter_map(|entry| parse_pid(entry.file_name().to_str()?));
    processes.filter(|process| relative(*process, PARENT) == Some(getpid())).collect()
}

/// A process's [`PARENT`] or [`GROUP`]. It has none if that is outside the container.
fn relative(process: Pid, field: usize) -> Option<Pid> {
    let stat = fs::read(format!("/proc/{}/stat", process.as_raw_nonzero())).ok()?;
    parse_pid(String::from_utf8_lossy(&stat).rsplit(')').next()?.split_whitespace().nth(field)?)
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|number| *number > 0)?)
}

/// Process 1 also inherits what `kubectl exec` leaves behind. That has the orders, which ours never get.
fn is_visitor(child: Pid) -> bool {
    let has_orders = |variables: Vec<u8>| {
        let name = format!("{ORDERS_VARIABLE}=");
        variables.split(|byte| *byte == 0).any(|variable| variable.starts_with(name.as_bytes()))
    };
    getpid().is_init() && fs::read(format!("/proc/{}/environ", child.as_raw_nonzero())).is_ok_and(has_orders)
}
