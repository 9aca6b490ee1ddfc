//! A watcher with default settings, and a gang of two whose time the test controls.

use std::time::Duration;

use serde_json::{Value, json};

use super::Watcher;
use crate::agent::coordination::{Contact, Event, Loss, Posture, Probe, Pulse, ToLeader};
use crate::plan::fixtures::planned;
use crate::protocol::ConcernType::{self, *};
use crate::protocol::{MemberId, Point, Policy, RuleAction, Sample, Series, Update};
use crate::render::{Attempt, orders};

const DEADLOCK: Option<[Posture; 2]> = Some([Posture::WaitsForPeers, Posture::Sleeps]);

struct Gang {
    watcher: Watcher,
    policy: Policy,
    now: Duration,
    start: u32,
    /// What the replicas answer to a probe.
    postures: Option<[Posture; 2]>,
    has_rank_zero_exited: bool,
    probes: u32,
    /// What the leader was told to do, other than to probe.
    verdicts: Vec<Event>,
}

impl Gang {
    fn new(spec: &str) -> Self {
        let orders = orders(&planned(&format!("replicas: 2, {spec}")), &Attempt::first());
        let mut watcher = Watcher::new(&orders, Sample::default());
        watcher.follow(Some(0), Duration::ZERO);
        let (start, postures, has_rank_zero_exited, probes, verdicts) = Default::default();
        let now = Duration::from_secs(1000);
        Self { watcher, policy: orders.policy, now, start, postures, has_rank_zero_exited, probes, verdicts }
    }

    fn say(&mut self, replica: u32, said: ToLeader) {
        self.hear(Event::Said(MemberId { replica, incarnation: 0 }, said));
    }

    fn hear(&mut self, event: Event) {
        for event in self.watcher.hear(event, self.now, &self.policy) {
            match event {
                Event::Probe(round) => {
                    self.probes += 1;
                    (0..2)
                        .for_each(|replica| self.say(replica, ToLeader::Probed(round, self.probe(replica))));
                }
                Event::Concern(_) | Event::StuckAtExit => {
                    self.verdicts.push(event);
                    self.watcher.follow(None, self.now);
                }
                _ => {}
            }
        }
    }

    fn probe(&self, replica: u32) -> Probe {
        let file = ["torch/distributed/distributed_c10d.py", "train.py"][replica as usize];
        let mut group = json!({"ranks": [{"rank": replica, "replica": replica, "state": "Sleeping"}]});
        let mut postures = self.postures.map(|postures| vec![postures[replica as usize]]);
        if replica == 0 && self.has_rank_zero_exited {
            (group["exitCode"], postures) = (0.into(), Some(Vec::new()));
        } else {
            group["frames"] = json!([{"function": "f", "file": file, "line": 7}]);
        }
        let stacks = serde_json::from_value(json!({"groups": [group]})).unwrap();
        Probe { stacks, postures, is_idle: Some(self.postures.is_some()), ..Probe::default() }
    }

    fn wait(&mut self, seconds: u64) -> &mut Self {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            self.hear(Event::Tick);
        }
        self
    }

    /// These steps, each with a loss, so many seconds apart.
    fn train(&mut self, steps: std::ops::RangeInclusive<u64>, seconds: u64) -> &mut Self {
        let (first, mut series) = (*steps.start(), Series { name: "loss".into(), ..Series::default() });
        for step in steps {
            self.wait(seconds);
            series.add(Point(step, "1".into()));
            let (series, remaining_seconds) = (Some(series.clone()), Some(60));
            let sample = Sample {
                step: Some(step),
                first_step: Some(first),
                series,
                remaining_seconds,
                ..Sample::default()
            };
            self.say(0, ToLeader::Trained(Update { start: self.start, source: None, sample }.into()));
            self.pulse(0, Pulse { has_stepped: true, has_written: true, ..Pulse::default() });
        }
        self
    }

    fn pulse(&mut self, replica: u32, pulse: Pulse) -> &mut Self {
        self.say(replica, ToLeader::Pulse(pulse));
        self
    }

    fn restart(&mut self) -> &mut Self {
        self.start += 1;
        [None, Some(self.start)].into_iter().for_each(|start| self.watcher.follow(start, self.now));
        self
    }

    fn concerns(&self) -> Vec<ConcernType> {
        self.watcher.sample().concerns.iter().map(|finding| finding.kind).collect()
    }

    /// The concern and the action with which the ranks were stopped.
    fn verdict(&self) -> Option<(ConcernType, RuleAction)> {
        match &self.verdicts[..] {
            [] => None,
            [Event::Concern(failure)] => failure.concern.zip(failure.action),
            others => panic!("{others:?}"),
        }
    }
}

fn rules(rules: Value) -> String {
    format!("failurePolicy: {{rules: {rules}}}")
}

#[test]
fn no_stack_is_read_while_the_job_makes_progress_however_slowly() {
    for seconds in [1, 20, 100] {
        assert_eq!(Gang::new("").train(1..=50, seconds).probes, 0, "a step each {seconds} s");
    }
    let mut slow = Gang::new("");
    let while_learning = slow.train(1..=2, 3600).probes;
    assert_eq!((slow.train(3..=9, 3600).probes, slow.concerns()), (while_learning, vec![]));
}

