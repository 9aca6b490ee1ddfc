//! Takes a [`Reading`] of a replica from `/proc`, and from the kernel's table of connections.

use std::collections::{BTreeMap, BTreeSet};

use procfs_core::process::{Io, Status};
use rustix::process::Pid;

use super::find::Found;
use super::posture::{Counters, Rank, Reading};
use super::traffic::{Connection, Surroundings, connections};
use crate::agent::clock::now;
use crate::agent::processes::{Process, open_files};
use crate::process::{self, Stat};
use crate::protocol::{Landmark, ProcessState, Stack};

/// A rank's stacks, and the processes that it may be waiting for. Unlike a [`Found`], it can go to another thread.
pub struct Subject {
    pid: Pid,
    stack: Stack,
    all_threads: Stack,
    /// The other processes of its rank, each with whether it is a copy of this one or descends from a copy.
    relatives: Vec<(Pid, bool)>,
}

/// What a thread's system call waits for.
#[derive(Clone, Copy, PartialEq)]
enum Call {
    /// A lock or a timer. So does a process that is stopped.
    Sleep,
    Child,
    /// A socket, the terminal or a file's lock. So does a thread that runs, or that a debugger holds.
    Outside,
    /// A pipe or a socket.
    Poll,
}

impl Subject {
    pub fn new(found: &Found, trees: &[Process]) -> Self {
        let own = found.process;
        let copies = own.children.iter().filter(|child| child.executable == own.executable);
        let workers = BTreeSet::from_iter(copies.flat_map(Process::family).map(|it| it.pid.as_raw_pid()));
        let relatives =
            trees.iter().flat_map(Process::family).filter(|it| it.rank == own.rank && it.pid != own.pid);
        let relatives = relatives.map(|it| (it.pid, workers.contains(&it.pid.as_raw_pid()))).collect();
        Self { pid: own.pid, stack: found.stack.clone(), all_threads: found.all_threads.clone(), relatives }
    }

    /// `outside` has the connections that leave the job, by their inodes.
    fn read(self, devices: &[String], outside: &BTreeMap<u32, Connection>) -> Option<Rank> {
        let Self { pid, stack, all_threads, relatives } = self;
        let own_sockets = BTreeSet::from_iter(open_files::sockets(pid));
        let (own_call, is_loading) = (call(pid)?, stack.passes(Landmark::WaitsForLoader));
        let waits_for_any = [Landmark::WaitsForChild, Landmark::WaitsForPool, Landmark::WaitsAtExit];
        let awaits_all = own_call == Call::Child || waits_for_any.iter().any(|it| stack.passes(*it));
        let awaited =
            relatives.into_iter().filter(|(_, is_worker)| if is_loading { *is_worker } else { awaits_all });

        let main_thread = format!("{pid}/task/{pid}");
        let main: procfs_core::process::Stat = process::parse(&main_thread, "stat")?;
        let mut io = bytes(&main_thread)?.wrapping_add(main.majflt);
        let is_outside = |call, sockets: &BTreeSet<u32>| match call {
            Call::Poll => sockets.iter().any(|socket| outside.contains_key(socket)),
            _ => call == Call::Outside,
        };
        // A loader's batches come through a pipe, as do a child's answers. Anything may be behind any other.
        let polls_unknown = own_call == Call::Poll && !awaits_all;
        let mut waits_for_outside = !is_loading && (polls_unknown || is_outside(own_call, &own_sockets));
        let mut all_sockets = own_sockets.clone();
        for (child, _) in awaited {
            let stat: procfs_core::process::Stat = process::parse(child, "stat")?;
            io = io.wrapping_add(bytes(child)?).wrapping_add(stat.majflt);
            // A fork has all its parent's sockets, and uses none of them.
            let sockets =
                BTreeSet::from_iter(open_files::sockets(child).filter(|it| !own_sockets.contains(it)));
            waits_for_outside |= is_outside(call(child)?, &sockets);
            all_sockets.extend(sockets);
        }
        let leaving = all_sockets.iter().filter_map(|socket| outside.get(socket));
        let requests = leaving.clone().filter(|connection| connection.awaits_answer);
        Some(Rank {
            stack,
            all_threads,
            has_device: open_files::device(pid, devices).is_some(),
            main_cpu_ticks: main.utime + main.stime,
            naps: process::parse::<Status>(pid, "status")?.voluntary_ctxt_switches?,
            outside_traffic: leaving.fold(connections_opened()?, |sum, it| sum.wrapping_add(it.bytes)),
            io,
            waits_for_outside,
            requests: requests.map(|request| (request.inode, request.bytes)).collect(),
        })
    }
}

