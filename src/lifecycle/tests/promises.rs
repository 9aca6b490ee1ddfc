//! Never two gangs, never a wrong verdict, and never the same work twice.

use super::*;
use crate::api::{Held, HeldKind};

const LONG_GRACE: &str = "podTemplate: {spec: {terminationGracePeriodSeconds: 120}}";

#[test]
fn a_grace_period_that_had_begun_is_waited_out_after_a_force_deletion() {
    let mut story = Story::running(LONG_GRACE);
    story.pod(1).deletion_time = Some(story.now + 120);
    story.after(0).pod(0).trainer = exited(143);
    story.pod(1).gone = true;
    story.after(5).observed.pods.clear();
    assert_eq!(story.seconds_until_pods(), Some(145));
}

#[test]
fn a_pod_that_vanished_while_nobody_watched_has_its_whole_grace_period() {
    type Change = fn(&mut Story);
    let changes: [Change; 3] = [
        |story| story.pod(1).gone = true,
        |story| story.observed.pods.truncate(1),
        |story| {
            story.pod(1).deletion_time = Some(story.now + 120);
            story.after(0).observed.pods.truncate(1);
        },
    ];
    for change in changes {
        let mut story = Story::running(LONG_GRACE);
        change(&mut story);
        story.pod(0).trainer = exited(143);
        story.after(0).observed.pods.clear();
        assert_eq!(story.seconds_until_pods(), Some(150));
    }
}

#[test]
fn a_restart_just_after_a_cut_waits_until_the_cut_off_agent_has_given_up() {
    let mut story = Story::running("");
    story.job.restart_request = Some("1".into());
    story.after(0).pod(0).trainer = exited(143);
    story.pod(1).deletion_time = Some(story.now + 30);
    assert_eq!(story.seconds_until_pods(), Some(60 + 30 + 5));
}

#[test]
fn pods_that_were_seen_to_end_hold_nothing_up() {
    let mut story = Story::running(LONG_GRACE);
    story.pod(1).deletion_time = Some(story.now + 120);
    story.after(0).each(|pod| (pod.trainer, pod.gone) = (exited(143), true));
    assert_eq!(story.seconds_until_pods(), Some(0));
    assert_eq!(story.status().progress.stopping, None);
}

#[test]
fn a_pod_that_is_only_late_to_show_its_end_leaves_the_blame_with_the_rank() {
    let mut story = Story::running("failurePolicy: {maxRestarts: 0}");
    let slow = story.pod(0).clone();
    story.agents_report(Cause::Exit, Some(1));
    *story.pod(0) = slow;
    story.settled().agents_report(Cause::Exit, Some(1));
    assert_eq!(story.after(0).outcome(), (Phase::Failed, "Error", Some(1), 0, 0));
}

#[test]
fn success_that_shows_just_after_a_stop_is_still_success() {
    type Stop = fn(&mut Story);
    let stops: [Stop; 3] = [
        |story| story.job.controls.suspend = true,
        |story| story.pod(1).deletion_time = Some(story.now + 30),
        |story| story.observed.admission = Some(Admission::Evicted(String::new())),
    ];
    for stop in stops {
        let mut story = Story::running("");
        stop(&mut story);
        story.after(0).each(|pod| (pod.trainer, pod.gone) = (exited(0), true));
        assert!(!creates(&story.decide(1)));
        assert_eq!(story.outcome(), (Phase::Succeeded, "", None, 0, 0));
        assert_eq!(story.status().attempt, 1);
    }
}

#[test]
fn a_late_success_does_not_swallow_a_request_to_restart() {
    for deleted_first in [false, true] {
        let mut story = Story::running("");
        story.pod(1).deletion_time = deleted_first.then_some(story.now + 30);
        story.after(0).job.restart_request = Some("1".into());
        story.after(0).each(|pod| pod.trainer = exited(0));
        assert!(story.seconds_until_pods().is_some());
    }
}

#[test]
fn without_the_agent_an_exit_0_after_a_stop_proves_nothing() {
    let mut story = Story::running("launcher: {agent: false}");
    story.job.controls.suspend = true;
    story.after(0).each(|pod| pod.trainer = exited(0));
    assert_eq!(story.after(1).status().phase, Some(Phase::Suspended));
}

