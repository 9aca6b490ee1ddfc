//! Splits a line into the numbers that have a name before them, and the words that have no number after them.

use super::numbers::{self, continues, is_abbreviated, split_number};
use crate::protocol::is_loss;

/// As in `loss: tensor(0.57)`.
const CONSTRUCTORS: [&str; 5] = ["tensor", "array", "Array", "np.float32", "np.float64"];
/// A name begins after a logger's level.
const LEVELS: [&str; 7] = ["INFO", "DEBUG", "WARNING", "WARN", "ERROR", "CRITICAL", "info"];
/// What programs print in place of a number.
const NO_VALUES: [&str; 17] = [
    "null",
    "none",
    "nil",
    "na",
    "n/a",
    "<na>",
    "undefined",
    "overflow",
    "diverged",
    "infinite",
    ".nan",
    ".inf",
    "--",
    "---",
    "?",
    "∞",
    "-∞",
];

#[derive(Debug, PartialEq)]
pub enum Token<'a> {
    Words(Vec<&'a str>),
    Pair(Pair<'a>),
    /// A name whose value is no plain number.
    Unreadable {
        name: Vec<&'a str>,
        is_abbreviated: bool,
    },
    /// The line's format counts steps within an epoch, and epochs from this number.
    EpochsFrom(u64),
}

#[derive(Debug, PartialEq)]
pub struct Pair<'a> {
    /// At least one word.
    pub name: Vec<&'a str>,
    pub value: String,
    /// The 10 of `3/10` or `3 of 10`.
    pub out_of: Option<u64>,
    /// The 61.0 of `90.0 (61.0)`.
    pub mean: Option<String>,
}

pub fn tokens(line: &str) -> Vec<Token<'_>> {
    let (mut tokens, mut words, mut rest) = (Vec::new(), Vec::new(), line);
    // After a colon or a bracket, a number still belongs to the words before, but a word does not.
    let mut is_name_closed = false;
    while let Some(letter) = rest.chars().next() {
        if let Some((value, after)) = split_number(rest) {
            let before = line[..line.len() - rest.len()].trim_end();
            rest = add_number(&mut tokens, std::mem::take(&mut words), before, value, after);
        } else if letter.is_alphabetic() || letter == '_' {
            let end = rest.find(|letter: char| !(letter.is_alphanumeric() || "_-./@".contains(letter)));
            let word;
            (word, rest) = rest.split_at(end.unwrap_or(rest.len()));
            if LEVELS.contains(&word) {
                words.clear();
            } else if word == "is" && !is_name_closed && split_number(split_value(rest).0).is_some() {
                // `loss is nan` is `loss nan`.
            } else if rest.starts_with('(') && CONSTRUCTORS.contains(&word) {
                if skip_no_value(rest).is_some() && !words.is_empty() {
                    tokens.push(Token::Unreadable { name: words.clone(), is_abbreviated: false });
                }
            } else {
                if is_name_closed {
                    end_words(&mut words, &mut tokens);
                }
                // MMEngine's `Epoch(train) [3][ 50/170]`.
                if let Some((stage, after)) = split_stage(word, rest) {
                    tokens.push(Token::EpochsFrom(1));
                    words.push(stage);
                    rest = after;
                }
                words.push(word.trim_end_matches('.'));
                is_name_closed = word.ends_with('.');
                if !is_name_closed && let Some(after) = skip_no_value(rest) {
                    tokens
                        .push(Token::Unreadable { name: std::mem::take(&mut words), is_abbreviated: false });
                    rest = after;
                } else if is_assigned_text(rest) || (is_one_word(rest) && is_loss(word)) {
                    tokens.push(Token::Unreadable { name: words.clone(), is_abbreviated: false });
                }
            }
        } else {
            match letter {
                ' ' | '\t' | '#' => {}
                ':' | '=' | '\'' | '"' | '[' | '(' => is_name_closed = true,
                _ => end_words(&mut words, &mut tokens),
            }
            rest = &rest[letter.len_utf8()..];
        }
    }
    end_words(&mut words, &mut tokens);
    tokens
}

