"""CUDA graphs. A capture lists kernels with their buffers' addresses, and a replay runs that list and nothing else.

To learn what each result is like, a capture does compute it. As it ends it undoes every write and fills the results
with NaN, and nothing can be read before, so no caller can tell that from CUDA's running no kernel.
"""

import contextlib
import itertools
import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.gpu.emulator import native

_COPIES = (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)
_pools = {}
_pool_ids = itertools.count(1)


class _Thread(threading.local):
    is_on_side_stream = False
    capture = None


_thread = _Thread()


class _Buffer:
    """A storage, by its address: a graph keeps no tensor alive."""

    def __init__(self, storage):
        self.storage = weakref.ref(storage)
        self.address = storage.data_ptr()

    def find(self):
        storage = self.storage()
        return storage if storage is not None and storage.data_ptr() == self.address else None


class _View:
    def __init__(self, buffer, tensor):
        self.buffer, self.dtype = buffer, tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def of(self, storage):
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class _Kernel(NamedTuple):
    function: object
    arguments: tuple
    results: list
    """A view for each tensor that it returns, or None if that is an argument."""


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _tensors(values):
    return [it for it in tree_leaves(values) if isinstance(it, Tensor)]


def _fill_with_nan(buffers):
    for buffer in buffers:
        if (storage := buffer.find()) is not None:
            _bytes(storage).fill_(0xFF)


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []
        self.made = {}
        """The buffers that it allocated, with their sizes."""
        self.peak_bytes = 0
        self._live = {}
        self._buffers = {}
        self._overwritten = {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = _tensors([args, kwargs])
        devices = {it.device.type for it in tensors} | {it.type for it in [kwargs.get("device")] if it}
        if "cuda" not in devices or operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        if operation in _COPIES and not all(it.is_cuda or it.is_pinned() for it in tensors):
            raise RuntimeError(
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned."
            )
        formals = operation._schema.arguments
        given = dict(zip((it.name for it in formals), args, strict=False)) | kwargs
        written = [given.get(it.name) for it in formals if it.alias_info and it.alias_info.is_write]
        return self.add(operation, args, kwargs, written)

    def add(self, function, args, kwargs, written):
        for tensor in _tensors(written):
            if (buffer := self._buffer(tensor)) not in self.made and buffer not in self._overwritten:
                self._overwritten[buffer] = _bytes(tensor.untyped_storage()).clone()
        results = function(*args, **kwargs)
        inputs = {self._buffer(it) for it in _tensors([args, kwargs])}
        views = [None if self._buffer(it) in inputs else self._allocated(it) for it in _tensors(results)]
        if any(views) or _tensors(written):
            self.kernels.append(
                _Kernel(function, tree_map_only(Tensor, self._argument, (args, kwargs)), views)
            )
        return results

    def undo(self):
        event = torch.cuda.Event()
        event.record()
        event.query()  # So that no copy of pinned memory is under way.
        for buffer, before in self._overwritten.items():
            if (storage := buffer.find()) is not None:
                _bytes(storage).copy_(before)
        _fill_with_nan(self.made)

    def _buffer(self, tensor):
        storage = tensor.untyped_storage()
        known = self._buffers.get(storage._cdata)
        if known is None or known.find() is not storage:
            known = self._buffers[storage._cdata] = _Buffer(storage)
        return known

    def _argument(self, tensor):
        """A number on the host becomes part of the launch."""
        is_number = tensor.is_cpu and not tensor.ndim and not tensor.is_pinned()
        return tensor.clone() if is_number else _View(self._buffer(tensor), tensor)

    def _allocated(self, tensor):
        buffer = self._buffer(tensor)
        self._live = {it: size for it, size in self._live.items() if it.storage() is not None}
        self._live[buffer] = self.made[buffer] = tensor.untyped_storage().nbytes()
        self.peak_bytes = max(self.peak_bytes, sum(self._live.values()))
        return _View(buffer, tensor)


class _Pool:
    def __init__(self):
        self.graphs = []
        """In the order of their capture."""
        self.blocks = []
        """They only take room. Blocks don't merge, so a graph that fits in none of them adds one."""


class CUDAGraph:
    def __init__(self):
        self._capture = self._pool_id = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not _thread.is_on_side_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._capture or _thread.capture:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph, or a capture is under way."
            )
        if pool is not None and pool not in _pools:
            raise RuntimeError(
                "it->second->use_count > 0 INTERNAL ASSERT FAILED: the pool's graphs are all gone"
            )
        self._pool_id = pool or (next(_pool_ids), 0)
        self._pool = _pools[self._pool_id] = _pools.get(self._pool_id) or _Pool()
        _thread.capture = _Capture().__enter__()
        native.library().begin_capture(capture_error_mode == "global")

    def capture_end(self):
        capture, _thread.capture = _thread.capture, None
        capture.__exit__(None, None, None)
        is_broken = native.library().end_capture()
        with _disable_current_modes():
            capture.undo()
            if is_broken:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            if capture.peak_bytes > max(map(len, self._pool.blocks), default=0):
                self._pool.blocks.append(torch.empty(capture.peak_bytes, dtype=torch.uint8, device="cuda"))
        self._capture = capture
        self._pool.graphs.append(weakref.ref(self))

    def pool(self):
        self._require_capture()
        return self._pool_id

    def replay(self):
        self._require_capture()
        temporaries = {}

        def tensor_of(view):
            storage = temporaries[view.buffer] if view.buffer in temporaries else view.buffer.find()
            if storage is None:
                raise RuntimeError(
                    "CUDA error: an illegal memory access: a graph's tensor was freed or moved"
                )
            return view.of(storage)

        with _disable_current_modes(), torch.no_grad(), torch.autocast("cuda", enabled=False):
            # A graph that was captured later may keep its results where this one has its temporaries.
            graphs = [graph for it in self._pool.graphs if (graph := it())]
            for later in graphs[graphs.index(self) + 1 :]:
                _fill_with_nan(later._capture.made)
            for function, arguments, views in self._capture.kernels:
                args, kwargs = tree_map_only(_View, tensor_of, arguments)
                for view, result in zip(views, _tensors(function(*args, **kwargs)), strict=True):
                    if view and (kept := view.buffer.find()) is not None:
                        view.of(kept).copy_(result)
                    elif view:
                        temporaries[view.buffer] = result.untyped_storage()

    def reset(self):
        if self._pool_id is not None:
            self._pool.graphs = [it for it in self._pool.graphs if it() not in (None, self)]
            if not self._pool.graphs:
                _pools.pop(self._pool_id, None)
        self._capture = self._pool_id = self._pool = None

    __del__ = reset

    def _require_capture(self):
        if self._capture is None:
            raise RuntimeError("Called CUDAGraph's replay or pool without a preceding successful capture.")


def launch(kernel, args, kwargs):
    """Runs a kernel that torch's dispatcher doesn't see, such as Triton's. It may write to any of its tensors."""
    if _thread.capture is None:
        return kernel(*args, **kwargs)
    with _disable_current_modes():
        return _thread.capture.add(kernel, args, kwargs, [args, kwargs])


@contextlib.contextmanager
def _on_stream(stream):
    before, _thread.is_on_side_stream = _thread.is_on_side_stream, stream is not None
    try:
        yield
    finally:
        _thread.is_on_side_stream = before


def install():
    torch.cuda.CUDAGraph = CUDAGraph
    torch.cuda.stream = _on_stream
    torch.cuda.is_current_stream_capturing = lambda: _thread.capture is not None
