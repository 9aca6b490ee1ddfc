//! How fast the steps come, in one start.

use std::collections::VecDeque;
use std::time::Duration;

use crate::agent::coordination::Time;

/// The least time between two marks, and how many are kept. Together they span pauses for evaluation.
const SPACING: Duration = Duration::from_secs(1);
const MARKS: usize = 600;

#[derive(Default)]
pub struct Pace {
    pub marks: VecDeque<(Time, u64)>,
    /// When it last made progress, and how often it has.
    pub last_tick: Option<Time>,
    changes: u64,
}

impl Pace {
    /// Notes progress, even if the step is not known. What comes at one time counts once.
    pub fn tick(&mut self, now: Time) {
        self.changes += u64::from(self.last_tick.replace(now) != Some(now));
    }

    pub fn mark(&mut self, now: Time, step: u64) {
        match self.marks.back() {
            Some((_, last)) if step < *last => self.marks.clear(),
            Some((time, _)) if now < *time + SPACING => return,
            _ => {}
        }
        if self.marks.len() == MARKS {
            self.marks.pop_front();
        }
        self.marks.push_back((now, step));
    }

    pub fn seconds_for(&self, steps: u64) -> Option<u64> {
        // The first mark is left out: it may be from before the jump to a checkpoint's step, or a slow first step.
        let ((began, first), (ended, last)) = (self.marks.get(1)?, self.marks.back()?);
        let seconds = ended.saturating_sub(*began).as_secs_f64() * steps as f64 / (last - first) as f64;
        (last > first).then_some(seconds.round() as u64)
    }

    /// Whether it has made progress often enough to be training, whatever its counter shows.
    pub fn has_rhythm(&self) -> bool {
        self.changes >= 3
    }
}
