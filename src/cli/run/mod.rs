//! `muster run`: the job on this machine. An agent on its own loopback address stands in for each pod.

mod adapt;
mod gang;
mod machine;
mod outcome;
mod progress;
mod relay;
mod stops;
mod sweep;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use self::gang::Gang;
use self::machine::Machine;
use self::outcome::{Ending, Outcome};
use self::progress::Progress;
use self::stops::Stops;
use super::manifest::{self, Planned, Reading};
use super::output::{self, Format};
use super::render;
use super::setting::Settings;
use crate::api::{FailurePolicy, FailureRecord, RuleAction, TrainingJobSpec};
use crate::lifecycle::{self, Blame, Remedy, Replica, Restart, Spent, headline};
use crate::plan::{Plan, Site};
use crate::render::Attempt;

/// More would swamp the machine, and is more likely a slip than a trial.
const MAX_PROCESSES: u32 = 256;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    manifests: manifest::Options,
    /// Run this many replicas instead
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    replicas: Option<u32>,
    #[command(flatten)]
    settings: Settings,
    /// With json, the ranks' output goes to standard error, and the job's status is printed at the end
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Of a sweep, run only its job, with the values that --set gives
    #[arg(long)]
    no_sweep: bool,
    /// For a sweep that runs here: as -o json, with a line of status at each of metrics.track.steps too
    #[arg(long, hide = true)]
    as_trial: bool,
}

pub async fn run(options: &Options) -> Result<u8> {
    ensure!(
        cfg!(target_os = "linux"),
        "`muster run` needs Linux: use it in a Linux container, or see what would run with `muster render`"
    );
    let (mut reading, notes) = read(options)?;
    let written = match reading.valid_plans()?.pop().context("there is no TrainingJob")? {
        Planned::Job(plan) => plan,
        Planned::Sweep(plan) => {
            let first = render::trials(&plan).next().context("the sweep has no trial")?;
            let written = manifest::plan(first.clone(), &reading.site)?;
            let (.., ignored) = fit_to_machine(first, &written, &reading.site)?;
            notes.into_iter().chain([ignored]).for_each(output::note);
            return sweep::run(*plan, options.manifests.site.as_deref(), options.output).await;
        }
    };
    let json = reading.manifests.pop().context("there is no TrainingJob")?.json;
    let (plan, spec, ignored) = fit_to_machine(json, &written, &reading.site)?;
    if !options.as_trial {
        notes.into_iter().chain([ignored, render::summary(&plan)]).for_each(output::note);
    }
    run_job(&plan, &spec, options).await
}

async fn run_job(plan: &Plan, spec: &TrainingJobSpec, options: &Options) -> Result<u8> {
    if let Some(folder) = adapt::working_dir(spec) {
        std::env::set_current_dir(folder).with_context(|| format!("cannot enter {folder}"))?;
    }
    let mut stops = Stops::new(spec.active_deadline_seconds)?;
    let machine = Machine::prepare(plan, options.output == Format::Json || options.as_trial)?;
    let (mut progress, start_time) =
        (Progress::new(&machine, options.as_trial), Timestamp::now().as_second());
    let (given, mut failures) = (spec.failure_policy.clone().unwrap_or_default(), Vec::new());
    let (ending, attempt) =
        run_attempts(plan, &given, &machine, &mut progress, &mut stops, &mut failures).await?;
    lifecycle::add_losses(&mut failures, &progress.catch_ups);
    let (end_time, concerns) = (Timestamp::now().as_second(), progress.lasting_concerns());
    let outcome = Outcome { ending, attempt, start_time, end_time, concerns, failures };
    outcome.report(plan, progress.summary());
    let status = json!(outcome.status(plan, progress.training()));
    if options.as_trial {
        output::print(format!("{status}\n"))?;
    } else if options.output == Format::Json {
        output::print_json(status)?;
    }
    Ok(outcome.exit_code())
}

