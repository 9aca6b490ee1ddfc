//! Two roles, such as Master and Worker, that become one kind of pod.

use std::collections::HashMap;

use serde_json::Value;

use super::part::Part;
use crate::json::items;

/// The paths of the fields that `one` has, and that `other` lacks or has otherwise.
pub fn differences(one: &Value, other: &Value) -> Vec<String> {
    let within = |step: String, one, other| {
        differences(one, other).into_iter().map(move |rest| format!("{step}{rest}"))
    };
    match one {
        _ if one == other => Vec::new(),
        Value::Object(fields) if other.is_object() => {
            let compared = fields.iter().filter(|(key, _)| *key != "name");
            compared.flat_map(|(key, value)| within(format!(".{key}"), value, &other[key])).collect()
        }
        Value::Array(list) if other.is_array() && list.iter().all(|item| item.get("name").is_some()) => {
            // The containers of two roles are often named after them.
            let by_place = |index: usize| other.get(index).filter(|item| item.get("image").is_some());
            let by_name = HashMap::<_, _>::from_iter(items(other).rev().map(|item| (&item["name"], item)));
            let counterpart = |index, item: &Value| by_name.get(&item["name"]).copied().or(by_place(index));
            let pairs = list.iter().enumerate().map(|(index, item)| (index, item, counterpart(index, item)));
            pairs
                .flat_map(|(index, item, its)| {
                    within(format!("[{index}]"), item, its.unwrap_or(&Value::Null))
                })
                .collect()
        }
        _ => vec![String::new()],
    }
}

/// Drops a role's part, with a note on each field in which it differs from the one that is kept.
pub fn drop_for(other: Part, kept: &Value, kept_role: &str) {
    if other.exists() {
        for path in differences(&other.value, kept) {
            other.note(
                path.trim_start_matches('.'),
                format!("is left out: every replica is as the {kept_role} was"),
            );
        }
    }
    other.rest();
}
