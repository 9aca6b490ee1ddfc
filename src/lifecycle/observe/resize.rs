//! When a gang changes its size, and which pods it then has.

use std::sync::Arc;

use super::allowed_sizes::{AllowedSizes, confirm_plan};
use super::{spares, start, stopping};
use crate::lifecycle::{
    Attempt, Change, EndReason, Mismatch, Pod, Query, Replica, Seconds, SpareRefusal, Trainer, View,
};
use crate::plan::Plan;

/// A size to change to, and the pods that fill it.
struct Resize<'a> {
    size: u32,
    replicas: Vec<Replica<'a>>,
    spares: Vec<&'a Arc<Pod>>,
    due: Seconds,
}

impl<'a> Resize<'a> {
    /// It keeps the pods that have run first, and then the original ones: one of those must [survive](has_survivor).
    fn down(size: u32, mut replicas: Vec<Replica<'a>>, due: Seconds) -> Self {
        replicas.sort_by_key(|pod| {
            let is_down = matches!(pod.trainer, Trainer::Waiting(_));
            (pod.unreachable_time.is_some(), !pod.has_ranks(), pod.is_joining, is_down)
        });
        replicas.truncate(size as usize);
        Self { size, replicas, spares: Vec::new(), due }
    }
}

pub fn adjust(view: &View, plan: &Plan, allowed: &AllowedSizes) -> Result<Option<Vec<Change>>, Query> {
    if let Some(size) = allowed.largest()
        && needs_new_pods(view, plan, allowed)
    {
        return Ok(Some(stopping::end(view, EndReason::Mismatch(Mismatch::Size(size)))));
    }
    match shrinking(view, plan, allowed).or_else(|| growing(view, plan, allowed)) {
        Some(resize) if can_move(view, plan) && has_survivor(view, &resize) && view.has_come(resize.due) => {
            confirm_plan(view, plan, resize.size)?;
            Ok(Some(start::partial(view).into_iter().chain([place_pods(resize)]).collect()))
        }
        _ => Ok(None),
    }
}

/// Whether the gang will go on without the pods that it lacks, if they do not come.
pub fn can_shrink(view: &View, plan: &Plan, allowed: &AllowedSizes) -> bool {
    shrinking(view, plan, allowed).is_some_and(|resize| has_survivor(view, &resize))
}

/// The pods of a job that had one replica and no `elastic` have no keys with which to meet others.
fn can_move(view: &View, plan: &Plan) -> bool {
    plan.is_replaceable() && view.replicas.iter().all(|pod| pod.template_hash.is_some())
}

/// Whether the sizes have been edited, and the present pods cannot follow.
fn needs_new_pods(view: &View, plan: &Plan, allowed: &AllowedSizes) -> bool {
    let gang = view.gang;
    if view.replicas.iter().all(|pod| pod.node.is_none()) && !matches!(view.run.attempt, Attempt::Creating) {
        // Nothing is lost, and a gang scheduler would go on waiting for room for the old size.
        return gang.min_size.unwrap_or(gang.size) != plan.elastic.least()
            || allowed.largest() < Some(gang.size);
    }
    let would_differ = view.outcomes.spare_refusal == Some(SpareRefusal::Outdated);
    allowed.largest() != Some(gang.size)
        && (!can_move(view, plan) || (would_differ && !allowed.allows(gang.size)))
}

fn shrinking<'a>(view: &View<'a>, plan: &Plan, allowed: &AllowedSizes) -> Option<Resize<'a>> {
    let mut replicas = view.replicas.clone();
    if matches!(view.run.attempt, Attempt::Creating) {
        // A ResourceQuota has refused the rest.
        view.denial()?;
        return Some(Resize::down(allowed.filled_by(replicas.len())?, replicas, 0));
    }
    replicas.retain(|pod| pod.node.is_some());
    let size = allowed.filled_by(replicas.len()).filter(|size| *size < view.gang.size)?;
    // The user wants no more than that, or no pod is missing and the present size is not allowed.
    if Some(size) == allowed.largest() || replicas.len() == view.gang.size as usize {
        return Some(Resize::down(size, replicas, 0));
    }
    let unscheduled = view.replicas.iter().filter(|pod| pod.node.is_none()).map(|pod| pod.creation_time);
    let is_refused = view.denial().is_some() && !view.unmade().is_empty();
    let refused = if is_refused { view.run.attempt.regroup() } else { None };
    let mut since = unscheduled.chain(refused.map(|regroup| regroup.since)).min()?;
    // While a full cluster frees one node after another, a gang that has yet to start waits for the next.
    if !replicas.iter().any(Replica::has_ranks) {
        since = replicas.iter().filter_map(|pod| pod.scheduled_time).fold(since, Seconds::max);
    }
    Some(Resize::down(size, replicas, since + Seconds::from(plan.elastic.shrink_after_seconds)))
}

fn growing<'a>(view: &View<'a>, plan: &Plan, allowed: &AllowedSizes) -> Option<Resize<'a>> {
    let mut due = view.run.attempt.running_since()? + Seconds::from(plan.elastic.grow_after_seconds);
    let mut spares = spares::usable(view);
    let latest = spares.iter().filter_map(|pod| pod.scheduled_time).max().unwrap_or(0);
    spares.retain(|pod| spares::is_set_up(pod));
    let size = allowed.filled_by(view.replicas.len() + spares.len()).filter(|size| *size > view.gang.size)?;
    // More room often follows the first, and one interruption is better than two.
    if Some(size) != allowed.largest() {
        due = due.max(latest + Seconds::from(plan.elastic.shrink_after_seconds));
    }
    spares.truncate((size as usize).saturating_sub(view.replicas.len()));
    Some(Resize { size, replicas: view.replicas.clone(), spares, due })
}

/// Whether one of the pods can tell the next leader when the old leases end. If no rank has run, any original pod can.
fn has_survivor(view: &View, resize: &Resize) -> bool {
    let has_run = view.replicas.iter().any(|pod| pod.has_ranks() || pod.incarnation > 0);
    let survives = |pod: &Replica| if has_run { pod.is_survivor() } else { pod.spare.is_none() };
    resize.replicas.iter().any(survives) && view.replicas.iter().all(|pod| pod.gang_ending().is_none())
}

/// The pods of the new size, which keep their replicas where they can.
fn place_pods(Resize { size, replicas, spares, .. }: Resize) -> Change {
    let (mut staying, moving): (Vec<_>, Vec<_>) = replicas.into_iter().partition(|pod| pod.replica < size);
    staying.sort_by_key(|pod| pod.replica);
    let mut staying = staying.into_iter().peekable();
    let mut moving = moving.iter().map(|replica| replica.pod).chain(spares.iter().copied());
    let pods = (0..size).filter_map(|replica| {
        staying.next_if(|pod| pod.replica == replica).map(|replica| replica.pod).or_else(|| moving.next())
    });
    let pods = pods.map(|pod| pod.short_name().into()).collect();
    Change::Resize(pods, spares.iter().filter_map(|pod| pod.spare).collect())
}
