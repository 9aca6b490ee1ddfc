//! Whether the loss has left the finite numbers.

use crate::agent::coordination::Loss;
use crate::protocol::{Sample, has_diverged, normal_name, number};

const IN_A_ROW: u64 = 3;

#[derive(Default)]
pub struct Divergence {
    pub loss: Loss,
    /// The bad values so far, less the finite ones since. The run has recovered when there have been as many of each.
    excess: u64,
    /// A bar shows one step's loss each time that it is drawn.
    counted_step: Option<u64>,
}

impl Divergence {
    /// Counts the sample's loss. `printed_step` is the one that came with it.
    pub fn count(&mut self, sample: &Sample, printed_step: Option<u64>) {
        let Some((_, value)) = sample.loss() else { return };
        let is_bad = has_diverged(value) || (number(value) == Some(0.0) && has_bad_gradient(sample));
        let is_redrawn = printed_step.is_some() && printed_step == self.counted_step;
        if is_redrawn && is_bad != (self.loss == Loss::Finite) {
            return;
        }
        self.counted_step = printed_step;
        self.excess = if is_bad { self.excess + 1 } else { self.excess.saturating_sub(1) };
        self.loss = match (self.loss, is_bad) {
            (Loss::Finite, true) => Loss::NotFinite(sample.step),
            (Loss::NotFinite(since), true) if self.excess >= IN_A_ROW => Loss::Diverged(since),
            (Loss::NotFinite(_), true) => self.loss,
            (Loss::Diverged(_), _) if self.excess > 0 => self.loss,
            _ => {
                self.excess = 0;
                Loss::Finite
            }
        };
    }
}

/// Transformers logs a loss that is not finite as 0, and only its gradient shows the truth.
fn has_bad_gradient(sample: &Sample) -> bool {
    sample.metrics.iter().any(|(name, value)| normal_name(name).ends_with("grad_norm") && has_diverged(value))
}
