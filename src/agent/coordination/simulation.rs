//! Runs the leader and the members against a model of pods and a network, in which messages are late, links
//! break, agents die, are told to stop and are replaced, and processes fail, hang or will not die.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use fastrand::Rng;

use super::tests::orders;
use super::*;
use crate::protocol::{Counters, Orders, Outcome, StartMode};

/// A replica, with one process.
struct Pod {
    id: MemberId,
    member: Member,
    /// Each queue keeps its order; nothing orders one against another.
    to_member: VecDeque<Input>,
    to_leader: VecDeque<Event>,
    local: VecDeque<Input>,
    /// The leader with which it has, or last had, a session.
    leader: Option<MemberId>,
    cut: bool,
    process: Process,
    /// The start to which the process belongs.
    start: u32,
    prepared: u32,
    terminated_at: Option<Time>,
    /// What its process does with its SIGTERM, if that is being watched.
    activity: Option<Activity>,
    exit: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Process {
    None,
    Running,
    Terminated,
    Killed,
    Succeeded,
}

struct World {
    rng: Rng,
    now: Time,
    orders: Orders,
    has_driver: bool,
    leader: Leader,
    pods: Vec<Pod>,
    /// The replica and code of each process that failed by itself.
    crashes: Vec<(u32, i32)>,
    /// The start in which the leader last heard of an exit code.
    heard_exit_in: Option<u32>,
    /// Whether SIGKILL works.
    mortal: bool,
    /// Whether a link or an agent has gone, after which ranks may get less than their time.
    has_loss: bool,
    sabotage: Option<Sabotage>,
}

/// A rule for the members to break on purpose, to show that the checks can fail.
#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    HidesFailures,
    HaltsWithoutWaiting,
}

impl Pod {
    fn new(replica: u32, orders: &Orders) -> Self {
        Self {
            id: orders.replacements.member(replica),
            member: Member::new(replica, orders),
            to_member: VecDeque::new(),
            to_leader: VecDeque::new(),
            local: VecDeque::from([Input::Described(Ok(Peer::default()))]),
            leader: None,
            cut: false,
            process: Process::None,
            start: 0,
            prepared: 0,
            terminated_at: None,
            activity: None,
            exit: None,
        }
    }
}

