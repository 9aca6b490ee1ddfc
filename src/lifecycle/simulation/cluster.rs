//! The model's API server and Kueue.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;

use super::node::{Gang, Node};
use super::specs::Spec;
use super::{Sabotage, Verdict, promises};
use crate::api::{Held, HeldKind, TrainingJobStatus};
use crate::lifecycle::{Job, Pod, Run, Seconds};
use crate::protocol::Orders;
use crate::scheduling::kueue::{Admission, Quota};

/// The job as a watch shows it at one version.
#[derive(Clone)]
pub struct Version {
    pub job: Rc<Job>,
    pub spec: Spec,
    time: Seconds,
}

pub struct Cluster {
    pub rng: Rng,
    pub sabotage: Option<Sabotage>,
    pub now: Seconds,
    pub job: Rc<Job>,
    pub spec: Spec,
    /// Whether the user edits the job's sizes and spares, and the cluster is full at times.
    pub is_elastic: bool,
    /// Until when the scheduler finds no node.
    pub full_until: Seconds,
    pub resizes: u32,
    /// Every version of the job so far.
    pub versions: Vec<Version>,
    /// Every state of every pod so far, as a watch by label shows them.
    pub pod_events: Vec<Arc<Pod>>,
    pub gangs: Vec<Gang>,
    pub workload: Admission,
    /// The Workload's counts.
    pub counts: Option<Quota>,
    pub workload_is_readable: bool,
    /// Whether the operator can call the agents, which a NetworkPolicy may prevent.
    pub port_is_open: bool,
    /// The most pods that may exist.
    pub quota: usize,
    /// Whether anything but the job's own ranks may go wrong.
    pub hostile: bool,
    /// Whether the faults are mostly the network's, and the ranks outlast the storm. Fencing takes long stories.
    pub is_partitioned: bool,
    /// How many times in a calm second each agent may handle a message.
    pub rounds: u8,
    /// Whether the ranks neither finish nor crash for now.
    pub trains_on: bool,
    /// Whether things still go wrong or are late.
    pub stormy: bool,
    /// Whether an operator has crashed, or the user has asked for more training.
    pub may_train_again: bool,
    /// How often anything that the operator watches has changed.
    pub changes: usize,
    /// The run that had finished when this second began.
    pub finished_run: Option<u32>,
    pub reached: BTreeSet<&'static str>,
}

impl Cluster {
    /// A cluster in a storm, with a job and faults that are drawn from `rng`.
    pub fn stormy(mut rng: Rng, sabotage: Option<Sabotage>, is_elastic: bool) -> Self {
        let mut spec = if is_elastic { Spec::elastic(&mut rng) } else { Spec::fixed(&mut rng) };
        spec.is_queued = rng.u8(..3) == 0;
        let hostile = rng.u8(..5) > 0;
        let has_quota = hostile && rng.u8(..6) == 0;
        let quota = if has_quota { rng.usize(..if is_elastic { 5 } else { 2 }) } else { usize::MAX };
        let is_partitioned = hostile && spec.plan(None).is_replaceable() && rng.bool();
        let (port_is_open, pod_ttl) = (rng.u8(..4) > 0, rng.bool().then_some(5));
        let calm = Self::calm(rng, spec, pod_ttl);
        let trains_on = is_partitioned;
        Self {
            stormy: true,
            sabotage,
            is_elastic,
            hostile,
            quota,
            is_partitioned,
            trains_on,
            port_is_open,
            ..calm
        }
    }

