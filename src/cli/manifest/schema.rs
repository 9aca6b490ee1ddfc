//! Checks a job against the schema, as the API server would, and its pod settings against Kubernetes' own.
//!
//! What is wrong is mended where the intent is plain and dropped where it is not, so that planning can go
//! on and find the remaining problems in the same pass.

use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{Container, PersistentVolumeClaimSpec, PodSpec, Volume};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value};

use super::tree::child;
use crate::api::MAIN_CONTAINER;
use crate::json::items;
use crate::plan::Findings;
use crate::suggest::{nearest, one_of};

static JOB: LazyLock<Value> = LazyLock::new(|| schema_in(crate::api::crd()));
static SWEEP: LazyLock<Value> = LazyLock::new(|| schema_in(crate::api::sweep_crd()));
static POD: LazyLock<Value> = LazyLock::new(schema_of::<PodSpec>);
static CONTAINER: LazyLock<Value> = LazyLock::new(schema_of::<Container>);
static VOLUME: LazyLock<Value> = LazyLock::new(schema_of::<Volume>);
static CLAIM: LazyLock<Value> = LazyLock::new(schema_of::<PersistentVolumeClaimSpec>);

fn schema_in(mut crd: Value) -> Value {
    let mut schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"].take();
    schema["properties"]["metadata"] = schema_of::<ObjectMeta>();
    schema["properties"]["apiVersion"] = schema_of::<String>();
    schema["properties"]["kind"] = schema_of::<String>();
    schema
}

fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

pub fn is_spec_field(name: &str) -> bool {
    JOB["properties"]["spec"]["properties"].get(name).is_some()
}

pub fn is_sweep_field(name: &str) -> bool {
    SWEEP["properties"]["spec"]["properties"].get(name).is_some()
}

/// The paths of the fields that have this name, however deep and in whichever case.
pub fn fields_named(name: &str, in_sweep: bool) -> Vec<String> {
    let (name, mut found) = (name.replace(['_', '-'], ""), Vec::new());
    let mut pending = vec![("spec.podTemplate.spec".to_owned(), &*POD)];
    pending.extend(in_sweep.then(|| ("spec".to_owned(), &SWEEP["properties"]["spec"])));
    pending.push(("spec".into(), &JOB["properties"]["spec"]));
    while let Some((parent, schema)) = pending.pop() {
        for (key, inner) in schema["properties"].as_object().into_iter().flatten() {
            found.extend(key.eq_ignore_ascii_case(&name).then(|| child(&parent, key)));
            // The job is searched by itself, and of a pod only its own fields are.
            if !["job", "podTemplate"].contains(&key.as_str()) && parent != "spec.podTemplate.spec" {
                pending.push((child(&parent, key), inner));
            }
        }
    }
    found.extend(["labels", "annotations", "namespace"].contains(&&*name).then(|| child("metadata", &name)));
    found
}

/// Returns the fields that could not be mended, and so were dropped.
pub fn check(job: &mut Value, findings: &mut Findings) -> Vec<String> {
    check_against(&JOB, job, findings)
}

pub fn check_sweep(sweep: &mut Value, findings: &mut Findings) -> Vec<String> {
    check_against(&SWEEP, sweep, findings)
}

fn check_against(schema: &Value, object: &mut Value, findings: &mut Findings) -> Vec<String> {
    let mut walk = Walk { findings, dropped: Vec::new() };
    walk.value(object, schema, "", Owner::Muster);
    walk.dropped
}

/// Whose schema a value is held to.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Muster,
    /// The cluster may know more fields than we do.
    Kubernetes,
    /// The same, for part of an object: what is required may come from muster.
    Template,
}

struct Walk<'a> {
    findings: &'a mut Findings,
    dropped: Vec<String>,
}

