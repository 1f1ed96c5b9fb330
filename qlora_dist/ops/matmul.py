"""Matrix products by the fastest kernel that keeps the type's precision."""

import torch
from torch import Tensor

# torch gives float32 to MKL, which leaves AVX-512 unused on AMD's cores. oneDNN is twice as fast there.
# Chosen by capability and not by timing, so that a resumed run rounds as the unbroken one does.
FLOAT32_BY_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# Adding a product this thin is bound by memory, and only MKL adds in place.
_THIN = 64


def matmul(left: Tensor, right: Tensor, plus: Tensor | None = None) -> Tensor:
    """left @ right + plus, outside autograd. `plus` may be overwritten."""
    is_thin_sum = plus is not None and len(right) <= _THIN
    if FLOAT32_BY_ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel() and not is_thin_sum:
        linear = torch.ops.mkldnn._linear_pointwise
        # oneDNN has only a slow reference kernel for a matrix with gaps.
        weight = right.T if right.is_contiguous() else right.T.contiguous()
        if plus is None:
            return linear.default(left, weight, None, "none", [], "")
        return linear.binary(left, plus, weight, None, "add")
    return left @ right if plus is None else plus.addmm_(left, right)
