"""Continuous batching over a paged KV cache, in which sequences share the pages of their common prefixes.

transformers' own continuous batching samples a whole batch from one generator, so a sample would depend on its batch.
Its loop also has no place for a sharded model's ranks to wait for each other.
"""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from qlora_dist.generation.cuda_graphs import CUDAGraphError, DecodeGraphs
from qlora_dist.generation.sampling import Request, Sampler
from qlora_dist.generation.scheduler import DecodingPlan, Forward, Scheduler
from qlora_dist.kernels.attention import to_device
from qlora_dist.kernels.kv_cache import (
    PAGE_TOKENS,
    SCRATCH_PAGE,
    PagedBatch,
    PagedKVCache,
    PromptChunk,
    pages_for,
)

logger = logging.getLogger(__name__)


_FIRST_PAGES = 128
# Tokens that a GPU decodes before the host looks at them. A sequence that ends wastes the rest.
_STEPS_BETWEEN_SYNCS = 8

PageKey = tuple[int, tuple[int, ...]]
"""The serial number of the prefix before a page, and the page's tokens."""


class PageAllocator:
    """Hands out a cache's pages, and finds full ones again by their prefix. An idle page is kept until it is needed."""

    def __init__(self, most_pages: int) -> None:
        self.most_pages = most_pages
        self.cache = PagedKVCache(1 + min(_FIRST_PAGES, most_pages))
        self.users: Counter[int] = Counter()
        """How many sequences have each page that is in use."""
        self._free = [page for page in range(self.cache.pages) if page != SCRATCH_PAGE]
        self._idle: dict[int, None] = {}
        """Those with a key and no user, oldest first."""
        self._by_key: dict[PageKey, tuple[int, int]] = {}
        """The page, and the serial number of the prefix that it ends."""
        self._keys: dict[int, PageKey] = {}
        self._serials = itertools.count(1)

    def find_prefix(self, ids: Sequence[int]) -> list[int]:
        """The cached pages with which `ids` begin."""
        pages, serial = [], 0
        for tokens in _full_pages(ids):
            if (serial, tokens) not in self._by_key:
                break
            page, serial = self._by_key[serial, tokens]
            pages.append(page)
        return pages

    def register_prefix(self, ids: Sequence[int], pages: Sequence[int]) -> None:
        """Lets later sequences find the full pages of `ids`."""
        serial = 0
        for tokens, page in zip(_full_pages(ids), pages, strict=False):
            if (key := (serial, tokens)) not in self._by_key:
                if page in self._keys:
                    return  # It is known under a prefix whose start has been evicted.
                self._by_key[key], self._keys[page] = (page, next(self._serials)), key
            serial = self._by_key[key][1]

    def share(self, pages: Sequence[int]) -> list[int]:
        for page in pages:
            self._idle.pop(page, None)
        self.users.update(pages)
        return list(pages)

    def allocate(self, count: int) -> list[int]:
        """Takes free pages, then idle ones, and only then makes the cache larger."""
        while len(self._free) < count and self._idle:
            self._forget(next(iter(self._idle)))
        if (lacking := count - len(self._free)) > 0:
            before = self.cache.pages
            self.cache.grow(max(before + lacking, min(2 * before, 1 + self.most_pages)))
            self._free += range(before, self.cache.pages)
        return self.share([self._free.pop() for _ in range(count)])

    def release(self, pages: Sequence[int], *, has_nan: bool = False) -> None:
        """Gives a sequence's pages back, its last one first, so that a prefix outlives what follows it."""
        for page in reversed(pages):
            self.users[page] -= 1
            if not self.users[page]:
                del self.users[page]
                self._idle[page] = None
                if has_nan or page not in self._keys:
                    self._forget(page)
        if has_nan and (spoiled := [page for page in pages if page not in self.users]):
            self.cache.clear_pages(spoiled)

    def _forget(self, page: int) -> None:
        del self._idle[page]
        if page in self._keys:
            del self._by_key[self._keys.pop(page)]
        self._free.append(page)


