//! What a member says of its state: to the operator, to a new leader, and to the agent of its next place.

use super::{Fate, History, Link, Member, Verdict};
use crate::agent::coordination::{Arrival, Past, Peer, Time};
use crate::protocol::{Cause, Failure, Report};

impl Member {
    pub fn report(&self) -> Report {
        let mut report = self.for_operator.clone();
        report.pause = self.pause.as_ref().map(|pause| pause.failure.clone());
        report.cannot_reach_leader = self.link == Link::Unreachable;
        if self.own != self.leader {
            // The lease also expires under a healthy leader, when another member is silent.
            let is_silent = self.lease.has_lapsed() && self.link != Link::Connected;
            report.silent = Vec::from_iter(is_silent.then_some(self.leader));
        }
        match &self.fate {
            Fate::Exits(Verdict::Failed { failure, alone }) => {
                Report { alone: *alone, ..report.failed(failure.clone()) }
            }
            _ => report,
        }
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

impl Verdict {
    pub(super) fn exit_code(&self) -> u8 {
        match self {
            Self::Succeeded => 0,
            Self::Failed { failure, .. } if failure.cause == Cause::Stopped => Failure::TERMINATED as u8,
            Self::Failed { failure, .. } => u8::try_from(failure.exit_code.unwrap_or(1)).unwrap_or(1).max(1),
        }
    }
}
