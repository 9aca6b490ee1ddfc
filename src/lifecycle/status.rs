//! The changes that a decision makes to a job's status.

use super::reason::Remedy;
use super::remedy::change_remedy;
use super::roster::Roster;
use super::{
    Inputs, MAX_COUNT, Reason, Restore, Seconds, Step, conditions, ledger, replacement, seconds, spares,
    time, training, wording,
};
use crate::api::{Phase, Progress, Stage, Stopping, TrainingJobStatus};

/// The longest that a request to create a pod takes to land.
pub const IN_FLIGHT_SECONDS: Seconds = 2;

/// The whole decision for a job that is being restored from a backup, and must not start meanwhile.
pub fn restore(Inputs { job, now, .. }: Inputs) -> Option<Step> {
    match job.restore.as_ref()? {
        Restore::Finished(saved) => {
            let mut status = TrainingJobStatus { observed_generation: job.generation, ..*saved.clone() };
            status.message = wording::restored(&saved.message);
            // Its pods and what it held went with the old job.
            status.progress.replicas = 0;
            status.progress.held.clear();
            status.progress.seats.clear();
            status.progress.seating = None;
            status.progress.spares = None;
            conditions::update(&mut status, None, job.generation, now);
            Some(Step { status, ..Step::default() })
        }
        // A status written now could conflict with the one that the backup tool is about to write.
        Restore::AwaitStatus(deadline) if now < *deadline => {
            Some(Step { status: job.status.clone(), actions: Vec::new(), wake: Some(*deadline) })
        }
        Restore::AwaitStatus(_) => None,
    }
}

/// The stored status, or a fresh one if a new run begins.
pub fn stored_or_new(inputs: Inputs) -> TrainingJobStatus {
    let job = inputs.job;
    let mut status = job.status.clone();
    if job.run() != status.run {
        // The plan is already the next run's, but agents that meet have needed keys.
        let had_keys = agents_meet(&status.progress);
        notice_creation(&Roster::new(inputs, &status), &mut status, had_keys);
        supersede_attempt(inputs, &mut status);
        let history = training::history_with(&status);
        let old = status.progress;
        let progress = Progress {
            restart_request: job.restart_request.clone(),
            held: old.held,
            has_secret: old.has_secret,
            retry_time: old.retry_time,
            straggler_time: old.straggler_time,
            fence_time: old.fence_time,
            stopping: old.stopping,
            ..Progress::default()
        };
        status = TrainingJobStatus { run: job.run(), attempt: 1, history, progress, ..Default::default() };
    }
    TrainingJobStatus { spec_hash: Some(job.spec_hash.clone()), ..status }
}

/// Whether no rank of the attempt can start before all of its several pods have been made.
pub fn agents_meet(progress: &Progress) -> bool {
    progress.agent && progress.replicas > 1
}

/// Moves on to `Created` if the pods show that all were made, though one may have gone while no operator ran.
pub fn notice_creation(roster: &Roster, status: &mut TrainingJobStatus, has_keys: bool) {
    let progress = &mut status.progress;
    let has_met = || agents_meet(progress) && roster.gang.iter().any(|pod| pod.has_met());
    if progress.stage == Stage::Creating && (!roster.has_vanished_pods() || has_met()) {
        progress.stage = Stage::Created;
        progress.has_secret |= has_keys;
    }
}

pub fn show(status: &mut TrainingJobStatus, phase: Phase, message: &str) {
    status.phase = Some(phase);
    status.progress.is_step_overdue = false;
    status.message = wording::line(message);
}

/// Ends the run, as a failure if there is a `reason`. The last attempt's pods stay, for their logs.
pub fn finish(inputs: Inputs, status: &mut TrainingJobStatus, reason: Option<Reason>, message: &str) {
    let roster = Roster::new(inputs, status);
    count_unreported_start(&roster, status, inputs.now);
    replacement::note_unfenced(&roster, status, inputs.now);
    status.progress.replacing_time = None;
    status.progress.seated_time = None;
    show(status, if reason.is_some() { Phase::Failed } else { Phase::Succeeded }, message);
    status.completion_time = time(inputs.now);
    status.progress.broken_time = None;
    status.progress.retry_time = None;
    status.progress.job_name = inputs.plan.ok().map(|plan| plan.identity.name.clone());
    conditions::update(status, reason, inputs.job.generation, inputs.now);
}

/// Counts a start that the pods show and no report has told of.
pub fn count_unreported_start(roster: &Roster, status: &mut TrainingJobStatus, now: Seconds) {
    ledger::notice_first_start(roster, status, now);
    replacement::notice_starts(roster, status, now);
}

