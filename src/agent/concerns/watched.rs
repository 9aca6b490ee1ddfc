//! What the leader has seen of one start, and which concerns that amounts to. All times are the watcher's own.

use std::collections::BTreeMap;
use std::time::Duration;

use super::probing::{Probing, Standstill, whereabouts};
use crate::agent::coordination::{Contact, Loss, Pulse};
use crate::protocol::ConcernType::{self, *};
use crate::protocol::{Policy, Reach, Symptom, ranges};

/// A pause counts only once it is so many times the longest before it.
const NO_PROGRESS_FACTOR: u32 = 5;
const HUNG_FACTOR: u32 = 10;
/// For how long a deadlock must be seen, and in how many rounds.
const DEADLOCK_WINDOW: Duration = Duration::from_secs(60);
const ROUNDS: u32 = 4;
const LEAST_INTERVAL: Duration = Duration::from_secs(1);
/// How long ranks may take to exit after rank 0 has succeeded.
const EXIT_PATIENCE: Duration = Duration::from_secs(120);

/// The longest pauses between steps and between outputs, over all starts.
#[derive(Clone, Copy, Default)]
pub struct Gaps {
    steps: Duration,
    output: Duration,
}

#[derive(Default)]
pub struct Watched {
    pub gaps: Gaps,
    last_step: Option<Duration>,
    last_output: Duration,
    /// When a probe last found a process at work.
    last_work: Duration,
    is_count_finished: bool,
    /// The last pulse of each replica that has sent one.
    pulses: BTreeMap<u32, Pulse>,
    /// Whether some replica's processes have all exited.
    pub is_ending: bool,
}

/// A concern that holds, though it may not have lasted long enough to count.
pub struct Sign {
    pub kind: ConcernType,
    /// Absent if it has no beginning of its own, and so counts from when it was first seen.
    pub lasted: Option<Duration>,
    pub rank: Option<u32>,
    pub replica: Option<u32>,
    pub message: String,
}

impl Sign {
    fn new(kind: ConcernType, message: String) -> Self {
        Self { kind, lasted: None, rank: None, replica: None, message }
    }
}

impl Watched {
    pub fn new(gaps: Gaps, now: Duration) -> Self {
        Self { gaps, last_output: now, last_work: now, ..Self::default() }
    }

    pub fn has_stepped(&self) -> bool {
        self.last_step.is_some()
    }

    pub fn hear(&mut self, replica: u32, pulse: Pulse, now: Duration) {
        if pulse.has_stepped {
            let last = self.last_step.replace(now).unwrap_or(now);
            (self.gaps.steps, self.is_count_finished) =
                (self.gaps.steps.max(now - last), pulse.is_count_finished);
        }
        if pulse.has_written {
            self.gaps.output = self.gaps.output.max(now - std::mem::replace(&mut self.last_output, now));
        }
        self.pulses.insert(replica, pulse);
    }

    pub fn note_work(&mut self, now: Duration) {
        self.last_work = now;
    }

    /// For how long there has been no step, or no output in a program that shows no steps; and the longest such time.
    fn pause(&self, now: Duration) -> (Duration, Duration) {
        match self.last_step {
            Some(last) => (now - last, self.gaps.steps),
            None => (now - self.last_output, self.gaps.output),
        }
    }

    /// How far apart the rounds of probes must be, if the gang has been still for long enough to need any.
    pub fn probe_interval(&self, policy: &Policy, has_exited_rank: bool, now: Duration) -> Option<Duration> {
        let (pause, longest) = self.pause(now);
        let window = deadlock_window(policy);
        let may_be_exiting = self.is_count_finished || has_exited_rank;
        let needs = [
            policy.patience(NoProgress),
            policy.patience(Idle) / 2,
            if may_be_exiting { window } else { policy.patience(Hung) - window },
        ];
        let is_due = pause >= NO_PROGRESS_FACTOR * longest && needs.iter().any(|time| pause >= *time);
        let interval = if self.has_stepped() || may_be_exiting { window / ROUNDS } else { window };
        is_due.then(|| interval.min(policy.patience(Idle) / ROUNDS).max(LEAST_INTERVAL))
    }

