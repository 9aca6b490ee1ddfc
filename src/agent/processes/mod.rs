//! Starts, finds, stops and reaps the agent's processes.
//!
//! The agent is a subreaper, so a descendant whose parent dies becomes its child. Killing its children until it
//! has none therefore leaves no descendant.

mod exec;
mod latecomers;
pub mod open_files;
mod place;
mod programs;
pub mod ranks;
mod snapshot;
mod standby;
mod stop;
mod targets;
mod tracer;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};

use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, wait};
use tokio::sync::oneshot;

pub use exec::exec;
pub use snapshot::{Process, Role, Scope};
pub use standby::{Bequest, Standby, Started};
pub use stop::{Starter, Stop};
use tracer::Tracer;

use crate::protocol::ORDERS_VARIABLE;

pub type Exit = oneshot::Receiver<ExitStatus>;

/// The processes that the agent has started and not yet reaped.
#[derive(Default)]
pub struct Children {
    started: RefCell<HashMap<Pid, (Role, oneshot::Sender<ExitStatus>)>>,
    tracer: RefCell<Tracer>,
}

impl Children {
    /// Starts a process in a group of its own. Its status comes through the `Exit`, not the `Child`.
    pub fn spawn(&self, command: &mut Command, role: Role) -> io::Result<(Child, Exit)> {
        let child = command.env_remove(ORDERS_VARIABLE).process_group(0).spawn()?;
        let exit = self.adopt(Pid::from_child(&child), role);
        Ok((child, exit))
    }

    fn adopt(&self, child: Pid, role: Role) -> Exit {
        let (sender, exit) = oneshot::channel();
        self.started.borrow_mut().insert(child, (role, sender));
        exit
    }

    fn set_role(&self, child: Pid, role: Role) {
        self.started.borrow_mut().entry(child).and_modify(|(known, _)| *known = role);
    }

    /// Reaps every child that has exited, and says whether others remain.
    pub fn reap(&self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if status.stopped() => self.tracer.borrow_mut().stopped(pid, status),
                Ok(Some((pid, status))) => {
                    self.tracer.borrow_mut().forget(pid);
                    if let Some((_, waiter)) = self.started.borrow_mut().remove(&pid) {
                        waiter.send(ExitStatus::from_raw(status.as_raw())).ok();
                    }
                }
                Ok(None) => return true,
                Err(Errno::INTR) => {}
                Err(_) => return false,
            }
        }
    }

    pub fn scope(&self) -> Scope {
        Scope::Children(self.started.borrow().iter().map(|(pid, (role, _))| (*pid, *role)).collect())
    }
}
