//! `--set`: an edit to a job's spec from the command line.

use serde_json::{Value, json};

use super::manifest::{self, Manifest};
use super::output;
use crate::json::{items, put};
use crate::suggest::{nearest, one_of};

const MAX_KEY: usize = 256;
/// The fields that need no `spec.`. The list is closed: a new name here would take over someone's hyperparameter.
const BARE_FIELDS: &str = "image command args env envFrom resources workingDir code setup volumes \
    volumeClaimTemplates volumeMounts replicas elastic accelerator launcher hyperparameters derivedHyperparameters \
    hyperparameterFormat podTemplate scheduling metrics logs failurePolicy suspend activeDeadlineSeconds \
    podTTLSecondsAfterFinished ttlSecondsAfterFinished updatePolicy";
const METADATA_FIELDS: [&str; 4] = ["name", "namespace", "labels", "annotations"];
/// The fields that hold text under keys which may have dots.
const TEXT_MAPS: [&str; 4] = ["env", "labels", "annotations", "nodeSelector"];

#[derive(clap::Args)]
#[group(skip)]
pub struct Settings {
    /// Change a hyperparameter (epochs=1), a field (spec.accelerator.count=2) or a variable (env.NAME=text)
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    set: Vec<Setting>,
}

impl Settings {
    /// Also says what may be a mistake.
    pub fn apply(&self, manifest: &mut Manifest) {
        let apply =
            |manifest: &mut Manifest| Vec::from_iter(self.set.iter().flat_map(|it| it.apply(manifest)));
        for remark in manifest.change_by_flag(apply) {
            match remark {
                Remark::Note(text) => output::note(text),
                Remark::Warning(text) => output::print_message(output::WARNING, "warning", text),
            }
        }
    }
}

enum Remark {
    Note(String),
    Warning(String),
}

/// One `--set`.
#[derive(Clone)]
struct Setting {
    key: String,
    typed: String,
    /// What was typed, read as YAML.
    value: Value,
}

