//! Which of an elastic job's sizes plan. It may have 1,000, so one is tried only when the job is about to take it.

use std::collections::{BTreeMap, BTreeSet};

use crate::plan::Plan;

/// The sizes that have been tried, each with whether it plans.
#[derive(Default)]
pub struct TriedSizes {
    /// The revision of the job, and its run.
    of: (u64, u32),
    plans: BTreeMap<u32, bool>,
}

impl TriedSizes {
    /// Forgets what was learnt of another revision or run.
    pub fn catch_up(&mut self, revision: u64, run: u32) {
        if self.of != (revision, run) {
            *self = Self { of: (revision, run), plans: BTreeMap::new() };
        }
    }

    /// The size to try next, until the largest one up to `most` that plans is known.
    pub fn next(&self, plan: &Plan, most: u32) -> Option<u32> {
        let mut sizes = plan.elastic.sizes.iter().copied();
        let size = sizes.rfind(|size| *size <= most && self.plans.get(size) != Some(&false))?;
        // Making any plan checks these three.
        let is_checked = [plan.elastic.least(), plan.replicas, plan.elastic.wanted()].contains(&size);
        (!is_checked && !self.plans.contains_key(&size)).then_some(size)
    }

    pub fn record(&mut self, size: u32, plans: bool) {
        self.plans.insert(size, plans);
    }

    pub fn invalid(&self) -> BTreeSet<u32> {
        self.plans.iter().filter(|(_, plans)| !**plans).map(|(size, _)| *size).collect()
    }
}
