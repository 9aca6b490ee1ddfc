//! What to do about a job: a pure function of the job, what was seen of it, and the time.
//!
//! A decision is a row of values. The pods make a [`roster`], the roster has a [`health`], a broken gang gets a
//! [`blame`], and the blame gets a [`remedy`]. [`supervise`] turns those into a status and actions. [`stopping`]
//! then sees to the last attempt's pods, [`resize`] to the gang's size and its [`spares`], [`launch`] to the next
//! attempt's pods or to a [`replacement`], and [`cleanup`] to what is no longer needed.
//!
//! The caller saves the new status before it takes any action. Since every action follows from a saved status,
//! a crash between any two writes needs no recovery: the next pass decides the same again.

mod allowed_sizes;
mod blame;
mod cleanup;
mod conditions;
mod events;
mod health;
mod image_platform;
mod job;
mod launch;
mod ledger;
mod nodes;
mod pod;
mod reason;
mod remedy;
mod replacement;
mod resize;
mod roster;
mod seating;
mod silence;
mod spares;
mod status;
mod stopping;
mod supervise;
mod training;
mod urgency;
mod wording;

#[cfg(test)]
#[cfg(target_os = "linux")]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

pub use self::blame::{Blame, blame};
pub use self::conditions::{conditions_for, failure};
pub use self::events::{Event, events, new_failures, new_remedies};
pub use self::health::has_succeeded;
pub use self::job::{Job, Restore};
pub use self::ledger::{agents_counters, freshest_report};
pub use self::pod::{Exit, NO_REPLICA, Note, Pod, Role, SidecarExit, Trainer};
pub use self::reason::Reason;
pub use self::remedy::{History, Restart, remedy};
pub use self::replacement::replacements;
use self::roster::Roster;
pub use self::training::to_status as training_status;
pub use self::urgency::{Urgency, urgency};
pub use self::wording::{
    headline, last_lines, line, problems, sidecar_exited, succeeded, suspicion, telling_line,
};
use crate::api::{Held, Stage, TrainingJobStatus};
use crate::plan::{Plan, Problem};
use crate::scheduling::kueue::{Admission, Quota, WorkloadState};

/// Seconds since the Unix epoch, which is as fine as Kubernetes keeps time.
pub type Seconds = i64;

/// Later than any time.
pub const NEVER: Seconds = Seconds::MAX;

/// Pods supply counters, and status must stay within what the API server takes for an integer.
const MAX_COUNT: u32 = 2_000_000_000;

/// What was seen of a job's world, and how the last actions went.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The pods that carry the job's name, whichever job of that name made them.
    pub pods: Vec<Arc<Pod>>,
    /// Whether the pods, and after them the job, were read from the API server and not from a cache.
    pub live: bool,
    /// Where the job stands with Kueue, if it names a queue.
    pub admission: Option<Admission>,
    pub quota: Option<Quota>,
    /// Allowed sizes at which the job does not plan. A size is tried only when a decision chooses it.
    pub invalid_sizes: BTreeSet<u32>,
    /// The namespace's default LocalQueue. It is looked for only when a job with no queue is about to get pods.
    pub default_queue: Option<DefaultQueue>,
    /// A Secret of the job's code that does not exist. It is looked for only when a pod [awaits it](Pod::code_deadline).
    pub missing_code: Option<String>,
    pub refusal: Option<Refusal>,
    pub released: Vec<Held>,
    pub secret: Option<SecretState>,
    /// Whether a replacement was not made, because it would differ from the gang's other pods.
    pub is_outdated: bool,
    pub spare_refusal: Option<SpareRefusal>,
}

/// Why a spare was not made. The gang goes on without it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SpareRefusal {
    /// It would differ from the gang's pods.
    Outdated,
    Refused(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DefaultQueue {
    Found,
    /// It cannot be read, or the job cannot be labelled for it, for this reason.
    Blocked(String),
}

/// What came of making the job's Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SecretState {
    Present,
    /// It had to be made again, with new keys, when the gang had pods already.
    Replaced,
}

/// Why an object could not be made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It is malformed, and always will be.
    Invalid(String),
    /// A quota, a policy or a missing component stands in the way.
    Denied(String),
    /// The request failed, and may work next time.
    Failed(String),
}

