//! Rounds of probes while a gang makes no progress, and what they add up to.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::agent::coordination::{Posture, Probe};
use crate::protocol::{Doing, Group, Landmark, Stacks};

/// How long the members have to answer.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Probing {
    /// A member compares a probe only with that of the round just before.
    round: u64,
    stage: Stage,
    /// Whether a round has ended, with all answers or without.
    pub has_looked: bool,
    /// Those of the last whole round.
    pub stacks: Stacks,
    /// What all the latest rounds have shown, and for how long.
    pub standstill: Option<(Standstill, Duration)>,
    /// Absent until two rounds have been compared.
    pub is_idle: Option<bool>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Off,
    /// Until this time, with the answers by replica.
    Asking(Duration, BTreeMap<u32, Probe>),
    /// The last round ended at this time.
    Resting(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standstill {
    Deadlock,
    /// Rank 0 has exited 0, and the others only fail to exit.
    AtExit,
}

impl Probing {
    /// Forgets all that it has seen.
    pub fn stop(&mut self) {
        if !matches!(self.stage, Stage::Off) {
            *self = Self { round: self.round + 1, ..Self::default() };
        }
    }

    pub fn hear(&mut self, replica: u32, round: u64, probe: Probe) {
        if let Stage::Asking(_, answers) = &mut self.stage
            && round == self.round
        {
            answers.insert(replica, probe);
        }
    }

    /// Ends a round that all have answered. Returns the number of a new one, when that is due.
    pub fn advance(&mut self, replicas: u32, interval: Duration, now: Duration) -> Option<u64> {
        match &mut self.stage {
            Stage::Asking(_, answers) if answers.len() == replicas as usize => {
                let probes = Vec::from_iter(std::mem::take(answers).into_values());
                self.conclude(probes, interval);
                (self.stage, self.has_looked) = (Stage::Resting(now), true);
            }
            Stage::Asking(until, _) if now >= *until => {
                *self = Self {
                    round: self.round + 1,
                    stage: Stage::Resting(now),
                    has_looked: true,
                    ..Self::default()
                };
            }
            Stage::Asking(..) => {}
            Stage::Resting(since) if now < *since + interval => {}
            Stage::Off | Stage::Resting(_) => {
                (self.round, self.stage) = (self.round + 1, Stage::Asking(now + PATIENCE, BTreeMap::new()));
                return Some(self.round);
            }
        }
        None
    }

    fn conclude(&mut self, probes: Vec<Probe>, interval: Duration) {
        let mut stacks = Stacks::default();
        probes.iter().flat_map(|probe| &probe.stacks.groups).for_each(|group| stacks.add(group.clone()));
        self.stacks = stacks.sorted();
        self.is_idle = probes.iter().try_fold(true, |all, probe| Some(all && probe.is_idle?));
        let postures: Option<Vec<_>> = probes.iter().map(|probe| probe.postures.as_deref()).collect();
        let has_traceback = probes.iter().any(|probe| probe.has_traceback);
        let found = postures.and_then(|postures| standstill(&postures.concat(), &self.stacks, has_traceback));
        // To succeed now would skip the rest of the script, and to restart would train it all again.
        let found =
            found.filter(|it| *it != Standstill::AtExit || probes.iter().all(|probe| !probe.is_in_script));
        let held =
            self.standstill.filter(|(known, _)| Some(*known) == found).map_or(Duration::ZERO, |it| it.1);
        self.standstill = found.map(|found| (found, held + interval));
    }
}

/// What it means that no rank has moved or worked.
fn standstill(postures: &[Posture], stacks: &Stacks, has_traceback: bool) -> Option<Standstill> {
    let count = |posture| postures.iter().filter(|it| **it == posture).count();
    let (all, spinners) = (postures.len(), count(Posture::Spins));
    if all > 0 && count(Posture::Exits) == all && has_rank_zero_succeeded(stacks) && !has_traceback {
        return Some(Standstill::AtExit);
    }
    let is_deadlock = if spinners == 0 {
        postures.iter().any(|posture| *posture != Posture::Sleeps)
    } else {
        // A rank that spins may be the one that works while its peers wait. So they must be many, and have a rank
        // to wait for that is itself waiting for no peer.
        2 * spinners >= all && count(Posture::Sleeps) + count(Posture::WaitsForLoader) > 0
    };
    is_deadlock.then_some(Standstill::Deadlock)
}

/// A launcher forgets a rank that has exited 0, and would have ended with any other code.
fn has_rank_zero_succeeded(stacks: &Stacks) -> bool {
    let may_be_rank_zero = |group: &Group| group.ranks.iter().any(|it| it.rank.is_none_or(|rank| rank == 0));
    stacks.groups.iter().all(|group| match group.stack.exit_code {
        Some(code) => code == 0,
        None => group.stack.passes(Landmark::ExitBarrier) || !may_be_rank_zero(group),
    })
}

/// Where the ranks are, the odd ones first, such as `rank 1 in load (data.py:31); ranks 0,2 waiting for its peers`.
pub fn whereabouts(stacks: &Stacks) -> Vec<String> {
    let mut groups = Vec::from_iter(&stacks.groups);
    groups.sort_by_key(|group| group.stack.classify() == Doing::WaitingForPeers);
    groups.iter().take(3).map(|group| format!("{}: {}", group.members(), group.stack.location())).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Posture::*;
    use super::Standstill::*;
    use super::*;

    fn stacks(rank_zero: serde_json::Value) -> Stacks {
        let other = json!({"ranks": [{"rank": 1}], "frames": [{"function": "f"}]});
        serde_json::from_value(json!({"groups": [rank_zero, other]})).unwrap()
    }

    #[test]
    fn a_deadlock_needs_a_rank_that_waits_for_another_that_does_nothing() {
        let running = stacks(json!({"ranks": [{"rank": 0}], "frames": [{"function": "g"}]}));
        for (postures, expected) in [
            (&[WaitsForPeers, Sleeps][..], Some(Deadlock)),
            (&[WaitsForPeers, WaitsForPeers], Some(Deadlock)),
            (&[WaitsForLoader], Some(Deadlock)),
            (&[Spins, Spins, Spins, Sleeps], Some(Deadlock)),
            (&[Spins, WaitsForLoader], Some(Deadlock)),
            (&[Exits, Exits], Some(Deadlock)),
            (&[], None),
            (&[Sleeps, Sleeps], None),
            (&[Spins, Spins], None),
            (&[Spins, WaitsForPeers], None),
            (&[Spins, Exits], None),
            (&[Spins, Sleeps, Sleeps], None),
        ] {
            assert_eq!(standstill(postures, &running, false), expected, "{postures:?}");
        }
    }

    #[test]
    fn a_job_is_done_but_for_its_exit_only_if_rank_0_has_succeeded_and_nothing_has_gone_wrong() {
        let exited = |code| stacks(json!({"ranks": [{"rank": 0}], "exitCode": code}));
        assert_eq!(standstill(&[Exits], &exited(0), false), Some(AtExit));
        assert_eq!(standstill(&[Exits], &exited(0), true), Some(Deadlock));
        assert_eq!(standstill(&[Exits], &exited(1), false), Some(Deadlock));
        assert_eq!(standstill(&[WaitsForPeers], &exited(0), false), Some(Deadlock));
        assert_eq!(standstill(&[Exits, Exits], &stacks(json!({"ranks": [{}]})), false), Some(Deadlock));
    }
}
