//! Starts, stops and reaps the agent's processes.
//!
//! The agent is a subreaper, so a descendant whose parent dies becomes its child. Killing its children until it
//! has none therefore leaves no descendant.

mod latecomers;
mod launchers;
mod memory;
mod stop;
mod targets;
mod tracer;
mod traffic;
mod tree;
mod usage;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};

use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, getpid, wait};
use tokio::sync::oneshot;

pub use memory::variables;
pub use stop::{Starter, Stop};
pub use targets::only_starts_others;
use tracer::Tracer;
pub use tree::{Process, listening_sockets, open_files, sockets_of};
pub use usage::Usage;

use crate::process::Stat;
use crate::protocol::ORDERS_VARIABLE;

#[derive(Default)]
pub struct Children {
    waiters: RefCell<HashMap<Pid, oneshot::Sender<ExitStatus>>>,
    tracer: RefCell<Tracer>,
}

impl Children {
    /// Starts a process in a group of its own. Its status comes through the receiver, not the `Child`.
    pub fn spawn(&self, command: &mut Command) -> io::Result<(Child, oneshot::Receiver<ExitStatus>)> {
        let child = command.env_remove(ORDERS_VARIABLE).process_group(0).spawn()?;
        let (sender, receiver) = oneshot::channel();
        self.waiters.borrow_mut().insert(Pid::from_child(&child), sender);
        Ok((child, receiver))
    }

    /// Reaps every child that has exited, and says whether others remain.
    pub fn reap(&self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if status.stopped() => self.tracer.borrow_mut().stopped(pid, status),
                Ok(Some((pid, status))) => {
                    self.tracer.borrow_mut().forget(pid);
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

    fn has_started(&self, process: Pid) -> bool {
        self.waiters.borrow().contains_key(&process)
    }

    /// Whether it is a child that the agent started, or inherited from those.
    fn includes(&self, process: &Stat) -> bool {
        process.parent == Some(getpid()) && (self.has_started(process.pid) || !is_from_exec(process.pid))
    }
}

/// Process 1 also inherits what `kubectl exec` leaves behind. That has the orders, which ours never get.
fn is_from_exec(child: Pid) -> bool {
    getpid().is_init() && memory::has_variable(child, ORDERS_VARIABLE)
}
