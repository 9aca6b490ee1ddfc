//! What the agent asks of the kernel and the image about its own container.

pub mod calls;
pub mod memory;
pub mod mounts;
pub mod volumes;

use std::net::IpAddr;
use std::{fs, io};

use futures::stream::{self, BoxStream, SelectAll, StreamExt};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, getuid, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::coordination::Peer;
use super::pod::Settings;
use crate::protocol::Facts;

/// The facts of one start in this replica.
pub fn facts(settings: &Settings, peers: &[Peer], restarts: u32) -> Facts {
    let hosts = peers.iter().map(|peer| &peer.address);
    let sharing = if settings.orders.work.share.is_some() { peers } else { &[] };
    let mut facts = Facts::new(hosts, &Vec::from_iter(sharing.iter().map(|peer| peer.share.clone())));
    facts.restarts = restarts;
    facts.root.clone_from(&settings.root);
    facts.shared_ports = !settings.in_pod();
    facts.cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
    facts.user = user().unwrap_or(facts.user);
    facts.interface = interface(settings).unwrap_or(facts.interface);
    let mut folders = settings.environment.get("PATH").into_iter().flat_map(std::env::split_paths);
    facts.open_mpi_4 = settings.has_remote_shell() && folders.any(|folder| folder.join("orted").exists());
    facts.at(settings.replica, 0, settings.slots())
}

/// Read by hand: the C library would load the image's modules into this static program.
fn user() -> Option<String> {
    let uid = getuid().as_raw().to_string();
    let users = fs::read_to_string("/etc/passwd").ok()?;
    let entry = users.lines().find(|entry| entry.split(':').nth(2) == Some(&uid))?;
    entry.split(':').next().map(str::to_owned)
}

fn interface(settings: &Settings) -> Option<String> {
    if !settings.in_pod() {
        return Some("lo".into());
    }
    let address: IpAddr = settings.address.parse().ok()?;
    let interfaces = if_addrs::get_if_addrs().ok()?;
    interfaces.into_iter().find(|interface| interface.ip() == address).map(|interface| interface.name)
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub type Signals = SelectAll<BoxStream<'static, Signal>>;

pub fn catch_signals(signals: &[Signal]) -> io::Result<Signals> {
    let catch = |caught: Signal| {
        let mut arrivals = signal(SignalKind::from_raw(caught.as_raw()))?;
        Ok(stream::poll_fn(move |context| arrivals.poll_recv(context)).map(move |()| caught).boxed())
    };
    signals.iter().copied().map(catch).collect()
}

/// Raises the limit on open files no further than needed, since the ranks inherit it.
pub fn allow_open_files(needed: u64) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let allowed = maximum.map_or(needed, |maximum| maximum.min(needed));
    if current.is_some_and(|current| current < allowed) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(allowed), maximum }).ok();
    }
}