/// Adds the token that a number makes with the words before it, and returns the rest of the line.
fn add_number<'a>(
    tokens: &mut Vec<Token<'a>>,
    mut name: Vec<&'a str>,
    before: &str,
    value: &str,
    after: &'a str,
) -> &'a str {
    let (out_of, mut after) = split_total(after);
    let has_comma = match after.strip_prefix(',') {
        // A list of values, unless it is `Epoch [1, 2000]`.
        Some(rest) if before.ends_with('[') => {
            split_number(rest.trim_start()).is_some()
                && name.last().is_none_or(|it| !it.eq_ignore_ascii_case("epoch"))
        }
        // `0,5` may have a decimal comma.
        Some(rest) => rest.starts_with(|it: char| it.is_ascii_digit()) && !value.contains('.'),
        None => false,
    };
    let (Some(value), false) = (numbers::read(value), continues(after) || has_comma) else {
        if !name.is_empty() {
            tokens.push(Token::Unreadable { name, is_abbreviated: is_abbreviated(after) });
        }
        return after.trim_start_matches(|letter: char| letter.is_alphanumeric() || ":-./".contains(letter));
    };
    // A fraction with no name may count samples, so only the formats below are read as steps.
    if let (true, Some(_), Some(Token::Pair(last))) = (name.is_empty(), out_of, tokens.last_mut()) {
        let before_bracket = before.strip_suffix('[').map(str::trim_end);
        if before_bracket.is_some() && last.name.last() == Some(&"Train") {
            // timm's `Train: 2 [  50/170 ( 29%)]`.
            last.name = vec!["epoch"];
            tokens.push(Token::EpochsFrom(0));
            name.push("batch");
        } else if before_bracket.is_some_and(|before| before.ends_with(']')) || after.starts_with(" batches")
        {
            // `Epoch: [3][ 171/400]` and `200/ 2983 batches`.
            name.push("batch");
            after = after.trim_start_matches(" batches");
        }
    }
    if !name.is_empty() {
        let (mean, rest) = split_mean(after).unzip();
        tokens.push(Token::Pair(Pair { name, value, out_of, mean }));
        after = rest.unwrap_or(after);
    }
    after
}

fn split_stage<'a>(word: &str, after: &'a str) -> Option<(&'a str, &'a str)> {
    let inside = if ["Epoch", "Iter"].contains(&word) { after.strip_prefix('(')? } else { return None };
    let stage = ["train", "val", "test"].into_iter().find(|stage| inside.starts_with(stage))?;
    Some((stage, inside[stage.len()..].strip_prefix(')')?))
}

/// The text where a name's value should be, and what follows that.
fn split_value(after_name: &str) -> (&str, &str) {
    /// Keeps the work for a line linear.
    const FURTHEST: usize = 64;
    let near = &after_name[..after_name.floor_char_boundary(FURTHEST)];
    let value = near.trim_start_matches([' ', '\t', ':', '=', '\'', '"', '[', '(']);
    let end = value.find(|letter: char| letter.is_whitespace() || ",;|:='\"()]}".contains(letter));
    after_name[near.len() - value.len()..].split_at(end.unwrap_or(value.len()))
}

/// The rest of the line, if a name's value is a word such as `None`.
fn skip_no_value(after_name: &str) -> Option<&str> {
    let (value, rest) = split_value(after_name);
    // Fortran fills a field that is too narrow with stars.
    let is_none = NO_VALUES.iter().any(|word| value.eq_ignore_ascii_case(word))
        || value.starts_with("****")
        || value.strip_prefix('−').and_then(split_number).is_some();
    let is_name = || rest.starts_with([':', '=']) || split_number(rest.trim_start()).is_some();
    (is_none && !is_name()).then_some(rest)
}

