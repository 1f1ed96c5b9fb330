"""Compares a trace of the run's own blocks and head with the reference's, stage by stage."""

import functools
import logging
import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qlora_dist.model.quantization.on_host import LARGEST_LAYER, largest_layer
from qlora_dist.model.quantization.quantize import find_routers
from qlora_dist.model.skeleton import find_blocks
from qlora_dist.step.check.faults import Fault
from qlora_dist.step.check.reference import Reference
from qlora_dist.step.check.trace import HiddenLayout, Trace

logger = logging.getLogger(__name__)

# Relative errors that rounding explains in a forward pass. A backward pass gets twice as much.
_ROUNDING = {torch.float32: 2e-3, torch.float16: 8e-3, torch.bfloat16: 4e-2}
# Some blocks round far worse than most. A pass of the reference in bfloat16 then shows by how much, and this many
# times that is allowed. float16, and the TF32 that a GPU may use for float32, have three more bits.
_OVER_BFLOAT16 = {torch.float32: 3 / 8, torch.float16: 3 / 8, torch.bfloat16: 3}
# An error counts against what a block adds to the residual stream, and this share of the stream, which rounds too.
_RESIDUAL_SHARE = 0.1
_GRADIENT_SIZE = 2.0**-4

_MOST_BLOCKS = 4
# About 15 s of the reference's work, most of it rounding. More threads than these gain little.
_WEIGHTS_FOR_A_THREAD, _MOST_THREADS = 2**28, 12

_FORWARD, _BACKWARD = "the forward pass", "the backward pass"
Errors = dict[tuple[str, str, str], float]
"""By place, stage and quantity."""


def choose_blocks(bare: PreTrainedModel, threads: int, *, leading_only: bool = False) -> list[int]:
    """The first block, the first of each other kind, and the last, as far as the host can afford them."""
    blocks = find_blocks(bare)
    types = getattr(bare.config.get_text_config(), "layer_types", None) or ()
    firsts: dict[object, int] = {}
    for number, block in enumerate(blocks):
        shapes = tuple((name, tensor.shape) for name, tensor in block.named_parameters())
        firsts.setdefault((shapes, types[number] if number < len(types) else None), number)
    wanted = range(min(2, len(blocks))) if leading_only else [*firsts.values(), len(blocks) - 1]
    budget = _WEIGHTS_FOR_A_THREAD * min(threads, _MOST_THREADS)
    chosen: list[int] = []
    for number in dict.fromkeys(wanted):
        weights = sum(tensor.numel() for it in (*chosen, number) for tensor in blocks[it].parameters())
        is_affordable = len(chosen) < _MOST_BLOCKS and (not chosen or weights <= budget)
        if is_affordable and largest_layer(blocks[number]) <= LARGEST_LAYER:
            chosen.append(number)
        elif leading_only:
            break
    return chosen


