//! Makes this replica's report known: in the termination message, on the status port and in the log.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use crate::agent::clock::{now, until};
use crate::agent::output::{Log, last_lines};
use crate::agent::pod::{Settings, create_parent};
use crate::agent::threads;
use crate::protocol::{Cause, Failure, Outcome, REPORT_FILE, Report, Sample, Suspect};

/// How long a stalled disk may keep the agent from exiting. Much later, the operator would take its node for lost.
const FLUSH_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Reporter {
    settings: Arc<Settings>,
    log: Log,
    pub report: watch::Sender<Report>,
    /// The gang's training so far. A member other than replica 0 learns it only at the end.
    pub sample: watch::Sender<Sample>,
    flushes: mpsc::UnboundedSender<oneshot::Sender<()>>,
}

impl Reporter {
    /// Starts the thread that writes the termination message.
    pub fn start(settings: Arc<Settings>, log: Log, report: Report) -> io::Result<Self> {
        let sample = settings.saved_assignment.as_ref().map(|saved| saved.sample.clone()).unwrap_or_default();
        let (report, sample) = (watch::Sender::new(report), watch::Sender::new(sample));
        let (flushes, requests) = mpsc::unbounded_channel();
        let reporter = Self { settings, log, report, sample, flushes };
        let writer = reporter.clone();
        threads::spawn_async("report", async move || writer.keep_saving(requests).await)?;
        Ok(reporter)
    }

    /// Waits until the termination message is current.
    pub async fn flush(&self) {
        let (request, saved) = oneshot::channel();
        self.flushes.send(request).ok();
        timeout(FLUSH_PATIENCE, saved).await.ok();
    }

    pub fn publish(&self, report: &Report) {
        if *self.report.borrow() == *report {
            return;
        }
        let before = self.report.send_replace(report.clone());
        let news = [
            ("stopping", report.ending.as_ref(), before.ending.as_ref()),
            ("waiting for the gang to be whole again", report.pause.as_ref(), before.pause.as_ref()),
        ];
        for (what, failure, known) in news {
            if let Some(why) = failure.map(describe).filter(|why| known.map(describe).as_ref() != Some(why)) {
                self.log.say(format_args!("{what}: {why}"));
            }
        }
        // A replacement's first report brings failures from before its time.
        if let (None, Some(failure), Some(_)) = (&report.ending, report.recovered.last(), before.started_at)
            && before.recovered.last() != Some(failure)
        {
            self.log.say(format_args!("restarting in place: {}", describe(failure)));
        }
    }

    /// Saves each new report at once. The last lines and the sample are saved as they change too, since a pod that
    /// runs out of memory may be killed whole.
    async fn keep_saving(self, mut flushes: mpsc::UnboundedReceiver<oneshot::Sender<()>>) {
        const PERIOD: Duration = Duration::from_secs(1);
        /// Quiet time earns a few early saves, since a rank often prints several lines just before it dies.
        const MOST_EARNED: Duration = Duration::from_secs(3);
        const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
        let (mut report, mut tail, mut sample) =
            (self.report.subscribe(), self.log.tail.subscribe(), self.sample.subscribe());
        let (mut due, mut has_complained) = (Duration::ZERO, false);
        let mut flush: Option<oneshot::Sender<()>> = None;
        loop {
            if let Err(error) = self.save()
                && !std::mem::replace(&mut has_complained, true)
            {
                self.log.say(format_args!("cannot write the termination message: {error}"));
            }
            if let Some(saved) = flush.take() {
                saved.send(()).ok();
            }
            let pause_end = due.max(now() + SHORTEST_PAUSE);
            let output = async {
                until(Some(pause_end)).await;
                tokio::select! { _ = tail.changed() => {}, _ = sample.changed() => {} }
            };
            tokio::select! {
                request = flushes.recv() => flush = request,
                _ = report.changed() => {}
                () = output => due = due.max(now().saturating_sub(MOST_EARNED)) + PERIOD,
            }
        }
    }

    /// Writes the termination message. The operator keeps every pod's in memory, so replicas after the first two
    /// leave out the curve, and the details of a failure that does not name them.
    fn save(&self) -> io::Result<()> {
        let (mut report, replica) = (self.report.borrow().clone(), self.settings.replica);
        let latest = report.ending.as_ref().or(report.recovered.last());
        let named = latest.into_iter().flat_map(|latest| [latest.member(), latest.culprit()]).flatten();
        if replica >= 2 && named.into_iter().all(|member| member.replica != replica) {
            report.recovered.clear();
            report = report.redacted();
        }
        if report.outcome == Outcome::Open {
            let tail = self.log.tail.borrow().clone();
            report.last_lines = last_lines(&tail);
        }
        let mut sample = self.sample.borrow().clone();
        if replica >= 2
            && let Some(series) = &mut sample.series
        {
            series.curve.clear();
        }
        let encoded = report.encode(&sample);
        // The file is a mount point, so it cannot be replaced. Truncating it first could leave it empty.
        let path = self.settings.path(REPORT_FILE);
        create_parent(&path)?;
        let mut file = fs::File::options().write(true).create(true).truncate(false).open(path)?;
        io::Write::write_all(&mut file, encoded.as_bytes())?;
        file.set_len(encoded.len() as u64)
    }
}

fn describe(failure: &Failure) -> String {
    let who = match (failure.rank, failure.replica) {
        (Some(rank), Some(replica)) => format!("rank {rank} in replica {replica}"),
        (_, replica) => format!("replica {}", replica.unwrap_or(0)),
    };
    let code = failure.exit_code.unwrap_or(0);
    let what = match failure.cause {
        Cause::Exit => format!("{who} exited with code {code}"),
        Cause::Signal => format!("{who} died of signal {}", code - 128),
        Cause::OutOfMemory => format!("{who} ran out of memory"),
        Cause::Hang | Cause::Concern => failure.message.lines().last().unwrap_or_default().into(),
        Cause::Lost => format!("{who} was lost"),
        Cause::Reassigned => "its pods are taking new places".into(),
        Cause::Stopped => format!("{who} was told to stop"),
        Cause::Setup if failure.exit_code.is_some() => format!("{who} failed its setup with code {code}"),
        Cause::Setup | Cause::Unrunnable | Cause::Unknown => format!("{who}: {}", failure.message),
    };
    match failure.suspect.as_deref().filter(|suspect| suspect.blamed) {
        Some(Suspect { rank: Some(rank), location, .. }) => {
            format!("{what}; the suspect is rank {rank}, {location}")
        }
        Some(Suspect { replica, location, .. }) => {
            format!("{what}; the suspect is in replica {replica}, {location}")
        }
        None => what,
    }
}
