//! The restart budget, which the leader and the operator spend by the same rules.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::is_default;
use crate::api::{FailureRule, RuleAction};

/// The failure policy with its defaults filled in.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Policy {
    pub in_place: bool,
    /// Whether `warmRestart` is off.
    #[serde(skip_serializing_if = "is_default")]
    pub cold_restart: bool,
    pub max_restarts: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fatal_exit_codes: Vec<i32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub free_exit_codes: Vec<i32>,
    pub hang_timeout_seconds: Option<u32>,
    pub step_timeout_seconds: Option<u32>,
    pub reset_after_seconds: Option<u32>,
    /// Absent for the default. A value here would make an upgrade patch the policy of every running pod.
    pub lost_timeout_seconds: Option<u32>,
    /// A longer lost timeout that the pod had before an edit. A pod that is cut off may still go by it.
    pub former_lost_timeout_seconds: Option<u32>,
    /// The pod's grace period: how long ranks have after the gang is told to stop.
    pub grace_seconds: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<FailureRule>,
}

/// A run's totals, over all its attempts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counters {
    /// Times that the ranks have been started. A start's `MUSTER_RESTARTS` is the value before it.
    pub starts: u32,
    /// Charged restarts.
    pub restarts: u32,
    /// Free restarts.
    pub disruptions: u32,
    /// Free restarts that the job may itself have caused, since it last ran steadily.
    pub excused: u32,
    /// Charged restarts that `resetAfterSeconds` has given back.
    #[serde(skip_serializing_if = "is_default")]
    pub forgiven: u32,
    /// The time that has counted towards `resetAfterSeconds` since the last charged failure.
    #[serde(skip_serializing_if = "is_default")]
    pub clean_seconds: u32,
}

/// Why a start failed, as far as an agent can tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// A process exited with a code other than 0.
    Exit,
    /// A process died of a signal that the agent did not send.
    Signal,
    /// The kernel killed a process for want of memory.
    OutOfMemory,
    /// The ranks were in a deadlock, or one of the two timeouts has passed.
    Hang,
    /// A rule has stopped the ranks for a concern.
    Concern,
    /// The replica's agent died, or was silent for the lost timeout.
    Lost,
    /// The replica was told to stop.
    Stopped,
    /// Pods were taking new places, for a resize or as spares.
    #[serde(rename = "Reseat")]
    Reassigned,
    /// The replica could not get ready to start; another pod might.
    Setup,
    /// The command cannot work as written: a missing program, or ranks in the wrong replicas.
    Unrunnable,
    #[default]
    #[serde(other)]
    Unknown,
}

/// What a failure costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Charge {
    /// Not the job's doing.
    Free,
    /// Free, but only a limited number of times in a row, so that no job loops for ever.
    Excused,
    /// One of `maxRestarts`.
    #[default]
    Charged,
    /// The job fails at once.
    Fatal,
}

impl Charge {
    /// The cost once a rule or a concern has given the failure an action.
    pub fn after(self, action: Option<RuleAction>) -> Self {
        match action {
            Some(RuleAction::Fail) => Self::Fatal,
            Some(RuleAction::ReplaceNode) => Self::Excused,
            Some(RuleAction::Suspend) => Self::Free,
            Some(RuleAction::Report | RuleAction::Restart) | None => self,
        }
    }
}

impl Policy {
    /// For how long a replica may be silent before its gang gives it up.
    pub fn lost_seconds(&self) -> u32 {
        self.lost_timeout_seconds.unwrap_or(30)
    }

    pub fn grace(&self) -> Duration {
        Duration::from_secs(self.grace_seconds.into())
    }

    /// Whether the user has given this exit code a meaning.
    pub fn has_rule_for_exit_code(&self, exit_code: i32) -> bool {
        self.fatal_exit_codes.contains(&exit_code) || self.free_exit_codes.contains(&exit_code)
    }

