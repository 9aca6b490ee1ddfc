"""Trains with DataLoader workers and gradient accumulation, and saves a whole step after SIGTERM."""

import os
import pathlib
import signal
import sys
import time

import torch
import torch.distributed as dist

# More than the loader has ready, so that a step cannot end without its workers.
BATCHES_PER_STEP = 8


def note(text: str) -> None:
    with pathlib.Path(f"{os.environ['MUSTER_JOB']}.notes").open("a") as notes:
        notes.write(f"{text}\n")


signals: list[int] = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters())
batches = iter(torch.utils.data.DataLoader(torch.ones(10**6, 1), num_workers=1))
note(f"up {rank}")

stopping = torch.zeros(1)
while not stopping.item():
    stopping.fill_(len(signals))
    dist.all_reduce(stopping)
    for _ in range(BATCHES_PER_STEP):
        model(next(batches)).square().sum().backward()
        time.sleep(0.05)
    optimizer.step()
    optimizer.zero_grad()

# A new group needs the store, which torchrun's own process serves.
dist.barrier(dist.new_group())
# Rank 1 takes longer than a launcher waits after an exit.
time.sleep(3 * rank)
torch.save(model.state_dict(), f"model-{rank}.pt")
note(f"saved {rank} after {len(signals)}")
sys.exit(143)
