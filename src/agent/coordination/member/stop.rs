//! When a member's processes get SIGTERM and SIGKILL, and what it tells the leader as they go.

use std::time::Duration;

use super::{Action, Member, Phase, Remains};
use crate::agent::coordination::{Activity, KILL_PATIENCE, PolicyFn, Time, Up};
use crate::protocol::Cause;

/// How long what successful ranks left running has between SIGTERM and SIGKILL.
const GRACE_AFTER_SUCCESS: Duration = Duration::from_secs(1);

impl Member {
    /// Stops the processes after a failure of this cause, or after the ranks' success.
    pub(super) fn stop_for(&mut self, cause: Option<Cause>, phase: Phase, now: Time, policy: PolicyFn) {
        let is_failure = !matches!(cause, None | Some(Cause::Stopped | Cause::Reseat));
        let has_ranks = cause.is_some() || self.ends_with_rank_zero;
        self.stop(phase, now + if has_ranks { policy().grace() } else { GRACE_AFTER_SUCCESS }, is_failure);
    }

    /// Stops the processes. Time that the ranks have been given before is not taken away.
    pub(super) fn stop(&mut self, phase: Phase, kill_at: Time, watches_activity: bool) {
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
                self.activity = Activity::CanAct;
                self.actions.push(Action::Terminate { watches_activity });
            }
            Phase::Stuck => self.tell(Up::Stuck),
            Phase::Saving | Phase::Saved | Phase::Halting if self.killed => {}
            Phase::Saving | Phase::Saved | Phase::Halting => {
                self.phase = phase;
                self.kill_at = self.kill_at.max(kill_at);
            }
        }
    }

    /// The leader may have decided without this member's word, having taken it for dead.
    pub(super) fn kill_if_blocked(&mut self, now: Time) {
        let has_ranks =
            matches!(self.phase, Phase::Saving | Phase::Halting) && self.remains == Remains::Ranks;
        if has_ranks && !self.killed && self.activity != Activity::CanAct {
            (self.kill_at, self.killed) = (now, true);
            self.actions.push(Action::KillBlocked);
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
            return self.tell(Up::Halted);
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
