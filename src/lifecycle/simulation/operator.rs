//! The model's operator: the real decisions, turned into writes one at a time.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;

use super::Verdict;
use super::cluster::{Cluster, GangId, Snapshot};
use crate::api::{Held, TrainingJobStatus};
use crate::lifecycle::{Action, Decision, Observed, Pod, Refusal, Seconds, counters, decide};
use crate::protocol::Counters;

/// A rule to break on purpose, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    IgnoresTerminatingPods,
    TrustsAnyExitZero,
    TrustsItsCache,
    OverwritesStatus,
    IgnoresReports,
}

enum Write {
    /// Goes through only if the job is still at this version, as do the writes behind it.
    Status(u32, Option<Box<TrainingJobStatus>>),
    Create(GangId, u32, Counters),
    Delete(Arc<Pod>),
    Stop(Arc<Pod>),
    Release(Vec<Held>),
}

#[derive(Default)]
pub struct Operator {
    sabotage: Option<Sabotage>,
    writes: VecDeque<Write>,
    /// How far into the history its two watches have come.
    cursors: [usize; 2],
    refusal: Option<Refusal>,
    released: Vec<Held>,
    pub wake: Option<Seconds>,
}

impl Operator {
    pub fn new(sabotage: Option<Sabotage>) -> Self {
        Self { sabotage, ..Self::default() }
    }

    pub fn is_busy(&self) -> bool {
        !self.writes.is_empty()
    }

    /// Decides on a job up to `lag` changes old, and pods older still.
    pub fn plan_pass(&mut self, cluster: &Cluster, lag: usize) {
        let latest = cluster.history.len() - 1;
        self.cursors = [
            self.cursors[0].max(latest.saturating_sub(lag / 2)),
            self.cursors[1].max(latest.saturating_sub(lag * 2)),
        ];
        let [job, pods] = self.cursors.map(|cursor| &cluster.history[cursor]);
        let stale = Snapshot { pods: pods.pods.clone(), ..job.clone() };
        if !self.decide(cluster, stale, self.sabotage == Some(Sabotage::TrustsItsCache)) {
            assert!(
                self.decide(cluster, cluster.history[latest].clone(), true),
                "a live view must be enough"
            );
        }
        (self.refusal, self.released) = (None, Vec::new());
    }

    fn decide(
        &mut self,
        cluster: &Cluster,
        Snapshot { mut job, version, mut pods }: Snapshot,
        live: bool,
    ) -> bool {
        match self.sabotage {
            Some(Sabotage::IgnoresTerminatingPods) => pods.retain(|pod| pod.deletion_time.is_none()),
            Some(Sabotage::TrustsAnyExitZero) => Rc::make_mut(&mut job).status.progress.agent = true,
            Some(Sabotage::IgnoresReports) => {
                pods.iter_mut().for_each(|pod| Arc::make_mut(pod).report = None)
            }
            _ => {}
        }
        let observed = Observed {
            pods,
            live,
            refusal: self.refusal.clone(),
            released: self.released.clone(),
            ..Observed::default()
        };
        let Decision::Proceed(step) = decide(&job, Ok(cluster.plan), &observed, cluster.now) else {
            return false;
        };
        let (gang, counters) = ((step.status.run, step.status.attempt), counters(&step.status));
        // Asking again after a refusal that changes nothing is not a write.
        self.wake = step.wake.filter(|_| self.refusal.is_none() || step.status != job.status);
        self.writes.push_back(Write::Status(
            version,
            (step.status != job.status).then(|| Box::new(step.status.clone())),
        ));
        for action in step.actions {
            match action {
                Action::Create(replicas) => self
                    .writes
                    .extend(replicas.into_iter().map(|replica| Write::Create(gang, replica, counters))),
                Action::Delete(pods) => self.writes.extend(pods.into_iter().map(Write::Delete)),
                Action::Stop(pods) => self.writes.extend(pods.into_iter().map(Write::Stop)),
                Action::Release(held) => self.writes.push_back(Write::Release(held)),
                other => panic!("the model has no {other:?}"),
            }
        }
        true
    }

    /// Sends the next write. With `faults` it may be lost, or be the last before a crash.
    pub fn write(&mut self, cluster: &mut Cluster, faults: Option<&mut Rng>) -> Verdict {
        let fault = faults.map(|rng| rng.u8(..16));
        let now = cluster.now;
        match self.writes.pop_front().filter(|_| fault != Some(0)) {
            None => self.writes.clear(),
            Some(Write::Status(version, _))
                if version != cluster.version && self.sabotage != Some(Sabotage::OverwritesStatus) =>
            {
                self.writes.clear()
            }
            Some(Write::Status(_, status)) => status.map_or(Ok(()), |status| cluster.save_status(*status))?,
            Some(Write::Create(gang, replica, counters)) => {
                if !cluster.create(gang, replica, counters)? {
                    self.refusal = Some(Refusal::Denied("exceeded quota".into()));
                    self.writes.clear();
                }
            }
            Some(Write::Delete(pod)) => {
                cluster.change_pod(&pod.uid, |pod| pod.deletion_time = pod.deletion_time.or(Some(now + 30)))
            }
            Some(Write::Stop(pod)) => cluster.change_pod(&pod.uid, |pod| pod.stopping = true),
            Some(Write::Release(held)) => {
                cluster.release()?;
                self.released = held;
            }
        }
        if fault == Some(1) {
            *self = Self { cursors: [cluster.history.len() - 1; 2], ..Self::new(self.sabotage) };
        }
        Ok(())
    }
}
