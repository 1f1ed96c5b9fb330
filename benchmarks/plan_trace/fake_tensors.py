"""Tensors on the emulated GPU that have a size and no memory, and a count of the bytes that they would take.

torch's FakeTensor is a subclass, which bitsandbytes' parameters, `tensor.data = ...` and DeepSpeed don't take.
These are plain tensors whose storage points nowhere, so no kernel may run on them: outside the mode, one crashes.
"""

import collections
import functools
import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.plan_trace import cuda_kernels
from tests.gpu.emulator import native

# CUDA's allocator hands out multiples of this.
_GRAIN = 512
# Host tensors of this many elements are weights. They get pages that are never touched.
_LARGE = 2**16
_VIEWS_IN_DISGUISE = ("_unsafe_view", "unsafe_split", "is_pinned", "is_set_to", "record_stream")


class _Result(NamedTuple):
    origin: str
    dtype: torch.dtype
    size: int
    """Of its storage, in bytes."""
    view: tuple[int, torch.Size, tuple[int, ...]]
    """Its offset, shape and strides."""


class FakeGPU(TorchDispatchMode):
    """Gives each operation on the GPU its results, by their shapes alone. A number read back is 1.0, 0 or False."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        self.at_peak: dict[str, int] = {}
        """The bytes that were alive then, by the operation that made them and their shape."""
        self.at_phase_peak: dict[str, dict[str, int]] = {}
        """The same, for each phase."""
        self._phase_peaks: dict[str, int] = {}
        self._by_origin: collections.Counter[str] = collections.Counter()
        self._storages: dict[int, tuple[str, int]] = {}
        self._addresses = itertools.count(2**56, 2**38)
        self._results: dict[object, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and the wrapper that would keep the compiler out is slow."""
        return False

    def __enter__(self) -> "FakeGPU":
        self._resize_before = torch.UntypedStorage.resize_
        torch.UntypedStorage.resize_ = lambda storage, size: self._resize(storage, size)  # type: ignore[method-assign]
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        torch.UntypedStorage.resize_ = self._resize_before  # type: ignore[method-assign]
        super().__exit__(*error)

    def start_phase(self, name: str) -> None:
        self._phase_peaks[name] = self.live_bytes

    def end_phase(self, name: str) -> int:
        """Return the most bytes that were alive since its start."""
        return self._phase_peaks.pop(name)

    def __torch_dispatch__(
        self, operation: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operation(*args, **kwargs)  # DTensor is working out a result's shape.
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if only_relabels(operation):
            return operation(*args, **kwargs)
        tensors = list(_tensors_in((*args, *kwargs.values())))
        gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        is_meta = any(tensor.is_meta for tensor in tensors)
        device = kwargs.get("device") or gpu or torch.device("meta" if is_meta else "cpu")
        is_small = all(tensor.numel() < _LARGE for tensor in tensors)
        if device.type == "meta" or (gpu is None and device.type == "cpu" and is_small):
            return operation(*args, **kwargs)
        if operation.namespace == "c10d":
            work = torch._C._distributed_c10d.FakeWork().boxed()
            return work if len(operation._schema.returns) == 1 else (args[0], work)
        if operation.name() == "fsdp::all_gather_copy_in":
            _inputs, whole, _sizes, own_size, rank = args
            return whole.narrow(0, rank * own_size, own_size), whole
        if operation is torch.ops.aten._local_scalar_dense.default:
            return torch.tensor(args[0].is_floating_point(), dtype=args[0].dtype).item()
        if not operation._schema.returns:
            return None
        if (position := _written_argument(operation)) is not None:
            return (
                args[position] if position < len(args) else kwargs[operation._schema.arguments[position].name]
            )
        results = self._allocate(self._describe(operation, args, kwargs), device)
        if scratch := cuda_kernels.scratch_bytes(operation, args):
            self._count(f"scratch of {operation.__name__}", scratch)
            self._count(f"scratch of {operation.__name__}", -scratch)
        return results

    def _describe(self, operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """What the results are like. Every block asks the same, and working them out is slow."""
        key = (operation, _signature(args), _signature(list(kwargs.items())))
        if key not in self._results:
            options = {name: _on_meta(value) for name, value in kwargs.items() if name != "pin_memory"}
            on_meta = cuda_kernels.SHAPES.get(operation, operation)(*_on_meta(args), **options)
            self._results[key] = tree_map_only(Tensor, functools.partial(_result, operation), on_meta)
        return self._results[key]

    def _allocate(self, like: Any, device: torch.device) -> Any:
        if not isinstance(like, _Result):
            return (
                type(like)(self._allocate(it, device) for it in like)
                if isinstance(like, list | tuple)
                else like
            )
        if device.type == "cpu":
            tensor = torch.empty_strided(*like.view[1:], dtype=like.dtype)
            return tensor if tensor.numel() >= _LARGE else tensor.fill_(tensor.is_floating_point())
        tensor = torch.empty(0, dtype=like.dtype, device=device)
        storage = self._nowhere(like.size, tensor.device)
        self._note(storage, like.origin)
        weakref.finalize(storage, self._forget, storage._cdata).atexit = False
        return tensor.set_(storage, *like.view)

    def _nowhere(self, size: int, device: torch.device) -> torch.UntypedStorage:
        return torch._C._construct_storage_from_data_pointer(size and next(self._addresses), device, size)

    def _resize(self, storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if storage._cdata not in self._storages:
            return self._resize_before(storage, size)
        origin = self._forget(storage._cdata)
        other = self._nowhere(size, storage.device)
        native.library().swap_memory(storage._cdata, other._cdata)
        self._note(storage, origin)
        return storage

    def _note(self, storage: torch.UntypedStorage, origin: str) -> None:
        size = -(-storage.nbytes() // _GRAIN) * _GRAIN
        self._storages[storage._cdata] = (origin, size)
        self._count(origin, size)

    def _forget(self, address: int) -> str:
        origin, size = self._storages.pop(address)
        self._count(origin, -size)
        return origin

    def _count(self, origin: str, change: int) -> None:
        self._by_origin[origin] += change
        self.live_bytes += change
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
            self.at_peak = dict(self._by_origin)
        for name, peak in list(self._phase_peaks.items()):
            if self.live_bytes > peak:
                self._phase_peaks[name], self.at_phase_peak[name] = self.live_bytes, dict(self._by_origin)


def _result(operation: OpOverload, like: Tensor) -> _Result:
    view = (like.storage_offset(), like.shape, like.stride())
    origin = f"{operation.__name__} {list(like.shape)} {like.dtype}"
    return _Result(origin, like.dtype, like.untyped_storage().nbytes(), view)


@functools.cache
def only_relabels(operation: OpOverload) -> bool:
    name = operation.overloadpacket.__name__
    return operation.is_view or torch.Tag.inplace_view in operation.tags or name in _VIEWS_IN_DISGUISE


@functools.cache
def _written_argument(operation: OpOverload) -> int | None:
    """The position of the argument that an operation overwrites and returns."""
    returned = operation._schema.returns[0].alias_info
    aliases = [it.alias_info and it.alias_info.before_set for it in operation._schema.arguments]
    return aliases.index(returned.before_set) if returned else None


def _tensors_in(values: Any) -> Any:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _signature(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, list | tuple):
        return [_on_meta(each) for each in value]
    return torch.device("meta") if isinstance(value, torch.device) else value
