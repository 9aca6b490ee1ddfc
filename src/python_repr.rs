//! JSON values as Python's `str` and `repr` write them, which is how W&B and SageMaker pass them to a program.

use serde_json::{Number, Value};

pub fn python_str(value: &Value) -> String {
    value.as_str().map_or_else(|| python_repr(value), str::to_owned)
}

pub fn python_repr(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Number(value) => number(value),
        Value::String(text) => quoted(text),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(python_repr)).join(", ")),
        Value::Object(fields) => {
            let pairs = fields.iter().map(|(key, value)| format!("{}: {}", quoted(key), python_repr(value)));
            format!("{{{}}}", Vec::from_iter(pairs).join(", "))
        }
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = text.chars().map(|letter| match letter {
        '\n' | '\r' | '\t' | '\\' => letter.escape_default().to_string(),
        _ if letter == quote => format!("\\{letter}"),
        _ if letter.is_control() => format!("\\x{:02x}", u32::from(letter)),
        _ => letter.to_string(),
    });
    format!("{quote}{}{quote}", String::from_iter(escaped))
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn number(number: &Number) -> String {
    let (true, Some(float)) = (number.is_f64(), number.as_f64()) else { return number.to_string() };
    let shortest = format!("{float:?}");
    match shortest.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => shortest,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_string_within_another_value_is_quoted_and_escaped() {
        assert_eq!(python_str(&json!("it's\n")), "it's\n");
        let nested = json!([null, 2.0, 1e-7, "it's", "'\"\\\u{1b}", {"on": true}]);
        assert_eq!(python_str(&nested), r#"[None, 2.0, 1e-07, "it's", '\'"\\\x1b', {'on': True}]"#);
    }
}
