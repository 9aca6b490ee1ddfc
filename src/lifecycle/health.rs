//! How the current attempt's gang is doing.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::blame::{self, Blame};
use super::roster::Roster;
use super::silence::silent_replicas;
use super::wording::{self, Holdup};
use super::{Inputs, Pod, Seconds, SecretState, Trainer, replacement, seating, seconds};
use crate::api::{Stage, TrainingJobStatus};

/// After this long, the message names a pod that is slow to start even if it gives no reason.
const SLOW_START_SECONDS: Seconds = 20;

pub enum Health {
    /// The attempt has no pods yet.
    Absent,
    Starting(Startup),
    /// Its pods could not work together, through no failure of theirs.
    Mismatched(&'static str),
    Running,
    /// With the replicas whose pods cannot go on.
    Broken(Blame, BTreeSet<u32>),
    Succeeded,
}

pub struct Startup {
    pub holdup: Option<Holdup>,
    /// When the pods were scheduled, if they should have started by now.
    pub slow_since: Option<Seconds>,
    /// When the start will count as slow, and then as failed.
    pub deadlines: Vec<Seconds>,
}

pub fn assess(inputs: Inputs, roster: &Roster, status: &TrainingJobStatus) -> Health {
    let (progress, gang) = (&status.progress, &roster.gang);
    if progress.stage == Stage::Waiting {
        return Health::Absent;
    }
    let ends_with_rank_zero = inputs.plan.is_ok_and(|plan| plan.work.ends_with_rank_zero);
    if has_succeeded(gang, roster.replicas, progress.agent)
        || (ends_with_rank_zero && roster.pod(0).is_some_and(|pod| pod.exited_zero() && pod.is_ready()))
        || roster.replaced.iter().any(|pod| pod.exited_zero())
    {
        return Health::Succeeded;
    }
    let is_replacing = progress.replacing_time.is_some();
    let agent_image = inputs.plan.ok().and_then(|plan| plan.agent_image());
    if is_replacing && let Some(why) = replacement::obstacle(inputs, roster) {
        Health::Mismatched(why)
    } else if gang.iter().any(|pod| seating::gave_up_before_resize(pod, status)) {
        Health::Mismatched(
            "Making all new pods, since the agents had given up before they heard of the new size",
        )
    } else if let Some((blame, lost)) = breakage(inputs, roster, status) {
        Health::Broken(blame, lost)
    } else if progress.running_time.is_some()
        || (roster.ready() == roster.replicas && progress.seated_time.is_none())
    {
        Health::Running
    } else if inputs.observed.secret == Some(SecretState::Replaced) {
        Health::Mismatched("Making new pods, since the job's Secret was deleted")
    } else if progress.stage == Stage::Creating
        && gang.iter().any(|pod| pod.agent_image.as_deref() != agent_image)
    {
        Health::Mismatched("Making new pods, since the agent's image has changed")
    } else {
        starting(inputs, roster, seconds(&progress.replacing_time))
    }
}

fn breakage(inputs: Inputs, roster: &Roster, status: &TrainingJobStatus) -> Option<(Blame, BTreeSet<u32>)> {
    let (progress, gang) = (&status.progress, &roster.gang);
    let vanished = Vec::from_iter(roster.vanished().take_while(|_| progress.stage == Stage::Created));
    // While the ranks are stopped anyway, nothing is gained by waiting for an unreachable node to come back.
    let holds_up = |pod: &Pod| progress.replacing_time.is_some() && pod.lost_time().is_some();
    let broken = gang.iter().filter(|pod| pod.is_broken(inputs.now) || holds_up(pod));
    let mut lost: BTreeSet<_> = broken.map(|pod| pod.replica).chain(vanished.iter().copied()).collect();
    let silent = silent_replicas(roster);
    let blame = if lost.is_empty() {
        blame::silence(roster.pod(*silent.first()?)?)
    } else {
        blame::blame(gang, vanished.first().copied(), &inputs.job.controls.budget())
    };
    lost.extend(silent.into_iter().chain(blame.culprit().filter(|replica| roster.pod(*replica).is_some())));
    Some((blame, lost))
}

pub fn has_succeeded(gang: &[&Arc<Pod>], replicas: u32, agent: bool) -> bool {
    let mut succeeded = gang.iter().filter(|pod| pod.exited_zero());
    if agent {
        // Agents exit 0 only on the leader's verdict that every rank did.
        succeeded.next().is_some()
    } else {
        succeeded.filter(|pod| pod.is_ready()).count() == replicas as usize
    }
}

fn starting(
    Inputs { job, plan, now, .. }: Inputs,
    roster: &Roster,
    replacing_time: Option<Seconds>,
) -> Health {
    // The timeout runs from the first pod's scheduling until the last one's, and then starts afresh. The survivors
    // of a loss count as scheduled when it happened.
    let scheduled = |pod: &&Arc<Pod>| {
        if pod.trainer == Trainer::Running {
            replacing_time.or(pod.scheduled_time)
        } else {
            pod.scheduled_time
        }
    };
    let (gang, scheduled) = (&roster.gang, roster.gang.iter().filter_map(scheduled));
    let all_have_nodes = gang.iter().all(|pod| pod.node.is_some());
    let since = if all_have_nodes { scheduled.max() } else { scheduled.min() };
    let has_setup = plan.is_ok_and(|plan| plan.work.setup.is_some());
    let timeout = job.controls.start_timeout_seconds();
    // No replacement can start while the ranks still save.
    let grace = roster.grace_seconds().map_or(0, Seconds::from);
    let due =
        since.map(|since| since.max(replacing_time.map_or(0, |loss| loss + grace)) + Seconds::from(timeout));
    if due.is_some_and(|due| now >= due) {
        let is_scheduled = roster.unmade().next().is_none() && all_have_nodes;
        return Health::Broken(blame::start_timeout(gang, is_scheduled, timeout, has_setup), BTreeSet::new());
    }
    let slow_since = since.filter(|since| now >= since + SLOW_START_SECONDS);
    let deadlines = since.map(|since| since + SLOW_START_SECONDS).into_iter().chain(due);
    let holdup = wording::holdup(gang, slow_since.is_some(), has_setup);
    Health::Starting(Startup { holdup, slow_since, deadlines: deadlines.collect() })
}
