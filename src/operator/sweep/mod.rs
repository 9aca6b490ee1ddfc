//! The TrainingSweep controller: it watches sweeps and their trials' jobs, and does what `sweep` decides.
//!
//! A sweep's status can be large, so none is cached: each pass reads its sweep afresh.

mod metrics;
mod reconcile;
#[cfg(test)]
mod tests;
mod trials;

use std::sync::Arc;
use std::time::Duration;

use futures::future;
use kube::runtime::reflector::ObjectRef;

pub use self::metrics::Metrics;
use self::reconcile::Reconciler;
use super::api::Api;
use super::reflector::{Reflector, drive};
use super::watch::Scope;
use crate::stored::StoredSweep;

const CONCURRENT_SWEEPS: u16 = 8;
const CRD_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A sweep's namespace and name.
type Key = ObjectRef<StoredSweep>;

/// Runs until it is dropped.
pub async fn control(api: Api, scopes: &[Scope], metrics: Metrics) {
    let _shown = metrics.show();
    let (sweeps, controller) = Reflector::new(CONCURRENT_SWEEPS);
    let reconciler = Arc::new(Reconciler::new(api, metrics));
    let Reconciler { api, trials, .. } = &*reconciler;
    let follow = async |scope: &Scope| {
        await_crd(api, scope).await;
        let follow_trials = trials.follow(api, scope, |sweep| sweeps.trigger(sweep));
        tokio::join!(sweeps.follow(api, scope, StoredSweep::trim), follow_trials);
    };
    let results = controller.run(reconcile::reconcile, reconcile::retry, reconciler.clone());
    tokio::select! {
        () = drive(results, |sweep| reconciler.forget(&sweep)) => {}
        _ = future::join_all(scopes.iter().map(follow)) => {}
    }
}

/// An operator may be upgraded without the CRD or the permissions of sweeps. It says so once, and serves jobs.
async fn await_crd(api: &Api, scope: &Scope) {
    let mut has_said = false;
    while let Err(error) = api.of::<StoredSweep>(scope.as_deref()).version().await {
        if matches!(error.code(), Some(403 | 404)) && !std::mem::replace(&mut has_said, true) {
            tracing::warn!(%error, "sweeps are not served until their CRD is installed and may be read");
        }
        tokio::time::sleep(CRD_CHECK_INTERVAL).await;
    }
}