def _full_pages(ids: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return (tuple(ids[end - PAGE_TOKENS : end]) for end in range(PAGE_TOKENS, len(ids) + 1, PAGE_TOKENS))


class PagedScheduler(Scheduler):
    """Admits a request as soon as there is a row for it, and pages for its longest completion."""

    def __init__(self, forward: Forward, plan: DecodingPlan, device: torch.device) -> None:
        super().__init__(forward, plan, device)
        self.graph_tolerance: float | None = None
        """If set, each replay is compared with eager decoding, and a graph's fault is raised."""
        self._uses_graphs = plan.cuda_graphs and plan.replica is not None
        self._graphs: DecodeGraphs | None = None
        self._reset()

    def close(self) -> None:
        if self._graphs:
            self._graphs.clear()
        self._graphs = None

    def _reset(self) -> None:
        self.close()
        self._pages: dict[Request, list[int]] = {}
        self._allocator = PageAllocator(max(1, self._limit.cached_tokens // PAGE_TOKENS))
        self._allocator.cache.uses_triton = self._plan.triton_attention

    def _step(self) -> list[Request]:
        self._release_finished()
        admitted = self._admit()
        if not self.running:
            return []
        requests = self._prefill(admitted) if admitted else self._decode()
        self._release_finished()
        return requests

    def _admit(self) -> dict[Request, PromptChunk | Request]:
        """Gives waiting requests their pages. Each comes with what it must read, or with another of the same prompt."""
        allocator = self._allocator
        promised = sum(map(self._pages_to_come, self._pages))
        admitted: dict[Request, PromptChunk | Request] = {}
        readers: dict[tuple[int, ...], Request] = {}
        tokens_read = 0
        while self.waiting and len(self.running) < self._limit.rows:
            request = self.waiting[0]
            ids = request.all_ids
            twin = readers.get(tuple(ids))
            # The last token is always read, for its logits.
            shared = self._pages[twin][: len(ids) // PAGE_TOKENS] if twin else allocator.find_prefix(ids[:-1])
            needed = _most_pages(request) - sum(page in allocator.users for page in shared)
            is_full = len(allocator.users) + promised + needed > allocator.most_pages
            if self.running and (is_full or (tokens_read >= self._limit.pass_tokens and not twin)):
                break
            self.running.append(self.waiting.popleft())
            pages = self._pages[request] = allocator.share(self._pages[twin] if twin else shared)
            pages += allocator.allocate(pages_for(len(ids)) - len(pages))
            promised += _most_pages(request) - len(shared if twin else pages)
            start = len(shared) * PAGE_TOKENS
            admitted[request] = twin or PromptChunk(ids[start:], start, pages)
            if not twin:
                readers[tuple(ids)] = request
                tokens_read += len(ids) - start
                allocator.register_prefix(ids, pages)
        return admitted

    def _pages_to_come(self, request: Request) -> int:
        pages = self._pages[request]
        return _most_pages(request) - len(pages) + self._must_copy_last_page([request])

    def _must_copy_last_page(self, alike: Sequence[Request]) -> bool:
        """Whether the next keys of these sequences, which are one so far, go into a page that others have too."""
        pages = self._pages[alike[0]]
        has_room = alike[0].length <= len(pages) * PAGE_TOKENS
        return has_room and self._allocator.users[pages[-1]] > len(alike)

    def _prefill(self, admitted: Mapping[Request, PromptChunk | Request]) -> list[Request]:
        """Reads the prompts, each page and each whole prompt only once, and picks the first tokens."""
        chunks = {request: it for request, it in admitted.items() if isinstance(it, PromptChunk)}
        cache = self._allocator.cache
        logits: dict[Request, Tensor] = {}
        for own in _split_into_passes(chunks, self._limit.pass_tokens):
            batch = PagedBatch.for_prefill(cache, list(own.values()), self._device)
            logits.update(zip(own, self._forward(batch), strict=True))
        twins = {request: it for request, it in admitted.items() if isinstance(it, Request)}
        requests = list(admitted)
        sampler = Sampler(requests, 1, self._device)
        sampler.pick_tokens(torch.stack([logits[twins.get(it, it)] for it in requests]))
        sampler.append_tokens(self._plan.stops)
        return requests

    def _decode(self) -> list[Request]:
        """Adds a token to each running request or, on a GPU, several with no sync between them."""
        requests = sorted(self.running, key=lambda it: -it.length)
        steps = 1
        if self._device.type != "cpu" and not any(it.logits_processor for it in requests):
            steps = min(_STEPS_BETWEEN_SYNCS, *(it.tokens_left for it in requests))
        rows = self._rows_of(requests)
        widths = [pages_for(alike[0].length - 1 + steps) for alike in rows]
        self._make_room(rows, widths)
        state = np.full((len(rows), 2 + widths[0]), SCRATCH_PAGE)
        for row, (request, *_), width in zip(state, rows, widths, strict=True):
            row[: 2 + width] = [request.token_ids[-1], request.length - 1, *self._pages[request]]
        requests = [it for alike in rows for it in alike]
        on_device = to_device(state, self._device)
        ids, positions, page_table = on_device[:, 0], on_device[:, 1], on_device[:, 2:]
        sampler = Sampler(requests, steps, self._device)
        for step in range(steps):
            logits = self._decode_logits(ids, positions + step, page_table, widths)
            if len(rows) < len(requests):
                logits = logits.repeat_interleave(torch.tensor(list(map(len, rows))), dim=0)
            ids = sampler.pick_tokens(logits)
        sampler.append_tokens(self._plan.stops)
        return requests

    def _rows_of(self, requests: Sequence[Request]) -> list[list[Request]]:
        """The requests of each row. On a CPU, where every row costs time, samples share one until they part."""
        if self._device.type != "cpu":
            return [[it] for it in requests]
        rows: dict[tuple[int, int, int], list[Request]] = {}
        for request in requests:
            rows.setdefault((self._pages[request][-1], request.length, request.token_ids[-1]), []).append(
                request
            )
        return list(rows.values())

    def _make_room(self, rows: Sequence[Sequence[Request]], widths: Sequence[int]) -> None:
        """Gives each row pages of its own to write to: a copy of a last page that it shares, and new ones."""
        allocator = self._allocator
        copies = []
        for alike, width in zip(rows, widths, strict=True):
            pages = self._pages[alike[0]]
            kept = len(pages) - self._must_copy_last_page(alike)
            new = allocator.allocate(width - kept)
            copies += [(pages[-1], new[0])] if kept < len(pages) else []
            for request in alike:
                allocator.release(self._pages[request][kept:])
                self._pages[request][kept:] = new if request is alike[0] else allocator.share(new)
        if copies:
            allocator.cache.copy_pages(*zip(*copies, strict=True))

    def _decode_logits(
        self, ids: Tensor, positions: Tensor, page_table: Tensor, widths: Sequence[int]
    ) -> Tensor:
        cache = self._allocator.cache
        if self._uses_graphs:
            self._graphs = self._graphs or DecodeGraphs(
                self._forward, cache, self._limit.rows, self._allocator.most_pages, self._limit.graph_bytes
            )
            try:
                return self._graphs.replay(ids, positions, page_table, widths, self.graph_tolerance)
            except CUDAGraphError as error:
                if self.graph_tolerance is not None:
                    raise
                logger.warning(f"Decoding goes on without CUDA graphs, which is slower: {error}.")
            self._uses_graphs = False
            self.close()
            cache.clear_pages([SCRATCH_PAGE])
        return self._forward(PagedBatch.for_decode(cache, ids, positions, page_table, widths))

    def _release_finished(self) -> None:
        for request in [it for it in self.running if it.finish_reason]:
            self.running.remove(request)
            pages = self._pages.pop(request)
            has_nan = any(map(math.isnan, request.log_probs))
            if not has_nan:  # A conversation's next turn begins with these.
                self._allocator.register_prefix(request.all_ids[:-1], pages)
            self._allocator.release(pages, has_nan=has_nan)


def _most_pages(request: Request) -> int:
    """The last token of a completion gets no keys."""
    return pages_for(len(request.prompt) + request.max_new_tokens - 1)


def _split_into_passes(
    chunks: Mapping[Request, PromptChunk], pass_tokens: int
) -> Iterator[dict[Request, PromptChunk]]:
    """Fills passes in order. A prompt that doesn't fit goes on in the next."""
    own: dict[Request, PromptChunk] = {}
    room = pass_tokens
    for request, (ids, start, pages) in chunks.items():
        while ids:
            own[request] = PromptChunk(part := ids[:room], start, pages)
            ids, start, room = ids[len(part) :], start + len(part), room - len(part)
            if not room:
                yield own
                own, room = {}, pass_tokens
    if own:
        yield own
