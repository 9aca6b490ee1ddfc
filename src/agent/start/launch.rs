//! Launches the processes of one start, carries their output, and explains their failures.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{ExitStatus, Stdio};
use std::rc::Rc;

use tokio::task::spawn_local;

use super::{Start, cannot_start, piped_command};
use crate::agent::clock::now;
use crate::agent::context::Context;
use crate::agent::coordination::failure;
use crate::agent::output::{Author, Drawn, Output, Sink, Unfinished};
use crate::agent::processes::Role;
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
        if !work.daemon.is_empty() {
            let launch = Launch { command: work.daemon.clone(), env: work.launch.env.clone() };
            let command = self.context.resolve(&launch, &self.facts, &settings.environment)?;
            self.spawn(command, Role::Daemon)?;
        }
        let (processes, are_ranks) = match work.start {
            StartMode::EachSlot => (settings.slots(), true),
            StartMode::EachReplica => (1, settings.slots() == 1),
            StartMode::Leader => (u32::from(settings.replica == 0), false),
        };
        for slot in 0..processes {
            let facts = self.facts.at(settings.replica, slot, settings.slots());
            let role = if are_ranks { Role::Rank(facts.rank) } else { Role::Launcher };
            self.spawn(self.command(&facts)?, role)?;
            self.running.update(|running| running + 1);
        }
        Ok(())
    }

    fn spawn(self: &Rc<Self>, Command { words, env }: Command, role: Role) -> Result<(), Failure> {
        let settings = &self.context.settings;
        // Starting a process can block, so the lease may end between any two.
        if self.context.fence.is_overdue() {
            return Err(failure(Cause::Lost, settings.replica, ""));
        }
        let cannot_start = |error| cannot_start(settings.replica, &words, &error);
        let (mut command, pipes) = piped_command(&words, &env).map_err(cannot_start)?;
        command.stdin(if settings.orders.work.interactive { Stdio::inherit() } else { Stdio::null() });
        let (_, exit) = self.context.children.spawn(&mut command, role).map_err(cannot_start)?;
        let (start, mut output) = (self.clone(), self.output(pipes, role.rank()).map_err(cannot_start)?);
        spawn_local(async move {
            if let Ok(status) = output.until(exit).await {
                start.ended(role, status, &output);
            }
            output.finish().await;
        });
        Ok(())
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
        let settings = &self.context.settings;
        let mut command = self.context.resolve(&settings.orders.work.launch, facts, &settings.environment)?;
        if settings.has_remote_shell() {
            let path = command.env.get("PATH").or(settings.environment.get("PATH"));
            let path = path.map_or(DEFAULT_PATH, String::as_str);
            command.env.insert("PATH".into(), format!("{}{TOOLS}:{path}", settings.root));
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
