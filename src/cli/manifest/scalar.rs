//! What kubectl makes of an unquoted word: YAML 1.1 as Go reads it, then a trip through JSON.

use serde_json::Value;

/// The value of a plain scalar, or why kubectl refuses it.
pub fn resolve(word: &str) -> Result<Value, String> {
    Ok(match word {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ if [".inf", ".Inf", ".INF"].contains(&unsigned(word))
            || [".nan", ".NaN", ".NAN"].contains(&word) =>
        {
            return Err(format!("{word} is not a number that JSON has: write it as text, such as \"inf\""));
        }
        _ => {
            integer(word).map(Value::from).or_else(|| float(word).map(number)).unwrap_or_else(|| word.into())
        }
    })
}

fn unsigned(word: &str) -> &str {
    word.strip_prefix(['+', '-']).unwrap_or(word)
}

/// The word without its underscores, if it starts as a number does.
fn digits(word: &str) -> Option<String> {
    let numeric = word.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first));
    (numeric && !word.starts_with("._")).then(|| word.replace('_', ""))
}

fn integer(word: &str) -> Option<i64> {
    let word = digits(word)?.to_lowercase();
    let (radix, magnitude) = match unsigned(&word).split_at_checked(2) {
        Some(("0x", rest)) => (16, rest),
        Some(("0o", rest)) => (8, rest),
        Some(("0b", rest)) => (2, rest),
        _ => (if unsigned(&word).starts_with('0') { 8 } else { 10 }, unsigned(&word)),
    };
    if magnitude.starts_with('+') {
        return None;
    }
    let magnitude = i128::from(u64::from_str_radix(magnitude, radix).ok()?);
    (if word.starts_with('-') { -magnitude } else { magnitude }).try_into().ok()
}

fn float(word: &str) -> Option<f64> {
    digits(word)?.parse().ok().filter(|float: &f64| float.is_finite())
}

/// Go writes a whole float without a point, and the next reader takes it for an integer.
fn number(float: f64) -> Value {
    float.to_string().parse::<i64>().map_or_else(|_| float.into(), Value::from)
}

/// The text of a key that did not resolve to a string.
pub fn key(spelling: &str, value: &Value) -> String {
    let (None, Some(float)) = (integer(spelling), float(spelling)) else {
        return value.to_string();
    };
    // Go's `%g`, at single precision.
    let scientific = format!("{:e}", float as f32);
    match scientific.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) if !(-4..6).contains(&power) => format!("{digits}e{power:+03}"),
        _ => (float as f32).to_string(),
    }
}

pub fn has_leading_zero(spelling: &str) -> bool {
    matches!(unsigned(spelling).as_bytes(), [b'0', b'0'..=b'9' | b'_', ..])
}

/// Whether a number is written as `1.0` is: whole, but with a point.
pub fn is_whole_float(spelling: &str, value: &Value) -> bool {
    value.is_i64() && spelling.contains('.') && !spelling.contains(['e', 'E'])
}

/// What a word that kubectl reads as `value` means to a Python program.
pub fn in_python(spelling: &str, value: &Value) -> Value {
    match value {
        Value::Bool(_) if spelling.len() == 1 => spelling.into(),
        Value::Number(_) if integer(spelling).is_some() => value.clone(),
        Value::Number(_) if spelling.contains(['.', 'e', 'E']) => float(spelling).into(),
        // Such as `08`, or an integer too large to keep its digits.
        Value::Number(_) => spelling.into(),
        _ => value.clone(),
    }
}

/// A warning, if the value may mean something else than its spelling. `3e-4` and `1_000` mean what they say.
pub fn warning(spelling: &str, value: &Value) -> Option<String> {
    let whole = !spelling.contains(['.', 'e', 'E']);
    let fix = match value {
        Value::Bool(_) if !spelling.eq_ignore_ascii_case(&value.to_string()) => {
            format!("write {value}, or put it in quotes")
        }
        _ if is_whole_float(spelling, value) => {
            "list its key in hyperparameterFormat.floats, or put it in quotes".into()
        }
        Value::Number(number) => {
            let rounded = whole && number.is_f64();
            let padded = spelling.contains('.') && !spelling.contains(['e', 'E']) && spelling.ends_with('0');
            let grouped = whole && spelling.split('_').skip(1).any(|group| group.len() != 3);
            if !(rounded || grouped || has_leading_zero(spelling) || padded) {
                return None;
            }
            "put it in quotes to keep it as written".into()
        }
        _ => return None,
    };
    let read = match value.as_f64() {
        Some(float) if value.is_f64() => float.to_string(),
        _ => value.to_string(),
    };
    Some(format!("kubectl reads {spelling} as {read}: {fix}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn words_resolve_as_kubectl_resolves_them() {
        let words =
            "1e6 1.0 1.10 010 08 1_000 0x1F 0o17 -0b11 +5 .5 5. 1e-5 -0.0 9007199254740993 1e21 on N ~";
        let values = json!([
            1000000,
            1,
            1.1,
            8,
            8,
            1000,
            31,
            15,
            -3,
            5,
            0.5,
            5,
            1e-5,
            0,
            9007199254740993_i64,
            1e21,
            true,
            false,
            null
        ]);
        assert_eq!(words.split(' ').map(|word| resolve(word).unwrap()).collect::<Value>(), values);
        for text in "1:30 2024-01-01 yEs 1e400 _1 0x ._5 .e3 1e - +-1 -+1 -inf +nan 0x+1 1.2.3".split(' ') {
            assert_eq!(resolve(text).unwrap(), text);
        }
        assert!(resolve("-.inf").is_err() && resolve(".nan").is_err());
    }

    #[test]
    fn keys_become_text_as_in_go() {
        let keys = ["010", "y", "1.50", "1e6", "1e-5", "100000.0", "0.123456789"];
        let expected = ["8", "true", "1.5", "1e+06", "1e-05", "100000", "0.12345679"];
        assert_eq!(keys.map(|word| key(word, &resolve(word).unwrap())), expected);
    }

    #[test]
    fn only_a_change_of_meaning_is_warned_of() {
        let warned = |word: &&str| warning(word, &resolve(word).unwrap()).is_some();
        let changed = ["0.0", "1.0", "1.10", "010", "08", "no", "Y", "2024_01_01", "18446744073709551616"];
        let kept = ["3e-4", "1.0e-10", "1e6", "1_000", "0", "0.5", "10", "True", "0x10", "null", "text"];
        assert_eq!(changed.into_iter().chain(kept).filter(warned).collect::<Vec<_>>(), changed);
    }
}
