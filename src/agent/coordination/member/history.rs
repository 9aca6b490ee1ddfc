//! What a member knows of the gang's earlier starts. It tells a new leader, and takes it along to its next place.

use super::{Member, Pause, REPLACEMENT_PATIENCE};
use crate::agent::coordination::{Arrival, Past, Peer, Time, failure_of};
use crate::protocol::{Cause, Orders, Report};

#[derive(Default)]
pub struct History {
    /// The last start that it prepared for.
    pub prepared: Option<u32>,
    /// See [`Past::is_survivor`].
    pub is_survivor: bool,
    /// Whether the earlier pods of its replica are known to run nothing.
    pub earlier_pods_ended: bool,
}

impl Member {
    /// The member of a pod that has been given this place since it was made.
    pub fn reassigned(replica: u32, orders: &Orders, past: Past, now: Time) -> Self {
        let mut member = Self::new(replica, orders);
        let Past { report, prepared, is_survivor, old_leases } = past;
        // The ranks of the gang that it comes from may run until their leases end.
        let earlier_pods_ended = report.is_none() && (is_survivor || member.history.earlier_pods_ended);
        member.history = History { prepared, is_survivor, earlier_pods_ended };
        member.lease.ranks_gone_by = now + old_leases;
        if let Some(Report { counters, recovered, paid, .. }) = report {
            let paid = paid.max(orders.replacements.paid);
            member.for_operator = Report { counters, recovered, paid, ..member.for_operator };
        }
        // A gang that has never run has its start timeout instead.
        let is_original_that_never_ran = is_survivor && prepared.is_none();
        if !is_original_that_never_ran {
            let give_up_at = Some(now + REPLACEMENT_PATIENCE + orders.policy.grace());
            member.pause =
                Some(Pause { failure: failure_of(member.own, Cause::Reassigned, now), give_up_at });
        }
        member
    }

    pub(super) fn arrival(&self, peer: Peer, now: Time) -> Arrival {
        let History { prepared, is_survivor, earlier_pods_ended } = self.history;
        let mut report = self.report();
        // The others may have begun a start that this member only prepared for.
        let starts = prepared.map_or(0, |restarts| restarts.saturating_add(1));
        report.counters.starts = report.counters.starts.max(starts);
        let old_leases = self.lease.ranks_gone_by.saturating_sub(now);
        Arrival { peer, report, is_survivor, old_leases, earlier_pods_ended }
    }

    pub(super) fn past(&self, now: Time) -> Past {
        // An original pod took part in every start so far.
        let is_original = self.orders.replacements.resize_count == 0 && self.own.incarnation == 0;
        Past {
            report: Some(self.report()),
            prepared: self.history.prepared,
            is_survivor: self.history.is_survivor || is_original,
            old_leases: self.lease.ranks_gone_by.saturating_sub(now),
        }
    }
}
