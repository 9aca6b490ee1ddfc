//! The second part of a decision: whether the job may have pods now, and which to make.

use std::sync::Arc;

use super::allowed_sizes::AllowedSizes;
use super::roster::Roster;
use super::status::{abandon_attempt, end_attempt, show};
use super::{
    Action, DefaultQueue, Inputs, NEVER, Pod, Refusal, Seconds, Todo, remedy, resize, seating, seconds,
    spares, time, wording,
};
use crate::api::{HeldKind, Phase, Stage, TrainingJobStatus};
use crate::plan::Plan;
use crate::scheduling::kueue::{self, Admission, WorkloadState};

pub fn launch(inputs: Inputs, status: &mut TrainingJobStatus) -> Todo {
    if status.is_finished() {
        return Todo::default();
    }
    if inputs.job.controls.suspend {
        let message = if inputs.job.is_stopped_by_sweep {
            "Stopped early by its sweep: set spec.suspend to false to train on"
        } else {
            "Suspended: set spec.suspend to false to resume"
        };
        show(status, Phase::Suspended, message);
        return Todo::default();
    }
    let roster = Roster::new(inputs, status);
    status.progress.requeue &=
        matches!(inputs.observed.admission, Some(Admission::Admitted | Admission::Unknown(_)));
    match &inputs.observed.admission {
        Some(Admission::Admitted | Admission::Waiting(_)) if must_requeue(inputs, status) => {
            requeue(inputs, &roster, status)
        }
        None => match &inputs.observed.default_queue {
            Some(queue) if status.progress.stage == Stage::Waiting => {
                join_default_queue(inputs, status, queue)
            }
            _ => make_pods(inputs, &roster, status),
        },
        Some(Admission::Admitted) => {
            let is_running = status.phase == Some(Phase::Running);
            let state = if is_running { WorkloadState::Ready } else { WorkloadState::NotReady };
            let todo = make_pods(inputs, &roster, status).and(Todo::act(Action::UpdateWorkload(state)));
            todo.and(return_unusable_quota(inputs, &roster))
        }
        Some(Admission::Unknown(why)) => await_workload(inputs, status, why),
        Some(admission) => wait_in_queue(inputs, &roster, status, admission),
    }
}

/// Kueue would queue the pods of an unlabelled job one by one, and part of the gang could sit on quota.
fn join_default_queue(inputs: Inputs, status: &mut TrainingJobStatus, queue: &DefaultQueue) -> Todo {
    match queue {
        DefaultQueue::Found => {
            // The message may quote a refusal that is likely to come again, so it stays.
            if status.phase != Some(Phase::Queued) {
                show(status, Phase::Queued, "Queued: in its namespace's default LocalQueue");
            }
            Todo::act(Action::JoinDefaultQueue)
        }
        DefaultQueue::Blocked(why) => {
            show(status, Phase::Queued, &format!("Queued: {why}"));
            Todo::wait_until([remedy::retry_time(inputs, status)])
        }
    }
}

/// Whether the job, which has no gang, needs a Workload for other numbers of pods than its present one.
fn must_requeue(inputs: Inputs, status: &TrainingJobStatus) -> bool {
    let (Some(quota), Ok(plan), Stage::Waiting) = (inputs.observed.quota, inputs.plan, status.progress.stage)
    else {
        return false;
    };
    status.progress.requeue || quota.pods().map_or(!quota.suits(plan), |pods| pods < plan.elastic.least())
}

/// Kueue may admit any number of pods, and the job may have no size for it. Quota that is returned never comes back,
/// so a job keeps what it has only stopped using because its bounds were lowered.
fn return_unusable_quota(inputs: Inputs, roster: &Roster) -> Todo {
    let (Some(quota), Ok(plan)) = (inputs.observed.quota, inputs.plan) else { return Todo::default() };
    let allowed = AllowedSizes::new(inputs, plan);
    let pods = roster.gang.iter().chain(&roster.spares).chain(&roster.leaving);
    let in_use = pods.filter(|pod| inputs.now < pod.ranks_gone_by()).count();
    let has_surplus = quota.suits(plan) && allowed.largest().is_some() && quota.admitted > Some(allowed.pods);
    if has_surplus && in_use <= allowed.pods as usize {
        Todo::act(Action::UpdateWorkload(WorkloadState::Using { pods: allowed.pods }))
    } else {
        Todo::default()
    }
}

