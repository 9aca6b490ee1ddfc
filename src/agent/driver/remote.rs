//! The agents' part in a remote shell: the caller's passes the command on, and the host's runs it.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::process::{Child, Stdio};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use serde_with::{base64::Base64, serde_as};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::unix::pipe;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{sleep, timeout};

use super::REMOTE_ROOT_VARIABLE;
use crate::agent::coordination::{Peer, failure};
use crate::agent::net::{Connection, Frames, Hello, ShellRequest, Socket, Tls, frame, receive, send};
use crate::agent::processes::{Exit, Role};
use crate::agent::start::{Start, cannot_start, piped_command};
use crate::process::exit_code;
use crate::protocol::{Cause, Failure};

pub const CHUNK: usize = 32 << 10;
const SHELL: &str = "/bin/sh";
const NO_SHELL: &str =
    "the image has no /bin/sh, which MPI needs to start ranks in other replicas; add a shell";
/// The host's agent is known to be listening, so this allows only for lost packets.
const TO_CONNECT: Duration = Duration::from_secs(30);
/// How long a command has between SIGTERM and SIGKILL once its caller has gone.
const ORPHAN_GRACE: Duration = Duration::from_secs(2);

/// What passes between a remote command and its caller.
#[serde_as]
#[derive(Serialize, Deserialize)]
pub enum Piece {
    /// Empty at the end of the input.
    Input(#[serde_as(as = "Base64")] Vec<u8>),
    Signal(i32),
    /// The command has taken the last `Input`.
    Taken,
    Output(#[serde_as(as = "Base64")] Vec<u8>),
    Error(#[serde_as(as = "Base64")] Vec<u8>),
    Exit(u8),
}

/// Joins a caller in this replica to the host that it names.
pub async fn forward(
    start: &Start,
    tls: &Tls,
    host: &str,
    line: String,
    mut caller: Frames<UnixStream>,
) -> io::Result<()> {
    let driver_env = start.driver_env.get_or_init(|| start.environment()).clone();
    let request = ShellRequest { start: start.facts.restarts, line, driver_env };
    match connect(start, tls, host, request).await {
        Ok(mut socket) => {
            // The caller's first input may have been read along with its call.
            frame::write(&mut socket, caller.read_buffer()).await?;
            copy_bidirectional(caller.get_mut(), &mut socket).await?;
            Ok(())
        }
        Err(error) => refuse(Connection::new(Box::new(caller.into_inner())), &format!("{error:#}")).await,
    }
}

async fn connect(start: &Start, tls: &Tls, host: &str, request: ShellRequest) -> Result<Socket> {
    let settings = &start.context.settings;
    let peer = find(&start.peers, settings.replica, host).with_context(|| {
        format!("{host:?} is not one of this job's replicas; take hosts from the file $MUSTER_HOSTFILE")
    })?;
    let connect = async {
        let address: IpAddr = peer.address.parse()?;
        let mut socket =
            tls.connect(TcpStream::connect((address, settings.orders.rendezvous.port)).await?).await?;
        send(&mut socket, &Hello::Shell(request)).await?;
        anyhow::Ok(socket)
    };
    let connected = timeout(TO_CONNECT, connect).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    connected.with_context(|| format!("cannot reach {host}"))
}

fn find<'a>(peers: &'a [Peer], own: u32, host: &str) -> Option<&'a Peer> {
    let own = peers.get(own as usize);
    if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
        let listed = peers.iter().find(|peer| peer.address.parse() == Ok(address));
        return if matches!(host, "127.0.0.1" | "::1") { listed.or(own) } else { listed };
    }
    let short = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
    let named = |peer: &&Peer| peer.hostname.as_deref().and_then(short) == short(host);
    // Outside a cluster every replica has the same name.
    own.filter(|own| host == "localhost" || named(own)).or_else(|| peers.iter().find(named))
}

async fn refuse(mut caller: Connection, why: &str) -> io::Result<()> {
    send(&mut caller.writer, &Piece::Error(format!("muster: {why}\n").into_bytes())).await?;
    send(&mut caller.writer, &Piece::Exit(255)).await?;
    // Closing with input unread would reset the connection, and could lose the answer.
    tokio::io::copy(caller.reader.get_mut(), &mut tokio::io::sink()).await?;
    Ok(())
}

