"""Fits one weight with DeepSpeed. Rank r pulls it towards r + 1, so the gang reaches the mean."""

import deepspeed
import torch


def main() -> None:
    # On the CPU, DeepSpeed would compile this shortcut at every start, and the image may have no compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    layer = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.25)
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)
    rank, ranks = engine.global_rank, engine.world_size
    one = torch.ones(1, device=engine.device)

    for _ in range(20):
        engine.backward((engine(one) - (rank + 1)).square().sum())
        engine.step()

    # One write, since the ranks under a launcher share its output.
    print(f"process {rank} of {ranks} reached {layer.weight.item():.3f}\n", end="")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
