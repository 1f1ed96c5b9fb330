"""Weights for a small model on which a fault in any layer would show."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qlora_dist.model.quantization.quantize import find_fused_experts

_LARGEST_ELEMENTS = 100_000_000


@torch.no_grad()
def random_weights(skeleton: PreTrainedModel) -> dict[str, Tensor]:
    """The same each time, and exact in bfloat16, so that every compute type holds the same model."""
    if (size := skeleton.num_parameters()) > _LARGEST_ELEMENTS:
        raise ValueError(f"its config doesn't shrink below {size:,} weights")
    generator = torch.Generator().manual_seed(0)
    experts = find_fused_experts(skeleton)
    drawn = {}
    for name, tensor in skeleton.named_parameters():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("A_log"):
            values = 0.1 * noise - 3  # A recurrent state then lasts, and a leak of it shows.
        elif tensor.ndim < 2 or name.endswith("bias"):
            values = 0.1 * noise + (not name.endswith("bias"))
        else:
            values = noise * tensor.shape[-1] ** -0.5
        if name in experts:
            # Nearly alike, for the routers that choose among them whatever the config says.
            values[1:] = values[0] + 0.1 * values[1:]
        drawn[tensor] = values.bfloat16().to(torch.float32 if tensor.is_floating_point() else tensor.dtype)
    return {name: drawn.get(tensor, tensor) for name, tensor in skeleton.state_dict(keep_vars=True).items()}
