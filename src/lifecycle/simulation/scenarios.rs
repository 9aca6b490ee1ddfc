//! Races that the seeds reach only once in many thousands. Each is scripted here, so that no change to the model's
//! random numbers can lose it. The promises are checked every second, as under a seed.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;

use fastrand::Rng;

use super::cluster::Cluster;
use super::node::{Node, Rank};
use super::operator::{Operator, Shared};
use super::specs::Spec;
use super::{Verdict, calm_second, come_to_rest};
use crate::api::{Phase, TrainingJobStatus};
use crate::lifecycle::{Exit, NEVER, Seconds};
use crate::scheduling::kueue::Admission;

struct Scenario {
    cluster: Shared<Cluster>,
    operator: Operator,
    seen: usize,
}

/// Runs a script, and then lets the job finish. Chance decides only when the operator polls, so a few seeds cover that.
fn play(spec: Spec, script: impl Fn(&mut Scenario)) {
    for seed in 0..3 {
        let cluster = Rc::new(RefCell::new(Cluster::calm(Rng::with_seed(seed), spec, None)));
        let mut scenario = Scenario { cluster, operator: Operator::default(), seen: 0 };
        script(&mut scenario);
        scenario.cluster().calm_down();
        let verdict = come_to_rest(&scenario.cluster, &mut scenario.operator);
        scenario.check(verdict);
    }
}

fn elastic(least: u32, most: u32, strategy: &'static str, policy: (u32, u32, u32)) -> Spec {
    let mut spec = Spec::new(most, strategy, policy);
    spec.elastic = Some((least, most));
    spec
}

impl Scenario {
    fn cluster(&self) -> RefMut<'_, Cluster> {
        self.cluster.borrow_mut()
    }

    /// The pods are numbered in the order of their making.
    fn pod(&self, number: usize) -> RefMut<'_, Node> {
        RefMut::map(self.cluster(), |cluster| cluster.nodes_mut().nth(number).unwrap())
    }

    fn status(&self) -> TrainingJobStatus {
        self.cluster().job.status.clone()
    }

    fn now(&self) -> Seconds {
        self.cluster().now
    }

    #[track_caller]
    fn check(&self, verdict: Verdict) {
        if let Err(broken) = verdict {
            panic!("{broken}\n{}", self.cluster().story());
        }
    }

    #[track_caller]
    fn wait(&mut self, seconds: Seconds) {
        for _ in 0..seconds {
            let verdict = calm_second(&self.cluster, &mut self.operator, &mut self.seen);
            self.check(verdict);
        }
    }

    #[track_caller]
    fn wait_without_operator(&mut self, seconds: Seconds) {
        let verdict = (0..seconds).try_for_each(|_| self.cluster().tick());
        self.check(verdict);
    }

    #[track_caller]
    fn wait_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let deadline = self.now() + 3000;
        while !holds(self) {
            self.check(if self.now() < deadline { Ok(()) } else { Err("waited in vain".into()) });
            self.wait(1);
        }
    }

    #[track_caller]
    fn await_phase(&mut self, phase: Phase) {
        self.wait_until(|scenario| scenario.status().phase == Some(phase));
    }

    /// Waits for the ranks to start, and sets how long each takes to save.
    #[track_caller]
    fn start(&mut self, save_seconds: &[Seconds]) {
        self.await_phase(Phase::Running);
        self.wait(5);
        (0..).zip(save_seconds).for_each(|(number, seconds)| self.pod(number).save_seconds = Some(*seconds));
    }

    /// Starts the pods, and lets each agent handle only so many messages.
    fn meet_for(&mut self, rounds: u8) {
        self.wait_until(|scenario| scenario.cluster().nodes().any(|node| node.pod.node.is_some()));
        self.cluster().rounds = rounds;
        self.wait(1);
        self.cluster().rounds = 40;
    }

    /// Cuts a node off from the control plane and from its peers, each for so long.
    fn cut(&self, number: usize, from_control_plane: Seconds, from_peers: Seconds) {
        let (now, mut node) = (self.now(), self.pod(number));
        node.cut = now..now.saturating_add(from_control_plane);
        node.deaf = now..now.saturating_add(from_peers);
        node.mute = node.deaf.clone();
    }

    fn crash(&self, number: usize) {
        let (now, start) = (self.now(), *self.pod(number).starts.last().unwrap());
        self.cluster().gangs.last_mut().unwrap().crashes.push(start);
        self.pod(number).end_rank(1, now);
    }

    fn resize(&self, size: u32) {
        let mut cluster = self.cluster();
        cluster.spec.elastic = Some((size, size));
        cluster.edit_job(|job| job.generation += 1);
    }

    /// The reasons of the failures, and the charged restarts.
    #[track_caller]
    fn assert_failures(&self, reasons: &[&str], restarts: u32) {
        let status = self.status();
        let actual =
            (Vec::from_iter(status.failures.iter().map(|failure| &*failure.reason)), status.restarts);
        assert_eq!(actual, (reasons.into(), restarts), "{}", self.cluster().story());
    }
}

