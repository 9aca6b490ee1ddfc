//! Running out of memory: how near that is, whether it explains an exit, and how the agent stays able to say so.

use std::fs;
use std::time::{Duration, Instant};

use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps};
use rustix::process::{Pid, Resource, getrlimit};

use super::calls::lock_once_used;
use crate::process;

/// How long a kill may take to end the command. torchrun gives the other ranks 30 s.
const RECENT: Duration = Duration::from_secs(60);

/// The kernel's kills for memory since one start began.
pub struct OomKills {
    count: Option<u64>,
    last: Option<Instant>,
}

impl OomKills {
    pub fn from_now() -> Self {
        Self { count: count_oom_kills(), last: None }
    }

    /// The kernel keeps no times, so a kill counts from when this first finds it.
    pub fn refresh(&mut self) {
        let count = count_oom_kills();
        if count > self.count {
            self.count = count;
            self.last = Some(Instant::now());
        }
    }

    pub fn any_recent(&mut self) -> bool {
        self.refresh();
        self.last.is_some_and(|last| last.elapsed() < RECENT)
    }
}

/// How many of this cgroup's processes the kernel has killed for want of memory.
fn count_oom_kills() -> Option<u64> {
    field(&cgroup_file("memory.oom_control", "memory.events")?, "oom_kill")
}

/// One of the files of this process's memory cgroup, by its names in versions 1 and 2.
fn cgroup_file(v1: &str, v2: &str) -> Option<String> {
    let cgroups = process::read("self", "cgroup");
    let path = |controller| cgroups.lines().find_map(|line| Some(line.split_once(controller)?.1));
    let (mount, path, file) = match path(":memory:") {
        Some(path) => ("/sys/fs/cgroup/memory", path, v1),
        None => ("/sys/fs/cgroup", path("0::")?, v2),
    };
    // A container may have just its own cgroup mounted, while its path is still the host's.
    let read = |path| fs::read_to_string(format!("{mount}{path}/{file}"));
    read(path).or_else(|_| read("")).ok()
}

/// The number after a name, in a file with one such pair to a line.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

/// The memory of a replica, in bytes.
pub struct Memory {
    /// Without the page cache, which the kernel takes back when it must.
    pub used: u64,
    pub limit: Option<u64>,
}

impl Memory {
    /// Outside a pod, the cgroup has other programs too.
    pub fn read(in_pod: bool) -> Option<Self> {
        if !in_pod {
            let used = process::descendants().iter().map(|process| private_bytes(process.pid)).sum();
            return Some(Self { used, limit: None });
        }
        let usage = cgroup_file("memory.stat", "memory.stat")?;
        let used = field(&usage, "rss").or(field(&usage, "anon"))? + field(&usage, "shmem")?;
        // For no limit, version 1 gives a number near the largest, and version 2 a word.
        let limit = cgroup_file("memory.limit_in_bytes", "memory.max")?.trim().parse().ok();
        Some(Self { used, limit: limit.filter(|limit| *limit < 1 << 60) })
    }

    /// What it uses, and what the node has free.
    pub fn with_free(&self) -> Option<u64> {
        Some(self.used + (field(&process::read("", "meminfo"), "MemAvailable:")? << 10))
    }
}

/// The memory that a process holds and that is no file's.
pub fn private_bytes(process: Pid) -> u64 {
    field(&process::read(process, "status"), "RssAnon:").unwrap_or(0) << 10
}

/// Keeps the parts of the agent's program that it uses in memory, as far as `ulimit -l` allows.
///
/// Killing a rank does not free `/dev/shm`. In a pod that is full of it, the kernel would evict the agent's
/// code as fast as it read it in, and the agent would take minutes to report the kill.
pub fn keep_program_resident() {
    let program = process::link("self", "exe").map(MMapPath::Path);
    let Some(maps) = process::parse::<MemoryMaps>("self", "maps") else { return };
    let mut allowed = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    // The code first, then the constants.
    let constants = MMPermissions::READ | MMPermissions::PRIVATE;
    for permissions in [constants | MMPermissions::EXECUTE, constants] {
        for map in
            maps.iter().filter(|map| map.perms == permissions && Some(&map.pathname) == program.as_ref())
        {
            let (start, end) = map.address;
            let length = allowed.min(end - start);
            if lock_once_used(start, length).is_ok() {
                allowed -= length;
            }
        }
    }
}
