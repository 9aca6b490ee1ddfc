//! The view of a sweep.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kube::ResourceExt;

use super::verdict::phase_name;
use super::view::JobView;
use crate::api::{Phase, Take, TrainingSweepStatus, Trial, TrialState};
use crate::stored::StoredSweep;
use crate::sweep::{SweepPlan, TrialJob};

pub struct SweepView {
    pub name: String,
    /// Absent for a sweep that runs on this machine.
    pub namespace: Option<String>,
    /// Absent if the spec is not valid.
    pub plan: Option<SweepPlan>,
    /// It has no phase until the operator has seen the last edit.
    pub status: TrainingSweepStatus,
    /// The trials' jobs by name, if they have been asked for.
    pub jobs: BTreeMap<String, TrialJob>,
}

/// How far a trial has come.
pub struct TrialView<'a> {
    pub state: String,
    /// The objective's value.
    pub value: Option<String>,
    pub step: Option<u64>,
    pub curve: &'a [String],
}

impl SweepView {
    pub fn new(stored: &StoredSweep) -> Result<Self> {
        let mut status = stored
            .status()
            .context("cannot read the sweep's status: upgrade muster to the operator's version")?;
        if Some(status.observed_generation) < stored.metadata.generation {
            status.phase = None;
            status.message = "The operator has not seen this spec yet".into();
        }
        let (plan, jobs) = (stored.plan(&status).ok(), BTreeMap::new());
        Ok(Self { name: stored.name_any(), namespace: stored.namespace(), plan, status, jobs })
    }

    pub fn set_jobs(&mut self, jobs: Vec<JobView>) {
        let entry = |job: JobView| {
            // Only a sweep's decisions ask who has suspended a job.
            let (is_held, is_current) = (false, job.phase.is_some());
            (job.name, TrialJob::new(&job.status, job.suspend, is_held, is_current))
        };
        self.jobs = jobs.into_iter().map(entry).collect();
    }

    /// The sweep's status is not written at each step, so the figures of a running trial come from its job.
    pub fn trial<'a>(&'a self, trial: &'a Trial, take: Take) -> TrialView<'a> {
        let state = format!("{:?}", trial.state);
        let (TrialState::Running, Some(job)) = (trial.state, self.jobs.get(&trial.trial)) else {
            return TrialView { state, value: trial.value.clone(), step: trial.step, curve: &trial.curve };
        };
        // To its sweep, a trial is running even while its job is in a queue or starting.
        let state = match job.signals.phase {
            Some(phase) if !phase.is_finished() => phase_name(Some(phase)),
            _ => state,
        };
        TrialView { state, value: job.value(take), step: job.step, curve: &job.curve }
    }

    pub fn is_finished(&self) -> bool {
        self.status.phase.is_some_and(Phase::is_finished)
    }

    pub fn exit_code(&self) -> u8 {
        (self.status.phase != Some(Phase::Succeeded)).into()
    }
}
