//! Whom the leader blames for a failure, how long it waits to decide, and what that means for the pod.

use super::*;

#[test]
fn the_likelier_culprit_is_blamed_and_otherwise_the_first() {
    use Cause::{Exit, OutOfMemory, Signal};
    for (earlier, later, blamed) in [
        ((Exit, Some(0), 1), (Exit, Some(1), 3), 0),
        ((Exit, Some(0), 1), (Signal, Some(1), 139), 1),
        ((Signal, Some(0), 134), (Signal, Some(1), 139), 0),
        ((Signal, Some(0), 134), (OutOfMemory, Some(1), 137), 1),
        ((OutOfMemory, Some(0), 1), (OutOfMemory, Some(1), 137), 1),
        ((Exit, None, 1), (Exit, Some(1), 1), 1),
        ((Exit, Some(0), 1), (Signal, Some(1), 134), 0),
        ((Exit, None, 2), (Signal, None, 134), 0),
        ((Exit, Some(0), 2), (Signal, Some(1), 139), 0),
        ((Exit, Some(0), 75), (Signal, Some(1), 139), 0),
        ((Exit, Some(0), 2), (Signal, Some(1), 137), 1),
        ((Exit, Some(0), 75), (OutOfMemory, Some(1), 137), 1),
    ] {
        let mut gang = Running::new(orders(2));
        gang.policy.in_place = false;
        gang.step(failed(0, earlier.0, earlier.1, earlier.2));
        assert_eq!(gang.after(1), None);
        gang.step(failed(1, later.0, later.1, later.2));
        assert_eq!(report(gang.after(1)).ending.unwrap().replica, Some(blamed), "{earlier:?} {later:?}");
    }
}

#[test]
fn a_rank_that_misses_one_with_an_exception_ends_the_wait_for_exits() {
    use crate::protocol::{Evidence, Signature::*};
    let exit = |replica, signature| {
        let evidence = Some(Evidence { error: Some("E".into()), signature, ..Evidence::default() }.into());
        let failed = Failure { evidence, exit_code: Some(1), ..failure(Cause::Exit, replica, "") };
        Event::Said(first(replica), ToLeader::Failed(failed))
    };
    for (step, earlier, later, is_over) in [
        (Some(9), None, Some(PeerGone), true),
        (None, None, Some(PeerGone), false),
        (Some(9), None, None, false),
        (Some(9), Some(PeerGone), Some(PeerGone), false),
        (Some(9), Some(DeviceMemory), Some(PeerGone), false),
    ] {
        let mut gang = Running::new(orders(2));
        [Event::Stepped(step), exit(1, earlier), exit(0, later)]
            .into_iter()
            .for_each(|it| drop(gang.step(it)));
        assert_eq!(gang.after(1) == Some(ToMember::Halt), is_over, "{step:?} {earlier:?} {later:?}");
    }
}

#[test]
fn a_pod_that_fails_twice_leaves_unless_the_error_is_plainly_the_programs() {
    for (error, stays) in
        [(Some("ValueError: bad batch"), true), (Some("RuntimeError: CUDA error: 999"), false), (None, false)]
    {
        let mut gang = Running::new(replaceable());
        let answers = [0, 1].map(|_| {
            let evidence = crate::protocol::Evidence { error: error.map(String::from), ..Default::default() };
            let failed = Failure {
                evidence: Some(evidence.into()),
                exit_code: Some(1),
                ..failure(Cause::Exit, 1, "")
            };
            for event in
                [Event::Polled, Event::Stepped(Some(9)), Event::Said(first(1), ToLeader::Failed(failed))]
            {
                gang.step(event);
            }
            let answer = gang.all_say(&ToLeader::Finished { ranks: 0 });
            gang.all_say(&ToLeader::Halted);
            gang.all_say(&ToLeader::Prepared);
            answer == Some(ToMember::Halt)
        });
        assert_eq!(answers, [true, stays], "{error:?}");
    }
}

#[test]
fn a_replica_lost_before_the_restart_takes_the_blame_and_nothing_is_spent() {
    let mut gang = Running::new(orders(2));
    gang.step(failed(0, Cause::Exit, Some(0), 1));
    assert_eq!(gang.after(2), Some(ToMember::Halt));
    let report = report(gang.step(Event::Said(first(1), ToLeader::Failed(failure(Cause::Lost, 1, "")))));
    assert_eq!((report.ending.unwrap().cause, report.counters.restarts), (Cause::Lost, 0));
}