/// Starts gang after gang, as the operator would. Gives the last, with its counters as they ended.
/// The `failures` get those that were restarted.
async fn run_attempts(
    plan: &Plan,
    given: &FailurePolicy,
    machine: &Machine,
    progress: &mut Progress,
    stops: &mut Stops,
    failures: &mut Vec<FailureRecord>,
) -> Result<(Ending, Attempt)> {
    let (mut attempt, mut consecutive_failures) = (Attempt::first(), 0);
    loop {
        let gang = Gang::start(plan, &attempt, machine, stops)?;
        let pods = match progress.follow(gang.finish(stops)).await {
            Ok(pods) => pods,
            Err(stop) => return Ok((Ending::Stopped(stop), attempt)),
        };
        let (gang, report) = (
            Vec::from_iter(pods.iter().filter_map(Replica::as_told)),
            lifecycle::freshest_report(pods.iter()),
        );
        let counters = report.map_or(attempt.counters, |report| report.counters);
        failures.extend(report.iter().flat_map(|report| &report.recovered).map(|failure| {
            let record =
                Blame::reported(failure, &plan.policy).record_at(failure.time, Remedy::InPlace, None, &[]);
            FailureRecord { charged: failure.charged, down_seconds: failure.down_seconds, ..record }
        }));
        if lifecycle::has_succeeded(&gang, plan.replicas, true) {
            let is_stuck_at_exit = report.is_some_and(|report| report.stuck_at_exit);
            return Ok((Ending::Succeeded { is_stuck_at_exit }, Attempt { counters, ..attempt }));
        }
        let blame = lifecycle::blame(&gang, None, &plan.policy).after(failures.last(), None, given);
        if blame.action == Some(RuleAction::Suspend) {
            return Ok((Ending::Suspended(Box::new(blame)), Attempt { counters, ..attempt }));
        }
        let uptime = report.and_then(|report| Some(Timestamp::now().as_second() - report.started_at?));
        let remedy =
            lifecycle::remedy(&blame, Spent { counters, consecutive_failures }, uptime, false, &plan.policy);
        let Some(Restart { spent, delay, .. }) = remedy else {
            return Ok((Ending::Failed(Box::new(blame)), Attempt { counters, ..attempt }));
        };
        let record = blame.record_at(Timestamp::now().as_second(), Remedy::NewPods, None, &[]);
        output::note(format_args!("restarting: {}", headline(&record)));
        failures.push(FailureRecord { charged: counters.is_charged(blame.charge), ..record });
        // Someone is watching, so the pause is a tenth of a cluster's back-off.
        let pause = Duration::from_millis(100 * delay.max(1).unsigned_abs());
        if let Ok(stop) = tokio::time::timeout(pause, stops.next()).await {
            return Ok((Ending::Stopped(stop), Attempt { counters, ..attempt }));
        }
        attempt = Attempt {
            number: attempt.number + 1,
            counters: spent.counters,
            reach: progress.reach(),
            false_starts: lifecycle::false_starts(progress.training().as_ref(), failures),
            ..attempt
        };
        consecutive_failures = spent.consecutive_failures;
    }
}

/// The one manifest, as the flags change it, and notes on those changes.
fn read(options: &Options) -> Result<(Reading, Vec<String>)> {
    let (mut reading, mut notes) = (options.manifests.read_one()?, Vec::new());
    if let Some(manifest) = reading.manifests.first_mut() {
        options.settings.apply(manifest);
        if options.no_sweep {
            manifest.unwrap_sweep();
        }
        if let Some((spec, replicas)) = manifest.spec_mut().zip(options.replicas) {
            notes.extend(adapt::resize(spec, replicas));
        }
    }
    Ok((reading, notes))
}

/// From a job and its plan as `written`: the plan for this machine, the spec, and a note on what is ignored.
fn fit_to_machine(mut json: Value, written: &Plan, site: &Site) -> Result<(Plan, TrainingJobSpec, String)> {
    let spec: TrainingJobSpec = serde_json::from_value(json["spec"].clone())?;
    ensure!(
        written.agent || !spec.command.is_empty(),
        "the job runs its image's entry point, which is not known here: add --set 'command=[python, train.py]'"
    );
    ensure!(
        written.processes <= MAX_PROCESSES,
        "the job has {} processes, and the limit here is {MAX_PROCESSES}: shrink it with --replicas or --set",
        written.processes
    );
    let ignored = adapt::ignored(&spec, written);
    json["metadata"]["uid"] = json!(format!("{:032x}", fastrand::u128(..)));
    adapt::localise(&mut json["spec"], written, machine::free_ports(written.replicas)?);
    Ok((manifest::plan(json, site)?, spec, ignored))
}
