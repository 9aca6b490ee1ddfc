//! When a gang has succeeded, and what it says while it waits.

use super::*;
use crate::protocol::{Awaited, RestartWait};

const FINISHED: ToLeader = ToLeader::Finished { ranks: 0 };

#[test]
fn ranks_that_finish_behind_a_cut_have_succeeded_when_it_heals() {
    for (seconds, is_given_up) in [(35, false), (95, true)] {
        let mut gang = Running::new(replaceable());
        gang.silent = Some(first(1));
        gang.step(Event::Said(first(0), FINISHED));
        assert_eq!(matches!(gang.after(seconds), Some(ToMember::Pause(_))), is_given_up);
        assert_eq!(report(gang.step(Event::Said(first(1), FINISHED))).outcome, Outcome::Succeeded);
    }
}

#[test]
fn a_failure_behind_a_cut_is_not_taken_for_success() {
    let mut gang = Running::new(replaceable());
    gang.silent = Some(first(1));
    gang.step(Event::Said(first(0), FINISHED));
    gang.after(95);
    gang.step(failed(1, Cause::Exit, Some(1), 1));
    assert_eq!(gang.step(Event::Said(first(1), FINISHED)), None);
}

#[test]
fn a_member_whose_ranks_have_all_exited_0_waits_a_minute_longer_for_its_leader() {
    let failed = ToLeader::Failed(failure(Cause::Exit, 1, ""));
    for (news, second) in [(vec![FINISHED], 91), (vec![failed, FINISHED], 31)] {
        let mut member = working(&replaceable(), 31);
        news.into_iter().for_each(|news| drop(member(2, Input::Local(news))));
        assert_eq!(member(3, Input::Connected(false)).1, Some(Time::from_secs(second)));
        assert_eq!(member(second, Input::Tick).2.silent, [first(0)]);
    }
}

#[test]
fn rank_zeros_success_ends_the_job_though_a_peer_has_just_failed_for_want_of_it() {
    let mut gang = Running::new(orders(2));
    gang.step(failed(1, Cause::Exit, Some(1), 1));
    assert_eq!(
        report(gang.step(Event::Said(first(0), ToLeader::RankZeroSucceeded))).outcome,
        Outcome::Succeeded
    );
}

#[test]
fn the_leader_names_what_holds_up_a_restart_for_as_long_as_it_does() {
    let mut gang = Running::new(orders(2));
    gang.fail(1);
    gang.all_say(&ToLeader::Halted);
    let wait = RestartWait::of(1, Awaited::Sidecar);
    assert_eq!(
        gang.step(Event::Said(first(1), ToLeader::Waiting(wait))),
        Some(ToMember::Waiting(Some(wait)))
    );
    assert_eq!(gang.step(Event::Said(first(1), ToLeader::Prepared)), Some(ToMember::Waiting(None)));
}

#[test]
fn a_replacement_says_when_it_has_reached_no_leader_for_the_lost_timeout() {
    let mut orders = replaceable();
    orders.replacements.incarnations.insert(1, 1);
    let mut member = Member::new(1, &orders);
    let mut says_so = |second, input| {
        member.step(input, Time::from_secs(second), orders.policy.clone());
        member.report().cannot_reach_leader
    };
    assert!(!says_so(100, Input::Described(Ok(Peer::default()))) && !says_so(129, Input::Tick));
    assert!(says_so(130, Input::Tick) && !says_so(131, Input::Joined(first(0))));
}
