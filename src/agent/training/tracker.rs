//! Joins all that one replica's processes report in one start into a [`Sample`].

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::pace::Pace;
use super::{Count, Reading, Source};
use crate::agent::coordination::{Time, unix_seconds};
use crate::protocol::{Metrics, Point, Sample, Series, is_name, loss_rank, number};

/// Of two writers that disagree, the greater is believed: the surer source, and then the lower rank.
type Authority = (Source, Reverse<u32>);

/// Any two counters agree at their first steps.
const FIRST_TELLING_STEP: u64 = 10;

#[derive(Default)]
pub struct Tracker {
    settings: Metrics,
    sample: Sample,
    counter: Option<Authority>,
    /// The last step of each counter that is not believed, and whether it has been seen to agree with the one that is.
    others: BTreeMap<Authority, (u64, bool)>,
    writers: BTreeMap<String, Authority>,
    /// For each entry of `at_steps`, the step that its value is from.
    taken_at: BTreeMap<u64, u64>,
    pace: Pace,
}

impl Tracker {
    pub fn new(settings: Metrics) -> Self {
        Self { settings, ..Self::default() }
    }

    /// What the step comes from.
    pub fn source(&self) -> Option<Source> {
        self.counter.map(|(source, _)| source)
    }

    /// For how long there has been no new step, if there has been one.
    pub fn stillness(&self, now: Time) -> Option<Duration> {
        self.pace.stillness(now)
    }

    pub fn sample(&self, now: Time) -> Sample {
        let (step, total_steps) = (self.sample.step, self.settings.total_steps.or(self.sample.total_steps));
        let left = total_steps.zip(step).and_then(|(total, step)| total.checked_sub(step));
        Sample {
            // A total that the step has passed was not one of these steps.
            total_steps: total_steps.filter(|total| *total > 0 && Some(*total) >= step),
            remaining_seconds: left.filter(|left| *left > 0).and_then(|left| self.pace.seconds_for(left)),
            is_overdue: left != Some(0) && self.pace.is_overdue(now),
            ..self.sample.clone()
        }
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
        for (name, value) in reading.metrics {
            has_changed |= self.record(name, value, (reading.source, Reverse(rank)));
        }
        // An epoch can take hours, so between two the results show that the training goes on.
        if has_changed && self.source() == Some(Source::Epochs) && self.sample.step == before.0 {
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
                self.sample.total_steps = None;
                self.sample.series = None;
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
        } else {
            // What was counted so far was something else.
            self.sample.total_steps = total;
            self.sample.series = None;
            self.pace.forget_marks();
        }
        self.sample.is_step_withdrawn = false;
        if self.sample.step.replace(step) != Some(step) {
            self.pace.tick(now);
            // Until there is a result, a bar may be hurrying over the batches that a checkpoint has had.
            if source != Source::Bar || !self.sample.metrics.is_empty() {
                self.pace.mark(now, step);
            }
        }
    }

    /// Returns whether the value is new.
    fn record(&mut self, name: String, value: String, authority: Authority) -> bool {
        if !is_name(&name) || number(&value).is_none() {
            return false;
        }
        let writer = self.writers.get(&name).copied();
        let is_tracked = self.is_tracked(&name);
        if writer > Some(authority) {
            return false;
        }
        if writer.is_none() && self.writers.len() >= Sample::MAX_METRICS {
            let kept = self.sample.series.as_ref().map(|series| &series.name);
            let evicted = self.writers.keys().rfind(|name| Some(*name) != kept).cloned();
            // What the user has asked for takes the place of what was only found.
            let Some(evicted) = evicted.filter(|evicted| is_tracked || self.writers[evicted].0 < authority.0)
            else {
                return false;
            };
            self.writers.remove(&evicted);
            self.sample.metrics.remove(&evicted);
        }
        // The endpoint only repeats what has been printed, with more digits and some steps late.
        let is_echo = authority.0 == Source::Endpoint && writer.is_some_and(|writer| writer < authority);
        if !is_echo {
            self.writers.insert(name.clone(), authority);
        }
        if is_tracked && !is_echo {
            self.follow(&name, &value);
        }
        self.sample.metrics.insert(name, value.clone()) != Some(value)
    }

    fn is_tracked(&self, name: &str) -> bool {
        match &self.settings.track.name {
            Some(tracked) => name == tracked,
            None => loss_rank(name).is_some_and(|place| {
                self.sample
                    .series
                    .as_ref()
                    .and_then(|series| loss_rank(&series.name))
                    .is_none_or(|best| place <= best)
            }),
        }
    }

    fn follow(&mut self, name: &str, value: &str) {
        let track = &self.settings.track;
        self.sample.series.take_if(|series| series.name != name);
        let fresh = || Series { name: name.into(), maximize: track.maximize, ..Series::default() };
        let series = self.sample.series.get_or_insert_with(fresh);
        let Some(step) = self.sample.step else { return };
        series.add(Point(step, value.into()));
        for wanted in track.steps.iter().filter(|wanted| **wanted <= step) {
            // A bar shows a step first, and its value a moment later.
            if !series.at_steps.contains_key(wanted) || self.taken_at.get(wanted) == Some(&step) {
                series.at_steps.insert(*wanted, value.into());
                self.taken_at.insert(*wanted, step);
            }
        }
    }
}
