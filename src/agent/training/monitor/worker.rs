//! Reads one start's progress. It runs on a thread of its own, since it parses text and opens a file.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::Monitor;
use super::backlog::{Origin, Piece};
use super::budget::{Budget, affordable_lines};
use super::file::MetricsFile;
use crate::agent::clock::now;
use crate::agent::coordination::{Loss, Time};
use crate::agent::output::Log;
use crate::agent::training::Count;
use crate::agent::training::parse::{Named, Patterns, Posts, Reader, Scanner, is_break, last_line_with};
use crate::agent::training::tracker::Tracker;
use crate::protocol::{METRICS_FILE, Metrics, Sample, Source};

/// What is known after a pass.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub source: Option<Source>,
    pub sample: Sample,
    /// For how long there had been no new step, if there had been one.
    pub stillness: Option<Duration>,
    pub vitals: Vitals,
    /// The last step that each rank printed, in its surest format.
    pub steps: BTreeMap<u32, (Source, u64)>,
    /// A restarted program does not show again whether it counts epochs from 0 or from 1.
    pub first_epoch: Option<u64>,
}

/// What the concerns go by.
#[derive(Clone, Copy, Default)]
pub struct Vitals {
    /// When the training last made progress, or may have in output that was passed over.
    pub progress_time: Option<Time>,
    pub is_count_finished: bool,
    pub loss: Loss,
}

pub struct Worker {
    pub budget: Budget,
    pub known: Snapshot,
    metrics: Metrics,
    patterns: Arc<Patterns>,
    is_restart: bool,
    /// One for each process.
    scanners: BTreeMap<u32, Scanner>,
    posts: Posts,
    file: (MetricsFile, Named),
    /// Taken to say, once, that a line of the file makes no sense.
    log: Option<Log>,
    tracker: Tracker,
    /// When output was last passed over. It may have had a step.
    skip_time: Time,
}

impl Worker {
    pub fn new(monitor: &Monitor, is_restart: bool, first_epoch: Option<u64>) -> Self {
        let Monitor { settings, patterns, log, .. } = monitor;
        let metrics = &settings.orders.metrics;
        Self {
            budget: Budget::default(),
            known: Snapshot { first_epoch, ..Snapshot::default() },
            metrics: metrics.clone(),
            patterns: patterns.clone(),
            is_restart,
            scanners: BTreeMap::new(),
            posts: Posts::default(),
            file: (MetricsFile::create(settings.path(METRICS_FILE)), Named::default()),
            log: Some(log.clone()),
            tracker: Tracker::new(metrics.clone()),
            skip_time: Time::ZERO,
        }
    }

    /// Reads what has come until `time`, or as much of it as the allowance pays for.
    pub fn read(&mut self, mut pieces: Vec<Piece>, time: Time, allowance: Duration) -> Snapshot {
        let began = thread_cpu_time();
        let appended = self.file.0.new_lines();
        pieces.extend(appended.map(|bytes| Piece { origin: Origin::File, time, bytes, follows_gap: false }));
        let mut unread = BTreeMap::<Origin, usize>::new();
        for piece in &pieces {
            *unread.entry(piece.origin).or_default() +=
                lines(piece).filter(|line| ends_line(piece, line)).count();
        }
        let sources = unread.len();
        let (mut lines_read, mut affordable) = (0, usize::MAX);
        // The tracked metric's last value is a trial's result, so a flood after it must not hide it.
        let last_mentions = BTreeMap::from_iter(pieces.iter().filter_map(|piece| {
            Some((piece.origin, last_line_with(self.metrics.track.name.as_ref()?, &piece.bytes)?.as_ptr()))
        }));
        for piece in &pieces {
            let later = unread.entry(piece.origin).or_default();
            if piece.follows_gap {
                self.skip(piece.origin, &[]);
            }
            for line in lines(piece) {
                *later -= usize::from(ends_line(piece, line));
                if *later < affordable || last_mentions.get(&piece.origin) == Some(&line.as_ptr()) {
                    self.read_line(piece.origin, line, piece.time);
                    lines_read += 1;
                    affordable = affordable_lines(allowance, thread_cpu_time() - began, lines_read, sources);
                } else if piece.origin != Origin::File {
                    self.skip(piece.origin, line);
                }
            }
        }
        self.budget.spend(thread_cpu_time() - began);
        self.known.source = self.tracker.source();
        self.known.sample = self.tracker.sample();
        let progress_time = self.tracker.progress_time().map(|time| time.max(self.skip_time));
        self.known.vitals = Vitals {
            progress_time,
            is_count_finished: self.tracker.is_finished(),
            loss: self.tracker.loss(),
        };
        // What the ranks have printed since `time` is not known, however long this pass took.
        let since_skip = time.saturating_sub(self.skip_time);
        self.known.stillness = self.tracker.stillness(time).map(|still| still.min(since_skip));
        self.known.clone()
    }

