//! Carries out the actions of this replica's member.

use std::net::IpAddr;
use std::rc::Rc;

use anyhow::Result;
use bytes::Bytes;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use super::clock::now;
use super::context::Context;
use super::coordination::{Action, Input, Past, Peer, Remains, Time, Up};
use super::follow::{Route, follow};
use super::lead::lead;
use super::processes::Stop;
use super::reporter::Reporter;
use super::start::Start;
use super::{driver, machine, net};
use crate::protocol::Stacks;

/// How a member's time in its gang ends.
pub enum End {
    Exit(u8),
    Reseat(Box<Past>),
}

pub struct Executor {
    context: Context,
    /// The sender of the session that the member is in.
    to_leader: Option<mpsc::UnboundedSender<Bytes>>,
    /// The senders of later sessions, of which it has yet to hear.
    sessions: mpsc::UnboundedReceiver<mpsc::UnboundedSender<Bytes>>,
    /// The only address to dial, if there is one.
    only_leader: watch::Sender<Option<IpAddr>>,
    /// Whether the ranks have ever started, for the status port.
    started: watch::Sender<bool>,
    /// Empty until the gang has met.
    peers: Rc<Vec<Peer>>,
    start: watch::Sender<Option<Rc<Start>>>,
    /// Under way until no process remains.
    stop: Option<Stop>,
    /// What the member was last told of the stop.
    remains: Option<Remains>,
}

impl Executor {
    /// Opens the ports, and sets about reaching the leader.
    pub fn open(context: Context, reporter: &Reporter, waits: watch::Sender<()>) -> Result<Self> {
        let settings = &context.settings;
        let rendezvous = settings.orders.rendezvous.clone();
        let has_peers = rendezvous.replicas > 1 || settings.has_remote_shell();
        let tls =
            has_peers.then(|| net::Tls::new(&settings.keys()?, &settings.orders.gang_id())).transpose()?;
        let config = net::Config { rendezvous, address: settings.own_address(), tls };

        // A spare's startup probe asks only whether it is set up.
        let started = watch::Sender::new(settings.spare.is_some());
        let leader_address =
            watch::Sender::new(settings.seat.as_ref().and_then(|seat| seat.assignment.leader));
        let (joins, join_requests) = mpsc::unbounded_channel();
        let is_leader = settings.replica == 0;
        let (shells, shell_requests) = mpsc::unbounded_channel();
        let (polls, polled) = watch::channel(());
        let channels = net::Channels {
            report: reporter.report.subscribe(),
            sample: reporter.sample.subscribe(),
            started: started.subscribe(),
            leader_address: leader_address.clone(),
            polls,
            waits,
            joins: is_leader.then(|| joins.clone()),
            shells: settings.has_remote_shell().then_some(shells),
        };
        net::listen(&config, channels)?;
        let start = watch::Sender::default();
        if let Some(tls) = &config.tls
            && settings.has_remote_shell()
        {
            driver::serve(settings, tls.clone(), start.subscribe(), shell_requests)?;
        }

        let only_leader = watch::Sender::default();
        let route = if is_leader {
            spawn_local(lead(
                settings.clone(),
                context.log.clone(),
                join_requests,
                polled,
                reporter.sample.clone(),
            ));
            Route::InProcess(joins)
        } else {
            let (children, log) = (context.children.clone(), context.log.clone());
            Route::Network(
                net::Dialer { config, leader_address: leader_address.subscribe(), children, log },
                only_leader.subscribe(),
            )
        };
        let (new_sessions, sessions) = mpsc::unbounded_channel();
        spawn_local(follow(context.clone(), route, new_sessions));
        Ok(Self {
            context,
            to_leader: None,
            sessions,
            only_leader,
            started,
            peers: Rc::default(),
            start,
            stop: None,
            remains: None,
        })
    }

    /// Sends to the leader by the next session from now on, since the member is about to hear of it.
    pub fn enter_next_session(&mut self) {
        self.to_leader = self.sessions.try_recv().ok();
    }

