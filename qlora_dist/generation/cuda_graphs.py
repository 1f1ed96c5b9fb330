"""The decode step as CUDA graphs, so that the host launches once for each token instead of for each kernel."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from qlora_dist.generation.scheduler import Forward
from qlora_dist.kernels.kv_cache import SCRATCH_PAGE, PagedBatch, PagedKVCache, rows_gathered_together
from qlora_dist.runtime.logs import summarize_error

# A capture costs several eager steps, and narrower page tables would save next to nothing.
_LEAST_PAGES = 16
_PAGES_WITHOUT_GATHER = 256
# Each also takes memory in the driver, which torch doesn't count.
_MOST_GRAPHS = 64
# Of the KV cache's budget. The memory plan leaves as much again for a pass, and a prefill needs its share.
_POOL_SHARE = 0.5
_SYNC_WARNING = "called a synchronizing CUDA operation"


class CUDAGraphError(RuntimeError):
    """The decode step can't be captured, or its replay is wrong. Eager decoding can go on."""


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    """[rows, 2 + pages]: each row's token, its position and its page table."""


class DecodeGraphs:
    """Runs decode steps over one KV cache by replay, with a graph for each bucket of shapes and one memory pool."""

    _last_used: "ClassVar[weakref.ref[DecodeGraphs] | None]" = None
    """Only this one has graphs. Destroying one frees the cuBLAS workspace that all use (pytorch#193402)."""

    def __init__(
        self,
        forward: Forward,
        cache: PagedKVCache,
        most_rows: int,
        most_pages: int,
        most_bytes: int | None = None,
    ) -> None:
        """The pool is made anew once it has more than `most_bytes`, by default a share of the KV cache's budget."""
        self._forward = forward
        self._cache = cache
        self._most_rows = most_rows
        self._most_pages = most_pages
        self._most_bytes = most_bytes
        self._steps: dict[tuple[int, ...], _CapturedStep] = {}
        self._captured_pages = cache.pages
        self._pool_bytes = 0
        self._logits = torch.empty(0)

    def replay(
        self,
        ids: Tensor,
        positions: Tensor,
        page_table: Tensor,
        widths: Sequence[int],
        tolerance: float | None = None,
    ) -> Tensor:
        """Takes what `PagedBatch.for_decode` does, and returns logits that the next call overwrites.

        With a `tolerance` the step also runs eagerly, and the logits may differ by that share of their spread.
        """
        self._take_turn(self)
        if self._cache.pages != self._captured_pages:
            self.clear()
        if not self._cache.gathers:  # Then a table's width costs nothing, and one serves nearly all steps.
            widths = [max(widths[0], _PAGES_WITHOUT_GATHER)]
        rows = len(ids)
        shape = _padded_widths(widths, min(_bucket(rows), self._most_rows))
        step = self._steps.get(shape)
        inputs = step.inputs if step else ids.new_empty(len(shape), 2 + shape[0])
        inputs.fill_(SCRATCH_PAGE)  # It also serves as a filler row's token and position.
        given = torch.cat([ids[:, None], positions[:, None], page_table], dim=1)
        inputs[:rows, : given.shape[1]] = given
        (step or self._capture(inputs, shape)).graph.replay()
        if tolerance is not None:
            _compare(self._logits[:rows], self._run(inputs, shape)[:rows], tolerance)
        return self._logits[:rows]

    def clear(self) -> None:
        """Destroys all graphs, which frees their pool. Left to the garbage collector, one might go during a capture."""
        for step in self._steps.values():
            step.graph.reset()
        self._steps.clear()
        self._captured_pages, self._pool_bytes = self._cache.pages, 0

    @classmethod
    def _take_turn(cls, graphs: "DecodeGraphs") -> None:
        if cls._last_used and (other := cls._last_used()) and other is not graphs:
            other.clear()
        cls._last_used = weakref.ref(graphs)

    def _run(self, inputs: Tensor, shape: Sequence[int]) -> Tensor:
        ids, positions = inputs[:, :2].T.contiguous()
        table = inputs[:, 2:]
        # Filler rows may write NaN to the scratch page, which no mask hides. So a row pads with its own first page.
        table = torch.where(table == SCRATCH_PAGE, table[:, :1], table)
        return self._forward(PagedBatch.for_decode(self._cache, ids, positions, table, shape))

    def _capture(self, inputs: Tensor, shape: tuple[int, ...]) -> _CapturedStep:
        page_bytes = sum(it.nbytes for layer in self._cache.layers for it in layer) / self._cache.pages
        most_bytes = self._most_bytes or _POOL_SHARE * self._most_pages * page_bytes
        # A larger graph can't use a smaller one's blocks, so the pool grows until it is made anew.
        if len(self._steps) >= _MOST_GRAPHS or self._pool_bytes > most_bytes:
            self.clear()
        device = inputs.device
        # The warm-up loads kernels and makes cuBLAS' workspace. It stores the same keys as the replay will.
        with _on_side_stream(device), _refusing_host_syncs():
            vocabulary = self._run(inputs, shape).shape[1]
        if not self._logits.numel():
            self._logits = torch.empty(self._most_rows, vocabulary, dtype=torch.float32, device=device)
        torch.cuda.empty_cache()  # During a capture the allocator can't give cached blocks back.
        reserved = torch.cuda.memory_reserved(device)
        sibling = next((step.graph for step in self._steps.values()), None)
        with _on_side_stream(device):
            try:
                graph = _record(lambda: self._logits[: len(shape)].copy_(self._run(inputs, shape)), sibling)
            except Exception as error:
                self.clear()
                # Up to torch 2.12, random numbers fail from now on, until some capture has ended well.
                with contextlib.suppress(RuntimeError):
                    _record(inputs.zero_, None).reset()
                raise CUDAGraphError(f"a CUDA graph can't be captured ({summarize_error(error)})") from error
        self._pool_bytes += torch.cuda.memory_reserved(device) - reserved
        self._steps[shape] = _CapturedStep(graph, inputs)
        return self._steps[shape]


