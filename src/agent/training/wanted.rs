//! The metric that the user has named, which is read wherever it is printed.

use crate::protocol::normal_name;

/// Before a metric's name, these make it another number.
const QUALIFIERS: [&str; 10] =
    ["best", "max", "min", "target", "initial", "previous", "std", "per", "train", "training"];

/// `Final Score 0.3` gives `Score` too, unless the program prints `Score` itself.
pub struct Wanted {
    name: String,
    normal: String,
    /// The name itself once that has been printed, and until then the first that ended in it.
    printed_as: Option<String>,
}

impl Wanted {
    pub fn new(name: String) -> Self {
        Self { normal: normal_name(&name), name, printed_as: None }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the value after a printed name may be this metric's.
    pub fn may_be(&self, printed: &str) -> bool {
        if let Some(known) = &self.printed_as {
            return printed == known || printed == self.name;
        }
        normal_name(printed).strip_suffix(&self.normal).is_some_and(|before| {
            (before.is_empty() || before.ends_with('_'))
                && !before.split('_').any(|it| QUALIFIERS.contains(&it))
        })
    }

    /// Adds the metric under its own name, if it is there under another.
    pub fn complete(&mut self, metrics: &mut Vec<(String, Option<String>)>) {
        let names = metrics.iter().filter(|(name, value)| value.is_some() && self.may_be(name));
        if let Some((name, _)) = names.min_by_key(|(name, _)| *name != self.name) {
            self.printed_as = Some(name.clone());
        }
        let other = self.printed_as.as_ref().filter(|printed| **printed != self.name);
        if let Some((_, value)) = metrics.iter().rfind(|(name, _)| Some(name) == other) {
            metrics.push((self.name.clone(), value.clone()));
        }
    }
}
