//! One pass over a job: look, decide, save the status, act; and again while actions have an outcome.
//!
//! The operator and the model both run it, each with a [`World`] of its own.

use std::sync::Arc;

use super::urgency::{Urgency, urgency};
use super::{Action, Decision, Inputs, Job, Observed, Outcomes, Pod, Query, Seconds, decide};
use crate::api::{Stage, TrainingJobStatus};
use crate::plan::{Plan, Problem};

/// After this many rounds of actions, or of queries, a job makes way for others.
const MAX_ROUNDS: usize = 5;
const MAX_QUERIES: usize = 32;

pub type Planned = Result<Arc<Plan>, Arc<[Problem]>>;

/// The cluster, as one pass over one job has it.
pub trait World {
    type Error;

    fn now(&self) -> Seconds;
    /// The job and its plan, with its pods, its quota and the sizes tried so far put in `observed`. All may be stale.
    async fn look(&mut self, observed: &mut Observed) -> Result<(Job, Planned), Self::Error>;
    /// Puts the answer in `observed`, or where the next look finds it.
    async fn answer(&mut self, query: Query, observed: &mut Observed) -> Result<(), Self::Error>;
    /// Returns whether it wrote the status, which fails unless the job is the latest. One of low urgency may wait.
    async fn save(
        &mut self,
        old: &TrainingJobStatus,
        new: &TrainingJobStatus,
        urgency: Urgency,
    ) -> Result<bool, Self::Error>;
    /// Reads the job from the API server, and returns whether it has changed.
    async fn reread_job(&mut self) -> Result<bool, Self::Error>;
    /// Later looks need not show these deleted pods.
    fn forget(&mut self, pods: &[Arc<Pod>]);
    /// Returns nothing if the watches will report all that comes of the actions.
    async fn act(
        &mut self,
        status: &TrainingJobStatus,
        actions: Vec<Action>,
    ) -> Result<Option<Outcomes>, Self::Error>;
}

/// Returns when the job needs its next pass, if nothing changes.
pub async fn pass<W: World>(world: &mut W) -> Result<Option<Seconds>, W::Error> {
    let (mut observed, mut outcomes) = (Observed::default(), Outcomes::default());
    let (mut rounds, mut queries, mut is_latest, mut spec) = (0, 0, false, None);
    while rounds < MAX_ROUNDS && queries < MAX_QUERIES {
        let (job, planned) = world.look(&mut observed).await?;
        // An outcome or an answer holds only for the spec that it was found for.
        let latest = (job.uid.clone(), job.generation);
        if spec.replace(latest.clone()).is_some_and(|earlier| earlier != latest) {
            (outcomes, observed.missing_code) = (Outcomes::default(), None);
        }
        let plan = planned.as_deref().map_err(|problems| &**problems);
        let inputs = Inputs { job: &job, plan, observed: &observed, outcomes: &outcomes, now: world.now() };
        let Decision { status, actions, wake } = match decide(inputs) {
            Ok(decision) => decision,
            Err(query) => {
                world.answer(query, &mut observed).await?;
                is_latest |= query == Query::LiveView;
                queries += 1;
                continue;
            }
        };
        if let Some(urgency) = urgency(&job.status, &status) {
            is_latest |= world.save(&job.status, &status, urgency).await?;
        }
        if !is_latest && actions.iter().any(needs_latest_job) {
            is_latest = true;
            if world.reread_job().await? {
                continue;
            }
        }
        // The pods of a stopping attempt are counted, so its deleted ones must be shown until it has stopped.
        if status.progress.stopping.is_none() {
            world.forget(&Vec::from_iter(observed.pods.iter().filter(|pod| pod.gone).cloned()));
        }
        let progress = &status.progress;
        let needs_next_plan =
            progress.stage != Stage::Waiting && plan.is_ok_and(|plan| plan.replicas != progress.replicas);
        outcomes = match world.act(&status, actions).await? {
            None if !needs_next_plan => return Ok(wake),
            outcomes => outcomes.unwrap_or_default(),
        };
        rounds += 1;
    }
    Ok(Some(world.now() + Seconds::from(rounds == MAX_ROUNDS)))
}

/// Whether a stale job could make the action hit the wrong object. One that changes pods by their UIDs cannot.
fn needs_latest_job(action: &Action) -> bool {
    !matches!(
        action,
        Action::Delete(_)
            | Action::Stop(_)
            | Action::PatchPolicy(_)
            | Action::Unlabel(_)
            | Action::UpdateWorkload(_)
            | Action::AllowAvoidedNodes
            | Action::JoinDefaultQueue
    )
}