class Comparison:
    """Runs the reference on a real forward pass's inputs. The real backward pass must then take `gradients`."""

    def __init__(
        self,
        reference: Reference,
        bare: PreTrainedModel,
        ids: Tensor,
        layout: HiddenLayout,
        real: Trace,
        dtype: torch.dtype,
        *,
        with_head: bool,
    ) -> None:
        self._layout, self._dtype, self._with_head, self._real = layout, dtype, with_head, real
        self._routed = {number for number, block in enumerate(find_blocks(bare)) if find_routers(block)}
        self._compared: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}
        self._run_reference = functools.partial(reference.run, ids, layout, real, self._choose_gradient)
        self._expected = self._run_reference()

    def _choose_gradient(self, number: int, expected: Tensor) -> Tensor:
        """Noise, at the tokens that are compared: it asks more of a backward pass than a loss's gradient does."""
        if number not in self.gradients:
            # An example's last token predicts nothing, and the fast step skips some of its work.
            compared = torch.zeros(len(expected), dtype=torch.bool)
            compared[self._layout.places[:, :-1]] = True
            if number in self._routed:
                compared &= ~self._rerouted(number, expected)
            noise = torch.randn(expected.shape, generator=torch.Generator().manual_seed(number))
            noise[~compared] = 0
            self._compared[number] = compared
            self.gradients[number] = (_GRADIENT_SIZE * noise).to(self._dtype).float()
        return self.gradients[number]

    def _rerouted(self, number: int, expected: Tensor) -> Tensor:
        """Rounding sends a few tokens to other experts. If most of an example is off, it isn't that."""
        real = self._real
        is_off = _token_errors(real.outputs[number], expected, real.inputs[number]) > _ROUNDING[self._dtype]
        shares = is_off[self._layout.places[:, :-1]].float().mean(dim=1)
        return is_off & (shares.max() <= 2 / 3) & (shares.mean() <= 1 / 2)

    def find_fault(self, real: Trace) -> Fault | None:
        """`real` is the trace after the backward pass."""
        errors = dict(self._errors(real))
        logger.debug(f"Relative errors of the real model: {errors}")
        limits = {key: _ROUNDING[self._dtype] * (1 + (key[1] == _BACKWARD)) for key in errors}
        if any(errors[key] > limit for key, limit in limits.items()):
            rounding = dict(self._errors(self._run_reference(torch.bfloat16)))
            logger.debug(f"Relative errors of the reference in bfloat16: {rounding}")
            limits = {key: max(it, _OVER_BFLOAT16[self._dtype] * rounding[key]) for key, it in limits.items()}
        for (place, stage, quantity), error in errors.items():
            if error > (limit := limits[place, stage, quantity]):
                detail = f"{quantity} differs from plain transformers' by {error:.1e}"
                return Fault(place, stage, f"{detail}, and rounding explains {limit:.1e}", is_arithmetic=True)
        return None

    @property
    def blocks(self) -> Collection[int]:
        """Those that are compared."""
        return [number for number, it in self._expected.outputs.items() if it.isfinite().all()]

    @property
    def has_head(self) -> bool:
        return self._with_head and bool(self._expected.log_probs.isfinite().all())

    @property
    def logit_spread(self) -> float:
        return self._expected.logit_spread

    def _errors(self, found: Trace) -> Iterator[tuple[tuple[str, str, str], float]]:
        """In the order of a pass, so that the first fault is the cause."""
        expected = self._expected
        if expected.inputs[0].isfinite().all():
            embedded = _token_errors(found.inputs[0], expected.inputs[0], torch.zeros(()))
            yield ("the embedding", _FORWARD, "its output"), _worst([embedded.square().mean().sqrt()])
        for number in self.blocks:
            errors = _token_errors(found.outputs[number], expected.outputs[number], self._real.inputs[number])
            by_example = [errors[tokens].square().mean().sqrt() for tokens in self._examples(number)]
            yield (f"block {number}", _FORWARD, "its output"), _worst(by_example)
        if self.has_head:
            error = (found.log_probs - expected.log_probs).square().mean().sqrt() / expected.logit_spread
            yield ("the head", _FORWARD, "a log-probability"), _worst([error])
            if (gradient := found.head_gradient) is not None and self._is_in_range(gradient):
                yield (
                    ("the head", _BACKWARD, "its input's gradient"),
                    _error(gradient, expected.head_gradient),
                )
        for number in self.blocks:
            yield from self._gradient_errors(number, found)

    def _gradient_errors(self, number: int, found: Trace) -> Iterator[tuple[tuple[str, str, str], float]]:
        expected, place = self._expected, f"block {number}"
        if (gradient := found.input_gradients.get(number)) is not None and self._is_in_range(gradient):
            tensors = gradient, expected.input_gradients[number], self.gradients[number]
            by_example = [
                _token_errors(*(it[tokens][None] for it in tensors)) for tokens in self._examples(number)
            ]
            yield (place, _BACKWARD, "its input's gradient"), _worst(by_example)
        sketches = found.weight_gradients.get(number, {})
        if names := sorted(sketches.keys() & expected.weight_gradients[number].keys()):
            ours, theirs = (
                torch.cat([it[name] for name in names])
                for it in (sketches, expected.weight_gradients[number])
            )
            if self._is_in_range(ours):
                yield (place, _BACKWARD, "its weights' gradient"), _error(ours, theirs)

    def _examples(self, number: int) -> list[Tensor]:
        """Each one's tokens that are compared. A fault at a boundary touches only some examples."""
        return [tokens[self._compared[number][tokens]] for tokens in self._layout.places]

    def _is_in_range(self, gradient: Tensor) -> bool:
        """When a gradient overflows float16, training skips the update and lowers the loss scale."""
        return self._dtype != torch.float16 or bool(gradient.isfinite().all())


def _token_errors(found: Tensor, expected: Tensor, residual: Tensor) -> Tensor:
    def norms(tensor: Tensor) -> Tensor:
        return tensor.flatten(1).double().norm(dim=1)

    size = norms(expected - residual) + _RESIDUAL_SHARE * norms(expected)
    return norms(found - expected) / size.clamp(min=1e-30)


def _error(found: Tensor, expected: Tensor | None) -> float:
    assert expected is not None
    return _worst([(found - expected).double().norm() / expected.double().norm().clamp(min=1e-30)])


def _worst(errors: list[Tensor]) -> float:
    """Infinite where one isn't a number."""
    return max(math.inf if it.isnan() else it.item() for it in errors)
