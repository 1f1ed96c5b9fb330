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

    def unseen(self, model: PreTrainedModel, device: torch.device, *, with_mask: bool) -> dict[str, Any]:
        """The model's inputs for the tokens that the cache lacks."""
        width = max(map(len, self.rows))
        if width - 1 == rotary_switch_length(model.config):
            self._cache = {}  # Every earlier key now has another encoding.
        ids = torch.tensor([[0] * (width - len(row)) + row for row in self.rows])
        positions = torch.stack([torch.arange(len(row) - width, len(row)) for row in self.rows])
        new = slice(-1 if self._cache else 0, None)
        tensors = {"input_ids": ids[:, new].contiguous()}
        if "position_ids" in inspect.signature(model.forward).parameters:
            tensors["position_ids"] = positions[:, new].clamp(min=0)
        # A purely recurrent model's state holds no padding, so it takes the mask only once.
        layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
        has_attention = set(layer_types) != {"linear_attention"}
        if with_mask and (has_attention or not self._cache):
            tensors["attention_mask"] = (positions >= 0).long()
        inputs = {name: to_device(tensor, device) for name, tensor in tensors.items()}
        return {**inputs, **self._cache, "use_cache": self._use_cache}

    def remember(self, output: ModelOutput) -> None:
        """Keep the cache that a forward pass returned, under the name that this model and release give it."""
        names = ("cache", "past_key_values", "cache_params") if self._use_cache else ()
        self._cache = {name: value for name, value in output.items() if name in names}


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
