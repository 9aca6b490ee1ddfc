//! A member's half of the protocol: obey the leader, and stop by itself when it must.
//!
//! Its state is that of three small machines: its [`Ranks`], its [`Link`] to a leader, and its [`Fate`].

mod ranks;

use std::time::Duration;

pub use self::ranks::Remains;
use self::ranks::{Ranks, Stage};
use super::lease::Holding;
use super::{
    Arrival, FINISHED_PATIENCE, KILL_PATIENCE, Past, Peer, PolicyFn, Time, ToLeader, ToMember, failure_of,
    note_early_kill,
};
use crate::protocol::{Awaited, Cause, Failure, MemberId, Orders, Outcome, Report, RestartWait};

/// How long a member holds its devices for a replacement of which it hears nothing.
const REPLACEMENT_PATIENCE: Duration = Duration::from_secs(120);
/// How long a member with a new place lets its ranks run on, since the leader is the last to get its own.
const DISBAND_PATIENCE: Duration = Duration::from_secs(5);
/// How long what successful ranks left running has between SIGTERM and SIGKILL.
const GRACE_AFTER_SUCCESS: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Input {
    /// What this replica's peers need to know of it, or why it cannot take part.
    Described(Result<Peer, Failure>),
    /// A session with this leader has begun. Any earlier leader has been given up for good.
    Joined(MemberId),
    /// Whether the session has a connection.
    Connected(bool),
    Told(ToMember),
    /// The agent was told to stop.
    Stop,
    /// The operator says that a replacement is on its way.
    Wait,
    /// The pod has been given a place in a gang of another size. It follows `Described`.
    Reassigned,
    /// News from this replica, for the leader.
    Local(ToLeader),
    /// Follows an [`Action::Terminate`], and each change thereafter.
    Remaining(Remains),
    /// The [`Member::deadline`] may have passed.
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Tell(ToLeader),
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
        /// Whether to note first where the ranks are, and to say [`ToLeader::Stopping`] until they have gone.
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
    Reassign(Box<Past>),
}

/// Its session with a leader.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    /// It has had none. A replacement says so in its report from this time on.
    Searching {
        complain_at: Option<Time>,
    },
    Connected,
    /// The session has no connection just now, or has ended.
    Disconnected,
}

/// What is to become of the pod.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Stays,
    /// It has a place in a gang of another size. At this time it asks the leader to stop the present one.
    Moves {
        disband_at: Option<Time>,
    },
    /// It exits once its processes are gone. The report says why.
    Exits,
}

/// What a member knows of the gang's earlier starts, for a leader that does not.
#[derive(Default)]
struct History {
    /// The last start that it prepared for.
    prepared: Option<u32>,
    /// See [`Past::is_survivor`].
    is_survivor: bool,
    /// Whether the earlier pods of its replica are known to run nothing.
    earlier_pods_ended: bool,
}

pub struct Member {
    own: MemberId,
    orders: Orders,
    description: Option<Result<Peer, Failure>>,
    ranks: Ranks,
    link: Link,
    fate: Fate,
    leader: MemberId,
    /// Whether that leader has yet to hear that this member is ready.
    is_new: bool,
    lease: Holding,
    history: History,
    /// When to give up waiting for the gang to be whole again.
    give_up_at: Option<Time>,
    report: Report,
    actions: Vec<Action>,
}

impl Member {
    pub fn new(replica: u32, orders: &Orders) -> Self {
        let replacements = &orders.replacements;
        let earlier_pods_ended = !replacements.unconfirmed.contains(&replica);
        let (counters, paid, resize_count) = (orders.counters, replacements.paid, replacements.resize_count);
        Self {
            own: replacements.member(replica),
            orders: orders.clone(),
            description: None,
            ranks: Ranks::default(),
            link: Link::Searching { complain_at: None },
            fate: Fate::Stays,
            leader: MemberId::default(),
            is_new: false,
            lease: Holding::default(),
            history: History { earlier_pods_ended, ..History::default() },
            give_up_at: None,
            report: Report { counters, paid, resize_count, ..Report::default() },
            actions: Vec::new(),
        }
    }

