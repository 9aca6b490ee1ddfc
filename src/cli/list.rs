//! `muster list`: jobs and sweeps side by side.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::cluster;
use super::output::{self, Format, span, table, with_strong_header};
use super::parameters::differences;
use super::plot::short;
use crate::api::{Concern, Goal, Phase, SWEEP_LABEL, Training};
use crate::client::{Hyperparameters, Job, JobView, Pods, Seconds, SweepView, phase_name, seconds};
use crate::protocol::number;
use crate::stored::{StoredJob, StoredSweep};
use crate::suggest::one_of;

const SWEEP: &str = "TrainingSweep";

#[derive(clap::Args)]
pub struct Options {
    /// Only those with these labels, such as team=vision. Trials are listed only so: muster.dev/sweep=NAME
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Those of all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Order by this metric's last value: the lowest first, unless a job tracks it to maximize
    #[arg(long, value_name = "METRIC")]
    sort: Option<String>,
    /// Turn the order around
    #[arg(short, long)]
    reverse: bool,
    /// What to print
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

/// One line of the table, and one item of the JSON.
#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    kind: &'static str,
    namespace: String,
    name: String,
    labels: BTreeMap<String, String>,
    creation_time: Option<Time>,
    phase: Option<Phase>,
    message: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    concerns: Vec<Concern>,
    duration_seconds: Option<Seconds>,
    training: Training,
    hyperparameters: Hyperparameters,
    #[serde(skip)]
    goal: Option<Goal>,
}

pub async fn run(options: &Options, cluster: &cluster::Options) -> Result<()> {
    let (cluster, now) = (cluster.connect().await?, Timestamp::now().as_second());
    let jobs = if options.all_namespaces { Api::all(cluster.client.clone()) } else { cluster.api() };
    let selector = options.selector.as_deref().unwrap_or_default();
    let of_jobs = options.selector.clone().unwrap_or(format!("!{SWEEP_LABEL}"));
    let mut rows = cluster.list(&jobs, &of_jobs, |job| job_row(job, now)).await?;
    let sweeps = if options.all_namespaces { Api::all(cluster.client.clone()) } else { cluster.api() };
    rows.extend(cluster.list_sweeps(&sweeps, selector, |sweep| sweep_row(sweep, now)).await?);
    rows.sort_by_key(|row| Reverse(seconds(&row.creation_time)));
    match &options.sort {
        Some(metric) if !rows.is_empty() => sort_by_metric(&mut rows, metric, options.reverse)?,
        _ if options.reverse => rows.reverse(),
        _ => {}
    }
    if rows.is_empty() && options.output == Format::Text {
        let place = format!(" in namespace {}: -A lists all namespaces", cluster.namespace);
        output::note(format_args!("no jobs were found{}", if options.all_namespaces { "" } else { &place }));
    }
    Ok(match options.output {
        Format::Text => output::print_styled(draw(&rows, options, now)),
        Format::Json => output::print_json(&rows),
    }?)
}

/// One that cannot be read is named, and the others are still listed.
fn readable<T>(read: Result<T>, name: &str) -> Option<T> {
    read.inspect_err(|error| output::note(format_args!("leaving out {name}: {error}"))).ok()
}

fn job_row(stored: StoredJob, now: Seconds) -> Option<Row> {
    let job = readable(Job::read_without_plan(&stored), stored.name())?;
    let view = JobView::new(&job, &Pods::default());
    Some(Row {
        kind: "TrainingJob",
        phase: view.status.phase,
        message: view.status.message.clone(),
        concerns: view.status.concerns.clone(),
        duration_seconds: view.duration(now),
        training: Training { curve: Vec::new(), ..view.status.training.clone().unwrap_or_default() },
        namespace: view.namespace,
        name: view.name,
        labels: view.labels,
        creation_time: view.creation_time,
        hyperparameters: view.hyperparameters,
        goal: view.goal,
    })
}

