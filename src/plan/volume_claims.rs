//! `volumeClaimTemplates`: a PersistentVolumeClaim for each replica.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::container::{RESERVED_VOLUME, is_reserved_volume};
use super::identity::is_dns_label;
use super::{Findings, sidecars};
use crate::api::{TrainingJobSpec, VolumeClaimTemplate};
use crate::json::{JsonText, items, without_nulls};
use crate::quantity::json_amount;

#[derive(Clone, Debug)]
pub struct VolumeClaim {
    /// The name of the pod's volume.
    pub volume: String,
    /// The claim's `spec`, labels and annotations.
    pub template: JsonText,
}

pub fn plan(spec: &TrainingJobSpec, replicas: u32, findings: &mut Findings) -> Vec<VolumeClaim> {
    let mut taken: HashSet<_> =
        spec.volumes.iter().filter_map(|volume| volume.get("name")?.as_str()).collect();
    let mut claims = Vec::new();
    for (index, VolumeClaimTemplate { metadata, spec: claim, .. }) in
        spec.volume_claim_templates.iter().enumerate()
    {
        let path = format!("spec.volumeClaimTemplates[{index}]");
        let (name, field) = (metadata.name.as_str(), format!("{path}.metadata.name"));
        if name.len() > 63 || !is_dns_label(name) {
            findings.refuse(field, "must be up to 63 lower-case letters and digits, with `-` between");
        } else if is_reserved_volume(name) {
            findings.refuse(field, RESERVED_VOLUME);
        } else if !taken.insert(name) {
            findings.refuse(field, format!("there is another volume {name}: remove or rename one"));
        } else if !is_mounted(spec, name) {
            findings.warn(field, format!("nothing mounts {name}: add it to spec.volumeMounts"));
        }
        for key in metadata.labels.keys().filter(|key| key.starts_with("muster.dev/")) {
            findings.refuse(format!("{path}.metadata.labels.{key}"), "muster sets these labels: remove it");
        }
        let claim = without_nulls(&json!(claim));
        check_spec(&format!("{path}.spec"), &claim, replicas, findings);
        let template = JsonText::new(&json!({"metadata": metadata, "spec": claim}));
        claims.push(VolumeClaim { volume: name.into(), template });
    }
    claims
}

fn check_spec(path: &str, claim: &Value, replicas: u32, findings: &mut Findings) {
    if items(&claim["accessModes"]).len() == 0 {
        findings.refuse(format!("{path}.accessModes"), "is missing: set it to [ReadWriteOnce]");
    }
    let storage = &claim["resources"]["requests"]["storage"];
    if json_amount(storage).is_none_or(|bytes| bytes <= 0.0) {
        findings.refuse(format!("{path}.resources.requests.storage"), "must be a size: write one like 100Gi");
    }
    if replicas > 1 && claim["volumeName"].as_str().is_some_and(|name| !name.is_empty()) {
        let message = "only one replica's claim could bind this volume: use storageClassName or selector";
        findings.refuse(format!("{path}.volumeName"), message);
    }
}

fn is_mounted(spec: &TrainingJobSpec, volume: &str) -> bool {
    let lists =
        sidecars::CONTAINER_LISTS.into_iter().filter_map(|list| spec.pod_template.as_ref()?.spec.get(list));
    let mut uses =
        lists.flat_map(items).flat_map(|one| items(&one["volumeMounts"]).chain(items(&one["volumeDevices"])));
    spec.volume_mounts.iter().any(|mount| mount.name == volume) || uses.any(|mount| mount["name"] == volume)
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    const SPEC: &str = "accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}";

    fn template(name: &str, spec: &str) -> String {
        format!("volumeClaimTemplates: [{{metadata: {{name: {name}}}, spec: {{{spec}}}}}]")
    }

    #[test]
    fn mistakes_are_refused() {
        for (spec, field, words) in [
            (template("My.data", SPEC), "metadata.name", "lower-case"),
            (template("muster-given", SPEC), "metadata.name", "muster's own"),
            (
                template("a", SPEC) + ", volumes: [{name: a, emptyDir: {}}]",
                "metadata.name",
                "another volume a",
            ),
            (template("a, labels: {muster.dev/job: b}", SPEC), "metadata.labels.muster.dev/job", "remove it"),
            (template("a", "resources: 1"), "spec.accessModes", "ReadWriteOnce"),
            (template("a", &SPEC.replace("1Gi", "1GB")), "spec.resources.requests.storage", "100Gi"),
            (
                template("a", &format!("{SPEC}, volumeName: v")) + ", replicas: 2",
                "spec.volumeName",
                "selector",
            ),
        ] {
            assert_refused(&spec, &format!("spec.volumeClaimTemplates[0].{field}"), words);
        }
    }

    #[test]
    fn a_claim_that_no_container_uses_is_warned_of() {
        let claim = template("a", SPEC);
        assert_warned(&claim, "spec.volumeClaimTemplates[0].metadata.name", "nothing mounts a");
        for used in [
            "volumeMounts: [{name: a, mountPath: /a}]",
            "podTemplate: {spec: {containers: [{name: trainer, volumeDevices: [{name: a, devicePath: /a}]}]}}",
        ] {
            assert_eq!(planned(&format!("{claim}, {used}")).warnings, []);
        }
    }
}
