//! Passes the agents' output on, labelled. Threads do it, so a slow reader cannot hold up Ctrl-C.

use std::io::{self, Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{Builder, JoinHandle};

use tokio::sync::mpsc::UnboundedSender;

use super::Stop;
use crate::cli::label::{Ranks, keep_label, label};
use crate::cli::output::Palette;
use crate::plan::Plan;

const CHUNK: usize = 64 << 10;

pub struct Relay {
    out: Arc<Mutex<Page>>,
    err: Arc<Mutex<Page>>,
    stops: UnboundedSender<Stop>,
}

impl Relay {
    pub fn new(plan: &Plan, stops: UnboundedSender<Stop>) -> Self {
        let ranks = Some(Ranks::of(plan)).filter(|ranks| plan.replicas > 1 || *ranks == Ranks::Marked);
        let page = |sink, palette| {
            Arc::new(Mutex::new(Page { sink, palette, ranks, unfinished: None, label: String::new() }))
        };
        let out = page(Box::new(io::stdout()) as Box<dyn Write + Send>, Palette::of(&io::stdout()));
        Self { out, err: page(Box::new(io::stderr()), Palette::of(&io::stderr())), stops }
    }

    /// The threads end when the agent's pipes close.
    pub fn attach(&self, replica: u32, agent: &mut Child) -> io::Result<Vec<JoinHandle<()>>> {
        let out = agent.stdout.take().map(|pipe| self.spawn(replica, pipe, &self.out));
        out.into_iter().chain(agent.stderr.take().map(|pipe| self.spawn(replica, pipe, &self.err))).collect()
    }

    fn spawn(
        &self,
        replica: u32,
        mut pipe: impl Read + Send + 'static,
        page: &Arc<Mutex<Page>>,
    ) -> io::Result<JoinHandle<()>> {
        let (page, stops) = (page.clone(), self.stops.clone());
        Builder::new().spawn(move || {
            if copy(replica, &mut pipe, &page).is_err() {
                let _ = stops.send(Stop::ClosedPipe);
                let _ = io::copy(&mut pipe, &mut io::sink());
            }
        })
    }
}

fn copy(replica: u32, pipe: &mut impl Read, page: &Mutex<Page>) -> io::Result<()> {
    let (mut chunk, mut held) = (vec![0; CHUNK], Vec::new());
    loop {
        let read = pipe.read(&mut chunk)?;
        held.extend_from_slice(&chunk[..read]);
        let mut page = page.lock().unwrap_or_else(PoisonError::into_inner);
        if read == 0 && page.ranks.is_some() && (!held.is_empty() || page.unfinished == Some(replica)) {
            held.push(b'\n');
        }
        // Half a line waits for its other half, unless it is a progress bar.
        let whole = held.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let urgent =
            page.ranks.is_none() || held[whole..].contains(&b'\r') || held.len() - whole >= 16 * CHUNK;
        let ready = if urgent { held.len() } else { whole };
        page.write(replica, &held[..ready])?;
        held.drain(..ready);
        if read == 0 {
            return Ok(());
        }
    }
}

/// One of our streams, on which no two replicas share a line.
struct Page {
    sink: Box<dyn Write + Send>,
    palette: Palette,
    /// Absent where there is only one writer, who needs no label.
    ranks: Option<Ranks>,
    unfinished: Option<u32>,
    /// The last line's.
    label: String,
}

impl Page {
    fn write(&mut self, replica: u32, text: &[u8]) -> io::Result<()> {
        let mut laid_out = Vec::with_capacity(text.len());
        for mut line in text.split_inclusive(|byte| *byte == b'\n') {
            let before = std::mem::replace(&mut self.unfinished, (!line.ends_with(b"\n")).then_some(replica));
            if let Some(ranks) = self.ranks.filter(|_| before != Some(replica)) {
                let rank;
                (rank, line) = ranks.attribute(replica, line);
                laid_out.extend(before.map(|_| b'\n'));
                self.label = label(rank, replica, self.palette);
                laid_out.extend(self.label.bytes());
            }
            laid_out.extend(keep_label(&self.label, line, self.palette.is_screen));
        }
        self.sink.write_all(&laid_out)?;
        self.sink.flush()
    }
}
