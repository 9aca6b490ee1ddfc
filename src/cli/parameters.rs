//! A job's hyperparameters as `key=value`, and those that tell it from other jobs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use serde_json::{Map, Value};

use crate::cli::output::cut;
use crate::client::Hyperparameters;
use crate::protocol::shortened;

const MAX_VALUE: usize = 24;
const MAX_LINE: usize = 72;

/// Such as `layers=2 lr=0.1`, with nothing cut.
pub fn in_full(values: &Map<String, Value>) -> String {
    Vec::from_iter(values.iter().map(|(key, value)| format!("{key}={}", spelt(value)))).join(" ")
}

/// For each job, a line of the parameters that are not the same in all. Those with the most values come first.
pub fn differences(jobs: &[&Hyperparameters]) -> Vec<String> {
    let mut values = BTreeMap::<&String, (HashSet<&Value>, usize)>::new();
    for (key, value) in jobs.iter().copied().flatten() {
        let (distinct, holders) = values.entry(key).or_default();
        distinct.insert(value);
        *holders += 1;
    }
    values.retain(|_, (distinct, holders)| distinct.len() > 1 || *holders < jobs.len());
    let line = |job: &&Hyperparameters| {
        let mut own = Vec::from_iter(
            job.iter().filter_map(|(key, value)| Some((values.get(key)?.0.len(), key, value))),
        );
        own.sort_by_key(|(distinct, ..)| Reverse(*distinct));
        let pairs = own.iter().map(|(_, key, value)| format!("{key}={}", tail(&spelt(value))));
        cut(&Vec::from_iter(pairs).join(" "), MAX_LINE)
    };
    jobs.iter().map(line).collect()
}

/// Long values are mostly paths, which differ at their ends.
fn tail(text: &str) -> String {
    let reversed = |text: &str| String::from_iter(text.chars().rev());
    reversed(&cut(&reversed(text), MAX_VALUE))
}

fn spelt(value: &Value) -> String {
    match (value, value.as_f64()) {
        (Value::String(text), _) => text.clone(),
        (_, Some(number)) if value.is_f64() && number.fract() != 0.0 => shortened(number),
        _ => value.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::client::fixtures::view;

    #[test]
    fn only_what_differs_is_shown_wherever_it_was_written() {
        let jobs = [
            "args: [--lr, 3e-4x, --amp, --shift, '-1', --seed=1], hyperparameters: {opt: {name: sgd, beta: 0.9}}",
            "args: [lr=0.1, --shift, '-2', --seed, '1'], hyperparameters: {opt: {name: sgd, beta: 0.123456}}",
            "command: [sh, -c, 'A=1 x y=2'], hyperparameters: {seed: '1', opt: {name: sgd}, lr: 1.0e-5}",
        ]
        .map(|spec| view(spec, json!({}), []).hyperparameters);
        let expected =
            ["lr=3e-4x opt.beta=0.9 shift=-1 amp=true", "lr=0.1 opt.beta=0.1235 shift=-2", "lr=1e-5"];
        assert_eq!(differences(&jobs.each_ref()), expected);
        assert_eq!(differences(&[&jobs[0]]), [""]);
    }
}
