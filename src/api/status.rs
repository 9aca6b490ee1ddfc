//! What the operator reports, and what it must remember.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Concern, LastResize, Spares, Training};

/// The state of the job's current run.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct TrainingJobStatus {
    /// Queued, Starting, Running, Restarting, Suspended, Succeeded or Failed.
    pub phase: Option<Phase>,
    /// One line that says why the job is not running, or what broke.
    pub message: String,
    /// The launcher type, as given or inferred.
    pub launcher: Option<String>,
    /// Ranks in total.
    pub processes: Option<u32>,
    /// The devices of all replicas, such as `32 GPU`.
    pub accelerator: Option<String>,
    /// Replicas whose ranks are running, such as `3/4`.
    pub ready: Option<String>,
    /// The present size, in replicas.
    pub replicas: Option<u32>,
    /// The spares that are ready and that are wanted, such as `1/2`.
    pub spares: Option<String>,
    /// The run, from 1. An edit to what runs, or a restart of a finished job, starts the next.
    pub run: u32,
    /// The gang of pods within the run, from 1.
    pub attempt: u32,
    /// Restarts of this run that were charged to `maxRestarts`.
    pub restarts: u32,
    /// Restarts of this run that were free.
    pub disruptions: u32,
    /// When this run's ranks first started.
    pub start_time: Option<Time>,
    /// When this run succeeded or failed.
    pub completion_time: Option<Time>,
    /// The generation of the spec that this status describes; -1 until the operator has seen the job.
    pub observed_generation: i64,
    /// A hash of the fields that say what runs.
    pub spec_hash: Option<String>,
    /// The step and the metrics of this run.
    pub training: Option<Training>,
    /// What muster has noticed about the training, at most one of each type.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub concerns: Vec<Concern>,
    /// The last 10 earlier runs, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<EarlierRun>,
    /// The last 5 failures, oldest first. Each names the first thing to break, not the peers that it took
    /// down.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<FailureRecord>,
    /// The nodes that this run's later pods stay off if they can: the latest 16 with evidence against
    /// them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoided_nodes: Vec<String>,
    /// Suspended, Succeeded, Failed, Finished and Healthy for `kubectl wait`; Reconciling, Ready and Stalled for
    /// GitOps tools.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The operator's own notes. Do not build on them.
    pub progress: Progress,
}

impl TrainingJobStatus {
    /// Whether the run has succeeded or failed.
    pub fn is_finished(&self) -> bool {
        self.phase.is_some_and(Phase::is_finished)
    }
}

/// Where a run stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum Phase {
    /// Waiting for quota.
    Queued,
    /// The first pods are on their way.
    Starting,
    /// All ranks have started.
    Running,
    /// Between two gangs, or while a pod is being replaced or the size is changing.
    Restarting,
    /// Stopped by `spec.suspend`, or by a rule.
    Suspended,
    /// Every rank exited 0.
    Succeeded,
    /// It broke and may not restart.
    Failed,
}

impl Phase {
    /// Whether the run has ended.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// A run as it stood when the next began.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct EarlierRun {
    /// Its number.
    pub run: u32,
    /// Its last phase.
    pub phase: Option<Phase>,
    /// Its last message.
    pub message: String,
    /// When its ranks first started.
    pub start_time: Option<Time>,
    /// When it succeeded or failed, if it did.
    pub completion_time: Option<Time>,
    /// Its last step.
    pub step: Option<u64>,
    /// The last value of each of its metrics.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, String>,
}