#[test]
fn a_pod_that_still_saves_when_its_cut_off_leader_has_left_has_not_lost_its_node() {
    play(Spec::new(3, "Recreate", (1, 120, 90)), |scenario| {
        scenario.start(&[0, 0, NEVER]);
        scenario.crash(1);
        scenario.wait(4);
        scenario.cut(0, 20, 20);
        scenario.await_phase(Phase::Restarting);
        scenario.assert_failures(&["Error"], 1);
    });
}

#[test]
fn a_pod_that_waits_for_a_leader_which_has_given_up_has_not_lost_its_node() {
    // The cut begins at each step of the gang's meeting.
    for rounds in 1..12 {
        play(Spec::new(2, "InPlace", (0, 30, 30)), |scenario| {
            scenario.meet_for(rounds);
            scenario.cut(0, 100, 100);
            scenario.wait(200);
            let avoided = scenario.status().avoided_nodes;
            assert!(!avoided.contains(&"node of pod-001".into()) && scenario.status().restarts == 0);
        });
    }
}

#[test]
fn leases_that_lapse_as_a_cut_heals_cost_no_restart() {
    // The cut begins at each step of the gang's meeting, and ends at each second around the lost timeout.
    for (rounds, seconds) in (1..12).flat_map(|rounds| (6..14).map(move |seconds| (rounds, seconds))) {
        play(Spec::new(3, "Recreate", (0, 30, 10)), |scenario| {
            scenario.meet_for(rounds);
            scenario.cut(2, 390, seconds);
            scenario.wait(80);
            assert_eq!(scenario.status().restarts, 0);
        });
    }
}

#[test]
fn a_resize_that_follows_another_while_the_ranks_save_keeps_the_pods() {
    for save_seconds in 12..24 {
        play(elastic(1, 4, "Recreate", (0, 120, 30)), |scenario| {
            scenario.start(&[save_seconds; 4]);
            scenario.resize(3);
            scenario.wait(10);
            scenario.resize(2);
            scenario.wait(3);
            // The kubelets of the pods that stay have passed on the second size, and are then slow.
            (0..2).for_each(|number| scenario.pod(number).sync_time += 30);
            scenario.await_phase(Phase::Running);
            assert_eq!((scenario.status().attempt, scenario.status().replicas), (1, Some(2)));
        });
    }
}

#[test]
fn a_start_number_that_agents_skip_in_a_resize_is_not_used_by_the_next_attempt() {
    play(elastic(1, 2, "InPlace", (0, 30, 30)), |scenario| {
        scenario.cluster().port_is_open = false;
        scenario.start(&[0, 0]);
        // As if the ranks had been prepared for, and had not started, when the resize came.
        scenario.cluster().edit_job(|job| job.status.progress.starts = 0);
        scenario.pod(0).starts.clear();
        scenario.pod(0).places.clear();
        scenario.pod(1).starts.clear();
        scenario.pod(1).places.clear();
        (scenario.pod(0).rank, scenario.pod(1).rank) = (Rank::Absent, Rank::Absent);
        scenario.resize(1);
        scenario.wait(30);
        assert_eq!(scenario.pod(0).starts, [1]);
        scenario.cut(0, NEVER, NEVER);
        scenario.pod(0).exit(Exit::default());
        scenario.wait_until(|scenario| scenario.status().attempt == 2);
        scenario.await_phase(Phase::Running);
    });
}

