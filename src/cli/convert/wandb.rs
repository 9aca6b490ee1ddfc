//! A Weights & Biases sweep file as a TrainingSweep.

use anyhow::{Context, Result, anyhow, bail};
use kube::Resource;
use serde_json::{Map, Value, json};

use super::part::Part;
use crate::api::TrainingSweep;
use crate::cli::setting::keep_point;
use crate::cli::submit::name::stem;
use crate::json::{put, without_nulls};
use crate::protocol::escape;

/// W&B runs a search until someone stops it, but a TrainingSweep needs a limit.
const DEFAULT_TRIALS: u64 = 50;
const PLACEHOLDER_IMAGE: &str = "your-image";

pub fn is_sweep_file(source: &Value) -> bool {
    source.get("kind").is_none() && source.get("parameters").is_some()
}

pub fn convert(mut source: Part, image: Option<&str>) -> Result<Value> {
    if image.is_none() {
        source.note(
            "",
            format!("it names no image, so spec.job.spec.image is {PLACEHOLDER_IMAGE}: give --image"),
        );
    }
    let mut job = json!({"image": image.unwrap_or(PLACEHOLDER_IMAGE)});
    command(&mut source, &mut job)?;
    let mut parameters = Map::new();
    read_parameters(source.part("parameters"), &[], &mut parameters, &mut job)?;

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
    let spec = json!({
        "objective": {"metric": name, "goal": goal, "target": metric.take("target")},
        "method": method,
        "maxTrials": max_trials,
        "earlyStopping": early_stopping(source.part("early_terminate")),
        "parameters": parameters,
        "job": {"spec": job},
    });
    for field in ["project", "entity"] {
        source.skip(field, &format!("set WANDB_{} in the job's env", field.to_uppercase()));
    }
    let name =
        source.take("name").as_str().map(stem).filter(|name| !name.is_empty()).unwrap_or("sweep".into());
    let (version, kind) = (TrainingSweep::api_version(&()), TrainingSweep::kind(&()));
    Ok(without_nulls(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})))
}

fn command(source: &mut Part, job: &mut Value) -> Result<()> {
    let program = source.take("program");
    let given = source.list("command").into_iter().map(Part::rest);
    let mut words = Vec::from_iter(given.map(|word| word.as_str().map_or(word.to_string(), str::to_owned)));
    if words.is_empty() {
        words = ["${interpreter}", "${program}", "${args}"].map(String::from).into();
    }
    let (mut command, mut style) = (Vec::new(), None);
    for word in &words {
        match word.as_str() {
            "${env}" => continue,
            "${args}" => style = Some("Equals"),
            "${args_no_hyphens}" => style = Some("Hydra"),
            "${args_no_equals}" => style = Some("Flags"),
            "${args_no_boolean_flags}" => {
                source.note("command", "list the keys that are bare flags in hyperparameterFormat.switches");
                style = Some("Equals");
            }
            "${args_json}" => command.push("$(MUSTER_HYPERPARAMETERS)".into()),
            "${interpreter}" => command.push("python".into()),
            "${program}" => {
                command.push(escape(program.as_str().context("program is missing: name the script")?))
            }
            _ if word.contains("${") => bail!("command: muster has nothing like {word}: write it out"),
            _ => command.push(escape(word)),
        }
        if style.is_some() && !word.starts_with("${args") {
            source.note("command", "the hyperparameters now come last");
        }
    }
    if style.is_none() && !words.iter().any(|word| word == "${args_json}") {
        source.note(
            "command",
            "passes no arguments, and wandb.config is not filled: read $MUSTER_HYPERPARAMETERS",
        );
    } else {
        source.note("program", "must read its arguments, since muster does not fill wandb.config");
    }
    job["command"] = json!(command);
    job["hyperparameterFormat"] = json!({"style": style.unwrap_or("None")});
    Ok(())
}

/// Constants go to the job, and the others to `parameters`. `parents` are the keys of the groups around them.
fn read_parameters(
    mut group: Part,
    parents: &[&str],
    parameters: &mut Map<String, Value>,
    job: &mut Value,
) -> Result<()> {
    for key in group.keys() {
        let (mut given, path) = (group.part(&key), [parents, &[key.as_str()]].concat());
        let (in_job, distribution) = ([&["hyperparameters"], &path[..]].concat(), given.take("distribution"));
        let name = path.join(".");
        if given.value.get("parameters").is_some() {
            put(job, &in_job, json!({}));
            read_parameters(given.part("parameters"), &path, parameters, job)?;
        } else if given.value.get("values").is_some() {
            given.skip("probabilities", "each value is as likely as any other");
            parameters.insert(name, json!({"values": given.take("values")}));
        } else if given.value.get("min").or(given.value.get("mu")).is_some()
            || distribution.as_str().is_some_and(|it| it != "constant")
        {
            let range = range(&mut given, distribution.as_str());
            parameters.insert(name.clone(), range.map_err(|error| anyhow!("parameters.{name}: {error}"))?);
        } else {
            let value = given.take("value");
            if value.as_f64().is_some_and(|number| value.is_f64() && number.fract() == 0.0) {
                keep_point(job, &name);
            }
            put(job, &in_job, value);
        }
    }
    Ok(())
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
    let is_whole = kind == "int_uniform" || step.is_some_and(|step| step.fract() == 0.0);
    Ok(
        json!({"min": min, "max": max, "log": log.then_some(true), "integer": is_whole.then_some(true), "step": step}),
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
