//! What a restart waits for: devices that are still open, and sidecars that are down.

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::process::getpid;
use tokio::time::{Instant, sleep};

use super::Start;
use crate::agent::coordination::ToLeader;
use crate::agent::processes::open_files::{device, listening_ports, sockets};
use crate::process;
use crate::protocol::{Awaited, RestartWait};

/// Whatever holds a device for longer is not about to let go, and may not be in the ranks' way at all.
const DEVICE_PATIENCE: Duration = Duration::from_secs(30);
/// The kubelet's first two restarts of a container fit in this.
const SIDECAR_PATIENCE: Duration = Duration::from_secs(60);
/// From here on the kernel chooses the port, so a restarted sidecar would have another.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// The ports that have been seen to listen, and whether each has always been another container's.
/// The agent cannot see other containers, but it shares their ports.
#[derive(Default)]
pub struct SidecarPorts(BTreeMap<u16, bool>);

impl SidecarPorts {
    pub fn observe(&mut self) {
        let before = listening_ports(getpid());
        let own = Vec::from_iter(process::all().iter().flat_map(|process| sockets(process.pid)));
        for (socket, port) in listening_ports(getpid()) {
            // A socket that a rank opened or closed meanwhile is in only one of the two lists.
            if before.contains_key(&socket) && port < FIRST_EPHEMERAL_PORT {
                *self.0.entry(port).or_insert(true) &= !own.contains(&socket);
            }
        }
    }
}

impl Start {
    /// The ranks and their descendants are gone by now, but a process that `kubectl exec` started may not be.
    pub(super) async fn await_devices(&self) {
        let work = &self.context.settings.orders.work;
        if work.shares_devices || work.devices.is_empty() {
            return;
        }
        let holder = || {
            let (pid, file) =
                process::all().iter().find_map(|it| Some((it.pid, device(it.pid, &work.devices)?)))?;
            let wait = RestartWait::of(self.facts.replica, Awaited::Device);
            Some((wait, format!("process {pid} to close {}", file.display())))
        };
        self.hold_restart(DEVICE_PATIENCE, holder).await;
    }

    pub(super) async fn await_sidecars(&self, ports: SidecarPorts) {
        let closed = || {
            let mut expected = ports.0.iter().filter_map(|(port, is_foreign)| is_foreign.then_some(*port));
            let port = expected.find(|port| !listening_ports(getpid()).values().any(|open| open == port))?;
            let wait = RestartWait { port, ..RestartWait::of(self.facts.replica, Awaited::Sidecar) };
            Some((wait, format!("a sidecar to listen on port {port} again")))
        };
        self.hold_restart(SIDECAR_PATIENCE, closed).await;
    }

    /// Waits for as long as `obstacle` names something to wait for.
    async fn hold_restart(&self, patience: Duration, obstacle: impl Fn() -> Option<(RestartWait, String)>) {
        let Some((wait, what)) = obstacle() else { return };
        self.tell(ToLeader::Waiting(wait));
        self.context.log.say(format_args!("waiting up to {} s for {what}", patience.as_secs()));
        let deadline = Instant::now() + patience;
        while Instant::now() < deadline && obstacle().is_some() {
            sleep(Duration::from_millis(100)).await;
        }
    }
}
