//! Tells a loss from what the earlier stages of a pipeline print in its place. Only the last stage has a loss.

use crate::protocol::{is_loss, loss_rank, number};

/// How likely a value is to be a real one, the least likely first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Evidence {
    Placeholder,
    Constant,
    Changing,
}

/// What one writer has printed as one loss. Under torchrun, all of a pod's ranks are one writer.
#[derive(Default)]
pub struct History {
    first_step: Option<u64>,
    first_real: Option<String>,
    has_changed: bool,
    /// Whether it has printed a placeholder before any real value, or at its first step.
    began_with_placeholder: bool,
    /// Whether it has printed a real value at its first step.
    began_with_real: bool,
}

impl History {
    /// `step` is the one that was printed with the value.
    pub fn judge(&mut self, name: &str, value: &str, step: Option<u64>) -> Evidence {
        self.first_step = self.first_step.or(step);
        let is_first_step = step.is_some() && step == self.first_step;
        if is_placeholder(name, value) {
            self.began_with_placeholder |= self.first_real.is_none() || is_first_step;
            // A real loss can start at 0 and come back to it, but then no other value shares its first step.
            let is_real = self.first_real.is_some() && !self.began_with_real && number(value) == Some(0.0);
            if self.began_with_placeholder && !is_real {
                return Evidence::Placeholder;
            }
        }
        self.began_with_real |= is_first_step;
        self.has_changed |= self.first_real.get_or_insert_with(|| value.into()) != value;
        if self.has_changed { Evidence::Changing } else { Evidence::Constant }
    }
}

/// Whether a value is one that frameworks print where they have no loss.
pub fn is_placeholder(name: &str, value: &str) -> bool {
    let value = number(value);
    (value == Some(-1.0) && is_loss(name)) || (value == Some(0.0) && loss_rank(name).is_some())
}
