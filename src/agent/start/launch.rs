//! Launches the processes of one start, carries their output, and explains their failures.

use std::os::fd::OwnedFd;
use std::process::{ExitStatus, Stdio};
use std::rc::Rc;
use std::{fs, io};

use anyhow::Context as _;
use tokio::task::spawn_local;

use super::{Start, cannot_start, piped_command};
use crate::agent::clock::now;
use crate::agent::context::Context;
use crate::agent::coordination::{Resumption, failure};
use crate::agent::output::{Author, Drawn, Output, Sink, Unfinished};
use crate::agent::processes::{Exit, Role, Standby};
use crate::agent::python::{Package, imports_file_of};
use crate::process::exit_code;
use crate::protocol::{Cause, Command, Environment, Facts, Failure, Launch, StartMode};

/// The folder of a driver's remote shell and rank wrapper.
pub const TOOLS: &str = "/muster/bin";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

impl Start {
    /// Starts this replica's share of the command.
    pub fn launch(self: &Rc<Self>) -> Result<(), Failure> {
        spawn_local(self.clone().watch_output());
        spawn_local(self.clone().watch_steps());
        let settings = &self.context.settings;
        let work = &settings.orders.work;
        // Ranks with the package would wait for those without it.
        let installed = Package::of(settings).install(&self.resumption.borrow());
        installed
            .context("cannot write muster's Python package")
            .map_err(|error| self.context.setup_failure(&error))?;
        if !work.daemon.is_empty() {
            let launch = Launch { command: work.daemon.clone(), env: work.launch.env.clone() };
            let command = self.context.resolve(&launch, &self.facts, &settings.environment)?;
            self.spawn(&command, Role::Daemon, None)?;
        }
        let are_ranks = work.start == StartMode::EachSlot
            || (work.start == StartMode::EachReplica && settings.slots() == 1);
        let mut standbys = self.context.standbys.waiting.take();
        for slot in 0..self.process_count() {
            let facts = self.facts.at(settings.replica, slot, settings.slots());
            let role = if are_ranks { Role::Rank(facts.rank) } else { Role::Launcher };
            let mut command = self.command(&facts)?;
            self.ask_for_imports(&mut command, slot);
            self.spawn(&command, role, standbys.remove(&slot))?;
            self.running.update(|running| running + 1);
        }
        Ok(())
    }

    /// How many times the command starts in this replica.
    pub(super) fn process_count(&self) -> u32 {
        let settings = &self.context.settings;
        match settings.orders.work.start {
            StartMode::EachSlot => settings.slots(),
            StartMode::EachReplica => 1,
            StartMode::Leader => u32::from(settings.replica == 0),
        }
    }

    fn spawn(
        self: &Rc<Self>,
        command: &Command,
        role: Role,
        standby: Option<Standby>,
    ) -> Result<(), Failure> {
        let Context { settings, children, fence, .. } = &self.context;
        // Starting a process can block, so the lease may end between any two.
        if fence.is_overdue() {
            return Err(failure(Cause::Lost, settings.replica, ""));
        }
        let cannot_start = |error| cannot_start(settings.replica, &command.words, &error);
        let release = |standby: Standby| standby.release(children, &self.with_inherited(command), role);
        let (exit, pipes) = match standby.and_then(release) {
            Some(warm) => warm,
            None => self.spawn_cold(command, role).map_err(cannot_start)?,
        };
        let (start, mut output) = (self.clone(), self.output(pipes, role.rank()).map_err(cannot_start)?);
        spawn_local(async move {
            if let Ok(status) = output.until(exit).await {
                start.ended(role, status, &output);
            }
            output.finish().await;
        });
        Ok(())
    }

    fn spawn_cold(&self, Command { words, env }: &Command, role: Role) -> io::Result<(Exit, [OwnedFd; 2])> {
        // An earlier process's list may be of other code.
        if let Some(list) = imports_file_of(env) {
            fs::remove_file(list).ok();
        }
        let (mut command, pipes) = piped_command(words, env)?;
        let is_interactive = self.context.settings.orders.work.interactive;
        command.stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() });
        Ok((self.context.children.spawn(&mut command, role)?.1, pipes))
    }

    fn ended(self: &Rc<Self>, role: Role, status: ExitStatus, output: &Output) {
        if role == Role::Daemon {
            return self.fail(self.explain(status, None, output));
        }
        if let Role::Rank(rank) = role {
            self.note_exit(rank, exit_code(status));
        } else if status.success() && self.context.settings.orders.work.start == StartMode::EachReplica {
            self.note_exit(self.facts.rank, 0);
        }
        if !status.success() {
            self.fail(self.explain(status, role.rank(), output));
        }
        self.running.update(|running| running - 1);
        if self.running.get() == 0 {
            self.finish();
        }
    }

    /// The orders' command for one process of this replica.
    pub fn command(&self, facts: &Facts) -> Result<Command, Failure> {
        self.command_with(facts, &self.resumption.borrow())
    }

    pub(super) fn command_with(&self, facts: &Facts, resumption: &Resumption) -> Result<Command, Failure> {
        let settings = &self.context.settings;
        let launch =
            resumption.applied_to(&settings.orders.work.launch, settings.orders.work.ranks.is_none());
        let mut command = self.resolve(&launch, facts, &settings.environment)?;
        if settings.has_remote_shell() {
            let path = command.env.get("PATH").or(settings.environment.get("PATH"));
            let path = path.map_or(DEFAULT_PATH, String::as_str);
            command.env.insert("PATH".into(), format!("{}{TOOLS}:{path}", settings.root));
        }
        Ok(command)
    }

    /// A process of the job's, with the Python package unless nothing needs it.
    pub fn resolve(
        &self,
        launch: &Launch,
        facts: &Facts,
        inherited: &Environment,
    ) -> Result<Command, Failure> {
        let mut command = self.context.resolve(launch, facts, inherited)?;
        if self.wants_standbys() || !self.resumption.borrow().settings.manual {
            Package::of(&self.context.settings).add_to_path(&mut command.env, inherited);
        }
        Ok(command)
    }

    /// Every variable that the orders' command has in this replica.
    pub fn environment(&self) -> Environment {
        self.with_inherited(&self.command(&self.facts).unwrap_or_default()).env
    }

    pub(super) fn with_inherited(&self, Command { words, env }: &Command) -> Command {
        let inherited = self.context.settings.environment.clone();
        Command { words: words.clone(), env: inherited.into_iter().chain(env.clone()).collect() }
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
                start.note_traceback(bytes);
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
}
