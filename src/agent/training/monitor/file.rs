//! The metrics file. It is a plain file, so a rank's write to it never waits for the agent.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{FallocateFlags, fallocate};

use crate::agent::pod::create_parent;
use crate::agent::training::parse::is_break;

/// The most that is read at once. If more has been added, the older lines are skipped.
const MAX_READ: u64 = 1 << 20;
/// This much of the file's end stays on disk.
const KEPT: u64 = 16 << 20;

pub struct MetricsFile {
    path: PathBuf,
    /// Where the first unread line begins.
    offset: u64,
}

impl MetricsFile {
    /// Removes what an earlier start has written.
    pub fn create(path: PathBuf) -> Self {
        create_parent(&path).ok();
        fs::remove_file(&path).ok();
        Self { path, offset: 0 }
    }

    /// The lines that have been added, if any. The last may be unfinished, and then comes again.
    pub fn new_lines(&mut self) -> Option<Vec<u8>> {
        // Opened only for reading, a pipe in its place would block for ever.
        let file = File::options().read(true).write(true).open(&self.path).ok()?;
        let length = file.metadata().ok()?.len();
        if length < self.offset {
            self.offset = 0;
        }
        let skips = length - self.offset > MAX_READ;
        self.offset = self.offset.max(length.saturating_sub(MAX_READ));
        let mut bytes = vec![0; (length - self.offset) as usize];
        file.read_exact_at(&mut bytes, self.offset).ok()?;
        self.offset += bytes.iter().rposition(is_break).map_or(0, |end| end as u64 + 1);
        if skips {
            bytes.drain(..bytes.iter().position(is_break).unwrap_or(0));
        }
        if length > KEPT {
            fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, length - KEPT).ok();
        }
        (!bytes.is_empty()).then_some(bytes)
    }
}
