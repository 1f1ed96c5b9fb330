"""The rules of a GPU, which the other tests rely on. On a real GPU this shows that the emulator has them right.

If these fail after an upgrade of torch, mend tests/gpu/emulator/ before you look at any other failure.
"""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from tests.gpu import emulator
from tests.gpu.devices import ARE_REAL

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# Dense attention is emulated as torch 2.11 to 2.13 have it. Later releases refuse less.
KERNELS_ARE_AS_EMULATED = not ARE_REAL or torch.__version__ < "2.14"


def gradients_are_those_of_the_cpu():
    results = []
    for device in ("cpu", "cuda"):
        weight = torch.linspace(-1, 1, 32).view(4, 8).to(device).requires_grad_()
        F.silu(weight @ weight.T).logsumexp(1).sum().backward()
        assert weight.grad.device.type == device
        results.append(weight.grad.cpu())
    torch.testing.assert_close(*results)


def devices_do_not_mix():
    on_gpu = torch.ones(3, device="cuda")
    assert (on_gpu + torch.tensor(2.0)).tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())
    with pytest.raises(TypeError):
        on_gpu.numpy()


def there_are_only_so_many_gpus():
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
        "copy to the GPU": (lambda: torch.tensor([1, 2], device="cuda"), 1),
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
    if not ARE_REAL:  # A real GPU would be left unusable.
        with pytest.raises(RuntimeError, match="illegal memory access"):
            tensor.sum()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")


def the_attention_kernel_equals_the_dense_one():
    from torch.nn.attention.varlen import varlen_attn

    if torch.cuda.get_device_capability() < (8, 0):
        return
    inputs = torch.randn(3, 12, 2, 16, generator=torch.Generator().manual_seed(0)).half()
    on_gpu, on_cpu = inputs.cuda().requires_grad_(), inputs.float().requires_grad_()
    starts = torch.tensor([0, 5, 12], dtype=torch.int32, device="cuda")
    packed = varlen_attn(*on_gpu, starts, starts, 7, 7, window_size=(-1, 0))
    parts = on_cpu.transpose(1, 2).split([5, 7], dim=2)
    dense = torch.cat([F.scaled_dot_product_attention(*part, is_causal=True) for part in parts], dim=1)
    for output in (packed, dense):
        output.float().square().sum().backward()
    torch.testing.assert_close(packed.cpu().float(), dense.transpose(0, 1), atol=5e-3, rtol=0)
    torch.testing.assert_close(on_gpu.grad.cpu().float(), on_cpu.grad, atol=3e-2, rtol=0)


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


def a_division_by_a_number_is_a_product():
    numbers = torch.arange(1000.0)
    product = numbers * torch.tensor(127.0).reciprocal()
    assert (numbers.cuda() / 127).cpu().equal(product) and not (numbers / 127).equal(product)


def integers_have_no_matrix_product():
    square = torch.ones(8, 8, dtype=torch.int64, device="cuda")
    for left, right in ((square, square), (square, square[0]), (square[0], square[0])):
        with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
            left @ right


def only_pinned_memory_is_pinned_and_it_is_rounded_up():
    torch.ones(1, device="cuda")
    torch.ones(1).pin_memory()  # Before the first block there are no figures.
    before = torch.cuda.host_memory_stats()["active_bytes.current"]
    plain = torch.zeros(5 << 20, dtype=torch.uint8)
    pinned = plain.pin_memory()
    assert pinned[9:].is_pinned() and not plain.is_pinned()
    assert torch.cuda.host_memory_stats()["active_bytes.current"] - before == 8 << 20


def _keep_the_gpu_busy():
    if ARE_REAL:
        torch.cuda._sleep(10**9)  # About half a second.


