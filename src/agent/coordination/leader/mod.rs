//! The leader's half of the protocol: when to start, when to stop, and who must leave.

mod blocked;
mod hear;
mod phase;

use std::collections::BTreeMap;
use std::time::Duration;

use self::blocked::Blocked;
use self::phase::{Phase, Set};
use super::diagnosis::Diagnosis;
use super::lease::Lease;
use super::members::Members;
use super::restart::{self, InPlaceRestart, Response};
use super::takeover::Takeover;
use super::{
    FINISHED_PATIENCE, PolicyFn, Time, ToLeader, ToMember, failure_of, note_early_kill, unix_seconds,
};
use crate::protocol::{
    Cause, Charge, Failure, Layout, MemberId, Orders, Outcome, Report, Stacks, StartMode, Symptom,
};

/// A failure this soon after a restart in place calls for new pods.
const RELAPSE: Duration = Duration::from_secs(60);
/// For how long after its last poll the operator is taken to be there.
const OPERATOR_SILENCE: Duration = Duration::from_secs(60);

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
    /// The [`Leader::deadline`] may have passed.
    Tick,
}

struct Started {
    time: Time,
    was_in_place: bool,
}

pub struct Leader {
    own: MemberId,
    replicas: u32,
    replaceable: bool,
    has_driver: bool,
    /// How many ranks the driver must start through the rank wrapper.
    planned_ranks: u32,
    /// How many ranks of the whole gang can have their stacks read.
    readable_ranks: usize,
    phase: Phase,
    report: Report,
    members: Members,
    lease: Lease,
    takeover: Option<Takeover>,
    diagnosis: Diagnosis,
    blocked: Blocked,
    /// The members whose ranks have yet to exit 0, for as long as the last start can still succeed.
    unsuccessful: Option<Set>,
    /// The round in which it gave up on the silent members, until all answer again.
    gave_up_in: Option<u64>,
    /// Whether the gang is stopping for good, for its pods to meet again at another size.
    disbands: bool,
    finished_ranks: u32,
    /// The present start, until its ranks are stopped.
    started: Option<Started>,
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
        Self {
            own,
            replicas,
            replaceable: orders.replaceable,
            has_driver: orders.work.start == StartMode::Leader,
            planned_ranks: orders.work.ranks.as_ref().map_or(0, |ranks| ranks.total),
            // A daemon's workers are not read.
            readable_ranks: if orders.work.daemon.is_empty() {
                Layout::new(orders.work.slots).rank(replicas, 0) as usize
            } else {
                0
            },
            diagnosis: Diagnosis::default(),
            phase: Phase::Gathering { restart: None, unhalted: Set::new() },
            report: Report { counters: orders.counters, resize_count, ..Report::default() },
            members: Members::new(orders),
            lease: Lease::new(replicas),
            takeover: (own.incarnation > 0 || resize_count > 0).then(Takeover::default),
            blocked: Blocked::default(),
            unsuccessful: None,
            gave_up_in: None,
            disbands: false,
            finished_ranks: 0,
            started: None,
            cause: Failure::default(),
            polled: None,
            now: Time::ZERO,
            outbox: Vec::new(),
        }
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

    /// Whether it has said `Bye` to everyone.
    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    /// The stacks that the last step has completed, with the symptom if it was not a user who asked.
    pub fn take_stacks(&mut self) -> Option<(Option<Symptom>, Stacks)> {
        self.diagnosis.take_finished()
    }

    /// Takes in one event, and returns the messages to send, each with those whom it is for.
    pub fn step(&mut self, event: Event, now: Time, policy: PolicyFn) -> Vec<(Vec<MemberId>, ToMember)> {
        self.now = now;
        match event {
            Event::Joined(member) => {
                self.members.add(member);
                if matches!(self.phase, Phase::Ending { .. }) {
                    self.tell(member, ToMember::End(self.report.clone().into()));
                }
            }
            Event::Said(member, said) if self.members.has(member) => self.hear(member, said, policy),
            Event::Refused(failure) => self.end(Some(Failure { time: unix_seconds(now), ..failure }), policy),
            Event::Polled => self.polled = Some(now),
            Event::Asked => self.inspect(None),
            Event::Said(..) | Event::Tick => {}
        }
        self.diagnosis.settle(now);
        self.keep_lease(policy);
        while self.advance(policy) {}
        self.kill_blocked();
        std::mem::take(&mut self.outbox)
    }

