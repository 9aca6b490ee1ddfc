//! The status of the training itself, from the agents' samples.

use crate::api::{EarlierRun, FailureRecord, Phase, StepValue, Training, TrainingJobStatus};
use crate::lifecycle::{MAX_COUNT, View, seconds, time};
use crate::protocol::{CatchUp, Outcome, Point, Sample, Series, number, shortened};

const MAX_HISTORY: usize = 10;
/// The operator may note a start this much later than the agents do, if it goes by a pod's probe.
const MOST_SKEW_SECONDS: u64 = 3;

/// Takes in the latest sample of this run's pods. A finished job's may come after its verdict.
pub fn with_samples(view: &View, status: &TrainingJobStatus) -> Option<Training> {
    let mut known = status.training.as_ref().map(from_status).unwrap_or_default();
    if let Some(sample) = latest_sample(view).filter(|sample| sample.time >= known.time) {
        known = sample.clone().after(&known);
    }
    if status.phase == Some(Phase::Succeeded) {
        known = final_values(view, known);
    }
    if status.phase != Some(Phase::Running) {
        (known.remaining_seconds, known.warmth) = (None, None);
    }
    (!known.is_empty()).then(|| to_status(known))
}

/// A job that has succeeded shows a metric's final value or none. The kubelet shares 12 KiB among the termination
/// messages of a pod's containers, so some values may not arrive.
fn final_values(view: &View, mut known: Sample) -> Sample {
    let samples = view.attempt_pods().filter(|pod| pod.exited_zero()).map(|pod| {
        // A message with no outcome is from mid-training: the agent's last write has failed.
        let is_last = pod.report.as_ref().is_none_or(|report| report.outcome != Outcome::Open);
        pod.sample.as_deref().filter(|sample| sample.is_saved && is_last)
    });
    let last = match samples.max_by_key(|sample| sample.map(|it| (!it.is_cut, it.metrics.len()))) {
        None => return known,
        Some(Some(last)) if !last.is_cut => return last.clone().after(&known),
        Some(last) => last.cloned().unwrap_or_default(),
    };
    if let (None, Some(series)) = (&last.series, &mut known.series) {
        series.best = None;
    }
    known.metrics.clear();
    last.after(&known)
}

pub fn latest_sample<'a>(view: &View<'a>) -> Option<&'a Sample> {
    let pods = view.non_spares().filter(|pod| pod.run == view.run.number);
    let samples = pods.filter_map(|pod| Some((pod, pod.sample.as_deref()?)));
    // A member has only the leader's last sample, which an ended pod has and a running one may not have been asked for.
    let latest = samples.max_by_key(|(pod, sample)| {
        (pod.attempt, sample.time, pod.has_ended(), pod.replica() == Some(0), pod.resize_count, pod.member)
    });
    latest.map(|(_, sample)| sample)
}

/// The history for the run after this one.
pub fn history_with(status: &TrainingJobStatus) -> Vec<EarlierRun> {
    let mut history = status.history.clone();
    if status.phase.is_some() {
        let training = status.training.clone().unwrap_or_default();
        history.push(EarlierRun {
            run: status.run,
            phase: status.phase,
            message: status.message.clone(),
            start_time: status.start_time.clone(),
            completion_time: status.completion_time.clone(),
            step: training.step,
            metrics: training.metrics,
        });
    }
    history.split_off(history.len().saturating_sub(MAX_HISTORY))
}

pub fn to_status(sample: Sample) -> Training {
    let loss = sample.loss().and_then(|(_, value)| number(value)).map(shortened);
    let Sample { step, first_step, total_steps, epoch, remaining_seconds, mut metrics, series, .. } = sample;
    metrics.retain(|_, value| value != Sample::WITHDRAWN);
    let progress = step.map(|step| match total_steps.and_then(|total| (step * 100).checked_div(total)) {
        Some(percent) => format!("{percent}%"),
        None => step.to_string(),
    });
    let tracked = series.as_ref().map(|series| series.name.clone());
    let Series { curve, best, at_steps, .. } = series.unwrap_or_default();
    let step_value = |Point(step, value)| StepValue { step, value };
    Training {
        step,
        first_step,
        total_steps,
        epoch,
        remaining_seconds,
        update_time: time(sample.time),
        metrics,
        progress,
        eta: remaining_seconds.map(roughly),
        loss,
        tracked,
        curve: curve.into_iter().map(step_value).collect(),
        best: best.map(step_value),
        at_steps: at_steps.into_iter().map(|(step, value)| StepValue { step, value }).collect(),
        checkpoint: sample.checkpoint,
        standbys: sample.warmth.map(|warmth| warmth.to_string()),
    }
}

pub fn from_status(training: &Training) -> Sample {
    let point = |point: &StepValue| Point(point.step, point.value.clone());
    let series = training.tracked.clone().map(|name| Series {
        name,
        curve: training.curve.iter().map(point).collect(),
        best: training.best.as_ref().map(point),
        at_steps: training.at_steps.iter().map(|point| (point.step, point.value.clone())).collect(),
        ..Series::default()
    });
    let sample = Sample {
        time: seconds(&training.update_time).unwrap_or(0),
        step: training.step,
        first_step: training.first_step,
        total_steps: training.total_steps,
        epoch: training.epoch,
        remaining_seconds: training.remaining_seconds,
        metrics: training.metrics.clone(),
        series,
        checkpoint: training.checkpoint.clone(),
        warmth: training.standbys.as_ref().and_then(|warmth| warmth.parse().ok()),
        ..Sample::default()
    };
    sample.bounded()
}

/// As kubectl shows an age.
fn roughly(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..10_800 => format!("{}m", seconds / 60),
        10_800..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// How many starts in a row have failed before their first step, in a run that has shown steps.
pub fn false_starts(training: Option<&Training>, failures: &[FailureRecord]) -> u32 {
    let last_step = training.and_then(|training| training.update_time.as_ref());
    // Times are in whole seconds, and a free failure says nothing of steps, so it takes both to tell what came after one.
    let later = failures.iter().rev().take_while(|failure| failure.time.as_ref() >= last_step);
    later.filter(|failure| failure.charged).take_while(|failure| failure.false_start.is_some()).count() as u32
}

/// Gives each catch-up to the failure that its start followed. A start after a suspension or a resize followed none.
pub fn add_losses(failures: &mut [FailureRecord], catch_ups: &[CatchUp]) {
    for catch_up in catch_ups {
        let restart_time =
            |failure: &FailureRecord| Some(seconds(&failure.time)? + i64::from(failure.down_seconds?));
        // Pods that were lost together have one restart, and the first of them has the whole loss.
        let before = failures.iter_mut().filter_map(|failure| Some((restart_time(failure)?, failure)));
        let nearest =
            before.map(|(time, it)| (time.abs_diff(catch_up.start_time), it)).min_by_key(|(gap, _)| *gap);
        if let Some((..=MOST_SKEW_SECONDS, failure)) = nearest {
            failure.lost_seconds =
                failure.down_seconds.map(|down| down.saturating_add(catch_up.seconds).min(MAX_COUNT));
            failure.lost_steps = Some(catch_up.steps.min(Sample::MAX_STEP));
        }
    }
}
