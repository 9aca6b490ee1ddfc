//! A run: when one begins, what holds it up, and how it ends.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::blame::Blame;
use super::{Action, Job, Pass, Refusal, Seconds, conditions, seconds, time, wording};
use crate::api::{Held, HeldKind, Phase, Progress, Stage, TrainingJobStatus};
use crate::plan::Plan;
use crate::protocol::Charge;
use crate::scheduling::kueue::{self, Admission, Standing};

pub const INVALID_SPEC: &str = "InvalidSpec";
const IN_FLIGHT_SECONDS: Seconds = 2;

impl Job {
    /// The run that the next decision is about.
    pub fn run(&self) -> u32 {
        self.status.run.saturating_add(self.begins_run().into())
    }

    /// Whether its run has finished and no other is due.
    pub fn is_over(&self) -> bool {
        self.status.phase.is_some_and(Phase::is_finished) && !self.begins_run()
    }

    /// The Workload that it must obey. A gang whose spec no longer plans still runs on Kueue's quota.
    pub fn workload(&self, plan: Option<&Plan>) -> Option<Held> {
        let held = self.status.progress.held.iter().rfind(|held| held.kind == HeldKind::Workload);
        plan.map_or_else(|| held.filter(|_| !self.is_over()).cloned(), kueue::held)
    }

    fn begins_run(&self) -> bool {
        let status = &self.status;
        // The fault may have been in an editable field, which the hash leaves out.
        let mended = conditions::failure(status) == Some(INVALID_SPEC)
            && status.observed_generation != self.generation;
        let rerun = status.phase.is_some_and(Phase::is_finished) && self.asks_restart(status);
        status.spec_hash.as_ref() != Some(&self.spec_hash) || mended || rerun
    }

    /// Whether the restart annotation has a value that this status has yet to act on.
    pub fn asks_restart(&self, status: &TrainingJobStatus) -> bool {
        self.restart_request.is_some() && self.restart_request != status.progress.restart_request
    }

    /// While pods are being made, a request may still be on its way. The next gang must not pass it.
    pub(super) fn earliest_next_gang(&self, now: Seconds) -> Option<Time> {
        let progress = &self.status.progress;
        let pending = seconds(&progress.retry_time).map(|retry| retry.min(now + IN_FLIGHT_SECONDS));
        time(if progress.stage == Stage::Creating { now + IN_FLIGHT_SECONDS } else { pending? })
    }

    pub(super) fn status_of_run(&self, now: Seconds) -> TrainingJobStatus {
        if !self.begins_run() {
            return self.status.clone();
        }
        let progress = Progress {
            restart_request: self.restart_request.clone(),
            held: self.status.progress.held.clone(),
            has_secret: self.status.progress.has_secret,
            retry_time: self.earliest_next_gang(now),
            straggler_time: self.status.progress.straggler_time.clone(),
            ..Progress::default()
        };
        let spec_hash = Some(self.spec_hash.clone());
        TrainingJobStatus { run: self.run(), attempt: 1, spec_hash, progress, ..TrainingJobStatus::default() }
    }
}

