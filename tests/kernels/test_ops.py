"""Each fused function against the same arithmetic written plainly, in outputs and gradients."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from qlora_dist.kernels.head import LMHeadOptions, LMHeadWeights, head_log_probs
from qlora_dist.kernels.layers import TorchGatedActivation, apply_rotary, rms_norm
from qlora_dist.kernels.lora import LoraWeights, StackedLoraCache, gated_mlp, lora_linear, lora_linears


@pytest.fixture(autouse=True, params=[False, True], ids=["torch", "onednn"])
def _seeded_with_either_kernel(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr("qlora_dist.kernels.layers.FLOAT32_BY_ONEDNN", request.param)
    torch.manual_seed(0)


def leaf(*shape):
    return (torch.randn(*shape) / 3).requires_grad_()


def assert_same(fused, plain, leaves):
    probe = torch.randn_like(plain)
    torch.testing.assert_close(fused, plain, rtol=1e-5, atol=1e-5)
    gradients = [torch.autograd.grad(output, leaves, probe, retain_graph=True) for output in (fused, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def layer(inputs, outputs, adapted=True):
    weight = torch.randn(outputs, inputs) / 3
    adapter = (leaf(4, inputs), leaf(outputs, 4), 0.7) if adapted else ()
    return LoraWeights(lambda: weight, torch.randn(outputs), *adapter)


def plainly(inputs, layer, dropped=None):
    outputs = F.linear(inputs, layer.weight(), layer.bias)
    if layer.down is None:
        return outputs
    return outputs + layer.scale * F.linear(
        F.linear(inputs if dropped is None else dropped, layer.down), layer.up
    )


@pytest.mark.parametrize("has_dropout", [False, True])
def test_lora_linear(has_dropout):
    inputs, one = leaf(2, 5, 8), layer(8, 12)
    dropped = F.dropout(inputs, 0.5) if has_dropout else None
    assert_same(lora_linear(inputs, one, dropped), plainly(inputs, one, dropped), [inputs, one.down, one.up])


@pytest.mark.parametrize("adapted", [(True, True, True), (True, False, True), (False, False, False)])
def test_layers_that_share_an_input(adapted):
    inputs = leaf(1, 7, 8)
    layers = [layer(8, width, on) for width, on in zip((12, 4, 4), adapted, strict=True)]
    layers[0] = layers[0]._replace(scale=1.9)
    adapters = [tensor for one in layers for tensor in (one.down, one.up) if tensor is not None]
    fused, plain = lora_linears(inputs, layers), [plainly(inputs, one) for one in layers]
    assert_same(torch.cat(fused, -1), torch.cat(plain, -1), [inputs, *adapters])


def test_the_rotary_step():
    states, angles = leaf(2, 7, 3, 8), torch.randn(2, 7, 4).repeat(1, 1, 2)
    plain, _ = apply_rotary_pos_emb(states, states, angles.cos(), angles.sin(), unsqueeze_dim=2)
    assert_same(apply_rotary(states, angles.cos(), angles.sin()), plain, [states])


def test_a_frozen_input_costs_no_second_dequantisation():
    calls = []
    one = layer(8, 12)
    lora_linear(
        torch.randn(5, 8), one._replace(weight=lambda: calls.append(1) or one.weight())
    ).sum().backward()
    assert len(calls) == 1 and one.down.grad.abs().sum() > 0


def test_adapters_are_cast_once_while_they_are_unchanged_and_anew_afterwards():
    inputs, one, stacks = leaf(5, 8), layer(8, 12), StackedLoraCache()
    with stacks.caching():
        assert stacks.get_stacked([one], torch.float32) is stacks.get_stacked([one], torch.float32)
        assert_same(lora_linear(inputs, one, None, stacks), plainly(inputs, one), [inputs, one.down, one.up])
    one.down.data.mul_(2)  # As DeepSpeed and bitsandbytes step: torch counts no new version.
    with stacks.caching():
        assert_same(lora_linear(inputs, one, None, stacks), plainly(inputs, one), [inputs, one.down, one.up])


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("adapted", [(True, True, True), (False, True, False), (False, False, False)])
def test_gated_mlp(adapted, activation):
    inputs = leaf(1, 7, 8)
    gate, value, output = layers = [
        layer(*shape, on) for shape, on in zip([(8, 12), (8, 12), (12, 8)], adapted, strict=True)
    ]
    plain = plainly(
        ACT2FN[activation.replace("tanh", "pytorch_tanh")](plainly(inputs, gate)) * plainly(inputs, value),
        output,
    )
    adapters = [tensor for one in layers for tensor in (one.down, one.up) if tensor is not None]
    assert_same(gated_mlp(inputs, layers, TorchGatedActivation(activation)), plain, [inputs, *adapters])


def test_rms_norm():
    inputs, weight = leaf(1, 7, 16), torch.randn(16)
    plain = inputs * (inputs.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * weight
    assert_same(rms_norm(inputs, weight, 1e-3), plain, [inputs])


def head_loss(hidden, targets, head, options):
    return -head_log_probs(
        hidden, targets, head, dataclasses.replace(options, has_uniform_token_weights=True)
    ).sum()


def plain_head_loss(hidden, targets, weight, bias, scale=1.0, softcap=None):
    logits = F.linear(hidden, weight.float(), bias) * scale
    return F.cross_entropy(
        softcap * (logits / softcap).tanh() if softcap else logits, targets, reduction="sum"
    )


def once(fused, plain, leaves):
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(0.3 * loss, leaves) for loss in (fused, plain)))


@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.5, None), (2.0, 1.5)])
def test_the_head_in_chunks(scale, softcap, monkeypatch):
    monkeypatch.setattr("qlora_dist.kernels.head._CACHED_LOGITS", 90)
    hidden, weight, bias, targets = leaf(11, 8), leaf(30, 8), leaf(30), torch.randint(30, (11,))
    fused = head_loss(
        hidden, targets, LMHeadWeights(weight, bias), LMHeadOptions(torch.float32, 4, scale, softcap)
    )
    once(fused, plain_head_loss(hidden, targets, weight, bias, scale, softcap), [hidden, weight, bias])


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_the_head_in_slices_of_the_vocabulary(scale, monkeypatch):
    monkeypatch.setattr("qlora_dist.kernels.head.SLICE_ROWS", 10)
    monkeypatch.setattr("qlora_dist.kernels.head.STREAMED_TOKENS", 4)
    monkeypatch.setattr("qlora_dist.kernels.head._raw_logits", None)
    # The last slice has one row, and it is a target.
    hidden, weight, targets = (
        leaf(11, 8),
        9 * torch.randn(31, 8).bfloat16(),
        torch.tensor([30, 0, *range(6, 24, 2)]),
    )
    options = LMHeadOptions(torch.float32, 4, scale, may_stream=True)
    plain = -F.cross_entropy(F.linear(hidden, weight.float()) * scale, targets, reduction="none")
    assert_same(head_log_probs(hidden, targets, LMHeadWeights(weight), options), plain, [hidden])


def test_in_bfloat16_a_nearly_sure_token_keeps_its_small_gradient():
    weight = torch.randn(3000, 64).bfloat16()
    hidden, targets = (weight[:5].float() / 3).bfloat16().float().requires_grad_(), torch.arange(5)
    fused = head_loss(
        hidden, targets, LMHeadWeights(weight), LMHeadOptions(torch.bfloat16, 4, may_stream=True)
    )
    exact = F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="sum")
    found, expected = (torch.autograd.grad(loss, hidden)[0] for loss in (fused, exact))
    assert exact / 5 < 0.02 and ((found - expected).norm(dim=1) < 0.1 * expected.norm(dim=1)).all()


def test_a_narrow_head_with_trained_rows(monkeypatch):
    monkeypatch.setattr("qlora_dist.kernels.head._UPCAST_ELEMENTS", 56)
    monkeypatch.setattr("qlora_dist.kernels.head._CACHED_LOGITS", 90)
    hidden, weight, rows, ids = leaf(11, 8), torch.randn(30, 8).bfloat16(), leaf(2, 8), torch.tensor([3, 29])
    targets = torch.tensor([3, 29, *range(9)])
    fused = head_loss(
        hidden, targets, LMHeadWeights(weight, None, rows, ids), LMHeadOptions(torch.float32, 4)
    )
    once(
        fused, plain_head_loss(hidden, targets, weight.float().index_copy(0, ids, rows), None), [hidden, rows]
    )


def test_a_filler_has_a_loss_of_zero_and_still_reaches_its_inputs():
    hidden = leaf(2, 8)
    loss = head_loss(
        hidden[:0],
        torch.zeros(0, dtype=torch.long),
        LMHeadWeights(torch.randn(30, 8)),
        LMHeadOptions(torch.float32, 4),
    )
    loss.backward()
    assert loss == 0 and not hidden.grad.any()


@pytest.mark.parametrize("trains_head", [False, True])
def test_each_token_may_have_a_weight_of_its_own(trains_head):
    hidden, rows, ids, targets = (
        leaf(11, 8),
        leaf(2, 8),
        torch.tensor([3, 29]),
        torch.tensor([3, 29, *range(9)]),
    )
    head = (
        LMHeadWeights(leaf(30, 8), leaf(30), rows, ids) if trains_head else LMHeadWeights(torch.randn(30, 8))
    )
    weight = head.weight.index_copy(0, ids, rows) if trains_head else head.weight
    plain = -F.cross_entropy(F.linear(hidden, weight, head.bias), targets, reduction="none")
    fused = head_log_probs(hidden, targets, head, LMHeadOptions(torch.float32, 4))
    assert_same(fused, plain, [hidden, *head[:3]] if trains_head else [hidden])


@pytest.mark.parametrize("may_stream", [False, True])
@pytest.mark.parametrize("trains_head", [False, True])
def test_the_head_serves_a_loss_that_is_not_linear_in_the_log_probabilities(trains_head, may_stream):
    hidden, weight, targets = leaf(11, 8), leaf(30, 8).requires_grad_(trains_head), torch.randint(30, (11,))
    advantages = torch.randn(11) * (torch.arange(11) % 3 > 0)

    def clipped_loss(log_probs):
        return ((log_probs + 3.4).exp().clamp(0.8, 1.2) * advantages).sum() + log_probs[:4].sum().square()

    options = LMHeadOptions(torch.float32, 4, may_stream=may_stream)
    fused = head_log_probs(hidden, targets, LMHeadWeights(weight), options)
    plain = -F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    assert_same(clipped_loss(fused), clipped_loss(plain), [hidden, weight][: 1 + trains_head])
