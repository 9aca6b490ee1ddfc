use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::plan::fixtures::*;
use crate::plan::{Site, plan};
use crate::protocol::{Command, Environment, Facts, Launch, Text, Variable};

fn pod(spec: &str, replica: u32) -> Value {
    Pods::new(&planned(spec), &Attempt::first()).pod(replica).unwrap()
}

/// Replica 0 of a job, at a site that has this pod template for the job's type of accelerator.
fn pod_at_site(template: &str, spec: &str) -> Value {
    let site =
        format!("accelerators: {{CPU: {{podTemplate: {template}}}, NPU: {{podTemplate: {template}}}}}");
    let site: Site = serde_json::from_value(serde_saphyr::from_str(&site).unwrap()).unwrap();
    Pods::new(&plan(&job(spec), 1, &site).unwrap(), &Attempt::first()).pod(0).unwrap()
}

fn trainer(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]
}

fn each<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    list.as_array().into_iter().flatten().filter_map(|item| item[key].as_str()).collect()
}

/// The trainer's first process, once the kubelet has expanded references.
fn as_the_kubelet_starts(pod: &Value) -> Command {
    first_process(trainer(pod))
}

fn first_process(container: &Value) -> Command {
    let items = |field: &str| container[field].as_array().cloned().unwrap_or_default();
    let text = |value: &Value| Text::user(value.as_str().unwrap_or_default());
    let env = items("env")
        .iter()
        .map(|set| Variable::new(set["name"].as_str().unwrap(), text(&set["value"])))
        .collect();
    let command = items("command").iter().chain(&items("args")).map(text).collect();
    Launch { command, env }.resolve(&Facts::new(["10.0.0.1"], &[]), &Environment::new()).unwrap()
}

/// Rank 0, through the kubelet and, if there is one, the agent.
fn first_rank(pod: &Value) -> Command {
    let mut container = as_the_kubelet_starts(pod);
    let Some(orders) = container.env.get("MUSTER_ORDERS") else { return container };
    let orders: Orders = serde_json::from_str(orders).unwrap();
    let rank = orders.work.launch.resolve(&Facts::new(["10.0.0.1"], &[]), &container.env).unwrap();
    container.env.extend(rank.env);
    Command { words: rank.words, env: container.env }
}

#[test]
fn a_gpu_job_renders_as_recorded() {
    let plan =
        planned("replicas: 4, accelerator: {type: GPU, count: 8}, hyperparameters: {lr: 3.0e-4, epochs: 90}");
    let mut objects = supporting_objects(&plan, 1);
    objects.push(Pods::new(&plan, &Attempt::first()).pod(1).unwrap());
    insta::assert_json_snapshot!(objects);
}

#[test]
fn the_pod_spec_shows_the_wiring() {
    let container = as_the_kubelet_starts(&pod("replicas: 2, accelerator: {type: GPU, count: 4}", 1));
    assert_env(&container, "RANK=4 NODE_RANK=1 WORLD_SIZE=8 MASTER_PORT=29500 MUSTER_REPLICA=1");
    assert_eq!(container.env["MASTER_ADDR"], planned("").identity.hosts(2)[0]);
}

#[test]
fn init_containers_and_sidecars_know_their_place_unless_they_say_otherwise() {
    let template = "initContainers: [{name: fetch, image: i, args: [shard-$(NODE_RANK)]}], containers: \
                    [{name: side, image: i, env: [{name: MASTER_PORT, value: '1'}, {name: AT, value: $(MUSTER_JOB)}]}]";
    for launcher in ["type: MPI", "agent: false"] {
        let spec =
            format!("replicas: 3, launcher: {{{launcher}, port: 77}}, podTemplate: {{spec: {{{template}}}}}");
        let pod = pod(&spec, 2);
        let (fetch, ours) = pod["spec"]["initContainers"].as_array().unwrap().split_last().unwrap();
        assert!(ours.iter().all(|installer| installer["env"].is_null()));
        let fetch = first_process(fetch);
        assert_eq!(fetch.words, ["shard-2"]);
        assert_env(&fetch, "MASTER_PORT=77 MUSTER_JOB=demo MUSTER_RUN=1 MUSTER_REPLICAS=3 !RANK");
        assert_eq!(fetch.env["MASTER_ADDR"], planned("").identity.hosts(3)[0]);
        let side = &pod["spec"]["containers"][1];
        assert_env(&first_process(side), "NODE_RANK=2 MASTER_PORT=1 AT=demo");
        assert_eq!(each(&side["env"], "name").len(), 8);
    }
}

