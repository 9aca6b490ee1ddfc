//! A replica that reads what a test prints.

mod bars;
mod divergence;
mod lines;
mod liveness;
mod odd_numbers;
mod sources;
mod values;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::parse::{Named, Patterns, Posts, Reader, Scanner, is_break};
use super::tracker::Tracker;
use super::{Board, Reading};
use crate::protocol::{Metrics, Pattern, Point, Sample, Track, Update};

/// One replica, on which a second passes with each write.
pub struct Replica {
    scanner: Scanner,
    tracker: Tracker,
    now: Duration,
}

impl Replica {
    pub fn new() -> Self {
        Self::with(Metrics::default(), false)
    }

    pub fn with(settings: Metrics, may_resume: bool) -> Self {
        let reader = Reader::new(None, may_resume, settings.track.name.clone());
        let scanner = Scanner::new(Some(reader), Arc::new(Patterns::compile(&settings.patterns)));
        Self { scanner, tracker: Tracker::new(settings), now: Duration::from_secs(100) }
    }

    pub fn write(&mut self, stream: usize, text: &str) -> String {
        self.now += Duration::from_secs(1);
        let lines = text.as_bytes().split_inclusive(is_break);
        for reading in lines.flat_map(|line| self.scanner.scan(stream, line)) {
            self.tracker.take(reading, 0, self.now);
        }
        self.shown()
    }

    pub fn print(&mut self, line: &str) -> String {
        self.write(0, &format!("{line}\n"))
    }

    pub fn take(&mut self, reading: Reading, rank: u32) {
        self.tracker.take(reading, rank, self.now);
    }

    /// For how many seconds it would have made no progress, a minute from now.
    fn stillness_in_a_minute(&self) -> Option<u64> {
        self.tracker.stillness(self.now + Duration::from_secs(60)).map(|stillness| stillness.as_secs())
    }

    /// Draws one state of a bar of tqdm's.
    fn draw(&mut self, label: &str, done: u64, total: u64, values: &str) -> String {
        let percent = done * 100 / total;
        self.write(
            1,
            &format!("\r{label}{percent:3}%|█▎   | {done}/{total} [00:42<05:08,  2.86it/s{values}]"),
        )
    }

    pub fn sample(&self) -> Sample {
        self.tracker.sample()
    }

    /// Such as `3/10 loss=0.5`, with `?` for what is not known.
    fn shown(&self) -> String {
        let sample = self.sample();
        let [step, total] = [sample.step, sample.total_steps]
            .map(|count| count.map_or("?".into(), |count| count.to_string()));
        let metrics = sample.metrics.iter().map(|(name, value)| format!(" {name}={value}"));
        format!("{step}/{total}{}", String::from_iter(metrics))
    }
}

const NOTHING: &str = "?/?";

fn tracking(name: &str) -> Replica {
    let track = Track { name: Some(name.into()), ..Track::default() };
    Replica::with(Metrics { track, ..Metrics::default() }, false)
}
