"""Supervised fine-tuning as a loop of your own. It gives the losses of `qlora-dist sft --warmup_steps 0`.

python examples/engine_sft.py MODEL rows.jsonl adapter
torchrun --nproc_per_node 2 examples/engine_sft.py MODEL rows.jsonl adapter
"""

import argparse
import json
from pathlib import Path

import numpy as np

import qlora_dist

parser = argparse.ArgumentParser(description="Supervised fine-tuning on qlora_dist.Engine.")
parser.add_argument("base_model")
parser.add_argument("dataset", type=Path, help="JSON Lines, in any shape that sft reads")
parser.add_argument("output_dir")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch_size", type=int, default=8)
parser.add_argument("--learning_rate", type=float, default=2e-4)
parser.add_argument("--dtype", default="auto")
args = parser.parse_args()

engine = qlora_dist.Engine(args.base_model, lora_r=16, dtype=args.dtype)
examples = engine.encode(json.loads(line) for line in args.dataset.read_bytes().splitlines())

# Seeded, so that every rank makes the same batches.
orders = [np.random.default_rng([42, epoch]).permutation(len(examples)) for epoch in range(args.epochs)]
starts = range(0, len(examples), args.batch_size)
batches = [order[start : start + args.batch_size] for order in orders for start in starts]

for step, indices in enumerate(batches):
    batch = [examples[index] for index in indices]
    # The engine only sums, so the weights make the loss a mean over the batch's supervised tokens.
    tokens = sum(sum(example["weights"]) for example in batch)
    batch = [{**example, "weights": np.array(example["weights"]) / tokens} for example in batch]
    loss = engine.forward_backward(batch).loss
    grad_norm = engine.optim_step(args.learning_rate * (1 - step / len(batches))).grad_norm
    if engine.rank == 0:
        print(json.dumps({"step": step + 1, "loss": loss, "grad_norm": grad_norm}))

engine.save(args.output_dir)
