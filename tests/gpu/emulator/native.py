"""Builds card.cpp on demand and loads it. This imports no torch, since the library must be loaded first."""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_SOURCE = Path(__file__).with_name("card.cpp")
_TORCH = Path(importlib.util.find_spec("torch").origin).parent


class EmulatorUnavailable(RuntimeError):
    """This machine lacks something that the emulator needs."""


class EmulatorBroken(RuntimeError):
    """The emulator doesn't fit this release of torch."""


def build():
    """Return the library's path in the user's cache, compiling it once for each source and release of torch."""
    version = importlib.metadata.version("torch")
    compiler = os.environ.get("CXX", "g++")
    if sys.platform != "linux" or shutil.which(compiler) is None:
        raise EmulatorUnavailable(f"the emulated GPU needs Linux and {compiler}")
    if any((_TORCH / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        raise EmulatorUnavailable(f"the emulated GPU needs the CPU build of torch, and {version} is another")
    digest = hashlib.sha256(_SOURCE.read_bytes() + bytes(_TORCH.resolve())).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qlora-dist-tests"
    cache.mkdir(parents=True, exist_ok=True)
    library = cache / f"card-{version}-{digest}.so"
    with FileLock(f"{library}.lock"):
        if not library.exists():
            partial = library.with_suffix(".partial")
            options = ["-std=c++20", "-shared", "-fPIC", f"-I{_TORCH}/include", "-o", partial]
            linking = [f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
            done = subprocess.run([compiler, _SOURCE, *options, *linking], capture_output=True, text=True)
            if done.returncode:
                raise EmulatorBroken(f"{_SOURCE} doesn't compile against torch {version}:\n{done.stderr}")
            partial.rename(library)
    return library


@functools.cache
def library():
    """Load the library into this process."""
    if "torch" in sys.modules:
        raise RuntimeError("torch looks for CUDA as it is imported, so the emulator must be installed before")
    loaded = ctypes.CDLL(build())
    loaded.set_cards.argtypes = [ctypes.c_int, ctypes.c_int64]
    loaded.swap_memory.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    loaded.memory_allocated.restype = ctypes.c_int64
    loaded.max_memory_allocated.restype = ctypes.c_int64
    loaded.pinned_bytes.restype = ctypes.c_int64
    return loaded
