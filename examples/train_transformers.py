"""Teaches a tiny GPT-2 to count, with Transformers' Trainer. It downloads nothing."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed

TOKENS = 32


def main() -> None:
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    set_seed(0)
    config = GPT2Config(vocab_size=TOKENS, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    counts = [torch.arange(start, start + 8) % TOKENS for start in range(TOKENS)]
    samples = [{"input_ids": count, "labels": count} for count in counts]

    steps = Trainer(model, arguments, train_dataset=samples).train().global_step

    print(f"process {arguments.process_index} of {arguments.world_size} took {steps} steps")
    print(f"weight sum {sum(weights.sum().item() for weights in model.parameters())}")


if __name__ == "__main__":
    main()
    # Gloo's threads can abort a Python that is exiting. Ending them before the model is freed can hang.
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
