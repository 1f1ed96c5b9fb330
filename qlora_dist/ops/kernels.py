"""The parts of the fast step that can be switched off one by one, and the choice of an attention kernel."""

from enum import StrEnum

import torch
from torch import Tensor

from qlora_dist.ops.attention import AttentionOptions, attend_per_segment
from qlora_dist.ops.cpu.blockwise_attention import attend_blockwise, fits_blockwise
from qlora_dist.ops.gpu.varlen_attention import attend_varlen, fits_varlen
from qlora_dist.ops.segments import Segments


class Kernel(StrEnum):
    """Each by the name that the log gives it."""

    PACKING = "packed rows"
    HEAD = "the chunked loss"
    LORA = "fused LoRA"
    EXPERTS = "experts a few at a time"
    NORM = "the fused norm"
    MLP = "the fused MLP"
    VARLEN_ATTENTION = "variable-length attention"
    BLOCKWISE_ATTENTION = "blockwise attention"
    RECURRENT = "the recurrent layers' kernels for packed rows"
    PREFIX_TREE = "the prefix tree"
    PROJECTIONS = "the fused attention projections and rotary step"


Kernels = frozenset[Kernel]
"""The plain path has none."""

NEED_PACKING = frozenset(
    {
        Kernel.VARLEN_ATTENTION,
        Kernel.BLOCKWISE_ATTENTION,
        Kernel.RECURRENT,
        Kernel.PREFIX_TREE,
        Kernel.PROJECTIONS,
    }
)
COST_WITHOUT = {
    Kernel.PACKING: "Examples are padded to a common length, and share no prefix",
    Kernel.HEAD: "The logits of a whole micro-batch are held in memory",
    Kernel.LORA: "peft's own layers run, which are slower",
    Kernel.EXPERTS: "All of a block's experts are held dense at once",
    Kernel.NORM: "Norms keep their input in float32",
    Kernel.MLP: "Each MLP keeps twice as much for the backward pass",
    Kernel.VARLEN_ATTENTION: "Attention takes a call for each example",
    Kernel.BLOCKWISE_ATTENTION: "Attention takes up to twice as long",
    Kernel.RECURRENT: "Those layers take a call for each group of examples of like length",
    Kernel.PREFIX_TREE: "A shared prefix is computed for each example",
    Kernel.PROJECTIONS: "Attention's inputs take a few more passes over memory",
}


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions, kernels: Kernels
) -> Tensor:
    """By the fastest of `kernels` that fits: [1, heads, tokens, dim] each -> [1, tokens, heads, dim]."""
    dtype = value.dtype
    work_dtype = torch.float32 if query.is_cpu and dtype == torch.float16 else dtype
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(work_dtype) for tensor in (query, key, value))
    kernel = attend_per_segment
    if Kernel.BLOCKWISE_ATTENTION in kernels and fits_blockwise(query, segments, options):
        kernel = attend_blockwise
    elif Kernel.VARLEN_ATTENTION in kernels and fits_varlen(query, value, options):
        kernel = attend_varlen
    with torch.autocast(query.device.type, enabled=False):
        return kernel(query, key, value, segments, options)[None].to(dtype)
