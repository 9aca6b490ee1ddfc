//! What to do about a failure: some or all new pods after a back-off, or the end of the run.

use super::blame::Blame;
use crate::lifecycle::{Reason, Remedy, Seconds, Spent};
use crate::protocol::{Charge, Policy};

const MAX_BACK_OFF_SECONDS: Seconds = 300;

/// A restart that the budget allows.
pub struct Restart {
    pub remedy: Remedy,
    /// With the restart paid for.
    pub spent: Spent,
    pub delay: Seconds,
}

/// `uptime` is how long the ranks ran after their last start, if they started at all.
pub fn remedy(
    blame: &Blame,
    spent: Spent,
    uptime: Option<Seconds>,
    can_replace: bool,
    policy: &Policy,
) -> Option<Restart> {
    let before = spent.after(uptime, policy);
    let mut spent = Spent { counters: before.counters.spend(blame.charge, policy)?, ..before };
    // Pods that stay keep their files, which may be what fails the next start.
    let is_last_chance =
        before.counters.is_charged(blame.charge) && spent.counters.restarts_left(policy) == 0;
    let remedy = if can_replace && !is_last_chance { Remedy::ReplacePod } else { Remedy::NewPods };
    // A gang that never started backs off even if the restart is free: whatever removed its pods, such as a
    // policy controller, is likely to do so again.
    let mut delay = 0;
    if blame.charge != Charge::Free || uptime.is_none() {
        // Gangs that each hold part of a full cluster must not come back at the same moment.
        let failures =
            spent.consecutive_failures.max(if blame.reason == Reason::Unschedulable { 4 } else { 0 });
        delay = if failures == 0 { 0 } else { 2i64.saturating_pow(failures).min(MAX_BACK_OFF_SECONDS) };
        spent.consecutive_failures = failures.saturating_add(1);
    }
    Some(Restart { remedy, spent, delay })
}
