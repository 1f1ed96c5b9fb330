"""Host memory: how much there is, how much was used, and how the C library hands it back."""

import ctypes
import mmap
import os
import platform
import resource
import sys
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HEAP_BLOCK, _HEAP_BYTES = 30 * 2**20, 2**30


def host_memory() -> int:
    """The node's memory, or the limit that a container or a Slurm job puts on it."""
    limits = [psutil.virtual_memory().total]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            limit = Path(f"/sys/fs/cgroup/{controllers}/{folder}/{name}")
            if limit.exists() and (text := limit.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def peak_resident_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():
        # getrusage's figure survives exec, so it can be the peak of the process that started this one.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def prefer_huge_pages() -> None:
    """Make torch use huge pages, which saves most page faults. Call it before torch's first allocation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def limit_kernel_caches() -> None:
    """Limit oneDNN's cache: it keeps 0.7 MiB for each shape, 1,024 by default. Call it before the first product."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")


def return_freed_memory() -> None:
    """Give each freed tensor back to the system. By default glibc's heap fragments to many times the live size."""
    _tune_glibc(mmap_from=64 * 2**10, trim_from=128 * 2**10)


def reuse_freed_memory() -> None:
    """Keep freed memory for the next tensor, which then needs no page faults."""
    _tune_glibc(mmap_from=32 * 2**20, trim_from=2**31 - 1)


def grow_heap_in_huge_pages() -> None:
    """Reserve address space for glibc's heap in huge pages, which take one fault for 512.

    A page takes memory only when a tensor first uses it. Tensors of any size may then land in the heap, and stay
    resident when freed.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    blocks = [libc.malloc(_HEAP_BLOCK) for _ in range(_HEAP_BYTES // _HEAP_BLOCK)]
    for block in filter(None, blocks):
        page = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(page, _HEAP_BLOCK + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def trim_heap() -> None:
    """Give the system the holes in glibc's heap, once."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _tune_glibc(mmap_from: int, trim_from: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, mmap_from)
        libc.mallopt(_M_TRIM_THRESHOLD, trim_from)
        trim_heap()


def format_bytes(count: float) -> str:
    unit, size = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20) if count >= 2**20 else ("KiB", 2**10)
    return f"{count / size:.1f} {unit}"
