//! A job as decisions see it, and when it begins a new run.

use crate::api::{Held, Stage, TrainingJobStatus};
use crate::lifecycle::{Reason, Run, Seconds, failure, seconds};
use crate::plan::{Controls, Plan};

/// A job, less what only its plan needs.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub uid: String,
    pub generation: i64,
    pub creation_time: Seconds,
    pub spec_hash: String,
    /// The restart annotation.
    pub restart_request: Option<String>,
    /// Whether its sweep has suspended it, as a trial that is not worth finishing.
    pub is_stopped_by_sweep: bool,
    pub restore: Option<Restore>,
    pub controls: Controls,
    pub status: TrainingJobStatus,
}

/// What is known of a job that has no status yet, and that comes from a backup.
#[derive(Clone, Debug)]
pub enum Restore {
    /// It had finished, with this status.
    Finished(Box<TrainingJobStatus>),
    /// The backup tool may still write its status, until this time.
    AwaitStatus(Seconds),
}

impl Job {
    /// The run that the next decision is about.
    pub fn run(&self) -> u32 {
        self.status.run.saturating_add(self.begins_run().into())
    }

    /// The size of that run's gang, if it has one.
    pub fn size(&self) -> Option<u32> {
        let progress = &self.status.progress;
        (progress.stage != Stage::Waiting && progress.replicas > 0 && !self.begins_run())
            .then_some(progress.replicas)
    }

    /// Whether its run has finished and no other is due.
    pub fn is_over(&self) -> bool {
        self.status.is_finished() && !self.begins_run()
    }

    /// The Workload that it must obey.
    pub fn workload(&self, plan: Option<&Plan>) -> Option<Held> {
        Run::from(&self.status).workload(plan)
    }

    /// Whether the restart annotation has another value than the last that was acted on.
    pub fn asks_restart(&self, acted_on: &Option<String>) -> bool {
        self.restart_request.is_some() && self.restart_request != *acted_on
    }

    /// When `activeDeadlineSeconds` runs out, while time counts towards it.
    pub fn deadline(&self, status: &TrainingJobStatus) -> Option<Seconds> {
        let limit = Seconds::from(self.controls.active_deadline_seconds?);
        Some(seconds(&status.progress.active_time)? + limit - Seconds::from(status.progress.active_seconds))
    }

    fn begins_run(&self) -> bool {
        let status = &self.status;
        let is_new_generation = status.observed_generation != self.generation;
        // A hash that differs within one generation is only spelt otherwise, by another version of muster.
        let edited =
            status.spec_hash.as_ref().is_none_or(|hash| *hash != self.spec_hash && is_new_generation);
        // The fault may have been in an editable field, which the hash leaves out.
        let mended = failure(status) == Some(Reason::InvalidSpec) && is_new_generation;
        edited || mended || (status.is_finished() && self.asks_restart(&status.progress.restart_request))
    }
}