    fn scanner(&mut self, process: u32) -> &mut Scanner {
        self.scanners.entry(process).or_insert_with(|| {
            let reader =
                || Reader::new(self.known.first_epoch, self.is_restart, self.metrics.track.name.clone());
            Scanner::new(self.metrics.auto.then(reader), self.patterns.clone())
        })
    }

    fn skip(&mut self, origin: Origin, bytes: &[u8]) {
        self.skip_time = now();
        if let Origin::Output { process, stream, .. } = origin {
            self.scanner(process).skip(stream, bytes);
        }
    }

    fn read_line(&mut self, origin: Origin, line: &[u8], time: Time) {
        let (process, rank, stream) = match origin {
            Origin::Output { process, rank, stream } => (process, rank, stream),
            Origin::Post => {
                let reading = self.posts.read(line, self.tracker.source() == Some(Source::Bar));
                return self.tracker.take(reading.unwrap_or_default(), 0, time);
            }
            Origin::File => return self.read_file_line(&String::from_utf8_lossy(line)),
        };
        let posted_total = self.posts.total();
        let scanner = self.scanner(process);
        scanner.reader.iter_mut().for_each(|reader| reader.posted_total = posted_total);
        let readings = scanner.scan(stream, line);
        self.known.first_epoch =
            scanner.reader.as_ref().and_then(|reader| reader.first_epoch).or(self.known.first_epoch);
        for reading in readings {
            if let Some(Count { source, step: Some(step), .. }) = reading.count
                && self.known.steps.get(&rank).is_none_or(|(known, _)| source >= *known)
            {
                self.known.steps.insert(rank, (source, step));
            }
            self.tracker.take(reading, rank, time);
        }
    }

    fn read_file_line(&mut self, line: &str) {
        if let Some(reading) = self.file.1.read_json(line) {
            self.tracker.take(reading, 0, now());
        } else if line.ends_with(['\n', '\r'])
            && let Some(log) = self.log.take()
        {
            let start = format!("{:.60}", line.trim());
            log.say(format_args!("skipping {start:?} in $MUSTER_METRICS: write one JSON object to a line"));
        }
    }
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// A piece's lines with their breaks. The first may have begun in an earlier piece, and the last may be unfinished.
fn lines(piece: &Piece) -> impl Iterator<Item = &[u8]> {
    let lines = piece.bytes.split_inclusive(|byte| piece.origin != Origin::Post && is_break(byte));
    let lines = lines.filter(|line| piece.origin != Origin::File || !line.trim_ascii().is_empty());
    lines.chain(piece.bytes.is_empty().then_some(&[][..]))
}

/// Blank lines cost nothing, so they take none of the places of a source's last lines.
fn ends_line(piece: &Piece, line: &[u8]) -> bool {
    piece.origin == Origin::Post || (line.len() > 1 && line.last().is_some_and(is_break))
}
