//! What to do about a job: a pure function of the job, what was seen of it, and the time.
//!
//! The caller saves the new status before it takes any action. Since every action follows from a saved status,
//! a crash between any two writes needs no recovery: the next pass decides the same again.

mod attempt;
mod blame;
mod conditions;
mod events;
mod pod;
mod record;
mod run;
mod tidy;
mod urgency;
mod wording;

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

pub use self::blame::Blame;
pub use self::conditions::failure;
pub use self::events::{Event, events, new_failures};
pub use self::pod::{Exit, Note, Pod, Trainer};
pub use self::record::counters;
pub use self::urgency::{Urgency, urgency};
pub use self::wording::headline;
use crate::api::{Held, Phase, TrainingJobStatus};
use crate::plan::{Controls, Plan, Problem};
use crate::scheduling::kueue::{Admission, Standing};

/// Seconds since the Unix epoch, which is as fine as Kubernetes keeps time.
pub type Seconds = i64;

/// How long a trainer is given to end, once its pod is due to be gone, when no kubelet confirms that it has.
const CONFIRMATION_SECONDS: Seconds = 30;

/// A job, less what only its plan needs.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub uid: String,
    pub generation: i64,
    pub spec_hash: String,
    /// The restart annotation.
    pub restart_request: Option<String>,
    pub controls: Controls,
    pub status: TrainingJobStatus,
}

/// What was seen of a job's world, and how the last actions went.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    /// The pods that carry the job's name, whichever job of that name made them.
    pub pods: Vec<Arc<Pod>>,
    /// Whether the pods, and after them the job, were read from the API server and not from a cache.
    pub live: bool,
    /// Where the job stands with Kueue, if it names a queue.
    pub admission: Option<Admission>,
    pub refusal: Option<Refusal>,
    pub released: Vec<Held>,
    pub has_secret: bool,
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

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Delete(Vec<Arc<Pod>>),
    /// Ends the pods' containers and keeps their logs.
    Stop(Vec<Arc<Pod>>),
    /// Gives the pods' agents the plan's failure policy.
    Amend(Vec<Arc<Pod>>),
    Release(Vec<Held>),
    Tell(Standing),
    /// Makes the Workload.
    Enqueue,
    /// Makes what the current attempt needs, then these replicas.
    Create(Vec<u32>),
    DeleteJob,
}

/// `plan` is that of [`Job::run`]. A job that [`Job::is_over`] needs none.
pub fn decide(job: &Job, plan: Result<&Plan, &[Problem]>, observed: &Observed, now: Seconds) -> Decision {
    let step = Step { status: job.status_of_run(now), ..Step::default() };
    let mut pass = Pass { job, plan, observed, now, step, unsure: false };
    // Pods from the future mean that the job is from the past.
    let current = pass.current();
    pass.unsure = pass.own_pods().any(|pod| (pod.run, pod.attempt) > current);
    pass.remember();
    if !pass.is_finished() {
        pass.advance();
    }
    pass.tidy();
    pass.summarise();
    if pass.unsure && !observed.live { Decision::LookAgain } else { Decision::Proceed(Box::new(pass.step)) }
}

/// One decision in the making.
struct Pass<'a> {
    job: &'a Job,
    plan: Result<&'a Plan, &'a [Problem]>,
    observed: &'a Observed,
    now: Seconds,
    step: Step,
    /// Whether the decision rests on something that a cache may have got wrong.
    unsure: bool,
}

impl<'a> Pass<'a> {
    fn current(&self) -> (u32, u32) {
        (self.step.status.run, self.step.status.attempt)
    }

    fn is_finished(&self) -> bool {
        self.step.status.phase.is_some_and(Phase::is_finished)
    }

    fn own_pods(&self) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        let uid = &self.job.uid;
        self.observed.pods.iter().filter(move |pod| *pod.job_uid == **uid)
    }

    /// The current attempt's pods, by replica.
    fn gang(&self) -> Vec<&'a Arc<Pod>> {
        let current = self.current();
        let mut gang: Vec<_> = self.own_pods().filter(|pod| (pod.run, pod.attempt) == current).collect();
        gang.sort_by_key(|pod| pod.replica);
        gang
    }

    /// Whether the time has come. If it has not, the job is looked at again when it does.
    fn reached(&mut self, time: Seconds) -> bool {
        if self.now < time {
            self.step.wake = Some(self.step.wake.map_or(time, |wake| wake.min(time)));
        }
        self.now >= time
    }

    /// Whether a trainer of this job's name may still be running. A dead node never confirms that one is not.
    fn any_alive(&mut self) -> bool {
        let alive = self.observed.pods.iter().filter(|pod| !pod.has_ended());
        let ends =
            alive.map(|pod| pod.deletion_time.map_or(Seconds::MAX, |time| time + CONFIRMATION_SECONDS));
        let last = ends.chain(seconds(&self.step.status.progress.straggler_time)).max();
        last.is_some_and(|last| last == Seconds::MAX || !self.reached(last))
    }

    /// Saves what only this pass can know.
    fn remember(&mut self) {
        let (progress, now) = (&mut self.step.status.progress, self.now);
        progress.has_secret |= self.observed.has_secret;
        let forced = self.observed.pods.iter().filter(|pod| pod.was_force_deleted());
        let last = forced.map(|pod| pod.deletion_time.unwrap_or(now).min(now) + CONFIRMATION_SECONDS).max();
        progress.straggler_time =
            progress.straggler_time.take().max(last.filter(|last| *last > now).and_then(time));
    }

    fn act(&mut self, action: Action) {
        self.step.actions.push(action);
    }
}

fn time(seconds: Seconds) -> Option<Time> {
    // Pods report times too, and the API server would refuse a status with a year past 9999 or before 1.
    Timestamp::from_second(seconds.max(0)).ok().map(Time)
}

pub fn seconds(time: &Option<Time>) -> Option<Seconds> {
    time.as_ref().map(|time| time.0.as_second())
}
