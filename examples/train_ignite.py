"""Fits one weight with pytorch-ignite. Rank r pulls it towards r + 1, so the gang reaches the mean."""

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events


def train() -> None:
    rank, ranks = idist.get_rank(), idist.get_world_size()
    weight = torch.zeros((), device=idist.device(), requires_grad=True)

    def step(_engine: Engine, target: int) -> None:
        (gradient,) = torch.autograd.grad((weight - target).square(), weight)
        with torch.no_grad():
            weight.sub_(0.25 * idist.all_reduce(gradient) / ranks)

    engine = Engine(step)

    @engine.on(Events.COMPLETED)
    @idist.one_rank_only(rank=ranks - 1, with_barrier=True)
    def announce() -> None:
        print(f"announced by rank {rank}")

    engine.run([rank + 1] * 20)
    print(f"process {rank} of {ranks} reached {weight.item():.3f}")


def communicate() -> None:
    rank, ranks = idist.get_rank(), idist.get_world_size()
    total = idist.all_reduce(rank + 1)
    names = idist.all_gather(f"r{rank}")
    last = idist.broadcast(f"r{rank}", src=ranks - 1)
    # Every rank must make the call, and those outside the group keep their own value.
    even = idist.all_reduce(rank + 1, group=list(range(0, ranks, 2)))
    idist.barrier()
    print(f"on {idist.backend()}: r{rank} sum {total:g} names {names} last {last} even {even:g}")


def main(backend: str) -> None:
    idist.initialize(backend)
    train()
    communicate()
    idist.finalize()


def _mp_fn(_index: int) -> None:
    """The entry point under `launcher: {type: XLA}`."""
    main("xla-tpu")


if __name__ == "__main__":
    main("nccl" if torch.cuda.is_available() else "gloo")
