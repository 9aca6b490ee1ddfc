//! A leader follows another after a replacement or a resize. Before its first start it takes over its members'
//! report, and waits until no earlier rank can be running.

use super::{Arrival, Time};
use crate::protocol::{Counters, Report};

#[derive(Default)]
pub struct Takeover {
    has_survivor: bool,
    /// Whether some replica has an earlier pod that may still run ranks.
    must_wait: bool,
    /// When the leases of all earlier leaders have ended.
    pub ranks_gone_by: Time,
}

impl Takeover {
    /// Takes in what a member knows. The freshest report of a survivor becomes the leader's.
    pub fn learn(&mut self, arrival: &Arrival, report: &mut Report, now: Time) {
        let told = &arrival.report;
        let Counters { starts, excused, .. } = report.counters;
        if arrival.is_survivor && (!self.has_survivor || told.freshness() > report.freshness()) {
            *report = Report { pause: None, restart_wait: None, silent: Vec::new(), ..told.clone() };
        }
        report.counters.starts = starts.max(told.counters.starts);
        report.counters.excused = excused;
        self.has_survivor |= arrival.is_survivor;
        self.must_wait |= !arrival.earlier_pods_ended;
        self.ranks_gone_by = self.ranks_gone_by.max(now.saturating_add(arrival.old_leases));
    }

    /// Whether no rank of an earlier leader's can be running, given that every replica has a member.
    pub fn is_safe(&self, now: Time) -> bool {
        self.has_survivor && (!self.must_wait || now >= self.ranks_gone_by)
    }
}
