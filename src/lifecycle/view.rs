//! A run beside its pods, each in the place that the run gives it, at one moment.

use std::cell::Cell;
use std::sync::Arc;

use derive_more::Deref;

use super::{Gang, Inputs, Leaving, NEVER, Place, Pod, Query, Refusal, Run, Seconds, Trainer, seconds};
use crate::api::Stage;
use crate::digest::digest;
use crate::protocol::{MemberId, Report};
use crate::scheduling::kueue::Admission;

#[derive(Deref)]
pub struct View<'a> {
    #[deref]
    inputs: Inputs<'a>,
    pub run: &'a Run,
    pub gang: &'a Gang,
    /// The attempt's pods, in the order of their replicas.
    pub replicas: Vec<Replica<'a>>,
    pub spares: Vec<&'a Arc<Pod>>,
    pub leaving: Vec<(&'a Arc<Pod>, Leaving)>,
    /// Pods that an earlier job of this name made.
    pub foreign: Vec<&'a Arc<Pod>>,
    /// The earliest future time that this decision has checked.
    pub wake: Cell<Option<Seconds>>,
}

/// A pod, and the replica that it stands for.
#[derive(Clone, Copy, Deref)]
pub struct Replica<'a> {
    #[deref]
    pub pod: &'a Arc<Pod>,
    pub replica: u32,
    pub incarnation: u32,
    /// Whether it is a spare whose ranks have yet to start. Its trainer shows as running all the same.
    pub is_joining: bool,
}

impl<'a> Replica<'a> {
    /// The pod in the place that it was last told, if it is no spare.
    pub fn as_told(pod: &'a Arc<Pod>) -> Option<Self> {
        pod.member.map(|MemberId { replica, incarnation }| Self {
            pod,
            replica,
            incarnation,
            is_joining: false,
        })
    }

    pub fn id(&self) -> MemberId {
        MemberId { replica: self.replica, incarnation: self.incarnation }
    }

    /// Whether its trainer is up, and has had ranks.
    pub fn has_ranks(&self) -> bool {
        self.trainer == Trainer::Running && !self.is_joining
    }

    /// Whether its ranks have started, and not failed.
    pub fn is_ready(&self) -> bool {
        !self.was_interrupted() && (self.has_ranks() || self.exited_zero())
    }

    /// Whether it is a survivor: a pod that has run, so that its agent can tell a new leader when the old leases end.
    pub fn is_survivor(&self) -> bool {
        self.has_ranks() && self.unreachable_time.is_none()
    }
}

impl<'a> View<'a> {
    pub fn new(inputs: Inputs<'a>, run: &'a Run) -> Self {
        let (mut replicas, mut spares, mut leaving, mut foreign) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for pod in &inputs.observed.pods {
            match run.place_of(pod) {
                _ if *pod.job_uid != inputs.job.uid => foreign.push(pod),
                Place::Replica(MemberId { replica, incarnation }) => {
                    let is_joining =
                        pod.spare.is_some_and(|number| run.gang.spares.joining.contains(&number));
                    replicas.push(Replica { pod, replica, incarnation, is_joining });
                }
                Place::Spare => spares.push(pod),
                Place::Leaving(why) => leaving.push((pod, why)),
            }
        }
        replicas.sort_by_key(|pod| pod.replica);
        Self { inputs, run, gang: &run.gang, replicas, spares, leaving, foreign, wake: Cell::new(None) }
    }

    /// Whether this time has come. If it has not, the job is decided on again when it does.
    pub fn has_come(&self, time: Seconds) -> bool {
        self.wake_at(Some(time));
        self.now >= time
    }

    pub fn wake_at(&self, time: Option<Seconds>) {
        let future = time.filter(|time| (self.now + 1..NEVER).contains(time));
        self.wake.set(self.wake.get().into_iter().chain(future).min());
    }

    /// Asks for a live view, unless this is one. A cache can be wrong about a pod's absence.
    pub fn confirm(&self) -> Result<(), Query> {
        if self.observed.live { Ok(()) } else { Err(Query::LiveView) }
    }

    /// Whether pods may be made for the job, as far as Kueue is concerned.
    pub fn has_quota(&self) -> bool {
        matches!(self.observed.admission, None | Some(Admission::Admitted))
    }

    pub fn is_backing_off(&self) -> bool {
        self.run.attempt.not_before().is_some_and(|time| !self.has_come(time))
    }

