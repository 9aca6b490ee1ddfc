//! A document that remembers its lines and its spellings.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;

use super::scalar;
use crate::plan::Problem;

const MAX_DEPTH: usize = 100;
const MAX_VALUES: usize = 1_000_000;
const MAX_TEXT: usize = 32 << 20;
/// Aliases could otherwise turn one warning into a million.
const MAX_WARNINGS: usize = 1000;

/// Clones share their content, so an alias costs no memory until the node becomes JSON.
#[derive(Clone, Debug)]
pub struct Node {
    pub line: usize,
    pub content: Rc<Content>,
}

#[derive(Debug)]
pub enum Content {
    /// A value, and how the file spelt it. The spelling of a string is not kept.
    Scalar(Value, String),
    List(Vec<Node>),
    Map(BTreeMap<String, Entry>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// The line of the key.
    pub line: usize,
    pub value: Node,
    /// How the key may not be what its writer meant.
    pub warning: Option<String>,
    /// The key as written, if it is a letter that kubectl takes for a boolean.
    pub letter: Option<char>,
}

/// Why a document cannot be read.
#[derive(Debug)]
pub struct Unreadable {
    pub line: usize,
    pub message: String,
}

impl Unreadable {
    pub fn new(line: usize, message: impl Into<String>) -> Self {
        Self { line, message: message.into() }
    }
}

/// The size of a file so far, counting an alias as all that it stands for.
#[derive(Default)]
pub struct Budget {
    values: usize,
    text: usize,
}

impl Budget {
    /// Counts one value.
    pub fn spend(&mut self, line: usize, depth: usize, text: usize) -> Result<(), Unreadable> {
        self.values += 1;
        self.text += text;
        if depth > MAX_DEPTH {
            Err(Unreadable::new(line, format!("is nested deeper than {MAX_DEPTH} levels: flatten it")))
        } else if self.is_spent() {
            let limit = format!("{MAX_VALUES} values or {} MiB", MAX_TEXT >> 20);
            let message = format!("with its aliases written out, the file passes {limit}: split it");
            Err(Unreadable::new(line, message))
        } else {
            Ok(())
        }
    }

    /// Counts all that an alias stands for.
    pub fn spend_again(&mut self, line: usize, depth: usize, node: &Node) -> Result<(), Unreadable> {
        match &*node.content {
            Content::Scalar(value, _) => self.spend(line, depth, value.as_str().map_or(0, str::len)),
            Content::List(items) => {
                self.spend(line, depth, 0)?;
                items.iter().try_for_each(|item| self.spend_again(line, depth + 1, item))
            }
            Content::Map(entries) => {
                self.spend(line, depth, entries.keys().map(String::len).sum())?;
                entries.values().try_for_each(|entry| self.spend_again(line, depth + 1, &entry.value))
            }
        }
    }

    pub fn is_spent(&self) -> bool {
        self.values > MAX_VALUES || self.text > MAX_TEXT
    }
}

impl Node {
    pub fn new(line: usize, content: Content) -> Self {
        Self { line, content: Rc::new(content) }
    }

    pub fn is_null(&self) -> bool {
        matches!(*self.content, Content::Scalar(Value::Null, _))
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Content::Map(entries) = &*self.content else { return None };
        entries.get(key).map(|entry| &entry.value)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        let Content::Scalar(value, _) = &*self.get(key)?.content else { return None };
        value.as_str()
    }

    /// The JSON that a cluster would hold, which has no null under any key.
    pub fn json(&self) -> Value {
        match &*self.content {
            Content::Scalar(value, _) => value.clone(),
            Content::List(items) => items.iter().map(Self::json).collect(),
            Content::Map(entries) => {
                let present = entries.iter().filter(|(_, entry)| !entry.value.is_null());
                present.map(|(key, entry)| (key.clone(), entry.value.json())).collect()
            }
        }
    }

