//! What the leader makes of each thing that a member says.

use std::time::Duration;

use super::{Leader, Phase};
use crate::agent::coordination::witnesses::STARTUP_PATIENCE;
use crate::agent::coordination::{Activity, Arrival, ToLeader, ToMember, failure_of, restart, unix_seconds};
use crate::protocol::{Cause, ConcernType, Failure, MemberId, Signature, Symptom};

/// How long to wait for more exits after the first, since a victim can exit before the culprit.
const COLLECTION: Duration = Duration::from_secs(2);
/// How long a member takes to send its last step after a failure.
const LAST_WORDS: Duration = Duration::from_millis(100);
/// How long a rank is given to notice that the collective in which it waited is over.
const WAKING: Duration = Duration::from_secs(2);

impl Leader {
    pub(super) fn hear(&mut self, member: MemberId, said: ToLeader) {
        // Ranks that have just exited may have released the others, with a last barrier after their save.
        if matches!(said, ToLeader::Saved | ToLeader::Halted) {
            self.blocked.clear();
            self.woken_by = self.now + WAKING;
        }
        match (&mut self.phase, said) {
            (_, ToLeader::Alive(round)) => {
                self.lease.hear(member, round);
                // A member that is back must not be replaced because another stays away.
                if self.gave_up_in == Some(self.lease.round) {
                    self.name_silent();
                }
            }
            (_, ToLeader::Inspected(round, stacks)) => self.diagnosis.hear(member, round, stacks),
            (Phase::Running { .. } | Phase::Collecting { .. }, ToLeader::TimedOut) => {
                self.inspect(Some(Symptom::Timeout(self.readable_ranks)))
            }
            (Phase::Saving { unsaved, .. }, ToLeader::Saved) => {
                unsaved.remove(&member);
            }
            (Phase::Ending, ToLeader::Saved | ToLeader::Halted | ToLeader::Stuck) => self.forget(member),
            (_, ToLeader::Stopping(activity)) => {
                // After a hang, a rank that is still has been so for a whole timeout.
                let is_hung = activity == Activity::Still && self.cause.is_hang();
                if (activity == Activity::Blocked || is_hung) && self.now >= self.woken_by {
                    self.blocked.insert(member);
                } else {
                    self.blocked.remove(&member);
                }
            }
            (Phase::Ending | Phase::Done, _) => {}
            (_, ToLeader::Ready(arrival)) => self.welcome(member, *arrival),
            (_, ToLeader::Disband) => self.disband(),
            (_, ToLeader::Failed(failure)) => self.blame(member, failure),
            (Phase::Preparing { waits, .. }, ToLeader::Waiting(wait)) => {
                waits.insert(member, wait);
                self.tell(self.own, ToMember::Waiting(Some(wait)));
            }
            (Phase::Preparing { .. }, ToLeader::Resuming(how)) => self.announce(ToMember::Resume(how)),
            (Phase::Preparing { waits, .. }, ToLeader::Prepared) => {
                self.awaited.remove(&member);
                if waits.remove(&member).is_some() {
                    let next = waits.values().next().copied();
                    self.tell(self.own, ToMember::Waiting(next));
                }
            }
            // Peers that never exit by themselves often fail first, as rank 0 closes its connections.
            (
                Phase::Running { .. } | Phase::Collecting { .. } | Phase::Saving { restart: Some(_), .. },
                ToLeader::RankZeroSucceeded,
            ) => self.end(None),
            (Phase::Halting { .. } | Phase::Saving { .. } | Phase::Gathering { .. }, ToLeader::Halted) => {
                self.forget(member);
                if self.members.dismissed.contains(&member) {
                    self.let_go(member);
                }
            }
            (Phase::Halting { .. } | Phase::Saving { .. } | Phase::Gathering { .. }, ToLeader::Stuck) => {
                self.end(Some(self.cause.clone()));
            }
            (Phase::Saving { .. } | Phase::Gathering { .. }, ToLeader::Finished { ranks }) => {
                self.note_finish(member, ranks)
            }
            (Phase::Running { .. } | Phase::Collecting { .. }, ToLeader::Finished { ranks }) => {
                self.forget(member);
                self.note_finish(member, ranks);
                // News of the rank that brought the driver down may still be on its way.
                if self.has_driver && member == self.own {
                    self.announce(ToMember::Tally);
                }
            }
            (Phase::Running { .. } | Phase::Collecting { .. }, ToLeader::Training) => self.note_training(),
            (Phase::Running { quiet, .. }, ToLeader::Quiet(false)) => {
                quiet.remove(&member);
            }
            (Phase::Running { quiet, .. }, ToLeader::Quiet(true)) => {
                quiet.insert(member);
                if quiet.len() == self.replicas as usize {
                    self.hang("no rank wrote anything for hangTimeoutSeconds");
                }
            }
            (Phase::Running { stepping, .. }, ToLeader::Stepping(true)) => {
                stepping.insert(member);
            }
            (Phase::Running { stepping, .. }, ToLeader::Stepping(false)) if stepping.contains(&member) => {
                stepping.remove(&member);
                if stepping.is_empty() {
                    self.hang("there was no new step for stepTimeoutSeconds");
                }
            }
            // The member sent it before it heard of this phase.
            _ => {}
        }
    }

