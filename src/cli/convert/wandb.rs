//! A Weights & Biases sweep file as a TrainingSweep, or as a TrainingJob if nothing in it varies.

use anyhow::{Result, anyhow, bail, ensure};
use kube::Resource;
use serde_json::{Map, Value, json};

use super::part::Part;
use super::wandb_arguments::{Form, as_passed, command, is_huge_float, mixes_numbers};
use crate::api::{Style, TrainingJob, TrainingSweep};
use crate::cli::submit::name::stem;
use crate::json::{items, put, without_nulls};

/// W&B runs a search until someone stops it, but a TrainingSweep needs a limit.
const DEFAULT_TRIALS: u64 = 50;
const PLACEHOLDER_IMAGE: &str = "your-image";

pub fn is_sweep_file(source: &Value) -> bool {
    source.get("kind").is_none() && source.get("parameters").is_some()
}

pub fn convert(mut source: Part, image: Option<&str>) -> Result<Value> {
    if image.is_none() {
        source.note("", format!("it names no image, so the result has {PLACEHOLDER_IMAGE}: give --image"));
    }
    let (command, form) = command(&mut source)?;
    let mut found = Parameters { form, ..Parameters::default() };
    found.read(source.part("parameters"), &[])?;
    let job = json!({
        "image": image.unwrap_or(PLACEHOLDER_IMAGE),
        "command": command,
        "hyperparameters": found.constants,
        "hyperparameterFormat": found.format(),
    });
    for field in ["project", "entity"] {
        source.skip(field, &format!("set WANDB_{} in the job's env", field.to_uppercase()));
    }
    let name =
        source.take("name").as_str().map(stem).filter(|name| !name.is_empty()).unwrap_or("sweep".into());
    let (kind, spec) = if found.swept.is_empty() {
        source.note("parameters", "none of them varies, so the result is one TrainingJob");
        for field in ["method", "metric", "run_cap", "early_terminate"] {
            source.skip(field, "there is nothing to search");
        }
        (TrainingJob::kind(&()), job)
    } else {
        (TrainingSweep::kind(&()), sweep_spec(&mut source, found.swept, job))
    };
    let version = TrainingSweep::api_version(&());
    Ok(without_nulls(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})))
}

fn sweep_spec(source: &mut Part, parameters: Map<String, Value>, job: Value) -> Value {
    let method = source.take("method");
    let mut max_trials = source.number("run_cap");
    if max_trials.is_none() && method != "grid" {
        source.note("method", format!("has no run_cap, so maxTrials is {DEFAULT_TRIALS}"));
        max_trials = Some(DEFAULT_TRIALS);
    }
    let mut metric = source.part("metric");
    let name = metric.take("name");
    let printed = "muster reads metrics from the program's output, not from wandb.log";
    match name.as_str() {
        Some(_) => metric.note("name", format!("must be printed: {printed}")),
        None => source.note("", format!("it names no metric, so the lowest training loss wins: {printed}")),
    }
    let name = name.as_str().unwrap_or("loss").replace(' ', "_");
    let goal = Some(metric.take("goal")).filter(|goal| !goal.is_null()).unwrap_or("minimize".into());
    json!({
        "objective": {"metric": name, "goal": goal, "target": metric.take("target")},
        "method": method,
        "maxTrials": max_trials,
        "earlyStopping": early_stopping(source.part("early_terminate")),
        "parameters": parameters,
        "job": {"spec": job},
    })
}

/// What a file's `parameters` come to.
#[derive(Default)]
struct Parameters {
    form: Option<Form>,
    swept: Map<String, Value>,
    constants: Value,
    switches: Vec<String>,
    floats: Vec<String>,
}

impl Parameters {
    /// `parents` are the keys of the groups around this one.
    fn read(&mut self, mut group: Part, parents: &[&str]) -> Result<()> {
        // Hydra and its like take a group as dotted keys, and any other program takes it as one object.
        let is_flat = self.form.is_some_and(|form| form.style == Style::KeyValue);
        let prefix = if parents.is_empty() { self.form.map_or("", |form| form.prefix) } else { "" };
        for key in group.keys() {
            let (mut given, key) = (group.part(&key), format!("{prefix}{key}"));
            let (path, distribution) = ([parents, &[key.as_str()]].concat(), given.take("distribution"));
            let name = path.join(".");
            let place = if is_flat { vec![name.as_str()] } else { path.clone() };
            if given.value.get("parameters").is_some() {
                if !is_flat {
                    put(&mut self.constants, &place, json!({}));
                }
                if parents.is_empty() && self.form.is_some() {
                    let now = if is_flat { "a dotted key for each value" } else { "JSON" };
                    given.note("", format!("is now passed as {now}, where W&B passes a Python dictionary"));
                }
                self.read(given.part("parameters"), &path)?;
            } else if given.value.get("values").is_some() {
                given.skip("probabilities", "each value is as likely as any other");
                let values = given.take("values");
                ensure!(values.is_array(), "parameters.{name}.values: must be a list, such as [1, 2]");
                let values = self.listed(&given, &place, items(&values).as_slice())?;
                self.swept.insert(name, json!({"values": values}));
            } else if given.value.get("min").or(given.value.get("mu")).is_some()
                || distribution.as_str().is_some_and(|it| it != "constant")
            {
                let range = range(&mut given, distribution.as_str());
                self.swept
                    .insert(name.clone(), range.map_err(|error| anyhow!("parameters.{name}: {error}"))?);
            } else {
                ensure!(given.value.get("value").is_some(), "parameters.{name}: give it a value or values");
                let value = given.take("value");
                let value = self.listed(&given, &place, &[value])?.pop().unwrap_or_default();
                put(&mut self.constants, &place, value);
            }
        }
        Ok(())
    }

