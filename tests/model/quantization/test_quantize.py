"""4-bit weights against the format's own definition."""

import pytest
import torch
from bitsandbytes.functional import dequantize_blockwise

from qlora_dist.model.quantization.quantize import BLOCK_SIZE, Alone, dequantize, quantize


@pytest.mark.parametrize("shape", [(32, 16), (3, 32), (64, 96), (8, 72), (2, 8, 96), (4, 128)], ids=str)
def test_a_width_that_the_blocks_dont_divide_is_dequantised_right(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    read = lambda start, stop: weight.view(-1)[start:stop]  # noqa: E731
    packed, state = quantize(read, weight.shape, "nf4", torch.float32, torch.device("cpu"), Alone())
    pairs = packed.view(torch.uint8).flatten().long()
    values = state.code[torch.stack([pairs >> 4, pairs & 15], dim=1).flatten()]
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset
    expected = values * scales.repeat_interleave(BLOCK_SIZE)[: weight.numel()]
    torch.testing.assert_close(dequantize(packed, state), expected.view(shape))
