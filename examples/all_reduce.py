"""Sums a vector over all MPI ranks, and shows where each rank ran and what it got."""

import argparse
import socket
from array import array

from mpi4py import MPI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--length", type=int, default=100_000)
length = parser.parse_args().length

world = MPI.COMM_WORLD
vector = array("d", [world.rank + 1]) * length
world.Allreduce(MPI.IN_PLACE, vector)

results = world.gather((socket.gethostname(), sum(vector) / length))
for rank, (host, mean) in enumerate(results or []):
    print(f"result {rank} on {host}: {mean:g}")
