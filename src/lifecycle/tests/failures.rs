//! Failures, their costs, and the run's other turns.

use super::urgency::urgency;
use super::*;

#[test]
fn a_crash_names_the_rank_and_the_budget_runs_out_exactly() {
    let mut story = Story::running("failurePolicy: {maxRestarts: 1}");
    story.agents_report(Cause::Exit, Some(2));
    assert_eq!(story.settled().outcome(), (Phase::Restarting, "Error", Some(1), 1, 0));
    assert_eq!(
        story.status().message,
        "Restarting after rank 1 (replica 1 on node1) exited with code 2: boom"
    );

    story.start();
    story.agents_report(Cause::Exit, Some(2));
    assert_eq!(story.settled().outcome(), (Phase::Failed, "Error", Some(1), 1, 0));
    assert_eq!((story.status().attempt, story.status().progress.starts), (2, 2));
    assert!(story.decide(1).iter().all(|action| matches!(action, Action::Release(_))));
}

#[test]
fn each_kind_of_failure_has_its_name_and_its_cost() {
    let kill = |pod: &mut Pod| {
        pod.trainer = Trainer::Ended(Box::new(Exit { code: 137, out_of_memory: true, ..Exit::default() }))
    };
    type Change = fn(&mut Pod);
    let cases: [(Change, _, _); 12] = [
        (|pod| pod.deletion_time = Some(2000), "Deleted", false),
        (|pod| (pod.disruption, pod.gone) = (note("PreemptionByScheduler"), true), "Preempted", false),
        (|pod| (pod.disruption, pod.trainer) = (note("EvictionByEvictionAPI"), exited(0)), "Evicted", false),
        (|pod| (pod.rejection, pod.finished) = (note("Terminated"), true), "NodeShutdown", false),
        (|pod| (pod.rejection, pod.finished) = (note("UnexpectedAdmissionError"), true), "Refused", false),
        (|pod| (pod.rejection, pod.trainer) = (note("OutOfcpu"), exited(137)), "Refused", false),
        (|pod| (pod.disruption, pod.trainer) = (note("TerminationByKubelet"), exited(137)), "Evicted", false),
        (|pod| (pod.disruption, pod.gone) = (note("DeletionByTaintManager"), true), "NodeLost", false),
        (|pod| pod.unreachable_time = Some(0), "NodeLost", false),
        (|pod| (pod.rejection, pod.trainer) = (note("Evicted"), exited(137)), "StorageExceeded", true),
        (kill, "OutOfMemory", true),
        (|pod| pod.trainer = exited(139), "Signal", true),
    ];
    for (change, reason, charged) in cases {
        let mut story = Story::running("launcher: {agent: false}");
        story.pod(0).trainer = exited(1);
        change(story.pod(1));
        assert_eq!(
            story.settled().outcome(),
            (Phase::Restarting, reason, Some(1), charged.into(), (!charged).into())
        );
    }
}

#[test]
fn an_eviction_by_kueue_is_free() {
    let mut story = Story::running("failurePolicy: {maxRestarts: 0}");
    story.observed.admission = Some(Admission::Evicted("for a higher priority".into()));
    assert_eq!(story.after(1).outcome(), (Phase::Queued, "QueueEvicted", None, 0, 1));
}

#[test]
fn a_doubt_about_the_spec_is_one_event_a_run() {
    let mut story = Story::new("ttlSecondsAfterFinished: 60");
    let warnings = story.plan.as_ref().unwrap().warnings.clone();
    let first = story.after(0).status().clone();
    let [event] = &events(&TrainingJobStatus::default(), &first, &warnings)[..] else { panic!("not one") };
    assert!(event.warning && event.reason == "SuspectSpec" && event.note.contains("GitOps"), "{event:?}");
    story.start();
    assert_eq!(events(&first, story.status(), &warnings), []);
}

#[test]
fn only_a_change_that_nothing_acts_on_may_wait_to_be_saved() {
    fn change(story: &mut Story) -> Option<Urgency> {
        urgency(&story.status().clone(), story.after(1).status())
    }
    let mut story = Story::new("replicas: 2");
    assert_eq!(change(&mut story), Some(Urgency::High));
    story.make_pods();
    story.outcomes.secret = Some(SecretState::Present);
    assert_eq!(change(&mut story), None);
    story.pod(0).trainer = Trainer::Running;
    assert_eq!(change(&mut story), Some(Urgency::Low));
    story.pod(1).trainer = Trainer::Running;
    assert_eq!(change(&mut story), Some(Urgency::High));
}

