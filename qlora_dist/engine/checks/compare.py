"""Compares a trace of the run's own blocks and head with the reference's, stage by stage."""

import functools
import logging
import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qlora_dist.engine.checks.checksums import ModelFault
from qlora_dist.engine.checks.reference import (
    HostReferenceModel,
)
from qlora_dist.engine.checks.trace import ActivationTrace, HiddenStateLayout
from qlora_dist.memory.sizes import MAX_REFERENCE_LAYER_NUMEL, largest_layer_numel
from qlora_dist.models.skeleton import find_decoder_blocks, find_routers

logger = logging.getLogger(__name__)

# Relative errors that rounding explains in a forward pass. A backward pass gets twice as much.
_BLOCK_TOLERANCE = {torch.float32: 2e-3, torch.float16: 8e-3, torch.bfloat16: 4e-2}
# Some blocks round far worse than most. A pass of the reference in bfloat16 then shows by how much, and this many
# times that is allowed. float16, and the TF32 that a GPU may use for float32, have three more bits.
_OVER_BFLOAT16 = {torch.float32: 3 / 8, torch.float16: 3 / 8, torch.bfloat16: 3}
# The error of such a block varies with how the roundings fall, so the worst of some passes counts.
_MAX_ROUNDING_DRAWS, _BEYOND_ANY_DRAW = 8, 5
# An error counts against what a block adds to the residual stream, and this share of the stream, which rounds too.
_RESIDUAL_SHARE = 0.1
_GRADIENT_SIZE = 2.0**-4
# The queries' and keys' adapters have a few hundredths of a block's gradient, so each adapter is also compared alone.
# Its error counts against its own size and this share of the block's, and may be so many times a block's.
_BLOCK_SHARE, _ONE_ADAPTER_TIMES = 0.02, 3
_ONE_ADAPTER = "an adapter's gradient"

_MAX_COMPARED_BLOCKS = 4
# About 15 s of the reference's work, most of it rounding. More threads than these gain little.
_WEIGHTS_FOR_A_THREAD, _MOST_THREADS = 2**28, 12

_FORWARD, _BACKWARD = "the forward pass", "the backward pass"
ErrorKey = tuple[str, str, str]
"""An error's place, stage and quantity."""


def choose_blocks_to_compare(
    bare: PreTrainedModel, trained: Collection[int], threads: int, *, leading_only: bool = False
) -> list[int]:
    """Choose the first block, the first trained one, the first of each other kind and the last, if affordable."""
    blocks = find_decoder_blocks(bare)
    types = getattr(bare.config.get_text_config(), "layer_types", None) or ()
    firsts: dict[object, int] = {}
    for number, block in enumerate(blocks):
        shapes = tuple((name, tensor.shape) for name, tensor in block.named_parameters())
        firsts.setdefault((shapes, types[number] if number < len(types) else None), number)
    spread = [0, min(trained, default=0), *firsts.values(), len(blocks) - 1]
    wanted = range(min(2, len(blocks))) if leading_only else spread
    budget = _WEIGHTS_FOR_A_THREAD * min(threads, _MOST_THREADS)
    chosen: list[int] = []
    for number in dict.fromkeys(wanted):
        weights = sum(tensor.numel() for it in (*chosen, number) for tensor in blocks[it].parameters())
        is_affordable = len(chosen) < _MAX_COMPARED_BLOCKS and (not chosen or weights <= budget)
        if is_affordable and largest_layer_numel(blocks[number]) <= MAX_REFERENCE_LAYER_NUMEL:
            chosen.append(number)
        elif leading_only:
            break
    return sorted(chosen)


