//! Copies of the ranks' output in the job's log folder. A thread writes them, and drops what it cannot keep up with,
//! so that slow or full storage never holds up a rank.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::log::Log;
use crate::agent::pod::create_parent;
use crate::agent::threads;

/// How many bytes may wait to be written.
const BACKLOG: u32 = 16 << 20;
/// What a chunk takes besides its bytes.
const OVERHEAD: usize = 128;
/// The part of the backlog that is kept for notices of a gap.
const RESERVE: usize = 1 << 20;
const GAP: &[u8] = b"\nmuster: output is missing here, since the storage was too slow\n";
/// How long the storage may keep the agent from exiting.
const FLUSH_PATIENCE: Duration = Duration::from_secs(10);

struct Chunk {
    path: Arc<Path>,
    bytes: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

#[derive(Clone)]
pub struct Archive {
    folder: PathBuf,
    chunks: mpsc::Sender<Chunk>,
    room: Arc<Semaphore>,
}

/// One process's file.
pub struct LogFile {
    archive: Archive,
    path: Arc<Path>,
    is_dropping: Cell<bool>,
}

impl Archive {
    pub fn open(folder: &str, log: Log) -> io::Result<Self> {
        let (chunks, unwritten) = mpsc::channel();
        threads::spawn("log-folder", move || write_chunks(unwritten, &log))?;
        Ok(Self { folder: folder.into(), chunks, room: Arc::new(Semaphore::new(BACKLOG as usize)) })
    }

    /// `name` is the path within the folder.
    pub fn file(&self, name: &str) -> LogFile {
        LogFile { archive: self.clone(), path: self.folder.join(name).into(), is_dropping: Cell::new(false) }
    }

    pub async fn flush(&self) {
        tokio::time::timeout(FLUSH_PATIENCE, self.room.acquire_many(BACKLOG)).await.ok();
    }
}

impl LogFile {
    /// A gap is marked where it begins, since no output may follow it.
    pub fn write(&self, bytes: &[u8]) {
        let Archive { chunks, room, .. } = &self.archive;
        let fits = room.available_permits() >= bytes.len() + OVERHEAD + RESERVE;
        let was_dropping = self.is_dropping.replace(!fits);
        if !fits && was_dropping {
            return;
        }
        let bytes = if fits { bytes } else { GAP };
        if let Ok(_room) = room.clone().try_acquire_many_owned((bytes.len() + OVERHEAD) as u32) {
            chunks.send(Chunk { path: self.path.clone(), bytes: bytes.into(), _room }).ok();
        }
    }
}

fn write_chunks(chunks: mpsc::Receiver<Chunk>, log: &Log) {
    let mut has_complained = false;
    while let Ok(first) = chunks.recv() {
        let mut batch = Vec::from_iter(std::iter::once(first).chain(chunks.try_iter()));
        batch.sort_by(|one, other| one.path.cmp(&other.path));
        for of_file in batch.chunk_by(|one, other| one.path == other.path) {
            let path = &of_file[0].path;
            if let Err(error) = append(path, of_file)
                && !std::mem::replace(&mut has_complained, true)
            {
                log.say(format_args!("cannot write {}, and the training goes on: {error}", path.display()));
            }
        }
        // The room is given back only once the files are closed, which is when a network volume stores them.
        drop(batch);
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn append(path: &Path, chunks: &[Chunk]) -> io::Result<()> {
    create_parent(path)?;
    let mut file = File::options().create(true).append(true).open(path)?;
    chunks.iter().try_for_each(|chunk| file.write_all(&chunk.bytes))
}