impl Walk<'_> {
    /// Returns whether the value can stay.
    fn value(&mut self, value: &mut Value, schema: &Value, field: &str, owner: Owner) -> bool {
        let in_job = field.strip_prefix("spec.job.").unwrap_or(field);
        let (schema, owner) = match field {
            _ if field.starts_with("spec.parameters.")
                && field.ends_with(']')
                && schema["type"].is_null() =>
            {
                return true;
            }
            "spec.podTemplate.spec" => (&*POD, Owner::Template),
            _ if field.starts_with("spec.volumes[") && owner == Owner::Muster => {
                (&*VOLUME, Owner::Kubernetes)
            }
            _ if field.starts_with("spec.volumeClaimTemplates[") && field.ends_with("].spec") => {
                (&*CLAIM, Owner::Kubernetes)
            }
            _ => (schema, owner),
        };
        let shorthand = (in_job == "spec.accelerator").then(|| accelerator_shorthand(value)).flatten();
        if let Some((message, mended)) =
            shorthand.map(|message| (message, None)).or_else(|| fault(value, schema))
        {
            self.findings.refuse(field, message);
            let Some(mended) = mended else {
                self.dropped.push(field.into());
                return false;
            };
            *value = mended;
        }
        match value {
            Value::Object(fields) => self.object(fields, schema, field, owner),
            Value::Array(items) if schema["items"].is_object() => {
                let mut fields = (0..).map(|index| format!("{field}[{index}]"));
                items.retain_mut(|item| {
                    self.value(item, &schema["items"], &fields.next().unwrap_or_default(), owner)
                });
            }
            _ => {}
        }
        true
    }

    fn object(&mut self, fields: &mut Map<String, Value>, schema: &Value, parent: &str, owner: Owner) {
        let Some(known) = schema["properties"].as_object() else {
            let each = &schema["additionalProperties"];
            fields.retain(|key, value| {
                !each.is_object() || self.value(value, each, &child(parent, key), owner)
            });
            return;
        };
        let mut valid = Map::new();
        let mut given = Vec::new();
        for (key, mut value) in std::mem::take(fields) {
            let field = child(parent, &key);
            let Some(name) = self.name(&key, known, &field, owner) else {
                valid.extend((owner != Owner::Muster).then_some((key, value)));
                continue;
            };
            given.push(name);
            if self.value(&mut value, &known[name], &field, owner) {
                valid.insert(name.into(), value);
            }
        }
        *fields = valid;
        if owner == Owner::Template {
            return;
        }
        for name in items(&schema["required"]).filter_map(Value::as_str) {
            if !given.contains(&name) {
                self.findings.refuse(child(parent, name), "is missing: add it");
                self.dropped.push(child(parent, name));
            }
            if known.get(name).is_some_and(|schema| schema["type"] == "string") {
                fields.entry(name).or_insert_with(|| "".into());
            }
        }
    }

    /// The known field that a key is, or is meant to be.
    fn name<'a>(
        &mut self,
        key: &str,
        known: &'a Map<String, Value>,
        field: &str,
        owner: Owner,
    ) -> Option<&'a str> {
        if let Some((name, _)) = known.get_key_value(key) {
            return Some(name);
        }
        let meant = nearest(&key.replace(['_', '-'], ""), known.keys().map(String::as_str));
        if let Some(meant) = meant {
            self.findings.refuse(field, format!("unknown field: did you mean `{meant}`?"));
        } else if owner == Owner::Muster {
            self.findings.refuse(field, format!("unknown field: {}", place_for(key, field, known)));
        } else {
            let message = "is not a field that muster knows: the job fails unless the cluster knows it";
            self.findings.warn(field, message);
        }
        meant
    }
}

/// Where a field that is in the wrong place belongs.
fn place_for(key: &str, field: &str, known: &Map<String, Value>) -> String {
    let has_key = |schema: &Value| schema["properties"].get(key).is_some();
    let parent = field.strip_suffix(key).unwrap_or_default();
    let in_job = parent.strip_prefix("spec.job.");
    if in_job.is_some() && is_sweep_field(key) {
        return format!("move it to spec.{key}");
    } else if is_spec_field(key) && (in_job.is_some() || known.contains_key("objective")) {
        return format!("move it to spec.job.spec.{key}");
    }
    if let Some((name, _)) = known.iter().find(|(name, schema)| *name != "status" && has_key(schema)) {
        format!("move it to {parent}{name}.{key}")
    } else if is_spec_field(key) {
        format!("move it to spec.{key}")
    } else if ["spec.", "spec.podTemplate."].contains(&parent) && has_key(&POD) {
        format!("move it to spec.podTemplate.spec.{key}")
    } else if parent == "spec." && has_key(&CONTAINER) {
        format!(
            "move it to `podTemplate: {{spec: {{containers: [{{name: {MAIN_CONTAINER}, {key}: ...}}]}}}}`"
        )
    } else if known.len() <= 12 {
        format!("the fields here are {}", one_of(known.keys()))
    } else {
        "remove it".into()
    }
}

/// The advice for an accelerator written as other tools take it: `A100:8`, `gpu` or `8`.
fn accelerator_shorthand(value: &Value) -> Option<String> {
    let text = value.as_str().map(str::to_owned).or_else(|| Some(format!(":{}", value.as_u64()?)))?;
    let (name, count) = text.split_once(':').unwrap_or((&text, "1"));
    let (count, family) = (count.trim().parse().unwrap_or(1_u32), name.to_uppercase());
    let kind = match &*family {
        "" => "type: GPU".into(),
        "CPU" | "GPU" | "NPU" | "IPU" => format!("type: {family}"),
        _ if family.starts_with("TPU") => {
            return Some("must be a map, such as {type: TPU, model: v5e, topology: 2x4}".into());
        }
        _ => {
            return Some(format!(
                "must be a map: write {{type: GPU, count: {count}}}, and choose the {name} with `model`, as its nodes' label spells it"
            ));
        }
    };
    Some(format!("must be a map: write {{{kind}, count: {count}}}"))
}

