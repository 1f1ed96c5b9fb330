"""GRPO as a loop of your own, with the `dapo` loss. It rewards a completion that holds the row's answer.

python examples/engine_grpo.py MODEL questions.jsonl adapter
"""

import argparse
import json
import random
import statistics
from pathlib import Path

import torch

import qlora_dist

parser = argparse.ArgumentParser(description="GRPO on qlora_dist.Engine.")
parser.add_argument("base_model")
parser.add_argument("dataset", type=Path, help="JSON Lines with question and answer")
parser.add_argument("output_dir")
parser.add_argument("--batches", type=int, default=50)
parser.add_argument("--batch_size", type=int, default=8, help="prompts")
parser.add_argument("--num_generations", type=int, default=8)
parser.add_argument("--num_iterations", type=int, default=1)
parser.add_argument("--max_completion_length", type=int, default=64)
parser.add_argument("--learning_rate", type=float, default=1e-4)
parser.add_argument("--epsilon", type=float, default=0.2)
parser.add_argument("--dtype", default="auto")
args = parser.parse_args()


def reward(completion: str, row: dict) -> float:
    """1 for the answer alone, and less the more there is around it."""
    answer = str(row["answer"])
    return len(answer) / len(completion.strip()) if answer in completion else 0.0


def clipped_loss(log_probs: torch.Tensor, example: dict) -> torch.Tensor:
    is_sampled = torch.tensor(example["weights"]) != 0
    ratios = (log_probs - example.get("old_log_probs", log_probs.detach()))[is_sampled].exp()
    clipped = ratios.clamp(1 - args.epsilon, 1 + args.epsilon)
    return -torch.minimum(ratios * example["advantage"], clipped * example["advantage"]).sum() / tokens


engine = qlora_dist.Engine(args.base_model, lora_r=16, dtype=args.dtype)
rows = [json.loads(line) for line in args.dataset.read_bytes().splitlines()]
order = random.Random(42)  # Every rank must make the same calls.

for _ in range(args.batches):
    batch = order.sample(rows, min(args.batch_size, len(rows)))
    prompts = [[{"role": "user", "content": row["question"]}] for row in batch]
    groups = engine.sample(prompts, args.num_generations, args.max_completion_length)
    tokens = sum(len(sample.token_ids) for group in groups for sample in group)

    examples, means = [], []
    for row, group in zip(batch, groups, strict=True):
        rewards = [reward(sample.text, row) for sample in group]
        mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
        means.append(mean)
        # The sampled ids themselves. A completion with no advantage has no gradient, and needs no pass.
        examples += [
            {
                "input_ids": sample.prompt_ids + sample.token_ids,
                "weights": [0] * len(sample.prompt_ids) + [1] * len(sample.token_ids),
                "advantage": (own - mean) / (spread + 1e-4),
            }
            for sample, own in zip(group, rewards, strict=True)
            if own != mean
        ]

    for _ in range(args.num_iterations if examples else 0):
        found = engine.forward_backward(examples, clipped_loss).log_probs
        for example, log_probs in zip(examples, found, strict=True):
            example.setdefault("old_log_probs", log_probs)
        engine.optim_step(args.learning_rate)
    if engine.rank == 0:
        print(json.dumps({"step": engine.step, "reward": statistics.mean(means)}))

engine.save(args.output_dir)
