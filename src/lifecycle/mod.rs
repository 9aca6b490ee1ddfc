//! What to do about a job: a pure function of the job, what was seen of it, and the time.
//!
//! A decision has four steps. [`observe`] says what has happened to the run, and [`transition`] applies that, until
//! the run is only waiting. [`actions`] says what to ask of the cluster meanwhile, and [`describe`] writes the status.
//!
//! The [`driver`] saves the new status before it takes any action. Since every action follows from a saved status,
//! a crash between any two writes needs no recovery: the next pass decides the same again.

mod actions;
mod describe;
pub mod driver;
mod input;
mod observe;
mod state;
mod urgency;
mod view;

#[cfg(test)]
#[cfg(target_os = "linux")]
mod simulation;
#[cfg(test)]
mod tests;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

pub use self::actions::Action;
use self::actions::actions;
pub use self::describe::concerns;
pub use self::describe::conditions::{HEALTHY, conditions_for};
use self::describe::describe;
pub use self::describe::events::{Event, events, new_failures, new_remedies};
pub use self::describe::training::{
    add_losses, false_starts, from_status as training_sample, to_status as training_status,
};
pub use self::describe::wording::{STUCK_AT_EXIT, headline, sidecar_exited, succeeded, suspicion};
pub use self::input::job::{Job, Restore};
use self::input::pod::CONFIRMATION_SECONDS;
pub use self::input::pod::{Exit, Note, Pod, SidecarExit, Trainer};
use self::input::text::{MAX_NOTE, not_admitted, tail, with_reason};
pub use self::input::text::{last_lines, line, problems, telling_line};
pub use self::input::{DefaultQueue, Observed, Outcomes, Query, Refusal, SecretState, SpareRefusal};
pub use self::observe::blame::{Blame, blame};
pub use self::observe::health::has_succeeded;
use self::observe::holdup::Holdup;
pub use self::observe::remedy::{Restart, remedy};
use self::observe::{AllowedSizes, Observation, Wait, observe, wanted_objects};
use self::state::EarlierTrainers;
pub use self::state::Run;
use self::state::gang::{Gang, Leaving, Loss, Place};
use self::state::ledger::{Cost, Start};
pub use self::state::ledger::{MAX_FAILURES, Spent};
use self::state::nodes::Nodes;
pub use self::state::reason::{Reason, Remedy, failure};
use self::state::transition::{
    Attempt, Change, EndReason, Finish, IN_FLIGHT_SECONDS, Mismatch, Verdict, transition,
};
pub use self::urgency::Urgency;
use self::view::View;
pub use self::view::{Replica, freshest_report};
use crate::api::TrainingJobStatus;
use crate::plan::{Plan, Problem};

/// Seconds since the Unix epoch, which is as fine as Kubernetes keeps time.
pub type Seconds = i64;

/// Later than any time.
pub const NEVER: Seconds = Seconds::MAX;

/// Pods supply counters, and status must stay within what the API server takes for an integer.
const MAX_COUNT: u32 = 2_000_000_000;

/// Far more than any run needs to catch up with its pods. It keeps a mistake from holding up other jobs.
const MAX_CHANGES: usize = 100;

/// All that a decision rests on.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub job: &'a Job,
    /// That of [`Job::run`] at [`Job::size`]. A job that [`Job::is_over`] needs none.
    pub plan: Result<&'a Plan, &'a [Problem]>,
    pub observed: &'a Observed,
    pub outcomes: &'a Outcomes,
    pub now: Seconds,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decision {
    pub status: TrainingJobStatus,
    pub actions: Vec<Action>,
    /// When to decide again even if nothing changes.
    pub wake: Option<Seconds>,
}

/// After a [`Query`], find the answer and decide again.
pub fn decide(inputs: Inputs) -> Result<Decision, Query> {
    let Inputs { job, now, .. } = inputs;
    let put_off = |wake| Decision { status: job.status.clone(), actions: Vec::new(), wake: Some(wake) };
    match &job.restore {
        Some(Restore::Finished(saved)) => {
            return Ok(Decision { status: describe::restored(job, saved, now), ..Decision::default() });
        }
        // A status written now could conflict with the one that the backup tool is about to write.
        Some(Restore::AwaitStatus(deadline)) if now < *deadline => return Ok(put_off(*deadline)),
        _ => {}
    }
    let mut run = Run::from(&job.status).with_outcomes(inputs.outcomes);
    let mut changes: Vec<Change> = Vec::new();
    while changes.len() < MAX_CHANGES {
        let view = View::new(inputs, &run);
        match observe(&view)? {
            Observation::Changes(next) => {
                run = next.iter().fold(run, |run, change| transition(run, change, now));
                changes.extend(next);
            }
            Observation::Waiting(wait) => {
                let actions = actions(&view, &changes, &wait)?;
                let status = describe(&view, &changes, &wait);
                view.wake_at(job.deadline(&status));
                return Ok(Decision { status, actions, wake: view.wake.get() });
            }
        }
    }
    debug_assert!(false, "the run does not settle: {:#?}", &changes[MAX_CHANGES - 4..]);
    Ok(put_off(now + 10))
}

pub fn time(seconds: Seconds) -> Option<Time> {
    // Pods report times too, and the API server would refuse a status with a year past 9999 or before 1.
    Timestamp::from_second(seconds.max(0)).ok().map(Time)
}

pub fn seconds(time: &Option<Time>) -> Option<Seconds> {
    time.as_ref().map(|time| time.0.as_second())
}
