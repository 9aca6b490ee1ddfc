//! Which pod stands for which replica of the current attempt, and which pods are leaving.

use std::cmp::Ordering;
use std::sync::Arc;

use super::{Inputs, Pod, Role, Seconds, seconds};
use crate::api::{Seat, Stage, TrainingJobStatus};

#[derive(Default)]
pub struct Roster<'a> {
    /// The current attempt's pods, by replica.
    pub gang: Vec<&'a Arc<Pod>>,
    /// How many pods the gang has when it is whole.
    pub replicas: u32,
    /// The current attempt's pods that wait for a place.
    pub spares: Vec<&'a Arc<Pod>>,
    /// The job's pods of other attempts, and those that have been replaced or unseated.
    pub leaving: Vec<&'a Arc<Pod>>,
    /// Those of them that are of the current attempt.
    pub replaced: Vec<&'a Arc<Pod>>,
    /// Pods that an earlier job of this name made.
    pub foreign: Vec<&'a Arc<Pod>>,
    /// A pod of a later attempt or incarnation means that the cached job is stale.
    pub has_later_pods: bool,
    seats: Vec<Seat>,
    straggler_time: Option<Seconds>,
    fence_time: Option<Seconds>,
}

impl<'a> Roster<'a> {
    pub fn new(inputs: Inputs<'a>, status: &TrainingJobStatus) -> Self {
        let mut roster = Self {
            replicas: status.progress.replicas,
            straggler_time: seconds(&status.progress.straggler_time),
            fence_time: seconds(&status.progress.fence_time),
            ..Self::default()
        };
        // Between two attempts, the seats are still those of the one before.
        if status.progress.stage != Stage::Waiting {
            roster.seats.clone_from(&status.progress.seats);
        }
        for pod in &inputs.observed.pods {
            if *pod.job_uid != inputs.job.uid {
                roster.foreign.push(pod);
                continue;
            }
            let attempt = (pod.run, pod.attempt).cmp(&(status.run, status.attempt));
            let order = attempt.then_with(|| match is_later(pod, status) {
                true => Ordering::Greater,
                false => pod.incarnation.cmp(&roster.incarnation(pod.replica)),
            });
            match (order, pod.role) {
                (Ordering::Equal, Role::Replica | Role::Unassigned) => roster.gang.push(pod),
                (Ordering::Equal, Role::Spare) if !status.is_finished() => roster.spares.push(pod),
                _ => {
                    roster.has_later_pods |= order.is_gt();
                    roster.leaving.push(pod);
                    roster.replaced.extend((attempt.is_eq() && pod.role != Role::Spare).then_some(pod));
                }
            }
        }
        roster.gang.sort_by_key(|pod| pod.replica);
        roster
    }

    /// The gang's pod for this replica.
    pub fn pod(&self, replica: u32) -> Option<&'a Arc<Pod>> {
        Some(self.gang[self.gang.binary_search_by_key(&replica, |pod| pod.replica).ok()?])
    }

    /// The replicas that have no pod.
    pub fn missing(&self) -> impl Iterator<Item = u32> {
        (0..self.replicas).filter(|replica| self.pod(*replica).is_none())
    }

    /// The replicas whose pods were made and are no more.
    pub fn vanished(&self) -> impl Iterator<Item = u32> {
        self.missing().filter(|replica| self.seat(*replica).is_none_or(|seat| seat.made))
    }

    pub fn has_vanished_pods(&self) -> bool {
        self.vanished().next().is_some()
    }

    /// The replicas whose replacements have yet to be made.
    pub fn unmade(&self) -> impl Iterator<Item = u32> {
        self.seats
            .iter()
            .filter(|seat| !seat.made && self.pod(seat.replica).is_none())
            .map(|seat| seat.replica)
    }

    /// The pods that have yet to be told their places.
    pub fn unassigned(&self) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.gang.iter().copied().filter(|pod| pod.role == Role::Unassigned)
    }

    /// `None` for a replica that still has its first pod.
    pub fn seat(&self, replica: u32) -> Option<Seat> {
        self.seats.iter().find(|seat| seat.replica == replica).copied()
    }

    pub fn incarnation(&self, replica: u32) -> u32 {
        self.seat(replica).map_or(0, |seat| seat.incarnation)
    }

    /// Whether the gang is waiting for this replica's replacement.
    pub fn is_awaited(&self, replica: u32) -> bool {
        self.seat(replica).is_some_and(|seat| !seat.started)
    }

    /// Whether this replaced pod is known to have ended. If it was made twice, the end of one is not enough.
    pub fn was_seen_to_end(&self, replica: u32, incarnation: u32) -> bool {
        let pods =
            self.replaced.iter().filter(|pod| (pod.replica, pod.incarnation) == (replica, incarnation));
        let mut pods = pods.peekable();
        pods.peek().is_some() && pods.all(|pod| pod.has_ended() && !pod.is_unconfirmed())
    }

    /// How many replaced pods have vanished before any kubelet saw them end.
    pub fn unaccounted(&self) -> usize {
        let of_seat = |seat: &Seat| {
            let unconfirmed = seat.ended..seat.incarnation;
            let seen = self
                .replaced
                .iter()
                .filter(|pod| pod.replica == seat.replica && unconfirmed.contains(&pod.incarnation));
            unconfirmed.len().saturating_sub(seen.count())
        };
        self.seats.iter().map(of_seat).sum()
    }

    pub fn ready(&self) -> u32 {
        self.gang.iter().filter(|pod| pod.is_ready()).count() as u32
    }

    /// The longest grace period among the gang's pods.
    pub fn grace_seconds(&self) -> Option<u32> {
        self.gang.iter().map(|pod| pod.grace_seconds).max()
    }

    /// From when no trainer of this job's name can be running.
    pub fn ranks_gone_by(&self) -> Seconds {
        let pods = self.gang.iter().chain(&self.leaving).chain(&self.foreign);
        let fence_time =
            self.fence_time.filter(|_| self.leaving.iter().any(|pod| !pod.gone && pod.is_unconfirmed()));
        pods.map(|pod| pod.ranks_gone_by()).chain(self.straggler_time).chain(fence_time).max().unwrap_or(0)
    }

    pub fn are_ranks_gone(&self, now: Seconds) -> bool {
        now >= self.ranks_gone_by()
    }
}

/// How many times the attempt has been resized.
pub fn resizes(status: &TrainingJobStatus) -> u32 {
    status.progress.seating.as_ref().map_or(0, |seating| seating.number)
}

/// Whether a pod of the attempt comes from a later status than this.
pub fn is_later(pod: &Pod, status: &TrainingJobStatus) -> bool {
    let next_spare = status.progress.spares.as_ref().map_or(0, |spares| spares.next);
    pod.seating > resizes(status)
        || pod.spare.is_some_and(|number| number >= next_spare)
        || (pod.role == Role::Replica && is_waiting_spare(pod, status))
}

pub fn is_waiting_spare(pod: &Pod, status: &TrainingJobStatus) -> bool {
    let spares = status.progress.spares.as_ref();
    spares.zip(pod.spare).is_some_and(|(spares, number)| spares.waiting.contains(&number))
}

/// Whether a pod is of the current attempt or, while that has no pods yet, of the one before.
pub fn is_of_last_gang(pod: &Pod, status: &TrainingJobStatus) -> bool {
    let attempt = status.attempt.saturating_sub((status.progress.stage == Stage::Waiting).into());
    (pod.run, pod.attempt) == (status.run, attempt)
}
