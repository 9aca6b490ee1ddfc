//! `muster-agent run`: connects the parts, feeds this replica's [`Member`] and carries out what it decides.

use std::net::IpAddr;
use std::rc::Rc;

use anyhow::Result;
use bytes::Bytes;
use futures::future::select_all;
use rustix::process::{Signal, getpid, set_child_subreaper, set_parent_process_death_signal, setsid};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use super::archive::Archive;
use super::clock::{now, until};
use super::coordination::{Action, Down, Input, Member, Past, Peer, Remains, Up};
use super::follow::{Route, follow};
use super::lead::lead;
use super::log::Log;
use super::net;
use super::processes::Stop;
use super::reporter::Reporter;
use super::settings::Settings;
use super::start::{Context, Start};
use super::training::Monitor;
use super::{driver, machine, memory, seat, setup, spare};
use crate::protocol::{Assignment, Failure, Outcome, Report, Stacks};

pub async fn run() -> Result<u8> {
    // Process 1 ignores a signal that has no handler, so these come first.
    let mut stops = vec![signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let mut exits = signal(SignalKind::child())?;
    let settings = Rc::new(Settings::from_env()?);
    set_child_subreaper(Some(getpid()))?;
    if settings.in_pod() {
        memory::keep_program_resident();
    } else {
        set_parent_process_death_signal(Some(Signal::TERM))?;
        if settings.orders.work.interactive {
            // Within the terminal's own session, only the foreground group may read from it.
            setsid()?;
        }
        if !crate::process::ignores_hangups() {
            stops.push(signal(SignalKind::hangup())?);
        }
    }
    let callers = if settings.replica == 0 { settings.orders.rendezvous.replicas } else { 0 };
    machine::allow_open_files(1024 + 8 * u64::from(callers) + 4 * u64::from(settings.slots()));

    let mut member = match &settings.seat {
        Some(seat) => Member::reseated(settings.replica, &settings.orders, seat.past.clone(), now()),
        None => Member::new(settings.replica, &settings.orders),
    };
    let (inputs, mut inbox) = mpsc::unbounded_channel();
    let log = Log::open()?;
    let archive = settings.orders.logs.folder.as_ref().map(|folder| Archive::open(folder, log.clone()));
    let context = Context {
        settings: settings.clone(),
        log: log.clone(),
        archive: archive.transpose()?,
        monitor: Monitor::open(settings.clone(), log.clone()),
        children: Rc::default(),
        sidecar_ports: Rc::default(),
        inputs,
    };
    let sample =
        watch::Sender::new(settings.seat.as_ref().map(|seat| seat.sample.clone()).unwrap_or_default());
    let report = watch::Sender::new(member.report().clone());
    let reporter = Reporter { settings: settings.clone(), log: log.clone(), report, sample };
    reporter.publish(member.report());
    if settings.is_waiting_spare() {
        let reap = async {
            while exits.recv().await.is_some() {
                context.children.reap();
            }
        };
        let code = tokio::select! {
            code = spare::stand_by(&context, &reporter) => code?,
            _ = select_all(stops.iter_mut().map(|stop| Box::pin(stop.recv()))) => 128 + 15,
            () = reap => 1,
        };
        context.flush().await;
        return Ok(code);
    }
    if settings.seat.is_some() {
        log.say(format_args!("now replica {} of {}", settings.replica, settings.orders.rendezvous.replicas));
    }
    let (waits, mut asked_to_wait) = watch::channel(());
    let mut executor = match Executor::open(context.clone(), &reporter, waits) {
        Ok(executor) => executor,
        Err(error) => {
            let ending = Failure { time: now().as_secs().cast_signed(), ..context.setup_failure(&error) };
            let failed = Report { outcome: Outcome::Failed, ending: Some(ending), ..member.report().clone() };
            reporter.publish(&failed);
            log.flush().await;
            return Ok(1);
        }
    };
    let getting_ready = spawn_local(get_ready(context.clone()));
    spawn_local(reporter.clone().keep_fresh());

    loop {
        let input = tokio::select! {
            // A stop comes before any exit that it may have caused.
            biased;
            _ = select_all(stops.iter_mut().map(|stop| Box::pin(stop.recv()))) => Input::Stop,
            Some(input) = inbox.recv() => input,
            _ = exits.recv() => {
                context.children.reap();
                Input::Tick
            }
            Ok(()) = asked_to_wait.changed() => Input::Wait,
            () = until(member.deadline()) => Input::Tick,
            () = until(executor.stop.as_ref().map(|stop| now() + stop.interval())) => Input::Tick,
        };
        match &input {
            Input::Joined(_) => executor.to_leader = executor.sessions.try_recv().ok(),
            // Replica 0 has the leader's own, which may be newer.
            Input::Told(Down::Sample(sample)) if settings.replica > 0 => {
                reporter.sample.send_replace(*sample.clone());
            }
            _ => {}
        }
        let actions = member.step(input, now(), &|| settings.policy());
        if *reporter.report.borrow() != *member.report() {
            reporter.publish(member.report());
        }
        if let Some(end) = actions.into_iter().find_map(|action| executor.perform(action)) {
            if matches!(end, End::Exit(_)) {
                getting_ready.abort();
            }
            reporter.save().ok();
            context.flush().await;
            return match end {
                End::Exit(code) => Ok(code),
                End::Reseat(past) => {
                    let sample = reporter.sample.borrow().clone();
                    seat::take(&settings, getting_ready.await?, *past, sample)
                }
            };
        }
        executor.advance_stop();
        executor.stay_with_leader(member.is_saving());
    }
}

/// Sets the pod up and describes it to its member. Returns the pod's next place, if it ever gets one.
async fn get_ready(context: Context) -> Assignment {
    context.input(Input::Described(describe(&context).await));
    let assignment = seat::await_assignment(&context.settings).await;
    context.input(Input::Reassigned);
    assignment
}

async fn describe(context: &Context) -> Result<Peer, Failure> {
    let settings = &context.settings;
    if settings.seat.is_none() {
        setup::set_up(context).await?;
    }
    let hostname = settings.has_driver().then(machine::hostname);
    let share = settings.share().await.map_err(|error| context.setup_failure(&error))?;
    Ok(Peer { address: settings.address.clone(), hostname, share })
}

/// How a member's time in its gang ends.
enum End {
    Exit(u8),
    Reseat(Box<Past>),
}

/// Carries out a member's actions.
struct Executor {
    context: Context,
    /// Of the session that the member knows of.
    to_leader: Option<mpsc::UnboundedSender<Bytes>>,
    /// The same for those that it has yet to hear of.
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
    fn open(context: Context, reporter: &Reporter, waits: watch::Sender<()>) -> Result<Self> {
        let settings = &context.settings;
        let rendezvous = settings.orders.rendezvous.clone();
        let has_peers = rendezvous.replicas > 1 || settings.has_driver();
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
            shells: settings.has_driver().then_some(shells),
        };
        net::listen(&config, channels)?;
        let start = watch::Sender::default();
        if let Some(tls) = &config.tls
            && settings.has_driver()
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

    fn perform(&mut self, action: Action) -> Option<End> {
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

    fn stay_with_leader(&self, stays: bool) {
        let address = self.peers.first().filter(|_| stays).and_then(|leader| leader.address.parse().ok());
        self.only_leader.send_if_modified(|only| std::mem::replace(only, address) != address);
    }

    fn advance_stop(&mut self) {
        let Some(stop) = &mut self.stop else { return };
        let remains = self.start.borrow().as_ref().map_or(Remains::Nothing, |start| start.advance(stop));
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
