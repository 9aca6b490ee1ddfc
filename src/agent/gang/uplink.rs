//! This replica's end of the gang's network: its ports, its session with the leader, and in replica 0 the leader.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use super::follow::follow;
use super::lead::lead;
use super::reporter::Reporter;
use super::status::{self, Call};
use crate::agent::context::Inputs;
use crate::agent::coordination::{Input, ToLeader, ToMember};
use crate::agent::executor::Requests;
use crate::agent::net::{self, Connection, Dialer, Hello, Join, ShellRequest, Tls};
use crate::agent::output::Log;
use crate::agent::pod::Settings;

pub struct Uplink {
    /// The sender of the session that the member is in.
    to_leader: Option<mpsc::UnboundedSender<Bytes>>,
    /// The senders of the sessions whose [`Input::Joined`] the member has yet to get.
    sessions: mpsc::UnboundedReceiver<mpsc::UnboundedSender<Bytes>>,
    leader_address: Option<IpAddr>,
    /// The only address to dial, if there is one.
    only_leader: watch::Sender<Option<IpAddr>>,
}

impl Uplink {
    /// Opens the ports, and sets about reaching the leader.
    pub fn open(
        settings: &Arc<Settings>,
        log: &Log,
        inputs: Inputs,
        reporter: &Reporter,
        requests: Requests,
    ) -> Result<Self> {
        let rendezvous = settings.orders.rendezvous.clone();
        let has_peers = rendezvous.replicas > 1 || settings.has_remote_shell();
        let tls = has_peers.then(|| Tls::new(&settings.keys()?, &settings.orders.gang_id())).transpose()?;

        let assigned = settings.saved_assignment.as_ref().and_then(|saved| saved.assignment.leader);
        let (told_address, leader_address) = watch::channel(assigned);
        let ((polls, polled), waits) = (watch::channel(()), inputs.clone());
        status::open(settings, reporter, requests.started, move |call| match call {
            Call::Poll => polls.send_replace(()),
            Call::Wait => drop(waits.send(Input::Wait)),
            // Hearing the same address again must not cut a handshake short.
            Call::Leader(address) => {
                _ = told_address.send_if_modified(|known| known.replace(address) != Some(address))
            }
        })?;

        let (joins, join_requests) = mpsc::unbounded_channel();
        if let Some(tls) = &tls
            && (settings.replica == 0 || settings.has_remote_shell())
        {
            accept_peers(settings.clone(), tls.clone(), joins.clone(), requests.shells)?;
        }
        let only_leader = watch::Sender::default();
        let (new_sessions, sessions) = mpsc::unbounded_channel();
        if let (Some(tls), 1..) = (tls, settings.replica) {
            let only = only_leader.subscribe();
            let dialer = Dialer { rendezvous, tls, leader_address, only, log: log.clone() };
            let dial = async move |join| dialer.join(join).await;
            spawn_local(follow(settings.clone(), inputs, dial, new_sessions));
        } else {
            spawn_local(lead(settings.clone(), log.clone(), join_requests, polled, reporter.sample.clone()));
            let join_in_process = async move |join| {
                let (near, far) = tokio::io::duplex(64 << 10);
                joins.send((join, Connection::new(Box::new(far)))).ok();
                Connection::new(Box::new(near))
            };
            spawn_local(follow(settings.clone(), inputs, join_in_process, new_sessions));
        }
        Ok(Self { to_leader: None, sessions, leader_address: None, only_leader })
    }

    /// Keeps up with an input that the member is about to get.
    pub fn observe(&mut self, input: &Input) {
        match input {
            Input::Joined(_) => self.to_leader = self.sessions.try_recv().ok(),
            // A new leader introduces the whole gang.
            Input::Told(ToMember::Met(peers)) => {
                self.leader_address = peers.first().and_then(|leader| leader.address.parse().ok());
            }
            _ => {}
        }
    }

    pub fn tell(&self, news: &ToLeader) {
        if let Some(to_leader) = &self.to_leader {
            to_leader.send(net::encode(news)).ok();
        }
    }

    /// While `stays`, only the present leader is dialled, so that the member cannot join its replacement.
    pub fn stay_with_leader(&self, stays: bool) {
        let address = if stays { self.leader_address } else { None };
        self.only_leader.send_if_modified(|only| std::mem::replace(only, address) != address);
    }
}

/// Opens the port by which members join replica 0's leader, and by which a driver reaches the remote shell.
fn accept_peers(
    settings: Arc<Settings>,
    tls: Tls,
    joins: mpsc::UnboundedSender<(Join, Connection)>,
    shells: mpsc::UnboundedSender<(ShellRequest, Connection)>,
) -> Result<()> {
    let (rendezvous, is_leader) = (&settings.orders.rendezvous, settings.replica == 0);
    let expected = if is_leader { rendezvous.replicas as usize } else { 0 };
    let listener = net::bind(settings.own_address().as_deref(), rendezvous.port)?;
    spawn_local(net::serve(listener, expected, async move |stream| {
        let mut connection = Connection::new(tls.accept(stream).await.ok()?);
        match net::receive(&mut connection.reader).await.ok()? {
            // Replica 0 joins from within the leader's own process.
            Hello::Join(join) if is_leader && join.replica > 0 => joins.send((join, connection)).ok(),
            Hello::Shell(request) if settings.has_remote_shell() => shells.send((request, connection)).ok(),
            _ => None,
        }
    }));
    Ok(())
}
