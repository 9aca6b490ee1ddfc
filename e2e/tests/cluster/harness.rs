//! The cluster is as real as the other tests take it to be. These need no operator.

use crate::support::{BASE_IMAGE, Test, cluster, wait_until};

/// Two web servers, the first behind a Service, on different nodes.
fn serve(test: &Test) {
    for pod in ["first", "second"] {
        test.apply(format!(
            "
apiVersion: v1
kind: Pod
metadata: {{name: {pod}, labels: {{pod: {pod}}}}}
spec:
  terminationGracePeriodSeconds: 0
  containers: [{{name: web, image: '{BASE_IMAGE}', command: [httpd, -f, -h, /etc], resources: {{limits: {{cpu: 8}}}}}}]
  affinity:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution: [{{topologyKey: kubernetes.io/hostname, labelSelector: {{}}}}]"
        ));
    }
    test.kubectl(&["expose", "pod", "first", "--port=80"]);
    test.kubectl(&["wait", "pods", "--all", "--for=condition=Ready", "--timeout=5m"]);
}

fn reaches_the_service(test: &Test, pod: &str) -> bool {
    let fetch = ["exec", pod, "--", "timeout", "3", "wget", "-qO-", "http://first/group"];
    test.try_kubectl(&fetch, "").is_ok_and(|page| page.starts_with("root:"))
}

#[test]
fn services_are_reached_from_every_node_and_from_the_api_server() {
    let test = Test::start();
    serve(&test);

    wait_until("another node's pod to reach the Service", || reaches_the_service(&test, "second"));
    wait_until("a pod to reach itself through it", || reaches_the_service(&test, "first"));
    let path = format!("/api/v1/namespaces/{}/services/first:80/proxy/group", test.namespace);
    assert!(cluster::read(&path).unwrap().starts_with("root:"));
    test.kubectl(&["exec", "first", "--", "bash", "-c", ": </dev/tcp/kubernetes.default/443"]);
}
