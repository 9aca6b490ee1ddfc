//! The last step of a decision: the status. Nothing else writes the phase or the message.

pub mod concerns;
pub mod conditions;
pub mod events;
mod phase;
mod running;
pub mod training;
pub mod wording;

use super::observe::{Wait, spares};
use super::{Change, Job, MAX_COUNT, Reason, Seconds, Verdict, View, line, seconds, time};
use crate::api::{FailureRecord, Phase, Progress, TrainingJobStatus};

pub fn describe(view: &View, changes: &[Change], wait: &Wait) -> TrainingJobStatus {
    let (job, now) = (view.job, view.now);
    let mut status = view.run.store_in(match view.run.number == job.status.run {
        true => job.status.clone(),
        false => TrainingJobStatus { history: training::history_with(&job.status), ..Default::default() },
    });
    let (phase, message) = phase::phase_and_message(view, &status, changes, wait);
    status.phase = Some(phase);
    if let Some(message) = message {
        status.message = line(&message);
    }
    let verdict = changes
        .iter()
        .find_map(|change| if let Change::Finish(verdict) = change { Some(verdict) } else { None });
    if verdict.is_some() {
        status.progress.job_name = view.plan.ok().map(|plan| plan.identity.name.clone());
    }
    conditions::update(&mut status, verdict.and_then(reason), job.generation, now);
    status.spec_hash = Some(job.spec_hash.clone());
    status.observed_generation = job.generation;
    status.training = training::with_samples(view, &status);
    if let Some(sample) = training::latest_sample(view) {
        training::add_losses(&mut status.failures, &sample.catch_ups);
    }
    status.progress.ran_seconds = time_run(&job.status, &status, now).or(status.progress.ran_seconds);
    count_active_time(&mut status.progress, phase, now);
    status.concerns = concerns::concerns(view, &status);
    // An upgrade does not write every stored status just to add this condition.
    if status != job.status {
        conditions::update_health(&mut status, job.generation, now);
    }
    summarise(view, &mut status);
    status
}

/// The status of a job that had finished when it was backed up.
pub fn restored(job: &Job, saved: &TrainingJobStatus, now: Seconds) -> TrainingJobStatus {
    let message =
        line(&format!("Restored as it had finished, and `muster restart` runs it again: {}", saved.message));
    // Its pods and what it held went with the old job.
    let (replicas, held, seats, seating, spares) = Default::default();
    let progress = Progress { replicas, held, seats, seating, spares, ..saved.progress.clone() };
    let mut status =
        TrainingJobStatus { observed_generation: job.generation, message, progress, ..saved.clone() };
    conditions::update(&mut status, None, job.generation, now);
    status
}

fn reason(verdict: &Verdict) -> Option<Reason> {
    match verdict {
        Verdict::Succeeded => None,
        Verdict::NoRestart(reason, _) => Some(*reason),
        Verdict::InvalidSpec(_) => Some(Reason::InvalidSpec),
        Verdict::CodeMissing(_) => Some(Reason::CodeMissing),
        Verdict::DeadlineExceeded => Some(Reason::DeadlineExceeded),
    }
}

/// Fills in the fields that `kubectl get` shows.
fn summarise(view: &View, status: &mut TrainingJobStatus) {
    if let Ok(plan) = view.plan {
        status.launcher = Some(plan.launcher.to_string());
        status.processes = Some(plan.processes);
        status.accelerator = Some(plan.devices.summary());
    }
    let wanted =
        if status.is_finished() { 0 } else { view.plan.map_or(0, |plan| plan.elastic.spares as usize) };
    status.spares = (wanted > 0).then(|| {
        let ready = spares::usable(view).into_iter().filter(|pod| spares::is_set_up(pod)).count();
        format!("{}/{wanted}", ready.min(wanted))
    });
    let size = match view.plan {
        Ok(plan) if !view.run.attempt.has_begun() => plan.replicas,
        _ => view.gang.size,
    };
    if size > 0 {
        status.ready = Some(format!("{}/{size}", if status.is_finished() { 0 } else { view.ready() }));
        // An upgrade does not write every stored status just to add this field.
        if *status != view.job.status {
            status.replicas = Some(size);
        }
    }
}

/// Time suspended or queued does not count towards `activeDeadlineSeconds`.
fn count_active_time(progress: &mut Progress, phase: Phase, now: Seconds) {
    if matches!(phase, Phase::Starting | Phase::Running | Phase::Restarting) {
        progress.active_time = progress.active_time.take().or(time(now));
    } else if let Some(since) = seconds(&progress.active_time.take()) {
        progress.active_seconds =
            progress.active_seconds.saturating_add(u32::try_from(now - since).unwrap_or(0));
    }
}

/// For how long the run's ranks have run in all, if one of their starts has ended between these two statuses.
fn time_run(before: &TrainingJobStatus, after: &TrainingJobStatus, now: Seconds) -> Option<u32> {
    let (old, new) = (&before.progress, &after.progress);
    if before.run != after.run || old.running_time == new.running_time {
        return None;
    }
    // A run that restarted before this total was kept has none to add to.
    let earlier = old.ran_seconds.or((old.starts <= 1).then_some(0))?;
    let ended = seconds(&new.running_time).or(seconds(&new.down_time)).unwrap_or(now);
    let known = Vec::from_iter(before.failures.iter().map(FailureRecord::without_losses));
    let recovered = after.failures.iter().filter(|failure| !known.contains(&failure.without_losses()));
    let down: Seconds = recovered.filter_map(|failure| failure.down_seconds).map(Seconds::from).sum();
    let ran = Seconds::from(earlier) + (ended - seconds(&old.running_time)? - down).max(0);
    Some(ran.min(MAX_COUNT.into()) as u32)
}
