"""DPO as a loop of your own. It gives the losses of `qlora-dist dpo --warmup_steps 0`.

python examples/engine_dpo.py MODEL pairs.jsonl adapter
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

import qlora_dist

parser = argparse.ArgumentParser(description="DPO on qlora_dist.Engine.")
parser.add_argument("base_model")
parser.add_argument("dataset", type=Path, help="JSON Lines with prompt, chosen and rejected")
parser.add_argument("output_dir")
parser.add_argument("--batch_size", type=int, default=8)
parser.add_argument("--learning_rate", type=float, default=1e-5)
parser.add_argument("--beta", type=float, default=0.1)
parser.add_argument("--dtype", default="auto")
args = parser.parse_args()

engine = qlora_dist.Engine(args.base_model, lora_r=16, dtype=args.dtype)
rows = [json.loads(line) for line in args.dataset.read_bytes().splitlines()]
rows = [rows[index] for index in np.random.default_rng([42, 0]).permutation(len(rows))]
chosen = engine.encode({"prompt": row["prompt"], "completion": row["chosen"]} for row in rows)
rejected = engine.encode({"prompt": row["prompt"], "completion": row["rejected"]} for row in rows)

# A tuple stays in one micro-batch, where its prompt is computed once. The reference is the base alone.
pairs = list(zip(chosen, rejected, strict=True))
for pair, reference in zip(pairs, engine.log_probs(pairs, adapter=False), strict=True):
    for example, log_probs in zip(pair, reference, strict=True):
        example["reference"] = log_probs.sum().item()


def dpo_loss(log_probs: list[torch.Tensor], pair: tuple[dict, dict]) -> torch.Tensor:
    good, bad = (own.sum() - example["reference"] for own, example in zip(log_probs, pair, strict=True))
    return -torch.nn.functional.logsigmoid(args.beta * (good - bad)) / len(batch)


batches = [pairs[start : start + args.batch_size] for start in range(0, len(pairs), args.batch_size)]
for step, batch in enumerate(batches):
    loss = engine.forward_backward(batch, dpo_loss).loss
    grad_norm = engine.optim_step(args.learning_rate * (1 - step / len(batches))).grad_norm
    if engine.rank == 0:
        print(json.dumps({"step": step + 1, "loss": loss, "grad_norm": grad_norm}))

engine.save(args.output_dir)
