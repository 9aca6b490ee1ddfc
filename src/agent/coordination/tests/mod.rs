//! The protocol's rules that depend on the clock or on the order of events.

mod blame;
mod diagnosis;
mod ending;
mod grace;

use std::time::Duration;

use super::*;
use crate::protocol::{Counters, Orders, Outcome, Policy, Rendezvous, Replacements, StartMode, Work};

pub fn orders(replicas: u32) -> Orders {
    let (attempt_id, leader, port, status_port, status_token) = Default::default();
    Orders {
        rendezvous: Rendezvous { attempt_id, replicas, leader, port, status_port, status_token },
        policy: Policy {
            in_place: true,
            max_restarts: 9,
            fatal_exit_codes: vec![2],
            free_exit_codes: vec![75],
            lost_timeout_seconds: Some(600),
            grace_seconds: 120,
            ..Policy::default()
        },
        counters: Counters::default(),
        work: Work::default(),
        replaceable: false,
        replacements: Replacements::default(),
        metrics: Default::default(),
        logs: Default::default(),
        reach: None,
        checkpoints: Default::default(),
        false_starts: 0,
    }
}

fn replaceable() -> Orders {
    let mut orders = Orders { replaceable: true, ..orders(2) };
    orders.policy.lost_timeout_seconds = None;
    orders
}

fn first(replica: u32) -> MemberId {
    MemberId { replica, incarnation: 0 }
}

const SECOND_OF_1: MemberId = MemberId { replica: 1, incarnation: 1 };

/// A leader with two replicas, whose members answer its heartbeats unless they are `silent`.
struct Running {
    leader: Leader,
    policy: Policy,
    now: Time,
    members: [MemberId; 2],
    silent: Option<MemberId>,
    /// What each replica answers when it is asked where its ranks are, if it does.
    stacks: [Option<Stacks>; 2],
    /// How often the leader has said `KillBlocked`.
    early_kills: u32,
}

impl Running {
    fn new(orders: Orders) -> Self {
        let mut gang = Self::gathering(orders);
        gang.arrives(first(0), Arrival::default());
        gang.arrives(first(1), Arrival::default());
        gang.all_say(&ToLeader::Prepared);
        gang
    }

    fn gathering(orders: Orders) -> Self {
        let members = [0, 1].map(|replica| orders.replacements.member(replica));
        let (leader, stacks) = (Leader::new(&orders), [0, 1].map(|_| Some(Stacks::default())));
        Self { leader, policy: orders.policy, now: Time::ZERO, members, silent: None, stacks, early_kills: 0 }
    }

    /// The last thing that the leader says in reply, the lease aside.
    fn step(&mut self, event: Event) -> Option<ToMember> {
        let mut last = None;
        for (members, message) in self.leader.step(event, self.now, self.policy.clone()) {
            match message {
                ToMember::Heartbeat { round, .. } => {
                    for member in members {
                        if Some(member) != self.silent {
                            last = self.step(Event::Said(member, ToLeader::Alive(round))).or(last);
                        }
                    }
                }
                ToMember::Inspect(round) => {
                    for (member, stacks) in self.members.into_iter().zip(self.stacks.clone()) {
                        let answer =
                            stacks.map(|stacks| Event::Said(member, ToLeader::Inspected(round, stacks)));
                        last = answer.and_then(|answer| self.step(answer)).or(last);
                    }
                }
                ToMember::KillBlocked => self.early_kills += 1,
                ToMember::Grant { .. } | ToMember::Silent(_) => {}
                message => last = Some(message),
            }
        }
        last
    }

    fn arrives(&mut self, member: MemberId, arrival: Arrival) -> Option<ToMember> {
        assert!(self.leader.admits(member));
        self.members[member.replica as usize] = member;
        self.step(Event::Joined(member));
        self.step(Event::Said(member, ToLeader::Ready(Box::new(arrival))))
    }

    fn all_say(&mut self, said: &ToLeader) -> Option<ToMember> {
        self.step(Event::Said(self.members[0], said.clone()));
        self.step(Event::Said(self.members[1], said.clone()))
    }

    fn after(&mut self, seconds: u64) -> Option<ToMember> {
        let ticks = (0..seconds).filter_map(|_| {
            self.now += Duration::from_secs(1);
            self.step(Event::Tick)
        });
        ticks.last()
    }

