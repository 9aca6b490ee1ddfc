//! A leader's phases, and every transition between them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Leader, Started, Tally};
use crate::agent::coordination::members::Members;
use crate::agent::coordination::restart::{self, InPlaceRestart};
use crate::agent::coordination::witnesses::Witnesses;
use crate::agent::coordination::{Time, ToMember, failure_of, unix_seconds};
use crate::protocol::{Cause, Charge, Failure, MemberId, Outcome, RestartWait, RuleAction, Symptom};

/// A failure this soon after a restart in place, with no step between, calls for new pods.
const RELAPSE: Duration = Duration::from_secs(60);
/// For how long after its last poll the operator is taken to be there.
const OPERATOR_SILENCE: Duration = Duration::from_secs(60);

pub type Set = BTreeSet<MemberId>;

/// Where a phase lasts until "they" have done something, those are the members in [`Leader::awaited`].
///
/// A `restart` is paid for when the ranks start. There is none before this leader's first start, before a
/// resize, or if the operator pays, for a new pod.
pub enum Phase {
    /// Until they have halted, and every replica has one member.
    Gathering { restart: Option<InPlaceRestart> },
    /// Until they have prepared.
    Preparing { restart: Option<InPlaceRestart>, waits: BTreeMap<MemberId, RestartWait> },
    /// Until they have finished.
    Running { quiet: Set, stepping: Set },
    /// Until they have finished, or the time for more failures is up.
    Collecting {
        blamed: Box<Failure>,
        witnesses: Witnesses,
        until: Time,
        /// The failure is weighed only once all have answered this. A rank also fails when its peer is cut off.
        round: u64,
        /// When to take the stacks of the ranks that have outlived it.
        inspect_at: Option<Time>,
    },
    /// Until they have halted, for a restart in place.
    Halting { restart: InPlaceRestart },
    /// A pod is leaving or silent, so all ranks stop together. Once none is `unsaved`, the halt goes on in `Gathering`.
    Saving { restart: Option<InPlaceRestart>, unsaved: Set },
    /// Until they have saved. The attempt has its verdict.
    Ending,
    /// It has said `Bye` to everyone.
    Done,
}

impl Default for Phase {
    fn default() -> Self {
        Self::Gathering { restart: None }
    }
}

impl Leader {
    /// Moves on if the phase is over, and says whether it was.
    pub(super) fn advance(&mut self) -> bool {
        let resigns = self.disbands || self.members.dismissed.contains(&self.own);
        let (all_answered, is_whole) = (self.awaited.is_empty(), self.members.is_whole());
        let may_start = self.lease.is_fresh(self.now)
            && self.takeover.as_ref().is_none_or(|takeover| takeover.is_safe(self.now));
        // A leader that is to exit stays for the others' last checkpoint, but not for pods that seem dead.
        let rest_seem_dead = || self.awaited.iter().all(|member| self.lease.seems_dead(member, self.now));
        match &mut self.phase {
            // A cut that heals can bring the news that the ranks had finished behind it.
            Phase::Running { .. }
            | Phase::Saving { restart: Some(_), .. }
            | Phase::Gathering { restart: Some(_) }
                if let Some(tally) = &self.tally
                    && tally.unfinished.is_empty() =>
            {
                self.end(restart::missing_ranks(tally.ranks, self.planned_ranks, self.own, self.now));
            }
            Phase::Saving { .. } | Phase::Gathering { .. } if resigns && rest_seem_dead() => {
                self.close_sessions(all_answered && self.takeover.is_none());
            }
            Phase::Ending if rest_seem_dead() => self.close_sessions(false),
            Phase::Saving { restart, unsaved } if unsaved.is_empty() => {
                self.phase = Phase::Gathering { restart: restart.take() };
                self.announce(ToMember::Halt);
            }
            Phase::Gathering { .. } if all_answered && is_whole && self.members.has_newcomers() => {
                self.introduce();
            }
            Phase::Gathering { restart } if all_answered && is_whole && may_start => {
                let restart = restart.take();
                self.takeover = None;
                self.prepare(restart);
            }
            Phase::Preparing { restart, .. } if all_answered => {
                let restart = restart.take();
                self.start(restart);
            }
            Phase::Collecting { blamed, witnesses, until, round, .. }
                if (all_answered || self.now >= *until)
                    && self.lease.is_answered(*round)
                    && !self.diagnosis.is_worth_waiting_for() =>
            {
                let suspect = self.diagnosis.conclude(self.now).map(Box::new);
                let mut blamed = Failure { suspect, ..std::mem::take(blamed) };
                if let Some(step) = self.started.as_ref().and_then(|started| started.step) {
                    blamed.evidence.get_or_insert_default().step = Some(step);
                }
                // A driver with no wrapped ranks speaks for all replicas.
                let could_fail = if self.has_driver && self.planned_ranks == 0 { 1 } else { self.replicas };
                let blamed = witnesses.weigh(blamed, could_fail as usize, self.has_trained, &self.policy);
                self.recover(blamed);
            }
            Phase::Collecting { inspect_at, .. } if inspect_at.is_some_and(|time| self.now >= time) => {
                *inspect_at = None;
                self.inspect(Some(Symptom::Crash(self.readable_ranks)));
            }
            Phase::Halting { restart } if all_answered && self.lease.is_fresh(self.now) => {
                let restart = restart.clone();
                self.prepare(Some(restart));
            }
            _ => return false,
        }
        true
    }