/// The first thing to break in one failure.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct FailureRecord {
    /// When it broke.
    pub time: Option<Time>,
    /// The kind of failure, such as Error, OutOfMemory, Preempted or NodeLost.
    pub reason: String,
    /// Whether it counted against the job.
    pub charged: bool,
    /// The rank, if one is to blame.
    pub rank: Option<u32>,
    /// The replica, if one is to blame.
    pub replica: Option<u32>,
    /// That replica's pod.
    pub pod: Option<String>,
    /// That pod's node.
    pub node: Option<String>,
    /// The exit code; after a signal, 128 plus its number.
    pub exit_code: Option<i32>,
    /// The rank's last lines, or an explanation.
    #[serde(default)]
    pub message: String,
    /// What was done about it: InPlace, ReplacePod, Spare, Shrink, NewPods, Suspend or None.
    pub remedy: Option<String>,
    /// The time from the break until the ranks had started again.
    pub down_seconds: Option<u32>,
    /// The time from the break until the training was back at the step that it had reached, or broke again.
    pub lost_seconds: Option<u32>,
    /// How many steps the ranks showed a second time meanwhile.
    pub lost_steps: Option<u64>,
    /// A rank that was somewhere else than its peers.
    pub suspect: Option<Suspect>,
    /// A sidecar of that pod that had just failed, and may be the cause.
    pub sidecar: Option<String>,
    /// The type of the concern that it was or that it showed, such as Hung or ProgramError.
    pub concern: Option<String>,
    /// The line that names the error.
    pub error: Option<String>,
    /// The kind of that error, if muster knows its text, such as Startup or DeviceMemory.
    pub signature: Option<String>,
    /// The last step that the ranks had shown since they started.
    pub step: Option<u64>,
    /// Whether the evidence is against the node or clears it. Absent if it does neither.
    pub node_at_fault: Option<bool>,
    /// True if it came before its start's first step, so that the next start takes an earlier checkpoint.
    pub false_start: Option<bool>,
}

/// The odd rank out in a failure.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Suspect {
    /// Its rank, if its launcher gave that in a variable.
    pub rank: Option<u32>,
    /// Its replica.
    pub replica: u32,
    /// That replica's pod.
    pub pod: Option<String>,
    /// That pod's node.
    pub node: Option<String>,
    /// Whether the failure counts against its pod and node, since the others were waiting for it.
    pub blamed: bool,
    /// Its innermost function outside the libraries, or its state if it is not Python.
    pub location: String,
    /// A function to a line, the innermost first.
    pub stack: String,
}

impl FailureRecord {
    /// What is known of it by the time that the ranks start again.
    pub(crate) fn without_losses(&self) -> Self {
        Self { lost_seconds: None, lost_steps: None, ..self.clone() }
    }

    /// The pod and the node that the failure counts against.
    pub(crate) fn culprit(&self) -> (Option<&String>, Option<&String>) {
        match &self.suspect {
            Some(Suspect { blamed: true, pod, node, .. }) => (pod.as_ref(), node.as_ref()),
            _ => (self.pod.as_ref(), self.node.as_ref()),
        }
    }
}

