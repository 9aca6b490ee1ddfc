//! What `/proc` says of a process, for the agent and for `muster run`. No other file knows where `/proc` is.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use procfs_core::FromRead;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, getpid, waitid};

use crate::protocol::ProcessState;

/// Where one of a process's files is. The process is an id or `self`.
pub fn path(process: impl Display, file: &str) -> PathBuf {
    format!("/proc/{process}/{file}").into()
}

/// The text of one of a process's files. It is empty if the process has gone.
pub fn read(process: impl Display, file: &str) -> String {
    // These files have no size. `fs::read` would ask for it, and then begin with reads of 32 bytes.
    let mut bytes = Vec::with_capacity(4096);
    let read =
        fs::File::open(path(process, file)).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    read.map_or(String::new(), |_| String::from_utf8_lossy(&bytes).into())
}

pub fn parse<T: FromRead>(process: impl Display, file: &str) -> Option<T> {
    T::from_read(read(process, file).as_bytes()).ok()
}

pub fn link(process: impl Display, file: &str) -> Option<PathBuf> {
    fs::read_link(path(process, file)).ok()
}

/// What is in `/proc/PID/stat`. Reading it never waits for the process.
#[derive(Clone, Copy)]
pub struct Stat {
    pub pid: Pid,
    pub parent: Option<Pid>,
    /// There is none if it is outside the container.
    pub group: Option<Pid>,
    /// In clock ticks since the boot. It tells this process from a later one with the same id.
    pub start_time: u64,
    pub ended: bool,
    pub state: ProcessState,
    pub resident_pages: u64,
    /// Its CPU time and that of the children that it has reaped, in hundredths of a second.
    pub cpu_ticks: u64,
    /// Counted in the same way.
    pub page_faults: u64,
    pub catches_sigterm: bool,
    pub blocks_sigterm: bool,
    pub ignores_sigterm: bool,
    ignores_sighup: bool,
}

impl Stat {
    pub fn read(pid: Pid) -> Option<Self> {
        let stat: procfs_core::process::Stat = parse(pid, "stat")?;
        let has = |mask: u64, signal: Signal| mask & (1 << (signal.as_raw() - 1)) != 0;
        Some(Self {
            pid,
            parent: to_pid(stat.ppid),
            group: to_pid(stat.pgrp),
            start_time: stat.starttime,
            // Other threads can outlive the first.
            ended: matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1,
            state: match stat.state {
                'R' => ProcessState::Running,
                'D' => ProcessState::DiskWait,
                'T' => ProcessState::Stopped,
                _ => ProcessState::Sleeping,
            },
            resident_pages: stat.rss,
            cpu_ticks: (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime),
            page_faults: stat.minflt + stat.cminflt + stat.majflt + stat.cmajflt,
            blocks_sigterm: has(stat.blocked, Signal::TERM),
            ignores_sigterm: has(stat.sigignore, Signal::TERM),
            catches_sigterm: has(stat.sigcatch, Signal::TERM),
            ignores_sighup: has(stat.sigignore, Signal::HUP),
        })
    }

    pub fn any_thread_waits_for_storage(&self) -> bool {
        // A wait for a FUSE mount shows as an ordinary sleep.
        let waits_for_fuse = |thread: Pid| {
            let call = read(thread, "wchan");
            call.contains("fuse") || call == "request_wait_answer"
        };
        // `/proc` answers to a thread's id too, though it does not list it.
        let mut threads = ids_in(path(self.pid, "task")).filter_map(Self::read);
        threads.any(|thread| thread.state == ProcessState::DiskWait || waits_for_fuse(thread.pid))
    }

    pub fn is_still_alive(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.start_time == self.start_time && !now.ended)
    }
}

/// Every process that this one can see, by rising id.
pub fn all() -> Vec<Stat> {
    ids_in("/proc".into()).filter_map(Stat::read).collect()
}

/// The processes or threads whose ids name the entries of this folder.
fn ids_in(folder: PathBuf) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| to_pid(entry.file_name().to_str()?.parse().ok()?))
}

/// This process's descendants, at a cost that does not grow with the machine's other processes.
pub fn descendants() -> Vec<Stat> {
    // This reaps nothing, and saves reading a list for each thread.
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if matches!(waitid(WaitId::All, look), Err(Errno::CHILD)) {
        return Vec::new();
    }
    descendants_of(getpid())
}

pub fn descendants_of(ancestor: Pid) -> Vec<Stat> {
    let (mut found, mut unread) = (Vec::new(), children_of(ancestor));
    let mut seen = HashSet::new();
    while let Some(pid) = unread.pop() {
        // An orphan can be listed under its parent, and then under the process that adopts it.
        if seen.insert(pid) {
            found.extend(Stat::read(pid));
            unread.extend(children_of(pid));
        }
    }
    found.sort_by_key(|process| process.pid.as_raw_pid());
    found
}

pub fn children_of(parent: Pid) -> Vec<Pid> {
    // A kernel can be built without these lists.
    if !path("thread-self", "children").exists() {
        return all().iter().filter(|child| child.parent == Some(parent)).map(|child| child.pid).collect();
    }
    let lists = ids_in(path(parent, "task")).map(|thread| read(parent, &format!("task/{thread}/children")));
    lists.collect::<String>().split_whitespace().filter_map(|id| to_pid(id.parse().ok()?)).collect()
}

/// Whether this process was started with SIGHUP ignored, as `nohup` starts it.
pub fn ignores_hangups() -> bool {
    Stat::read(getpid()).is_some_and(|own| own.ignores_sighup)
}

/// The code that a shell would give.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// The kernel gives 0 or -1 where there is no such process.
fn to_pid(number: i32) -> Option<Pid> {
    Pid::from_raw(number.max(0))
}
