//! When a gang changes its size, and which pods it then has.

use std::sync::Arc;

use super::allowed_sizes::AllowedSizes;
use super::reason::Remedy;
use super::remedy::change_remedy;
use super::roster::{Roster, resizes};
use super::status::{abandon_attempt, count_unreported_start, show};
use super::{
    Inputs, Pod, Refusal, Role, Seconds, SpareRefusal, Todo, Trainer, seconds, spares, time, wording,
};
use crate::api::{Phase, Seating, Stage, TrainingJobStatus};
use crate::plan::Plan;
use crate::scheduling::kueue::Admission;

/// A size to change to, and the pods from which to fill it.
struct Resize<'a> {
    size: u32,
    pods: Vec<&'a Arc<Pod>>,
    due: Seconds,
}

/// Seats spares, or changes the size. Either moves pods, so the caller needs a new [`super::seating::view`].
pub fn adjust(inputs: Inputs, status: &mut TrainingJobStatus) -> Todo {
    let Some(plan) = inputs.plan.ok().filter(|_| has_gang(inputs, status)) else { return Todo::default() };
    let (roster, allowed) = (Roster::new(inputs, status), AllowedSizes::new(inputs, plan));
    if spares::fill_seats(inputs, &roster, status) {
        return Todo::default();
    }

    if let Some(size) = allowed.largest().filter(|_| needs_new_pods(inputs, plan, &roster, &allowed, status))
    {
        let why = format!("Making all new pods, to resize to {}", wording::replicas(size));
        abandon_attempt(inputs, status, &why);
        status.phase = Some(resizing_phase(status));
        return Todo::default();
    }
    let resize = shrinking(inputs, plan, &roster, &allowed, status)
        .or_else(|| growing(plan, &roster, &allowed, status));
    match resize.filter(|resize| can_move(plan, &roster) && has_survivor(&roster, resize)) {
        Some(resize) if inputs.now >= resize.due => {
            begin(inputs, &roster, status, resize);
            Todo::default()
        }
        resize => Todo::wait_until(resize.map(|resize| resize.due)),
    }
}

/// The pods of a job that had one replica and no `elastic` have no keys with which to meet others.
fn can_move(plan: &Plan, roster: &Roster) -> bool {
    plan.is_replaceable() && roster.gang.iter().all(|pod| pod.template_hash.is_some())
}

/// Whether the sizes have been edited, and the present pods cannot follow.
fn needs_new_pods(
    inputs: Inputs,
    plan: &Plan,
    roster: &Roster,
    allowed: &AllowedSizes,
    status: &TrainingJobStatus,
) -> bool {
    if roster.gang.iter().all(|pod| pod.node.is_none()) && status.progress.stage == Stage::Created {
        // Nothing is lost, and a gang scheduler would go on waiting for room for the old size.
        let least = status.progress.min_replicas.unwrap_or(roster.replicas);
        return least != plan.elastic.least() || allowed.largest() < Some(roster.replicas);
    }
    let would_differ = inputs.observed.spare_refusal == Some(SpareRefusal::Outdated);
    allowed.largest() != Some(roster.replicas)
        && (!can_move(plan, roster) || (would_differ && !allowed.allows(roster.replicas)))
}

/// Whether the attempt has pods that are not known to be broken, and the quota that they run on is known.
fn has_gang(inputs: Inputs, status: &TrainingJobStatus) -> bool {
    let progress = &status.progress;
    (!status.is_finished() && progress.stage != Stage::Waiting && progress.broken_time.is_none())
        && matches!(inputs.observed.admission, None | Some(Admission::Admitted))
}

fn resizing_phase(status: &TrainingJobStatus) -> Phase {
    if status.start_time.is_some() { Phase::Restarting } else { Phase::Starting }
}

/// Whether the gang will go on without the pods that it lacks, if they do not come.
pub fn can_shrink(inputs: Inputs, roster: &Roster, status: &TrainingJobStatus) -> bool {
    let shrink = |plan| shrinking(inputs, plan, roster, &AllowedSizes::new(inputs, plan), status);
    inputs.plan.ok().and_then(shrink).is_some_and(|resize| has_survivor(roster, &resize))
}

