"""Triton on the emulated GPU. By default the GPU has none, since interpreting every kernel would be too slow."""

import functools
import sys
import types

launched = set()
"""The names of the kernels that this process has interpreted."""


def hide():
    """As if it weren't installed."""
    assert "triton" not in sys.modules
    sys.modules["triton"] = sys.modules["liger_kernel"] = None


def attach():
    """Give Triton a driver that knows the GPU. A launch must still be interpreted, or only counted."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from tests.gpu.emulator.cuda_module import plugged_in

    def target():
        major, minor = plugged_in.gpu.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    driver.set_active(types.SimpleNamespace(get_current_target=target, get_benchmarker=lambda: None))


def interpret():
    """Run each launch in Triton's interpreter, which is right in float32 and float16 and wrong in bfloat16.

    TRITON_INTERPRET=1 must have been set before Triton was imported.
    """
    import torch
    import triton
    import triton.language as tl
    from liger_kernel.ops import cross_entropy, fused_add_rms_norm, geglu, rms_norm
    from torch.nn.attention.flex_attention import flex_attention
    from triton.runtime.interpreter import InterpretedFunction

    from qlora_dist.kernels import fast_attention as our_flex
    from tests.gpu.emulator import graphs

    class Scalar(float):
        """On a GPU a number is a tensor of Triton's, and the interpreter leaves it Python's."""

        def to(self, _dtype):
            return float(self)

    def on_host(argument):
        if isinstance(argument, float):
            return Scalar(argument)
        if not isinstance(argument, torch.Tensor):
            return argument
        if not argument.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        return torch.ops.emulator.host_view(argument.detach())

    def run(kernel, *args, **named):
        launched.add(kernel.__name__)
        return graphs.launch(functools.partial(interpret_now, kernel), args, named)

    def interpret_now(kernel, *args, **named):
        return run_on_host(kernel, *map(on_host, args), **{name: on_host(it) for name, it in named.items()})

    triton.knobs.runtime.interpret = True  # A rank gets another environment.
    run_on_host, InterpretedFunction.run = InterpretedFunction.run, run
    # The interpreter has none of the maker's own mathematical functions.
    cross_entropy.tanh = geglu.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    rms_norm.rsqrt = fused_add_rms_norm.rsqrt = lambda x: 1 / tl.sqrt(x)
    # torch compiles flex attention only for a real GPU. Uncompiled, it applies the same rules to all scores.
    our_flex.compiled_flex_attention = lambda: flex_attention
