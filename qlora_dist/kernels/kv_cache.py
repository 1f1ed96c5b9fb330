"""The paged KV cache, and attention over it for prompts and for single new tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.kernels.attention import AttentionOptions, to_device

PAGE_TOKENS = 16
SCRATCH_PAGE = 0
"""Belongs to no sequence. Page tables are padded with it, and rows that only fill a batch write there."""

# Keys that one call of attention gathers. A CPU's should stay in its cache, and a GPU's should need few launches.
_GATHERED_TOKENS_ON_CPU = 1024
_GATHERED_TOKENS_ON_GPU = 2**16
# A prompt attends in parts of this many queries, which bounds its mask and skips the keys that come later.
_PREFILL_QUERIES = 512
_TRITON_MOST_DIM = 256


class PagedKVCache:
    """Keys and values of past tokens for each attention layer, in pages that sequences may share.

    Layers are told apart by the order of their calls in a pass, and each gets its memory in the first.
    """

    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.layers: list[list[Tensor]] = []
        """Keys and values, [KV heads, pages, PAGE_TOKENS, dim] each."""
        self.uses_triton = False
        """Whether decode steps read the pages by the Triton kernel, in the layers that it serves."""
        self.gathers = False
        """Whether some layer must gather its pages instead, so that a wider page table costs time."""

    def grow(self, pages: int) -> None:
        """Makes room for `pages` in all. The tensors move, so a CUDA graph must be captured again."""
        for layer in self.layers:
            layer[:] = [F.pad(tensor, (0, 0, 0, 0, 0, pages - self.pages)) for tensor in layer]
        self.pages = pages

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        source, target = to_device(np.array([sources, targets]), self.layers[0][0].device)
        for tensor in itertools.chain(*self.layers):
            tensor.index_copy_(1, target, tensor.index_select(1, source))

    def clear_pages(self, pages: Sequence[int]) -> None:
        """Zeroes them. A mask hides any finite leftovers, and no NaN."""
        index = to_device(np.array(pages), self.layers[0][0].device)
        for tensor in itertools.chain(*self.layers):
            tensor.index_fill_(1, index, 0)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Stores [KV heads, tokens, dim] each at `slots`, counted through all pages. Returns the layer's tensors."""
        if layer == len(self.layers):
            self.layers.append(
                [it.new_zeros(len(it), self.pages, PAGE_TOKENS, it.shape[-1]) for it in (key, value)]
            )
        for stored, new in zip(self.layers[layer], (key, value), strict=True):
            stored.flatten(1, 2).index_copy_(1, slots, new)
        return self.layers[layer]


class PromptChunk(NamedTuple):
    """Tokens of one sequence that a prefill pass reads."""

    token_ids: Sequence[int]
    start: int
    """The first one's position. Those before it are in the cache, or earlier in the same pass."""
    pages: Sequence[int]


@dataclass
class _QueryGroup:
    """Queries that attend in one call: one for each of several sequences, or several of one."""

    tokens: slice
    page_table: Tensor
    """[sequences, pages]"""
    positions: Tensor
    """[sequences, queries of each]"""
    masks: dict[object, Tensor] = field(default_factory=dict)

    def mask(self, options: AttentionOptions, dtype: torch.dtype) -> Tensor:
        """[1, sequences, queries, keys], to add to the scores. Layers of one kind share it."""
        if (kind := (options.window, options.chunk, dtype)) not in self.masks:
            keys = torch.arange(self.page_table.shape[1] * PAGE_TOKENS, device=self.positions.device)
            queries = self.positions[None, ..., None]
            hidden = keys > queries
            if options.window:
                hidden |= queries - keys >= options.window
            if options.chunk:
                hidden |= queries // options.chunk != keys // options.chunk
            self.masks[kind] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self.masks[kind]


