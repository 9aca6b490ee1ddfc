//! How much CPU time reading progress may use. The ranks share the pod's CPU limit with it, so it gives way.

use std::time::Duration;

use crate::agent::coordination::Time;

/// The share of one core that it earns.
const SHARE: f64 = 0.1;
/// The most that it can save up, in seconds.
const MAX_CREDIT: f64 = 0.3;
/// What the last pass of a start may use, even in debt.
const LAST_PASS: Duration = Duration::from_millis(200);
/// This many lines at the end of each source are read at any cost.
const LAST_LINES: usize = 4;

#[derive(Default)]
pub struct Budget {
    /// In seconds. It is negative after a pass that cost more than it was allowed.
    credit: f64,
    earned_until: Time,
}

impl Budget {
    /// What a pass may use now. There is none while in debt.
    pub fn allowance(&mut self, now: Time, is_last: bool) -> Option<Duration> {
        let earned = now.saturating_sub(std::mem::replace(&mut self.earned_until, now)).as_secs_f64() * SHARE;
        self.credit = (self.credit + earned).min(MAX_CREDIT);
        Duration::try_from_secs_f64(self.credit).ok().max(is_last.then_some(LAST_PASS))
    }

    pub fn spend(&mut self, used: Duration) {
        self.credit -= used.as_secs_f64();
    }
}

/// Chooses the lines that one pass reads: all of them for half of its time, and then the newest that it can afford.
pub struct Pass {
    allowance: Duration,
    sources: usize,
    lines_read: usize,
    /// How many lines at the end of each source it can still afford.
    affordable: usize,
}

impl Pass {
    pub fn new(allowance: Duration, sources: usize) -> Self {
        Self { allowance, sources: sources.max(1), lines_read: 0, affordable: usize::MAX }
    }

    pub fn admits(&self, later_lines: usize) -> bool {
        later_lines < self.affordable
    }

    /// Counts a line that has been read. `used` is the time of the whole pass so far.
    pub fn count_line(&mut self, used: Duration) {
        self.lines_read += 1;
        if used > self.allowance / 2 {
            let lines = self.allowance.saturating_sub(used).div_duration_f64(used) * self.lines_read as f64;
            self.affordable = (lines.round() as usize / self.sources).max(LAST_LINES);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lines that a pass of 100 ms reads, if each costs this much.
    fn read(lines: usize, cost: Duration) -> Vec<usize> {
        let (mut pass, mut read) = (Pass::new(Duration::from_millis(100), 1), Vec::new());
        for line in 0..lines {
            if pass.admits(lines - 1 - line) {
                read.push(line);
                pass.count_line(cost * read.len() as u32);
            }
        }
        read
    }

    #[test]
    fn a_pass_reads_all_that_it_can_afford_and_always_the_end() {
        assert_eq!(read(90, Duration::from_millis(1)), Vec::from_iter(0..90));
        let of_flood = read(100_000, Duration::from_millis(1));
        assert!(of_flood.len() <= 100 && of_flood.ends_with(&Vec::from_iter(99_960..100_000)));
        assert_eq!(read(1000, Duration::from_secs(1)), [0, 996, 997, 998, 999]);
    }

    #[test]
    fn a_costly_pass_is_paid_back_before_the_next_unless_that_is_the_last() {
        let (mut budget, at) = (Budget::default(), Time::from_secs);
        assert_eq!(budget.allowance(at(100), false), Some(Duration::from_millis(300)));
        budget.spend(Duration::from_secs(2));
        assert_eq!(
            (budget.allowance(at(110), false), budget.allowance(at(110), true)),
            (None, Some(LAST_PASS))
        );
        assert!(budget.allowance(at(118), false).is_some());
    }
}
