//! `muster logs`: all replicas' output, merged and labelled, over a bounded number of connections.

mod follow;
mod reader;
mod sidecar;

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use kube::api::LogParams;

use self::reader::{Line, Reader};
use super::cluster;
use super::job::Handle;
use super::label::{Labels, RankOutput};
use super::output::{self, count, printable};
use super::target::Name;
use crate::client::{FailureView, JobView, PodView};
use crate::protocol::{StartMode, ranges};

const MAX_LOG_REQUESTS: u16 = 50;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    job: Name,
    /// Keep printing, across restarts, until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Only the rank that broke first, in the latest failure
    #[arg(long, conflicts_with_all = ["follow", "rank", "replica"])]
    failed: bool,
    #[command(flatten)]
    filter: Filter,
}

/// Which lines to print.
#[derive(clap::Args)]
struct Filter {
    /// Only this rank
    #[arg(long, value_name = "N", group = "who")]
    rank: Option<u32>,
    /// Only this replica
    #[arg(long, value_name = "N", group = "who")]
    replica: Option<u32>,
    /// Start this many lines before the end of each replica's log, or of the one rank's
    #[arg(long, value_name = "LINES")]
    tail: Option<u32>,
    /// Put each line's time before it
    #[arg(long)]
    timestamps: bool,
    /// The most logs to read at once; a larger gang is read in turns
    #[arg(long, value_name = "N", default_value_t = MAX_LOG_REQUESTS, value_parser = clap::value_parser!(u16).range(1..))]
    max_log_requests: u16,
}

/// Whose lines to print, and how.
#[derive(Clone, Copy)]
struct Printer {
    ranks: RankOutput,
    replica: Option<u32>,
    rank: Option<u32>,
    timestamps: bool,
    labels: Labels,
}

impl Printer {
    fn new(filter: &Filter, view: &JobView, rank: Option<u32>, replica: Option<u32>) -> Result<Self> {
        let ranks = view.plan.as_deref().map_or(RankOutput::Mixed, RankOutput::of);
        let labels = Labels::on(&io::stdout());
        let printer = Self { ranks, replica, rank: None, timestamps: filter.timestamps, labels };
        let Some(plan) = &view.plan else {
            ensure!(
                rank.is_none() || replica.is_some(),
                "the job's spec is not valid, so its ranks are not known"
            );
            return Ok(printer);
        };
        for (noun, wanted, total) in [("rank", rank, plan.processes), ("replica", replica, plan.replicas)] {
            ensure!(
                wanted.is_none_or(|wanted| wanted < total),
                "{} has {}, numbered from 0",
                view.name,
                count(total, noun)
            );
        }
        let Some(rank) = rank else { return Ok(printer) };
        let replica = plan.layout().replica_of(rank);
        if ranks != RankOutput::Mixed {
            return Ok(Self { rank: Some(rank), replica: Some(replica), ..printer });
        }
        let replica = if plan.work.start == StartMode::Leader { 0 } else { replica };
        output::note(format!(
            "the job's lines do not say which rank wrote them, so this is all of replica {replica}"
        ));
        Ok(Self { replica: Some(replica), ..printer })
    }

    fn wants(&self, pod: &PodView) -> bool {
        self.replica.is_none_or(|replica| replica == pod.replica)
    }

    /// How many of a pod's last lines hold this many of those to print. The API server cannot tell ranks apart.
    async fn tail(&self, job: &Handle, pod: &PodView, lines: Option<u32>) -> kube::Result<Option<i64>> {
        let (Some(wanted @ 1..), Some(_), RankOutput::Marked) = (lines, self.rank, self.ranks) else {
            return Ok(lines.map(Into::into));
        };
        let mut reader = Reader::open(job, pod, LogParams::default()).await?;
        let (mut total, mut positions) = (0, VecDeque::new());
        while let Some(line) = reader.next().await? {
            if self.ranks.attribute(pod.replica, &line.text).0 == self.rank {
                positions.push_back(total);
                positions.drain(..positions.len().saturating_sub(wanted as usize));
            }
            total += 1;
        }
        Ok(positions.front().map(|first| total - first))
    }

    /// Returns whether the line was one to print.
    fn write(&self, out: &mut impl Write, replica: u32, line: &Line) -> io::Result<bool> {
        let (rank, text) = self.ranks.attribute(replica, &line.text);
        if self.rank.is_some() && rank != self.rank {
            return Ok(false);
        }
        let time = if self.timestamps { format!("{:.3} ", line.time) } else { String::new() };
        let label = time + &self.labels.label(rank, replica);
        out.write_all(&[label.as_bytes(), &self.labels.repeat(&label, text), b"\n"].concat())?;
        Ok(true)
    }
}

/// Prints all of a job's output until it ends, and gives the code that `muster wait` would exit with.
pub async fn follow_all(job: &Handle) -> Result<u8> {
    let max_log_requests = MAX_LOG_REQUESTS;
    follow::run(&Filter { rank: None, replica: None, tail: None, timestamps: false, max_log_requests }, job)
        .await
}

