//! What the user's patterns find in a line.
//!
//! A pattern is written for a healthy run. `loss ([\d.]+)` misses `loss nan`, and finds 1 in `loss 1e+30`, so a
//! trial that diverged would keep a good value. The pattern therefore says only where a value begins.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::numbers::{is_abbreviated, split_number};
use crate::protocol::{Pattern, compile_pattern};

/// Each pattern with the name of its value.
pub struct Patterns(Vec<(String, Regex)>);

impl Patterns {
    pub fn compile(given: &[Pattern]) -> Self {
        Self(
            given
                .iter()
                .filter_map(|given| Some((given.name.clone(), compile_pattern(&given.pattern).ok()?)))
                .collect(),
        )
    }

    /// Each pattern's name, with the text of its value.
    pub fn values(&self, line: &str) -> Vec<(String, String)> {
        let masked = if self.0.is_empty() { None } else { with_digits(line) };
        let value = |(name, pattern): &(String, Regex)| {
            let found = masked
                .as_ref()
                .and_then(|masked| pattern.captures(masked))
                .or_else(|| pattern.captures(line))?;
            let group = found.get(1)?;
            let text = line.get(group.start()..)?;
            let mut length = split_number(text).map_or(0, |(number, _)| number.len());
            if group.end() < found.get(0)?.end() {
                // The pattern knows what comes after its value.
                length = 0;
            } else if name == "step" && length > 0 && is_abbreviated(&text[length..]) {
                length += 1;
            }
            Some((name.clone(), text.get(..length.max(group.len()))?.to_owned()))
        };
        self.0.iter().filter_map(value).collect()
    }
}

/// The line with digits in place of each sign, exponent and word for no number, if it has any. Its length stays.
fn with_digits(line: &str) -> Option<String> {
    static ODD: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
        Regex::new(r"(?i-u)[-+]?\b(?:nan|inf|infinity|null|none|n/a)\b|\B[-+][0-9.]|[0-9.]e[-+]?[0-9]")
    });
    let digits = |odd: &Captures| match odd[0].len() {
        // An exponent.
        length if odd[0].starts_with(|first: char| first == '.' || first.is_ascii_digit()) => {
            format!("{:0<length$}", &odd[0][..1])
        }
        2 => "00".to_owned(),
        length => format!("{:0<length$}", "0."),
    };
    let odd = ODD.as_ref().ok().filter(|odd| odd.is_match(line))?;
    Some(odd.replace_all(line, digits).into_owned())
}
