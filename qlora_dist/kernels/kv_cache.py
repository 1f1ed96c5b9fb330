"""The KV cache of a batch of prompts. The prefix that they all share is stored once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qlora_dist.kernels.attention import AttentionOptions, to_device

_PADDING = -1


@dataclass
class _LayerKV:
    common: list[Tensor]
    """Keys and values, [heads, common, dim] each."""
    own: list[Tensor]
    """Keys and values, [batch, heads, columns, dim] each. All prompts end in one column, and completions follow."""


class KVCache:
    """Keys and values of past tokens, for each attention layer.

    Layers are told apart by the order of their calls in a pass.
    """

    def __init__(self, lengths: Sequence[int], common: int, room: int, device: torch.device) -> None:
        self.is_prefill = True
        self._common = common
        self._device = device
        self._filled = max(lengths) - common
        own = np.arange(-self._filled, room) + np.array(lengths)[:, None]
        shared = np.broadcast_to(np.arange(common), (len(lengths), common))
        self._positions = to_device(np.hstack([shared, np.where(own < common, _PADDING, own)]), device)
        self._layers: list[_LayerKV] = []
        self._calls = 0
        self._masks: dict[tuple[int | None, int | None], Tensor] = {}

    def begin_prefill(self, first_row: int, places: Sequence[np.ndarray]) -> None:
        """Prepare for a pass over some of the prompts, whose tokens lie at `places` in the packed sequence."""
        own = [it[self._common :] for it in places]
        padded = np.stack([np.pad(it, (self._filled - len(it), 0)) for it in own])
        self._rows = slice(first_row, first_row + len(places))
        self._places = to_device(padded, self._device)
        self._common_places = to_device(places[0][: self._common], self._device)
        self._calls = 0

    def begin_decode(self) -> None:
        """Prepare for a pass over one more token of each sequence."""
        self.is_prefill = False
        self._filled += 1
        self._calls = 0
        self._masks.clear()

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Drop all sequences but these."""
        index = to_device(np.array(rows), self._device)
        self._positions = self._positions.index_select(0, index)
        for layer in self._layers:
            layer.own = [tensor.index_select(0, index) for tensor in layer.own]

    def store(self, key: Tensor, value: Tensor) -> None:
        """Store a layer's keys and values of the prompts, [1, heads, tokens, dim] each."""
        tensors = [it[0].to(value.dtype) for it in (key, value)]
        if self._calls == len(self._layers):
            rows, columns = self._positions[:, self._common :].shape
            self._layers.append(
                _LayerKV(
                    [it.index_select(1, self._common_places) for it in tensors],
                    [it.new_zeros(rows, len(it), columns, it.shape[-1]) for it in tensors],
                )
            )
        for buffer, tensor in zip(self._next_layer().own, tensors, strict=True):
            taken = tensor.index_select(1, self._places.flatten())
            taken = taken.view(len(tensor), *self._places.shape, tensor.shape[-1])
            buffer[self._rows, :, : self._filled] = taken.transpose(0, 1)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, sinks: Tensor | None
    ) -> Tensor:
        """Append each sequence's new token, and attend: [1, heads, batch, dim] each -> [1, batch, heads, dim]."""
        if options.key_bias is not None:
            raise ValueError("its attention has a bias for each key")
        layer = self._next_layer()
        for buffer, tensor in zip(layer.own, (key, value), strict=True):
            buffer[:, :, self._filled - 1] = tensor[0].transpose(0, 1)
        keys, values = (buffer[:, :, : self._filled] for buffer in layer.own)
        common_keys, common_values = layer.common
        # [batch, KV heads, the query heads that share one, dim]
        query = (query[0].transpose(0, 1) * options.scale).to(value.dtype).unflatten(1, (key.shape[1], -1))
        with torch.autocast(query.device.type, enabled=False):
            on_common = torch.einsum("rhgd,hkd->rhgk", query, common_keys)
            scores = torch.cat([on_common, query @ keys.mT], dim=-1).float()
            if options.softcap:
                scores = (scores / options.softcap).tanh() * options.softcap
            scores = scores.masked_fill(self._key_mask(options), -torch.inf)
            if sinks is not None:
                sink_scores = sinks.float().view(*query.shape[1:3], 1).expand(len(query), -1, -1, -1)
                scores = torch.cat([scores, sink_scores], dim=-1)
            weights = scores.softmax(dim=-1).to(value.dtype)
            output = weights[..., self._common : self._common + self._filled] @ values
            output += torch.einsum("rhgk,hkd->rhgd", weights[..., : self._common], common_values)
        return output.flatten(1, 2)[None]

    def _next_layer(self) -> _LayerKV:
        self._calls += 1
        return self._layers[self._calls - 1]

    def _key_mask(self, options: AttentionOptions) -> Tensor:
        """Return which keys the newest tokens can't see, as bool [batch, 1, 1, keys]."""
        kind = (options.window, options.chunk)
        if kind not in self._masks:
            positions = self._positions[:, : self._common + self._filled]
            newest = positions[:, -1:]
            hidden = positions == _PADDING
            if options.window:
                hidden |= newest - positions >= options.window
            if options.chunk:
                hidden |= newest // options.chunk != positions // options.chunk
            self._masks[kind] = hidden[:, None, None]
        return self._masks[kind]
