//! How fast the steps come, in one start.

use std::collections::VecDeque;
use std::time::Duration;

use crate::agent::coordination::Time;

/// The least time between two marks, and how many are kept. Together they span pauses for evaluation.
const SPACING: Duration = Duration::from_secs(1);
const MARKS: usize = 600;
/// A step is overdue after this long, and after so many times the longest before it.
const LEAST_OVERDUE: Duration = Duration::from_secs(120);
const OVERDUE_FACTOR: u32 = 5;

#[derive(Default)]
pub struct Pace {
    pub marks: VecDeque<(Time, u64)>,
    /// When it last made progress, and how often it has.
    pub last_tick: Option<Time>,
    changes: u64,
    longest: Duration,
}

impl Pace {
    /// Notes progress, even if the step is not known. What comes at one time counts once.
    pub fn tick(&mut self, now: Time) {
        if self.last_tick == Some(now) {
            return;
        }
        if let Some(last) = self.last_tick.replace(now) {
            self.longest = self.longest.max(now.saturating_sub(last));
        }
        self.changes += 1;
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

    /// How long it may go without progress before that is worth a warning, once there is a pace to go by.
    pub fn patience(&self) -> Option<Duration> {
        (self.changes >= 3).then(|| LEAST_OVERDUE.max(self.longest * OVERDUE_FACTOR))
    }
}