impl Refusal {
    pub fn why(&self) -> &str {
        let (Self::Invalid(why) | Self::Denied(why) | Self::Failed(why)) = self;
        why
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// The view may be stale where it matters. Decide again on a live one.
    LookAgain,
    Proceed(Box<Step>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    pub status: TrainingJobStatus,
    pub actions: Vec<Action>,
    /// When to decide again even if nothing changes.
    pub wake: Option<Seconds>,
}

impl Step {
    /// Whether it turns to making the pods of an attempt that had none in the status `before`.
    pub fn begins_attempt(&self, before: &TrainingJobStatus) -> bool {
        let place = |status: &TrainingJobStatus| (status.run, status.attempt, status.progress.stage);
        self.status.progress.stage == Stage::Creating && place(&self.status) != place(before)
    }

    /// The gang's size, if the plan that it was decided on is for another.
    pub fn new_size(&self, plan: &Plan) -> Option<u32> {
        let progress = &self.status.progress;
        (progress.stage != Stage::Waiting && progress.replicas != plan.replicas).then_some(progress.replicas)
    }

    /// Whether the next decision must be shown the deleted pods again, to count those of a stopping attempt.
    pub fn needs_deleted_pods(&self) -> bool {
        self.status.progress.stopping.is_some()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Delete(Vec<Arc<Pod>>),
    /// Ends the pods' containers and keeps their logs.
    Stop(Vec<Arc<Pod>>),
    /// Gives the pods' agents the plan's failure policy.
    PatchPolicy(Vec<Arc<Pod>>),
    Release(Vec<Held>),
    UpdateWorkload(WorkloadState),
    CreateWorkload,
    /// Lets a waiting Workload have the avoided nodes that it excludes.
    AllowAvoidedNodes,
    /// Labels the job for its namespace's default LocalQueue.
    JoinDefaultQueue,
    /// Makes what the current attempt needs, then these replicas.
    Create(Vec<u32>),
    /// Makes the next pods of these replicas, if they would be like the gang's others.
    Replace(Vec<u32>),
    /// Makes the spares with these numbers, if they would be like the gang's pods.
    CreateSpares(Vec<u32>),
    /// Tells running pods the places that they have here, if their orders would be like those that they were made with.
    Assign {
        pods: Vec<Arc<Pod>>,
        leader: Option<IpAddr>,
    },
    /// Takes pods that have been replaced out of the gang's Services.
    Unlabel(Vec<Arc<Pod>>),
    DeleteJob,
}

/// All that a decision rests on.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    job: &'a Job,
    plan: Result<&'a Plan, &'a [Problem]>,
    observed: &'a Observed,
    now: Seconds,
}

/// What one part of a decision asks for, besides its changes to the status.
#[derive(Default)]
struct Todo {
    actions: Vec<Action>,
    /// The times at which it would decide otherwise, even if nothing else changed.
    deadlines: Vec<Seconds>,
    /// Whether it rests on a pod's absence, which a cache can get wrong.
    needs_live_view: bool,
}

impl Todo {
    fn act(action: Action) -> Self {
        Self { actions: vec![action], ..Self::default() }
    }

    fn wait_until(deadlines: impl IntoIterator<Item = Seconds>) -> Self {
        Self { deadlines: deadlines.into_iter().collect(), ..Self::default() }
    }

    fn and(mut self, other: Self) -> Self {
        self.actions.extend(other.actions);
        self.deadlines.extend(other.deadlines);
        self.needs_live_view |= other.needs_live_view;
        self
    }
}

/// `plan` is that of [`Job::run`] at [`Job::size`]. A job that [`Job::is_over`] needs none.
pub fn decide(job: &Job, plan: Result<&Plan, &[Problem]>, observed: &Observed, now: Seconds) -> Decision {
    let inputs = Inputs { job, plan, observed, now };
    if let Some(step) = status::restore(inputs) {
        return Decision::Proceed(Box::new(step));
    }
    let mut status = status::stored_or_new(inputs);
    status.progress.held.retain(|held| !observed.released.contains(held));
    status.progress.has_secret |= observed.secret.is_some();

    let start = seating::notice_start(inputs, &mut status);
    let before = seating::view(inputs, &status);
    let seen = Inputs { observed: &before, ..inputs };
    let supervision = supervise::supervise(seen, &mut status);
    let stopping = stopping::track_stopping_pods(seen, &mut status);
    let resize = resize::adjust(seen, &mut status);
    let after = seating::view(inputs, &status);
    let inputs = Inputs { observed: &after, ..inputs };
    let launch = launch::launch(inputs, &mut status);
    // Clean-up is decided last, but its actions go first: the others may need what it frees.
    let todo = [start, supervision, stopping, resize, launch]
        .into_iter()
        .fold(cleanup::clean_up(inputs, &mut status), Todo::and);
    let roster = Roster::new(inputs, &status);
    training::absorb_samples(&roster, &mut status);
    ledger::count_time_run(&job.status, &mut status, now);
    status::summarise(inputs, &roster, &mut status);

    if (todo.needs_live_view || roster.has_later_pods) && !observed.live {
        return Decision::LookAgain;
    }
    let deadlines = todo.deadlines.into_iter().chain(job.deadline(&status));
    let wake = deadlines.filter(|deadline| (now + 1..NEVER).contains(deadline)).min();
    Decision::Proceed(Box::new(Step { status, actions: todo.actions, wake }))
}

pub fn time(seconds: Seconds) -> Option<Time> {
    // Pods report times too, and the API server would refuse a status with a year past 9999 or before 1.
    Timestamp::from_second(seconds.max(0)).ok().map(Time)
}

pub fn seconds(time: &Option<Time>) -> Option<Seconds> {
    time.as_ref().map(|time| time.0.as_second())
}
