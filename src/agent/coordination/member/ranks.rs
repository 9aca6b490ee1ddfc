//! The processes of one replica: when they get SIGTERM and SIGKILL, and what the leader hears as they go.

use super::Action;
use crate::agent::coordination::{Activity, KILL_PATIENCE, Time, ToLeader};

/// What is still alive in a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remains {
    Ranks,
    /// Only a driver and its daemons, which the other replicas' ranks may still need.
    Launchers,
    Nothing,
}

#[derive(Default)]
pub struct Ranks {
    state: State,
    /// When the last stop's grace period ends, or ended.
    kill_at: Time,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    None,
    /// They are being prepared for, run, or have exited by themselves.
    Working(Exits),
    Stopping(Stop),
    /// A process has outlived SIGKILL.
    Stuck,
}

/// How the processes of the present start have ended so far.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Exits {
    Pending,
    OneFailed,
    AllZero,
}

#[derive(Clone, Copy)]
struct Stop {
    stage: Stage,
    signal: Signal,
    remains: Remains,
    activity: Activity,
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

/// The last that the processes were sent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Signal {
    Term,
    Kill,
}

impl Ranks {
    pub fn are_gone(&self) -> bool {
        matches!(self.state, State::None)
    }

    pub fn are_working(&self) -> bool {
        matches!(self.state, State::Working(_))
    }

    pub fn have_succeeded(&self) -> bool {
        matches!(self.state, State::Working(Exits::AllZero))
    }

    pub fn are_saving(&self) -> bool {
        matches!(self.state, State::Stopping(Stop { stage: Stage::Saving | Stage::Saved, .. }))
    }

    pub fn are_stuck(&self) -> bool {
        matches!(self.state, State::Stuck)
    }

    pub fn kill_at(&self) -> Time {
        self.kill_at
    }

    /// When [`advance`](Self::advance) next has something to do.
    pub fn deadline(&self) -> Option<Time> {
        match self.state {
            State::Stopping(Stop { signal: Signal::Term, .. }) => Some(self.kill_at),
            State::Stopping(Stop { signal: Signal::Kill, .. }) => Some(self.kill_at + KILL_PATIENCE),
            State::None | State::Working(_) | State::Stuck => None,
        }
    }

    pub fn begin(&mut self) {
        self.state = State::Working(Exits::Pending);
    }

    /// Takes in news of the processes, and says whether the leader should hear it.
    pub fn hear(&mut self, news: &ToLeader) -> bool {
        match (&mut self.state, news) {
            (_, ToLeader::Inspected(..) | ToLeader::Trained(_)) => {}
            (State::Stopping(stop), ToLeader::Stopping(activity)) => stop.activity = *activity,
            (_, ToLeader::Stopping(_)) => return false,
            (State::Working(exits), ToLeader::Failed(_)) => *exits = Exits::OneFailed,
            (State::Working(exits @ Exits::Pending), ToLeader::Finished { .. }) => *exits = Exits::AllZero,
            (State::Working(_), _) => {}
            // Other news is dropped during a stop, since the stop itself causes exits.
            _ => return false,
        }
        true
    }

    /// Begins a stop, or changes its stage. Time that the ranks have been given before is not taken away.
    pub fn stop(&mut self, stage: Stage, kill_at: Time, watches_activity: bool) -> Option<Action> {
        match &mut self.state {
            State::None => {
                self.kill_at = kill_at;
                Some(Action::Tell(ToLeader::Halted))
            }
            State::Working(_) => {
                let (signal, remains, activity) = (Signal::Term, Remains::Ranks, Activity::CanAct);
                *self = Self { state: State::Stopping(Stop { stage, signal, remains, activity }), kill_at };
                Some(Action::Terminate { watches_activity })
            }
            State::Stopping(Stop { signal: Signal::Kill, .. }) => None,
            State::Stopping(stop) => {
                stop.stage = stage;
                self.kill_at = self.kill_at.max(kill_at);
                None
            }
            State::Stuck => Some(Action::Tell(ToLeader::Stuck)),
        }
    }

    /// No rank of any replica needs this one's launchers any more.
    pub fn release_launchers(&mut self) {
        if let State::Stopping(Stop { stage: stage @ (Stage::Saving | Stage::Saved), .. }) = &mut self.state {
            *stage = Stage::Halting;
        }
    }

    /// Ends the grace period of a stop that is under way.
    pub fn kill(&mut self, now: Time) -> Option<Action> {
        let State::Stopping(stop @ Stop { signal: Signal::Term, .. }) = &mut self.state else { return None };
        (stop.signal, self.kill_at) = (Signal::Kill, self.kill_at.min(now));
        Some(Action::Kill)
    }

    /// The leader may have decided without this member's word, having taken it for dead.
    pub fn kill_if_blocked(&mut self, now: Time) -> Option<Action> {
        match self.state {
            State::Stopping(Stop {
                remains: Remains::Ranks,
                activity: Activity::Still | Activity::Blocked,
                ..
            }) => self.kill(now).and(Some(Action::KillBlocked)),
            _ => None,
        }
    }

    pub fn note_remains(&mut self, remains: Remains) -> Option<Action> {
        match (&mut self.state, remains) {
            (State::Stopping(_) | State::Stuck, Remains::Nothing) => {
                self.state = State::None;
                return Some(Action::Tell(ToLeader::Halted));
            }
            (State::Stopping(stop), _) => stop.remains = remains,
            _ => {}
        }
        None
    }

    /// Takes the next step of a stop, if one is due. Call it until none is.
    pub fn advance(&mut self, now: Time) -> Option<Action> {
        let State::Stopping(stop) = &mut self.state else { return None };
        match (stop.signal, stop.stage, stop.remains) {
            (Signal::Term, ..) if now >= self.kill_at => self.kill(now),
            _ if now >= self.kill_at + KILL_PATIENCE => {
                self.state = State::Stuck;
                Some(Action::Tell(ToLeader::Stuck))
            }
            (_, Stage::Saving, Remains::Launchers) => {
                stop.stage = Stage::Saved;
                Some(Action::Tell(ToLeader::Saved))
            }
            (Signal::Term, Stage::Halting, Remains::Launchers) => {
                stop.stage = Stage::StoppingLaunchers;
                Some(Action::StopLaunchers)
            }
            _ => None,
        }
    }
}
