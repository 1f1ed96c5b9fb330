"""Attention over packed sequences for transformers' models, and the layers that must get examples one by one.

A recurrent or convolutional layer would carry its state from one example into the next. Some attention layers choose
their keys among all pairs of the sequence, scale by the place in it, or bypass transformers' attention interface.
"""

import contextlib
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from qlora_dist.kernels.attention import (
    AttentionOptions,
    BidirectionalSpan,
    PaddedGroups,
    Segments,
    append_attention_sinks,
    attend_bidirectional,
    attend_left_padded,
    attend_with_mask,
)
from qlora_dist.kernels.kv_cache import PagedBatch
from qlora_dist.kernels.registry import Kernel, Kernels, attend
from qlora_dist.models.skeleton import find_decoder, find_decoder_blocks

# No mask function has the first name, so transformers builds no mask for it.
_PACKED_ATTENTION = "qlora_dist_packed"
_ALIBI_ATTENTION = "qlora_dist_alibi"

# Nearly all recurrent layers begin with a convolution. These don't.
_WITHOUT_CONVOLUTION = re.compile(
    r"(Lightning|Linear)Attention$|^Rwkv(SelfAttention|FeedForward)$|^xLSTMLayer$"
)


class SequenceParallelAttention(Protocol):
    """Attention across ranks that each hold a part of the packed sequence (Ulysses)."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tokens: int,
        kernel: Callable[[Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor: ...


@dataclass(frozen=True)
class ForwardContext:
    """What the layers must know of the micro-batch in a forward pass."""

    segments: Segments | list[int]
    """While generating, only how many tokens each padded sequence has so far; with a paged KV cache, nothing."""
    needed: Tensor
    """The positions whose output is used."""
    kernels: Kernels
    paged: PagedBatch | None = None
    sp_group: SequenceParallelAttention | None = None
    """With a group, `segments` are the whole sequence's, and `needed` counts within this rank's part."""
    two_way: Sequence[BidirectionalSpan] = ()
    bidirectional_needs_window: bool = False
    """Whether only the layers with a window attend both ways."""
    positions: Tensor | None = None
    """[rows, tokens]: each token's position in its example, for a model that takes no `position_ids`."""


# Not every model hands extra arguments down to its layers.
FORWARD_CONTEXT: ContextVar[ForwardContext | None] = ContextVar("forward_context", default=None)


@contextlib.contextmanager
def set_forward_context(context: ForwardContext | None) -> Iterator[None]:
    """Make `context` the layers' view of the micro-batch, while the decoder or some of its blocks run."""
    token = FORWARD_CONTEXT.set(context)
    try:
        yield
    finally:
        FORWARD_CONTEXT.reset(token)


def get_forward_context() -> ForwardContext:
    context = FORWARD_CONTEXT.get()
    assert context is not None, "A model on the fast path runs only inside `set_forward_context`."
    return context


def use_packed_attention(model: PreTrainedModel) -> None:
    """Make the model's attention layers call `packed_attention`."""
    has_alibi = getattr(model.config.get_text_config(), "alibi", False)
    set_attention_implementation(model, _ALIBI_ATTENTION if has_alibi else _PACKED_ATTENTION)


def set_attention_implementation(model: PreTrainedModel, name: str) -> None:
    # A wrapper may have given its decoder a copy of the config.
    for config in (model.config.get_text_config(), find_decoder(model).config):
        config._attn_implementation = name


