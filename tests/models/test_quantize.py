"""4-bit weights against the format's own definition."""

import contextlib
import sys

import pytest
import torch
from bitsandbytes import functional as bnb
from peft import LoraConfig
from transformers import AutoConfig

from qlora_dist.errors import InputError
from qlora_dist.models.lora import wrap_with_peft
from qlora_dist.models.quant_formats import BLOCK_SIZE, dequantize, is_unsafe_for_bnb_matmul, quantize_int8
from qlora_dist.models.quantize import SingleRankGroup, check_bnb_optimizer_size, quantize
from qlora_dist.models.skeleton import build_empty_model

CPU = torch.device("cpu")


def random_weight(shape, dtype=torch.float32):
    """Its rows differ in size, as real ones do, and the first is blank."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator) * torch.rand((*shape[:-1], 1), generator=generator)
    weight[0] = 0
    return weight.to(dtype)


def reading(weight):
    return lambda start, stop: weight.view(-1)[start:stop]


@pytest.mark.parametrize("shape", [(32, 16), (3, 32), (64, 96), (8, 72), (2, 8, 96), (4, 128)], ids=str)
def test_a_width_that_the_blocks_dont_divide_is_dequantised_right(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    packed, state = quantize(reading(weight), weight.shape, "nf4", torch.float32, CPU, SingleRankGroup())
    pairs = packed.view(torch.uint8).flatten().long()
    values = state.code[torch.stack([pairs >> 4, pairs & 15], dim=1).flatten()]
    scales = bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset
    expected = values * scales.repeat_interleave(BLOCK_SIZE)[: weight.numel()]
    torch.testing.assert_close(dequantize(packed, state), expected.view(shape))


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("shape", [(5, 512, 128), (1031, 328)], ids=str)
def test_a_weight_too_large_for_one_call_is_dequantised_in_slices(shape, nested, monkeypatch):
    weight = random_weight(shape, torch.bfloat16)
    packed, state = bnb.quantize_4bit(weight.flatten(), quant_type="nf4", compress_statistics=nested)
    whole = bnb.dequantize_4bit(packed, state).view(shape)
    state.shape, sizes, real = weight.shape, [], bnb.dequantize_4bit

    def counting(codes, part):
        sizes.append(part.shape.numel())
        return real(codes, part)

    monkeypatch.setattr("qlora_dist.models.quant_formats.BNB_MAX_ELEMENTS", 2**18)
    monkeypatch.setattr(bnb, "dequantize_4bit", counting)
    assert dequantize(packed, state).equal(whole)
    assert max(sizes) <= 2**18 < sum(sizes) == weight.numel()
    assert is_unsafe_for_bnb_matmul(state)


@pytest.mark.parametrize(("kind", "dtype"), [("nf4", torch.bfloat16), ("fp4", torch.float16)])
def test_any_number_of_threads_gives_what_bitsandbytes_gives_in_one(kind, dtype):
    weight = random_weight((2100, 1024), dtype)  # Enough scales for torch to share their sum among threads.
    codes, expected = bnb.quantize_4bit(weight, quant_type=kind, compress_statistics=True)
    torch.set_num_threads(3)
    try:
        packed, state = quantize(reading(weight), weight.shape, kind, dtype, CPU, SingleRankGroup())
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    assert packed.view(torch.uint8).flatten().equal(codes.flatten())
    torch.testing.assert_close(state.as_dict(packed=True), expected.as_dict(packed=True), rtol=0, atol=0)


def test_int8_has_the_codes_that_bitsandbytes_gives_on_a_cpu():
    weight = random_weight((300, 512), torch.bfloat16)
    codes, maxima, _ = bnb.int8_vectorwise_quant(weight.half())
    packed, state = quantize_int8(reading(weight), weight.shape, torch.float32, CPU)
    assert packed.view(torch.int8).view(weight.shape).equal(codes)
    assert dequantize(packed, state).equal(codes * (maxima[:, None] / 127))


def test_a_bitsandbytes_that_fails_to_import_gets_its_fix(llama, tmp_path, monkeypatch):
    skeleton = build_empty_model(AutoConfig.from_pretrained(llama), torch.float32)
    (tmp_path / "bitsandbytes.py").write_text("raise RuntimeError('no ROCm library')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    with pytest.raises(InputError, match=r"(?s)no ROCm library.*pip uninstall bitsandbytes"):
        wrap_with_peft(skeleton, LoraConfig(target_modules=["q_proj"]))


@pytest.mark.parametrize(
    ("sizes", "zero_stage", "ranks", "fits"),
    [
        ([2**30] * 8, 0, 1, True),
        ([2**31], 0, 8, False),
        ([2**30] * 8, 2, 2, False),
        ([2**30] * 8, 2, 8, True),
        ([2**30] * 8, 3, 2, True),
        ([2**33], 3, 2, False),
    ],
)
def test_no_optimizer_of_bitsandbytes_gets_more_than_it_can_count(sizes, zero_stage, ranks, fits):
    model = torch.nn.ParameterList(torch.empty(size, device="meta") for size in sizes)
    with contextlib.nullcontext() if fits else pytest.raises(InputError, match="counts only to"):
        check_bnb_optimizer_size(model, "paged_adamw_32bit", zero_stage, ranks)