/// A sweep has the result and the values of its best trial.
fn sweep_row(stored: StoredSweep, now: Seconds) -> Option<Row> {
    let SweepView { name, namespace, plan, status, .. } =
        readable(SweepView::new(&stored), &format!("tsw/{}", stored.name_any()))?;
    let ended = status.trials.iter().filter(|trial| !trial.state.is_active()).count();
    let metric = plan.as_ref().map(|plan| plan.metric.clone());
    let metrics =
        BTreeMap::from_iter(metric.clone().zip(status.best.as_ref().map(|best| best.value.clone())));
    let training = Training {
        progress: plan.as_ref().map(|plan| format!("{ended}/{}", plan.trials.max(status.trials.len()))),
        loss: metrics.first_key_value().map(|(name, value)| format!("{} ({name})", short(value))),
        metrics,
        tracked: metric,
        ..Training::default()
    };
    let end = seconds(&status.completion_time).unwrap_or(now);
    Some(Row {
        kind: SWEEP,
        namespace: namespace.unwrap_or_default(),
        name,
        labels: stored.metadata.labels.unwrap_or_default(),
        creation_time: stored.metadata.creation_timestamp,
        phase: status.phase,
        message: status.message,
        concerns: Vec::new(),
        duration_seconds: seconds(&status.start_time).map(|start| (end - start).max(0)),
        training,
        hyperparameters: status.best.into_iter().flat_map(|best| best.parameters).collect(),
        goal: plan.map(|plan| plan.goal),
    })
}

/// Jobs that lack the metric, or have NaN, come last in either order.
fn sort_by_metric(rows: &mut [Row], metric: &str, reverse: bool) -> Result<()> {
    let known: BTreeSet<_> = rows.iter().flat_map(|row| row.training.metrics.keys()).collect();
    ensure!(!known.is_empty(), "no job has reported a metric yet");
    let is_known = known.iter().any(|name| *name == metric);
    ensure!(is_known, "no job has reported {metric}: sort by {}", one_of(known.iter().take(20)));
    let is_maximized =
        |row: &Row| row.goal == Some(Goal::Maximize) && row.training.tracked.as_deref() == Some(metric);
    let sign = if rows.iter().any(is_maximized) == reverse { 1.0 } else { -1.0 };
    let key = |row: &Row| {
        let value = row.training.metrics.get(metric).and_then(|value| number(value));
        value.filter(|value| !value.is_nan()).map_or(f64::NAN, |value| sign * value)
    };
    rows.sort_by(|one, other| key(one).total_cmp(&key(other)));
    Ok(())
}

/// Such as `Running (Diverged)`.
fn phase_and_concerns(row: &Row) -> String {
    let kinds = Vec::from_iter(row.concerns.iter().map(|concern| &*concern.kind));
    phase_name(row.phase) + &if kinds.is_empty() { String::new() } else { format!(" ({})", kinds.join(", ")) }
}

fn draw(rows: &[Row], options: &Options, now: Seconds) -> String {
    // Only jobs are compared with each other. A sweep shows all of its best trial's values.
    let none = Hyperparameters::new();
    let jobs = rows.iter().filter(|row| row.kind != SWEEP).map(|row| &row.hyperparameters);
    let mut of_jobs = differences(&Vec::from_iter(jobs)).into_iter();
    let line = |row: &Row| match row.kind {
        SWEEP => differences(&[&row.hyperparameters, &none]).swap_remove(0),
        _ => of_jobs.next().unwrap_or_default(),
    };
    let differences = Vec::from_iter(rows.iter().map(line));
    let metric = options.sort.as_deref().unwrap_or("loss").to_uppercase();
    let last = if differences.iter().all(String::is_empty) { "" } else { "HYPERPARAMETERS" };
    let header = ["NAMESPACE", "NAME", "PHASE", "AGE", "DURATION", "PROGRESS", &metric, last];
    let skipped = usize::from(!options.all_namespaces);
    let cells = rows.iter().zip(differences).map(|(row, differences)| {
        let value = match &options.sort {
            Some(metric) => row.training.metrics.get(metric).map(|value| short(value)),
            None => row.training.loss.clone(),
        };
        let cells = [
            Some(row.namespace.clone()),
            Some(if row.kind == SWEEP { format!("tsw/{}", row.name) } else { row.name.clone() }),
            Some(phase_and_concerns(row)),
            seconds(&row.creation_time).map(|created| span(now - created)),
            row.duration_seconds.map(span),
            row.training.progress.clone(),
            value,
            Some(differences),
        ];
        cells.into_iter().skip(skipped).map(|cell| cell.unwrap_or("-".into()))
    });
    with_strong_header(table(header.into_iter().skip(skipped), cells.collect()))
}
