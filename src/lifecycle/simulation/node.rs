//! The model's nodes: what really happens to a pod's processes, and what the API server hears of it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::Sabotage;
use super::agents::{self, Agent};
use crate::agent::coordination::Past;
use crate::lifecycle::{Exit, NEVER, Note, Pod, Seconds, Trainer};
use crate::plan::Plan;
use crate::protocol::{Cause, ConcernType, Failure, MemberId, Orders, Policy, RuleAction};

/// The longest that a kubelet takes to act or to report.
const KUBELET_LAG: Seconds = 3;
/// When Kubernetes marks a silent node's pods unready, and when it evicts them.
const UNREADY_SECONDS: Seconds = 50;
const EVICTION_SECONDS: Seconds = 350;

/// The truth about one attempt.
pub struct Gang {
    /// The job's UID, the run and the attempt.
    pub id: (Box<str>, u32, u32),
    /// Whether its pods that have no node get none.
    pub is_full: bool,
    pub rounds: u8,
    pub policy: Policy,
    pub has_agent: bool,
    pub sabotage: Option<Sabotage>,
    pub nodes: Vec<Node>,
    /// Whether every rank of one start has finished its work.
    pub succeeded: bool,
    /// The starts that failed by the job's own doing.
    pub crashes: Vec<u32>,
    /// The starts in which the ranks hung. Another failure may stop them first.
    pub hangs: Vec<u32>,
    /// Whether a rank has failed only because a peer was cut off.
    pub has_victim: bool,
    /// Whether a device has broken in it, or its leader has had a concern.
    pub had_concern: bool,
}

/// A pod, alone on its node.
pub struct Node {
    /// What the API server has.
    pub pod: Pod,
    /// What a watch by label last showed.
    shown: Option<Arc<Pod>>,
    pub has_label: bool,
    pub container: Container,
    pub rank: Rank,
    /// The `MUSTER_RESTARTS` of each start of its rank.
    pub starts: Vec<u32>,
    /// Where each of those starts was.
    pub places: Vec<Place>,
    /// A spare has none until it has a place.
    pub agent: Option<Agent>,
    orders: Orders,
    /// The replica and the orders in its annotation.
    pub assignment: Option<(u32, Orders)>,
    /// The replica that it was made as.
    first_replica: u32,
    /// When the node cannot reach the API server, when it cannot hear its peers, and when they cannot hear it.
    pub cut: Range<Seconds>,
    pub deaf: Range<Seconds>,
    pub mute: Range<Seconds>,
    /// How long its rank takes to save, if that is not left to chance.
    pub save_seconds: Option<Seconds>,
    kill_time: Option<Seconds>,
    /// When its kubelet next acts and reports.
    pub sync_time: Seconds,
}

/// An agent's place, which its pod's metadata may be ahead of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub resize_count: u32,
    pub size: u32,
    pub member: MemberId,
}

