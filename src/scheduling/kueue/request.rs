//! The Workload that asks Kueue for a job's quota.

use serde_json::{Value, json};

use super::{EXCLUDED_NODES_ANNOTATION, MIN_COUNT_ANNOTATION, POD_SET, Workload};
use crate::api::{Held, HeldKind};
use crate::digest::digest;
use crate::json::merge;
use crate::object::{owned, type_of};
use crate::plan::{Plan, slice_size};
use crate::scheduling::other_nodes;
use crate::scheduling::priority::{Priority, named_class};

/// The queue is part of the name because a Workload cannot change queues once it has quota.
pub fn held(plan: &Plan) -> Option<Held> {
    let name =
        format!("{}-{}", plan.identity.run_object_name(), digest(&plan.scheduling.kueue.as_ref()?.name, 4));
    Some(Held { kind: HeldKind::Workload, name })
}

/// The Workload for pods like `pod`, if the job names a queue. Only a cluster can say what a class's priority is.
pub fn workload(plan: &Plan, pod: &Value, priority: Option<&Priority>) -> Option<Value> {
    let (queue, held) = (plan.scheduling.kueue.as_ref()?, held(plan)?);
    let mut workload = owned(type_of(held.kind), &held.name, &plan.identity);
    workload["metadata"]["labels"]["kueue.x-k8s.io/job-uid"] = json!(plan.identity.uid);
    if !queue.provisioning.is_empty() {
        workload["metadata"]["annotations"] = json!(queue.provisioning);
    }

    let template = json!({"spec": with_quoted_quantities(&pod["spec"])});
    let (least, most) = (plan.elastic.least(), plan.elastic.pods());
    let mut pod_set =
        json!({"name": POD_SET, "count": most, "template": template, "topologyRequest": queue.topology});
    if least < most {
        pod_set["minCount"] = json!(least.next_multiple_of(slice_size(&queue.topology)).min(most));
        workload["metadata"]["annotations"][MIN_COUNT_ANNOTATION] = json!(least.to_string());
    }
    workload["spec"] = json!({"queueName": queue.name, "podSets": [pod_set]});
    let optional = json!({
        "maximumExecutionTimeSeconds": queue.max_seconds,
        "priority": priority.map(|priority| priority.value).or(named_class(plan).is_none().then_some(0)),
        "priorityClassRef": priority.map(|priority| &priority.class),
    });
    merge(&mut workload["spec"], &optional);
    Some(workload)
}

/// Keeps Kueue's topology-aware placement off these nodes. It pays no heed to the preference that the pods have.
pub fn exclude_nodes(workload: &mut Value, nodes: &[String]) {
    if nodes.is_empty() {
        return;
    }
    let required = json!({"nodeSelectorTerms": [other_nodes(nodes)]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    merge(&mut workload["spec"]["podSets"][0]["template"], &json!({"spec": {"affinity": affinity}}));
    workload["metadata"]["annotations"][EXCLUDED_NODES_ANNOTATION] = json!(nodes.join(","));
}

impl Workload {
    /// The patch that ends its exclusion of nodes, and keeps its place in the queue. `plain` was rendered with none.
    pub fn without_exclusion(&self, plain: &Value) -> Value {
        let version = &self.metadata()["resourceVersion"];
        json!({
            "metadata": {"resourceVersion": version, "annotations": {EXCLUDED_NODES_ANNOTATION: null}},
            "spec": {"podSets": plain["spec"]["podSets"]},
        })
    }
}

/// A pod takes `cpu: 0.5`, but the schema of a Workload takes only whole numbers and strings.
fn with_quoted_quantities(value: &Value) -> Value {
    let quoted = |amount: &Value| if amount.is_number() { json!(amount.to_string()) } else { amount.clone() };
    let field = |(name, value): (&String, &Value)| match (name.as_str(), value) {
        ("limits" | "requests", Value::Object(amounts)) => {
            (name.clone(), amounts.iter().map(|(name, amount)| (name.clone(), quoted(amount))).collect())
        }
        _ => (name.clone(), with_quoted_quantities(value)),
    };
    match value {
        Value::Object(fields) => fields.iter().map(field).collect(),
        Value::Array(items) => items.iter().map(with_quoted_quantities).collect(),
        scalar => scalar.clone(),
    }
}
