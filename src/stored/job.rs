//! A job whose spec and status stay raw JSON, since one job that failed to parse would fail its whole list.

use std::hash::{DefaultHasher, Hash, Hasher};

use kube::core::ObjectMeta;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{backup, lean_metadata};
use crate::api::{HOLD_ANNOTATION, RESTART_ANNOTATION, STOPPED_ANNOTATION, TrainingJob, TrainingJobStatus};
use crate::digest::digest;
use crate::lifecycle::{Job, Restore, seconds};
use crate::plan::{self, Controls, Plan, Problem, Site};
use crate::sweep::TrialJob;

/// The most that a job's spec and metadata may take in the operator's store.
const MAX_HELD_BYTES: usize = 32 << 10;
/// What a label, an annotation or an owner reference takes beyond its text.
const ENTRY_BYTES: usize = 150;

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = TrainingJob)]
pub struct StoredJob {
    #[serde(deserialize_with = "lean_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Box<RawValue>,
    #[serde(default)]
    status: Box<RawValue>,
    /// Its footprint before it was trimmed, if it was.
    #[serde(skip)]
    trimmed: Option<Footprint>,
}

/// What a job's spec and metadata cost, and what tells their versions apart.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// With the spec as JSON.
    pub bytes: usize,
    /// An estimate, with the spec parsed.
    pub parsed_bytes: usize,
    /// It changes with all that a plan is made from, and not with the status.
    pub revision: u64,
}

impl Footprint {
    /// Whether the operator keeps the job [trimmed](StoredJob::trim).
    pub fn is_large(self) -> bool {
        self.bytes > MAX_HELD_BYTES
    }
}

/// What a decision needs of a spec, even of one that does not plan.
#[derive(Clone, Debug)]
pub struct SpecSummary {
    hash: String,
    controls: Controls,
    restore: Option<Restore>,
}

impl AsRef<ObjectMeta> for StoredJob {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

impl StoredJob {
    pub fn namespace(&self) -> Option<&str> {
        self.metadata.namespace.as_deref()
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn footprint(&self) -> Footprint {
        if let Some(footprint) = self.trimmed {
            return footprint;
        }
        let ObjectMeta { uid, generation, labels, annotations, owner_references, .. } = &self.metadata;
        let entries = [labels, annotations].into_iter().flatten().flatten();
        let entries = entries.map(|(key, value)| key.len() + value.len());
        let owners = owner_references
            .iter()
            .flatten()
            .map(|owner| owner.api_version.len() + owner.kind.len() + owner.name.len() + owner.uid.len());
        let bytes =
            self.spec.get().len() + entries.chain(owners).map(|text| text + ENTRY_BYTES).sum::<usize>();
        // Once parsed, even a map of one key takes some 700 bytes, and each further value some 50.
        let count = |sign| self.spec.get().matches(sign).count();
        let parsed_bytes = bytes + 700 * count('{') + 50 * (count(',') + count('['));
        let mut hasher = DefaultHasher::new();
        (uid, generation, labels, annotations).hash(&mut hasher);
        Footprint { bytes, parsed_bytes, revision: hasher.finish() }
    }

    /// Drops the bulk of a large job, so that the operator's memory does not grow with what users store.
    pub fn trim(mut self) -> Self {
        let footprint = self.footprint();
        if footprint.is_large() {
            self.trimmed = Some(footprint);
            self.spec = Box::default();
            self.metadata.owner_references = None;
            self.metadata.labels = None;
            if let Some(annotations) = &mut self.metadata.annotations {
                annotations.retain(|key, _| [RESTART_ANNOTATION, STOPPED_ANNOTATION].contains(&&**key));
            }
        }
        self
    }

    /// If so, it must be read again for [`Self::spec_summary`] and [`Self::plan`].
    pub fn is_trimmed(&self) -> bool {
        self.trimmed.is_some()
    }

    pub fn spec_summary(&self) -> SpecSummary {
        let text = self.spec.get();
        let spec = plan::check_bulk(text).ok().and_then(|()| serde_json::from_str::<Value>(text).ok());
        let hash = spec.map_or_else(|| digest(text, 16), |spec| plan::spec_hash(&spec));
        let restore = backup::restore(&self.metadata, &hash);
        SpecSummary { hash, controls: self.read_spec(), restore }
    }

    /// The part of the spec that this type reads, or its default if the spec does not fit it.
    pub fn read_spec<T: DeserializeOwned + Default>(&self) -> T {
        serde_json::from_str(self.spec.get()).unwrap_or_default()
    }

    /// A status that cannot be read is taken for none yet.
    pub fn as_trial(&self) -> TrialJob {
        let status: TrainingJobStatus = serde_json::from_str(self.status.get()).unwrap_or_default();
        let is_held = self.metadata.annotations.as_ref().is_some_and(|all| all.contains_key(HOLD_ANNOTATION));
        let is_current = Some(status.observed_generation) == self.metadata.generation;
        TrialJob::new(&status, self.read_spec::<Controls>().suspend, is_held, is_current)
    }

    /// Whether its gang is waiting for a replacement.
    pub fn is_replacing(&self) -> bool {
        serde_json::from_str::<TrainingJobStatus>(self.status.get())
            .is_ok_and(|status| status.progress.replacing_time.is_some())
    }

    pub fn summary(&self) -> serde_json::Result<Job> {
        self.summary_with(self.spec_summary())
    }

    /// It fails on a status that a later operator wrote and this one cannot read: guessing could rerun the job.
    pub fn summary_with(&self, spec: SpecSummary) -> serde_json::Result<Job> {
        let status: TrainingJobStatus =
            serde_json::from_str::<Option<_>>(self.status.get())?.unwrap_or_default();
        let annotation = |key| self.metadata.annotations.as_ref()?.get(key);
        Ok(Job {
            uid: self.metadata.uid.clone().unwrap_or_default(),
            generation: self.metadata.generation.unwrap_or_default(),
            creation_time: seconds(&self.metadata.creation_timestamp).unwrap_or_default(),
            spec_hash: spec.hash,
            restart_request: annotation(RESTART_ANNOTATION).map(|value| value.chars().take(256).collect()),
            is_stopped_by_sweep: annotation(STOPPED_ANNOTATION).is_some(),
            restore: if status.phase.is_none() { spec.restore } else { None },
            controls: spec.controls,
            status,
        })
    }

    /// The plan at this size, or else at the wanted one.
    pub fn plan(&self, run: u32, size: Option<u32>, site: &Site) -> Result<Plan, Vec<Problem>> {
        plan::plan_at(&self.parse()?, run, size, site)
    }

    /// The job, without its status.
    pub fn parse(&self) -> Result<TrainingJob, Vec<Problem>> {
        plan::check_bulk(self.spec.get()).map_err(|problem| vec![problem])?;
        let spec = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(self.spec.get()));
        let spec = spec.map_err(|error| {
            let field: Vec<_> = error.path().iter().take(3).map(ToString::to_string).collect();
            let message = error.inner().to_string();
            let message = match message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message) {
                "recursion limit exceeded" => "is nested too deep: flatten it",
                other => other,
            };
            let field = format!("spec.{}", field.join(".")).replace(".[", "[");
            vec![Problem { field, message: message.into() }]
        })?;
        Ok(TrainingJob { metadata: self.metadata.clone(), spec, status: None })
    }
}

