//! Output that has yet to be read for progress. Adding to it is only a copy, so it never holds up a rank.

use std::collections::{BTreeMap, VecDeque};

use crate::agent::coordination::Time;
use crate::agent::training::parse::last_line_with;

/// Beyond this, the queue that holds the most loses its oldest piece. So one rank's flood costs no other's lines.
const MAX_BYTES: usize = 2 << 20;
/// What a piece takes besides its bytes.
const OVERHEAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// One of a process's two streams. Processes are numbered as they start.
    Output { process: u32, rank: u32, stream: usize },
    /// The progress endpoint. Each piece is a whole post.
    Post,
    /// The metrics file. Its lines wait on disk, and not in the backlog.
    File,
}

pub struct Piece {
    pub origin: Origin,
    pub time: Time,
    /// No bytes mean that the process has exited.
    pub bytes: Vec<u8>,
    /// Whether what came before it was dropped.
    pub follows_gap: bool,
}

#[derive(Default)]
pub struct Backlog {
    /// The name of the tracked metric.
    tracked: Option<String>,
    queues: BTreeMap<Origin, Queue>,
    size: usize,
}

#[derive(Default)]
struct Queue {
    pieces: VecDeque<Piece>,
    size: usize,
    /// The last of the dropped lines that mentions the tracked metric. It may be a trial's result.
    rescued: Option<Piece>,
}

impl Backlog {
    pub fn new(tracked: Option<String>) -> Self {
        Self { tracked, ..Self::default() }
    }

    pub fn push(&mut self, origin: Origin, bytes: &[u8], time: Time) {
        let queue = self.queues.entry(origin).or_default();
        queue.pieces.push_back(Piece { origin, time, bytes: bytes.into(), follows_gap: false });
        queue.size += bytes.len() + OVERHEAD;
        self.size += bytes.len() + OVERHEAD;
        while self.size > MAX_BYTES && self.drop_oldest().is_some() {}
    }

    /// An origin's newest piece is never dropped.
    fn drop_oldest(&mut self) -> Option<()> {
        let queues = self.queues.values_mut().filter(|queue| queue.pieces.len() > 1);
        let queue = queues.max_by_key(|queue| queue.size)?;
        let oldest = queue.pieces.pop_front()?;
        queue.pieces.front_mut()?.follows_gap = true;
        queue.size -= oldest.bytes.len() + OVERHEAD;
        self.size -= oldest.bytes.len() + OVERHEAD;
        if let Some(line) = self.tracked.as_ref().and_then(|name| last_line_with(name, &oldest.bytes)) {
            queue.rescued = Some(Piece { bytes: [b"\n", line].concat(), follows_gap: true, ..oldest });
        }
        Some(())
    }

    /// Empties it. The oldest piece comes first.
    pub fn take(&mut self) -> Vec<Piece> {
        self.size = 0;
        let queues = std::mem::take(&mut self.queues).into_values();
        let mut pieces = Vec::from_iter(queues.flat_map(|it| it.rescued.into_iter().chain(it.pieces)));
        pieces.sort_by_key(|piece| piece.time);
        pieces
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_loses_its_own_start_and_nothing_of_another_rank() {
        let [quiet, loud] = [0, 1].map(|rank| Origin::Output { process: rank, rank, stream: 0 });
        let mut backlog = Backlog::default();
        backlog.push(quiet, b"val_loss", Time::ZERO);
        backlog.push(quiet, b" 0.5\n", Time::ZERO);
        (1..=200).for_each(|number| backlog.push(loud, &[number; 64 << 10], Time::from_secs(number.into())));
        let pieces = backlog.take();
        let gaps = Vec::from_iter(pieces.iter().map(|piece| piece.follows_gap));
        assert_eq!([&pieces[0].bytes[..], &pieces[1].bytes].concat(), b"val_loss 0.5\n");
        assert_eq!((&gaps[..4], pieces.len()), (&[false, false, true, false][..], 33));
        assert_eq!(pieces[32].bytes[0], 200);
    }
}