    /// One key's values, such that the program gets them as it did. `place` is its path among the hyperparameters.
    fn listed(&mut self, given: &Part, place: &[&str], values: &[Value]) -> Result<Vec<Value>> {
        let name = place.join(".");
        if !values.is_empty() && values.iter().all(is_whole_float) {
            self.floats.push(name.clone());
        }
        let has = |test: fn(&Value) -> bool| values.iter().any(|value| holds(value, test));
        if has(|value| value.as_object().is_some_and(|fields| fields.len() > 1)) {
            given.note("", "the keys of its maps are now in alphabetical order");
        }
        let (Some(form), [_top_level_key]) = (self.form, place) else {
            if mixes_numbers(values) {
                given.note("values", "its whole numbers now all have a point, or none has");
            } else if values == [Value::Null] {
                given.note("", "is left out: a hyperparameter cannot be null");
            }
            if values.iter().any(|value| *value != without_nulls(value)) {
                given.note("", "its keys that are null are left out: a hyperparameter cannot hold them");
            }
            if has(is_huge_float)
                || values.iter().any(|value| !value.is_number() && holds(value, is_whole_float))
            {
                given.note("", "a float in it that is a whole number may now be written as an integer");
            }
            return Ok(values.to_vec());
        };
        if form.has_switches && values.iter().any(Value::is_boolean) {
            ensure!(
                values.iter().all(Value::is_boolean),
                "parameters.{name}: muster cannot make a flag bare for only some values: split the sweep"
            );
            self.switches.push(name);
        }
        Ok(as_passed(values))
    }

    fn format(&self) -> Value {
        // muster would put such a key first, where W&B sorts it with the others.
        let mut keys = self.swept.keys().chain(self.constants.as_object().into_iter().flat_map(Map::keys));
        let first = keys.any(|key| key.starts_with("config")).then_some(json!([]));
        let style = self.form.map_or(Style::None, |form| form.style);
        json!({"style": style, "switches": self.switches, "floats": self.floats, "first": first})
    }
}

/// Whether the value passes the test, or anything within it does.
fn holds(value: &Value, test: fn(&Value) -> bool) -> bool {
    let fields = value.as_object().into_iter().flat_map(Map::values);
    test(value) || items(value).chain(fields).any(|inner| holds(inner, test))
}

fn is_whole_float(value: &Value) -> bool {
    value.is_f64() && value.as_f64().is_some_and(is_whole)
}

fn is_whole(number: f64) -> bool {
    number.fract() == 0.0
}

fn range(given: &mut Part, distribution: Option<&str>) -> Result<Value> {
    let (min, max) = (given.take("min"), given.take("max"));
    let are_whole = min.is_i64() && max.is_i64();
    let distribution = distribution.unwrap_or(if are_whole { "int_uniform" } else { "uniform" });
    let (kind, is_stepped) =
        distribution.strip_prefix("q_").map_or((distribution, false), |kind| (kind, true));
    let (mut min, mut max, log) = match (kind, min.as_f64(), max.as_f64()) {
        ("uniform" | "int_uniform", Some(min), Some(max)) => (min, max, false),
        ("log_uniform_values", Some(min), Some(max)) => (min, max, true),
        // These bounds are exponents.
        ("log_uniform", Some(min), Some(max)) => (min.exp(), max.exp(), true),
        _ => bail!("muster has only uniform and log-uniform ranges: give one, with min and max"),
    };
    let step = is_stepped.then(|| given.take("q").as_f64().unwrap_or(1.0));
    // W&B rounds to multiples of the step, and muster steps from `min`.
    if let Some(step) = step
        .filter(|step| [min, max].iter().any(|bound| (bound / step - (bound / step).round()).abs() > 1e-9))
    {
        // To twelve digits, so that 3 times 0.1 is 0.3.
        let multiple = |times: f64| format!("{:.11e}", times * step).parse().unwrap_or(times * step);
        (min, max) = (multiple((min / step).ceil()), multiple((max / step).floor()));
        given.note("q", format!("the range is now {min} to {max}, its multiples of {step}"));
    }
    let is_integer = kind == "int_uniform" || step.is_some_and(is_whole);
    Ok(
        json!({"min": min, "max": max, "log": log.then_some(true), "integer": is_integer.then_some(true), "step": step}),
    )
}

fn early_stopping(mut given: Part) -> Value {
    if !given.exists() {
        return Value::Null;
    }
    let kind = given.take("type");
    let factor = given.number("eta").unwrap_or(3);
    let from_brackets = |given: &mut Part| {
        Some(given.number("max_iter")? / factor.checked_pow(given.number("s")?.try_into().ok()?)?.max(1))
    };
    let Some(first) = given.number("min_iter").or_else(|| from_brackets(&mut given)) else {
        given.discard("it has neither min_iter, nor max_iter and s");
        return Value::Null;
    };
    if !kind.is_null() && kind != "hyperband" {
        given.note("type", "is taken for hyperband, the only type that converts");
    }
    given.note(
        "",
        "W&B counts how often the metric was logged, and muster counts steps: check earlyStopping.minSteps",
    );
    json!({"minSteps": first.max(1), "factor": factor})
}