    /// When to take the next step of a stop that is under way.
    pub fn deadline(&self) -> Option<Time> {
        self.stop.as_ref().map(|stop| now() + stop.interval())
    }

    pub fn perform(&mut self, action: Action) -> Option<End> {
        let settings = &self.context.settings;
        match action {
            Action::Tell(news) => {
                let to_leader = self.to_leader.as_ref()?;
                // The leader may act on these at once, so it gets the last step first.
                if matches!(news, Up::Finished { .. } | Up::Failed(_) | Up::Saved | Up::Halted)
                    && let Some(update) = self.context.monitor.news()
                {
                    to_leader.send(net::encode(&Up::Trained(update.into()))).ok();
                }
                to_leader.send(net::encode(&news)).ok();
            }
            Action::Meet(peers) => self.peers = peers.into(),
            Action::Move(moved) => {
                let peers = Rc::make_mut(&mut self.peers);
                for (replica, peer) in moved {
                    *peers.get_mut(replica as usize)? = peer;
                }
            }
            Action::Prepare { restarts } => self.prepare(restarts),
            Action::Start => {
                if self.start.borrow().as_ref()?.launch() {
                    self.started.send_replace(true);
                }
            }
            Action::Tally if settings.replica == 0 => {}
            Action::Tally => self.start.borrow().as_ref()?.finish(),
            Action::Inspect(round) => {
                let (start, context) = (self.start.borrow().clone(), self.context.clone());
                spawn_local(async move {
                    let stacks =
                        if let Some(start) = start { start.inspect().await? } else { Stacks::default() };
                    context.input(Input::Local(Up::Inspected(round, stacks)));
                    Some(())
                });
            }
            Action::Terminate => {
                self.remains = None;
                self.stop.get_or_insert_with(Stop::new);
                self.advance_stop();
            }
            Action::WatchWrites => self.stop.as_mut()?.watch_writes(),
            Action::StopLaunchers if settings.orders.work.ranks.is_none() => {
                self.stop.as_mut()?.include_launchers(&self.context.children);
            }
            // Where the rank wrapper is used, the launchers have nothing to save and no output to pass on.
            Action::StopLaunchers | Action::Kill => self.stop.as_mut()?.kill(),
            Action::Exit(code) => return Some(End::Exit(code)),
            Action::Reseat(past) => return Some(End::Reseat(past)),
        }
        None
    }

    fn prepare(&mut self, restarts: u32) {
        let mut facts = machine::facts(&self.context.settings, &self.peers, restarts);
        facts.progress_url = self.context.monitor.url().into();
        self.context.monitor.begin(restarts);
        let start = Start::new(self.context.clone(), self.peers.clone(), facts);
        let ran_elsewhere =
            self.context.settings.seat.as_ref().is_some_and(|seat| seat.past.prepared.is_some());
        let is_restart = self.start.send_replace(Some(start.clone())).is_some() || ran_elsewhere;
        self.stop = None;
        spawn_local(start.prepare(is_restart));
    }

    /// While `stays`, only the present leader is dialled, so that the member cannot join its replacement.
    pub fn stay_with_leader(&self, stays: bool) {
        let address = self.peers.first().filter(|_| stays).and_then(|leader| leader.address.parse().ok());
        self.only_leader.send_if_modified(|only| std::mem::replace(only, address) != address);
    }

    pub fn advance_stop(&mut self) {
        let Some(stop) = &mut self.stop else { return };
        let remains = self.start.borrow().as_ref().map_or(Remains::Nothing, |start| start.advance(stop));
        if stop.has_written() {
            self.context.input(Input::Local(Up::Writing));
        }
        let is_news = self.remains.replace(remains) != Some(remains);
        if remains == Remains::Nothing {
            self.stop = None;
            let (start, context) = (self.start.borrow().clone(), self.context.clone());
            spawn_local(async move {
                if let Some(start) = start {
                    start.await_output().await;
                }
                context.input(Input::Remaining(remains));
            });
        } else if is_news {
            self.context.input(Input::Remaining(remains));
        }
    }
}
