//! What the user's pod template may not set.

use serde_json::Value;

use super::scheduling::QUEUE_LABEL;
use super::sidecars::INSTALLER;
use super::{Findings, Problem, agent};
use crate::api::{ASSIGNMENT_ANNOTATION, AcceleratorType, MAIN_CONTAINER, PLACE_ANNOTATION, TrainingJobSpec};
use crate::json::items;

/// The most node selector terms that pairing a job's with others may give.
const MAX_NODE_TERMS: usize = 2000;

pub(super) fn check(spec: &TrainingJobSpec, findings: &mut Findings) {
    let Some(template) = &spec.pod_template else { return };
    for key in template.metadata.iter().flat_map(|metadata| metadata.labels.keys()) {
        let field = format!("spec.podTemplate.metadata.labels.{key}");
        if key.starts_with("muster.dev/") {
            findings.refuse(field, "muster finds its pods by these labels: remove it");
        } else if key == QUEUE_LABEL {
            findings.refuse(field, "would queue each pod alone: move it to the job's metadata.labels");
        }
    }
    for key in template.metadata.iter().flat_map(|metadata| metadata.annotations.keys()) {
        if [PLACE_ANNOTATION, ASSIGNMENT_ANNOTATION].contains(&key.as_str()) {
            let field = format!("spec.podTemplate.metadata.annotations.{key}");
            findings.refuse(field, "muster gives a pod its place in the gang by this: remove it");
        }
    }
    for (field, value) in template.spec.iter().filter(|(_, value)| !value.is_null()) {
        let path = format!("spec.podTemplate.spec.{field}");
        match field.as_str() {
            "volumes" | "activeDeadlineSeconds" => findings.refuse(path, format!("move it to spec.{field}")),
            "hostname" | "subdomain" => findings.refuse(path, "muster names each replica itself: remove it"),
            "restartPolicy" if value != "Never" => {
                findings.refuse(path, "the gang restarts as one: remove it and use spec.failurePolicy");
            }
            "containers" | "initContainers" if !value.is_array() => findings.refuse(path, "must be a list"),
            "containers" | "initContainers" => {
                for (index, container) in items(value).enumerate() {
                    if field == "initContainers" && container["name"] == MAIN_CONTAINER {
                        let message = "is the name of the main container: choose another";
                        findings.refuse(format!("{path}[{index}].name"), message);
                    } else {
                        check_container(&format!("{path}[{index}]"), container, spec, findings);
                    }
                }
            }
            _ => {}
        }
    }
}

/// The job's required node affinity is multiplied out with the site's and an NPU model's. Call this before merging.
pub(super) fn check_node_terms(spec: &TrainingJobSpec, site_template: &Value) -> Result<(), Problem> {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let count = |affinity: &Value| items(&affinity["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]).len();
    let own = spec.pod_template.as_ref().and_then(|template| template.spec.get("affinity")).map_or(0, count);
    let names_npu = (spec.accelerator.as_ref())
        .is_some_and(|given| given.type_ == Some(AcceleratorType::NPU) && given.model.is_some());
    let others = count(&site_template["spec"]["affinity"]).max(names_npu.into());
    if own * others <= MAX_NODE_TERMS {
        return Ok(());
    }
    Err(Problem {
        field: format!("spec.podTemplate.spec.affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms"),
        message: format!("has more than {} terms: list several values in one term", MAX_NODE_TERMS / others),
    })
}

fn check_container(path: &str, container: &Value, spec: &TrainingJobSpec, findings: &mut Findings) {
    let has = |field: &str| !container[field].is_null();
    if container["name"] != MAIN_CONTAINER {
        if container["name"] == INSTALLER {
            findings
                .refuse(format!("{path}.name"), "is the name of muster's own init container: choose another");
        } else if !has("image") || !has("name") {
            let fix = "give it a name and an image, or name it `trainer` to mean the main container";
            findings.refuse(path, format!("is not a whole container: {fix}"));
        }
        return;
    }
    for field in ["image", "command", "args", "env", "envFrom", "resources", "workingDir", "volumeMounts"] {
        if has(field) {
            findings.refuse(format!("{path}.{field}"), format!("move it to spec.{field}"));
        }
    }
    let agent_needs =
        if agent::is_used(spec) { &["startupProbe", "terminationMessagePath"][..] } else { &[] };
    for field in agent_needs.iter().filter(|field| has(field)) {
        findings.refuse(format!("{path}.{field}"), "the agent reports through this: remove it");
    }
    if has("restartPolicy") && container["restartPolicy"] != "Never" {
        findings.refuse(format!("{path}.restartPolicy"), "the gang restarts as one: use spec.failurePolicy");
    }
}

#[cfg(test)]
mod tests {
    use crate::plan::fixtures::*;

    #[test]
    fn an_init_container_may_not_take_the_name_of_one_of_musters_containers() {
        for name in ["trainer", "muster"] {
            let job = format!("podTemplate: {{spec: {{initContainers: [{{name: {name}}}]}}}}");
            assert_refused(&job, "spec.podTemplate.spec.initContainers[0].name", "choose another");
        }
    }
}
