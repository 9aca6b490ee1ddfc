//! The agent's two ports, and its connection to the leader. What callers bring goes out through channels.

mod dial;
pub mod frame;
mod listen;
pub mod local;
mod session;
mod status;
mod tls;

use std::net::IpAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

pub use dial::{Dialer, LOOK_UP, LookUp, look_up, print_addresses};
pub use frame::{Connection, Frames, Socket, encode, frames, receive, send};
pub use listen::{bind, serve};
pub use session::{Ended, Session};
pub use tls::Tls;

use crate::protocol::{Environment, Rendezvous, Report, Sample};

pub struct Config {
    pub rendezvous: Rendezvous,
    /// The one address to listen on, where replicas share a machine.
    pub address: Option<String>,
    /// There is none if no peer will ever call.
    pub tls: Option<Tls>,
}

pub type Joins = mpsc::UnboundedSender<(Join, Connection)>;

#[derive(Clone)]
pub struct Channels {
    pub report: watch::Receiver<Report>,
    pub sample: watch::Receiver<Sample>,
    pub started: watch::Receiver<bool>,
    /// Replica 0's own address, once the operator has told it.
    pub leader_address: watch::Sender<Option<IpAddr>>,
    /// Changes whenever the operator asks for the report.
    pub polls: watch::Sender<()>,
    /// Changes whenever the operator says that a replacement is on its way.
    pub waits: watch::Sender<()>,
    /// Only a leader takes these.
    pub joins: Option<Joins>,
    /// Only a job with a remote shell takes these.
    pub shells: Option<mpsc::UnboundedSender<(ShellRequest, Connection)>>,
}

/// The first message from a peer that has shown the job's key.
#[derive(Serialize, Deserialize)]
pub enum Hello {
    Join(Join),
    Shell(ShellRequest),
}

/// A member's request to begin a session, or to resume its own.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Join {
    pub replica: u32,
    /// That of the coordination protocol. Agents that give none speak version 1.
    pub version: Option<u32>,
    pub incarnation: u32,
    /// A random number, which tells the member from an agent that claims the same place.
    pub process: u64,
    /// The earliest incarnation of replica 0 with which it may begin a session.
    pub least_leader: u32,
    /// The `process` of the leader with which it has a session, and how many of its messages have arrived.
    pub resume: Option<(u64, u64)>,
}

impl Join {
    pub fn resumes(&self, leader_process: u64) -> bool {
        self.resume.is_some_and(|(process, _)| process == leader_process)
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

/// Opens the status port, and the peers' port if there is a taker for what comes in by it.
pub fn listen(config: &Config, channels: Channels) -> Result<()> {
    let Config { rendezvous, address, tls } = config;
    let listener = listen::bind(address.as_deref(), rendezvous.status_port)?;
    spawn_local(status::serve(listener, rendezvous.clone(), channels.clone()));

    let Channels { joins, shells, .. } = channels;
    if let Some(tls) = tls.clone()
        && (joins.is_some() || shells.is_some())
    {
        let expected = if joins.is_some() { rendezvous.replicas as usize } else { 0 };
        let listener = listen::bind(address.as_deref(), rendezvous.port)?;
        spawn_local(listen::serve(listener, expected, async move |stream| {
            let mut connection = Connection::new(tls.accept(stream).await.ok()?);
            match receive(&mut connection.reader).await.ok()? {
                // Replica 0 joins from within the leader's own process.
                Hello::Join(Join { replica: 0, .. }) => None,
                Hello::Join(join) => joins.as_ref()?.send((join, connection)).ok(),
                Hello::Shell(request) => shells.as_ref()?.send((request, connection)).ok(),
            }
        }));
    }
    Ok(())
}

/// Connects replica 0's member to the leader beside it.
pub fn join_in_process(join: Join, joins: &Joins) -> Connection {
    let (near, far) = tokio::io::duplex(64 << 10);
    joins.send((join, Connection::new(Box::new(far)))).ok();
    Connection::new(Box::new(near))
}
