//! This replica's end of the gang's network: its ports, its session with the leader, and in replica 0 the leader.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use super::follow::{Route, follow};
use super::lead::lead;
use super::reporter::Reporter;
use crate::agent::context::Inputs;
use crate::agent::coordination::{Input, ToLeader, ToMember};
use crate::agent::executor::Requests;
use crate::agent::net::{self, Tls};
use crate::agent::output::Log;
use crate::agent::pod::Settings;

pub struct Uplink {
    /// The sender of the session that the member is in.
    to_leader: Option<mpsc::UnboundedSender<Bytes>>,
    /// The senders of later sessions, of which it has yet to hear.
    sessions: mpsc::UnboundedReceiver<mpsc::UnboundedSender<Bytes>>,
    leader_address: Option<IpAddr>,
    /// The only address to dial, if there is one.
    only_leader: watch::Sender<Option<IpAddr>>,
    /// Changes whenever the operator says that a replacement is on its way.
    pub waits: watch::Receiver<()>,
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
        let config = net::Config { rendezvous, address: settings.own_address(), tls };

        let leader_address =
            watch::Sender::new(settings.saved_assignment.as_ref().and_then(|saved| saved.assignment.leader));
        let (joins, join_requests) = mpsc::unbounded_channel();
        let is_leader = settings.replica == 0;
        let [(polls, polled), (asks_to_wait, waits)] = [(); 2].map(watch::channel);
        let channels = net::Channels {
            report: reporter.report.subscribe(),
            sample: reporter.sample.subscribe(),
            started: requests.started,
            leader_address: leader_address.clone(),
            polls,
            waits: asks_to_wait,
            joins: is_leader.then(|| joins.clone()),
            shells: settings.has_remote_shell().then_some(requests.shells),
        };
        net::listen(&config, channels)?;

        let only_leader = watch::Sender::default();
        let route = if is_leader {
            spawn_local(lead(settings.clone(), log.clone(), join_requests, polled, reporter.sample.clone()));
            Route::InProcess(joins)
        } else {
            let (leader_address, look_ups) = (leader_address.subscribe(), requests.look_ups);
            let dialer = net::Dialer { config, leader_address, look_ups, log: log.clone() };
            Route::Network(dialer, only_leader.subscribe())
        };
        let (new_sessions, sessions) = mpsc::unbounded_channel();
        spawn_local(follow(settings.clone(), inputs, route, new_sessions));
        Ok(Self { to_leader: None, sessions, leader_address: None, only_leader, waits })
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
        let address = self.leader_address.filter(|_| stays);
        self.only_leader.send_if_modified(|only| std::mem::replace(only, address) != address);
    }
}
