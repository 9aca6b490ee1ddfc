//! The variables of the init containers and sidecars that templates add to a pod.

use serde_json::Value;

use super::{Findings, Plan};
use crate::api::{MAIN_CONTAINER, TrainingJobSpec};
use crate::json::items;
use crate::protocol::{Text, Variable};

pub const SIDECAR_VARIABLES: [&str; 7] = [
    "NODE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "MUSTER_JOB",
    "MUSTER_RUN",
    "MUSTER_RUN_ID",
    "MUSTER_REPLICAS",
];
/// Only this many of a pod's containers get the variables, which can be ten times the size of a container's JSON.
pub const MAX_SIDECARS: usize = 100;
/// The fields of a pod's spec that list containers.
pub const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];
/// The init container that copies the agent into a pod.
pub const INSTALLER: &str = "muster";

/// Whether a container is neither the trainer nor the agent's installer.
pub fn is_sidecar(container: &Value) -> bool {
    container["name"].as_str().is_some_and(|name| ![MAIN_CONTAINER, INSTALLER].contains(&name))
}

impl Plan {
    pub fn sidecar_variables(&self) -> impl Iterator<Item = Variable> {
        let values = [
            Text::template("{{replica}}"),
            Text::template("{{hosts[0]}}"),
            Text::literal(self.container.port),
            Text::literal(&self.identity.name),
            Text::literal(self.identity.run),
            Text::literal(self.identity.run_id()),
            Text::literal(self.replicas),
        ];
        SIDECAR_VARIABLES.into_iter().zip(values).map(|(name, value)| Variable::new(name, value))
    }
}

/// The init containers and sidecars in the job's own template, each with its path.
pub(super) fn given(spec: &TrainingJobSpec) -> impl Iterator<Item = (String, &Value)> {
    let lists =
        CONTAINER_LISTS.into_iter().filter_map(|list| spec.pod_template.as_ref()?.spec.get_key_value(list));
    lists.flat_map(|(list, containers)| {
        let sidecars = items(containers).enumerate().filter(|(_, container)| is_sidecar(container));
        sidecars.map(move |(index, container)| (format!("spec.podTemplate.spec.{list}[{index}]"), container))
    })
}

pub(super) fn check(spec: &TrainingJobSpec, findings: &mut Findings) {
    if let Some((path, _)) = given(spec).nth(MAX_SIDECARS) {
        let message =
            format!("only {MAX_SIDECARS} containers get NODE_RANK and muster's other variables: use fewer");
        findings.warn(path, message);
    }
}