    /// The member of a pod that has been given this place since it was made.
    pub fn reassigned(replica: u32, orders: &Orders, past: Past, now: Time) -> Self {
        let mut member = Self::new(replica, orders);
        let Past { report, prepared, is_survivor, old_leases } = past;
        // The ranks of the gang that it comes from may run until their leases end.
        let earlier_pods_ended = report.is_none() && (is_survivor || member.history.earlier_pods_ended);
        member.history = History { prepared, is_survivor, earlier_pods_ended };
        member.lease.ranks_gone_by = now + old_leases;
        if let Some(Report { counters, recovered, paid, .. }) = report {
            member.report =
                Report { counters, recovered, paid: paid.max(member.report.paid), ..member.report };
        }
        // A gang that has never run has its start timeout instead.
        if prepared.is_some() || !is_survivor {
            member.report.pause = Some(failure_of(member.own, Cause::Reassigned, now));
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
        self.ranks.are_saving()
    }

    /// When an [`Input::Tick`] is next due.
    pub fn deadline(&self) -> Option<Time> {
        let of_ranks = match self.fate {
            _ if !self.ranks.are_gone() => self.ranks.deadline(),
            Fate::Exits => Some(self.exit_time()),
            Fate::Stays | Fate::Moves { .. } => self.give_up_at,
        };
        let of_link = if let Link::Searching { complain_at } = self.link { complain_at } else { None };
        let of_fate = if let Fate::Moves { disband_at } = self.fate { disband_at } else { None };
        [of_ranks, of_link, of_fate, self.lapse_time()].into_iter().flatten().min()
    }

    /// From when no process may be alive here, unless a later step says otherwise.
    pub fn fence_time(&self) -> Option<Time> {
        if self.ranks.are_gone() {
            return None;
        }
        let grace_end = (!self.ranks.are_working()).then(|| self.ranks.kill_at());
        self.lease.expiry().into_iter().chain(grace_end).min()
    }

    /// When to stop waiting for the lease to be renewed.
    fn lapse_time(&self) -> Option<Time> {
        Some(
            self.lease.expiry()?
                + if self.ranks.have_succeeded() { FINISHED_PATIENCE } else { Duration::ZERO },
        )
    }

    /// When to exit without the leader's `Bye`.
    fn exit_time(&self) -> Time {
        self.ranks.kill_at() + KILL_PATIENCE
    }

    /// Takes in one input, and returns what to do, in order.
    pub fn step(&mut self, input: Input, now: Time, policy: PolicyFn) -> Vec<Action> {
        self.check_lease(now, policy);
        self.take(input, now, policy);
        self.check_lease(now, policy);
        // A leader that has given its verdict may exit before its `Bye` is out.
        if self.fate == Fate::Exits && !self.report.alone && self.link != Link::Connected {
            self.ranks.release_launchers();
        }
        self.actions.extend(std::iter::from_fn(|| self.ranks.advance(now)));
        self.move_on(now, policy);
        self.give_up_if_due(now);
        self.report_link(now);
        match self.fate {
            Fate::Stays => self.introduce(now),
            Fate::Moves { .. } => {}
            Fate::Exits => self.exit_if_due(now),
        }
        std::mem::take(&mut self.actions)
    }

    fn take(&mut self, input: Input, now: Time, policy: PolicyFn) {
        match input {
            Input::Described(description) => {
                self.description = Some(description);
                if let (Link::Searching { complain_at }, 1..) = (&mut self.link, self.own.incarnation) {
                    *complain_at = Some(now + Duration::from_secs(policy().lost_seconds().into()));
                }
            }
            Input::Joined(leader) => self.join(leader, now, policy),
            Input::Connected(true) => self.link = Link::Connected,
            Input::Connected(false) => self.link = Link::Disconnected,
            Input::Told(told) => self.obey(told, now, policy),
            Input::Stop | Input::Reassigned if self.fate == Fate::Exits => {}
            Input::Stop => {
                // The leader hears of this before any rank is signalled, so it cannot take their exits for success.
                let failure = failure_of(self.own, Cause::Stopped, now);
                self.tell(ToLeader::Failed(failure.clone()));
                self.leave(self.failed(failure, true), now, policy);
            }
            Input::Reassigned => {
                let waits = self.own.replica > 0 && self.ranks.are_working();
                self.fate =
                    Fate::Moves { disband_at: Some(if waits { now + DISBAND_PATIENCE } else { now }) };
            }
            Input::Wait => self.give_up_at = self.give_up_at.and(Some(now + REPLACEMENT_PATIENCE)),
            Input::Local(news) => {
                if self.ranks.hear(&news) {
                    self.tell(news);
                }
            }
            Input::Remaining(remains) => self.actions.extend(self.ranks.note_remains(remains)),
            Input::Tick => {}
        }
    }

    fn join(&mut self, leader: MemberId, now: Time, policy: PolicyFn) {
        self.await_gang(now);
        if !self.ranks.are_gone() {
            self.stop(Some(Cause::Lost), Stage::Halting, now, policy);
        }
        (self.leader, self.link, self.is_new) = (leader, Link::Connected, true);
        self.lease.forget_lapse();
        if let Fate::Moves { disband_at } = &mut self.fate {
            *disband_at = Some(now);
        }
    }

    fn obey(&mut self, told: ToMember, now: Time, policy: PolicyFn) {
        let (is_working, exits) = (self.ranks.are_working(), self.fate == Fate::Exits);
        match told {
            ToMember::Met(peers) => self.actions.push(Action::Meet(peers)),
            ToMember::Moved(peers) => self.actions.push(Action::Move(peers)),
            ToMember::Heartbeat { round, length } => {
                self.lease.answer(round, length, now);
                self.tell(ToLeader::Alive(round));
            }
            ToMember::Grant { round, length } => self.lease.accept(round, length),
            ToMember::Prepare { .. } | ToMember::Pause(_) | ToMember::Dismiss(_) if exits => {}
            ToMember::Prepare { .. } if !self.ranks.are_gone() => {}
            ToMember::Prepare { .. }
                if self.orders.rendezvous.replicas > 1 && self.lease.expiry().is_none() =>
            {
                self.tell(ToLeader::Failed(failure_of(self.own, Cause::Lost, now)));
            }
            ToMember::Prepare { restarts } => {
                self.ranks.begin();
                self.report.restart_wait = None;
                self.history =
                    History { prepared: Some(restarts), is_survivor: true, earlier_pods_ended: true };
                self.actions.push(Action::Prepare { restarts });
            }
            ToMember::Start(report) if is_working => {
                self.report = *report;
                self.give_up_at = None;
                self.actions.push(Action::Start);
            }
            ToMember::Tally if is_working => self.actions.push(Action::Tally),
            ToMember::Inspect(round) => self.actions.push(Action::Inspect(round)),
            ToMember::Start(_) | ToMember::Tally | ToMember::Sample(_) => {}
            ToMember::Halt if is_working => {
                self.stop(Some(Cause::Exit), Stage::Halting, now, policy);
                self.report.restart_wait = Some(RestartWait::of(self.own.replica, Awaited::Ranks));
            }
            ToMember::Halt => {
                self.ranks.release_launchers();
                self.give_up_at = self.report.pause.is_some().then_some(now + REPLACEMENT_PATIENCE);
            }
            ToMember::Pause(failure) => {
                self.stop(Some(failure.cause), Stage::Saving, now, policy);
                self.report.pause = Some(failure);
            }
            ToMember::Dismiss(failure) => self.leave(self.failed(failure, true), now, policy),
            ToMember::KillBlocked => {
                self.report.ending.iter_mut().for_each(note_early_kill);
                self.actions.extend(self.ranks.kill_if_blocked(now));
            }
            ToMember::Waiting(wait) => self.report.restart_wait = wait,
            ToMember::Silent(members) => self.report.silent = members,
            ToMember::End(report) => self.leave(*report, now, policy),
            ToMember::Bye { all_halted } => {
                self.link = Link::Disconnected;
                self.lease.forget_lapse();
                self.ranks.release_launchers();
                self.await_gang(now);
                if all_halted && self.ranks.are_gone() {
                    self.lease = Holding::default();
                }
            }
        }
    }

    /// Stops the processes after a failure of this cause, or after the ranks' success.
    fn stop(&mut self, cause: Option<Cause>, stage: Stage, now: Time, policy: PolicyFn) {
        let is_failure = !matches!(cause, None | Some(Cause::Stopped | Cause::Reassigned));
        let has_ranks = cause.is_some() || self.orders.work.ends_with_rank_zero;
        let kill_at = now + if has_ranks { policy().grace() } else { GRACE_AFTER_SUCCESS };
        self.actions.extend(self.ranks.stop(stage, kill_at, is_failure));
    }

    /// Kills the ranks if their lease has expired.
    fn check_lease(&mut self, now: Time, policy: PolicyFn) {
        if self.lapse_time().is_none_or(|time| now < time) {
            return;
        }
        self.lease.lapse();
        if self.ranks.are_working() {
            self.tell(ToLeader::Failed(failure_of(self.own, Cause::Lost, now)));
        }
        let can_wait = self.fate != Fate::Stays || (self.orders.replaceable && policy().in_place);
        if can_wait {
            self.await_gang(now);
        } else {
            // If the leader is alive, it will say who is really lost.
            self.exit_with(self.failed(failure_of(self.leader, Cause::Lost, now), false));
        }
        if !(can_wait && self.ranks.are_gone()) {
            self.actions.extend(self.ranks.stop(Stage::Halting, now, false));
            // At once, since the input that is being taken in may offer the ranks a grace period.
            self.actions.extend(self.ranks.kill(now));
        }
    }

    /// Sets a limit to the wait for a leader. A gang that has never run has its start timeout instead.
    fn await_gang(&mut self, now: Time) {
        if self.history.prepared.is_some() && self.fate != Fate::Exits {
            self.report.pause.get_or_insert(failure_of(self.leader, Cause::Lost, now));
            self.give_up_at.get_or_insert(now + REPLACEMENT_PATIENCE);
        }
    }

    fn failed(&self, failure: Failure, alone: bool) -> Report {
        Report { alone, pause: None, ..self.report.clone().failed(failure) }
    }

    fn exit_with(&mut self, report: Report) {
        (self.fate, self.report) = (Fate::Exits, report);
    }

    /// Stops the ranks together with the others', and then exits.
    fn leave(&mut self, report: Report, now: Time, policy: PolicyFn) {
        // A pod that a resize leaves out is deleted while its ranks save. With more time, they would outlast its agent.
        let is_resizing = self.report.pause.as_ref().is_some_and(|pause| pause.cause == Cause::Reassigned);
        if self.fate == Fate::Exits || is_resizing {
            self.actions.extend(self.ranks.stop(Stage::Saving, self.ranks.kill_at(), false));
        } else {
            self.stop(report.ending.as_ref().map(|ending| ending.cause), Stage::Saving, now, policy);
        }
        self.exit_with(report);
    }

    /// Has the ranks stop together with the others', and takes the new place once the leader has let go.
    fn move_on(&mut self, now: Time, policy: PolicyFn) {
        let Fate::Moves { disband_at } = &mut self.fate else { return };
        let is_due = disband_at.take_if(|time| now >= *time).is_some();
        match (&self.description, self.link) {
            (Some(Err(failure)), _) => self.leave(self.failed(failure.clone(), true), now, policy),
            (_, Link::Connected) if is_due => self.tell(ToLeader::Disband),
            // A leader that has not answered for a whole lease will not disband its gang.
            (_, Link::Connected) if !self.lease.has_lapsed() => {}
            _ if self.ranks.are_working() => self.stop(Some(Cause::Lost), Stage::Halting, now, policy),
            _ if self.ranks.are_gone() => {
                // An original pod took part in every start so far.
                let is_original = (self.report.resize_count, self.own.incarnation) == (0, 0);
                self.actions.push(Action::Reassign(Box::new(Past {
                    report: Some(self.report.clone()),
                    prepared: self.history.prepared,
                    is_survivor: self.history.is_survivor || is_original,
                    old_leases: self.lease.ranks_gone_by.saturating_sub(now),
                })));
            }
            _ => {}
        }
    }

    /// Ends the attempt if the gang has not become whole again, or if a process is stuck and no leader is there to.
    fn give_up_if_due(&mut self, now: Time) {
        let has_waited = self.ranks.are_gone() && self.give_up_at.is_some_and(|time| now >= time);
        let is_stuck_alone = self.ranks.are_stuck() && self.lease.expiry().is_none();
        if (has_waited || is_stuck_alone)
            && self.fate != Fate::Exits
            && let Some(failure) = self.report.pause.clone()
        {
            self.exit_with(self.failed(failure, false));
            self.link = Link::Disconnected;
        }
    }

    /// Tells the operator, through the report, of a leader that cannot be reached.
    fn report_link(&mut self, now: Time) {
        self.report.cannot_reach_leader = match &mut self.link {
            Link::Searching { complain_at } => {
                complain_at.take_if(|time| now >= *time).is_some() || self.report.cannot_reach_leader
            }
            Link::Connected | Link::Disconnected => false,
        };
        // The lease also expires under a healthy leader, when another member is silent.
        let is_silent = self.lease.has_lapsed() && self.link != Link::Connected;
        if self.own != self.leader {
            self.report.silent = Vec::from_iter(is_silent.then_some(self.leader));
        }
    }

    fn exit_if_due(&mut self, now: Time) {
        let is_let_go = self.link != Link::Connected || now >= self.exit_time();
        if self.ranks.are_stuck() || (self.ranks.are_gone() && is_let_go) {
            self.actions.push(Action::Exit(exit_code(&self.report)));
        }
    }

    /// Offers itself to a new leader, once it is set up and runs nothing.
    fn introduce(&mut self, now: Time) {
        if !self.is_new || !self.ranks.are_gone() {
            return;
        }
        let news = match self.description.clone() {
            None => return,
            Some(Err(failure)) => ToLeader::Failed(failure),
            Some(Ok(peer)) => {
                let History { prepared, is_survivor, earlier_pods_ended } = self.history;
                let mut report = self.report.clone();
                // The others may have begun a start that this member only prepared for.
                let starts = prepared.map_or(0, |restarts| restarts.saturating_add(1));
                report.counters.starts = report.counters.starts.max(starts);
                let old_leases = self.lease.ranks_gone_by.saturating_sub(now);
                ToLeader::Ready(Box::new(Arrival {
                    peer,
                    report,
                    is_survivor,
                    old_leases,
                    earlier_pods_ended,
                }))
            }
        };
        self.is_new = false;
        self.lease.give_back();
        self.tell(news);
    }

    fn tell(&mut self, news: ToLeader) {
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
