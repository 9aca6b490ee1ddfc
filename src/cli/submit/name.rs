//! The name and the metadata of a job that is new, even if its file is an export of an old one.

use std::path::Path;

use serde_json::Value;

use crate::api::{HOLD_ANNOTATION, RESTART_ANNOTATION, STOPPED_ANNOTATION, SWEEP_LABEL};
use crate::cli::manifest::Manifest;
use crate::json::put;
use crate::stored::LAST_APPLIED;

/// It leaves room for the suffix, and for a trial's number.
const MAX_STEM: usize = 50;

/// Five characters that spell no word, as in the names that Kubernetes makes.
pub fn random_suffix() -> String {
    let pick = |_| fastrand::choice(b"bcdfghjklmnpqrstvwxz2456789").map(|byte| char::from(*byte));
    (0..5).filter_map(pick).collect()
}

/// The name in the file, or else that of the code's folder or the script, with a random suffix.
pub fn fresh(manifest: &Manifest, code: Option<&Path>) -> String {
    let written =
        ["name", "generateName"].map(|field| manifest.json["metadata"][field].as_str().map(str::to_owned));
    let folder =
        code.and_then(|folder| Some(folder.canonicalize().ok()?.file_name()?.to_string_lossy().into()));
    let script = crate::json::items(&manifest.spec()["command"])
        .find_map(|word| Some(word.as_str()?.strip_suffix(".py")?.rsplit('/').next()?.to_owned()));
    let mut stems = written.into_iter().chain([folder, script]).flatten().map(|text| stem(&text));
    format!("{}-{}", stems.find(|stem| !stem.is_empty()).unwrap_or("job".into()), random_suffix())
}

/// Any text as the start of a name.
pub fn stem(text: &str) -> String {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = Vec::from_iter(words).join("-").to_lowercase();
    stem.truncate(MAX_STEM);
    stem.trim_end_matches('-').into()
}

/// Names the job, and drops what a cluster has added to it.
pub fn make_new(job: &mut Value, name: &str) {
    put(job, &["status"], Value::Null);
    // Only an export has a UID, and its `suspend` was meant for the old job.
    if job["metadata"].get("uid").is_some() {
        put(job, &["spec", "suspend"], Value::Null);
    }
    if job["metadata"].is_null() || job["metadata"].is_object() {
        job["metadata"]["name"] = name.into();
    }
    let Some(metadata) = job["metadata"].as_object_mut() else { return };
    // An export's owner would take the new job for its own.
    if metadata.contains_key("uid") {
        metadata.retain(|field, _| ["name", "namespace", "labels", "annotations"].contains(&field.as_str()));
    }
    metadata.remove("generateName");
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        let dropped = [LAST_APPLIED, RESTART_ANNOTATION, HOLD_ANNOTATION, STOPPED_ANNOTATION];
        annotations.retain(|key, _| !dropped.contains(&key.as_str()));
    }
    if let Some(Value::Object(labels)) = metadata.get_mut("labels") {
        labels.remove(SWEEP_LABEL);
    }
}
