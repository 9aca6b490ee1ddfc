//! PodGroups, by which a gang scheduler places all of a job's pods or none.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::api::{GangScheduler, Held, HeldKind};
use crate::json::{items, merge, merged};
use crate::object::{owned, type_of};
use crate::plan::{DeviceRequest, Plan};
use crate::quantity::json_amount;

pub fn kind(scheduler: GangScheduler) -> Option<HeldKind> {
    match scheduler {
        GangScheduler::None => None,
        GangScheduler::Volcano => Some(HeldKind::VolcanoGroup),
        GangScheduler::Coscheduling => Some(HeldKind::CoschedulingGroup),
        GangScheduler::KAI => Some(HeldKind::KaiGroup),
    }
}

/// Coscheduling counts every pod that it has bound, even one that stays on a dead node, so there each attempt has
/// a group of its own. The others count only live pods.
pub fn name(plan: &Plan, attempt: u32) -> String {
    match plan.scheduling.gang_scheduler {
        GangScheduler::Coscheduling if attempt > 1 => {
            format!("{}-{}", plan.identity.job_object_name(), plan.identity.attempt_id(attempt))
        }
        _ => plan.identity.run_object_name(),
    }
}

pub fn pod_group(plan: &Plan, held: &Held) -> Value {
    let kind = held.kind;
    let mut group = owned(type_of(kind), &held.name, &plan.identity);
    group["spec"] = merged(&[&json!({"minMember": plan.elastic.least()}), &plan.scheduling.group_fields]);
    if kind != HeldKind::KaiGroup {
        group["spec"]["minResources"] = json!(total_requests(plan));
    }
    if kind != HeldKind::CoschedulingGroup {
        let queue = &plan.scheduling.scheduler_queue;
        merge(&mut group["spec"], &json!({"queue": queue, "priorityClassName": plan.pod.priority_class}));
    }
    group
}

/// Moves the fields that an older scheduler lacks into a merge patch. The API server refuses to create a group with
/// a field that it does not know, but drops one from a patch.
pub fn split_off_newer_fields(group: &mut Value) -> Option<Value> {
    let (name, value) = group["spec"].as_object_mut()?.remove_entry("stalenessGracePeriod")?;
    Some(json!({"spec": {name: value}}))
}

/// What makes a pod a member of the group, as a pod template.
pub fn membership(plan: &Plan, attempt: u32) -> Value {
    let group = name(plan, attempt);
    let (metadata, scheduler) = match plan.scheduling.gang_scheduler {
        GangScheduler::None => return Value::Null,
        GangScheduler::Volcano => {
            (json!({"annotations": {"scheduling.k8s.io/group-name": group}}), "volcano")
        }
        GangScheduler::Coscheduling => {
            (json!({"labels": {"scheduling.x-k8s.io/pod-group": group}}), "scheduler-plugins-scheduler")
        }
        // KAI's own grouper would make a group of one for an owner that it does not know.
        GangScheduler::KAI => (
            json!({"annotations": {"pod-group-name": group, "kai.scheduler/skip-podgrouper": "true"}}),
            "kai-scheduler",
        ),
    };
    json!({"metadata": metadata, "spec": {"schedulerName": scheduler}})
}

/// What the pods of the least gang ask for together, while their trainers run.
fn total_requests(plan: &Plan) -> BTreeMap<String, String> {
    let template: Value = plan.pod.template.parse();
    let pod = &template["spec"];
    let sidecars = items(&pod["initContainers"]).filter(|init| init["restartPolicy"] == "Always");
    let mut each = BTreeMap::<String, f64>::new();
    for (name, amount) in items(&pod["containers"]).chain(sidecars).flat_map(requests) {
        *each.entry(name).or_default() += amount;
    }
    if let DeviceRequest::Resource(name) = &plan.devices.request {
        *each.entry(name.clone()).or_default() += f64::from(plan.devices.count);
    }
    // A request of the whole pod replaces its containers'.
    each.extend(amounts(&pod["resources"]["requests"]));
    let total = |(name, each): (_, f64)| match each * f64::from(plan.elastic.least()) {
        whole if whole.fract() == 0.0 => (name, whole.to_string()),
        part => (name, format!("{}m", (part * 1000.0).round())),
    };
    each.into_iter().map(total).collect()
}

/// A limit stands in for a missing request.
fn requests(container: &Value) -> BTreeMap<String, f64> {
    ["limits", "requests"].into_iter().flat_map(|list| amounts(&container["resources"][list])).collect()
}

fn amounts(list: &Value) -> impl Iterator<Item = (String, f64)> {
    let quantities = list.as_object().into_iter().flatten();
    quantities.filter_map(|(name, given)| Some((name.clone(), json_amount(given)?)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fixtures::{job, planned};
    use crate::plan::{Site, plan};

    fn volcano_group(plan: &Plan) -> Value {
        pod_group(plan, &Held { kind: HeldKind::VolcanoGroup, name: name(plan, 1) })
    }

    #[test]
    fn a_group_asks_for_the_whole_gang() {
        let plan = planned(
            "replicas: 3, accelerator: {type: GPU, count: 2}, resources: {limits: {cpu: 2, memory: 1Ki}, requests: {cpu: 500m}}, \
             scheduling: {gang: volcano, queue: q}, podTemplate: {spec: {priorityClassName: high}}",
        );
        let expected = json!({
            "minMember": 3,
            "minResources": {"cpu": "1500m", "memory": "3072", "nvidia.com/gpu": "6"},
            "queue": "q",
            "priorityClassName": "high",
        });
        let group = volcano_group(&plan);
        assert_eq!(group["spec"], expected);
        assert_eq!(
            membership(&plan, 1)["metadata"]["annotations"]["scheduling.k8s.io/group-name"],
            group["metadata"]["name"]
        );
    }

    #[test]
    fn a_group_counts_the_sites_resources_and_the_sidecars() {
        let site: Site = serde_saphyr::from_str(
            "{gang: Volcano, accelerators: {CPU: {podTemplate: {spec: {containers: [
               {name: trainer, resources: {requests: {cpu: 4, memory: 1k}}}]}}}}}",
        )
        .unwrap();
        let total = |spec: &str| {
            let plan = plan(&job(&format!("replicas: 2, {spec}")), 1, &site).unwrap();
            volcano_group(&plan)["spec"]["minResources"].take()
        };
        assert_eq!(total(""), json!({"cpu": "8", "memory": "2000"}));
        assert_eq!(total("resources: {requests: {cpu: 1}}"), json!({"cpu": "2", "memory": "2000"}));
        let others = "podTemplate: {spec: {
            containers: [{name: side, image: i, resources: {limits: {cpu: 0.25}}}],
            initContainers: [{name: once, image: i, resources: {requests: {cpu: 1}}},
              {name: proxy, image: i, restartPolicy: Always, resources: {requests: {memory: 1k}}}]}}";
        assert_eq!(total(others), json!({"cpu": "8500m", "memory": "4000"}));
        assert_eq!(total("podTemplate: {spec: {resources: {requests: {cpu: 6}}}}")["cpu"], "12");
    }
}
