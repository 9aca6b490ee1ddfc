//! Hyperparameters as words on a command line.

use serde_json::Value;

use super::spelling::word;
use super::{Findings, Hyperparameters, MAX_ARGUMENT_BYTES, MAX_DEPTH, REPEATED_KEY, hydra};
use crate::api::{HyperparameterFormat, ListForm, Style, TrainingJobSpec};
use crate::suggest::nearest;

/// How many unknown keys in each list get a "did you mean". Each hint compares a key with all others.
const MAX_HINTS: usize = 3;
/// Keys that name a file of settings. Parsers apply flags in order, so it would override those before it.
const FIRST: [&str; 3] = ["config", "config_file", "config-file"];
const USE_JSON: &str = "set hyperparameterFormat.lists to JSON";

/// The words that follow `args`.
pub fn arguments(all: &Hyperparameters, spec: &TrainingJobSpec, findings: &mut Findings) -> Vec<String> {
    let format = spec.hyperparameter_format.clone().unwrap_or_default();
    check_format(&format, all, findings);
    let style = format.style.unwrap_or(Style::Flags);
    let lists = format.lists.unwrap_or(if style == Style::Flags { ListForm::Words } else { ListForm::JSON });
    let mut words = Vec::new();
    let first = format.first.clone().unwrap_or_else(|| FIRST.map(String::from).into());
    let mut passed: Vec<_> =
        all.iter().filter(|(key, _)| style != Style::None && !format.omit.contains(key)).collect();
    passed.sort_by_cached_key(|(key, _)| first.iter().position(|early| early == *key).unwrap_or(usize::MAX));
    for (key, value) in passed {
        let field = match spec.derived_hyperparameters.iter().position(|derived| derived.name == *key) {
            Some(index) => format!("spec.derivedHyperparameters[{index}]"),
            None => format!("spec.hyperparameters.{key}"),
        };
        let spelt = match value {
            _ if key.starts_with('-') => Err("muster adds the dashes: remove them from the key".into()),
            _ if key.contains('=') => Err("a parser would cut the key at `=`: rename it".into()),
            Value::Bool(on) if format.switches.contains(key) => {
                Ok(Vec::from_iter(on.then(|| format!("--{key}"))))
            }
            _ if format.switches.contains(key) => Err("is a switch: set it to true or false".into()),
            _ if style == Style::Hydra => hydra::overrides(key, value),
            Value::Array(items) if items.iter().all(is_scalar) => {
                if items.is_empty() && lists != ListForm::JSON {
                    findings.warn(
                        &field,
                        format!("most parsers cannot be given an empty list this way: {USE_JSON}"),
                    );
                }
                list(key, items, style, lists)
            }
            _ => Ok(flag(key, word(value), style)),
        };
        match spelt {
            // Hydra reads one unbroken run of overrides, so its own flags must come before them all.
            Ok(spelt) if style == Style::Hydra && format.switches.contains(key) => {
                words.splice(..0, spelt);
            }
            Ok(spelt) => words.extend(spelt),
            Err(message) => findings.refuse(field, message),
        }
    }
    words
}

fn check_format(format: &HyperparameterFormat, all: &Hyperparameters, findings: &mut Findings) {
    if format.style == Some(Style::Hydra) && format.lists.is_some_and(|lists| lists != ListForm::JSON) {
        findings.refuse("spec.hyperparameterFormat.lists", "Hydra has its own syntax for lists: remove it");
    }
    if format.style == Some(Style::KeyValue) && format.lists == Some(ListForm::Words) {
        findings
            .refuse("spec.hyperparameterFormat.lists", "key=value is one word: use JSON, Comma or Repeat");
    }
    let first = format.first.as_deref().unwrap_or_default();
    for (list, keys) in [
        ("switches", &format.switches[..]),
        ("omit", &format.omit),
        ("first", first),
        ("floats", &format.floats),
    ] {
        let is_path =
            |key: &str| key.match_indices('.').take(MAX_DEPTH).any(|(dot, _)| all.contains_key(&key[..dot]));
        let is_known = |key: &str| all.contains_key(key) || (list == "floats" && is_path(key));
        let unknown = keys.iter().enumerate().filter(|(_, key)| !is_known(key));
        for (earlier, (index, key)) in unknown.enumerate() {
            let near = if earlier < MAX_HINTS { nearest(key, all.keys().map(String::as_str)) } else { None };
            let hint = near.map(|near| format!(": did you mean {near}?")).unwrap_or_default();
            let message = format!("no hyperparameter is called {key}{hint}");
            findings.warn(format!("spec.hyperparameterFormat.{list}[{index}]"), message);
        }
    }
}

fn is_scalar(value: &Value) -> bool {
    matches!(value, Value::Bool(_) | Value::Number(_) | Value::String(_))
}

