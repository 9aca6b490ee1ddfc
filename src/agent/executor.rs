//! Carries out the member's actions on this replica's processes.
//!
//! It has a thread of its own, since it reads `/proc` and writes files, and any of that can block.

use std::collections::HashSet;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;

use super::clock::{now, until};
use super::context::{Context, Inputs};
use super::coordination::{Action, Input, Peer, Remains, ToLeader};
use super::gang::{Fence, fetch_imports};
use super::net::{Connection, ShellRequest};
use super::output::{Archive, Log};
use super::pod::{Settings, setup};
use super::processes::{Children, Stop};
use super::python::{ImportLists, Package};
use super::start::{Standbys, Start, import_early};
use super::training::Monitor;
use super::{driver, system, threads};
use crate::protocol::{Failure, Stacks};

/// How long an executor that is stuck may keep the agent from exiting.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

/// The coordinating thread's hold on the executor.
pub struct Handle {
    actions: mpsc::UnboundedSender<Action>,
    pub shells: mpsc::UnboundedSender<(ShellRequest, Connection)>,
    /// Whether the ranks have ever started. A spare's startup probe asks only whether it is set up.
    pub has_started: watch::Sender<bool>,
    /// What the ranks import, once they train.
    pub imports: watch::Receiver<ImportLists>,
}

impl Handle {
    pub fn perform(&self, action: Action) {
        self.actions.send(action).ok();
    }

    pub async fn ended(&self) {
        self.actions.closed().await;
    }

    /// Ends a `setup` that is still running.
    pub async fn close(&self) {
        self.perform(Action::Exit(0));
        timeout(CLOSE_PATIENCE, self.ended()).await.ok();
    }
}

/// Starts the executor, which sets the pod up and then sends [`Input::Described`].
pub fn start(
    settings: Arc<Settings>,
    log: Log,
    archive: Option<Archive>,
    inputs: Inputs,
    fence: Arc<Fence>,
) -> io::Result<Handle> {
    let (actions, mut unperformed) = mpsc::unbounded_channel();
    let (shells, mut shell_requests) = mpsc::unbounded_channel();
    let has_started = watch::Sender::new(settings.spare.is_some() && !settings.is_waiting_spare());
    let children = Children::default();
    let standbys = Standbys::inherit(&settings, &children);
    let handle =
        Handle { actions, shells, has_started: has_started.clone(), imports: standbys.imports.subscribe() };
    let mut exits = signal(SignalKind::child())?;
    threads::spawn_async("executor", async move || {
        let monitor = Monitor::open(settings.clone(), log.clone());
        let (children, standbys) = (children.into(), standbys.into());
        let context = Context { settings, log, archive, monitor, children, standbys, inputs, fence };
        let (peers, start) = Default::default();
        let mut executor = Executor { context: context.clone(), has_started, peers, start, stop: None };
        let (ready, start) = (context.clone(), executor.start.subscribe());
        let getting_ready = spawn_local(async move {
            let described = get_ready(&ready, start.clone()).await;
            let is_set_up = described.is_ok();
            ready.input(Input::Described(described));
            if is_set_up {
                use_the_wait(ready, start).await;
            }
        });
        loop {
            tokio::select! {
                biased;
                action = unperformed.recv() => match action {
                    Some(Action::Exit(_)) | None => break,
                    Some(action) => drop(executor.perform(action).await),
                },
                _ = exits.recv() => drop(context.children.reap()),
                Some((request, caller)) = shell_requests.recv() => {
                    spawn_local(driver::execute(executor.start.borrow().clone(), request, caller));
                }
                () = until(executor.stop.as_ref().map(|stopping| now() + stopping.stop.interval())) => {}
            }
            executor.advance_stop().await;
        }
        context.standbys.close(&context.settings);
        getting_ready.abort();
        getting_ready.await.ok();
        drop(unperformed);
        // The last output may still be on its way to the log.
        std::future::pending().await
    })?;
    Ok(handle)
}

/// Sets the pod up, and returns what its peers are to know of it.
async fn get_ready(context: &Context, start: watch::Receiver<Option<Rc<Start>>>) -> Result<Peer, Failure> {
    let settings = &context.settings;
    if settings.saved_assignment.is_none() {
        setup::set_up(context).await?;
    }
    if settings.is_waiting_spare() {
        return Ok(Peer::default());
    }
    let describe = async {
        if settings.has_remote_shell() {
            driver::serve(settings, start)?;
        }
        let hostname = settings.has_remote_shell().then(system::hostname);
        Ok(Peer { address: settings.address.clone(), hostname, share: settings.share().await? })
    };
    describe.await.map_err(|error| context.setup_failure(&error))
}

