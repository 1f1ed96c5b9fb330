"""Packed sequences for the models whose attention bypasses transformers' interface, such as BLOOM, MPT and GPT-Neo.

Such a layer gets the examples as padded batches (`patch_unpackable_layers`). The model would make one mask for the
whole packed sequence, so it gets a placeholder, which each batch replaces by its own causal mask.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from qlora_dist.kernels.attention import Segments
from qlora_dist.models.attention import (
    find_eager_attention_layers,
    get_forward_context,
    set_attention_implementation,
)

_EAGER_ATTENTION = "qlora_dist_eager"
_PLACEHOLDER_SHAPE = (1, 1, 1, 1)


def patch_eager_attention(model: PreTrainedModel) -> None:
    """Make any such layers mask each padded batch that they get. Call it before `patch_unpackable_layers`."""
    if layers := find_eager_attention_layers(model):
        set_attention_implementation(model, _EAGER_ATTENTION)
    for layer in layers:
        layer.forward = functools.partial(_masked_forward, layer.forward)


def _make_mask(*args: Any, **kwargs: Any) -> Tensor | None:
    """Return the placeholder for a packed sequence and, while generating, transformers' own mask."""
    if not isinstance(get_forward_context().segments, Segments):
        return eager_mask(*args, **kwargs)
    if kwargs.get("local_size"):
        raise ValueError("its own attention needs a mask with a window")
    return torch.zeros(_PLACEHOLDER_SHAPE, dtype=kwargs["dtype"], device=kwargs["device"])


AttentionMaskInterface.register(_EAGER_ATTENTION, _make_mask)


def _masked_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
    rows, tokens = (args[0] if args else kwargs["hidden_states"]).shape[:2]
    if any(map(_is_placeholder, (*args, *kwargs.values()))):
        args = tuple(_causal_mask(it, rows, tokens) if _is_placeholder(it) else it for it in args)
        kwargs |= {name: _causal_mask(it, rows, tokens) for name, it in kwargs.items() if _is_placeholder(it)}
        if (alibi := kwargs.get("alibi")) is not None:
            # BLOOM's is [heads, 1, keys] for each row.
            kwargs["alibi"] = alibi[..., :tokens].repeat(rows, 1, 1)
    outputs = forward(*args, **kwargs)
    if isinstance(outputs, Tensor):
        return outputs
    # Nothing uses the attention weights, and with as many heads as tokens they would pass for hidden states.
    return type(outputs)(None if isinstance(it, Tensor) and it.ndim == 4 else it for it in outputs)


def _is_placeholder(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape == _PLACEHOLDER_SHAPE


def _causal_mask(placeholder: Tensor, rows: int, tokens: int) -> Tensor:
    """[rows, 1, queries, keys], to add to the scores; or, if the model made it boolean, true for what is hidden."""
    hidden = True if placeholder.dtype == torch.bool else torch.finfo(placeholder.dtype).min
    return placeholder.new_full((tokens, tokens), hidden).triu(1).expand(rows, 1, -1, -1)
