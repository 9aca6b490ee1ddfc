//! The TrainingJob controller: it watches jobs and their pods, and does what `lifecycle` decides.

mod actions;
mod agents;
mod cache;
mod code;
mod create;
mod departures;
mod index;
mod join;
mod labels;
mod lanes;
mod metrics;
mod objects;
mod planner;
mod reconcile;
#[cfg(test)]
mod tests;
mod volume_claims;
mod workload;

use std::sync::Arc;

use futures::future;
use kube::runtime::reflector::ObjectRef;

use self::cache::Cache;
use self::lanes::Turn;
pub use self::metrics::Metrics;
use self::reconcile::Reconciler;
use super::api::{Api, Collection};
use super::reflector::{Reflector, drive};
use super::watch::Scope;
use crate::api::{HeldKind, TrainingJobStatus};
use crate::object::type_of;
use crate::plan::{Plan, Problem};
use crate::stored::{StoredJob, StoredPod};

/// Reconciles that have begun. Most of them only wait for a turn in their lane, which takes little memory.
const CONCURRENT_JOBS: u16 = 1024;
/// Requests in flight for one job.
const CONCURRENT_PODS: usize = 32;

/// A job's namespace and name.
type Key = ObjectRef<StoredJob>;

/// Plans a run of a job at a size, or else at the one that it wants.
pub type PlanFn = Arc<dyn Fn(&StoredJob, u32, Option<u32>) -> Result<Plan, Vec<Problem>> + Send + Sync>;

/// The job that a reconcile makes requests for, with its saved status, and what it makes them with.
#[derive(Clone, Copy)]
struct Context<'a> {
    api: &'a Api,
    cache: &'a Cache,
    turn: &'a Turn<'a>,
    job: &'a StoredJob,
    status: &'a TrainingJobStatus,
}

impl<'a> Context<'a> {
    fn pods(self) -> Collection<'a> {
        self.api.of::<StoredPod>(self.job.namespace())
    }

    fn objects(self, kind: HeldKind) -> Collection<'a> {
        self.api.of_type(type_of(kind), self.job.namespace())
    }
}

/// Runs until it is dropped.
pub async fn control(
    api: Api,
    scopes: &[Scope],
    departure_taints: &[String],
    plan: PlanFn,
    metrics: Metrics,
    on_ready: impl Fn(),
) {
    let _shown = metrics.show();
    let (jobs, controller) = Reflector::new(CONCURRENT_JOBS);
    let reconciler = Arc::new(Reconciler::new(api, Cache::new(jobs), plan, metrics));
    let Reconciler { api, cache, .. } = &*reconciler;
    let results = controller.run(reconcile::reconcile, reconcile::retry, reconciler.clone());
    tokio::select! {
        () = drive(results, |job| reconciler.forget(&job)) => {}
        _ = future::join_all(scopes.iter().map(|scope| cache.follow(api, scope, &on_ready))) => {}
        () = cache.follow_nodes(api, departure_taints), if !departure_taints.is_empty() => {}
        () = agents::poll_leaders(cache) => {}
        () = agents::keep_waiting(cache) => {}
    }
}
