//! The CEL rules by which the API server refuses a job while the operator is down.
//!
//! `plan` makes the same checks and many more, so a rule here only brings the refusal forward to the apply.

use std::fmt::Display;

use serde_json::{Map, Value, json};

use super::AcceleratorType::{self, GPU, IPU, NPU, TPU};
use super::ConcernType;
use super::LauncherType::{self, MPI, Poprun, SageMaker};

/// The fields of the spec that do not say what runs.
pub(crate) const EDITABLE_FIELDS: [&str; 10] = [
    "checkpoints",
    "elastic",
    "metrics",
    "logs",
    "failurePolicy",
    "suspend",
    "activeDeadlineSeconds",
    "podTTLSecondsAfterFinished",
    "ttlSecondsAfterFinished",
    "updatePolicy",
];

/// Variables that differ between ranks, so that one value for all would train the wrong thing.
pub(crate) const RESERVED_VARIABLES: [&str; 5] =
    ["RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK", "MASTER_ADDR"];

const DEVICES: &[AcceleratorType] = &[GPU, TPU, NPU, IPU];

/// The fields of `accelerator` that suit only some types.
pub(crate) const ACCELERATOR_FIELDS: &[(&str, &[AcceleratorType])] = &[
    ("count", DEVICES),
    ("resourceName", DEVICES),
    ("deviceClassName", DEVICES),
    ("vendor", &[GPU, NPU]),
    ("model", &[GPU, TPU, NPU]),
    ("topology", &[TPU]),
    ("slices", &[TPU]),
    ("rankTable", &[NPU]),
    ("vipu", &[IPU]),
];

/// The fields of `launcher` that suit only some types.
pub(crate) const LAUNCHER_FIELDS: &[(&str, &[LauncherType])] = &[
    ("args", &[MPI, Poprun, SageMaker, LauncherType::Ray]),
    ("processes", &[MPI]),
    ("ipusPerModelReplica", &[Poprun]),
    ("modelReplicas", &[Poprun]),
];

/// The rules of a job as a whole.
pub(super) fn root_rules(spec_schema: &Value) -> Vec<Value> {
    let name = json!({
        "rule": "size(self.metadata.name) <= 63",
        "message": "metadata.name is longer than 63 characters: shorten it",
    });
    let rerun = "has(self.spec.updatePolicy) && self.spec.updatePolicy in ['Rerun', 'rerun']";
    let failed = "has(oldSelf.status.phase) && oldSelf.status.phase == 'Failed'";
    let message = "this run has started: set spec.updatePolicy to Rerun to start a new one, or give the job another name";
    let fields = spec_schema["properties"].as_object().into_iter().flat_map(Map::keys);
    let fields = fields.filter(|field| !EDITABLE_FIELDS.contains(&field.as_str()));
    vec![name, frozen(fields, &[rerun, failed], message)]
}

