"""Compares a loaded model's gradient under int8 matmuls with the exact one, on the run's own examples."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qlora_dist.data.cache import IGNORE_LABEL, Example, TokenizedDataset
from qlora_dist.engine.checks.trace import count_sketch
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.errors import InputError
from qlora_dist.losses.base import ExampleGroup, SFTObjective, count_supervised_tokens

logger = logging.getLogger(__name__)

# The least cosines. SmolLM2 has 0.98, and NF4 itself leaves 0.6 of the unquantised model's gradient.
_FOR_AUTO, _IF_ASKED = 0.97, 0.8
_ENOUGH_TOKENS, _MOST_EXAMPLES = 512, 8
# float16 starts with a loss scale that may overflow.
_LOSS_SCALE_STEP = 2.0**-4


def confirm_int8(
    engine: EngineCore, store: Sequence[Example] | TokenizedDataset, before_pass: BeforePass, *, is_auto: bool
) -> bool:
    """Whether the run goes on in int8. If not, `auto` has gone back to exact; an int8 that was asked for raises."""
    cosine = measure_gradient_cosine(engine, _choose_groups(store), before_pass)
    words = f"the gradient has a cosine of {cosine:.3f} with the exact one, on this model and data"
    if cosine >= (_FOR_AUTO if is_auto else _IF_ASKED):
        logger.info(f"The base's matmuls are in int8: {words}. --base_matmul exact turns that off.")
        return True
    if not is_auto:
        raise InputError(f"With --base_matmul int8 {words}.", "Use --base_matmul exact.")
    logger.info(f"The base's matmuls stay exact, since in int8 {words}, and auto asks for {_FOR_AUTO}.")
    engine.plan.settings = engine.plan.settings.replace(base_matmul="exact")
    engine.apply_base_matmul()
    return False


def measure_gradient_cosine(
    engine: EngineCore, groups: Sequence[ExampleGroup], before_pass: BeforePass
) -> float:
    """Take two updates on the groups' likelihood, and discard them. NaN if a gradient isn't finite."""
    initial_scale = engine.loss_scale
    with engine.model.base_matmul.exact():
        exact = _gradient_sketch(engine, groups, before_pass)
        while not exact.isfinite().all() and engine.loss_scale.can_shrink:
            engine.loss_scale = dataclasses.replace(
                initial_scale, value=engine.loss_scale.value * _LOSS_SCALE_STEP
            )
            exact = _gradient_sketch(engine, groups, before_pass)
    rounded = _gradient_sketch(engine, groups, before_pass)
    engine.loss_scale = initial_scale
    return engine.ranks.broadcast((exact @ rounded / exact.norm() / rounded.norm()).item())


def _gradient_sketch(engine: EngineCore, groups: Sequence[ExampleGroup], before_pass: BeforePass) -> Tensor:
    engine.forward_backward(SFTObjective(), groups, before_pass)
    parameters = list(dict.fromkeys(engine.trainable.values()))
    sketch = torch.cat(list(map(count_sketch, engine.strategy.reduced_gradients(parameters))))
    engine.zero_grad()
    return sketch.cpu().double()


def _choose_groups(store: Sequence[Example] | TokenizedDataset) -> list[ExampleGroup]:
    """Some examples from all over the data, which no layout changes."""
    groups: list[ExampleGroup] = []
    for index in (
        np.random.default_rng(0).choice(len(store), min(len(store), _MOST_EXAMPLES), replace=False).tolist()
    ):
        ids, _ = example = store[index]
        if not count_supervised_tokens(example):  # A prompt alone.
            example = Example(ids, np.where(ids < 0, IGNORE_LABEL, ids))
        groups.append(ExampleGroup((index,), (example,)))
        if sum(len(it.examples[0].input_ids) for it in groups) >= _ENOUGH_TOKENS:
            break
    return groups
