//! `muster render`: what a job would become, with no cluster.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use serde_json::Value;

use super::manifest::{self, Planned};
use super::output::{count, yaml};
use super::setting::Settings;
use crate::client::command_lines;
use crate::plan::Plan;
use crate::protocol::Keys;
use crate::render::{Attempt, Pods, secret, supporting_objects, volume_claims};
use crate::scheduling::kueue;
use crate::sweep::{self, SweepPlan};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    manifests: manifest::Options,
    #[command(flatten)]
    settings: Settings,
    /// What to print
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The objects, as YAML documents
    Yaml,
    /// The objects, as a List
    Json,
    /// Each process's command line
    Commands,
}

pub fn run(options: &Options, namespace: Option<&str>) -> Result<()> {
    let mut reading = options.manifests.read(namespace)?;
    reading.manifests.iter_mut().for_each(|manifest| options.settings.apply(manifest));
    let plans = reading.valid_plans()?;
    let mut out = BufWriter::new(io::stdout().lock());
    let objects = plans.iter().flat_map(|planned| -> Box<dyn Iterator<Item = Result<Value>>> {
        match planned {
            Planned::Job(plan) => Box::new(objects(plan)),
            Planned::Sweep(sweep) => Box::new(trials(sweep).map(Ok)),
        }
    });
    match options.output {
        Format::Yaml => {
            for object in objects {
                write!(out, "---\n{}", yaml(&object?)?)?;
            }
        }
        Format::Json => {
            write!(out, "{{\n  \"apiVersion\": \"v1\",\n  \"kind\": \"List\",\n  \"items\": [")?;
            for (index, object) in objects.enumerate() {
                let item = format!("\n{:#}", object?).replace('\n', "\n    ");
                write!(out, "{}{item}", if index == 0 { "" } else { "," })?;
            }
            writeln!(out, "\n  ]\n}}")?;
        }
        Format::Commands => plans.iter().try_for_each(|planned| match planned {
            Planned::Job(plan) => commands(plan, &mut out),
            Planned::Sweep(sweep) => {
                trials(sweep).try_for_each(|job| commands(&manifest::plan(job, &reading.site)?, &mut out))
            }
        })?,
    }
    Ok(out.flush()?)
}

/// The jobs of a sweep, as far as they depend on no result.
pub fn trials(plan: &SweepPlan) -> impl Iterator<Item = Value> {
    sweep::first_trials(plan).into_iter().map(|trial| sweep::manifest(plan, &trial.trial, &trial.parameters))
}

/// The first attempt's objects. Pods are made one at a time, since there may be 10,000.
fn objects(plan: &Plan) -> impl Iterator<Item = Result<Value>> {
    let placeholder = || "(made by the operator)".to_owned();
    let keys = plan.needs_keys().then(|| Keys { certificate: placeholder(), key: placeholder() });
    let attempt = Attempt::first();
    let pods = Pods::new(plan, &attempt);
    let workload = pods.pod(0).ok().and_then(|pod| kueue::workload(plan, &pod, None));
    let secret = keys.map(|keys| secret(plan, &keys));
    let supporting = workload.into_iter().chain(secret).chain(supporting_objects(plan, attempt.number));
    let claims = (0..plan.replicas).flat_map(move |replica| volume_claims(plan, replica));
    let spares = if plan.replicas > 1 { plan.elastic.spares } else { 0 };
    let pod = move |index: u32| {
        Ok(index.checked_sub(plan.replicas).map_or_else(|| pods.pod(index), |number| pods.spare(number))?)
    };
    supporting.chain(claims).map(Ok).chain((0..plan.replicas + spares).map(pod))
}

fn commands(plan: &Plan, out: &mut impl Write) -> Result<()> {
    writeln!(out, "# {}", summary(plan))?;
    for command in command_lines(plan) {
        let (label, line) = command?;
        writeln!(out, "[{label}] {line}")?;
    }
    Ok(())
}

/// Such as `resnet: PerDevice, 4 replicas, 32 processes`.
pub fn summary(plan: &Plan) -> String {
    let (replicas, processes) = (count(plan.replicas, "replica"), count(plan.processes, "process"));
    format!("{}: {}, {replicas}, {processes}", plan.identity.name, plan.launcher)
}
