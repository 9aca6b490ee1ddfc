//! Joins all that one replica's processes report in one start into a [`Sample`].

mod divergence;
mod pace;
pub mod stages;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use self::divergence::Divergence;
use self::pace::Pace;
use self::stages::{Evidence, History};
use super::{Count, Reading};
use crate::agent::coordination::{Loss, Time, unix_seconds};
use crate::protocol::{
    Metrics, Point, Sample, Series, Source, has_diverged, is_loss, is_name, loss_rank, normal_name, number,
};

/// Of two counters that disagree, the greater is believed: the surer source, and then the lower rank.
type Authority = (Source, Reverse<u32>);
/// Which writer of a metric is believed: the surer source, then a loss that changes, then the lower rank.
type Weight = (Source, Evidence, Reverse<u32>);

/// Any two counters agree at their first steps, so agreement counts only from this step on.
const FIRST_TELLING_STEP: u64 = 10;

#[derive(Default)]
pub struct Tracker {
    settings: Metrics,
    sample: Sample,
    counter: Option<Authority>,
    /// The last step of each counter that is not believed, and whether it has been seen to agree with the one that is.
    others: BTreeMap<Authority, (u64, bool)>,
    /// How the believed counter moves. A loop that prints every tenth step from 0 ends at `990/1000`.
    least_stride: Option<u64>,
    begins_at_zero: bool,
    /// Whether an evaluation has printed the tracked metric.
    tracks_evaluation: bool,
    writers: BTreeMap<String, Writers>,
    /// For each entry of `at_steps`, the step that its value is from.
    taken_at: BTreeMap<u64, u64>,
    pace: Pace,
    divergence: Divergence,
}

/// Who has reported one metric.
#[derive(Default)]
struct Writers {
    believed: Option<Weight>,
    /// Kept only for a loss.
    histories: BTreeMap<Authority, History>,
}

impl Tracker {
    pub fn new(settings: Metrics) -> Self {
        Self { settings, ..Self::default() }
    }

    /// What the step comes from.
    pub fn source(&self) -> Option<Source> {
        self.counter.map(|(source, _)| source)
    }

    /// For how long the training has made no progress, once it has made some. The step timeout goes by
    /// this. A finished count owes no further step.
    pub fn stillness(&self, now: Time) -> Option<Duration> {
        let last = self.pace.last_tick?;
        Some(if self.is_finished() { Duration::ZERO } else { now.saturating_sub(last) })
    }

    /// When the training last made progress. A bar that has only shown 0 has made none.
    pub fn progress_time(&self) -> Option<Time> {
        self.pace.last_tick.filter(|_| self.sample.first_step.is_some() || self.pace.has_rhythm())
    }

    pub fn loss(&self) -> Loss {
        self.divergence.loss
    }

    pub fn sample(&self) -> Sample {
        let left = self.steps_left().filter(|left| *left > 0);
        Sample {
            total_steps: self.total_steps(),
            remaining_seconds: left.and_then(|left| self.pace.seconds_for(left)),
            ..self.sample.clone()
        }
    }

    fn total_steps(&self) -> Option<u64> {
        // A total that the step has passed was not one of these steps.
        let total = self.settings.total_steps.or(self.sample.total_steps);
        total.filter(|total| *total > 0 && Some(*total) >= self.sample.step)
    }

    fn steps_left(&self) -> Option<u64> {
        self.total_steps()?.checked_sub(self.sample.step?)
    }

    /// Whether the counter has shown the last step that it will show.
    pub fn is_finished(&self) -> bool {
        // A bar shows 0 before its first step, and the endpoint comes by the clock.
        let is_printed_by_loop = matches!(self.source(), Some(Source::Line | Source::Pattern | Source::File));
        let stride = if is_printed_by_loop { self.least_stride } else { None };
        let next = stride.map_or(1, |stride| stride + u64::from(self.begins_at_zero));
        self.steps_left().is_some_and(|left| left < next)
    }