/// What the operator must remember between two looks at a job.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Progress {
    /// How far the current attempt has come.
    pub stage: Stage,
    /// The size of the current attempt's gang.
    pub replicas: u32,
    /// The least size that was allowed when the attempt began, if the job had `elastic`.
    pub min_replicas: Option<u32>,
    /// Whether its pods run the agent.
    pub agent: bool,
    /// When its ranks last started.
    pub running_time: Option<Time>,
    /// Whether a rule has suspended the job, until the restart annotation changes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub suspended_by_rule: bool,
    /// For how long the ranks ran in this run's earlier starts.
    pub ran_seconds: Option<u32>,
    /// When it was first seen broken, while the cause is awaited.
    pub broken_time: Option<Time>,
    /// Nothing more is made before this time.
    pub retry_time: Option<Time>,
    /// Until when the trainer of a pod that has vanished may still be running.
    pub straggler_time: Option<Time>,
    /// Until when a replaced pod may still be running, if no kubelet says that it has ended.
    pub fence_time: Option<Time>,
    /// The attempt that ended last, until all its trainers are accounted for.
    pub stopping: Option<Stopping>,
    /// The replicas of the current attempt that have had more than one pod.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub seats: Vec<ReplacedReplica>,
    /// The current attempt's last resize. `seats` count from there.
    pub seating: Option<LastResize>,
    /// The current attempt's spares.
    pub spares: Option<Spares>,
    /// When pods that exist were last given a new place, until the ranks have started there.
    pub seated_time: Option<Time>,
    /// Whether the job must queue again, since it was restarted with another quota than it wants.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub requeue: bool,
    /// Since when the gang has been waiting for replacements, or for a resize.
    pub replacing_time: Option<Time>,
    /// Since when the ranks have been down because of a failure.
    pub down_time: Option<Time>,
    /// The latest nodes with one failure against them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub suspect_nodes: Vec<String>,
    /// Charged restarts that `resetAfterSeconds` has given back.
    pub forgiven: Option<u32>,
    /// The time that has counted towards `resetAfterSeconds`.
    pub clean_seconds: Option<u32>,
    /// Attempts that have ended since the job last ran steadily. The back-off grows with it.
    pub setbacks: u32,
    /// Times that this run's ranks have been started.
    pub starts: u32,
    /// Free restarts that the job may itself have caused, since it last ran steadily.
    pub excused: u32,
    /// The counters as the attempt's agents last reported them, once the operator has added to the run's.
    pub reported: Option<RestartCount>,
    /// Time counted towards the deadline before `activeTime`.
    pub active_seconds: u32,
    /// Since when time has been counting towards the deadline.
    pub active_time: Option<Time>,
    /// The last value of the restart annotation that was acted on.
    pub restart_request: Option<String>,
    /// The job's name when the run finished. A copy of the job under another name has not finished.
    pub job_name: Option<String>,
    /// Whether the job's Secret has been made. The operator may not read it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_secret: bool,
    /// Objects to give back when the job ends or is suspended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held: Vec<Held>,
}

/// A replica whose pod has been replaced within an attempt.
#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ReplacedReplica {
    /// The replica.
    pub replica: u32,
    /// How many pods it had before the present one.
    pub incarnation: u32,
    /// How many of those, from the first on, are known to run nothing.
    pub ended: u32,
    /// Whether the present one has been made, so that it is lost if it is missing.
    pub made: bool,
    /// Whether its ranks have started.
    pub started: bool,
    /// Whether an earlier pod's node is lost or going, so that the present one must stay off it.
    pub lost: bool,
    /// The number of the spare that is its present pod, if one is.
    pub spare: Option<u32>,
}

/// An attempt that has ended, and whose trainers may still be running.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Stopping {
    /// Its run.
    pub run: u32,
    /// Its number within the run.
    pub attempt: u32,
    /// How many pods it is known to have had.
    pub pods: u32,
    /// The value of `starts` if its ranks have started.
    pub starts: u32,
    /// When it ended.
    pub time: Option<Time>,
    /// Its pods' grace period.
    pub grace_seconds: u32,
    /// Whether the user has asked for the ranks to run again, even if these turn out to have succeeded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub superseded: bool,
}

/// A count of restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct RestartCount {
    /// Those that were charged.
    pub restarts: u32,
    /// Those that were free.
    pub disruptions: u32,
}

/// How far an attempt has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum Stage {
    /// It has no pods.
    #[default]
    Waiting,
    /// Its pods are being made.
    Creating,
    /// All its pods were made, so a missing one is a lost one.
    Created,
}

/// An object that reserves something for the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Held {
    /// What it is.
    pub kind: HeldKind,
    /// Its name, in the job's namespace.
    pub name: String,
}

/// The kinds of object that reserve something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum HeldKind {
    /// A Service with an address.
    Service,
    /// A ResourceClaimTemplate.
    ClaimTemplate,
    /// A Workload of Kueue.
    Workload,
    /// A PodGroup of Volcano.
    VolcanoGroup,
    /// A PodGroup of scheduler-plugins.
    CoschedulingGroup,
    /// A PodGroup of KAI.
    KaiGroup,
}
