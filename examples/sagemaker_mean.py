"""A SageMaker script: fits the mean of the numbers in the channel `train`. The ranks share the work."""

import argparse
import os
from pathlib import Path

from mpi4py import MPI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--learning-rate", type=float, required=True)
args = parser.parse_args()

world = MPI.COMM_WORLD
numbers = [float(word) for word in Path(os.environ["SM_CHANNEL_TRAIN"], "numbers").read_text().split()]
mean = 0.0
for _ in range(args.steps):
    gradient = world.allreduce(sum(mean - number for number in numbers[world.rank :: world.size]))
    mean -= args.learning_rate * gradient / len(numbers)

hosts = set(world.allgather(os.environ["SM_CURRENT_HOST"]))
if world.rank == 0:
    Path(os.environ["SM_MODEL_DIR"], "mean").write_text(f"{mean:.3f}")
    print(f"fitted {mean:.3f} with {world.size} ranks on {len(hosts)} hosts")
