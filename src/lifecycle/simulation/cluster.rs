//! The model's API server and user, and the promises that are checked against the truth.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;

use super::Verdict;
use super::kubelet::{Gang, Process, Replica};
use crate::api::{Phase, Stage, TrainingJobStatus};
use crate::lifecycle::{Job, Pod, Seconds};
use crate::plan::Plan;
use crate::protocol::Counters;

/// A run and an attempt.
pub type GangId = (u32, u32);

/// What a watch could have shown at one moment.
#[derive(Clone)]
pub struct Snapshot {
    pub job: Rc<Job>,
    pub version: u32,
    pub pods: Vec<Arc<Pod>>,
}

pub struct Cluster {
    pub plan: &'static Plan,
    pub now: Seconds,
    pub job: Rc<Job>,
    pub version: u32,
    pub replicas: Vec<Replica>,
    pub gangs: BTreeMap<GangId, Gang>,
    pub history: Vec<Snapshot>,
    /// The most pods that may exist.
    pub quota: usize,
    pub writes: u32,
    /// Whether anything but the job's own ranks may go wrong.
    pub hostile: bool,
    /// Whether any pod changed in the last tick.
    pub stirred: bool,
    finished_before_tick: Option<u32>,
}

impl Cluster {
    pub fn new(plan: &'static Plan, rng: &mut Rng) -> Self {
        let mut job = Job {
            uid: format!("uid-{}", rng.u32(..)),
            generation: 1,
            spec_hash: "1".into(),
            ..Job::default()
        };
        job.controls.failure_policy.max_restarts = Some(rng.u32(..4));
        job.controls.pod_ttl_seconds_after_finished = rng.bool().then_some(5);
        let hostile = rng.u8(..3) > 0;
        let mut cluster = Self {
            plan,
            now: 1000,
            job: Rc::new(job),
            version: 1,
            replicas: Vec::new(),
            gangs: BTreeMap::new(),
            history: Vec::new(),
            quota: if hostile {
                [0, 1, usize::MAX, usize::MAX, usize::MAX][rng.usize(..5)]
            } else {
                usize::MAX
            },
            writes: 0,
            hostile,
            stirred: false,
            finished_before_tick: None,
        };
        cluster.record();
        cluster
    }

    pub fn record(&mut self) {
        let pods = self.replicas.iter().map(|replica| replica.pod.clone()).collect();
        self.history.push(Snapshot { job: self.job.clone(), version: self.version, pods });
    }

    pub fn tick(&mut self, seconds: Seconds, stormy: bool, rng: &mut Rng) -> Verdict {
        self.now += seconds;
        self.finished_before_tick = self.job.is_over().then_some(self.job.status.run);
        self.run_kubelets(stormy, rng);
        self.record();
        let mut training = self.replicas.iter().filter(|replica| replica.is_training()).map(Replica::gang);
        match training.next() {
            Some(first) if training.any(|other| other != first) => Err("two gangs ran at once".into()),
            _ => Ok(()),
        }
    }

    /// The user edits the job, at any moment.
    pub fn meddle(&mut self, rng: &mut Rng) {
        let edit = rng.u32(..80);
        if !self.hostile || edit > 3 {
            return;
        }
        let job = Rc::make_mut(&mut self.job);
        job.generation += 1;
        match edit {
            0 => job.spec_hash = job.generation.to_string(),
            1 => job.restart_request = Some(job.generation.to_string()),
            2 => job.controls.suspend = !job.controls.suspend,
            _ => self.quota = usize::MAX,
        }
        self.version += 1;
        self.record();
    }

    pub fn calm_down(&mut self) {
        self.stirred = true;
        if self.quota > 0 {
            self.quota = usize::MAX;
        }
    }

    pub fn is_still(&self) -> bool {
        !self.stirred && !self.replicas.iter().any(Replica::is_training)
    }

