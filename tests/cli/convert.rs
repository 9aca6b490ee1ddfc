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
        elastic: {minReplicas: 2, maxReplicas: 4}
        successPolicy: RankZero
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
        "rdzvBackend elasticPolicy managedBy minAvailable nodeSelector memory template command env[0] env[1]"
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
        failurePolicy: {maxRestarts: 6}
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

/// A PyTorchJob with two workers and no Master.
fn workers(policy: &str, command: &str) -> String {
    let template = format!("{{spec: {{containers: [{{name: pytorch, image: i, command: {command}}}]}}}}");
    let spec = format!("{{{policy} pytorchReplicaSpecs: {{Worker: {{replicas: 2, template: {template}}}}}}}");
    format!("{{apiVersion: kubeflow.org/v1, kind: PyTorchJob, metadata: {{name: a}}, spec: {spec}}}")
}

#[test]
fn an_elastic_policy_gives_the_size_that_kubeflow_would_run() {
    let (wide, scaled) =
        ("minReplicas: 1, maxReplicas: 64", "minReplicas: 1, maxReplicas: 64, metrics: [{}]");
    let (plain, any) = ("[torchrun, a.py]", "$(MUSTER_REPLICAS)");
    for (policy, command, sizes, rewritten, words) in [
        (wide, plain, [1, 2], plain.into(), "allows 1 to 64 replicas, and the job asks for 2"),
        (scaled, plain, [1, 64], plain.into(), "room for, up to 64"),
        ("maxReplicas: 1", plain, [1, 1], plain.into(), "Kubeflow trains on 1"),
        ("minReplicas: 3, maxReplicas: 4", plain, [2, 2], plain.into(), "allows 3 to 4"),
        (wide, "[torchrun, --nnodes=2, a.py]", [2, 2], "[torchrun, --nnodes=2, a.py]".into(), "1 to 64"),
        (scaled, "[torchrun, --nnodes=2, a.py]", [2, 2], "[torchrun, --nnodes=2, a.py]".into(), "up to 2"),
        (
            wide,
            "[torchrun, --nnodes, '1:4', a.py]",
            [1, 2],
            format!("[torchrun, --nnodes, {any}, a.py]"),
            "1:4",
        ),
        (
            scaled,
            "[sh, -c, 'torchrun --nnodes=2:4 a.py']",
            [2, 4],
            format!("[sh, -c, 'torchrun --nnodes={any} a.py']"),
            "2:4",
        ),
    ] {
        let source = workers(&format!("elasticPolicy: {{{policy}}},"), command);
        let spec = &parse(&Folder::new().pipe(&source, "convert -f -").exits(0).says(words).out)["spec"];
        let bounds = ["minReplicas", "maxReplicas"]
            .map(|bound| spec["elastic"].get(bound).unwrap_or(&spec["replicas"]));
        assert_eq!((json!(bounds), &spec["command"]), (json!(sizes), &parse(&rewritten)), "{source}");
        assert_eq!(spec["successPolicy"] == "RankZero", sizes[1] > 1, "{source}");
    }
    let variable = "[torchrun, --nnodes=$(NNODES), a.py], env: [{name: NNODES, value: '2'}]";
    let (fixed, _) = convert(&workers(&format!("elasticPolicy: {{{scaled}}},"), variable));
    assert_eq!((&fixed["spec"]["replicas"], fixed["spec"].get("elastic")), (&json!(2), None));
    assert_eq!(convert(&workers("", "[python, a.py]")).0["spec"].get("successPolicy"), None);
}

