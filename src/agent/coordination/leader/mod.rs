//! The leader's half of the protocol: when to start, when to stop, and who must leave.

mod blocked;
mod hear;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::blocked::Blocked;
use super::diagnosis::Diagnosis;
use super::lease::Lease;
use super::members::Members;
use super::restart::{self, InPlaceRestart, Response};
use super::takeover::Takeover;
use super::{Down, FINISHED_PATIENCE, PolicyFn, Time, Up, failure_of, note_early_kill, unix_seconds};
use crate::protocol::{
    Cause, Charge, Failure, Layout, MemberId, Orders, Outcome, Report, RestartWait, Stacks, StartMode,
    Symptom,
};

/// A failure this soon after a restart in place calls for new pods.
const RELAPSE: Duration = Duration::from_secs(60);
/// For how long after its last poll the operator is taken to be there.
const OPERATOR_SILENCE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub enum Event {
    /// A session has begun, with a pod that the leader [admits](Leader::admits).
    Joined(MemberId),
    Said(MemberId, Up),
    /// A pod of the gang can never take part.
    Refused(Failure),
    /// The operator has asked for the report, so it is there to replace a pod.
    Polled,
    /// A user has asked for the ranks' stacks.
    Asked,
    /// The [`Leader::deadline`] may have passed.
    Tick,
}

enum Phase {
    /// Until every replica has one member, which runs nothing.
    Gathering(Option<InPlaceRestart>),
    Preparing(Option<InPlaceRestart>),
    Running,
    /// The failure is weighed only once all have answered this round. A rank also fails when its peer is cut off.
    Collecting {
        blamed: Failure,
        until: Time,
        round: u64,
        /// When to take the stacks of the ranks that have outlived it.
        inspect_at: Option<Time>,
    },
    /// For a restart in place.
    Halting(InPlaceRestart),
    /// The ranks of all members stop together. The restart is for a break that heals before any pod is replaced.
    Saving(Option<InPlaceRestart>),
    Ending,
    Done,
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
    /// The members that have yet to answer in this phase.
    awaited: BTreeSet<MemberId>,
    /// The members whose ranks have yet to end, while all stop together.
    saving: BTreeSet<MemberId>,
    blocked: Blocked,
    /// The members whose ranks have yet to exit 0, for as long as the last start can still succeed.
    unfinished: Option<BTreeSet<MemberId>>,
    /// What holds up each member that is slow to prepare.
    waits: BTreeMap<MemberId, RestartWait>,
    quiet: BTreeSet<MemberId>,
    stepping: BTreeSet<MemberId>,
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
    outbox: Vec<(Vec<MemberId>, Down)>,
}

