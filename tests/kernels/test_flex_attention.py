"""The mask that flex attention gets for a tree. tests/gpu/ has its gradients, which torch computes only on a GPU."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import flex_attention
from transformers import AutoConfig

from qlora_dist.engine.checks.kernels import KERNEL_TEST_CASES
from qlora_dist.kernels.attention import NO_PARENT, AttentionOptions, Segments, attend_per_segment
from qlora_dist.kernels.fast_attention import attend_flex, flex_block_mask
from qlora_dist.kernels.registry import Kernel
from qlora_dist.models.skeleton import build_empty_model

CPU = torch.device("cpu")


@st.composite
def forests(draw):
    lengths = draw(st.lists(st.integers(1, 300), min_size=1, max_size=7))
    return Segments(lengths, [draw(st.integers(NO_PARENT, index - 1)) for index in range(len(lengths))], CPU)


def what_each_token_sees(segments, window):
    tokens = sum(segments.lengths)
    sees = np.zeros((tokens, tokens), dtype=bool)
    for segment, length in enumerate(segments.lengths):
        example = segments.positions(segment)
        for place in range(len(example) - length, len(example)):
            sees[example[place], example[: place + 1][-(window or tokens) :]] = True
    return torch.from_numpy(sees)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(forests(), st.none() | st.integers(1, 400))
def test_the_mask_has_just_the_pairs_and_blocks_that_meet(segments, window):
    expected = what_each_token_sees(segments, window)
    mask = flex_block_mask(segments, window, CPU)
    tokens = torch.arange(len(expected))
    assert mask.mask_mod(0, 0, tokens[:, None], tokens).equal(expected)
    blocks = torch.nn.functional.max_pool2d(expected[None].float(), 128, ceil_mode=True)
    assert mask.to_dense()[0].bool().equal(blocks.bool())


def test_the_start_up_check_tries_the_scale_that_training_compiles():
    config = AutoConfig.for_model("gemma2", num_hidden_layers=1, head_dim=128, query_pre_attn_scalar=144)
    bare = build_empty_model(config, torch.bfloat16)
    tried = {trial.run.args[-1].scale for trial in KERNEL_TEST_CASES[Kernel.FLEX_ATTENTION](bare)}
    assert tried == {bare.model.layers[0].self_attn.scaling}


@pytest.mark.slow
@torch.no_grad()
def test_it_is_compiled_once_for_each_model_however_many_there_are(monkeypatch):
    graphs = []
    compiled = torch.compile(flex_attention, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr("qlora_dist.kernels.fast_attention.compiled_flex_attention", lambda: compiled)
    segments, options = Segments([260], [NO_PARENT], CPU), AttentionOptions(0.7, softcap=2.0)
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for size, caches_casts in ((16, True), (16, False), (32, True)):
            with torch.autocast("cpu", enabled=False, cache_enabled=caches_casts):
                attend_flex(*torch.ones(3, 260, 1, size), segments, options)
    torch.compiler.reset()
    assert [next(iter(graph.graph.nodes)).meta["example_value"].shape[-1] for graph in graphs] == [16, 32]


@pytest.mark.slow
@pytest.mark.exhaustive
@torch.no_grad()
def test_compiled_for_the_cpu_it_equals_the_general_kernel():
    torch.manual_seed(0)
    segments = Segments([300, 150, 7, 130], [NO_PARENT, 0, 1, 0], CPU)
    inputs = [torch.randn(sum(segments.lengths), heads, 16) for heads in (4, 2, 2)]
    options = AttentionOptions(0.7, window=100, softcap=2.0)
    found, expected = (attend(*inputs, segments, options) for attend in (attend_flex, attend_per_segment))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
