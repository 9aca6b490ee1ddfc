//! A member's half of the protocol: obey the leader, and stop by itself when it must.

mod stop;

use std::time::Duration;

use super::lease::Holding;
use super::{
    Activity, Arrival, Down, FINISHED_PATIENCE, KILL_PATIENCE, Past, Peer, PolicyFn, Time, Up, failure_of,
    note_early_kill,
};
use crate::protocol::{Awaited, Cause, Failure, MemberId, Orders, Outcome, Report, RestartWait};

/// How long a member holds its devices for a replacement of which it hears nothing.
const REPLACEMENT_PATIENCE: Duration = Duration::from_secs(120);
/// How long a member with a new place lets its ranks run on, since the leader is the last to get its own.
const DISBAND_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub enum Input {
    /// What this replica's peers need to know of it, or why it cannot take part.
    Described(Result<Peer, Failure>),
    /// A session with this leader has begun. Any earlier leader has been given up for good.
    Joined(MemberId),
    /// Whether the session has a connection.
    Connected(bool),
    Told(Down),
    /// The agent was told to stop.
    Stop,
    /// The operator says that a replacement is on its way.
    Wait,
    /// The pod has been given a place in a gang of another size. It follows `Described`.
    Reassigned,
    /// News from this replica, for the leader.
    Local(Up),
    /// Follows an [`Action::Terminate`], and each change thereafter.
    Remaining(Remains),
    /// The [`Member::deadline`] may have passed.
    Tick,
}

/// What is still alive in a replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Remains {
    Ranks,
    /// Only a driver and its daemons, which the other replicas' ranks may still need.
    Launchers,
    #[default]
    Nothing,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Tell(Up),
    Meet(Vec<Peer>),
    Move(Vec<(u32, Peer)>),
    Prepare {
        restarts: u32,
    },
    Start,
    Tally,
    Inspect(u64),
    /// Send SIGTERM to each rank.
    Terminate {
        /// Whether to note first where the ranks are, and to say [`Up::Stopping`] until they have gone.
        watches_activity: bool,
    },
    /// Follows [`Remains::Launchers`], once no rank in any replica needs them.
    StopLaunchers,
    /// Send SIGKILL to everything.
    Kill,
    /// The same before the grace period is over, which the log must explain.
    KillBlocked,
    Exit(u8),
    /// Leave this gang for good, and take the new place.
    Reseat(Box<Past>),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// It has no process.
    #[default]
    Idle,
    Working,
    /// The ranks are stopping together with the other replicas', so the launchers stay.
    Saving,
    Saved,
    Halting,
    Stuck,
}

/// How the processes of the present start have ended so far.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Exits {
    #[default]
    Pending,
    OneFailed,
    AllZero,
}

#[derive(Default)]
pub struct Member {
    own: MemberId,
    replaceable: bool,
    needs_lease: bool,
    ends_with_rank_zero: bool,
    earlier_pods_ended: bool,
    /// See [`Past::is_survivor`].
    is_survivor: bool,
    /// Whether it comes from a gang of another size, whose ranks may run until their leases end.
    has_moved: bool,
    /// Whether it has a place in the next gang, which it has yet to take.
    is_reassigned: bool,
    /// When to ask the leader to stop this gang for the next.
    disband_at: Option<Time>,
    description: Option<Result<Peer, Failure>>,
    leader: MemberId,
    connected: bool,
    /// When a replacement that has reached no leader will say so.
    join_by: Option<Time>,
    /// Whether the leader has yet to hear that this member is ready.
    is_new: bool,
    lease: Holding,
    /// Whether the last lease has expired.
    has_lapsed: bool,
    report: Report,
    /// The last start that it prepared for.
    prepared: Option<u32>,
    phase: Phase,
    exits: Exits,
    /// When to give up waiting for the gang to be whole again.
    give_up_at: Option<Time>,
    remains: Remains,
    kill_at: Time,
    activity: Activity,
    killed: bool,
    stopped_launchers: bool,
    actions: Vec<Action>,
}

impl Member {
    pub fn new(replica: u32, orders: &Orders) -> Self {
        let replacements = &orders.replacements;
        Self {
            own: replacements.member(replica),
            replaceable: orders.replaceable,
            needs_lease: orders.rendezvous.replicas > 1,
            ends_with_rank_zero: orders.work.ends_with_rank_zero,
            earlier_pods_ended: !replacements.unconfirmed.contains(&replica),
            report: Report {
                counters: orders.counters,
                paid: replacements.paid,
                seating: replacements.seating,
                ..Report::default()
            },
            ..Self::default()
        }
    }

