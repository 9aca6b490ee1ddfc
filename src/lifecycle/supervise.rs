//! The first part of a decision: whether the current attempt goes on, ends, or ends the run.

use std::collections::BTreeSet;

use super::blame::Blame;
use super::health::{self, Health, Startup};
use super::reason::Remedy;
use super::remedy::{self, Restart};
use super::roster::Roster;
use super::status::{
    abandon_attempt, cancel_back_off, count_unreported_start, end_attempt, finish, notice_creation, show,
    supersede_attempt,
};
use super::wording::Holdup;
use super::{
    Action, Inputs, Pod, Reason, Refusal, Seconds, Todo, ledger, nodes, replacement, seconds, silence,
    spares, stopping, time, training, wording,
};
use crate::api::{FailureRecord, Phase, Stage, TrainingJobStatus};
use crate::plan::Plan;
use crate::protocol::{Charge, Counters};
use crate::scheduling::kueue::{Admission, Quota};

/// The longest between two checks that a slow start's objects still exist.
const MAX_CHECK_SECONDS: Seconds = 60;

/// What ends an attempt however healthy it is.
enum Interruption {
    /// The run cannot go on.
    Fatal(Reason, String),
    RestartRequest,
    Suspension,
    QuotaLost(String),
}

pub fn supervise(inputs: Inputs, status: &mut TrainingJobStatus) -> Todo {
    let Inputs { job, now, .. } = inputs;
    if status.is_finished() {
        return Todo::default();
    }
    stopping::undo_if_succeeded(inputs, status);
    let roster = Roster::new(inputs, status);
    ledger::absorb_reports(inputs, &roster, status);
    replacement::observe(&roster, status);
    notice_creation(&roster, status, inputs.plan.is_ok_and(Plan::needs_keys));

    let health = health::assess(inputs, &roster, status);
    let broken_time = seconds(&status.progress.broken_time.take()).unwrap_or(now);
    // A pod may seem silent because the cache has yet to show its end.
    let is_silent = matches!(&health, Health::Broken(blame, _)
        if blame.reason == Reason::NodeLost && now >= broken_time + blame.patience);
    let needs_live_view =
        is_silent || (status.progress.stage == Stage::Created && roster.has_vanished_pods());
    let mut todo = Todo::wait_until(roster.gang.iter().filter_map(|pod| pod.lost_time()).min());
    match (health, interruption(inputs, status)) {
        (Health::Succeeded, _) => succeed(inputs, &roster, status),
        (_, Some(Interruption::Fatal(reason, message))) => finish(inputs, status, Some(reason), &message),
        (health, Some(Interruption::RestartRequest)) => {
            status.progress.restart_request.clone_from(&job.restart_request);
            if !matches!(health, Health::Absent) {
                let counters = earned(inputs, status);
                ledger::pay(status, Counters { disruptions: counters.disruptions + 1, ..counters });
                show(status, Phase::Restarting, "Restarting on request");
            }
            let admitted = inputs.observed.quota.and_then(Quota::pods);
            status.progress.requeue =
                admitted.zip(inputs.plan.ok()).is_some_and(|(pods, plan)| pods != plan.elastic.pods());
            supersede_attempt(inputs, status);
        }
        (health, Some(Interruption::Suspension)) => {
            if matches!(health, Health::Running) {
                ledger::set_counters(status, earned(inputs, status));
            }
            status.progress.down_time = None;
            end_attempt(inputs, status);
            cancel_back_off(status, now);
        }
        (Health::Absent, _) => {}
        (_, Some(Interruption::QuotaLost(why))) => {
            let blame = Blame::of_gang(Reason::QueueEvicted, Charge::Free, why);
            recover(inputs, &roster, status, &blame, &BTreeSet::new(), now);
        }
        (Health::Broken(blame, _), None) if now < broken_time + blame.patience => {
            status.progress.broken_time = time(broken_time);
            todo.deadlines.push(broken_time + blame.patience);
        }
        (Health::Broken(blame, lost), None) => recover(inputs, &roster, status, &blame, &lost, broken_time),
        (Health::Mismatched(why), None) => abandon_attempt(inputs, status, why),
        (Health::Starting(startup), None) => todo = todo.and(await_start(inputs, &roster, status, startup)),
        (Health::Running, None) => todo.actions.extend(keep_running(inputs, &roster, status)),
    }
    Todo { needs_live_view, ..todo }
}

