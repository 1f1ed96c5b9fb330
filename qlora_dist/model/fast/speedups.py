"""The fast step, applied to a model that has its adapters."""

from transformers import PreTrainedModel

from qlora_dist.model.fast import fused_layers
from qlora_dist.model.fast.attention import use_packed_attention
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
