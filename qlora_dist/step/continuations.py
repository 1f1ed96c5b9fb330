"""Prompts that are being answered together: as a tree with our own cache, or padded with transformers'."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from qlora_dist.data.batch.collate import lay_out
from qlora_dist.data.batch.prefix_tree import SHORTEST_SHARED, PrefixTree, common_prefix, sort_by_prefix
from qlora_dist.model.fast.attention import Row
from qlora_dist.model.traits import rotary_switch_length
from qlora_dist.ops.kernels import Kernels
from qlora_dist.ops.key_cache import KeyCache
from qlora_dist.ops.segments import to_device
from qlora_dist.step.pictures.sight import Scene


class TreeContinuations:
    """The first passes each read some of the prompts, as a prefix tree. Each later one adds a token to all rows."""

    def __init__(
        self, prompts: Sequence[Sequence[int]], room: int, pass_tokens: int, device: torch.device
    ) -> None:
        self.rows = [list(prompt) for prompt in prompts]
        self._prompts = [np.array(prompt, np.int64) for prompt in prompts]
        self._device = device
        self._cache = KeyCache(list(map(len, prompts)), common_prefix(self._prompts), room, device)
        self._unread = _cut_into_passes(self._prompts, pass_tokens)
        self.first_passes = len(self._unread)
        self._read: Scene | None = None

    def next_pass(self, kernels: Kernels) -> tuple[dict[str, Tensor], Row, Tensor]:
        """The model's inputs, their row, and the positions that predict the next tokens."""
        if self._unread:
            part = self._unread.pop(0)
            tree = PrefixTree.of(self._prompts[part])
            segments, positions = lay_out(tree, self._device)
            places = [segments.positions(leaf) for leaf in tree.leaves]
            self._cache.begin_prompts(part.start, places)
            self._read = Scene(self._prompts[part], places)
            ids = np.concatenate(tree.tokens)
            last = to_device(np.array([it[-1] for it in places]), self._device)
            row = Row(segments, last, kernels, self._cache)
        else:
            self._cache.begin_tokens()
            self._read = None
            ids = np.array([tokens[-1] for tokens in self.rows])
            positions = np.array([len(tokens) - 1 for tokens in self.rows])
            last = to_device(np.arange(len(ids)), self._device)
            row = Row([len(tokens) for tokens in self.rows], last, kernels, self._cache)
        arrays = {"input_ids": ids, "position_ids": positions}
        return {name: to_device(array[None], self._device) for name, array in arrays.items()}, row, last

    def scene(self) -> Scene:
        """Of the pass that `next_pass` gave."""
        return self._read or Scene(list(map(np.array, self.rows)), list(np.arange(len(self.rows))[:, None]))

    def try_to_keep(self, rows: Sequence[int]) -> bool:
        """Drop the other rows, if that is worth copying the cache."""
        if len(rows) > 0.75 * len(self.rows):
            return False
        self.rows = [self.rows[row] for row in rows]
        self._cache.keep_rows(rows)
        return True


def _cut_into_passes(prompts: Sequence[np.ndarray], most_tokens: int) -> list[slice]:
    """Runs of neighbours, counting what one shares with the one before it only once."""
    starts = [0]
    tokens = len(prompts[0])
    for number in range(1, len(prompts)):
        _, (_, overlap) = sort_by_prefix(prompts[number - 1 : number + 1])
        tokens += len(prompts[number]) - max(0, overlap - SHORTEST_SHARED)
        if tokens > most_tokens:
            starts.append(number)
            tokens = len(prompts[number])
    return list(map(slice, starts, [*starts[1:], len(prompts)]))


class PaddedContinuations:
    """Padded on the left. It serves any model, but computes a shared prefix for each row."""

    first_passes = 1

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

    def scene(self, columns: int) -> Scene:
        """Of a pass over the rows' last `columns`."""
        ends = range(columns, columns * len(self.rows) + 1, columns)
        places = [
            np.arange(end - min(columns, len(row)), end) for row, end in zip(self.rows, ends, strict=True)
        ]
        return Scene(list(map(np.array, self.rows)), places)

    def remember(self, output: ModelOutput) -> None:
        """Keep the cache that a forward pass returned, under the name that this model and release give it."""
        names = ("cache", "past_key_values", "cache_params") if self._use_cache else ()
        self._cache = {name: value for name, value in output.items() if name in names}

    def try_to_keep(self, rows: Sequence[int]) -> bool:
        """Not every one of transformers' caches can drop rows."""
        return False


Continuations = TreeContinuations | PaddedContinuations
