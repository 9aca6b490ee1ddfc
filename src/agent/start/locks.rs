//! Deletes the lock files that one start's processes left behind, for which the next start would wait for ever.
//!
//! PyTorch's `FileBaton`, which guards the build of an extension, is a file that exists while the lock is held.
//! A process that dies of a signal never deletes it. Only empty files that this start made are ever deleted.

use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::agent::clock::now;
use crate::agent::coordination::Time;
use crate::agent::pod::Settings;
use crate::agent::processes::open_files;
use crate::agent::system::mounts::Mounts;
use crate::process;
use crate::protocol::Environment;

/// How often to look at the open files again, while ranks outlive their SIGTERM.
const PERIOD: Duration = Duration::from_secs(1);
/// The kernel stamps files with a clock that lags by up to one tick.
const CLOCK_LAG: Duration = Duration::from_millis(20);
/// How many entries to read below each folder, so that a data set does not hold up the restart.
const MAX_ENTRIES: usize = 5000;

pub struct Locks {
    start_time: SystemTime,
    next_look: Time,
    /// The locks that the processes had open, each with its time, which tells it from a later one at that path.
    held: BTreeMap<PathBuf, SystemTime>,
}

impl Locks {
    pub fn from_now() -> Self {
        Self { start_time: SystemTime::now() - CLOCK_LAG, next_look: Time::ZERO, held: BTreeMap::new() }
    }

    /// Notes the locks that the processes hold. Call it before they are signalled.
    pub fn note_held(&mut self, settings: &Settings) {
        if now() < self.next_look {
            return;
        }
        let mounts = LazyCell::new(|| Mounts::read(settings));
        for process in process::descendants() {
            for (descriptor, path) in open_files::all(process.pid) {
                // Other storage is not even looked at, since a network volume may never answer.
                if mounts.is_own(&path)
                    && let Some((file, time)) = self.new_empty_file(&path)
                    && is_held_lock(
                        &path,
                        file.mode(),
                        &process::read(process.pid, &format!("fdinfo/{descriptor}")),
                    )
                {
                    self.held.insert(path, time);
                }
            }
        }
        self.next_look = now() + PERIOD;
    }

    /// Deletes the locks, and returns their paths. Call it once every process has gone.
    pub fn delete(&mut self, settings: &Settings, env: &Environment) -> Vec<PathBuf> {
        let mut locks = std::mem::take(&mut self.held);
        // A holder may have died before the stop: of a crash, or by its launcher's hand.
        let mounts = Mounts::read(settings);
        // A sidecar may hold a lock in an `emptyDir`, and nothing here could tell.
        let mounts = if settings.orders.work.awaits_sidecars { mounts.only_root() } else { mounts };
        for path in build_folders(env).flat_map(|folder| named_locks(&settings.path(&folder), &mounts)) {
            let baton = self.new_empty_file(&path).filter(|(file, _)| has_baton_mode(file.mode()));
            locks.extend(baton.map(|(_, time)| (path, time)));
        }
        locks.retain(|path, time| self.new_empty_file(path).is_some_and(|(_, present)| present == *time));
        locks.into_keys().filter(|path| fs::remove_file(path).is_ok()).collect()
    }

    fn new_empty_file(&self, path: &Path) -> Option<(Metadata, SystemTime)> {
        let file = path.symlink_metadata().ok()?;
        // Not every file system knows when a file was made.
        let time = file.modified().ok()?.min(file.created().unwrap_or_else(|_| SystemTime::now()));
        (file.is_file() && file.len() == 0 && time >= self.start_time).then_some((file, time))
    }
}

/// Whether an empty file is open as a lock, by its entry in `/proc/PID/fdinfo`.
fn is_held_lock(path: &Path, mode: u32, info: &str) -> bool {
    let field = |name| info.lines().find_map(|line| line.strip_prefix(name));
    let Some(Ok(flags)) = field("flags:").map(|flags| i32::from_str_radix(flags.trim(), 8)) else {
        return false;
    };
    let is_read_only = flags & libc::O_ACCMODE == libc::O_RDONLY;
    // The kernel releases an `flock` by itself.
    field("lock:").is_none() && (has_lock_name(path) || (is_read_only && has_baton_mode(mode)))
}

fn has_lock_name(path: &Path) -> bool {
    path.extension().or(path.file_name()).is_some_and(|ending| ending == "lock")
}

/// `FileBaton` gives `os.open` no mode, so its file is executable. One from `open` or `touch` is not.
fn has_baton_mode(mode: u32) -> bool {
    mode & 0o100 != 0
}

/// Where PyTorch builds extensions, and where scripts usually tell it to.
fn build_folders(env: &Environment) -> impl Iterator<Item = String> {
    let variable = |name: &str| env.get(name).cloned();
    let cache = variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home + "/.cache"));
    let working = std::env::current_dir().ok().map(|folder| folder.to_string_lossy().into_owned());
    let extensions =
        variable("TORCH_EXTENSIONS_DIR").or(cache.clone().map(|cache| cache + "/torch_extensions"));
    [extensions, cache, variable("TMPDIR").or(Some("/tmp".into())), working].into_iter().flatten()
}

/// The files with a lock's name below a folder, the nearest first. It follows no link, and stays on the pod's storage.
fn named_locks(folder: &Path, mounts: &Mounts) -> Vec<PathBuf> {
    let real = mounts.is_own(&std::path::absolute(folder).unwrap_or_default()).then(|| folder.canonicalize());
    let (mut unread, mut locks, mut budget) =
        (VecDeque::from_iter(real.and_then(Result::ok)), Vec::new(), MAX_ENTRIES);
    while budget > 0
        && let Some(folder) = unread.pop_front()
    {
        let entries = mounts.is_own(&folder).then(|| fs::read_dir(&folder).ok()).flatten();
        for entry in entries.into_iter().flatten().flatten().take(budget) {
            budget -= 1;
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                unread.push_back(entry.path());
            } else if has_lock_name(&entry.path()) {
                locks.push(entry.path());
            }
        }
    }
    locks
}