    /// Has a rank of replica 1 exit, and returns what the leader says to that.
    fn fail(&mut self, code: i32) -> Option<ToMember> {
        let failure = Failure { rank: Some(1), exit_code: Some(code), ..failure(Cause::Exit, 1, "") };
        self.step(Event::Said(self.members[1], ToLeader::Failed(failure)));
        self.all_say(&ToLeader::Finished { ranks: 0 })
    }

    /// Has a rank exit, and returns the report of the restart or of the end.
    fn crash(&mut self, code: i32) -> Report {
        match self.fail(code) {
            Some(ToMember::Halt) => {
                self.all_say(&ToLeader::Halted);
                report(self.all_say(&ToLeader::Prepared))
            }
            end => report(end),
        }
    }
}

/// Replica 1's member, whose rank has started at time 0 with a lease for this long.
fn working(
    orders: &Orders,
    lease_seconds: u64,
) -> impl FnMut(u64, Input) -> (Vec<Action>, Option<Time>, Report) + use<> {
    let (mut member, policy) = (Member::new(1, orders), orders.policy.clone());
    let mut step = move |second, input| {
        let actions = member.step(input, Time::from_secs(second), policy.clone());
        (actions, member.deadline(), member.report())
    };
    let (round, length) = (1, Duration::from_secs(lease_seconds));
    step(0, Input::Described(Ok(Peer::default())));
    step(0, Input::Joined(first(0)));
    for told in [
        ToMember::Heartbeat { round, length },
        ToMember::Grant { round, length },
        ToMember::Prepare { restarts: 0, false_starts: 0 },
    ] {
        step(0, Input::Told(told));
    }
    assert_eq!(step(0, Input::Told(ToMember::Start(Box::default()))).0, [Action::Start]);
    step
}

fn failed(replica: u32, cause: Cause, rank: Option<u32>, code: i32) -> Event {
    Event::Said(
        first(replica),
        ToLeader::Failed(Failure { rank, exit_code: Some(code), ..failure(cause, replica, "") }),
    )
}

fn report(message: Option<ToMember>) -> Report {
    match message {
        Some(ToMember::Start(report) | ToMember::End(report)) => *report,
        other => panic!("{other:?} has no report"),
    }
}

#[test]
fn a_second_failure_within_a_minute_ends_the_attempt_uncounted() {
    for (seconds, expected) in [(60, (Outcome::Open, 2, 3)), (59, (Outcome::Failed, 1, 2))] {
        let mut gang = Running::new(orders(2));
        assert_eq!(gang.crash(1).outcome, Outcome::Open);
        gang.after(seconds);
        gang.step(failed(0, Cause::Exit, Some(0), 1));
        let report = gang.crash(1);
        assert_eq!((report.outcome, report.counters.restarts, report.counters.starts), expected);
    }
}

#[test]
fn running_steadily_clears_the_excuses_and_only_five_failures_are_kept() {
    let mut gang = Running::new(orders(2));
    let mut crash_after = |seconds| {
        gang.after(seconds);
        gang.crash(75)
    };
    let eleventh = (0..11).map(|_| crash_after(599)).collect::<Vec<_>>().remove(10);
    assert_eq!(
        eleventh.counters,
        Counters { starts: 12, restarts: 1, disruptions: 10, excused: 10, ..Counters::default() }
    );
    assert!(eleventh.recovered.iter().map(|failure| failure.charged).eq([false, false, false, false, true]));
    assert_eq!(
        crash_after(600).counters,
        Counters { starts: 13, restarts: 1, disruptions: 11, excused: 1, ..Counters::default() }
    );
}

#[test]
fn running_out_of_memory_is_charged_though_its_code_is_free() {
    let mut gang = Running::new(orders(2));
    gang.policy.free_exit_codes = vec![137];
    gang.step(failed(0, Cause::OutOfMemory, Some(0), 137));
    let counters = gang.crash(1).counters;
    assert_eq!((counters.restarts, counters.disruptions), (1, 0));
}

#[test]
fn a_hang_needs_every_replica_to_be_quiet_at_once() {
    let mut gang = Running::new(orders(2));
    for (replica, quiet) in [(0, true), (0, false), (1, true)] {
        assert_eq!(gang.step(Event::Said(first(replica), ToLeader::Quiet(quiet))), None);
    }
    assert_eq!(gang.step(Event::Said(first(0), ToLeader::Quiet(true))), Some(ToMember::Halt));
}

