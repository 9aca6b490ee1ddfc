//! Kueue. muster owns the job's Workload, so no pod exists while it is queued and nobody edits its spec.

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::priority::{Priority, named_class};
use crate::api::{Held, HeldKind};
use crate::digest::digest;
use crate::json::{items, merge};
use crate::object::{owned, type_of};
use crate::plan::{Plan, TIME_LIMIT_LABEL, slice_size};

pub const API_VERSION: &str = type_of(HeldKind::Workload).0;
const POD_SET: &str = "main";
/// A copy of `minCount`, which Kueue removes if its partial admission is turned off.
const MIN_COUNT_ANNOTATION: &str = "muster.dev/min-count";
/// The nodes that the Workload's template keeps off.
const EXCLUDED_NODES_ANNOTATION: &str = "muster.dev/excluded-nodes";

/// Where a job stands in its queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    /// It has no Workload.
    Absent,
    Waiting(String),
    Admitted,
    /// It must stop its pods, and then give its quota back.
    Evicted(String),
    /// Its Workload cannot be read, for this reason.
    Unknown(String),
}

/// What a Workload asks for, and what it has been given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub least: u32,
    pub most: u32,
    pub admitted: Option<u32>,
    /// How many of the admitted pods have been given back, or are left over from whole slices.
    pub unusable: u32,
    /// Whether Kueue has chosen each pod's node.
    pub pins_pods: bool,
    /// Since when it has been waiting with some nodes excluded, in seconds since the Unix epoch.
    pub excluding_since: Option<i64>,
}

impl Quota {
    /// How many pods the job may have, once it has been admitted.
    pub fn pods(self) -> Option<u32> {
        Some(self.admitted?.saturating_sub(self.unusable))
    }

    /// Whether it asks for what the job wants now. A Workload's counts cannot be edited once it has quota.
    pub fn suits(self, plan: &Plan) -> bool {
        (self.least, self.most) == (plan.elastic.least(), plan.elastic.pods())
    }
}

/// What Kueue must be told of the job's pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkloadState {
    NotReady,
    Ready,
    /// The job will never have more, so the rest of its quota can go back.
    Using {
        pods: u32,
    },
    /// No pod is left after an eviction, so the quota can go back.
    Vacated,
    Finished {
        succeeded: bool,
    },
}

/// A Workload as the API server has it.
#[derive(Clone, Debug, Deserialize)]
pub struct Workload(Value);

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
    let rule = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    let required = json!({"nodeSelectorTerms": [{"matchFields": Vec::from_iter(nodes.iter().map(rule))}]});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    merge(&mut workload["spec"]["podSets"][0]["template"], &json!({"spec": {"affinity": affinity}}));
    workload["metadata"]["annotations"][EXCLUDED_NODES_ANNOTATION] = json!(nodes.join(","));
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

fn number(count: &Value) -> Option<u32> {
    count.as_u64()?.try_into().ok()
}

impl Workload {
    pub fn metadata(&self) -> &Value {
        &self.0["metadata"]
    }

    pub fn name(&self) -> &str {
        self.metadata()["name"].as_str().unwrap_or_default()
    }

    pub fn admission(&self) -> Admission {
        let has_quota = self.0["status"]["admission"].is_object();
        let message = |kind: &str| self.condition(kind)["message"].as_str().unwrap_or_default().to_owned();
        if has_quota && self.is("Evicted") {
            Admission::Evicted(message("Evicted"))
        } else if has_quota && self.is("Admitted") {
            Admission::Admitted
        } else if has_quota {
            Admission::Waiting("quota is reserved, and admission checks are pending".into())
        } else if self.0["spec"]["active"] == false {
            Admission::Waiting(self.deactivation())
        } else {
            Admission::Waiting(message("QuotaReserved"))
        }
    }

