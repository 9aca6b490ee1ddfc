//! What a replica does once, before it joins its gang: unpack the job's code, and run its `setup`.

use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context as _, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::time::timeout;

use super::settings::Settings;
use crate::agent::context::Context;
use crate::agent::coordination::failure;
use crate::agent::output::{Author, Output, Sink, Unfinished};
use crate::agent::processes::Role;
use crate::agent::start::{cannot_start, piped_command};
use crate::agent::system;
use crate::code;
use crate::process::exit_code;
use crate::protocol::{CODE, CODE_PARTS, Cause, Code, Command, Failure, Setup};

/// A process that has left the group may hold the pipes open.
const LAST_OUTPUT_PATIENCE: Duration = Duration::from_secs(1);

pub async fn set_up(context: &Context) -> Result<(), Failure> {
    let settings = &context.settings;
    if let Some(code) = &settings.orders.work.code {
        unpack(settings, code)
            .context("cannot unpack the code")
            .map_err(|error| context.setup_failure(&error))?;
        enter(settings, code)?;
    }
    match &settings.orders.work.setup {
        Some(setup) => run(context, setup).await,
        None => Ok(()),
    }
}

fn unpack(settings: &Settings, code: &Code) -> Result<()> {
    let parts = (0..code.parts).map(|part| fs::read(settings.path(CODE_PARTS).join(part.to_string())));
    code::unpack(&parts.collect::<Result<Vec<_>, _>>()?.concat(), &code.sha256, &settings.path(CODE))
}

/// Every process inherits the agent's folder.
fn enter(settings: &Settings, code: &Code) -> Result<(), Failure> {
    let Some(folder) = &code.working_dir else { return Ok(()) };
    env::set_current_dir(settings.path(CODE).join(folder)).map_err(|_| {
        let message = format!("the code has no folder {folder:?}: correct spec.workingDir");
        failure(Cause::Unrunnable, settings.replica, message)
    })
}

async fn run(context: &Context, setup: &Setup) -> Result<(), Failure> {
    let Context { settings, log, archive, children, .. } = context;
    let mut inherited = settings.environment.clone();
    inherited.retain(|name, _| !setup.hidden.contains(name));
    let Command { words, env } =
        context.resolve(&setup.launch, &system::facts(settings, &[], 0), &inherited)?;
    let cannot_start = |error| {
        let failed = cannot_start(settings.replica, &words, &error);
        failure(failed.cause, settings.replica, format!("in spec.setup, {}", failed.message))
    };

    let (mut command, pipes) = piped_command(&words, &env).map_err(cannot_start)?;
    for name in &setup.hidden {
        command.env_remove(name);
    }
    let (child, exit) = children.spawn(command.stdin(Stdio::null()), Role::Other).map_err(cannot_start)?;
    // Ends what `setup` leaves running. Otherwise a server would live until the first restart, and no longer.
    let group = scopeguard::guard(Pid::from_child(&child), |id| _ = kill_process_group(id, Signal::KILL));
    drop(command);
    let name =
        settings.spare.map_or(format!("replica-{}", settings.replica), |number| format!("spare-{number}"));
    let file = archive.as_ref().map(|archive| archive.file(&format!("setup/{name}.log")));
    let unfinished =
        if settings.orders.logs.bars_as_lines { Unfinished::BarAsLine } else { Unfinished::AsWritten };
    let sink = Sink { log: log.clone(), author: Author::Only, file, unfinished };
    let mut output = Output::new(pipes, sink, Box::new(|_, _| {})).map_err(cannot_start)?;

    let status = output.until(exit).await.map_err(|error| context.setup_failure(&error.into()))?;
    drop(group);
    let last_lines = output.last_lines();
    timeout(LAST_OUTPUT_PATIENCE, output.finish()).await.ok();
    if status.success() {
        return Ok(());
    }
    Err(Failure { exit_code: Some(exit_code(status)), ..failure(Cause::Setup, settings.replica, last_lines) })
}
