"""An objective that uses all of the seam: pairs, a baseline from the whole update, and two denominators."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from qlora_dist import losses
from qlora_dist.losses.base import ExampleGroup, Objective
from tests import reference as plain
from tests.ranks import train

pytestmark = pytest.mark.slow


@dataclasses.dataclass(frozen=True)
class Pair(ExampleGroup):
    baseline: float = 0.0


class Ranking(Objective):
    has_uniform_token_weights = False

    def groups(self, store, indices):
        pairs = zip(indices[::2], indices[1::2], strict=True)
        return [Pair(pair, tuple(store[index] for index in pair)) for pair in pairs]

    def prepare(self, groups, score, step):
        baseline = torch.cat(score(groups)).mean().item()
        return [dataclasses.replace(group, baseline=baseline) for group in groups]

    def denominators(self, groups):
        return {"margin": len(groups), "spread": sum(group.supervised for group in groups)}

    def sums(self, log_probs, groups):
        counts = [int((example.labels[1:] != -100).sum()) for group in groups for example in group.examples]
        means = torch.stack([part.mean() for part in log_probs.split(counts)])
        return {
            "margin": -F.logsigmoid(means[::2] - means[1::2]).sum(),
            "spread": (log_probs - groups[0].baseline).square().sum(),
        }


def use_ranking():
    losses.SFTObjective = Ranking


@pytest.mark.parametrize(("strategy", "ranks"), [("auto", 1), ("fsdp", 2), ("zero3", 2)])
def test_its_loss_and_gradient_are_the_plain_ones_on_any_layout(base, tmp_path, strategy, ranks):
    # A full fine-tune, so that the head is trained. Three pairs leave one of two ranks an empty micro-batch.
    flags = {**base, "lora_r": 0, "global_batch_size": 6, "per_device_batch_size": 1, "max_steps": 1}
    outcome = train(
        tmp_path, ranks, **flags, eval_strategy="no", strategy=strategy, before=use_ranking
    ).succeeded()

    model, examples = (
        plain.load_base(base["base_model"], quantization="none"),
        plain.encode(base["base_model"], base["dataset"]),
    )
    scores = []
    for ids, prompt in (examples[at] for at in np.random.default_rng([42, 0]).permutation(23)[:6]):
        scores.append(
            -F.cross_entropy(model(ids[None]).logits[0, prompt - 1 : -1], ids[prompt:], reduction="none")
        )
    means, tokens = torch.stack([it.mean() for it in scores]), torch.cat(scores)
    loss = -F.logsigmoid(means[::2] - means[1::2]).mean() + (tokens - tokens.mean().detach()).square().mean()
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    assert outcome.column("loss") == pytest.approx([loss.item()], abs=1e-4)
    assert outcome.column("grad_norm") == pytest.approx([norm.item()], rel=1e-4)
