//! Sockets, frames and sessions between the agents of a gang, and the greetings with which a connection begins.

pub mod frame;
mod listen;
pub mod local;
mod session;
mod tls;

use serde::{Deserialize, Serialize};

pub use frame::{Connection, Frames, Socket, encode, frames, receive, send};
pub use listen::{bind, serve, serve_http};
pub use session::Session;
pub use tls::Tls;

use crate::protocol::Environment;

/// The first message from a peer that has shown the job's key.
#[derive(Serialize, Deserialize)]
pub enum Hello {
    Join(Join),
    Shell(ShellRequest),
    /// A pod that has yet to join asks what replica 0's ranks import.
    Imports,
}

/// A member's request to begin a session, or to resume its own.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Join {
    pub replica: u32,
    /// The version of the coordination protocol that it speaks.
    pub version: u32,
    pub incarnation: u32,
    /// A random number, which tells the member from an agent that claims the same place.
    pub process: u64,
    /// The earliest incarnation of replica 0 with which it may begin a session.
    pub least_leader: u32,
    /// The `process` of the leader with which it has a session, and how many of its messages have arrived.
    pub resume: Option<(u64, u64)>,
}

impl Join {
    /// How many of this leader's messages have arrived, if the member has a session with it.
    pub fn received_from(&self, leader_process: u64) -> Option<u64> {
        self.resume.and_then(|(process, received)| (process == leader_process).then_some(received))
    }
}

/// The answer to a [`Join`]. A leader that refuses one hangs up instead.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Welcome {
    pub incarnation: u32,
    pub process: u64,
    /// How many of the member's messages have arrived.
    pub received: u64,
}

/// A command for another replica.
#[derive(Serialize, Deserialize)]
pub struct ShellRequest {
    /// The `MUSTER_RESTARTS` of the caller's start.
    #[serde(rename = "restarts")]
    pub start: u32,
    pub line: String,
    pub driver_env: Environment,
}
