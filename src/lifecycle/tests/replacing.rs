//! When one pod is replaced alone, and when all are.

use super::*;

/// A running gang whose agents can wait for a replacement.
fn gang(spec: &str) -> Story {
    let mut story = Story::new(&format!("replicas: 3, {spec}"));
    story.start();
    story.each(|pod| (pod.template_hash, pod.image_id) = (Some("hash".into()), Some("image".into())));
    story
}

impl Story {
    /// Decides, and makes the replacements that are asked for. Returns their replicas.
    fn replace(&mut self, seconds: Seconds) -> Vec<u32> {
        let asked = self.decide(seconds).into_iter().find_map(|action| match action {
            Action::Replace(replicas) => Some(replicas),
            _ => None,
        });
        for &replica in asked.iter().flatten() {
            let member = Some(self.run().replacements().member(replica));
            let TrainingJobStatus { run, attempt, .. } = *self.status();
            let (job_uid, template_hash) = ("uid".into(), Some("hash".into()));
            let pod = Pod { job_uid, run, attempt, member, template_hash, ..Pod::default() };
            self.observed.pods.push(Arc::new(pod));
        }
        asked.unwrap_or_default()
    }

    fn delete(&mut self, at: usize) {
        self.pod(at).deletion_time = Some(self.now + 30);
    }

    fn misses(&mut self, at: usize, replicas: &[u32]) {
        let silent = replicas.iter().map(|&replica| MemberId { replica, incarnation: 0 }).collect();
        self.pod(at).report = Some(Box::new(Report { silent, ..Report::default() }));
    }

    /// The leader answers the operator, but this replacement cannot reach it.
    fn strand(&mut self, at: usize) {
        self.pod(at).report = Some(Box::new(Report { cannot_reach_leader: true, ..Report::default() }));
        self.pod(0).report = Some(Box::new(Report { started_at: Some(1000), ..Report::default() }));
        self.pod(0).answers = true;
    }

    /// The attempt, and each failure's remedy.
    fn remedies(&self) -> (u32, Vec<&str>) {
        (
            self.status().attempt,
            self.status().failures.iter().filter_map(|failure| failure.remedy.as_deref()).collect(),
        )
    }
}

#[test]
fn the_end_of_a_pod_that_was_made_again_does_not_vouch_for_its_namesake() {
    let mut story = gang("");
    let never_scheduled = Pod { gone: true, node: None, trainer: Trainer::default(), ..story.pod(2).clone() };
    story.observed.pods.insert(0, Arc::new(never_scheduled));
    story.delete(3);
    assert_eq!(story.replace(1), [2]);
    assert!(story.run().replacements().unconfirmed.contains(&2));
}

#[test]
fn a_drain_of_two_pods_is_one_disruption_and_the_gang_runs_again_when_both_replacements_do() {
    let mut story = gang("");
    for replica in [0, 1] {
        story.delete(replica);
        assert_eq!(story.replace(1), [replica as u32]);
    }
    assert_eq!(story.status().message, "Replacing pod demo-0 after replica 0 on node0 was deleted");
    story.pod(3).trainer = Trainer::Running;
    assert_eq!(story.after(3).outcome(), (Phase::Restarting, "Deleted", Some(0), 0, 1));
    story.pod(4).trainer = Trainer::Running;
    assert_eq!(story.after(1).outcome(), (Phase::Running, "Deleted", Some(0), 0, 1));
    assert_eq!(
        (story.remedies(), story.status().failures[0].down_seconds),
        ((1, vec!["ReplacePod"]), Some(5))
    );
    assert!(story.status().avoided_nodes.is_empty());
}

#[test]
fn a_replacement_is_told_whether_a_kubelet_saw_every_pod_before_it_end() {
    let mut story = gang("");
    story.delete(1);
    story.replace(1);
    story.pod(3).gone = true;
    assert_eq!((story.replace(1), story.run().replacements().unconfirmed), (vec![1], [1].into()));
    story.pod(1).trainer = exited(143);
    assert_eq!(story.after(1).run().replacements().unconfirmed, [].into());
    assert_eq!(story.status().disruptions, 2);
}

