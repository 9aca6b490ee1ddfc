"""A Lightning script that neither saves on a signal nor resumes, with a new folder for each start."""

import os
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        time.sleep(0.1)
        return (self.weight - 1).square()

    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 0:
            with open(f"{os.environ['MUSTER_JOB']}.notes", "a") as notes:
                notes.write(f"step {self.global_step + 1} in start {os.environ['MUSTER_RESTARTS']}\n")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


trainer = lightning.Trainer(
    default_root_dir=os.environ["MUSTER_JOB"],
    max_epochs=-1,
    limit_train_batches=14,
    accumulate_grad_batches=2,
    num_nodes=int(os.environ["WORLD_SIZE"]),
)
trainer.fit(Model(), torch.utils.data.DataLoader(range(1000), num_workers=1))
