//! Keeps the gang's sample and its concerns, and tells the leader when a concern calls for more than a report.

use std::time::Duration;

use super::probing::Probing;
use super::watched::{Gaps, Sign, Watched, is_stuck_at_exit, started_over};
use crate::agent::coordination::{Event, Time, ToLeader, unix_seconds};
use crate::agent::training::{Board, CatchingUp};
use crate::protocol::{Cause, ConcernType, Failure, Finding, Orders, Policy, Reach, RuleAction, Sample};

/// More time than this between two looks is time in which the node was frozen, and the ranks with it.
const LONGEST_TICK: Duration = Duration::from_secs(5);

pub struct Watcher {
    replicas: u32,
    holds_devices: bool,
    board: Board,
    catching_up: CatchingUp,
    /// The sample from before a resize, which may not have reached the operator.
    earlier: Sample,
    /// What the run's starts before the latest covered.
    reach: Option<Reach>,
    /// The number of the start whose ranks are running.
    running: Option<u32>,
    watched: Watched,
    probing: Probing,
    /// Each with when it was first seen.
    findings: Vec<(Finding, Duration)>,
    /// For how long it has watched, as of the last look.
    clock: Duration,
    last_look: Option<Time>,
}

impl Watcher {
    /// How often it needs an [`Event::Tick`].
    pub const PERIOD: Duration = Duration::from_secs(1);

    pub fn new(orders: &Orders, earlier: Sample) -> Self {
        let lasting = earlier.concerns.iter().filter(|finding| finding.kind.is_lasting());
        Self {
            replicas: orders.rendezvous.replicas,
            holds_devices: !orders.work.devices.is_empty(),
            board: Board::default(),
            catching_up: CatchingUp::default(),
            reach: earlier.reach().or(orders.reach),
            findings: lasting.map(|finding| (finding.clone(), Duration::ZERO)).collect(),
            earlier,
            running: None,
            watched: Watched::new(Gaps::default(), Duration::ZERO),
            probing: Probing::default(),
            clock: Duration::ZERO,
            last_look: None,
        }
    }

    /// The gang's training so far.
    pub fn sample(&self) -> Sample {
        let latest = self.board.sample();
        let mut sample = if self.earlier.is_empty() { latest } else { latest.after(&self.earlier) };
        sample.concerns = self.findings.iter().map(|(finding, _)| finding.clone()).collect();
        sample.catch_ups.clone_from(&self.catching_up.latest);
        if self.running.is_none() || self.finding(ConcernType::NoProgress).is_some() {
            sample.remaining_seconds = None;
        }
        sample
    }

    /// Follows the leader from one start to the next.
    pub fn follow(&mut self, running: Option<u32>, now: Time) {
        if std::mem::replace(&mut self.running, running) == running {
            return;
        }
        self.probing.stop();
        self.findings.retain(|(finding, _)| finding.kind.is_lasting());
        if let Some(start) = running {
            self.reach = match (self.reach, self.board.of_start().reach()) {
                (Some(earlier), Some(ended)) => Some(Reach { last: ended.last, ..earlier }),
                (earlier, ended) => earlier.or(ended),
            };
            self.board.begin(start);
            self.catching_up.begin(self.reach.map(|reach| reach.last), unix_seconds(now));
            self.watched = Watched::new(self.watched.gaps, self.clock);
        } else {
            self.catching_up.stop_time = unix_seconds(now);
        }
    }