#[test]
fn the_smaller_side_of_a_silence_is_replaced_and_its_nodes_are_avoided() {
    type Accounts<'a> = &'a [(usize, &'a [u32])];
    let cases: [(Accounts, &[u32]); 5] = [
        (&[(0, &[2])], &[2]),
        (&[(0, &[2]), (2, &[0])], &[2]),
        (&[(0, &[1, 2])], &[1, 2]),
        (&[(0, &[1, 2]), (2, &[0])], &[0]),
        (&[(1, &[0])], &[0]),
    ];
    for (accounts, replaced) in cases {
        let mut story = gang("failurePolicy: {maxRestarts: 0}");
        accounts.iter().for_each(|(at, missed)| story.misses(*at, missed));
        assert_eq!(story.replace(1), replaced, "{accounts:?}");
        assert_eq!(story.outcome(), (Phase::Restarting, "NodeLost", Some(replaced[0]), 0, 1));
        let mut avoided = story.status().avoided_nodes.clone();
        avoided.sort();
        assert_eq!(avoided, Vec::from_iter(replaced.iter().map(|replica| format!("node{replica}"))));
    }
}

#[test]
fn the_pods_beside_a_silent_leader_go_with_it() {
    let mut story = gang("");
    story.pod(1).node = Some("node0".into());
    story.misses(2, &[0]);
    assert_eq!(story.replace(1), [0, 1]);
}

#[test]
fn all_pods_are_new_where_one_cannot_be_replaced_alone() {
    type Change = fn(&mut Story);
    let cases: [(&str, Change); 5] = [
        ("failurePolicy: {restartStrategy: Recreate}", |story| story.delete(1)),
        ("", |story| (0..3).for_each(|at| story.delete(at))),
        ("", |story| {
            story.each(|pod| pod.template_hash = None);
            story.delete(1);
        }),
        ("", |story| story.agents_report(Cause::Exit, Some(1))),
        ("failurePolicy: {maxRestarts: 1}", |story| story.pod(1).trainer = exited(137)),
    ];
    for (index, (spec, change)) in cases.into_iter().enumerate() {
        let mut story = gang(spec);
        change(&mut story);
        assert_eq!(story.settled().remedies(), (2, vec!["NewPods"]), "case {index}");
    }
    let slice = planned("accelerator: {type: TPU, model: v5e, topology: 4x4}");
    assert!(slice.replicas > 1 && !slice.is_replaceable());
}

#[test]
fn a_replacement_that_cannot_join_gives_way_to_all_new_pods_at_no_further_cost() {
    let cases: [fn(&mut Story); 3] = [
        |story| (story.pod(3).trainer, story.pod(3).image_id) = (Trainer::Running, Some("other".into())),
        |story| story.outcomes.is_outdated = true,
        |story| story.agents_report(Cause::Lost, None),
    ];
    for (index, change) in cases.into_iter().enumerate() {
        let mut story = gang("");
        story.delete(1);
        story.replace(1);
        change(&mut story);
        assert_eq!(story.settled().remedies(), (2, vec!["NewPods"]), "case {index}");
        assert_eq!(story.outcome(), (Phase::Restarting, "Deleted", Some(1), 0, 1));
    }
}

#[test]
fn a_replacement_that_missed_the_gangs_verdict_is_not_taken_for_lost() {
    let mut story = gang("");
    story.delete(0);
    story.replace(1);
    story.agents_report(Cause::Exit, Some(1));
    (story.pod(3).trainer, story.pod(3).finished, story.pod(3).report) = (Trainer::Meeting, false, None);
    assert_eq!(story.settled().outcome(), (Phase::Restarting, "Error", Some(1), 1, 1));
}

#[test]
fn a_quota_gets_the_time_to_be_freed_by_the_pod_that_leaves() {
    let mut story = gang("");
    story.delete(1);
    story.after(1).outcomes.refusal = Some(Refusal::Denied("exceeded quota".into()));
    assert_eq!(story.after(1).remedies(), (1, vec!["ReplacePod"]));
    (story.pod(1).trainer, story.pod(1).gone) = (exited(143), true);
    assert_eq!(story.after(1).remedies(), (2, vec!["NewPods"]));
}

#[test]
fn survivors_give_their_devices_up_when_the_replacement_has_found_no_node_in_time() {
    let mut story = gang("failurePolicy: {startTimeoutSeconds: 100}");
    story.after(5000).delete(1);
    story.replace(1);
    assert_eq!(story.after(30 + 99).remedies().0, 1, "the grace period is for saving");
    assert_eq!(story.after(1).outcome(), (Phase::Restarting, "Unschedulable", Some(1), 0, 2));
    assert_eq!(story.remedies().0, 2);
}

#[test]
fn a_pod_that_is_deleted_just_after_the_ranks_succeeded_costs_nothing() {
    let mut story = gang("");
    story.delete(1);
    story.replace(1);
    (story.pod(0).trainer, story.pod(0).report) = (exited(0), Some(Box::default()));
    assert_eq!(story.after(1).outcome(), (Phase::Succeeded, "", None, 0, 0));
}

#[test]
fn a_node_is_avoided_after_two_failures_and_a_long_run_gives_the_budget_back() {
    let mut story = Story::running("failurePolicy: {maxRestarts: 1, resetAfterSeconds: 100}");
    for (uptime, phase, avoided) in
        [(0, Phase::Restarting, 0), (100, Phase::Restarting, 1), (50, Phase::Failed, 1)]
    {
        story.after(uptime).agents_report(Cause::Exit, Some(1));
        assert_eq!((story.settled().outcome().0, story.status().avoided_nodes.len()), (phase, avoided));
        if phase != Phase::Failed {
            story.start();
        }
    }
    assert_eq!((story.status().restarts, story.remedies().1), (2, vec!["NewPods", "NewPods", "None"]));
}

#[test]
fn a_new_gang_waits_for_the_longest_lost_timeout_that_a_pod_has_had() {
    let policy = |seconds| planned(&format!("failurePolicy: {{lostTimeoutSeconds: {seconds}}}")).policy;
    let mut pod = Pod { policy: Some(Box::new(policy(600))), deletion_time: Some(1000), ..Pod::default() };
    pod.policy = pod.edited_policy(&policy(10)).map(Box::new);
    assert_eq!((pod.ranks_gone_by(), pod.edited_policy(&policy(10))), (1605, None));
}

#[test]
fn where_kueue_chooses_the_nodes_a_dead_one_costs_one_pod_and_a_bad_one_the_quota() {
    type Change = fn(&mut Story);
    let (dies, fails): (Change, Change) =
        (|story| story.misses(0, &[1]), |story| story.pod(1).trainer = exited(1));
    let spare: Change = |story| {
        let node = Some("node9".into());
        let spare = Pod { spare: Some(0), member: None, node, ..story.pod(0).clone() };
        story.observed.pods.push(Arc::new(spare));
        story.job.status.progress.spares =
            Some(crate::api::Spares { next: 1, waiting: vec![0], ..Default::default() });
        story.pod(1).trainer = exited(1);
    };
    for (change, has_failed_before, remedy) in [
        (dies, false, "ReplacePod"),
        (fails, false, "ReplacePod"),
        (fails, true, "NewPods"),
        (dies, true, "NewPods"),
        (spare, true, "Spare"),
    ] {
        let mut story = gang("failurePolicy: {spares: 1}");
        story.observed.admission = Some(Admission::Admitted);
        story.observed.quota =
            Some(Quota { least: 3, most: 4, admitted: Some(4), pins_pods: true, ..Quota::default() });
        story.job.status.avoided_nodes.extend(has_failed_before.then(|| "node1".into()));
        change(&mut story);
        assert_eq!(story.settled().remedies().1, [remedy]);
        assert_eq!(
            story.status().message == "Queued: again, for other nodes than node1",
            remedy == "NewPods"
        );
    }
}

#[test]
fn a_leader_that_no_replacement_can_reach_is_replaced_and_the_good_node_is_forgiven() {
    // With a survivor on another node, which does reach the leader, the fault is the replacement's.
    for (node_of_2, avoided, attempt) in [("node0", &["node0"][..], 2), ("node2", &["node1", "node3"], 1)] {
        let mut story = gang("");
        story.pod(2).node = Some(node_of_2.into());
        story.misses(0, &[1]);
        assert_eq!(story.replace(1), [1]);
        (story.pod(3).node, story.pod(3).trainer) = (Some("node3".into()), Trainer::Meeting);
        story.after(30);
        story.strand(3);
        story.after(1);
        assert_eq!((story.status().attempt, story.status().restarts), (attempt, 0));
        assert_eq!(story.status().avoided_nodes, avoided);
    }
}

#[test]
fn where_kueue_chooses_the_nodes_a_cut_that_outlasts_a_replacement_excludes_both_sides() {
    let mut story = gang("");
    story.observed.admission = Some(Admission::Admitted);
    story.observed.quota =
        Some(Quota { least: 3, most: 3, admitted: Some(3), pins_pods: true, ..Quota::default() });
    story.pod(2).node = Some("node0".into());
    story.misses(0, &[1]);
    assert_eq!(story.replace(1), [1]);
    (story.pod(3).node, story.pod(3).trainer) = (Some("node1".into()), Trainer::Meeting);
    story.strand(3);
    assert_eq!(story.after(31).status().message, "Queued: again, for other nodes than node1 and node0");
}

#[test]
fn a_replacement_is_not_blamed_for_a_leader_that_is_dead_or_has_yet_to_take_its_place() {
    let changes: [fn(&mut Pod); 2] = [|leader| leader.answers = false, |leader| leader.report = None];
    for change in changes {
        let mut story = gang("");
        story.delete(1);
        story.replace(1);
        story.strand(3);
        change(story.pod(0));
        assert_eq!(story.after(1).remedies(), (1, vec!["ReplacePod"]));
    }
}
