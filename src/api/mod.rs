//! The TrainingJob and TrainingSweep resources. Doc comments on fields are what `kubectl explain` prints.

mod accelerator;
mod checkpoints;
mod choice;
mod concern;
mod crd;
mod elastic;
mod hyperparameters;
mod job;
mod launcher;
mod policy;
mod rules;
mod status;
mod sweep;
mod sweep_rules;
mod sweep_status;
mod training;

pub use accelerator::{Accelerator, AcceleratorType, Vendor, Vipu};
pub use checkpoints::{Checkpoint, Checkpoints};
pub use concern::{Concern, ConcernType, FailureRule, RuleAction};
pub use crd::{crd, sweep_crd};
pub use elastic::{Elastic, LastResize, Spares};
pub use hyperparameters::{DerivedHyperparameter, HyperparameterFormat, ListForm, Style};
pub use job::{
    Code, PodTemplate, PodTemplateMetadata, TrainingJob, TrainingJobSpec, VolumeClaimMetadata,
    VolumeClaimTemplate,
};
pub use launcher::{Launcher, LauncherType};
pub use policy::{FailurePolicy, GangScheduler, RestartStrategy, Scheduling, SuccessPolicy, UpdatePolicy};
pub(crate) use rules::{ACCELERATOR_FIELDS, EDITABLE_FIELDS, LAUNCHER_FIELDS, RESERVED_VARIABLES};
pub use status::{
    EarlierRun, FailureRecord, Held, HeldKind, Phase, Progress, ReplacedReplica, RestartCount, Stage,
    Stopping, Suspect, TrainingJobStatus,
};
pub use sweep::{
    EarlyStopping, JobTemplate, JobTemplateMetadata, Objective, Parameter, Take, TrainingSweep,
    TrainingSweepSpec,
};
pub use sweep_status::{BestTrial, Method, TrainingSweepStatus, Trial, TrialState};
pub use training::{Goal, Logs, MetricPattern, Metrics, StepValue, TrackedMetric, Training};

/// The label that holds the job's name, on everything that muster makes.
pub const JOB_LABEL: &str = "muster.dev/job";
/// The label that holds a pod's replica index, from 0.
pub const REPLICA_LABEL: &str = "muster.dev/replica";
/// The label that holds a pod's run, from 1.
pub const RUN_LABEL: &str = "muster.dev/run";
/// The label that holds a pod's attempt within its run, from 1.
pub const ATTEMPT_LABEL: &str = "muster.dev/attempt";
/// The label that holds how many pods a replica had before this one in its attempt. Its first pod has none.
pub const INCARNATION_LABEL: &str = "muster.dev/incarnation";
/// The label that holds a spare's number, for as long as it has no replica.
pub const SPARE_LABEL: &str = "muster.dev/spare";
/// The label that holds the sweep's name, on each of its trials.
pub const SWEEP_LABEL: &str = "muster.dev/sweep";
/// This annotation of a trial says that its sweep has suspended it, and will resume it.
pub const HOLD_ANNOTATION: &str = "muster.dev/held";
/// This annotation of a trial says that its sweep has stopped it early, and will not resume it.
pub const STOPPED_ANNOTATION: &str = "muster.dev/stopped";
/// A new value in this annotation of a job asks for a new attempt, or a new run if the job has finished.
pub const RESTART_ANNOTATION: &str = "muster.dev/restart";
/// The annotation that says what a pod's labels must be, where its name does not.
pub(crate) const PLACE_ANNOTATION: &str = "muster.dev/place";
/// The annotation that carries the orders of a new place into a running pod.
pub(crate) const ASSIGNMENT_ANNOTATION: &str = "muster.dev/assignment";
/// The name of the container that runs the job's command.
pub const MAIN_CONTAINER: &str = "trainer";
