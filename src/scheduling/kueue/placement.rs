//! Where Kueue's admission puts a job's pods.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{POD_SET, Workload};
use crate::json::{items, merge};

impl Workload {
    /// The ResourceFlavors that it was admitted to.
    pub fn flavors(&self) -> BTreeSet<&str> {
        let flavors = self.assignment()["flavors"].as_object();
        flavors.into_iter().flat_map(Map::values).filter_map(Value::as_str).collect()
    }

    /// What the admission adds to `pod`, as a pod template, or the label that it cannot agree on.
    pub fn placement(&self, flavors: &[Value], pod: &Value) -> Result<Value, String> {
        let mut placement = json!({"metadata": {
            "labels": {"kueue.x-k8s.io/podset": POD_SET},
            "annotations": {"kueue.x-k8s.io/workload": self.name()},
        }, "spec": {}});
        let from_flavors =
            flavors.iter().map(|flavor| &flavor["spec"]).map(|spec| (spec, &spec["nodeLabels"]));
        let updates =
            items(&self.0["status"]["admissionChecks"]).flat_map(|check| items(&check["podSetUpdates"]));
        let updates = updates
            .filter(|update| update["name"] == POD_SET)
            .map(|update| (update, &update["nodeSelector"]));
        for (source, selector) in from_flavors.chain(updates) {
            for (label, value) in selector.as_object().into_iter().flatten() {
                let mut earlier =
                    [pod, &placement].into_iter().filter_map(|pod| pod["spec"]["nodeSelector"].get(label));
                if let Some(other) = earlier.find(|other| *other != value) {
                    return Err(format!(
                        "Kueue admitted the job to nodes with {label}={value}, but it needs {other}"
                    ));
                }
            }
            let metadata = json!({"labels": source["labels"], "annotations": source["annotations"]});
            let spec = json!({"nodeSelector": selector, "tolerations": source["tolerations"]});
            merge(&mut placement, &json!({"metadata": metadata, "spec": spec}));
        }
        if self.assignment()["topologyAssignment"].is_object() {
            placement["spec"]["schedulingGates"] = json!([{"name": "kueue.x-k8s.io/topology"}]);
            // Kueue lifts the gate only from a pod that has one of its topology annotations.
            let request = &self.0["spec"]["podSets"][0]["topologyRequest"];
            if ["required", "preferred", "unconstrained"].iter().all(|demand| request[demand].is_null()) {
                placement["metadata"]["annotations"]["kueue.x-k8s.io/podset-unconstrained-topology"] =
                    json!("true");
            }
        }
        Ok(placement)
    }
}