#[test]
fn that_the_pods_exist_is_saved_at_once_where_no_survivor_could_show_it() {
    for spec in ["replicas: 1", "replicas: 2, launcher: {agent: false}"] {
        let mut story = Story::new(spec);
        story.make_pods();
        assert_eq!(urgency(&story.status().clone(), story.after(1).status()), Some(Urgency::High), "{spec}");
    }
}

#[test]
fn a_pod_that_went_before_its_making_was_saved_is_a_loss_once_the_ranks_have_started() {
    let mut story = Story::new("replicas: 2");
    story.make_pods();
    story.observed.pods.pop();
    story.pod(0).trainer = Trainer::Running;
    assert_eq!(story.settled().outcome(), (Phase::Restarting, "Deleted", Some(1), 0, 1));
}

#[test]
fn an_edit_before_the_pods_making_was_saved_does_not_forget_the_secret() {
    let mut story = Story::new("replicas: 2");
    story.make_pods();
    (story.job.generation, story.job.spec_hash) = (2, "b".into());
    let status = story.after(1).status();
    assert_eq!((status.run, status.progress.has_secret), (2, true));
}

#[test]
fn a_code_above_the_signals_is_an_exit() {
    let mut story = Story::running("launcher: {agent: false}");
    story.pod(1).trainer = exited(255);
    assert_eq!(story.settled().outcome(), (Phase::Restarting, "Error", Some(1), 1, 0));
}

#[test]
fn a_disruption_that_shows_a_second_late_still_takes_the_blame() {
    let mut story = Story::running("failurePolicy: {maxRestarts: 0}");
    story.pod(0).trainer = exited(1);
    story.after(0).pod(1).disruption = note("PreemptionByScheduler");
    assert_eq!(story.after(1).outcome(), (Phase::Restarting, "Preempted", Some(1), 0, 1));
}

#[test]
fn exit_codes_can_be_fatal_or_free_but_memory_is_never_free() {
    let policy = "failurePolicy: {fatalExitCodes: [2], freeExitCodes: [75, 137]}";
    for (cause, code, expected) in [
        (Cause::Exit, Some(2), (Phase::Failed, "Error", Some(1), 0, 0)),
        (Cause::Exit, Some(75), (Phase::Restarting, "Error", Some(1), 0, 1)),
        (Cause::OutOfMemory, Some(137), (Phase::Restarting, "OutOfMemory", Some(1), 1, 0)),
        (Cause::Unrunnable, None, (Phase::Failed, "Unrunnable", Some(1), 0, 0)),
        (Cause::Stopped, None, (Phase::Restarting, "Stopped", Some(1), 0, 1)),
        (Cause::Setup, None, (Phase::Restarting, "Setup", Some(1), 1, 0)),
        (Cause::Hang, None, (Phase::Restarting, "Hang", Some(1), 1, 0)),
        (Cause::Lost, None, (Phase::Restarting, "ReplicaLost", Some(1), 1, 0)),
    ] {
        let mut story = Story::running(policy);
        story.agents_report(cause, code);
        assert_eq!(story.settled().outcome(), expected);
    }
}

#[test]
fn kubelet_refusals_back_off_and_are_free_ten_times() {
    let mut story = Story::new("");
    let mut waits = Vec::new();
    for _ in 0..11 {
        let before = story.now;
        story.make_pods();
        waits.push(story.now - before);
        story.each(|pod| (pod.rejection, pod.finished) = (note("UnexpectedAdmissionError"), true));
        story.decide(5);
    }
    assert_eq!(story.outcome(), (Phase::Restarting, "Refused", Some(0), 1, 10));
    assert!(story.status().message.contains("node0") && story.status().failures.len() == 5);
    assert!(waits[3..9].is_sorted() && waits[10] >= 150 && waits[10] <= 300, "{waits:?}");
}

#[test]
fn ten_minutes_of_running_clear_the_back_off() {
    let mut story = Story::running("failurePolicy: {maxRestarts: 9}");
    for _ in 0..4 {
        story.agents_report(Cause::Exit, Some(1));
        story.settled().start();
    }
    story.after(600).agents_report(Cause::Exit, Some(1));
    story.decide(0);
    assert!(creates(&story.decide(3)));
}

#[test]
fn ten_minutes_before_a_restart_in_place_clear_the_back_off_too() {
    let mut story = Story::running("");
    story.job.status.progress.setbacks = 7;
    let counters = Counters { starts: 2, restarts: 1, ..Counters::default() };
    let report = Report { counters, started_at: Some(story.now + 600), ..Report::default() };
    story.pod(0).report = Some(Box::new(report));
    assert_eq!(story.after(601).status().progress.setbacks, 0);
}

