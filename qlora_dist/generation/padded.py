"""Static batches on transformers' own cache, for the models that the paged cache can't serve."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from qlora_dist.generation.sampling import Request, Sampler
from qlora_dist.generation.scheduler import Scheduler
from qlora_dist.kernels.attention import to_device
from qlora_dist.models.skeleton import rotary_switch_length
from qlora_dist.vision.encoder import SequencePlacement


class PaddedDecodeBatch:
    """Left-padded prompts with transformers' KV cache. It serves any model, and shares no prefix."""

    def __init__(self, prompts: Sequence[Sequence[int]], *, use_cache: bool = True) -> None:
        self.rows = [list(prompt) for prompt in prompts]
        self._use_cache = use_cache
        self._cache: dict[str, object] = {}

    def uncached_inputs(
        self, model: PreTrainedModel, device: torch.device, *, with_mask: bool
    ) -> dict[str, Any]:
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

    def placement(self, columns: int) -> SequencePlacement:
        """Where each sequence lies in a pass over the rows' last `columns`."""
        ends = range(columns, columns * len(self.rows) + 1, columns)
        places = [
            np.arange(end - min(columns, len(row)), end) for row, end in zip(self.rows, ends, strict=True)
        ]
        return SequencePlacement(list(map(np.array, self.rows)), places)

    def update_cache(self, output: ModelOutput) -> None:
        """Keeps the cache that a forward pass returned, under the name that this model and release give it."""
        names = ("cache", "past_key_values", "cache_params") if self._use_cache else ()
        self._cache = {name: value for name, value in output.items() if name in names}


class PaddedScheduler(Scheduler):
    """Takes a batch when the last one has ended, since not every one of transformers' caches can drop or add rows."""

    _batch: PaddedDecodeBatch

    def _reset(self) -> None:
        self._batch = PaddedDecodeBatch([])

    def _step(self) -> list[Request]:
        if all(it.finish_reason for it in self.running):
            self.running = []
            while self.waiting and (not self.running or self._fits([*self.running, self.waiting[0]])):
                self.running.append(self.waiting.popleft())
            self._batch = PaddedDecodeBatch(
                [it.all_ids for it in self.running], use_cache=self._plan.method == "padded"
            )
        if not (unfinished := [it for it in self.running if not it.finish_reason]):
            return []
        sampler = Sampler(self.running, 1, self._device)
        sampler.pick_tokens(self._forward(self._batch))
        sampler.append_tokens(self._plan.stops)
        for row, request in zip(self._batch.rows, self.running, strict=True):
            row.append(request.token_ids[-1] if request.token_ids else 0)
        if all(it.finish_reason for it in self.running):
            self.running = []
            self._reset()
        return unfinished

    def _fits(self, batch: list[Request]) -> bool:
        """Whether the batch fits. An ended sequence goes on with the others, so each needs the most room of any."""
        limit = self._limit
        longest = max(it.length for it in batch)
        end = longest + max(it.tokens_left for it in batch)
        return (
            len(batch) <= limit.rows
            and end <= (self._plan.context or end)
            and len(batch) * longest <= limit.pass_tokens
            and len(batch) * (end + limit.state_tokens) <= limit.cached_tokens
        )
