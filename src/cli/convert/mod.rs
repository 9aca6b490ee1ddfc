//! `muster convert`: another operator's job as a TrainingJob, with a note on all that did not carry over.
//!
//! The result starts its command just where the source did: once in each pod, or once as a driver.

mod devices;
mod elastic;
mod hosts;
mod job_set;
mod mpi_job;
mod node_count;
mod part;
mod pod;
mod pytorch_job;
mod roles;
mod run_policy;
mod train_job;
mod wandb;
mod wandb_arguments;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use kube::Resource;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::part::{Notes, Part};
use super::manifest::{self, Document, Reading};
use super::output;
use crate::api::{TrainingJob, TrainingSweep};
use crate::json::{put, without_nulls};
use crate::plan::{Findings, QUEUE_LABEL, Site};
use crate::stored::LAST_APPLIED;

#[derive(clap::Args)]
pub struct Options {
    /// A manifest, or - for standard input. For a TrainJob, give its runtime too
    #[arg(short, long, value_name = "FILE", required = true, num_args = 1..)]
    filename: Vec<PathBuf>,
    /// The image of a W&B sweep's trials, which its file does not name
    #[arg(long)]
    image: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut reading = Reading::default();
    let documents: Vec<_> = options.filename.iter().flat_map(|file| reading.read_file(file)).collect();
    let (sources, mut jobs) = (Vec::from_iter(documents.iter().map(Document::json)), Vec::new());
    for (document, source) in documents.iter().zip(&sources) {
        let notes = Notes::default();
        let converted = match wandb::is_sweep_file(source) {
            true => {
                wandb::convert(Part::root(document.json_as_in_python(), &notes), options.image.as_deref())
                    .map(Some)
            }
            false => convert(Part::root(source.clone(), &notes), &sources),
        };
        let job = match converted {
            Ok(job) => job,
            // The notes are dropped: most of the document is left over only because it was never reached.
            Err(error) => {
                reading.diagnostics.insert(document.diagnostic("", error.to_string(), true));
                continue;
            }
        };
        for note in notes.take() {
            let message = if note.field.is_empty() { note.message } else { note.to_string() };
            reading.diagnostics.insert(document.diagnostic(&note.field, message, false));
        }
        jobs.extend(job.and_then(|job| checked(job, document, &mut reading)));
    }
    reading.report()?;
    ensure!(!jobs.is_empty(), "there is no PyTorchJob, MPIJob, TrainJob, JobSet or W&B sweep to convert");
    Ok(jobs.into_iter().try_for_each(|yaml| output::print(format!("---\n{yaml}")))?)
}

/// The TrainingJob, or nothing if the document is no job.
fn convert(mut source: Part, documents: &[Value]) -> Result<Option<Value>> {
    let (version, kind) = (source.take("apiVersion"), source.take("kind"));
    let group = version.as_str().and_then(|version| version.split('/').next()).unwrap_or_default();
    let name = source.value["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    let spec = match (group, kind.as_str().unwrap_or_default()) {
        ("kubeflow.org", "PyTorchJob") => pytorch_job::convert(source.part("spec"), &name),
        ("kubeflow.org", "MPIJob") => {
            mpi_job::convert(source.part("spec"), &name, version == "kubeflow.org/v1")
        }
        ("jobset.x-k8s.io", "JobSet") => job_set::convert(source.part("spec"), &name),
        ("trainer.kubeflow.org", "TrainJob") => train_job::convert(source.part("spec"), &name, documents),
        (_, kind) => {
            source.value.take();
            match kind {
                "" => bail!("is not a Kubernetes object: it has no kind"),
                _ if kind.ends_with("TrainingRuntime") => {}
                _ => source.note("kind", format!("a {kind} is not converted, nor printed: keep it as it is")),
            }
            return Ok(None);
        }
    }?;
    source.take("status");
    let mut job = json!({
        "apiVersion": TrainingJob::api_version(&()),
        "kind": TrainingJob::kind(&()),
        "metadata": metadata(source.part("metadata")),
        "spec": spec,
    });
    let queue_label = ["spec", "podTemplate", "metadata", "labels", QUEUE_LABEL];
    let queue = queue_label.iter().fold(&job, |value, key| &value[key]).clone();
    if !queue.is_null() {
        source.note("spec", format!("the pods' label {QUEUE_LABEL} is now the job's, which queues as one"));
        put(&mut job, &queue_label, Value::Null);
        put(&mut job, &["metadata", "labels", QUEUE_LABEL], queue);
    }
    Ok(Some(tidy(without_nulls(&job))))
}

/// Less what a cluster adds to an object.
fn metadata(mut given: Part) -> Value {
    for field in ["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"] {
        given.take(field);
    }
    let mut annotations = given.part("annotations");
    annotations.take(LAST_APPLIED);
    for key in annotations.keys().iter().filter(|key| key.contains("jobset.sigs.k8s.io/")) {
        annotations.skip(
            key,
            "only JobSet's controller reads it. muster gives each TPU slice a node pool by itself",
        );
    }
    let kept = ["name", "generateName", "namespace", "labels"].map(|field| (field, given.take(field)));
    kept.into_iter().chain([("annotations", annotations.rest())]).collect()
}

