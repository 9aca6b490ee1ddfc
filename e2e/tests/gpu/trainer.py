"""Trains with Lightning, its progress bar and loader workers. The argument says how rank 1 breaks, once."""

import os
import signal
import sys
import threading
import time

import lightning
import torch

FAULT = sys.argv[1] if os.environ["MUSTER_RESTARTS"] == "0" else None


def count_seconds():
    for seconds in range(1, 99):
        time.sleep(1)
        print(f"still here after {seconds} s", file=sys.stderr)


def fail():
    match FAULT:
        case "raise":
            raise ValueError("bad batch")
        case "sleep":
            time.sleep(3600)
        case "freeze":
            signal.raise_signal(signal.SIGSTOP)
        case "kernel":
            torch.cuda._sleep(10**12)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        if (self.global_rank, self.global_step) == (1, 20):
            fail()
        if (FAULT, self.global_rank, self.global_step) == ("raise", 3, 19):
            threading.Thread(target=count_seconds, daemon=True).start()
        loss = self.layer(batch).square().mean()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(accelerator="cuda", max_steps=40, logger=False, enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(400, 2), num_workers=2))
