//! One job from several files, each laid over those before it.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kube::Resource;
use serde_json::{Value, json};

use super::{Diagnostic, Document, Manifest, Reading};
use crate::api::{TrainingJob, TrainingSweep};
use crate::json::{items, merged, put, without_nulls};
use crate::plan::Problem;

/// The lists of a spec that merge, with the place of each item's key.
const KEYED_LISTS: [(&str, &str); 5] = [
    ("env", "/name"),
    ("volumes", "/name"),
    ("volumeMounts", "/mountPath"),
    ("volumeClaimTemplates", "/metadata/name"),
    ("derivedHyperparameters", "/name"),
];

impl Reading {
    /// Reads one job. A file may hold any part of it, and so needs no `apiVersion` or `kind`.
    pub fn from_layers(files: &[PathBuf]) -> Result<Self> {
        let mut reading = Self::default();
        let files = Vec::from_iter(files.iter().map(|file| (reading.read_file(file), file.clone())));
        if reading.errors() > 0 {
            reading.report()?;
        }
        reading.manifests.push(merge(files)?);
        Ok(reading)
    }
}

/// One job, from each file's documents and its path.
pub(super) fn merge(files: Vec<(Vec<Document>, PathBuf)>) -> Result<Manifest> {
    let version = TrainingJob::api_version(&());
    let mut json = json!({"apiVersion": version, "kind": TrainingJob::kind(&()), "spec": {}});
    let mut layers = Vec::new();
    for (mut documents, file) in files {
        let name = file.display();
        ensure!(
            documents.len() < 2,
            "{name} holds several objects: give one job, and apply the rest with kubectl"
        );
        let document = documents.pop().with_context(|| format!("{name} is empty"))?;
        let mut layer = document.json();
        let is_job = document
            .text("kind")
            .is_none_or(|kind| [TrainingJob::kind(&()), TrainingSweep::kind(&())].contains(&kind.into()));
        ensure!(layer.is_object() && is_job, "{name} is no part of a TrainingJob: try `muster convert`");
        match (is_sweep(&json), is_sweep(&layer)) {
            (false, true) => json = as_sweep(json),
            (true, false) => layer = as_sweep(layer),
            _ => {}
        }
        lay_over(&mut json, layer, "");
        layers.push(document);
    }
    ensure!(json["apiVersion"] == *version, "apiVersion must be {version}");
    put(&mut json, &["status"], Value::Null);
    Ok(Manifest { layers, json, flagged: Vec::new() })
}

fn is_sweep(layer: &Value) -> bool {
    layer["kind"] == *TrainingSweep::kind(&())
        || ["parameters", "objective", "job"].iter().any(|field| layer["spec"].get(field).is_some())
}

/// Part of a job as part of a sweep's, so that a team's file serves both. Its labels may name a queue.
pub(super) fn as_sweep(mut layer: Value) -> Value {
    let metadata =
        json!({"labels": layer["metadata"]["labels"], "annotations": layer["metadata"]["annotations"]});
    let job = json!({"metadata": without_nulls(&metadata), "spec": layer["spec"].take()});
    (layer["kind"], layer["spec"]) = (TrainingSweep::kind(&()).into(), json!({"job": without_nulls(&job)}));
    layer
}

/// Maps merge key by key, and the lists of [`KEYED_LISTS`] item by item. Anything else is replaced whole.
fn lay_over(base: &mut Value, over: Value, path: &str) {
    let path = path.strip_prefix(".spec.job").filter(|rest| rest.starts_with(".spec")).unwrap_or(path);
    let list_key = KEYED_LISTS.iter().find(|(list, _)| path.strip_prefix(".spec.") == Some(list));
    match (base, over, list_key) {
        (base, over, _) if path == ".spec.podTemplate" => *base = merged(&[base, &over]),
        // A list of values and a range would not go together.
        (base, over, _) if path.starts_with(".spec.parameters.") => *base = over,
        (Value::Object(base), Value::Object(over), _) => {
            for (key, value) in over {
                let path = format!("{path}.{key}");
                lay_over(base.entry(key).or_insert(Value::Null), value, &path);
            }
        }
        // An item keeps its place, since a later variable or expression may refer to it.
        (Value::Array(base), Value::Array(over), Some((_, key))) => {
            let places =
                base.iter().enumerate().rev().map(|(index, item)| (item.pointer(key).cloned(), index));
            let places = HashMap::<_, _>::from_iter(places);
            for item in over {
                match places.get(&item.pointer(key).cloned()) {
                    Some(place) => base[*place] = item,
                    None => base.push(item),
                }
            }
        }
        (Value::Array(base), Value::Array(mut over), None) if path == ".spec.envFrom" => {
            let later = HashSet::<_>::from_iter(&over);
            base.retain(|source| !later.contains(source));
            base.append(&mut over);
        }
        (base, over, _) => *base = over,
    }
}

/// Puts a problem in the last file that has the most of its field's path, unless a flag has set that field.
pub(super) fn locate(job: &Manifest, problem: &Problem, is_error: bool) -> Diagnostic {
    // A file may hold a job that flags or other files have made a sweep's.
    let in_job = problem.field.strip_prefix("spec.job.");
    let fields = job.layers.iter().rev().map(|layer| {
        match (in_job, layer.root.get("spec").and_then(|spec| spec.get("job"))) {
            (Some(field), None) => (layer, field_within(&layer.json(), &job.json["spec"]["job"], field)),
            _ if job.layers.len() == 1 => (layer, problem.field.clone()),
            _ => (layer, field_within(&layer.json(), &job.json, &problem.field)),
        }
    });
    let is_flagged = job.is_flagged(&problem.field);
    // Flags alone can make a job a sweep.
    let is_sweeps_own = job.is_sweep() && in_job.is_none() && problem.field.starts_with("spec.");
    let fields = fields.filter(|(layer, _)| !is_flagged && (!is_sweeps_own || is_sweep(&layer.json())));
    match fields.min_by_key(|(layer, field)| layer.root.nearest(field).1.len()) {
        Some((layer, field)) => layer.diagnostic(&field, problem.to_string(), is_error),
        None => Diagnostic { file: "<flags>".into(), line: None, is_error, message: problem.to_string() },
    }
}

/// An item of a merged list has another index in its own file, and none in the others.
fn field_within(layer: &Value, whole: &Value, field: &str) -> String {
    let moved = || {
        let (list, rest) = field.strip_prefix("spec.")?.split_once('[')?;
        let (index, rest) = rest.split_once(']')?;
        let item = whole["spec"].get(list)?.get(index.parse::<usize>().ok()?)?;
        let index = items(&layer["spec"][list]).position(|own| own == item).unwrap_or(usize::MAX);
        Some(format!("spec.{list}[{index}]{rest}"))
    };
    moved().unwrap_or_else(|| field.into())
}