/// What is wrong with a value itself, and what was meant if that is plain.
fn fault(value: &Value, schema: &Value) -> Option<(String, Option<Value>)> {
    let refuse = |message: &str| Some((message.into(), None));
    let unquoted = value.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
    match (schema["type"].as_str(), value) {
        (None, Value::Number(_) | Value::String(_)) => None,
        (Some("object"), Value::Object(fields)) => {
            let most = schema["maxProperties"].as_u64().filter(|most| fields.len() as u64 > *most)?;
            refuse(&format!("has {} keys, and the limit is {most}: remove some", fields.len()))
        }
        (None, _) => refuse("must be a number or a string"),
        (Some("string"), Value::String(text)) => text_fault(text, schema),
        (Some("string"), Value::Bool(_) | Value::Number(_)) if schema["enum"].is_null() => {
            Some(("must be a string: put it in quotes".into(), Some(value.to_string().into())))
        }
        (Some("string"), _) if schema["enum"].is_array() => text_fault("", schema),
        (Some("string"), Value::Object(_)) => refuse("must be a string: put it in quotes if it holds `: `"),
        (Some("string"), _) => refuse("must be a string"),
        (Some("boolean"), Value::Bool(_)) | (Some("number"), Value::Number(_)) => None,
        (Some("boolean"), _) => refuse("must be true or false, without quotes"),
        (Some("integer"), Value::Number(number)) => match (number.as_i64(), bounds(schema)) {
            (Some(number), (least, most)) if (least..=most).contains(&number) => None,
            (Some(_), (least, most)) => refuse(&format!("must be from {least} to {most}")),
            (None, _) => refuse("must be a whole number"),
        },
        (Some("integer"), _) if unquoted.as_ref().is_some_and(Value::is_i64) => {
            let mended = unquoted.filter(|number| fault(number, schema).is_none());
            Some(("must be a number: remove the quotes".into(), mended))
        }
        (Some("integer"), _) => refuse("must be a whole number"),
        (Some("object"), Value::Array(_)) if schema["properties"].get("values").is_some() => {
            refuse("must be a map: write {values: [a, b]}")
        }
        (Some("array"), Value::Array(items)) if items.is_empty() && schema["minItems"] == 1 => {
            refuse("is empty: list some")
        }
        (Some("array"), Value::Array(items)) => {
            let most = schema["maxItems"].as_u64().filter(|most| items.len() as u64 > *most)?;
            refuse(&format!("has more than {most} items: remove some"))
        }
        (Some("array"), Value::Object(_)) if schema["items"]["properties"].get("valueFrom").is_some() => {
            refuse("must be a list, such as [{name: NAME, value: text}]")
        }
        (Some("array"), _) if schema["items"]["type"] == "string" => {
            refuse("must be a list of words, such as [a, b]")
        }
        (Some("array"), _) => refuse("must be a list: start each item with `- `"),
        (Some("object"), _) => refuse("must be a map, such as {key: value}"),
        (Some(other), _) => refuse(&format!("must be a {other}")),
    }
}

fn bounds(schema: &Value) -> (i64, i64) {
    let narrow = schema["format"] == "int32";
    let (least, most) = if narrow { (i32::MIN.into(), i32::MAX.into()) } else { (i64::MIN, i64::MAX) };
    (schema["minimum"].as_i64().unwrap_or(least), schema["maximum"].as_i64().unwrap_or(most))
}

fn text_fault(text: &str, schema: &Value) -> Option<(String, Option<Value>)> {
    if let Some(choices) =
        schema["enum"].as_array().filter(|choices| choices.iter().all(|choice| choice != text))
    {
        let names =
            || choices.iter().filter_map(Value::as_str).filter(|name| name.contains(char::is_uppercase));
        let meant = nearest(text, names());
        let hint = meant.map(|name| format!(": did you mean {name}?")).unwrap_or_default();
        return Some((format!("must be {}{hint}", one_of(names())), meant.map(Value::from)));
    }
    if text.is_empty() && schema["minLength"] == 1 {
        return Some(("is empty: give it a value".into(), None));
    }
    let most = schema["maxLength"].as_u64().filter(|most| text.chars().count() as u64 > *most)?;
    Some((format!("is longer than {most} characters: shorten it"), None))
}
