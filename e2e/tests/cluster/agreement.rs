//! `muster validate` and `render` say of a manifest what kubectl, the API server and the operator do.

use serde_json::Value;

use crate::support::{BASE_IMAGE, Test, cluster, items};

const MUSTER: &str = env!("CARGO_BIN_EXE_muster");

/// As text, since the spelling is under test. No node has the label, so an accepted job runs nothing.
fn manifest(name: &str, spec: &str) -> String {
    let parked = if spec.contains("podTemplate") {
        ""
    } else {
        "  podTemplate: {spec: {nodeSelector: {nowhere: 'true'}}}\n"
    };
    let spec: String = spec.lines().map(|line| format!("  {line}\n")).collect();
    let head = "apiVersion: muster.dev/v1alpha1\nkind: TrainingJob";
    format!("{head}\nmetadata: {{name: {name}}}\nspec:\n  image: {BASE_IMAGE}\n{parked}{spec}")
}

fn muster(arguments: &[&str], manifest: &str) -> Result<String, String> {
    cluster::script("cluster", &[&["exec", MUSTER], arguments, &["-f", "-"]].concat(), manifest)
}

/// Whether the job gets a pod, and is not refused at apply or failed as InvalidSpec.
fn cluster_accepts(test: &Test, name: &str, manifest: &str) -> bool {
    let job = test.job(name);
    let invalid = |status: &Value| {
        items(&status["conditions"]).iter().any(|condition| condition["reason"] == "InvalidSpec")
    };
    test.try_apply(manifest).is_ok()
        && !invalid(&job.wait(name, |status| invalid(status) || !job.pods().is_empty()))
}

fn assert_verdicts(accepted: bool, specs: &[&str]) {
    let test = Test::start();
    let verdicts = specs.iter().enumerate().map(|(index, spec)| {
        let name = format!("case{index}");
        // A line that starts with `meta ` goes into the metadata.
        let text = match spec.strip_prefix("meta ") {
            Some(more) => manifest(&format!("{name}, {more}"), ""),
            None => manifest(&name, spec),
        };
        (spec, muster(&["validate"], &text).is_ok(), cluster_accepts(&test, &name, &text))
    });
    let wrong: Vec<_> =
        verdicts.filter(|(_, ours, theirs)| (*ours, *theirs) != (accepted, accepted)).collect();
    assert!(wrong.is_empty(), "(spec, validate accepts, cluster accepts): {wrong:#?}");
}

#[test]
fn both_accept_what_is_sound() {
    assert_verdicts(
        true,
        &[
            "",
            "command: [python, x.py]\naccelerator: {type: gpu, count: 2}\nlauncher: {type: mpi}",
            "accelerator: {type: TPU, model: v5e, topology: 2x4}",
            "replicas: 2.0",
            "replicas: 1\nreplicas: 2",
            "replicas:\nenv: null\nhyperparameters: {a: null}",
            "suspend: off",
            "resources: {requests: {cpu: 0.5, memory: 1e8}, limits: {cpu: 1}}",
            "command: &words [a]\nargs: *words\nhyperparameters: {<<: {a: 1}, 'n': 2}",
            "volumes: [{name: a, configMap: {name: a, defaultMode: 0400}}]\nvolumeMounts: [{name: a, mountPath: /a}]",
            "podTemplate: {spec: {schedulerName: none, containers: [{name: trainer, imagePullPolicy: Never}]}}",
            "meta labels: {example.org/a_b: A.1, empty: ''}, annotations: {Example.org/a: any text}",
        ],
    );
}

#[test]
fn both_refuse_what_is_not() {
    assert_verdicts(
        false,
        &[
            "replica: 2",
            "replicas: '2'",
            "replicas: 1.5",
            "replicas: 10001",
            "command: python x.py",
            "args: [--lr, 0.1]",
            "args: [a, null]",
            "args: [a?b]",
            "env: [{name: A, value: on}]",
            "env: [{value: a}]",
            "env: [{name: RANK, value: '0'}]",
            "accelerator: {type: Gpu}",
            "accelerator: {type: GPU, topology: 2x2}",
            "accelerator: {type: TPU, model: v5e, topology: 3x3}",
            "command: [./train]\naccelerator: {type: GPU, count: 2}",
            "failurePolicy: {fatalExitCodes: [0]}",
            "failurePolicy: {fatalExitCodes: [2], freeExitCodes: [2]}",
            "hyperparameters: [a]",
            "hyperparameters: {y: 1}",
            "hyperparameters: {a: .inf}",
            "derivedHyperparameters: [{name: a, expression: absent}]",
            "resources: {limits: {memory: 16GB}}",
            "resources: {limits: {cpu: true}}",
            "resources: {limits: {cpu: 1}, requests: {cpu: 2}}",
            "volumes: [{name: a, emptydir: {}}]",
            "volumes: [{name: a, persistentVolumeClaim: {}}]",
            "volumes: [{name: My_Data, emptyDir: {}}]",
            "volumeMounts: [{name: absent, mountPath: /a}]",
            "podTemplate: {spec: {nodeSelectr: {a: b}}}",
            "podTemplate: {spec: {hostIPC: 'true'}}",
            "podTemplate: {spec: {nodeSelector: {a: 1}}}",
            "podTemplate: {metadata: {labels: {a: two words}}}",
            "meta labels: {version: 1}",
            "meta labels: {a: two words}",
            "meta lables: {a: b}",
        ],
    );
}

#[test]
fn hyperparameters_are_rewritten_as_kubectl_rewrites_them() {
    let words = "1e6, 1.0, 1.10, 010, 08, 09.5, 1_000, 0x1F, 0o17, -0b11, +5, .5, 5., 1e-5, 1E3, 1:30, 2024-01-01, ~, nULL, \
                 Y, yEs, ON, Off, n, 9007199254740993, 9223372036854775808, 1e18, 1e21, 1e400, 123456789012345678.0, -0.0, \
                 _1, 1_, 0x, ._5, =, '007', !!str 1, !!float 3, !!binary aGk=, \"\\x41\\u00e9\"";
    let keys = "010: a, 1.50: b, 1e6: c, 1e-5: d, 0.123456789: e, 'y': f";
    let spec = format!(
        "suspend: true\nhyperparameters:\n  words: [{words}]\n  keys: {{{keys}}}\n  base: &base {{a: 1, b: 1}}\n  \
         early: {{a: 2, <<: *base}}\n  late: {{<<: [*base, {{b: 3, c: 3}}], a: 2}}\n  twice: {{a: 1, a: 2}}\n  \
         folded: >-\n    one\n    two\n  kept: |+\n    three\n"
    );
    let (test, written) = (Test::start(), manifest("rewritten", &spec));
    test.apply(&written);
    let hyperparameters = |manifest: &str| {
        let list: Value =
            serde_json::from_str(&muster(&["render", "-o", "json"], manifest).unwrap()).unwrap();
        let json = crate::support::variable(items(&list["items"]).last().unwrap(), "MUSTER_HYPERPARAMETERS")
            .concat();
        serde_json::from_str::<Value>(&json).unwrap()
    };
    let stored = test.job("rewritten").object();
    assert_eq!(hyperparameters(&written), stored["spec"]["hyperparameters"]);
    for format in ["yaml", "json"] {
        let exported = test.kubectl(&["get", "trainingjobs", "-o", format, "--show-managed-fields"]);
        assert_eq!(hyperparameters(&exported), stored["spec"]["hyperparameters"], "exported as {format}");
    }
}
