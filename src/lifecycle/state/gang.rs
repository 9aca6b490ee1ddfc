//! Which pod is which replica, through replacements, spares and resizes.
//!
//! A pod goes from spare to replica to leaving, and never back. So a replica's pod that has run was part of every
//! gang that has run since. It knows when their leases end, and no agent starts at a new size without such a pod.

use crate::api::{LastResize, ReplacedReplica, Spares};
use crate::lifecycle::Pod;
use crate::plan::Identity;
use crate::protocol::{MemberId, Report};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gang {
    pub size: u32,
    /// The least size that was allowed when the attempt began, if the job had `elastic`.
    pub min_size: Option<u32>,
    pub has_agent: bool,
    /// The replicas that have had more than one pod at this size, in ascending order.
    pub replaced: Vec<ReplacedReplica>,
    pub last_resize: Option<LastResize>,
    pub spares: Spares,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Replica(MemberId),
    Spare,
    Leaving(Leaving),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaving {
    EarlierAttempt,
    /// It was this member, and its replica has a later pod.
    Replaced(MemberId),
    /// A resize has left it out, or it is a spare that is not wanted.
    LeftOut,
    /// It was made for a later status than this one, so the job was probably read from a stale cache.
    LaterStatus,
}

/// A replica whose pod cannot go on.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    pub replica: u32,
    /// Whether the pod's node is lost or going, so that the next pod must stay off it.
    pub with_node: bool,
}

impl Gang {
    /// Whether no rank can start before all of several pods have been made.
    pub fn agents_meet(&self) -> bool {
        self.has_agent && self.size > 1
    }

    pub fn resize_count(&self) -> u32 {
        self.last_resize.as_ref().map_or(0, |resize| resize.number)
    }

    /// How many pods have been replaced at this size.
    pub fn replacement_count(&self) -> u32 {
        self.replaced.iter().fold(0, |sum, replica| replica.incarnation.saturating_add(sum))
    }

    /// Whether the report is of a start that had the present pods in their present places.
    pub fn has_started_in(&self, report: &Report) -> bool {
        let places = (self.resize_count(), self.replacement_count());
        report.started_at.is_some() && (report.resize_count, report.replacements) == places
    }

    /// `None` for a replica that still has its first pod.
    pub fn replaced(&self, replica: u32) -> Option<&ReplacedReplica> {
        self.replaced.iter().find(|replaced| replaced.replica == replica)
    }

    pub fn incarnation(&self, replica: u32) -> u32 {
        self.replaced(replica).map_or(0, |replaced| replaced.incarnation)
    }

    /// Whether the gang is waiting for this replica's replacement.
    pub fn awaits(&self, replica: u32) -> bool {
        self.replaced(replica).is_some_and(|replaced| !replaced.started)
    }

    /// The place of a pod of this gang's attempt.
    pub fn place_of(&self, pod: &Pod) -> Place {
        let is_waiting = pod.spare.is_some_and(|number| self.spares.waiting.contains(&number));
        if pod.resize_count > self.resize_count()
            || pod.spare.is_some_and(|number| number >= self.spares.next)
            || (is_waiting && pod.member.is_some())
        {
            return Place::Leaving(Leaving::LaterStatus);
        }
        match self.member_of(pod) {
            None if is_waiting => Place::Spare,
            None => Place::Leaving(Leaving::LeftOut),
            Some(member) => match member.incarnation.cmp(&self.incarnation(member.replica)) {
                std::cmp::Ordering::Less => Place::Leaving(Leaving::Replaced(member)),
                std::cmp::Ordering::Equal => Place::Replica(member),
                std::cmp::Ordering::Greater => Place::Leaving(Leaving::LaterStatus),
            },
        }
    }

    /// The member that a pod is, or was, at this size.
    fn member_of(&self, pod: &Pod) -> Option<MemberId> {
        if let Some(filled) = self.replaced.iter().find(|it| it.spare.is_some() && it.spare == pod.spare) {
            return Some(MemberId { replica: filled.replica, incarnation: filled.incarnation });
        }
        if pod.resize_count == self.resize_count() {
            return pod.member;
        }
        let replica = self.last_resize.as_ref()?.pods.iter().position(|name| name == pod.short_name())?;
        Some(MemberId { replica: replica as u32, incarnation: 0 })
    }

    /// The names of the pods of the first `size` replicas, and of the waiting spares.
    pub fn pod_names(&self, identity: &Identity, attempt: u32, size: u32) -> Vec<String> {
        let resized = self.last_resize.as_ref().map_or(&[][..], |resize| &resize.pods);
        let name = |replica| match (self.replaced(replica), resized.get(replica as usize)) {
            (Some(ReplacedReplica { spare: Some(number), .. }), _) => identity.spare(*number, attempt),
            (None, Some(name)) => format!("{}-{name}", identity.name),
            _ => identity.pod_after(
                self.resize_count(),
                MemberId { replica, incarnation: self.incarnation(replica) },
                attempt,
            ),
        };
        (0..size)
            .map(name)
            .chain(self.spares.waiting.iter().map(|number| identity.spare(*number, attempt)))
            .collect()
    }

    /// Gives a replica its next incarnation. From here on its pod is leaving.
    pub fn replace(&mut self, Loss { replica, with_node }: Loss) {
        let old = self.replaced(replica).copied().unwrap_or_default();
        let (incarnation, lost) = (old.incarnation.saturating_add(1), old.lost || with_node);
        self.replaced.retain(|replaced| replaced.replica != replica);
        self.replaced.push(ReplacedReplica {
            replica,
            incarnation,
            ended: old.ended,
            lost,
            ..Default::default()
        });
        self.replaced.sort_by_key(|replaced| replaced.replica);
    }

    pub fn use_spare(&mut self, replica: u32, spare: u32) {
        for replaced in self.replaced.iter_mut().filter(|replaced| replaced.replica == replica) {
            (replaced.spare, replaced.made) = (Some(spare), true);
        }
        self.take_spare(spare);
    }

    pub fn resize(&mut self, pods: &[String], spares: &[u32]) {
        let number = self.resize_count().saturating_add(1);
        self.last_resize = Some(LastResize { number, pods: pods.into(), started: false });
        self.size = pods.len() as u32;
        self.replaced.clear();
        spares.iter().for_each(|spare| self.take_spare(*spare));
    }

    fn take_spare(&mut self, spare: u32) {
        self.spares.waiting.retain(|number| *number != spare);
        self.spares.joining.push(spare);
    }

    /// Notes that the ranks have started with the present pods, and so that the pods before those run nothing.
    pub fn start(&mut self, is_reported: bool) {
        self.spares.joining.clear();
        for replaced in &mut self.replaced {
            // Without a report, a spare's start is only presumed.
            let ended =
                if is_reported || replaced.spare.is_none() { replaced.incarnation } else { replaced.ended };
            *replaced = ReplacedReplica { made: true, started: true, lost: false, ended, ..*replaced };
        }
        self.last_resize.iter_mut().for_each(|resize| resize.started |= is_reported);
    }
}
