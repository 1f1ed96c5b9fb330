"""The one loop that answers prompts, a token at a time, under any strategy."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TopPLogitsWarper
from transformers.utils import ModelOutput

from qlora_dist.model.traits import rotary_switch_length
from qlora_dist.ops.segments import to_device
from qlora_dist.parallel.strategy import Strategy

ChooseTokens = Callable[[Tensor], Tensor]
"""From logits [rows, vocabulary] to tokens [rows]."""


class Continuations:
    """Prompts that are being answered together, padded on the left."""

    def __init__(self, prompts: Sequence[Sequence[int]], *, use_cache: bool = True) -> None:
        self.rows = [list(prompt) for prompt in prompts]
        self._use_cache = use_cache
        self._cache: dict[str, object] = {}

    def unseen(self, model: PreTrainedModel, device: torch.device) -> tuple[dict[str, Any], Tensor]:
        """The model's inputs for the tokens that the cache lacks, and the mask [rows, tokens] of all."""
        width = max(map(len, self.rows))
        if width - 1 == rotary_switch_length(model.config):
            self._cache = {}  # Every earlier key now has another encoding.
        ids = torch.tensor([[0] * (width - len(row)) + row for row in self.rows])
        positions = torch.stack([torch.arange(len(row) - width, len(row)) for row in self.rows])
        new = slice(-1 if self._cache else 0, None)
        inputs = {"input_ids": to_device(ids[:, new].contiguous(), device), "use_cache": self._use_cache}
        if "position_ids" in inspect.signature(model.forward).parameters:
            inputs["position_ids"] = to_device(positions[:, new].clamp(min=0), device)
        return inputs | self._cache, to_device((positions >= 0).long(), device)

    def remember(self, output: ModelOutput) -> None:
        """Keep the cache that a forward pass returned. Recurrent models have another name for it."""
        names = ("past_key_values", "cache_params") if self._use_cache else ()
        self._cache = {name: output[name] for name in names if name in output}


def likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(dim=-1)


def sampled(temperature: float, top_p: float, logits: Tensor) -> Tensor:
    """Draw on the host, so that a seed means the same on any device."""
    logits = logits.cpu() / temperature
    kept = TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits
    return torch.multinomial(kept.softmax(dim=-1), 1)[:, 0]


@torch.no_grad()
def decode(
    strategy: Strategy,
    batch: Continuations,
    stops: Collection[int],
    most_tokens: int,
    choose: ChooseTokens = likeliest,
    before_token: Callable[[], object] = lambda: None,
) -> list[list[int]]:
    """The answers, each with its stop token if it reached one. Every rank takes part in all of them."""
    answers = [list[int]() for _ in batch.rows]
    for _ in range(most_tokens):
        before_token()
        # Rank 0's choice, since the ranks must end together and a near tie may fall either way.
        tokens = strategy.ranks.broadcast(choose(strategy.forward(batch)).tolist())
        for row, answer, token in zip(batch.rows, answers, tokens, strict=True):
            row.append(token)
            if not answer or answer[-1] not in stops:
                answer.append(token)
        if all(answer[-1] in stops for answer in answers):
            break
    return answers
