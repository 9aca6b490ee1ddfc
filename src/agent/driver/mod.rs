//! What a driver such as `mpirun` needs: a remote shell, and a wrapper for its ranks.
//!
//! Both are the agent under another name, and talk only to their own replica's agent, over a Unix socket.

mod ranks;
mod remote;
mod shell;
mod wrapper;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result};
use futures::stream::{self, Stream, StreamExt};
use rustix::process::{Pid, Signal, test_kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

pub use remote::{Request, execute};
pub use shell::remote_shell;
pub use wrapper::wrap_rank;

use super::net::{Tls, receive, send};
use super::round::Round;
use super::run::Agent;
use crate::protocol::{Environment, HOME, RANK_WRAPPER, REMOTE_SHELL, ROOT_VARIABLE};

/// The remote shell again, for tools that call it by this name.
pub const SSH: &str = "/muster/bin/ssh";
const TOOLS: &str = "/muster/bin";
const SOCKET_FILE: &str = "agent.sock";
/// The root of the replica in which a remote command runs, outside a pod. The driver has no such variable,
/// so an MPI that copies the driver's over the remote ones leaves it alone.
const REMOTE_ROOT_VARIABLE: &str = "MUSTER_REMOTE_ROOT";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The first message on the Unix socket.
#[derive(Serialize, Deserialize)]
enum Call {
    Shell { host: String, line: String },
    Rank { env: Environment },
}

/// What a round knows of its driver's doings in this replica.
#[derive(Default)]
pub struct Driven {
    /// The variables that the driver was started with.
    driver_env: OnceCell<Environment>,
    ranks: RefCell<BTreeSet<u32>>,
    groups: RefCell<Vec<Pid>>,
    succeeded: Cell<u32>,
    /// Has a receiver for each rank whose end is not yet known.
    supervised: watch::Sender<()>,
}

impl Driven {
    /// How many ranks have exited 0. A driver may exit a moment before the ranks that it killed.
    pub async fn succeeded(&self) -> u32 {
        timeout(Duration::from_millis(500), self.supervised.closed()).await.ok();
        self.succeeded.get()
    }

    /// The process groups of the ranks that are alive.
    pub fn groups(&self) -> Vec<Pid> {
        self.groups.borrow_mut().retain(|group| test_kill_process_group(*group).is_ok());
        self.groups.borrow().clone()
    }
}

/// Gives the agent its other names, and answers their calls.
pub fn install(agent: &Rc<Agent>, tls: Tls) -> Result<()> {
    let settings = &agent.settings;
    let install = || {
        fs::create_dir_all(settings.path(TOOLS))?;
        fs::remove_file(settings.path(HOME).join(SOCKET_FILE)).ok();
        for name in [REMOTE_SHELL, RANK_WRAPPER, SSH] {
            fs::remove_file(settings.path(name)).ok();
            symlink(env::current_exe()?, settings.path(name))?;
        }
        UnixListener::bind(socket_path(&fs::File::open(settings.path(HOME))?))
    };
    let listener = install().with_context(|| format!("cannot write to {}", settings.path(HOME).display()))?;
    let agent = agent.clone();
    spawn_local(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(spawn_local(answer(agent.clone(), tls.clone(), stream))),
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        }
    });
    Ok(())
}

pub fn put_tools_on_path(agent: &Agent, env: &mut Environment) {
    let path = env.get("PATH").or(agent.environment.get("PATH")).map_or(DEFAULT_PATH, String::as_str);
    env.insert("PATH".into(), format!("{}:{path}", agent.settings.path(TOOLS).display()));
}

async fn answer(agent: Rc<Agent>, tls: Tls, mut stream: UnixStream) -> io::Result<()> {
    let call = receive(&mut stream).await?;
    let Some(round) = agent.round.borrow().clone() else { return Ok(()) };
    match call {
        Call::Shell { host, line } => remote::forward(&round, &tls, &host, line, stream).await,
        Call::Rank { env } => ranks::supervise(&round, env, stream).await,
    }
}

/// The root of the replica in which this process was started.
fn own_root() -> PathBuf {
    env::var_os(REMOTE_ROOT_VARIABLE).or_else(|| env::var_os(ROOT_VARIABLE)).unwrap_or_default().into()
}

/// Calls the agent of the replica with this root.
async fn call(root: &Path, call: &Call) -> Result<UnixStream> {
    let connect = async {
        let home = fs::File::open(format!("{}{HOME}", root.display()))?;
        // This one waits when the agent has a queue; the runtime's would fail.
        let stream = std::os::unix::net::UnixStream::connect(socket_path(&home))?;
        stream.set_nonblocking(true)?;
        let mut stream = UnixStream::from_std(stream)?;
        send(&mut stream, call).await.map(|()| stream)
    };
    connect.await.context("cannot reach this replica's agent")
}

/// A socket's path must be short, and the root may not be.
fn socket_path(home: &fs::File) -> String {
    format!("/proc/self/fd/{}/{SOCKET_FILE}", home.as_raw_fd())
}

/// All the variables of the driver, or of a remote command in this replica.
fn own_environment(round: &Round) -> Environment {
    let mut env = round.agent.environment.clone();
    env.extend(round.command(&round.facts).map(|command| command.env).unwrap_or_default());
    env
}

fn driver_environment(round: &Round) -> &Environment {
    round.driven.driver_env.get_or_init(|| own_environment(round))
}

/// The signals that a stand-in catches, to pass them on to the process that it stands for.
fn catch_signals() -> io::Result<impl Stream<Item = Signal> + Unpin> {
    let catch = |caught: Signal| {
        let mut arrivals = signal(SignalKind::from_raw(caught.as_raw()))?;
        Ok(stream::poll_fn(move |context| arrivals.poll_recv(context)).map(move |()| caught))
    };
    let signals = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];
    signals.into_iter().map(catch).collect::<io::Result<Vec<_>>>().map(stream::select_all)
}