    /// A finished count owes no further step, so from there on any output is progress.
    pub fn no_progress(&self, probing: &Probing, step: Option<u64>, now: Duration) -> Option<Sign> {
        let (mut pause, longest) = self.pause(now);
        let what = match (self.last_step, step) {
            (Some(_), Some(step)) if !self.is_count_finished => {
                format!("the next step after {step} is long overdue")
            }
            (Some(_), None) if !self.is_count_finished => "the next step is long overdue".into(),
            _ => {
                pause = pause.min(now - self.last_output);
                "no rank has written anything for a long time".into()
            }
        };
        let suspect = probing.stacks.suspect(Symptom::Hang);
        let place = suspect.as_ref().map(|suspect| match suspect.rank {
            Some(rank) => format!("; the odd one is rank {rank}, {}", suspect.location),
            None => format!("; the odd one is in replica {}, {}", suspect.replica, suspect.location),
        });
        // It waits for the first stacks, so that its one Event names the odd rank.
        (pause >= NO_PROGRESS_FACTOR * longest && probing.has_looked).then(|| Sign {
            lasted: Some(pause),
            rank: suspect.as_ref().and_then(|suspect| suspect.rank),
            replica: suspect.map(|suspect| suspect.replica),
            ..Sign::new(NoProgress, what + &place.unwrap_or_default())
        })
    }

    pub fn hung(&self, probing: &Probing, policy: &Policy, now: Duration) -> Option<Sign> {
        let pause = now - self.last_step?;
        let (standstill, held) = probing.standstill?;
        let is_proved = standstill == Standstill::Deadlock && held >= deadlock_window(policy);
        let suspect = probing.stacks.suspect(Symptom::Hang);
        (is_proved && pause >= HUNG_FACTOR * self.gaps.steps).then(|| Sign {
            lasted: Some(pause),
            rank: suspect.as_ref().and_then(|suspect| suspect.rank),
            replica: suspect.map(|suspect| suspect.replica),
            ..Sign::new(
                Hung,
                format!("the ranks are in a deadlock: {}", whereabouts(&probing.stacks).join("; ")),
            )
        })
    }

    pub fn idle(&self, probing: &Probing, now: Duration) -> Option<Sign> {
        let last_activity = self.last_output.max(self.last_work).max(self.last_step.unwrap_or_default());
        let message = "it holds devices, and shows no progress, output, I/O or CPU time";
        probing
            .is_idle?
            .then(|| Sign { lasted: Some(now - last_activity), ..Sign::new(Idle, message.into()) })
    }

    pub fn diverged(&self) -> Option<Sign> {
        let step = self.pulses.values().find_map(|pulse| match pulse.loss {
            Loss::Diverged(step) => Some(step),
            Loss::NotFinite(step) if self.is_ending => Some(step),
            Loss::NotFinite(_) | Loss::Finite => None,
        })?;
        let when = step.map(|step| format!(" at step {step}")).unwrap_or_default();
        Some(Sign::new(Diverged, format!("the loss became NaN or infinite{when}")))
    }

    pub fn disconnected(&self) -> Option<Sign> {
        let with = |contact| self.pulses.iter().filter(move |(_, pulse)| pulse.contact == contact);
        let alone = Vec::from_iter(with(Contact::Alone).map(|(replica, _)| *replica));
        (alone.len() > 1 && with(Contact::Connected).next().is_none()).then(|| {
            let message = "make steps with no connection to each other, so each may be training its own copy";
            Sign::new(Disconnected, format!("replicas {} {message}", ranges(&alone)))
        })
    }
}

/// `earlier` is what the run's starts before this one covered.
pub fn started_over(start: Reach, earlier: Reach) -> Option<Sign> {
    // A bar is drawn by the clock, so the first step that it shows differs a little from one start to the next.
    let slack = earlier.last.checked_sub(earlier.first).filter(|covered| *covered > 0)? / 20;
    let is_again = |step: u64, first: u64| step <= first + slack;
    // A resumed program may hurry its bar over the steps that it skips, but reports no values for those.
    let has_values_again =
        earlier.first_value.is_none_or(|first| start.first_value.is_some_and(|step| is_again(step, first)));
    let is_same_count = start.total.zip(earlier.total).is_none_or(|(now, before)| now == before);
    (is_again(start.first, earlier.first) && has_values_again && is_same_count).then(|| {
        let message = format!("a restart fell from step {} back to the run's first", earlier.last);
        Sign::new(StartedOver, message)
    })
}

/// Whether the ranks that are left have failed to exit for long enough that the job is done without them.
pub fn is_stuck_at_exit(probing: &Probing, policy: &Policy) -> bool {
    let patience = EXIT_PATIENCE.min(policy.patience(Hung));
    matches!(probing.standstill, Some((Standstill::AtExit, held)) if held >= patience)
}

fn deadlock_window(policy: &Policy) -> Duration {
    DEADLOCK_WINDOW.min(policy.patience(Hung) / 2)
}