/// Drops the maps and lists that have been emptied. Deeper in a pod, an empty map has a meaning.
fn tidy(mut job: Value) -> Value {
    let paths = "/metadata/annotations /spec/podTemplate/metadata/labels /spec/podTemplate/metadata/annotations \
        /spec/podTemplate/metadata /spec/podTemplate/spec/containers /spec/podTemplate/spec /spec/podTemplate \
        /spec/resources/limits /spec/resources/requests /spec/resources /spec/failurePolicy /spec/launcher";
    for path in paths.split_whitespace() {
        if job.pointer(path).is_some_and(|value| *value == json!({}) || *value == json!([])) {
            put(&mut job, &Vec::from_iter(path.split('/').skip(1)), Value::Null);
        }
    }
    job
}

/// The result as YAML, if `muster validate` would pass it.
fn checked(result: Value, source: &Document, reading: &mut Reading) -> Option<String> {
    let (mut findings, site) = (Findings::default(), Site::unknown());
    let yaml = match result["kind"] == *TrainingJob::kind(&()) {
        true => manifest::check_and_plan(result.clone(), &site, &mut findings)
            .and_then(|_| yaml_of::<TrainingJob>(result)),
        false => manifest::check_and_plan_sweep(result.clone(), &site, &mut findings)
            .and_then(|_| yaml_of::<TrainingSweep>(result)),
    };
    for (problems, is_error) in [(findings.errors, true), (findings.warnings, false)] {
        let messages = problems.into_iter().map(|problem| format!("in the result, {problem}"));
        reading.diagnostics.extend(messages.map(|message| source.diagnostic("", message, is_error)));
    }
    yaml
}

/// It is for people to keep: its type puts the fields in their usual order, and a script stays a block of lines.
fn yaml_of<Kind: Serialize + DeserializeOwned>(json: Value) -> Option<String> {
    serde_saphyr::to_string(&serde_json::from_value::<Kind>(json).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each job, with its runtime if it has one.
    fn sources() -> [Value; 4] {
        let read = |name: &&str| {
            let path = format!("{}/tests/cli/foreign/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
            manifest::value(&std::fs::read_to_string(path).unwrap()).unwrap()
        };
        let files = [&["pytorch-job"][..], &["mpi-job"], &["job-set"], &["train-job", "runtime"]];
        files.map(|files| files.iter().map(read).collect())
    }

    /// The pointers of all values within this one.
    fn pointers(value: &Value) -> Vec<String> {
        let children: Vec<_> = match value {
            Value::Object(fields) => {
                fields.iter().map(|(key, value)| (key.replace('/', "~1"), value)).collect()
            }
            Value::Array(items) => (0..).map(|index| index.to_string()).zip(items).collect(),
            _ => Vec::new(),
        };
        let within = |(key, child): (String, &Value)| {
            pointers(child).into_iter().chain([String::new()]).map(move |rest| format!("/{key}{rest}"))
        };
        children.into_iter().flat_map(within).collect()
    }

    fn converted(source: &Value, notes: &Notes) -> Result<Option<Value>> {
        convert(Part::root(source[0].clone(), notes), source.as_array().unwrap())
    }

    #[test]
    fn a_new_field_anywhere_in_a_spec_is_either_kept_or_under_a_note_that_it_is_left_out() {
        for source in sources() {
            for pointer in pointers(&source).into_iter().filter(|pointer| pointer.contains("/spec")) {
                let (mut changed, notes) = (source.clone(), Notes::default());
                let Some(Value::Object(fields)) = changed.pointer_mut(&pointer) else { continue };
                // The job's own variable of this name rightly replaces the runtime's.
                if fields.get("value") == Some(&json!("full")) {
                    continue;
                }
                fields.insert("novelty".into(), "1".into());
                let job = converted(&changed, &notes).unwrap().unwrap();
                let path = format!("{}/novelty", &pointer.replace("/1/spec/", "/1/spec/runtimeRef/")[3..]);
                let covers = |field: &str| path.starts_with(&field.replace(['.', '['], "/").replace(']', ""));
                let is_noted =
                    notes.borrow().iter().any(|note| note.field.ends_with("novelty") || covers(&note.field));
                assert!(is_noted || job.to_string().contains("novelty"), "{pointer}");
            }
        }
    }

    #[test]
    fn a_value_of_the_wrong_type_anywhere_gives_a_job_or_an_error() {
        let (mut jobs, mut errors) = (0, 0);
        for source in sources() {
            for pointer in pointers(&source) {
                for wrong in [json!("x"), json!([1]), json!({"a": 1}), json!([]), json!(u64::MAX)] {
                    let mut changed = source.clone();
                    *changed.pointer_mut(&pointer).unwrap() = wrong;
                    *(if converted(&changed, &Notes::default()).is_ok() {
                        &mut jobs
                    } else {
                        &mut errors
                    }) += 1;
                }
            }
        }
        assert!(jobs > 100 && errors > 100);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_script_reads_back_as_it_was(script in "( {0,3}[a-z#:'\"\t-]{0,9}( [a-z]{1,40} ?){0,5}\r?\n{0,2}){1,4}") {
            let job = json!({"spec": {"args": [script], "workingDir": script}});
            prop_assert_eq!(manifest::value(&serde_saphyr::to_string(&job).unwrap()).unwrap(), job);
        }
    }
}
