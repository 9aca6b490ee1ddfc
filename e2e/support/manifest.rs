//! TrainingJob manifests, and the changes that let them run on the test cluster.

use std::path::Path;

use serde_json::{Value, json};

use super::cluster::{ROOT, script};

/// busybox, bash, glibc and libstdc++. It has no ssh, and no Python until an environment is mounted.
pub const BASE_IMAGE: &str = "e2e/base:1";
/// Nothing but `/busybox`.
pub const STATIC_IMAGE: &str = "e2e/static:1";

/// A TrainingJob that has not been applied.
#[derive(Clone, Debug)]
pub struct Manifest(pub Value);

impl Manifest {
    /// A job in the base image, from the YAML of its `spec`.
    pub fn new(name: &str, spec: &str) -> Self {
        let job =
            json!({"apiVersion": "muster.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": name}});
        Self(job).image(BASE_IMAGE).with(spec)
    }

    /// The job in `examples/NAME.yaml`, in the base image, with `examples/` as its working directory.
    pub fn example(name: &str) -> Self {
        let examples = Path::new(ROOT).join("examples");
        let yaml = std::fs::read_to_string(examples.join(format!("{name}.yaml"))).unwrap();
        let documents: Vec<Value> = serde_saphyr::from_multiple(&yaml).unwrap();
        let job = documents.into_iter().find(|document| document["kind"] == "TrainingJob").unwrap();
        Self(job).image(BASE_IMAGE).mount("examples", &examples, "/workspace", true)
    }

    /// Merges YAML into the `spec`: objects key by key, and anything else whole.
    pub fn with(mut self, spec: &str) -> Self {
        merge(&mut self.0["spec"], serde_saphyr::from_str(spec).unwrap());
        self
    }

    /// Renames the job.
    pub fn named(mut self, name: &str) -> Self {
        self.0["metadata"]["name"] = name.into();
        self
    }

    /// Changes the image.
    pub fn image(mut self, image: &str) -> Self {
        self.0["spec"]["image"] = image.into();
        self
    }

    /// Mounts one of `e2e/environments`, which puts its programs on PATH.
    pub fn environment(self, name: &str) -> Self {
        script("environments", &["install", name], "").unwrap();
        let folder = Path::new(script("environments", &["folder"], "").unwrap().trim()).join(name);
        self.mount(&name.replace('.', "-"), &folder, folder.to_str().unwrap(), true)
    }

    /// Mounts a folder of this machine, in place of whatever the job has at that path.
    pub fn mount(mut self, volume: &str, folder: &Path, path: &str, read_only: bool) -> Self {
        let mounts = self.list("volumeMounts");
        let replaced = mounts.iter().position(|mount| mount["mountPath"] == path).map(|at| mounts.remove(at));
        mounts.push(json!({"name": volume, "mountPath": path, "readOnly": read_only}));
        let volumes = self.list("volumes");
        volumes.retain(|other| replaced.as_ref().is_none_or(|mount| mount["name"] != other["name"]));
        volumes.push(json!({"name": volume, "hostPath": {"path": folder, "type": "Directory"}}));
        self
    }

    /// Requires the replicas to be spread evenly over the nodes. Name the job first.
    pub fn across_nodes(mut self) -> Self {
        self.0["spec"]["podTemplate"]["spec"]["topologySpreadConstraints"] = json!([{
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
            "nodeTaintsPolicy": "Honor",
            "labelSelector": {"matchLabels": {"muster.dev/job": self.0["metadata"]["name"]}},
        }]);
        self
    }

    fn list(&mut self, field: &str) -> &mut Vec<Value> {
        let spec = self.0["spec"].as_object_mut().unwrap();
        spec.entry(field).or_insert(json!([])).as_array_mut().unwrap()
    }
}

impl std::fmt::Display for Manifest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

fn merge(base: &mut Value, patch: Value) {
    match (base, patch) {
        (Value::Object(base), Value::Object(patch)) => {
            patch.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Value::Null), value));
        }
        (base, patch) => *base = patch,
    }
}