    fn collect(&mut self, blamed: Failure, wait: Duration, policy: PolicyFn) {
        let Phase::Running { unfinished, .. } = &mut self.phase else { return };
        let unfinished = std::mem::take(unfinished);
        self.unsuccessful = None;
        self.renew(policy);
        let inspect_at = (!wait.is_zero()).then_some(self.now + wait / 2);
        self.phase = Phase::Collecting {
            unfinished,
            blamed,
            until: self.now + wait,
            round: self.lease.round(),
            inspect_at,
        };
    }

    fn inspect(&mut self, symptom: Option<Symptom>) {
        if let Some(question) = self.diagnosis.ask(symptom, self.members.introduced(), self.now) {
            self.announce(question);
        }
    }

    fn renew(&mut self, policy: PolicyFn) {
        if let Some(heartbeat) = self.lease.renew(self.now, &policy()) {
            self.announce(heartbeat);
        }
    }

    fn keep_lease(&mut self, policy: PolicyFn) {
        let now = self.now;
        if now >= self.lease.ranks_gone_by() {
            self.members.dismissed().clone().into_iter().for_each(|member| self.let_go(member));
        }
        if let Some(grant) = self.lease.grant(now) {
            self.announce(grant);
            if self.gave_up_in.take().is_some() {
                self.tell(self.own, ToMember::Silent(Vec::new()));
            }
        }
        if self.give_up_time().is_some_and(|time| now >= time) {
            self.give_up(policy);
        } else if self.lease.renewal_time().is_some_and(|time| now >= time) {
            self.renew(policy);
        }
    }

    /// When to give up on the members that have not answered.
    fn give_up_time(&self) -> Option<Time> {
        let others_finished =
            matches!(&self.phase, Phase::Running { unfinished, .. } if self.lease.awaits_all(unfinished));
        Some(self.lease.silence_time()? + if others_finished { FINISHED_PATIENCE } else { Duration::ZERO })
    }

    fn give_up(&mut self, policy: PolicyFn) {
        let (None, Some(first)) = (self.gave_up_in, self.lease.silent(self.now).next()) else { return };
        self.gave_up_in = Some(self.lease.round());
        self.name_silent();
        self.pause(failure_of(first, Cause::Lost, self.now), None, policy);
    }

    /// Names the silent members, for the operator to replace.
    fn name_silent(&mut self) {
        let silent = self.lease.silent(self.now).take(Report::MAX_MEMBERS).collect();
        self.tell(self.own, ToMember::Silent(silent));
    }

    /// Stops the ranks until the gang is whole again, or ends the attempt if no pod would be replaced.
    fn pause(&mut self, failure: Failure, leaver: Option<MemberId>, policy: PolicyFn) {
        let has_run =
            self.report.started_at.is_some() || self.own.incarnation > 0 || self.report.resize_count > 0;
        if !(self.disbands || self.replaceable && has_run && policy().in_place) {
            return self.end(Some(failure), policy);
        }
        if let Some(leaver) = leaver
            && self.members.dismiss(leaver)
        {
            self.tell(leaver, ToMember::Dismiss(failure.clone()));
        }
        self.stop_counting(policy);
        let restart = match (&mut self.phase, leaver) {
            (Phase::Ending { .. } | Phase::Done, _)
            | (Phase::Saving { .. } | Phase::Gathering { .. }, None) => return,
            (Phase::Saving { restart, .. } | Phase::Gathering { restart, .. }, Some(_)) => {
                // The operator pays for a replacement.
                *restart = None;
                return;
            }
            (_, Some(_)) => None,
            (_, None) => match InPlaceRestart::new(&failure, Charge::Excused, &self.report, &policy()) {
                None => return self.end(Some(failure), policy),
                restart => restart,
            },
        };
        self.save(failure, restart);
    }

    /// Has all ranks save together, and then ends every session.
    fn disband(&mut self, policy: PolicyFn) {
        self.disbands = true;
        self.stop_counting(policy);
        if !matches!(self.phase, Phase::Saving { .. } | Phase::Gathering { .. }) {
            self.save(failure_of(self.own, Cause::Reassigned, self.now), None);
        }
    }