/// What a key names, with its path from the manifest's root, the job's spec or its hyperparameters.
enum Target<'a> {
    Metadata(Vec<&'a str>),
    SweepField(Vec<&'a str>),
    Field(Vec<&'a str>),
    Hyperparameter(Vec<&'a str>),
    NewHyperparameter,
}

fn setting(text: &str) -> Result<Setting, String> {
    let (key, typed) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write KEY=VALUE")?;
    if key.len() > MAX_KEY {
        return Err(format!("the key is longer than {MAX_KEY} bytes"));
    } else if key.starts_with("spec.") && key.contains('[') {
        return Err("a list is set whole, as in 'spec.args=[a, b]'".into());
    }
    // YAML would take the rest for a comment.
    let is_text =
        typed.trim().is_empty() || (typed.contains('#') && !typed.starts_with(['"', '\'', '[', '{']));
    let value = match manifest::value(typed) {
        Ok(value) if !is_text => value,
        Err(error) if !is_text && !holds_text(&field_path(key)) => {
            return Err(format!("the value's {error}"));
        }
        _ => typed.into(),
    };
    Ok(Setting { key: key.into(), typed: typed.into(), value })
}

/// A key's steps. The name of a variable, a label or a resource is one step, whatever dots it has.
fn field_path(key: &str) -> Vec<&str> {
    let (mut path, mut rest) = (Vec::new(), key);
    while let Some((step, after)) = rest.split_once('.') {
        path.push(step);
        rest = after;
        if TEXT_MAPS.contains(&step) || ["limits", "requests"].contains(&step) {
            break;
        }
    }
    path.push(rest);
    path
}

fn holds_text(path: &[&str]) -> bool {
    matches!(path, [.., map, _] if TEXT_MAPS.contains(map))
}

impl Setting {
    /// A hyperparameter that the job has wins. In a sweep, a field is the sweep's own before it is its job's.
    fn target(&self, manifest: &Manifest) -> Target<'_> {
        let (key, spec) = (self.key.as_str(), manifest.spec());
        let (given, first) = (&spec["hyperparameters"], key.split('.').next().unwrap_or_default());
        if given.get(key).is_some() || self.derived_index(spec).is_some() {
            return Target::Hyperparameter(vec![key]);
        } else if given[first].is_object() {
            return Target::Hyperparameter(key.split('.').collect());
        } else if self.is_swept(manifest) {
            return Target::Hyperparameter(vec![key]);
        }
        let unprefixed = key.strip_prefix("spec.");
        let own = unprefixed.unwrap_or(key);
        let in_job = if manifest.is_sweep() { own.strip_prefix("job.spec.") } else { None };
        let field = in_job.unwrap_or(own);
        if let Some(within) = field.strip_prefix("hyperparameters.") {
            return Target::Hyperparameter(within.split('.').collect());
        }
        let path = field_path(field);
        match path[..] {
            _ if in_job.is_some() => Target::Field(path),
            [name, ..] if manifest.is_sweep() && manifest::is_sweep_field(name) => {
                Target::SweepField([&["spec"], &path[..]].concat())
            }
            _ if unprefixed.is_some() || BARE_FIELDS.split(' ').any(|name| name == first) => {
                Target::Field(path)
            }
            ["metadata", name, ..] if METADATA_FIELDS.contains(&name) => Target::Metadata(path),
            _ => Target::NewHyperparameter,
        }
    }

    fn apply(&self, manifest: &mut Manifest) -> Vec<Remark> {
        let (key, mut remarks) = (self.key.as_str(), Vec::new());
        match self.target(manifest) {
            Target::Metadata(path) => {
                let value = if path[1..] == ["name"] || path[1..] == ["namespace"] {
                    self.text()
                } else {
                    self.value_at(&path, &mut remarks)
                };
                // As from a file, labels and annotations go to a sweep's trials too.
                if manifest.is_sweep() && TEXT_MAPS.contains(&path[1]) {
                    put(&mut manifest.json, &[&["spec", "job"], &path[..]].concat(), value.clone());
                }
                put(&mut manifest.json, &path, value);
            }
            Target::SweepField(path) => {
                // A parameter may have any name, such as `env`.
                let is_parameter = path[1] == "parameters";
                let value =
                    if is_parameter { self.yaml(&mut remarks) } else { self.value_at(&path, &mut remarks) };
                put(&mut manifest.json, &path, value);
            }
            Target::Field(path) => {
                let value = self.value_at(&path, &mut remarks);
                match (manifest.spec_mut(), &path[..]) {
                    (Some(spec), ["env", name]) => {
                        // Reinforcement learning often has settings such as `env.name`.
                        if key.starts_with("env.") && !name.contains(char::is_uppercase) {
                            remarks.push(Remark::Warning(format!(
                                "--set sets the variable {name}: for a hyperparameter, write hyperparameters.{key}"
                            )));
                        }
                        set_variable(spec, name, value);
                    }
                    (Some(spec), path) => put(spec, path, value),
                    (None, _) => {}
                }
            }
            Target::Hyperparameter(path) => self.set_hyperparameter(manifest, &path, &mut remarks),
            Target::NewHyperparameter => {
                remarks.push(self.remark_on_new_key(manifest));
                self.set_hyperparameter(manifest, &[key], &mut remarks);
            }
        }
        remarks
    }

    fn set_hyperparameter(&self, manifest: &mut Manifest, path: &[&str], remarks: &mut Vec<Remark>) {
        if self.is_swept(manifest) {
            put(&mut manifest.json, &["spec", "parameters", &self.key], Value::Null);
            remarks.push(Remark::Note(format!("--set fixes {}, which is no longer swept", self.key)));
        }
        let Some(spec) = manifest.spec_mut() else { return };
        if let Some(index) = self.derived_index(spec)
            && let Some(derived) = spec["derivedHyperparameters"].as_array_mut()
        {
            derived.remove(index);
        }
        put(spec, &[&["hyperparameters"], path].concat(), self.yaml(remarks));
        if manifest::is_whole_float(&self.typed, &self.value) {
            keep_point(spec, &path.join("."));
        }
    }

    fn is_swept(&self, manifest: &Manifest) -> bool {
        manifest.is_sweep() && manifest.json["spec"]["parameters"].get(&self.key).is_some()
    }

    fn derived_index(&self, spec: &Value) -> Option<usize> {
        items(&spec["derivedHyperparameters"]).position(|derived| derived["name"] == self.key)
    }

    /// A new key may be a field without its path, or be misspelt.
    fn remark_on_new_key(&self, manifest: &Manifest) -> Remark {
        let (key, adds) = (&self.key, format!("--set adds the hyperparameter {}", self.key));
        let (first, rest) = key.split_at(key.find('.').unwrap_or(key.len()));
        let known = manifest.spec()["hyperparameters"].as_object().into_iter().flatten();
        let meant = nearest(key, known.map(|(name, _)| name.as_str()));
        let hint = meant.map(|meant| format!(": did you mean {meant}?")).unwrap_or_default();
        let fields = manifest::fields_named(first, manifest.is_sweep());
        if fields.is_empty() {
            return Remark::Note(adds + &hint);
        }
        let paths = one_of(fields.iter().map(|field| format!("{field}{rest}")));
        Remark::Warning(format!("{adds} (to set the field, write {paths}){hint}"))
    }

    fn value_at(&self, path: &[&str], remarks: &mut Vec<Remark>) -> Value {
        if holds_text(path) { self.text() } else { self.yaml(remarks) }
    }

    /// The value as YAML reads it, with a remark if that may not be what was meant.
    fn yaml(&self, remarks: &mut Vec<Remark>) -> Value {
        if !manifest::is_whole_float(&self.typed, &self.value)
            && let Some(warning) = manifest::spelling_warning(&self.typed, &self.value)
        {
            remarks.push(Remark::Note(format!("--set {}: {}", self.key, warning.replace("kubectl", "YAML"))));
        }
        self.value.clone()
    }

    /// The value as it was typed, so that `1` and `010` stay text. Only `null` and quotes keep their meaning.
    fn text(&self) -> Value {
        let is_quoted = self.value.is_string() && self.typed.starts_with(['"', '\'']);
        if is_quoted || self.typed == "null" { self.value.clone() } else { self.typed.as_str().into() }
    }
}

/// A variable keeps its place, since a later one may refer to it. Null removes it.
fn set_variable(spec: &mut Value, name: &str, value: Value) {
    if spec["env"].is_null() {
        spec["env"] = json!([]);
    }
    let Some(env) = spec["env"].as_array_mut() else { return };
    let place = env.iter().position(|variable| variable["name"] == name).unwrap_or(env.len());
    env.retain(|variable| variable["name"] != name);
    if !value.is_null() {
        env.insert(place, json!({"name": name, "value": value}));
    }
}

/// Has this hyperparameter's whole values written as `1.0`.
pub fn keep_point(spec: &mut Value, key: &str) {
    let floats = items(&spec["hyperparameterFormat"]["floats"]).cloned().chain([key.into()]).collect();
    put(spec, &["hyperparameterFormat", "floats"], floats);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::manifest::Reading;

    /// The job after these settings, and what was said of them.
    fn set(spec: Value, settings: &str) -> (Value, Vec<String>) {
        let mut manifest = Reading::from_layers(&[]).unwrap().manifests.remove(0);
        manifest.json["spec"] = spec;
        let remarks = settings.split(' ').flat_map(|text| setting(text).unwrap().apply(&mut manifest));
        let said = remarks.map(|(Remark::Note(text) | Remark::Warning(text))| text).collect();
        (manifest.json, said)
    }

    #[test]
    fn a_key_is_a_hyperparameter_unless_only_a_field_has_that_name() {
        let spec = json!({
            "hyperparameters": {"epochs": 9, "image": "a", "opt": {"lr": 1}, "a.b": 1, "gone": 1, "env": {}},
            "derivedHyperparameters": [{"name": "steps", "expression": "1"}],
        });
        let settings = "epochs=1 image=b opt.lr=3e-4 a.b=[x] gone=null steps=2 epoch= env.N=1 spec.image=i accelerator.count=2";
        let (job, said) = set(spec, settings);
        let expected = json!({
            "hyperparameters": {
                "epochs": 1, "image": "b", "opt": {"lr": 0.0003}, "a.b": ["x"], "steps": 2, "epoch": "", "env": {"N": 1},
            },
            "derivedHyperparameters": [],
            "image": "i",
            "accelerator": {"count": 2},
        });
        assert_eq!(job["spec"], expected);
        assert_eq!(said, ["--set adds the hyperparameter epoch: did you mean epochs?"]);
    }

    #[test]
    fn a_whole_number_typed_with_a_point_keeps_it() {
        let settings = "dropout=0.0 opt.decay=1. lr=0.5 steps=1e3 replicas=2.0";
        let (job, _) = set(json!({"hyperparameters": {"opt": {}}}), settings);
        assert_eq!(job["spec"]["hyperparameterFormat"], json!({"floats": ["dropout", "opt.decay"]}));
    }

    #[test]
    fn a_variable_or_a_label_is_set_by_its_name_to_the_text_as_typed() {
        let spec = json!({"env": [{"name": "A", "valueFrom": {}}, {"name": "B"}, {"name": "C"}]});
        let settings = "env.A=010 spec.env.B=null env.D.E={\"a\":1} env.F=*.pt env.G='null' \
            metadata.labels.example.org/team=7 metadata.annotations.on=no metadata.name=1 \
            podTemplate.spec.nodeSelector.example.org/spot=true resources.limits.example.org/nic=2";
        let (job, said) = set(spec, settings);
        let env = json!([
            {"name": "A", "value": "010"}, {"name": "C"}, {"name": "D.E", "value": "{\"a\":1}"},
            {"name": "F", "value": "*.pt"}, {"name": "G", "value": "null"},
        ]);
        let expected = json!({
            "env": env,
            "podTemplate": {"spec": {"nodeSelector": {"example.org/spot": "true"}}},
            "resources": {"limits": {"example.org/nic": 2}},
        });
        assert_eq!((&job["spec"], said.len()), (&expected, 0));
        let metadata = json!({"name": "1", "labels": {"example.org/team": "7"}, "annotations": {"on": "no"}});
        assert_eq!(job["metadata"], metadata);
        assert!(set(json!({}), "env.name=Pong").1[0].ends_with("write hyperparameters.env.name"));
    }

    #[test]
    fn the_bare_name_of_a_nested_or_newer_field_is_a_hyperparameter_with_a_warning() {
        for (key, path) in [
            ("maxRestarts", "spec.failurePolicy.maxRestarts"),
            ("min_replicas", "spec.elastic.minReplicas"),
            ("track.goal", "spec.metrics.track.goal"),
            ("serviceAccountName", "spec.podTemplate.spec.serviceAccountName"),
            ("labels.team", "metadata.labels.team"),
            ("successPolicy", "spec.successPolicy"),
        ] {
            let (job, said) = set(json!({}), &format!("{key}=0"));
            assert_eq!(job["spec"], json!({"hyperparameters": {key: 0}}));
            assert_eq!(
                said,
                [format!("--set adds the hyperparameter {key} (to set the field, write {path})")]
            );
        }
        assert!(BARE_FIELDS.split(' ').all(manifest::is_spec_field));
    }
}