/// Runs a peer's command for as long as the peer stays.
pub async fn execute(start: Option<Rc<Start>>, request: ShellRequest, caller: Connection) -> io::Result<()> {
    let Some(start) = start.filter(|start| start.facts.restarts == request.start && !start.is_stopping())
    else {
        return refuse(caller, "the job is stopping or has restarted").await;
    };
    if start.context.settings.replica != 0 {
        start.driver_env.get_or_init(|| request.driver_env);
    }
    match spawn(&start, request.line) {
        Ok(command) => relay(&start, command, caller).await,
        Err(failure) => {
            start.fail(failure.clone());
            refuse(caller, &failure.message).await
        }
    }
}

fn spawn(start: &Start, line: String) -> Result<(Child, Exit, [OwnedFd; 2]), Failure> {
    let settings = &start.context.settings;
    let mut env = start.command(&start.facts)?.env;
    if !settings.in_pod() {
        env.insert(REMOTE_ROOT_VARIABLE.into(), settings.root.clone());
    }
    let words = [SHELL.into(), "-c".into(), line];
    let cannot_start = |error: io::Error| match error.kind() {
        ErrorKind::NotFound => failure(Cause::Unrunnable, settings.replica, NO_SHELL),
        _ => cannot_start(settings.replica, &words, &error),
    };
    let (mut command, pipes) = piped_command(&words, &env).map_err(cannot_start)?;
    command.stdin(Stdio::piped());
    let (child, exit) = start.context.children.spawn(&mut command, Role::Other).map_err(cannot_start)?;
    Ok((child, exit, pipes))
}

/// Carries streams and signals until the caller hangs up, and then ends the command.
async fn relay(start: &Start, command: (Child, Exit, [OwnedFd; 2]), caller: Connection) -> io::Result<()> {
    let (child, exit, [stdout, stderr]) = command;
    let (group, mut ended) = (Pid::from_child(&child), false);
    let Connection { mut reader, writer } = caller;
    let writer = Mutex::new(writer);
    let reply = async |piece: Piece| send(&mut *writer.lock().await, &piece).await;
    let (inputs, mut unfed) = mpsc::channel::<Vec<u8>>(1);

    let listen = async {
        loop {
            match receive(&mut reader).await? {
                Piece::Input(bytes) => {
                    inputs.try_send(bytes).ok();
                }
                // A stop has sent its own SIGTERM.
                Piece::Signal(number) if start.is_stopping() && number == Signal::TERM.as_raw() => {}
                Piece::Signal(number) => {
                    if let Some(signal) = Signal::from_named_raw(number) {
                        kill_process_group(group, signal).ok();
                    }
                }
                _ => return Err::<(), io::Error>(ErrorKind::InvalidData.into()),
            }
        }
    };
    let feed = async {
        let mut stdin = pipe::Sender::from_owned_fd(child.stdin.ok_or(ErrorKind::BrokenPipe)?.into())?;
        while let Some(bytes) = unfed.recv().await.filter(|bytes| !bytes.is_empty()) {
            if stdin.write_all(&bytes).await.is_err() {
                break;
            }
            reply(Piece::Taken).await?;
        }
        Ok(())
    };
    let carry = async |file, piece: fn(Vec<u8>) -> Piece| {
        let mut pipe = pipe::Receiver::from_owned_fd(file)?;
        loop {
            let mut bytes = Vec::with_capacity(CHUNK);
            if pipe.read_buf(&mut bytes).await? == 0 {
                return io::Result::Ok(());
            }
            reply(piece(bytes)).await?;
        }
    };
    let speak = async {
        tokio::try_join!(carry(stdout, Piece::Output), carry(stderr, Piece::Error))?;
        let code = exit.await.map_or(255, exit_code);
        ended = true;
        reply(Piece::Exit(code as u8)).await
    };
    let result = futures::future::try_join3(listen, feed, speak).await;
    // A command that has ended may have left a daemon on purpose. In a stopping gang, the grace period holds.
    for signal in [Signal::TERM, Signal::KILL] {
        if !ended && !start.is_stopping() {
            kill_process_group(group, signal).ok();
            sleep(ORPHAN_GRACE).await;
        }
    }
    result.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_gangs_hosts_are_found() {
        let peer = |address: &str, name: &str| Peer {
            address: address.into(),
            hostname: Some(name.into()),
            ..Peer::default()
        };
        let peers = [peer("10.0.0.1", "job-0"), peer("fd00::2", "job-1")];
        for (host, replica) in [
            ("10.0.0.1", Some(0)),
            ("[fd00:0::2]", Some(1)),
            ("job-0.job.team.svc", Some(0)),
            ("localhost", Some(1)),
            ("127.0.0.1", Some(1)),
            ("10.0.0.3", None),
            ("job-2", None),
            ("", None),
        ] {
            assert_eq!(find(&peers, 1, host), replica.map(|replica: usize| &peers[replica]), "{host}");
        }
    }
}
