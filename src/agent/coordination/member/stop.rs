//! When a member's processes get SIGTERM and SIGKILL, and what it tells the leader as they go.

use std::time::Duration;

use super::{Action, Member, Phase, Remains};
use crate::agent::coordination::{GRACE_AFTER_FAILURE, KILL_PATIENCE, Time, Up};
use crate::protocol::{Cause, Policy};

/// How long what successful ranks left running has between SIGTERM and SIGKILL.
const GRACE_AFTER_SUCCESS: Duration = Duration::from_secs(1);
/// How long ranks have whose peer is lost, and who therefore cannot save together.
pub(super) const GRACE_AFTER_LOSS: Duration = Duration::from_secs(5);
/// How long the ranks of a hung gang have, from the last sign that any of them is saving.
pub(super) const GRACE_AFTER_HANG: Duration = Duration::from_secs(5);

impl Member {
    /// Stops the processes. Time that the ranks have been given before is not taken away.
    pub(super) fn stop(&mut self, phase: Phase, kill_at: Time) {
        match self.phase {
            Phase::Idle => {
                self.kill_at = kill_at;
                self.tell(Up::Halted);
            }
            Phase::Working => {
                self.phase = phase;
                self.remains = Remains::Ranks;
                self.kill_at = kill_at;
                self.stopped_launchers = false;
                self.actions.push(Action::Terminate);
            }
            Phase::Stuck => self.tell(Up::Stuck),
            Phase::Saving | Phase::Saved | Phase::Halting if self.killed => {}
            Phase::Saving | Phase::Saved | Phase::Halting => {
                self.phase = phase;
                self.kill_at = self.kill_at.max(kill_at);
            }
        }
    }

    pub(super) fn release_launchers(&mut self) {
        if matches!(self.phase, Phase::Saving | Phase::Saved) {
            self.phase = Phase::Halting;
        }
    }

    pub(super) fn wind_down(&mut self, now: Time) {
        if matches!(self.phase, Phase::Idle | Phase::Working) {
            return;
        }
        // A leader that has given its verdict may exit before its `Bye` is out.
        if self.will_exit() && !self.report.alone && !self.connected {
            self.release_launchers();
        }
        if self.remains == Remains::Nothing {
            self.phase = Phase::Idle;
            self.killed = false;
            self.kill_hung_at = None;
            return self.tell(Up::Halted);
        }
        if self.kill_hung_at.take_if(|time| now >= *time).is_some() {
            self.kill_at = self.kill_at.min(now);
        }
        if !self.killed && now >= self.kill_at {
            self.killed = true;
            self.actions.push(Action::Kill);
        }
        match (self.phase, self.remains) {
            (Phase::Stuck, _) => {}
            _ if now >= self.kill_at + KILL_PATIENCE => {
                self.phase = Phase::Stuck;
                self.tell(Up::Stuck);
            }
            (Phase::Saving, Remains::Launchers) => {
                self.phase = Phase::Saved;
                self.tell(Up::Saved);
            }
            (Phase::Halting, Remains::Launchers) if !self.killed && !self.stopped_launchers => {
                self.stopped_launchers = true;
                self.actions.push(Action::StopLaunchers);
            }
            _ => {}
        }
    }
}

/// How long ranks have between SIGTERM and SIGKILL after a failure of this cause, or after their success.
pub(super) fn grace(cause: Option<Cause>, policy: &Policy) -> Duration {
    let whole = Duration::from_secs(policy.grace_seconds.into());
    match cause {
        None => GRACE_AFTER_SUCCESS,
        Some(Cause::Stopped | Cause::Reseat) => whole,
        Some(Cause::Lost) => whole.min(GRACE_AFTER_LOSS),
        Some(_) => whole.min(GRACE_AFTER_FAILURE),
    }
}