/// The rules of each object in a job's spec, by its dotted path from there.
pub(super) fn spec_rules() -> [(&'static str, Vec<Value>); 7] {
    let variable = rule(
        ".name",
        &format!("!(self.name in {RESERVED_VARIABLES:?})"),
        "muster sets this variable for each rank: remove it",
    );
    let exit_codes = rule(
        ".freeExitCodes",
        "!has(self.freeExitCodes) || !has(self.fatalExitCodes) || !sets.intersects(self.freeExitCodes, self.fatalExitCodes)",
        "one of these is also fatal: keep it in one list",
    );
    let subject =
        rule(".when", "has(self.when) != has(self.pattern)", "a rule needs exactly one of when and pattern");
    let of_failures = ConcernType::ALL.iter().filter(|kind| kind.is_of_failure()).map(ToString::to_string);
    let of_failures = Vec::from_iter(of_failures.flat_map(|name| [name.to_lowercase(), name]));
    let wait = rule(
        ".afterSeconds",
        &format!("!has(self.afterSeconds) || has(self.when) && !(self.when in {of_failures:?})"),
        "a rank that has failed cannot be waited for: remove it",
    );
    let queue = rule(
        ".queue",
        "!has(self.queue) || !has(self.gang) || self.gang in ['Volcano', 'volcano', 'KAI', 'kai']",
        "only Volcano and KAI have queues; for Kueue, set the label kueue.x-k8s.io/queue-name",
    );
    let least = rule(
        ".minReplicas",
        "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
        "is more than maxReplicas: lower it",
    );
    [
        ("env.[]", vec![variable]),
        ("elastic", vec![least]),
        ("accelerator", accelerator()),
        ("launcher", launcher()),
        ("failurePolicy", vec![exit_codes]),
        ("failurePolicy.rules.[]", vec![subject, wait]),
        ("scheduling", vec![queue]),
    ]
}

/// Refuses a change to these fields of the spec after the start, unless one of the CEL `exemptions` holds.
///
/// It is one rule with its cheapest tests first, because the API server also runs it on every write of the status.
pub(super) fn frozen(fields: impl IntoIterator<Item: Display>, exemptions: &[&str], message: &str) -> Value {
    let (mut all_same, mut first_changed) = (Vec::new(), String::new());
    for field in fields {
        let (new, old) = (format!("self.spec.{field}"), format!("oldSelf.spec.{field}"));
        let is_same = format!("(has({new}) ? has({old}) && {new} == {old} : !has({old}))");
        first_changed += &format!("!{is_same} ? 'spec.{field}' : ");
        all_same.push(is_same);
    }
    let cheapest = ["!has(oldSelf.status)", "!has(oldSelf.status.startTime)", "self.spec == oldSelf.spec"];
    let test = [&cheapest, exemptions, &[&all_same.join(" && ")]].concat().join(" || ");
    let mut rule = rule(".spec", &test, message);
    rule["messageExpression"] = json!(format!("({first_changed}'spec') + ': {message}'"));
    rule
}

fn accelerator() -> Vec<Value> {
    let mut rules: Vec<_> =
        ACCELERATOR_FIELDS.iter().map(|(field, types)| only_for(field, types, "")).collect();
    rules.push(rule(
        ".deviceClassName",
        "!(has(self.resourceName) && has(self.deviceClassName))",
        "devices come from a device plugin or from a claim: remove this or resourceName",
    ));
    rules.extend([("model", "v4, v5e, v5p, v6e or tpu7x"), ("topology", "a shape such as 4x4")].map(
        |(field, fix)| {
            let test = format!("has(self.{field}) || !({})", is_type(&[TPU]));
            rule(&format!(".{field}"), &test, &format!("a TPU needs a {field}: set it to {fix}"))
        },
    ));
    rules
}

fn launcher() -> Vec<Value> {
    // An empty `args` suits every type, so only `plan` checks that one.
    let fields = LAUNCHER_FIELDS.iter().filter(|(field, _)| *field != "args");
    // A type that is not given is inferred, which only `plan` can do.
    fields.map(|(field, types)| only_for(field, types, "!has(self.type) || ")).collect()
}

/// Keeps a field to these types. `exemption` is the start of a CEL `||` chain.
fn only_for(field: &str, types: &[impl Display], exemption: &str) -> Value {
    let names: Vec<_> = types.iter().map(ToString::to_string).collect();
    let message = format!("this is only for type {}: remove it or change the type", names.join(" or "));
    rule(&format!(".{field}"), &format!("!has(self.{field}) || {exemption}{}", is_type(types)), &message)
}

fn is_type(types: &[impl Display]) -> String {
    let spellings: Vec<_> =
        types.iter().flat_map(|name| [name.to_string(), name.to_string().to_lowercase()]).collect();
    format!("has(self.type) && self.type in {spellings:?}")
}

pub(super) fn rule(field: &str, test: &str, message: &str) -> Value {
    json!({"fieldPath": field, "rule": test, "message": message})
}
