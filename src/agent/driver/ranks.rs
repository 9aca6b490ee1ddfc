//! The agent's side of a rank that a driver started: its place, its variables, its output and its end.

use std::io::{self, ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::rc::Rc;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;

use super::REMOTE_ROOT_VARIABLE;
use crate::agent::coordination::failure;
use crate::agent::net::{Frames, receive, send};
use crate::agent::start::Start;
use crate::process::exit_code;
use crate::protocol::{Cause, Command, Environment, Failure, Signature};

/// The agent's answer to a wrapper.
#[derive(Serialize, Deserialize)]
pub enum Instruction {
    /// With the replica's index and the rank. The command has all its variables.
    Run(u32, u32, Command),
    /// With the root of the replica to call instead.
    Elsewhere(PathBuf),
    Refused(String),
}

/// What the wrapper says of its rank.
#[derive(Serialize, Deserialize)]
pub enum RankEvent {
    Failed(Failure),
    /// With its process group.
    Started(i32),
    /// With its status.
    Ended(i32),
    /// It has ended after a signal from the driver.
    Dismissed,
}

pub async fn supervise(
    start: &Rc<Start>,
    env: Environment,
    mut wrapper: Frames<UnixStream>,
) -> io::Result<()> {
    if start.is_stopping() {
        return hold(wrapper.get_mut()).await;
    }
    let instruction = assign(start, &env).unwrap_or_else(|failure| {
        start.fail(failure.clone());
        Instruction::Refused(failure.message)
    });
    send(wrapper.get_mut(), &instruction).await?;
    let Instruction::Run(_, rank, _) = instruction else { return Ok(()) };
    let mut output = start.output(take_pipes(wrapper.get_ref()).await?, Some(rank))?;
    let group = match receive(&mut wrapper).await? {
        RankEvent::Started(group @ 2..) => Pid::from_raw(group),
        RankEvent::Failed(failure) => {
            start.fail(failure);
            None
        }
        _ => None,
    };
    let Some(group) = group else { return Ok(()) };
    let _running = start.wrapped.add(group);
    let mut may_fail_everywhere = false;
    match output.until(receive(&mut wrapper)).await {
        _ if start.is_stopping() => {}
        Ok(RankEvent::Ended(0)) => {
            start.wrapped.successes.update(|count| count + 1);
            start.note_exit(rank, 0);
        }
        Ok(RankEvent::Ended(status)) => {
            let status = ExitStatus::from_raw(status);
            start.note_exit(rank, exit_code(status));
            let failure = start.explain(status, Some(rank), &output);
            // The driver would kill the other ranks before they could give the same error.
            may_fail_everywhere = failure.signature() == Some(Signature::Startup);
            start.fail(failure);
        }
        // The driver signalled the rank or killed its wrapper. Either way it wants the rank gone.
        _ => {
            kill_process_group(group, Signal::KILL).ok();
            blame_if_aborted(start, rank, output.last_lines());
        }
    }
    start.wrapped.forget_ended();
    tokio::task::spawn_local(output.finish());
    if start.is_stopping() || may_fail_everywhere { hold(wrapper.get_mut()).await } else { Ok(()) }
}

fn blame_if_aborted(start: &Start, rank: u32, last_lines: String) {
    let settings = &start.context.settings;
    let notice = settings.orders.work.ranks.as_ref().and_then(|ranks| ranks.abort_notice.as_deref());
    if notice.is_some_and(|notice| last_lines.contains(notice)) {
        start.fail(Failure { rank: Some(rank), ..failure(Cause::Exit, settings.replica, last_lines) });
    }
}

/// Keeps a wrapper from exiting until it is killed, so that the driver leaves the other ranks their grace.
async fn hold(wrapper: &mut UnixStream) -> io::Result<()> {
    wrapper.read_u8().await?;
    Ok(())
}

/// The first of these variables that is set.
fn number(env: &Environment, names: &[String]) -> Option<u32> {
    names.iter().find_map(|name| env.get(name))?.parse().ok()
}

/// Checks that the rank belongs here, and works out its command.
fn assign(start: &Start, env: &Environment) -> Result<Instruction, Failure> {
    let settings = &start.context.settings;
    let (replica, layout) = (settings.replica, settings.layout());
    let unrunnable = |why: String| failure(Cause::Unrunnable, replica, why);
    let fix = "remove any launcher.args that place or count ranks";
    let misplaced = |problem: String| unrunnable(format!("the driver started {problem}; {fix}"));
    let ranks = settings.orders.work.ranks.as_ref();
    let ranks = ranks.ok_or_else(|| unrunnable("the rank wrapper is only for launcher.type MPI".into()))?;
    let rank = number(env, &ranks.rank_from).ok_or_else(|| {
        let names = ranks.rank_from.join(", ");
        unrunnable(format!("the driver set none of {names}; use Open MPI, MPICH or Intel MPI"))
    })?;
    let home = layout.replica_of(rank);
    if rank >= ranks.total {
        return Err(misplaced(format!("rank {rank} in a job of {} ranks", ranks.total)));
    } else if home != replica && !settings.in_pod() && !env.contains_key(REMOTE_ROOT_VARIABLE) {
        // Outside a cluster, a driver may start every rank itself.
        return Ok(Instruction::Elsewhere(Path::new(&settings.root).with_file_name(home.to_string())));
    } else if home != replica {
        return Err(misplaced(format!("rank {rank} in replica {replica}, not in replica {home}")));
    } else if !start.wrapped.assigned.borrow_mut().insert(rank) {
        return Err(misplaced(format!("rank {rank} twice")));
    }

    // Where replicas share a machine, an MPI may count them as one host.
    let given = if settings.in_pod() { number(env, &ranks.local_rank_from) } else { None };
    let local_rank = given.unwrap_or(layout.local_rank_of(rank));
    let mut facts = start.facts.at(replica, local_rank, layout.slots());
    facts.rank = rank;
    let own = start.environment();
    let mut restored = restore(env, start.driver_env.get().unwrap_or(&own), &own);
    let launch = start.resumption.borrow().applied_to(&ranks.launch, true);
    let Command { words, env: added } = start.resolve(&launch, &facts, &restored)?;
    restored.extend(added);
    Ok(Instruction::Run(replica, rank, Command { words, env: restored }))
}

/// Undoes the copying of the driver's variables over the pod's own, which MPICH and Intel MPI do.
/// A value that differs from the driver's was set on purpose, and stays.
fn restore(given: &Environment, driver: &Environment, own: &Environment) -> Environment {
    let restored = given.iter().filter_map(|(name, value)| {
        let value = if driver.get(name) == Some(value) { own.get(name)? } else { value };
        Some((name.clone(), value.clone()))
    });
    restored.collect()
}

async fn take_pipes(wrapper: &UnixStream) -> io::Result<[OwnedFd; 2]> {
    let take = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(wrapper, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let files: Vec<_> = match control.drain().next() {
            Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
            _ => Vec::new(),
        };
        files.try_into().map_err(|_| ErrorKind::InvalidData.into())
    };
    wrapper.async_io(Interest::READABLE, take).await
}
