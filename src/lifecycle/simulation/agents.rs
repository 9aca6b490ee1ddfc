//! The agents' real state machines, and the model's network between them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use fastrand::Rng;

use super::Sabotage;
use super::node::{Container, Gang, Node, Place, Rank};
use crate::agent::coordination::{
    Action, Event, Input, Leader, Member, Past, Peer, Remains, ToLeader, ToMember, failure,
};
use crate::lifecycle::{Exit, Seconds};
use crate::protocol::{Cause, ConcernType, Failure, MemberId, Orders, Policy, Report};

/// After this much silence a connection is given up, and the member dials again.
const REDIAL_SECONDS: Seconds = 4;

pub struct Agent {
    member: Member,
    pub place: Place,
    /// The latest place that it has read of, and has yet to take.
    next: Option<(u32, Orders)>,
    /// In replica 0: the leader, and the node of each member that has a session with it.
    leader: Option<(Leader, BTreeMap<MemberId, usize>)>,
    least_leader: u32,
    session: Option<Session>,
    /// What the member has yet to hear from its own pod.
    local: VecDeque<Input>,
    restarts: u32,
    pub was_polled: bool,
    /// What its leader has yet to hear from the watcher.
    pub concern: Option<Failure>,
}

/// A member's session with the leader on this node, and the messages that are on their way.
struct Session {
    leader: usize,
    /// When the connection last worked, if there is one.
    contact_time: Option<Seconds>,
    down: VecDeque<ToMember>,
    up: VecDeque<ToLeader>,
}

impl Agent {
    pub fn new(replica: u32, orders: &Orders) -> Self {
        Self {
            member: Member::new(replica, orders),
            place: Place::new(replica, orders),
            next: None,
            leader: (replica == 0).then(|| (Leader::new(orders), BTreeMap::new())),
            least_leader: orders.replacements.member(0).incarnation,
            session: None,
            local: VecDeque::from([Input::Described(Ok(Peer::default()))]),
            restarts: 0,
            was_polled: false,
            concern: None,
        }
    }

    pub fn reassigned(replica: u32, orders: &Orders, past: Past, now: Seconds) -> Self {
        let member = Member::reassigned(replica, orders, past, Duration::from_secs(now.cast_unsigned()));
        Self { member, ..Self::new(replica, orders) }
    }

    pub fn assign(&mut self, assignment: &(u32, Orders)) {
        let is_later = assignment.1.replacements.resize_count > self.place.resize_count;
        if is_later && self.next.replace(assignment.clone()).is_none() {
            self.local.push_back(Input::Reassigned);
        }
    }

    pub fn next_size(&self) -> Option<u32> {
        self.next.as_ref().map(|(_, orders)| orders.rendezvous.replicas)
    }

    pub fn report(&self) -> Report {
        self.member.report()
    }

    pub fn stop(&mut self) {
        self.local.push_front(Input::Stop);
    }

    pub fn keep_waiting(&mut self) {
        self.local.push_back(Input::Wait);
    }

    /// Comes just before the rank's end.
    pub fn device_broke(&mut self, policy: &Policy) {
        let concern = Some(ConcernType::HardwareError);
        let (action, broken) = (
            policy.action_after_failure(concern, |_| false),
            failure(Cause::Exit, self.place.member.replica, "ECC"),
        );
        self.local.push_back(Input::Local(ToLeader::Failed(Failure {
            concern,
            action,
            exit_code: Some(1),
            ..broken
        })));
    }

    pub fn rank_ended(&mut self, code: i32) {
        if code != 0 {
            let failure =
                Failure { exit_code: Some(code), ..failure(Cause::Exit, self.place.member.replica, "boom") };
            self.local.push_back(Input::Local(ToLeader::Failed(failure)));
        }
        self.local
            .extend([Input::Local(ToLeader::Finished { ranks: 0 }), Input::Remaining(Remains::Nothing)]);
    }
}

/// One second of a gang's agents. In a storm, some messages are left for the next.
pub fn run(gang: &mut Gang, now: Seconds, stormy: bool, rng: &mut Rng) {
    let mut policy = gang.policy.clone();
    if gang.sabotage == Some(Sabotage::AgentsOutwaitTheOperator) {
        policy.lost_timeout_seconds = Some(300);
    }
    let mut network = Network { nodes: &mut gang.nodes, policy: &policy, now, sabotage: gang.sabotage };
    let running = Vec::from_iter((0..network.nodes.len()).filter(|at| network.is_up(*at)));
    for _ in 0..if stormy { rng.u8(4..16) } else { gang.rounds } {
        let mut is_busy = false;
        for &at in &running {
            is_busy |=
                network.run_leader(at) | network.run_member(at, rng) || network.connect(at, rng).is_some();
        }
        if !is_busy {
            break;
        }
    }
}