    /// Takes out of an event what is meant for it, and returns what the leader is to hear, in order.
    pub fn hear(&mut self, event: Event, now: Time, policy: &Policy) -> Vec<Event> {
        match event {
            Event::Said(member, ToLeader::Trained(update)) => {
                self.board.post(member.replica, *update);
                let shown = self.board.of_start();
                self.catching_up.follow(&shown);
                return vec![Event::Stepped(shown.step)];
            }
            Event::Said(member, ToLeader::Pulse(pulse)) => {
                self.tick(now);
                self.watched.hear(member.replica, pulse, self.clock);
            }
            Event::Said(member, ToLeader::Probed(round, probe)) => {
                if probe.is_idle == Some(false) {
                    self.watched.note_work(self.clock);
                }
                self.probing.hear(member.replica, round, probe);
            }
            // A rule about the last values must come before the success.
            Event::Said(_, ToLeader::Finished { .. } | ToLeader::RankZeroSucceeded) => {
                self.watched.is_ending = true;
                return self.look(now, policy).into_iter().chain([event]).collect();
            }
            Event::Tick => return self.look(now, policy).into_iter().chain([event]).collect(),
            event => return vec![event],
        }
        Vec::new()
    }

    /// Brings the concerns up to date, and returns what the leader is to do about them.
    fn look(&mut self, now: Time, policy: &Policy) -> Option<Event> {
        self.tick(now);
        let is_running = self.running.is_some();
        let (clock, start) = (self.clock, self.board.of_start());
        let round = match self.watched.probe_interval(policy, start.exited_rank.is_some(), clock) {
            Some(interval) if is_running => self.probing.advance(self.replicas, interval, clock),
            _ => {
                self.probing.stop();
                None
            }
        };
        let (watched, probing) = (&self.watched, &self.probing);
        let signs = [
            watched.hung(probing, policy, clock),
            watched.diverged(),
            watched.disconnected(),
            start.reach().zip(self.reach).and_then(|(start, earlier)| started_over(start, earlier)),
            watched.idle(probing, clock).filter(|_| self.holds_devices),
            watched.no_progress(probing, start.step, clock),
        ];
        // The last values of ranks that are stopping may still show something about the result.
        let signs = signs.into_iter().flatten().filter(|sign| is_running || sign.kind.is_lasting());
        let failure = self.weigh(signs, now, policy).filter(|_| is_running);
        let stuck = is_stuck_at_exit(&self.probing, policy).then_some(Event::StuckAtExit);
        stuck.or(failure.map(Event::Concern)).or(round.map(Event::Probe))
    }

    /// Keeps the signs that have lasted long enough as the findings. Returns the first that must stop the ranks.
    fn weigh(&mut self, signs: impl Iterator<Item = Sign>, now: Time, policy: &Policy) -> Option<Failure> {
        let (mut findings, mut failure) = (Vec::new(), None);
        for Sign { kind, lasted, rank, replica, mut message } in signs {
            let known = self.finding(kind);
            let seen = known.map_or(self.clock, |(_, seen)| *seen);
            let lasted = lasted.unwrap_or(self.clock - seen);
            let Some(action) = policy.action(kind, lasted) else { continue };
            let since = known.map_or(unix_seconds(now.saturating_sub(lasted)), |(known, _)| known.since);
            message.truncate(message.floor_char_boundary(Finding::MAX_MESSAGE));
            if action != RuleAction::Report {
                let cause = if kind == ConcernType::Hung { Cause::Hang } else { Cause::Concern };
                let (concern, action, message) = (Some(kind), Some(action), message.clone());
                failure.get_or_insert(Failure { cause, concern, action, message, ..Failure::default() });
            }
            findings.push((Finding { kind, since, rank, replica, message }, seen));
        }
        // The steps that were lost stay lost. Any other finding of an earlier start holds until this one shows more.
        let stays = |kind: ConcernType| {
            kind == ConcernType::StartedOver || (kind.is_lasting() && !self.watched.has_stepped())
        };
        self.findings
            .retain(|(old, _)| stays(old.kind) && findings.iter().all(|(new, _)| new.kind != old.kind));
        self.findings.splice(..0, findings);
        failure
    }

    fn finding(&self, kind: ConcernType) -> Option<&(Finding, Duration)> {
        self.findings.iter().find(|(finding, _)| finding.kind == kind)
    }

    fn tick(&mut self, now: Time) {
        let last = self.last_look.replace(now).unwrap_or(now);
        self.clock += now.saturating_sub(last).min(LONGEST_TICK);
    }
}
