//! `muster wait`: exits as the jobs did, for pipelines.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::jiff::SignedDuration;
use kube::ResourceExt;

use super::cluster::{self, Connection};
use super::concerns::Warner;
use super::output::{self, BAD, printable};
use super::target::{Reference, Target, reference};
use super::{job, sweep};
use crate::api::{Concern, Phase, SWEEP_LABEL};
use crate::stored::{StoredJob, StoredSweep};

/// As `timeout` exits.
const TIMED_OUT: u8 = 124;
/// Each takes a connection. Further jobs wait for their turn.
const MAX_WATCHES: usize = 100;

#[derive(clap::Args)]
pub struct Options {
    /// The names of TrainingJobs or TrainingSweeps
    #[arg(value_name = "NAME", value_parser = reference, required_unless_present = "selector")]
    names: Vec<Reference>,
    /// Instead, all jobs and sweeps that now have these labels, such as team=vision
    #[arg(short = 'l', long, conflicts_with = "names")]
    selector: Option<String>,
    /// Give up after this long, such as 90s or 2h30m, and exit 124 [default: never]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse::<SignedDuration>().ok().and_then(|duration| duration.try_into().ok());
    parsed.ok_or("write it with a unit, such as 90s, 15m or 2h30m")
}

/// Exits as the first job in the order given that did not succeed.
pub async fn run(options: &Options, cluster: &cluster::Options) -> Result<u8> {
    let clock = Clock { began: Instant::now(), limit: options.timeout };
    let jobs = find(options, &cluster.connect().await?).await?;
    if let [job] = &jobs[..] {
        return wait(job, clock, true).await;
    }
    let wait_for = async |(index, job): (usize, &Target)| {
        let ended = wait(job, clock, false).await;
        let report = |error: &anyhow::Error| output::print_message(BAD, "error", format_args!("{error:#}"));
        (index, ended.inspect_err(report).unwrap_or(1))
    };
    let ends = stream::iter(jobs.iter().enumerate()).map(wait_for).buffer_unordered(MAX_WATCHES);
    let failures = ends.collect::<Vec<_>>().await.into_iter().filter(|(_, code)| *code != 0);
    Ok(failures.min().map_or(0, |(_, code)| code))
}

async fn find(options: &Options, cluster: &Connection) -> Result<Vec<Target>> {
    if let Some(selector) = &options.selector {
        let job = |job: StoredJob| {
            Some(Target::Job(job::Handle { name: job.name_any(), cluster: cluster.clone() }))
        };
        let sweep = |it: StoredSweep| {
            Some(Target::Sweep(sweep::Handle { name: it.name_any(), cluster: cluster.clone() }))
        };
        // Trials are left out unless they are asked for, since one that its sweep has stopped never finishes.
        let of_jobs =
            if selector.contains(SWEEP_LABEL) { selector } else { &format!("{selector},!{SWEEP_LABEL}") };
        let mut targets = cluster.list(&cluster.api(), of_jobs.trim_start_matches(','), job).await?;
        targets.extend(cluster.list_sweeps(&cluster.api(), selector, sweep).await?);
        ensure!(!targets.is_empty(), "no job in namespace {} has the labels {selector}", cluster.namespace);
        return Ok(targets);
    }
    // A misspelt name should not come out only after the other jobs have ended.
    let found = stream::iter(&options.names).map(async |name| {
        let target = name.find(cluster).await?;
        Watch::start(&target).await?;
        Ok(target)
    });
    found.buffered(MAX_WATCHES).try_collect().await
}

enum Watch<'a> {
    Job(Box<job::Watch<'a>>),
    Sweep(Box<sweep::Watch<'a>>),
}

/// What there is to say of a job or a sweep.
struct State<'a> {
    name: &'a str,
    phase: Option<Phase>,
    message: &'a str,
    /// Such as `3/4 ready`.
    detail: String,
    concerns: &'a [Concern],
    exit_code: Option<u8>,
}

impl<'a> Watch<'a> {
    async fn start(target: &'a Target) -> Result<Self> {
        Ok(match target {
            Target::Job(job) => Self::Job(job.watch(false).await?.into()),
            Target::Sweep(sweep) => Self::Sweep(sweep.watch().await?.into()),
        })
    }

    async fn changed(&mut self) -> Result<()> {
        match self {
            Self::Job(watch) => watch.changed().await,
            Self::Sweep(watch) => watch.changed().await,
        }
    }

    fn state(&self) -> State<'_> {
        match self {
            Self::Job(watch) => State {
                name: &watch.view.name,
                phase: watch.view.phase,
                message: &watch.view.message,
                detail: format!("{} ready", watch.view.status.ready.as_deref().unwrap_or("0")),
                concerns: &watch.view.status.concerns,
                exit_code: watch.view.exit_code,
            },
            Self::Sweep(watch) => State {
                name: &watch.view.name,
                phase: watch.view.status.phase,
                message: &watch.view.status.message,
                detail: format!("{} running", watch.view.status.running),
                concerns: &[],
                exit_code: watch.view.is_finished().then(|| watch.view.exit_code()),
            },
        }
    }
}

#[derive(Clone, Copy)]
struct Clock {
    began: Instant,
    limit: Option<Duration>,
}

/// A job that is waited for alone also gets a line that counts the seconds.
async fn wait(target: &Target, Clock { began, limit }: Clock, is_alone: bool) -> Result<u8> {
    let mut watch = Watch::start(target).await?;
    let (mut last_shown, mut warner) = (String::new(), Warner::default());
    loop {
        let State { name, phase, message, detail, concerns, exit_code } = watch.state();
        let line = format!("{name}: {}: {}\n", output::phase(phase), printable(message));
        if line != last_shown {
            output::print_stderr(&line);
            last_shown = line;
        }
        warner.warn(name, concerns);
        if let Some(code) = exit_code {
            return Ok(code);
        }
        let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(began.elapsed()));
        if left.is_zero() {
            output::note(format_args!("timed out: {name} has not finished"));
            return Ok(TIMED_OUT);
        }
        if is_alone {
            let waited = output::span(began.elapsed().as_secs().cast_signed());
            output::print_transient(&format!("{detail}, waited {waited}"));
        }
        let news = tokio::time::timeout(left.min(Duration::from_secs(1)), watch.changed()).await;
        output::print_transient("");
        news.unwrap_or(Ok(()))?;
    }
}
