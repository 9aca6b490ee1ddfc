//! Lays one pod template over another, as JSON, so that fields newer than our libraries survive.

use serde_json::Value;

/// How two lists of the same field combine.
enum Lists {
    /// Items with the same value of this key merge.
    Merge(&'static str),
    /// An item displaces the earlier one with the same value of this key. Merging would give it two sources.
    Displace(&'static str),
    /// An item displaces an earlier one that tolerates nothing more.
    Tolerations,
    Append,
    Replace,
}

fn lists(field: &str) -> Lists {
    match field {
        "containers" | "initContainers" | "imagePullSecrets" | "schedulingGates" => Lists::Merge("name"),
        "ports" => Lists::Merge("containerPort"),
        "hostAliases" => Lists::Merge("ip"),
        "env" | "volumes" | "resourceClaims" | "claims" => Lists::Displace("name"),
        "volumeMounts" => Lists::Displace("mountPath"),
        "volumeDevices" => Lists::Displace("devicePath"),
        "topologySpreadConstraints" => Lists::Displace("topologyKey"),
        "tolerations" => Lists::Tolerations,
        "envFrom"
        | "requiredDuringSchedulingIgnoredDuringExecution"
        | "preferredDuringSchedulingIgnoredDuringExecution" => Lists::Append,
        _ => Lists::Replace,
    }
}

/// Merges `over` into `base`. A null changes nothing, since kubectl drops it on the way in.
pub fn merge(base: &mut Value, over: &Value) {
    merge_field("", base, over);
}

fn merge_field(field: &str, base: &mut Value, over: &Value) {
    match (base, over) {
        (_, Value::Null) => {}
        (Value::Object(base), Value::Object(over)) => {
            for (field, over) in over.iter().filter(|(_, over)| !over.is_null()) {
                merge_field(field, base.entry(field).or_insert(Value::Null), over);
            }
        }
        (Value::Array(base), Value::Array(over)) => merge_lists(field, base, over),
        (base, over) => *base = over.clone(),
    }
}

fn merge_lists(field: &str, base: &mut Vec<Value>, over: &[Value]) {
    match lists(field) {
        Lists::Merge(key) => {
            for item in over {
                match base.iter_mut().find(|earlier| earlier[key] == item[key]) {
                    Some(earlier) => merge(earlier, item),
                    None => base.push(item.clone()),
                }
            }
        }
        Lists::Displace(key) => append(base, over, |item, earlier| item[key] == earlier[key]),
        Lists::Tolerations => append(base, over, tolerates_as_much),
        Lists::Append => append(base, over, Value::eq),
        Lists::Replace => *base = over.to_vec(),
    }
}

fn append(base: &mut Vec<Value>, over: &[Value], displaces: impl Fn(&Value, &Value) -> bool) {
    base.retain(|earlier| !over.iter().any(|item| displaces(item, earlier)));
    base.extend_from_slice(over);
}

fn tolerates_as_much(one: &Value, other: &Value) -> bool {
    let value =
        one["operator"] == "Exists" || (other["operator"] != "Exists" && one["value"] == other["value"]);
    one["key"] == other["key"] && value && (one["effect"].is_null() || one["effect"] == other["effect"])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lists_merge_by_their_keys() {
        let mut pod = json!({
            "nodeSelector": {"a": "1"},
            "tolerations": [{"key": "gpu", "effect": "NoSchedule"}, {"key": "spot", "effect": "NoSchedule"}],
            "containers": [{"name": "trainer", "command": ["a"], "env": [{"name": "A", "value": "1"}]}],
        });
        let over = json!({
            "nodeSelector": {"b": "2", "a": null},
            "tolerations": [{"key": "gpu", "operator": "Exists"}, {"key": "spot", "effect": "NoExecute"}],
            "containers": [{"name": "side"}, {"name": "trainer", "command": ["b"], "env": [{"name": "A", "valueFrom": {}}]}],
            "newerThanUs": true,
        });
        merge(&mut pod, &over);
        let expected = json!({
            "nodeSelector": {"a": "1", "b": "2"},
            "tolerations": [
                {"key": "spot", "effect": "NoSchedule"},
                {"key": "gpu", "operator": "Exists"},
                {"key": "spot", "effect": "NoExecute"},
            ],
            "containers": [{"name": "trainer", "command": ["b"], "env": [{"name": "A", "valueFrom": {}}]}, {"name": "side"}],
            "newerThanUs": true,
        });
        assert_eq!(pod, expected);
    }

    #[test]
    fn a_toleration_of_another_value_takes_none_away() {
        let both = [json!({"key": "team", "value": "a"}), json!({"key": "team", "value": "b"})];
        let mut pod = json!({"tolerations": [both[0]]});
        merge(&mut pod, &json!({"tolerations": [both[1]]}));
        assert_eq!(pod["tolerations"], json!(both));
    }
}
