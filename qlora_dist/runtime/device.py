"""The one place where CUDA, ROCm, XPU, Gaudi and CPU differ: device, collectives, types and kernels."""

import importlib
import importlib.util
import logging
import os
import platform
from dataclasses import dataclass

import psutil
import torch

from qlora_dist.errors import ExplainedError
from qlora_dist.runtime.failures import summarise
from qlora_dist.runtime.memory import host_memory, limit_kernel_caches, peak_resident_bytes
from qlora_dist.runtime.start import cards

logger = logging.getLogger(__name__)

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
    torch: torch.device
    count: int
    """Devices of this kind that this rank sees; 0 for a CPU."""
    sharers: int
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
        """Host tensors always go by gloo, so that ranks can agree on something without waiting for the device."""
        if self.is_cpu or self.sharers > 1:
            return "gloo"
        return f"cpu:gloo,{self.type}:{_BACKENDS[self.type]}"

    @property
    def memory(self) -> int:
        """This rank's share of the total. Not what is free: a resumed run must make the same choices."""
        total = host_memory() if self.is_cpu else torch.get_device_module(self.type).mem_get_info()[1]
        return total // self.sharers

    def measure_overhead(self) -> int:
        """Measure this rank's share of what is taken of a CUDA card now; 0 on other devices.

        That is the context, NCCL's buffers, other processes and tensors that exist already. It is rounded up
        to half a GiB, so that a resumed run nearly always gets the same figure.
        """
        if self.type != "cuda":
            return 0
        free, total = torch.cuda.mem_get_info()
        reusable = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        taken = max(0, total - free - reusable) // self.sharers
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
            cards.start_card(device.torch)
            return device
        cards.refuse_dead_card()
    except (RuntimeError, AssertionError) as error:
        raise ExplainedError(
            f"This node's GPU fails to start: {summarise(error)}",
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
                f"Gaudi's bridge doesn't load with torch {torch.__version__}: {summarise(error)}",
                f"{_CAVEATS['hpu']} To train on this machine's CPU, use an environment without the bridge.",
            ) from error
    return next(
        (kind for kind in _BACKENDS if hasattr(torch, kind) and getattr(torch, kind).is_available()), None
    )


def share_cores(ranks_on_node: int) -> None:
    """Divide the cores among the ranks. Launchers set OMP_NUM_THREADS=1 unasked; any other value is kept."""
    if ranks_on_node > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
        torch.set_num_threads(max(1, cores // ranks_on_node))
    if "WORLD_SIZE" in os.environ:
        # Left unset, accelerate would choose its own number, with a warning.
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
