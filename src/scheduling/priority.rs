//! A Workload's priority, worked out as Kueue does for its own kinds of job.

use serde_json::{Value, json};

use crate::api::HeldKind;
use crate::object::type_of;
use crate::plan::Plan;

/// The `apiVersion` and `kind` of a class.
type ClassKind = (&'static str, &'static str);

const WORKLOAD_CLASS: ClassKind = (type_of(HeldKind::Workload).0, "WorkloadPriorityClass");
pub const POD_CLASS: ClassKind = ("scheduling.k8s.io/v1", "PriorityClass");

/// The default, for a job with no class, is 0.
#[derive(Debug, Default)]
pub struct Priority {
    pub value: i64,
    /// The Workload's `priorityClassRef`, or null.
    pub class: Value,
}

/// The class that the job's label names, or else the one that its pods do.
pub fn named_class(plan: &Plan) -> Option<(ClassKind, &str)> {
    let own = plan.scheduling.kueue.as_ref()?.priority_class.as_deref();
    let of_pods = plan.pod.priority_class.as_deref().filter(|name| !name.is_empty());
    own.map(|name| (WORKLOAD_CLASS, name)).or(of_pods.map(|name| (POD_CLASS, name)))
}

impl Priority {
    pub fn of((api_version, kind): ClassKind, class: &Value) -> Self {
        let group = api_version.split('/').next();
        Self {
            value: class["value"].as_i64().unwrap_or_default(),
            class: json!({"group": group, "kind": kind, "name": class["metadata"]["name"]}),
        }
    }

    /// The priority of jobs that name no class, if this PriorityClass is the cluster's default.
    pub fn by_default(class: &Value) -> Option<Self> {
        (class["globalDefault"] == true).then(|| Self::of(POD_CLASS, class))
    }
}
