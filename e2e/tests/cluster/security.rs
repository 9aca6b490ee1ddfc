//! What the operator and users may do, and jobs in locked-down namespaces.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::gated::{gated, running, signal};
use crate::support::cluster::{self, OPERATOR_NAMESPACE, OPERATOR_USER, ROOT};
use crate::support::{BASE_IMAGE, Manifest, Test, items, name, text, wait_until};

const ANYWHERE: &str = "
nodes: list watch
persistentvolumeclaims: create get
pods: create delete get list patch watch
secrets: create
services: create delete patch
coordination.k8s.io/leases: create
events.k8s.io/events: create
kueue.x-k8s.io/localqueues: get
kueue.x-k8s.io/resourceflavors: get
kueue.x-k8s.io/workloadpriorityclasses: get
kueue.x-k8s.io/workloads: create delete get list patch watch
kueue.x-k8s.io/workloads/status: update
muster.dev/trainingjobs: create delete get list patch watch
muster.dev/trainingjobs/finalizers: update
muster.dev/trainingjobs/status: patch
muster.dev/trainingsweeps: get list watch
muster.dev/trainingsweeps/finalizers: update
muster.dev/trainingsweeps/status: patch
resource.k8s.io/resourceclaimtemplates: create delete get
scheduling.k8s.io/priorityclasses: get list
scheduling.run.ai/podgroups: create delete get patch
scheduling.volcano.sh/podgroups: create delete get patch
scheduling.x-k8s.io/podgroups: create delete get patch";

const AT_HOME: &str = "
coordination.k8s.io/leases: create
coordination.k8s.io/leases named muster: get update";

fn parse(table: &str) -> BTreeSet<String> {
    let rows = table.lines().filter_map(|row| row.split_once(": "));
    rows.flat_map(|(resource, verbs)| verbs.split(' ').map(move |verb| format!("{verb} {resource}")))
        .collect()
}

/// What the API server says that a user may do in a namespace, beyond what any service account may.
fn permissions(test: &Test, user: &str, namespace: &str) -> BTreeSet<String> {
    let of = |user: &str| {
        let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview", "spec": {"namespace": namespace}});
        let ask = ["create", "--validate=false", "--as", user, "-ojson", "-f", "-"];
        let review: Value =
            serde_json::from_str(&test.try_kubectl(&ask, &review.to_string()).unwrap()).unwrap();
        let mut allowed = BTreeSet::new();
        for rule in items(&review["status"]["resourceRules"]) {
            let words = |field: &str| items(&rule[field]).iter().map(text);
            let names: String = words("resourceNames").map(|name| format!(" named {name}")).collect();
            for (group, resource) in
                words("apiGroups").flat_map(|group| words("resources").map(move |one| (group, one)))
            {
                let path = format!("{group}/{resource}{names}");
                allowed.extend(words("verbs").map(|verb| format!("{verb} {}", path.trim_start_matches('/'))));
            }
        }
        allowed
    };
    &of(user) - &of("system:serviceaccount:default:nobody")
}

#[test]
fn the_operator_has_exactly_these_permissions() {
    let test = Test::start();
    assert_eq!(permissions(&test, OPERATOR_USER, &test.namespace), parse(ANYWHERE));
    assert_eq!(permissions(&test, OPERATOR_USER, OPERATOR_NAMESPACE), &parse(ANYWHERE) | &parse(AT_HOME));
}

#[test]
fn the_built_in_roles_cover_jobs_but_not_writing_their_status() {
    let test = Test::start();
    let of_both = |table: &str| {
        &parse(&table.replace("KIND", "trainingjobs")) | &parse(&table.replace("KIND", "trainingsweeps"))
    };
    let reading = of_both("muster.dev/KIND: get list watch\nmuster.dev/KIND/status: get list watch");
    let writing = &reading | &of_both("muster.dev/KIND: create update patch delete deletecollection");
    for (role, expected) in [("view", &reading), ("edit", &writing), ("admin", &writing)] {
        test.kubectl(&["create", "rolebinding", role, "--clusterrole", role, "--user", role]);
        wait_until(&format!("{role} to allow {expected:?}"), || {
            let mut allowed = permissions(&test, role, &test.namespace);
            allowed.retain(|permission| permission.contains("muster.dev"));
            allowed == *expected
        });
    }
}

#[test]
fn nothing_that_muster_adds_is_refused_by_restricted_pod_security_or_a_quota() {
    let test = Test::start();
    test.kubectl(&["label", "namespace", &test.namespace, "pod-security.kubernetes.io/enforce=restricted"]);
    let exactly_the_gang = "--hard=requests.cpu=2,limits.cpu=2,requests.memory=2Gi,limits.memory=2Gi";
    test.kubectl(&["create", "quota", "compute", exactly_the_gang]);
    wait_until("the quota", || test.list("resourcequotas")[0]["status"]["used"].is_object());
    let example = std::fs::read_to_string(format!("{ROOT}/examples/restricted.yaml")).unwrap();
    let probe =
        "touch /workspace/a 2>&1; touch /tmp/a /dev/shm/a && wc -l <$MUSTER_HOSTFILE | sed 's/^/hosts /'";
    let mut manifest = Manifest(serde_saphyr::from_str(&example).unwrap()).image(BASE_IMAGE);
    manifest.0["spec"]["command"] = json!(["sh", "-c", probe]);

    let job = test.submit(manifest);

    assert_eq!(job.succeeds().printed("hosts "), ["2", "2"]);
    assert_eq!(job.logs().matches("Read-only file system").count(), 2);
    assert!(job.pods().iter().all(|pod| pod["status"]["qosClass"] == "Guaranteed"));

    let careless = test.submit(Manifest::new("careless", "command: ['true']"));
    careless.wait("the refusal", |status| text(&status["message"]).contains("violates PodSecurity"));
}

#[test]
fn the_status_port_shows_log_lines_only_for_the_uid_and_the_example_policy_opens_it() {
    let test = Test::start();
    let job = test.submit(gated(&test, "talker", "{}"));
    running(&test, &job, 1);
    signal(&test, &job, "exit.0", "3");
    running(&test, &job, 2);
    job.wait("the rank's lines", |status| text(&status["failures"][0]["message"]).contains("rank 0 exits 3"));

    // No network plugin enforces a policy here, so this shows only that it names the right pods and port.
    let example = format!("{ROOT}/examples/network-policy.yaml");
    let policy: Value = serde_json::from_str(&test.kubectl(&["apply", "-ojson", "-f", &example])).unwrap();
    let (pod, opening) = (&job.pods()[0], &policy["spec"]["ingress"][1]);
    assert!(
        pod["metadata"]["labels"][text(&policy["spec"]["podSelector"]["matchExpressions"][0]["key"])]
            .is_string()
    );
    for (key, value) in opening["from"][0]["podSelector"]["matchLabels"].as_object().unwrap() {
        assert_eq!(cluster::operator_pods()[0]["metadata"]["labels"][key], *value);
    }

    let url = format!("http://127.0.0.1:{}/status", opening["ports"][0]["port"]);
    let ask = |token: &str| {
        let header = format!("Authorization: Bearer {token}");
        test.kubectl(&["exec", name(pod), "--", "wget", "-qO-", "--header", &header, &url])
    };
    assert!(ask(text(&job.object()["metadata"]["uid"])).contains("rank 0 exits 3"));
    let public = ask("other");
    assert!(public.contains("restarts") && !public.contains("rank 0 exits 3"), "{public}");
}
