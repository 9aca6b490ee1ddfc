"""Fits one weight with torch_xla. Device r pulls it towards r + 1."""

import argparse

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, required=True)
arguments = parser.parse_args()


def _mp_fn(index: int) -> None:
    weight = torch.zeros((), device=torch_xla.device(), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25)

    for _ in range(arguments.steps):
        optimizer.zero_grad()
        (weight - (index + 1)).square().backward()
        # Collectives between CPU devices deadlock, so there each keeps a weight of its own.
        if xr.device_type() != "CPU":
            xm.reduce_gradients(optimizer)
        optimizer.step()
        torch_xla.sync()

    # One write, since the devices share their process's output.
    print(f"process {index} of {xr.world_size()} reached {weight.item():.3f}\n", end="")
