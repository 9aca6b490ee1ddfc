//! `muster-agent run`: connects the parts, feeds this replica's [`Member`] and hands its actions on.
//!
//! This thread keeps the lease. Once the gang has met, it touches no file and parses no output.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt};
use rustix::process::{Signal, getpid, set_child_subreaper, set_parent_process_death_signal, setsid};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{Notify, watch};

use super::clock::{now, until};
use super::coordination::{Action, Input, Member, Past, failure, unix_seconds};
use super::gang::{Fence, Hub, Reporter, status, uplink};
use super::output::{Archive, Log};
use super::pod::{Settings, assignment, given};
use super::system::{self, Signals, catch_signals, memory};
use super::{executor, net};
use crate::protocol::{Cause, Failure, Report};

/// How a pod's time in its present place ends.
enum End {
    Exit(u8),
    Reassign(Box<Past>),
}

pub async fn run() -> Result<u8> {
    // Process 1 ignores a signal that has no handler, so these come first.
    let mut stops = catch_signals(&[Signal::TERM, Signal::INT])?;
    let settings = Arc::new(Settings::from_env()?);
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
            stops.extend(catch_signals(&[Signal::HUP])?);
        }
    }
    let callers = if settings.replica == 0 { settings.orders.rendezvous.replicas } else { 0 };
    system::allow_open_files(1024 + 8 * u64::from(callers) + 4 * u64::from(settings.slots()));

    let member = match &settings.saved_assignment {
        Some(saved) => Member::reassigned(settings.replica, &settings.orders, saved.past.clone(), now()),
        None => Member::new(settings.replica, &settings.orders),
    };
    let (inputs, mut inbox) = unbounded_channel();
    let (log, fence) = (Log::open()?, Fence::start()?);
    given::follow(settings.clone())?;
    let archive = settings.orders.logs.folder.as_ref().map(|folder| Archive::open(folder, log.clone()));
    let archive = archive.transpose()?;
    let reporter = Reporter::start(settings.clone(), log.clone(), member.report())?;
    let executor =
        executor::start(settings.clone(), log.clone(), archive.clone(), inputs.clone(), fence.clone())?;
    let told_leader =
        watch::Sender::new(settings.saved_assignment.as_ref().and_then(|saved| saved.assignment.leader));
    let (polled, is_saving) = (Notify::new(), watch::Sender::new(false));
    let hub =
        Rc::new(Hub { settings, log, reporter, executor, fence, inputs, polled, told_leader, is_saving });

    let end = if hub.settings.is_waiting_spare() {
        tokio::select! {
            end = stand_by(&hub, &mut inbox) => end?,
            _ = stops.next() => End::Exit(Failure::TERMINATED as u8),
        }
    } else {
        take_part(&hub, member, &mut inbox, &mut stops).await?
    };

    hub.executor.close().await;
    let archived = OptionFuture::from(archive.as_ref().map(Archive::flush));
    tokio::join!(hub.reporter.flush(), hub.log.flush(), archived);
    match end {
        End::Exit(code) => Ok(code),
        // The agent that runs next would not hear of a signal that came during the flush.
        End::Reassign(_) if stops.next().now_or_never().is_some() => Ok(Failure::TERMINATED as u8),
        End::Reassign(past) => assignment::take(&hub.settings, *past, hub.reporter.sample.borrow().clone()),
    }
}

/// A spare sets itself up, and waits for a place.
async fn stand_by(hub: &Rc<Hub>, inbox: &mut UnboundedReceiver<Input>) -> Result<End> {
    status::open(hub.clone())?;
    if let Some(Input::Described(Err(failure))) = inbox.recv().await {
        hub.reporter.publish(&Report { alone: true, ..Report::default().failed(failure) });
        return Ok(End::Exit(1));
    }
    hub.executor.has_started.send_replace(true);
    hub.log.say("ready as a spare");
    hub.settings.await_new_place().await;
    Ok(End::Reassign(Box::default()))
}

async fn take_part(
    hub: &Rc<Hub>,
    mut member: Member,
    inbox: &mut UnboundedReceiver<Input>,
    stops: &mut Signals,
) -> Result<End> {
    let Hub { settings, log, reporter, executor, fence, .. } = &**hub;
    let mut sessions = match uplink::open(hub) {
        Ok(sessions) => sessions,
        Err(error) => {
            let ending = failure(Cause::Setup, settings.replica, format!("{error:#}"));
            reporter.publish(&member.report().failed(Failure { time: unix_seconds(now()), ..ending }));
            return Ok(End::Exit(1));
        }
    };
    if settings.saved_assignment.is_some() {
        log.say(format_args!("now replica {} of {}", settings.replica, settings.orders.rendezvous.replicas));
    }
    let mut reassigned = pin!(settings.await_new_place().fuse());
    let mut to_leader = None;
    loop {
        let input = tokio::select! {
            // A stop comes before any exit that it may have caused.
            biased;
            _ = stops.next() => Input::Stop,
            Some(input) = inbox.recv() => input,
            () = &mut reassigned, if member.is_described() => Input::Reassigned,
            () = until(member.deadline()) => Input::Tick,
            () = executor.ended() => bail!("the thread that runs the ranks has ended"),
        };
        // What the member said before it heard of a new leader is not for that one.
        if matches!(input, Input::Joined(_)) {
            to_leader = sessions.try_recv().ok();
        }
        let actions = member.step(input, now(), settings.policy());
        fence.set(member.fence_time());
        reporter.publish(&member.report());
        let is_saving = member.is_saving();
        hub.is_saving.send_if_modified(|known| std::mem::replace(known, is_saving) != is_saving);
        for action in actions {
            match action {
                Action::Tell(news) if let Some(leader) = &to_leader => _ = leader.send(net::encode(&news)),
                Action::Exit(code) => return Ok(End::Exit(code)),
                Action::Reassign(past) => return Ok(End::Reassign(past)),
                action => executor.perform(action),
            }
        }
    }
}
