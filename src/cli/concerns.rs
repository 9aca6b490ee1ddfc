//! Warns of a job's concerns while a command follows it.

use super::output::{self, WARNING};
use crate::api::Concern;

/// The types of the concerns that it saw last.
#[derive(Default)]
pub struct Warner(Vec<String>);

impl Warner {
    /// Prints those that are new. `label` begins each line.
    pub fn warn(&mut self, label: &str, concerns: &[Concern]) {
        for Concern { kind, message, .. } in concerns.iter().filter(|concern| !self.0.contains(&concern.kind))
        {
            output::print_transient("");
            output::print_message(WARNING, label, format_args!("{kind}: {message}"));
        }
        self.0 = concerns.iter().map(|concern| concern.kind.clone()).collect();
    }
}
