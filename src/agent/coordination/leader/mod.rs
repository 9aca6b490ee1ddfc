//! The leader's half of the protocol: when to start, when to stop, and who must leave. [`phase`] has its transitions.

mod hear;
mod phase;

use std::time::Duration;

use self::phase::{Phase, Set};
use super::diagnosis::Diagnosis;
use super::lease::Lease;
use super::members::Members;
use super::takeover::Takeover;
use super::{FINISHED_PATIENCE, Time, ToLeader, ToMember, failure_of, note_early_kill, unix_seconds};
use crate::protocol::{Cause, Failure, Layout, MemberId, Orders, Policy, Report, Stacks, StartMode, Symptom};

#[derive(Debug)]
pub enum Event {
    /// A session has begun, with a pod that the leader [admits](Leader::admits).
    Joined(MemberId),
    Said(MemberId, ToLeader),
    /// A pod of the gang can never take part.
    Refused(Failure),
    /// The operator has asked for the report, so it is there to replace a pod.
    Polled,
    /// A user has asked for the ranks' stacks.
    Asked,
    /// The last step that the gang has shown in this start.
    Stepped(Option<u64>),
    /// The members are to be probed, in this round.
    Probe(u64),
    /// A concern calls for the ranks to be stopped.
    Concern(Failure),
    /// The job has succeeded, though some ranks cannot exit.
    StuckAtExit,
    /// The [`Leader::deadline`] may have passed.
    Tick,
}

/// The exits with code 0 of one start.
struct Tally {
    unfinished: Set,
    /// How many of a driver's ranks have succeeded.
    ranks: u32,
}

struct Started {
    time: Time,
    was_in_place: bool,
    /// Whether the ranks have made a step, and the last that they have shown.
    is_training: bool,
    step: Option<u64>,
}

#[derive(Default)]
pub struct Leader {
    own: MemberId,
    replicas: u32,
    replaceable: bool,
    has_driver: bool,
    /// How many ranks the driver must start through the rank wrapper.
    planned_ranks: u32,
    /// How many ranks of the whole gang can have their stacks read.
    readable_ranks: usize,
    /// The policy as it is now.
    policy: Policy,
    phase: Phase,
    /// The members that the phase waits for.
    awaited: Set,
    report: Report,
    members: Members,
    lease: Lease,
    takeover: Option<Takeover>,
    diagnosis: Diagnosis,
    /// The members whose ranks cannot act on their SIGTERM.
    blocked: Set,
    /// Before this time, no member counts as blocked.
    woken_by: Time,
    /// Kept for as long as the last start can still succeed.
    tally: Option<Tally>,
    /// The round in which it gave up on the silent members, until all answer again.
    gave_up_in: Option<u64>,
    /// Whether the gang is stopping for good, for its pods to meet again at another size.
    disbands: bool,
    /// The present start, until its ranks are stopped.
    started: Option<Started>,
    /// Whether the run has shown a step after 0.
    has_trained: bool,
    /// The [false starts](crate::protocol::Evidence::is_false_start) since its last step.
    false_starts: u32,
    /// What last stopped the ranks.
    cause: Failure,
    polled: Option<Time>,
    now: Time,
    outbox: Vec<(Vec<MemberId>, ToMember)>,
}

impl Leader {
    pub fn new(orders: &Orders) -> Self {
        let (own, replicas) = (orders.replacements.member(0), orders.rendezvous.replicas);
        let resize_count = orders.replacements.resize_count;
        let ranks = Layout::new(orders.work.slots).rank(replicas, 0);
        Self {
            own,
            replicas,
            replaceable: orders.replaceable,
            has_driver: orders.work.start == StartMode::Leader,
            planned_ranks: orders.work.ranks.as_ref().map_or(0, |ranks| ranks.total),
            // A daemon's workers are not read.
            readable_ranks: if orders.work.daemon.is_empty() { ranks as usize } else { 0 },
            report: Report { counters: orders.counters, resize_count, ..Report::default() },
            members: Members::new(orders),
            lease: Lease::new(replicas),
            takeover: (own.incarnation > 0 || resize_count > 0).then(Takeover::default),
            has_trained: orders.reach.is_some(),
            false_starts: orders.false_starts,
            ..Self::default()
        }
    }

    /// The `MUSTER_RESTARTS` of the start whose ranks are running.
    pub fn running_start(&self) -> Option<u32> {
        matches!(self.phase, Phase::Running { .. }).then(|| self.report.counters.starts.saturating_sub(1))
    }

    pub fn admits(&self, member: MemberId) -> bool {
        self.members.admits(member)
    }

    /// When a [`Event::Tick`] is next due.
    pub fn deadline(&self) -> Option<Time> {
        let of_phase = match (&self.phase, &self.takeover) {
            (Phase::Collecting { until, inspect_at, .. }, _) => inspect_at.or(Some(*until)),
            (_, Some(takeover)) => Some(takeover.ranks_gone_by),
            _ => None,
        };
        let of_lease = [
            self.lease.renewal_time(),
            self.lease.doubt_time(),
            self.give_up_time(),
            Some(self.lease.ranks_gone_by()),
        ];
        let others = [of_phase, self.diagnosis.deadline()];
        of_lease.into_iter().chain(others).flatten().filter(|deadline| *deadline > self.now).min()
    }

    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    /// The stacks that the last step has completed, with the symptom if it was not a user who asked.
    pub fn take_stacks(&mut self) -> Option<(Option<Symptom>, Stacks)> {
        self.diagnosis.finished.take()
    }

