"""What `torch.cuda` answers. A call that is missing here fails as it does in any CPU build: add it."""

import contextlib
import time
import types

import torch

from tests.gpu.emulator import native

_native = native.library()
_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
plugged_in = types.SimpleNamespace(gpu=None)


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", _index(device)))

    @staticmethod
    def priority_range():
        return 0, -3


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        """The GPU's work is done as soon as it is asked for, so the host's clock is its own."""
        super().record()
        self.seconds = time.monotonic()

    def elapsed_time(self, later):
        return 1000 * (later.seconds - self.seconds)


def _index(device):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    index = _native.current_device() if device is None else device
    if not 0 <= index < _native.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return index


@contextlib.contextmanager
def _on_device(device):
    before = _native.current_device()
    _native.set_device(_index(device))
    try:
        yield
    finally:
        _native.set_device(before)


def _properties(device=None):
    gpu = plugged_in.gpu
    return types.SimpleNamespace(
        name=gpu.name,
        uuid=f"emulated-{_index(device)}",
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.memory,
        multi_processor_count=4,  # Some of Liger's kernels run a program on each, which is slow to interpret.
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


def _start():
    if not _native.device_count():
        raise RuntimeError("No CUDA GPUs are available")


def _memory_info(device=None):
    total = _properties(device).total_memory
    return total - _native.memory_allocated(), total


def _doing_nothing():
    """A new function each time, since dynamo looks torch's functions up by identity."""
    return lambda *_args, **_options: None


_ANSWERS = {
    "init": lambda: _start(),
    "_lazy_init": _start,
    "is_available": lambda: _native.device_count() > 0,
    "is_initialized": lambda: _native.device_count() > 0,
    "device_count": lambda: _native.device_count(),
    "current_device": lambda: _index(None),
    "set_device": lambda device: _native.set_device(_index(device)),
    "device": _on_device,
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties(device).name,
    "get_device_capability": lambda device=None: plugged_in.gpu.capability,
    "is_bf16_supported": lambda including_emulation=True: (
        including_emulation or plugged_in.gpu.capability >= (8, 0)
    ),
    # Memory. Nothing is cached, so what is reserved is what is allocated.
    "mem_get_info": _memory_info,
    "memory_allocated": lambda device=None: _native.memory_allocated(),
    "memory_reserved": lambda device=None: _native.memory_allocated(),
    "max_memory_allocated": lambda device=None: _native.max_memory_allocated(),
    "max_memory_reserved": lambda device=None: _native.max_memory_allocated(),
    "reset_peak_memory_stats": lambda device=None: _native.reset_peak_memory(),
    "memory_stats": lambda device=None: {},
    "host_memory_stats": lambda: {"active_bytes.current": _native.pinned_bytes()},
    "empty_cache": _doing_nothing(),
    # Streams. graphs.py has the rest.
    "Stream": Stream,
    "Event": Event,
    "current_stream": lambda device=None: Stream(device),
    "default_stream": lambda device=None: Stream(device),
    "set_stream": _doing_nothing(),
    "synchronize": lambda device=None: Stream(device).synchronize(),
    "set_sync_debug_mode": lambda mode: _native.set_sync_debug_mode(_SYNC_DEBUG_MODES.get(mode, mode)),
    "get_sync_debug_mode": lambda: _native.get_sync_debug_mode(),
    # The GPU draws from the CPU's generator, which torch.manual_seed has seeded by the time it calls these.
    "manual_seed": _doing_nothing(),
    "manual_seed_all": _doing_nothing(),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
}


def _resize_storage(storage, size, resize_on_host=torch.UntypedStorage.resize_):
    """FSDP frees a gathered weight by resizing its storage to nothing. Using it then is an error."""
    if storage.device.type != "cuda":
        return resize_on_host(storage, size)
    old = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[:size]
    new = torch.empty(size, dtype=torch.uint8, device=storage.device)
    new[: len(old)] = old
    _native.swap_memory(storage._cdata, new.untyped_storage()._cdata)
    return storage


def install():
    for name, answer in _ANSWERS.items():
        getattr(torch.cuda, name)  # Fails if torch has dropped the name.
        setattr(torch.cuda, name, answer)
    torch.cuda.nvtx.range_push = _doing_nothing()
    torch.cuda.nvtx.range_pop = _doing_nothing()
    torch.UntypedStorage.resize_ = _resize_storage


def plug_in(gpu, count):
    plugged_in.gpu = gpu
    _native.set_cards(count, gpu.memory)