/// There is none if the kernel hides a counter, or if a process ends meanwhile.
pub fn read(subjects: Vec<Subject>, devices: &[String], surroundings: &Surroundings) -> Option<Reading> {
    let (mut reading, mut sockets) = (Reading { time: now(), ..Reading::default() }, BTreeSet::new());
    for stat in process::descendants().into_iter().filter(|stat| !stat.ended) {
        let Stat { pid, cpu_ticks, page_faults, .. } = stat;
        reading.processes.insert(pid.as_raw_pid(), Counters { cpu_ticks, page_faults });
        reading.bytes = reading.bytes.wrapping_add(bytes(pid)?);
        reading.waits_for_storage |= stat.any_thread_waits_for_storage();
        sockets.extend(open_files::sockets(pid));
    }
    let all = connections()?;
    let own = all.iter().filter(|connection| sockets.contains(&connection.inode));
    reading.bytes = own.fold(reading.bytes, |sum, connection| sum.wrapping_add(connection.bytes));
    let outside = surroundings.outside(all);
    for subject in subjects {
        reading.ranks.insert(subject.pid.as_raw_pid(), subject.read(devices, &outside)?);
    }
    Some(reading)
}

/// How many TCP connections the pod has ever opened.
fn connections_opened() -> Option<u64> {
    // `procfs` refuses this file if the kernel lacks any protocol that it knows.
    let table = process::read("self", "net/snmp");
    let mut rows = table.lines().filter_map(|line| line.strip_prefix("Tcp: ")).map(|row| row.split(' '));
    rows.next()?.zip(rows.next()?).find(|(name, _)| *name == "ActiveOpens")?.1.parse().ok()
}

fn bytes(process: impl std::fmt::Display) -> Option<u64> {
    process::parse::<Io>(process, "io").map(|io| io.rchar.wrapping_add(io.wchar))
}

/// That of the process's main thread.
fn call(pid: Pid) -> Option<Call> {
    if process::parse::<Status>(pid, "status")?.tracerpid != 0 {
        return Some(Call::Outside);
    }
    if Stat::read(pid)?.state == ProcessState::Stopped {
        return Some(Call::Sleep);
    }
    // The call's number and its arguments, or `running`.
    let text = process::read(pid, "syscall");
    let mut words = text.split_whitespace();
    Some(match (words.next()?.parse(), words.next()) {
        (Ok(libc::SYS_futex | libc::SYS_nanosleep | libc::SYS_clock_nanosleep), _) => Call::Sleep,
        (Ok(libc::SYS_wait4 | libc::SYS_waitid), _) => Call::Child,
        (Ok(libc::SYS_recvfrom | libc::SYS_recvmsg | libc::SYS_sendto | libc::SYS_sendmsg), _)
        | (
            Ok(libc::SYS_connect | libc::SYS_accept | libc::SYS_accept4 | libc::SYS_flock | libc::SYS_fcntl),
            _,
        )
        | (Err(_), _) => Call::Outside,
        (Ok(libc::SYS_read), Some("0x0")) if process::link(pid, "fd/0")?.starts_with("/dev") => Call::Outside,
        // Before 3.11, Python sleeps by selecting among no files.
        (Ok(call), Some("0x0")) if call != libc::SYS_read => Call::Sleep,
        _ => Call::Poll,
    })
}