/// From here on the gang's pods belong to an earlier attempt, and so are deleted.
pub fn end_attempt(inputs: Inputs, status: &mut TrainingJobStatus) {
    if status.progress.stage == Stage::Waiting {
        return;
    }
    // A gang can end before it is ever seen running whole.
    let roster = Roster::new(inputs, status);
    count_unreported_start(&roster, status, inputs.now);
    replacement::note_unfenced(&roster, status, inputs.now);
    let progress = &mut status.progress;
    // The ranks may just have started with the replacements, and `MUSTER_RESTARTS` must never repeat.
    let was_replacing = progress.replacing_time.take().is_some();
    progress.starts = progress.starts.saturating_add(was_replacing.into());
    if status.completion_time.is_none() {
        let vanished = if progress.stage == Stage::Created {
            roster.vanished().count() + roster.unaccounted()
        } else {
            0
        };
        let pods = (roster.gang.len() + roster.replaced.len() + vanished).min(MAX_COUNT as usize) as u32;
        let grace_seconds = roster.grace_seconds().or(inputs.plan.ok().map(|plan| plan.policy.grace_seconds));
        progress.stopping = Some(Stopping {
            run: status.run,
            attempt: status.attempt,
            pods,
            starts: progress
                .starts
                .saturating_add(u32::from(progress.running_time.is_none() && !was_replacing)),
            time: time(inputs.now),
            grace_seconds: grace_seconds.unwrap_or(0).min(MAX_COUNT),
            superseded: false,
        });
    }
    // A request for one of its pods may still be on its way, and must land before the next gang is made.
    let stored = &inputs.job.status.progress;
    let was_creating = stored.stage == Stage::Creating || stored.seats.iter().any(|seat| !seat.made);
    progress.retry_time = if was_creating { time(inputs.now + IN_FLIGHT_SECONDS) } else { None };
    progress.stage = Stage::Waiting;
    progress.seated_time = None;
    progress.running_time = None;
    progress.broken_time = None;
    status.attempt = status.attempt.saturating_add(1);
}

/// Ends the attempt without recording a failure. Failures that awaited a replacement now show new pods as their remedy.
pub fn abandon_attempt(inputs: Inputs, status: &mut TrainingJobStatus, why: &str) {
    change_remedy(status, Remedy::NewPods);
    end_attempt(inputs, status);
    status.message = wording::line(why);
}

/// Ends the attempt for a user who wants the ranks to run again, even if they have just succeeded.
pub fn supersede_attempt(inputs: Inputs, status: &mut TrainingJobStatus) {
    end_attempt(inputs, status);
    cancel_back_off(status, inputs.now);
    if let Some(stopping) = &mut status.progress.stopping {
        stopping.superseded = true;
    }
}

/// A user who asks for new pods waits for no back-off, but only for pod creations that are still in flight.
pub fn cancel_back_off(status: &mut TrainingJobStatus, now: Seconds) {
    status.progress.retry_time = status.progress.retry_time.take().min(time(now + IN_FLIGHT_SECONDS));
}

/// Fills in the fields that follow from the rest.
pub fn summarise(inputs: Inputs, roster: &Roster, status: &mut TrainingJobStatus) {
    let Inputs { job, plan, now, .. } = inputs;
    if let Ok(plan) = plan {
        status.launcher = Some(plan.launcher.to_string());
        status.processes = Some(plan.processes);
        status.accelerator = Some(plan.devices.summary());
    }
    let planned = plan.ok().filter(|_| status.progress.stage == Stage::Waiting);
    let replicas = planned.map_or(status.progress.replicas, |plan| plan.replicas);
    let wanted = plan.map_or(0, |plan| plan.elastic.spares as usize);
    let ready =
        spares::usable(roster, status).into_iter().filter(|pod| spares::is_set_up(pod)).count().min(wanted);
    status.spares = (wanted > 0 && !status.is_finished()).then(|| format!("{ready}/{wanted}"));
    if replicas > 0 {
        let ready = if status.is_finished() { 0 } else { roster.ready() };
        status.ready = Some(format!("{ready}/{replicas}"));
    }
    status.observed_generation = job.generation;
    conditions::update(status, None, job.generation, now);

    // Time suspended or queued does not count towards `activeDeadlineSeconds`.
    let counts = matches!(status.phase, Some(Phase::Starting | Phase::Running | Phase::Restarting));
    let progress = &mut status.progress;
    match seconds(&progress.active_time) {
        None if counts => progress.active_time = time(now),
        Some(since) if !counts => {
            let spent = u32::try_from(now - since).unwrap_or_default();
            progress.active_seconds = progress.active_seconds.saturating_add(spent);
            progress.active_time = None;
        }
        _ => {}
    }
    // A status that a release stored is not written just to add this.
    if replicas > 0 && *status != job.status {
        status.replicas = Some(replicas);
    }
}