    /// Begins a phase that waits for every member that may have ranks.
    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.awaited = self.gang();
    }

    /// Tells a whole gang's newcomers of everyone, and the others of the newcomers alone.
    fn introduce(&mut self) {
        let Members { all, introduced, peers, .. } = &self.members;
        let newcomers = Vec::from_iter(all.difference(introduced).copied());
        let moved = newcomers.iter().filter_map(|member| Some((member.replica, peers.get(member)?.clone())));
        let everyone = ToMember::Met(peers.values().cloned().collect());
        self.announce(ToMember::Moved(moved.collect()));
        self.outbox.push((newcomers.clone(), everyone));
        self.members.introduced.extend(&newcomers);
        // One replica has no peer to be cut off from.
        if self.replicas > 1 {
            self.lease.holders.extend(newcomers);
            self.renew();
        }
    }

    fn prepare(&mut self, restart: Option<InPlaceRestart>) {
        self.tally = None;
        self.enter(Phase::Preparing { restart, waits: BTreeMap::new() });
        self.announce(ToMember::Prepare {
            restarts: self.report.counters.starts,
            false_starts: self.false_starts,
        });
    }

    fn start(&mut self, restart: Option<InPlaceRestart>) {
        self.started =
            Some(Started { time: self.now, was_in_place: restart.is_some(), is_training: false, step: None });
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
        self.enter(Phase::Running { quiet: Set::new(), stepping: Set::new() });
        self.announce(ToMember::Start(self.report.clone().into()));
    }

    /// Follows `Running`, and waits for the same members.
    pub(super) fn collect(&mut self, blamed: Failure, wait: Duration, inspect_after: Option<Duration>) {
        self.tally = None;
        self.renew();
        let (until, round) = (self.now + wait, self.lease.round);
        let (inspect_at, mut witnesses) = (inspect_after.map(|after| self.now + after), Witnesses::default());
        blamed.replica.into_iter().for_each(|replica| witnesses.hear(replica, &blamed));
        self.phase = Phase::Collecting { blamed: blamed.into(), witnesses, until, round, inspect_at };
    }

    fn recover(&mut self, mut failure: Failure) {
        let is_recent = |start: &Started| start.was_in_place && self.now < start.time + RELAPSE;
        let was_training = self.started.as_ref().is_some_and(|started| started.is_training);
        let is_relapse = self.started.as_ref().is_some_and(is_recent) && !was_training;
        let has_operator = self.polled.is_some_and(|polled| self.now < polled + OPERATOR_SILENCE);
        self.stop_counting();
        let was_blamed = failure.suspect_pod().is_some_and(|member| self.report.blamed.contains(&member));
        let charge = self.policy.charge(failure.cause, failure.exit_code).after(failure.action);
        // No checkpoint makes a rank die of SIGKILL.
        let is_own_exit = failure.exit_code.is_some_and(|code| code != Failure::KILLED);
        if self.has_trained && charge == Charge::Charged && !was_training && is_own_exit {
            failure.evidence.get_or_insert_default().is_false_start = true;
            self.false_starts = self.false_starts.saturating_add(1);
        }
        let has_bad_node =
            failure.evidence.as_ref().is_some_and(|evidence| evidence.node_at_fault == Some(true));
        match InPlaceRestart::new(&failure, charge, &self.report, &self.policy) {
            // Only the operator can suspend a job, and only it knows enough to call a repeat the program's fault.
            _ if failure.action == Some(RuleAction::Suspend)
                || restart::is_repeat(&failure, &self.report, &self.policy) =>
            {
                self.end(Some(failure));
            }
            Some(_) if failure.action == Some(RuleAction::ReplaceNode) || has_bad_node => {
                match failure.culprit() {
                    Some(culprit) => self.pause(failure, Some(culprit)),
                    None => self.end(Some(failure)),
                }
            }
            // A pod that is blamed again leaves, if an operator is there to replace it.
            Some(restart) if restart.failure.charged && was_blamed && has_operator => {
                self.pause(failure.clone(), failure.culprit());
            }
            Some(restart) if self.policy.in_place && !is_relapse => {
                self.cause = failure;
                self.enter(Phase::Halting { restart });
                self.announce(ToMember::Halt);
            }
            _ => self.end(Some(failure)),
        }
    }

    /// Stops the ranks until the gang is whole again, or ends the attempt if it could not become so.
    ///
    /// A `leaver` is dismissed, and the operator pays for its replacement, so no `restart` is kept. With no leaver,
    /// a member is only silent and may come back, which is an excused restart in place.
    pub(super) fn pause(&mut self, failure: Failure, leaver: Option<MemberId>) {
        let has_run =
            self.report.started_at.is_some() || self.own.incarnation > 0 || self.report.resize_count > 0;
        let can_regroup = self.disbands || (self.replaceable && has_run && self.policy.in_place);
        if !can_regroup {
            return self.end(Some(failure));
        }
        if let Some(leaver) = leaver
            && self.members.dismissed.insert(leaver)
        {
            self.tell(leaver, ToMember::Dismiss(failure.clone()));
        }
        self.stop_counting();
        let restart = match (&mut self.phase, leaver) {
            (Phase::Ending | Phase::Done, _) | (Phase::Saving { .. } | Phase::Gathering { .. }, None) => {
                return;
            }
            (Phase::Saving { restart, .. } | Phase::Gathering { restart }, Some(_)) => {
                // The ranks have been told to stop already.
                *restart = None;
                return;
            }
            (_, Some(_)) => None,
            (_, None) => match InPlaceRestart::new(&failure, Charge::Excused, &self.report, &self.policy) {
                None => return self.end(Some(failure)),
                restart => restart,
            },
        };
        self.save(failure, restart);
    }

    /// Has all ranks save together, and then ends every session.
    pub(super) fn disband(&mut self) {
        self.disbands = true;
        self.stop_counting();
        if !matches!(self.phase, Phase::Saving { .. } | Phase::Gathering { .. }) {
            self.save(failure_of(self.own, Cause::Reassigned, self.now), None);
        }
    }

    fn save(&mut self, failure: Failure, restart: Option<InPlaceRestart>) {
        self.cause = failure.clone();
        self.enter(Phase::Saving { restart, unsaved: self.gang() });
        self.announce(ToMember::Pause(failure));
    }

    pub(super) fn end(&mut self, ending: Option<Failure>) {
        if matches!(self.phase, Phase::Ending | Phase::Done) {
            return;
        }
        self.stop_counting();
        self.report.outcome = if ending.is_some() { Outcome::Failed } else { Outcome::Succeeded };
        self.cause = ending.clone().unwrap_or_default();
        self.report.ending = ending;
        self.enter(Phase::Ending);
        self.tell_all(ToMember::End(self.report.clone().into()));
    }

    fn close_sessions(&mut self, all_halted: bool) {
        self.phase = Phase::Done;
        self.tell_all(ToMember::Bye { all_halted });
    }

    /// Credits the start that is being stopped with its time.
    fn stop_counting(&mut self) {
        if let Some(started) = self.started.take() {
            restart::credit(&mut self.report, self.now.saturating_sub(started.time), &self.policy);
        }
    }
}
