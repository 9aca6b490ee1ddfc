//! Reads manifests as kubectl does, and judges the jobs in them as the API server and the operator would.

mod diagnostic;
mod documents;
mod flags;
mod job;
mod layers;
mod metadata;
mod pod;
mod scalar;
mod schema;
mod source;
mod sweep;
mod tree;
mod yaml;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use kube::Resource;
use serde_json::Value;

pub use self::diagnostic::Diagnostic;
pub use self::documents::Document;
pub use self::job::{check_and_plan, plan};
pub use self::scalar::{is_whole_float, warning as spelling_warning};
pub use self::schema::{fields_named, is_spec_field, is_sweep_field};
pub use self::source::read as read_text;
pub use self::sweep::check_and_plan_sweep;
use self::tree::Budget;
use super::output;
use crate::api::{TrainingJob, TrainingSweep};
use crate::json::{items, put};
use crate::plan::{Findings, Plan, Site};
use crate::suggest::nearest;
use crate::sweep::SweepPlan;

/// Other operators' training jobs, by group and kind. Whoever gives muster one expects more than silence.
const OTHER_JOBS: [(&str, &str); 9] = [
    ("kubeflow.org", "PyTorchJob"),
    ("kubeflow.org", "MPIJob"),
    ("trainer.kubeflow.org", "TrainJob"),
    ("jobset.x-k8s.io", "JobSet"),
    ("kubeflow.org", "TFJob"),
    ("kubeflow.org", "JAXJob"),
    ("ray.io", "RayJob"),
    ("batch.volcano.sh", "Job"),
    ("sagemaker.amazonaws.com", "HyperPodPyTorchJob"),
];
/// How many of those, from the first on, `muster convert` reads.
const CONVERTIBLE: usize = 4;

/// Where the jobs are.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// A manifest, a folder of manifests, or - for standard input
    #[arg(short, long, value_name = "FILE", required = true, num_args = 1..)]
    filename: Vec<PathBuf>,
    /// Also read the folders within a folder
    #[arg(short = 'R', long)]
    recursive: bool,
    /// The operator's settings, to take into account
    #[arg(long, value_name = "FILE")]
    pub site: Option<PathBuf>,
}

/// A job or a sweep as its files have it.
pub struct Manifest {
    /// Each is laid over those before it. There is none if flags alone gave the job.
    layers: Vec<Document>,
    /// What kubectl would send. An edit to it is checked like the rest.
    pub json: Value,
    /// The fields that flags have changed, so that a problem in one is not blamed on a file.
    flagged: Vec<String>,
}

/// A valid manifest.
pub enum Planned {
    Job(Box<Plan>),
    Sweep(Box<SweepPlan>),
}

/// All that was read.
#[derive(Default)]
pub struct Reading {
    pub manifests: Vec<Manifest>,
    /// Objects of other kinds.
    pub skipped: usize,
    pub diagnostics: BTreeSet<Diagnostic>,
    pub site: Site,
}

impl Options {
    /// One job or sweep. Several files that are not one job and other objects are parts of one, as for `submit`.
    pub fn read_one(&self) -> Result<Reading> {
        let reading = self.read(None)?;
        let (found, are_files) = (reading.manifests.len(), self.filename.iter().all(|file| file.is_file()));
        if self.filename.len() < 2 || !are_files || (found == 1 && reading.errors() == 0) {
            ensure!(found < 2, "there are {found} jobs here: give -f one of them");
            return Ok(reading);
        }
        let mut layered = Reading { site: reading.site, ..Reading::from_layers(&self.filename)? };
        layered.give_name();
        Ok(layered)
    }

    /// Each object by itself. But if a file holds only part of a job, the files are one job, as for `submit`.
    pub fn read(&self, namespace: Option<&str>) -> Result<Reading> {
        let mut reading = Reading { site: read_site(self.site.as_deref())?, ..Reading::default() };
        let mut files = Vec::new();
        for path in &self.filename {
            let listed = source::files(path, self.recursive)
                .with_context(|| format!("cannot list {}", path.display()))?;
            files.extend(listed.into_iter().map(|file| (reading.read_file(&file), file)));
        }
        let documents = || files.iter().flat_map(|(documents, _)| documents);
        let parts = documents().filter(|document| document.is_part()).count();
        // Merging two whole jobs would hide the first one's faults.
        let are_layers = parts > 0
            && documents().count() - parts < 2
            && files.iter().all(|(documents, file)| documents.len() < 2 && self.filename.contains(file));
        if !are_layers {
            files.into_iter().flat_map(|(documents, _)| documents).for_each(|it| reading.add_object(it));
        } else if reading.errors() == 0 {
            reading.manifests.push(layers::merge(files)?);
            reading.give_name();
        }
        let empty = reading.manifests.is_empty() && reading.skipped == 0 && reading.diagnostics.is_empty();
        ensure!(
            !empty,
            "no objects were given: -f takes a manifest, or a folder of .yaml, .yml and .json files"
        );
        reading.place_jobs(namespace);
        Ok(reading)
    }
}

