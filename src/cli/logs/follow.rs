//! `muster logs -f`. A gang within the limit is streamed; a larger one is asked in turns for what is new.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::LogParams;

use super::reader::{self, Reader};
use super::{Filter, Printer, has_log};
use crate::cli::cluster::is_refusal;
use crate::cli::job::{Handle, STATUS_LAG, View};
use crate::cli::{output, status};
use crate::lifecycle::Pod;

/// The least time between two requests for one pod's log.
const PAUSE: Duration = Duration::from_secs(1);

/// The replica of each pod that a resize may have moved while its log was being read.
type Replicas = RefCell<HashMap<Box<str>, u32>>;

/// How far one pod's log has been read.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// The time of the last line.
    seen: Option<Timestamp>,
    /// `--tail`, until a read has succeeded.
    tail: Option<u32>,
    asked: Option<Instant>,
    /// Being read, or read to its end.
    settled: bool,
    failing: bool,
}

/// How long one read goes on, and whether another follows.
#[derive(Clone, Copy, PartialEq)]
enum ReadMode {
    Stream,
    Poll,
    /// The job has ended.
    Last,
}

/// Gives the job as it ended.
pub async fn run(filter: &Filter, job: &Handle) -> Result<View> {
    let mut watch = job.watch(true).await?;
    // Only what was written before we came is cut to a tail.
    let tailed = Cursor { tail: filter.tail, ..Cursor::default() };
    let cursor = |pod| Cursor { settled: is_superseded(pod, &watch.view), ..tailed };
    let present = watch.view.own_pods().filter(|pod| has_log(pod));
    let mut cursors: HashMap<_, _> = present.map(|pod| (pod.name.clone(), cursor(pod))).collect();
    let mut printer = Printer::new(filter, &watch.view, filter.rank, filter.replica)?;
    let limit = usize::from(filter.max_log_requests);
    let replicas = Replicas::default();
    let mut reads = FuturesUnordered::new();
    let (mut last_shown, mut run, mut finished) = (String::new(), watch.view.status().run, false);
    let mut finish_time = None;
    loop {
        if watch.view.is_finished() && !finished {
            // The pods' own watch may lag behind the job's.
            watch.view.pods = job.get_with_pods().await.map_or(watch.view.pods, |view| view.pods);
        }
        let view = &watch.view;
        finished = view.is_finished();
        for pod in view.own_pods().filter(|pod| pod.seating > 0) {
            replicas.borrow_mut().insert(pod.name.clone(), pod.replica);
        }
        if std::mem::replace(&mut run, view.status().run) != run {
            printer = Printer::new(filter, view, filter.rank, filter.replica)?;
        }
        let unread = unread(view, printer, &cursors);

        // The final phase is printed after the last lines of the logs.
        let is_late = finished && *finish_time.get_or_insert_with(Instant::now) + STATUS_LAG < Instant::now();
        let over = finished && unread.is_empty() && reads.is_empty() && (is_late || !view.has_lagging_pod());
        let (phase, message) = status::phase_and_message(view);
        let news = format!("{}: {message}", anstream::adapter::strip_str(&phase));
        if news != last_shown && (over || !finished) {
            output::note(&news);
            last_shown = news;
        }
        if over {
            return Ok(watch.view);
        }

        let mode = read_mode(view, printer, limit);
        let due = unread
            .into_iter()
            .filter(|(_, cursor)| cursor.asked.is_none_or(|asked| asked.elapsed() >= PAUSE));
        for (pod, cursor) in due.take(limit - reads.len()) {
            cursors.insert(pod.name.clone(), Cursor { settled: true, ..cursor });
            reads.push(read(job, pod.clone(), cursor, printer, mode, &replicas));
        }
        tokio::select! {
            Some(read) = reads.next() => cursors.extend([read?]),
            changed = watch.changed() => changed?,
            () = tokio::time::sleep(PAUSE / 4) => {}
        }
    }
}

/// Whether a pod has made way for newer ones, or will once the operator has seen the last change.
fn is_superseded(pod: &Pod, view: &View) -> bool {
    let (job, status) = (&view.job, view.status());
    job.asks_restart(status) || (pod.run, pod.attempt) < (job.run(), status.attempt)
}

/// The pods that may have more to say and are not being read, the longest neglected first.
fn unread<'a>(
    view: &'a View,
    printer: Printer,
    cursors: &HashMap<Box<str>, Cursor>,
) -> Vec<(&'a Pod, Cursor)> {
    let pods = view.own_pods().filter(|pod| printer.wants(pod) && has_log(pod));
    let pods = pods.map(|pod| (pod, cursors.get(&pod.name).copied().unwrap_or_default()));
    let mut unread: Vec<_> = pods.filter(|(_, cursor)| !cursor.settled).collect();
    unread.sort_by_key(|(pod, cursor)| (cursor.asked, pod.replica));
    unread
}

/// Decided by the gang's full size. Otherwise the first pods to start would take all the connections.
fn read_mode(view: &View, printer: Printer, limit: usize) -> ReadMode {
    let replicas = view.plan.as_ref().map_or(view.status().progress.replicas, |plan| plan.replicas);
    if view.is_finished() {
        ReadMode::Last
    } else if printer.replica.is_some() || replicas as usize <= limit {
        ReadMode::Stream
    } else {
        ReadMode::Poll
    }
}

/// Prints what is new in a pod's log.
async fn read(
    job: &Handle,
    pod: Pod,
    mut cursor: Cursor,
    printer: Printer,
    mode: ReadMode,
    replicas: &Replicas,
) -> Result<(Box<str>, Cursor)> {
    let request = LogParams {
        follow: mode == ReadMode::Stream,
        // The API takes whole seconds, so some lines come twice.
        since_time: cursor.seen.and_then(|seen| seen.checked_sub(SignedDuration::from_secs(1)).ok()),
        ..LogParams::default()
    };
    let mut printed = cursor.seen;
    let copied = async {
        let tail_lines = printer.tail(job, &pod, cursor.tail).await?;
        let mut reader = Reader::open(job, &pod, LogParams { tail_lines, ..request }).await?;
        while let Some(line) = reader.next().await? {
            printed = printed.filter(|printed| line.time <= *printed);
            if printed.is_none() {
                cursor.seen = cursor.seen.max(Some(line.time));
                cursor.tail = None;
                let replica = replicas.borrow().get(&pod.name).copied().unwrap_or(pod.replica);
                if printer.replica.is_none_or(|wanted| wanted == replica) {
                    printer.write(&mut io::stdout(), replica, &line)?;
                }
            }
        }
        anyhow::Ok(())
    };
    match copied.await.map_err(anyhow::Error::downcast::<kube::Error>) {
        Ok(()) => {
            cursor.failing = false;
            cursor.settled = pod.has_ended() || mode == ReadMode::Last;
            // A tail of no lines gives no time to go on from.
            if cursor.tail.take() == Some(0) {
                cursor.seen = Some(Timestamp::now());
            }
        }
        Err(Ok(error)) => {
            if is_refusal(&error) || !(cursor.failing || pod.is_deleted()) {
                reader::report_unreadable(job, pod.replica, &error)?;
            }
            cursor.failing = true;
            cursor.settled = mode == ReadMode::Last;
        }
        Err(Err(unwritten)) => return Err(unwritten),
    }
    Ok((pod.name, Cursor { asked: Some(Instant::now()), ..cursor }))
}