    pub fn take(&mut self, reading: Reading, rank: u32, now: Time) {
        let before = (self.sample.step, self.sample.epoch);
        if let Some(count) = reading.count {
            self.count(count, rank, now);
        }
        if reading.epoch.is_some() && self.counter.is_none_or(|(_, Reverse(counting))| rank <= counting) {
            self.sample.epoch = reading.epoch;
        }
        let mut has_changed = before != (self.sample.step, self.sample.epoch);
        // An epoch can take hours, so between two any result shows that the training goes on.
        let counts_epochs = self.source() == Some(Source::Epochs);
        let mut is_progress = has_changed && counts_epochs;
        let printed_step =
            reading.count.filter(|count| count.source > Source::Bar).and_then(|count| count.step);
        if let Some(name) = reading.evaluated {
            self.prefer_evaluation(name);
        }
        let mut has_loss = false;
        for (name, value) in reading.metrics {
            let name = self.diverged_loss(&name, value.as_deref()).unwrap_or(name);
            let is_new = self.record(&name, value, (reading.source, Reverse(rank)), printed_step);
            has_changed |= is_new;
            has_loss |=
                loss_rank(&name).is_some() && self.sample.loss().is_some_and(|(loss, _)| *loss == name);
            is_progress |= is_new && (counts_epochs || is_loss(&name) || self.is_tracked(&name));
        }
        if has_loss {
            self.divergence.count(&self.sample, reading.count.and_then(|count| count.step));
        }
        // Until the first step, loading may take any time.
        if is_progress && self.pace.last_tick.is_some() {
            self.pace.tick(now);
        }
        if has_changed {
            self.sample.time = unix_seconds(now);
        }
    }

    fn count(&mut self, Count { source, step, total }: Count, rank: u32, now: Time) {
        let authority = (source, Reverse(rank));
        let Some(step) = step.filter(|step| *step <= Sample::MAX_STEP) else {
            if self.counter == Some(authority) {
                self.counter = None;
                self.sample.is_step_withdrawn = true;
                self.sample.step = None;
                self.sample.first_step = None;
                self.sample.total_steps = None;
                self.restart_series();
            }
            return self.pace.tick(now);
        };
        let known = self.sample.step;
        let agrees = known.is_some_and(|known| known.abs_diff(step) <= 1) && source != Source::Epochs;
        let is_same_scale = total.is_some() && total == self.sample.total_steps;
        if Some(authority) < self.counter {
            // A bar beside the lines has their total, and moves more often.
            if agrees && self.sample.total_steps.is_none() && self.source() != Some(Source::Epochs) {
                self.sample.total_steps = total;
            }
            let (last, has_agreed) = self.others.entry(authority).or_insert((step, false));
            *has_agreed |= agrees && step >= FIRST_TELLING_STEP;
            let has_moved = std::mem::replace(last, step) != step;
            if !((is_same_scale || *has_agreed) && Some(step) > known) {
                // Whatever it counts, the training is not stuck.
                if has_moved {
                    self.pace.tick(now);
                }
                return;
            }
        } else if self.counter.replace(authority) == Some(authority) || is_same_scale || agrees {
            self.sample.total_steps = total.or(self.sample.total_steps);
            let strides = known.and_then(|known| step.checked_sub(known)).filter(|stride| *stride > 0);
            self.least_stride = strides.into_iter().chain(self.least_stride).min();
        } else {
            // What was counted so far was something else.
            self.sample.total_steps = total;
            self.sample.first_step = None;
            self.least_stride = None;
            self.begins_at_zero = step == 0;
            self.restart_series();
            self.pace.marks.clear();
        }
        self.sample.is_step_withdrawn = false;
        self.sample.first_step = self.sample.first_step.or((step > 0).then_some(step));
        if self.sample.step.replace(step) != Some(step) {
            self.pace.tick(now);
            // Until there is a result, a bar may be hurrying over the batches that a checkpoint has had.
            if source != Source::Bar || !self.sample.metrics.is_empty() {
                self.pace.mark(now, step);
            }
        }
    }

    /// Where both the training and an evaluation print the metric that the user has named, the first evaluation's is meant.
    fn prefer_evaluation(&mut self, evaluated: String) {
        let Some(named) = &self.settings.track.name else { return };
        let source = self.writers.get(named).and_then(|writers| writers.believed).map(|(source, ..)| source);
        if !self.tracks_evaluation && source == Some(Source::Line) && is_name(&evaluated) {
            self.settings.track.name = Some(evaluated);
        }
        self.tracks_evaluation = true;
    }

    /// The known name of the training loss, if a sentence such as `Loss is nan` calls it something else.
    fn diverged_loss(&self, name: &str, value: Option<&str>) -> Option<String> {
        let is_other_word = value.is_some_and(has_diverged)
            && !self.writers.contains_key(name)
            && self.settings.track.name.as_deref() != Some(name)
            && loss_rank(normal_name(name).trim_start_matches("final_")).is_some();
        is_other_word.then(|| self.sample.loss()).flatten().map(|(known, _)| known.clone())
    }

