"""Layers that can't take a packed row as it is, and so get its examples apart.

A recurrent or convolutional layer would carry its state from one example into the next. Some attention layers choose
their keys among all pairs of the row, or scale by the place in it.
"""

import functools
import importlib.util
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.model.fast.attention import Row, current_row, passing
from qlora_dist.model.skeleton import find_blocks
from qlora_dist.ops.kernels import Kernel
from qlora_dist.ops.segments import PaddedGroups, Segments

# Nearly all such layers begin with a convolution. These don't.
_WITHOUT_CONVOLUTION = re.compile(
    r"(Lightning|Linear)Attention$|^Rwkv(SelfAttention|FeedForward)$|^xLSTMLayer$"
)


def find_recurrent_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The blocks' layers that mix positions other than by attention. The start-up check shows if one is missed."""
    return [layer for block in find_blocks(model) for layer in recurrent_layers_in(block)]


def find_unpacked_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The recurrent layers, and the attention layers that need their examples apart too."""
    recurrent = find_recurrent_layers(model)
    inside = {module for layer in recurrent for module in layer.modules()}
    others = (module for block in find_blocks(model) for module in block.modules() if module not in inside)
    return recurrent + [
        it for it in others if hasattr(it, "indexer") or getattr(it, "attn_temperature_tuning", False)
    ]


def recurrent_layers_in(module: nn.Module) -> list[nn.Module]:
    """The outermost ones."""
    found = []
    for child in module.children():
        has_convolution = any(isinstance(it, nn.Conv1d) for it in child.children())
        is_layer = has_convolution or _WITHOUT_CONVOLUTION.search(type(child).__name__)
        found += [child] if is_layer else recurrent_layers_in(child)
    return found


def has_recurrent_kernels() -> bool:
    """Whether any are installed. transformers refuses a packed row if one that a layer needs is missing."""
    return importlib.util.find_spec("causal_conv1d") is not None


def keep_examples_apart(model: PreTrainedModel) -> None:
    """Make these layers take a packed row."""
    recurrent = find_recurrent_layers(model)
    for layer in find_unpacked_layers(model):
        layer.forward = functools.partial(_forward, layer.forward, layer in recurrent)


def keep_projections_apart(model: PreTrainedModel) -> None:
    """In training mode, Mamba's fused GPU kernel takes `out_proj`'s raw weight: packed, and without its adapter."""

    def leave_training_mode(layer: nn.Module, _inputs: object) -> None:
        layer.training = False  # Its children stay as they are.

    for layer in find_recurrent_layers(model):
        if hasattr(layer, "A_log") and hasattr(layer, "D"):
            layer.register_forward_pre_hook(leave_training_mode)


@torch.compiler.disable
def _forward(forward: Callable[..., object], is_recurrent: bool, *args: object, **kwargs: object) -> object:
    row = current_row()
    segments = row.segments
    if isinstance(segments, list) or len(segments.lengths) == 1:
        return forward(*args, **kwargs)
    if is_recurrent and Kernel.RECURRENT in row.kernels and row.needed.is_cuda:
        return forward(*args, **kwargs | _boundaries(forward, segments))

    tokens = sum(segments.lengths)
    outputs: list[Any] = []
    for positions in segments.padded_groups.batches:
        own_args = [_take(value, positions, tokens) for value in args]
        own_kwargs = {name: _take(value, positions, tokens) for name, value in kwargs.items()}
        # Padding comes last, so attention inside such a layer can treat it as tokens.
        with passing(Row([positions.shape[1]] * len(positions), row.needed, row.kernels)):
            outputs.append(forward(*own_args, **own_kwargs))
    if isinstance(outputs[0], Tensor):
        return _join(outputs, segments.padded_groups)
    return tuple(_join(parts, segments.padded_groups) for parts in zip(*outputs, strict=True))


def _join(parts: Sequence[Any], groups: PaddedGroups) -> object:
    """[examples, longest, ...] for each group -> [1, tokens, ...]. What has no such shape is dropped."""
    if not isinstance(parts[0], Tensor) or parts[0].shape[:2] != groups.batches[0].shape:
        return None
    return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, groups.row)[None]


def _take(value: object, positions: Tensor, tokens: int) -> object:
    """[1, tokens, ...] -> [examples, longest, ...], also in a tuple. Anything else stays as it is."""
    if isinstance(value, tuple):
        return tuple(_take(part, positions, tokens) for part in value)
    if isinstance(value, Tensor) and not value.is_floating_point() and value.shape[-1:] == (tokens + 1,):
        # An indexer's mask, which counts the tokens so far.
        counts = torch.arange(positions.shape[1] + 1, dtype=value.dtype, device=value.device)
        return counts.repeat(len(positions), 1)
    if not isinstance(value, Tensor) or value.shape[:2] != (1, tokens):
        return value
    return value.squeeze(0).index_select(0, positions.flatten()).unflatten(0, positions.shape)


def _boundaries(forward: Callable[..., object], segments: Segments) -> dict[str, Tensor]:
    """For the convolution and Mamba's scan, and for the delta rule's, as far as the layer takes them."""
    both = {"seq_idx": segments.owners, "cu_seq_lens_q": segments.long_runs[0].bounds[0]}
    parameters = inspect.signature(forward).parameters
    takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
    return {name: tensor for name, tensor in both.items() if takes_any or name in parameters}