def a_copy_to_pinned_memory_arrives_only_when_the_host_waits():
    on_gpu, pinned, plain = torch.ones(4, device="cuda"), torch.zeros(4).pin_memory(), torch.zeros(4)
    event = torch.cuda.Event()
    for wait in (torch.cuda.synchronize, event.synchronize):
        pinned.zero_()
        _keep_the_gpu_busy()
        pinned.copy_(on_gpu, non_blocking=True)
        event.record()
        assert pinned.sum() == 0
        wait()
        assert pinned.sum() == 4
    _keep_the_gpu_busy()
    assert plain.copy_(on_gpu, non_blocking=True).sum() == 4


def a_copy_from_pinned_memory_races_with_the_host():
    on_gpu, pinned = torch.ones(4, device="cuda"), torch.ones(4).pin_memory()
    _keep_the_gpu_busy()
    on_gpu.copy_(pinned, non_blocking=True)
    pinned.fill_(2)
    if ARE_REAL:
        assert on_gpu.tolist() == [2] * 4
    else:
        with pytest.raises(RuntimeError, match="overwritten before the host had waited"):
            on_gpu.tolist()


def _heads(count, tokens, size=16, dtype=torch.float16, seed=0):
    return torch.randn(2, count, tokens, size, generator=torch.Generator().manual_seed(seed)).to(
        "cuda", dtype
    )


def dense_attention_takes_the_kernel_that_fits():
    torch.backends.cuda.enable_cudnn_sdp(False)
    efficient, unfused = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
    is_ampere = torch.cuda.get_device_capability() >= (8, 0)
    flash = is_ampere and SDPBackend.FLASH_ATTENTION
    four, two, mask = _heads(4, 8), _heads(2, 8), torch.ones(8, 8, dtype=torch.bool, device="cuda").tril()
    cases = {
        "plain": (flash or efficient, [four] * 3, {"is_causal": True}),
        "bfloat16": (flash or unfused, [four.bfloat16()] * 3, {}),
        "float32": (efficient, [four.float()] * 3, {}),
        "a mask": (efficient, [four, four, four, mask], {}),
        "a mask with gaps": (unfused, [four, four, four, mask.T], {}),
        "grouped heads": (flash or unfused, [four, two, two], {"enable_gqa": True}),
        "fewer queries": (efficient, [four[:, :, :3], four, four], {"is_causal": True}),
        "large heads": (efficient, [_heads(4, 8, 512)] * 3, {}),
        "odd heads": (flash or unfused, [_heads(4, 8, 12)] * 3, {}),
        "odd heads and a mask": (unfused, [*[_heads(4, 8, 12)] * 3, mask], {}),
    }
    if KERNELS_ARE_AS_EMULATED:
        cases["no rows"] = unfused, [four[0]] * 3, {}
        cases["grouped heads and a mask"] = unfused, [four, two, two, mask], {"enable_gqa": True}
    chosen = {name: SDPBackend(torch._fused_sdp_choice(*it[1], **it[2])) for name, it in cases.items()}
    assert chosen == {name: it[0] for name, it in cases.items()}


def dense_attention_equals_the_cpus():
    torch.backends.cuda.enable_cudnn_sdp(False)
    bias = _heads(4, 9, 9, seed=3)
    for key_heads, extra, options in ((2, [], {"is_causal": True, "enable_gqa": True}), (4, [bias], {})):
        inputs = [_heads(4, 9), _heads(key_heads, 9, seed=1), _heads(key_heads, 9, seed=2), *extra]
        results = []
        for tensors in (inputs, [tensor.cpu().float() for tensor in inputs]):
            tensors = [tensor.detach().requires_grad_() for tensor in tensors]
            output = F.scaled_dot_product_attention(*tensors, scale=0.3, **options)
            grads = torch.autograd.grad(output.float().square().sum(), tensors)
            results.append([tensor.detach().cpu().float() for tensor in (output, *grads)])
        torch.testing.assert_close(*results, atol=3e-2, rtol=0)


