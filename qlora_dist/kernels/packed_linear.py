"""A linear layer for decoding, whose weight is laid out once for products with few rows."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.kernels.layers import FLOAT32_BY_ONEDNN

_CPU_PACKS = {
    torch.float32: torch.backends.mkldnn.is_available,
    torch.bfloat16: lambda: (
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ),
}
_TYPICAL_ROWS = 32


def prepare_product(weight: Tensor, *, is_single_row: bool) -> Callable[[Tensor], Tensor]:
    """Returns the function inputs @ weight.T, for inputs [..., in] of the weight's dtype.

    On a CPU each product would otherwise copy the weight into the kernel's layout, which for few rows takes longer
    than the product. One row of float32 is bound by memory alone, where MKL's own kernel does best.
    """
    if not (weight.is_cpu and _CPU_PACKS.get(weight.dtype, bool)()):
        return functools.partial(F.linear, weight=weight)
    if is_single_row and weight.dtype == torch.float32 and not FLOAT32_BY_ONEDNN:
        return functools.partial(torch.matmul, other=weight.T.contiguous())
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: linear(inputs, packed, None, "none", [], "")