    /// Takes in one event, and returns the messages to send, each with those whom it is for.
    pub fn step(&mut self, event: Event, now: Time, policy: Policy) -> Vec<(Vec<MemberId>, ToMember)> {
        (self.now, self.policy) = (now, policy);
        match event {
            Event::Joined(member) => {
                self.members.add(member);
                if matches!(self.phase, Phase::Ending) {
                    self.tell(member, ToMember::End(self.report.clone().into()));
                }
            }
            Event::Said(member, said) if self.members.has(member) => self.hear(member, said),
            Event::Refused(failure) => self.end(Some(Failure { time: unix_seconds(now), ..failure })),
            Event::Polled => self.polled = Some(now),
            Event::Asked => self.inspect(None),
            Event::Stepped(step) => {
                self.started.iter_mut().for_each(|started| started.step = step);
                if step > Some(0) {
                    self.note_training();
                }
            }
            Event::Said(..) | Event::Tick => {}
            _ if self.running_start().is_none() => {}
            Event::Probe(round) => self.announce(ToMember::Probe(round)),
            Event::Concern(failure) => self.stop_for(failure),
            Event::StuckAtExit => {
                self.report.stuck_at_exit = true;
                self.end(None);
            }
        }
        self.diagnosis.settle(now);
        self.keep_lease();
        while self.advance() {}
        self.kill_blocked();
        std::mem::take(&mut self.outbox)
    }

    /// The last steps of a start may be heard of only after its failure.
    fn note_training(&mut self) {
        (self.has_trained, self.false_starts) = (true, 0);
        if self.started.as_mut().is_some_and(|started| !std::mem::replace(&mut started.is_training, true)) {
            self.announce(ToMember::WarmUp);
        }
    }

    fn inspect(&mut self, symptom: Option<Symptom>) {
        if let Some(question) = self.diagnosis.ask(symptom, &self.members.introduced, self.now) {
            self.announce(question);
        }
    }

    fn renew(&mut self) {
        if let Some(heartbeat) = self.lease.renew(self.now, &self.policy) {
            self.announce(heartbeat);
        }
    }

    fn keep_lease(&mut self) {
        let now = self.now;
        if now >= self.lease.ranks_gone_by() {
            self.members.dismissed.clone().into_iter().for_each(|member| self.let_go(member));
        }
        if let Some(grant) = self.lease.grant(now) {
            self.announce(grant);
            if self.gave_up_in.take().is_some() {
                self.tell(self.own, ToMember::Silent(Vec::new()));
            }
        }
        if self.give_up_time().is_some_and(|time| now >= time) {
            self.give_up();
        } else if self.lease.renewal_time().is_some_and(|time| now >= time) {
            self.renew();
        }
    }

    /// When to give up on the members that have not answered.
    fn give_up_time(&self) -> Option<Time> {
        let others_finished =
            matches!(self.phase, Phase::Running { .. }) && self.lease.awaits_all(&self.awaited);
        Some(self.lease.silence_time()? + if others_finished { FINISHED_PATIENCE } else { Duration::ZERO })
    }

    fn give_up(&mut self) {
        let (None, Some(first)) = (self.gave_up_in, self.lease.silent(self.now).next()) else { return };
        self.gave_up_in = Some(self.lease.round);
        self.name_silent();
        self.pause(failure_of(first, Cause::Lost, self.now), None);
    }

    /// Names the silent members, for the operator to replace.
    fn name_silent(&mut self) {
        let silent = self.lease.silent(self.now).take(Report::MAX_MEMBERS).collect();
        self.tell(self.own, ToMember::Silent(silent));
    }

    /// Ends the session of a member that has no ranks. The leader's own goes last, with all the others.
    fn let_go(&mut self, member: MemberId) {
        if member != self.own && self.members.has(member) {
            self.members.remove(member);
            self.lease.remove(member);
            self.forget(member);
            self.tell(member, ToMember::Bye { all_halted: false });
        }
    }

    /// Waits no longer for a member that has no process, or has left.
    fn forget(&mut self, member: MemberId) {
        self.awaited.remove(&member);
        if let Phase::Saving { unsaved, .. } = &mut self.phase {
            unsaved.remove(&member);
        }
    }

    /// Ends the grace period once no rank can use it. While one can, the others live too: it may need them to save.
    fn kill_blocked(&mut self) {
        if self.blocked.is_empty() {
            return;
        }
        let are_blocked = |members: &Set| {
            let mut others = members.difference(&self.blocked);
            !members.is_disjoint(&self.blocked) && others.all(|it| self.lease.seems_dead(it, self.now))
        };
        let restart = match &mut self.phase {
            Phase::Halting { restart } if are_blocked(&self.awaited) => Some(restart),
            Phase::Saving { restart, unsaved } if are_blocked(unsaved) => restart.as_mut(),
            Phase::Ending if are_blocked(&self.awaited) => None,
            // A new leader's members are ready once their ranks have gone.
            Phase::Gathering { .. } if self.members.unready().is_some_and(|it| are_blocked(&it)) => None,
            _ => return,
        };
        let failures = restart.map(|restart| &mut restart.failure).into_iter();
        failures.chain(&mut self.report.ending).for_each(note_early_kill);
        self.blocked.clear();
        self.tell_all(ToMember::KillBlocked);
    }

    /// The members that may have ranks.
    fn gang(&self) -> Set {
        self.members.introduced.clone()
    }

    fn tell_all(&mut self, message: ToMember) {
        self.outbox.push((self.members.all.iter().copied().collect(), message));
    }

    /// Tells the members that may have ranks.
    fn announce(&mut self, message: ToMember) {
        self.outbox.push((self.members.introduced.iter().copied().collect(), message));
    }

    fn tell(&mut self, member: MemberId, message: ToMember) {
        self.outbox.push((vec![member], message));
    }
}