#[test]
fn a_pod_that_cannot_reach_the_others_after_a_resize_costs_no_restart() {
    play(elastic(1, 2, "InPlace", (1, 30, 30)), |scenario| {
        scenario.start(&[0, 0]);
        scenario.pod(1).mute = scenario.now()..NEVER;
        scenario.resize(3);
        scenario.wait_until(|scenario| scenario.status().attempt == 2);
        scenario.assert_failures(&["StartTimeout"], 0);
    });
}

#[test]
fn a_start_is_counted_though_its_only_pod_is_gone_before_its_making_was_saved() {
    play(Spec::new(1, "InPlace", (0, 30, 30)), |scenario| {
        scenario.wait(1);
        scenario.cluster().edit_job(|job| job.status.progress.stage = crate::api::Stage::Creating);
        scenario.wait_without_operator(10);
        scenario.pod(0).force_delete(1011);
        scenario.cluster().edit_job(|job| job.restart_request = Some("1".into()));
        scenario.wait(1);
        scenario.await_phase(Phase::Running);
        assert_eq!(scenario.pod(1).starts, [1]);
    });
}

#[test]
fn a_later_start_is_counted_though_no_operator_ever_saw_its_pod() {
    play(Spec::new(1, "Recreate", (1, 30, 30)), |scenario| {
        scenario.start(&[0]);
        scenario.crash(0);
        scenario.wait_until(|scenario| scenario.cluster().nodes().count() == 2);
        scenario.cluster().edit_job(|job| job.status.progress.stage = crate::api::Stage::Creating);
        scenario.wait_without_operator(10);
        let now = scenario.now();
        scenario.pod(1).delete(now);
        scenario.wait_without_operator(60);
        scenario.operator = Operator::default();
        *scenario.operator.cache.borrow_mut() = super::cache::Cache::restarted(&scenario.cluster());
        scenario.cluster().edit_job(|job| job.restart_request = Some("1".into()));
        scenario.wait(1);
        scenario.await_phase(Phase::Running);
        assert_eq!([1, 2].map(|pod| scenario.pod(pod).starts.clone()), [[1], [2]]);
    });
}

#[test]
fn quota_is_not_given_back_on_a_view_from_before_the_gang() {
    let mut spec = Spec::new(2, "InPlace", (0, 120, 30));
    spec.is_queued = true;
    play(spec, |scenario| {
        scenario.wait(1);
        let stale = std::mem::take(&mut scenario.operator);
        scenario.start(&[NEVER; 2]);
        scenario.cluster().set_workload(Admission::Evicted(String::new()));
        stale.cache.borrow_mut().is_stalled = true;
        scenario.operator = stale;
        scenario.wait(5);
        assert!(matches!(scenario.cluster().workload, Admission::Evicted(_)));
    });
}

#[test]
fn new_pods_wait_for_a_replaced_pod_that_is_cut_off_only_from_the_control_plane() {
    play(Spec::new(2, "InPlace", (0, 30, 90)), |scenario| {
        scenario.start(&[0, NEVER]);
        scenario.cluster().full_until = NEVER;
        scenario.cut(1, 390, 0);
        scenario.await_phase(Phase::Restarting);
        scenario.wait(100);
        assert_eq!(scenario.pod(1).rank, Rank::Training);
        scenario.cluster().full_until = 0;
        scenario.pod(1).deaf = scenario.now()..NEVER;
        scenario.cluster().edit_job(|job| job.restart_request = Some("1".into()));
        scenario.wait(1);
        scenario.await_phase(Phase::Running);
    });
}

