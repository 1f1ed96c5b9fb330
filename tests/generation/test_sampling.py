"""The sampler draws from the model's distribution, and each request's draws are its own."""

import pytest
import torch
from transformers import TopPLogitsWarper

from qlora_dist.generation.sampling import Request, Sampler, sample_seeds

CPU = torch.device("cpu")
LOGITS = torch.randn(700, generator=torch.Generator().manual_seed(0)) * 2


def draw(requests, steps):
    sampler = Sampler(requests, steps, CPU)
    for _ in range(steps):
        sampler.pick_tokens(LOGITS.expand(len(requests), -1))
    sampler.append_tokens(())
    return torch.tensor([request.token_ids for request in requests])


def chi_square_z(counts, probabilities):
    """How many standard deviations Pearson's statistic is from its mean. Rare cells are pooled."""
    expected = probabilities.flatten().double() * counts.sum()
    common = expected >= 5
    found, expected = (
        torch.cat([it[common], it[~common].sum()[None]]) for it in (counts.flatten().double(), expected)
    )
    freedom = int(common.sum())
    return float(
        (((found - expected) ** 2 / expected.clamp(min=1e-9)).sum() - freedom) / (2 * freedom) ** 0.5
    )


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.5, 0.8)])
def test_frequencies_fit_the_distribution(temperature, top_p):
    requests = [Request([1], 40, temperature, top_p, seed) for seed in sample_seeds(0, [[1]] * 1000)]
    tokens = draw(requests, 40)
    scaled = LOGITS[None] / temperature
    probabilities = (TopPLogitsWarper(top_p)(None, scaled) if top_p < 1 else scaled)[0].softmax(0)
    counts = tokens.flatten().bincount(minlength=700)
    assert not counts[probabilities == 0].any()
    assert abs(chi_square_z(counts, probabilities)) < 4
    assert chi_square_z(counts, (LOGITS / (1.1 * temperature)).softmax(0)) > 4

    # Neighbouring places, and neighbouring samples, are independent.
    classes = torch.zeros(8).index_add_(0, torch.arange(700) % 8, probabilities)
    for first, second in ((tokens[:, ::2], tokens[:, 1::2]), (tokens[::2], tokens[1::2])):
        pairs = (first % 8 * 8 + second % 8).flatten().bincount(minlength=64)
        assert abs(chi_square_z(pairs, classes[:, None] * classes)) < 4


def test_neither_its_neighbours_nor_the_steps_between_syncs_change_a_request():
    together = [
        Request([1], 6, 1.0, 1.0, 5),
        Request([1], 6),
        Request([1], 6, 2.0, 0.5, 2**63 + 9, top_k_reported=2),
    ]
    expected = draw(together, 6).tolist()
    assert expected[1] == [int(LOGITS.argmax())] * 6
    for request, own in zip(together, expected, strict=True):
        alone = Request([1], 6, request.temperature, request.top_p, request.seed)
        for _ in range(6):
            draw([alone], 1)
        assert alone.token_ids == own
        assert request.log_probs == pytest.approx(LOGITS.log_softmax(0)[own].tolist())
    assert list(together[2].top_log_probs[0]) == LOGITS.topk(2).indices.tolist()
    assert not together[0].top_log_probs
