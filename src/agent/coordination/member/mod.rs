//! A member's half of the protocol: obey the leader, and stop by itself when it must.
//!
//! Its state is that of three small machines: [`Ranks`], [`Link`] and [`Fate`]. This file has all their transitions.

mod describe;
mod history;
mod io;
mod stop;

use std::time::Duration;

use self::history::History;
pub use self::io::{Action, Input, Remains};
use self::stop::{Stage, Stop};
use super::lease::Holding;
use super::{KILL_PATIENCE, Peer, Time, ToLeader, ToMember, failure_of, note_early_kill};
use crate::protocol::{
    Awaited, Cause, Failure, MemberId, Orders, Outcome, Policy, Replacements, Report, RestartWait,
};

/// How long a member holds its devices for a replacement of which it hears nothing.
const REPLACEMENT_PATIENCE: Duration = Duration::from_secs(120);
/// How long a member with a new place lets its ranks run on, since the leader is the last to get its own.
const DISBAND_PATIENCE: Duration = Duration::from_secs(5);
/// How long what successful ranks left running has between SIGTERM and SIGKILL.
const GRACE_AFTER_SUCCESS: Duration = Duration::from_secs(1);

/// The replica's processes.
#[derive(Clone, Copy)]
enum Ranks {
    None,
    /// They are being prepared for, run, or have exited by themselves.
    Working(Exits),
    Stopping(Stop),
    /// A process has outlived SIGKILL.
    Stuck,
}

/// How the processes of the present start have ended so far.
#[derive(Clone, Copy)]
enum Exits {
    Pending,
    OneFailed,
    AllZero,
}

/// The session with a leader.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    /// There has been none. A replacement has until this time to begin one.
    Searching(Option<Time>),
    /// That time has passed. The search goes on, and the operator is told.
    Unreachable,
    Connected,
    /// The session has no connection just now, or has ended.
    Disconnected,
}

/// What is to become of the pod.
#[derive(PartialEq)]
enum Fate {
    Stays,
    /// It has a place in a gang of another size. At this time it asks the leader to stop the present one.
    Moves(Option<Time>),
    /// It exits once its processes are gone.
    Exits(ExitReason),
}

#[derive(PartialEq)]
enum ExitReason {
    Succeeded,
    /// With `alone`, the other pods wait for this one's replacement.
    Failed {
        failure: Failure,
        alone: bool,
    },
}

/// A wait for the gang to be whole again.
struct Pause {
    failure: Failure,
    give_up_at: Option<Time>,
}

pub struct Member {
    own: MemberId,
    /// Each step brings their policy up to date.
    orders: Orders,
    description: Option<Result<Peer, Failure>>,
    ranks: Ranks,
    link: Link,
    fate: Fate,
    pause: Option<Pause>,
    /// When the last stop's grace period ends, or ended.
    kill_at: Time,
    leader: MemberId,
    /// Whether that leader has yet to hear that this member is ready.
    is_new: bool,
    lease: Holding,
    history: History,
    /// The gang's counters and other news, which it only passes on. No transition depends on them.
    for_operator: Report,
    actions: Vec<Action>,
}

impl Member {
    pub fn new(replica: u32, orders: &Orders) -> Self {
        let Replacements { resize_count, paid, ref unconfirmed, .. } = orders.replacements;
        Self {
            own: orders.replacements.member(replica),
            orders: orders.clone(),
            description: None,
            ranks: Ranks::None,
            link: Link::Searching(None),
            fate: Fate::Stays,
            pause: None,
            kill_at: Time::ZERO,
            leader: MemberId::default(),
            is_new: false,
            lease: Holding::default(),
            history: History { earlier_pods_ended: !unconfirmed.contains(&replica), ..History::default() },
            for_operator: Report { counters: orders.counters, paid, resize_count, ..Report::default() },
            actions: Vec::new(),
        }
    }

    /// Takes in one input, and returns what to do, in order.
    pub fn step(&mut self, input: Input, now: Time, policy: Policy) -> Vec<Action> {
        self.orders.policy = policy;
        self.check_lease(now);
        self.take(input, now);
        self.check_lease(now);
        self.advance_stop(now);
        self.advance_move(now);
        self.give_up_if_due(now);
        if matches!(self.link, Link::Searching(Some(until)) if now >= until) {
            self.link = Link::Unreachable;
        }
        let is_let_go = self.link != Link::Connected || now >= self.kill_at + KILL_PATIENCE;
        match (&self.fate, self.ranks) {
            (Fate::Stays, Ranks::None) if self.is_new => self.introduce(now),
            (Fate::Exits(reason), Ranks::None) if is_let_go => {
                self.actions.push(Action::Exit(reason.exit_code()))
            }
            (Fate::Exits(reason), Ranks::Stuck) => self.actions.push(Action::Exit(reason.exit_code())),
            _ => {}
        }
        std::mem::take(&mut self.actions)
    }

