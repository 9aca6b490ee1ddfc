//! `muster convert`, on the manifests in `foreign/`.

use serde_json::{Value, json};

use crate::support::{Folder, ROOT};

fn read(name: &str) -> String {
    std::fs::read_to_string(format!("{ROOT}/tests/cli/foreign/{name}.yaml")).unwrap()
}

fn parse(yaml: &str) -> Value {
    serde_saphyr::from_str(yaml).unwrap()
}

/// The job, which `validate` has passed, and the last step of each field that has a note.
fn convert(manifest: &str) -> (Value, String) {
    let ran = Folder::new().pipe(manifest, "convert -f -").exits(0);
    Folder::new().pipe(&ran.out, "validate -f -").exits(0).says("1 valid job");
    let notes = ran.err.lines().filter(|line| !line.contains("in the result"));
    let fields = notes.filter_map(|line| line.split(": ").nth(2)?.rsplit('.').next());
    (parse(&ran.out), Vec::from_iter(fields).join(" "))
}

#[test]
fn a_pytorch_job_starts_its_command_once_in_each_pod() {
    let (job, noted) = convert(&read("pytorch-job"));
    let expected = r#"
        image: example.org/speech:2
        command: [bash, -c, "cd /src\ntorchrun fit.py --store tcp://$(MASTER_ADDR):23456\n"]
        env: [{name: LOG, value: debug}]
        resources: {limits: {memory: 64Gi}}
        volumes: [{name: cache, emptyDir: {}}]
        volumeMounts: [{name: cache, mountPath: /cache}]
        replicas: 4
        elastic: {minReplicas: 2, maxReplicas: 6}
        accelerator: {type: GPU, count: 4}
        launcher: {type: PerPod, processesPerReplica: 4, port: 23456}
        failurePolicy: {maxRestarts: 6}
        podTTLSecondsAfterFinished: 0
        podTemplate:
          metadata: {annotations: {sidecar.istio.io/inject: "false"}}
          spec:
            priorityClassName: high
            containers: [{name: trainer, imagePullPolicy: Always}, {name: exporter, image: "example.org/exporter:1"}]"#;
    assert_eq!(job["spec"], parse(expected));
    assert_eq!(job["metadata"], parse(&read("pytorch-job"))["metadata"]);
    assert_eq!(
        noted,
        "rdzvBackend managedBy minAvailable nodeSelector memory template command env[0] env[1]"
    );
}

#[test]
fn an_mpi_job_becomes_a_driver_in_the_workers_pods() {
    let (job, noted) = convert(&read("mpi-job"));
    let expected = r#"
        image: example.org/waves:3
        command: [mpirun, -n, "6", /opt/waves]
        env: [{name: GRID, value: fine}]
        resources: {limits: {cpu: "8"}}
        replicas: 3
        accelerator: {type: GPU, count: 2, vendor: AMD}
        launcher: {type: Driver, processesPerReplica: 2}
        ttlSecondsAfterFinished: 600
        podTemplate: {spec: {containers: [{name: trainer, securityContext: {runAsUser: 1200}}]}}"#;
    assert_eq!(job["spec"], parse(expected));
    assert_eq!(noted, "sshAuthMountPath initContainers args env cpu command readinessProbe");
}

#[test]
fn the_launcher_takes_nothing_from_the_workers() {
    let mut source = parse(&read("mpi-job"));
    for (role, volume, devices) in [("Launcher", "emptyDir", ""), ("Worker", "hostPath", "0,1")] {
        let pod = &mut source["spec"]["mpiReplicaSpecs"][role]["template"]["spec"];
        pod["volumes"] = json!([{"name": "data", volume: if role == "Worker" { json!({"path": "/d"}) } else { json!({}) }}]);
        pod["containers"][0]["env"] = json!([{"name": "A", "value": role}, {"name": format!("{role}_VISIBLE_DEVICES"), "value": devices}]);
    }
    let (job, noted) = convert(&serde_saphyr::to_string(&source).unwrap());
    assert_eq!(job["spec"]["volumes"], parse("[{name: data, hostPath: {path: /d}}]"));
    assert_eq!(
        job["spec"]["env"],
        parse("[{name: A, value: Worker}, {name: Worker_VISIBLE_DEVICES, value: '0,1'}]")
    );
    assert!(["emptyDir", "value", "env[1]"].iter().all(|field| noted.contains(field)), "{noted}");
}

