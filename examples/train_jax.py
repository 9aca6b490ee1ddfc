"""Fits one weight with JAX. Process r pulls it towards r + 1, so the gang reaches the mean."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


@jax.jit
def step(weight: jax.Array, targets: jax.Array) -> jax.Array:
    return weight - 0.25 * jax.grad(lambda weight: ((weight - targets) ** 2).mean())(weight)


def main() -> None:
    jax.distributed.initialize()
    rank, ranks = jax.process_index(), jax.process_count()
    across_devices = NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec("batch"))
    mine = np.full(jax.local_device_count(), rank + 1.0)
    targets = jax.make_array_from_process_local_data(across_devices, mine)

    weight = 0.0
    for _ in range(20):
        weight = step(weight, targets)

    print(f"process {rank} of {ranks} reached {float(weight):.3f}")


if __name__ == "__main__":
    main()
