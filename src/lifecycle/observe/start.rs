//! Whether the ranks have started. An agent's report says so, and a pod's startup probe does for its first start.

use crate::lifecycle::{Attempt, Change, MAX_COUNT, Replica, Seconds, Start, View, freshest_report};
use crate::protocol::Report;

/// After this long, a leader that does not answer is taken to be behind a NetworkPolicy, and to have started.
const POLL_SECONDS: Seconds = 10;
/// The same for one that has answered before. Its node may have died, which Kubernetes shows within this time.
const NODE_SECONDS: Seconds = 60;

/// A start of the whole gang that the attempt's state does not show yet.
pub fn whole(view: &View) -> Option<Start> {
    let known = view.run.ledger.spent.counters.starts;
    match view.run.attempt.unbroken() {
        Attempt::Absent { .. } | Attempt::Finished(_) | Attempt::Broken { .. } => None,
        Attempt::Creating | Attempt::Starting { .. } => {
            reported(view).or_else(|| (view.ready() == view.gang.size).then(|| unreported(view)))
        }
        Attempt::Running { .. } => reported(view).filter(|start| start.number > known),
        Attempt::Regrouping(regroup) => {
            let mut awaited = view.gang.replaced.iter().filter(|replaced| !replaced.started);
            if !awaited.all(|replaced| view.replica(replaced.replica).is_some_and(|pod| pod.has_started())) {
                return None;
            }
            // A pod that was up before it got its place has passed its probe already, so that shows nothing.
            let is_shown = || regroup.assigned_at.is_none_or(|assigned_at| is_presumed(view, assigned_at));
            reported(view).or_else(|| is_shown().then(|| unreported(view)))
        }
    }
}

/// A first start that only some pods show. It counts if the ranks are stopped before the others do.
pub fn partial(view: &View) -> Option<Change> {
    let shows_start = |pod: &Replica| pod.has_started() || (!view.gang.has_agent && pod.exit().is_some());
    let is_shown = view.run.attempt.awaits_first_start() && view.replicas.iter().any(shows_start);
    is_shown.then(|| Change::PartialStart(unreported(view)))
}

fn reported(view: &View) -> Option<Start> {
    // A regrouping gang's reports of its earlier pods' starts show nothing.
    let counts = |report: &Report| view.run.attempt.regroup().is_none() || view.gang.has_started_in(report);
    let report =
        freshest_report(view.attempt_pods().filter(|pod| pod.report.as_deref().is_some_and(counts)))?;
    let (number, time) = (report.counters.starts.min(MAX_COUNT), report.started_at?.min(view.now));
    Some(Start { number, time, is_reported: true })
}

fn unreported(view: &View) -> Start {
    Start {
        number: view.run.ledger.spent.counters.starts.saturating_add(1),
        time: view.now,
        is_reported: false,
    }
}

/// Whether every pod is up in its new place, and the leader has not answered for long enough.
fn is_presumed(view: &View, assigned_at: Seconds) -> bool {
    let are_all_up = view.missing().next().is_none()
        && view.unassigned().is_empty()
        && view
            .replicas
            .iter()
            .all(|pod| pod.has_started() && !pod.was_interrupted() && pod.unreachable_time.is_none());
    view.replica(0).is_some_and(|leader| {
        let patience = if leader.report.is_some() { NODE_SECONDS } else { POLL_SECONDS };
        are_all_up && !leader.answers && view.has_come(assigned_at + patience)
    })
}