    fn take(&mut self, input: Input, now: Time) {
        match input {
            Input::Described(description) => {
                self.description = Some(description);
                if matches!(self.link, Link::Searching(_)) && self.own.incarnation > 0 {
                    let patience = Duration::from_secs(self.orders.policy.lost_seconds().into());
                    self.link = Link::Searching(Some(now + patience));
                }
            }
            Input::Joined(leader) => self.join(leader, now),
            Input::Connected(true) => self.link = Link::Connected,
            Input::Connected(false) => self.link = Link::Disconnected,
            Input::Told(told) => self.obey(told, now),
            Input::Stop | Input::Reassigned if self.exits() => {}
            Input::Stop => {
                // The leader hears of this before any rank is signalled, so it cannot take their exits for success.
                let failure = failure_of(self.own, Cause::Stopped, now);
                self.tell(ToLeader::Failed(failure.clone()));
                self.leave(ExitReason::Failed { failure, alone: true }, now);
            }
            Input::Reassigned => {
                let waits = self.own.replica > 0 && matches!(self.ranks, Ranks::Working(_));
                self.fate = Fate::Moves(Some(if waits { now + DISBAND_PATIENCE } else { now }));
            }
            Input::Wait if self.give_up_at().is_some() => self.wait_from(now),
            Input::Local(news) => self.pass_on(news),
            Input::Remaining(remains) => match (&mut self.ranks, remains) {
                (Ranks::Stopping(_) | Ranks::Stuck, Remains::Nothing) => {
                    self.ranks = Ranks::None;
                    self.tell(ToLeader::Halted);
                }
                (Ranks::Stopping(stop), _) => stop.remains = remains,
                _ => {}
            },
            Input::Wait | Input::Tick => {}
        }
    }

    fn join(&mut self, leader: MemberId, now: Time) {
        self.await_gang(now);
        if !matches!(self.ranks, Ranks::None) {
            self.stop_for(Cause::Lost, Stage::Halting, now);
        }
        (self.leader, self.link, self.is_new) = (leader, Link::Connected, true);
        self.lease.forget_lapse();
        if matches!(self.fate, Fate::Moves(_)) {
            self.fate = Fate::Moves(Some(now));
        }
    }

    fn obey(&mut self, told: ToMember, now: Time) {
        match (told, self.ranks) {
            (ToMember::Met(peers), _) => self.actions.push(Action::Meet(peers)),
            (ToMember::Moved(peers), _) => self.actions.push(Action::Move(peers)),
            (ToMember::Heartbeat { round, length }, _) => {
                self.lease.answer(round, length, now);
                self.tell(ToLeader::Alive(round));
            }
            (ToMember::Grant { round, length }, _) => self.lease.accept(round, length),
            (ToMember::Prepare { .. } | ToMember::Pause(_) | ToMember::Dismiss(_), _) if self.exits() => {}
            (ToMember::Prepare { .. }, Ranks::None)
                if self.orders.rendezvous.replicas > 1 && self.lease.expiry().is_none() =>
            {
                self.tell(ToLeader::Failed(failure_of(self.own, Cause::Lost, now)));
            }
            (ToMember::Prepare { restarts, false_starts }, Ranks::None) => {
                self.ranks = Ranks::Working(Exits::Pending);
                self.for_operator.restart_wait = None;
                self.history =
                    History { prepared: Some(restarts), is_survivor: true, earlier_pods_ended: true };
                self.actions.push(Action::Prepare { restarts, false_starts });
            }
            (ToMember::Start(report), Ranks::Working(_)) => {
                self.for_operator = *report;
                self.pause = None;
                self.actions.push(Action::Start);
            }
            (ToMember::Resume(how), Ranks::Working(_)) => self.actions.push(Action::Resume(how)),
            (ToMember::WarmUp, Ranks::Working(_)) => self.actions.push(Action::WarmUp),
            (ToMember::Tally, Ranks::Working(_)) => self.actions.push(Action::Tally),
            (ToMember::Inspect(round), _) => self.actions.push(Action::Inspect(round)),
            (ToMember::Probe(round), Ranks::Working(_)) => self.actions.push(Action::Probe(round)),
            (ToMember::Prepare { .. } | ToMember::Start(_) | ToMember::Tally, _) => {}
            (ToMember::Resume(_) | ToMember::WarmUp | ToMember::Probe(_) | ToMember::Sample(_), _) => {}
            (ToMember::Halt, Ranks::Working(_)) => {
                self.stop_for(Cause::Exit, Stage::Halting, now);
                self.for_operator.restart_wait = Some(RestartWait::of(self.own.replica, Awaited::Ranks));
            }
            (ToMember::Halt, _) => {
                self.release_launchers();
                self.wait_from(now);
            }
            (ToMember::Pause(failure), _) => {
                self.stop_for(failure.cause, Stage::Saving, now);
                self.pause = Some(Pause { failure, give_up_at: self.give_up_at() });
            }
            (ToMember::Dismiss(failure), _) => self.leave(ExitReason::Failed { failure, alone: true }, now),
            (ToMember::KillBlocked, ranks) => {
                if let Fate::Exits(ExitReason::Failed { failure, .. }) = &mut self.fate {
                    note_early_kill(failure);
                }
                // The leader may have decided without this member's word, having taken it for dead.
                if matches!(ranks, Ranks::Stopping(stop) if stop.is_blocked()) {
                    self.kill(Action::KillBlocked, now);
                }
            }
            (ToMember::Waiting(wait), _) => self.for_operator.restart_wait = wait,
            (ToMember::Silent(members), _) => self.for_operator.silent = members,
            (ToMember::End(report), _) => {
                let reason = match report.outcome {
                    Outcome::Succeeded => ExitReason::Succeeded,
                    _ => ExitReason::Failed {
                        failure: report.ending.clone().unwrap_or_default(),
                        alone: false,
                    },
                };
                self.for_operator = *report;
                self.leave(reason, now);
            }
            (ToMember::Bye { all_halted }, ranks) => {
                self.link = Link::Disconnected;
                self.lease.forget_lapse();
                self.release_launchers();
                self.await_gang(now);
                if all_halted && matches!(ranks, Ranks::None) {
                    self.lease = Holding::default();
                }
            }
        }
    }

