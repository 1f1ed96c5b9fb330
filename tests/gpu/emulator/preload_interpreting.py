"""What the fork server imports whose emulated GPUs run Triton's kernels in its interpreter."""

import os

from tests.gpu import emulator

os.environ["TRITON_INTERPRET"] = "1"
emulator.install(with_triton=True)

import tests.preload  # noqa: E402, F401

emulator.triton_driver.interpret()
