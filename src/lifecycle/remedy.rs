//! What to do about a failure: some or all new pods after a back-off, or the end of the run.

use super::blame::Blame;
use super::reason::Remedy;
use super::{Inputs, Reason, Seconds, seconds};
use crate::api::TrainingJobStatus;
use crate::digest::digest;
use crate::protocol::{Charge, Counters, Policy};

const MAX_BACK_OFF_SECONDS: Seconds = 300;

/// What a run's failures have cost so far.
#[derive(Clone, Copy, Default)]
pub struct History {
    pub counters: Counters,
    /// How many attempts in a row have ended early.
    pub setbacks: u32,
}

/// A restart that the budget allows.
pub struct Restart {
    pub remedy: Remedy,
    /// With the restart paid for.
    pub history: History,
    pub delay: Seconds,
}

impl History {
    /// With what the ranks have earned by running for this long.
    pub fn after(self, uptime: Option<Seconds>, policy: &Policy) -> Self {
        let uptime = uptime.map_or(0, |uptime| uptime.clamp(0, u32::MAX.into()) as u32);
        let setbacks = if uptime >= Counters::STEADY_SECONDS { 0 } else { self.setbacks };
        Self { counters: self.counters.after(uptime, policy), setbacks }
    }
}

/// `uptime` is how long the ranks ran after their last start, if they started at all.
pub fn remedy(
    blame: &Blame,
    history: History,
    uptime: Option<Seconds>,
    can_replace: bool,
    policy: &Policy,
) -> Option<Restart> {
    let History { counters: before, setbacks } = history.after(uptime, policy);
    let counters = before.spend(blame.charge, policy)?;
    // Pods that stay keep their files, which may be what fails the next start.
    let is_last_chance = before.is_charged(blame.charge) && counters.restarts_left(policy) == 0;
    let remedy = if can_replace && !is_last_chance { Remedy::ReplacePod } else { Remedy::NewPods };
    // A gang that never started backs off even if the restart is free: whatever removed its pods, such as a
    // policy controller, is likely to do so again.
    if blame.charge == Charge::Free && uptime.is_some() {
        return Some(Restart { remedy, history: History { counters, setbacks }, delay: 0 });
    }
    // Gangs that each hold part of a full cluster must not come back at the same moment.
    let setbacks = if blame.reason == Reason::Unschedulable { setbacks.max(4) } else { setbacks };
    let delay = if setbacks == 0 { 0 } else { 2i64.saturating_pow(setbacks).min(MAX_BACK_OFF_SECONDS) };
    Some(Restart { remedy, history: History { counters, setbacks: setbacks.saturating_add(1) }, delay })
}

/// When to ask again for an object that was refused. The longer a job has been held up, the less often it asks.
pub(super) fn retry_time(inputs: Inputs, status: &TrainingJobStatus) -> Seconds {
    let last_failure = status.failures.last().and_then(|failure| seconds(&failure.time));
    let since = seconds(&status.progress.active_time).max(last_failure).unwrap_or(inputs.job.creation_time);
    inputs.now + jittered(inputs, status, ((inputs.now - since) / 2).clamp(4, 30))
}

/// From half of `delay` to all of it. It differs between jobs and attempts, but not between two passes.
pub(super) fn jittered(inputs: Inputs, status: &TrainingJobStatus, delay: Seconds) -> Seconds {
    let seed = digest(&format!("{}/{}/{}", inputs.job.uid, status.run, status.attempt), 4);
    delay - i64::from_str_radix(&seed, 16).unwrap_or_default() % (delay / 2 + 1)
}

/// Notes what is being done instead about the failures that the gang has yet to recover from.
pub fn change_remedy(status: &mut TrainingJobStatus, remedy: Remedy) {
    let since = status.progress.replacing_time.clone();
    let pending = [Remedy::ReplacePod, Remedy::Spare, Remedy::Shrink];
    // They are tried in that order, so a spare does not undo an earlier shrink.
    let earlier =
        Vec::from_iter(pending.into_iter().take_while(|earlier| *earlier != remedy).map(Remedy::name));
    for failure in status.failures.iter_mut().filter(|failure| since.is_some() && failure.time >= since) {
        if earlier.contains(&failure.remedy) {
            failure.remedy = remedy.name();
        }
    }
}