/// Whether a name is given one word that is no number, or nothing, as in `loss=broken`. A sentence is no value.
fn is_assigned_text(after_name: &str) -> bool {
    if !after_name.strip_prefix(['\'', '"']).unwrap_or(after_name).starts_with([':', '=']) {
        return false;
    }
    let (value, rest) = split_value(after_name);
    let next = rest.trim_start();
    let is_alone = !next.starts_with(char::is_alphanumeric) || split_value(next).1.starts_with([':', '=']);
    split_number(value).is_none() && !CONSTRUCTORS.contains(&value) && is_alone
}

/// Whether a name is followed by one word that is no number, as in `loss broken`. `loss improved` is a sentence.
fn is_one_word(after_name: &str) -> bool {
    let (word, rest) = split_value(after_name);
    let is_sentence = ["ed", "ing", "s", ".", "!"].iter().any(|ending| word.ends_with(ending));
    let is_last = rest.trim_start().chars().next().is_none_or(|next| "|,;".contains(next));
    let is_next = after_name.trim_start_matches([' ', '\t']).starts_with(word);
    !word.is_empty() && word.is_ascii() && split_number(word).is_none() && is_next && is_last && !is_sentence
}

fn split_mean(after: &str) -> Option<(String, &str)> {
    let (unit, after) = after.strip_prefix('%').map_or(("", after), |after| ("%", after));
    let inside = after.trim_start().strip_prefix('(')?;
    let inside =
        ["average", "avg", "mean"].iter().find_map(|label| inside.strip_prefix(label)).unwrap_or(inside);
    let (mean, rest) = split_number(inside.trim_start_matches([' ', ':', '=']))?;
    numbers::read(mean).zip(rest.strip_prefix(unit).filter(|rest| rest.starts_with(')')))
}

fn end_words<'a>(words: &mut Vec<&'a str>, tokens: &mut Vec<Token<'a>>) {
    if !words.is_empty() {
        tokens.push(Token::Words(std::mem::take(words)));
    }
}

fn split_total(text: &str) -> (Option<u64>, &str) {
    let rest = text.trim_start().strip_prefix('/').or_else(|| text.strip_prefix(" of "));
    match rest.and_then(|rest| split_number(rest.trim_start())) {
        Some((total, rest)) => (numbers::read(total).and_then(|total| numbers::whole(&total)), rest),
        None => (None, text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(line: &str) -> String {
        let shown = tokens(line).into_iter().filter_map(|token| match token {
            Token::Pair(Pair { name, value, out_of, .. }) => {
                let total = out_of.map(|total| format!("/{total}")).unwrap_or_default();
                Some(format!("{}={value}{total}", name.join("_")))
            }
            _ => None,
        });
        Vec::from_iter(shown).join(" ")
    }

    #[test]
    fn a_number_belongs_to_the_words_before_it() {
        for (line, expected) in [
            ("step 40 | loss 3.21", "step=40 loss=3.21"),
            ("Epoch [3/10], Step [ 20/ 1,500], Loss: -.5e-3", "Epoch=3/10 Step=20/1500 Loss=-.5e-3"),
            ("{'loss': '2.632', \"train/acc@1\": 79.2}", "loss=2.632 train/acc@1=79.2"),
            ("iteration  100/  500 | lm loss: 6.1E+00 |", "iteration=100/500 lm_loss=6.1E+00"),
            ("2026-01-02 03:04:05,678 root INFO step 7 of 9", "step=7/9"),
            ("Test set: Average loss: 0.04, Accuracy: 98.6%", "Average_loss=0.04 Accuracy=98.6"),
            ("loss tensor(0.57, grad_fn=<Nll>) lr=np.float64(1e-05)", "loss=0.57 lr=1e-05"),
            (
                "loss nan grad -inf | number of nan iterations: 0",
                "loss=nan grad=-inf number_of_nan_iterations=0",
            ),
            ("time 30ms, tokens 1.2M, torch 2.1.0 at 10:30, information 1", "information=1"),
            ("iter 7: loss 2.9. Done", "iter=7 loss=2.9"),
        ] {
            assert_eq!(pairs(line), expected, "{line}");
        }
    }
}
