//! One start of this replica's processes, from its preparation to its stop.

mod command;
mod early;
mod explain;
mod files;
mod inspect;
mod launch;
mod locks;
mod pulse;
mod resume;
mod waits;
mod warm;
mod watch;
mod wrapped;

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::watch::Sender;
use tokio::task::spawn_local;
use tokio::time::timeout;

pub use command::{cannot_start, piped_command};
pub use early::import_early;
use inspect::Inspection;
pub use launch::TOOLS;
use locks::Locks;
use pulse::Health;
use waits::SidecarPorts;
pub use warm::Standbys;
use wrapped::WrappedRanks;

use super::context::Context;
use super::coordination::{Input, Peer, Remains, Resumption, Time, ToLeader};
use super::processes::{Starter, Stop};
use super::python::Package;
use super::system;
use super::system::memory::OomKills;
use super::system::volumes::Volumes;
use super::training::Progress;
use crate::protocol::{Environment, Facts, Failure};

/// A log that nobody reads must not hold up a restart.
const LAST_OUTPUT_PATIENCE: Duration = Duration::from_millis(200);
/// Nor must a slow reading of the progress.
const LAST_PROGRESS_PATIENCE: Duration = Duration::from_secs(2);

pub struct Start {
    pub context: Context,
    pub peers: Rc<Vec<Peer>>,
    pub facts: Facts,
    pub wrapped: WrappedRanks,
    /// The variables that the driver was started with.
    pub driver_env: OnceCell<Environment>,
    pub resumption: RefCell<Resumption>,
    sidecar_ports: RefCell<SidecarPorts>,
    inspection: Inspection,
    health: Health,
    volumes: Volumes,
    progress: Rc<Progress>,
    oom_kills: RefCell<OomKills>,
    locks: RefCell<Locks>,
    /// How many of the command's processes have yet to exit.
    running: Cell<u32>,
    /// When a process last wrote.
    last_output: Sender<Time>,
    /// How much the processes have written to the log.
    output_bytes: Cell<u64>,
    /// Has a receiver for each process whose output has not been read to its end.
    unread: Sender<()>,
    /// While the last values are being read, silence is no hang.
    awaits_result: Cell<bool>,
    /// Whether a traceback has just been written, and its rank is yet to be looked at.
    awaits_unwinding: Cell<bool>,
    stopping: Cell<bool>,
}

impl Start {
    pub fn new(context: Context, peers: Rc<Vec<Peer>>, restarts: u32) -> Rc<Self> {
        let mut facts = system::facts(&context.settings, &peers, restarts);
        facts.progress_url = context.monitor.url.clone();
        Rc::new(Self {
            progress: context.monitor.begin(restarts),
            volumes: Volumes::from_now(),
            context,
            peers,
            facts,
            wrapped: WrappedRanks::default(),
            driver_env: OnceCell::new(),
            resumption: RefCell::default(),
            sidecar_ports: RefCell::default(),
            inspection: Inspection::default(),
            health: Health::default(),
            oom_kills: OomKills::from_now().into(),
            locks: Locks::from_now().into(),
            running: Cell::new(0),
            last_output: Sender::default(),
            output_bytes: Cell::new(0),
            unread: Sender::default(),
            awaits_result: Cell::new(false),
            awaits_unwinding: Cell::new(false),
            stopping: Cell::new(false),
        })
    }

    /// `before` is the start before it, unless the pod has taken a new place since.
    pub async fn prepare(self: Rc<Self>, before: Option<Rc<Self>>, false_starts: u32) {
        let Context { settings, log, .. } = &self.context;
        let ran_elsewhere =
            settings.saved_assignment.as_ref().is_some_and(|saved| saved.past.prepared.is_some());
        let is_restart = before.is_some() || ran_elsewhere;
        let sidecar_ports = before.map(|before| before.sidecar_ports.take()).unwrap_or_default();
        if is_restart {
            log.tail.send_modify(Vec::clear);
            self.await_devices().await;
            self.await_sidecars(sidecar_ports).await;
        }
        if settings.replica == 0 {
            let resumption = self.choose_resumption(false_starts).await;
            if resumption != Resumption::default() {
                self.tell(ToLeader::Resuming(resumption.into()));
            }
        }
        if !self.is_stopping() {
            self.tell(match files::prepare(settings, &self.facts, is_restart) {
                Ok(()) => ToLeader::Prepared,
                Err(error) => ToLeader::Failed(self.context.setup_failure(&error)),
            });
        }
    }

    pub fn fail(&self, failure: Failure) {
        self.tell(ToLeader::Failed(failure));
    }

    pub fn finish(self: &Rc<Self>) {
        let start = self.clone();
        spawn_local(async move {
            start.tell_after_result(ToLeader::Finished { ranks: start.wrapped.succeeded().await }).await
        });
    }

    /// The leader may end the job on this news, so it first gets the last values, however long they take to read.
    async fn tell_after_result(&self, news: ToLeader) {
        self.awaits_result.set(true);
        self.progress.catch_up(true).await;
        self.awaits_result.set(false);
        self.report_progress();
        self.send_pulse();
        self.tell(news);
    }

    fn report_progress(&self) {
        let saved = Package::of(&self.context.settings).last_checkpoint();
        if let Some(update) =
            self.progress.news(saved.or_else(|| self.resumption.borrow().checkpoint.clone()))
        {
            self.context.input(Input::Local(ToLeader::Trained(update.into())));
        }
    }

    fn tell(&self, news: ToLeader) {
        if !self.is_stopping() {
            self.context.input(Input::Local(news));
        }
    }

    /// Tells the leader of what the ranks printed as they stopped.
    pub async fn report_last_progress(&self, remains: Remains) {
        if remains == Remains::Nothing {
            timeout(LAST_OUTPUT_PATIENCE, self.unread.closed()).await.ok();
        }
        timeout(LAST_PROGRESS_PATIENCE, self.progress.catch_up(true)).await.ok();
        self.report_progress();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.get()
    }

    /// Takes the next step of a stop. From the first on, no exit is reported.
    pub fn advance(&self, stop: &mut Stop) -> Remains {
        self.stopping.set(true);
        self.inspection.resume_launchers();
        let (settings, groups) = (&self.context.settings, self.wrapped.groups());
        let starter = match settings.orders.work.ranks {
            Some(_) => Starter::Wrapper(&groups),
            None if settings.has_remote_shell() => Starter::Driver,
            None => Starter::Agent,
        };
        self.locks.borrow_mut().note_held(settings);
        let remains = stop.advance(&self.context.children, starter);
        if remains == Remains::Nothing {
            for lock in self.locks.borrow_mut().delete(settings, &self.environment()) {
                self.context.log.say(format_args!("deleted the lock {lock:?}, whose holder has ended"));
            }
        }
        remains
    }
}
