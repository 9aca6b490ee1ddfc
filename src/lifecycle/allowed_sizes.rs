//! How many pods a job may have now: what it wants, within what its queue has admitted.

use super::Inputs;
use crate::plan::Plan;
use crate::scheduling::kueue::Quota;

pub struct AllowedSizes {
    /// The allowed sizes that fit, in ascending order.
    sizes: Vec<u32>,
    /// With the spares, which come last.
    pub pods: u32,
}

impl AllowedSizes {
    pub fn new(Inputs { job, observed, .. }: Inputs, plan: &Plan) -> Self {
        let admitted = observed.quota.and_then(Quota::pods).unwrap_or(u32::MAX);
        let fits = |size: &u32| *size <= admitted && !observed.invalid_sizes.contains(size);
        let sizes: Vec<_> = plan.elastic.sizes.iter().copied().filter(fits).collect();
        // A gang that its quota keeps from every allowed size goes on as it is.
        let largest = sizes.last().copied().or(job.size()).unwrap_or(0);
        let spares = if largest > 1 { plan.elastic.spares } else { 0 };
        Self { sizes, pods: largest.saturating_add(spares).min(admitted) }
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
