//! Passes the agents' output on, labelled. Threads do it, so a slow reader cannot hold up Ctrl-C.

use std::io::{self, IsTerminal, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{Builder, JoinHandle};

use anstream::stream::RawStream;
use memchr::memmem;
use tokio::sync::mpsc::UnboundedSender;

use super::stops::{Stop, Stops};
use crate::cli::label::{Labels, RankOutput};
use crate::cli::output::is_screen;
use crate::plan::Plan;

const CHUNK: usize = 64 << 10;
/// tqdm writes this after a bar that is within another.
const CURSOR_UP: &[u8] = b"\x1b[A";

/// Copies one pipe of every agent to one of our own streams.
pub struct Relay {
    stream: Arc<Mutex<Stream>>,
    stops: UnboundedSender<Stop>,
}

impl Relay {
    pub fn new(sink: impl RawStream + IsTerminal + Send + 'static, plan: &Plan, stops: &Stops) -> Self {
        let ranks =
            Some(RankOutput::of(plan)).filter(|ranks| plan.replicas > 1 || *ranks == RankOutput::Marked);
        let (labels, is_screen) = (Labels::on(&sink), is_screen(&sink));
        let stream =
            Stream { sink: Box::new(sink), is_screen, labels, ranks, unfinished: None, label: String::new() };
        Self { stream: Arc::new(Mutex::new(stream)), stops: stops.sender.clone() }
    }

    /// The thread ends when the pipe closes.
    pub fn attach(&self, replica: u32, mut pipe: impl Read + Send + 'static) -> io::Result<JoinHandle<()>> {
        let (stream, stops) = (self.stream.clone(), self.stops.clone());
        Builder::new().spawn(move || {
            if copy(replica, &mut pipe, &stream).is_err() {
                let _ = stops.send(Stop::ClosedPipe);
                let _ = io::copy(&mut pipe, &mut io::sink());
            }
        })
    }
}

fn copy(replica: u32, pipe: &mut impl Read, stream: &Mutex<Stream>) -> io::Result<()> {
    let (mut chunk, mut held) = (vec![0; CHUNK], Vec::new());
    loop {
        let read = pipe.read(&mut chunk)?;
        held.extend_from_slice(&chunk[..read]);
        let mut stream = stream.lock().unwrap_or_else(PoisonError::into_inner);
        if read == 0 && stream.ranks.is_some() && (!held.is_empty() || stream.unfinished == Some(replica)) {
            held.push(b'\n');
        }
        // Half a line waits for its other half, unless it is a progress bar.
        let whole = held.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let urgent =
            stream.ranks.is_none() || held[whole..].contains(&b'\r') || held.len() - whole >= 16 * CHUNK;
        let ready = if urgent { held.len() } else { whole };
        stream.write(replica, &held[..ready])?;
        held.drain(..ready);
        if read == 0 {
            return Ok(());
        }
    }
}

/// One of our streams, on which no two replicas share a line.
struct Stream {
    sink: Box<dyn Write + Send>,
    is_screen: bool,
    labels: Labels,
    /// Absent where there is only one writer, who needs no label.
    ranks: Option<RankOutput>,
    /// The replica whose line has no line break yet.
    unfinished: Option<u32>,
    /// The label of the last line.
    label: String,
}

impl Stream {
    fn write(&mut self, replica: u32, text: &[u8]) -> io::Result<()> {
        let mut laid_out = Vec::with_capacity(text.len());
        for mut line in text.split_inclusive(|byte| *byte == b'\n') {
            let before = std::mem::replace(&mut self.unfinished, (!line.ends_with(b"\n")).then_some(replica));
            if before != Some(replica)
                && let Some(ranks) = self.ranks
            {
                let rank;
                (rank, line) = ranks.attribute(replica, line);
                if before.is_some() {
                    laid_out.push(b'\n');
                }
                self.label = self.labels.label(rank, replica);
                laid_out.extend(self.label.bytes());
            }
            laid_out.extend(self.labels.repeat(&self.label, line));
        }
        let mut written = 0;
        if !self.is_screen {
            for at in memmem::find_iter(&laid_out, CURSOR_UP) {
                self.sink.write_all(&laid_out[written..at])?;
                written = at + CURSOR_UP.len();
            }
        }
        self.sink.write_all(&laid_out[written..])?;
        self.sink.flush()
    }
}