fn requeue(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) -> Todo {
    let is_pinned = inputs.observed.quota.is_some_and(|quota| quota.pins_pods);
    let why = if is_pinned && !status.avoided_nodes.is_empty() {
        format!("for other nodes than {}", wording::avoided_nodes(status))
    } else {
        "for the size that it wants now".into()
    };
    show(status, Phase::Queued, &format!("Queued: again, {why}"));
    if !roster.are_ranks_gone(inputs.now) || status.progress.stopping.is_some() {
        return Todo::wait_until([roster.ranks_gone_by()]);
    }
    let workload = inputs.job.workload(inputs.plan.ok());
    Todo { needs_live_view: true, ..Todo::act(Action::Release(Vec::from_iter(workload))) }
}

fn wait_in_queue(
    inputs: Inputs,
    roster: &Roster,
    status: &mut TrainingJobStatus,
    admission: &Admission,
) -> Todo {
    if let Some(Refusal::Denied(why) | Refusal::Failed(why)) = &inputs.observed.refusal {
        show(status, Phase::Queued, why);
        return Todo::wait_until([remedy::retry_time(inputs, status)]);
    }
    // With no Workload yet, the message may quote a refusal that is likely to come again, so it stays.
    if (admission, status.phase) != (&Admission::Absent, Some(Phase::Queued)) {
        show(status, Phase::Queued, &format!("Queued: {}", wording::not_admitted(admission)));
    }
    match admission {
        Admission::Absent if let Some(message) = orphans(roster, status) => {
            show(status, Phase::Queued, &message);
            Todo::wait_until([roster.ranks_gone_by()])
        }
        _ if !roster.are_ranks_gone(inputs.now) => Todo::wait_until([roster.ranks_gone_by()]),
        Admission::Absent if inputs.plan.is_ok_and(|plan| kueue::held(plan).is_some()) => {
            Todo::act(Action::CreateWorkload)
        }
        Admission::Evicted(_) => Todo::act(Action::UpdateWorkload(WorkloadState::Vacated)),
        _ => await_other_nodes(inputs, status, admission),
    }
}

/// A job that fits only with its avoided nodes must still run, or fail, in the end.
fn await_other_nodes(inputs: Inputs, status: &mut TrainingJobStatus, admission: &Admission) -> Todo {
    let Some(since) = inputs.observed.quota.and_then(|quota| quota.excluding_since) else {
        return Todo::default();
    };
    let timeout = inputs.job.controls.start_timeout_seconds();
    let (nodes, why) = (wording::avoided_nodes(status), wording::not_admitted(admission));
    show(
        status,
        Phase::Queued,
        &format!("Queued, for up to {timeout} s only for other nodes than {nodes}: {why}"),
    );
    match since + Seconds::from(timeout) {
        due if inputs.now >= due => Todo::act(Action::AllowAvoidedNodes),
        due => Todo::wait_until([due]),
    }
}

/// A gang that has its pods carries on. New pods need the Workload, which says whether and where they may run.
fn await_workload(inputs: Inputs, status: &mut TrainingJobStatus, why: &str) -> Todo {
    let note = format!("cannot read its Workload: {why}");
    match status.phase {
        Some(phase @ (Phase::Starting | Phase::Running | Phase::Restarting))
            if status.progress.stage == Stage::Created =>
        {
            let usual = status.message.split("; cannot read").next().unwrap_or_default();
            show(status, phase, &format!("{usual}; {note}"));
        }
        Some(phase @ (Phase::Starting | Phase::Restarting)) => {
            show(status, phase, &format!("Waiting for Kueue: {note}"))
        }
        _ => show(status, Phase::Queued, &format!("Queued: {note}")),
    }
    Todo::wait_until([remedy::retry_time(inputs, status)])
}

fn make_pods(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) -> Todo {
    match (status.progress.stage, inputs.plan) {
        (Stage::Waiting, Ok(plan)) => begin_attempt(inputs, plan, roster, status),
        // The size has just changed, and the next decision has the plan for it.
        (_, Ok(plan)) if plan.replicas != roster.replicas => Todo::default(),
        (Stage::Creating, _) if status.progress.broken_time.is_none() => create(inputs, status),
        (Stage::Created, Ok(plan)) if status.progress.broken_time.is_none() => {
            let todo = seating::assign(inputs, roster, status).and(replace(inputs, roster, status));
            match status.progress.stage == Stage::Created && plan.is_replaceable() {
                true => todo.and(spares::replenish(inputs, roster, &AllowedSizes::new(inputs, plan), status)),
                false => todo,
            }
        }
        _ => Todo::default(),
    }
}