#[derive(Debug, PartialEq)]
pub enum Container {
    Unstarted,
    Running,
    Exited(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rank {
    Absent,
    Training,
    /// It has had SIGTERM, and writes its checkpoint until this time.
    Saving(Seconds),
}

impl Place {
    pub fn new(replica: u32, orders: &Orders) -> Self {
        let Orders { replacements, rendezvous, .. } = orders;
        Self {
            resize_count: replacements.resize_count,
            size: rendezvous.replicas,
            member: replacements.member(replica),
        }
    }
}

impl Gang {
    pub fn new(id: (Box<str>, u32, u32), plan: &Plan, sabotage: Option<Sabotage>) -> Self {
        let (nodes, crashes, succeeded, has_victim) = Default::default();
        let policy = plan.policy.clone();
        Self {
            id,
            is_full: false,
            rounds: 0,
            policy,
            has_agent: plan.agent,
            sabotage,
            nodes,
            succeeded,
            crashes,
            hangs: Vec::new(),
            has_victim,
            had_concern: false,
        }
    }

    pub fn has_live_ranks(&self) -> bool {
        self.nodes.iter().any(|node| node.rank != Rank::Absent)
    }

    pub fn tick(&mut self, now: Seconds, stormy: bool, trains_on: bool, rng: &mut Rng) {
        for node in &mut self.nodes {
            node.run_processes(now);
            if node.cut.contains(&now) {
                node.run_node_controller(now);
            } else if now >= node.sync_time {
                node.sync_time = now + if stormy { rng.i64(1..=KUBELET_LAG) } else { 1 };
                if node.pod.node.is_some() || node.pod.deletion_time.is_some() || !self.is_full {
                    node.run_kubelet(self.has_agent, now, rng);
                }
            }
        }
        if self.nodes.iter().any(|node| node.container == Container::Running) {
            if !trains_on {
                self.train(now, stormy, rng);
            }
            agents::run(self, now, stormy, rng);
        }
    }

    /// Ranks make progress, and so finish or crash, only while all of them are at work.
    fn train(&mut self, now: Seconds, stormy: bool, rng: &mut Rng) {
        let start = self.nodes.iter().filter_map(|node| node.starts.last().copied()).max();
        let at_work = |node: &Node| {
            node.rank == Rank::Training && node.starts.last().copied() == start && !node.is_isolated(now)
        };
        let working: Vec<_> = (0..self.nodes.len()).filter(|at| at_work(&self.nodes[*at])).collect();
        let Some((&one, start)) = rng.choice(&working).zip(start) else { return };
        if self.nodes[one].places.last().is_some_and(|place| working.len() < place.size as usize) {
            // After a short cut nothing could tell a victim from a culprit.
            let lost_peer = self.nodes.iter().any(|node| {
                node.mute.contains(&now) && node.mute.end > now + 200 && node.starts.last() == Some(&start)
            });
            if self.has_agent && lost_peer && rng.u8(..20) == 0 {
                self.has_victim = true;
                self.nodes[one].end_rank(1, now);
            }
            return;
        }
        match rng.u8(..if stormy { 120 } else { 4 }) {
            0..2 => {
                self.succeeded = true;
                working.iter().for_each(|at| self.nodes[*at].end_rank(0, now));
            }
            4..7 => {
                self.crashes.push(start);
                self.nodes[one].end_rank(1, now);
            }
            7 => {
                self.crashes.push(start);
                self.nodes[one].exit(Exit { code: 137, out_of_memory: true, time: now, ..Exit::default() });
            }
            8..13 if !self.policy.rules.is_empty() => self.have_concern(one, &working, start, now, rng),
            _ => {}
        }
    }

    /// A device breaks on the node `one`, or the leader's watcher finds something.
    fn have_concern(&mut self, one: usize, working: &[usize], start: u32, now: Seconds, rng: &mut Rng) {
        use ConcernType::*;
        self.had_concern = true;
        let kind = [HardwareError, HardwareError, Hung, Diverged, Idle][rng.usize(..5)];
        if kind == HardwareError {
            self.nodes[one].agent.as_mut().unwrap().device_broke(&self.policy);
            return self.nodes[one].end_rank(1, now);
        }
        if kind == Hung {
            self.hangs.push(start);
        }
        let cause = if kind == Hung { Cause::Hang } else { Cause::Concern };
        let action = self.policy.action(kind, Duration::MAX);
        let leader = *working.iter().find(|at| self.nodes[**at].place().member.replica == 0).unwrap();
        self.nodes[leader].agent.as_mut().unwrap().concern =
            Some(Failure { cause, concern: Some(kind), action, message: "odd".into(), ..Failure::default() });
    }

    /// Whether its agents have ended it on a concern with this action.
    pub fn has_verdict(&self, action: RuleAction) -> bool {
        let mut reports = self.nodes.iter().filter_map(|node| Some(node.agent.as_ref()?.report()));
        reports
            .any(|report| !report.alone && report.ending.is_some_and(|ending| ending.action == Some(action)))
    }
}

impl Node {
    pub fn new(pod: Pod, orders: Orders) -> Self {
        let (shown, starts, places, agent, assignment, cut, deaf, mute, kill_time, sync_time) =
            Default::default();
        let (container, rank) = (Container::Unstarted, Rank::Absent);
        Self {
            first_replica: pod.replica().unwrap_or(u32::MAX),
            places,
            assignment,
            pod,
            shown,
            has_label: true,
            container,
            rank,
            starts,
            agent,
            orders,
            cut,
            deaf,
            mute,
            save_seconds: None,
            kill_time,
            sync_time,
        }
    }

    pub fn story(&self) -> String {
        let Self { pod, rank, container, cut, deaf, mute, .. } = self;
        let cuts =
            [("cut", cut), ("deaf", deaf), ("mute", mute)].into_iter().filter(|(_, times)| !times.is_empty());
        let starts = self.starts.iter().zip(&self.places).map(|(start, place)| (start, place.resize_count));
        let report = self.agent.as_ref().map(|agent| serde_json::to_string(&agent.report()).unwrap());
        format!(
            "{} {}.{} {}: {rank:?} in {container:?}, shown as {:?}, deleted {:?}, {:?}, starts and resizes {:?}\n    {}\n",
            pod.uid,
            pod.run,
            pod.attempt,
            pod.name,
            pod.exit().map_or(&pod.trainer as &dyn std::fmt::Debug, |exit| &exit.code),
            pod.deletion_time,
            Vec::from_iter(cuts),
            Vec::from_iter(starts),
            report.unwrap_or_default()
        )
    }

    pub fn is_isolated(&self, now: Seconds) -> bool {
        self.place().size > 1 && (self.deaf.contains(&now) || self.mute.contains(&now))
    }

    /// Whether its network has never failed it.
    pub fn is_sound(&self) -> bool {
        self.cut.is_empty() && self.deaf.is_empty() && self.mute.is_empty()
    }

    /// What a watch by label shows now, if that is new. To it, a pod without the label has been deleted.
    pub fn take_event(&mut self) -> Option<Arc<Pod>> {
        let is_gone = self.pod.gone || !self.has_label;
        let is_known =
            self.shown.as_deref().is_some_and(|shown| if is_gone { shown.gone } else { *shown == self.pod });
        (!is_known).then(|| self.shown.insert(Arc::new(Pod { gone: is_gone, ..self.pod.clone() })).clone())
    }

    pub fn delete(&mut self, now: Seconds) {
        self.pod.deletion_time.get_or_insert(now + Seconds::from(self.pod.grace_seconds));
    }

    pub fn force_delete(&mut self, now: Seconds) {
        self.pod.deletion_time = Some(now);
        self.pod.gone = true;
    }

    pub fn refuse(&mut self) {
        self.pod.rejection = note("OutOfcpu");
        self.pod.finished = true;
    }

    pub fn exit(&mut self, exit: Exit) {
        self.container = Container::Exited(exit);
        self.rank = Rank::Absent;
    }

    pub fn start_rank(&mut self, restarts: u32) {
        self.rank = Rank::Training;
        self.starts.push(restarts);
        self.places.push(self.place());
    }

    pub fn place(&self) -> Place {
        self.agent.as_ref().map_or(Place::new(self.first_replica, &self.orders), |agent| agent.place)
    }

    /// Whether it is, or has been told to be, a gang of one.
    pub fn may_run_alone(&self) -> bool {
        let given = self.assignment.iter().map(|(_, orders)| orders.rendezvous.replicas);
        let coming = self.agent.iter().filter_map(Agent::next_size);
        given.chain(coming).chain([self.place().size]).any(|size| size == 1)
    }

    /// SIGTERM. Some ranks exit at once, and some use all the time that they have.
    pub fn terminate_rank(&mut self, now: Seconds, rng: &mut Rng) {
        if self.rank == Rank::Training {
            self.rank = Rank::Saving(
                now.saturating_add(self.save_seconds.unwrap_or_else(|| [0, 10, NEVER][rng.usize(..3)])),
            );
        }
    }

    pub fn end_rank(&mut self, code: i32, now: Seconds) {
        self.rank = Rank::Absent;
        match &mut self.agent {
            Some(agent) => agent.rank_ended(code),
            None => self.exit(Exit { code, time: now, ..Exit::default() }),
        }
    }

    fn run_processes(&mut self, now: Seconds) {
        if self.container == Container::Running && self.kill_time.is_some_and(|kill| now >= kill) {
            self.exit(Exit { code: 137, time: now, ..Exit::default() });
        } else if matches!(self.rank, Rank::Saving(until) if now >= until) {
            // A rank that has saved may well exit 0.
            self.end_rank(0, now);
        }
    }

    fn run_node_controller(&mut self, now: Seconds) {
        let silent = now - self.cut.start;
        if silent == UNREADY_SECONDS && self.pod.trainer == Trainer::Running && !self.pod.gone {
            self.pod.unreachable_time = Some(now);
        } else if silent == EVICTION_SECONDS && !self.pod.gone {
            self.pod.disruption = note("DeletionByTaintManager");
            self.delete(now);
        }
    }

    /// It reports what was so before it acts, so a pod's status always lags.
    fn run_kubelet(&mut self, has_agent: bool, now: Seconds, rng: &mut Rng) {
        if !self.pod.gone {
            self.report_status();
        }
        let pod = &mut self.pod;
        match self.container {
            Container::Running
                if (pod.deletion_time.is_some() || pod.has_deadline) && self.kill_time.is_none() =>
            {
                // A force-deletion cuts the grace period short only if that has not begun.
                self.kill_time = Some(now + if pod.gone { 2 } else { pod.grace_seconds.into() });
                match &mut self.agent {
                    Some(agent) => agent.stop(),
                    None if has_agent => self.exit(Exit { code: 143, time: now, ..Exit::default() }),
                    None => self.terminate_rank(now, rng),
                }
            }
            Container::Running => match (&mut self.agent, &self.assignment) {
                (Some(agent), Some(assignment)) => agent.assign(assignment),
                (None, Some((replica, orders))) => {
                    self.agent = Some(Agent::reassigned(*replica, orders, Past::default(), now))
                }
                (_, None) => {}
            },
            _ if pod.gone => {}
            _ if pod.deletion_time.is_some() => (pod.gone, pod.finished) = (true, true),
            Container::Unstarted if pod.node.is_none() => {
                pod.node = Some(format!("node of {}", pod.uid).into());
                pod.scheduled_time = Some(now);
            }
            Container::Unstarted if pod.has_deadline || pod.finished => pod.finished = true,
            Container::Unstarted => {
                self.container = Container::Running;
                if has_agent {
                    self.agent = pod.spare.is_none().then(|| Agent::new(self.first_replica, &self.orders));
                } else {
                    self.start_rank(self.orders.counters.starts);
                }
            }
            Container::Exited(_) => {}
        }
    }

    fn report_status(&mut self) {
        let pod = &mut self.pod;
        pod.unreachable_time = None;
        match &self.container {
            Container::Running if self.starts.is_empty() && pod.spare.is_none() => {
                pod.trainer = Trainer::Meeting
            }
            Container::Running => pod.trainer = Trainer::Running,
            Container::Exited(exit) if !pod.finished => {
                pod.trainer = Trainer::Ended(Box::new(exit.clone()));
                pod.finished = true;
                pod.report = self.agent.as_ref().map(|agent| Box::new(agent.report()));
            }
            Container::Unstarted | Container::Exited(_) => {}
        }
    }
}

pub fn note(reason: &str) -> Option<Box<Note>> {
    Some(Box::new(Note { reason: reason.into(), message: String::new() }))
}
