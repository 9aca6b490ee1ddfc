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
    gang.all_say(&ToLeader::Halted);
    report(gang.all_say(&ToLeader::Prepared)).recovered.pop().unwrap()
}

#[test]
fn a_hang_waits_ten_seconds_for_stacks_and_a_crash_not_at_all() {
    let mut gang = Running::new(orders(2));
    gang.stacks[1] = None;
    assert_eq!(
        (gang.all_say(&ToLeader::Quiet(true)), gang.after(9), gang.after(1)),
        (None, None, Some(ToMember::Halt))
    );
    assert_eq!(gang.leader.take_stacks().unwrap().1.unanswered, [1]);
    restarted(&mut gang);
    gang.after(60);
    gang.step(failed(0, Cause::Exit, Some(0), 1));
    assert_eq!(gang.after(2), Some(ToMember::Halt));
}

#[test]
fn the_stacks_at_a_timeout_explain_a_failure_for_two_minutes() {
    for (seconds, culprit) in [(117, 1), (120, 0)] {
        let mut gang = with_rank_1_stuck(Running::new(orders(2)));
        gang.step(Event::Said(first(0), ToLeader::TimedOut));
        gang.stacks = [0, 1].map(|_| Some(Stacks::default()));
        assert_eq!(gang.after(seconds), None);
        gang.step(failed(0, Cause::Exit, Some(0), 1));
        gang.after(2);
        gang.all_say(&ToLeader::Stopping(Activity::Still));
        let failure = restarted(&mut gang);
        assert_eq!((failure.rank, failure.culprit()), (Some(0), Some(first(culprit))));
        assert_eq!(gang.early_kills, culprit);
    }
}

#[test]
fn the_pod_of_a_rank_that_hangs_twice_is_replaced() {
    let mut gang = with_rank_1_stuck(Running::new(replaceable()));
    assert_eq!(gang.all_say(&ToLeader::Quiet(true)), Some(ToMember::Halt));
    restarted(&mut gang);
    gang.step(Event::Polled);
    assert!(matches!(
        gang.all_say(&ToLeader::Quiet(true)),
        Some(ToMember::Pause(Failure { cause: Cause::Hang, .. }))
    ));
    gang.after(4);
    gang.all_say(&ToLeader::Stopping(Activity::Still));
    gang.all_say(&ToLeader::Halted);
    gang.arrives(SECOND_OF_1, Arrival::default());
    assert_eq!(report(gang.all_say(&ToLeader::Prepared)).replacements, 1);
    assert_eq!(gang.early_kills, 1);
}
