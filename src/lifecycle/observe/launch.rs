//! Whether the job may have pods now, and what follows when some cannot be made.

use super::{AllowedSizes, Observation, Wait, resize, spares, stopping};
use crate::api::{HeldKind, Phase};
use crate::lifecycle::{
    Attempt, Change, DefaultQueue, EndReason, Gang, IN_FLIGHT_SECONDS, NEVER, Query, Seconds, View,
};
use crate::scheduling::kueue::Admission;

/// The longest between two checks that a slow start's objects still exist.
const MAX_CHECK_SECONDS: Seconds = 60;

/// For an attempt that has no pods yet.
pub fn launch(view: &View) -> Result<Observation, Query> {
    let (run, admission) = (view.run, &view.observed.admission);
    // A job that has left its queue first gives its Workload back, or the new gang would be taken to run on it.
    let holds_old_quota = admission.is_none() && run.held.iter().any(|held| held.kind == HeldKind::Workload);
    let wait = match (admission, view.plan) {
        (Some(Admission::Admitted | Admission::Waiting(_)), _) if must_requeue(view) => Wait::Requeue,
        _ if !view.has_quota() => Wait::Quota,
        (_, Err(_)) => Wait::Turn,
        _ if !view.are_ranks_gone()
            || !view.orphans().is_empty()
            || holds_old_quota
            || view.is_backing_off() =>
        {
            Wait::Turn
        }
        // Kueue would queue the pods of an unlabelled job one by one, and part of the gang could sit on quota.
        (None, _)
            if *view.observed.default_queue.as_ref().ok_or(Query::DefaultQueue)? != DefaultQueue::Absent =>
        {
            Wait::DefaultQueue
        }
        // While the job was suspended, an operator may have asked to delete this Workload. That request must land first.
        (Some(_), _) if view.job.status.phase == Some(Phase::Suspended) || view.job.status.is_finished() => {
            return Ok(Observation::Changes(vec![Change::BackOff(view.now + IN_FLIGHT_SECONDS)]));
        }
        (_, Ok(plan)) => {
            let size = AllowedSizes::new(view, plan)?.largest().unwrap_or(plan.replicas);
            // An operator that has since lost its Lease may have made pods that the cache has yet to show.
            if (run.number, run.attempt_number, size) != (1, 1, plan.replicas) {
                view.confirm()?;
            }
            let min_size = plan.elastic.is_given.then(|| plan.elastic.least());
            let gang = Gang { size, min_size, has_agent: plan.agent, ..Gang::default() };
            return Ok(Observation::Changes(vec![Change::Begin(gang)]));
        }
    };
    Ok(Observation::Waiting(wait))
}

/// Whether the job needs a Workload for other numbers of pods than its present one, or for other nodes.
fn must_requeue(view: &View) -> bool {
    let (Some(quota), Ok(plan)) = (view.observed.quota, view.plan) else { return false };
    view.run.must_requeue || quota.pods().map_or(!quota.suits(plan), |pods| pods < plan.elastic.least())
}

/// For a gang that is not broken: a change of its size, of its pods or of its spares.
pub fn supply(view: &View) -> Result<Option<Vec<Change>>, Query> {
    let (Ok(plan), true) = (view.plan, view.has_quota()) else { return Ok(None) };
    let allowed = AllowedSizes::new(view, plan)?;
    if let Some(changes) = spares::stand_in(view) {
        return Ok(Some(changes));
    }
    if let Some(changes) = resize::adjust(view, plan, &allowed)? {
        return Ok(Some(changes));
    }
    let denied = |why: &str| stopping::end(view, EndReason::Denied(why.into()));
    Ok(match (&view.run.attempt, view.denial()) {
        // The size has just changed, and the next decision has the plan for it.
        _ if plan.replicas != view.gang.size => None,
        // Part of a gang would sit on quota that it cannot use, and that another job could.
        (Attempt::Creating, Some(why)) if !view.replicas.is_empty() && !view.awaits_foreign_pods() => {
            Some([denied(why), vec![Change::BackOff(view.retry_time())]].concat())
        }
        (Attempt::Creating, _) => None,
        (_, Some(why))
            if !view.unmade().is_empty()
                && !may_get_room(view)
                && !resize::can_shrink(view, plan, &allowed) =>
        {
            Some(denied(why))
        }
        (Attempt::Regrouping(regroup), _)
            if regroup.assigned_at.is_some_and(|time| time < view.now)
                && view.outcomes.refusal.is_none()
                && !view.unassigned().is_empty() =>
        {
            Some(vec![Change::Assign])
        }
        _ => spares::replenish(view, plan, &allowed).map(|change| vec![change]),
    })
}

/// A ResourceQuota counts a pod that is leaving, and has room again when a kubelet has ended that.
fn may_get_room(view: &View) -> bool {
    view.leaving_attempt()
        .any(|(pod, _)| !pod.gone && view.now < pod.ranks_gone_by().max(pod.deletion_time.unwrap_or(NEVER)))
}

/// A slow start's pods may be waiting for a Secret or a Service that someone has deleted. The operator can watch
/// neither, so it makes them again now and then.
pub fn recheck(view: &View, slow_since: Seconds) -> Option<Change> {
    let are_all_made = !matches!(view.run.attempt, Attempt::Creating) && view.unmade().is_empty();
    let next = view.now + (view.now - slow_since).min(MAX_CHECK_SECONDS);
    (are_all_made && !view.is_backing_off()).then_some(Change::Recheck(next))
}
