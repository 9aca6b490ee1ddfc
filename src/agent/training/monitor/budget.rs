//! How much CPU time reading progress may use. The ranks share the pod's CPU limit with it, so it gives way.

use std::time::Duration;

use crate::agent::coordination::Time;

/// It earns a second of CPU time in so many seconds, which is a tenth of a core.
const SECONDS_TO_EARN_ONE: u32 = 10;
/// The most that it can save up.
const MAX_CREDIT: Duration = Duration::from_millis(300);
/// What the last pass of a start may use, even in debt.
const LAST_PASS: Duration = Duration::from_millis(200);
/// This many lines at the end of each source are read at any cost.
const LAST_LINES: usize = 4;

#[derive(Default)]
pub struct Budget {
    /// All that it earns until this time is already spent. While it is in debt, that time is in the future.
    spent_until: Time,
}

impl Budget {
    /// What a pass may use now. There is none while in debt.
    pub fn allowance(&mut self, now: Time, is_last: bool) -> Option<Duration> {
        self.spent_until = self.spent_until.max(now.saturating_sub(MAX_CREDIT * SECONDS_TO_EARN_ONE));
        let credit = now.checked_sub(self.spent_until).map(|time| time / SECONDS_TO_EARN_ONE);
        credit.max(is_last.then_some(LAST_PASS))
    }

    pub fn spend(&mut self, used: Duration) {
        self.spent_until += used * SECONDS_TO_EARN_ONE;
    }
}

/// How many lines at the end of each source a pass can still afford: all of them for half of its time, and then as
/// many as the rest pays for at the cost so far.
pub fn affordable_lines(allowance: Duration, used: Duration, lines_read: usize, sources: usize) -> usize {
    if used <= allowance / 2 {
        return usize::MAX;
    }
    let lines = allowance.saturating_sub(used).div_duration_f64(used) * lines_read as f64;
    ((lines.round() / sources as f64) as usize).max(LAST_LINES)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lines that a pass of 100 ms reads, if each costs this much.
    fn read(lines: usize, cost: Duration) -> Vec<usize> {
        let (allowance, mut affordable, mut read) = (Duration::from_millis(100), usize::MAX, Vec::new());
        for line in 0..lines {
            if lines - 1 - line < affordable {
                read.push(line);
                affordable = affordable_lines(allowance, cost * read.len() as u32, read.len(), 1);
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