    /// The cost of a failure. A process that died of a signal has the code 128 plus its number.
    pub fn charge(&self, cause: Cause, exit_code: Option<i32>) -> Charge {
        match (cause, exit_code) {
            (Cause::Unrunnable, _) => Charge::Fatal,
            (Cause::Stopped | Cause::Reassigned, _) => Charge::Excused,
            (Cause::Hang | Cause::Concern | Cause::Lost | Cause::Setup, _) => Charge::Charged,
            (_, Some(code)) if self.fatal_exit_codes.contains(&code) => Charge::Fatal,
            // A user who lists 137 as free means a kill from outside, and not one for memory.
            (Cause::OutOfMemory, _) => Charge::Charged,
            (_, Some(code)) if self.free_exit_codes.contains(&code) => Charge::Excused,
            _ => Charge::Charged,
        }
    }
}

impl Counters {
    /// Running for this long clears the back-off and the count of excused restarts.
    pub const STEADY_SECONDS: u32 = 600;
    const MAX_EXCUSED: u32 = 10;

    /// The counters after the ranks have run for this long without a failure.
    pub fn after(mut self, seconds: u32, policy: &Policy) -> Self {
        if seconds >= Self::STEADY_SECONDS {
            self.excused = 0;
        }
        if let Some(reset) = policy.reset_after_seconds {
            self.clean_seconds = self.clean_seconds.saturating_add(seconds).min(reset);
            if self.clean_seconds == reset {
                self.forgiven = self.restarts;
            }
        }
        self
    }

    /// How many more charged restarts the job may have.
    pub fn restarts_left(&self, policy: &Policy) -> u32 {
        policy.max_restarts.saturating_sub(self.restarts.saturating_sub(self.forgiven))
    }

    /// Whether a failure of this cost counts against the job.
    pub fn is_charged(&self, charge: Charge) -> bool {
        match charge {
            Charge::Free => false,
            Charge::Excused => self.excused >= Self::MAX_EXCUSED,
            Charge::Charged | Charge::Fatal => true,
        }
    }

    /// The counters after restarting at this cost, or `None` if the job may not restart.
    pub fn spend(mut self, charge: Charge, policy: &Policy) -> Option<Self> {
        if !self.is_charged(charge) {
            self.disruptions = self.disruptions.saturating_add(1);
            self.excused += u32::from(charge == Charge::Excused);
        } else if charge != Charge::Fatal && self.restarts_left(policy) > 0 {
            self.restarts = self.restarts.saturating_add(1);
            self.clean_seconds = 0;
        } else {
            return None;
        }
        Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_free_exit_code_is_charged_after_ten_in_a_row() {
        let policy = Policy { max_restarts: 2, free_exit_codes: vec![75], ..Policy::default() };
        let spend = |counters: &Counters| counters.spend(policy.charge(Cause::Exit, Some(75)), &policy);
        let last = std::iter::successors(Some(Counters::default()), spend).last().unwrap();
        assert_eq!((last.disruptions, last.restarts), (10, 2));
        assert!(last.spend(Charge::Free, &policy).is_some());
    }

    #[test]
    fn running_for_long_enough_gives_the_budget_back_and_free_restarts_do_not_interrupt_that() {
        let policy = Policy { max_restarts: 1, reset_after_seconds: Some(100), ..Policy::default() };
        let spent = Counters::default().after(99, &policy).spend(Charge::Charged, &policy).unwrap();
        assert_eq!(spent.after(99, &policy).spend(Charge::Charged, &policy), None);
        let disrupted = spent.after(60, &policy).spend(Charge::Free, &policy).unwrap();
        let again = disrupted.after(40, &policy).spend(Charge::Charged, &policy).unwrap();
        assert_eq!((again.restarts, again.restarts_left(&policy)), (2, 0));
    }

    #[test]
    fn a_fatal_exit_code_allows_no_restart() {
        let policy = Policy { max_restarts: 2, fatal_exit_codes: vec![2], ..Policy::default() };
        assert_eq!(Counters::default().spend(policy.charge(Cause::Exit, Some(2)), &policy), None);
        assert_eq!(
            Counters::default().spend(policy.charge(Cause::Exit, Some(3)), &policy).unwrap().restarts,
            1
        );
    }
}
