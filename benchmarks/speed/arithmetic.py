"""The matrix products that training needs, and how fast this machine does a large one."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.speed.job import LORA_R
from benchmarks.speed.workloads import Example

FORMULA = (
    "Share = operations / seconds / (the measured rate of one large product x ranks), where operations ="
    " 4 x frozen block weights x tokens + 6 x LoRA weights x tokens + 4 x head weights x supervised tokens"
    " + 12 x blocks x attention width x causal pairs of tokens. Padding and recomputation count for nothing."
)


@dataclass(frozen=True)
class ModelShape:
    block_weights: int
    lora_weights: int
    head_weights: int
    attention_width: int
    """Of the queries, summed over the blocks."""

    @classmethod
    def of(cls, config: Any) -> "ModelShape":
        """For a dense model with Llama's blocks."""
        hidden, inner, blocks = config.hidden_size, config.intermediate_size, config.num_hidden_layers
        head = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
        queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
        others = [queries, keys, keys, queries, inner, inner, inner]
        return cls(
            block_weights=blocks * sum(hidden * size for size in others),
            lora_weights=blocks * sum(LORA_R * (hidden + size) for size in others),
            head_weights=hidden * config.vocab_size,
            attention_width=blocks * queries,
        )

    def operations(self, tokens: int, supervised: int) -> int:
        """Of one example. A frozen weight is in two products, a trained one in three; attention has six."""
        pairs = tokens * (tokens + 1) // 2
        per_token = 4 * self.block_weights + 6 * self.lora_weights
        return per_token * tokens + 4 * self.head_weights * supervised + 12 * self.attention_width * pairs


def count_operations(shape: ModelShape, updates: Sequence[Sequence[Example]]) -> tuple[int, int]:
    """With every example on its own, and with each prefix that examples of an update share counted once."""
    plain = repeated = 0
    for update in updates:
        plain += sum(shape.operations(len(example.ids), len(example.answer)) for example in update)
        prompts = sorted(example.prompt for example in update)
        for neighbours in itertools.pairwise(prompts):
            shared = itertools.takewhile(lambda ids: ids[0] == ids[1], zip(*neighbours, strict=False))
            repeated += shape.operations(len(list(shared)), 0)
    return plain, plain - repeated


def measure_matrix_rate(device: str, dtype: str, seconds: float = 2.0) -> float:
    """Operations a second, in the fastest of several rounds, each long enough for a GPU to throttle."""
    import torch

    from qlora_dist.kernels.layers import matmul

    size, products = (8192, 200) if device == "cuda" else (2048, 1)
    left, right = torch.randn(2, size, size, device=device).to(getattr(torch, dtype))
    rounds: list[float] = []
    while len(rounds) < 3 or sum(rounds) < seconds:
        start = time.perf_counter()
        for _ in range(products):
            out = matmul(left, right.T)
        out[0, 0].item()  # Waits for the device.
        rounds.append(time.perf_counter() - start)
    return products * 2 * size**3 / min(rounds)