fn shrinking<'a>(
    inputs: Inputs,
    plan: &Plan,
    roster: &Roster<'a>,
    allowed: &AllowedSizes,
    status: &TrainingJobStatus,
) -> Option<Resize<'a>> {
    let progress = &status.progress;
    let is_denied = matches!(inputs.observed.refusal, Some(Refusal::Denied(_)));
    let mut pods = roster.gang.clone();
    if progress.stage == Stage::Creating {
        // A ResourceQuota has refused the rest.
        return Some(Resize { size: allowed.filled_by(pods.len()).filter(|_| is_denied)?, pods, due: 0 });
    }
    pods.retain(|pod| pod.node.is_some());
    let size = allowed.filled_by(pods.len()).filter(|size| *size < roster.replicas)?;
    // The user wants no more than that, or no pod is missing and the present size is not allowed.
    if Some(size) == allowed.largest() || pods.len() == roster.replicas as usize {
        return Some(Resize { size, pods, due: 0 });
    }
    let unscheduled = roster.gang.iter().filter(|pod| pod.node.is_none()).map(|pod| pod.creation_time);
    let refused = seconds(&progress.replacing_time).filter(|_| is_denied && roster.unmade().next().is_some());
    let mut since = unscheduled.chain(refused).min()?;
    // While a full cluster frees one node after another, a gang that has yet to start waits for the next.
    if pods.iter().all(|pod| pod.trainer != Trainer::Running) {
        since = pods.iter().filter_map(|pod| pod.scheduled_time).fold(since, Seconds::max);
    }
    Some(Resize { size, pods, due: since + Seconds::from(plan.elastic.shrink_after_seconds) })
}

fn growing<'a>(
    plan: &Plan,
    roster: &Roster<'a>,
    allowed: &AllowedSizes,
    status: &TrainingJobStatus,
) -> Option<Resize<'a>> {
    let running_time =
        seconds(&status.progress.running_time).filter(|_| status.phase == Some(Phase::Running))?;
    let scheduled = spares::usable(roster, status);
    let ready = scheduled.iter().filter(|pod| spares::is_set_up(pod));
    let pods: Vec<_> = roster.gang.iter().chain(ready).copied().collect();
    let size = allowed.filled_by(pods.len()).filter(|size| *size > roster.replicas)?;
    let mut due = running_time + Seconds::from(plan.elastic.grow_after_seconds);
    // More room often follows the first, and one interruption is better than two.
    if Some(size) != allowed.largest() {
        let latest = scheduled.iter().filter_map(|pod| pod.scheduled_time).max().unwrap_or(0);
        due = due.max(latest + Seconds::from(plan.elastic.shrink_after_seconds));
    }
    Some(Resize { size, pods, due })
}

/// Whether one of the pods can tell the next leader when the old leases end. In a gang that has never run, any first pod can.
fn has_survivor(roster: &Roster, resize: &Resize) -> bool {
    let has_run = roster.gang.iter().any(|pod| pod.trainer == Trainer::Running || pod.incarnation > 0);
    let survives = |pod: &&Arc<Pod>| match has_run {
        true => pod.role != Role::Spare && pod.trainer == Trainer::Running && pod.unreachable_time.is_none(),
        false => pod.spare.is_none(),
    };
    resize.pods.iter().any(survives) && roster.gang.iter().all(|pod| pod.verdict().is_none())
}

fn begin(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus, resize: Resize) {
    let (now, size) = (inputs.now, resize.size);
    count_unreported_start(roster, status, now);
    let pods = seated(resize);
    for spare in pods.iter().filter(|pod| pod.role == Role::Spare) {
        spares::take(spare, status, now);
    }
    change_remedy(status, Remedy::Shrink);
    let pods = pods.iter().map(|pod| pod.short_name().into()).collect();
    let seating = Seating { number: resizes(status).saturating_add(1), pods, started: false };
    let progress = &mut status.progress;
    progress.seating = Some(seating);
    progress.stage = Stage::Created;
    progress.replicas = size;
    progress.seats.clear();
    progress.seated_time = time(now);
    progress.replacing_time = progress.replacing_time.take().or(time(now));
    progress.running_time = None;
    progress.retry_time = None;
    show(status, resizing_phase(status), &wording::resizing(size));
}

/// The pods of the new size, by replica. Those that have run are kept first, and keep their replicas where they can.
fn seated(Resize { size, mut pods, .. }: Resize<'_>) -> Vec<&Arc<Pod>> {
    let is_down = |pod: &Pod| matches!(pod.trainer, Trainer::Waiting(_));
    pods.sort_by_key(|pod| {
        (
            pod.role == Role::Spare,
            pod.unreachable_time.is_some(),
            pod.trainer != Trainer::Running,
            is_down(pod),
        )
    });
    pods.truncate(size as usize);
    let (mut staying, moving): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| pod.replica < size);
    staying.sort_by_key(|pod| pod.replica);
    let (mut staying, mut moving) = (staying.into_iter().peekable(), moving.into_iter());
    (0..size)
        .filter_map(|replica| staying.next_if(|pod| pod.replica == replica).or_else(|| moving.next()))
        .collect()
}
