//! `muster logs -f`. A gang within the limit is streamed; a larger one is asked in turns for what is new.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::LogParams;

use super::reader::{self, Reader};
use super::{Options, Printer, has_log};
use crate::cli::job::Handle;
use crate::cli::{output, status};
use crate::lifecycle::Pod;

/// The least time between two requests for one pod's log.
const PAUSE: Duration = Duration::from_secs(1);

/// How far one pod's log has been read.
#[derive(Clone, Copy)]
struct Cursor {
    /// The time of the last line.
    seen: Option<Timestamp>,
    /// Holds until the first read succeeds.
    tail: Option<u32>,
    asked: Option<Instant>,
    /// Being read, or read to its end.
    settled: bool,
    failing: bool,
}

pub async fn run(options: &Options, job: &Handle) -> Result<()> {
    let mut watch = job.watch(true).await?;
    let mut printer = Printer::new(options, &watch.view, options.rank, options.replica)?;
    let fresh = Cursor { seen: None, tail: None, asked: None, settled: false, failing: false };
    // Only what was written before we came is cut to a tail.
    let present = watch.view.own_pods().filter(|pod| has_log(pod));
    let mut cursors: HashMap<_, _> =
        present.map(|pod| (pod.name.clone(), Cursor { tail: options.tail, ..fresh })).collect();
    let limit = usize::from(options.max_log_requests);
    let mut reads = FuturesUnordered::new();
    let (mut told, mut run, mut finished) = (String::new(), watch.view.status().run, false);
    loop {
        if watch.view.is_finished() && !finished {
            // The pods' own watch may lag behind the job's.
            watch.view.pods = job.get_with_pods().await.map_or(watch.view.pods, |view| view.pods);
        }
        let view = &watch.view;
        finished = view.is_finished();
        if std::mem::replace(&mut run, view.status().run) != run {
            printer = Printer::new(options, view, options.rank, options.replica)?;
        }
        let pods: Vec<_> = view.own_pods().filter(|pod| printer.wants(pod) && has_log(pod)).collect();
        let stream = pods.len() <= limit
            && view
                .plan
                .as_ref()
                .is_none_or(|plan| printer.replica.is_some() || plan.replicas as usize <= limit);
        let cursor_of = |pod: &Pod| cursors.get(&pod.name).copied().unwrap_or(fresh);
        let mut open: Vec<_> =
            pods.into_iter().map(|pod| (pod, cursor_of(pod))).filter(|(_, cursor)| !cursor.settled).collect();

        let (phase, message) = status::standing(view, output::Palette::PLAIN);
        let news = format!("{phase}: {message}");
        let over = finished && open.is_empty() && reads.is_empty();
        if news != told && (over || !finished) {
            output::note(&news);
            told = news;
        }
        if over {
            return Ok(());
        }

        open.retain(|(_, cursor)| cursor.asked.is_none_or(|asked| asked.elapsed() >= PAUSE));
        open.sort_by_key(|(pod, cursor)| (cursor.asked, pod.replica));
        for (pod, cursor) in open.into_iter().take(limit - reads.len()) {
            cursors.insert(pod.name.clone(), Cursor { settled: true, ..cursor });
            reads.push(read(job, pod.clone(), cursor, printer, stream && !finished, finished));
        }
        tokio::select! {
            Some(read) = reads.next() => cursors.extend([read?]),
            changed = watch.changed() => changed?,
            () = tokio::time::sleep(PAUSE / 4) => {}
        }
    }
}

/// Prints what is new in a pod's log.
async fn read(
    job: &Handle,
    pod: Pod,
    mut cursor: Cursor,
    printer: Printer,
    follow: bool,
    finished: bool,
) -> Result<(Box<str>, Cursor)> {
    // The API takes whole seconds, so some lines come twice.
    let since_time = cursor.seen.and_then(|seen| seen.checked_sub(SignedDuration::from_secs(1)).ok());
    let request =
        LogParams { follow, since_time, tail_lines: cursor.tail.map(Into::into), ..LogParams::default() };
    let mut printed = cursor.seen;
    let copied = async {
        let mut reader = Reader::open(job, &pod.name, request).await?;
        while let Some(line) = reader.next().await? {
            printed = printed.filter(|printed| line.time <= *printed);
            if printed.is_none() {
                (cursor.seen, cursor.tail) = (cursor.seen.max(Some(line.time)), None);
                if let Err(error) = printer.write(&mut io::stdout(), pod.replica, &line) {
                    return Ok(Err(error));
                }
            }
        }
        Ok(Ok(()))
    };
    match copied.await {
        Ok(written) => {
            written?;
            cursor.failing = false;
            cursor.settled = pod.has_ended() || finished;
            if cursor.tail.take().is_some() {
                cursor.seen = Some(Timestamp::now());
            }
        }
        Err(error) => {
            if reader::is_refusal(&error) || !(cursor.failing || pod.is_deleted()) {
                reader::excuse(job, pod.replica, &error)?;
            }
            (cursor.failing, cursor.settled) = (true, finished);
        }
    }
    Ok((pod.name, Cursor { asked: Some(Instant::now()), ..cursor }))
}
