"""The logits processors of a request's options: penalties, a bias, and a tool call that must be made."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from qlora_dist.generation.sampling import LogitsProcessor
from qlora_dist.kernels.attention import to_device


def penalize_and_bias(presence: float, frequency: float, bias: Mapping[int, float]) -> LogitsProcessor:
    """OpenAI's penalties, which count the completion's tokens, and its logit_bias."""

    def process(logits: Tensor, completion: Sequence[int]) -> Tensor:
        shift = np.zeros(len(logits), np.float32)
        shift[list(bias)] = list(bias.values())
        counts = Counter(completion)
        shift[list(counts)] -= [presence + frequency * it for it in counts.values()]
        return logits + to_device(shift, logits.device)

    return process


def force_one_start(
    starts: Mapping[tuple[int, ...], Callable[[], LogitsProcessor] | None],
) -> LogitsProcessor:
    """Makes a completion begin with one of the token sequences. Its value makes the processor for what follows."""
    following: dict[tuple[int, ...], LogitsProcessor] = {}

    def process(logits: Tensor, completion: Sequence[int]) -> Tensor:
        place = len(completion)
        matching = [it for it in starts if it[:place] == tuple(completion[: len(it)])]
        if (whole := next((it for it in matching if len(it) <= place), None)) is None:
            allowed = np.zeros(len(logits), bool)
            allowed[[it[place] for it in matching]] = True
            return torch.where(to_device(allowed, logits.device), logits, -torch.inf)
        if whole not in following and (new_processor := starts[whole]):
            following[whole] = new_processor()
        return following[whole](logits, completion[len(whole) :]) if whole in following else logits

    return process


def chain_processors(*processors: LogitsProcessor | None) -> LogitsProcessor | None:
    """Applies those that are given, in order. None if there is none, since decoding is faster then."""
    given = [it for it in processors if it]

    def process(logits: Tensor, completion: Sequence[int]) -> Tensor:
        for processor in given:
            logits = processor(logits, completion)
        return logits

    return process if given else None
