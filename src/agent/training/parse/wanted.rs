//! The metric that the user has named, which is read wherever it is printed.

use crate::protocol::{has_diverged, normal_name};

/// Before a metric's name, these make it another number.
const QUALIFIERS: [&str; 11] =
    ["best", "baseline", "max", "min", "target", "initial", "previous", "std", "per", "train", "training"];

/// `Final Score 0.3` gives `Score` too, unless the program prints `Score` itself.
pub struct Wanted {
    pub name: String,
    normal: String,
    /// The name itself once that has been printed, and until then the first that ended in it.
    printed_as: Option<String>,
}

impl Wanted {
    pub fn new(name: String) -> Self {
        Self { normal: normal_name(&name), name, printed_as: None }
    }

    /// Whether a line has had the name with no word before it.
    pub fn is_printed_bare(&self) -> bool {
        self.printed_as.as_ref() == Some(&self.name)
    }

    /// Whether the value after a printed name may be this metric's.
    pub fn may_be(&self, printed: &str) -> bool {
        normal_name(printed).strip_suffix(&self.normal).is_some_and(|before| {
            (before.is_empty() || before.ends_with('_'))
                && !before.split('_').any(|it| QUALIFIERS.contains(&it))
        })
    }

    /// Adds the metric under its own name, if it is there under another.
    pub fn complete(&mut self, metrics: &mut Vec<(String, Option<String>)>) {
        let is_exact = |name: &str| name == self.name;
        let names = metrics.iter().filter(|(name, value)| value.is_some() && self.may_be(name));
        if let Some((name, _)) = names.min_by_key(|(name, _)| !is_exact(name))
            && (self.printed_as.is_none() || is_exact(name))
        {
            self.printed_as = Some(name.clone());
        }
        // Whatever it has printed so far, a program's word that the metric is final or has diverged counts.
        let counts = |(name, value): &&(String, Option<String>)| {
            Some(name) == self.printed_as.as_ref()
                || normal_name(name).strip_prefix("final_") == Some(&self.normal)
                || (value.as_deref().is_some_and(has_diverged) && self.may_be(name))
        };
        if let Some((_, value)) = metrics.iter().rfind(counts).filter(|(name, _)| !is_exact(name)) {
            metrics.push((self.name.clone(), value.clone()));
        }
    }

    /// The row `| ep_rew_mean | 500 |` of a table as a plain pair, if it is this metric's.
    pub fn row(&self, line: &str) -> Option<String> {
        const RULES: [char; 2] = ['|', '│'];
        let (name, value) = line.trim().strip_prefix(RULES)?.strip_suffix(RULES)?.split_once(RULES)?;
        (self.may_be(name.trim()) && !value.contains(RULES)).then(|| format!("{}: {value}", name.trim()))
    }
}
