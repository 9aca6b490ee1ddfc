//! How long the ranks have between SIGTERM and SIGKILL.

use super::*;

const NOTE: &str = "muster: killed the ranks that were stuck and could not act on SIGTERM";

fn says(gang: &mut Running, replica: u32, activity: Activity) -> u32 {
    gang.step(Event::Said(first(replica), ToLeader::Stopping(activity)));
    gang.early_kills
}

#[test]
fn whatever_stops_the_gang_its_ranks_have_the_whole_grace_period() {
    let ending = |cause| Box::new(Report::default().failed(failure(cause, 0, "")));
    let mut stops = vec![Input::Told(ToMember::Halt), Input::Joined(MemberId { replica: 0, incarnation: 1 })];
    for cause in [Cause::Exit, Cause::OutOfMemory, Cause::Hang, Cause::Lost, Cause::Stopped] {
        let failure = failure(cause, 0, "");
        let told =
            [ToMember::Pause(failure.clone()), ToMember::Dismiss(failure), ToMember::End(ending(cause))];
        stops.extend(told.map(Input::Told));
    }
    for stop in stops {
        let what = format!("{stop:?}");
        assert_eq!(working(&replaceable(), 600)(0, stop).1, Some(Time::from_secs(120)), "{what}");
    }
}

#[test]
fn blocked_ranks_live_for_as_long_as_any_other_can_act_and_the_failure_says_that_they_were_killed() {
    let mut gang = Running::new(orders(2));
    gang.step(failed(1, Cause::Exit, Some(1), 1));
    assert_eq!(gang.after(2), Some(ToMember::Halt));
    assert_eq!(says(&mut gang, 0, Activity::Blocked), 0);
    assert_eq!(says(&mut gang, 1, Activity::CanAct), 0);
    assert_eq!(says(&mut gang, 1, Activity::Still), 0, "after a crash it may only be asleep");
    assert_eq!(says(&mut gang, 0, Activity::CanAct), 0);
    assert_eq!(says(&mut gang, 1, Activity::Blocked), 0);
    assert_eq!(says(&mut gang, 0, Activity::Blocked), 1);
    gang.all_say(&ToLeader::Halted);
    assert_eq!(report(gang.all_say(&ToLeader::Prepared)).recovered[0].message, NOTE);
}

#[test]
fn a_rank_that_waited_for_anothers_save_has_time_to_notice_that_it_is_over() {
    let mut gang = Running::new(orders(2));
    gang.step(failed(1, Cause::Exit, Some(1), 1));
    gang.after(2);
    says(&mut gang, 0, Activity::Blocked);
    gang.step(Event::Said(first(1), ToLeader::Halted));
    assert_eq!(says(&mut gang, 0, Activity::Blocked), 0);
    gang.after(3);
    assert_eq!(says(&mut gang, 0, Activity::Blocked), 1);
}

#[test]
fn ranks_that_are_blocked_do_not_wait_for_a_dead_pod() {
    let mut gang = Running::new(replaceable());
    gang.silent = Some(first(1));
    gang.arrives(SECOND_OF_1, Arrival::default());
    assert_eq!(says(&mut gang, 0, Activity::Blocked), 0);
    gang.after(5);
    assert_eq!(gang.early_kills, 1);
}

#[test]
fn a_member_kills_early_only_the_ranks_that_it_has_itself_found_blocked() {
    for (activity, actions) in [(Activity::CanAct, vec![]), (Activity::Blocked, vec![Action::KillBlocked])] {
        let mut member = working(&orders(2), 600);
        member(
            0,
            Input::Told(ToMember::End(Report::default().failed(failure(Cause::Exit, 0, "boom")).into())),
        );
        member(4, Input::Local(ToLeader::Stopping(activity)));
        let (done, _, report) = member(4, Input::Told(ToMember::KillBlocked));
        assert_eq!((done, report.ending.unwrap().message), (actions, format!("{NOTE}\nboom")));
    }
}
