//! Transformers goes from four replicas to two and back, with the same global batch and no step lost.

use std::sync::Mutex;

use crate::support::command_line::muster;
use crate::support::{Job, Manifest, Test};

/// Nothing in it knows of muster. The ranks agree on the step at which they save, and the test's notes are taken there.
const TRAINER: &str = r#"
import os, signal, time, torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
class SaveOnSigterm(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
            with open('/shared/job.notes', 'a') as notes:
                notes.write(f'{args.world_size} {batch} {state.global_step}\n')
        time.sleep(0.3)
        stop = torch.tensor(len(signals))
        torch.distributed.all_reduce(stop)
        control.should_save = control.should_training_stop = bool(stop)
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
samples = [{'input_ids': torch.arange(8), 'labels': torch.arange(8)}] * 100_000
os.makedirs(args.output_dir, exist_ok=True)
Trainer(model, args, train_dataset=samples, callbacks=[SaveOnSigterm]).train(get_last_checkpoint(args.output_dir))
"#;

const SPEC: &str = "
workingDir: /shared
replicas: 4
elastic: {minReplicas: 2, sizes: [2, 4], growAfterSeconds: 1}
failurePolicy: {maxRestarts: 0}
podTemplate: {spec: {terminationGracePeriodSeconds: 120}}
hyperparameters:
  {output_dir: /shared/model, per_device_train_batch_size: 2, dataloader_num_workers: 1}
derivedHyperparameters:
  - {name: gradient_accumulation_steps, expression: 16 // (per_device_train_batch_size * processes)}";

/// The size, the global batch and the number of each step so far.
fn steps(job: &Job) -> Vec<Vec<u32>> {
    job.notes().iter().map(|note| note.split(' ').map(|word| word.parse().unwrap()).collect()).collect()
}

fn goes_from_four_to_two_to_four(spec: &str, environments: &[&str]) {
    // Twelve ranks that load Transformers at once on two cores can take longer than a test waits.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let test = Test::start();
    test.write("train.py", TRAINER);
    let manifest = test.share(Manifest::new("job", SPEC).with(spec), "/shared");
    let job = test.submit(environments.iter().fold(manifest, |manifest, name| manifest.environment(name)));
    for (turn, size) in [4, 2, 4].into_iter().enumerate() {
        if turn > 0 {
            muster(&test, &format!("resize job {size}"), 0);
        }
        let before = steps(&job).len();
        let status = job.wait("steps at that size", |status| {
            !status["failures"].is_null()
                || steps(&job)[before..].iter().filter(|step| step[0] == size).count() >= 3
        });
        assert!(status["failures"].is_null(), "{}", status["failures"]);
    }

    let (steps, status) = (steps(&job), job.status());
    assert!(steps.iter().all(|step| step[1] == 16), "{steps:?}");
    assert!(steps.iter().map(|step| step[2]).eq(1..=steps.len() as u32), "{steps:?}");
    assert_eq!([&status["run"], &status["attempt"], &status["restarts"]], [1, 1, 0]);
}

#[test]
fn launched_directly() {
    goes_from_four_to_two_to_four("command: [python, train.py]", &["libraries"]);
}

#[test]
fn under_torchrun() {
    // torchrun passes SIGTERM on to the loaders' workers too, and a rank dies of their end before it can save.
    let spec = "{command: [torchrun, train.py], hyperparameters: {dataloader_num_workers: 0}}";
    goes_from_four_to_two_to_four(spec, &["libraries"]);
}

#[test]
fn under_mpi() {
    goes_from_four_to_two_to_four(
        "{command: [python, train.py], launcher: {type: MPI}}",
        &["libraries", "openmpi5"],
    );
}