impl World {
    fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut orders = orders(rng.u32(1..5));
        orders.replaceable = orders.rendezvous.replicas > 1 && rng.bool();
        orders.policy.max_restarts = rng.u32(0..4);
        orders.policy.in_place = rng.u8(..8) != 0;
        orders.work.start = if rng.bool() { StartMode::Leader } else { StartMode::EachSlot };
        Self {
            now: Time::ZERO,
            has_driver: orders.work.start == StartMode::Leader,
            leader: Leader::new(&orders),
            pods: (0..orders.rendezvous.replicas).map(|replica| Pod::new(replica, &orders)).collect(),
            orders,
            crashes: Vec::new(),
            heard_exit_in: None,
            mortal: rng.u8(..20) != 0,
            has_loss: false,
            sabotage,
            rng,
        }
    }

    fn leads(&self) -> bool {
        self.pods[0].exit.is_none() && !self.leader.is_done()
    }

    /// Whether one has exited for good, and so have all that ever ran. The operator would remove the others.
    fn is_over(&self) -> bool {
        let has_ended = (0..self.pods.len()).any(|at| self.pods[at].exit.is_some() && !self.can_replace(at));
        has_ended && self.pods.iter().all(|pod| pod.exit.is_some() || pod.start == 0)
    }

    /// As the operator would decide.
    fn can_replace(&self, at: usize) -> bool {
        let has_verdict =
            |pod: &Pod| pod.member.report().outcome != Outcome::Open && !pod.member.report().alone;
        let has_survivor = self.pods.iter().any(|pod| pod.exit.is_none() && pod.start > 0);
        let allowed = self.orders.replaceable && self.orders.policy.in_place;
        allowed && has_survivor && self.pods[at].exit.is_some() && !self.pods.iter().any(has_verdict)
    }

    fn replace(&mut self, at: usize) {
        self.orders.replacements.incarnations.insert(at as u32, self.pods[at].id.incarnation + 1);
        self.pods[at] = Pod::new(at as u32, &self.orders);
        if at == 0 {
            self.leader = Leader::new(&self.orders);
        }
    }

    fn join(&mut self, at: usize) {
        let (leader, pod) = (self.pods[0].id, &mut self.pods[at]);
        if pod.exit.is_none()
            && pod.leader < Some(leader)
            && pod.to_member.is_empty()
            && self.leader.admits(pod.id)
        {
            (pod.leader, pod.cut) = (Some(leader), false);
            pod.to_leader.clear();
            let id = pod.id;
            self.lead(Event::Joined(id));
            self.feed(at, Input::Joined(leader));
        }
    }

    fn step(&mut self) {
        let at = self.rng.usize(..self.pods.len());
        let (leads, can_replace, leader) = (self.leads(), self.can_replace(at), self.pods[0].id);
        let pod = &mut self.pods[at];
        match self.rng.u32(..3000) {
            0 => self.feed(at, Input::Stop),
            1 if pod.start > 0 => self.cut(at),
            2 if pod.start > 0 => self.exit(at, 137),
            3..20 => self.now += Duration::from_secs(self.rng.u64(..90)),
            2700..2710 => self.lead(Event::Polled),
            20..60 if pod.process == Process::Running => {
                pod.local.push_back(Input::Local(ToLeader::Quiet(self.rng.bool())));
            }
            20..60 if let (Process::Terminated, Some(activity)) = (pod.process, pod.activity) => {
                pod.local.push_back(Input::Local(ToLeader::Stopping(activity)));
            }
            60..200 => self.end_process(at),
            2500..2700 if pod.process == Process::Running && self.heard_exit_in == Some(pod.start) => {
                // A collective aborts when a peer has gone. That is no crash of its own.
                let abort = Failure { exit_code: Some(134), ..failure(Cause::Signal, at as u32, "") };
                pod.process = Process::None;
                pod.local
                    .extend([ToLeader::Failed(abort), ToLeader::Finished { ranks: 0 }].map(Input::Local));
            }
            200..300 if can_replace => self.replace(at),
            200..400 if leads => self.join(at),
            400..1100 if pod.leader == Some(leader) => {
                pod.to_leader.pop_front().into_iter().for_each(|event| self.lead(event))
            }
            1100..1800 => pod.to_member.pop_front().into_iter().for_each(|input| self.feed(at, input)),
            1800..2500 => pod.local.pop_front().into_iter().for_each(|input| self.feed(at, input)),
            _ => self.now += Duration::from_millis(self.rng.u64(..100)),
        }
        // Timers fire only when asked for, so a forgotten deadline shows as a gang that never ends.
        if self.leader.deadline().is_some_and(|deadline| deadline <= self.now) {
            self.lead(Event::Tick);
        }
        if self.pods[at].member.deadline().is_some_and(|deadline| deadline <= self.now) {
            self.feed(at, Input::Tick);
        }
    }

    fn end_process(&mut self, at: usize) {
        let pod = &mut self.pods[at];
        let code = [0, 0, 0, 0, 1, 1, 2, 75][self.rng.usize(..8)];
        let was = pod.process;
        match was {
            Process::Running if code == 0 => pod.process = Process::Succeeded,
            Process::Running => {
                pod.process = Process::None;
                self.crashes.push((at as u32, code));
            }
            Process::Terminated if self.mortal && self.rng.bool() => pod.process = Process::None,
            Process::Killed if self.mortal => pod.process = Process::None,
            _ => return,
        }
        if code != 0 {
            // A signalled process ends with a code of its own, which must never be blamed.
            let exit_code = Some(if was == Process::Running { code } else { 143 });
            let failure = Failure { exit_code, rank: Some(at as u32), ..failure(Cause::Exit, at as u32, "") };
            pod.local.push_back(Input::Local(ToLeader::Failed(failure)));
        }
        pod.local.push_back(Input::Local(ToLeader::Finished { ranks: 0 }));
        if was != Process::Running {
            pod.local.push_back(Input::Remaining(Remains::Nothing));
        }
    }

    /// Breaks a link, losing any of what is on its way.
    fn cut(&mut self, at: usize) {
        if at != 0 && !self.pods[at].cut {
            self.has_loss = true;
            let pod = &mut self.pods[at];
            pod.to_member.truncate(self.rng.usize(..3));
            pod.to_leader.truncate(self.rng.usize(1..4));
            self.hang_up(at);
        }
    }

    fn hang_up(&mut self, at: usize) {
        let pod = &mut self.pods[at];
        if pod.leader.is_some() && !std::mem::replace(&mut pod.cut, true) {
            pod.to_member.push_back(Input::Connected(false));
        }
    }

    fn exit(&mut self, at: usize, code: u8) {
        self.has_loss = true;
        self.pods[at].exit.get_or_insert(code);
        if self.pods[at].process != Process::Succeeded {
            self.pods[at].process = Process::None;
        }
        self.cut(at);
        if at == 0 {
            (1..self.pods.len()).for_each(|at| self.cut(at));
        }
    }

    fn lead(&mut self, event: Event) {
        if !self.leads() {
            return;
        }
        if let Event::Said(id, ToLeader::Failed(Failure { cause: Cause::Exit, .. })) = event {
            self.heard_exit_in = Some(self.pods[id.replica as usize].start);
        }
        for (members, message) in self.leader.step(event, self.now, self.orders.policy.clone()) {
            for pod in self.pods.iter_mut().filter(|pod| members.contains(&pod.id) && !pod.cut) {
                pod.to_member.push_back(Input::Told(message.clone()));
            }
        }
        if self.leader.is_done() {
            (0..self.pods.len()).for_each(|at| self.hang_up(at));
        }
    }

    fn feed(&mut self, at: usize, input: Input) {
        if self.pods[at].exit.is_none() {
            let actions = self.pods[at].member.step(input, self.now, self.orders.policy.clone());
            actions.into_iter().for_each(|action| self.perform(at, action));
        }
    }

    fn perform(&mut self, at: usize, action: Action) {
        let is_alive = |pod: &Pod| !matches!(pod.process, Process::None | Process::Succeeded);
        let is_worker = self.has_driver && at != 0;
        let pod = &mut self.pods[at];
        let report = pod.member.report();
        match action {
            Action::Kill if self.sabotage == Some(Sabotage::HaltsWithoutWaiting) => {}
            Action::Tell(ToLeader::Failed(_)) if self.sabotage == Some(Sabotage::HidesFailures) => {}
            Action::Terminate { .. } if self.sabotage == Some(Sabotage::HaltsWithoutWaiting) => {
                pod.local.push_back(Input::Remaining(Remains::Nothing));
            }
            Action::Tell(news) if !pod.cut => pod.to_leader.push_back(Event::Said(pod.id, news)),
            Action::Tally if is_worker => pod.local.push_back(Input::Local(ToLeader::Finished { ranks: 0 })),
            Action::Inspect(round) => {
                pod.local.push_back(Input::Local(ToLeader::Inspected(round, Default::default())))
            }
            Action::Tell(_) | Action::Tally | Action::Move(_) | Action::Probe(_) => {}
            Action::Resume(_) | Action::WarmUp => {}
            Action::Meet(peers) => assert_eq!(peers.len(), self.pods.len()),
            Action::Prepare { restarts, .. } => {
                let may_skip = !self.orders.replacements.incarnations.is_empty();
                assert!(
                    restarts == pod.start || (may_skip && restarts > pod.start),
                    "each start has the next number"
                );
                pod.prepared = restarts;
                pod.local.push_back(Input::Local(ToLeader::Prepared));
                assert!(!self.pods.iter().any(is_alive), "prepared beside a process of the start before");
            }
            Action::Start => {
                pod.process = if is_worker { Process::Succeeded } else { Process::Running };
                (pod.start, pod.terminated_at, pod.activity) = (pod.prepared + 1, None, None);
                assert_eq!(report.counters.starts, pod.start);
            }
            Action::Terminate { is_failure } if is_alive(pod) => {
                let activity = [Activity::CanAct, Activity::Still, Activity::Blocked][self.rng.usize(..3)];
                pod.activity = is_failure.then_some(activity);
                pod.terminated_at.get_or_insert(self.now);
                pod.process = Process::Terminated;
            }
            Action::Terminate { .. } => pod.local.push_back(Input::Remaining(Remains::Nothing)),
            Action::Kill if is_alive(pod) => {
                let waited = self.now - pod.terminated_at.expect("SIGTERM comes first");
                let is_due = waited >= self.orders.policy.grace();
                assert!(is_due || self.has_loss, "killed after {waited:?}");
                pod.process = Process::Killed;
            }
            Action::KillBlocked if is_alive(pod) => {
                assert!(
                    matches!(pod.activity, Some(Activity::Still | Activity::Blocked)),
                    "killed a saving rank"
                );
                pod.process = Process::Killed;
            }
            Action::Kill | Action::KillBlocked | Action::StopLaunchers => {}
            Action::Reassign(_) => panic!("this model has no resizes"),
            Action::Exit(code) => {
                assert!(!is_alive(pod) || pod.process == Process::Killed, "left a process behind");
                assert_eq!(code == 0, report.outcome == Outcome::Succeeded);
                self.check(&report);
                self.exit(at, code);
            }
        }
    }

    fn check(&self, report: &Report) {
        let Counters { starts, restarts, disruptions, .. } = report.counters;
        if report.outcome == Outcome::Succeeded {
            assert!(
                self.pods.iter().all(|pod| (pod.process, pod.start) == (Process::Succeeded, starts)),
                "a false success"
            );
        }
        assert_eq!(report.ending.is_some(), report.outcome == Outcome::Failed);
        assert!(restarts == 0 || restarts < self.orders.policy.max_restarts, "the last restart was in place");
        let unpaid = starts.saturating_sub(1).checked_sub(restarts + disruptions);
        assert!(
            unpaid.is_some_and(|unpaid| unpaid <= 2 * report.replacements),
            "each restart in place is paid for once"
        );
        for failure in &report.recovered {
            assert!(self.orders.policy.in_place && failure.exit_code != Some(2));
            assert_eq!(failure.charged, failure.exit_code != Some(75) && failure.cause != Cause::Lost);
        }
        for failure in report.recovered.iter().chain(&report.ending) {
            let crash = failure.replica.zip(failure.exit_code);
            assert!(crash.is_none_or(|crash| self.crashes.contains(&crash)), "blamed a victim");
        }
    }
}

