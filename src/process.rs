//! What Linux says of a process, for the agent and for `muster run`.

use std::collections::HashSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use rustix::process::{Pid, Signal, getpid};

/// What is in `/proc/PID/stat`.
#[derive(Clone, Copy)]
pub struct Stat {
    pub pid: Pid,
    pub parent: Option<Pid>,
    /// There is none if it is outside the container.
    pub group: Option<Pid>,
    /// In clock ticks since the boot. It tells this process from a later one with the same id.
    pub start_time: u64,
    pub ended: bool,
    pub state: State,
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

/// That of a process's main thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Sleeping,
    /// In a wait that no signal ends, as for a disk or a device's driver.
    DiskWait,
    Stopped,
}

impl State {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Sleeping => "sleeping",
            Self::DiskWait => "waiting for a disk or a device",
            Self::Stopped => "stopped",
        }
    }
}

impl Stat {
    pub fn read(pid: Pid) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let rest = text.rsplit_once(')')?.1;
        let fields: Vec<_> = rest.split_whitespace().collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3).copied().unwrap_or_default();
        let has = |number, signal: Signal| {
            field(number).parse().is_ok_and(|mask: u64| mask & (1 << (signal.as_raw() - 1)) != 0)
        };
        let sum =
            |numbers: [usize; 4]| numbers.into_iter().filter_map(|at| field(at).parse::<u64>().ok()).sum();
        Some(Self {
            pid,
            parent: parse_pid(field(4)),
            group: parse_pid(field(5)),
            start_time: field(22).parse().unwrap_or(0),
            // Other threads can outlive the first.
            ended: matches!(field(3), "Z" | "X") && matches!(field(20), "0" | "1"),
            state: match field(3) {
                "R" => State::Running,
                "D" => State::DiskWait,
                "T" => State::Stopped,
                _ => State::Sleeping,
            },
            resident_pages: field(24).parse().unwrap_or(0),
            cpu_ticks: sum([14, 15, 16, 17]),
            page_faults: sum([10, 11, 12, 13]),
            blocks_sigterm: has(32, Signal::TERM),
            ignores_sigterm: has(33, Signal::TERM),
            catches_sigterm: has(34, Signal::TERM),
            ignores_sighup: has(33, Signal::HUP),
        })
    }

    pub fn any_thread_waits_for_storage(&self) -> bool {
        // A wait for a FUSE mount shows as an ordinary sleep.
        let waits_for_fuse = |thread: Pid| {
            let call = fs::read_to_string(format!("/proc/{thread}/wchan")).unwrap_or_default();
            call.contains("fuse") || call == "request_wait_answer"
        };
        // `/proc` answers to a thread's id too, though it does not list it.
        listed_in(format!("/proc/{}/task", self.pid))
            .any(|thread| thread.state == State::DiskWait || waits_for_fuse(thread.pid))
    }

    pub fn is_still_alive(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.start_time == self.start_time && !now.ended)
    }
}

/// Every process that this one can see.
pub fn all() -> Vec<Stat> {
    listed_in("/proc").collect()
}

/// The processes or threads whose ids name the entries of this folder.
fn listed_in(folder: impl AsRef<Path>) -> impl Iterator<Item = Stat> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Stat::read(parse_pid(entry.file_name().to_str()?)?))
}

/// This process's descendants, at a cost that does not grow with the machine's other processes.
pub fn descendants() -> Vec<Stat> {
    let (mut found, mut unread) = (Vec::new(), children_of(getpid()));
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
    if !Path::new("/proc/thread-self/children").exists() {
        return listed_in("/proc").filter(|it| it.parent == Some(parent)).map(|child| child.pid).collect();
    }
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().filter_map(parse_pid).collect()
}

/// Whether this process was started with SIGHUP ignored, as `nohup` starts it.
pub fn ignores_hangups() -> bool {
    Stat::read(getpid()).is_some_and(|own| own.ignores_sighup)
}

/// The code that a shell would give.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|number| *number > 0)?)
}