def _bucket(count: int) -> int:
    """Rounds up to a power of two or, beyond 32, also to halfway between two."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 32 < count <= power * 3 // 4 else power


def _padded_widths(widths: Sequence[int], rows: int) -> tuple[int, ...]:
    """Each row's pages in the graph for these `widths`, with filler rows. One long row doesn't widen all others."""
    padded: list[int] = []
    while len(padded) < rows:
        width = _bucket(max(_LEAST_PAGES, widths[min(len(padded), len(widths) - 1)]))
        padded += [width] * rows_gathered_together(width, on_cpu=False)
    return tuple(padded[:rows])


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    side, main = _side_stream(device), torch.cuda.current_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@contextlib.contextmanager
def _refusing_host_syncs() -> Iterator[None]:
    """Finds a sync before it breaks a capture, after which torch doesn't clean up fully.

    The debug mode is the whole process's, so the mode that raises would also hit the caller's other threads.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if sync := next((it for it in caught if _SYNC_WARNING in str(it.message)), None):
        raise CUDAGraphError(f"a CUDA graph can't hold the host sync at {sync.filename}:{sync.lineno}")


def _record(work: Callable[[], object], sibling: torch.cuda.CUDAGraph | None) -> torch.cuda.CUDAGraph:
    """Captures `work` in the pool of `sibling`. `torch.cuda.graph` would stay on its stream after a failure."""
    graph = torch.cuda.CUDAGraph()
    # In the default mode, any other thread that polls an event or pins memory would break the capture.
    graph.capture_begin(pool=sibling.pool() if sibling else None, capture_error_mode="thread_local")
    try:
        work()
    except BaseException:
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        graph.reset()
        raise
    graph.capture_end()
    return graph


def _compare(replayed: Tensor, eager: Tensor, tolerance: float) -> None:
    replayed, eager = (it.nan_to_num(0, 0, 0) for it in (replayed, eager))
    error = ((replayed - eager).square().mean(dim=1).sqrt() / eager.std(dim=1).clamp(min=1e-20)).max().item()
    if error > tolerance:
        raise CUDAGraphError(f"a CUDA graph's logits differ from eager ones by {error:.1e} of their spread")