#[test]
fn pods_that_are_deleted_as_soon_as_they_are_made_come_back_ever_later() {
    let mut story = Story::new("");
    for _ in 0..8 {
        story.make_pods();
        story.each(|pod| (pod.gone, pod.node) = (true, None));
        story.decide(0);
    }
    assert_eq!(story.outcome(), (Phase::Restarting, "Deleted", Some(0), 0, 8));
    assert!(story.seconds_until_pods().unwrap() >= 64);
}

#[test]
fn a_force_deleted_pod_holds_up_the_next_gang_after_it_is_forgotten() {
    let mut story = Story::running("");
    (story.pod(0).trainer, story.pod(1).gone) = (exited(143), true);
    story.pod(1).deletion_time = Some(story.now);
    assert!(!creates(&story.decide(0)));
    story.observed.pods.clear();
    story.job.spec_hash = "edited".into();
    story.job.generation += 1;
    assert!(!creates(&story.decide(29)));
    assert!(creates(&story.decide(1)));
}

#[test]
fn restarts_in_place_are_recorded_once() {
    let mut story = Story::running("");
    let failure = Failure {
        time: 1001,
        cause: Cause::Signal,
        exit_code: Some(137),
        replica: Some(1),
        charged: true,
        ..Failure::default()
    };
    let counters = Counters { starts: 2, restarts: 1, ..Counters::default() };
    story.pod(0).report = Some(Box::new(Report { counters, recovered: vec![failure], ..Report::default() }));
    assert_eq!(story.after(1).after(1).outcome(), (Phase::Running, "Signal", Some(1), 1, 0));
    assert_eq!((story.status().failures.len(), story.status().attempt), (1, 1));
}

#[test]
fn a_dead_nodes_pod_holds_up_the_next_gang_only_for_a_set_time() {
    let mut story = Story::running("");
    let now = story.now;
    story.pod(1).unreachable_time = Some(now);
    assert_eq!(story.after(44).status().phase, Some(Phase::Running));
    assert!(matches!(&story.decide(1)[..], [Action::Delete(pods)] if pods.len() == 2));
    story.each(|pod| pod.deletion_time = Some(now + 75));
    story.pod(0).trainer = exited(143);
    assert!(!creates(&story.decide(59)));
    assert_eq!(story.wake, Some(now + 105));
    assert!(creates(&story.decide(1)));
}

/// Kubernetes marks nothing on a pod that was not ready when its node died.
#[test]
fn a_lost_pod_that_never_shows_its_end_has_lost_its_node() {
    let mut story = Story::running("failurePolicy: {maxRestarts: 0}");
    story.agents_report(Cause::Lost, None);
    *story.pod(1) = Pod { trainer: Trainer::Running, finished: false, report: None, ..story.pod(1).clone() };
    assert_eq!(story.after(0).after(44).status().phase, Some(Phase::Running));
    assert_eq!(story.after(1).outcome(), (Phase::Restarting, "NodeLost", Some(1), 0, 1));
}

#[test]
fn pods_of_an_earlier_job_of_the_name_are_awaited_but_not_deleted() {
    let mut story = Story::new("");
    story.observed.pods.push(Arc::new(Pod {
        job_uid: "older".into(),
        run: 7,
        trainer: Trainer::Running,
        ..Pod::default()
    }));
    assert_eq!(story.decide(0), []);
    assert!(story.status().message.contains("earlier pods"));
    story.pod(0).trainer = exited(143);
    assert!(creates(&story.decide(1)));
}

#[test]
fn a_start_timeout_is_free_only_if_the_scheduler_was_the_cause() {
    for (node, expected) in [(None, ("Unschedulable", 0, 1)), (Some("n".into()), ("StartTimeout", 1, 0))] {
        let mut story = Story::new("replicas: 2, failurePolicy: {startTimeoutSeconds: 60}");
        story.make_pods();
        (story.pod(1).node, story.pod(1).trainer) = (node, Trainer::Waiting(Some("the reason".into())));
        assert!(story.after(1).status().message.contains("the reason"));
        assert_eq!(
            story.after(59).outcome(),
            (Phase::Restarting, expected.0, Some(1), expected.1, expected.2)
        );
    }
}

#[test]
fn a_pod_that_was_scheduled_late_has_the_whole_timeout_to_start() {
    let mut story = Story::new("replicas: 2, failurePolicy: {startTimeoutSeconds: 60}");
    story.make_pods();
    story.pod(1).scheduled_time = Some(story.now + 59);
    assert_eq!(story.after(118).outcome(), (Phase::Starting, "", None, 0, 0));
    assert_eq!(story.after(1).outcome(), (Phase::Restarting, "StartTimeout", Some(0), 1, 0));
}

