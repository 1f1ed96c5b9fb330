"""Attention over a packed row, offered to transformers under a name of its own."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from qlora_dist.ops import attention as ops
from qlora_dist.runtime.device import Device

logger = logging.getLogger(__name__)

# No mask function has these names, so transformers builds no mask.
PER_EXAMPLE, VARLEN = "qlora_dist_per_example", "qlora_dist_varlen"


def use_packed_attention(model: Any, *, varlen: bool) -> None:
    """From now on, the model's forward pass needs `segments=`."""
    model.config.get_text_config()._attn_implementation = VARLEN if varlen else PER_EXAMPLE


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    varlen: bool,
    segments: ops.Segments,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    options = ops.AttentionOptions(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout)
    attend = (
        ops.attend_varlen
        if varlen and ops.fits_varlen_kernel(query, value, options)
        else ops.attend_per_example
    )
    return attend(query, key, value, segments, options), None


AttentionInterface.register(PER_EXAMPLE, functools.partial(_packed_attention, varlen=False))
AttentionInterface.register(VARLEN, functools.partial(_packed_attention, varlen=True))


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
