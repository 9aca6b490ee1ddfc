//! Collects this replica's output and posts, has the [`Worker`] read them, and keeps what it found.

mod backlog;
mod budget;
mod endpoint;
mod file;
mod worker;

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;

use self::backlog::{Backlog, Origin};
use self::worker::{Snapshot, Vitals, Worker};
use super::parse::Patterns;
use crate::agent::clock::now;
use crate::agent::coordination::Time;
use crate::agent::output::Log;
use crate::agent::pod::Settings;
use crate::agent::threads;
use crate::protocol::{Checkpoint, Sample, Update, Warmth};

/// How long the other ranks may outlast one that has exited 0 before that is worth saying.
const EXIT_PATIENCE: Duration = Duration::from_secs(60);

/// What lasts from start to start.
pub struct Monitor {
    settings: Arc<Settings>,
    log: Log,
    patterns: Arc<Patterns>,
    /// The progress endpoint's URL, or empty if there is none.
    pub url: String,
    current: Rc<RefCell<Option<Rc<Progress>>>>,
}

/// The progress of one start.
pub struct Progress {
    start: u32,
    /// Whether anything reads the ranks' output.
    reads_output: bool,
    processes: Cell<u32>,
    backlog: RefCell<Backlog>,
    /// A pass holds the lock on its thread, so no further thread is started while one is stuck.
    worker: Arc<Mutex<Worker>>,
    latest: RefCell<Snapshot>,
    first_exit: OnceCell<(u32, Time)>,
    pub warmth: Cell<Option<Warmth>>,
    /// The last update that the leader was sent. A restart sends even an empty one, which ends the old warnings.
    sent: RefCell<Option<Sample>>,
}

impl Monitor {
    pub fn open(settings: Arc<Settings>, log: Log) -> Rc<Self> {
        let metrics = &settings.orders.metrics;
        let patterns = Arc::new(Patterns::compile(&metrics.patterns));
        let current = Rc::<RefCell<Option<Rc<Progress>>>>::default();
        let posted_to = current.clone();
        let take_post = move |body: &[u8]| {
            if let Some(progress) = &*posted_to.borrow() {
                progress.backlog.borrow_mut().push(Origin::Post, body, now());
            }
        };
        let url = if metrics.auto { endpoint::open(&settings.environment, take_post) } else { None };
        Rc::new(Self { settings, log, patterns, url: url.unwrap_or_default(), current })
    }

    pub fn begin(&self, start: u32) -> Rc<Progress> {
        let metrics = &self.settings.orders.metrics;
        let first_epoch = self.current.take().and_then(|before| before.latest.borrow().first_epoch);
        let worker = Worker::new(self, start > 0, first_epoch);
        let progress = Rc::new(Progress {
            start,
            reads_output: metrics.auto || !metrics.patterns.is_empty(),
            processes: Cell::new(0),
            backlog: Backlog::new(metrics.track.name.clone()).into(),
            latest: worker.known.clone().into(),
            worker: Arc::new(Mutex::new(worker)),
            first_exit: OnceCell::new(),
            warmth: Cell::new(None),
            sent: (start == 0).then(Sample::default).into(),
        });
        self.current.replace(Some(progress.clone()));
        progress
    }
}

impl Progress {
    /// Returns what takes in one process's two streams. No bytes mean that the process has exited.
    pub fn watch(self: &Rc<Self>, rank: u32) -> impl FnMut(usize, &[u8]) + use<> {
        let (progress, process) = (self.clone(), self.processes.replace(self.processes.get() + 1));
        move |stream, bytes| {
            if progress.reads_output {
                progress.backlog.borrow_mut().push(Origin::Output { process, rank, stream }, bytes, now());
            }
        }
    }

    /// Reads what has come so far, if the budget allows. It may take any time, and is safe to cancel.
    pub async fn catch_up(&self, is_last: bool) {
        let mut worker = self.worker.clone().lock_owned().await;
        let time = now();
        let Some(allowance) = worker.budget.allowance(time, is_last) else { return };
        let pieces = self.backlog.borrow_mut().take();
        if let Some(snapshot) = threads::run("progress", move || worker.read(pieces, time, allowance)).await {
            self.latest.replace(snapshot);
        }
    }

    pub fn step_of(&self, rank: u32) -> Option<u64> {
        self.latest.borrow().steps.get(&rank).map(|(_, step)| *step)
    }

    pub fn note_exit(&self, rank: u32) {
        self.first_exit.get_or_init(|| (rank, now()));
    }

    /// For how long there had been no new step at the last pass, if there had been one in this start.
    pub fn stillness(&self) -> Option<Duration> {
        self.latest.borrow().stillness
    }

    pub fn vitals(&self) -> Vitals {
        self.latest.borrow().vitals
    }

    /// What the leader has yet to hear.
    pub fn news(&self, checkpoint: Option<Checkpoint>) -> Option<Update> {
        let latest = self.latest.borrow();
        let exited = self.first_exit.get().filter(|(_, time)| now() >= *time + EXIT_PATIENCE);
        let sample = Sample {
            exited_rank: exited.map(|(rank, _)| *rank),
            checkpoint,
            warmth: self.warmth.get(),
            ..latest.sample.clone()
        };
        let is_new = self.sent.replace(Some(sample.clone())).as_ref() != Some(&sample);
        is_new.then(|| Update { start: self.start, source: latest.source, sample })
    }
}
