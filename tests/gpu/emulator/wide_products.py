"""Products in 16 bits by way of float32, in which a GPU sums them too.

A CPU without those types takes a hundred times as long for its own, which matters only for a real model.
"""

import functools
import warnings

import torch
from torch.utils._pytree import tree_map_only

_aten = torch.library.Library("aten", "IMPL")


def _multiply(operation, *arguments, out=None, **options):
    wide = tree_map_only(torch.Tensor, lambda it: torch.ops.emulator.host_view(it).float(), arguments)
    first = arguments[0]
    if len({(it.device, it.dtype) for it in arguments if isinstance(it, torch.Tensor)}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device and of one type (in {operation})")
    with torch.autocast("cpu", enabled=False):
        product = operation(*wide, **options).to(first.dtype).to(first.device, non_blocking=True)
    return product if out is None else out.resize_(product.shape).copy_(product)


def install():
    kernels = {
        "addmm_": lambda plus, *rest, **options: _multiply(torch.addmm, plus, *rest, out=plus, **options)
    }
    for name in ("mm", "addmm", "bmm"):
        kernels[name] = kernels[f"{name}.out"] = functools.partial(_multiply, getattr(torch, name))
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            _aten.impl(name, kernel, "CUDA", allow_override=True)