struct Network<'a> {
    nodes: &'a mut [Node],
    policy: &'a Policy,
    now: Seconds,
    sabotage: Option<Sabotage>,
}

impl Network<'_> {
    fn time(&self) -> Duration {
        Duration::from_secs(self.now.cast_unsigned())
    }

    fn is_up(&self, at: usize) -> bool {
        self.nodes[at].container == Container::Running
    }

    fn leader(&self, at: usize) -> Option<&(Leader, BTreeMap<MemberId, usize>)> {
        self.nodes[at]
            .agent
            .as_ref()?
            .leader
            .as_ref()
            .filter(|(leader, _)| self.is_up(at) && !leader.is_done())
    }

    /// Whether what one node sends gets to the other.
    fn carries(&self, from: usize, to: usize) -> bool {
        from == to || !(self.nodes[from].mute.contains(&self.now) || self.nodes[to].deaf.contains(&self.now))
    }

    /// Keeps a member's connection, or dials as its agent would. It is `Some` if the member has news.
    fn connect(&mut self, at: usize, rng: &mut Rng) -> Option<()> {
        let (now, Place { resize_count, member: id, .. }) = (self.now, self.nodes[at].place());
        let agent = self.nodes[at].agent.as_ref().filter(|_| self.is_up(at))?;
        let reaches = |to| self.carries(at, to) && self.carries(to, at);
        let is_of_gang = |to: usize| self.nodes[to].place().resize_count == resize_count;
        let resumes = |to| {
            is_of_gang(to) && self.leader(to).is_some_and(|(_, sessions)| sessions.get(&id) == Some(&at))
        };
        if let Some(Session { leader, contact_time: Some(contact_time), ref down, .. }) = agent.session {
            let (works, hung_up) = (reaches(leader), !resumes(leader) && down.is_empty());
            let is_broken = if works { hung_up } else { now - contact_time >= REDIAL_SECONDS };
            let agent = self.nodes[at].agent.as_mut()?;
            agent.session.as_mut()?.contact_time =
                (!is_broken).then_some(if works { now } else { contact_time });
            return is_broken.then(|| agent.local.push_back(Input::Connected(false)));
        }
        let is_own = |to| agent.session.as_ref().is_some_and(|session| session.leader == to);
        let admits = |to: usize| {
            let Some((leader, _)) =
                self.leader(to).filter(|_| is_of_gang(to) && (id.replica != 0 || to == at))
            else {
                return false;
            };
            match self.sabotage {
                _ if is_own(to) => resumes(to),
                _ if agent.member.is_saving() => false,
                Some(Sabotage::IgnoresIncarnations) => true,
                _ => self.nodes[to].place().member.incarnation >= agent.least_leader && leader.admits(id),
            }
        };
        let to =
            rng.choice(Vec::from_iter((0..self.nodes.len()).filter(|to| reaches(*to) && admits(*to))))?;
        let (is_resumed, leader) = (is_own(to), self.nodes[to].place().member);
        let agent = self.nodes[at].agent.as_mut()?;
        if is_resumed {
            agent.session.as_mut()?.contact_time = Some(now);
            agent.local.push_back(Input::Connected(true));
            return Some(());
        }
        agent.session =
            Some(Session { leader: to, contact_time: Some(now), down: VecDeque::new(), up: VecDeque::new() });
        agent.least_leader = leader.incarnation + 1;
        agent.local.push_front(Input::Joined(leader));
        self.nodes[to].agent.as_mut()?.leader.as_mut()?.1.insert(id, at);
        self.lead(to, Event::Joined(id));
        Some(())
    }

    /// Gives the leader on this node a tick, and each member's next message. Returns whether there was any.
    fn run_leader(&mut self, at: usize) -> bool {
        let Some((leader, sessions)) = self.leader(at) else { return false };
        let mut events =
            Vec::from_iter(leader.deadline().filter(|due| self.time() >= *due).map(|_| Event::Tick));
        for (id, from) in sessions.clone() {
            let carries = self.carries(from, at);
            let session = self.nodes[from].agent.as_mut().and_then(|agent| agent.session.as_mut());
            let session =
                session.filter(|session| carries && session.leader == at && session.contact_time.is_some());
            events
                .extend(session.and_then(|session| session.up.pop_front()).map(|said| Event::Said(id, said)));
        }
        events.extend(
            std::mem::take(&mut self.nodes[at].agent.as_mut().unwrap().was_polled).then_some(Event::Polled),
        );
        events.extend(self.nodes[at].agent.as_mut().unwrap().concern.take().map(Event::Concern));
        let is_busy = !events.is_empty();
        events.into_iter().for_each(|event| self.lead(at, event));
        is_busy
    }

    fn lead(&mut self, at: usize, event: Event) {
        let time = self.time();
        let (leader, _) = self.nodes[at].agent.as_mut().unwrap().leader.as_mut().unwrap();
        for (members, mut message) in leader.step(event, time, self.policy.clone()) {
            if let (ToMember::Grant { length, .. }, Some(Sabotage::OutlastsTheLeasesMargin)) =
                (&mut message, self.sabotage)
            {
                *length += Duration::from_secs(3);
            }
            for member in members {
                let (_, sessions) = self.nodes[at].agent.as_mut().unwrap().leader.as_mut().unwrap();
                let to = if matches!(message, ToMember::Bye { .. }) {
                    sessions.remove(&member)
                } else {
                    sessions.get(&member).copied()
                };
                let session = to.and_then(|to| self.nodes[to].agent.as_mut()?.session.as_mut());
                if let Some(session) = session.filter(|session| session.leader == at) {
                    session.down.push_back(message.clone());
                }
            }
        }
    }

    /// Gives the member its next input, and carries out its actions. Returns whether there was one.
    fn run_member(&mut self, at: usize, rng: &mut Rng) -> bool {
        let (now, time, sabotage) = (self.now, self.time(), self.sabotage);
        let session = self.nodes[at].agent.as_ref().and_then(|agent| agent.session.as_ref());
        let hears =
            session.is_some_and(|session| session.contact_time.is_some() && self.carries(session.leader, at));
        let node = &mut self.nodes[at];
        let Some(agent) = node.agent.as_mut().filter(|_| node.container == Container::Running) else {
            return false;
        };
        let tick = agent.member.deadline().is_some_and(|deadline| time >= deadline).then_some(Input::Tick);
        let told = || Some(Input::Told(agent.session.as_mut().filter(|_| hears)?.down.pop_front()?));
        let Some(input) = agent.local.pop_front().or_else(told).or(tick) else { return false };
        for action in agent.member.step(input, time, self.policy.clone()) {
            let agent = node.agent.as_mut().unwrap();
            match action {
                Action::Tell(news) => {
                    agent.session.iter_mut().for_each(|session| session.up.push_back(news.clone()))
                }
                Action::Inspect(round) => {
                    agent.local.push_back(Input::Local(ToLeader::Inspected(round, Default::default())))
                }
                Action::Meet(_)
                | Action::Move(_)
                | Action::Probe(_)
                | Action::Resume(_)
                | Action::WarmUp
                | Action::Tally
                | Action::StopLaunchers => {}
                Action::Prepare { restarts, .. } => {
                    agent.restarts = restarts;
                    agent.local.push_back(Input::Local(ToLeader::Prepared));
                }
                Action::Start => {
                    let restarts = agent.restarts;
                    node.start_rank(restarts);
                }
                Action::Terminate { .. } | Action::Kill if node.rank == Rank::Absent => {
                    agent.local.push_back(Input::Remaining(Remains::Nothing));
                }
                Action::Terminate { .. } => node.terminate_rank(now, rng),
                // A large process takes a moment to die.
                Action::Kill | Action::KillBlocked => node.rank = Rank::Saving(now + 1),
                Action::Reassign(mut past) => {
                    if sabotage == Some(Sabotage::ForgetsItsLeaseInAResize) {
                        past.old_leases = Duration::ZERO;
                    }
                    let (replica, orders) = agent.next.take().unwrap();
                    let stop = agent.local.iter().any(|input| matches!(input, Input::Stop));
                    *agent = Agent::reassigned(replica, &orders, *past, now);
                    agent.local.extend(stop.then_some(Input::Stop));
                    break;
                }
                Action::Exit(code) => node.exit(Exit { code: code.into(), time: now, ..Exit::default() }),
            }
        }
        true
    }
}
