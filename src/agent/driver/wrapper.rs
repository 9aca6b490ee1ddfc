//! The program that a driver starts for each rank. It runs the rank as its child, so that the rank inherits
//! MPI's descriptors, and leaves the rest to its replica's agent.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;

use super::ranks::{Instruction, RankEvent};
use super::{Call, PASSED_ON, call, own_root};
use crate::agent::net::{frames, receive, send};
use crate::agent::pod::environment;
use crate::agent::start::{cannot_start, piped_command};
use crate::agent::system::catch_signals;
use crate::process::exit_code;
use crate::protocol::Command;

/// Runs this process's rank, and returns its exit code.
pub async fn wrap_rank() -> Result<u8> {
    let mut signals = catch_signals(PASSED_ON)?;
    let mut root = own_root();
    let (mut agent, replica, Command { words, env }) = loop {
        let mut agent = call(&root, &Call::Rank { env: environment() }).await?;
        // The agent says nothing after its answer, so the reader can take no more than that.
        match receive(&mut frames(&mut agent)).await.context("the agent hung up")? {
            Instruction::Run(replica, _, command) => break (agent, replica, command),
            Instruction::Elsewhere(other) => root = other,
            Instruction::Refused(why) => bail!(why),
        }
    };

    // The output goes to this pod's log, not through the driver.
    let (mut command, [out, err]) = piped_command(&words, &env)?;
    pass(&agent, &[out.as_fd(), err.as_fd()]).await?;
    for name in environment().keys().filter(|name| !env.contains_key(*name)) {
        command.env_remove(name);
    }
    let spawned = tokio::process::Command::from(command).process_group(0).spawn();
    let code = match spawned {
        Ok(mut rank) => {
            let group =
                rank.id().and_then(|id| Pid::from_raw(id.cast_signed())).context("the rank has no id")?;
            send(&mut agent, &RankEvent::Started(group.as_raw_nonzero().get())).await?;
            let mut by_driver = false;
            let status = loop {
                tokio::select! {
                    status = rank.wait() => break status?,
                    Some(signal) = signals.next() => {
                        by_driver |= ![Signal::USR1, Signal::USR2].contains(&signal);
                        kill_process_group(group, signal).ok();
                    }
                }
            };
            let end = if by_driver { RankEvent::Dismissed } else { RankEvent::Ended(status.into_raw()) };
            send(&mut agent, &end).await?;
            exit_code(status) as u8
        }
        Err(error) => {
            send(&mut agent, &RankEvent::Failed(cannot_start(replica, &words, &error))).await?;
            127
        }
    };
    // The driver kills the other ranks when it sees this exit. The agent hangs up when that is safe.
    agent.read_u8().await.ok();
    Ok(code)
}

async fn pass(agent: &UnixStream, files: &[BorrowedFd<'_>; 2]) -> io::Result<usize> {
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(files));
        Ok(sendmsg(agent, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?)
    };
    agent.async_io(Interest::WRITABLE, send).await
}
