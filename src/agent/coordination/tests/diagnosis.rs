//! When the leader takes the stacks, how long it waits for them, and what a suspect changes.

use serde_json::json;

use super::*;

/// Rank 0 waits in a collective, and rank 1 is in its loader.
fn with_rank_1_stuck(mut gang: Running) -> Running {
    gang.stacks = [(0, "torch/distributed/distributed_c10d.py"), (1, "data.py")].map(|(rank, file)| {
        let group = json!({"ranks": [{"rank": rank, "replica": rank}], "frames": [{"file": file}]});
        serde_json::from_value(json!({"groups": [group]})).unwrap()
    });
    gang
}

fn restarted(gang: &mut Running) -> Failure {
    gang.all_say(&Up::Halted);
    report(gang.all_say(&Up::Prepared)).recovered.pop().unwrap()
}

#[test]
fn a_hang_waits_ten_seconds_for_stacks_and_a_crash_not_at_all() {
    let mut gang = Running::new(orders(2));
    gang.stacks[1] = None;
    assert_eq!(
        (gang.all_say(&Up::Quiet(true)), gang.after(9), gang.after(1)),
        (None, None, Some(Down::Halt))
    );
    assert_eq!(gang.leader.take_stacks().unwrap().1.unanswered, [1]);
    restarted(&mut gang);
    gang.after(60);
    gang.step(failed(0, Cause::Exit, Some(0), 1));
    assert_eq!(gang.after(2), Some(Down::Halt));
    assert_eq!(gang.hangs, 1, "ranks that outlive a crash keep their time");
}

#[test]
fn survivors_that_wait_for_a_crashed_rank_have_hung_unless_they_have_started_again() {
    for (when, hangs) in [("in time", 1), ("while halting", 1), ("after the restart", 0)] {
        let mut gang = with_rank_1_stuck(Running::new(orders(2)));
        let mut waiting = gang.stacks[0].take();
        let mut answer = |gang: &mut Running, now: &str| {
            if let Some(stacks) = waiting.take_if(|_| now == when) {
                gang.step(Event::Said(first(0), Up::Inspected(1, stacks)));
            }
        };
        gang.stacks[1] = Some(Stacks::default());
        gang.step(failed(1, Cause::Exit, Some(1), 1));
        gang.after(1);
        answer(&mut gang, "in time");
        assert_eq!(gang.hangs, 0, "no rank has been told to stop yet");
        assert_eq!(gang.after(1), Some(Down::Halt));
        answer(&mut gang, "while halting");
        restarted(&mut gang);
        answer(&mut gang, "after the restart");
        gang.all_say(&Up::Finished { ranks: 0 });
        assert_eq!(gang.hangs, hangs, "{when}");
    }
}

#[test]
fn news_of_a_save_is_passed_on_sparingly_and_only_after_a_hang() {
    let mut gang = Running::new(orders(2));
    assert_eq!(gang.all_say(&Up::Quiet(true)), Some(Down::Halt));
    gang.after(1);
    gang.all_say(&Up::Writing);
    assert_eq!(gang.hangs, 2);
    restarted(&mut gang);
    gang.after(1);
    gang.all_say(&Up::Writing);
    assert_eq!(gang.hangs, 2);
}

#[test]
fn the_stacks_at_a_timeout_explain_a_failure_for_two_minutes() {
    for (seconds, culprit) in [(117, 1), (120, 0)] {
        let mut gang = with_rank_1_stuck(Running::new(orders(2)));
        gang.step(Event::Said(first(0), Up::TimedOut));
        gang.stacks = [0, 1].map(|_| Some(Stacks::default()));
        assert_eq!(gang.after(seconds), None);
        gang.step(failed(0, Cause::Exit, Some(0), 1));
        gang.after(2);
        let failure = restarted(&mut gang);
        assert_eq!((failure.rank, failure.culprit()), (Some(0), Some(first(culprit))));
        assert_eq!(gang.hangs, culprit);
    }
}

#[test]
fn the_pod_of_a_rank_that_hangs_twice_is_replaced() {
    let mut gang = with_rank_1_stuck(Running::new(replaceable()));
    assert_eq!(gang.all_say(&Up::Quiet(true)), Some(Down::Halt));
    restarted(&mut gang);
    gang.step(Event::Polled);
    assert!(matches!(gang.all_say(&Up::Quiet(true)), Some(Down::Pause(Failure { cause: Cause::Hang, .. }))));
    gang.all_say(&Up::Halted);
    gang.arrives(SECOND_OF_1, Arrival::default());
    assert_eq!(report(gang.all_say(&Up::Prepared)).replacements, 1);
    assert_eq!(gang.hangs, 2);
}
