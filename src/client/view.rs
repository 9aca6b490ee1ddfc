//! The one view of a job.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;

use super::advice::Situation;
use super::failure::FailureView;
use super::hyperparameters::Hyperparameters;
use super::job::{Job, Pods};
use super::pod::{self, FailingSidecar, PodView, SpareView, TrainerState};
use super::progress::{self, Stopwatch};
use super::ranks::{self, RankView};
use super::status::PublicStatus;
use super::verdict;
use crate::api::{Goal, Phase};
use crate::lifecycle::{Pod, Seconds, seconds};
use crate::plan::Plan;
use crate::protocol::Stacks;

/// All that is shown of a job. It does not depend on the time, so it changes only when the job or a pod does.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JobView {
    pub name: String,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    pub creation_time: Option<Time>,

    /// Whether `spec.suspend` is set.
    pub suspend: bool,
    /// Whether a rule has suspended it, until a restart is asked for.
    pub suspended_by_rule: bool,
    pub hyperparameters: Hyperparameters,
    /// Which way the tracked metric is better, if the spec says.
    pub goal: Option<Goal>,
    /// Rank 0's command line, or else that of the program that starts the ranks.
    pub command: Option<String>,
    /// Absent if the spec is not valid, or if the job was read without it.
    #[serde(skip)]
    pub plan: Option<Arc<Plan>>,

    /// Absent until the operator has seen the last edit or request to restart.
    pub phase: Option<Phase>,
    /// The reason for `phase`.
    pub message: String,
    /// What `muster wait` exits with. It is present exactly when the job has finished.
    pub exit_code: Option<u8>,
    /// The next thing to try.
    pub next: String,
    pub status: PublicStatus,
    pub restarts: Restarts,
    /// Those of the status, oldest first.
    pub failures: Vec<FailureView>,
    /// For how long the run's ranks have run, if that is known.
    pub running_time: Option<Stopwatch>,
    /// For how long the run has been neither queued nor suspended.
    pub active_time: Stopwatch,

    /// The present number of replicas, if the job has a gang.
    pub size: Option<u32>,
    /// Each replica's newest pod, in order. Between two attempts these are the pods of the one before.
    pub replicas: Vec<PodView>,
    /// The pods that newer ones have taken over from.
    pub leaving: Vec<PodView>,
    pub spares: Vec<SpareView>,
    /// Whether the gang can change its size without all new pods.
    pub can_resize_in_place: bool,
    /// Whether the gang is known to have started, and some pod's kubelet has yet to report that.
    pub has_lagging_pod: bool,

    /// Empty until [`Self::with_stacks`], as is `ranks`.
    pub stacks: Stacks,
    pub ranks: Vec<RankView>,
}

/// The restarts of the present run.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Restarts {
    /// Those that count towards `max` now.
    pub charged: u32,
    pub max: u32,
    /// Those that were charged, and that `resetAfterSeconds` has given back.
    pub given_back: u32,
    pub free: u32,
}

impl JobView {
    pub fn new(job: &Job, pods: &Pods) -> Self {
        let (metadata, summary, phase) = (job.metadata.clone(), &job.summary, job.phase());
        let (name, namespace) = (metadata.name.unwrap_or_default(), metadata.namespace.unwrap_or_default());
        let status = PublicStatus::new(&summary.status);

        let places = progress::places(pods.owned_by(job));
        let pod_view =
            |&(replica, pod): &(u32, &Pod)| PodView::new(pod, replica, progress::is_superseded(pod, summary));
        let replicas = Vec::from_iter(places.replicas.iter().map(pod_view));
        let gang = Vec::from_iter(places.replicas.iter().map(|(_, pod)| *pod));

        let situation =
            Situation { name: &name, namespace: &namespace, phase, status: &status, replicas: &replicas };
        let next = situation.next();
        let given_back = progress::restarts_given_back(summary);
        Self {
            name,
            namespace,
            labels: metadata.labels.unwrap_or_default(),
            creation_time: metadata.creation_timestamp,
            suspend: summary.controls.suspend,
            suspended_by_rule: progress::is_suspended_by_rule(summary),
            hyperparameters: job.hyperparameters.clone(),
            goal: job.goal,
            command: job.command.clone(),
            plan: job.plan.clone(),
            phase,
            message: verdict::message(phase, &status).into(),
            exit_code: verdict::exit_code(phase, &status),
            next,
            restarts: Restarts {
                charged: status.restarts.saturating_sub(given_back),
                max: summary.controls.budget().max_restarts,
                given_back,
                free: status.disruptions,
            },
            failures: status.failures.iter().map(FailureView::new).collect(),
            status,
            running_time: progress::running_time(summary),
            active_time: progress::active_time(summary),
            size: progress::size(summary),
            replicas,
            leaving: places.leaving.iter().map(pod_view).collect(),
            spares: places.spares.iter().map(|pod| SpareView::new(pod)).collect(),
            can_resize_in_place: gang.iter().all(|pod| pod.template_hash.is_some()),
            has_lagging_pod: has_started(phase, &gang) && gang.iter().any(|pod| pod::is_unreported(pod)),
            stacks: Stacks::default(),
            ranks: Vec::new(),
        }
    }

    /// The view with what the agents have answered about their ranks.
    pub fn with_stacks(self, stacks: Stacks) -> Self {
        Self { ranks: ranks::in_order(&stacks, &self.replicas), stacks, ..self }
    }

    pub fn is_finished(&self) -> bool {
        self.exit_code.is_some()
    }

    /// The pods that are replicas, or were.
    pub fn pods(&self) -> impl Iterator<Item = &PodView> {
        self.leaving.iter().chain(&self.replicas)
    }

    pub fn replica(&self, replica: u32) -> Option<&PodView> {
        self.replicas.iter().find(|pod| pod.replica == replica)
    }

    /// A replica's pod, while its main container runs.
    pub fn running_pod(&self, replica: u32) -> Option<&PodView> {
        self.replica(replica).filter(|pod| pod.trainer == TrainerState::Running)
    }

    /// The sidecar that failed last, unless the status has a later failure.
    pub fn failing_sidecar(&self) -> Option<(&PodView, &FailingSidecar)> {
        let pods = self.replicas.iter().filter(|pod| !pod.is_deleted);
        let sidecars = pods.filter_map(|pod| Some((pod, pod.failing_sidecar.as_ref()?)));
        let (pod, sidecar) = sidecars.max_by_key(|(_, sidecar)| sidecar.exit_time)?;
        let last_failure = self.status.failures.last().and_then(|failure| seconds(&failure.time));
        (Some(sidecar.exit_time) > last_failure).then_some((pod, sidecar))
    }

    /// The time from the ranks' first start to the run's end, or to now. A suspended job has no known end.
    pub fn duration(&self, now: Seconds) -> Option<Seconds> {
        if self.status.phase == Some(Phase::Suspended) {
            return None;
        }
        Some((self.end_or(now) - seconds(&self.status.start_time)?).max(0))
    }

    /// When the run ended, or `now` if it has not.
    pub fn end_or(&self, now: Seconds) -> Seconds {
        seconds(&self.status.completion_time).unwrap_or(now)
    }
}

/// One pod can show that the gang has started, or ended, before another pod's kubelet has reported its start.
fn has_started(phase: Option<Phase>, gang: &[&Pod]) -> bool {
    match phase {
        Some(Phase::Running | Phase::Succeeded) => true,
        Some(Phase::Failed) => gang.iter().any(|pod| pod.has_met()),
        _ => false,
    }
}