#[test]
fn every_container_of_every_pod_of_a_run_has_its_id() {
    let side = "{name: side, image: i, args: [$(MUSTER_RUN_ID)]}";
    let spec = format!(
        "replicas: 2, args: [$(MUSTER_RUN_ID)], env: [{{name: OUT, value: /ckpt/$(MUSTER_RUN_ID)}}], \
         podTemplate: {{spec: {{initContainers: [{side}], containers: [{side}]}}}}"
    );
    for more in ["failurePolicy: {spares: 1}", "launcher: {agent: false}"] {
        let plan = planned(&format!("{spec}, {more}"));
        let id = plan.identity.run_id();
        assert_eq!(plan.warnings, []);
        let [first, later] = [1, 5].map(|number| Pods::new(&plan, &Attempt { number, ..Attempt::first() }));
        let spares = (0..plan.elastic.spares).map(|number| later.spare(number));
        for pod in [first.pod(0), later.pod(1)].into_iter().chain(spares).map(Result::unwrap) {
            let rank = first_rank(&pod);
            assert_env(&rank, &format!("MUSTER_RUN_ID={id} OUT=/ckpt/{id}"));
            assert_eq!(rank.words.last(), Some(&id));
            for list in ["initContainers", "containers"] {
                assert_eq!(
                    first_process(pod["spec"][list].as_array().unwrap().last().unwrap()).words,
                    [&*id]
                );
            }
        }
    }
}

#[test]
fn a_pod_does_not_grow_with_the_gang_or_name_the_clusters_domain() {
    let [small, large] = [10, 10_000]
        .map(|replicas| pod(&format!("replicas: {replicas}, launcher: {{type: MPI}}"), 1).to_string());
    assert!(large.len() < small.len() + 100);
    assert!(!large.contains("cluster.local"));
}

#[test]
fn nothing_appears_twice() {
    let pod = pod(
        "accelerator: {type: GPU}, launcher: {agent: false}, env: [{name: PYTHONUNBUFFERED, value: '0'}], \
         volumes: [{name: shm, emptyDir: {}}], volumeMounts: [{name: shm, mountPath: /dev/shm/}], \
         podTemplate: {spec: {tolerations: [{key: nvidia.com/gpu, operator: Exists}]}}",
        0,
    );
    assert_eq!(
        each(&trainer(&pod)["env"], "name").iter().filter(|name| **name == "PYTHONUNBUFFERED").count(),
        1
    );
    assert_eq!(each(&trainer(&pod)["volumeMounts"], "name"), ["shm"]);
    assert_eq!(pod["spec"]["tolerations"], json!([{"key": "nvidia.com/gpu", "operator": "Exists"}]));
    assert_eq!(trainer(&pod)["command"], json!(["python", "train.py"]));
    assert!(pod["spec"]["initContainers"].is_null());
}

#[test]
fn the_installer_has_a_seccomp_profile_of_its_own_only_if_the_trainer_has() {
    let confined = "securityContext: {seccompProfile: {type: Localhost, localhostProfile: p}}";
    for (template, profile) in [
        (String::new(), Value::Null),
        (confined.into(), Value::Null),
        (format!("containers: [{{name: trainer, {confined}}}]"), json!({"type": "RuntimeDefault"})),
    ] {
        let pod = pod(&format!("podTemplate: {{spec: {{{template}}}}}"), 0);
        assert_eq!(pod["spec"]["initContainers"][0]["securityContext"]["seccompProfile"], profile);
    }
}

#[test]
fn the_installer_asks_for_what_the_trainer_does_but_never_for_cores_of_its_own() {
    let site =
        "{spec: {containers: [{name: trainer, resources: {limits: {cpu: 4, memory: 1Gi, rdma/a: 1}}}]}}";
    for (own, expected) in [
        ("{}", json!({"limits": {"cpu": "3999m", "memory": "1Gi"}})),
        (
            "{limits: {cpu: 1000m}, requests: {cpu: 1}}",
            json!({"limits": {"cpu": "999m", "memory": "1Gi"}, "requests": {"cpu": "999m"}}),
        ),
        ("{limits: {cpu: 1500m, memory: 2Gi}}", json!({"limits": {"cpu": "1500m", "memory": "2Gi"}})),
        ("{limits: {cpu: 0}}", json!({"limits": {"cpu": "0", "memory": "1Gi"}})),
        // A Burstable pod has no cores of its own, and a LimitRange may bound the ratio.
        ("{requests: {cpu: 2}}", json!({"limits": {"cpu": 4, "memory": "1Gi"}, "requests": {"cpu": "2"}})),
    ] {
        let pod = pod_at_site(site, &format!("resources: {own}"));
        assert_eq!(pod["spec"]["initContainers"][0]["resources"], expected, "{own}");
    }
}

