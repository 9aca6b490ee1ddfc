//! What a user writes is what the processes get.

use crate::support::{BASE_IMAGE, Manifest, Test, cluster, items, trainer, variable};

const PARSER: &str = "
import argparse
parser = argparse.ArgumentParser()
for flag, kind in [('--steps', int), ('--lr', float), ('--seed', int), ('--tag', str)]:
    parser.add_argument(flag, type=kind)
print('parsed', *vars(parser.parse_args()).values())
";

/// A job whose hyperparameters stay YAML text, for kubectl or Helm to read.
fn job_with_hyperparameters(test: &Test, name: &str, hyperparameters: &str) -> String {
    test.write("parse.py", PARSER);
    let mounted = test.share(Manifest::new(name, "{}").environment("torch"), "/workspace");
    let (volumes, mounts) = (&mounted.0["spec"]["volumes"], &mounted.0["spec"]["volumeMounts"]);
    format!(
        "
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata: {{name: {name}}}
spec:
  image: {BASE_IMAGE}
  command: [python, parse.py]
  volumes: {volumes}
  volumeMounts: {mounts}
  hyperparameters: {hyperparameters}"
    )
}

#[test]
fn numbers_and_strings_survive_kubectl() {
    let test = Test::start();
    let written = r#"{steps: 1000000, lr: 1e-5, seed: 9007199254740993, tag: "007"}"#;
    test.apply(job_with_hyperparameters(&test, "applied", written));

    assert_eq!(test.job("applied").succeeds().printed("parsed "), ["1000000 1e-05 9007199254740993 007"]);
}

#[test]
fn a_variable_from_a_config_map_arrives_and_beats_a_default() {
    let test = Test::start();
    test.kubectl(&["create", "configmap", "settings", "--from-literal=PYTHONUNBUFFERED=mine"]);
    let spec = "envFrom: [{configMapRef: {name: settings}}]";
    let job = test.submit(test.scripted("from", "note $PYTHONUNBUFFERED", spec));
    assert_eq!(job.succeeds().notes(), ["mine"]);
}

#[test]
fn numbers_and_strings_survive_helm() {
    let test = Test::start();
    let template = job_with_hyperparameters(&test, "installed", "{{ toYaml .Values | nindent 4 }}");
    test.write("chart/Chart.yaml", "{apiVersion: v2, name: job, version: 1.0.0}");
    test.write("chart/templates/job.yaml", &template);
    // Helm reads every number in a values file as a float, so an integer past 2^53 needs quotes.
    test.write("chart/values.yaml", r#"{steps: 1000000, lr: 1e-5, seed: "9007199254740993", tag: "007"}"#);
    let chart = test.folder.join("chart");
    cluster::run(&["exec", "helm", "install", "job", chart.to_str().unwrap(), "-n", &test.namespace]);

    assert_eq!(test.job("installed").succeeds().printed("parsed "), ["1000000 1e-05 9007199254740993 007"]);
}

#[test]
fn the_users_variables_win_and_expand() {
    let test = Test::start();
    let spec = r#"
command: [sh, -c, 'echo "unbuffered $PYTHONUNBUFFERED"; echo "url $URL"; echo "master $MASTER_ADDR"']
replicas: 2
env: [{name: PYTHONUNBUFFERED, value: mine}, {name: URL, value: "tcp://$(MASTER_ADDR):$(MASTER_PORT)"}]"#;
    let job = test.submit(Manifest::new("variables", spec));

    assert_eq!(job.succeeds().printed("unbuffered "), ["mine", "mine"]);
    let master = &job.printed("master ")[0];
    assert!(!master.is_empty());
    assert_eq!(job.printed("url "), vec![format!("tcp://{master}:29500"); 2]);
    assert!(job.pods().iter().all(|pod| variable(pod, "PYTHONUNBUFFERED") == ["mine"]));
}

#[test]
fn ranks_cover_the_world_exactly() {
    let test = Test::start();
    test.write(
        "rank.py",
        "import os; os.write(1, 'place {RANK} {LOCAL_RANK} {WORLD_SIZE}\\n'.format(**os.environ).encode())",
    );
    let places: Vec<_> = (0..8).map(|rank| format!("{rank} {} 8", rank % 4)).collect();

    for launcher in ["python", "torchrun"] {
        let spec =
            format!("{{command: [{launcher}, rank.py], replicas: 2, accelerator: {{type: GPU, count: 4}}}}");
        let job = test.submit(test.share(Manifest::new(launcher, &spec).environment("torch"), "/workspace"));
        assert_eq!(job.succeeds().printed("place "), places, "under {launcher}");
    }
}

#[test]
fn processes_and_threads_follow_the_pod_and_not_the_node() {
    let test = Test::start();
    cluster::run(&["advertise", "all", "huawei.com/Ascend910=8"]);
    let threads = |name, spec| {
        let report = "{command: [sh, -c, 'echo threads $OMP_NUM_THREADS'], launcher: {type: PerDevice}}";
        test.submit(Manifest::new(name, report).with(spec)).succeeds().printed("threads ")
    };

    assert_eq!(threads("small", "resources: {limits: {cpu: 2}}"), ["2"]);
    assert_eq!(
        threads("large", "{resources: {limits: {cpu: 64}}, accelerator: {type: NPU, count: 8}}"),
        ["8"; 8]
    );
}

#[test]
fn shared_memory_holds_256_megabytes() {
    let test = Test::start();
    let fill = "command: [dd, if=/dev/zero, of=/dev/shm/batch, bs=1M, count=256]";
    let own = "{volumes: [{name: mine, emptyDir: {medium: Memory}}], volumeMounts: [{name: mine, mountPath: /dev/shm}]}";
    test.submit(Manifest::new("ours", fill)).succeeds();
    let pods = test.submit(Manifest::new("theirs", fill).with(own)).succeeds().pods();

    let mounts =
        items(&trainer(&pods[0])["volumeMounts"]).iter().filter(|mount| mount["mountPath"] == "/dev/shm");
    assert_eq!(mounts.map(|mount| &mount["name"]).collect::<Vec<_>>(), ["mine"]);
}
