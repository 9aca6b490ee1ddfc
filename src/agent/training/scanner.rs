//! Cuts one process's output into lines and states of bars, and reads them with the formats and the patterns.

use std::rc::Rc;
use std::time::Duration;

use regex::Regex;

use super::named::Named;
use super::reader::Reader;
use super::{Reading, Source, patterns};
use crate::agent::coordination::Time;

/// A longer line is not read.
const LONGEST_LINE: usize = 16 << 10;
/// Reading a line costs far more than passing it on. Of a flood, only the end of each chunk is read.
const LINES_PER_SECOND: u32 = 10_000;
const LINES_OF_A_FLOOD: usize = 4;
const SECOND: Duration = Duration::from_secs(1);

pub struct Scanner {
    /// Absent if the built-in formats are off.
    pub reader: Option<Reader>,
    patterns: Rc<Vec<(String, Regex)>>,
    named: Named,
    /// For each stream, its unfinished line.
    unfinished: [Vec<u8>; 2],
    /// Each line that is read moves this later. Output counts as a flood while it is in the future.
    paid_until: Time,
}

impl Scanner {
    pub fn new(reader: Option<Reader>, patterns: Rc<Vec<(String, Regex)>>) -> Self {
        let named = Named::new(Source::Pattern);
        Self { reader, patterns, named, unfinished: Default::default(), paid_until: Time::ZERO }
    }

    /// Takes in more of a stream. No bytes mean that it has ended.
    pub fn scan(&mut self, stream: usize, bytes: &[u8], now: Time) -> Vec<Reading> {
        let is_break = |byte: &u8| matches!(byte, b'\n' | b'\r');
        let mut held = std::mem::take(&mut self.unfinished[stream]);
        let mut readings = Vec::new();
        let (Some(first), Some(last)) = (bytes.iter().position(is_break), bytes.iter().rposition(is_break))
        else {
            extend(&mut held, bytes);
            self.hold(stream, held, bytes.is_empty(), &mut readings);
            return readings;
        };
        self.paid_until = self.paid_until.clamp(now.saturating_sub(SECOND), now + SECOND);
        let most = if self.paid_until < now { usize::MAX } else { LINES_OF_A_FLOOD };
        let mut lines: Vec<_> = bytes[first..last].rsplit(is_break).take(most).collect();
        extend(&mut held, &bytes[..first]);
        lines.push(&held);
        for line in lines.into_iter().rev().filter(|line| !line.is_empty()) {
            self.paid_until += SECOND / LINES_PER_SECOND;
            self.read(line, &mut readings);
        }
        held.clear();
        extend(&mut held, &bytes[last + 1..]);
        self.hold(stream, held, false, &mut readings);
        readings
    }

    fn hold(&mut self, stream: usize, line: Vec<u8>, has_ended: bool, readings: &mut Vec<Reading>) {
        // tqdm ends a state only when it begins the next, which may never come.
        if has_ended || (line.trim_ascii_end().ends_with(b"]") && line.contains(&b'|')) {
            self.read(&line, readings);
        }
        if !has_ended {
            self.unfinished[stream] = line;
        }
    }

    fn read(&mut self, line: &[u8], readings: &mut Vec<Reading>) {
        if line.len() > LONGEST_LINE {
            return;
        }
        let text = anstream::adapter::strip_str(&String::from_utf8_lossy(line)).to_string();
        let values = patterns::values(&self.patterns, &text);
        let mut matched = (!values.is_empty()).then(|| self.named.read(values));
        // Whichever of the two has the line's step goes first, so that the other's metrics belong to it.
        readings.extend(matched.take_if(|reading| reading.count.is_some()));
        readings.extend(self.reader.iter_mut().flat_map(|reader| reader.read(&text)));
        readings.extend(matched);
    }
}

/// Keeps just enough of a long line to show that it is too long.
fn extend(line: &mut Vec<u8>, bytes: &[u8]) {
    let room = (LONGEST_LINE + 1).saturating_sub(line.len());
    line.extend_from_slice(&bytes[..bytes.len().min(room)]);
}
