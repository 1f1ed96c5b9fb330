"""What is applied to a finished model: the fast step, and recomputation."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from qlora_dist.model.fast import fused_layers
from qlora_dist.model.fast.attention import ROW_IN_PASS, passing, use_packed_attention
from qlora_dist.model.fast.embeddings import fuse_head, widen_embedding
from qlora_dist.model.fast.fused_norms import fuse_norms
from qlora_dist.model.fast.unpacked import keep_examples_apart
from qlora_dist.model.skeleton import find_blocks
from qlora_dist.ops.kernels import Kernel


def use_fast_step(model: PreTrainedModel, arithmetic: fused_layers.Arithmetic) -> None:
    """Put each of the kernels in the place of the plain code."""
    kernels = arithmetic.kernels
    if Kernel.PACKING in kernels:
        use_packed_attention(model)
        keep_examples_apart(model)
    if Kernel.HEAD in kernels:
        fuse_head(model)
        widen_embedding(model, arithmetic.dtype)
    fuse_norms(model, kernels)
    if Kernel.LORA in kernels:
        fused_layers.fuse_adapters(model, arithmetic)
    elif kernels:
        fused_layers.share_adapter_inputs(model)
    if Kernel.PROJECTIONS in kernels:
        fused_layers.fuse_attention(find_blocks(model), arithmetic)
    if Kernel.MLP in kernels:
        fused_layers.fuse_mlps(find_blocks(model), arithmetic)


def recompute_blocks(blocks: Sequence[nn.Module]) -> None:
    """Keep only the input of each of `blocks`, and run it again in the backward pass."""
    for block in blocks:
        block.forward = functools.partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., object], hidden: Tensor, *args: object, **kwargs: object) -> object:
    if not torch.is_grad_enabled():
        return forward(hidden, *args, **kwargs)
    row = ROW_IN_PASS.get()

    def on_this_row(*inputs: object) -> object:
        with passing(row):
            return forward(*inputs, **kwargs)

    return checkpoint(on_this_row, hidden, *args, use_reentrant=False)
