//! What the status shows of the training, and of a hang.

use super::*;
use crate::api::FailureRecord;
use crate::lifecycle::false_starts;
use crate::protocol::CatchUp;
use crate::protocol::{Outcome, Point, Sample, Series, Suspect};

fn sample(time: Seconds, step: u64, loss: &str) -> Option<Box<Sample>> {
    let metrics = [("loss".into(), loss.into())].into();
    Some(Box::new(Sample { time, step: Some(step), total_steps: Some(200), metrics, ..Sample::default() }))
}

#[test]
fn the_last_sample_outlives_its_pods_and_goes_into_the_history() {
    let mut story = Story::running("");
    story.pod(0).sample = sample(5, 50, "nan");
    assert_eq!(story.after(1).status().message, "Running, but the loss is NaN");
    story.pod(1).sample = sample(6, 200, "0.123456").map(|last| Sample { is_saved: true, ..*last }.into());
    story.each(|pod| pod.trainer = exited(0));
    story.after(1).observed.pods.clear();
    let training = story.after(1).status().training.clone().unwrap();
    assert_eq!([training.progress.unwrap(), training.loss.unwrap()], ["100%", "0.1235"]);

    story.job.restart_request = Some("again".into());
    let status = story.after(1).status();
    assert_eq!((status.run, &status.training), (2, &None));
    assert_eq!((status.history[0].step, status.history[0].phase), (Some(200), Some(Phase::Succeeded)));
}

/// A sample of 28 metrics that all have this value, of which the tracked one sorts last.
fn crowded(time: Seconds, step: u64, value: &str) -> Sample {
    let names = (0..27).map(|index| format!("accuracy_of_class_{index}")).chain(["val_loss".into()]);
    let mut series = Series { name: "val_loss".into(), ..Series::default() };
    (1..=step).for_each(|step| series.add(Point(step, value.into())));
    let metrics = names.map(|name| (name, value.into())).collect();
    Sample { time, step: Some(step), metrics, series: Some(series), ..Sample::default() }
}

/// The status once replica 1 has exited 0 with this message, while the leader is still as it was last polled.
fn training_after(message: &str) -> crate::api::Training {
    let mut story = Story::running("");
    story.pod(0).sample = Some(crowded(5, 50, "0.75").into());
    story.after(1);
    let pod = story.pod(1);
    pod.trainer = exited(0);
    (pod.report, pod.sample) = (Report::decode(message).map(Box::new), Sample::decode(message).map(Box::new));
    let status = story.after(1).after(1).status();
    assert_eq!(status.phase, Some(Phase::Succeeded));
    status.training.clone().unwrap()
}

#[test]
fn a_job_that_has_succeeded_shows_final_values_or_none_with_any_number_of_containers() {
    let report = Report { outcome: Outcome::Succeeded, started_at: Some(1_800_000_000), ..Report::default() };
    let present = report.encode(&crowded(6, 200, "0.123456789012345"));
    let of_0_2_0 =
        String::from_iter(present.split_inclusive('\n').filter(|line| !line.starts_with("result ")));
    for (message, most_with_result) in [(present, 32), (of_0_2_0, 6)] {
        for containers in 1..=100 {
            let training = training_after(&message[..message.len().min((12 << 10) / containers)]);
            let best = training.best.iter().map(|best| &best.value);
            assert!(training.metrics.values().chain(best).all(|value| value != "0.75"), "{containers}");
            assert!(
                containers > most_with_result || training.metrics.contains_key("val_loss"),
                "{containers}"
            );
            assert!(containers > 6 || training.metrics.len() == 28, "{containers}");
        }
    }
}

#[test]
fn a_message_from_mid_training_gives_no_final_value_and_a_silent_last_attempt_keeps_the_earlier_ones() {
    assert_eq!(training_after(&Report::default().encode(&crowded(6, 60, "0.5"))).metrics.len(), 0);
    let counters = Counters { starts: 2, ..Counters::default() };
    let success = Report { counters, outcome: Outcome::Succeeded, ..Report::default() };
    assert_eq!(training_after(&success.encode(&Sample::default())).metrics["val_loss"], "0.75");
}

#[test]
fn a_hang_counts_against_its_suspects_node_and_its_time_down_is_not_time_run() {
    let mut story = Story::running("");
    story.job.status.progress.starts = 1;
    let location = "in load (data.py:3)".into();
    let suspect = Suspect { rank: Some(1), replica: 1, blamed: true, location, ..Suspect::default() };
    let mut report = Report::default();
    for restarts in 1..=2 {
        let (time, suspect) = (story.now + 90, Some(suspect.clone().into()));
        let hang = Failure { time, cause: Cause::Hang, charged: true, suspect, ..Failure::default() };
        report.recovered.push(Failure { down_seconds: Some(10), ..hang });
        report.counters = Counters { starts: restarts + 1, restarts, ..Counters::default() };
        report.started_at = Some(time + 10);
        story.pod(0).report = Some(report.clone().into());
        story.after(100);
    }
    let expected = "Running again, avoiding node1, after the gang hung: the suspect is rank 1 on node1, in load (data.py:3)";
    assert_eq!((&*story.status().message, story.status().progress.ran_seconds), (expected, Some(180)));
}

#[test]
fn a_failure_gets_the_losses_of_the_start_that_followed_it_and_keeps_them() {
    let mut story = Story::running("");
    story.job.status.progress.starts = 1;
    let time = story.now + 90;
    let crash =
        Failure { time, cause: Cause::Exit, charged: true, down_seconds: Some(2), ..Failure::default() };
    let counters = Counters { starts: 2, restarts: 1, ..Counters::default() };
    let report = Report { counters, recovered: vec![crash], started_at: Some(time + 2), ..Report::default() };
    story.pod(0).report = Some(report.into());
    story.after(100);
    let mut losses_after = |start_time, seconds, steps| {
        let catch_ups = vec![CatchUp { start_time, seconds, steps }];
        story.pod(0).sample = Some(Sample { catch_ups, ..*sample(start_time + 30, 70, "1").unwrap() }.into());
        let failure = &story.after(60).status().failures[0];
        (failure.lost_seconds, failure.lost_steps)
    };
    assert_eq!(losses_after(time + 2, 5, 3), (Some(7), Some(3)));
    assert_eq!(losses_after(time + 2, 30, 19), (Some(32), Some(19)));
    assert_eq!(losses_after(time + 100, 4, 0), (Some(32), Some(19)), "a start after a resize");
}

#[test]
fn only_the_agents_can_tell_that_a_failure_came_before_a_step() {
    let failure = |charged, false_start| FailureRecord { charged, false_start, ..FailureRecord::default() };
    let (early, late, free) = (failure(true, Some(true)), failure(true, None), failure(false, None));
    assert_eq!(false_starts(None, &[early.clone(), late.clone()]), 0);
    assert_eq!(false_starts(None, &[early.clone(), late, early.clone(), free, early]), 2);
}