class ReferenceComparison:
    """Runs the reference on a real forward pass's inputs. The real backward pass must then take `gradients`."""

    def __init__(
        self,
        reference: HostReferenceModel,
        bare: PreTrainedModel,
        ids: Tensor,
        layout: HiddenStateLayout,
        real: ActivationTrace,
        dtype: torch.dtype,
        *,
        with_head: bool,
    ) -> None:
        self._layout, self._dtype, self._with_head, self._real = layout, dtype, with_head, real
        self._routed = {
            number for number, block in enumerate(find_decoder_blocks(bare)) if find_routers(block)
        }
        self._compared: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}
        self.left_out: list[str] = []
        """The passes of which `find_fault` could compare only a part, or nothing."""
        self._run_reference = functools.partial(reference.run, ids, layout, real, self._choose_gradient)
        self._expected = self._run_reference()

    def _choose_gradient(self, number: int, expected: Tensor) -> Tensor:
        """Return noise at the compared tokens: it asks more of a backward pass than a loss's gradient does."""
        if number not in self.gradients:
            # An example's last token predicts nothing, and the fast path skips some of its work.
            compared = torch.zeros(len(expected), dtype=torch.bool)
            compared[self._layout.places[:, :-1]] = True
            if number in self._routed:
                compared &= ~self._find_rerouted_tokens(number, expected)
            noise = torch.randn(expected.shape, generator=torch.Generator().manual_seed(number))
            noise[~compared] = 0
            self._compared[number] = compared
            self.gradients[number] = (_GRADIENT_SIZE * noise).to(self._dtype).float()
        return self.gradients[number]

    def _find_rerouted_tokens(self, number: int, expected: Tensor) -> Tensor:
        """Mark the few tokens that rounding sent to other experts. If most of an example is off, it isn't that."""
        real = self._real
        is_off = (
            _residual_token_errors(real.outputs[number], expected, real.inputs[number])
            > _BLOCK_TOLERANCE[self._dtype]
        )
        shares = is_off[self._layout.places[:, :-1]].float().mean(dim=1)
        return is_off & (shares.max() <= 2 / 3) & (shares.mean() <= 1 / 2)

    def find_fault(self, real: ActivationTrace) -> ModelFault | None:
        """Return the first error beyond rounding in `real`, the trace after the backward pass."""
        measured = dict(self._trace_errors(real))
        logger.debug(f"Relative errors of the real model: {measured}")
        errors = {key: it for key, it in measured.items() if it is not None}
        self.left_out = list(dict.fromkeys(f"{key[1]} of {key[0]}" for key in measured if key not in errors))
        limits = {key: self._tolerance(*key[1:]) for key in errors}
        for draw in range(_MAX_ROUNDING_DRAWS):
            excess = max((errors[key] / limit for key, limit in limits.items()), default=0)
            if excess <= 1 or (draw and excess > _BEYOND_ANY_DRAW):
                break
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(draw)
                rounding = dict(self._trace_errors(self._run_reference(torch.bfloat16)))
            logger.debug(f"Relative errors of the reference in bfloat16: {rounding}")
            for key in limits:
                if (rounded := rounding.get(key)) is not None and math.isfinite(rounded):
                    limits[key] = max(limits[key], _OVER_BFLOAT16[self._dtype] * rounded)
        for (place, stage, quantity), error in errors.items():
            if error > (limit := limits[place, stage, quantity]):
                detail = f"{quantity} differs from plain transformers' by {error:.1e}"
                return ModelFault(
                    place, stage, f"{detail}, and rounding explains {limit:.1e}", is_arithmetic=True
                )
        return None

    def _tolerance(self, stage: str, quantity: str) -> float:
        times = _ONE_ADAPTER_TIMES if quantity == _ONE_ADAPTER else 1
        return _BLOCK_TOLERANCE[self._dtype] * (2 * times if stage == _BACKWARD else 1)

    @property
    def blocks(self) -> Collection[int]:
        """The numbers of the blocks that are compared."""
        return [number for number, it in self._expected.outputs.items() if it.isfinite().all()]

    @property
    def has_head(self) -> bool:
        return self._with_head and bool(self._expected.log_probs.isfinite().all())

    @property
    def logit_spread(self) -> float:
        return self._expected.logit_spread

    def _trace_errors(self, found: ActivationTrace) -> Iterator[tuple[ErrorKey, float | None]]:
        """Yield the errors in a pass's order, so the first fault is the cause. None where nothing can be compared."""
        expected = self._expected
        embedded = _residual_token_errors(found.inputs[0], expected.inputs[0], torch.zeros(()))
        error = _max_error([embedded.square().mean().sqrt()])
        yield ("the embedding", _FORWARD, "its output"), _error_if_finite(expected.inputs[0], error)
        for number, output in expected.outputs.items():
            errors = _residual_token_errors(found.outputs[number], output, self._real.inputs[number])
            error = _max_error(
                [errors[tokens].square().mean().sqrt() for tokens in self._compared_tokens_by_example(number)]
            )
            yield (f"block {number}", _FORWARD, "its output"), _error_if_finite(output, error)
        if self._with_head:
            error = _max_error(
                [(found.log_probs - expected.log_probs).square().mean().sqrt() / self.logit_spread]
            )
            yield ("the head", _FORWARD, "a log-probability"), _error_if_finite(expected.log_probs, error)
        if self.has_head and found.head_gradient is not None and expected.head_gradient is not None:
            pair = found.head_gradient, expected.head_gradient
            yield (
                ("the head", _BACKWARD, "its input's gradient"),
                self._error_unless_overflowed(*pair, relative_l2_error(*pair)),
            )
        for number in self.blocks:
            yield from self._gradient_errors(number, found)

    def _gradient_errors(
        self, number: int, found: ActivationTrace
    ) -> Iterator[tuple[ErrorKey, float | None]]:
        expected, place = self._expected, f"block {number}"
        if number in found.input_gradients:
            pair = found.input_gradients[number], expected.input_gradients[number]
            tensors = *pair, self.gradients[number]
            by_example = [
                _residual_token_errors(*(it[tokens][None] for it in tensors))
                for tokens in self._compared_tokens_by_example(number)
            ]
            yield (
                (place, _BACKWARD, "its input's gradient"),
                self._error_unless_overflowed(*pair, _max_error(by_example)),
            )
        sketches = found.weight_gradients.get(number, {})
        if names := sorted(sketches.keys() & expected.weight_gradients[number].keys()):
            ours, theirs = (
                torch.stack([it[name] for name in names])
                for it in (sketches, expected.weight_gradients[number])
            )
            error = relative_l2_error(ours, theirs)
            yield (
                (place, _BACKWARD, "its weights' gradient"),
                self._error_unless_overflowed(ours, theirs, error),
            )
            errors = (ours - theirs).norm(dim=1) / (theirs.norm(dim=1) + _BLOCK_SHARE * theirs.norm() + 1e-30)
            # One token that goes to another expert may be all that this expert has.
            is_steady = [".lora_" in it and (number not in self._routed or "att" in it) for it in names]
            if any(is_steady):
                error = _max_error(list(errors[torch.tensor(is_steady)]))
                yield (place, _BACKWARD, _ONE_ADAPTER), self._error_unless_overflowed(ours, theirs, error)

    def _compared_tokens_by_example(self, number: int) -> list[Tensor]:
        """Return each example's compared tokens. A fault at a boundary touches only some examples."""
        return [tokens[self._compared[number][tokens]] for tokens in self._layout.places]

    def _error_unless_overflowed(self, found: Tensor, expected: Tensor, error: float) -> float | None:
        """Return None for a gradient that overflows float16: training then skips the update and lowers the scale."""
        has_overflowed = self._dtype == torch.float16 and not found.isfinite().all()
        return None if has_overflowed else _error_if_finite(expected, error)


def _error_if_finite(expected: Tensor, error: float) -> float | None:
    return error if expected.isfinite().all() else None


def _residual_token_errors(found: Tensor, expected: Tensor, residual: Tensor) -> Tensor:
    def norms(tensor: Tensor) -> Tensor:
        return tensor.flatten(1).double().norm(dim=1)

    size = norms(expected - residual) + _RESIDUAL_SHARE * norms(expected)
    return norms(found - expected) / size.clamp(min=1e-30)


def relative_l2_error(found: Tensor, expected: Tensor) -> float:
    """Return the distance of `found` from `expected`, over the latter's norm. Infinite if it is NaN."""
    return _max_error([(found - expected).double().norm() / expected.double().norm().clamp(min=1e-30)])


def _max_error(errors: list[Tensor]) -> float:
    """Return the largest error, or infinity if one is NaN."""
    return max(math.inf if it.isnan() else it.item() for it in errors)
