//! How the attempt's gang is doing.

use std::collections::BTreeSet;

use super::blame::{self, Blame};
use super::holdup::{Holdup, holdup};
use super::missing_image;
use super::silence::silent_replicas;
use crate::api::Stage;
use crate::lifecycle::{Mismatch, Query, Replica, Seconds, SecretState, View};
use crate::protocol::Cause;

/// After this long, the message names a pod that is slow to start even if it gives no reason.
const SLOW_START_SECONDS: Seconds = 20;

pub enum Health {
    /// With what holds it up, and when its pods were scheduled if they should have started by now.
    Starting(Option<Holdup>, Option<Seconds>),
    Mismatched(Mismatch),
    Running,
    /// With the replicas whose pods cannot go on.
    Broken(Box<Blame>, BTreeSet<u32>),
    Succeeded,
}

pub fn assess(view: &View) -> Result<Health, Query> {
    let (attempt, gang) = (&view.run.attempt, &view.replicas);
    let vanished = view.vanished();
    if !vanished.is_empty() {
        view.confirm()?;
    }
    let ends_with_rank_zero = view.plan.is_ok_and(|plan| plan.work.ends_with_rank_zero);
    let agent_image = view.plan.ok().and_then(|plan| plan.agent_image());
    Ok(
        if has_succeeded(gang, view.gang.size, view.gang.has_agent)
            || (ends_with_rank_zero && view.replica(0).is_some_and(|pod| pod.exited_zero() && pod.is_ready()))
            || view.leaving_attempt().any(|(pod, _)| pod.exited_zero())
        {
            Health::Succeeded
        } else if let Some(why) = obstacle(view) {
            Health::Mismatched(why)
        } else if gang.iter().any(|pod| has_missed_resize(view, pod)) {
            Health::Mismatched(Mismatch::AgentsMissedResize)
        } else if let Some((blame, lost)) = breakage(view, &vanished) {
            Health::Broken(blame.into(), lost)
        } else if attempt.running_since().is_some() {
            Health::Running
        } else if view.outcomes.secret == Some(SecretState::Replaced) && !gang.is_empty() {
            Health::Mismatched(Mismatch::SecretDeleted)
        } else if attempt.stage() == Stage::Creating
            && gang.iter().any(|pod| pod.agent_image.as_deref() != agent_image)
        {
            Health::Mismatched(Mismatch::AgentImageChanged)
        } else {
            starting(view)
        },
    )
}

pub fn has_succeeded(gang: &[Replica], size: u32, has_agent: bool) -> bool {
    let mut succeeded = gang.iter().filter(|pod| pod.exited_zero());
    if has_agent {
        // Agents exit 0 only on the leader's verdict that every rank did.
        succeeded.next().is_some()
    } else {
        succeeded.filter(|pod| pod.is_ready()).count() == size as usize
    }
}

/// Why a regrouping gang's new pods cannot join the others, if they cannot.
pub fn obstacle(view: &View) -> Option<Mismatch> {
    view.run.attempt.regroup()?;
    let images = |is_new: bool| {
        let pods = view.replicas.iter().filter(|pod| view.gang.awaits(pod.replica) == is_new);
        BTreeSet::from_iter(pods.filter_map(|pod| pod.image_id.as_deref()))
    };
    let (new_images, old_images) = (images(true), images(false));
    // The agents have given up on the very pod that is being replaced, so there is nothing new to pay for.
    let mut verdicts = view.replicas.iter().filter_map(|pod| pod.gang_ending()?.member());
    let needs_plan = !view.unmade().is_empty() || !view.unassigned().is_empty();
    if verdicts.any(|blamed| blamed.incarnation < view.gang.incarnation(blamed.replica)) {
        Some(Mismatch::AgentsStoppedWaiting)
    } else if view.outcomes.is_outdated || (view.plan.is_err() && needs_plan) {
        Some(Mismatch::PodWouldDiffer)
    } else {
        (!old_images.is_empty() && !new_images.is_subset(&old_images)).then_some(Mismatch::ImageMoved)
    }
}

/// Whether a pod's agent has ended the attempt for want of a peer that it had at an earlier size.
fn has_missed_resize(view: &View, pod: &Replica) -> bool {
    pod.report.as_ref().is_some_and(|report| report.resize_count < view.gang.resize_count())
        && pod
            .gang_ending()
            .is_some_and(|verdict| matches!(verdict.cause, Cause::Lost | Cause::Stopped | Cause::Reassigned))
}

fn breakage(view: &View, vanished: &[u32]) -> Option<(Blame, BTreeSet<u32>)> {
    // While the ranks are stopped anyway, nothing is gained by waiting for an unreachable node to come back.
    let is_regrouping = view.run.attempt.regroup().is_some();
    let is_lost = |pod: &Replica| pod.lost_time().is_some_and(|time| is_regrouping || view.has_come(time));
    let broken = view.replicas.iter().filter(|pod| is_lost(pod) || pod.has_failed());
    let mut lost: BTreeSet<_> = broken.map(|pod| pod.replica).chain(vanished.iter().copied()).collect();
    let silent = silent_replicas(view);
    let blame = if lost.is_empty() {
        blame::silence(&view.replica(*silent.first()?)?)
    } else {
        blame::blame(&view.replicas, vanished.first().copied(), &view.job.controls.budget())
    };
    lost.extend(silent.into_iter().chain(blame.culprit().filter(|replica| view.replica(*replica).is_some())));
    Some((blame, lost))
}

fn starting(view: &View) -> Health {
    let (gang, regrouping_since) = (&view.replicas, view.run.attempt.regroup().map(|regroup| regroup.since));
    // The timeout runs from the first pod's scheduling until the last one's, and then starts afresh. The survivors
    // of a loss count as scheduled when it happened.
    let scheduled = gang.iter().filter_map(|pod| match regrouping_since {
        Some(since) if pod.has_ranks() => Some(since),
        _ => pod.scheduled_time,
    });
    let all_have_nodes = gang.iter().all(|pod| pod.node.is_some());
    let since = if all_have_nodes { scheduled.max() } else { scheduled.min() };
    let timeout = view.job.controls.start_timeout_seconds();
    // No replacement can start while the ranks still save.
    let saved = regrouping_since.map_or(0, |loss| loss + view.grace_seconds().map_or(0, Seconds::from));
    let has_timed_out = since.is_some_and(|since| view.has_come(since.max(saved) + Seconds::from(timeout)));
    if let Some(blame) = missing_image::blame(view, has_timed_out) {
        return Health::Broken(blame.into(), BTreeSet::new());
    }
    if has_timed_out {
        let is_scheduled = view.unmade().is_empty() && all_have_nodes;
        return Health::Broken(
            blame::start_timeout(gang, holdup(view, true), is_scheduled, timeout).into(),
            BTreeSet::new(),
        );
    }
    let slow_since = since.filter(|since| view.has_come(since + SLOW_START_SECONDS));
    Health::Starting(holdup(view, slow_since.is_some()), slow_since)
}
