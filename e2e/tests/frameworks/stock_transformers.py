"""A Transformers script that neither saves on a signal nor resumes. Its callback takes the test's cues."""

import hashlib
import os
import random
import signal
import threading
import time
from pathlib import Path

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    HfArgumentParser,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

JOB, RANK, START = os.environ["MUSTER_JOB"], os.environ["RANK"], os.environ["MUSTER_RESTARTS"]


def note(text):
    if RANK == "0":
        with open(f"{JOB}.notes", "a") as notes:
            notes.write(f"{text}\n")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Cues(TrainerCallback):
    def on_save(self, *_, **__):
        if killer and killer.ident is None:
            killer.start()

    def on_step_end(self, args, state, control, **_):
        note(f"step {state.global_step} in start {START}")
        if signals:
            control.should_save = control.should_training_stop = True
        if not Path(f"{JOB}.hurry").exists():
            time.sleep(0.25)
        if os.environ.get("CRASH") == f"{START} {RANK} {folds} {state.global_step}":
            die()


def train(fold):
    set_seed(fold)
    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = torch.randint(32, (600, 8))
    samples = [{"input_ids": row, "labels": row} for row in rows]
    model = GPT2LMHeadModel(config)
    trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Cues])
    # With kills, every other start looks for its checkpoint by itself.
    result = trainer.train(get_last_checkpoint(arguments.output_dir) if killer and int(START) % 2 else None)
    note(f"loss {result.training_loss}")
    weights = b"".join(it.detach().numpy().tobytes() for it in model.parameters())
    note(f"weights {hashlib.sha256(weights).hexdigest()}")
    return trainer


(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
dice = random.Random(START)
is_victim = dice.choice("001") == RANK
killer = int(START) < int(os.environ.get("KILLS", 0)) and threading.Timer(
    dice.uniform(0, 0.1), die if is_victim else int
)
signals, trainers = [], []
if "HANDLES" in os.environ:
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
# The script skips its finished folds if it is to keep track of them.
done = Path(f"{JOB}.done" if "SKIPS" in os.environ else f"{JOB}.done{START}.{RANK}")
done.touch()
while (folds := len(done.read_text())) < int(os.environ.get("FOLDS", 1)):
    trainers.append(train(folds))
    done.write_text("." * (folds + 1))
# Gloo's threads can abort a Python that is exiting. Ending them before the model is freed can hang.
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