#[cfg(test)]
mod tests {
    use kube::core::WatchEvent;

    use super::*;

    fn watched(spec: &str) -> StoredJob {
        let deep = format!("{}1{}", r#"{"f":"#.repeat(500), "}".repeat(500));
        let metadata = format!(r#"{{"name":"a","managedFields":[{{"fieldsV1":{deep}}}]}}"#);
        let spec = spec.replace("DEEP", &deep);
        let event = format!(r#"{{"type":"ADDED","object":{{"metadata":{metadata},"spec":{spec}}}}}"#);
        let WatchEvent::Added(job) = serde_json::from_str(&event).unwrap() else { panic!("not added") };
        job
    }

    #[test]
    fn a_job_that_cannot_be_parsed_fails_alone_and_names_the_field() {
        for (spec, problem) in [
            (r#"{"image":"i","hyperparameters":DEEP}"#, "spec.hyperparameters.f.f: is nested too deep"),
            (r#"{"image":"i","resources":{"limits":{"cpu":[]}}}"#, "spec.resources.limits.cpu: invalid type"),
        ] {
            let job = watched(spec);
            assert_eq!(job.summary().unwrap().run(), 1);
            let found = job.plan(1, None, &Site::default()).unwrap_err()[0].to_string();
            assert!(found.starts_with(problem), "{found}");
        }
    }

    #[test]
    fn a_large_job_keeps_only_the_annotations_that_decisions_read() {
        let mut annotations = serde_json::json!({RESTART_ANNOTATION: "1"});
        for index in 0..50 {
            annotations[format!("muster.dev/{index}")] = "x".repeat(4000).into();
        }
        let job = serde_json::json!({"metadata": {"annotations": annotations}}).to_string();
        let job = serde_json::from_str::<StoredJob>(&job).unwrap().trim();
        assert!(serde_json::to_string(&job.metadata).unwrap().len() < MAX_HELD_BYTES);
        assert_eq!(job.summary().unwrap().restart_request.as_deref(), Some("1"));
    }
}