def attention_drops_the_same_weights_in_both_passes():
    torch.backends.cuda.enable_cudnn_sdp(False)
    for dtype in (torch.float16, torch.float32):
        query = _heads(2, 16, dtype=dtype) * 0
        value = torch.eye(16, dtype=dtype, device="cuda").repeat(2, 2, 1, 1).requires_grad_()
        weights = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
        assert weights.unique().tolist() == [0, 2 / 16]
        weights.sum().backward()
        torch.testing.assert_close(value.grad[..., 0], weights.detach().sum(2))


def masked_attention_has_its_own_layout_and_limits():
    torch.backends.cuda.enable_cudnn_sdp(False)
    heads = _heads(4, 8, dtype=torch.float32)
    mask = torch.zeros(8, 8, device="cuda")
    mask[0] = torch.finfo(torch.float32).min
    output = F.scaled_dot_product_attention(heads, heads, heads, mask)
    assert output.transpose(1, 2).is_contiguous()
    assert not output[:, :, 0].any(), "a query that sees nothing gives zeros, where a CPU gives the mean"
    with pytest.raises(RuntimeError, match="invalid dtype for bias"):
        F.scaled_dot_product_attention(*[heads.half()] * 3, mask)
    if torch.cuda.get_device_capability() >= (8, 0) and KERNELS_ARE_AS_EMULATED:
        with pytest.raises(RuntimeError, match=r"no kernel found|not correctly aligned"):
            F.scaled_dot_product_attention(*[_heads(4, 8, 17, torch.float32)[..., :16]] * 3, mask)


def a_lone_last_query_with_shared_keys_reads_the_masks_first_row():
    torch.backends.cuda.enable_cudnn_sdp(False)

    def wrong_queries(tokens, size, prepare=lambda tensor: tensor):
        query = _heads(4, tokens, size)
        key, value = (prepare(_heads(1, tokens, size, seed=seed).expand_as(query)) for seed in (1, 2))
        mask = torch.ones(tokens, tokens, dtype=torch.bool).tril()
        output = F.scaled_dot_product_attention(query, key, value, mask.cuda())
        expected = F.scaled_dot_product_attention(*(it.cpu().float() for it in (query, key, value)), mask)
        return ((output.cpu() - expected).abs().amax((0, 1, 3)) > 0.05).nonzero().flatten().tolist()

    if KERNELS_ARE_AS_EMULATED:
        assert [wrong_queries(65, 64), wrong_queries(33, 256)] == [[64], [32]]
    assert not wrong_queries(33, 64) + wrong_queries(66, 64)
    assert not wrong_queries(65, 64, torch.Tensor.contiguous) + wrong_queries(
        65, 64, torch.Tensor.requires_grad_
    )


def the_variable_length_kernel_checks_its_arguments():
    from torch.nn.attention.varlen import varlen_attn

    if torch.cuda.get_device_capability() < (8, 0):
        return
    heads = _heads(8, 2)[0]
    starts = torch.tensor([0, 4, 8], dtype=torch.int32, device="cuda")
    refused = [
        (heads.float(), starts, starts),
        (heads[..., :12].contiguous(), starts, starts),
        (heads[..., ::2], starts, starts),
        (heads, starts.long(), starts.long()),
        (heads, starts[::2], starts[::2]),
        (heads, starts, starts[:2]),
        (heads, starts.cpu(), starts.cpu()),
    ]
    torch.backends.cuda.enable_cudnn_sdp(False)
    for tensor, *bounds in refused:
        with pytest.raises(RuntimeError):
            varlen_attn(tensor, tensor, tensor, *bounds, 8, 8, window_size=(-1, 0))


