"""Attention over a packed row, offered to transformers under a name of its own."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from qlora_dist.ops import attention as ops
from qlora_dist.runtime.device import Device

logger = logging.getLogger(__name__)

# No mask function has the first name, so transformers builds no mask for it.
PACKED, ALIBI = "qlora_dist_packed", "qlora_dist_alibi"


class CurrentRow:
    """The micro-batch in flight. Not every model hands extra arguments down to its layers."""

    varlen: bool = False
    segments: ops.Segments | list[int]
    """While generating, only how many tokens each padded row has so far."""
    needed: Tensor
    """The positions whose output the loss uses."""


def use_packed_attention(model: Any, *, varlen: bool) -> CurrentRow:
    """From now on, the decoder's forward pass needs `segments=` and `needed=`."""
    config = model.config.get_text_config()
    config._attn_implementation = ALIBI if getattr(config, "alibi", False) else PACKED
    row = CurrentRow()
    row.varlen = varlen
    for module in model.modules():
        module.current_row = row
    model.base_model.register_forward_pre_hook(functools.partial(_note_row, row), with_kwargs=True)
    return row


def _note_row(row: CurrentRow, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    row.segments, row.needed = kwargs.pop("segments"), kwargs.pop("needed")
    return args, kwargs


@torch.compiler.disable
def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = scaling or query.shape[-1] ** -0.5
    options = ops.AttentionOptions(scale, sliding_window, softcap, dropout, key_bias=attention_mask)
    if isinstance(module.current_row.segments, list):
        return ops.attend_to_past(query, key, value, module.current_row.segments, options), None
    is_varlen = module.current_row.varlen and ops.fits_varlen_kernel(query, value, options)
    attend = ops.attend_varlen if is_varlen else ops.attend_per_example
    return attend(query, key, value, module.current_row.segments, options), None


def _open_mask(*_: Any, dtype: torch.dtype, device: torch.device, **__: Any) -> Tensor:
    """Falcon adds ALiBi to the mask. Given one that hides nothing, it passes on a bias for each key alone."""
    return torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)


AttentionMaskInterface.register(ALIBI, _open_mask)
AttentionInterface.register(ALIBI, packed_attention)
AttentionInterface.register(PACKED, packed_attention)


def varlen_kernel_works(device: Device, dtype: torch.dtype) -> bool:
    """Try the kernel on this very device, with a window, a shared prefix and grouped heads."""
    if not device.has_varlen_attention or dtype == torch.float32:
        return False
    row = ops.Segments([5, 19, 11], prefix=9, device=device.torch)
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(1, heads, 44, 64, generator=generator).to(device.torch, dtype) for heads in (4, 2, 2)
    ]
    try:
        for window in (None, 7):
            results = []
            for attend in (ops.attend_varlen, ops.attend_per_example):
                query, key, value = (tensor.clone().requires_grad_() for tensor in inputs)
                output = attend(query, key, value, row, ops.AttentionOptions(0.125, window))
                results.append([output, *torch.autograd.grad(output.square().sum(), (query, key, value))])
            for got, expected in zip(*results, strict=True):
                torch.testing.assert_close(got, expected, rtol=0, atol=0.03 * expected.abs().max().item())
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        logger.warning(
            f"The variable-length kernel fails here, so attention runs example by example: {error}"
        )
        return False
    return True