#[test]
fn a_driver_does_not_succeed_until_every_replica_has_had_its_say() {
    let work = Work { start: StartMode::Leader, ..Work::default() };
    let mut gang = Running::new(Orders { work, ..orders(2) });
    assert_eq!(gang.step(Event::Said(first(0), ToLeader::Finished { ranks: 0 })), Some(ToMember::Tally));
    gang.step(failed(1, Cause::Exit, Some(1), 2));
    assert_eq!(
        report(gang.step(Event::Said(first(1), ToLeader::Finished { ranks: 0 }))).outcome,
        Outcome::Failed
    );
}

#[test]
fn a_process_that_will_not_die_ends_the_attempt() {
    let mut member = working(&orders(2), 600);
    assert_eq!(member(0, Input::Told(ToMember::Halt)).0, [Action::Terminate { is_failure: true }]);
    let (actions, deadline, _) = member(120, Input::Tick);
    assert_eq!(actions, [Action::Kill]);
    assert_eq!(member(deadline.unwrap().as_secs(), Input::Tick).0, [Action::Tell(ToLeader::Stuck)]);

    let mut gang = Running::new(orders(2));
    gang.step(failed(0, Cause::Exit, Some(0), 7));
    gang.after(2);
    assert_eq!(report(gang.step(Event::Said(first(1), ToLeader::Stuck))).ending.unwrap().exit_code, Some(7));
}

#[test]
fn a_stop_gives_the_whole_grace_period_even_during_a_halt_or_without_the_leader() {
    let mut member = working(&orders(2), 600);
    for input in [Input::Told(ToMember::Halt), Input::Stop, Input::Stop, Input::Connected(false)] {
        assert!(!member(0, input).0.contains(&Action::Kill));
    }
    let (_, deadline, report) = member(0, Input::Tick);
    assert_eq!((deadline, report.ending.unwrap().cause), (Some(Time::from_secs(120)), Cause::Stopped));
}

#[test]
fn a_leader_that_is_stopped_waits_for_a_member_that_saves_but_not_for_a_dead_one() {
    for (orders, silent) in [orders(2), replaceable()]
        .into_iter()
        .flat_map(|orders| [(orders.clone(), None), (orders, Some(first(1)))])
    {
        let mut gang = Running::new(orders);
        gang.silent = silent;
        gang.step(Event::Said(first(0), ToLeader::Failed(failure(Cause::Stopped, 0, ""))));
        gang.step(Event::Said(first(0), ToLeader::Halted));
        assert_eq!(gang.after(5), silent.map(|_| ToMember::Bye { all_halted: false }));
    }
}

#[test]
fn a_lease_runs_from_the_answer_however_late_its_grant_comes_and_ends_in_sigkill() {
    let mut member = working(&replaceable(), 31);
    let (round, length) = (2, Duration::from_secs(31));
    member(1, Input::Told(ToMember::Heartbeat { round, length }));
    assert_eq!(member(20, Input::Told(ToMember::Grant { round, length })).1, Some(Time::from_secs(32)));
    let (actions, _, report) = member(32, Input::Tick);
    assert!(actions.ends_with(&[Action::Terminate { is_failure: false }, Action::Kill]), "{actions:?}");
    assert_eq!((report.outcome, report.silent), (Outcome::Open, vec![]), "its leader is still there");
    assert_eq!(member(32, Input::Connected(false)).2.silent, [first(0)]);
}

#[test]
fn news_that_comes_just_as_the_lease_ends_does_not_put_the_kill_off() {
    for news in
        [Input::Told(ToMember::Pause(failure(Cause::Lost, 0, ""))), Input::Told(ToMember::Halt), Input::Stop]
    {
        assert!(working(&replaceable(), 31)(31, news).0.contains(&Action::Kill));
    }
}

#[test]
fn a_survivor_waits_for_two_minutes_after_it_last_heard_of_a_replacement() {
    let mut member = working(&replaceable(), 31);
    member(31, Input::Tick);
    assert_eq!(member(32, Input::Remaining(Remains::Nothing)).1, Some(Time::from_secs(151)));
    assert_eq!(member(100, Input::Wait).1, Some(Time::from_secs(220)));
    let (actions, _, report) = member(220, Input::Tick);
    assert_eq!(
        (actions, report.ending.unwrap().cause, report.alone),
        (vec![Action::Exit(1)], Cause::Lost, false)
    );
}

