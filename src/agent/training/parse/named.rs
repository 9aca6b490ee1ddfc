//! Values that come with their names: from the user's patterns, the metrics file and the progress endpoint.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::{count_epochs, numbers};
use crate::agent::training::{Count, Reading};
use crate::protocol::{Source, number};

/// Makes readings of named values, of which a step and its total may come at different times.
#[derive(Default)]
pub struct Named {
    total: Option<u64>,
}

impl Named {
    pub fn read(&mut self, source: Source, values: impl IntoIterator<Item = (String, String)>) -> Reading {
        let (mut reading, mut step) = (Reading { source, ..Reading::default() }, None);
        for (name, text) in values {
            let value = numbers::read(&text);
            match &*name {
                // A record that belongs to no step, as a final evaluation's may.
                "step" | "total_steps" if text == "null" => {}
                "step" => step = Some(value.as_deref().and_then(numbers::whole)),
                "total_steps" => self.total = value.as_deref().and_then(numbers::count).map(|it| it as u64),
                "epoch" => reading.epoch = value.as_deref().and_then(numbers::count),
                _ => reading.metrics.push((name.replace(' ', "_"), value)),
            }
        }
        let steps = step.map(|step| Count { source, step, total: self.total });
        reading.count = steps.or_else(|| count_epochs(reading.epoch?, None));
        reading
    }

    /// Reads a line of the metrics file. An object that is whole but malformed withdraws the metrics that it names.
    pub fn read_json(&mut self, line: &str) -> Option<Reading> {
        let line = line.trim_start_matches('\u{feff}').trim();
        if let Ok(object) = serde_json::from_str::<BTreeMap<String, Value>>(&with_quoted_values(line)) {
            let values = object.into_iter().map(|(name, value)| (name, text(&value)));
            return Some(self.read(Source::File, values));
        }
        let inside = line.strip_prefix("{\"")?.strip_suffix('}')?;
        let names = inside.split('"').step_by(2).map(|name| (name.replace(' ', "_"), None));
        Some(Reading { source: Source::File, metrics: names.collect(), ..Reading::default() })
    }
}

/// Makes a string of each bare value. JSON has no `NaN`, `inf` or `1.e+10`, and its parser refuses `1e999`.
fn with_quoted_values(json: &str) -> String {
    static TOKEN: LazyLock<Result<Regex, regex::Error>> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|[^ \t\r\n"{}\[\]:,]+"#));
    let quote = |token: &Captures| match &token[0] {
        string if string.starts_with(['"', '\'']) => string.to_owned(),
        bare => Value::from(bare).to_string(),
    };
    TOKEN.as_ref().map_or_else(|_| json.into(), |token| token.replace_all(json, quote).into())
}

/// A list or an object gives no text.
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// Reads what Transformers posts to Kubeflow's progress endpoint.
#[derive(Default)]
pub struct Posts {
    named: Named,
    /// Each post repeats every value that has ever been logged.
    values: BTreeMap<String, String>,
}

impl Posts {
    pub fn total(&self) -> Option<u64> {
        self.named.total
    }

    /// A post is `{"trainerStatus": {"progressPercentage": 33, "metrics": [{"name": "loss", "value": "0.5"}]}}`.
    /// With `has_bar`, a bar counts the steps too, and shows the last.
    pub fn read(&mut self, body: &[u8], has_bar: bool) -> Option<Reading> {
        let post: Value = serde_json::from_str(&with_quoted_values(str::from_utf8(body).ok()?)).ok()?;
        let status = post.get("trainerStatus")?;
        let metrics = status["metrics"].as_array().into_iter().flatten();
        let values = metrics.map(|metric| Some((metric["name"].as_str()?.into(), text(&metric["value"]))));
        let before = std::mem::replace(&mut self.values, values.collect::<Option<_>>()?);
        let mut fresh = self.values.clone();
        fresh.retain(|name, value| before.get(name) != Some(value) || name == "current_step");
        for (given, meant) in [("current_step", "step"), ("current_epoch", "epoch")] {
            if let Some(value) = fresh.remove(given) {
                fresh.insert(meant.into(), value);
            }
        }
        if status["progressPercentage"] == "100" && !fresh.contains_key("step") {
            // A training of under 5 s has posted only its total. Early stopping would have needed an evaluation.
            let has_evaluated = self.values.keys().any(|name| name.starts_with("eval_"));
            let is_total = !(before.contains_key("current_step") || has_bar || has_evaluated);
            let step = if is_total { self.named.total } else { last_step(&before, &self.values) };
            fresh.extend(step.map(|step| ("step".into(), step.to_string())));
        }
        let mut reading = self.named.read(Source::Endpoint, fresh);
        reading.count.take_if(|count| count.source == Source::Epochs);
        Some(reading)
    }
}

/// The last post says 100% and gives no step, also when the training has stopped early. Its epoch tells which.
fn last_step(before: &BTreeMap<String, String>, last: &BTreeMap<String, String>) -> Option<u64> {
    /// `current_epoch` has two decimals.
    const ROUNDING: f64 = 0.005;
    let [step, total, epoch] =
        ["current_step", "total_steps", "current_epoch"].map(|name| number(before.get(name)?));
    let scaled = step? * number(last.get("epoch")?)?;
    let (least, most) = (scaled / (epoch? + ROUNDING), scaled / (epoch? - ROUNDING).max(0.0));
    if (least..=most).contains(&total?) {
        total.map(|total| total as u64)
    } else {
        (least.ceil() == most.floor()).then_some(most as u64)
    }
}