    /// Forgets the tracked metric's values by step, but not which metric it is.
    fn restart_series(&mut self) {
        if let Some(series) = &mut self.sample.series {
            *series = Series { name: series.name.clone(), maximize: series.maximize, ..Series::default() };
        }
    }

    /// Returns whether the value is new. `step` is the one that was printed with it.
    fn record(&mut self, name: &str, value: Option<String>, authority: Authority, step: Option<u64>) -> bool {
        let Some(value) = value else { return self.withdraw(name, authority) };
        if !is_name(name) || number(&value).is_none() || !self.make_room(name, authority.0) {
            return false;
        }
        let is_tracked = self.is_tracked(name);
        let Writers { believed, histories } = self.writers.entry(name.into()).or_default();
        let evidence = match is_loss(name) {
            true => histories.entry(authority).or_default().judge(name, &value, step),
            false => Evidence::Changing,
        };
        let (before, weight) = (*believed, (authority.0, evidence, authority.1));
        if before > Some(weight) {
            return false;
        }
        // The endpoint only repeats what has been printed, with more digits and some steps late.
        let is_echo =
            authority.0 == Source::Endpoint && before.is_some_and(|(source, ..)| source < authority.0);
        if !is_echo {
            *believed = Some(weight);
        }
        if is_tracked && !is_echo {
            let has_repeated = self.sample.series.as_ref().is_some_and(|series| series.curve.len() > 1);
            if has_repeated && matches!(before, Some((_, Evidence::Constant, rank)) if rank != authority.1) {
                self.restart_series();
            }
            // The rank that has the value may print a step before the rank that counts does.
            let step = self.sample.step.map(|known| step.filter(|step| *step == known + 1).unwrap_or(known));
            let point = step.map(|step| Point(step, value.clone()));
            self.follow(name, if evidence == Evidence::Placeholder { None } else { point });
        }
        self.sample.metrics.insert(name.into(), value.clone()) != Some(value)
    }

    /// Returns whether that is news. An earlier start may have had a value for the tracked metric, too.
    fn withdraw(&mut self, name: &str, (source, rank): Authority) -> bool {
        let is_outranked = match self.writers.get(name) {
            Some(writers) => writers.believed.is_some_and(|it| (it.0, it.2) > (source, rank)),
            None => !self.is_tracked(name) || !self.make_room(name, source),
        };
        if is_outranked {
            return false;
        }
        self.writers.entry(name.into()).or_default();
        if self.settings.track.name.as_deref() == Some(name) {
            self.follow(name, None);
        }
        self.sample.metrics.insert(name.into(), Sample::WITHDRAWN.into()).as_deref()
            != Some(Sample::WITHDRAWN)
    }

    /// Returns whether there is room for this metric. One that the user needs takes the place of one that was only found.
    fn make_room(&mut self, name: &str, source: Source) -> bool {
        if self.writers.len() < Sample::MAX_METRICS || self.writers.contains_key(name) {
            return true;
        }
        let is_needed = |name: &str| self.is_tracked(name) || loss_rank(name).is_some();
        let Some((last, writers)) = self.writers.iter().rfind(|(name, _)| !is_needed(name)) else {
            return false;
        };
        let has_room = is_needed(name) || writers.believed.is_none_or(|(known, ..)| known < source);
        if has_room {
            let last = last.clone();
            self.writers.remove(&last);
            self.sample.metrics.remove(&last);
        }
        has_room
    }

    fn is_tracked(&self, name: &str) -> bool {
        match &self.settings.track.name {
            Some(tracked) => name == tracked,
            None => {
                let best = self.sample.series.as_ref().and_then(|series| loss_rank(&series.name));
                loss_rank(name).is_some_and(|rank| best.is_none_or(|best| rank <= best))
            }
        }
    }

    /// Makes this the tracked metric, and adds the point to its history.
    fn follow(&mut self, name: &str, point: Option<Point>) {
        let track = &self.settings.track;
        self.sample.series.take_if(|series| series.name != name);
        let fresh = || Series { name: name.into(), maximize: track.maximize, ..Series::default() };
        let series = self.sample.series.get_or_insert_with(fresh);
        let Some(Point(step, value)) = point else { return };
        series.add(Point(step, value.clone()));
        for wanted in track.steps.iter().filter(|wanted| **wanted <= step) {
            // A bar shows a step first, and its value a moment later.
            if !series.at_steps.contains_key(wanted) || self.taken_at.get(wanted) == Some(&step) {
                series.at_steps.insert(*wanted, value.clone());
                self.taken_at.insert(*wanted, step);
            }
        }
    }
}
