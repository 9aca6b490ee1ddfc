"""A stock Transformers script. Its one callback notes the steps, and crashes or hangs on request."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

NOTES, STEPS, PATIENCE = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
RANK = int(os.environ["RANK"])
CHECKPOINT_STEPS = 20
STEP_SECONDS = 0.1


def note(event: str) -> None:
    if RANK == 0:
        with NOTES.open("a") as notes:
            notes.write(f"{event} {time.time()}\n")


def is_asked(fault: str) -> bool:
    request = NOTES.with_suffix(f".{fault}{RANK}")
    if not request.exists():
        return False
    request.unlink()
    return True


def main() -> None:
    note("began")
    # The imports are a part of every restart, so they come after the note.
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    class Bench(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if is_asked("crash"):
                raise RuntimeError("asked to crash")
            while is_asked("hang"):
                time.sleep(3600)
            # It stands for an accelerator's work, which would leave the CPU free.
            time.sleep(STEP_SECONDS)

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            note(f"step{state.global_step}")
            note("stepped")

    folder = NOTES.with_suffix(".model")
    folder.mkdir(exist_ok=True)
    if "RESUMES" in os.environ:
        # This is how torchrun comes to hear of a hang. On the CPU, Transformers ignores `ddp_timeout`.
        torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=PATIENCE))
    arguments = TrainingArguments(str(folder), max_steps=STEPS, save_steps=CHECKPOINT_STEPS, use_cpu=True)
    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(32, (20_000, 8))]
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=samples, callbacks=[Bench])
    # The one line that torchrun needs, and muster does not.
    trainer.train(get_last_checkpoint(folder) if "RESUMES" in os.environ else None)


main()
