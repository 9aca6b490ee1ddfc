//! Sweeps with no cluster: checking, rendering, running here, and making them from flags and from W&B's files.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{Folder, ROOT, Ran, job, wait_until};

/// A sweep named `demo` of `sh trial.sh`. The lines of `spec` start on line 6, and those of `job` follow two later.
fn sweep(spec: &str, job: &str) -> Folder {
    let indented = |text: &str, spaces: usize| {
        String::from_iter(text.lines().map(|line| format!("{:spaces$}{line}\n", "")))
    };
    let head = "apiVersion: muster.dev/v1alpha1\nkind: TrainingSweep\nmetadata: {name: demo}\nspec:\n  objective: {metric: val_loss}";
    let job = indented(&format!("{job}\nimage: i\ncommand: [sh, trial.sh]"), 6);
    Folder::with(format!("{head}\n{}  job:\n    spec:\n{job}", indented(spec, 2)))
}

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

#[test]
fn a_value_that_is_bad_only_at_a_corner_is_found() {
    let space = "parameters: {a: {min: 0, max: 5, integer: true}, b: {values: [9, 5, 7]}}\nmaxTrials: 3";
    let derived =
        |expression: &str| format!("derivedHyperparameters: [{{name: c, expression: {expression}}}]");
    sweep(space, &derived("a * b")).muster("validate -f job.yaml").exits(0).says("1 valid sweep\n");
    for (expression, values) in [("1 // (a + b - 12)", "a=5 b=7"), ("1 // (b - 5)", "a=0 b=5")] {
        let ran = sweep(space, &derived(expression)).muster("validate -f job.yaml").exits(1);
        ran.says(&format!(
            "job.yaml:10: error: spec.job.spec.derivedHyperparameters[0].expression: with {values}: "
        ));
    }
}

#[test]
fn mistakes_in_a_sweep_get_their_line_and_their_fix() {
    let listed = "parameters: {lr: {values: [1]}}";
    for (spec, job, code, words) in [
        (
            "parameters: {lr: [1, 2]}",
            "",
            1,
            ":6: error: spec.parameters.lr: must be a map: write {values: [a, b]}",
        ),
        (
            "parameters: {lr: {min: 1, max: 0}}\nmaxTrials: 1",
            "",
            1,
            ":6: error: spec.parameters.lr: min must be less",
        ),
        ("parameters: {on: {values: [1]}}", "", 1, "put the key in quotes"),
        (
            &format!("{listed}\nreplicas: 2"),
            "",
            1,
            ":7: error: spec.replicas: unknown field: move it to spec.job.spec.replicas",
        ),
        (listed, "maxTrials: 2", 1, "move it to spec.maxTrials"),
        (listed, "ttlSecondsAfterFinished: 0", 1, ":9: error: spec.job.spec.ttlSecondsAfterFinished"),
        (listed, "launcher: {agent: false}", 1, "needs the agent"),
        (listed, "args: [--lr, '3']", 0, "the command has --lr already"),
        ("parameters: {v: {values: [1.10, true, {a: 1}]}}", "", 0, "kubectl reads 1.10 as 1.1"),
    ] {
        sweep(spec, job).muster("validate -f job.yaml").exits(code).says(words);
    }
    let ran = sweep("parameters: {p: {values: [0.0, 0.1]}}", "").muster("validate -f job.yaml").exits(0);
    assert_eq!(ran.out, "1 valid sweep\n");
}

#[test]
fn a_sweep_has_no_more_parameters_than_the_api_server_takes() {
    let with = |count| {
        let parameters = String::from_iter((0..count).map(|index| format!("p{index}: {{values: [1]}}, ")));
        sweep(&format!("parameters: {{{parameters}}}"), "").muster("validate -f job.yaml")
    };
    with(64).exits(0);
    with(65).exits(1).says("job.yaml:6: error: spec.parameters: has 65 keys, and the limit is 64");
}

#[test]
fn the_graphcore_example_renders_its_derived_values_under_poprun() {
    let fixed =
        "--set init_lr=0.001 --set num_epochs=30 --set warmup_epochs=5 --set grad_accum=2 --set maxTrials=1";
    let ran = Folder::new()
        .muster(&format!("render -f {ROOT}/examples/poprun-sweep.yaml -o commands {fixed}"))
        .exits(0);
    let ran = ran.says("# resnet-lars-1: Poprun, 4 replicas, 64 processes").says("--num-replicas 64");
    let schedule = r#"{"end_learning_rate_ratio":0.000048828125,"epochs_to_total_decay":25,"initial_learning_rate":0.001,"power":2}"#;
    let ran = ran.says("--first-ckpt-epoch 2 --global-batch-size 2048").says(schedule);
    assert!(!ran.out.contains("--init_lr") && !ran.err.contains("warning"), "{}", ran.err);
}