    /// Tells the leader news of the processes. Most is dropped during a stop, since the stop itself causes exits.
    fn pass_on(&mut self, news: ToLeader) {
        match (&mut self.ranks, &news) {
            (_, ToLeader::Inspected(..) | ToLeader::Trained(_)) => {}
            (Ranks::Stopping(stop), ToLeader::Stopping(activity)) => stop.activity = *activity,
            (Ranks::None | Ranks::Stopping(_) | Ranks::Stuck, _) | (_, ToLeader::Stopping(_)) => return,
            (Ranks::Working(exits), ToLeader::Failed(_)) => *exits = Exits::OneFailed,
            (Ranks::Working(exits @ Exits::Pending), ToLeader::Finished { .. }) => *exits = Exits::AllZero,
            (Ranks::Working(_), _) => {}
        }
        self.tell(news);
    }

    /// Offers itself to a new leader, once it is set up.
    fn introduce(&mut self, now: Time) {
        match self.description.clone() {
            None => return,
            Some(Err(failure)) => self.tell(ToLeader::Failed(failure)),
            Some(Ok(peer)) => self.tell(ToLeader::Ready(self.arrival(peer, now).into())),
        }
        self.is_new = false;
        self.lease.give_back();
    }

    /// Stops the processes, which get the pod's whole grace period.
    fn stop_for(&mut self, cause: Cause, stage: Stage, now: Time) {
        let is_failure = !matches!(cause, Cause::Stopped | Cause::Reassigned);
        self.stop(stage, now + self.orders.policy.grace(), is_failure);
    }

    /// Begins a stop, or changes its stage. The grace period counts from the ranks' one SIGTERM, as the operator assumes.
    fn stop(&mut self, stage: Stage, kill_at: Time, is_failure: bool) {
        match &mut self.ranks {
            Ranks::None => {
                self.kill_at = kill_at;
                self.tell(ToLeader::Halted);
            }
            Ranks::Working(_) => {
                (self.ranks, self.kill_at) = (Ranks::Stopping(Stop::new(stage)), kill_at);
                self.actions.push(Action::Terminate { is_failure });
            }
            Ranks::Stopping(stop) if stop.has_killed => {}
            Ranks::Stopping(stop) => stop.stage = stage,
            Ranks::Stuck => self.tell(ToLeader::Stuck),
        }
    }

    /// Lets the launchers be stopped too, once no rank of any replica needs them.
    fn release_launchers(&mut self) {
        if let Ranks::Stopping(stop) = &mut self.ranks
            && stop.is_saving()
        {
            stop.stage = Stage::Halting;
        }
    }

    /// Ends the grace period of a stop that is under way.
    fn kill(&mut self, action: Action, now: Time) {
        if let Ranks::Stopping(Stop { has_killed: has_killed @ false, .. }) = &mut self.ranks {
            (*has_killed, self.kill_at) = (true, self.kill_at.min(now));
            self.actions.push(action);
        }
    }