@torch.compiler.disable
def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Attend over the current packed sequence or KV cache, behind transformers' attention interface.

    [batch, heads, tokens, dim] each -> [batch, tokens, heads, dim].
    """
    scale = scaling or query.shape[-1] ** -0.5
    config = getattr(module, "config", None)
    alibi = attention_mask if getattr(config, "alibi", False) else None
    # Llama 4 has chunks in the layers that rotate.
    chunk = getattr(config, "attention_chunk_size", None) if getattr(module, "use_rope", False) else None
    options = AttentionOptions(scale, sliding_window, softcap, dropout, alibi, s_aux is not None, chunk)
    context = get_forward_context()
    if context.paged:
        if attention_mask is not alibi and attention_mask is not None:
            raise ValueError("its attention makes a mask of its own")
        return context.paged.attend(query, key, value, options, s_aux), None
    if s_aux is not None:
        query = append_attention_sinks(query, s_aux, scale)
    if attention_mask is not alibi and attention_mask is not None:
        if isinstance(context.segments, Segments) and len(context.segments.lengths) > 1:
            raise ValueError("its attention makes a mask of its own, which knows nothing of examples")
        return attend_with_mask(query, key, value, attention_mask, options), None
    kernel = functools.partial(_attend_local, context, options)
    if context.sp_group and isinstance(context.segments, Segments):
        return context.sp_group.attend(query, key, value, sum(context.segments.lengths), kernel), None
    return kernel(query, key, value), None


def _attend_local(
    context: ForwardContext, options: AttentionOptions, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    if isinstance(context.segments, list):
        causal = attend_left_padded(query, key, value, context.segments, options)
    else:
        causal = attend(query, key, value, context.segments, options, context.kernels)
    if context.two_way and (options.window or not context.bidirectional_needs_window):
        return attend_bidirectional(causal, query, key, value, context.two_way, options)
    return causal


def _all_visible_mask(*_: object, dtype: torch.dtype, device: torch.device, **__: object) -> Tensor:
    """Return a mask that hides nothing. Falcon adds ALiBi to it, and so passes on a bias for each key alone."""
    return torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)


AttentionMaskInterface.register(_ALIBI_ATTENTION, _all_visible_mask)
AttentionInterface.register(_ALIBI_ATTENTION, packed_attention)
AttentionInterface.register(_PACKED_ATTENTION, packed_attention)


def find_recurrent_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Find the layers that mix positions other than by attention. The start-up check shows if one is missed."""
    return [layer for block in find_decoder_blocks(model) for layer in recurrent_layers_in(block)]


def find_unpackable_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Find the layers that can't take a packed sequence: recurrent ones, and a few kinds of attention."""
    recurrent = find_recurrent_layers(model)
    inside = {module for layer in recurrent for module in layer.modules()}
    others = (
        module for block in find_decoder_blocks(model) for module in block.modules() if module not in inside
    )
    special = [it for it in others if hasattr(it, "indexer") or getattr(it, "attn_temperature_tuning", False)]
    return list(dict.fromkeys(recurrent + special + find_eager_attention_layers(model)))


def find_eager_attention_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Find the innermost attention layers whose code doesn't use transformers' attention interface."""

    def is_attention(module: nn.Module) -> bool:
        name = type(module).__name__
        return name.endswith("Attention") and not _WITHOUT_CONVOLUTION.search(name)

    def uses_interface(layer: nn.Module) -> bool:
        files = (sys.modules.get(it.__module__) for it in type(layer).__mro__)
        return any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files)

    return [
        layer
        for block in find_decoder_blocks(model)
        for layer in filter(is_attention, block.modules())
        if not uses_interface(layer) and sum(map(is_attention, layer.modules())) == 1
    ]


def recurrent_layers_in(module: nn.Module) -> list[nn.Module]:
    """Find the outermost recurrent or convolutional layers under `module`."""
    found = []
    for child in module.children():
        has_convolution = any(isinstance(it, nn.Conv1d) for it in child.children())
        is_layer = has_convolution or _WITHOUT_CONVOLUTION.search(type(child).__name__)
        found += [child] if is_layer else recurrent_layers_in(child)
    return found


def has_recurrent_kernels() -> bool:
    """Whether recurrent layers' GPU kernels are installed. transformers refuses packed sequences without them."""
    return importlib.util.find_spec("causal_conv1d") is not None


