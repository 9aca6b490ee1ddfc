//! An attempt: one gang of pods, from its making until it breaks.

use std::sync::Arc;

use super::blame::{self, Blame};
use super::{Action, Pass, Pod, Refusal, Seconds, conditions, seconds, time, wording};
use crate::api::{Phase, Stage};
use crate::plan::digest;
use crate::protocol::Charge;

const MAX_BACKOFF_SECONDS: Seconds = 300;
/// After this long, the message names a pod that is slow to start even if it gives no reason.
const SLOW_START_SECONDS: Seconds = 20;

impl<'a> Pass<'a> {
    pub(super) fn drive_attempt(&mut self) {
        if self.step.status.progress.stage != Stage::Waiting {
            self.supervise();
        }
        if self.step.status.progress.stage == Stage::Waiting && !self.is_finished() {
            self.open();
        }
        let progress = &self.step.status.progress;
        if progress.stage == Stage::Creating && progress.broken_time.is_none() && !self.is_finished() {
            self.create();
        }
    }

    fn open(&mut self) {
        let Ok(plan) = self.plan else { return };
        let resumed = !matches!(self.step.status.phase, Some(Phase::Starting | Phase::Restarting));
        // Two gangs would write to one checkpoint folder.
        if self.any_alive() {
            if resumed {
                self.show(Phase::Starting, "Waiting for earlier pods of this name to stop".into());
            }
            return;
        }
        if resumed {
            self.show(Phase::Starting, wording::STARTING.into());
        }
        if seconds(&self.step.status.progress.retry_time).is_some_and(|retry| !self.reached(retry)) {
            return;
        }
        // An operator that has since lost its lease may have made pods that the cache has yet to show.
        self.unsure |= self.current() != (1, 1);
        let progress = &mut self.step.status.progress;
        (progress.stage, progress.retry_time, progress.straggler_time) = (Stage::Creating, None, None);
        (progress.replicas, progress.agent) = (plan.replicas, plan.agent);
    }

    fn create(&mut self) {
        let gang = self.gang();
        let missing: Vec<_> = missing(&gang, self.step.status.progress.replicas).collect();
        match &self.observed.refusal {
            _ if missing.is_empty() => {}
            None => self.act(Action::Create(missing)),
            Some(refusal @ (Refusal::Denied(why) | Refusal::Failed(why) | Refusal::Invalid(why))) => {
                self.step.status.message = wording::line(why);
                let retry = self.retry_after_refusal();
                // Part of a gang would sit on quota that it cannot use, and that another job could.
                if matches!(refusal, Refusal::Denied(_)) && !gang.is_empty() {
                    self.end_attempt();
                    self.step.status.progress.retry_time = time(retry);
                }
                self.reached(retry);
            }
        }
    }

    /// The longer a job has been held up, the less often it asks.
    pub(super) fn retry_after_refusal(&self) -> Seconds {
        let waited = conditions::reconciling_since(&self.step.status).map_or(0, |since| self.now - since);
        self.now + self.jittered((waited / 2).clamp(4, 30))
    }

    fn supervise(&mut self) {
        let gang = self.gang();
        let progress = &mut self.step.status.progress;
        let missing = missing(&gang, progress.replicas).next();
        if missing.is_none() {
            progress.stage = Stage::Created;
        }
        let missing = missing.filter(|_| progress.stage == Stage::Created);
        self.unsure |= missing.is_some();

        let node_lost =
            gang.iter().filter_map(|pod| pod.lost_time()).min().is_some_and(|lost| self.reached(lost));
        let pod_broke =
            gang.iter().any(|pod| pod.was_interrupted() || (pod.has_ended() && !pod.exited_zero()));
        if missing.is_some() || node_lost || pod_broke {
            return self.find_cause(&gang, missing);
        }
        self.step.status.progress.broken_time = None;

        let started =
            gang.iter().filter(|pod| pod.is_ready()).count() == self.step.status.progress.replicas as usize;
        if started || self.step.status.progress.running_time.is_some() {
            self.keep_running(&gang);
        } else {
            self.await_start(&gang);
        }
    }

