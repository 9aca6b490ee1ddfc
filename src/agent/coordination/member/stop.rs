//! How far a stop of a replica's processes has come.

use super::{Action, Remains};
use crate::agent::coordination::{Activity, ToLeader};

#[derive(Clone, Copy)]
pub struct Stop {
    pub stage: Stage,
    /// Whether SIGKILL has followed SIGTERM.
    pub has_killed: bool,
    pub remains: Remains,
    pub activity: Activity,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The ranks stop together with the other replicas', so the launchers stay.
    Saving,
    /// The leader has heard that only launchers are left.
    Saved,
    /// The launchers go as soon as the ranks have.
    Halting,
    StoppingLaunchers,
}

impl Stop {
    pub fn new(stage: Stage) -> Self {
        Self { stage, has_killed: false, remains: Remains::Ranks, activity: Activity::CanAct }
    }

    pub fn is_saving(&self) -> bool {
        matches!(self.stage, Stage::Saving | Stage::Saved)
    }

    /// Whether ranks remain that do nothing with their grace period.
    pub fn is_blocked(&self) -> bool {
        self.remains == Remains::Ranks && self.activity != Activity::CanAct
    }

    /// Goes on to the next stage once only launchers remain.
    pub fn advance(&mut self) -> Option<Action> {
        match (self.stage, self.remains) {
            (Stage::Saving, Remains::Launchers) => {
                self.stage = Stage::Saved;
                Some(Action::Tell(ToLeader::Saved))
            }
            (Stage::Halting, Remains::Launchers) if !self.has_killed => {
                self.stage = Stage::StoppingLaunchers;
                Some(Action::StopLaunchers)
            }
            _ => None,
        }
    }
}
