//! The phase and the message: what has just happened to a run, unless what it waits for says more.
//!
//! A message of `None` leaves the last one. That may name a failure, or quote a refusal that is likely to come again.

use super::{running, wording};
use crate::api::{Phase, TrainingJobStatus};
use crate::lifecycle::{
    Attempt, Change, Cost, DefaultQueue, EndReason, Holdup, Refusal, Remedy, Verdict, View, Wait,
    freshest_report, not_admitted,
};
use crate::scheduling::kueue::Admission;

type Words = (Option<Phase>, Option<String>);

/// `status` has the run as it is now, and still the phase from before.
pub fn phase_and_message(
    view: &View,
    status: &TrainingJobStatus,
    changes: &[Change],
    wait: &Wait,
) -> (Phase, Option<String>) {
    let (before, news) =
        changes.iter().fold((status.phase, None), |words, change| after(view, status, change, words));
    let (phase, message) = while_waiting(view, status, before, wait);
    (phase, message.or(news))
}

fn after(view: &View, status: &TrainingJobStatus, change: &Change, (phase, message): Words) -> Words {
    let last_failure = status.failures.last();
    let restarting =
        || (Some(Phase::Restarting), last_failure.map(|failure| wording::restarting(failure, status)));
    let remaking = if phase == Some(Phase::Running) { Some(Phase::Restarting) } else { phase };
    match change {
        Change::NextRun(..) => (None, None),
        Change::Begin(_) if !is_starting(phase) => (Some(Phase::Starting), Some(wording::STARTING.into())),
        Change::Pay(Cost { down_since: Some(_), .. }) => restarting(),
        Change::UseSpare(..) if last_failure.is_some_and(|last| last.remedy == Remedy::Spare.name()) => {
            restarting()
        }
        Change::Resize(pods, _) => {
            let phase = if status.start_time.is_some() { Phase::Restarting } else { Phase::Starting };
            (Some(phase), Some(wording::resizing(pods.len() as u32)))
        }
        Change::ActOnRestartRequest(_) if view.job.size().is_some() => {
            (Some(Phase::Restarting), Some("Restarting on request".into()))
        }
        Change::End(EndReason::Mismatch(why)) => (remaking, Some(wording::mismatch(*why))),
        Change::End(EndReason::Denied(why)) => (remaking, Some(why.clone())),
        Change::Finish(verdict) => (phase, Some(finished(view, status, verdict))),
        _ => (phase, message),
    }
}

fn is_starting(phase: Option<Phase>) -> bool {
    matches!(phase, Some(Phase::Starting | Phase::Restarting))
}

fn finished(view: &View, status: &TrainingJobStatus, verdict: &Verdict) -> String {
    let controls = &view.job.controls;
    match verdict {
        Verdict::Succeeded
            if freshest_report(view.attempt_pods()).is_some_and(|report| report.stuck_at_exit) =>
        {
            wording::STUCK_AT_EXIT.into()
        }
        Verdict::Succeeded => wording::succeeded(view.plan.ok()).into(),
        Verdict::NoRestart(_, charge) => {
            let failed = |failure| wording::failed(failure, *charge, &controls.budget());
            status.failures.last().map(failed).unwrap_or_default()
        }
        Verdict::InvalidSpec(why) => why.clone(),
        Verdict::CodeMissing(secret) => {
            format!(
                "Its code is missing: the Secret {secret} was never uploaded, or has been deleted. Submit the job again"
            )
        }
        Verdict::DeadlineExceeded => {
            format!(
                "The run took longer than activeDeadlineSeconds ({})",
                controls.active_deadline_seconds.unwrap_or(0)
            )
        }
    }
}

