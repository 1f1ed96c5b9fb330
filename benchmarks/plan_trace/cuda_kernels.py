"""What CUDA's kernels allocate, where the CPU build of torch would take other ones. It was read, not measured."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The only fused kernel on a T4, and on any GPU if there is a mask."""
    key = key.repeat_interleave(len(query[0]) // len(key[0]), dim=1) if enable_gqa else key
    value = value.repeat_interleave(len(query[0]) // len(value[0]), dim=1) if enable_gqa else value
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        keys = key.shape[2]
        if padding := -keys % 8:
            attn_mask = torch.nn.functional.pad(attn_mask, (0, padding))[..., :keys]
        attn_mask = attn_mask.expand(*query.shape[:3], keys)
    kernel = aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _rms_norm(inputs: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(inputs.shape), inputs.new_empty(*inputs.shape[:-1], 1, dtype=torch.float32)


def _rms_norm_backward(
    _grad: Tensor, inputs: Tensor, _shape: object, _factors: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | None]:
    return inputs.new_empty(inputs.shape), torch.empty_like(weight) if wanted[1] else None


SHAPES: dict[OpOverload, Callable] = {
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten._pin_memory.default: lambda tensor, *_: tensor,
}
"""Each operation's results on the meta device, where torch has no rule or another one."""


def scratch_bytes(operation: OpOverload, args: Sequence[Tensor]) -> int:
    """What a kernel holds beside its results while it runs."""
    if operation.name() == "torch_attn::_varlen_attn_backward":
        query, key = args[1:3]
        # The queries' gradient is summed in float32. Grouped keys and values first get one for each query head.
        repeats = query.shape[1] // key.shape[1]
        return 4 * query.numel() + 2 * key.nbytes * repeats * (repeats > 1)
    if operation is aten._scaled_dot_product_efficient_attention_backward.default:
        return 4 * sum(tensor.numel() for tensor in args[1:4])
    return 0


def install(attention: Callable[..., Tensor] = memory_efficient_attention) -> None:
    """Make the GPU choose the kernels that CUDA would. From then on it serves only fake tensors."""
    _library.impl("_fused_rms_norm", _rms_norm, "CUDA", allow_override=True)
    _library.impl("scaled_dot_product_attention", attention, "AutogradCUDA")