    fn save(&mut self, failure: Failure, restart: Option<InPlaceRestart>) {
        self.cause = failure.clone();
        self.phase = Phase::Saving { restart, unsaved: self.gang(), unhalted: self.gang() };
        self.announce(ToMember::Pause(failure));
    }

    /// Ends the session of a member that has no ranks. The leader's own goes last, with all the others.
    fn let_go(&mut self, member: MemberId) {
        if member != self.own && self.members.has(member) {
            self.members.remove(member);
            self.lease.remove(member);
            self.phase.forget(member);
            self.tell(member, ToMember::Bye { all_halted: false });
        }
    }

    /// Moves on if the phase is over, and says whether it was.
    fn advance(&mut self, policy: PolicyFn) -> bool {
        let resigns = self.disbands || self.members.dismissed().contains(&self.own);
        // A leader that is to exit stays for the others' last checkpoint, but not for pods that seem dead.
        let seem_dead = |members: &Set| members.iter().all(|member| self.lease.seems_dead(member, self.now));
        let has_succeeded = self.unsuccessful.as_ref().is_some_and(Set::is_empty);
        match &mut self.phase {
            // A cut that heals can bring the news that the ranks had finished behind it.
            Phase::Running { .. }
            | Phase::Saving { restart: Some(_), .. }
            | Phase::Gathering { restart: Some(_), .. }
                if has_succeeded =>
            {
                let failure =
                    restart::missing_ranks(self.finished_ranks, self.planned_ranks, self.own, self.now);
                self.end(failure, policy);
            }
            Phase::Saving { unhalted, .. } | Phase::Gathering { unhalted, .. }
                if resigns && seem_dead(unhalted) =>
            {
                let all_halted = unhalted.is_empty() && self.takeover.is_none();
                self.close_sessions(all_halted);
            }
            Phase::Ending { unsaved } if seem_dead(unsaved) => self.close_sessions(false),
            Phase::Saving { restart, unsaved, unhalted } if unsaved.is_empty() => {
                self.phase = Phase::Gathering { restart: restart.take(), unhalted: std::mem::take(unhalted) };
                self.announce(ToMember::Halt);
            }
            Phase::Gathering { unhalted, .. } if unhalted.is_empty() && self.members.is_whole() => {
                return self.gather(policy);
            }
            Phase::Preparing { restart, unprepared, .. } if unprepared.is_empty() => {
                let restart = restart.take();
                self.start(restart);
            }
            Phase::Collecting { unfinished, blamed, until, round, .. }
                if (unfinished.is_empty() || self.now >= *until)
                    && self.lease.is_answered(*round)
                    && !self.diagnosis.is_worth_waiting_for() =>
            {
                let suspect = self.diagnosis.conclude(self.now).map(Box::new);
                let blamed = Failure { suspect, ..std::mem::take(blamed) };
                self.recover(blamed, policy);
            }
            Phase::Collecting { inspect_at, .. } if inspect_at.is_some_and(|time| self.now >= time) => {
                *inspect_at = None;
                self.inspect(Some(Symptom::Crash(self.readable_ranks)));
            }
            Phase::Halting { restart, unhalted } if unhalted.is_empty() && self.lease.is_fresh(self.now) => {
                let restart = restart.clone();
                self.prepare(Some(restart));
            }
            _ => return false,
        }
        true
    }

    /// Introduces a whole gang's new members, and prepares a start once that is safe. Returns whether it did.
    fn gather(&mut self, policy: PolicyFn) -> bool {
        let newcomers = self.members.introduce();
        if !newcomers.is_empty() {
            self.outbox.extend(self.members.introductions(&newcomers));
            // One replica has no peer to be cut off from.
            if self.replicas > 1 {
                self.lease.add(newcomers);
                self.renew(policy);
            }
        }
        let is_safe = self.takeover.as_ref().is_none_or(|takeover| takeover.is_safe(self.now));
        let (Phase::Gathering { restart, .. }, true) =
            (&mut self.phase, is_safe && self.lease.is_fresh(self.now))
        else {
            return false;
        };
        let restart = restart.take();
        self.takeover = None;
        self.prepare(restart);
        true
    }