fn simulate(seed: u64, sabotage: Option<Sabotage>) -> World {
    println!("seed {seed}");
    let mut world = World::new(seed, sabotage);
    for steps in 0.. {
        assert!(steps < 50_000, "the gang never ended");
        if world.is_over() {
            break;
        }
        world.step();
    }
    world
}

#[test]
fn it_catches_a_member_that_breaks_a_rule() {
    for (sabotage, complaint) in
        [(Sabotage::HidesFailures, "a false success"), (Sabotage::HaltsWithoutWaiting, "prepared beside")]
    {
        let mut panics =
            (0..3000).filter_map(|seed| std::panic::catch_unwind(|| simulate(seed, Some(sabotage))).err());
        assert!(
            panics.any(|panic| panic.downcast_ref::<&str>().is_some_and(|text| text.contains(complaint))),
            "{complaint}"
        );
    }
}

#[test]
fn every_gang_ends_and_tells_the_truth() {
    let mut seen = BTreeSet::new();
    for seed in 0..3000 {
        let world = simulate(seed, None);
        let report = world.pods[0].member.report();
        let ending = report.ending.as_ref().map(|ending| ending.cause);
        seen.insert(format!("{:?} {ending:?} {}", report.outcome, report.counters.starts.min(2)));
        if report.outcome == Outcome::Succeeded && report.replacements > 0 {
            seen.insert(format!("Succeeded under leader {}", world.pods[0].id.incarnation));
        }
    }
    assert!(
        seen.contains("Succeeded under leader 0") && seen.contains("Succeeded under leader 1"),
        "{seen:?}"
    );
    let endings = ["Exit", "Hang", "Lost", "Stopped"].map(|cause| format!("Failed Some({cause})"));
    for ending in endings.iter().map(String::as_str).chain(["Succeeded None"]) {
        assert!((1..=2).all(|starts| seen.contains(&format!("{ending} {starts}"))), "{ending} in {seen:?}");
    }
}
