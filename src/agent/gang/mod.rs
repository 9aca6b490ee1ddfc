//! The I/O around [`coordination`](super::coordination): sessions between the leader and its members, the report
//! that the operator reads, and the fence that enforces the lease.

mod dial;
mod fence;
mod follow;
mod lead;
mod reporter;
pub mod status;
pub mod uplink;

use std::net::IpAddr;
use std::sync::Arc;

use tokio::sync::{Notify, watch};

pub use dial::{LOOK_UP, fetch_imports, print_addresses};
pub use fence::Fence;
pub use reporter::Reporter;

use super::context::Inputs;
use super::executor::Handle;
use super::output::Log;
use super::pod::Settings;
use crate::protocol::Rendezvous;

/// What the coordinating thread's tasks share.
pub struct Hub {
    pub settings: Arc<Settings>,
    pub log: Log,
    pub reporter: Reporter,
    pub executor: Handle,
    pub fence: Arc<Fence>,
    pub inputs: Inputs,
    /// Tells the leader that the operator has asked for the status.
    pub polled: Notify,
    /// Replica 0's own address, once the operator has told it.
    pub told_leader: watch::Sender<Option<IpAddr>>,
    /// Whether the ranks are saving together with the others'.
    pub is_saving: watch::Sender<bool>,
}

impl Hub {
    fn rendezvous(&self) -> &Rendezvous {
        &self.settings.orders.rendezvous
    }
}