fn while_waiting(
    view: &View,
    status: &TrainingJobStatus,
    before: Option<Phase>,
    wait: &Wait,
) -> (Phase, Option<String>) {
    let starting = if before == Some(Phase::Restarting) { Phase::Restarting } else { Phase::Starting };
    let (phase, message) = match wait {
        Wait::Nothing if matches!(view.run.attempt, Attempt::Finished(finish) if finish.has_succeeded) => {
            return (Phase::Succeeded, None);
        }
        Wait::Nothing => return (Phase::Failed, None),
        Wait::Resumption if view.job.is_stopped_by_sweep => {
            return (
                Phase::Suspended,
                Some("Stopped early by its sweep: set spec.suspend to false to train on".into()),
            );
        }
        Wait::Resumption
            if let (true, Some(failure)) = (view.run.is_suspended_by_rule, status.failures.last()) =>
        {
            let why = wording::summary(failure);
            return (Phase::Suspended, Some(format!("Suspended by a rule, until `muster resume`: {why}")));
        }
        Wait::Resumption => {
            return (Phase::Suspended, Some("Suspended: set spec.suspend to false to resume".into()));
        }
        Wait::Evidence => return (before.unwrap_or(starting), None),
        Wait::Quota
            if is_starting(before) && matches!(view.observed.admission, Some(Admission::Unknown(_))) =>
        {
            (starting, None)
        }
        Wait::DefaultQueue | Wait::Requeue | Wait::Quota => {
            return (Phase::Queued, queued(view, status, before, wait));
        }
        Wait::Turn => {
            let why = if view.are_ranks_gone() { wording::STARTING } else { wording::EARLIER_PODS };
            (starting, wording::orphans(&view.orphans()).or((!is_starting(before)).then(|| why.into())))
        }
        Wait::Start(holdup) => (starting, awaiting_start(view, status, starting, holdup.as_ref())),
        Wait::Ranks => (Phase::Running, Some(running::running(view, status))),
    };
    // A gang that has its pods carries on. New pods need the Workload, which says whether and where they may run.
    match (&view.observed.admission, message) {
        (Some(Admission::Unknown(why)), Some(usual)) => {
            (phase, Some(format!("{usual}; cannot read its Workload: {why}")))
        }
        (Some(Admission::Unknown(why)), None) => {
            (phase, Some(format!("Waiting for Kueue: cannot read its Workload: {why}")))
        }
        (_, message) => (phase, message),
    }
}

fn queued(view: &View, status: &TrainingJobStatus, before: Option<Phase>, wait: &Wait) -> Option<String> {
    let (observed, refusal) = (view.observed, view.outcomes.refusal.as_ref().map(Refusal::why));
    let (nodes, is_new) = (wording::avoided_nodes(status), before != Some(Phase::Queued));
    let why = match (wait, &observed.admission) {
        (Wait::Requeue, _) if observed.quota.is_some_and(|quota| quota.pins_pods) && !nodes.is_empty() => {
            format!("again, for other nodes than {nodes}")
        }
        (Wait::Requeue, _) => "again, for the size that it wants now".into(),
        (_, None) if let Some(DefaultQueue::Unreadable(why)) = &observed.default_queue => why.clone(),
        (_, None) => refusal.or(is_new.then_some("in its namespace's default LocalQueue"))?.into(),
        (_, Some(Admission::Unknown(why))) => format!("cannot read its Workload: {why}"),
        _ if let Some(why) = refusal => return Some(why.into()),
        (_, Some(Admission::Absent)) if let Some(orphans) = wording::orphans(&view.orphans()) => {
            return Some(orphans);
        }
        (_, Some(Admission::Absent)) if !is_new => return None,
        (_, Some(admission @ Admission::Waiting(_)))
            if observed.quota.is_some_and(|it| it.excluding_since.is_some()) =>
        {
            let (timeout, why) = (view.job.controls.start_timeout_seconds(), not_admitted(admission));
            return Some(format!("Queued, for up to {timeout} s only for other nodes than {nodes}: {why}"));
        }
        (_, Some(admission)) => not_admitted(admission),
    };
    Some(format!("Queued: {why}"))
}

fn awaiting_start(
    view: &View,
    status: &TrainingJobStatus,
    phase: Phase,
    holdup: Option<&Holdup>,
) -> Option<String> {
    let (is_creating, regroup) = (matches!(view.run.attempt, Attempt::Creating), view.run.attempt.regroup());
    let is_making_pods = is_creating || !view.unmade().is_empty();
    if is_creating && view.awaits_foreign_pods() {
        return wording::orphans(&view.orphans()).or(Some(wording::EARLIER_PODS.into()));
    }
    let is_resizing =
        regroup.is_some_and(|regroup| regroup.assigned_at.is_some()) && view.gang.replaced.is_empty();
    // Right after a resize, a refusal is of the size before.
    let is_assigning = !view.unassigned().is_empty() && view.job.size() == Some(view.gang.size);
    let resizing = || wording::resizing(view.gang.size);
    Some(match (&view.outcomes.refusal, holdup, status.failures.last()) {
        (Some(refusal), ..) if is_making_pods || is_assigning => refusal.why().into(),
        _ if is_making_pods => return None,
        (_, Some(Holdup { replica: Some(_), why }), _) if is_resizing => format!("{}: {why}", resizing()),
        _ if is_resizing => resizing(),
        (_, Some(holdup), Some(failure)) if regroup.is_some() => wording::held_up(failure, holdup),
        (_, Some(holdup), _) => holdup.why.clone(),
        (_, None, Some(failure)) if phase == Phase::Restarting => wording::restarting(failure, status),
        (_, None, _) => wording::STARTING.into(),
    })
}
