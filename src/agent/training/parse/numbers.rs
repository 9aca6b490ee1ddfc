//! Numbers as programs write them.

use crate::protocol::{Sample, number};

/// A text that is one number and nothing else, in a form that fits a [`Sample`].
pub fn read(text: &str) -> Option<String> {
    let (written, "" | ".") = split_number(text.trim())? else { return None };
    let plain = written.replace([',', '_'], "");
    let value: f64 = plain.parse().ok()?;
    Some(if plain.len() <= Sample::MAX_VALUE { plain } else { format!("{value:e}") })
}

/// The value of a step or an epoch.
pub fn count(value: &str) -> Option<f64> {
    number(value).filter(|value| (0.0..=Sample::MAX_STEP as f64).contains(value))
}

/// The value of a step or a total.
pub fn whole(value: &str) -> Option<u64> {
    count(value).filter(|value| value.fract() == 0.0).map(|value| value as u64)
}

/// The number with which a text begins, and the rest.
pub fn split_number(text: &str) -> Option<(&str, &str)> {
    let digits = |at: usize| text.bytes().skip(at).take_while(u8::is_ascii_digit).count();
    let is_at = |at: usize, signs: &[u8]| text.as_bytes().get(at).is_some_and(|byte| signs.contains(byte));
    let exponent = |at: usize| {
        let first = at + 1 + usize::from(is_at(at + 1, b"+-"));
        (is_at(at, b"eE") && digits(first) > 0).then(|| first + digits(first))
    };
    let start = usize::from(is_at(0, b"+-"));
    let letters = text.bytes().skip(start).take_while(u8::is_ascii_alphabetic).count();
    if letters > 0 {
        let (value, rest) = text.split_at(start + letters);
        let is_special = ["nan", "inf", "infinity"].iter().any(|it| value[start..].eq_ignore_ascii_case(it));
        // `number of nan iterations` is a name.
        let is_in_name = continues(rest) || rest.starts_with('_') || rest.starts_with(" iterations");
        return (is_special && !is_in_name).then_some((value, rest));
    }
    let mut end = start + digits(start);
    if (1..=3).contains(&(end - start)) && !is_at(start, b"0") {
        while is_at(end, b",_") && digits(end + 1) == 3 {
            end += 4;
        }
    }
    // NumPy writes `1.e+10`.
    if is_at(end, b".") && (digits(end + 1) > 0 || (end > start && exponent(end + 1).is_some())) {
        end += 1 + digits(end + 1);
    }
    (end > start).then(|| text.split_at(exponent(end).unwrap_or(end)))
}

/// Whether what follows a number makes it part of something else: a date, a time, a version or a product.
pub fn continues(after: &str) -> bool {
    let mut letters = after.chars();
    match letters.next() {
        // Windows' C library writes `1.#INF`.
        Some('.') if after.starts_with(".#") => true,
        Some(':' | '-' | '.' | '/' | '+' | '_' | '\'') => {
            letters.next().is_some_and(|it| it.is_ascii_digit())
        }
        Some('^' | '×') => true,
        Some('*') => after.trim_start_matches('*').starts_with(|next: char| next.is_ascii_digit()),
        first => first.is_some_and(char::is_alphabetic),
    }
}

/// Whether what follows a number says that it is rounded, as in `1K` and `1.2M`.
pub fn is_abbreviated(after: &str) -> bool {
    after
        .strip_prefix(['k', 'K', 'M', 'B', 'G', 'T'])
        .is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
}
