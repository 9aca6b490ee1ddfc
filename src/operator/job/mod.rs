//! The TrainingJob controller: it watches jobs and their pods, and does what `lifecycle` decides.

mod actions;
mod agents;
mod cache;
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
mod workload;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future, stream};
use kube::Resource;
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::cache::Cache;
use self::lanes::{Lanes, Turn};
pub use self::metrics::Metrics;
use self::planner::Plans;
use self::reconcile::JobState;
use super::api::{self, Api, Collection};
use super::reflector::{Reflector, drive};
use super::watch::Scope;
use crate::api::HeldKind;
use crate::lifecycle::Pod;
use crate::object::type_of;
use crate::plan::{Plan, Problem};
use crate::scheduling::kueue::Workload;
use crate::stored::{StoredJob, StoredPod};

/// Reconciles that have begun. Most of them only wait for a turn in their lane, which takes little memory.
const CONCURRENT_JOBS: u16 = 1024;
/// Requests in flight for one job.
const CONCURRENT_PODS: usize = 32;

/// A job's namespace and name.
type Key = ObjectRef<StoredJob>;

/// Plans a run of a job at a size, or else at the one that it wants.
pub type PlanFn = Arc<dyn Fn(&StoredJob, u32, Option<u32>) -> Result<Plan, Vec<Problem>> + Send + Sync>;

/// What all passes share.
struct Reconciler {
    api: Api,
    cache: Cache,
    plan_fn: PlanFn,
    plans: Plans,
    lanes: Lanes,
    metrics: Metrics,
    states: Mutex<HashMap<Key, JobState>>,
}

/// One pass over a job. Its requests are in the job's namespace.
#[derive(derive_more::Deref)]
struct Pass<'a> {
    #[deref]
    reconciler: &'a Reconciler,
    turn: Turn<'a>,
    key: Key,
    job: Arc<StoredJob>,
    state: JobState,
    /// These two are as of the last look.
    plan: Option<Arc<Plan>>,
    workload: Option<Workload>,
    /// For how long a slight change of the status has been put off.
    postponed: Option<Duration>,
}

impl Pass<'_> {
    fn of<K: Resource<DynamicType = ()>>(&self) -> Collection<'_> {
        self.api.of::<K>(self.job.namespace())
    }

    fn objects(&self, kind: HeldKind) -> Collection<'_> {
        self.api.of_type(type_of(kind), self.job.namespace())
    }

    async fn patch_pod(&self, pod: Arc<Pod>, mut patch: Value) -> api::Result<()> {
        patch["metadata"]["uid"] = json!(pod.uid);
        let answer = self.of::<StoredPod>().patch(&pod.name, &patch).await?;
        answer.iter().for_each(|pod| self.cache.pods.lock().record_answer(pod));
        Ok(())
    }
}

/// Makes a request for each of a job's pods, some at once, until one fails.
async fn try_each<T, E, F>(pods: Vec<T>, request: impl FnMut(T) -> F) -> Result<(), E>
where
    F: Future<Output = Result<(), E>>,
{
    stream::iter(pods).map(Ok).try_for_each_concurrent(CONCURRENT_PODS, request).await
}

/// Runs until it is dropped.
pub async fn control(
    api: Api,
    scopes: &[Scope],
    departure_taints: &[String],
    plan_fn: PlanFn,
    metrics: Metrics,
    on_ready: impl Fn(),
) {
    let _shown = metrics.show();
    let (jobs, controller) = Reflector::new(CONCURRENT_JOBS);
    let (cache, plans, lanes, states) = (Cache::new(jobs), Plans::default(), Lanes::new(), Mutex::default());
    let reconciler = Arc::new(Reconciler { api, cache, plan_fn, plans, lanes, metrics, states });
    let Reconciler { api, cache, .. } = &*reconciler;
    let results = controller.run(reconcile::reconcile, reconcile::retry, reconciler.clone());
    tokio::select! {
        () = drive(results, |job| reconcile::forget(&reconciler, &job)) => {}
        _ = future::join_all(scopes.iter().map(|scope| cache.follow(api, scope, &on_ready))) => {}
        () = cache.follow_nodes(api, departure_taints), if !departure_taints.is_empty() => {}
        () = agents::poll_leaders(cache) => {}
        () = agents::keep_waiting(cache) => {}
    }
}
