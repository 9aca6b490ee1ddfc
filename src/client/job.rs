//! What a view is made from. A job and its pods change apart from each other, so each is read once and kept.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use kube::core::ObjectMeta;

use super::hyperparameters::{self, Hyperparameters};
use super::{commands, progress};
use crate::api::{Goal, Phase, TrainingJobSpec};
use crate::lifecycle;
use crate::plan::{Plan, Site};
use crate::stored::{StoredJob, StoredPod};

/// A job without its pods.
pub struct Job {
    pub(super) metadata: ObjectMeta,
    pub(super) summary: lifecycle::Job,
    pub(super) hyperparameters: Hyperparameters,
    pub(super) goal: Option<Goal>,
    pub(super) plan: Option<Arc<Plan>>,
    pub(super) command: Option<String>,
}

impl Job {
    pub fn read(stored: &StoredJob) -> Result<Self> {
        let job = Self::read_without_plan(stored)?;
        let (run, size) = (job.summary.status.run.max(1), progress::size(&job.summary));
        let plan = stored.plan(run, size, &Site::unknown()).ok();
        Ok(Self { command: plan.as_ref().and_then(commands::of_rank_zero), plan: plan.map(Arc::new), ..job })
    }

    /// For a list of jobs, in which planning each would take most of the time.
    pub fn read_without_plan(stored: &StoredJob) -> Result<Self> {
        let summary = stored
            .summary()
            .context("cannot read the job's status: upgrade muster to the operator's version")?;
        let spec: TrainingJobSpec = stored.read_spec();
        Ok(Self {
            metadata: stored.metadata.clone(),
            summary,
            hyperparameters: hyperparameters::of(&spec),
            goal: spec.metrics.and_then(|metrics| metrics.track?.goal),
            plan: None,
            command: None,
        })
    }

    /// The phase, unless the operator has yet to see the last edit or request to restart.
    pub(super) fn phase(&self) -> Option<Phase> {
        let (job, status) = (&self.summary, &self.summary.status);
        let is_outdated = progress::has_unseen_restart(job) || status.observed_generation < job.generation;
        if is_outdated { None } else { status.phase }
    }

    pub fn is_finished(&self) -> bool {
        self.phase().is_some_and(Phase::is_finished)
    }
}

/// The pods that carry a job's name. Some may be left from an earlier job of that name.
#[derive(Default)]
pub struct Pods(BTreeMap<Box<str>, lifecycle::Pod>);

impl Pods {
    /// Adds a pod, or replaces the one of its name. A pod that muster did not make is ignored.
    pub fn insert(&mut self, stored: &StoredPod) {
        self.0.extend(stored.summary().map(|pod| (pod.name.clone(), pod)));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub(super) fn owned_by(&self, job: &Job) -> Vec<&lifecycle::Pod> {
        self.0.values().filter(|pod| *pod.job_uid == job.summary.uid).collect()
    }
}
