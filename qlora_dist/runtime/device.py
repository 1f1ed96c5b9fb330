"""The one place where CUDA, ROCm, XPU, Gaudi and CPU differ: device, collectives, types and kernels."""

import importlib
import importlib.util
import os
import platform
from dataclasses import dataclass

import psutil
import torch

from qlora_dist.runtime.memory import host_memory, limit_kernel_caches, peak_resident_bytes

# ROCm builds of torch answer to "cuda" and "nccl".
_BACKENDS = {"cuda": "nccl", "xpu": "xccl", "hpu": "hccl"}


@dataclass(frozen=True)
class Device:
    torch: torch.device
    count: int
    """Devices of this kind on the node; 0 for a CPU."""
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
    def has_varlen_attention(self) -> bool:
        """Whether to try torch's variable-length kernel, which is FlashAttention 2."""
        return self.type == "cuda" and torch.cuda.get_device_capability(self.torch)[0] >= 8

    @property
    def has_bitsandbytes_optimizers(self) -> bool:
        return self.type != "hpu"

    @property
    def has_fp4(self) -> bool:
        return self.type != "hpu"

    @property
    def has_paged_memory(self) -> bool:
        return self.type in ("cuda", "xpu")

    @property
    def has_fused_optimizer(self) -> bool:
        return self.type != "hpu"


def claim_device(local_rank: int, ranks_on_node: int) -> Device:
    """Pick this rank's device and make it the current one."""
    if importlib.util.find_spec("habana_frameworks"):
        # Gaudi's bridge registers the device and its collectives with torch when it is imported.
        importlib.import_module("habana_frameworks.torch.distributed.hccl")
    for kind in _BACKENDS:
        module = getattr(torch, kind, None)
        if module is not None and module.is_available():
            count = module.device_count()
            module.set_device(local_rank % count)
            return Device(torch.device(kind, local_rank % count), count, -(-ranks_on_node // count))
    limit_kernel_caches()
    return Device(torch.device("cpu"), 0, ranks_on_node)


def share_cores(ranks_on_node: int) -> None:
    """Divide the cores among the ranks. Launchers set OMP_NUM_THREADS=1 unasked; any other value is kept."""
    if ranks_on_node > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1":
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
        torch.set_num_threads(max(1, cores // ranks_on_node))
    if "WORLD_SIZE" in os.environ:
        # Left unset, accelerate would choose its own number, with a warning.
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
