"""Random examples that start alike in nested ways, and a scorer to run them through."""

import types

import numpy as np
import torch
from hypothesis import strategies as st

from qlora_dist.data.cache import Example
from qlora_dist.engine.forward import LogProbModel
from qlora_dist.models.skeleton import unwrap_peft


@st.composite
def random_trees(draw, most=8):
    """Each example goes on from some point of an earlier one. It may equal that one, or be its prefix."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    examples = []
    for _ in range(draw(st.integers(1, most))):
        earlier = examples[rng.integers(len(examples))].input_ids if examples else np.zeros(0, np.int64)
        kept = earlier[: rng.integers(len(earlier) + 10)]
        ids = np.r_[kept, rng.integers(3, 128, max(0, 2 - len(kept), rng.integers(-4, 24)))]
        is_supervised = rng.random(len(ids)) < 0.6
        is_supervised[-1] = True
        examples.append(Example(ids, np.where(is_supervised, ids, -100)))
    return examples


def scorer_of(model, kernels):
    """Around a float32 model that the test has built itself. Without `kernels`, on the plain path."""
    storage = types.SimpleNamespace(compute=torch.float32)
    meta_model = types.SimpleNamespace(
        model=model, bare=unwrap_peft(model), kernels=kernels or frozenset(), storage=storage
    )
    return LogProbModel(meta_model, torch.device("cpu"))