#[test]
fn a_sweep_runs_here_stops_poor_trials_and_says_how_to_run_the_best_again() {
    let folder = sweep(
        "parameters: {x: {values: [3, 5, 1, 0, 4]}}\nearlyStopping: {minSteps: 2}",
        "failurePolicy: {maxRestarts: 0}",
    );
    // A trial that is worse than the first waits to be stopped.
    let script = r#"trap 'echo $2 >>saved; exit 0' TERM
        [ $2 != 0 ] || { echo "step 1/4 val_loss 0"; exit 9; }
        echo "step 2/4 val_loss $2.5"; while [ $2 -gt 3 ]; do sleep 0.1; done; echo "step 4/4 val_loss $2""#;
    folder.write("trial.sh", script);

    let ran = folder.muster("run -f job.yaml").exits(0).says("[demo-3] step 4/4 val_loss 1\n");

    let rows = ran
        .out
        .lines()
        .filter(|line| line.starts_with("demo-"))
        .map(|line| Vec::from_iter(line.split_whitespace().take(3)).join(" "));
    let expected = [
        "demo-3 Succeeded 1",
        "demo-1 Succeeded 3",
        "demo-5 Stopped 4.5",
        "demo-2 Stopped 5.5",
        "demo-4 Failed 0",
    ];
    assert_eq!((Vec::from_iter(rows), &*folder.read("saved")), (expected.map(String::from).into(), "5\n4\n"));
    let again = ran.out.lines().last().unwrap().trim().strip_prefix("muster ").unwrap().to_owned();
    assert_eq!(folder.muster(&again).exits(0).out, "step 2/4 val_loss 1.5\nstep 4/4 val_loss 1\n");
}

#[test]
fn a_local_sweep_without_its_metric_stops_early_and_lists_what_was_reported() {
    let folder = sweep("parameters: {x: {min: 0, max: 1}}\nmaxTrials: 50", "");
    folder.write("trial.sh", "echo step 1 eval_loss 0.3 accuracy 0.9");
    let status: Value = serde_json::from_str(&folder.muster("run -f job.yaml -o json").exits(1).out).unwrap();
    let why = "Stopped, since no trial has reported the objective's metric. demo-1: It succeeded without val_loss: it reported only accuracy, eval_loss";
    assert_eq!([&status["phase"], &status["message"]], ["Failed", why]);
}

#[test]
fn a_trial_that_diverges_never_wins() {
    let endings = "[3100000000000000000000000000.0000x, infinityx, 'nullx', 1.e+10x, 0.7x]";
    let folder = sweep(&format!("parameters: {{end: {{values: {endings}}}}}\nparallelTrials: 5"), "");
    folder.write("trial.sh", "echo step 1 val_loss 0.5; echo step 2 val_loss ${2%x}");
    let ran = folder.muster("run -f job.yaml").exits(0).says("is demo-5, with val_loss 0.7");
    ran.says("demo-3: It has no result: its last val_loss could not be read");
}

#[test]
fn a_local_sweep_says_at_the_first_rung_that_its_metric_is_missing() {
    let folder = sweep("parameters: {x: {values: [1, 2]}}\nearlyStopping: {minSteps: 2}", "");
    folder.write("trial.sh", "echo step 3 eval_loss 0.3; until [ -e go ]; do sleep 0.1; done");
    let notes = std::fs::File::create(folder.0.path().join("notes")).unwrap();
    let child = folder.command("run -f job.yaml").stderr(notes).spawn().unwrap();
    let why = "demo-1: It has passed step 2 without val_loss: it reported only eval_loss";
    wait_until("the note", || folder.read("notes").contains(why));
    folder.write("go", "");
    assert!(!Ran::from(child.wait_with_output().unwrap()).exits(1).out.contains("demo-2"));
}

#[test]
fn each_of_many_values_and_each_of_many_sizes_is_checked_but_not_each_pair() {
    let space = format!("parameters: {{a: {{values: {:?}}}}}", Vec::from_iter(1..=1000));
    for (expression, words) in
        [("1 // (a - 500)", "with a=500: "), ("1 // (replicas - 37)", "with 37 replicas: ")]
    {
        let job = format!(
            "replicas: 100\nelastic: {{minReplicas: 1}}\nderivedHyperparameters: [{{name: c, expression: {expression}}}]"
        );
        sweep(&space, &job).muster("validate -f job.yaml").exits(1).says(words);
    }
}

#[test]
fn nested_bars_leave_no_cursor_moves_in_a_pipe() {
    let folder = Folder::with(job("command: [sh, bars.sh]"));
    folder.write("bars.sh", r"printf '\router\n\rinner\033[A\router\n'");
    assert_eq!(folder.muster("run -f job.yaml").exits(0).out, "\router\n\rinner\router\n");
}

#[test]
fn ctrl_c_stops_every_trial_of_a_local_sweep() {
    let folder = sweep("parameters: {x: {values: [1, 2, 3]}}\nparallelTrials: 2", "");
    folder.write(
        "trial.sh",
        "trap 'echo stopped >>notes; exit 0' TERM; echo started >>notes; while :; do sleep 0.1; done",
    );
    let child = folder.command("run -f job.yaml").spawn().unwrap();
    wait_until("two trials", || folder.read("notes").lines().count() == 2);
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    Ran::from(child.wait_with_output().unwrap()).exits(130).says("demo  Suspended").says("demo-2  Suspended");
    assert_eq!(folder.read("notes"), "started\nstarted\nstopped\nstopped\n");
}

