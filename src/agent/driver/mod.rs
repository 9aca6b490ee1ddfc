//! What a driver such as `mpirun` needs: a remote shell, and a wrapper for its ranks.
//!
//! Both are the agent under another name, and talk only to their own replica's agent, over a Unix socket.

mod ranks;
mod remote;
mod shell;
mod wrapper;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::sleep;

pub use remote::execute;
pub use shell::remote_shell;
pub use wrapper::wrap_rank;

use super::net::{Tls, frames, local, receive, send};
use super::pod::Settings;
use super::start::{Start, TOOLS};
use crate::protocol::{Environment, HOME, RANK_WRAPPER, REMOTE_SHELL, ROOT_VARIABLE};

/// The remote shell again, for tools that call it by this name.
pub const SSH: &str = "/muster/bin/ssh";
const SOCKET_FILE: &str = "agent.sock";
/// The root of the replica in which a remote command runs, outside a pod. The driver has no such variable,
/// so an MPI that copies the driver's over the remote ones leaves it alone.
const REMOTE_ROOT_VARIABLE: &str = "MUSTER_REMOTE_ROOT";

/// What the remote shell and the rank wrapper pass on to their command.
const PASSED_ON: &[Signal] =
    &[Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];

/// The first message on the Unix socket.
#[derive(Serialize, Deserialize)]
enum Call {
    Shell { host: String, line: String },
    Rank { env: Environment },
}

/// Gives the agent its other names, and answers their calls for the current start.
pub fn serve(settings: &Settings, current: watch::Receiver<Option<Rc<Start>>>) -> Result<()> {
    let tls = settings.tls()?;
    let listener =
        install(settings).with_context(|| format!("cannot write to {}", settings.path(HOME).display()))?;
    spawn_local(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(spawn_local(answer(current.borrow().clone(), tls.clone(), stream))),
                // Out of descriptors, most likely.
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        }
    });
    Ok(())
}

fn install(settings: &Settings) -> io::Result<UnixListener> {
    fs::create_dir_all(settings.path(TOOLS))?;
    for name in [REMOTE_SHELL, RANK_WRAPPER, SSH] {
        fs::remove_file(settings.path(name)).ok();
        symlink(env::current_exe()?, settings.path(name))?;
    }
    local::listen(&settings.path(HOME), SOCKET_FILE)
}

async fn answer(start: Option<Rc<Start>>, tls: Tls, stream: UnixStream) -> io::Result<()> {
    let mut caller = frames(stream);
    match (receive(&mut caller).await?, start) {
        (Call::Shell { host, line }, Some(start)) => remote::forward(&start, &tls, &host, line, caller).await,
        (Call::Rank { env }, Some(start)) => ranks::supervise(&start, env, caller).await,
        (_, None) => Ok(()),
    }
}

/// The root of the replica in which this process was started.
fn own_root() -> PathBuf {
    env::var_os(REMOTE_ROOT_VARIABLE).or_else(|| env::var_os(ROOT_VARIABLE)).unwrap_or_default().into()
}

/// Calls the agent of the replica with this root.
async fn call(root: &Path, call: &Call) -> Result<UnixStream> {
    let connect = async {
        let mut stream = local::connect(format!("{}{HOME}", root.display()).as_ref(), SOCKET_FILE)?;
        send(&mut stream, call).await.map(|()| stream)
    };
    connect.await.context("cannot reach this replica's agent")
}