impl Leader {
    pub fn new(orders: &Orders) -> Self {
        let (own, replicas) = (orders.replacements.member(0), orders.rendezvous.replicas);
        let seating = orders.replacements.seating;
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
            phase: Phase::Gathering(None),
            report: Report { counters: orders.counters, seating, ..Report::default() },
            members: Members::new(orders),
            lease: Lease::new(replicas),
            takeover: (own.incarnation > 0 || seating > 0).then(Takeover::default),
            awaited: BTreeSet::new(),
            saving: BTreeSet::new(),
            blocked: Blocked::default(),
            unfinished: None,
            waits: BTreeMap::new(),
            quiet: BTreeSet::new(),
            stepping: BTreeSet::new(),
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
            (_, Some(takeover)) => Some(takeover.vacant_time),
            _ => None,
        };
        let of_lease = [
            self.lease.renewal_time(),
            self.lease.doubt_time(),
            self.give_up_time(),
            Some(self.lease.vacant_time()),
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
    pub fn step(&mut self, event: Event, now: Time, policy: PolicyFn) -> Vec<(Vec<MemberId>, Down)> {
        self.now = now;
        match event {
            Event::Joined(member) => {
                self.members.add(member);
                if matches!(self.phase, Phase::Ending) {
                    self.tell(member, Down::End(self.report.clone().into()));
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
        self.unfinished = None;
        self.renew(policy);
        let inspect_at = (!wait.is_zero()).then_some(self.now + wait / 2);
        self.phase =
            Phase::Collecting { blamed, until: self.now + wait, round: self.lease.round(), inspect_at };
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
        if now >= self.lease.vacant_time() {
            self.members.dismissed().clone().into_iter().for_each(|member| self.let_go(member));
        }
        if let Some(grant) = self.lease.grant(now) {
            self.announce(grant);
            if self.gave_up_in.take().is_some() {
                self.tell(self.own, Down::Silent(Vec::new()));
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
        let others_finished = matches!(self.phase, Phase::Running) && self.lease.awaits_all(&self.awaited);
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
        self.tell(self.own, Down::Silent(silent));
    }

    /// Stops the ranks until the gang is whole again, or ends the attempt if no pod would be replaced.
    fn pause(&mut self, failure: Failure, leaver: Option<MemberId>, policy: PolicyFn) {
        let has_run = self.report.started_at.is_some() || self.own.incarnation > 0 || self.report.seating > 0;
        if !(self.disbands || self.replaceable && has_run && policy().in_place) {
            return self.end(Some(failure), policy);
        }
        if let Some(leaver) = leaver
            && self.members.dismiss(leaver)
        {
            self.tell(leaver, Down::Dismiss(failure.clone()));
        }
        self.stop_counting(policy);
        let restart = match (&mut self.phase, leaver) {
            (Phase::Ending | Phase::Done, _) | (Phase::Saving(_) | Phase::Gathering(_), None) => return,
            (Phase::Saving(restart) | Phase::Gathering(restart), Some(_)) => {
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
        if !matches!(self.phase, Phase::Saving(_) | Phase::Gathering(_)) {
            self.save(failure_of(self.own, Cause::Reseat, self.now), None);
        }
    }

    fn save(&mut self, failure: Failure, restart: Option<InPlaceRestart>) {
        self.cause = failure.clone();
        self.saving.clone_from(self.members.introduced());
        self.enter(Phase::Saving(restart), Down::Pause(failure));
    }

    /// Ends the session of a member that has no ranks. The leader's own goes last, with all the others.
    fn let_go(&mut self, member: MemberId) {
        if member != self.own && self.members.has(member) {
            self.members.remove(member);
            self.lease.remove(member);
            self.awaited.remove(&member);
            self.saving.remove(&member);
            self.tell(member, Down::Bye { all_halted: false });
        }
    }

    /// Moves on if the phase is over, and says whether it was.
    fn advance(&mut self, policy: PolicyFn) -> bool {
        let answered = self.awaited.is_empty();
        let resigns = self.disbands || self.members.dismissed().contains(&self.own);
        // A leader that is to exit stays for the others' last checkpoint, but not for pods that seem dead.
        let is_last = |awaited: &BTreeSet<_>| awaited.iter().all(|it| self.lease.seems_dead(it, self.now));
        let has_finished = self.unfinished.as_ref().is_some_and(BTreeSet::is_empty);
        match &mut self.phase {
            // A cut that heals can bring the news that the ranks had finished behind it.
            Phase::Running | Phase::Saving(Some(_)) | Phase::Gathering(Some(_)) if has_finished => {
                let failure =
                    restart::missing_ranks(self.finished_ranks, self.planned_ranks, self.own, self.now);
                self.end(failure, policy);
            }
            Phase::Saving(_) | Phase::Gathering(_) if resigns && is_last(&self.awaited) => self.part(),
            Phase::Ending if is_last(&self.saving) => self.part(),
            Phase::Saving(restart) if self.saving.is_empty() => {
                self.phase = Phase::Gathering(restart.take());
                self.announce(Down::Halt);
            }
            Phase::Gathering(_) if answered && self.members.is_whole() => return self.gather(policy),
            Phase::Preparing(restart) if answered => {
                let restart = restart.take();
                self.start(restart);
            }
            Phase::Collecting { blamed, until, round, .. }
                if (answered || self.now >= *until)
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
            Phase::Halting(restart) if answered && self.lease.is_fresh(self.now) => {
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
        let (Phase::Gathering(restart), true) = (&mut self.phase, is_safe && self.lease.is_fresh(self.now))
        else {
            return false;
        };
        let restart = restart.take();
        self.takeover = None;
        self.prepare(restart);
        true
    }

    fn prepare(&mut self, restart: Option<InPlaceRestart>) {
        self.unfinished = None;
        self.waits.clear();
        self.enter(Phase::Preparing(restart), Down::Prepare { restarts: self.report.counters.starts });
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
        self.unfinished = Some(self.members.introduced().clone());
        self.diagnosis.conclude(self.now);
        self.quiet.clear();
        self.stepping.clear();
        self.enter(Phase::Running, Down::Start(self.report.clone().into()));
    }

    fn recover(&mut self, failure: Failure, policy: PolicyFn) {
        let is_recent = |start: &Started| start.was_in_place && self.now < start.time + RELAPSE;
        let is_relapse = self.started.as_ref().is_some_and(is_recent);
        let has_operator = self.polled.is_some_and(|polled| self.now < polled + OPERATOR_SILENCE);
        self.stop_counting(policy);
        match restart::respond(&failure, &self.report, is_relapse, has_operator, &policy()) {
            Response::InPlace(restart) => {
                self.cause = failure;
                self.enter(Phase::Halting(restart), Down::Halt);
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
            |members: &_| self.blocked.covers(members, |it| self.lease.seems_dead(it, self.now));
        let restart = match &mut self.phase {
            Phase::Halting(restart) if are_blocked(&self.awaited) => Some(restart),
            Phase::Saving(restart) if are_blocked(&self.saving) => restart.as_mut(),
            Phase::Ending if are_blocked(&self.saving) => None,
            // A new leader's members are ready once their ranks have gone.
            Phase::Gathering(_) if self.members.unready().is_some_and(|it| are_blocked(&it)) => None,
            _ => return,
        };
        let failures = restart.map(|restart| &mut restart.failure).into_iter();
        failures.chain(&mut self.report.ending).for_each(note_early_kill);
        self.blocked = Blocked::default();
        self.outbox.push((self.members.all().iter().copied().collect(), Down::KillBlocked));
    }

    /// Credits the start that is being stopped with its time.
    fn stop_counting(&mut self, policy: PolicyFn) {
        if let Some(started) = self.started.take() {
            restart::credit(&mut self.report, self.now.saturating_sub(started.time), &policy());
        }
    }

    fn end(&mut self, ending: Option<Failure>, policy: PolicyFn) {
        if matches!(self.phase, Phase::Ending | Phase::Done) {
            return;
        }
        self.stop_counting(policy);
        self.report.outcome = if ending.is_some() { Outcome::Failed } else { Outcome::Succeeded };
        self.cause = ending.clone().unwrap_or_default();
        self.report.ending = ending;
        self.phase = Phase::Ending;
        self.saving.clone_from(self.members.introduced());
        self.outbox
            .push((self.members.all().iter().copied().collect(), Down::End(self.report.clone().into())));
    }

    fn part(&mut self) {
        let all_halted =
            self.takeover.is_none() && self.awaited.is_empty() && !matches!(self.phase, Phase::Ending);
        self.phase = Phase::Done;
        self.outbox.push((self.members.all().iter().copied().collect(), Down::Bye { all_halted }));
    }

    fn enter(&mut self, phase: Phase, announcement: Down) {
        self.phase = phase;
        self.awaited.clone_from(self.members.introduced());
        self.announce(announcement);
    }

    fn announce(&mut self, message: Down) {
        self.outbox.push((self.members.introduced().iter().copied().collect(), message));
    }

    fn tell(&mut self, member: MemberId, message: Down) {
        self.outbox.push((vec![member], message));
    }
}
