"""The one place where CUDA, ROCm, XPU, Gaudi and CPU differ: starting the device, its dtypes and its memory."""

import contextlib
import importlib
import importlib.util
import logging
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from qlora_dist.errors import ExplainedError
from qlora_dist.runtime.host_memory import host_memory, limit_kernel_caches, peak_resident_bytes
from qlora_dist.runtime.launch import temporary_env
from qlora_dist.runtime.logs import summarize_error

logger = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# The last is Slurm's word in a job that has no GPUs.
_NO_GPUS = ("", "-1", "nodevfiles")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
_ALLOCATOR_CONFIGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")

# ROCm builds of torch answer to "cuda" and "nccl".
_BACKENDS = {"cuda": "nccl", "xpu": "xccl", "hpu": "hccl"}
_CAVEATS = {
    "xpu": "qlora-dist has never run on an Intel GPU.",
    "hpu": "qlora-dist has never run on Gaudi, and may not: it needs torch 2.11 or later, for which we know of"
    " no release of Gaudi's bridge. ZeRO there needs Intel's own DeepSpeed, which we don't test.",
}
_OVERHEAD_STEP = 2**29


@dataclass(frozen=True)
class Device:
    """This rank's accelerator or CPU, and what it supports."""

    torch: torch.device
    count: int
    """Devices of this kind that this rank sees; 0 for a CPU."""
    ranks_per_device: int
    """Ranks that use this device's memory."""

    @property
    def type(self) -> str:
        return self.torch.type

    @property
    def is_cpu(self) -> bool:
        return self.type == "cpu"

    @property
    def name(self) -> str:
        if self.is_cpu:
            return f"{platform.machine()} CPU"
        return torch.get_device_module(self.type).get_device_name(self.torch.index)

    @property
    def backend(self) -> str:
        """The process group's backend. Host tensors always go by gloo, so that ranks agree without the device."""
        if self.is_cpu or self.ranks_per_device > 1:
            return "gloo"
        return f"cpu:gloo,{self.type}:{_BACKENDS[self.type]}"

    @property
    def memory(self) -> int:
        """This rank's share of the device's total bytes. Not what is free: a resumed run must choose the same."""
        total = host_memory() if self.is_cpu else torch.get_device_module(self.type).mem_get_info()[1]
        return total // self.ranks_per_device

    def measure_overhead(self) -> int:
        """Measure this rank's share of what is taken of a CUDA GPU now; 0 on other devices.

        That is the context, NCCL's buffers, other processes and tensors that exist already. It is rounded up
        to half a GiB, so that a resumed run nearly always gets the same figure.
        """
        if self.type != "cuda":
            return 0
        free, total = torch.cuda.mem_get_info()
        reusable = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        taken = max(0, total - free - reusable) // self.ranks_per_device
        return -(-taken // _OVERHEAD_STEP) * _OVERHEAD_STEP

    @property
    def peak_memory(self) -> int:
        return (
            peak_resident_bytes()
            if self.is_cpu
            else torch.get_device_module(self.type).max_memory_allocated()
        )

    @property
    def has_native_bfloat16(self) -> bool:
        if self.is_cpu:
            return torch.cpu._is_avx512_bf16_supported()
        if self.type == "hpu":
            return True
        return torch.get_device_module(self.type).is_bf16_supported(including_emulation=False)

    @property
    def fastest_dtype(self) -> str:
        if self.has_native_bfloat16:
            return "bfloat16"
        return "float32" if self.is_cpu else "float16"

    @property
    def is_before_ampere(self) -> bool:
        """Whether it is an NVIDIA GPU below sm80, such as a T4 or a V100. AMD's report 9 or more."""
        return self.type == "cuda" and torch.cuda.get_device_capability(self.torch)[0] < 8

    @property
    def has_varlen_attention(self) -> bool:
        """Whether to try torch's variable-length kernel, which is FlashAttention 2."""
        return self.type == "cuda" and not self.is_before_ampere

    @property
    def has_bitsandbytes_optimizers(self) -> bool:
        return self.type != "hpu"

    @property
    def has_fp4(self) -> bool:
        return self.type != "hpu"

    @property
    def has_inductor(self) -> bool:
        """Whether torch.compile's default back end makes code for this device."""
        return self.type != "hpu"

    @property
    def has_paged_memory(self) -> bool:
        return self.type in ("cuda", "xpu")

    @property
    def has_fused_optimizer(self) -> bool:
        return self.type != "hpu"


def claim_device(local_rank: int, ranks_on_node: int) -> Device:
    """Pick this rank's device, make it the current one, and check that it computes.

    The CPU is taken only where there is no accelerator, or the user hides it. One that fails to start is an error.
    """
    try:
        if kind := _find_accelerator():
            count = torch.get_device_module(kind).device_count()
            device = Device(torch.device(kind, local_rank % count), count, -(-ranks_on_node // count))
            if kind in _CAVEATS:
                logger.warning(f"{_CAVEATS[kind]} Check its results against a short run on a CPU.")
            start_gpu(device.torch)
            return device
        raise_if_gpu_unusable()
    except (RuntimeError, AssertionError) as error:
        raise ExplainedError(
            f"This node's GPU fails to start: {summarize_error(error)}",
            f"Check its driver (nvidia-smi, rocm-smi), that torch {torch.__version__} was built for it, and"
            " CUDA_VISIBLE_DEVICES; or leave the node out. To use the CPU, set CUDA_VISIBLE_DEVICES= (empty).",
        ) from error
    limit_kernel_caches()
    return Device(torch.device("cpu"), 0, ranks_on_node)


def count_devices() -> int:
    """Count the accelerators for a launch script, without starting one. A rank reports what fails to start."""
    kind = _find_accelerator()
    return torch.get_device_module(kind).device_count() if kind else 0


def _find_accelerator() -> str | None:
    if importlib.util.find_spec("habana_frameworks"):
        # Gaudi's bridge registers the device and its collectives with torch when it is imported.
        try:
            importlib.import_module("habana_frameworks.torch.distributed.hccl")
        except Exception as error:  # It refuses a torch that it wasn't built for, by any kind of error.
            raise ExplainedError(
                f"Gaudi's bridge doesn't load with torch {torch.__version__}: {summarize_error(error)}",
                f"{_CAVEATS['hpu']} To train on this machine's CPU, use an environment without the bridge.",
            ) from error
    return next(
        (kind for kind in _BACKENDS if hasattr(torch, kind) and getattr(torch, kind).is_available()), None
    )


def raise_if_gpu_unusable() -> None:
    """Raise torch's own reason if this job has a GPU, though torch offers no accelerator."""
    if any(os.environ.get(name, "all").strip().lower() in _NO_GPUS for name in _VISIBILITY):
        return
    # torch counts through the management library, which still answers when CUDA doesn't start.
    is_counted = torch.cuda.device_count() > 0
    if not (is_counted or _may_open_a_gpu() or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"):
        return
    if is_counted or torch.version.cuda or torch.version.hip:
        torch.cuda.init()
        raise RuntimeError("torch finds no GPU that it can use")
    logger.warning(
        f"This machine has a GPU, but torch {torch.__version__} was built without CUDA or ROCm, so the CPU"
        " is used. Install torch for that GPU, or set CUDA_VISIBLE_DEVICES= to ask for the CPU."
    )


def _may_open_a_gpu() -> bool:
    """Whether this job may open a GPU. A scheduler denies it those of others; any other error is the GPU's."""
    for path in _DEVICE_FILES.glob("kfd" if torch.version.hip else "nvidia[0-9]*"):
        try:
            os.close(os.open(path, os.O_RDWR))
        except PermissionError:
            continue
        except OSError:
            pass
        return True
    return False


def start_gpu(device: torch.device) -> None:
    """Make `device` the current one, and check a small product on it. Raises RuntimeError if it fails."""
    is_expandable = device.type == "cuda" and _may_expand_segments()
    if is_expandable:
        _set_expandable_segments(True)
    torch.get_device_module(device.type).set_device(device.index)
    try:
        _check_matmul(device)
    except RuntimeError:
        if not is_expandable:
            raise
        # Some virtual GPUs lack the driver's calls for it, which shows only at the first allocation.
        _set_expandable_segments(False)
        _check_matmul(device)
        logger.info("This GPU has no expandable segments, so its memory may fragment.")


def _check_matmul(device: torch.device) -> None:
    # Small whole numbers, which are exact in any dtype.
    matrix = (torch.arange(64 * 64) % 3).float().view(64, 64)
    placed = matrix.to(device)
    if not torch.equal((placed @ placed).cpu(), matrix @ matrix):
        raise RuntimeError("a test product on it is wrong")


def _may_expand_segments() -> bool:
    """Whether to use expandable segments: not against the user's config, nor on ROCm, WSL or a Jetson.

    There they are missing or fail.
    """
    is_unsupported = torch.version.hip or any(
        it in platform.release().lower() for it in ("microsoft", "tegra")
    )
    return not is_unsupported and not any(name in os.environ for name in _ALLOCATOR_CONFIGS)


def _set_expandable_segments(is_on: bool) -> None:
    """Switch expandable segments, with which micro-batches of any length fill a GPU without fragments."""
    os.environ[_ALLOCATOR_CONFIGS[0]] = setting = f"expandable_segments:{is_on}"
    # torch reads the variable once, and a notebook or a library's import may have started CUDA by now.
    torch._C._accelerator_setAllocatorSettings(setting)


def identify_gpu(device: torch.device) -> str:
    """Name the GPU alike in all processes of a node, whichever of the node's GPUs each of them sees."""
    module = torch.get_device_module(device.type)
    listed = [entry.strip() for entry in os.environ.get(_VISIBILITY[0], "").split(",") if entry.strip()]
    labels = [
        str(getattr(module.get_device_properties(index), "uuid", listed[index : index + 1]))
        for index in range(device.index + 1)
    ]
    # The partitions of a GPU can have one UUID.
    return f"{labels[-1]} {labels.count(labels[-1])}"


@contextlib.contextmanager
def gpu_library_settings(device: torch.device, rank: int) -> Iterator[None]:
    """Set up DeepSpeed, Triton and cuDNN for this rank's accelerator, for the length of a run."""
    # DeepSpeed takes LOCAL_RANK for the GPU's index. It isn't, where ranks share a GPU or each sees only one.
    variables = {
        name: str(device.index) for name in _LOCAL_RANKS if name == "LOCAL_RANK" or name in os.environ
    }
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            # Ranks that compile one kernel at once into a home on NFS can crash, so each gets its own cache.
            if rank > 0 and "TRITON_HOME" not in os.environ:
                # As Triton expands it: pathlib would raise for a user who has no home.
                variables["TRITON_HOME"] = os.path.expanduser(f"~/.triton/rank-{rank}")  # noqa: PTH111
            stack.enter_context(without_cudnn_attention())
        stack.enter_context(temporary_env(variables))
        yield


def divide_cpu_threads(ranks_on_node: int) -> None:
    """Divide the cores among the ranks. Launchers set OMP_NUM_THREADS=1 unasked; any other value is kept."""
    if ranks_on_node > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
        torch.set_num_threads(max(1, cores // ranks_on_node))
    if "WORLD_SIZE" in os.environ:
        # Left unset, accelerate would choose its own number, with a warning.
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep torch's attention off cuDNN, which builds a graph for each new length, and so for each generated token."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)
