"""An emulated NVIDIA GPU for the CPU build of torch. docs/hardware.md says what it can and can't show.

    from tests.gpu import emulator

    emulator.install()  # before torch is imported
    emulator.plug_in(emulator.H100, count=2)

After that `"cuda"` is a device, whose tensors live in host memory and are computed by the CPU's kernels.
FakeTensorMode works on top of it. `servers.py` forks ranks that have it installed.
"""

import sys
from dataclasses import dataclass

from tests.gpu.emulator import native, triton_driver


@dataclass(frozen=True)
class GPU:
    name: str
    capability: tuple[int, int]
    memory: int


H100 = GPU("emulated H100", (9, 0), 80 << 30)
T4 = GPU("emulated T4", (7, 5), 15 << 30)


def install(*, with_triton=False):
    """Teach torch the device, with no GPU plugged in yet. The process can still be forked."""
    if "tests.gpu.emulator.kernels" in sys.modules:
        return
    native.library()
    if with_triton:
        triton_driver.attach()
    else:
        triton_driver.hide()
    # bitsandbytes must find no GPU as it is imported, or it would ask for its CUDA library.
    import bitsandbytes  # noqa: F401

    from tests.gpu.emulator import collectives, cuda_module, graphs, kernels, quantization

    cuda_module.install()
    graphs.install()
    kernels.install()
    quantization.install()
    collectives.install()


def plug_in(gpu, count=1):
    """Give this process `count` GPUs of a kind. Each process has the whole memory of its GPU."""
    install()
    from tests.gpu.emulator import cuda_module, libraries

    cuda_module.plug_in(gpu, count)
    libraries.look_again()