/// A spare or a replacement imports what the gang has learnt, until it prepares to start.
async fn use_the_wait(context: Context, mut start: watch::Receiver<Option<Rc<Start>>>) {
    let settings = context.settings.clone();
    let is_replacement =
        settings.replica > 0 && settings.orders.replacements.member(settings.replica).incarnation > 0;
    if settings.saved_assignment.is_none() && (settings.is_waiting_spare() || is_replacement) {
        tokio::select! {
            biased;
            _ = start.wait_for(Option::is_some) => {}
            _ = import_early(context, fetch_imports(&settings)) => {}
        }
    }
}

struct Executor {
    context: Context,
    has_started: watch::Sender<bool>,
    /// Empty until the gang has met.
    peers: Rc<Vec<Peer>>,
    start: watch::Sender<Option<Rc<Start>>>,
    /// Under way until no process remains.
    stop: Option<Stopping>,
}

struct Stopping {
    stop: Stop,
    /// What the member was last told of the stop.
    remains: Remains,
    /// Tells the member whether the ranks can act, after a failure.
    watcher: Option<JoinHandle<()>>,
}

impl Executor {
    async fn perform(&mut self, action: Action) -> Option<()> {
        let (context, start) = (self.context.clone(), self.start.borrow().clone());
        let settings = &context.settings;
        match action {
            Action::Meet(peers) => self.peers = peers.into(),
            Action::Move(moved) => {
                let peers = Rc::make_mut(&mut self.peers);
                for (replica, peer) in moved {
                    *peers.get_mut(replica as usize)? = peer;
                }
            }
            Action::Prepare { restarts, false_starts } => {
                let start = Start::new(context, self.peers.clone(), restarts);
                let before = self.start.send_replace(Some(start.clone()));
                spawn_local(start.prepare(before, false_starts));
            }
            Action::Resume(resumption) => drop(start?.resumption.replace(*resumption)),
            Action::WarmUp => drop(spawn_local(start?.keep_standbys())),
            Action::Start => {
                let start = start?;
                match start.launch() {
                    Ok(()) => drop(self.has_started.send_replace(true)),
                    Err(failure) => start.fail(failure),
                }
            }
            Action::Tally if settings.replica == 0 => {}
            Action::Tally => start?.finish(),
            Action::Inspect(round) => {
                spawn_local(async move {
                    let stacks =
                        if let Some(start) = start { start.inspect().await? } else { Stacks::default() };
                    context.input(Input::Local(ToLeader::Inspected(round, stacks)));
                    Some(())
                });
            }
            Action::Probe(round) => {
                spawn_local(async move {
                    let probe = start?.probe(round).await?;
                    context.input(Input::Local(ToLeader::Probed(round, probe)));
                    Some(())
                });
            }
            Action::Terminate { is_failure } => {
                let watcher = match start {
                    Some(start) if is_failure => start.watch_liveness().await,
                    _ => None,
                };
                let asked = if is_failure { HashSet::new() } else { Package::of(settings).ask_to_save() };
                self.stop = Some(Stopping { stop: Stop::new(asked), remains: Remains::Ranks, watcher });
            }
            Action::StopLaunchers if settings.orders.work.ranks.is_none() => {
                self.stop.as_mut()?.stop.include_launchers(&context.children);
            }
            // Where the rank wrapper is used, the launchers have nothing to save and no output to pass on.
            Action::StopLaunchers | Action::Kill => self.stop.as_mut()?.stop.kill(),
            Action::KillBlocked => {
                self.stop.as_mut()?.stop.kill();
                context.log.say("killing the ranks before their grace period is over: all are stuck where they were before SIGTERM");
            }
            // The coordinating thread does these itself.
            Action::Tell(_) | Action::Exit(_) | Action::Reassign(_) => {}
        }
        Some(())
    }

    async fn advance_stop(&mut self) {
        let (Some(stopping), Some(start)) = (&mut self.stop, self.start.borrow().clone()) else { return };
        let remains = start.advance(&mut stopping.stop);
        if stopping.stop.is_killing() {
            self.context.fence.note_kill();
        }
        if std::mem::replace(&mut stopping.remains, remains) == remains {
            return;
        }
        if remains == Remains::Nothing
            && let Some(watcher) = self.stop.take().and_then(|stopping| stopping.watcher)
        {
            watcher.abort();
        }
        // The leader may act at once on the news that the ranks have gone, so it gets their last step first.
        if remains != Remains::Ranks {
            start.report_last_progress(remains).await;
        }
        self.context.input(Input::Remaining(remains));
    }
}