#[test]
fn a_variable_can_extend_the_images_value() {
    let plan = planned("env: [{name: PATH, value: '$(PATH):/x'}]");
    assert!(
        !as_the_kubelet_starts(&Pods::new(&plan, &Attempt::first()).pod(0).unwrap()).env.contains_key("PATH")
    );
    let image = Environment::from([("PATH".into(), "/bin".into())]);
    assert_env(&plan.work.launch.resolve(&met(&plan, &[]), &image).unwrap(), "PATH=/bin:/x");
}

#[test]
fn the_job_wins_over_the_site_and_pods_keep_out_of_other_tools_claims() {
    let template = json!({"spec": {"runtimeClassName": "nvidia", "priorityClassName": "low", "tolerations": [{"key": "site"}]}});
    let site = json!({"accelerators": {"gpu": {"modelLabel": "cloud/gpu", "podTemplate": template}}});
    let site: Site = serde_json::from_value(site).unwrap();
    let mut job =
        job("accelerator: {type: GPU, model: l4}, podTemplate: {spec: {priorityClassName: high, later: 1}}");
    let labels = ["team", "kueue.x-k8s.io/queue-name", "app.kubernetes.io/instance"];
    job.metadata.labels = Some(labels.map(|label| (label.into(), "x".into())).into());

    let pod = Pods::new(&plan(&job, 1, &site).unwrap(), &Attempt::first()).pod(0).unwrap();
    let spec = &pod["spec"];
    assert_eq!(
        (&spec["runtimeClassName"], &spec["priorityClassName"], &spec["later"]),
        (&json!("nvidia"), &json!("high"), &json!(1))
    );
    assert_eq!(spec["nodeSelector"], json!({"cloud/gpu": "l4"}));
    assert_eq!(each(&spec["tolerations"], "key"), ["nvidia.com/gpu", "site"]);
    assert_eq!(labels.map(|label| pod["metadata"]["labels"][label].is_string()), [true, false, false]);
}