    fn note_finish(&mut self, member: MemberId, ranks: u32) {
        if let Some(tally) = &mut self.tally {
            tally.ranks = tally.ranks.saturating_add(ranks);
            tally.unfinished.remove(&member);
        }
    }

    fn hang(&mut self, why: &str) {
        self.stop_for(Failure { cause: Cause::Hang, message: why.into(), ..Failure::default() });
    }

    /// Stops ranks of which none has failed. One that is stuck may be the suspect.
    pub(super) fn stop_for(&mut self, failure: Failure) {
        let is_stuck = failure.cause == Cause::Hang || failure.concern == Some(ConcernType::NoProgress);
        self.collect(Failure { time: unix_seconds(self.now), ..failure }, Duration::ZERO, None);
        if is_stuck {
            self.inspect(Some(Symptom::Hang));
        }
    }

    /// Takes in what a member knows, and has the earlier pods of its replica leave.
    fn welcome(&mut self, member: MemberId, arrival: Arrival) {
        let paid = arrival.report.paid.max(self.report.paid);
        let earlier_pods_ended = arrival.earlier_pods_ended;
        if let Some(takeover) = &mut self.takeover {
            takeover.learn(&arrival, &mut self.report, self.now);
        }
        // A replacement brings the operator's count too.
        let excused = &mut self.report.counters.excused;
        *excused = arrival.report.counters.excused.max(*excused);
        self.members.peers.insert(member, arrival.peer);
        for earlier in Vec::from_iter(self.members.of(member.replica).filter(|earlier| *earlier < member)) {
            let cause = if earlier_pods_ended { Cause::Lost } else { Cause::Stopped };
            self.pause(failure_of(earlier, cause, self.now), Some(earlier));
            if earlier_pods_ended || !self.members.introduced.contains(&earlier) {
                self.let_go(earlier);
            }
        }
        if paid > self.report.paid {
            self.report.paid = paid;
            self.report.counters.clean_seconds = 0;
        }
    }

    fn blame(&mut self, sender: MemberId, failure: Failure) {
        // A driver's rank may have failed in another replica.
        let elsewhere = failure.replica.filter(|replica| *replica != sender.replica);
        let member = elsewhere.and_then(|replica| self.members.of(replica).next()).unwrap_or(sender);
        let failure = Failure { time: unix_seconds(self.now), incarnation: member.incarnation, ..failure };
        match (failure.cause, &mut self.phase) {
            (Cause::Exit | Cause::Signal | Cause::OutOfMemory, Phase::Running { .. }) => {
                let may_fail_everywhere =
                    failure.signature() == Some(Signature::Startup) && !self.has_trained;
                let wait =
                    if may_fail_everywhere && self.replicas > 1 { STARTUP_PATIENCE } else { COLLECTION };
                // Ranks that are still importing are no suspects.
                self.collect(failure, wait, (!may_fail_everywhere).then_some(COLLECTION / 2));
            }
            (
                Cause::Exit | Cause::Signal | Cause::OutOfMemory,
                Phase::Collecting { blamed, witnesses, until, .. },
            ) => {
                witnesses.hear(member.replica, &failure);
                if witnesses.count() == self.replicas as usize {
                    *until = (*until).min(self.now + COLLECTION);
                }
                // A victim confirms the culprit. But until a step is known, the wait also shows whether there was one.
                let is_training = self.started.as_ref().is_some_and(|started| started.is_training);
                if is_training
                    && blamed.is_plain_exception()
                    && failure.signature() == Some(Signature::PeerGone)
                {
                    *until = (*until).min(self.now + LAST_WORDS);
                }
                restart::reconsider(blamed, failure, self.has_driver, &self.policy);
            }
            (Cause::Exit | Cause::Signal | Cause::OutOfMemory, _) => self.tally = None,
            // Every lease expires when one member is silent, so the sender may well be blameless.
            (Cause::Lost, _) if self.lease.silent(self.now).next().is_some() => self.give_up(),
            (Cause::Lost, _) => self.pause(failure, None),
            (Cause::Stopped | Cause::Setup, _) => self.pause(failure, Some(member)),
            (Cause::Hang | Cause::Concern | Cause::Reassigned | Cause::Unrunnable | Cause::Unknown, _) => {
                self.end(Some(failure))
            }
        }
    }
}
