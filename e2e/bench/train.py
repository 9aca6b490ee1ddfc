"""A PyTorch rank that checkpoints to a volume, notes its progress, and crashes or hangs on request."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

NOTES, STEPS, PATIENCE = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
RANK = int(os.environ["RANK"])
CHECKPOINT = NOTES.with_suffix(".pt")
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
    # Loading PyTorch is a part of every restart, so it comes after the note.
    import torch  # noqa: PLC0415

    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=PATIENCE))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    done = 0
    if CHECKPOINT.exists():
        done, weights = torch.load(CHECKPOINT)
        model.load_state_dict(weights)
    note("loaded")

    for step in range(done + 1, STEPS + 1):
        if is_asked("crash"):
            raise RuntimeError("asked to crash")
        while is_asked("hang"):
            time.sleep(3600)
        inputs = torch.randn(32, 64)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # It stands for an accelerator's work, which would leave the CPU free.
        time.sleep(STEP_SECONDS)
        stops = torch.tensor(len(signals))
        torch.distributed.all_reduce(stops)
        if RANK == 0 and (stops or step % CHECKPOINT_STEPS == 0):
            torch.save((step, model.state_dict()), CHECKPOINT.with_suffix(".new"))
            CHECKPOINT.with_suffix(".new").replace(CHECKPOINT)
        note(f"step{step}")
        print(f"step {step} loss {loss.item():.4f}", flush=True)
        if stops:
            sys.exit(143)


main()
