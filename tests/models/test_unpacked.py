"""Layers that get the examples of a packed sequence apart."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from qlora_dist.engine.checks.kernels import find_kernel_faults
from qlora_dist.engine.checks.small_model import CPU
from qlora_dist.kernels.attention import MAX_PADDING_FRACTION, NO_PARENT, Segments
from qlora_dist.kernels.registry import Kernel
from qlora_dist.models import attention
from tests.engine.test_probe import small_copy


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=12))
def test_groups_hold_each_example_from_its_start_with_little_padding(lengths):
    groups = Segments(lengths, [NO_PARENT] * len(lengths), torch.device("cpu")).padded_groups
    flat = torch.cat([batch.flatten() for batch in groups.batches])
    assert flat[groups.unpad_index].tolist() == list(range(sum(lengths)))
    assert len(flat) <= (1 + MAX_PADDING_FRACTION) * sum(lengths)
    starts = sorted(start for batch in groups.batches for start in batch[:, 0].tolist())
    assert starts == np.cumsum([0, *lengths[:-1]]).tolist()


@pytest.mark.parametrize("model_type", ["qwen3_5", "mamba2", "lfm2_moe", "llama4_text"])
def test_a_layer_that_is_missed_costs_only_packing(model_type, monkeypatch):
    fields = (
        {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2} if "lfm2" in model_type else {}
    )
    copy = small_copy(AutoConfig.for_model(model_type, **fields))
    kernels = frozenset({Kernel.PACKING, Kernel.HEAD, Kernel.LORA})
    assert find_kernel_faults(copy, kernels, CPU, torch.float32) == {}
    monkeypatch.setattr(attention, "find_unpackable_layers", lambda _: [])
    assert set(find_kernel_faults(copy, kernels, CPU, torch.float32)) == {Kernel.PACKING}