    /// Why the last request for an object was denied, if it was.
    pub fn denial(&self) -> Option<&'a str> {
        if let Some(Refusal::Denied(why)) = &self.inputs.outcomes.refusal { Some(why) } else { None }
    }

    /// When to ask again for an object that was refused. The longer a job has been held up, the less often it asks.
    pub fn retry_time(&self) -> Seconds {
        let last_failure = self.run.ledger.failures.last().and_then(|failure| seconds(&failure.time));
        let since = seconds(&self.job.status.progress.active_time).max(last_failure);
        self.now + self.jittered(((self.now - since.unwrap_or(self.job.creation_time)) / 2).clamp(4, 30))
    }

    /// From half of `delay` to all of it. It differs between jobs and attempts, but not between two passes.
    pub fn jittered(&self, delay: Seconds) -> Seconds {
        let seed = digest(&format!("{}/{}/{}", self.job.uid, self.run.number, self.run.attempt_number), 4);
        delay - i64::from_str_radix(&seed, 16).unwrap_or_default() % (delay / 2 + 1)
    }

    pub fn replica(&self, replica: u32) -> Option<Replica<'a>> {
        Some(self.replicas[self.replicas.binary_search_by_key(&replica, |pod| pod.replica).ok()?])
    }

    /// The pods of this attempt that are leaving it, each with the member that it was if it has been replaced.
    pub fn leaving_attempt(&self) -> impl Iterator<Item = (&'a Arc<Pod>, Option<MemberId>)> {
        self.leaving.iter().filter_map(|(pod, why)| match why {
            Leaving::Replaced(member) => Some((*pod, Some(*member))),
            Leaving::LeftOut => Some((*pod, None)),
            Leaving::EarlierAttempt | Leaving::LaterStatus => None,
        })
    }

    /// The pods of this attempt that may have had ranks.
    pub fn attempt_pods(&self) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.replicas.iter().map(|replica| replica.pod).chain(self.leaving_attempt().map(|(pod, _)| pod))
    }

    /// All the job's own pods but its spares.
    pub fn non_spares(&self) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.replicas.iter().map(|replica| replica.pod).chain(self.leaving.iter().map(|(pod, _)| *pod))
    }

    /// The replicas that have no pod.
    pub fn missing(&self) -> impl Iterator<Item = u32> {
        (0..self.gang.size).filter(|replica| self.replica(*replica).is_none())
    }

    /// Those of them whose pods are known to have been made.
    pub fn vanished(&self) -> Vec<u32> {
        let was_made = |replica: &u32| self.gang.replaced(*replica).is_none_or(|replaced| replaced.made);
        if self.run.attempt.stage() == Stage::Created {
            self.missing().filter(was_made).collect()
        } else {
            Vec::new()
        }
    }

    /// Those of them whose replacements have yet to be made.
    pub fn unmade(&self) -> Vec<u32> {
        let unmade = self.gang.replaced.iter().filter(|it| !it.made && self.replica(it.replica).is_none());
        unmade.map(|replaced| replaced.replica).collect()
    }

    /// The pods that have yet to be told their places.
    pub fn unassigned(&self) -> Vec<Replica<'a>> {
        let is_told =
            |pod: &Replica| (pod.resize_count, pod.member) == (self.gang.resize_count(), Some(pod.id()));
        self.replicas.iter().copied().filter(|pod| !is_told(pod)).collect()
    }

    pub fn ready(&self) -> u32 {
        self.replicas.iter().filter(|pod| pod.is_ready()).count() as u32
    }

    /// The longest grace period among the gang's pods.
    pub fn grace_seconds(&self) -> Option<u32> {
        self.replicas.iter().map(|pod| pod.grace_seconds).max()
    }

    /// For how long the ranks have run since their last start.
    pub fn uptime(&self) -> Option<Seconds> {
        Some(self.now.saturating_sub(self.run.attempt.running_since()?))
    }

    /// Whether no trainer of this job's name can be running.
    pub fn are_ranks_gone(&self) -> bool {
        let earlier = &self.run.earlier;
        let is_any_unconfirmed = self.leaving.iter().any(|(pod, _)| !pod.gone && pod.is_unconfirmed());
        let of_replaced = if is_any_unconfirmed { earlier.deleted_pod_deadline } else { None };
        let of_pods = self.non_spares().chain(self.foreign.iter().copied()).map(|pod| pod.ranks_gone_by());
        self.has_come(of_pods.chain(earlier.vanished_pod_deadline).chain(of_replaced).max().unwrap_or(0))
    }

    /// The pods that no job owns, and that this one must wait for. Nothing else will stop them.
    pub fn orphans(&self) -> Vec<&'a Arc<Pod>> {
        // After `kubectl delete --cascade=orphan`, a pod that succeeded is all that says the work is done.
        let is_first = (self.run.number, self.run.attempt_number) == (1, 1);
        let orphans = self.foreign.iter().copied().filter(|pod| pod.job_uid.is_empty() && !pod.is_deleted());
        orphans.filter(|pod| !pod.has_ended() || (is_first && pod.exited_zero())).collect()
    }

    /// Whether a pod of an earlier job of this name may still be training, as after a restore from a backup.
    pub fn awaits_foreign_pods(&self) -> bool {
        self.foreign.iter().any(|pod| !self.has_come(pod.ranks_gone_by()))
    }
}

pub fn freshest_report<'a>(pods: impl Iterator<Item = &'a Arc<Pod>>) -> Option<&'a Report> {
    pods.filter_map(|pod| pod.report.as_deref()).max_by_key(|report| report.freshness())
}
