//! The pod's log. A thread writes it, so that a reader who stalls holds up the ranks but not the agent.

use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::io::Errno;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::agent::threads;

/// How many chunks of the ranks' output may wait to be written.
const BACKLOG: usize = 4;
/// How long the log's reader may keep the agent from exiting.
const FLUSH_PATIENCE: Duration = Duration::from_secs(30);
/// How many bytes of output to keep for the sake of its last lines.
const TAIL: usize = 16 << 10;

#[derive(Clone, Copy, Default)]
pub enum Stream {
    #[default]
    Out,
    Err,
}

/// Whose output it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Author {
    Agent,
    /// The replica's only process, whose lines get no prefix.
    Only,
    Rank(u32),
    /// One of several ranks, in a job that wants no prefixes.
    Unmarked(u32),
}

/// The right to add one chunk to the backlog.
pub type Permit = Option<OwnedSemaphorePermit>;

struct Chunk {
    stream: Stream,
    author: Author,
    bytes: Vec<u8>,
    _guards: (Permit, watch::Receiver<()>),
}

#[derive(Clone)]
pub struct Log {
    chunks: mpsc::Sender<Chunk>,
    backlog: Arc<Semaphore>,
    /// The end of what the ranks have written, on either stream.
    pub tail: watch::Sender<Vec<u8>>,
    /// Has a receiver for each process whose output is still being read, and for each unwritten chunk.
    pub pending: watch::Sender<()>,
}

impl Log {
    pub fn open() -> io::Result<Self> {
        let (chunks, unwritten) = mpsc::channel();
        let tail = watch::Sender::default();
        let threads_tail = tail.clone();
        threads::spawn("log", move || write_chunks(unwritten, &threads_tail))?;
        Ok(Self { chunks, backlog: Arc::new(Semaphore::new(BACKLOG)), tail, pending: Default::default() })
    }

    /// Writes a line of the agent's own.
    pub fn say(&self, line: impl Display) {
        self.write(Stream::Err, Author::Agent, format!("muster: {line}\n").into_bytes(), None);
    }

    pub async fn permit(&self) -> Permit {
        self.backlog.clone().acquire_owned().await.ok()
    }

    pub fn write(&self, stream: Stream, author: Author, bytes: Vec<u8>, permit: Permit) {
        let _guards = (permit, self.pending.subscribe());
        self.chunks.send(Chunk { stream, author, bytes, _guards }).ok();
    }

    /// Waits until everything that was written has gone out.
    pub async fn flush(&self) {
        tokio::time::timeout(FLUSH_PATIENCE, self.pending.closed()).await.ok();
    }
}

/// Adds to a tail, and forgets all but its end.
pub fn extend_tail(tail: &mut Vec<u8>, bytes: &[u8]) {
    tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL)..]);
    tail.drain(..tail.len().saturating_sub(TAIL));
}

fn write_chunks(chunks: mpsc::Receiver<Chunk>, tail: &watch::Sender<Vec<u8>>) {
    let (mut out, mut err) = (None, None);
    for Chunk { stream, author, bytes, _guards } in chunks {
        let (file, bytes) = match stream {
            Stream::Out => (rustix::stdio::stdout(), prefixed(&mut out, author, bytes)),
            Stream::Err => (rustix::stdio::stderr(), prefixed(&mut err, author, bytes)),
        };
        if author != Author::Agent {
            tail.send_modify(|tail| extend_tail(tail, &bytes));
        }
        write_all(file, &bytes);
    }
}

fn write_all(file: BorrowedFd, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(file, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::INTR | Errno::AGAIN) => std::thread::sleep(Duration::from_millis(1)),
            // Losing the log is no reason to lose the training.
            Err(_) => return,
        }
    }
}

/// Sees to it that no two authors share a line.
/// `unfinished` is the author of the stream's last line, if it has no end yet.
fn prefixed(unfinished: &mut Option<Author>, author: Author, bytes: Vec<u8>) -> Vec<u8> {
    let before = std::mem::replace(unfinished, (!bytes.ends_with(b"\n")).then_some(author));
    let continues = before == Some(author);
    let interrupts = before.is_some() && !continues;
    let prefix = match author {
        Author::Rank(rank) => format!("[rank {rank}] "),
        _ if interrupts => String::new(),
        _ => return bytes,
    };
    let mut lines = Vec::with_capacity(bytes.len() * 5 / 4 + prefix.len());
    lines.extend(interrupts.then_some(b'\n'));
    for (index, line) in bytes.split_inclusive(|byte| *byte == b'\n').enumerate() {
        if index > 0 || !continues {
            lines.extend_from_slice(prefix.as_bytes());
        }
        lines.extend_from_slice(line);
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_authors_share_a_line() {
        let mut unfinished = None;
        let chunks = [
            (Author::Rank(0), "a\n\nb"),
            (Author::Rank(0), "c\r"),
            (Author::Rank(1), "d"),
            (Author::Only, "e\nf"),
            (Author::Agent, "g\n"),
            (Author::Rank(0), "h\n"),
        ];
        let written = chunks.map(|(author, text)| prefixed(&mut unfinished, author, text.into())).concat();
        let expected = "[rank 0] a\n[rank 0] \n[rank 0] bc\r\n[rank 1] d\ne\nf\ng\n[rank 0] h\n";
        assert_eq!(String::from_utf8(written).unwrap(), expected);
    }
}