#[test]
fn a_hash_that_differs_with_no_edit_is_adopted() {
    let mut story = Story::running("");
    story.job.spec_hash = "spelt otherwise".into();
    assert_eq!(story.decide(1), []);
    story.each(|pod| pod.trainer = exited(0));
    story.after(1).job.spec_hash = "and again".into();
    let status = story.after(1).status();
    assert_eq!((status.phase, status.run), (Some(Phase::Succeeded), 1));
    assert_eq!(status.spec_hash.as_deref(), Some("and again"));
}

#[test]
fn pods_that_no_job_owns_are_named_and_a_finished_one_is_not_run_again() {
    for (trainer, waits) in [(Trainer::Running, true), (exited(0), true), (exited(1), false)] {
        let mut story = Story::new("");
        story.observed.pods.push(Arc::new(Pod { name: "demo-0-left".into(), trainer, ..Pod::default() }));
        assert_eq!(creates(&story.decide(0)), !waits);
        assert_eq!(story.status().message.contains("delete demo-0-left"), waits);
        story.observed.pods.clear();
        assert!(creates(&story.decide(1)));
    }
}

#[test]
fn a_restored_running_job_names_the_restored_pods_that_hold_it_up() {
    let mut story = Story::running("");
    story.each(|pod| pod.job_uid = "".into());
    assert_eq!(story.seconds_until_pods(), None);
    assert!(story.status().message.contains("delete demo-0, demo-1"), "{}", story.status().message);
}

#[test]
fn a_job_that_is_being_restored_waits_for_its_status() {
    let mut story = Story::new("");
    story.job.restore = Some(Restore::AwaitStatus(story.now + 60));
    assert_eq!((story.decide(0), story.status(), story.wake), (vec![], &Default::default(), Some(1060)));
    assert_eq!(story.seconds_until_pods(), Some(60));
}

#[test]
fn only_new_pods_wait_for_a_workload_that_cannot_be_read() {
    let unreadable = || {
        let mut story = Story::running("");
        story.observed.admission = Some(Admission::Unknown("forbidden".into()));
        story
    };
    let mut story = unreadable();
    assert_eq!((story.decide(1), story.outcome()), (vec![], (Phase::Running, "", None, 0, 0)));
    assert!(story.status().message.ends_with("Workload: forbidden") && story.wake.is_some());
    story.each(|pod| pod.trainer = exited(0));
    assert_eq!(story.after(1).status().phase, Some(Phase::Succeeded));

    let mut story = unreadable();
    story.job.controls.suspend = true;
    assert!(matches!(&story.decide(1)[..], [Action::Delete(pods)] if pods.len() == 2));

    let mut story = unreadable();
    story.agents_report(Cause::Exit, Some(1));
    assert_eq!(story.seconds_until_pods(), None);
    assert_eq!(story.outcome(), (Phase::Restarting, "Error", Some(1), 1, 0));
    assert!(story.status().message.ends_with("Workload: forbidden"));
    story.observed.admission = Some(Admission::Admitted);
    assert!(creates(&story.decide(1)));
}

#[test]
fn a_job_that_names_no_queue_any_more_obeys_its_workload_until_it_has_given_it_back() {
    let mut story = Story::running("");
    let workload = Held { kind: HeldKind::Workload, name: "w".into() };
    story.job.status.progress.held.push(workload.clone());
    assert_eq!(story.job.workload(story.plan.as_ref().ok()), Some(workload.clone()));

    story.observed.admission = Some(Admission::Evicted(String::new()));
    story.after(0).each(|pod| pod.trainer = exited(143));
    assert_eq!(story.job.workload(story.plan.as_ref().ok()), None);
    story.observed.admission = None;
    assert_eq!(story.decide(1).pop(), Some(Action::Release(vec![workload.clone()])));
    story.outcomes.released = vec![workload];
    assert!(creates(&story.decide(0)));
}

#[test]
fn a_running_pod_keeps_its_grace_period_through_a_change_of_the_site_and_of_the_policy() {
    let mut story = Story::running(LONG_GRACE);
    story.plan = Ok(planned("replicas: 2"));
    assert_eq!(story.decide(1), []);

    let edited = planned("replicas: 2, failurePolicy: {maxRestarts: 9}");
    story.plan = Ok(edited.clone());
    let [Action::PatchPolicy(pods)] = &story.decide(1)[..] else { panic!("no patch") };
    let policy = pods[0].edited_policy(&edited.policy).unwrap();
    assert_eq!((policy.max_restarts, policy.grace_seconds), (9, 120));
}

