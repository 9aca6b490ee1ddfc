//! Cuts one process's output into lines and states of bars, and reads them with the formats and the patterns.

mod bar;
mod line;
mod named;
mod numbers;
mod pairs;
mod patterns;
mod reader;
mod wanted;

use std::sync::Arc;

pub use self::named::{Named, Posts};
pub use self::patterns::Patterns;
pub use self::reader::Reader;
use super::{Count, Reading};
use crate::protocol::Source;

/// Of a longer line, only the two ends are read.
const LONGEST_LINE: usize = 16 << 10;
/// Stands where the middle of a long line was.
const GAP: char = '\n';

pub struct Scanner {
    /// Absent if the built-in formats are off.
    pub reader: Option<Reader>,
    patterns: Arc<Patterns>,
    named: Named,
    /// For each stream, its unfinished line. There is none if that line's start was skipped.
    unfinished: [Option<Vec<u8>>; 2],
}

impl Scanner {
    pub fn new(reader: Option<Reader>, patterns: Arc<Patterns>) -> Self {
        let unfinished = [Some(Vec::new()), Some(Vec::new())];
        Self { reader, patterns, named: Named::default(), unfinished }
    }

    /// Takes in a stream's next line with its break, or a part of that line. No bytes mean that the stream has ended.
    pub fn scan(&mut self, stream: usize, bytes: &[u8]) -> Vec<Reading> {
        let is_whole = bytes.last().is_none_or(is_break);
        let begun = std::mem::replace(&mut self.unfinished[stream], is_whole.then(Vec::new));
        let Some(mut line) = begun else { return Vec::new() };
        extend(&mut line, &bytes[..bytes.len().saturating_sub(is_whole.into())]);
        // tqdm ends a state only when it begins the next, which may never come.
        let is_bar = line.trim_ascii_end().ends_with(b"]") && line.contains(&b'|');
        let readings = if (is_whole && !line.is_empty()) || is_bar { self.read(&line) } else { Vec::new() };
        self.unfinished[stream].get_or_insert(line);
        readings
    }

    /// Passes over some of a stream. The rest of a line must not be read: `val_loss` might become `loss`.
    pub fn skip(&mut self, stream: usize, bytes: &[u8]) {
        self.unfinished[stream] = bytes.last().is_some_and(is_break).then(Vec::new);
    }

    fn read(&mut self, line: &[u8]) -> Vec<Reading> {
        let text = anstream::adapter::strip_str(&String::from_utf8_lossy(line)).to_string();
        let text = text.split_once(GAP).map(join_ends).unwrap_or(text);
        let mut readings = self.reader.as_mut().map(|reader| reader.read(&text)).unwrap_or_default();
        let matched = self.named.read(Source::Pattern, self.patterns.values(&text));
        // Whichever of the two has the line's step goes first, so that the other's metrics belong to it.
        readings.insert(if matched.count.is_some() { 0 } else { readings.len() }, matched);
        readings
    }
}

pub fn is_break(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// The last finished line that mentions a metric, with its break.
pub fn last_line_with<'a>(name: &str, bytes: &'a [u8]) -> Option<&'a [u8]> {
    let at = memchr::memmem::find_iter(bytes, name).last()?;
    let start = bytes[..at].iter().rposition(is_break).map_or(0, |end| end + 1);
    Some(&bytes[start..=at + bytes[at..].iter().position(is_break)?])
}

fn count_epochs(epoch: f64, total: Option<u64>) -> Option<Count> {
    (epoch.fract() == 0.0).then_some(Count { source: Source::Epochs, step: Some(epoch as u64), total })
}

fn extend(line: &mut Vec<u8>, bytes: &[u8]) {
    line.extend_from_slice(bytes);
    if line.len() > LONGEST_LINE {
        line.splice(LONGEST_LINE / 2..=line.len() - LONGEST_LINE / 2, [GAP as u8]);
    }
}

/// Leaves out the value and the name that the gap may have cut: `1e30` might become `1`, and `val_loss` `loss`.
fn join_ends((start, end): (&str, &str)) -> String {
    let start = start.rsplit_once([' ', ',']).unwrap_or_default().0;
    let after_value = end.trim_start_matches(|letter: char| !letter.is_ascii_digit()).split_once([' ', ',']);
    format!("{start} | {}", after_value.unwrap_or_default().1)
}
