"""Fits one weight with accelerate. Rank r pulls it towards r + 1, so the gang reaches the mean."""

import torch
from accelerate import Accelerator


def main() -> None:
    accelerator = Accelerator()
    rank, ranks = accelerator.process_index, accelerator.num_processes
    layer = torch.nn.Linear(1, 1, bias=False)
    model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.25))
    one = torch.ones(1, device=accelerator.device)

    for _ in range(20):
        optimizer.zero_grad()
        accelerator.backward((model(one) - (rank + 1)).square().sum())
        optimizer.step()

    # One write, since the ranks under a launcher share its output.
    print(f"process {rank} of {ranks} reached {layer.weight.item():.3f}\n", end="")
    accelerator.end_training()


if __name__ == "__main__":
    main()