impl Pass<'_> {
    /// Takes an unfinished run as far as it can go now.
    pub(super) fn advance(&mut self) {
        self.absorb_reports();
        if self.has_succeeded() {
            return self.finish(Phase::Succeeded, "Succeeded", "Every rank exited 0".into());
        }
        // A newer operator may refuse what an older one started. That must not end a gang.
        if let (Err(problems), Stage::Waiting | Stage::Creating) =
            (self.plan, self.step.status.progress.stage)
        {
            return self.finish(Phase::Failed, INVALID_SPEC, wording::problems(problems));
        }
        if let Some(Refusal::Invalid(message)) = &self.observed.refusal {
            return self.finish(Phase::Failed, INVALID_SPEC, message.clone());
        }
        if let Some(limit) = self.passed_deadline() {
            let message = format!("The run took longer than activeDeadlineSeconds ({limit})");
            return self.finish(Phase::Failed, "DeadlineExceeded", message);
        }
        self.take_restart_request();
        if self.job.controls.suspend {
            self.end_attempt();
            self.step.status.progress.retry_time = self.job.earliest_next_gang(self.now);
            return self.show(Phase::Suspended, "Suspended: set spec.suspend to false to resume".into());
        }
        if self.is_admitted() {
            self.drive_attempt();
            let ready = self.step.status.phase == Some(Phase::Running);
            if self.observed.admission.is_some() && !self.is_finished() {
                self.act(Action::Tell(if ready { Standing::Ready } else { Standing::NotReady }));
            }
        }
    }

    fn has_succeeded(&self) -> bool {
        let (progress, gang) = (&self.step.status.progress, self.gang());
        match progress.stage {
            Stage::Waiting => false,
            // Agents exit 0 only on the leader's verdict that every rank did.
            _ if progress.agent => gang.iter().any(|pod| pod.exited_zero()),
            _ => {
                gang.iter().filter(|pod| pod.exited_zero() && pod.is_ready()).count()
                    == progress.replicas as usize
            }
        }
    }

    fn passed_deadline(&mut self) -> Option<u32> {
        let limit = self.job.controls.active_deadline_seconds?;
        let progress = &self.step.status.progress;
        let left = i64::from(limit) - i64::from(progress.active_seconds);
        let since = seconds(&progress.active_time)?;
        self.reached(since + left).then_some(limit)
    }

    fn take_restart_request(&mut self) {
        if !self.job.asks_restart(&self.step.status) {
            return;
        }
        let status = &mut self.step.status;
        status.progress.restart_request = self.job.restart_request.clone();
        status.progress.retry_time = self.job.earliest_next_gang(self.now);
        if status.progress.stage != Stage::Waiting {
            status.disruptions = status.disruptions.saturating_add(1);
            self.end_attempt();
            self.show(Phase::Restarting, "Restarting on request".into());
        }
    }

    /// Whether the job may have pods. If not, this sees to its place in the queue.
    fn is_admitted(&mut self) -> bool {
        let Some(admission) = self.observed.admission.as_ref().filter(|now| **now != Admission::Admitted)
        else {
            return true;
        };
        let why = match admission {
            Admission::Evicted(why) => format!("evicted by Kueue: {why}"),
            Admission::Waiting(why) if !why.is_empty() => why.clone(),
            _ => "Kueue has not admitted it yet".into(),
        };
        if self.step.status.progress.stage != Stage::Waiting {
            self.restart_or_fail(Blame::of_gang("QueueEvicted", Charge::Free, why.clone()));
        }
        match (admission, &self.observed.refusal) {
            (_, Some(Refusal::Denied(why) | Refusal::Failed(why))) => {
                self.show(Phase::Queued, why.clone());
                self.reached(self.retry_after_refusal());
                return false;
            }
            // The message may be the last refusal's, which is likely to come again.
            (Admission::Absent, _) if self.step.status.phase == Some(Phase::Queued) => {}
            _ => self.show(Phase::Queued, format!("Queued: {why}")),
        }
        match admission {
            Admission::Absent if !self.any_alive() => self.act(Action::Enqueue),
            Admission::Evicted(_) if !self.any_alive() => self.act(Action::Tell(Standing::Vacated)),
            _ => {}
        }
        false
    }

    pub(super) fn show(&mut self, phase: Phase, message: String) {
        self.step.status.phase = Some(phase);
        self.step.status.message = wording::line(&message);
    }

    /// The last attempt's pods stay, for their logs.
    pub(super) fn finish(&mut self, phase: Phase, reason: &str, message: String) {
        self.notice_brief_start();
        self.show(phase, message);
        let status = &mut self.step.status;
        status.completion_time = time(self.now);
        status.progress.broken_time = None;
        status.progress.retry_time = None;
        conditions::update(status, Some(reason), self.job.generation, self.now);
    }

    /// Fills in the fields that follow from the rest.
    pub(super) fn summarise(&mut self) {
        let ready =
            if self.is_finished() { 0 } else { self.gang().iter().filter(|pod| pod.is_ready()).count() };
        let status = &mut self.step.status;
        if let Ok(plan) = self.plan {
            status.launcher = Some(plan.launcher.to_string());
            status.processes = Some(plan.processes);
            status.accelerator = Some(plan.devices.summary());
        }
        let replicas = self.plan.map_or(status.progress.replicas, |plan| plan.replicas);
        if replicas > 0 {
            status.ready = Some(format!("{ready}/{replicas}"));
        }
        status.observed_generation = self.job.generation;
        conditions::update(status, None, self.job.generation, self.now);

        let counting = matches!(status.phase, Some(Phase::Starting | Phase::Running | Phase::Restarting));
        let progress = &mut status.progress;
        match seconds(&progress.active_time) {
            None if counting => {
                progress.active_time = time(self.now);
                self.passed_deadline();
            }
            Some(since) if !counting => {
                let spent = u32::try_from(self.now - since).unwrap_or_default();
                progress.active_seconds = progress.active_seconds.saturating_add(spent);
                progress.active_time = None;
            }
            _ => {}
        }
    }
}