    /// The JSON of a file that Python reads, in which a null stays, 1.0 is not 1, and `n` is a letter.
    pub fn json_as_in_python(&self) -> Value {
        match &*self.content {
            Content::Scalar(value, spelling) => scalar::in_python(spelling, value),
            Content::List(items) => items.iter().map(Self::json_as_in_python).collect(),
            Content::Map(entries) => {
                let name =
                    |key: &String, entry: &Entry| entry.letter.map_or_else(|| key.clone(), String::from);
                entries
                    .iter()
                    .map(|(key, entry)| (name(key, entry), entry.value.json_as_in_python()))
                    .collect()
            }
        }
    }

    /// The line of a field such as `spec.env[2].name`, or else of its nearest ancestor.
    pub fn line_of(&self, field: &str) -> usize {
        self.nearest(field).0
    }

    /// The same line, and the end of the path that the document lacks.
    pub fn nearest<'a>(&self, field: &'a str) -> (usize, &'a str) {
        let (mut node, mut line, mut rest) = (self, self.line, field);
        while let Some(step) = node.step(rest) {
            (node, line, rest) = step;
        }
        (line, rest)
    }

    fn step<'a>(&self, path: &'a str) -> Option<(&Self, usize, &'a str)> {
        match &*self.content {
            Content::Scalar(..) => None,
            Content::List(items) => {
                let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
                items.get(index.parse::<usize>().ok()?).map(|item| (item, item.line, rest))
            }
            // A key may hold dots, so the longest that fits is taken.
            Content::Map(entries) => {
                let path = path.strip_prefix('.').unwrap_or(path);
                let ends = path.rmatch_indices(['.', '[']).map(|(at, _)| at);
                std::iter::once(path.len()).chain(ends).find_map(|end| {
                    entries.get(&path[..end]).map(|entry| (&entry.value, entry.line, &path[end..]))
                })
            }
        }
    }

    /// Adds the places where kubectl reads something other than what the writer is likely to have meant.
    /// `floats` are the hyperparameters that keep their point.
    pub fn add_warnings(&self, field: &str, floats: &[&str], found: &mut Vec<Problem>) {
        match &*self.content {
            _ if found.len() >= MAX_WARNINGS => {}
            Content::Scalar(value, spelling) => {
                // A typed field refuses a value of the wrong type, and a file's mode is meant to be octal.
                let key = hyperparameter_path(field);
                let octal = scalar::has_leading_zero(spelling) && !field.to_lowercase().ends_with("mode");
                let keeps_point = || {
                    scalar::is_whole_float(spelling, value) && floats.iter().any(|float| is_under(key, float))
                };
                if (key.is_some() || octal)
                    && !keeps_point()
                    && let Some(message) = scalar::warning(spelling, value)
                {
                    found.push(Problem { field: field.into(), message });
                }
            }
            Content::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    item.add_warnings(&format!("{field}[{index}]"), floats, found);
                }
            }
            Content::Map(entries) => {
                for (key, entry) in entries {
                    let field = child(field, key);
                    found.extend(
                        entry.warning.clone().map(|message| Problem { field: field.clone(), message }),
                    );
                    entry.value.add_warnings(&field, floats, found);
                }
            }
        }
    }
}

/// The path from the hyperparameter's key on, if the field holds a value for one.
fn hyperparameter_path(field: &str) -> Option<&str> {
    let swept = field.strip_prefix("spec.parameters.").filter(|path| path.contains(".values["));
    swept.or(field.strip_prefix("spec.job.").unwrap_or(field).strip_prefix("spec.hyperparameters."))
}

/// Whether a path is that of this hyperparameter, or within it.
fn is_under(path: Option<&str>, key: &str) -> bool {
    let rest = path.and_then(|path| path.strip_prefix(key));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

/// The path of a field in an object. A key too long to read is cut, and is then found by its parent.
pub fn child(parent: &str, key: &str) -> String {
    let key = &key[..key.floor_char_boundary(320)];
    if parent.is_empty() { key.into() } else { format!("{parent}.{key}") }
}
