//! One start of this replica's processes: their launch, and why they failed.

mod activity;
mod command;
mod devices;
mod files;
mod inspect;
mod locks;
mod storage;
mod watch;
mod wrapped;

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::rc::Rc;
use std::time::Duration;

use rustix::process::Pid;
use tokio::sync::oneshot;
use tokio::sync::watch::Sender;
use tokio::task::spawn_local;
use tokio::time::timeout;

pub use command::{cannot_start, piped_command};
use inspect::Inspection;
use locks::Locks;
use wrapped::WrappedRanks;

use super::clock::now;
use super::context::Context;
use super::coordination::{Input, Peer, Remains, Time, ToLeader, failure};
use super::gang::Fence;
use super::memory::OomKills;
use super::output::{Author, Drawn, Output, Sink, Unfinished};
use super::processes::{Starter, Stop};
use super::training::Progress;
use crate::process::exit_code;
use crate::protocol::{Awaited, Cause, Command, Environment, Facts, Failure, Launch, RestartWait, StartMode};

/// The folder of a driver's remote shell and rank wrapper.
pub const TOOLS: &str = "/muster/bin";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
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
    daemon: Cell<Option<Pid>>,
    inspection: Inspection,
    progress: Rc<Progress>,
    oom_kills: RefCell<OomKills>,
    locks: RefCell<Locks>,
    running: Cell<u32>,
    /// When a process last wrote.
    last_output: Sender<Time>,
    /// How much the processes have written to the log.
    output_bytes: Cell<u64>,
    /// Has a receiver for each process whose output has not been read to its end.
    unread: Sender<()>,
    /// While the last values are being read, silence is no hang.
    awaits_result: Cell<bool>,
    stopping: Cell<bool>,
}

impl Start {
    pub fn new(context: Context, peers: Rc<Vec<Peer>>, facts: Facts) -> Rc<Self> {
        Rc::new(Self {
            progress: context.monitor.begin(facts.restarts),
            context,
            peers,
            facts,
            wrapped: WrappedRanks::default(),
            driver_env: OnceCell::new(),
            daemon: Cell::new(None),
            inspection: Inspection::default(),
            oom_kills: OomKills::from_now().into(),
            locks: Locks::from_now().into(),
            running: Cell::new(0),
            last_output: Sender::default(),
            output_bytes: Cell::new(0),
            unread: Sender::default(),
            awaits_result: Cell::new(false),
            stopping: Cell::new(false),
        })
    }

    pub async fn prepare(self: Rc<Self>, is_restart: bool) {
        let Context { settings, log, .. } = &self.context;
        if is_restart {
            log.tail.send_modify(Vec::clear);
            let (work, wait) = (&settings.orders.work, |awaited| RestartWait::of(settings.replica, awaited));
            if !work.shares_devices {
                devices::await_free(&work.devices, log, || {
                    self.tell(ToLeader::Waiting(wait(Awaited::Device)))
                })
                .await;
            }
            let awaits_port =
                |port| self.tell(ToLeader::Waiting(RestartWait { port, ..wait(Awaited::Sidecar) }));
            self.context.sidecar_ports.await_listening(log, awaits_port).await;
        }
        if !self.is_stopping() {
            self.tell(match files::prepare(settings, &self.facts, is_restart) {
                Ok(()) => ToLeader::Prepared,
                Err(error) => ToLeader::Failed(self.context.setup_failure(&error)),
            });
        }
    }

    /// Starts this replica's share of the command, and says whether it could.
    pub fn launch(self: &Rc<Self>, fence: &Fence) -> bool {
        let settings = &self.context.settings;
        let processes = match settings.orders.work.start {
            StartMode::EachSlot => settings.slots(),
            StartMode::EachReplica => 1,
            StartMode::Leader => u32::from(settings.replica == 0),
        };
        spawn_local(self.clone().watch_output());
        spawn_local(self.clone().watch_steps());
        // Starting a process can block, so the lease may end between any two.
        let check_lease =
            || if fence.is_overdue() { Err(failure(Cause::Lost, settings.replica, "")) } else { Ok(()) };
        let launched = check_lease().and_then(|()| self.launch_daemon()).and_then(|()| {
            (0..processes).try_for_each(|slot| check_lease().and_then(|()| self.launch_slot(slot)))
        });
        if let Err(failure) = &launched {
            self.fail(failure.clone());
        }
        launched.is_ok()
    }

    fn launch_slot(self: &Rc<Self>, slot: u32) -> Result<(), Failure> {
        let settings = &self.context.settings;
        let facts = self.facts.at(settings.replica, slot, settings.slots());
        let is_one_rank = match settings.orders.work.start {
            StartMode::EachSlot => true,
            StartMode::EachReplica => settings.slots() == 1,
            StartMode::Leader => false,
        };
        let rank = is_one_rank.then_some(facts.rank);
        let (pid, exit, mut output) = self.spawn(self.command(&facts)?, rank)?;
        self.inspection.note_launch(pid, rank);

        self.running.update(|running| running + 1);
        let start = self.clone();
        spawn_local(async move {
            if let Ok(status) = output.until(exit).await {
                if rank.is_some()
                    || status.success() && start.context.settings.orders.work.start != StartMode::Leader
                {
                    start.note_exit(facts.rank, exit_code(status));
                }
                if !status.success() {
                    start.fail(start.explain(status, rank, &output));
                }
            }
            start.running.update(|running| running - 1);
            if start.running.get() == 0 {
                start.finish();
            }
            output.finish().await;
        });
        Ok(())
    }