#[test]
fn the_node_affinities_of_the_model_the_site_and_the_job_all_hold() {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let template = |keys: &[&str]| {
        let terms = keys.iter().map(|key| json!({"matchExpressions": [{"key": key, "operator": "Exists"}]}));
        json!({"spec": {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": Vec::from_iter(terms)}}}}})
    };
    let spec =
        |keys| format!("accelerator: {{type: NPU, model: Ascend910B}}, podTemplate: {}", template(keys));
    let pod = pod_at_site(&template(&["site"]).to_string(), &spec(&["a", "b"]));
    let terms = pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"].as_array().unwrap();
    let keys: Vec<_> = terms.iter().map(|term| each(&term["matchExpressions"], "key")).collect();
    assert_eq!(keys, [["accelerator-type", "site", "a"], ["accelerator-type", "site", "b"]]);

    let field = format!("spec.podTemplate.spec.affinity.nodeAffinity.{REQUIRED}.nodeSelectorTerms");
    assert_refused(&spec(&["a"; 2001]), &field, "more than 2000 terms");
}

#[test]
fn autoscalers_are_kept_off_unless_a_template_lets_them() {
    let keys = ["karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"];
    let values = |pod: Value| keys.map(|key| pod["metadata"]["annotations"][key].clone());
    assert_eq!(values(pod("launcher: {agent: false}", 0)), ["true", "false"]);
    let [site, own] = [(keys[0], "false"), (keys[1], "true")]
        .map(|(key, value)| json!({"metadata": {"annotations": {key: value}}}).to_string());
    assert_eq!(values(pod_at_site(&site, &format!("podTemplate: {own}"))), ["false", "true"]);
}

#[test]
fn each_replica_mounts_a_claim_of_its_own_that_the_job_owns() {
    let spec = "replicas: 2, volumeMounts: [{name: data, mountPath: /data}], volumeClaimTemplates: [{metadata: \
                {name: data, labels: {a: b}}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}, later: 1}}]";
    let [claim] = &Vec::from_iter(volume_claims(&planned(spec), 1))[..] else { panic!("one claim") };
    assert_eq!((&claim["metadata"]["name"], &claim["spec"]["later"]), (&json!("data-demo-1"), &json!(1)));
    assert_eq!(
        claim["metadata"]["labels"],
        json!({"a": "b", "muster.dev/job": "demo", "muster.dev/replica": "1"})
    );
    assert_eq!(each(&claim["metadata"]["ownerReferences"], "uid"), ["uid-1"]);

    let later_run = plan(&job(spec), 2, &Site::default()).unwrap();
    let later_pod = Pods::new(&later_run, &Attempt { number: 3, ..Attempt::first() }).pod(1).unwrap();
    let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data-demo-1"}});
    for pod in [pod(spec, 1), later_pod] {
        assert_eq!(pod["spec"]["volumes"].as_array().unwrap().last(), Some(&volume));
    }
}

#[test]
fn a_device_class_replaces_the_resource() {
    let spec = "accelerator: {type: GPU, count: 2, deviceClassName: gpu.nvidia.com}";
    let [template] = &supporting_objects(&planned(spec), 1)[..] else { panic!("one object") };
    let wanted = json!({"allocationMode": "ExactCount", "count": 2, "deviceClassName": "gpu.nvidia.com"});
    assert_eq!(template["spec"]["spec"]["devices"]["requests"][0]["exactly"], wanted);
    let pod = pod(spec, 0);
    assert_eq!(pod["spec"]["resourceClaims"][0]["resourceClaimTemplateName"], template["metadata"]["name"]);
    assert_eq!(trainer(&pod)["resources"], json!({"claims": [{"name": "muster-devices"}]}));
}

#[test]
fn a_template_may_not_repeat_a_field_of_the_job() {
    let template = |spec: &str| format!("podTemplate: {{spec: {{{spec}}}}}");
    assert_refused(
        &template("containers: [{name: trainer, image: x}]"),
        "spec.podTemplate.spec.containers[0].image",
        "spec.image",
    );
    assert_refused(
        &template("containers: [{name: main, tty: true}]"),
        "spec.podTemplate.spec.containers[0]",
        "`trainer`",
    );
    assert_refused(
        &template("restartPolicy: OnFailure"),
        "spec.podTemplate.spec.restartPolicy",
        "failurePolicy",
    );
}

fn received(value: &Value, style: &str, agent: bool) -> Command {
    let mut job = job(&format!("hyperparameterFormat: {{style: {style}}}, launcher: {{agent: {agent}}}"));
    job.spec.hyperparameters.insert("k".into(), value.clone());
    first_rank(&Pods::new(&plan(&job, 1, &Site::default()).unwrap(), &Attempt::first()).pod(0).unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn any_text_arrives_exactly(text in r#"(\$\(RANK\)|\{\{rank\}\}|[-$()'" \\\n]|[^\x00]){0,12}"#, agent: bool) {
        let value = json!(text);
        let rank = received(&value, "Equals", agent);
        prop_assert_eq!(&rank.words[2..], [format!("--k={text}")]);
        prop_assert_eq!(serde_json::from_str::<Value>(&rank.env["MUSTER_HYPERPARAMETERS"]).unwrap(), json!({"k": text}));
        let words = received(&value, "Flags", agent).words;
        prop_assert_eq!(words[2..].join("="), format!("--k={text}"));
        prop_assert_eq!(words.len() == 3, text.starts_with('-'));
    }

    #[test]
    fn any_number_arrives_exactly_and_without_an_exponent(whole: i64, float: f64, agent: bool) {
        prop_assert_eq!(&received(&json!(whole), "Equals", agent).words[2], &format!("--k={whole}"));
        let word = received(&json!(float), "Equals", agent).words.remove(2);
        prop_assert!(!word.contains('e') && word["--k=".len()..].parse() == Ok(float));
    }

    #[test]
    fn no_pod_template_causes_a_panic(template in r#"\{"(containers|initContainers|volumes|affinity|tolerations)":(1|"a"|\[\]|\{\}|\[1\]|\[\{"name":"trainer"(,"(ports|securityContext)":(1|\[1\]))?\}\])\}"#) {
        let job = job(&format!("accelerator: {{type: TPU, model: v5e, topology: 4x4}}, podTemplate: {{spec: {template}}}"));
        if let Ok(plan) = plan(&job, 1, &Site::default()) {
            let pod = Pods::new(&plan, &Attempt::first()).pod(0).unwrap();
            prop_assert_eq!(&trainer(&pod)["image"], "train:1");
        }
    }
}
