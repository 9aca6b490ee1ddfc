//! Cuts a file into its documents as kubectl does: JSON objects one after another, or YAML between `---` lines.

use std::collections::BTreeSet;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::diagnostic::Diagnostic;
use super::tree::{Budget, Content, Node, Unreadable};
use super::yaml::{self, Syntax};

const MAX_DOCUMENTS: usize = 10_000;

pub struct Document {
    file: String,
    pub(super) root: Node,
}

impl Document {
    /// The document itself, or the items of a List.
    pub(super) fn each(file: &str, root: Node) -> Vec<Self> {
        match root.get("items").map(|items| &*items.content) {
            Some(Content::List(items)) if root.text("kind").is_some_and(|kind| kind.ends_with("List")) => {
                items.iter().flat_map(|item| Self::each(file, item.clone())).collect()
            }
            _ => vec![Self { file: file.into(), root }],
        }
    }

    pub fn json(&self) -> Value {
        self.root.json()
    }

    pub fn json_as_in_python(&self) -> Value {
        self.root.json_as_in_python()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.root.text(key)
    }

    /// Whether it is part of a job, and no Kubernetes object by itself.
    pub(super) fn is_part(&self) -> bool {
        self.root.get("kind").is_none() && self.root.get("spec").or(self.root.get("metadata")).is_some()
    }

    /// `file:line`.
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.root.line)
    }

    /// A message at the line of a field.
    pub fn diagnostic(&self, field: &str, message: String, is_error: bool) -> Diagnostic {
        Diagnostic { file: self.file.clone(), line: Some(self.root.line_of(field)), is_error, message }
    }

    /// Where kubectl reads something other than what was likely meant, but for fields that are `refused` anyway.
    pub(super) fn warnings(&self, floats: &[&str], refused: &BTreeSet<String>) -> Vec<Diagnostic> {
        let mut found = Vec::new();
        self.root.add_warnings("", floats, &mut found);
        found.retain(|warning| !refused.contains(&warning.field));
        found.iter().map(|warning| self.diagnostic(&warning.field, warning.to_string(), false)).collect()
    }
}

pub fn read(text: &str) -> Vec<Result<Node, Unreadable>> {
    if !text.trim_start().starts_with('{') {
        return read_yaml(text);
    }
    read_json(text).unwrap_or_else(|error| match read_yaml(text) {
        // YAML may start with a brace too.
        documents if documents.first().is_some_and(Result::is_ok) => documents,
        _ => vec![Err(Unreadable::new(error.line(), format!("is not valid JSON: {error}")))],
    })
}

/// serde_json finds where each object ends. The YAML reader then reads it, keeping its lines and repeated keys.
fn read_json(text: &str) -> serde_json::Result<Vec<Result<Node, Unreadable>>> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let (mut documents, mut budget, mut start, mut lines_before) = (Vec::new(), Budget::default(), 0, 0);
    while !budget.is_spent() && stream.next().transpose()?.is_some() {
        let json = &text[start..stream.byte_offset()];
        documents.push(yaml::read(&as_yaml(json), lines_before, Syntax::Json, &mut budget));
        start += json.len();
        lines_before += json.matches('\n').count();
    }
    Ok(documents)
}

/// JSON is YAML, apart from tabs that indent and some characters that YAML wants escaped.
fn as_yaml(json: &str) -> String {
    json.chars().fold(String::new(), |mut yaml, letter| {
        match letter {
            '\t' | '\r' => yaml.push(' '),
            '\u{7f}'..='\u{9f}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                yaml += &format!("\\u{:04x}", u32::from(letter))
            }
            _ => yaml.push(letter),
        }
        yaml
    })
}

/// Each document is read alone, as kubectl cuts a file at every `---` before it parses.
fn read_yaml(text: &str) -> Vec<Result<Node, Unreadable>> {
    let mut budget = Budget::default();
    let mut documents = Vec::new();
    let (mut start, mut end, mut lines_before) = (0, 0, 0);
    for (index, line) in text.split_inclusive('\n').chain(["---"]).enumerate() {
        if let Some(rest) = line.strip_prefix("---").map(str::trim) {
            if !text[start..end].trim().is_empty() {
                documents.push(yaml::read(&text[start..end], lines_before, Syntax::Yaml, &mut budget));
            }
            if !rest.is_empty() && !rest.starts_with('#') {
                documents.push(Err(Unreadable::new(index + 1, "kubectl allows only a comment after `---`")));
            }
            start = end + line.len();
            lines_before = index + 1;
        }
        end += line.len();
        if documents.len() > MAX_DOCUMENTS {
            let message = format!("the file has over {MAX_DOCUMENTS} documents: split it");
            return vec![Err(Unreadable::new(index + 1, message))];
        } else if budget.is_spent() {
            break;
        }
    }
    documents
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::read;

    #[test]
    fn a_json_stream_keeps_its_lines_escapes_and_repeated_keys() {
        let text = "\t{}{\n\t\"a\"\n:1,\r\n\t\"a\":\"\\ud83d\\ude00\\/\", \"1\": null, \"<<\": -0}";
        let root = read(text).remove(1).unwrap();
        assert_eq!(root.json(), json!({"a": "😀/", "<<": 0}));
        let mut warnings = Vec::new();
        root.add_warnings("", &[], &mut warnings);
        assert!(matches!(&warnings[..], [only] if only.message.contains("also set on line")), "{warnings:?}");
        assert_eq!(root.line_of("a"), 4);
        assert!(read(r#"{"a": 1e400}"#).remove(0).unwrap_err().message.contains("out of range"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]

        #[test]
        fn any_text_in_json_reads_back(text in "([\\x00-\\xa0\u{2028}\u{feff}\u{ffff}]|.){0,40}", times in 1..60usize) {
            let value = json!({text.repeat(times): [text]});
            prop_assert_eq!(read(&format!("{value:#}")).remove(0).unwrap().json(), value);
        }
    }
}
