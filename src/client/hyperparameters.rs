//! A job's hyperparameters, wherever in its spec they were written.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::api::TrainingJobSpec;

/// By dotted key.
pub type Hyperparameters = BTreeMap<String, Value>;

/// Those in `hyperparameters`, and those that the command spells as `--lr 0.1`, `--lr=0.1` or `lr=0.1`.
pub fn of(spec: &TrainingJobSpec) -> Hyperparameters {
    let mut all = Hyperparameters::new();
    let mut words = spec.command.iter().chain(&spec.args).peekable();
    while let Some(word) = words.next() {
        let is_value = |next: &&String| !next.starts_with('-') || next.parse::<f64>().is_ok();
        let (key, value) = match (word.split_once('='), word.starts_with("--")) {
            (Some((key, value)), _) => (key, value),
            (None, true) => (word.as_str(), words.next_if(is_value).map_or("true", String::as_str)),
            (None, false) => continue,
        };
        let key = key.trim_start_matches(['-', '+']);
        // A word with spaces and no dashes is a script for a shell.
        if !key.is_empty() && (word.starts_with('-') || !word.contains(char::is_whitespace)) {
            all.insert(key.into(), value.into());
        }
    }
    spec.hyperparameters.iter().for_each(|(key, value)| flatten(key.clone(), value, &mut all));
    all
}

fn flatten(key: String, value: &Value, all: &mut Hyperparameters) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(inner, value)| flatten(format!("{key}.{inner}"), value, all))
        }
        _ => drop(all.insert(key, value.clone())),
    }
}
