//! `muster-agent run`: connects the parts, feeds this replica's [`Member`] and hands its actions on.
//!
//! This thread keeps the lease. Once the gang has met, it touches no file and parses no output.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures::FutureExt;
use futures::future::{OptionFuture, select_all};
use rustix::process::{Signal, getpid, set_child_subreaper, set_parent_process_death_signal, setsid};
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::sync::{mpsc, watch};

use super::clock::{now, until};
use super::coordination::{Action, Input, Member, Past, ToMember, failure, unix_seconds};
use super::executor::{self, Handle};
use super::gang::{Fence, Reporter, Uplink, status};
use super::output::{Archive, Log};
use super::pod::{Assignments, Settings, assignment, given};
use super::system::{self, memory};
use crate::protocol::{Assignment, Cause, Failure, Report};

/// How a pod's time in its present place ends.
enum End {
    Exit(u8),
    Reassign(Box<Assignment>, Box<Past>),
}

/// What the coordinating thread uses to reach the other threads.
struct Agent {
    settings: Arc<Settings>,
    log: Log,
    reporter: Reporter,
    inbox: mpsc::UnboundedReceiver<Input>,
    assignments: Assignments,
    executor: Handle,
    fence: Arc<Fence>,
}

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
            stops.0.push(signal(SignalKind::hangup())?);
        }
    }
    let callers = if settings.replica == 0 { settings.orders.rendezvous.replicas } else { 0 };
    system::allow_open_files(1024 + 8 * u64::from(callers) + 4 * u64::from(settings.slots()));

    let member = match &settings.saved_assignment {
        Some(saved) => Member::reassigned(settings.replica, &settings.orders, saved.past.clone(), now()),
        None => Member::new(settings.replica, &settings.orders),
    };
    let (inputs, inbox) = mpsc::unbounded_channel();
    let (log, fence, assignments) = (Log::open()?, Fence::start()?, given::follow(settings.clone())?);
    let archive = settings.orders.logs.folder.as_ref().map(|folder| Archive::open(folder, log.clone()));
    let archive = archive.transpose()?;
    let reporter = Reporter::start(settings.clone(), log.clone(), member.report())?;
    let (executor, requests) =
        executor::start(settings.clone(), log.clone(), archive.clone(), inputs.clone(), fence.clone())?;
    let mut agent = Agent { settings, log, reporter, inbox, assignments, executor, fence };

    let end = if agent.settings.is_waiting_spare() {
        tokio::select! {
            end = agent.stand_by() => end?,
            () = stops.recv() => End::Exit(Failure::TERMINATED as u8),
        }
    } else {
        match Uplink::open(&agent.settings, &agent.log, inputs, &agent.reporter, requests) {
            Ok(uplink) => agent.take_part(member, uplink, &mut stops).await?,
            Err(error) => {
                let ending = failure(Cause::Setup, agent.settings.replica, format!("{error:#}"));
                let ending = Failure { time: unix_seconds(now()), ..ending };
                agent.reporter.publish(&member.report().failed(ending));
                End::Exit(1)
            }
        }
    };

    agent.executor.close().await;
    let archived = OptionFuture::from(archive.as_ref().map(Archive::flush));
    tokio::join!(agent.reporter.flush(), agent.log.flush(), archived);
    match end {
        End::Exit(code) => Ok(code),
        // The agent that runs next would not hear of a signal that came during the flush.
        End::Reassign(..) if stops.recv().now_or_never().is_some() => Ok(Failure::TERMINATED as u8),
        End::Reassign(place, past) => {
            assignment::take(&agent.settings, *place, *past, agent.reporter.sample.borrow().clone())
        }
    }
}

impl Agent {
    /// A spare sets itself up, and waits for a place.
    async fn stand_by(&mut self) -> Result<End> {
        let is_set_up = watch::Sender::default();
        status::open(&self.settings, &self.reporter, is_set_up.subscribe(), |_| {})?;
        if let Some(Input::Described(Err(failure))) = self.inbox.recv().await {
            self.reporter.publish(&Report { alone: true, ..Report::default().failed(failure) });
            return Ok(End::Exit(1));
        }
        is_set_up.send_replace(true);
        self.log.say("ready as a spare");
        let place = self.assignments.next().await;
        Ok(place.map_or(End::Exit(1), |place| End::Reassign(place.into(), Box::default())))
    }

    async fn take_part(&mut self, mut member: Member, mut uplink: Uplink, stops: &mut Stops) -> Result<End> {
        let settings = &self.settings;
        if settings.saved_assignment.is_some() {
            let replicas = settings.orders.rendezvous.replicas;
            self.log.say(format_args!("now replica {} of {replicas}", settings.replica));
        }
        let mut is_reassigned = false;
        loop {
            let awaits_place = member.is_described() && !is_reassigned;
            let input = tokio::select! {
                // A stop comes before any exit that it may have caused.
                biased;
                () = stops.recv() => Input::Stop,
                Some(input) = self.inbox.recv() => input,
                Some(_) = self.assignments.next(), if awaits_place => {
                    is_reassigned = true;
                    Input::Reassigned
                }
                () = until(member.deadline()) => Input::Tick,
                () = self.executor.ended() => bail!("the thread that runs the ranks has ended"),
            };
            uplink.observe(&input);
            // Replica 0 has the leader's own, which may be newer.
            if let (Input::Told(ToMember::Sample(sample)), 1..) = (&input, settings.replica) {
                self.reporter.sample.send_replace(*sample.clone());
            }
            let actions = member.step(input, now(), settings.policy());
            self.fence.set(member.fence_time());
            self.reporter.publish(&member.report());
            uplink.stay_with_leader(member.is_saving());
            for action in actions {
                match action {
                    Action::Tell(news) => uplink.tell(&news),
                    Action::Exit(code) => return Ok(End::Exit(code)),
                    // The ranks may have saved for so long that another resize has come. The pod skips the size between.
                    Action::Reassign(past) => {
                        let place = self.assignments.next().await.context("the pod's new place has gone")?;
                        return Ok(End::Reassign(place.into(), past));
                    }
                    action => self.executor.perform(action),
                }
            }
        }
    }
}