fn interruption(inputs: Inputs, status: &TrainingJobStatus) -> Option<Interruption> {
    let Inputs { job, plan, observed, now } = inputs;
    // A newer operator may refuse what an older one started. That must not end a gang that has all its pods.
    if let (Err(problems), Stage::Waiting | Stage::Creating) = (plan, status.progress.stage) {
        Some(Interruption::Fatal(Reason::InvalidSpec, wording::problems(problems)))
    } else if let Some(Refusal::Invalid(why)) = &observed.refusal {
        Some(Interruption::Fatal(Reason::InvalidSpec, why.clone()))
    } else if let Some(secret) = &observed.missing_code {
        Some(Interruption::Fatal(Reason::CodeMissing, wording::code_missing(secret)))
    } else if job.deadline(status).is_some_and(|deadline| now >= deadline) {
        let limit = job.controls.active_deadline_seconds.unwrap_or_default();
        let message = format!("The run took longer than activeDeadlineSeconds ({limit})");
        Some(Interruption::Fatal(Reason::DeadlineExceeded, message))
    } else if job.asks_restart(status) {
        Some(Interruption::RestartRequest)
    } else if job.controls.suspend {
        Some(Interruption::Suspension)
    } else {
        match observed.admission.as_ref()? {
            Admission::Admitted | Admission::Unknown(_) => None,
            admission => Some(Interruption::QuotaLost(wording::not_admitted(admission))),
        }
    }
}

fn succeed(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) {
    // A pod's status lags its ranks, so one may have been deleted, and be due for replacement, after their success.
    let proofs = roster.gang.iter().chain(&roster.replaced).filter(|pod| pod.exited_zero());
    let came_first = ledger::freshest_report(proofs.copied())
        .is_some_and(|report| !replacement::tells_of_last_start(report, status));
    if came_first && is_recovering(status) {
        ledger::refund(status);
    }
    finish(inputs, status, None, wording::succeeded(inputs.plan.ok()));
}

/// Whether the ranks are stopped for a replacement, and not just for a resize that nothing forced.
fn is_recovering(status: &TrainingJobStatus) -> bool {
    status.progress.replacing_time.is_some() && status.progress.down_time.is_some()
}

/// The counters with what the ranks have earned since their last start.
fn earned(inputs: Inputs, status: &TrainingJobStatus) -> Counters {
    ledger::history(status).after(ledger::uptime(status, inputs.now), &inputs.job.controls.budget()).counters
}

/// Records the failure, and applies its remedy.
fn recover(
    inputs: Inputs,
    roster: &Roster,
    status: &mut TrainingJobStatus,
    blame: &Blame,
    lost: &BTreeSet<u32>,
    broken_time: Seconds,
) {
    let (now, budget) = (inputs.now, inputs.job.controls.budget());
    replacement::notice_starts(roster, status, now);
    let roster = &Roster::new(inputs, status);
    let can_replace = replacement::is_possible(inputs, roster, status, lost);
    let charged = earned(inputs, status).is_charged(blame.charge);
    let is_pinned = nodes::is_pinned_to_bad_node(inputs, roster, status, blame, charged);
    if blame.reason == Reason::NodeLost {
        // A pinned replacement was on the same node as before, so either node may be the one that is cut off.
        if silence::is_leader_cut_off(roster) && !is_pinned {
            nodes::forgive_lost(status);
        }
        let pods = lost.iter().filter_map(|replica| roster.pod(*replica));
        let silent = pods.filter(|pod| replacement::is_lost_by_silence(pod));
        silent.filter_map(|pod| pod.node.as_deref()).for_each(|node| nodes::avoid(status, node));
    }

    // A drain takes a node's pods one after another, which is one disruption.
    let were_all_running = !lost.is_empty() && !lost.iter().any(|replica| roster.is_awaited(*replica));
    if is_recovering(status) && blame.charge == Charge::Free && were_all_running {
        // With every pod made, the retry time is only that of the next check on a slow start.
        if roster.unmade().next().is_none() {
            status.progress.retry_time = None;
        }
        return match can_replace {
            true => replacement::begin(inputs, roster, status, lost),
            false => abandon_attempt(inputs, status, "Making all new pods, since more have been lost"),
        };
    }

    let can_replace = can_replace && (!is_pinned || spares::can_stand_in(roster, status, lost));
    let record = FailureRecord { charged, ..blame.record(&roster.gang) };
    let pod = blame.replica.and_then(|replica| roster.pod(replica)).map(|pod| &**pod);
    let (history, uptime) = (ledger::history(status), ledger::uptime(status, now));
    let Some(Restart { remedy, history, delay }) =
        remedy::remedy(blame, history, uptime, can_replace, &budget)
    else {
        let failure = ledger::record_failure(status, record, pod, Remedy::None, now);
        let message = wording::failed(&failure, blame.charge, budget.max_restarts);
        return finish(inputs, status, Some(blame.reason), &message);
    };
    let delay = remedy::jittered(inputs, status, delay);
    ledger::pay(status, history.counters);
    if remedy == Remedy::ReplacePod {
        ledger::notice_first_start(roster, status, now);
        replacement::begin(inputs, roster, status, lost);
        status.progress.retry_time = None;
    } else {
        abandon_attempt(inputs, status, "");
        status.progress.requeue |= is_pinned;
    }
    let failure = ledger::record_failure(status, record, pod, remedy, now);
    let progress = &mut status.progress;
    progress.setbacks = history.setbacks;
    progress.down_time = progress.down_time.take().or(time(break_time(blame, pod, broken_time)));
    if delay > 0 {
        progress.retry_time = progress.retry_time.take().max(time(now + delay));
    }
    let message = wording::restarting(&failure, status);
    show(status, Phase::Restarting, &message);
}

