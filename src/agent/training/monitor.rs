//! Gathers this replica's readings from all their sources, start after start.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use regex::Regex;

use super::file::MetricsFile;
use super::named::{Named, Posts};
use super::reader::Reader;
use super::scanner::Scanner;
use super::tracker::Tracker;
use super::{Count, Source, Update, endpoint};
use crate::agent::clock::now;
use crate::agent::coordination::Time;
use crate::agent::log::Log;
use crate::agent::settings::Settings;
use crate::protocol::{METRICS_FILE, Sample};

/// How long the other ranks may outlast one that has exited 0 before that is worth saying.
const EXIT_PATIENCE: Duration = Duration::from_secs(60);

pub struct Monitor {
    settings: Rc<Settings>,
    log: Log,
    patterns: Rc<Vec<(String, Regex)>>,
    url: OnceCell<String>,
    /// A restarted program does not show again whether it counts epochs from 0 or from 1.
    first_epoch: Cell<Option<u64>>,
    current: RefCell<Option<Current>>,
}

/// What belongs to one start.
struct Current {
    start: u32,
    tracker: Tracker,
    file: (MetricsFile, Named),
    /// Whether the log has said that a line of the file makes no sense.
    has_complained: bool,
    posts: Posts,
    first_exit: Option<(u32, Time)>,
    /// The last step that each rank printed, in its surest format.
    steps: BTreeMap<u32, (Source, u64)>,
    /// The last update that the leader was sent. A restart sends even an empty one, which ends the old warnings.
    sent: Option<Sample>,
}

impl Monitor {
    pub fn open(settings: Rc<Settings>, log: Log) -> Rc<Self> {
        let metrics = &settings.orders.metrics;
        let patterns = metrics.patterns.iter();
        let patterns = patterns.filter_map(|given| Some((given.name.clone(), given.compile().ok()?)));
        let (patterns, is_auto) = (Rc::new(patterns.collect()), metrics.auto);
        let (url, first_epoch, current) = Default::default();
        let monitor = Rc::new(Self { settings, log, patterns, url, first_epoch, current });
        let taker = monitor.clone();
        if is_auto
            && let Some(url) =
                endpoint::open(&monitor.settings.environment, move |body| taker.take_post(body))
        {
            monitor.url.set(url).ok();
        }
        monitor
    }

    /// That of the progress endpoint, or empty if there is none.
    pub fn url(&self) -> &str {
        self.url.get().map_or("", String::as_str)
    }

    pub fn begin(&self, start: u32) {
        self.current.replace(Some(Current {
            start,
            tracker: Tracker::new(self.settings.orders.metrics.clone()),
            file: (MetricsFile::create(self.settings.path(METRICS_FILE)), Named::new(Source::File)),
            has_complained: false,
            posts: Posts::default(),
            first_exit: None,
            steps: BTreeMap::new(),
            sent: (start == 0).then(Sample::default),
        }));
    }

    /// Returns what takes in the output of one process, as [`Scanner::scan`] does.
    pub fn watch(self: &Rc<Self>, start: u32, rank: u32) -> impl FnMut(usize, &[u8]) + use<> {
        let metrics = &self.settings.orders.metrics;
        let reader = metrics
            .auto
            .then(|| Reader::new(self.first_epoch.get(), start > 0).tracking(metrics.track.name.clone()));
        let is_idle = reader.is_none() && self.patterns.is_empty();
        let (monitor, mut scanner) = (self.clone(), Scanner::new(reader, self.patterns.clone()));
        move |stream, bytes| {
            let mut current = monitor.current.borrow_mut();
            let Some(current) = current.as_mut().filter(|current| current.start == start && !is_idle) else {
                return;
            };
            let now = now();
            for reading in scanner.scan(stream, bytes, now) {
                if let Some(Count { source, step: Some(step), .. }) = reading.count
                    && current.steps.get(&rank).is_none_or(|(known, _)| source >= *known)
                {
                    current.steps.insert(rank, (source, step));
                }
                current.tracker.take(reading, rank, now);
            }
            monitor
                .first_epoch
                .update(|known| scanner.reader.as_ref().and_then(|it| it.first_epoch).or(known));
        }
    }

    pub fn step_of(&self, rank: u32) -> Option<u64> {
        self.current.borrow().as_ref()?.steps.get(&rank).map(|(_, step)| *step)
    }

    pub fn note_exit(&self, rank: u32) {
        if let Some(current) = &mut *self.current.borrow_mut() {
            current.first_exit.get_or_insert((rank, now()));
        }
    }

    /// For how long there has been no new step, if there has been one in this start.
    pub fn stillness(&self) -> Option<Duration> {
        let mut current = self.current.borrow_mut();
        let current = current.as_mut()?;
        current.read_file(&self.log);
        current.tracker.stillness(now())
    }

    /// What the leader has yet to hear.
    pub fn news(&self) -> Option<Update> {
        let mut current = self.current.borrow_mut();
        let current = current.as_mut()?;
        current.read_file(&self.log);
        let exited = current.first_exit.filter(|(_, time)| now() >= *time + EXIT_PATIENCE);
        let sample = Sample { exited_rank: exited.map(|(rank, _)| rank), ..current.tracker.sample(now()) };
        let is_new = current.sent.replace(sample.clone()).as_ref() != Some(&sample);
        is_new.then(|| Update { start: current.start, source: current.tracker.source(), sample })
    }

    fn take_post(&self, body: &[u8]) -> bool {
        let mut current = self.current.borrow_mut();
        let Some(Current { posts, tracker, .. }) = &mut *current else { return false };
        posts.read(body).map(|reading| tracker.take(reading, 0, now())).is_some()
    }
}

impl Current {
    fn read_file(&mut self, log: &Log) {
        let (file, named) = &mut self.file;
        let lines = file.new_lines().unwrap_or_default();
        for line in lines.split_inclusive(['\n', '\r']).filter(|line| !line.trim().is_empty()) {
            if let Some(reading) = named.read_json(line) {
                self.tracker.take(reading, 0, now());
            } else if line.ends_with(['\n', '\r']) && !std::mem::replace(&mut self.has_complained, true) {
                let start = format!("{:.60}", line.trim());
                log.say(format_args!(
                    "skipping {start:?} in $MUSTER_METRICS: write one JSON object to a line"
                ));
            }
        }
    }
}
