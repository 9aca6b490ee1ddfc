use serde_json::json;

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
    assert_eq!(placement["metadata"]["annotations"]["kueue.x-k8s.io/podset-unconstrained-topology"], "true");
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
        ("DeactivatedDueToMaximumExecutionTimeExceeded", "the 600 s of its label kueue.x-k8s.io/max-exec"),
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