/// The operator's settings, as the chart writes them. With no file or an empty one, the defaults.
pub fn read_site(path: Option<&Path>) -> Result<Site> {
    let Some(path) = path else { return Ok(Site::default()) };
    let read = || -> Result<Option<Site>> {
        serde_path_to_error::deserialize(value(&source::read(path)?)?).map_err(|error| anyhow!("{error}"))
    };
    let site = read().with_context(|| format!("cannot read the site settings in {}", path.display()))?;
    Ok(site.unwrap_or_default())
}

/// One YAML value, read as it would be in a manifest.
pub fn value(text: &str) -> Result<Value> {
    Ok(yaml::read(text, 0, yaml::Syntax::Yaml, &mut Budget::default())
        .map_err(|error| anyhow!("line {} {}", error.line, error.message))?
        .json())
}

impl Reading {
    /// The documents of a file, with each item of a List as one. What cannot be read joins the diagnostics.
    pub fn read_file(&mut self, path: &Path) -> Vec<Document> {
        let file = if path == "-" { "<stdin>".into() } else { path.display().to_string() };
        let mut refuse = |line, message| {
            self.diagnostics.insert(Diagnostic { file: file.clone(), line, is_error: true, message });
        };
        let text = source::read(path).map_err(|error| refuse(None, error.to_string())).unwrap_or_default();
        let roots = documents::read(&text).into_iter();
        let roots =
            roots.filter_map(|root| root.map_err(|error| refuse(Some(error.line), error.message)).ok());
        roots.filter(|root| !root.is_null()).flat_map(|root| Document::each(&file, root)).collect()
    }

    /// Stands in for the name that `submit` would make up.
    fn give_name(&mut self) {
        for job in self.manifests.iter_mut().filter(|job| job.json["metadata"]["name"].is_null()) {
            put(&mut job.json, &["metadata", "name"], "job".into());
        }
    }

    fn add_object(&mut self, document: Document) {
        match classify(&document) {
            Class::Ours => {
                let mut json = document.json();
                put(&mut json, &["status"], Value::Null);
                self.manifests.push(Manifest { layers: vec![document], json, flagged: Vec::new() });
            }
            Class::Other(warning) => {
                self.skipped += 1;
                self.diagnostics.extend(warning.map(|warning| document.diagnostic("kind", warning, false)));
            }
            Class::Faulty(field, message) => {
                self.diagnostics.insert(document.diagnostic(field, message, true));
            }
        }
    }

    /// Applies `--namespace`, and finds jobs that would replace each other.
    pub fn place_jobs(&mut self, namespace: Option<&str>) {
        let mut seen = HashMap::new();
        for job in &mut self.manifests {
            let is_sweep = job.is_sweep();
            let Some(metadata) = job.json.get_mut("metadata").and_then(Value::as_object_mut) else {
                continue;
            };
            let mut findings = Findings::default();
            if let Some(wanted) = namespace
                && *metadata.entry("namespace").or_insert(wanted.into()) != wanted
            {
                findings
                    .refuse("metadata.namespace", format!("differs from --namespace {wanted}: remove one"));
            }
            let place = job.layers.first().map(Document::place).unwrap_or_default();
            if let Some(name) = metadata.get("name")
                && let Some(other) =
                    seen.insert((is_sweep, metadata.get("namespace").cloned(), name.clone()), place)
            {
                findings.warn("metadata.name", format!("the job at {other} has the same name: rename one"));
            }
            self.diagnostics.extend(job.locate(findings));
        }
    }

    /// The plans of the valid jobs. What is wrong with the others joins the diagnostics.
    pub fn plan(&mut self) -> Vec<Planned> {
        let mut plans = Vec::new();
        for job in &self.manifests {
            let mut findings = Findings::default();
            let floats = items(&job.spec()["hyperparameterFormat"]["floats"]).take(1000);
            let mut floats: Vec<_> = floats.filter_map(Value::as_str).collect();
            let planned = match job.is_sweep() {
                true => check_and_plan_sweep(job.json.clone(), &self.site, &mut findings)
                    .map(|it| Planned::Sweep(it.into())),
                false => check_and_plan(job.json.clone(), &self.site, &mut findings)
                    .map(|it| Planned::Job(it.into())),
            };
            if let Some(Planned::Sweep(plan)) = &planned {
                floats.extend(plan.space.floats());
            }
            let refused: BTreeSet<_> = findings.errors.iter().map(|error| error.field.clone()).collect();
            findings.warnings.retain(|warning| !refused.contains(&warning.field));
            self.diagnostics.extend(job.layers.iter().flat_map(|layer| layer.warnings(&floats, &refused)));
            self.diagnostics.extend(job.locate(findings));
            plans.extend(planned);
        }
        plans
    }