    fn prepare(&mut self, restart: Option<InPlaceRestart>) {
        self.unsuccessful = None;
        self.phase = Phase::Preparing { restart, unprepared: self.gang(), waits: BTreeMap::new() };
        self.announce(ToMember::Prepare { restarts: self.report.counters.starts });
    }

    fn start(&mut self, restart: Option<InPlaceRestart>) {
        self.started = Some(Started { time: self.now, was_in_place: restart.is_some() });
        let report = &mut self.report;
        if let Some(restart) = restart {
            restart.pay(report, self.now);
        }
        report.counters.starts = report.counters.starts.saturating_add(1);
        report.started_at = Some(unix_seconds(self.now));
        report.replacements = self.members.replacements();
        report.blamed.retain(|member| self.members.has(*member));
        self.finished_ranks = 0;
        self.unsuccessful = Some(self.gang());
        self.diagnosis.conclude(self.now);
        self.phase = Phase::Running { unfinished: self.gang(), quiet: Set::new(), stepping: Set::new() };
        self.announce(ToMember::Start(self.report.clone().into()));
    }

    fn recover(&mut self, failure: Failure, policy: PolicyFn) {
        let is_recent = |start: &Started| start.was_in_place && self.now < start.time + RELAPSE;
        let is_relapse = self.started.as_ref().is_some_and(is_recent);
        let has_operator = self.polled.is_some_and(|polled| self.now < polled + OPERATOR_SILENCE);
        self.stop_counting(policy);
        match restart::respond(&failure, &self.report, is_relapse, has_operator, &policy()) {
            Response::InPlace(restart) => {
                self.cause = failure;
                self.phase = Phase::Halting { restart, unhalted: self.gang() };
                self.announce(ToMember::Halt);
            }
            Response::ReplacePod => self.pause(failure.clone(), failure.culprit(), policy),
            Response::End => self.end(Some(failure), policy),
        }
    }

    /// Ends the grace period once no rank can use it. While one can, the others live too: it may need them to save.
    fn kill_blocked(&mut self) {
        if self.blocked.is_empty() {
            return;
        }
        let are_blocked =
            |members: &Set| self.blocked.covers(members, |it| self.lease.seems_dead(it, self.now));
        let restart = match &mut self.phase {
            Phase::Halting { restart, unhalted } if are_blocked(unhalted) => Some(restart),
            Phase::Saving { restart, unsaved, .. } if are_blocked(unsaved) => restart.as_mut(),
            Phase::Ending { unsaved } if are_blocked(unsaved) => None,
            // A new leader's members are ready once their ranks have gone.
            Phase::Gathering { .. } if self.members.unready().is_some_and(|it| are_blocked(&it)) => None,
            _ => return,
        };
        let failures = restart.map(|restart| &mut restart.failure).into_iter();
        failures.chain(&mut self.report.ending).for_each(note_early_kill);
        self.blocked = Blocked::default();
        self.outbox.push((self.members.all().iter().copied().collect(), ToMember::KillBlocked));
    }

    /// Credits the start that is being stopped with its time.
    fn stop_counting(&mut self, policy: PolicyFn) {
        if let Some(started) = self.started.take() {
            restart::credit(&mut self.report, self.now.saturating_sub(started.time), &policy());
        }
    }

    fn end(&mut self, ending: Option<Failure>, policy: PolicyFn) {
        if matches!(self.phase, Phase::Ending { .. } | Phase::Done) {
            return;
        }
        self.stop_counting(policy);
        self.report.outcome = if ending.is_some() { Outcome::Failed } else { Outcome::Succeeded };
        self.cause = ending.clone().unwrap_or_default();
        self.report.ending = ending;
        self.phase = Phase::Ending { unsaved: self.gang() };
        self.outbox
            .push((self.members.all().iter().copied().collect(), ToMember::End(self.report.clone().into())));
    }

    fn close_sessions(&mut self, all_halted: bool) {
        self.phase = Phase::Done;
        self.outbox.push((self.members.all().iter().copied().collect(), ToMember::Bye { all_halted }));
    }

    /// The members that may have ranks.
    fn gang(&self) -> Set {
        self.members.introduced().clone()
    }

    fn announce(&mut self, message: ToMember) {
        self.outbox.push((self.members.introduced().iter().copied().collect(), message));
    }

    fn tell(&mut self, member: MemberId, message: ToMember) {
        self.outbox.push((vec![member], message));
    }
}
