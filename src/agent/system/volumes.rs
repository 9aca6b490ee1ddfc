//! Finds the volume that the ranks have filled.

use std::path::{Path, PathBuf};
use std::sync::mpsc::channel;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::fs::{StatVfsMountFlags, statvfs};

use super::mounts::Mounts;
use crate::agent::threads;
use crate::process;

/// A volume whose server is gone never answers, and a failure must be reported all the same.
const PATIENCE: Duration = Duration::from_millis(200);
/// A write that does not fit may leave this much unused.
const LEAST_ROOM: u64 = 64 << 10;

pub struct FullVolume {
    pub mount: PathBuf,
    /// Whether it is on the node's own disk or memory.
    pub is_own: bool,
}

/// The volumes of one start.
pub struct Volumes {
    /// Those that were full before it.
    full_before: Arc<OnceLock<Vec<FullVolume>>>,
}

impl Volumes {
    pub fn from_now() -> Self {
        let full_before = Arc::new(OnceLock::new());
        let answer = full_before.clone();
        threads::spawn("volumes", move || drop(answer.set(find_full()))).ok();
        Self { full_before }
    }

    /// A volume that has become full in this start. If a rank has complained of no room, any full one will do.
    pub fn filled(&self, has_complained: bool) -> Option<FullVolume> {
        let (sender, answer) = channel();
        threads::spawn("volumes", move || drop(sender.send(find_full()))).ok()?;
        let mut full = answer.recv_timeout(PATIENCE).ok()?;
        let is_new = |now: &FullVolume| {
            self.full_before.get().is_some_and(|all| all.iter().all(|it| it.mount != now.mount))
        };
        // A file that is mounted from a full disk shows as full too.
        full.sort_by_key(|volume| (!is_new(volume), volume.mount.as_os_str().len()));
        full.into_iter().find(|volume| has_complained || is_new(volume))
    }
}

fn find_full() -> Vec<FullVolume> {
    let mounts = Mounts::parse(&process::read("self", "mountinfo"));
    let full = mounts.points().filter(|mount| is_full(mount));
    full.map(|mount| FullVolume { mount: mount.clone(), is_own: mounts.is_own(mount) }).collect()
}

fn is_full(mount: &Path) -> bool {
    statvfs(mount).is_ok_and(|it| {
        let has_no_room =
            it.f_bavail.saturating_mul(it.f_frsize) < LEAST_ROOM || (it.f_files > 0 && it.f_favail == 0);
        // `/proc` and its like have no size.
        has_no_room && it.f_blocks > 0 && !it.f_flag.contains(StatVfsMountFlags::RDONLY)
    })
}
