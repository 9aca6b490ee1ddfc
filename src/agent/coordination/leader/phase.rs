//! A leader's phases, each with the members that it waits for, and every transition between them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Leader, Started, Tally};
use crate::agent::coordination::restart::{self, InPlaceRestart, Response};
use crate::agent::coordination::{PolicyFn, Time, ToMember, failure_of, unix_seconds};
use crate::protocol::{Cause, Charge, Failure, MemberId, Outcome, RestartWait, Symptom};

/// A failure this soon after a restart in place calls for new pods.
const RELAPSE: Duration = Duration::from_secs(60);
/// For how long after its last poll the operator is taken to be there.
const OPERATOR_SILENCE: Duration = Duration::from_secs(60);

pub type Set = BTreeSet<MemberId>;

/// A `restart` is paid for when the ranks start. There is none if the operator pays, for a new pod.
pub enum Phase {
    /// Until every replica has one member, which runs nothing.
    Gathering {
        restart: Option<InPlaceRestart>,
        unhalted: Set,
    },
    Preparing {
        restart: Option<InPlaceRestart>,
        unprepared: Set,
        waits: BTreeMap<MemberId, RestartWait>,
    },
    Running {
        unfinished: Set,
        quiet: Set,
        stepping: Set,
    },
    /// A failure is weighed only once all have answered this `round`. A rank also fails when its peer is cut off.
    Collecting {
        unfinished: Set,
        blamed: Failure,
        until: Time,
        round: u64,
        /// When to take the stacks of the ranks that have outlived it.
        inspect_at: Option<Time>,
    },
    /// For a restart in place.
    Halting {
        restart: InPlaceRestart,
        unhalted: Set,
    },
    /// The ranks of all members stop together, since a pod is leaving or silent.
    Saving {
        restart: Option<InPlaceRestart>,
        unsaved: Set,
        unhalted: Set,
    },
    /// The attempt has its verdict.
    Ending {
        unsaved: Set,
    },
    Done,
}

impl Default for Phase {
    fn default() -> Self {
        Self::Gathering { restart: None, unhalted: Set::new() }
    }
}

impl Phase {
    /// Waits no longer for a member that has no process, or has left.
    pub fn forget(&mut self, member: MemberId) {
        match self {
            Self::Saving { unsaved, unhalted, .. } => {
                unsaved.remove(&member);
                unhalted.remove(&member);
            }
            Self::Gathering { unhalted: awaited, .. }
            | Self::Preparing { unprepared: awaited, .. }
            | Self::Running { unfinished: awaited, .. }
            | Self::Collecting { unfinished: awaited, .. }
            | Self::Halting { unhalted: awaited, .. }
            | Self::Ending { unsaved: awaited } => drop(awaited.remove(&member)),
            Self::Done => {}
        }
    }
}

impl Leader {
    /// Moves on if the phase is over, and says whether it was.
    pub(super) fn advance(&mut self, policy: PolicyFn) -> bool {
        let resigns = self.disbands || self.members.dismissed().contains(&self.own);
        // A leader that is to exit stays for the others' last checkpoint, but not for pods that seem dead.
        let seem_dead = |members: &Set| members.iter().all(|member| self.lease.seems_dead(member, self.now));
        match &mut self.phase {
            // A cut that heals can bring the news that the ranks had finished behind it.
            Phase::Running { .. }
            | Phase::Saving { restart: Some(_), .. }
            | Phase::Gathering { restart: Some(_), .. }
                if let Some(tally) = &self.tally
                    && tally.unfinished.is_empty() =>
            {
                self.end(restart::missing_ranks(tally.ranks, self.planned_ranks, self.own, self.now), policy);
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
        self.tally = None;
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
        self.tally = Some(Tally { unfinished: self.gang(), ranks: 0 });
        self.diagnosis.conclude(self.now);
        self.phase = Phase::Running { unfinished: self.gang(), quiet: Set::new(), stepping: Set::new() };
        self.announce(ToMember::Start(self.report.clone().into()));
    }

    pub(super) fn collect(&mut self, blamed: Failure, wait: Duration, policy: PolicyFn) {
        let Phase::Running { unfinished, .. } = &mut self.phase else { return };
        let unfinished = std::mem::take(unfinished);
        self.tally = None;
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

    /// Stops the ranks until the gang is whole again, or ends the attempt if no pod would be replaced.
    pub(super) fn pause(&mut self, failure: Failure, leaver: Option<MemberId>, policy: PolicyFn) {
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
    pub(super) fn disband(&mut self, policy: PolicyFn) {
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

    pub(super) fn end(&mut self, ending: Option<Failure>, policy: PolicyFn) {
        if matches!(self.phase, Phase::Ending { .. } | Phase::Done) {
            return;
        }
        self.stop_counting(policy);
        self.report.outcome = if ending.is_some() { Outcome::Failed } else { Outcome::Succeeded };
        self.cause = ending.clone().unwrap_or_default();
        self.report.ending = ending;
        self.phase = Phase::Ending { unsaved: self.gang() };
        self.tell_all(ToMember::End(self.report.clone().into()));
    }

    fn close_sessions(&mut self, all_halted: bool) {
        self.phase = Phase::Done;
        self.tell_all(ToMember::Bye { all_halted });
    }

    /// Credits the start that is being stopped with its time.
    fn stop_counting(&mut self, policy: PolicyFn) {
        if let Some(started) = self.started.take() {
            restart::credit(&mut self.report, self.now.saturating_sub(started.time), &policy());
        }
    }
}
