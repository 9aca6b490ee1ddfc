//! The CEL rules by which the API server refuses a sweep. `sweep::plan` makes the same checks, and more.

use serde_json::{Value, json};

use super::rules::{frozen, rule};

/// The rules of each object in the schema, by its dotted path.
pub(super) fn rules() -> [(&'static str, Vec<Value>); 4] {
    let name = json!({
        "rule": "size(self.metadata.name) <= 58",
        "message": "metadata.name is longer than 58 characters, which leaves no room for a trial's number: shorten it",
    });
    let started =
        "this sweep has started, and its trials must stay comparable: give the changed one another name";
    let frozen = frozen(["objective", "parameters", "method", "seed", "earlyStopping", "job"], &[], started);
    let is_grid = "has(self.method) && self.method in ['Grid', 'grid']";
    let spec = vec![
        rule(
            ".maxTrials",
            &format!(
                "has(self.maxTrials) || ({is_grid}) || (!has(self.method) && self.parameters.all(key, !has(self.parameters[key].min)))"
            ),
            "only a grid ends by itself: say how many trials to run",
        ),
        rule(
            ".method",
            &format!(
                "!({is_grid}) || self.parameters.all(key, !has(self.parameters[key].min) || has(self.parameters[key].step) || (has(self.parameters[key].integer) && self.parameters[key].integer))"
            ),
            "a grid cannot hold a real range: give that parameter values or a step",
        ),
    ];
    let job = vec![
        rule(
            ".spec.suspend",
            "!has(self.spec.suspend) || !self.spec.suspend",
            "move it to the sweep's spec.suspend",
        ),
        rule(
            ".spec.ttlSecondsAfterFinished",
            "!has(self.spec.ttlSecondsAfterFinished)",
            "a trial could go before its result is read: use podTTLSecondsAfterFinished",
        ),
    ];
    [("", vec![name, frozen]), ("spec", spec), ("spec.parameters.{}", range()), ("spec.job", job)]
}

fn range() -> Vec<Value> {
    let is_whole =
        |field: &str| format!("(!has(self.{field}) || double(int(self.{field})) == double(self.{field}))");
    let check = |test: &str, message: &str| json!({"rule": test, "message": message});
    vec![
        check("has(self.min) == has(self.max)", "a range needs both min and max"),
        check("!has(self.min) || !has(self.max) || self.min < self.max", "min must be less than max"),
        check(
            "has(self.min) || !(has(self.log) || has(self.integer) || has(self.step))",
            "log, integer and step are for a range: remove them, or give min and max",
        ),
        check(
            "!has(self.min) || !has(self.log) || !self.log || self.min > 0.0",
            "with log, min must be above 0",
        ),
        check("!has(self.step) || self.step > 0.0", "step must be above 0"),
        check(
            &format!(
                "!has(self.integer) || !self.integer || ({})",
                ["min", "max", "step"].map(is_whole).join(" && ")
            ),
            "with integer, min, max and step must be whole",
        ),
    ]
}