#[test]
fn a_job_ends_with_its_master_though_its_workers_never_exit() {
    let master = r#"{template: {spec: {containers: [{name: pytorch, image: i, command: [echo, "it's $(RANK)"], args: ['*', $(P), a, b, c, d, e, f]}]}}}"#;
    let source = workers("", r#"[sleep, infinity], env: [{name: P, value: "{'a': 'b  c'}"}]"#)
        .replace("Worker:", &format!("Master: {master}, Worker:"));
    let folder = Folder::with(Folder::new().pipe(&source, "convert -f -").exits(0).says("of its own").out);
    let ran = folder.muster("run -f job.yaml --set activeDeadlineSeconds=120").exits(0);
    assert_eq!(ran.out, "[rank 0] it's 0 * {'a': 'b  c'} a b c d e f\n");
}

#[test]
fn a_train_job_has_as_many_processes_as_under_kubeflow() {
    let gpus = "resourcesPerNode: {limits: {nvidia.com/gpu: 8}}";
    for (policy, trainer, launcher) in [
        ("mpi: {numProcPerNode: 1}", gpus, "{type: Driver, processesPerReplica: 8}"),
        ("mpi: {}", gpus, "{type: Driver, processesPerReplica: 8}"),
        ("mpi: {numProcPerNode: 2}", gpus, "{type: Driver, processesPerReplica: 2}"),
        (
            "mpi: {numProcPerNode: 1}",
            &format!("{gpus}, numProcPerNode: 1"),
            "{type: Driver, processesPerReplica: 1}",
        ),
        (
            "mpi: {numProcPerNode: 1}",
            "resourcesPerNode: {limits: {cpu: 4}}",
            "{type: Driver, processesPerReplica: 1}",
        ),
        (
            "torch: {}",
            "resourcesPerNode: {requests: {cpu: 2500m}, limits: {cpu: 8}}",
            "{type: PerPod, processesPerReplica: 3}",
        ),
        ("torch: {}", gpus, "{type: PerPod}"),
        ("jax: {}", gpus, "{type: JAX}"),
    ] {
        let job = train_job(&format!("command: [python, a.py], numNodes: 2, {trainer}"));
        let runtime = read("runtime").replace("torch: {numProcPerNode: auto}", policy);
        assert_eq!(
            convert(&format!("{job}\n---\n{runtime}")).0["spec"]["launcher"],
            parse(launcher),
            "{policy}"
        );
    }
}

fn train_job(trainer: &str) -> String {
    let head = "apiVersion: trainer.kubeflow.org/v1alpha1\nkind: TrainJob\nmetadata: {name: a}";
    format!("{head}\nspec: {{runtimeRef: {{name: torch}}, trainer: {{{trainer}}}}}")
}

#[test]
fn a_jax_script_finds_the_variables_that_kubeflow_sets() {
    let job = train_job("image: i, numNodes: 2, command: [printenv, JAX_NUM_PROCESSES, JAX_PROCESS_ID]");
    let converted = Folder::new().pipe(&job.replace("torch", "jax-distributed"), "convert -f -").exits(0);
    let ran = Folder::with(converted.out).muster("run -f job.yaml").exits(0);
    assert_eq!(ran.sorted_lines(), ["[rank 0] 0", "[rank 0] 2", "[rank 1] 1", "[rank 1] 2"]);
}

#[test]
fn what_kubeflow_itself_would_supply_is_refused_with_the_reason() {
    let refused = |source: &str, words| {
        assert_eq!(Folder::new().pipe(source, "convert -f -").exits(1).says(words).out, "")
    };
    refused(&train_job("command: [tune, run]"), "chooses torchtune's recipe");
    refused(&train_job("").replace("torch", "torchtune-llama3.2-1b"), "chooses torchtune's recipe");
    let claim = "volumeClaimPolicies: [{templates: [{metadata: {name: shared}}]}]\n      replicatedJobs:";
    let runtime = read("runtime")
        .replace("replicatedJobs:", claim)
        .replace("env: [", "volumeMounts: [{name: shared, mountPath: /data}], env: [");
    refused(&format!("{}\n---\n{runtime}", train_job("command: [a]")), "makes the volume \"shared\"");
}

#[test]
fn long_lists_are_compared_and_merged_by_name() {
    let env = |value: &str| {
        Value::from_iter((0..30_000).map(|index| json!({"name": format!("V{index}"), "value": value})))
    };
    let mut source = parse(&read("pytorch-job"));
    for (role, container) in [("Master", 0), ("Worker", 1)] {
        source["spec"]["pytorchReplicaSpecs"][role]["template"]["spec"]["containers"][container]["env"] =
            env("a");
    }
    source["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]["containers"][0]["env"][0]["value"] =
        json!("b");
    let folder = Folder::with(source.to_string());
    folder.write("part.yaml", json!({"spec": {"env": env("a")}}).to_string());
    for arguments in ["convert -f job.yaml", "submit --dry-run --image i -f part.yaml -f part.yaml"] {
        folder.muster_capped(arguments).exits(1).says("20000 maps");
    }
}

/// The arguments of each trial of a W&B sweep with this word in its command.
fn trials(word: &str, parameters: &str) -> Vec<String> {
    let file = format!("method: grid\ncommand: [run, '{word}']\nparameters: {{{parameters}}}");
    let converted = Folder::new().pipe(&file, "convert -f - --image i").exits(0);
    let rendered = Folder::new().pipe(&converted.out, "render -f - -o commands").exits(0);
    let lines = rendered.out.lines().filter_map(|line| line.strip_prefix("[rank 0] run "));
    lines.map(|line| shlex::split(line).unwrap().join("|")).collect()
}

/// The expected words are those of `create_sweep_command_args` in wandb 0.32.
#[test]
fn a_wandb_trial_gets_the_words_that_its_agent_would_pass() {
    for (word, parameters, expected) in [
        ("${args_no_hyphens}", "a: {values: ['0.1', x y]}", &["a=0.1", "a=x y"][..]),
        (
            "${args_no_hyphens}",
            "a: {values: [0.5, 100, 1.0, 1.0e-5]}",
            &["a=0.5", "a=100", "a=1.0", "a=1e-05"],
        ),
        (
            "${args_no_hyphens}",
            "a: {values: [sgd]}, a.lr: {values: [1, 2]}",
            &["a=sgd|a.lr=1", "a=sgd|a.lr=2"],
        ),
        ("${args_no_hyphens}", "a: {values: [true]}, b: {value: '${c}'}", &["a=True|b=${c}"]),
        ("${args_append_hydra}", "a: {values: [1]}, b: {value: 2.0}", &["+a=1|+b=2.0"]),
        ("${args_override_hydra}", "a: {values: [1]}", &["++a=1"]),
        (
            "${args_no_boolean_flags}",
            "a: {values: [true, false]}, b: {value: true}, c: {value: 1}",
            &["--a|--b|--c=1", "--b|--c=1"],
        ),
        (
            "${args}",
            "a: {values: [1.0, 2.0]}, config: {value: null}",
            &["--a=1.0|--config=None", "--a=2.0|--config=None"],
        ),
        (
            "${args}",
            "a: {values: [null, {b: \"it's\"}, [x, true]]}",
            &["--a=None", "--a={'b': \"it's\"}", "--a=['x', True]"],
        ),
        ("${args}", "a: {value: {z: 1, a: null}}", &["--a={'a': None, 'z': 1}"]),
        (
            "${args}",
            "a: {values: [1.0e+20, 2.0]}, b: {value: 1.0e+3}",
            &["--a=1e+20|--b=1000.0", "--a=2.0|--b=1000.0"],
        ),
        (
            "${args}",
            "a: {value: 100000000000000000001}, b: {value: [1.0e+3]}",
            &["--a=100000000000000000001|--b=[1000.0]"],
        ),
        ("${args}", "n: {values: [x, y]}", &["--n=x", "--n=y"]),
        ("${args_no_equals}", "a: {values: [[64, 0.5]]}", &["--a|[64, 0.5]"]),
        ("${args}", "a: {value: 1}, b: {value: x}", &["--a=1|--b=x"]),
    ] {
        assert_eq!(trials(word, parameters), expected, "{word} {parameters}");
    }
    let constants = "{program: a.py, method: grid, parameters: {a: {value: 1}}}";
    assert_eq!(parse(&Folder::new().pipe(constants, "convert -f -").exits(0).out)["kind"], "TrainingJob");
    let mixed = "{command: [a, '${args_no_boolean_flags}'], parameters: {a: {values: [true, auto]}}}";
    Folder::new().pipe(mixed, "convert -f -").exits(1).says("only some values");
}

#[test]
fn a_wandb_value_that_changes_gets_a_note() {
    for (word, value, note) in [
        ("${args}", "{z: 1, a: 2}", "alphabetical order"),
        ("${args_json}", "{a: null}", "keys that are null are left out"),
        ("${args_json}", "1.0e+20", "written as an integer"),
        ("${args_json}", "[1.0]", "written as an integer"),
    ] {
        let file = format!("command: [run, '{word}']\nparameters:\n  a:\n    value: {value}");
        Folder::new().pipe(&file, "convert -f - --image i").exits(0).says(note);
    }
}

#[test]
fn a_backoff_limit_counts_only_where_its_controller_counts_it() {
    let pytorch = |policy: &str, restart: &str| {
        workers(&format!("runPolicy: {{backoffLimit: 5}}, {policy}"), "[a]")
            .replace("replicas: 2", &format!("replicas: 2, restartPolicy: {restart}"))
    };
    let mpi = read("mpi-job")
        .replace("cleanPodPolicy: Running", "backoffLimit: 5")
        .replace("replicas: 1", "restartPolicy: Never");
    for (source, restarts, is_noted) in [
        (pytorch("", "Never"), 0, true),
        (pytorch("", "OnFailure"), 5, false),
        (pytorch("", "null"), 5, false),
        (pytorch("elasticPolicy: {maxRestarts: 2},", "Never"), 2, true),
        (pytorch("elasticPolicy: {maxRestarts: 2},", "OnFailure"), 2, true),
        (mpi.replace("v2beta1", "v1"), 0, true),
        (mpi, 5, false),
    ] {
        let (job, noted) = convert(&source);
        assert_eq!(job["spec"]["failurePolicy"]["maxRestarts"], restarts, "{source}");
        assert_eq!(noted.contains("backoffLimit"), is_noted, "{source}");
    }
}

#[test]
fn only_the_launchers_own_count_of_nodes_chooses_the_size() {
    let source = |command: &str| {
        workers("elasticPolicy: {minReplicas: 1, maxReplicas: 4},", command)
            .replace("replicas: 2", "replicas: 4")
    };
    for (command, replicas, note) in [
        ("[torchrun, t.py, --num_nodes, '2']", 4, "`--num_nodes 2` would not follow"),
        ("[torchrun, --tee, '3', -m, t, --nnodes=2]", 4, "`--nnodes=2` would not follow"),
        ("[sh, -c, 'python t.py --strategy deepspeed --num_nodes 2']", 4, "would not follow"),
        ("[torchrun, t.py], env: [{name: NNODES, value: '2'}]", 4, "`NNODES=2` would not follow"),
        ("[torchrun, --tee, '3', --nnodes, '3', t.py, --num_nodes, '2']", 3, "trains on 3"),
        (r#"[sh, -c, "python a.py; torchrun --rdzv-id $(date +%s) \\\n --nnodes 3 t.py"]"#, 3, "trains on 3"),
        ("[torchrun, --nnodes, $(N), t.py], env: [{name: 'N', value: '3'}]", 3, "trains on 3"),
    ] {
        let job = parse(&Folder::new().pipe(&source(command), "convert -f -").exits(0).says(note).out);
        assert_eq!(
            (&job["spec"]["replicas"], job["spec"].get("elastic")),
            (&json!(replicas), None),
            "{command}"
        );
    }
    let replaced = source("[torchrun, t.py], env: [{name: PET_NNODES, value: '2'}]");
    let ran = Folder::new().pipe(&replaced, "convert -f -").exits(0).says("PET_NNODES is left out");
    assert_eq!(parse(&ran.out), convert(&source("[torchrun, t.py]")).0);
    assert_eq!(parse(&ran.out)["spec"]["elastic"], json!({"minReplicas": 1, "maxReplicas": 4}));
}