#[test]
fn flags_and_a_teams_file_make_a_sweep() {
    let folder = sweep("parameters: {lr: {min: 0, max: 1}}\nmaxTrials: 3", "env: [{name: A, value: a}]");
    folder.write("team.yaml", "metadata: {labels: {team: x}}\nspec: {env: [{name: B, value: b}]}");
    folder.write("plain.yaml", job("command: [python, a.py]"));
    let spec = |arguments: &str| {
        yaml(&folder.muster(&format!("submit --dry-run {arguments}")).exits(0).out)["spec"].take()
    };

    let layered = spec("-f team.yaml -f job.yaml --sweep lr=0.1,0.01 --set parallelTrials=2 --gpus 1");
    assert_eq!(
        [&layered["parameters"], &layered["parallelTrials"]],
        [&json!({"lr": {"values": [0.1, 0.01]}}), &json!(2)]
    );
    let expected = "{metadata: {labels: {team: x}}, spec: {image: i, command: [sh, trial.sh], accelerator: {type: GPU, count: 1},
        env: [{name: B, value: b}, {name: A, value: a}]}}";
    assert_eq!(layered["job"], yaml(expected));

    let wrapped =
        spec("-f plain.yaml --sweep 'lr={min: 1e-4, max: 1, log: true}' --maximize accuracy --max-trials 9");
    assert_eq!(
        [&wrapped["objective"], &wrapped["maxTrials"]],
        [&json!({"metric": "accuracy", "goal": "Maximize"}), &json!(9)]
    );
    let whole = spec("-f plain.yaml --sweep clip=0.0,1.0 --sweep size=[1,2]");
    assert_eq!(
        [&whole["job"]["spec"]["hyperparameterFormat"]["floats"], &whole["parameters"]["size"]["values"]],
        [&json!(["clip"]), &json!([1, 2])]
    );
    for range in ["1e-4:1e-2", "0.1..1", "'1 2'", "{min:1,max:2}"] {
        folder
            .muster(&format!("submit --dry-run -f plain.yaml --sweep lr={range}"))
            .exits(2)
            .says("for a range");
    }
    folder
        .muster("submit --dry-run -f plain.yaml --sweep 'lr={min: 1, max: 2}'")
        .exits(1)
        .says("<flags>: error: spec.maxTrials");
    folder.write("trial.sh", "echo $A$B; echo step 1 val_loss $2");
    folder
        .muster("run -f team.yaml -f job.yaml --set maxTrials=1")
        .exits(0)
        .says("] ab\n")
        .says("muster run -f team.yaml -f job.yaml --set maxTrials=1 --no-sweep");
    folder.muster("submit --dry-run -f plain.yaml --max-trials 9").exits(1).says("add --sweep");
}

#[test]
fn a_wandb_file_becomes_a_sweep() {
    let ran = Folder::new()
        .muster(&format!("convert -f {ROOT}/tests/cli/foreign/wandb.yaml --image vit:1"))
        .exits(0);
    Folder::new().pipe(&ran.out, "validate -f -").exits(0).says("1 valid sweep");
    let expected = "
        objective: {metric: val/accuracy, goal: Maximize}
        method: Bayes
        maxTrials: 50
        earlyStopping: {minSteps: 2, factor: 2}
        parameters:
          lr: {min: 1.0e-5, max: 0.1, log: true}
          dropout: {min: 0.0, max: 1.0}
          depth: {min: 4.0, max: 12.0, integer: true}
          batch: {min: 32.0, max: 128.0, integer: true, step: 16.0}
          optimizer.name: {values: [sgd, adam]}
        job:
          spec:
            image: vit:1
            command: [python, src/fit.py]
            hyperparameters: {decay: 0.0, optimizer: {}}
            hyperparameterFormat: {style: Equals, floats: [decay]}";
    assert_eq!(yaml(&ran.out)["spec"], yaml(expected));
    let noted =
        Vec::from_iter(ran.err.lines().filter_map(|line| line.split(": ").nth(2)?.rsplit('.').next()));
    assert_eq!(noted.join(" "), "program project method name early_terminate q optimizer probabilities");
    let normal = "{program: a.py, method: random, parameters: {x: {distribution: normal, mu: 0, sigma: 1}}}";
    Folder::new().pipe(normal, "convert -f -").exits(1).says("parameters.x: muster has only uniform");
}

#[test]
fn a_wandb_file_that_stops_runs_in_another_way_than_hyperband_gets_a_note() {
    let file = std::fs::read_to_string(format!("{ROOT}/tests/cli/foreign/wandb.yaml")).unwrap();
    let ran = Folder::new().pipe(&file.replace("hyperband", "envelope"), "convert -f -");
    ran.exits(0).says("early_terminate.type: is taken for hyperband");
}
