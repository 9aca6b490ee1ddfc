//! The fields that a job shares with a container: their checks, and the port and CPUs that they give.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::EnvVar;

use super::findings::HOLDS_NUL;
use super::{Findings, accelerator};
use crate::api::{RESERVED_VARIABLES, TrainingJobSpec};
use crate::protocol::{
    ADDRESS_VARIABLE, COORDINATION_PORT, HOME, ORDERS_VARIABLE, REPLICA_VARIABLE, ROOT_VARIABLE, STATUS_PORT,
};
use crate::quantity::amount;

const DEFAULT_MASTER_PORT: u16 = 29500;
pub const RESERVED_VOLUME: &str = "names that start with `muster` are muster's own: choose another";

pub fn check(spec: &TrainingJobSpec, findings: &mut Findings) {
    if spec.image.trim().is_empty() {
        findings.refuse("spec.image", "is empty: name the image to run");
    }
    let launcher_args = spec.launcher.as_ref().map_or(&[][..], |launcher| &launcher.args);
    for (field, words) in [
        ("command", &spec.command[..]),
        ("args", &spec.args),
        ("setup", &spec.setup),
        ("launcher.args", launcher_args),
    ] {
        for (index, _) in words.iter().enumerate().filter(|(_, word)| word.contains('\0')) {
            findings.refuse(format!("spec.{field}[{index}]"), HOLDS_NUL);
        }
    }
    let mut names = HashSet::new();
    for (index, variable) in spec.env.iter().enumerate() {
        let is_repeat = !names.insert(&variable.name);
        check_variable(&format!("spec.env[{index}]"), variable, is_repeat, findings);
    }
    check_resources(spec, findings);
    check_volumes(spec, findings);
}

fn check_variable(path: &str, variable: &EnvVar, is_repeat: bool, findings: &mut Findings) {
    let (name, field) = (variable.name.as_str(), format!("{path}.name"));
    if RESERVED_VARIABLES.contains(&name) {
        findings.refuse(field, format!("muster sets {name} for each rank: remove it"));
    } else if [ORDERS_VARIABLE, REPLICA_VARIABLE, ADDRESS_VARIABLE, ROOT_VARIABLE].contains(&name) {
        findings.refuse(field, "this variable steers the agent: remove it");
    } else if name.is_empty() || !name.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'=') {
        findings.refuse(field, "must be printable ASCII without `=`");
    } else if is_repeat {
        findings.refuse(field, format!("{name} is set twice: keep one"));
    }
    match &variable.value {
        Some(value) if value.contains('\0') => findings.refuse(format!("{path}.value"), HOLDS_NUL),
        Some(value) if !value.is_empty() && variable.value_from.is_some() => {
            findings.refuse(format!("{path}.valueFrom"), "cannot go with value: keep one");
        }
        _ => {}
    }
}

fn check_resources(spec: &TrainingJobSpec, findings: &mut Findings) {
    let Some(resources) = &spec.resources else { return };
    let own = spec.accelerator.as_ref().and_then(|accelerator| accelerator.resource_name.as_ref());
    for (list, quantities) in [("limits", &resources.limits), ("requests", &resources.requests)] {
        for (name, quantity) in quantities.iter().flatten() {
            let field = format!("spec.resources.{list}.{name}");
            if let Some(family) = accelerator::family_of(name) {
                let fix =
                    format!("remove it and write `accelerator: {{type: {family}, count: {}}}`", quantity.0);
                findings.refuse(field, format!("devices belong in spec.accelerator: {fix}"));
            } else if own == Some(name) {
                findings.refuse(field, "spec.accelerator asks for this already: remove it");
            } else if amount(&quantity.0).is_none() {
                let fix = "write one like 2, 500m or 16Gi";
                findings.refuse(field, format!("{:?} is not a quantity: {fix}", quantity.0));
            }
        }
    }
}

pub fn is_reserved_volume(name: &str) -> bool {
    name == "muster" || name.starts_with("muster-")
}

fn check_volumes(spec: &TrainingJobSpec, findings: &mut Findings) {
    for (index, volume) in spec.volumes.iter().enumerate() {
        let field = format!("spec.volumes[{index}].name");
        match volume.get("name").and_then(|name| name.as_str()) {
            None => findings.refuse(field, "is missing: name the volume"),
            Some(name) if is_reserved_volume(name) => findings.refuse(field, RESERVED_VOLUME),
            Some(_) => {}
        }
    }
    for (index, mount) in spec.volume_mounts.iter().enumerate() {
        if std::path::Path::new(&mount.mount_path).starts_with(HOME) {
            let message = format!("{HOME} is the agent's folder: choose another");
            findings.refuse(format!("spec.volumeMounts[{index}].mountPath"), message);
        }
    }
}

/// A `MASTER_PORT` in `env` wins, so everything else that names the port must follow it.
pub fn master_port(spec: &TrainingJobSpec, findings: &mut Findings) -> u16 {
    let mut port = spec.launcher.as_ref().and_then(|launcher| launcher.port).unwrap_or(DEFAULT_MASTER_PORT);
    let mut field = "spec.launcher.port".to_owned();
    if let Some(index) = spec.env.iter().position(|variable| variable.name == "MASTER_PORT") {
        field = format!("spec.env[{index}]");
        match spec.env[index].value.as_deref().and_then(|value| value.parse().ok()) {
            Some(given) => port = given,
            None => findings.refuse(&field, "is not a plain port number: use spec.launcher.port"),
        }
    }
    if [0, COORDINATION_PORT, STATUS_PORT].contains(&port) {
        findings.refuse(field, format!("{port} is not free for the ranks: choose another"));
    }
    port
}

/// The whole CPUs of one replica, if the job says.
pub fn cpus(spec: &TrainingJobSpec) -> Option<u32> {
    let resources = spec.resources.as_ref()?;
    let quantity =
        [&resources.limits, &resources.requests].into_iter().find_map(|list| list.as_ref()?.get("cpu"))?;
    Some((amount(&quantity.0)? as u32).max(1))
}

pub fn memory_request(spec: &TrainingJobSpec) -> Option<u64> {
    Some(amount(&spec.resources.as_ref()?.requests.as_ref()?.get("memory")?.0)? as u64)
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    #[test]
    fn a_port_that_is_taken_is_refused_at_the_field_that_gave_it() {
        assert_refused("launcher: {port: 29390}", "spec.launcher.port", "not free");
        assert_refused("env: [{name: MASTER_PORT, value: '29390'}]", "spec.env[0]", "not free");
    }
}
