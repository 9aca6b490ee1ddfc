//! Installing, upgrading and removing the operator.

use serde_json::{Value, json};

use crate::gated::{fingerprint, finish, gated, running};
use crate::kueue::queued;
use crate::release::{self, chart};
use crate::support::cluster::{self, OPERATOR_NAMESPACE, ROOT};
use crate::support::{Manifest, Test, text, variable, wait_until};
use crate::third_party;

fn rendered(values: &str) -> Result<Vec<Value>, String> {
    let yaml =
        cluster::script("cluster", &["exec", "helm", "template", "muster", &chart(), "-f", "-"], values)?;
    Ok(serde_saphyr::from_multiple(&yaml).unwrap())
}

#[test]
fn values_reach_the_objects_and_mistakes_are_refused() {
    let objects = rendered(
        "
image: {repository: example.org/muster, tag: v9, pullSecrets: [registry]}
gang: Volcano
departureTaints: [example.org/going]
replicas: 2
resources: {limits: {memory: 1Gi}}
nodeSelector: {pool: system}
tolerations: [{key: system, operator: Exists}]
metrics: {serviceMonitor: {enabled: true, labels: {release: prometheus}}}",
    )
    .unwrap();
    let the = |kind: &str| objects.iter().find(|object| object["kind"] == kind).unwrap();

    let (deployment, service, monitor) = (&the("Deployment")["spec"], the("Service"), the("ServiceMonitor"));
    let pod = &deployment["template"]["spec"];
    assert_eq!(deployment["replicas"], 2);
    assert_eq!(pod["containers"][0]["image"], "example.org/muster:v9");
    assert_eq!(pod["containers"][0]["resources"]["limits"]["memory"], "1Gi");
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "registry"}]));
    assert_eq!(
        (text(&pod["nodeSelector"]["pool"]), text(&pod["tolerations"][0]["key"])),
        ("system", "system")
    );
    let site: Value = serde_saphyr::from_str(text(&the("ConfigMap")["data"]["site.yaml"])).unwrap();
    assert_eq!((text(&site["agent"]["image"]), text(&site["gang"])), ("example.org/muster:v9", "Volcano"));
    assert_eq!(site["departureTaints"], json!(["example.org/going"]));
    assert_eq!(monitor["metadata"]["labels"]["release"], "prometheus");
    assert_eq!(monitor["spec"]["endpoints"][0]["port"], service["spec"]["ports"][0]["name"]);
    for (key, value) in monitor["spec"]["selector"]["matchLabels"].as_object().unwrap() {
        assert_eq!(service["metadata"]["labels"][key], *value);
    }

    for (values, word) in
        [("replica: 2", "replica"), ("gang: Yunikorn", "gang"), ("log: {format: xml}", "format")]
    {
        assert!(rendered(values).unwrap_err().contains(word));
    }
}

#[test]
fn the_chart_refuses_a_kubernetes_that_is_too_old() {
    let on = |version| {
        cluster::script("cluster", &["exec", "helm", "template", &chart(), "--kube-version", version], "")
    };
    assert!(on("1.29.9").unwrap_err().contains("requires kubeVersion: >=1.30"));
    on("1.30.0-gke.100").unwrap();
}

