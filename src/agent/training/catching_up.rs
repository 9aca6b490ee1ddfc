//! How long each start takes to get back to the step that the run had reached.

use crate::protocol::{CatchUp, Sample};

#[derive(Default)]
pub struct CatchingUp {
    /// The step to get back to and when the present start began, until the training is there.
    goal: Option<(u64, i64)>,
    /// When the last start's ranks stopped.
    pub stop_time: i64,
    /// The oldest first.
    pub latest: Vec<CatchUp>,
}

impl CatchingUp {
    /// `reached` is the last step before this start. One that broke on its way back lost all its time, and leaves its goal.
    pub fn begin(&mut self, reached: Option<u64>, now: i64) {
        if let Some((_, start_time)) = self.goal {
            let own = self.latest.last().filter(|last| last.start_time == start_time);
            self.note(start_time, self.stop_time, own.map_or(0, |own| own.steps));
        }
        self.goal = reached.max(self.goal.map(|(step, _)| step)).map(|step| (step, now));
    }

    /// Takes in what the present start has shown.
    pub fn follow(&mut self, sample: &Sample) {
        let (Some((goal, start_time)), Some(shown)) = (self.goal, sample.reach()) else { return };
        self.note(start_time, sample.time, (shown.last.min(goal) + 1).saturating_sub(shown.first));
        self.goal.take_if(|_| shown.last >= goal);
    }

    fn note(&mut self, start_time: i64, time: i64, steps: u64) {
        let seconds = time.saturating_sub(start_time).try_into().unwrap_or(0);
        self.latest.retain(|earlier| earlier.start_time != start_time);
        self.latest.push(CatchUp { start_time, seconds, steps });
        self.latest.drain(..self.latest.len().saturating_sub(CatchUp::MOST));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_second_or_step_is_counted_for_two_starts() {
        let mut catching_up = CatchingUp::default();
        let mut reached = None;
        // Each start takes 5 s to load, and 1 s for a step.
        for (began, steps) in [(0, 1..=50), (100, 41..=43), (200, 41..=60), (300, 61..=70)] {
            catching_up.begin(reached, began);
            for (step, time) in steps.clone().zip(began + 6..) {
                let first_step = Some(*steps.start());
                catching_up.follow(&Sample { time, step: Some(step), first_step, ..Sample::default() });
            }
            (reached, catching_up.stop_time) = (Some(*steps.end()), began + 90);
        }
        let lost = catching_up.latest.iter().map(|it| (it.start_time, it.seconds, it.steps));
        assert_eq!(Vec::from_iter(lost), [(100, 90, 3), (200, 15, 10), (300, 6, 0)]);
    }
}
