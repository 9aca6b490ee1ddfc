//! Finds the leader, which may not exist yet, behind an address that may not work yet.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::future::OptionFuture;
use futures::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::Hub;
use crate::agent::net::{Connection, Hello, Join, Socket, Tls, receive, send};
use crate::agent::pod::Settings;
use crate::agent::python::ImportLists;
use crate::agent::threads;
use crate::protocol::{ORDERS_VARIABLE, Rendezvous};

/// The agent's own command for looking a name up.
pub const LOOK_UP: &str = "look-up";
/// How long only the first route is tried. The others are names, and DNS caches a miss if asked too early.
const HEAD_START: Duration = Duration::from_secs(2);
/// When to mention that the leader has not been found.
const LONG_WAIT: Duration = Duration::from_secs(15);

pub struct Dialer {
    pub hub: Rc<Hub>,
    pub tls: Tls,
}

impl Dialer {
    /// Tries every route until one leads to this gang's leader, and joins by it.
    /// While the ranks save, only the `present` leader is dialled, so that the member cannot join its replacement.
    pub async fn join(&self, join: Join, present: Option<IpAddr>) -> Connection {
        let mut is_saving = self.hub.is_saving.subscribe();
        loop {
            let only = if *is_saving.borrow_and_update() { present } else { None };
            let mut socket = tokio::select! {
                socket = self.find(only) => socket,
                Ok(()) = is_saving.changed() => continue,
            };
            if send(&mut socket, &Hello::Join(join)).await.is_ok() {
                return Connection::new(socket);
            }
        }
    }

    async fn find(&self, only: Option<IpAddr>) -> Socket {
        if let Some(address) = only {
            return self.reach(&address.to_string(), false).await;
        }
        let routes = self.hub.rendezvous().leader.iter().enumerate().map(async |(index, host)| {
            if index > 0 {
                sleep(HEAD_START).await;
            }
            self.reach(host, index == 0).await
        });
        let mut tries: FuturesUnordered<_> = routes.collect();
        tokio::select! {
            Some(socket) = tries.next() => socket,
            socket = self.reach_as_told() => socket,
        }
    }

    /// Tries the address that the operator gave last. It may never give one.
    async fn reach_as_told(&self) -> Socket {
        let mut told = self.hub.told_leader.subscribe();
        loop {
            let host = told.borrow_and_update().map(|address| address.to_string());
            let reached = OptionFuture::from(host.as_deref().map(|host| self.reach(host, false)));
            tokio::select! {
                Some(socket) = reached => return socket,
                _ = told.changed() => {}
            }
        }
    }

    async fn reach(&self, host: &str, logs_long_wait: bool) -> Socket {
        let (began, mut mentioned) = (Instant::now(), !logs_long_wait);
        let port = self.hub.rendezvous().port;
        loop {
            let (addresses, mut pause) = match host.parse() {
                Ok(address) => (vec![address], Duration::ZERO),
                Err(_) => (look_up(host).await.unwrap_or_default(), Duration::from_secs(1)),
            };
            for address in addresses {
                match call(&self.tls, address, self.hub.rendezvous(), began.elapsed()).await {
                    Ok(socket) => return socket,
                    Err(error) if !mentioned && began.elapsed() > LONG_WAIT => {
                        self.hub
                            .log
                            .say(format_args!("waiting for replica 0 at {host} port {port}: {error}"));
                        mentioned = true;
                    }
                    Err(_) => {}
                }
            }
            pause += (began.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(250));
            sleep(pause).await;
        }
    }
}

/// Waits until replica 0's ranks train, and gives what they import. One replica alone has no port to ask at.
pub async fn fetch_imports(settings: &Settings) -> Option<ImportLists> {
    let rendezvous = &settings.orders.rendezvous;
    let (host, tls) = (rendezvous.leader.first().filter(|_| rendezvous.replicas > 1)?, settings.tls().ok()?);
    let ask = async || {
        let address = match host.parse() {
            Ok(address) => address,
            Err(_) => *look_up(host).await?.first()?,
        };
        let mut connection = Connection::new(call(&tls, address, rendezvous, LONG_WAIT).await.ok()?);
        send(&mut connection.writer, &Hello::Imports).await.ok()?;
        receive(&mut connection.reader).await.ok()
    };
    loop {
        match timeout(4 * LONG_WAIT, ask()).await {
            Ok(Some(lists)) => return Some(lists),
            _ => sleep(HEAD_START).await,
        }
    }
}

/// Asks in another process: the C library loads the image's name modules, which can crash a static program.
async fn look_up(name: &str) -> Option<Vec<IpAddr>> {
    let mut command = Command::new(crate::process::path("self", "exe"));
    command.arg0("muster-agent").args([LOOK_UP, name]).env_remove(ORDERS_VARIABLE).process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    // Starting a process can block. The executor reaps it, as it does every child.
    let printed = threads::run(LOOK_UP, move || io::read_to_string(command.spawn().ok()?.stdout?).ok());
    Some(printed.await??.lines().filter_map(|line| line.parse().ok()).collect())
}

/// One try, on a fresh socket: the kernel would repeat a dropped packet late, and along the same dead path.
/// Its limits grow with the time waited, in case the leader is merely far away or busy.
async fn call(tls: &Tls, address: IpAddr, rendezvous: &Rendezvous, waited: Duration) -> io::Result<Socket> {
    let to_connect = (waited / 20).clamp(Duration::from_millis(150), Duration::from_secs(1));
    let stream = timeout(to_connect, TcpStream::connect((address, rendezvous.port))).await??;
    // Giving up on a leader that is greeting a crowd would only add to its work.
    let to_greet = Duration::from_secs(2) + waited.max(Duration::from_millis(20) * rendezvous.replicas);
    timeout(to_greet.min(Duration::from_secs(25)), tls.connect(stream)).await?
}

pub fn print_addresses(name: &str) -> Result<u8> {
    (name, 0).to_socket_addrs()?.take(8).for_each(|address| println!("{}", address.ip()));
    Ok(0)
}