#[test]
fn a_failed_run_keeps_its_quota_while_a_pod_that_was_force_deleted_may_still_save() {
    let mut spec = Spec::new(2, "InPlace", (0, 120, 30));
    spec.is_queued = true;
    for (deleted, is_seen) in [(&[1][..], true), (&[1], false), (&[0, 1], false)] {
        play(spec, |scenario| {
            scenario.start(&[0, NEVER]);
            let now = scenario.now();
            scenario.cluster().gangs[0].crashes.push(0);
            scenario.pod(0).exit(Exit { code: 137, out_of_memory: true, time: now, ..Exit::default() });
            scenario.await_phase(Phase::Failed);
            scenario.wait(2);
            deleted.iter().for_each(|number| scenario.pod(*number).force_delete(now + 5));
            if !is_seen {
                scenario.operator = Operator::default();
            }
            scenario.wait(100);
            assert_eq!(scenario.cluster().workload, Admission::Admitted);
        });
    }
}

#[test]
fn a_gang_that_shrinks_keeps_the_pod_that_knows_when_the_old_leases_end() {
    play(elastic(1, 1, "InPlace", (0, 30, 30)), |scenario| {
        // Its node dies after its agent has reported a start, and before its kubelet has shown one.
        scenario.meet_for(40);
        scenario.pod(0).sync_time = NEVER;
        scenario.await_phase(Phase::Running);
        scenario.cut(0, NEVER, NEVER);
        scenario.pod(0).exit(Exit::default());
        scenario.resize(2);
        scenario.wait_until(|scenario| scenario.status().replicas == Some(2));
        scenario.resize(1);
        scenario.wait_until(|scenario| scenario.status().attempt == 2);
        scenario.assert_failures(&["NodeLost"], 0);
    });
}

#[test]
fn a_replacement_that_had_to_wait_for_its_leader_to_save_does_not_cost_the_leader_its_pod() {
    for save_seconds in [60, 61] {
        play(elastic(1, 1, "InPlace", (0, 120, 10)), |scenario| {
            scenario.start(&[save_seconds]);
            scenario.resize(2);
            scenario.wait_until(|scenario| scenario.status().replicas == Some(2));
            let now = scenario.now();
            scenario.pod(1).delete(now);
            scenario.wait(40);
            // The operator has heard that the replacement cannot reach its leader, and then hears only the leader.
            scenario.pod(2).cut = scenario.now()..scenario.now() + 40;
            scenario.wait(60);
            scenario.assert_failures(&["Deleted"], 0);
        });
    }
}

#[test]
fn a_rank_that_fails_because_a_peer_was_cut_off_is_not_blamed() {
    for (strategy, restarts, cut_off) in
        [("InPlace", 0, 0), ("InPlace", 0, 1), ("Recreate", 3, 0), ("Recreate", 3, 1)]
    {
        play(Spec::new(2, strategy, (restarts, 30, 30)), |scenario| {
            scenario.start(&[0, 0]);
            scenario.cut(cut_off, NEVER, NEVER);
            scenario.wait(2);
            let now = scenario.now();
            scenario.pod(1 - cut_off).end_rank(1, now);
            scenario.await_phase(Phase::Restarting);
            scenario.assert_failures(&["NodeLost"], 0);
            assert_eq!(scenario.status().failures[0].replica, Some(cut_off as u32));
        });
    }
}

#[test]
fn a_pod_that_never_heard_of_a_crash_has_not_lost_its_node() {
    for rounds in 1..8 {
        play(Spec::new(2, "InPlace", (1, 30, 30)), |scenario| {
            scenario.cluster().port_is_open = false;
            scenario.start(&[0, NEVER]);
            scenario.crash(0);
            scenario.wait(2);
            scenario.cluster().rounds = rounds;
            scenario.wait(1);
            scenario.cluster().rounds = 40;
            scenario.cut(0, 45, 45);
            scenario.await_phase(Phase::Restarting);
            assert!(!scenario.status().avoided_nodes.contains(&"node of pod-001".into()));
        });
    }
}