def a_grouped_product_gives_an_empty_group_no_gradient():
    if torch.cuda.get_device_capability() < (8, 0):
        return
    flat = torch.ones(1 + 16 * 16, dtype=torch.bfloat16, device="cuda")
    weights = torch.ones(3, 16, 16, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    ends = torch.tensor([5, 5, 16], dtype=torch.int32, device="cuda")
    product = F.grouped_mm(flat[:-1].view(16, 16), weights.mT, offs=ends)
    product.backward(torch.ones_like(product))
    assert [group.unique().tolist() for group in weights.grad] == [[5], [0], [11]]
    with pytest.raises(RuntimeError, match="aligned to 16 bytes"):
        F.grouped_mm(flat[1:].view(16, 16), weights.mT, offs=ends)


def nccl_refuses_what_gloo_would_take():
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    square = torch.ones(4, 4, dtype=torch.int32, device="cuda")
    dist.all_reduce(square)
    dist.all_gather([torch.empty_like(square).T], square)
    for collective in (dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0)):
        with pytest.raises(ValueError, match="contiguous"):
            collective(square.T)
    with pytest.raises((TypeError, RuntimeError), match=r"data type|scalar type"):
        dist.all_reduce(square.short())
    with pytest.raises(ValueError, match="Cannot use"):
        dist.all_reduce(square, dist.ReduceOp.BXOR)
    dist.destroy_process_group()


def gloo_gathers_on_a_gpu_but_not_coalesced():
    dist.init_process_group("cpu:gloo,cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    own, whole = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    dist.all_gather([whole], own)
    assert whole.equal(own)
    if not ARE_REAL:  # There the process would crash.
        with pytest.raises(RuntimeError, match="gloo has no CUDA code"):
            torch.ops._c10d_functional.all_gather_into_tensor(own, 1, dist.group.WORLD.group_name)
    dist.destroy_process_group()


def bitsandbytes_reads_scales_by_their_address():
    from bitsandbytes import functional as bnb

    weight = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    expected = bnb.dequantize_4bit(codes, state)

    def dequantized(scales):
        return torch.ops.bitsandbytes.dequantize_4bit(
            codes.cuda(), scales, 64, "nf4", (4, 64), torch.float32
        ).cpu()

    scales = state.absmax.cuda()
    torch.testing.assert_close(dequantized(scales), expected)
    for misread in (torch.stack([scales, -scales], 1)[:, 0], scales.double()):
        if ARE_REAL:
            assert not torch.allclose(dequantized(misread), expected)
        else:
            with pytest.raises(RuntimeError, match="would misread"):
                dequantized(misread)


@pytest.mark.parametrize(
    "rule",
    [
        gradients_are_those_of_the_cpu,
        devices_do_not_mix,
        there_are_only_so_many_gpus,
        autocast_has_the_rules_of_cuda,
        syncs_are_reported,
        memory_is_counted_and_ends,
        the_attention_kernel_equals_the_dense_one,
        only_the_fused_copy_of_16_bit_floats_rewrites_nans,
        a_division_by_a_number_is_a_product,
        integers_have_no_matrix_product,
        only_pinned_memory_is_pinned_and_it_is_rounded_up,
        a_copy_to_pinned_memory_arrives_only_when_the_host_waits,
        a_copy_from_pinned_memory_races_with_the_host,
        dense_attention_takes_the_kernel_that_fits,
        dense_attention_equals_the_cpus,
        attention_drops_the_same_weights_in_both_passes,
        masked_attention_has_its_own_layout_and_limits,
        a_lone_last_query_with_shared_keys_reads_the_masks_first_row,
        the_variable_length_kernel_checks_its_arguments,
        a_grouped_product_gives_an_empty_group_no_gradient,
        nccl_refuses_what_gloo_would_take,
        gloo_gathers_on_a_gpu_but_not_coalesced,
        bitsandbytes_reads_scales_by_their_address,
    ],
)
def test_the_card_keeps_a_rule(gpus, rule):
    small = emulator.GPU("emulated small GPU", (9, 0), 2**24)
    failure = gpus.call(rule, gpu=small, count=2)
    culprit = "this GPU" if ARE_REAL else f"the emulator, which torch {torch.__version__} has broken,"
    assert failure is None, f"{culprit} doesn't keep the rule:\n{failure}"