    pub fn quota(&self) -> Option<Quota> {
        let most = self.count()?;
        let admitted =
            self.assignment().is_object().then(|| number(&self.assignment()["count"]).unwrap_or(most));
        let least = self.metadata()["annotations"][MIN_COUNT_ANNOTATION]
            .as_str()
            .and_then(|least| least.parse().ok());
        let topology = &self.assignment()["topologyAssignment"];
        // Kueue finds nodes only for whole slices, and leaves any further pod gated.
        let request = &self.0["spec"]["podSets"][0]["topologyRequest"];
        let slice = if topology.is_object() { slice_size(request) } else { 1 };
        let kept = most.saturating_sub(self.reclaimable());
        Some(Quota {
            least: least.unwrap_or(most),
            most,
            admitted,
            unusable: admitted.map_or(0, |pods: u32| pods - kept.min(pods - pods % slice)),
            pins_pods: items(&topology["levels"]).any(|level| level == "kubernetes.io/hostname"),
            excluding_since: self.excluding_since().filter(|_| admitted.is_none()),
        })
    }

    fn count(&self) -> Option<u32> {
        number(&self.0["spec"]["podSets"][0]["count"])
    }

    /// Kueue takes these from the count that was asked for, not from the one that it admitted.
    fn reclaimable(&self) -> u32 {
        number(&self.0["status"]["reclaimablePods"][0]["count"]).unwrap_or(0)
    }

    fn excluding_since(&self) -> Option<i64> {
        self.metadata()["annotations"].get(EXCLUDED_NODES_ANNOTATION)?;
        let times =
            [&self.condition("QuotaReserved")["lastTransitionTime"], &self.metadata()["creationTimestamp"]];
        times.into_iter().find_map(|time| time.as_str()?.parse().ok()).map(Timestamp::as_second)
    }

    /// The patch that ends its exclusion of nodes, and keeps its place in the queue. `plain` was rendered with none.
    pub fn without_exclusion(&self, plain: &Value) -> Value {
        let version = &self.metadata()["resourceVersion"];
        json!({
            "metadata": {"resourceVersion": version, "annotations": {EXCLUDED_NODES_ANNOTATION: null}},
            "spec": {"podSets": plain["spec"]["podSets"]},
        })
    }

    /// Why it is deactivated, and the way on. Kueue never admits it again by itself.
    fn deactivation(&self) -> String {
        let (evicted, limit) = (self.condition("Evicted"), &self.0["spec"]["maximumExecutionTimeSeconds"]);
        let [reason, message] =
            ["reason", "message"].map(|field| evicted[field].as_str().unwrap_or_default());
        let way_on = "to queue it again, suspend the job and resume it";
        if reason.contains("MaximumExecutionTimeExceeded") {
            format!(
                "it has used up the {limit} s of its label {TIME_LIMIT_LABEL}: {way_on}, which starts the time afresh"
            )
        } else if reason.starts_with("DeactivatedDueTo") {
            format!("its Workload is deactivated ({message}): {way_on}")
        } else {
            format!("its Workload is deactivated: {way_on}")
        }
    }