class PagedBatch:
    """The tokens of one pass over a paged cache. Not a dataclass, which FSDP and DeepSpeed would search and rebuild."""

    def __init__(
        self,
        cache: PagedKVCache,
        ids: Tensor,
        positions: Tensor,
        slots: Tensor,
        groups: list[_QueryGroup],
        last: Tensor,
        page_table: Tensor | None = None,
    ) -> None:
        self.inputs = {"input_ids": ids[None], "position_ids": positions[None]}
        self.last = last
        """The tokens whose logits are wanted."""
        self._cache = cache
        self._slots = slots
        self._groups = groups
        self._page_table = page_table
        """Of a decode step."""
        self._layer = 0

    @classmethod
    def for_prefill(
        cls, cache: PagedKVCache, chunks: Sequence[PromptChunk], device: torch.device
    ) -> "PagedBatch":
        """Lays the chunks end to end, and asks for the logits after each."""
        spans = [np.arange(it.start, it.start + len(it.token_ids)) for it in chunks]
        places = [np.array(it.pages)[span // PAGE_TOKENS] for it, span in zip(chunks, spans, strict=True)]
        flat = np.concatenate(spans)
        ids = np.concatenate([it.token_ids for it in chunks])
        ids, positions, slots = to_device(
            np.stack([ids, flat, np.concatenate(places) * PAGE_TOKENS + flat % PAGE_TOKENS]), device
        )
        ends = np.cumsum(list(map(len, spans)))
        tables = to_device(np.concatenate([it.pages for it in chunks]), device).split(
            [len(it.pages) for it in chunks]
        )
        groups = []
        for span, end, table in zip(spans, ends.tolist(), tables, strict=True):
            for first in range(end - len(span), end, _PREFILL_QUERIES):
                tokens = slice(first, min(first + _PREFILL_QUERIES, end))
                seen = pages_for(int(flat[tokens.stop - 1]) + 1)
                groups.append(_QueryGroup(tokens, table[None, :seen], positions[None, tokens]))
        return cls(cache, ids, positions, slots, groups, to_device(ends - 1, device))

    @classmethod
    def for_decode(
        cls, cache: PagedKVCache, ids: Tensor, positions: Tensor, page_table: Tensor, widths: Sequence[int]
    ) -> "PagedBatch":
        """One token for each sequence. `widths` are their numbers of pages, largest first.

        It reads no tensor's value on the host, so a CUDA graph can capture it.
        """
        pages = page_table.gather(1, (positions // PAGE_TOKENS)[:, None])[:, 0]
        groups, start = [], 0
        while start < len(widths):
            count = rows_gathered_together(widths[start], on_cpu=ids.is_cpu)
            rows = slice(start, min(start + count, len(widths)))
            groups.append(
                _QueryGroup(rows, page_table[rows, : widths[start]].contiguous(), positions[rows, None])
            )
            start = rows.stop
        slots = pages * PAGE_TOKENS + positions % PAGE_TOKENS
        return cls(
            cache, ids, positions, slots, groups, torch.arange(len(ids), device=ids.device), page_table
        )

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, sinks: Tensor | None
    ) -> Tensor:
        """Stores the next layer's keys and values, and attends: [1, heads, tokens, dim] -> [1, tokens, heads, dim]."""
        if options.key_bias is not None:
            raise ValueError("its attention has a bias for each key")
        stored = self._cache.write(self._layer, self._slots, key[0].to(value.dtype), value[0])
        self._layer += 1
        is_plain = sinks is None and not options.needs_reference_kernel
        if not (
            self._cache.uses_triton and is_plain and key.shape[-1] == value.shape[-1] <= _TRITON_MOST_DIM
        ):
            self._cache.gathers = True
        elif self._page_table is not None:
            from qlora_dist.kernels.paged_attention import attend_paged

            rows, positions = query[0].transpose(0, 1).to(value.dtype), self.inputs["position_ids"][0]
            return attend_paged(
                rows, stored[0], stored[1], self._page_table, positions, options.scale, options.window
            )[None]
        # [KV heads, the query heads that share one, tokens, dim]
        queries = query[0].to(value.dtype).unflatten(0, (key.shape[1], -1))
        sinks = None if sinks is None else sinks.float().view(*queries.shape[:2], 1, 1)
        outputs = [
            _attend_group(group, queries[:, :, group.tokens], stored, options, sinks)
            for group in self._groups
        ]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)
        return joined.permute(2, 0, 1, 3).flatten(1, 2)[None]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def rows_gathered_together(width: int, *, on_cpu: bool) -> int:
    """How many sequences of up to `width` pages attend in one call of a decode step."""
    return max(1, (_GATHERED_TOKENS_ON_CPU if on_cpu else _GATHERED_TOKENS_ON_GPU) // PAGE_TOKENS // width)


def _attend_group(
    group: _QueryGroup, query: Tensor, stored: list[Tensor], options: AttentionOptions, sinks: Tensor | None
) -> Tensor:
    """[KV heads, query heads of each, tokens, dim] in and out. The KV heads take the place of a batch."""
    sequences, queries = group.positions.shape
    keys, values = (
        it.index_select(1, group.page_table.view(-1)).view(len(it), sequences, -1, it.shape[-1])
        for it in stored
    )
    if queries == 1:  # The heads that share keys act as one sequence's queries, so the keys are read once.
        query, sinks = query.transpose(1, 2), None if sinks is None else sinks.transpose(1, 2)
    else:
        keys, values = (it.expand(-1, query.shape[1], -1, -1) for it in (keys, values))
        if query.is_cuda:  # With expanded heads, CUDA's kernel may misread the mask (pytorch#191937).
            keys, values = keys.contiguous(), values.contiguous()
    mask = group.mask(options, query.dtype)
    if options.softcap or sinks is not None:
        scores = (query * options.scale @ keys.mT).float()  # Unscaled, they may overflow float16.
        scores = ((scores / options.softcap).tanh() * options.softcap if options.softcap else scores) + mask
        if sinks is not None:
            scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], dim=-1)
        output = scores.softmax(dim=-1)[..., : keys.shape[2]].to(values.dtype) @ values
    else:
        output = F.scaled_dot_product_attention(query, keys, values, mask, scale=options.scale)
    return output.transpose(1, 2) if queries == 1 else output
