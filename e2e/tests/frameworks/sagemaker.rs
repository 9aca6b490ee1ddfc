//! The `SageMaker` launcher, with the real `sagemaker-training` package.

use std::path::Path;

use serde_json::Value;

use crate::support::cluster::ROOT;
use crate::support::{Manifest, Test, text};

fn example(test: &Test) -> Manifest {
    let yaml = std::fs::read_to_string(Path::new(ROOT).join("examples/sagemaker.yaml")).unwrap();
    let (_job, numbers) = yaml.split_once("\n---\n").unwrap();
    test.apply(numbers);
    Manifest::example("sagemaker").environment("openmpi4").across_nodes()
}

/// The example, with the toolkit's `train` running `program` from the test's folder.
fn entry_point(test: &Test, program: &str) -> Manifest {
    test.write("program.py", program);
    let manifest = example(test).with("{command: null, hyperparameters: {sagemaker_program: program.py}}");
    test.share(manifest, "/opt/ml/code")
}

#[test]
fn a_script_fits_its_channel_on_both_pods() {
    let test = Test::start();
    assert_eq!(test.submit(example(&test)).succeeds().printed("fitted "), ["4.500 with 4 ranks on 2 hosts"]);
}

#[test]
fn the_toolkits_entry_point_does_too() {
    let test = Test::start();
    let job = test.submit(entry_point(&test, include_str!("../../../examples/sagemaker_mean.py")));

    assert_eq!(job.succeeds().printed("fitted "), ["4.500 with 4 ranks on 2 hosts"]);
}

#[test]
fn the_chainer_keys_size_mpi_and_its_options_take_effect() {
    let test = Test::start();
    let spec = r#"
        command: [sh, -c, 'echo "has $RANK of $OMPI_COMM_WORLD_SIZE in $(hostname): $NOTE"']
        replicas: 2
        launcher: {type: SageMaker}
        hyperparameters:
          sagemaker_use_mpi: "True"
          sagemaker_process_slots_per_host: "2"
          sagemaker_num_processes: 3
          sagemaker_additional_mpi_options: -x 'NOTE=a b'"#;
    let job = test.submit(Manifest::new("keys", spec).environment("openmpi4").across_nodes());

    let expected = ["0 of 3 in keys-0: a b", "1 of 3 in keys-0: a b", "2 of 3 in keys-1: a b"];
    assert_eq!(job.succeeds().printed("] has "), expected);
}

/// Prints what muster gave it, and what the toolkit makes of muster's files.
const COMPARE: &str = "
import json, os, sys
ours = {name: value for name, value in os.environ.items() if name.startswith('SM_')} | {'arguments': sys.argv[1:]}
from sagemaker_training.environment import Environment
toolkit = Environment()
theirs = toolkit.to_env_vars() | {'arguments': toolkit.to_cmd_args()}
for side in ours, theirs:
    side['SM_TRAINING_ENV'] = json.loads(side['SM_TRAINING_ENV'])
assert 'OMPI_COMM_WORLD_RANK' not in os.environ
print('sides', json.dumps([ours, theirs]))
";
const AWKWARD_VALUES: &str = r#"
command: [python, compare.py]
replicas: 2
launcher: {type: SageMaker}
env: [{name: SAGEMAKER_PROGRAM, value: compare.py}]
hyperparameters:
  sagemaker_use_mpi: "False"
  sagemaker_job_name: named
  sagemaker_region: nowhere
  sagemaker_other: [1]
  k: 3
  Capital: true
  with-dash: -0.5
  small: 1.0e-5
  large: 1.5e+22
  texts: ["it's", 'say "é"', "a\tb\\", "😀"]
  nested: {z: 1, a: {k: false, list: [null, 0.25]}, none: null}
  zeros: "007"
  version: "0.10"
  word: "true"
  nan: NaN
  empty: ""
  words: a b $(HOME) {{x}}
"#;

#[test]
fn the_toolkit_agrees_with_our_variables_and_arguments() {
    let test = Test::start();
    test.write("compare.py", COMPARE);
    let manifest = Manifest::new("compare", AWKWARD_VALUES)
        .mount("train", &test.folder, "/opt/ml/input/data/train", true)
        .mount("test", &test.folder, "/opt/ml/input/data/held-out", true);
    let job = test.submit(test.share(manifest, "/workspace").environment("openmpi4").across_nodes());

    let lines = job.succeeds().printed("sides ");
    assert_eq!(lines.len(), 2);
    for line in lines {
        let [ours, mut theirs]: [Value; 2] = serde_json::from_str(&line).unwrap();
        // These describe Amazon's own libraries and hardware.
        for key in
            ["is_modelparallel_enabled", "is_smddpmprun_installed", "is_smddprun_installed", "topology"]
        {
            theirs["SM_TRAINING_ENV"].as_object_mut().unwrap().remove(key).unwrap();
        }
        assert_eq!(ours["arguments"].as_array().unwrap().len(), 2 * 13);
        assert_eq!(ours, theirs);
    }
}

#[test]
fn the_failure_file_reaches_the_status() {
    let test = Test::start();
    let program = "
import os, pathlib, time
if os.environ['RANK'] != '3':
    time.sleep(1000)
pathlib.Path(os.environ['SM_OUTPUT_DIR'], 'failure').write_text('the channel has no labels')
os._exit(3)";
    test.write("fail.py", program);
    let failing = example(&test).with("{command: [python, fail.py], failurePolicy: {maxRestarts: 0}}");
    let status = test.submit(test.share(failing, "/workspace")).reaches("Failed");

    assert_eq!([&status["failures"][0]["rank"], &status["failures"][0]["exitCode"]], [3, 3]);
    assert!(text(&status["message"]).ends_with("the channel has no labels"));
}

#[test]
fn so_does_the_one_that_the_toolkit_writes() {
    let test = Test::start();
    let program =
        "import os, time\ntime.sleep(0 if os.environ['RANK'] == '1' else 1000)\nraise KeyError('labels')";
    let failing =
        "{hyperparameters: {sagemaker_mpi_num_of_processes_per_host: 1}, failurePolicy: {maxRestarts: 0}}";
    let status = test.submit(entry_point(&test, program).with(failing)).reaches("Failed");

    let failure = &status["failures"][0];
    assert_eq!(failure["replica"], 1);
    assert!(text(&failure["message"]).starts_with("ExecuteUserScriptError:\nExitCode 1"), "{failure}");
}
