//! A job that fails beside its ranks: in a sidecar, an init container or a volume.

use crate::support::command_line::muster;
use crate::support::{Manifest, Test, text};

#[test]
fn a_sidecar_that_crashes_is_named_and_the_restart_waits_for_it() {
    let test = Test::start();
    test.write(
        "cache.sh",
        "[ -e /shared/crash ] && exit 9
        busybox httpd -p 8080 -h /shared; until [ -e /shared/crash ]; do sleep 0.2; done; exit 9",
    );
    let sidecar = "{name: cache, image: 'e2e/base:1', restartPolicy: Always, command: [sh, /shared/cache.sh],
        startupProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 600},
        volumeMounts: [{name: shared, mountPath: /shared}]}";
    let script = "note start; until [ -e /shared/go ]; do wget -qO /dev/null 127.0.0.1:8080/cache.sh || exit 1; sleep 0.2; done";
    let job = test.submit(test.scripted(
        "cached",
        script,
        &format!("podTemplate: {{spec: {{initContainers: [{sidecar}]}}}}"),
    ));
    job.reaches("Running");
    test.write("crash", "");
    job.says("the sidecar cache of replica 0 has exited with code 9");
    assert_eq!(job.notes(), ["start"]);
    std::fs::remove_file(test.folder.join("crash")).unwrap();
    let status = job.says("when its sidecar cache had failed");
    assert_eq!((&status["restarts"], &status["attempt"]), (&1.into(), &1.into()));
    test.write("go", "");
    job.reaches("Succeeded");
}

#[test]
fn a_sidecar_that_exits_at_every_start_is_named_with_its_output() {
    let test = Test::start();
    let sidecar =
        "{name: cache, image: 'e2e/base:1', restartPolicy: Always, startupProbe: {tcpSocket: {port: 8080}},
        command: [sh, -c, 'echo mounting; echo no such bucket >&2; exit 1']}";
    let spec = format!("{{command: ['true'], podTemplate: {{spec: {{initContainers: [{sidecar}]}}}}}}");
    test.submit(Manifest::new("job", &spec)).says("its sidecar cache has exited with code 1: ");
    muster(&test, "logs job --failed", 0).says("] mounting\n").says("] no such bucket\n");
}

#[test]
fn an_init_containers_output_is_in_the_failure_and_the_logs() {
    let test = Test::start();
    let init = "{name: fetch, image: 'e2e/base:1', command: [sh, -c, 'echo fetching; echo no such bucket >&2; exit 3']}";
    let spec = format!(
        "{{command: ['true'], failurePolicy: {{maxRestarts: 0}}, podTemplate: {{spec: {{initContainers: [{init}]}}}}}}"
    );
    let status = test.submit(Manifest::new("job", &spec)).reaches("Failed");
    assert!(text(&status["failures"][0]["message"]).contains("no such bucket"), "{status}");
    assert!(text(&status["message"]).ends_with("(in init container fetch)"), "{status}");
    muster(&test, "logs job --failed", 0).says("] fetching\n").says("] no such bucket\n");
}

#[test]
fn a_missing_config_map_or_claim_is_named() {
    let test = Test::start();
    let [mapped, claimed] = [("mapped", "configMap: {name: code}"), ("claimed", "persistentVolumeClaim: {claimName: data}")]
        .map(|(name, source)| {
            let spec = format!("{{command: ['true'], volumes: [{{name: v, {source}}}], volumeMounts: [{{name: v, mountPath: /v}}]}}");
            test.submit(Manifest::new(name, &spec))
        });
    claimed.says(r#"persistentvolumeclaim "data" not found"#);
    muster(&test, "status claimed", 0).says("kubectl get pvc");
    assert!(
        text(&mapped.says("cannot mount")["message"]).ends_with("check that these exist: ConfigMap code")
    );
}
