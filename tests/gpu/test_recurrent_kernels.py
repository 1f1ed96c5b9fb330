"""The way to the recurrent layers' GPU kernels. Torch code stands in for the kernels, which need a real GPU."""

import functools
import itertools

import pytest
import torch

from qlora_dist.engine.checks import kernels
from tests.distributed.test_todays_checkpoints import flags_for
from tests.gpu.checks import assert_same_run, assert_whole_fast_step

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def install_kernels(note, *, scan_obeys):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as model

    convolve, scan = model.causal_conv1d_fn, model.torch_chunk_gated_delta_rule

    def packed_convolution(hidden, *others, seq_idx=None, activation=None, **_):
        lengths = hidden.shape[-1] if seq_idx is None else seq_idx[0].cpu().bincount().tolist()
        return torch.cat(
            [convolve(it, *others, activation=activation) for it in hidden.split(lengths, -1)], -1
        )

    def packed_scan(query, key, value, g, beta, cu_seqlens=None, use_qk_l2norm_in_kernel=False, **_):
        if cu_seqlens is not None and torch.is_grad_enabled():
            note.write_text(str(len(cu_seqlens) - 1))
        ends = cu_seqlens.tolist() if cu_seqlens is not None and scan_obeys else [0, query.shape[1]]
        parts = ([it[:, a:b] for it in (query, key, value, g, beta)] for a, b in itertools.pairwise(ends))
        return torch.cat(
            [scan(*it, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0] for it in parts], 1
        ), None

    model.causal_conv1d_fn, model.torch_chunk_gated_delta_rule = packed_convolution, packed_scan
    kernels.has_recurrent_kernels = lambda: True


@pytest.mark.exhaustive
@pytest.mark.parametrize("scan_obeys", [True, False])
def test_kernels_get_the_whole_row_unless_they_leak(gpus, base, tmp_path, scan_obeys):
    flags = {**flags_for(base, tmp_path / "model", "qwen3_5"), "dtype": "bfloat16", "max_steps": 1}
    flags |= {"per_device_batch_size": 7, "warmup_steps": 0}
    fault = functools.partial(install_kernels, tmp_path / "examples", scan_obeys=scan_obeys)
    outcome = gpus.train(**flags, fault=fault).succeeded()
    assert_same_run(outcome, gpus.train_on_cpu(**flags))
    # The start-up check's row has three examples, and the update's seven.
    assert (tmp_path / "examples").read_text() == ("7" if scan_obeys else "3")
    if scan_obeys:
        assert_whole_fast_step(outcome)
    else:
        assert "Switched off the recurrent layers' kernels" in outcome.console and outcome.result["fast_path"]