    pub fn errors(&self) -> usize {
        self.diagnostics.iter().filter(|diagnostic| diagnostic.is_error).count()
    }

    /// Writes the problems to standard error, and fails if any is an error.
    pub fn report(&self) -> Result<()> {
        self.diagnostics.iter().for_each(|diagnostic| output::print_stderr(diagnostic.show()));
        ensure!(self.errors() == 0, "found {}", output::count(self.errors(), "error"));
        Ok(())
    }

    /// The plans of all jobs, for a command that needs them all valid. Problems go to standard error.
    pub fn valid_plans(&mut self) -> Result<Vec<Planned>> {
        let plans = self.plan();
        self.report()?;
        ensure!(!plans.is_empty(), "there is no TrainingJob among {}", output::count(self.skipped, "object"));
        Ok(plans)
    }
}

impl Manifest {
    pub fn is_sweep(&self) -> bool {
        self.json["kind"] == *TrainingSweep::kind(&())
    }

    /// Whether only `submit` could apply it, since a file of it has no `kind`.
    pub fn has_parts(&self) -> bool {
        self.layers.iter().any(Document::is_part)
    }

    fn spec_pointer(&self) -> &'static str {
        if self.is_sweep() { "/spec/job/spec" } else { "/spec" }
    }

    /// The spec of the job, or of a sweep's.
    pub fn spec(&self) -> &Value {
        self.json.pointer(self.spec_pointer()).unwrap_or(&Value::Null)
    }

    /// The same, to edit.
    pub fn spec_mut(&mut self) -> Option<&mut Value> {
        let pointer = self.spec_pointer();
        self.json.pointer_mut(pointer).filter(|spec| spec.is_object())
    }

    /// Makes a job the job of a sweep that has nothing else yet.
    pub fn wrap_in_sweep(&mut self) {
        self.json = layers::as_sweep(self.json.take());
    }

    /// Makes a sweep its job alone, under the sweep's name.
    pub fn unwrap_sweep(&mut self) {
        if self.is_sweep() {
            let spec = self.spec().clone();
            (self.json["kind"], self.json["spec"]) = (TrainingJob::kind(&()).into(), spec);
        }
    }

    fn locate(&self, Findings { errors, warnings }: Findings) -> Vec<Diagnostic> {
        let errors = errors.iter().map(|error| layers::locate(self, error, true));
        errors.chain(warnings.iter().map(|warning| layers::locate(self, warning, false))).collect()
    }
}

/// What a document is.
enum Class {
    Ours,
    /// With a warning, if it is another operator's job.
    Other(Option<String>),
    /// With the field at fault, and the message.
    Faulty(&'static str, String),
}

fn classify(document: &Document) -> Class {
    let (our_version, our_kind) = (TrainingJob::api_version(&()), TrainingJob::kind(&()));
    let (Some(version), Some(kind)) = (document.text("apiVersion"), document.text("kind")) else {
        let start = format!("`apiVersion: {our_version}` and `kind: {our_kind}`");
        let or =
            if document.is_part() { ". If it is part of one, give -f only that job's files" } else { "" };
        return Class::Faulty("", format!("is not a Kubernetes object: a job has {start}{or}"));
    };
    let is_ours = kind == our_kind || kind == TrainingSweep::kind(&());
    let group = version.split('/').next().unwrap_or_default();
    let like_our_group = nearest(group, [&*TrainingJob::group(&()), "muster.io", "muster"]).is_some();
    if !(like_our_group || (is_ours && !group.contains('.'))) {
        let fix = match OTHER_JOBS.iter().position(|other| *other == (group, kind)) {
            Some(..CONVERTIBLE) => "`muster convert` rewrites it as a TrainingJob",
            Some(_) => "rewrite it as a TrainingJob, as docs/migrating.md shows",
            None => return Class::Other(None),
        };
        Class::Other(Some(format!("muster skips a {kind}: {fix}")))
    } else if version != our_version {
        Class::Faulty("apiVersion", format!("apiVersion: must be {our_version}"))
    } else if !is_ours {
        Class::Faulty("kind", format!("kind: must be {our_kind} or {}", TrainingSweep::kind(&())))
    } else {
        Class::Ours
    }
}