/// A lost node is seen broken only after it has been silent for a while.
fn break_time(blame: &Blame, pod: Option<&Pod>, broken_time: Seconds) -> Seconds {
    pod.filter(|_| blame.reason == Reason::NodeLost).map_or(broken_time, |pod| pod.silent_since(broken_time))
}

fn await_start(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus, startup: Startup) -> Todo {
    let Startup { holdup, slow_since, mut deadlines } = startup;
    deadlines.extend(roster.gang.iter().filter_map(|pod| pod.code_deadline()).min());
    // While pods are being made, the message may quote a refusal that is likely to come again, so it stays.
    if status.progress.stage == Stage::Creating || roster.unmade().next().is_some() {
        return Todo::wait_until(deadlines);
    }
    let is_resizing = status.progress.seated_time.is_some() && status.progress.seats.is_empty();
    status.message = wording::line(&match (holdup, status.failures.last()) {
        (Some(Holdup { replica: Some(_), why }), _) if is_resizing => {
            format!("{}: {why}", wording::resizing(roster.replicas))
        }
        _ if is_resizing => wording::resizing(roster.replicas),
        (Some(holdup), Some(failure)) if status.progress.replacing_time.is_some() => {
            wording::held_up(failure, &holdup)
        }
        (Some(holdup), _) => holdup.why,
        (None, Some(failure)) if status.phase == Some(Phase::Restarting) => {
            wording::restarting(failure, status)
        }
        (None, _) => wording::STARTING.into(),
    });
    // The pods may be waiting for a Secret or a Service that someone has deleted. The operator can watch
    // neither, so it makes them again now and then.
    let mut actions = Vec::new();
    if let Some(since) = slow_since
        && seconds(&status.progress.retry_time).is_none_or(|retry| inputs.now >= retry)
    {
        status.progress.retry_time = time(inputs.now + (inputs.now - since).min(MAX_CHECK_SECONDS));
        actions.push(Action::Create(Vec::new()));
    }
    deadlines.extend(seconds(&status.progress.retry_time));
    Todo { actions, ..Todo::wait_until(deadlines) }
}

/// Returns the action that brings an edit of the failure policy to the agents, if there has been one.
fn keep_running(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) -> Option<Action> {
    count_unreported_start(roster, status, inputs.now);
    let restart_wait = roster.pod(0).and_then(|leader| leader.report.as_ref()?.restart_wait);
    let sidecar_down = wording::sidecar_down(&roster.gang);
    let shows_training = restart_wait.is_none() && inputs.plan.is_ok() && sidecar_down.is_none();
    let concern = sidecar_down.or_else(|| training::concern(roster));
    let concern = concern.or_else(|| spares::shortfall(inputs, roster, status));
    let message = match (restart_wait, inputs.plan) {
        (Some(wait), _) => wording::restarting_in_place(wait, &roster.gang),
        (None, Ok(_)) => wording::running(status, concern),
        (None, Err(problems)) => wording::running_despite(problems),
    };
    show(status, Phase::Running, &message);
    status.progress.is_step_overdue = shows_training && training::is_step_overdue(roster);
    let policy = &inputs.plan.ok()?.policy;
    let outdated = roster.gang.iter().chain(&roster.spares).filter(|pod| pod.edited_policy(policy).is_some());
    let outdated: Vec<_> = outdated.copied().cloned().collect();
    (!outdated.is_empty()).then_some(Action::PatchPolicy(outdated))
}
