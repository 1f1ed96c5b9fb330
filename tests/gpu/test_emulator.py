"""The rules of a card, which the other tests rely on. On a real card this shows that the emulator has them right.

If these fail after an upgrade of torch, mend tests/gpu/emulator/ before you look at any other failure.
"""

import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.gpu import emulator
from tests.gpu.cards import ARE_REAL

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def gradients_are_those_of_the_cpu():
    results = []
    for device in ("cpu", "cuda"):
        weight = torch.linspace(-1, 1, 32).view(4, 8).to(device).requires_grad_()
        F.silu(weight @ weight.T).logsumexp(1).sum().backward()
        assert weight.grad.device.type == device
        results.append(weight.grad.cpu())
    torch.testing.assert_close(*results)


def devices_do_not_mix():
    on_card = torch.ones(3, device="cuda")
    assert (on_card + torch.tensor(2.0)).tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        on_card + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())
    with pytest.raises(TypeError):
        on_card.numpy()


def there_are_only_so_many_cards():
    last = torch.cuda.device_count() - 1
    torch.cuda.set_device(last)
    assert torch.ones(1, device="cuda").device == torch.device("cuda", last)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(last + 1)


def autocast_has_the_rules_of_cuda():
    square = torch.ones(8, 8, device="cuda")
    with torch.autocast("cuda", torch.float16):
        product = square @ square
        assert product.dtype == torch.float16
        assert {product.softmax(1).dtype, F.layer_norm(product, (8,)).dtype} == {torch.float32}


def syncs_are_reported():
    numbers = torch.arange(4.0, device="cuda")
    on_host = torch.ones(4).pin_memory()
    actions = {
        "item": (lambda: numbers[0].item(), 1),
        "copy to the host": (numbers.cpu, 1),
        "copy to the card": (lambda: torch.tensor([1, 2], device="cuda"), 1),
        "mask": (lambda: numbers[numbers > 1], 1),
        "unblocked copy": (lambda: on_host.to("cuda", non_blocking=True), 0),
        "arithmetic": (lambda: numbers.square().sum(), 0),
    }
    torch.cuda.set_sync_debug_mode("warn")
    for name, (action, expected) in actions.items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            action()
        assert sum("synchronizing" in str(each.message) for each in caught) == expected, name


def memory_is_counted_and_ends():
    before = torch.cuda.memory_allocated()
    tensor = torch.zeros(2**20, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() == before + 2**20
    tensor.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before
    if not ARE_REAL:  # A real card would be left unusable.
        with pytest.raises(RuntimeError, match="illegal memory access"):
            tensor.sum()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")


def the_attention_kernel_equals_the_dense_one():
    from torch.nn.attention.varlen import varlen_attn

    if torch.cuda.get_device_capability() < (8, 0):
        return
    inputs = torch.randn(3, 12, 2, 16, generator=torch.Generator().manual_seed(0)).half()
    on_card, on_cpu = inputs.cuda().requires_grad_(), inputs.float().requires_grad_()
    starts = torch.tensor([0, 5, 12], dtype=torch.int32, device="cuda")
    packed = varlen_attn(*on_card, starts, starts, 7, 7, window_size=(-1, 0))
    parts = on_cpu.transpose(1, 2).split([5, 7], dim=2)
    dense = torch.cat([F.scaled_dot_product_attention(*part, is_causal=True) for part in parts], dim=1)
    for output in (packed, dense):
        output.float().square().sum().backward()
    torch.testing.assert_close(packed.cpu().float(), dense.transpose(0, 1), atol=5e-3, rtol=0)
    torch.testing.assert_close(on_card.grad.cpu().float(), on_cpu.grad, atol=3e-2, rtol=0)


def only_the_fused_copy_of_16_bit_floats_rewrites_nans():
    bits = torch.arange(-(2**15), 2**15).to(torch.int16)

    def copied(source, *other_pair):
        target = torch.zeros(source.shape, dtype=source.dtype, device="cuda")
        torch._foreach_copy_([target, *other_pair[:1]], [source, *other_pair[1:]])
        return target.cpu().view(torch.int16)

    for dtype in (torch.bfloat16, torch.float16):
        nan = 0x7FC0 if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0) else 0x7FFF
        floats = bits.view(dtype).cuda()
        assert copied(floats).equal(bits.masked_fill(bits.view(dtype).isnan(), nan)), dtype
        kept = {
            "from the host": copied(floats.cpu()),
            "with gaps": copied(torch.stack([bits, bits], 1).cuda().view(dtype)[:, 0]),
            "beside another type": copied(floats, *torch.zeros(2, 4, device="cuda")),
            "as bytes": copied(floats.view(torch.uint8)),
            "as float32": copied(floats.view(torch.float32)),
            "by copy_": torch.empty_like(floats).copy_(floats).cpu().view(torch.int16),
            "by cat": torch.cat(floats.chunk(2)).cpu().view(torch.int16),
        }
        assert not [way for way, result in kept.items() if not result.equal(bits)], dtype


@pytest.mark.parametrize(
    "rule",
    [
        gradients_are_those_of_the_cpu,
        devices_do_not_mix,
        there_are_only_so_many_cards,
        autocast_has_the_rules_of_cuda,
        syncs_are_reported,
        memory_is_counted_and_ends,
        the_attention_kernel_equals_the_dense_one,
        only_the_fused_copy_of_16_bit_floats_rewrites_nans,
    ],
)
def test_the_card_keeps_a_rule(cards, rule):
    small = emulator.Card("emulated small card", (9, 0), 2**24)
    failure = cards.call(rule, card=small, count=2)
    culprit = "this card" if ARE_REAL else f"the emulator, which torch {torch.__version__} has broken,"
    assert failure is None, f"{culprit} doesn't keep the rule:\n{failure}"