fn replace(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) -> Todo {
    let unmade: Vec<_> = roster.unmade().collect();
    let back_off = seconds(&status.progress.retry_time).filter(|retry| inputs.now < *retry);
    match &inputs.observed.refusal {
        _ if unmade.is_empty() => Todo::default(),
        None if back_off.is_some() => Todo::wait_until(back_off),
        None => Todo::act(Action::Replace(unmade)),
        Some(refusal) => {
            let why = refusal.why();
            // A quota counts the pod that is leaving, and has room again when a kubelet has ended that.
            let may_make_room = |pod: &&Arc<Pod>| {
                !pod.gone && inputs.now < pod.ranks_gone_by().max(pod.deletion_time.unwrap_or(NEVER))
            };
            let can_wait =
                roster.replaced.iter().any(may_make_room) || resize::can_shrink(inputs, roster, status);
            if matches!(refusal, Refusal::Denied(_)) && !can_wait {
                abandon_attempt(inputs, status, why);
            }
            status.message = wording::line(why);
            Todo::wait_until([remedy::retry_time(inputs, status)])
        }
    }
}

fn begin_attempt(inputs: Inputs, plan: &Plan, roster: &Roster, status: &mut TrainingJobStatus) -> Todo {
    let phase = if status.phase == Some(Phase::Restarting) { Phase::Restarting } else { Phase::Starting };
    let orphans = orphans(roster, status);
    // Two gangs would write to one checkpoint folder.
    let are_ranks_gone = roster.are_ranks_gone(inputs.now);
    if let Some(message) = &orphans {
        show(status, phase, message);
    } else if status.phase != Some(phase) {
        show(status, phase, if are_ranks_gone { wording::STARTING } else { wording::EARLIER_PODS });
    }
    let progress = &mut status.progress;
    // A job that has left its queue first gives its Workload back, or the new gang would be taken to run on it.
    let holds_old_quota = inputs.observed.admission.is_none()
        && progress.held.iter().any(|held| held.kind == HeldKind::Workload);
    if !are_ranks_gone || orphans.is_some() || holds_old_quota {
        return Todo::wait_until([roster.ranks_gone_by()]);
    }
    if let Some(retry) = seconds(&progress.retry_time).filter(|retry| inputs.now < *retry) {
        return Todo::wait_until([retry]);
    }
    progress.stage = Stage::Creating;
    progress.replicas = AllowedSizes::new(inputs, plan).largest().unwrap_or(plan.replicas);
    progress.min_replicas = plan.elastic.is_given.then(|| plan.elastic.least());
    progress.agent = plan.agent;
    progress.retry_time = None;
    progress.straggler_time = None;
    progress.fence_time = None;
    progress.reported = None;
    progress.seats.clear();
    progress.seating = None;
    progress.spares = None;
    if progress.replicas != plan.replicas {
        return Todo { needs_live_view: true, ..Todo::default() };
    }
    // An operator that has since lost its Lease may have made pods that the cache has yet to show.
    Todo { needs_live_view: (status.run, status.attempt) != (1, 1), ..create(inputs, status) }
}

/// A message that names the ownerless pods which the job must wait for, if there are any. Nothing else will stop them.
fn orphans(roster: &Roster, status: &TrainingJobStatus) -> Option<String> {
    // After `kubectl delete --cascade=orphan`, a pod that succeeded is all that says the work is done.
    let is_first = (status.run, status.attempt) == (1, 1);
    let blocks = |pod: &&Arc<Pod>| !pod.has_ended() || (is_first && pod.exited_zero());
    let orphans = roster.foreign.iter().copied().filter(|pod| pod.job_uid.is_empty() && !pod.is_deleted());
    let orphans: Vec<_> = orphans.filter(blocks).collect();
    (!orphans.is_empty()).then(|| wording::orphans(&orphans))
}

fn create(inputs: Inputs, status: &mut TrainingJobStatus) -> Todo {
    let roster = Roster::new(inputs, status);
    let missing: Vec<_> = roster.missing().collect();
    match &inputs.observed.refusal {
        _ if missing.is_empty() => Todo::default(),
        // A job that was restored from a backup may have its earlier self's pods beside it.
        _ if let Some(earlier) = roster.foreign.iter().find(|pod| inputs.now < pod.ranks_gone_by()) => {
            status.message = orphans(&roster, status).unwrap_or(wording::EARLIER_PODS.into());
            Todo::wait_until([earlier.ranks_gone_by()])
        }
        None => Todo::act(Action::Create(missing)),
        Some(refusal) => {
            let why = refusal.why();
            status.message = wording::line(why);
            let retry = remedy::retry_time(inputs, status);
            // Part of a gang would sit on quota that it cannot use, and that another job could.
            if matches!(refusal, Refusal::Denied(_)) && !roster.gang.is_empty() {
                end_attempt(inputs, status);
                status.progress.retry_time = time(retry);
            }
            Todo::wait_until([retry])
        }
    }
}
