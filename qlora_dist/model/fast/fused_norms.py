"""The fast step's norms, and the blocks whose residual sum is fused with the norm after it."""

import functools

from torch import Tensor, nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

from qlora_dist.model.fast import kin
from qlora_dist.ops.kernels import Kernel, Kernels, add_and_norm, offset_norm
from qlora_dist.ops.norm import rms_norm


def fuse_norms(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        name = type(module).__name__
        if Kernel.NORM in kernels and name in kin.NORMS:
            module.forward = functools.partial(_norm_forward, module)
        elif Kernel.LIGER_NORM in kernels and name in kin.OFFSET_NORMS:
            module.forward = functools.partial(_offset_norm_forward, module, kernels)
        elif Kernel.LIGER_NORM in kernels and name in kin.BLOCKS and _has_own_norm(module):
            module.forward = functools.partial(_block_forward, module, kernels)


def _has_own_norm(block: LlamaDecoderLayer) -> bool:
    """Else peft has wrapped it, to train a copy."""
    return type(block.post_attention_layernorm).__name__ in kin.NORMS


def _norm_forward(norm: LlamaRMSNorm, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _offset_norm_forward(norm: GemmaRMSNorm, kernels: Kernels, hidden: Tensor) -> Tensor:
    return offset_norm(hidden, norm.weight, norm.eps, kernels)


def _block_forward(
    block: LlamaDecoderLayer, kernels: Kernels, hidden_states: Tensor, **others: object
) -> Tensor:
    mixed, _weights = block.self_attn(hidden_states=block.input_layernorm(hidden_states), **others)
    norm = block.post_attention_layernorm
    normed, residual = add_and_norm(mixed, hidden_states, norm.weight, norm.variance_epsilon, kernels)
    return residual + block.mlp(normed)