    fn find_cause(&mut self, gang: &[&'a Arc<Pod>], missing: Option<u32>) {
        let broken = seconds(&self.step.status.progress.broken_time).unwrap_or(self.now);
        let blame = blame::blame(gang, missing, &self.job.controls.budget());
        if self.reached(broken + blame.patience) {
            self.restart_or_fail(blame);
        } else {
            self.step.status.progress.broken_time = time(broken);
        }
    }

    fn keep_running(&mut self, gang: &[&'a Arc<Pod>]) {
        self.notice_start();
        let plan = match self.plan {
            Ok(plan) => plan,
            Err(problems) => return self.show(Phase::Running, wording::running_despite(problems)),
        };
        self.show(Phase::Running, wording::running(&self.step.status));
        let policy = serde_json::json!(plan.policy).to_string();
        let outdated = gang.iter().filter(|pod| pod.policy.as_deref().is_some_and(|given| given != policy));
        let outdated: Vec<_> = outdated.copied().cloned().collect();
        if !outdated.is_empty() {
            self.act(Action::Amend(outdated));
        }
    }

    fn await_start(&mut self, gang: &[&'a Arc<Pod>]) {
        // The scheduler has the timeout to place the rest, and the pods then have it afresh.
        let scheduled = gang.iter().filter_map(|pod| pod.scheduled_time);
        let since = if gang.iter().all(|pod| pod.node.is_some()) { scheduled.max() } else { scheduled.min() };
        let slow = since.is_some_and(|since| self.reached(since + SLOW_START_SECONDS));
        let holdup = wording::holdup(gang, slow);
        let timeout = self.job.controls.start_timeout_seconds();
        if since.is_some_and(|since| self.reached(since + i64::from(timeout))) {
            return self.restart_or_fail(blame::start_timeout(gang, timeout));
        }
        let status = &mut self.step.status;
        // While pods are being made, the message may be the last refusal's, which is likely to come again.
        if status.progress.stage == Stage::Created {
            let restarting = status.failures.last().filter(|_| status.phase == Some(Phase::Restarting));
            let usual = restarting.map_or(wording::STARTING.into(), wording::restarting);
            status.message = wording::line(&holdup.map_or(usual, |(_, why)| why));
        }
    }

    pub(super) fn restart_or_fail(&mut self, blame: Blame) {
        let had_started = self.step.status.progress.running_time.is_some();
        if self.was_steady(self.now) {
            let progress = &mut self.step.status.progress;
            (progress.setbacks, progress.excused) = (0, 0);
        }
        let (charge, reason) = (blame.charge, blame.reason);
        let (counters, budget) = (super::counters(&self.step.status), self.job.controls.budget());
        let failure = self.record_failure(blame, counters.is_charged(charge), self.now);
        let Some(counters) = counters.spend(charge, &budget) else {
            return self.finish(
                Phase::Failed,
                reason,
                wording::failed(&failure, charge, budget.max_restarts),
            );
        };
        self.record_counters(counters);
        self.end_attempt();
        self.show(Phase::Restarting, wording::restarting(&failure));

        // Gangs that each hold part of a full cluster must not come back at the same moment.
        let least = if reason == blame::UNSCHEDULABLE { 4 } else { 0 };
        // Whatever removes pods before they start, such as a policy controller, is likely to do so again.
        if charge != Charge::Free || !had_started {
            let setbacks = self.step.status.progress.setbacks.max(least);
            let delay = self.jittered(2i64.saturating_pow(setbacks).min(MAX_BACKOFF_SECONDS));
            let progress = &mut self.step.status.progress;
            progress.retry_time =
                progress.retry_time.take().max(time(self.now + delay).filter(|_| setbacks > 0));
            progress.setbacks = setbacks.saturating_add(1);
        }
    }

    /// From here on the gang's pods belong to an earlier attempt, and so are deleted.
    pub(super) fn end_attempt(&mut self) {
        if self.step.status.progress.stage == Stage::Waiting {
            return;
        }
        self.notice_brief_start();
        let status = &mut self.step.status;
        status.attempt = status.attempt.saturating_add(1);
        status.progress.stage = Stage::Waiting;
        status.progress.retry_time = self.job.earliest_next_gang(self.now);
        (status.progress.running_time, status.progress.broken_time) = (None, None);
    }

    /// From half of `delay` to all of it, differing between jobs but not between two passes.
    fn jittered(&self, delay: Seconds) -> Seconds {
        let seed = digest(&format!("{}{:?}", self.job.uid, self.current()), 4);
        delay - i64::from_str_radix(&seed, 16).unwrap_or_default() % (delay / 2 + 1)
    }
}

fn missing<'g>(gang: &'g [&Arc<Pod>], replicas: u32) -> impl Iterator<Item = u32> + 'g {
    (0..replicas).filter(|replica| gang.binary_search_by_key(replica, |pod| pod.replica).is_err())
}
