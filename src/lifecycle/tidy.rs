//! Gets rid of what a job no longer needs: earlier pods, a finished gang's containers, and reservations.

use std::sync::Arc;

use super::{Action, Pass, Pod, Seconds, seconds};
use crate::api::{Held, Phase, Stage};
use crate::scheduling::{self, kueue};

/// After success the other agents exit by themselves. Stopping one would mark its pod as failed.
const LINGER_SECONDS: Seconds = 30;

impl Pass<'_> {
    /// Its actions go first, since what they free may be what the others need.
    pub(super) fn tidy(&mut self) {
        let later = std::mem::take(&mut self.step.actions);
        let current = self.current();
        let mut unwanted: Vec<_> =
            self.own_pods().filter(|pod| (pod.run, pod.attempt) != current).cloned().collect();
        if self.is_finished() {
            unwanted.extend(self.wind_down());
        }
        unwanted.retain(|pod| !pod.is_deleted());
        if !unwanted.is_empty() {
            self.act(Action::Delete(unwanted));
        }
        self.hold_and_release();
        if self.has_outlived(self.job.controls.ttl_seconds_after_finished) {
            self.act(Action::DeleteJob);
        }
        self.step.actions.extend(later);
    }

    fn has_outlived(&mut self, ttl: Option<u32>) -> bool {
        let end = seconds(&self.step.status.completion_time);
        end.zip(ttl).is_some_and(|(end, ttl)| self.reached(end + i64::from(ttl)))
    }

    /// Stops a finished gang's pods, and returns those that must be deleted instead.
    fn wind_down(&mut self) -> Vec<Arc<Pod>> {
        let gang = self.gang().into_iter().cloned();
        if self.has_outlived(self.job.controls.pod_ttl_seconds_after_finished) {
            return gang.collect();
        }
        let succeeded = self.step.status.phase == Some(Phase::Succeeded);
        let end = seconds(&self.step.status.completion_time).unwrap_or_default();
        let (mut stop, mut delete) = (Vec::new(), Vec::new());
        for pod in gang.filter(|pod| !pod.finished && !pod.is_deleted()) {
            // Only a kubelet can stop a pod.
            if pod.node.is_none() || pod.lost_time().is_some_and(|lost| self.reached(lost)) {
                delete.push(pod);
            } else if !pod.stopping
                && (pod.sidecars || !pod.has_ended() && (!succeeded || self.reached(end + LINGER_SECONDS)))
            {
                stop.push(pod);
            }
        }
        if !stop.is_empty() {
            self.act(Action::Stop(stop));
        }
        delete
    }

    /// An object is listed as held before it is made, and until it is known to be released.
    fn hold_and_release(&mut self) {
        let wanted = self.wanted();
        let held = &mut self.step.status.progress.held;
        held.retain(|object| !self.observed.released.contains(object));
        let unwanted: Vec<_> = held.iter().filter(|object| !wanted.contains(object)).cloned().collect();
        let new: Vec<_> = wanted.into_iter().filter(|object| !held.contains(object)).collect();
        held.extend(new);
        if !unwanted.is_empty() && !self.any_alive() {
            // A cache that shows the whole gang cannot be hiding part of it.
            let (progress, seen) =
                (&self.step.status.progress, self.gang().iter().filter(|pod| !pod.gone).count());
            self.unsure |= progress.stage != Stage::Created || seen != progress.replicas as usize;
            self.act(Action::Release(unwanted));
        }
    }

    fn wanted(&self) -> Vec<Held> {
        match (self.step.status.phase, self.plan) {
            (Some(Phase::Succeeded | Phase::Failed | Phase::Suspended), _) => Vec::new(),
            (Some(Phase::Queued), Ok(plan)) => scheduling::held_in_queue(plan),
            (_, Ok(plan)) => kueue::held(plan).into_iter().chain(scheduling::held_with_pods(plan)).collect(),
            (_, Err(_)) => self.step.status.progress.held.clone(),
        }
    }
}