#[test]
fn a_job_that_is_resumed_as_its_quota_is_being_given_back_waits_for_that_request() {
    let mut spec = Spec::new(1, "InPlace", (0, 30, 30));
    spec.is_queued = true;
    play(spec, |scenario| {
        scenario.start(&[5]);
        scenario.cluster().edit_job(|job| job.controls.suspend = true);
        scenario.wait(2);
        scenario.wait_without_operator(30);
        // Another operator saves that the pods have stopped, and is about to release the Workload.
        let mut slow = std::mem::take(&mut scenario.operator);
        slow.begin(&scenario.cluster).and_then(|()| slow.write()).unwrap();
        scenario.cluster().edit_job(|job| job.controls.suspend = false);
        scenario.wait(1);
        while slow.is_busy() {
            slow.write().unwrap();
        }
        scenario.await_phase(Phase::Running);
        scenario.assert_failures(&[], 0);
    });
}

#[test]
fn a_rank_that_is_saving_gets_no_second_grace_period_when_its_kubelet_comes_back() {
    play(Spec::new(2, "InPlace", (3, 120, 10)), |scenario| {
        scenario.start(&[NEVER, 0]);
        let now = scenario.now();
        scenario.cluster().full_until = NEVER;
        scenario.pod(1).delete(now);
        scenario.wait(5);
        scenario.cut(0, 100, 100);
        scenario.cluster().edit_job(|job| job.controls.suspend = true);
        scenario.wait(125);
        assert_eq!(scenario.pod(0).rank, Rank::Absent);
    });
}

#[test]
fn agents_that_lose_each_other_cost_no_restart() {
    play(Spec::new(2, "Recreate", (0, 30, 30)), |scenario| {
        scenario.start(&[0, 0]);
        scenario.cut(1, 0, 100);
        scenario.await_phase(Phase::Restarting);
        assert_eq!(scenario.status().restarts, 0);
    });
}

#[test]
fn a_replacement_that_cannot_reach_its_gang_costs_no_restart() {
    play(Spec::new(2, "InPlace", (0, 30, 30)), |scenario| {
        scenario.cluster().port_is_open = false;
        scenario.start(&[0, 0]);
        let now = scenario.now();
        scenario.pod(1).delete(now);
        scenario.wait(1);
        scenario.cut(2, 0, NEVER);
        scenario.wait_until(|scenario| scenario.status().attempt == 2);
        assert_eq!(scenario.status().restarts, 0);
    });
}

#[test]
fn a_member_that_answers_again_is_not_replaced_because_another_stays_away() {
    play(Spec::new(4, "InPlace", (0, 30, 30)), |scenario| {
        scenario.start(&[0; 4]);
        scenario.cut(2, 0, 35);
        scenario.cut(3, 0, NEVER);
        scenario.wait_without_operator(45);
        scenario.operator = Operator::default();
        scenario.seen = 0;
        scenario.wait(20);
        let replaced =
            Vec::from_iter(scenario.status().progress.seats.iter().map(|replaced| replaced.replica));
        assert_eq!(replaced, [3]);
    });
}

#[test]
fn new_pods_wait_for_a_pod_that_was_deleted_long_ago_and_never_heard_of_it() {
    play(Spec::new(2, "Recreate", (0, 30, 30)), |scenario| {
        scenario.start(&[NEVER, 0]);
        scenario.cut(0, 390, 0);
        let now = scenario.now();
        scenario.pod(0).delete(now);
        scenario.wait_without_operator(150);
        scenario.wait_until(|scenario| scenario.pod(0).rank != Rank::Training);
        // The other pod leaves without waiting for its leader's save.
        scenario.pod(1).deaf = scenario.now()..NEVER;
        scenario.wait_until(|scenario| {
            scenario.status().attempt == 2 && scenario.status().phase == Some(Phase::Running)
        });
    });
}

#[test]
fn a_workload_that_is_made_only_after_its_job_was_suspended_is_given_back() {
    let mut spec = Spec::new(2, "InPlace", (0, 30, 30));
    spec.is_queued = true;
    play(spec, |scenario| {
        scenario.cluster().edit_job(|job| job.controls.suspend = true);
        scenario.await_phase(Phase::Suspended);
        scenario.cluster().set_workload(Admission::Admitted);
        scenario.wait(10);
        assert_eq!(scenario.cluster().workload, Admission::Absent);
    });
}