#[test]
fn a_running_job_outlives_an_upgrade_an_uninstall_and_a_plain_install() {
    let mut test = Test::alone();
    test.submit(gated(&test, "long", "replicas: 2"));
    running(&test, &test.job("long"), 2);
    let before = fingerprint(&test, &test.job("long"));

    let folder = test.folder.to_str().unwrap().to_owned();
    cluster::run(&["exec", "helm", "package", &chart(), "--destination", &folder]);
    let values = "
log: {format: json}
agent: {pullPolicy: Never, pullSecrets: [registry]}
accelerators:
  CPU:
    podTemplate:
      spec: {terminationGracePeriodSeconds: 5, containers: [{name: trainer, env: [{name: NEW, value: new}]}]}";
    release::upgrade(&mut test, &format!("{folder}/muster-{}.tgz", env!("CARGO_PKG_VERSION")), values);
    let pod = &test.submit(Manifest::new("newer", "command: ['true']")).succeeds().pods()[0];
    assert_eq!(variable(pod, "NEW"), ["new"]);
    assert_eq!(pod["spec"]["initContainers"][0]["imagePullPolicy"], "Never");
    assert_eq!(pod["spec"]["imagePullSecrets"], json!([{"name": "registry"}]));
    assert_eq!(fingerprint(&test, &test.job("long")), before);

    // A shorter grace period would have the running agents cut a checkpoint short.
    let policies = || -> Vec<Value> {
        let policy =
            |pod: &Value| serde_json::from_str(text(&pod["metadata"]["annotations"]["muster.dev/policy"]));
        test.job("long").pods().iter().map(|pod| policy(pod).unwrap()).collect()
    };
    let graces = || policies().iter().map(|policy| policy["graceSeconds"].clone()).collect::<Vec<_>>();
    assert_eq!(graces(), [30, 30]);
    test.job("long").patch("spec: {failurePolicy: {maxRestarts: 7}}");
    wait_until("the edit to reach the pods", || policies().iter().all(|policy| policy["maxRestarts"] == 7));
    assert_eq!(graces(), [30, 30]);

    let log = release::log(&release::leader());
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    let about_it =
        |line: &&Value| line["span"]["job"] == "newer" && line["span"]["namespace"] == *test.namespace;
    assert!(lines.iter().filter(about_it).any(|line| line["phase"] == "Starting"), "{log}");

    cluster::run(&["exec", "helm", "uninstall", "muster", "-n", OPERATOR_NAMESPACE]);
    wait_until("the operator to go", || cluster::operator_pods().is_empty());
    assert_eq!(fingerprint(&test, &test.job("long")), before);
    assert!(test.try_apply(Manifest::new("bad", "replicas: 0")).unwrap_err().contains("spec.replicas"));

    // An operator that loses its permissions cannot resign, and the next would wait out its Lease.
    cluster::run(&["kubectl", "delete", "leases", "--all", "-n", OPERATOR_NAMESPACE]);
    let kinds =
        "deployments,services,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings";
    let plain = ["-n", OPERATOR_NAMESPACE, "-l", "app.kubernetes.io/name=muster"];
    test.afterwards(&[&["kubectl", "delete", kinds], &plain[..]].concat());
    test.afterwards(&[&["kubectl", "delete", "deployments", "--cascade=foreground"], &plain[..]].concat());
    for _ in 0..2 {
        cluster::run(&["kubectl", "apply", "-f", &format!("{ROOT}/deploy/muster.yaml")]);
    }
    let job = test.job("long");
    finish(&test, &job);
    job.succeeds();
    assert_eq!(fingerprint(&test, &job), before);
}

#[test]
fn namespaced_roles_are_enough_and_a_lost_namespace_stops_no_other() {
    let mut test = Test::alone();
    third_party::install(&test);
    let values = format!("{{watchNamespaces: [{}, default], rbac: {{aggregate: false}}}}", test.namespace);
    release::upgrade(&mut test, &chart(), &values);
    let cluster_wide =
        ["get", "clusterroles,clusterrolebindings", "-l", "app.kubernetes.io/name=muster", "-oname"];
    assert_eq!(test.kubectl(&cluster_wide), "");

    test.kubectl(&["delete", "rolebinding", "muster", "-n", "default"]);
    test.kubectl(&["delete", "pod", &release::leader(), "-n", OPERATOR_NAMESPACE]);
    let mut urgent = queued(Manifest::new("urgent", "command: ['true']"));
    urgent.0["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] = json!("high");
    let urgent = test.submit(urgent);
    let job = test.submit(Manifest::new("served", "{command: ['true'], replicas: 2}"));

    job.succeeds();
    wait_until("its Event", || !job.events().is_empty());
    urgent.wait("the way out", |status| text(&status["message"]).contains("rbac.clusterReads"));
}