#[test]
fn a_host_is_renamed_in_every_container_and_nowhere_in_a_path() {
    let words = "[until nslookup lm-slice-0-0.lm; do, /ckpt/lm-slice-0-0.pt, lm-slice-0-0-logs]";
    let init = format!("initContainers: [{{name: wait, image: i, args: {words}}}]");
    let (job, _) = convert(&read("job-set").replace("hostNetwork: true", &init));
    let init = &job["spec"]["podTemplate"]["spec"]["initContainers"][0];
    assert_eq!(init["args"], parse(&words.replace("lm-slice-0-0.lm", "$(MASTER_ADDR)")));
    assert_eq!(init["env"][0]["name"], "JOB_COMPLETION_INDEX");
}

#[test]
fn a_job_set_of_tpu_slices_keeps_its_shape() {
    let (job, noted) = convert(&read("job-set"));
    let expected = "
        image: example.org/lm:1
        command: [python, pretrain.py, --head, $(MASTER_ADDR), --peer, lm-slice-1-0.lm]
        env: [{name: JOB_COMPLETION_INDEX, value: $(NODE_RANK)}, {name: SHARD, value: $(NODE_RANK)}]
        replicas: 8
        accelerator: {type: TPU, count: 4, model: v5e, topology: 4x4, slices: 2}
        launcher: {type: PerPod}
        failurePolicy: {maxRestarts: 4}
        podTemplate: {spec: {hostNetwork: true}}";
    assert_eq!(job["spec"], parse(expected));
    assert_eq!(noted, "replicas command command valueFrom");
    let two_roles = read("job-set") + "  - {name: driver}\n";
    assert_eq!(Folder::new().pipe(&two_roles, "convert -f -").exits(1).says("one kind of pod").out, "");
}

#[test]
fn a_train_job_is_laid_over_its_runtime() {
    let (job, noted) = convert(&format!("{}---\n{}", read("train-job"), read("runtime")));
    let expected = "
        image: example.org/torch:2
        command: [torchrun, tune.py]
        env: [{name: MODE, value: lora}, {name: HOME, value: /tmp}]
        replicas: 2
        accelerator: {type: GPU, count: 1, resourceName: nvidia.com/mig-3g.40gb}
        launcher: {type: PerPod}
        podTemplate: {spec: {serviceAccountName: tuner}}";
    assert_eq!(job["spec"], parse(expected));
    assert_eq!(noted, "numProcPerNode replicatedJobs[0] initializer");
    let patient = read("runtime").replace("numProcPerNode: auto", "elasticPolicy: {maxRestarts: 10}");
    let (job, _) = convert(&format!("{}---\n{patient}", read("train-job")));
    assert_eq!(job["spec"]["failurePolicy"]["maxRestarts"], 10);

    Folder::new()
        .pipe(&read("train-job"), "convert -f -")
        .exits(1)
        .says("kubectl get clustertrainingruntime torch");
    let (alone, noted) = convert(&read("train-job").replace("numNodes: 2", "image: own"));
    assert_eq!((&alone["spec"]["image"], &*noted), (&json!("own"), "runtimeRef initializer"));
}

#[test]
fn a_result_that_would_train_the_wrong_thing_is_not_printed() {
    let alone = read("pytorch-job").replace("torchrun fit.py", "torchrun --standalone fit.py");
    let ran = Folder::new().pipe(&alone, "convert -f -");
    assert!(ran.err.contains("in the result, spec.command") && ran.err.contains("--standalone"), "{ran:?}");
    let ran = Folder::new().pipe(&read("mpi-job").replace("cpu: 8", "cpu: lots"), "convert -f -").exits(1);
    assert_eq!(ran.says("is not a quantity").out, "");
    Folder::new().pipe("{apiVersion: v1, kind: Pod}", "convert -f -").exits(1).says("a Pod is not converted");
}
