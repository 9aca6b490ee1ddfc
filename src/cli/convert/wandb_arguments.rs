//! The words that W&B's agent would pass to a program. It writes each value as Python's `str` does.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::part::Part;
use crate::api::Style;
use crate::protocol::escape;
use crate::python_repr::python_str;

/// How the parameters reach the program.
#[derive(Clone, Copy, PartialEq)]
pub struct Form {
    pub style: Style,
    /// What goes before each key.
    pub prefix: &'static str,
    /// Whether a boolean is a bare flag.
    pub has_switches: bool,
}

impl Form {
    fn of(word: &str) -> Option<Self> {
        let (style, prefix, has_switches) = match word {
            "${args}" => (Style::Equals, "", false),
            "${args_no_boolean_flags}" => (Style::Equals, "", true),
            "${args_no_equals}" => (Style::Flags, "", false),
            "${args_no_hyphens}" => (Style::KeyValue, "", false),
            "${args_append_hydra}" => (Style::KeyValue, "+", false),
            "${args_override_hydra}" => (Style::KeyValue, "++", false),
            _ => return None,
        };
        Some(Self { style, prefix, has_switches })
    }
}

/// The command, and the form of the arguments that follow it, if there are any.
pub fn command(source: &mut Part) -> Result<(Vec<String>, Option<Form>)> {
    let program = source.take("program");
    let mut words = Vec::from_iter(source.list("command").into_iter().map(|word| python_str(&word.rest())));
    if words.is_empty() {
        words = ["${interpreter}", "${program}", "${args}"].map(String::from).into();
    }
    let (mut command, mut form) = (Vec::new(), None);
    for (index, word) in words.iter().enumerate() {
        if let Some(found) = Form::of(word) {
            ensure!(
                form.replace(found).is_none(),
                "command: muster passes the parameters once: remove {word}"
            );
            continue;
        }
        let sets_variables =
            || words.get(index + 1).is_some_and(|next| next.contains('=') || next.starts_with('-'));
        command.push(match word.as_str() {
            "${env}" if sets_variables() => "env".into(),
            "${env}" => continue,
            "${args_json}" => "$(MUSTER_HYPERPARAMETERS)".into(),
            "${interpreter}" => "python".into(),
            "${program}" => escape(program.as_str().context("program is missing: name the script")?),
            _ if word.starts_with("${") || word.contains("${envvar:") => {
                bail!("command: muster has nothing like {word}: write it out")
            }
            _ => escape(word),
        });
        if form.is_some() {
            source.note("command", "the hyperparameters now come last");
        }
    }
    if form.is_none() && !words.iter().any(|word| word == "${args_json}") {
        source.note(
            "command",
            "passes no arguments, and wandb.config is not filled: read $MUSTER_HYPERPARAMETERS",
        );
    } else {
        source.note("program", "must read its arguments, since muster does not fill wandb.config");
    }
    Ok((command, form))
}

/// One key's values, with text in place of each that muster would write otherwise.
pub fn as_passed(values: &[Value]) -> Vec<Value> {
    // muster gives a point to all of a key's whole numbers or to none.
    let are_numbers_kept = !mixes_numbers(values) && !values.iter().any(is_huge_float);
    let keep =
        |value: &Value| value.is_string() || value.is_boolean() || (value.is_number() && are_numbers_kept);
    values.iter().map(|value| if keep(value) { value.clone() } else { json!(python_str(value)) }).collect()
}

/// Whether muster would write it with no point, even under `floats`.
pub fn is_huge_float(value: &Value) -> bool {
    value.is_f64()
        && value.as_f64().is_some_and(|float| float.abs() >= (1_u64 << f64::MANTISSA_DIGITS) as f64)
}

/// Whether some are floats, and others are not.
pub fn mixes_numbers(values: &[Value]) -> bool {
    values.iter().any(Value::is_f64) && !values.iter().all(Value::is_f64)
}