#[test]
fn a_deadlock_is_reported_after_two_minutes_and_restarted_after_five() {
    let mut gang = Gang::new("");
    gang.train(1..=10, 1).postures = DEADLOCK;
    assert_eq!((gang.wait(119).concerns(), gang.watcher.sample().remaining_seconds), (vec![], Some(60)));
    let sample = gang.wait(5).watcher.sample();
    assert_eq!((sample.concerns[0].rank, sample.remaining_seconds), (Some(1), None));
    assert_eq!(
        sample.concerns[0].message,
        "the next step after 10 is long overdue; the odd one is rank 1, in f (train.py:7)"
    );
    assert_eq!(gang.wait(175).verdict(), None);
    assert_eq!(gang.wait(1).verdict(), Some((Hung, RuleAction::Restart)));
}

#[test]
fn a_pause_is_no_hang_before_the_first_step_or_within_ten_times_the_longest_or_while_anything_works() {
    let mut loading = Gang::new("");
    loading.postures = DEADLOCK;
    assert_eq!((loading.wait(3600).verdict(), loading.concerns()), (None, vec![NoProgress]));

    let mut slow = Gang::new("");
    slow.train(1..=3, 100).postures = DEADLOCK;
    assert_eq!(slow.wait(999).verdict(), None);
    assert_eq!(slow.wait(1).verdict(), Some((Hung, RuleAction::Restart)));

    let mut flickering = Gang::new("");
    flickering.train(1..=10, 1);
    for _ in 0..100 {
        flickering.postures = None;
        flickering.wait(20).postures = DEADLOCK;
        assert_eq!(flickering.wait(45).verdict(), None);
    }
}

#[test]
fn time_in_which_the_node_was_frozen_does_not_count() {
    let mut gang = Gang::new(&rules(json!([{"when": "NoProgress", "action": "Fail"}])));
    gang.train(1..=10, 1).now += Duration::from_secs(3600);
    assert_eq!((gang.wait(1).verdict(), gang.probes), (None, 0));
}

#[test]
fn only_a_job_that_holds_devices_and_does_nothing_is_idle() {
    let gpus = "accelerator: {type: GPU, count: 1}";
    let asleep = Some([Posture::Sleeps; 2]);
    for (spec, postures, expected) in [
        (gpus, asleep, vec![Idle, NoProgress]),
        (gpus, None, vec![NoProgress]),
        ("", asleep, vec![NoProgress]),
    ] {
        let mut gang = Gang::new(spec);
        gang.postures = postures;
        assert_eq!(gang.wait(1790).concerns(), [NoProgress]);
        assert_eq!((gang.wait(20).concerns(), gang.verdict()), (expected, None));
    }
}

#[test]
fn ranks_that_cannot_exit_after_rank_0_are_given_up_and_not_restarted() {
    let mut gang = Gang::new("");
    gang.train(1..=10, 1).postures = Some([Posture::Exits; 2]);
    gang.has_rank_zero_exited = true;
    assert!(gang.wait(200).verdicts.is_empty());
    assert!(matches!(gang.wait(600).verdicts[..], [Event::StuckAtExit]));
}

#[test]
fn one_bad_loss_counts_only_at_the_end_and_its_rule_comes_before_the_success() {
    let mut gang = Gang::new(&rules(json!([{"when": "Diverged", "action": "Fail"}])));
    gang.train(1..=10, 1).pulse(0, Pulse { loss: Loss::NotFinite(Some(10)), ..Pulse::default() });
    assert_eq!(gang.wait(5).verdict(), None);
    let finished = Event::Said(MemberId::default(), ToLeader::Finished { ranks: 0 });
    let events = gang.watcher.hear(finished, gang.now, &gang.policy);
    assert!(matches!(&events[..], [Event::Concern(_), Event::Said(..)]), "{events:?}");
}

#[test]
fn a_restart_has_started_over_only_if_it_repeats_the_runs_first_steps() {
    let mut gang = Gang::new("");
    assert_eq!(gang.train(1..=90, 1).restart().train(51..=95, 1).concerns(), []);
    gang.restart().train(1..=5, 1);
    assert_eq!(
        gang.watcher.sample().concerns[0].message,
        "a restart fell from step 95 back to the run's first"
    );
    assert_eq!(gang.restart().train(6..=9, 1).concerns(), [StartedOver]);
}

#[test]
fn replicas_are_disconnected_if_several_are_alone_and_none_has_had_contact() {
    let with = |contact| Pulse { contact, ..Pulse::default() };
    let mut gang = Gang::new("");
    assert_eq!(gang.train(1..=3, 1).pulse(0, with(Contact::Alone)).wait(1).concerns(), []);
    assert_eq!(gang.pulse(1, with(Contact::Alone)).wait(1).concerns(), [Disconnected]);
    assert_eq!(gang.pulse(1, with(Contact::Connected)).wait(1).concerns(), []);
}
