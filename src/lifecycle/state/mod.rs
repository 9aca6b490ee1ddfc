//! What the operator remembers of a run. [`transition`] has the attempt's states, and every change to them.

pub mod gang;
pub mod ledger;
pub mod nodes;
pub mod reason;
mod stored;
pub mod transition;

use self::gang::{Gang, Leaving, Place};
use self::ledger::Ledger;
use self::transition::Attempt;
use super::{Outcomes, Pod, Seconds};
use crate::api::{Held, HeldKind, Stopping};
use crate::plan::Plan;
use crate::protocol::Replacements;
use crate::scheduling::kueue;

#[derive(Clone, Debug)]
pub struct Run {
    pub number: u32,
    pub attempt_number: u32,
    pub attempt: Attempt,
    /// The attempt's pods or, while it is `Absent`, those of the attempt before.
    pub gang: Gang,
    pub ledger: Ledger,
    pub earlier: EarlierTrainers,
    /// Objects to give back when the job ends or is suspended. One is listed from before it is made.
    pub held: Vec<Held>,
    /// Whether the job's Secret has been made. The operator may not read it.
    pub has_secret: bool,
    /// The last value of the restart annotation that was acted on.
    pub restart_request: Option<String>,
    /// Whether the job must give its quota back and queue again before its next attempt.
    pub must_requeue: bool,
    /// Whether it gets no pods until the restart annotation changes.
    pub is_suspended_by_rule: bool,
}

/// The trainers that may still run though no pod shows it. They hold the next gang back, since two gangs
/// would write to one checkpoint folder.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EarlierTrainers {
    /// The attempt that ended last, until all its trainers are accounted for.
    pub stopping: Option<Stopping>,
    /// Until when the trainer of a pod that has vanished may still be running.
    pub vanished_pod_deadline: Option<Seconds>,
    /// Until when a replaced or deleted pod may still be running, if no kubelet says that it has ended.
    pub deleted_pod_deadline: Option<Seconds>,
}

impl Run {
    pub fn with_outcomes(mut self, outcomes: &Outcomes) -> Self {
        self.held.retain(|held| !outcomes.released.contains(held));
        self.has_secret |= outcomes.secret.is_some();
        self
    }

    /// What one of the job's pods is to it. The status alone says so, and the pod's own metadata follows.
    pub fn place_of(&self, pod: &Pod) -> Place {
        let (of_pod, current) = ((pod.run, pod.attempt), (self.number, self.attempt_number));
        if of_pod < current {
            return Place::Leaving(Leaving::EarlierAttempt);
        }
        if of_pod > current || !self.attempt.has_begun() {
            return Place::Leaving(Leaving::LaterStatus);
        }
        match self.gang.place_of(pod) {
            Place::Spare if !self.attempt.is_active() => Place::Leaving(Leaving::LeftOut),
            place => place,
        }
    }

    /// A gang runs on Kueue's quota even if its spec no longer plans, or its label no longer names a queue.
    pub fn workload(&self, plan: Option<&Plan>) -> Option<Held> {
        let held = self.held.iter().rfind(|held| held.kind == HeldKind::Workload && self.attempt.is_active());
        plan.and_then(kueue::held).or(held.cloned())
    }

    /// What a pod that is made now must know of the attempt's replacements.
    pub fn replacements(&self) -> Replacements {
        let replaced = self.gang.replaced.iter();
        let unconfirmed = replaced.clone().filter(|replica| replica.ended < replica.incarnation);
        Replacements {
            resize_count: self.gang.resize_count(),
            incarnations: replaced.map(|replica| (replica.replica, replica.incarnation)).collect(),
            unconfirmed: unconfirmed.map(|replica| replica.replica).collect(),
            paid: self.ledger.spent.counters.restarts.saturating_sub(self.ledger.agents_counters().restarts),
        }
    }
}
