"""Attention over a forest of segments, against dense attention over each example alone."""

import pytest
import torch

from qlora_dist.kernels.attention import AttentionOptions, Segments, append_attention_sinks
from qlora_dist.kernels.registry import Kernel, attend

BLOCKWISE = frozenset({Kernel.BLOCKWISE_ATTENTION})
FLAT, ONE_PREFIX, TREE = [-1, -1, -1, -1], [-1, 0, 0, 0], [-1, 0, 1, 0]


def inputs(tokens, dtype=torch.float32, spread=1 / 3):
    torch.manual_seed(0)
    return [(spread * torch.randn(1, heads, tokens, 8)).to(dtype).requires_grad_() for heads in (4, 2, 2)]


def plain_attention(query, key, value, lengths, parents, options, sinks=None):
    own = torch.arange(sum(lengths)).split(lengths)
    seen, outputs = [], []
    for positions, parent in zip(own, parents, strict=True):
        seen.append(torch.cat([seen[parent], positions]) if parent >= 0 else positions)
        keys, values = (it[:, :, seen[-1]].repeat_interleave(2, dim=1) for it in (key, value))
        scores = query[:, :, positions] @ keys.mT * options.scale
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        if options.key_bias is not None:
            scores = scores + options.key_bias[..., : len(seen[-1])]
        places = torch.arange(len(seen[-1]))
        distance = places[-len(positions) :, None] - places
        hidden = (distance < 0) | (distance >= (options.window or 10**6))
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
        outputs.append(scores.softmax(-1)[..., : len(places)] @ values)
    return torch.cat(outputs, dim=2).transpose(1, 2)


def fast_attention(tensors, lengths, parents, options, kernels=BLOCKWISE):
    return attend(*tensors, Segments(lengths, parents, torch.device("cpu")), options, kernels)


def with_gradients(output, tensors):
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [output, *torch.autograd.grad(output, tensors, upstream.to(output.dtype))]


@pytest.mark.parametrize("parents", [FLAT, ONE_PREFIX, TREE], ids=["flat", "prefix", "tree"])
@pytest.mark.parametrize(
    ("lengths", "extra", "kernels"),
    [
        ([9, 70, 1, 430], {}, BLOCKWISE),
        ([9, 70, 1, 130], {}, frozenset()),
        ([9, 1030, 5, 2], {}, BLOCKWISE),
        ([9, 20, 3, 11], {"window": 6}, BLOCKWISE),
        ([9, 20, 3, 11], {"softcap": 0.1, "window": 12}, BLOCKWISE),
        ([9, 20, 3, 11], {"key_bias": torch.arange(4 * 43.0).view(1, 4, 1, 43).sin()}, BLOCKWISE),
    ],
)
def test_a_token_sees_its_segment_and_its_ancestors(lengths, parents, extra, kernels):
    tensors, options = inputs(sum(lengths)), AttentionOptions(0.9, **extra)
    found = with_gradients(fast_attention(tensors, lengths, parents, options, kernels), tensors)
    expected = with_gradients(plain_attention(*tensors, lengths, parents, options), tensors)
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(found[1:], expected[1:], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("lengths", "kernels"),
    [
        ([9, 430, 30], BLOCKWISE),
        ([9, 2100, 30], BLOCKWISE),
        ([9, *[2] * 400], BLOCKWISE),
        ([9, *[2] * 400], set()),
    ],
    ids=["short", "long", "many in blocks", "many gathered"],
)
def test_bfloat16_is_off_only_by_its_rounding_however_many_share_a_prefix(lengths, kernels):
    parents, options = [-1, *[0] * (len(lengths) - 1)], AttentionOptions(0.9)
    narrow = inputs(sum(lengths), torch.bfloat16, spread=1)
    found = with_gradients(fast_attention(narrow, lengths, parents, options, kernels), narrow)
    expected = with_gradients(
        plain_attention(*(it.float() for it in narrow), lengths, parents, options), narrow
    )
    for one, other in zip(found, expected, strict=True):
        assert (one.float() - other).norm() < 2 * torch.finfo(torch.bfloat16).eps * other.float().norm()


def kept_bytes(lengths, parents, options, kernels):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = fast_attention(inputs(sum(lengths)), lengths, parents, options, kernels)
    assert output.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize(
    ("extra", "kernels"),
    [({}, BLOCKWISE), ({}, set()), ({"window": 200}, BLOCKWISE), ({"softcap": 5.0}, BLOCKWISE)],
)
def test_a_shared_prefix_is_kept_once(extra, kernels):
    options = AttentionOptions(0.9, **extra)
    shared = kept_bytes([400, *[30] * 16], [-1, *[0] * 16], options, kernels)
    assert shared <= 1.2 * kept_bytes([400 + 30 * 16], [-1], options, kernels)


@pytest.mark.parametrize("parents", [FLAT, TREE], ids=["flat", "tree"])
@pytest.mark.parametrize("window", [None, 6])
def test_a_sink_takes_weight_and_gets_its_gradient(parents, window):
    lengths = [9, 20, 3, 11]
    query, key, value = inputs(sum(lengths))
    sinks = torch.tensor([-1.0, 0.0, 1.0, 3.0], requires_grad=True)
    options = AttentionOptions(0.9, window, has_sinks=True)
    found = fast_attention(
        [append_attention_sinks(query, sinks, options.scale), key, value], lengths, parents, options
    )
    expected = plain_attention(query, key, value, lengths, parents, options, sinks)
    tensors = [query, key, value, sinks]
    torch.testing.assert_close(with_gradients(found, tensors), with_gradients(expected, tensors))


@pytest.mark.parametrize("prompt", [5, 200])
def test_the_short_segments_of_a_trie_see_only_their_ancestors(prompt):
    rng = torch.Generator().manual_seed(prompt)
    lengths, parents = [], []
    for root in (0, 41):  # Two prompts. A segment's parent is any earlier one of the same.
        lengths += [prompt, *torch.randint(1, 7, (40,), generator=rng).tolist()]
        parents += [-1, *(root + int(torch.randint(it, (), generator=rng)) for it in range(1, 41))]
    tensors, options = inputs(sum(lengths)), AttentionOptions(2.0)
    with torch.no_grad():
        torch.testing.assert_close(
            fast_attention(tensors, lengths, parents, options),
            plain_attention(*tensors, lengths, parents, options),
        )