    pub fn save_status(&mut self, status: TrainingJobStatus) -> Verdict {
        let old = &self.job.status;
        if old.run == status.run && old.phase.is_some_and(Phase::is_finished) && old.phase != status.phase {
            return Err("a run left its end".into());
        }
        let gang = self.gangs.get(&(old.run, old.attempt));
        if old.run == status.run
            && old.phase != status.phase
            && status.phase == Some(Phase::Succeeded)
            && !gang.is_some_and(|gang| gang.succeeded)
        {
            return Err("Succeeded without the verdict".into());
        }
        if old.run == status.run
            && status.attempt > old.attempt
            && !self.hostile
            && !gang.is_some_and(|gang| gang.broken)
        {
            return Err("an attempt was ended without a cause".into());
        }
        Rc::make_mut(&mut self.job).status = status;
        self.version += 1;
        self.wrote();
        self.check_budget()
    }

    /// Returns whether the quota allowed it.
    pub fn create(&mut self, gang: GangId, replica: u32, counters: Counters) -> Result<bool, String> {
        if self.finished_before_tick == Some(gang.0) {
            return Err("a finished run got a new pod".into());
        }
        let existing = || self.replicas.iter().filter(|other| !other.pod.gone);
        if existing().any(|other| (other.gang(), other.pod.replica) == (gang, replica)) {
            return Ok(true);
        }
        if existing().count() >= self.quota {
            return Ok(false);
        }
        let uid = format!("pod-{}", self.writes).into();
        let pod = Pod {
            uid,
            job_uid: self.job.uid.as_str().into(),
            run: gang.0,
            attempt: gang.1,
            replica,
            ..Pod::default()
        };
        self.replicas.push(Replica { pod: Arc::new(pod), process: Process::Unstarted, node_died: None });
        self.gangs.entry(gang).or_insert(Gang { counters, ..Gang::default() });
        self.wrote();
        Ok(true)
    }

    pub fn change_pod(&mut self, uid: &str, change: impl FnOnce(&mut Pod)) {
        if let Some(replica) = self.replicas.iter_mut().find(|replica| *replica.pod.uid == *uid) {
            change(Arc::make_mut(&mut replica.pod));
        }
        self.wrote();
    }

    pub fn release(&mut self) -> Verdict {
        self.wrote();
        let ended =
            self.job.status.phase.is_some_and(|phase| phase.is_finished() || phase == Phase::Suspended);
        if ended && self.replicas.iter().any(Replica::is_training) {
            return Err("a reservation was released under a running rank".into());
        }
        Ok(())
    }

    fn wrote(&mut self) {
        self.writes += 1;
        self.stirred = true;
        self.record();
    }

    /// Never more than the job's own failures, and exactly those when no evidence was destroyed.
    fn check_budget(&self) -> Verdict {
        let status = &self.job.status;
        let gangs = self.gangs.iter().filter(|((run, _), _)| *run == status.run);
        let crashes: u32 = gangs.map(|(_, gang)| gang.crashes).sum();
        let max = self.job.controls.budget().max_restarts;
        let charged = status.restarts + u32::from(status.phase == Some(Phase::Failed));
        let exact = self.hostile || !self.job.is_over() || charged == crashes;
        let spent = status.phase != Some(Phase::Failed) || status.restarts == max;
        if charged <= crashes && status.restarts <= max && exact && spent {
            return Ok(());
        }
        Err(format!(
            "the budget is wrong: {charged} charged for {crashes} crashes, of {max}: {}",
            status.message
        ))
    }

    pub fn check_at_rest(&self) -> Verdict {
        let status = &self.job.status;
        let idle = status.progress.held.is_empty() && !self.replicas.iter().any(Replica::is_training);
        let explained = match status.phase {
            Some(Phase::Succeeded | Phase::Failed) => idle,
            Some(Phase::Suspended) => idle && self.job.controls.suspend,
            _ => {
                self.quota == 0
                    && status.progress.stage == Stage::Creating
                    && status.message.contains("quota")
            }
        };
        if explained { Ok(()) } else { Err(format!("stuck for no stated reason: {status:#?}")) }
    }
}
