//! Which fields of a manifest come from flags.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::Manifest;
use super::tree::child;

impl Manifest {
    /// Makes a change that a flag asks for, and remembers the fields that it has touched.
    pub fn change_by_flag<T>(&mut self, change: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.json.clone();
        let result = change(self);
        add_changed(&before, &self.json, "", &mut self.flagged);
        result
    }

    pub(super) fn is_flagged(&self, field: &str) -> bool {
        self.flagged.iter().any(|flagged| {
            let rest = in_job(field).strip_prefix(in_job(flagged));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        })
    }
}

/// Later flags may make a job a sweep's, or a sweep its job.
fn in_job(field: &str) -> &str {
    field.strip_prefix("spec.job.").unwrap_or(field)
}

fn add_changed(before: &Value, after: &Value, field: &str, changed: &mut Vec<String>) {
    match (before, after) {
        _ if before == after => {}
        (Value::Object(old), Value::Object(new)) => {
            for key in BTreeSet::from_iter(old.keys().chain(new.keys())) {
                add_changed(&before[key], &after[key], &child(field, key), changed);
            }
        }
        // Such as `env`, whose other items are still the files'.
        (Value::Array(old), Value::Array(new)) if new.iter().any(Value::is_object) => {
            let old = HashSet::<_>::from_iter(old);
            let fresh = new.iter().enumerate().filter(|(_, item)| !old.contains(item));
            changed.extend(fresh.map(|(index, _)| format!("{field}[{index}]")));
        }
        _ => changed.push(field.into()),
    }
}