    /// A cluster in which nothing goes wrong by itself, and the ranks train on.
    pub fn calm(mut rng: Rng, spec: Spec, pod_ttl: Option<u32>) -> Self {
        let uid = format!("uid-{}", rng.u32(..));
        let mut job =
            Job { uid, generation: 1, spec_hash: "1".into(), controls: spec.controls(), ..Job::default() };
        job.controls.pod_ttl_seconds_after_finished = pod_ttl;
        let job = Rc::new(job);
        Self {
            versions: vec![Version { job: job.clone(), spec, time: 1000 }],
            quota: usize::MAX,
            is_partitioned: false,
            trains_on: true,
            rounds: 40,
            port_is_open: true,
            rng,
            sabotage: None,
            now: 1000,
            job,
            spec,
            is_elastic: false,
            full_until: 0,
            resizes: 0,
            counts: None,
            pod_events: Vec::new(),
            gangs: Vec::new(),
            workload: Admission::Absent,
            workload_is_readable: true,
            hostile: true,
            stormy: false,
            may_train_again: false,
            changes: 1,
            finished_run: None,
            reached: BTreeSet::new(),
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.gangs.iter().flat_map(|gang| &gang.nodes)
    }

    pub fn nodes_mut(&mut self) -> impl Iterator<Item = &mut Node> {
        self.gangs.iter_mut().flat_map(|gang| &mut gang.nodes)
    }

    /// What has happened, for whoever must understand a broken promise.
    pub fn story(&self) -> String {
        let mut statuses = Vec::from_iter(self.versions.iter().map(|Version { job, time, .. }| {
            let (run, message) = (Run::from(&job.status), &job.status.message);
            let (attempt, size, starts) = (&run.attempt, run.gang.size, run.ledger.spent.counters.starts);
            (
                time,
                format!(
                    "{}.{} of {size}, {starts} starts, {attempt:?}: {message}",
                    run.number, run.attempt_number
                ),
            )
        }));
        statuses.dedup_by(|one, other| one.1 == other.1);
        let statuses = statuses.iter().map(|(time, status)| format!("{time}: {status}\n"));
        let Self { now, spec, workload, port_is_open, hostile, .. } = self;
        let end = format!("{now}: {spec:?}, {workload:?}, port is open: {port_is_open}, hostile: {hostile}");
        statuses.chain(self.nodes().map(Node::story)).chain([end]).collect()
    }

    /// One second of everything but the operators.
    pub fn tick(&mut self) -> Verdict {
        self.now += 1;
        self.finished_run = self.job.is_over().then_some(self.job.status.run);
        for gang in &mut self.gangs {
            (gang.is_full, gang.rounds) = (self.now < self.full_until, self.rounds);
            gang.tick(self.now, self.stormy, self.trains_on, &mut self.rng);
        }
        if matches!(self.workload, Admission::Waiting(_)) && self.rng.bool() {
            if let Some(counts) = &mut self.counts {
                let is_partial = counts.least < counts.most && self.rng.bool();
                counts.admitted =
                    Some(if is_partial { self.rng.u32(counts.least..counts.most) } else { counts.most });
            }
            self.set_workload(Admission::Admitted);
        }
        self.publish_pods();
        promises::each_second(self)
    }

    pub fn publish_pods(&mut self) {
        let events: Vec<_> = self.nodes_mut().filter_map(Node::take_event).collect();
        self.changes += events.len();
        self.pod_events.extend(events);
    }

    pub fn edit_job(&mut self, edit: impl FnOnce(&mut Job)) {
        edit(Rc::make_mut(&mut self.job));
        self.versions.push(Version { job: self.job.clone(), spec: self.spec, time: self.now });
        self.changes += 1;
    }

    pub fn edit_pod(&mut self, uid: &str, edit: impl FnOnce(&mut Node)) {
        if let Some(node) = self.nodes_mut().find(|node| *node.pod.uid == *uid && !node.pod.gone) {
            edit(node);
        }
        self.publish_pods();
    }

    pub fn set_workload(&mut self, admission: Admission) {
        if let (Some(counts), Admission::Waiting(_)) = (&mut self.counts, &admission) {
            counts.admitted = None;
        }
        self.workload = admission;
        self.changes += 1;
    }

    /// The faults stop, and the user mends what the operator cannot.
    pub fn calm_down(&mut self) {
        (self.stormy, self.trains_on) = (false, false);
        self.full_until = self.full_until.min(self.now + 100);
        self.workload_is_readable = true;
        if self.quota > 0 {
            self.quota = usize::MAX;
        }
        let now = self.now;
        self.nodes_mut().filter(|node| node.pod.job_uid.is_empty()).for_each(|node| node.delete(now));
    }

    pub fn save_status(&mut self, status: TrainingJobStatus) -> Verdict {
        promises::before_saving(self, &status)?;
        self.edit_job(|job| job.status = status);
        promises::budget(self)
    }

    /// Returns the pod of that name, unless the quota does not allow one.
    pub fn create_pod(&mut self, pod: Pod, orders: Orders) -> Result<Option<Pod>, String> {
        if self.finished_run == Some(pod.run) {
            return Err("a finished run got a new pod".into());
        }
        let id = (pod.job_uid.clone(), pod.run, pod.attempt);
        let existing = self.nodes().filter(|node| !node.pod.gone).count();
        let at = self.gangs.iter().position(|gang| gang.id == id).unwrap_or_else(|| {
            self.gangs.push(Gang::new(id, &self.spec.plan(None), self.sabotage));
            self.gangs.len() - 1
        });
        let uid = format!("pod-{:03}", self.nodes().count()).into();
        let nodes = &mut self.gangs[at].nodes;
        if let Some(node) = nodes.iter().find(|node| node.pod.name == pod.name && !node.pod.gone) {
            return Ok(Some(node.pod.clone()));
        } else if existing >= self.quota {
            return Ok(None);
        }
        let pod = Pod { uid, ..pod };
        nodes.push(Node::new(pod.clone(), orders));
        self.publish_pods();
        Ok(Some(pod))
    }

    pub fn release(&mut self, held: &[Held]) -> Verdict {
        if held.iter().any(|held| held.kind == HeldKind::Workload) {
            promises::before_freeing_quota(self)?;
            (self.workload, self.counts) = (Admission::Absent, None);
        }
        self.changes += 1;
        promises::before_releasing(self)
    }
}
