//! `muster logs -f`. A gang within the limit is streamed; a larger one is asked in turns for what is new.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::LogParams;

use super::reader::{self, Reader};
use super::{Filter, Printer};
use crate::cli::cluster::is_refusal;
use crate::cli::concerns::Warner;
use crate::cli::job::{Handle, STATUS_LAG};
use crate::cli::output;
use crate::client::{JobView, PodView, phase_name};

/// The least time between two requests for one pod's log.
const PAUSE: Duration = Duration::from_secs(1);

/// The replica that each pod is now, by its name. A resize can change that while the pod's log is being read.
type Replicas = RefCell<HashMap<Arc<str>, u32>>;
/// By the pod's name.
type Cursors = HashMap<Arc<str>, Cursor>;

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

/// Gives the code that `muster wait` would exit with.
pub async fn run(filter: &Filter, job: &Handle) -> Result<u8> {
    let mut watch = job.watch(true).await?;
    let mut cursors = first_cursors(&watch.view, filter.tail);
    let mut printer = Printer::new(filter, &watch.view, filter.rank, filter.replica)?;
    let limit = usize::from(filter.max_log_requests);
    let replicas = Replicas::default();
    let mut reads = FuturesUnordered::new();
    let (mut last_shown, mut run, mut finished) = (String::new(), watch.view.status.run, false);
    let (mut finish_time, mut warner) = (None, Warner::default());
    loop {
        if watch.view.is_finished() && !finished {
            watch.catch_up_on_pods().await;
        }
        let view = &watch.view;
        finished = view.is_finished();
        replicas.borrow_mut().extend(view.replicas.iter().map(|pod| (pod.name.clone(), pod.replica)));
        if std::mem::replace(&mut run, view.status.run) != run {
            printer = Printer::new(filter, view, filter.rank, filter.replica)?;
        }
        let unread = unread(view, printer, &cursors);

        // The final phase is printed after the last lines of the logs.
        let is_late = finished && *finish_time.get_or_insert_with(Instant::now) + STATUS_LAG < Instant::now();
        let over = finished && unread.is_empty() && reads.is_empty() && (is_late || !view.has_lagging_pod);
        let news = format!("{}: {}", phase_name(view.phase), view.message);
        if news != last_shown && (over || !finished) {
            output::note(&news);
            last_shown = news;
        }
        if over || !finished {
            warner.warn("warning", &view.status.concerns);
        }
        if over && let Some(code) = view.exit_code {
            return Ok(code);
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

/// Only the logs that exist when the command begins are cut to a tail, and those of superseded pods are skipped.
fn first_cursors(view: &JobView, tail: Option<u32>) -> Cursors {
    let tailed = Cursor { tail, ..Cursor::default() };
    let pods = view.pods().filter(|pod| pod.has_log());
    let pods = pods.map(|pod| (pod.name.clone(), Cursor { settled: pod.is_superseded, ..tailed }));
    // A spare's log is read only if it becomes a replica.
    let spares = view.spares.iter().filter(|spare| spare.trainer.has_log());
    pods.chain(spares.map(|spare| (spare.name.clone(), tailed))).collect()
}

/// The pods that may have more to say and are not being read, the longest neglected first.
fn unread<'a>(view: &'a JobView, printer: Printer, cursors: &Cursors) -> Vec<(&'a PodView, Cursor)> {
    let pods = view.pods().filter(|pod| printer.wants(pod) && pod.has_log());
    let pods = pods.map(|pod| (pod, cursors.get(&pod.name).copied().unwrap_or_default()));
    let mut unread: Vec<_> = pods.filter(|(_, cursor)| !cursor.settled).collect();
    unread.sort_by_key(|(pod, cursor)| (cursor.asked, pod.replica));
    unread
}

/// Decided by the gang's full size. Otherwise the first pods to start would take all the connections.
fn read_mode(view: &JobView, printer: Printer, limit: usize) -> ReadMode {
    let replicas = view.plan.as_ref().map(|plan| plan.replicas).or(view.size).unwrap_or(0);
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
    pod: PodView,
    mut cursor: Cursor,
    printer: Printer,
    mode: ReadMode,
    replicas: &Replicas,
) -> Result<(Arc<str>, Cursor)> {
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
            if is_refusal(&error) || !(cursor.failing || pod.is_deleted) {
                reader::report_unreadable(job, pod.replica, &error)?;
            }
            cursor.failing = true;
            cursor.settled = mode == ReadMode::Last;
        }
        Err(Err(unwritten)) => return Err(unwritten),
    }
    Ok((pod.name, Cursor { asked: Some(Instant::now()), ..cursor }))
}
