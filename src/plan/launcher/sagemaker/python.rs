//! Values as Python writes them, since that is how SageMaker's toolkit spells arguments and variables.

use serde::de::IgnoredAny;
use serde_json::Value;

use crate::python_repr::{python_repr, python_str};

/// The word after `--key`.
pub fn argument(value: &Value) -> String {
    match value {
        Value::Object(fields) => {
            joined(fields.iter().map(|(key, value)| format!("{key}={}", python_str(value))), ",")
        }
        other => python_str(other),
    }
}

/// The value of an `SM_*` variable.
pub fn variable(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => dumps(other),
    }
}

/// The string in `hyperparameters.json`. The toolkit parses it as JSON if it can, and other programs take it
/// as it is, so a string is quoted only where it would be mistaken, as "0.10" would.
pub fn encoded(value: &Value) -> String {
    let parses = |text: &str| {
        let standard = text.replace("NaN", "0").replace("Infinity", "0");
        serde_json::from_str::<IgnoredAny>(&standard).is_ok()
    };
    value.as_str().filter(|text| !parses(text)).map_or_else(|| dumps(value), str::to_owned)
}

/// `json.dumps`, compact and sorted.
pub fn dumps(value: &Value) -> String {
    match value {
        Value::Number(_) => python_repr(value),
        Value::String(_) => value.to_string().encode_utf16().fold(String::new(), |mut ascii, unit| {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => ascii.push(byte.into()),
                _ => ascii += &format!("\\u{unit:04x}"),
            }
            ascii
        }),
        Value::Array(items) => format!("[{}]", joined(items.iter().map(dumps), ",")),
        Value::Object(fields) => {
            let pairs =
                fields.iter().map(|(key, value)| format!("{}:{}", dumps(&key.as_str().into()), dumps(value)));
            format!("{{{}}}", joined(pairs, ","))
        }
        other => other.to_string(),
    }
}

fn joined(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_are_spelt_as_the_toolkit_spells_them() {
        for (value, as_argument, as_variable) in [
            (json!(false), "False", "false"),
            (json!(1e-5), "1e-05", "1e-05"),
            (json!(0.0001), "0.0001", "0.0001"),
            (json!(1.5e16), "1.5e+16", "1.5e+16"),
            (json!("007"), "007", "007"),
            (json!([1, "it's", "é\n", true]), r#"[1, "it's", 'é\n', True]"#, r#"[1,"it's","\u00e9\n",true]"#),
            (json!({"z": "s", "a": {"k": true}}), "a={'k': True},z=s", r#"{"a":{"k":true},"z":"s"}"#),
        ] {
            assert_eq!((argument(&value), variable(&value)), (as_argument.into(), as_variable.into()));
        }
    }

    #[test]
    fn a_string_is_quoted_only_where_python_would_parse_it() {
        for text in ["adam", "007", "True", "", "/data/x y"] {
            assert_eq!(encoded(&json!(text)), text);
        }
        for text in ["0.10", "1e999", "true", "null", " 1", "[1]", "\"a\"", "NaN", "[-Infinity]"] {
            assert_eq!(encoded(&json!(text)), json!(text).to_string());
        }
    }
}