fn flag(key: &str, value: String, style: Style) -> Vec<String> {
    if style == Style::KeyValue {
        vec![format!("{key}={value}")]
    } else if style == Style::Equals || value.starts_with('-') {
        // As a word of its own, a value that starts with a dash would pass for the next flag.
        vec![format!("--{key}={value}")]
    } else {
        vec![format!("--{key}"), value]
    }
}

fn list(key: &str, items: &[Value], style: Style, form: ListForm) -> Result<Vec<String>, String> {
    let any_text = |test: fn(&str) -> bool| items.iter().filter_map(Value::as_str).any(test);
    let words = items.iter().map(word);
    match form {
        ListForm::JSON => Ok(flag(key, super::json(&items), style)),
        ListForm::Repeat if key.len() * items.len() > MAX_ARGUMENT_BYTES => Err(REPEATED_KEY.into()),
        ListForm::Repeat => Ok(words.flat_map(|item| flag(key, item, style)).collect()),
        ListForm::Words if any_text(|item| item.starts_with('-')) => {
            Err(format!("an item that starts with a dash would pass for a flag: {USE_JSON} or Repeat"))
        }
        ListForm::Words => Ok(std::iter::once(format!("--{key}")).chain(words).collect()),
        ListForm::Comma if any_text(|item| item.contains(',')) => {
            Err(format!("an item with a comma would pass for two: {USE_JSON} or Repeat"))
        }
        ListForm::Comma => Ok(flag(key, words.collect::<Vec<_>>().join(","), style)),
    }
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    fn spec(hyperparameters: &str, format: &str) -> String {
        format!("hyperparameters: {{{hyperparameters}}}, hyperparameterFormat: {{{format}}}")
    }

    #[test]
    fn each_style_spells_each_kind_of_value() {
        let mixed = "lr: 3.0e-4, amp: true, opt: {momentum: 0.9}, Tag: '007', x: -a";
        for (hyperparameters, format, expected) in [
            (mixed, "", r#"--Tag 007 --amp True --lr 0.0003 --opt {"momentum":0.9} --x=-a"#),
            (mixed, "style: Equals", r#"--Tag=007 --amp=True --lr=0.0003 --opt={"momentum":0.9} --x=-a"#),
            (mixed, "style: hydra", "Tag='007' amp=true lr=0.0003 opt.momentum=0.9 x='-a'"),
            (mixed, "style: KeyValue", r#"Tag=007 amp=True lr=0.0003 opt={"momentum":0.9} x=-a"#),
            (mixed, "style: 'None'", ""),
            (
                "a: 32.0, b: 1.0e+21, c: 9007199254740993",
                "",
                "--a 32 --b 1000000000000000000000 --c 9007199254740993",
            ),
            ("l: [64, -1]", "", "--l 64 -1"),
            ("l: [64, 128]", "style: Equals", "--l=[64,128]"),
            ("l: [64, 128]", "lists: Comma", "--l 64,128"),
            ("l: [a, -b]", "lists: Repeat", "--l a --l=-b"),
            ("l: [[1], [2]]", "lists: Words", "--l [[1],[2]]"),
            ("+l: [{a: 1}, x], e: {}", "style: Hydra", "+l=[{a:1},'x'] e={}"),
            ("a: 1, multirun: true, z: 2", "style: Hydra, switches: [multirun]", "--multirun a=1 z=2"),
            ("batch: 64, config: base.yaml, z: 1", "", "--config base.yaml --batch 64 --z 1"),
            ("a: 1, config: c, z: 2, zz: 3", "first: [zz, z]", "--zz 3 --z 2 --a 1 --config c"),
            ("a: 1, config: c", "first: []", "--a 1 --config c"),
            ("a: true, b: false, c: 1", "switches: [a, b], omit: [c]", "--a"),
        ] {
            assert_eq!(
                started(&planned(&spec(hyperparameters, format)), 0, 0).words[2..].join(" "),
                expected
            );
        }
    }

    #[test]
    fn what_a_parser_would_misread_is_refused() {
        for (hyperparameters, format, words) in [
            ("a: [-x]", "", "JSON"),
            ("a: ['x,y']", "lists: Comma", "JSON"),
            ("a: 1", "switches: [a]", "true or false"),
            ("a: {'b c': 1}", "style: Hydra", "Hydra cannot"),
        ] {
            assert_refused(&spec(hyperparameters, format), "spec.hyperparameters.a", words);
        }
        assert_refused(&spec("--lr: 1", ""), "spec.hyperparameters.--lr", "dashes");
        assert_warned(
            &spec("decay: 1", "omit: [decey]"),
            "spec.hyperparameterFormat.omit[0]",
            "did you mean decay",
        );
    }
}
