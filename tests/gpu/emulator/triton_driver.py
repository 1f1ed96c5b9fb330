"""Triton on the emulated card. By default the card has none, since interpreting every kernel would be too slow."""

import sys
import types


def hide():
    """As if it weren't installed."""
    assert "triton" not in sys.modules
    sys.modules["triton"] = sys.modules["liger_kernel"] = None


def attach():
    """Give Triton a driver that knows the card. A launch must still be interpreted, or only counted."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from tests.gpu.emulator.cuda_module import plugged_in

    def target():
        major, minor = plugged_in.card.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    driver.set_active(types.SimpleNamespace(get_current_target=target, get_benchmarker=lambda: None))