    /// The ResourceFlavors that it was admitted to.
    pub fn flavors(&self) -> std::collections::BTreeSet<&str> {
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

    /// The Workload with its status brought up to date, unless it is already.
    pub fn with_state(&self, state: WorkloadState, now: Timestamp) -> Option<Value> {
        let mut updated = self.clone();
        let has_run = self.is("PodsReady") || self.condition("PodsReady")["reason"] == "WaitForRecovery";
        let (ready, not_ready) =
            if has_run { ("Recovered", "WaitForRecovery") } else { ("Started", "WaitForStart") };
        match state {
            WorkloadState::Ready if self.is("PodsReady") => {}
            WorkloadState::Ready => updated.set("PodsReady", true, ready, now),
            WorkloadState::NotReady => updated.set("PodsReady", false, not_ready, now),
            WorkloadState::Finished { succeeded: true } => updated.set("Finished", true, "Succeeded", now),
            WorkloadState::Finished { succeeded: false } => updated.set("Finished", true, "Failed", now),
            WorkloadState::Using { pods } => updated.reclaim(self.count()?.saturating_sub(pods)),
            WorkloadState::Vacated => updated.vacate(now),
        }
        (updated.0 != self.0).then_some(updated.0)
    }

    /// Kueue refuses a lower number while the Workload has quota.
    fn reclaim(&mut self, count: u32) {
        if count > self.reclaimable() {
            merge(&mut self.0, &json!({"status": {"reclaimablePods": [{"name": POD_SET, "count": count}]}}));
        }
    }

    /// Kueue does not free an evicted job's quota: the job's controller does, when the pods have gone.
    fn vacate(&mut self, now: Timestamp) {
        let admitted =
            self.condition("Admitted")["lastTransitionTime"].as_str().and_then(|time| time.parse().ok());
        let ran = match admitted {
            Some(since) if self.is("Admitted") => now.duration_since(since).as_secs(),
            _ => 0,
        };
        let reason = self.condition("Evicted")["reason"].as_str().unwrap_or("Evicted").to_owned();
        let Some(status) = self.0["status"].as_object_mut() else { return };
        status.remove("admission");
        // It asks for all of its pods again.
        status.remove("reclaimablePods");
        let before = status.get("accumulatedPastExecutionTimeSeconds").and_then(Value::as_i64).unwrap_or(0);
        status.insert("accumulatedPastExecutionTimeSeconds".into(), before.saturating_add(ran.max(0)).into());
        self.set("QuotaReserved", false, "Pending", now);
        self.set("Admitted", false, "NoReservation", now);
        self.set("PodsReady", false, "WaitForStart", now);
        self.set("Requeued", ["Preempted", "NodeFailures"].contains(&&*reason), &reason, now);
    }

    fn set(&mut self, kind: &str, holds: bool, reason: &str, now: Timestamp) {
        let (status, old) = (if holds { "True" } else { "False" }, self.condition(kind));
        if old["status"] == status && old["reason"] == reason {
            return;
        }
        let since = if old["status"] == status {
            old["lastTransitionTime"].clone()
        } else {
            json!(format!("{now:.0}"))
        };
        let mut conditions: Vec<_> =
            items(&self.0["status"]["conditions"]).filter(|old| old["type"] != kind).cloned().collect();
        conditions.push(json!({"type": kind, "status": status, "reason": reason, "message": "", "lastTransitionTime": since}));
        merge(&mut self.0, &json!({"status": {"conditions": conditions}}));
    }

    fn assignment(&self) -> &Value {
        &self.0["status"]["admission"]["podSetAssignments"][0]
    }

    fn condition(&self, kind: &str) -> &Value {
        items(&self.0["status"]["conditions"])
            .find(|condition| condition["type"] == kind)
            .unwrap_or(&Value::Null)
    }

    fn is(&self, kind: &str) -> bool {
        self.condition(kind)["status"] == "True"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(seconds).unwrap()
    }

    fn admitted() -> Workload {
        let assignment = json!({"name": POD_SET, "flavors": {"cpu": "spot", "memory": "spot"}});
        let mut workload = Workload(
            json!({"metadata": {"name": "w"}, "status": {"admission": {"podSetAssignments": [assignment]}}}),
        );
        workload.set("QuotaReserved", true, "QuotaReserved", at(100));
        assert!(matches!(workload.admission(), Admission::Waiting(_)));
        workload.set("Admitted", true, "Admitted", at(100));
        workload
    }

    #[test]
    fn pods_ready_tells_a_start_from_a_recovery() {
        let mut workload = admitted();
        for (state, reason) in [
            (WorkloadState::NotReady, "WaitForStart"),
            (WorkloadState::Ready, "Started"),
            (WorkloadState::NotReady, "WaitForRecovery"),
            (WorkloadState::Ready, "Recovered"),
        ] {
            workload = Workload(workload.with_state(state, at(200)).unwrap());
            assert_eq!(workload.condition("PodsReady")["reason"], reason);
            assert_eq!(workload.with_state(state, at(300)), None);
        }
    }

    #[test]
    fn vacating_frees_the_quota_and_requeues_only_after_preemption() {
        for (reason, requeued) in [("Preempted", true), ("PodsReadyTimeout", false)] {
            let mut workload = admitted();
            workload.set("Evicted", true, reason, at(150));
            assert!(matches!(workload.admission(), Admission::Evicted(_)));
            let vacated = Workload(workload.with_state(WorkloadState::Vacated, at(160)).unwrap());
            assert!(matches!(vacated.admission(), Admission::Waiting(_)));
            assert_eq!((vacated.is("Requeued"), vacated.is("QuotaReserved")), (requeued, false));
            assert_eq!(vacated.0["status"]["accumulatedPastExecutionTimeSeconds"], 60);
        }
    }

    #[test]
    fn pods_are_gated_when_kueue_has_chosen_their_nodes() {
        let mut workload = admitted();
        workload.0["spec"] = json!({"podSets": [{"topologyRequest": {"podIndexLabel": "index"}}]});
        assert!(workload.placement(&[], &json!({})).unwrap()["spec"]["schedulingGates"].is_null());
        workload.0["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"] = json!({});
        let placement = workload.placement(&[], &json!({})).unwrap();
        assert_eq!(placement["spec"]["schedulingGates"], json!([{"name": "kueue.x-k8s.io/topology"}]));
        assert_eq!(
            placement["metadata"]["annotations"]["kueue.x-k8s.io/podset-unconstrained-topology"],
            "true"
        );
    }

    #[test]
    fn only_whole_slices_are_asked_for_and_used() {
        let mut job = crate::plan::fixtures::job(
            "replicas: 8, elastic: {minReplicas: 3}, podTemplate: {metadata: {annotations: \
             {kueue.x-k8s.io/podset-slice-required-topology: rack, kueue.x-k8s.io/podset-slice-size: '4'}}}",
        );
        job.metadata.labels = Some([(crate::plan::QUEUE_LABEL.into(), "q".into())].into());
        let plan = crate::plan::plan(&job, 1, &Default::default()).unwrap();
        let mut workload = Workload(workload(&plan, &json!({}), None).unwrap());
        assert_eq!(workload.0["spec"]["podSets"][0]["minCount"], 4);

        workload.0["status"] =
            json!({"admission": {"podSetAssignments": [{"count": 7, "topologyAssignment": {}}]}});
        let quota = workload.quota().unwrap();
        assert!(quota.suits(&plan));
        assert_eq!((quota.admitted, quota.pods()), (Some(7), Some(4)));
    }

    #[test]
    fn flavors_place_the_pods_unless_they_contradict_them() {
        let workload = admitted();
        assert_eq!(Vec::from_iter(workload.flavors()), ["spot"]);
        let flavors = [json!({"spec": {"nodeLabels": {"pool": "spot"}, "tolerations": [{"key": "spot"}]}})];
        let placement = workload.placement(&flavors, &json!({})).unwrap();
        assert_eq!(
            placement["spec"],
            json!({"nodeSelector": {"pool": "spot"}, "tolerations": [{"key": "spot"}]})
        );
        let pinned = json!({"spec": {"nodeSelector": {"pool": "own"}}});
        assert!(workload.placement(&flavors, &pinned).unwrap_err().contains("pool"));
    }

    #[test]
    fn a_deactivated_workload_says_why_and_how_to_go_on() {
        for (reason, words) in [
            (
                "DeactivatedDueToMaximumExecutionTimeExceeded",
                "the 600 s of its label kueue.x-k8s.io/max-exec",
            ),
            ("DeactivatedDueToRequeuingLimitExceeded", "deactivated (in Kueue's words)"),
            ("Deactivated", "deactivated:"),
        ] {
            let evicted =
                json!({"type": "Evicted", "status": "True", "reason": reason, "message": "in Kueue's words"});
            let spec = json!({"active": false, "maximumExecutionTimeSeconds": 600});
            let admission = Workload(json!({"spec": spec, "status": {"conditions": [evicted]}})).admission();
            let Admission::Waiting(why) = admission else { panic!("{admission:?}") };
            assert!(why.contains(words) && why.contains("suspend the job and resume it"), "{why}");
        }
    }
}
