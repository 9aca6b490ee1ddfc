//! `muster-agent run`: connects the parts, feeds this replica's [`Member`] and hands its actions to the [`Executor`].

use std::rc::Rc;

use anyhow::Result;
use futures::future::select_all;
use rustix::process::{Signal, getpid, set_child_subreaper, set_parent_process_death_signal, setsid};
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use super::archive::Archive;
use super::clock::{now, until};
use super::context::Context;
use super::coordination::{Down, Input, Member, Peer, unix_seconds};
use super::executor::{End, Executor};
use super::log::Log;
use super::reporter::Reporter;
use super::settings::Settings;
use super::training::Monitor;
use super::{machine, memory, seat, setup, spare};
use crate::protocol::{Assignment, Failure};

/// The signals that tell the agent to stop.
struct Stops(Vec<unix::Signal>);

impl Stops {
    async fn recv(&mut self) {
        select_all(self.0.iter_mut().map(|stop| Box::pin(stop.recv()))).await;
    }
}

pub async fn run() -> Result<u8> {
    // Process 1 ignores a signal that has no handler, so these come first.
    let mut stops = Stops(vec![signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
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
            stops.0.push(signal(SignalKind::hangup())?);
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
            () = stops.recv() => Failure::TERMINATED as u8,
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
            let ending = Failure { time: unix_seconds(now()), ..context.setup_failure(&error) };
            reporter.publish(&member.report().clone().failed(ending));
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
            () = stops.recv() => Input::Stop,
            Some(input) = inbox.recv() => input,
            _ = exits.recv() => {
                context.children.reap();
                Input::Tick
            }
            Ok(()) = asked_to_wait.changed() => Input::Wait,
            () = until(member.deadline()) => Input::Tick,
            () = until(executor.deadline()) => Input::Tick,
        };
        match &input {
            Input::Joined(_) => executor.enter_next_session(),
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
            let code = match end {
                End::Exit(code) => code,
                End::Reseat(past) => tokio::select! {
                    // The agent that runs next would not hear of a signal that came during the flush.
                    biased;
                    () = stops.recv() => Failure::TERMINATED as u8,
                    () = context.flush() => {
                        let sample = reporter.sample.borrow().clone();
                        return seat::take(&settings, getting_ready.await?, *past, sample);
                    }
                },
            };
            context.flush().await;
            return Ok(code);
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
    let hostname = settings.has_remote_shell().then(machine::hostname);
    let share = settings.share().await.map_err(|error| context.setup_failure(&error))?;
    Ok(Peer { address: settings.address.clone(), hostname, share })
}