    fn advance_stop(&mut self, now: Time) {
        // A leader that has given its verdict may exit before its `Bye` is out.
        let exits_alone = matches!(self.fate, Fate::Exits(ExitReason::Failed { alone: true, .. }));
        if self.exits() && !exits_alone && self.link != Link::Connected {
            self.release_launchers();
        }
        if now >= self.kill_at {
            self.kill(Action::Kill, now);
        }
        match &mut self.ranks {
            Ranks::Stopping(_) if now >= self.kill_at + KILL_PATIENCE => {
                self.ranks = Ranks::Stuck;
                self.tell(ToLeader::Stuck);
            }
            Ranks::Stopping(stop) => self.actions.extend(stop.advance()),
            _ => {}
        }
    }

    /// Kills the ranks if their lease has expired.
    fn check_lease(&mut self, now: Time) {
        if self.lapse_time().is_none_or(|time| now < time) {
            return;
        }
        self.lease.lapse();
        if matches!(self.ranks, Ranks::Working(_)) {
            self.tell(ToLeader::Failed(failure_of(self.own, Cause::Lost, now)));
        }
        let can_wait = self.fate != Fate::Stays || (self.orders.replaceable && self.orders.policy.in_place);
        if can_wait {
            self.await_gang(now);
        } else {
            // If the leader is alive, it will say who is really lost.
            self.exit_with(ExitReason::Failed {
                failure: failure_of(self.leader, Cause::Lost, now),
                alone: false,
            });
        }
        if !(can_wait && matches!(self.ranks, Ranks::None)) {
            self.stop(Stage::Halting, now, false);
            // At once, since the input that is being taken in may offer the ranks a grace period.
            self.kill(Action::Kill, now);
        }
    }

    /// Sets a limit to the wait for a leader. A gang that has never run has its start timeout instead.
    fn await_gang(&mut self, now: Time) {
        if self.history.prepared.is_some() && !self.exits() {
            let lost = Pause { failure: failure_of(self.leader, Cause::Lost, now), give_up_at: None };
            self.pause.get_or_insert(lost).give_up_at.get_or_insert(now + REPLACEMENT_PATIENCE);
        }
    }

    /// Counts the time limit of a pause from now.
    fn wait_from(&mut self, now: Time) {
        if let Some(pause) = &mut self.pause {
            pause.give_up_at = Some(now + REPLACEMENT_PATIENCE);
        }
    }

    /// Ends the attempt if the gang has not become whole again, or if a process is stuck and there is no leader.
    fn give_up_if_due(&mut self, now: Time) {
        let is_due = match self.ranks {
            Ranks::None => self.give_up_at().is_some_and(|time| now >= time),
            Ranks::Stuck => self.lease.expiry().is_none(),
            Ranks::Working(_) | Ranks::Stopping(_) => false,
        };
        if is_due && let Some(Pause { failure, .. }) = self.pause.take() {
            self.exit_with(ExitReason::Failed { failure, alone: false });
            self.link = Link::Disconnected;
        }
    }

    /// Has the ranks stop together with the others', and takes the new place once the leader has let go.
    fn advance_move(&mut self, now: Time) {
        let Fate::Moves(disband_at) = &mut self.fate else { return };
        let is_due = disband_at.take_if(|time| now >= *time).is_some();
        match (&self.description, self.link, self.ranks) {
            (Some(Err(failure)), ..) => {
                self.leave(ExitReason::Failed { failure: failure.clone(), alone: true }, now)
            }
            (_, Link::Connected, _) if is_due => self.tell(ToLeader::Disband),
            // A leader that has not answered for a whole lease will not disband its gang.
            (_, Link::Connected, _) if !self.lease.has_lapsed() => {}
            (.., Ranks::Working(_)) => self.stop_for(Cause::Lost, Stage::Halting, now),
            (.., Ranks::None) => self.actions.push(Action::Reassign(self.past(now).into())),
            (.., Ranks::Stopping(_) | Ranks::Stuck) => {}
        }
    }

    /// Stops the ranks together with the others', and then exits.
    fn leave(&mut self, reason: ExitReason, now: Time) {
        // A pod that a resize leaves out waits for its leader no longer than the resize gave the ranks.
        let is_resizing = self.pause.as_ref().is_some_and(|pause| pause.failure.cause == Cause::Reassigned);
        match &reason {
            _ if self.exits() || is_resizing => self.stop(Stage::Saving, self.kill_at, false),
            ExitReason::Failed { failure, .. } => self.stop_for(failure.cause, Stage::Saving, now),
            ExitReason::Succeeded if self.orders.work.ends_with_rank_zero => {
                self.stop_for(Cause::Stopped, Stage::Saving, now);
            }
            ExitReason::Succeeded => self.stop(Stage::Saving, now + GRACE_AFTER_SUCCESS, false),
        }
        self.exit_with(reason);
    }

    fn exit_with(&mut self, reason: ExitReason) {
        (self.fate, self.pause) = (Fate::Exits(reason), None);
    }

    fn tell(&mut self, news: ToLeader) {
        self.actions.push(Action::Tell(news));
    }
}
