//! The program that runs in every pod, around the user's command. It follows [`Orders`](crate::protocol::Orders)
//! and needs to know no framework to start or stop one.
//!
//! [`coordination`] decides, [`run`] feeds it, and the [`executor`] carries its decisions out. A [`start`] is one
//! launch of the ranks, [`processes`] stops them, [`training`] reads their progress, [`diagnosis`] reads where they
//! are, [`concerns`] finds what is wrong, [`python`] is its code inside them, and [`net`] connects the agents. The main
//! thread only coordinates: files and processes have [`threads`] of their own, and the [`gang::Fence`] holds if any of
//! them is stuck.

mod clock;
mod concerns;
mod context;
pub(crate) mod coordination;
mod diagnosis;
mod driver;
mod executor;
mod gang;
mod net;
mod output;
mod pod;
mod processes;
mod python;
mod run;
mod start;
mod system;
mod threads;
mod training;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::protocol::{EXEC_COMMAND, RANK_WRAPPER, REMOTE_SHELL, STACKS_COMMAND};

const USAGE: &str = "usage: muster-agent install PATH | run | stacks | exec RANK [COMMAND...] | --version";

/// The `muster-agent` program, under any of its names.
pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let named = |program: &str, path: &str| Path::new(program).file_name() == Path::new(path).file_name();
    // The second value is the exit code of an error. That of a remote shell is as ssh's.
    let (result, on_error) = match words[..] {
        [program, ref rest @ ..] if named(program, REMOTE_SHELL) || named(program, driver::SSH) => {
            (block_on(driver::remote_shell(rest)), 255)
        }
        [program, ..] if named(program, RANK_WRAPPER) => (block_on(driver::wrap_rank()), 1),
        [_, "run"] => (block_on(run::run()), 1),
        [_, STACKS_COMMAND] => (block_on(diagnosis::print()), 1),
        [_, EXEC_COMMAND, rank, ref command @ ..] => (processes::exec(rank, command), 1),
        [_, "install", path] => (install(Path::new(path)), 1),
        [_, gang::LOOK_UP, name] => (gang::print_addresses(name), 1),
        [_, "--version"] => (Ok(print(concat!("muster-agent ", env!("CARGO_PKG_VERSION")))), 1),
        [_, "--help" | "-h"] => (Ok(print(USAGE)), 1),
        _ => (Err(anyhow::anyhow!(USAGE)), 2),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        eprintln!("muster: {error:#}");
        on_error
    }))
}

fn print(line: &str) -> u8 {
    println!("{line}");
    0
}

fn block_on(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = threads::runtime()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, work);
    // A read of standard input may never return.
    runtime.shutdown_background();
    result
}

fn install(path: &Path) -> Result<u8> {
    let copy = || {
        pod::create_parent(path)?;
        // An earlier copy may be running, and could not be written to.
        fs::remove_file(path).ok();
        fs::copy(crate::process::path("self", "exe"), path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))
    };
    copy().with_context(|| format!("cannot install as {}", path.display()))?;
    Ok(0)
}
