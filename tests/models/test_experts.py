"""Experts that are made dense a few at a time."""

import pytest
import torch
from transformers import AutoConfig

from qlora_dist.kernels.registry import Kernel
from qlora_dist.models import experts
from qlora_dist.models.quant_formats import dequantize, dequantize_experts, quantize_int8
from qlora_dist.models.quantize import SingleRankGroup, quantize
from qlora_dist.models.skeleton import find_decoder_blocks, unwrap_peft
from tests.engine.test_probe import small_copy
from tests.families import FAMILIES

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("shape", [(7, 96, 128), (5, 40, 36)], ids=["whole blocks", "blocks across experts"])
def test_some_experts_dequantise_to_their_part_of_the_whole(kind, shape):
    values = torch.randn(shape).flatten()
    arguments = (lambda start, stop: values[start:stop], torch.Size(shape))
    if kind == "int8":
        packed, state = quantize_int8(*arguments, torch.float32, CPU)
    else:
        packed, state = quantize(*arguments, kind, torch.float32, CPU, SingleRankGroup())
    whole = dequantize(packed, state)
    for first, stop in ((0, 1), (1, 3), (3, shape[0])):
        assert dequantize_experts(packed, state, range(first, stop)).equal(whole[first:stop])


def test_only_the_experts_that_a_micro_batch_uses_are_made_dense_and_two_at_a_time(monkeypatch):
    copy = small_copy(AutoConfig.for_model("mixtral", **FAMILIES["mixtral"][1]))
    few, whole = (
        find_decoder_blocks(unwrap_peft(copy.build(kernels).model))[0].mlp.experts
        for kernels in (frozenset({Kernel.EXPERTS}), frozenset())
    )
    asked = []

    def noting(packed, state, run):
        asked.append(list(run))
        return dequantize_experts(packed, state, run)

    monkeypatch.setattr(experts, "dequantize_experts", noting)
    inputs = (torch.randn(3, 64), torch.tensor([[3, 0], [2, 3], [0, 2]]), torch.rand(3, 2))
    torch.testing.assert_close(few(*inputs), whole(*inputs))
    assert asked == [[0], [2], [0], [2], [3], [3]]
