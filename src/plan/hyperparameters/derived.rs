//! Hyperparameters computed by the user's Jinja expressions.

use std::collections::BTreeMap;

use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value};

use super::{
    Findings, Hyperparameters, MAX_BYTES, MAX_DEPTH, check_key, check_size, check_value, without_nulls,
};
use crate::api::TrainingJobSpec;
use crate::plan::{Identity, nearest};

/// Bounds one expression's steps, and its memory to about 64 bytes a step.
const FUEL: u64 = 20_000;

/// The size of the job.
#[derive(Clone, Copy)]
pub struct Totals {
    pub replicas: u32,
    pub devices: u32,
    pub processes: u32,
}

type Scope = BTreeMap<String, Value>;

/// Adds the derived hyperparameters to `all`. It stops at the first that fails, since later ones may need it.
pub fn derive(
    all: &mut Hyperparameters,
    spec: &TrainingJobSpec,
    identity: &Identity,
    totals: Totals,
    findings: &mut Findings,
) {
    let mut scope = Scope::from([
        ("job".into(), identity.name.as_str().into()),
        ("run".into(), identity.run.into()),
        ("replicas".into(), totals.replicas.into()),
        ("devices".into(), totals.devices.into()),
        ("processes".into(), totals.processes.into()),
    ]);
    // `-` sorts before `_`, so of `a-b` and `a_b` the one spelt as in the expression wins.
    scope.extend(all.iter().map(|(key, value)| (key.replace('-', "_"), Serde(value).into())));

    for (index, derived) in spec.derived_hyperparameters.iter().enumerate() {
        let path = format!("spec.derivedHyperparameters[{index}]");
        if all.contains_key(&derived.name) {
            return findings.refuse(path + ".name", format!("{} is set already: keep one", derived.name));
        }
        if let Err(message) = check_key(&derived.name) {
            return findings.refuse(path + ".name", message);
        }
        let added = evaluate(&derived.expression, &scope).and_then(|value| {
            scope.insert(derived.name.replace('-', "_"), Serde(&value).into());
            all.extend((!value.is_null()).then(|| (derived.name.clone(), value)));
            check_size(all)
        });
        if let Err(message) = added {
            return findings.refuse(path + ".expression", message);
        }
    }
}

fn evaluate(source: &str, scope: &Scope) -> Result<serde_json::Value, String> {
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::Strict);
    jinja.set_fuel(Some(FUEL));
    let expression = jinja.compile_expression(source).map_err(explain)?;
    let known = |name: &String| scope.contains_key(name) || jinja.globals().any(|(global, _)| global == name);
    if let Some(unknown) =
        expression.undeclared_variables(false).into_iter().filter(|name| !known(name)).min()
    {
        return Err(match nearest(&unknown, scope.keys().map(String::as_str)) {
            Some(near) => format!("{unknown} is unknown: did you mean {near}?"),
            None => format!("{unknown} is unknown: name an earlier hyperparameter, writing `_` for `-`"),
        });
    }
    let value = expression.eval(scope.clone()).map_err(explain)?;
    let value = without_nulls(&to_json(&value, 1, &mut MAX_BYTES.clone())?);
    check_value(&value, 1).map(|()| value)
}

fn explain(error: minijinja::Error) -> String {
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "takes too much work or memory: compute it in the script".into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    }
}

/// Sequences can be lazy and can share their items, so `room` bounds the result as it is built.
fn to_json(value: &Value, depth: usize, room: &mut usize) -> Result<serde_json::Value, String> {
    *room = (room.checked_sub(value.as_str().map_or(1, str::len)))
        .filter(|_| depth <= MAX_DEPTH)
        .ok_or("gives too large a value: compute it in the script")?;
    let items = || value.try_iter().map_err(explain);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            items()?.map(|item| to_json(&item, depth + 1, room)).collect()
        }
        ValueKind::Map => items()?
            .map(|key| {
                Ok((key.to_string(), to_json(&value.get_item(&key).map_err(explain)?, depth + 1, room)?))
            })
            .collect(),
        ValueKind::None => Ok(serde_json::Value::Null),
        ValueKind::Bool | ValueKind::Number | ValueKind::String => serde_json::to_value(value)
            .ok()
            .filter(|json| !json.is_null())
            .ok_or_else(|| format!("gives {value}, which is out of range for a number")),
        _ => Err("gives no value: look for a missing key, or an `if` without `else`".into()),
    }
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    fn spec(expression: &str) -> String {
        format!(
            "replicas: 2, accelerator: {{type: GPU, count: 4}}, hyperparameters: {{batch-size: 16, opt: {{lr: 0.5}}}}, \
             derivedHyperparameters: [{{name: all, expression: batch_size * processes}}, {{name: z, expression: {expression:?}}}]"
        )
    }

    #[test]
    fn expressions_see_the_job_and_earlier_values() {
        for (expression, expected) in [
            ("all", "128"),
            ("1 / 4 + 7 // 2 + 7 % 4 + 2 ** 3", "14.25"),
            ("'/ckpt/' ~ job ~ '/' ~ run", "/ckpt/demo/1"),
            ("{'lr': opt.lr / replicas, 'big': devices > 4}", r#"{"big":true,"lr":0.25}"#),
            ("'a' if replicas == 1 else 'b'", "b"),
        ] {
            assert_eq!(started(&planned(&spec(expression)), 0, 0).words.last().unwrap(), expected);
        }
    }

    #[test]
    fn mistakes_and_greed_are_refused() {
        for (expression, words) in [
            ("batch_sise", "did you mean batch_size"),
            ("batch-size", "`_` for `-`"),
            ("1 if true else typo", "typo is unknown"),
            ("[opt.missing]", "no value"),
            ("1 +", "syntax error"),
            ("1.0 / 0", "unable to calculate"),
            ("1e308 * 10", "out of range"),
            ("2 ** 100", "out of range"),
            ("'x' * 99999999", "too much"),
            ("[[0] * 5000] * 5000", "too"),
            ("range(99999)|list|length", "too much"),
        ] {
            assert_refused(&spec(expression), "spec.derivedHyperparameters[1].expression", words);
        }
    }
}