#[test]
fn a_break_shorter_than_the_timeout_disturbs_nothing_and_a_longer_one_that_heals_is_a_free_restart() {
    for (seconds, paused) in [(30, false), (31, true)] {
        let mut gang = Running::new(replaceable());
        gang.silent = Some(first(1));
        assert_eq!(matches!(gang.after(seconds), Some(ToMember::Pause(_))), paused);
        gang.silent = None;
        gang.step(Event::Said(first(1), ToLeader::Alive(2)));
        if paused {
            gang.all_say(&ToLeader::Halted);
            let counters = report(gang.all_say(&ToLeader::Prepared)).counters;
            assert_eq!((counters.starts, counters.restarts, counters.disruptions), (2, 0, 1));
        }
        assert_eq!(gang.after(100), None);
    }
}

#[test]
fn a_replacement_waits_out_the_longest_lease_unless_a_kubelet_saw_the_pod_before_it_end() {
    for (earlier_pods_ended, expected) in [(true, 0), (false, 33)] {
        let mut gang = Running::new(replaceable());
        gang.policy.lost_timeout_seconds = Some(10);
        gang.silent = Some(first(1));
        gang.arrives(SECOND_OF_1, Arrival { earlier_pods_ended, ..Arrival::default() });
        let prepare = Some(ToMember::Prepare { restarts: 1, false_starts: 0 });
        let at_once = gang.step(Event::Said(first(0), ToLeader::Halted)) == prepare;
        let waited = if at_once { Some(0) } else { (1..99).find(|_| gang.after(1) == prepare) };
        assert_eq!(waited, Some(expected));
        assert!(!gang.leader.admits(first(1)));
    }
}

#[test]
fn a_new_leader_takes_the_survivors_report_and_waits_for_the_old_leases() {
    let mut orders = replaceable();
    orders.replacements.incarnations.insert(0, 1);
    let counters = Counters { starts: 3, restarts: 2, ..Counters::default() };
    for (is_survivor, expected) in [(true, Some(20)), (false, None)] {
        let mut gang = Running::gathering(orders.clone());
        gang.arrives(gang.members[0], Arrival::default());
        let known = Report { counters, ..Report::default() };
        let old_leases = Duration::from_secs(20);
        gang.arrives(
            first(1),
            Arrival {
                report: known,
                is_survivor,
                old_leases,
                earlier_pods_ended: true,
                ..Arrival::default()
            },
        );
        assert_eq!(
            (1..99).find(|_| gang.after(1) == Some(ToMember::Prepare { restarts: 3, false_starts: 0 })),
            expected
        );
        if is_survivor {
            assert_eq!(
                report(gang.all_say(&ToLeader::Prepared)).counters,
                Counters { starts: 4, ..counters }
            );
        }
    }
}

#[test]
fn a_second_charged_failure_of_one_pod_has_it_leave_however_late_and_its_replacement_begins_afresh() {
    let mut gang = Running::new(replaceable());
    gang.crash(1);
    gang.step(Event::Polled);
    gang.after(60);
    assert_eq!(gang.crash(1).outcome, Outcome::Open, "with no operator it restarts in place");
    gang.after(5000);
    gang.step(Event::Polled);
    assert!(matches!(gang.fail(1), Some(ToMember::Pause(Failure { exit_code: Some(1), .. }))));
    gang.all_say(&ToLeader::Halted);
    gang.arrives(
        SECOND_OF_1,
        Arrival { report: Report { paid: 1, ..Report::default() }, ..Arrival::default() },
    );
    assert_eq!(report(gang.all_say(&ToLeader::Prepared)).replacements, 1);
    assert_eq!(gang.crash(1).counters.restarts, 3);
}

#[test]
fn what_the_operator_has_paid_counts_against_the_leaders_budget_until_it_is_given_back() {
    for (uptime, outcome) in [(99, Outcome::Failed), (100, Outcome::Open)] {
        let mut gang = Running::new(replaceable());
        (gang.policy.max_restarts, gang.policy.reset_after_seconds) = (2, Some(100));
        gang.after(50);
        let paid = Report { paid: 1, ..Report::default() };
        gang.arrives(SECOND_OF_1, Arrival { report: paid, earlier_pods_ended: true, ..Arrival::default() });
        gang.all_say(&ToLeader::Halted);
        gang.all_say(&ToLeader::Prepared);
        gang.after(uptime);
        assert_eq!(gang.crash(1).outcome, outcome);
    }
}