def patch_unpackable_layers(model: PreTrainedModel) -> None:
    """Make the layers that can't take a packed sequence run on its examples, as padded batches."""
    recurrent = find_recurrent_layers(model)
    for layer in find_unpackable_layers(model):
        layer.forward = functools.partial(_unpacked_forward, layer.forward, layer in recurrent)


def disable_mamba_fused_path(model: PreTrainedModel) -> None:
    """Keep Mamba off its fused training kernel, which takes `out_proj`'s raw weight: packed, with no adapter."""

    def leave_training_mode(layer: nn.Module, _inputs: object) -> None:
        layer.training = False  # Its children stay as they are.

    for layer in find_recurrent_layers(model):
        if hasattr(layer, "A_log") and hasattr(layer, "D"):
            layer.register_forward_pre_hook(leave_training_mode)


@torch.compiler.disable
def _unpacked_forward(
    forward: Callable[..., object], is_recurrent: bool, *args: object, **kwargs: object
) -> object:
    context = get_forward_context()
    segments = context.segments
    if isinstance(segments, list) or len(segments.lengths) == 1:
        return forward(*args, **kwargs)
    if is_recurrent and Kernel.RECURRENT in context.kernels and context.needed.is_cuda:
        return forward(*args, **kwargs | _sequence_boundary_kwargs(forward, segments))

    tokens = sum(segments.lengths)
    outputs: list[Any] = []
    for positions in segments.padded_groups.batches:
        own_args = [_unpack_argument(value, positions, tokens) for value in args]
        own_kwargs = {name: _unpack_argument(value, positions, tokens) for name, value in kwargs.items()}
        # Padding comes last, so attention inside such a layer can treat it as tokens.
        lengths = [positions.shape[1]] * len(positions)
        with set_forward_context(ForwardContext(lengths, context.needed, context.kernels)):
            outputs.append(forward(*own_args, **own_kwargs))
    if isinstance(outputs[0], Tensor):
        return _repack_outputs(outputs, segments.padded_groups)
    joined = [_repack_outputs(parts, segments.padded_groups) for parts in zip(*outputs, strict=True)]
    return joined if isinstance(outputs[0], list) else tuple(joined)


def _repack_outputs(parts: Sequence[Any], groups: PaddedGroups) -> object:
    """Join each group's [examples, longest, ...] into [1, tokens, ...]. Of the rest, only a weight is kept."""
    if isinstance(parts[0], nn.Parameter):
        return parts[0]
    if not isinstance(parts[0], Tensor) or parts[0].shape[:2] != groups.batches[0].shape:
        return None
    return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, groups.unpad_index)[None]


def _unpack_argument(value: object, positions: Tensor, tokens: int) -> object:
    """Turn [1, tokens, ...] into [examples, longest, ...], also in a tuple. Anything else stays as it is."""
    if isinstance(value, tuple):
        return tuple(_unpack_argument(part, positions, tokens) for part in value)
    if isinstance(value, Tensor) and not value.is_floating_point() and value.shape[-1:] == (tokens + 1,):
        # An indexer's mask, which counts the tokens so far.
        counts = torch.arange(positions.shape[1] + 1, dtype=value.dtype, device=value.device)
        return counts.repeat(len(positions), 1)
    if not isinstance(value, Tensor) or value.shape[:2] != (1, tokens):
        return value
    return value.squeeze(0).index_select(0, positions.flatten()).unflatten(0, positions.shape)


def _sequence_boundary_kwargs(forward: Callable[..., object], segments: Segments) -> dict[str, Tensor]:
    """Return the examples' boundaries for the convolution, Mamba's scan and the delta rule, if `forward` takes them."""
    both = {"seq_idx": segments.segment_ids, "cu_seq_lens_q": segments.merged_runs[0].bounds[0]}
    parameters = inspect.signature(forward).parameters
    takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
    return {name: tensor for name, tensor in both.items() if takes_any or name in parameters}
