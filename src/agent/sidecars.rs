//! Holds a restart back while a sidecar is down. The agent cannot see other containers, but it shares their ports.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::output::Log;
use super::processes::{listening_sockets, sockets_of};
use crate::process;

/// The kubelet's first two restarts of a container fit in this.
const PATIENCE: Duration = Duration::from_secs(60);
/// From here on the kernel chooses the port, so a restarted sidecar would have another.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// The ports that have been seen to listen, and whether each has always been another container's.
#[derive(Default)]
pub struct SidecarPorts(RefCell<BTreeMap<u16, bool>>);

impl SidecarPorts {
    pub fn observe(&self) {
        let before = listening_sockets("self");
        let own = BTreeSet::from_iter(process::all().iter().flat_map(|process| sockets_of(process.pid)));
        // A socket that a rank opened or closed meanwhile is in only one of the two lists.
        let steady = listening_sockets("self").into_iter().filter(|listener| before.contains(listener));
        for (socket, port) in steady.filter(|(_, port)| *port < FIRST_EPHEMERAL_PORT) {
            *self.0.borrow_mut().entry(port).or_insert(true) &= !own.contains(&socket);
        }
    }

    pub async fn await_listening(&self, log: &Log, on_wait: impl FnOnce(u16)) {
        let expected = BTreeSet::from_iter(
            self.0.take().into_iter().filter_map(|(port, foreign)| foreign.then_some(port)),
        );
        let closed = || {
            let open = BTreeSet::from_iter(listening_sockets("self").into_iter().map(|(_, port)| port));
            expected.difference(&open).next().copied()
        };
        let Some(port) = expected.first().and_then(|_| closed()) else { return };
        on_wait(port);
        log.say(format_args!(
            "waiting up to {} s for a sidecar to listen on port {port} again",
            PATIENCE.as_secs()
        ));
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline && closed().is_some() {
            sleep(Duration::from_millis(200)).await;
        }
    }
}