    /// The member of a pod that has been given this place since it was made.
    pub fn reseated(replica: u32, orders: &Orders, past: Past, now: Time) -> Self {
        let mut member = Self::new(replica, orders);
        let Report { paid, seating, .. } = member.report;
        member.has_moved = past.report.is_some();
        if let Some(Report { counters, recovered, paid: known, .. }) = past.report {
            member.report =
                Report { counters, recovered, paid: paid.max(known), seating, ..Report::default() };
        }
        member.prepared = past.prepared;
        member.is_survivor = past.is_survivor;
        member.lease.vacant_time = now + past.old_leases;
        // A gang that has never run has its start timeout instead.
        if member.prepared.is_some() || !member.is_survivor {
            member.report.pause = Some(failure_of(member.own, Cause::Reseat, now));
            member.give_up_at = Some(now + REPLACEMENT_PATIENCE + orders.policy.grace());
        }
        member
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    pub fn is_described(&self) -> bool {
        self.description.is_some()
    }

    /// Whether its ranks are saving together with the others'. Leaving its leader now would end everyone's lease.
    pub fn is_saving(&self) -> bool {
        matches!(self.phase, Phase::Saving | Phase::Saved)
    }

    /// When an [`Input::Tick`] is next due.
    pub fn deadline(&self) -> Option<Time> {
        let of_phase = match self.phase {
            Phase::Idle if !self.will_exit() => self.give_up_at,
            Phase::Working | Phase::Stuck => None,
            Phase::Saving | Phase::Saved | Phase::Halting if !self.killed => Some(self.kill_at),
            _ => Some(self.kill_at + KILL_PATIENCE),
        };
        [of_phase, self.lapse_time(), self.disband_at, self.join_by].into_iter().flatten().min()
    }

    /// From when no process may be alive here, unless a later step says otherwise.
    pub fn fence_time(&self) -> Option<Time> {
        match self.phase {
            Phase::Idle => None,
            Phase::Working => self.lease.expiry,
            _ => Some(self.lease.expiry.map_or(self.kill_at, |expiry| expiry.min(self.kill_at))),
        }
    }

    /// When to stop waiting for the lease to be renewed.
    fn lapse_time(&self) -> Option<Time> {
        let has_finished = self.phase == Phase::Working && self.exits == Exits::AllZero;
        Some(self.lease.expiry? + if has_finished { FINISHED_PATIENCE } else { Duration::ZERO })
    }

    /// Takes in one input, and returns what to do, in order.
    pub fn step(&mut self, input: Input, now: Time, policy: PolicyFn) -> Vec<Action> {
        self.check_lease(now, policy);
        match input {
            Input::Described(description) => {
                self.description = Some(description);
                if self.own.incarnation > 0 && !self.connected {
                    self.join_by = Some(now + Duration::from_secs(policy().lost_seconds().into()));
                }
            }
            Input::Joined(leader) => self.join(leader, now, policy),
            Input::Connected(connected) => self.connected = connected,
            Input::Told(told) => self.obey(told, now, policy),
            Input::Stop if !self.will_exit() => {
                // The leader hears of this before any rank is signalled, so it cannot take their exits for success.
                let failure = failure_of(self.own, Cause::Stopped, now);
                self.tell(Up::Failed(failure.clone()));
                self.leave(self.failed(failure, true), now, policy);
            }
            Input::Wait if self.give_up_at.is_some() => self.give_up_at = Some(now + REPLACEMENT_PATIENCE),
            Input::Reassigned => {
                let waits = self.own.replica > 0 && self.phase == Phase::Working;
                self.disband_at = Some(if waits { now + DISBAND_PATIENCE } else { now });
                self.is_reassigned = true;
            }
            Input::Local(news) => self.pass_on(news),
            Input::Remaining(remains) => self.remains = remains,
            Input::Stop | Input::Wait | Input::Tick => {}
        }
        self.report.cannot_reach_leader |= self.join_by.take_if(|time| now >= *time).is_some();
        self.check_lease(now, policy);
        self.wind_down(now);
        self.move_on(now, policy);
        self.idle(now);
        // The lease also expires under a healthy leader, when another member is silent.
        if self.own != self.leader {
            self.report.silent = Vec::from_iter((self.has_lapsed && !self.connected).then_some(self.leader));
        }
        std::mem::take(&mut self.actions)
    }

    fn pass_on(&mut self, news: Up) {
        match (&news, self.phase) {
            (Up::Inspected(..) | Up::Trained(_), _) => {}
            (Up::Stopping(_), Phase::Idle | Phase::Working) => return,
            (Up::Stopping(activity), _) => self.activity = *activity,
            (Up::Failed(_), Phase::Working) => self.exits = Exits::OneFailed,
            (Up::Finished { .. }, Phase::Working) if self.exits == Exits::Pending => {
                self.exits = Exits::AllZero
            }
            (_, Phase::Working) => {}
            // Other news is dropped during a stop, since the stop itself causes exits.
            _ => return,
        }
        self.tell(news);
    }

    fn join(&mut self, leader: MemberId, now: Time, policy: PolicyFn) {
        if self.prepared.is_some() {
            self.await_gang(failure_of(self.leader, Cause::Lost, now), now);
        }
        if self.phase != Phase::Idle {
            self.stop_for(Some(Cause::Lost), Phase::Halting, now, policy);
        }
        self.leader = leader;
        self.join_by = None;
        self.report.cannot_reach_leader = false;
        self.connected = true;
        self.is_new = true;
        self.has_lapsed = false;
        self.disband_at = self.is_reassigned.then_some(now);
    }

    fn obey(&mut self, told: Down, now: Time, policy: PolicyFn) {
        match told {
            Down::Met(peers) => self.actions.push(Action::Meet(peers)),
            Down::Moved(peers) => self.actions.push(Action::Move(peers)),
            Down::Heartbeat { round, length } => {
                self.lease.answer(round, length, now);
                self.tell(Up::Alive(round));
            }
            Down::Grant { round, length } => {
                self.lease.accept(round, length);
                self.has_lapsed = false;
            }
            Down::Prepare { .. } if self.phase != Phase::Idle || self.will_exit() => {}
            Down::Prepare { .. } if self.needs_lease && self.lease.expiry.is_none() => {
                self.tell(Up::Failed(failure_of(self.own, Cause::Lost, now)));
            }
            Down::Prepare { restarts } => {
                self.phase = Phase::Working;
                self.exits = Exits::Pending;
                self.report.restart_wait = None;
                self.prepared = Some(restarts);
                self.is_survivor = true;
                self.has_moved = false;
                self.actions.push(Action::Prepare { restarts });
            }
            Down::Start(report) if self.phase == Phase::Working => {
                self.report = *report;
                self.give_up_at = None;
                self.actions.push(Action::Start);
            }
            Down::Tally if self.phase == Phase::Working => self.actions.push(Action::Tally),
            Down::Inspect(round) => self.actions.push(Action::Inspect(round)),
            Down::Start(_) | Down::Tally | Down::Sample(_) => {}
            Down::Halt if self.phase == Phase::Working => {
                self.stop_for(Some(Cause::Exit), Phase::Halting, now, policy);
                self.report.restart_wait = Some(RestartWait::of(self.own.replica, Awaited::Ranks));
            }
            Down::Halt => {
                self.release_launchers();
                self.give_up_at = self.report.pause.is_some().then_some(now + REPLACEMENT_PATIENCE);
            }
            Down::Pause(_) if self.will_exit() => {}
            Down::Pause(failure) => {
                self.stop_for(Some(failure.cause), Phase::Saving, now, policy);
                self.report.pause = Some(failure);
            }
            Down::Dismiss(_) if self.will_exit() => {}
            Down::Dismiss(failure) => self.leave(self.failed(failure, true), now, policy),
            Down::KillBlocked => {
                self.report.ending.iter_mut().for_each(note_early_kill);
                self.kill_if_blocked(now);
            }
            Down::Waiting(wait) => self.report.restart_wait = wait,
            Down::Silent(members) => self.report.silent = members,
            Down::End(report) => self.leave(*report, now, policy),
            Down::Bye { all_halted } => {
                self.connected = false;
                self.has_lapsed = false;
                self.release_launchers();
                self.await_gang(failure_of(self.leader, Cause::Lost, now), now);
                if all_halted && self.phase == Phase::Idle {
                    self.lease = Holding::default();
                }
            }
        }
    }

    /// Kills the ranks if their lease has expired.
    fn check_lease(&mut self, now: Time, policy: PolicyFn) {
        if self.lapse_time().is_none_or(|time| now < time) {
            return;
        }
        self.lease.expiry = None;
        if self.phase == Phase::Working {
            self.tell(Up::Failed(failure_of(self.own, Cause::Lost, now)));
        }
        // If the leader is alive, it will say who is really lost.
        let lost = failure_of(self.leader, Cause::Lost, now);
        if self.will_exit() || self.is_reassigned || (self.replaceable && policy().in_place) {
            self.await_gang(lost, now);
        } else {
            self.report = self.failed(lost, false);
            self.stop(Phase::Saving, now, false);
        }
        self.has_lapsed = true;
        if self.phase != Phase::Idle && !self.killed {
            self.stop(Phase::Halting, now, false);
            // At once, since the input that is being taken in may offer the ranks a grace period.
            self.kill_at = now;
            self.killed = true;
            self.actions.push(Action::Kill);
        }
    }

    /// Sets a limit to the wait for the gang. One that has never run has its start timeout instead.
    fn await_gang(&mut self, failure: Failure, now: Time) {
        if self.prepared.is_some() && !self.will_exit() {
            self.report.pause.get_or_insert(failure);
            self.give_up_at.get_or_insert(now + REPLACEMENT_PATIENCE);
        }
    }

    /// Whether it will exit once its processes are gone.
    fn will_exit(&self) -> bool {
        self.report.outcome != Outcome::Open
    }

    fn failed(&self, failure: Failure, alone: bool) -> Report {
        Report { alone, pause: None, ..self.report.clone().failed(failure) }
    }

    fn leave(&mut self, report: Report, now: Time, policy: PolicyFn) {
        let cause = report.ending.as_ref().map(|ending| ending.cause);
        // A pod that a resize leaves out is deleted while its ranks save. With more time, they would outlast its agent.
        let is_resizing = self.report.pause.as_ref().is_some_and(|pause| pause.cause == Cause::Reseat);
        if self.will_exit() || is_resizing {
            self.stop(Phase::Saving, self.kill_at, false);
        } else {
            self.stop_for(cause, Phase::Saving, now, policy);
        }
        self.report = report;
    }

    /// Has the ranks stop together with the others', and takes the new place once the leader has let go.
    fn move_on(&mut self, now: Time, policy: PolicyFn) {
        let is_due = self.disband_at.take_if(|time| now >= *time).is_some();
        if !self.is_reassigned || self.will_exit() {
            return;
        }
        match (&self.description, self.phase) {
            (Some(Err(failure)), _) => self.leave(self.failed(failure.clone(), true), now, policy),
            _ if self.connected && is_due => self.tell(Up::Disband),
            // A leader that has not answered for a whole lease will not disband its gang.
            _ if self.connected && !self.has_lapsed => {}
            (_, Phase::Working) => self.stop_for(Some(Cause::Lost), Phase::Halting, now, policy),
            (_, Phase::Idle) => {
                // No start of an attempt can do without any one of its first pods.
                let is_first = (self.report.seating, self.own.incarnation) == (0, 0);
                self.actions.push(Action::Reseat(Box::new(Past {
                    report: Some(self.report.clone()),
                    prepared: self.prepared,
                    is_survivor: self.is_survivor || is_first,
                    old_leases: self.lease.vacant_time.saturating_sub(now),
                })));
            }
            _ => {}
        }
    }

    /// What a member does when it has no process that it can stop: it offers itself to a leader, or exits.
    fn idle(&mut self, now: Time) {
        let is_idle = self.phase == Phase::Idle;
        // A stuck member's leader ends the attempt. With no leader to do so, the member must.
        let gives_up = match self.phase {
            Phase::Idle => self.give_up_at.is_some_and(|time| now >= time),
            Phase::Stuck => self.lease.expiry.is_none(),
            _ => false,
        };
        if gives_up
            && !self.will_exit()
            && let Some(failure) = self.report.pause.clone()
        {
            self.report = self.failed(failure, false);
            self.connected = false;
        }
        if !self.will_exit() {
            if is_idle && self.is_new && !self.is_reassigned {
                self.introduce(now);
            }
            return;
        }
        if self.phase == Phase::Stuck || (is_idle && (!self.connected || now >= self.kill_at + KILL_PATIENCE))
        {
            self.actions.push(Action::Exit(exit_code(&self.report)));
        }
    }

    fn introduce(&mut self, now: Time) {
        let news = match self.description.clone() {
            None => return,
            Some(Err(failure)) => Up::Failed(failure),
            Some(Ok(peer)) => {
                let mut report = self.report.clone();
                // The others may have begun a start that this member only prepared for.
                let starts = self.prepared.map_or(0, |restarts| restarts.saturating_add(1));
                report.counters.starts = report.counters.starts.max(starts);
                Up::Ready(Box::new(Arrival {
                    peer,
                    report,
                    is_survivor: self.is_survivor,
                    old_leases: self.lease.vacant_time.saturating_sub(now),
                    earlier_pods_ended: !self.has_moved && (self.is_survivor || self.earlier_pods_ended),
                }))
            }
        };
        self.is_new = false;
        self.lease.expiry = None;
        self.tell(news);
    }

    fn tell(&mut self, news: Up) {
        self.actions.push(Action::Tell(news));
    }
}

fn exit_code(report: &Report) -> u8 {
    match &report.ending {
        _ if report.outcome == Outcome::Succeeded => 0,
        Some(Failure { cause: Cause::Stopped, .. }) => Failure::TERMINATED as u8,
        Some(Failure { exit_code: Some(code), .. }) => u8::try_from(*code).unwrap_or(1).max(1),
        _ => 1,
    }
}
