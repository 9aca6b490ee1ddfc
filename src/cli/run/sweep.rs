//! A sweep on this machine. Each trial is a `muster run` of its own, since a run ends every process that it finds.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::{self, LocalBoxStream, SelectAll};
use k8s_openapi::jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use super::outcome::STOPPED;
use crate::api::{Phase, TrainingJobStatus};
use crate::cli::label::copy_labelled;
use crate::cli::output::{self, Format};
use crate::cli::signals::{self, Signals};
use crate::cli::sweep::screen;
use crate::client::SweepView;
use crate::sweep::{self, Action, Decision, Observed, SweepPlan, Switch, TrialJob};

/// A trial's name and its status, or no status once its process has closed its output.
type Update = (String, Option<TrainingJobStatus>);

pub async fn run(plan: SweepPlan, site: Option<&Path>, format: Format) -> Result<u8> {
    let plan = SweepPlan { suspend: false, ..plan };
    let (name, status, jobs) = (plan.name.clone(), Default::default(), Default::default());
    let mut view = SweepView { name, namespace: None, plan: Some(plan.clone()), status, jobs };
    let (mut trials, mut signals) = (Trials { site, format, ..Trials::default() }, Signals::catch()?);
    let signal = loop {
        let Decision { status, actions } =
            sweep::decide(&plan, &view.status, &trials.observed, Timestamp::now().as_second());
        let known = std::mem::replace(&mut view.status, status).trials;
        screen::news(&known, &view).iter().for_each(output::note);
        for (index, action) in &actions {
            let trial = &view.status.trials[*index];
            trials
                .act(*action, &trial.trial, || sweep::manifest(&plan, &trial.trial, &trial.parameters))
                .await?;
        }
        if view.is_finished() {
            break None;
        } else if actions.is_empty() {
            tokio::select! {
                Some(update) = trials.updates.next() => trials.take_in(update).await?,
                signal = signals.next() => break Some(signal),
            }
        }
    };
    trials.observed.jobs.values_mut().for_each(|job| job.signals.suspend = true);
    // Each further signal is passed on too, which makes a run kill its ranks.
    while !trials.running.is_empty() {
        trials.running.values().for_each(terminate);
        while !trials.running.is_empty() {
            tokio::select! {
                Some(update) = trials.updates.next() => trials.take_in(update).await?,
                _ = signals.next() => break,
            }
        }
    }
    if signal.is_some() {
        (view.status.phase, view.status.message) = (Some(Phase::Suspended), STOPPED.into());
        view.jobs = trials.observed.jobs;
    }
    match format {
        Format::Text => output::print_styled(screen::draw(&view)),
        Format::Json => output::print_json(&view.status),
    }?;
    Ok(signal.map_or(view.exit_code(), signals::exit_code))
}

/// What stands in for the cluster.
#[derive(Default)]
struct Trials<'a> {
    site: Option<&'a Path>,
    format: Format,
    observed: Observed,
    running: HashMap<String, Child>,
    updates: SelectAll<LocalBoxStream<'static, Update>>,
}

impl Trials<'_> {
    async fn act(&mut self, action: Action, name: &str, manifest: impl Fn() -> Value) -> Result<()> {
        let signals = &mut self.observed.jobs.entry(name.into()).or_default().signals;
        signals.is_held = action == Action::Create;
        signals.suspend = action != Action::Switch(Switch::Release);
        signals.is_at_rest = signals.suspend && !self.running.contains_key(name);
        match action {
            Action::Switch(Switch::Release) => self.start(name, manifest()).await?,
            _ => self.running.get(name).into_iter().for_each(terminate),
        }
        Ok(())
    }

    async fn start(&mut self, name: &str, manifest: Value) -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["run", "--as-trial", "-f", "-"])
            .args(self.site.iter().flat_map(|site| [Path::new("--site"), site]));
        // Ctrl-C then reaches only us, and a trial gets one signal.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start a trial")?;
        let (Some(mut input), Some(statuses), output) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            anyhow::bail!("a trial has no input or output");
        };
        input.write_all(manifest.to_string().as_bytes()).await.context("cannot start a trial")?;
        let sink: Box<dyn io::Write> =
            if self.format == Format::Json { Box::new(io::stderr()) } else { Box::new(io::stdout()) };
        let copied =
            stream::once(copy_labelled(output, format!("[{name}] "), sink)).filter_map(async |_| None);
        let lines = stream::unfold(BufReader::new(statuses).lines(), async |mut lines| {
            Some((lines.next_line().await.ok()??, lines))
        });
        let statuses = lines.filter_map(async |line| serde_json::from_str(&line).ok().map(Some));
        let (updates, owned) =
            (stream::select(statuses, copied).chain(stream::iter([None])), name.to_owned());
        self.updates.push(updates.map(move |status| (owned.clone(), status)).boxed_local());
        self.running.insert(name.into(), child);
        Ok(())
    }

    async fn take_in(&mut self, (name, status): Update) -> Result<()> {
        let job = self.observed.jobs.entry(name.clone()).or_default();
        if let Some(status) = status {
            *job = TrialJob::new(&status, job.signals.suspend, false, true);
            return Ok(());
        }
        let Some(mut child) = self.running.remove(&name) else { return Ok(()) };
        let exit = child.wait().await?;
        job.signals.is_at_rest = job.signals.suspend;
        if !job.signals.suspend && !job.signals.phase.is_some_and(Phase::is_finished) {
            (job.signals.phase, job.complaint) = (Some(Phase::Failed), format!("Its run ended with {exit}"));
        }
        Ok(())
    }
}

fn terminate(child: &Child) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
        let _ = kill_process(pid, Signal::TERM);
    }
}