#[test]
fn the_deadline_does_not_count_time_suspended() {
    let mut story = Story::running("activeDeadlineSeconds: 100");
    story.job.controls.suspend = true;
    story.after(59).each(|pod| pod.trainer = exited(143));
    assert_eq!(story.after(5000).outcome(), (Phase::Suspended, "", None, 0, 0));
    story.job.controls.suspend = false;
    story.start();
    assert_eq!(story.after(38).status().phase, Some(Phase::Running));
    assert!(matches!(&story.decide(1)[..], [Action::Stop(pods)] if pods.len() == 2));
    assert_eq!(failure(story.status()), Some(Reason::DeadlineExceeded));
}

#[test]
fn the_annotation_restarts_a_running_job_and_reruns_a_finished_one() {
    let mut story = Story::running("");
    story.job.restart_request = Some("1".into());
    assert_eq!(story.after(1).outcome(), (Phase::Restarting, "", None, 0, 1));
    story.start();
    story.each(|pod| pod.trainer = exited(0));
    assert_eq!(story.after(1).after(1).status().phase, Some(Phase::Succeeded));
    story.job.restart_request = Some("2".into());
    let status = story.after(1).status();
    assert_eq!(
        (status.run, status.attempt, status.disruptions, status.completion_time.is_none()),
        (2, 1, 0, true)
    );
}

#[test]
fn a_spec_that_no_longer_plans_does_not_end_a_started_attempt() {
    let mut story = Story::running("");
    story.plan = Err(vec![Problem { field: "spec.x".into(), message: "new rule".into() }]);
    assert_eq!(story.decide(1), []);
    assert!(story.status().message.ends_with("next needs new pods: spec.x: new rule"));
    story.each(|pod| pod.gone = true);
    assert_eq!(story.after(1).after(1).status().message, "spec.x: new rule");
    assert_eq!(failure(story.status()), Some(Reason::InvalidSpec));
}

#[test]
fn a_missing_pod_counts_only_once_a_live_read_confirms_it() {
    let mut story = Story::running("");
    story.observed.pods.pop();
    story.observed.live = false;
    assert_eq!(story.decision(), Err(Query::LiveView));
    story.observed.live = true;
    assert!(!creates(&story.decide(0)));
    assert_eq!(story.outcome(), (Phase::Restarting, "Deleted", Some(1), 0, 1));
}

/// A status as the first release stores it. Every later operator must carry on from it.
#[test]
fn a_stored_status_carries_on_undisturbed() {
    let mut story = Story::running("");
    let at = "1970-01-01T00:16:00Z";
    let ready = json!({"type": "Ready", "status": "True", "reason": "Running", "message": "All ranks are running", "lastTransitionTime": at, "observedGeneration": 1});
    let held = json!([{"kind": "Service", "name": story.plan.as_ref().unwrap().identity.leader_service()}]);
    let stored = json!({
        "phase": "Running", "message": "All ranks are running", "launcher": "PerDevice", "processes": 2, "accelerator": "CPU",
        "ready": "2/2", "run": 1, "attempt": 1, "restarts": 0, "disruptions": 0, "startTime": at, "observedGeneration": 1,
        "specHash": "a", "conditions": [ready],
        "progress": {
            "stage": "Created", "replicas": 2, "agent": true, "runningTime": at, "setbacks": 0, "starts": 1, "excused": 0,
            "activeSeconds": 0, "activeTime": at, "held": held,
        },
    });
    story.job.status = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(story.decide(1), []);
    assert_eq!((story.status().progress.stage, json!(story.status())), (Stage::Created, stored));
}

#[test]
fn a_restart_in_place_says_what_it_is_waiting_for() {
    use crate::protocol::{Awaited, RestartWait};
    let mut story = Story::running("");
    let restart_wait = Some(RestartWait { replica: 1, awaited: Awaited::Sidecar, port: 8080 });
    story.pod(0).report = Some(Box::new(Report { restart_wait, ..Report::default() }));
    assert_eq!(
        story.after(1).status().message,
        "Restarting in place, and waiting for a sidecar of replica 1 to listen on port 8080 again"
    );
}

#[test]
fn without_the_agent_rank_zero_alone_can_decide_success() {
    for (policy, replica, phase) in
        [("RankZero", 0, Phase::Succeeded), ("RankZero", 1, Phase::Running), ("AllRanks", 0, Phase::Running)]
    {
        let mut story = Story::running(&format!("command: [], successPolicy: {policy}"));
        story.pod(replica).trainer = exited(0);
        assert_eq!(story.after(1).status().phase, Some(phase), "{policy} {replica}");
    }
}
