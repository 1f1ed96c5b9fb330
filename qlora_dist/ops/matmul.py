"""Matrix products by the fastest kernel that keeps the type's precision."""

from collections.abc import Iterable

import torch
from torch import Tensor

# torch gives float32 to MKL, which leaves AVX-512 unused on AMD's cores. oneDNN is twice as fast there.
# Chosen by capability and not by timing, so that a resumed run rounds as the unbroken one does.
FLOAT32_BY_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# Adding a product this thin is bound by memory, and only MKL adds in place.
_THIN = 64


def matmul(left: Tensor, right: Tensor, plus: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """left @ right + plus, outside autograd. `plus` may be overwritten. Without one, `out` may take the result."""
    is_thin_sum = plus is not None and len(right) <= _THIN
    if FLOAT32_BY_ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel() and not is_thin_sum:
        linear = torch.ops.mkldnn._linear_pointwise
        # oneDNN has only a slow reference kernel for a matrix with gaps.
        weight = right.T if right.is_contiguous() else right.T.contiguous()
        if plus is not None:
            return linear.binary(left, plus, weight, None, "add")
        product = linear.default(left, weight, None, "none", [], "")
    elif plus is not None:
        return plus.addmm_(left, right)
    elif out is not None and not left.is_cpu:
        return torch.mm(left, right, out=out)
    else:
        product = left @ right
    return product if out is None else out.copy_(product)


def sum_of_products(large: Iterable[tuple[Tensor, Tensor]], thin: tuple[Tensor, Tensor] | None) -> Tensor:
    """Each is a pair of factors. There is at least one large product, and only one is held at a time."""
    total = None
    if thin and not thin[0].is_cpu:
        # On a card a large product hides the reading of the sum behind its arithmetic, and a thin one can't.
        total, thin = matmul(*thin), None
    for left, right in large:
        total = matmul(left, right, plus=total)
        del right
    assert total is not None
    return matmul(*thin, plus=total) if thin else total
