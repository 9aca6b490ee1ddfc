//! How many pods a job may have now: what it wants, within what its queue has admitted.

use crate::lifecycle::{Query, View};
use crate::plan::Plan;
use crate::scheduling::kueue::Quota;

pub struct AllowedSizes {
    /// Those that fit, and are not known to have no plan, in ascending order. The largest does have one.
    sizes: Vec<u32>,
    /// With the spares, which come last.
    pub pods: u32,
}

impl AllowedSizes {
    pub fn new(view: &View, plan: &Plan) -> Result<Self, Query> {
        let admitted = view.observed.quota.and_then(Quota::pods).unwrap_or(u32::MAX);
        let fits = |size: &u32| *size <= admitted && view.observed.plans_at.get(size) != Some(&false);
        let sizes: Vec<_> = plan.elastic.sizes.iter().copied().filter(fits).collect();
        sizes.last().map_or(Ok(()), |largest| confirm_plan(view, plan, *largest))?;
        // A gang that its quota keeps from every allowed size goes on as it is.
        let largest = sizes.last().copied().or(view.job.size()).unwrap_or(0);
        let spares = if largest > 1 { plan.elastic.spares } else { 0 };
        Ok(Self { sizes, pods: largest.saturating_add(spares).min(admitted) })
    }

    pub fn allows(&self, size: u32) -> bool {
        self.sizes.contains(&size)
    }

    pub fn largest(&self) -> Option<u32> {
        self.sizes.last().copied()
    }

    /// The largest size that so many pods can fill.
    pub fn filled_by(&self, pods: usize) -> Option<u32> {
        self.sizes.iter().copied().rfind(|size| *size as usize <= pods)
    }
}

/// Asks whether the job plans at this size, unless that is known.
pub fn confirm_plan(view: &View, plan: &Plan, size: u32) -> Result<(), Query> {
    // Making any plan checks these three.
    let is_checked = [plan.elastic.least(), plan.replicas, plan.elastic.wanted()].contains(&size);
    if is_checked || view.observed.plans_at.contains_key(&size) { Ok(()) } else { Err(Query::PlansAt(size)) }
}
