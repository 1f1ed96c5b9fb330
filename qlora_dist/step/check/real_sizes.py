"""A card's kernels have other code for each size, and the small copy is narrow. So each is also tried on its own.

The sizes are the model's, so what Triton compiles here is what training uses.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qlora_dist.model.fast import kin
from qlora_dist.model.traits import head_shapes, layer_configs
from qlora_dist.ops import kernels as ops
from qlora_dist.ops.attention import AttentionOptions
from qlora_dist.ops.gates import Activation
from qlora_dist.ops.gpu.flex_attention import SHORTEST_ROW
from qlora_dist.ops.kernels import Kernel, Kernels
from qlora_dist.ops.loss import HeadOptions, losses_leaving_gradient
from qlora_dist.ops.segments import NO_PARENT, Segments

_TOKENS = 3
_EPS = 1e-5
# Liger's plain norm has a second kernel for this many rows of at most this width, as a norm of each head gets.
_MANY_ROWS, _NARROW = 2**15, 256
_APART = (NO_PARENT,) * 4
_TREE = (NO_PARENT, 0, 1, 0)


class Trial(NamedTuple):
    run: Callable[..., Sequence[Tensor]]
    """Given kernels and the inputs, returns outputs and gradients."""
    shapes: Sequence[tuple[int, ...]]


def compare_with_twin(
    kernel: Kernel, bare: PreTrainedModel, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of what the kernel gives on `device`, and what the plain code gives in float32 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    for trial in TRIALS[kernel](bare):
        inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in trial.shapes]
        found = trial.run(frozenset({kernel}), *(it.to(device, copy=True) for it in inputs))
        expected = trial.run(frozenset(), *(it.to(torch.float32, copy=True) for it in inputs))
        yield from ((one.detach().cpu(), other.detach()) for one, other in zip(found, expected, strict=True))


def _with_gradients(function: Callable[..., Tensor | Sequence[Tensor]], *inputs: Tensor) -> list[Tensor]:
    leaves = [tensor.requires_grad_() for tensor in inputs]
    outputs = function(*(leaf.clone() for leaf in leaves))
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    return [*outputs, *torch.autograd.grad([it.float().sin().sum() for it in outputs], leaves)]


def _attend(
    lengths: Sequence[int],
    parents: Sequence[int],
    options: AttentionOptions,
    kernels: Kernels,
    *inputs: Tensor,
) -> list[Tensor]:
    segments = Segments(lengths, parents, inputs[0].device)

    def attend(*states: Tensor) -> Tensor:
        query, key, value = (it.transpose(1, 2) for it in states)
        return ops.attend(query, key, value, segments, options, kernels)

    return _with_gradients(attend, *inputs)


def _varlen_trials(bare: PreTrainedModel) -> Iterator[Trial]:
    lengths = [70, 130, 19, 11]
    for group, size in {(shape.heads // shape.key_heads, shape.size) for shape in head_shapes(bare.config)}:
        shapes = [(1, sum(lengths), heads, size) for heads in (2 * group, 2, 2)]
        for parents, window in ((_APART, 33), (_TREE, None), (_TREE, 90)):
            yield Trial(
                functools.partial(_attend, lengths, parents, AttentionOptions(size**-0.5, window)), shapes
            )


def _flex_trials(bare: PreTrainedModel) -> Iterator[Trial]:
    """The second length makes torch compile the program that serves all others."""
    config = bare.config.get_text_config()
    for heads, key_heads, size in head_shapes(bare.config):
        # The scale is compiled into the program, so it must be the one that the model's layers give.
        scale = (getattr(config, "query_pre_attn_scalar", None) or size) ** -0.5
        for longest, parents, window in ((SHORTEST_ROW, _APART, 33), (SHORTEST_ROW + 140, _TREE, None)):
            lengths = [70, longest, 19, 11]
            shapes = [(1, sum(lengths), count, size) for count in (heads, key_heads, key_heads)]
            options = AttentionOptions(scale, window, config.attn_logit_softcapping)
            yield Trial(functools.partial(_attend, lengths, parents, options), shapes)


def _gate_trials(bare: PreTrainedModel) -> Iterator[Trial]:
    def run(
        activation: Activation, kernels: Kernels, gate: Tensor, value: Tensor, grad: Tensor
    ) -> list[Tensor]:
        middle = ops.choose_gate(activation, gate, kernels)
        output = middle.forward(gate, value)
        return [output, *middle.backward(gate, value, with_output=False)[1](grad)]

    mlps = {(kind, it.gate_proj.out_features) for it in bare.modules() if (kind := kin.mlp_activation(it))}
    for activation, width in mlps:
        yield Trial(functools.partial(run, activation), [(_TOKENS, width)] * 3)


def _norm_trials(bare: PreTrainedModel) -> Iterator[Trial]:
    def offset(kernels: Kernels, inputs: Tensor, weight: Tensor) -> Tensor:
        return ops.offset_norm(inputs, weight / 4, _EPS, kernels)

    def with_sum(kernels: Kernels, added: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return ops.add_and_norm(added, residual, weight / 4, _EPS, kernels)

    def run(
        norm: Callable[..., Tensor | Sequence[Tensor]], kernels: Kernels, *inputs: Tensor
    ) -> list[Tensor]:
        *states, weight = inputs
        # The backward kernel is compiled once with the weight's gradient, and once without.
        frozen = _with_gradients(lambda *it: norm(kernels, *it, weight), *states)
        trained = _with_gradients(functools.partial(norm, kernels), *inputs)
        # Among so many, a fault in the rows that fill no whole block would pass for rounding.
        return [*frozen, *trained, *(it[:, -_TOKENS:] for it in frozen)]

    # The backward kernels run a program on each multiprocessor, and loop only if there are more rows than those.
    programs = (
        torch.cuda.get_device_properties(None).multi_processor_count if torch.cuda.is_available() else 0
    )
    rows = programs + _TOKENS
    for width in {len(it.weight) for it in bare.modules() if type(it).__name__ in kin.OFFSET_NORMS}:
        for count in (rows, _MANY_ROWS + _TOKENS) if width <= _NARROW else (rows,):
            yield Trial(functools.partial(run, offset), [(1, count, width), (width,)])
    if any(type(it).__name__ in kin.BLOCKS for it in bare.modules()):
        width = layer_configs(bare.config)[0].hidden_size
        yield Trial(functools.partial(run, with_sum), [(1, rows, width), (1, rows, width), (width,)])


def _rotary_trials(bare: PreTrainedModel) -> Iterator[Trial]:
    def run(kernels: Kernels, query: Tensor, key: Tensor, angles: Tensor) -> list[Tensor]:
        angles = angles.repeat(1, 1, 2)
        return _with_gradients(
            lambda q, k: ops.rotate_both(q, k, angles.cos(), angles.sin(), kernels), query, key
        )

    for heads, key_heads, size in head_shapes(bare.config):
        yield Trial(run, [(1, _TOKENS, heads, size), (1, _TOKENS, key_heads, size), (1, _TOKENS, size // 2)])


def _softmax_trials(bare: PreTrainedModel) -> Iterator[Trial]:
    config = bare.config.get_text_config()
    softcap = getattr(config, "final_logit_softcapping", None)

    def run(kernels: Kernels, logits: Tensor) -> list[Tensor]:
        targets = torch.tensor([0, config.vocab_size // 2, config.vocab_size - 1]).to(logits.device)
        options = HeadOptions(
            logits.dtype, _TOKENS, softcap=softcap, softmax=ops.choose_softmax(logits, kernels)
        )
        # Spread out, so that the target's own gradient doesn't hide all the others.
        return [losses_leaving_gradient(logits.mul_(8), targets, options), logits]

    yield Trial(run, [(_TOKENS, config.vocab_size)])


TRIALS = {
    Kernel.VARLEN_ATTENTION: _varlen_trials,
    Kernel.FLEX_ATTENTION: _flex_trials,
    Kernel.LIGER_GATE: _gate_trials,
    Kernel.LIGER_NORM: _norm_trials,
    Kernel.LIGER_ROTARY: _rotary_trials,
    Kernel.LIGER_SOFTMAX: _softmax_trials,
}
