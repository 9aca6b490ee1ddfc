"""Trains over NCCL. The argument says what goes wrong in the first start."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

FAULT = sys.argv[1] if os.environ["MUSTER_RESTARTS"] == "0" else None
RANK = int(os.environ["RANK"])


def read_shard():
    time.sleep(3600)


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6 if FAULT == "endless" else 30

    def __getitem__(self, index):
        if (FAULT, RANK, index) == ("timeout", 2, 20):
            read_shard()
        return torch.ones(2)


if FAULT == "timeout":
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "2500"
dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
if sys.argv[1] == "kill":
    # Two gangs would not fit.
    ballast = torch.empty(torch.cuda.mem_get_info()[1] // 7, dtype=torch.uint8, device="cuda")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda())
signals = []
if FAULT == "endless":
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))

for step, batch in enumerate(torch.utils.data.DataLoader(Shards(), num_workers=1, pin_memory=True), 1):
    if (FAULT, RANK, step) == ("kill", 2, 20):
        signal.raise_signal(signal.SIGKILL)
    if (FAULT, step) == ("timeout", 5):
        _set_pg_timeout(timedelta(seconds=10))
    model(batch.cuda()).sum().backward()
    stopping = torch.tensor(len(signals), device="cuda")
    dist.all_reduce(stopping)
    if stopping.item():
        Path(f"saved.{RANK}").write_text(str(step))
        break
    if step == 5:
        Path("training").write_text("yes")
dist.destroy_process_group()
