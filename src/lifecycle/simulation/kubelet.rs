//! The model's nodes and agents: what really happens to pods, and what the API server hears of it.

use std::sync::Arc;

use fastrand::Rng;

use super::cluster::{Cluster, GangId};
use crate::lifecycle::{Exit, Note, Pod, Seconds, Trainer};
use crate::protocol::{Cause, Charge, Counters, Failure, Report};

pub struct Replica {
    /// What the API server has.
    pub pod: Arc<Pod>,
    pub process: Process,
    pub node_died: Option<Seconds>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Process {
    Unstarted,
    Meeting,
    Training,
    Ended,
}

/// The truth about one attempt.
#[derive(Default)]
pub struct Gang {
    pub counters: Counters,
    pub started: bool,
    /// Whether every rank has finished its work.
    pub succeeded: bool,
    pub broken: bool,
    pub ending: Option<Failure>,
    /// Failures that were the job's own.
    pub crashes: u32,
}

impl Replica {
    pub fn gang(&self) -> GangId {
        (self.pod.run, self.pod.attempt)
    }

    pub fn is_training(&self) -> bool {
        self.process == Process::Training
    }

    fn end(&mut self, code: i32, report: Option<Report>, now: Seconds) {
        let pod = Arc::make_mut(&mut self.pod);
        pod.trainer = Trainer::Ended(Box::new(Exit { code, time: now, ..Exit::default() }));
        (pod.finished, pod.report) = (true, report.map(Box::new));
        self.process = Process::Ended;
    }
}

impl Gang {
    fn break_for(&mut self, cause: Cause, replica: u32) {
        self.broken = true;
        let exit_code = (cause == Cause::Exit).then_some(1);
        self.ending.get_or_insert(Failure {
            cause,
            replica: Some(replica),
            exit_code,
            message: "x".into(),
            ..Failure::default()
        });
    }

    fn report(&self) -> Report {
        let started_at = self.started.then_some(0);
        Report { counters: self.counters, started_at, ending: self.ending.clone(), ..Report::default() }
    }
}

impl Cluster {
    pub fn run_kubelets(&mut self, stormy: bool, rng: &mut Rng) {
        let before: Vec<_> = self.replicas.iter().map(|replica| replica.pod.clone()).collect();
        // A deleted pod's last state is on show for one tick, which a slow operator misses.
        self.replicas.retain(|replica| !replica.pod.gone);
        for index in 0..self.replicas.len() {
            if stormy && self.hostile && rng.u8(..25) == 0 {
                self.strike(index, rng);
            }
            if self.replicas[index].node_died.is_none() && !self.replicas[index].pod.gone {
                self.step(index, stormy, rng);
            }
        }
        for replica in &mut self.replicas {
            if let Some(died) = replica.node_died.filter(|_| replica.pod.unreachable_time.is_none()) {
                Arc::make_mut(&mut replica.pod).unreachable_time = Some(died);
            }
        }
        self.stirred = !self.replicas.iter().map(|replica| &replica.pod).eq(&before);
    }

    /// Something that is not the job's fault.
    fn strike(&mut self, index: usize, rng: &mut Rng) {
        let replica = &mut self.replicas[index];
        let pod = Arc::make_mut(&mut replica.pod);
        let note = |reason: &str| Some(Box::new(Note { reason: reason.into(), message: String::new() }));
        match rng.u8(..5) {
            0 => pod.deletion_time = pod.deletion_time.or(Some(self.now + 30)),
            1 => (pod.disruption, pod.deletion_time) = (note("PreemptionByScheduler"), Some(self.now + 30)),
            2 => (pod.gone, replica.process) = (true, Process::Ended),
            3 if pod.node.is_some() => {
                (replica.node_died, replica.process) = (Some(self.now), Process::Ended)
            }
            4 if replica.process == Process::Unstarted => {
                (pod.rejection, pod.finished, replica.process) = (note("OutOfcpu"), true, Process::Ended);
            }
            _ => {}
        }
    }

    fn step(&mut self, index: usize, stormy: bool, rng: &mut Rng) {
        let (id, agent, now) = (self.replicas[index].gang(), self.plan.agent, self.now);
        let members = || self.replicas.iter().filter(|other| other.gang() == id);
        let live =
            members().filter(|other| matches!(other.process, Process::Meeting | Process::Training)).count();
        let whole = live == self.plan.replicas as usize;
        let (replica, gang) = (&mut self.replicas[index], self.gangs.get_mut(&id).unwrap());
        let (number, told_to_stop) =
            (replica.pod.replica, replica.pod.deletion_time.is_some() || replica.pod.stopping);
        let overdue = replica.pod.deletion_time.is_some_and(|time| now >= time);
        let dawdles = stormy && !overdue && rng.bool();

        match replica.process {
            Process::Ended | Process::Unstarted if replica.pod.deletion_time.is_some() => {
                (Arc::make_mut(&mut replica.pod).gone, replica.process) = (true, Process::Ended);
            }
            Process::Ended => {}
            _ if told_to_stop && !(gang.succeeded && agent) => {
                gang.break_for(Cause::Stopped, number);
                if !dawdles {
                    // A plain trainer may exit 0 on SIGTERM.
                    replica.end(if agent { 143 } else { 0 }, agent.then(|| gang.report()), now);
                }
            }
            _ if dawdles => {}
            Process::Unstarted => {
                let pod = Arc::make_mut(&mut replica.pod);
                (pod.node, pod.scheduled_time) = (Some("node".into()), Some(now));
                (pod.trainer, replica.process) = if agent {
                    (Trainer::Meeting, Process::Meeting)
                } else {
                    (Trainer::Running, Process::Training)
                };
            }
            _ if gang.succeeded => replica.end(0, agent.then(|| gang.report()), now),
            _ if gang.broken && agent => replica.end(1, Some(gang.report()), now),
            Process::Meeting if whole || gang.started => {
                gang.counters.starts += u32::from(!std::mem::replace(&mut gang.started, true));
                (Arc::make_mut(&mut replica.pod).trainer, replica.process) =
                    (Trainer::Running, Process::Training);
            }
            Process::Training if !whole && agent => gang.break_for(Cause::Lost, number),
            Process::Meeting | Process::Training if !whole || gang.broken => {}
            _ if !stormy || rng.u8(..8) == 0 => gang.succeeded = true,
            _ if rng.bool() => {
                gang.crashes += 1;
                let budget = self.job.controls.budget();
                match gang
                    .counters
                    .spend(Charge::Charged, &budget)
                    .filter(|_| self.plan.policy.in_place && rng.bool())
                {
                    Some(counters) => gang.counters = Counters { starts: counters.starts + 1, ..counters },
                    None => {
                        gang.break_for(Cause::Exit, number);
                        replica.end(1, agent.then(|| gang.report()), now);
                    }
                }
            }
            _ => {}
        }
    }
}
