"""Counts what decoding takes of a model: a token's keys and values, a dense copy, and a pass's temporaries."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from qlora_dist.kernels.registry import Kernel
from qlora_dist.models.attention import find_recurrent_layers
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.replica import can_replicate
from qlora_dist.models.skeleton import attention_head_shapes, find_decoder_blocks

# A recurrent layer's state for one sequence, for each unit of the model's width: twice that, of 128 float32 each.
_RECURRENT_STATE_BYTES = 1024


@dataclass(frozen=True)
class DecodingSizes:
    """What a plan for decoding must know of a model, in bytes."""

    config: PreTrainedConfig
    is_paged: bool
    """Whether the KV cache is paged, as far as the kernels tell. A run also tries it."""
    can_replicate: bool
    token_bytes: int
    """A token's keys and values, in all blocks."""
    state_bytes: int
    """A sequence's recurrent state."""
    expanded_bytes: int
    """A token's keys and values in one block, repeated for each query head."""
    dense_bytes: int
    """All weights in the compute dtype. A tied LM head counts once."""


def measure_decoding(meta_model: MetaModel) -> DecodingSizes:
    bare, item = meta_model.bare, meta_model.storage.compute.itemsize
    text, shapes = bare.config.get_text_config(), attention_head_shapes(bare.config)
    widths = [2 * shape.key_heads * shape.size for shape in shapes]
    if latent := getattr(text, "qk_nope_head_dim", None):
        widths.append(text.num_attention_heads * (latent + text.qk_rope_head_dim + text.v_head_dim))
    recurrent = find_recurrent_layers(bare)
    return DecodingSizes(
        config=bare.config,
        is_paged=not meta_model.tower and meta_model.kernels >= {Kernel.PREFIX_TREE, Kernel.HEAD},
        can_replicate=can_replicate(meta_model),
        token_bytes=max(widths, default=1) * len(find_decoder_blocks(bare)) * item,
        state_bytes=len(recurrent) * text.hidden_size * _RECURRENT_STATE_BYTES if recurrent else 0,
        expanded_bytes=max([*widths, *(2 * shape.heads * shape.size for shape in shapes)], default=0) * item,
        dense_bytes=sum(it.numel() for it in bare.parameters()) * item,
    )