pub async fn run(options: &Options, cluster: &cluster::Options) -> Result<()> {
    let (job, filter) = (options.job.find(cluster).await?, &options.filter);
    if options.follow {
        return follow::run(filter, &job).await.map(drop);
    }
    let view = job.get_with_started_pods().await?;
    if options.failed {
        return failed(filter, &job, &view).await;
    }
    let printer = Printer::new(filter, &view, filter.rank, filter.replica)?;
    let pods: Vec<_> = view.replicas.iter().filter(|pod| printer.wants(pod) && pod.has_log()).collect();
    let name = &view.name;
    ensure!(
        !pods.is_empty(),
        "no pod of {name} has a log: `muster status {name}` says why, and -f waits for one"
    );
    let mut missing = 0;
    for batch in pods.chunks(filter.max_log_requests.into()) {
        missing += merge(filter, &job, batch, printer).await?.missing;
    }
    if printer.replica.is_none() {
        note_absent(&view, &pods);
    }
    ensure!(missing == 0, "{} could not be read", count(missing, "log"));
    Ok(())
}

/// Says which replicas were left out, so that a part of the output is not taken for the whole.
fn note_absent(view: &JobView, read: &[&PodView]) {
    let replicas = view.plan.as_ref().map_or(0, |plan| plan.replicas);
    let is_absent = |replica: &u32| read.binary_search_by_key(replica, |pod| pod.replica).is_err();
    let absent = Vec::from_iter((0..replicas).filter(is_absent));
    if !absent.is_empty() {
        let (all, absent) = (count(replicas, "replica"), ranges(&absent));
        output::note(format!(
            "these of the {all} have no log: {absent}. Their pods have not started, or are gone"
        ));
    }
}

async fn failed(filter: &Filter, job: &Handle, view: &JobView) -> Result<()> {
    if let Some((pod, failing)) = view.failing_sidecar() {
        return sidecar::print(filter, job, view, pod, failing).await;
    }
    let FailureView { record: failure, headline, suspicion, .. } =
        view.failures.last().with_context(|| format!("{} has had no failure", view.name))?;
    output::note(headline);
    suspicion.iter().for_each(output::note);
    let mut pods: Vec<_> = match failure.pod.as_deref() {
        Some(name) => view.pods().filter(|pod| &*pod.name == name).collect(),
        // A hang is no one pod's failure.
        None => view.replicas.iter().collect(),
    };
    pods.retain(|pod| pod.has_log());
    // The gang may have shrunk since, and then no longer has that rank.
    let printer = Printer::new(filter, view, failure.rank, failure.replica)
        .or_else(|_| Printer::new(filter, view, None, None))?;
    let mut printed = 0;
    for batch in pods.chunks(filter.max_log_requests.into()) {
        printed += merge(filter, job, batch, printer).await?.printed;
    }
    if printed > 0 {
        return Ok(());
    }
    output::note("no log of it can be read; this is what the job's status kept");
    Ok(print_kept_lines(&failure.message)?)
}

/// Prints the last lines that Kubernetes or the operator has kept of a log.
fn print_kept_lines(lines: &str) -> io::Result<()> {
    output::print(lines.lines().map(|line| printable(line) + "\n").collect::<String>())
}

#[derive(Default)]
struct Merged {
    printed: usize,
    missing: usize,
}

/// Prints some pods' logs in order of time, holding one line of each.
async fn merge(filter: &Filter, job: &Handle, pods: &[&PodView], printer: Printer) -> Result<Merged> {
    let mut merged = Merged::default();
    let mut give_up = |pod: &PodView, error: kube::Error| {
        merged.missing += 1;
        reader::report_unreadable(job, pod.replica, &error)
    };
    let opened = pods.iter().map(async |pod| {
        let tail_lines = printer.tail(job, pod, filter.tail).await?;
        let mut reader = Reader::open(job, pod, LogParams { tail_lines, ..LogParams::default() }).await?;
        Ok(reader.next().await?.map(|line| (line, reader)))
    });
    let mut heads = Vec::new();
    for (pod, head) in pods.iter().zip(join_all(opened).await) {
        match head {
            Ok(head) => heads.extend(head.map(|(line, reader)| (line, reader, *pod))),
            Err(error) => give_up(pod, error)?,
        }
    }
    let mut out = BufWriter::new(io::stdout());
    while let Some(first) = (0..heads.len()).min_by_key(|index| heads[*index].0.time) {
        let (line, reader, pod) = &mut heads[first];
        merged.printed += usize::from(printer.write(&mut out, pod.replica, line)?);
        match reader.next().await.or_else(|error| give_up(pod, error).map(|()| None))? {
            Some(next) => *line = next,
            None => {
                heads.remove(first);
            }
        }
    }
    out.flush()?;
    Ok(merged)
}