#[test]
fn a_slow_start_makes_its_objects_again_and_new_keys_get_new_pods_for_free() {
    let mut story = Story::new("replicas: 2");
    story.make_pods();
    let checks: Vec<_> = (1..150).filter(|_| story.decide(1) == [Action::EnsureSupportingObjects]).collect();
    assert_eq!(checks, [20, 40, 80, 140]);

    story.outcomes.secret = Some(SecretState::Replaced);
    assert!(matches!(&story.decide(0)[..], [Action::Delete(pods)] if pods.len() == 2));
    assert_eq!((story.outcome(), story.status().attempt), ((Phase::Starting, "", None, 0, 0), 2));
}

#[test]
fn a_gang_that_is_half_made_when_the_agent_changes_is_made_afresh() {
    let mut story = Story::new("replicas: 2");
    story.make_pods();
    story.observed.pods.truncate(1);
    assert_eq!(story.decide(0), [Action::Create(vec![1])]);
    story.pod(0).agent_image = Some("muster:earlier".into());
    assert!(matches!(&story.decide(0)[..], [Action::Delete(_)]));
    assert_eq!((story.outcome(), story.status().attempt), ((Phase::Starting, "", None, 0, 0), 2));
}

#[test]
fn a_start_too_brief_to_be_seen_is_counted_and_one_that_cannot_have_happened_is_not() {
    type End = fn(&mut Pod);
    let cases: [(bool, End, u32); 5] = [
        (true, |pod| pod.gone = true, 1),
        (false, |pod| pod.trainer = exited(143), 1),
        (true, |pod| (pod.gone, pod.node) = (true, None), 0),
        // An agent that had started its ranks would have left a report.
        (true, |pod| pod.trainer = exited(143), 0),
        (false, |pod| pod.trainer = Trainer::Ended(Box::new(Exit { time: NEVER, ..Exit::default() })), 0),
    ];
    for (agent, end, starts) in cases {
        let mut story = Story::new(&format!("replicas: 2, launcher: {{agent: {agent}}}"));
        story.make_pods();
        story.job.controls.suspend = true;
        story.after(0).each(end);
        assert_eq!(story.after(1).after(1).status().progress.starts, starts, "agent: {agent}");
    }
}

#[test]
fn a_start_that_only_a_stopping_member_shows_is_counted() {
    let mut story = Story::new("replicas: 2");
    story.make_pods();
    story.job.controls.suspend = true;
    story.after(0).pod(0).trainer = exited(143);
    story.pod(1).trainer = Trainer::Running;
    assert_eq!(story.after(1).status().progress.starts, 1);
}

#[test]
fn a_free_restart_in_place_that_is_heard_of_late_adds_to_the_operators() {
    let mut story = Story::running("");
    story.pod(1).deletion_time = Some(story.now + 30);
    let counters = Counters { starts: 2, disruptions: 1, ..Counters::default() };
    story.after(0).pod(0).report = Some(Box::new(Report { counters, ..Report::default() }));
    assert_eq!(story.after(1).after(1).status().disruptions, 2);
}

#[test]
fn a_pod_that_is_killed_whole_for_memory_keeps_its_last_lines() {
    for agent in [true, false] {
        let mut story = Story::running(&format!("launcher: {{agent: {agent}}}"));
        let (report, message) = if agent { (Some("step 7"), "") } else { (None, "step 7") };
        let exit = Exit { code: 137, out_of_memory: true, message: message.into(), ..Exit::default() };
        story.pod(1).trainer = Trainer::Ended(Box::new(exit));
        story.pod(1).report =
            report.map(|lines| Box::new(Report { last_lines: lines.into(), ..Report::default() }));
        assert!(story.settled().status().message.ends_with("ran out of memory: step 7"));
    }
}

#[test]
fn no_time_that_a_pod_reports_can_overflow() {
    for time in [i64::MIN, i64::MAX] {
        let mut story = Story::running("");
        let counters = Counters { starts: 2, restarts: 1, ..Counters::default() };
        let recovered = vec![Failure { time, ..Failure::default() }];
        let report = Report { counters, started_at: Some(time), recovered, ..Report::default() };
        story.pod(0).report = Some(Box::new(report));
        assert_eq!(story.after(1).status().restarts, 1);
    }
}