    fn launch_daemon(self: &Rc<Self>) -> Result<(), Failure> {
        let work = &self.context.settings.orders.work;
        if work.daemon.is_empty() {
            return Ok(());
        }
        let launch = Launch { command: work.daemon.clone(), env: work.launch.env.clone() };
        let command = self.context.resolve(&launch, &self.facts, &self.context.settings.environment)?;
        let (pid, exit, mut output) = self.spawn(command, None)?;
        self.daemon.set(Some(pid));
        let start = self.clone();
        spawn_local(async move {
            if let Ok(status) = output.until(exit).await {
                start.fail(start.explain(status, None, &output));
            }
            start.daemon.set(None);
            output.finish().await;
        });
        Ok(())
    }

    fn spawn(
        self: &Rc<Self>,
        Command { words, env }: Command,
        rank: Option<u32>,
    ) -> Result<(Pid, oneshot::Receiver<ExitStatus>, Output), Failure> {
        let cannot_start = |error| cannot_start(self.context.settings.replica, &words, &error);
        let (mut command, pipes) = piped_command(&words, &env).map_err(cannot_start)?;
        let stdin =
            if self.context.settings.orders.work.interactive { Stdio::inherit() } else { Stdio::null() };
        let (child, exit) = self.context.children.spawn(command.stdin(stdin)).map_err(cannot_start)?;
        Ok((Pid::from_child(&child), exit, self.output(pipes, rank).map_err(cannot_start)?))
    }

    /// The orders' command for one process of this replica.
    pub fn command(&self, facts: &Facts) -> Result<Command, Failure> {
        let settings = &self.context.settings;
        let mut command = self.context.resolve(&settings.orders.work.launch, facts, &settings.environment)?;
        if settings.has_remote_shell() {
            let path = command.env.get("PATH").or(settings.environment.get("PATH"));
            let path =
                format!("{}:{}", settings.path(TOOLS).display(), path.map_or(DEFAULT_PATH, String::as_str));
            command.env.insert("PATH".into(), path);
        }
        Ok(command)
    }

    /// Every variable that the orders' command has in this replica.
    pub fn environment(&self) -> Environment {
        let mut env = self.context.settings.environment.clone();
        env.extend(self.command(&self.facts).map(|command| command.env).unwrap_or_default());
        env
    }

    pub fn output(self: &Rc<Self>, pipes: [OwnedFd; 2], rank: Option<u32>) -> io::Result<Output> {
        let Context { settings, log, archive, .. } = &self.context;
        let (logs, Facts { replica, restarts, .. }) = (&settings.orders.logs, &self.facts);
        let author = match rank {
            Some(rank) if settings.slots() > 1 && logs.omit_rank_prefix => Author::Unmarked(rank),
            Some(rank) if settings.slots() > 1 => Author::Rank(rank),
            _ => Author::Only,
        };
        let name = rank.map_or(format!("replica-{replica}"), |rank| format!("rank-{rank}"));
        let file = format!("start-{}/{name}.log", u64::from(*restarts) + 1);
        let (start, mut watch) = (self.clone(), self.progress.watch(rank.unwrap_or(self.facts.rank)));
        self.note_output(rank, &[]);
        let (mut drawn, unread) = (Drawn::default(), self.unread.subscribe());
        let observe = move |stream, bytes: &[u8]| {
            let _held = &unread;
            start.output_bytes.update(|count| count + bytes.len() as u64);
            if drawn.is_news(bytes) {
                start.last_output.send_replace(now());
                start.note_output(rank, bytes);
            }
            watch(stream, bytes);
        };
        let file = archive.as_ref().map(|archive| archive.file(&file));
        let unfinished = match settings.orders.work.interactive {
            true => Unfinished::Prompt,
            false if logs.bars_as_lines => Unfinished::BarAsLine,
            false => Unfinished::AsWritten,
        };
        let sink = Sink { log: log.clone(), author, file, unfinished };
        Output::new(pipes, sink, Box::new(observe))
    }

    /// Says why a process failed.
    pub fn explain(&self, status: ExitStatus, rank: Option<u32>, output: &Output) -> Failure {
        let settings = &self.context.settings;
        let code = exit_code(status);
        // A kill for memory may have hit a child, so in a pod it can explain any code that the user has not
        // listed. Outside a pod it may have hit an unrelated process.
        let may_be_oom =
            code == Failure::KILLED || (settings.in_pod() && !settings.policy().has_rule_for_exit_code(code));
        let cause = match status.signal() {
            _ if may_be_oom && self.oom_kills.borrow_mut().any_recent() => Cause::OutOfMemory,
            Some(_) => Cause::Signal,
            None => Cause::Exit,
        };
        let message = files::read_failure_file(settings, &self.facts).unwrap_or_else(|| output.last_lines());
        Failure { rank, exit_code: Some(code), ..failure(cause, settings.replica, message) }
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
        self.tell(news);
    }

    fn report_progress(&self) {
        if let Some(update) = self.progress.news() {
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
            None => self.daemon.get().map_or(Starter::Agent, Starter::AgentWithDaemon),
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
