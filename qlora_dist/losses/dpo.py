"""DPO and the other losses of a pair of completions, as TRL defines them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.config.training import ObjectiveSettings
from qlora_dist.data.cache import IGNORE_LABEL, Example, TokenizedDataset
from qlora_dist.kernels.attention import to_device
from qlora_dist.losses.base import (
    CHOSEN_LOGP_PER_TOKEN_KEY,
    CHOSEN_LOGP_SHIFT_KEY,
    MIN_REWARD_MARGIN,
    REWARD_METRIC_KEYS,
    ExampleGroup,
    Objective,
    ReferenceLogProbs,
    add_reward_margin,
    count_supervised_tokens,
)


@dataclass(frozen=True)
class CompletionLogProbs:
    """The chosen ones, or the rejected ones."""

    log_prob: Tensor
    reference: Tensor
    tokens: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.log_prob - self.reference

    @property
    def mean_log_prob(self) -> Tensor:
        return self.log_prob / self.tokens


@dataclass(frozen=True)
class PairLossInputs:
    chosen: CompletionLogProbs
    rejected: CompletionLogProbs
    beta: float
    smoothing: float
    gamma: float

    @classmethod
    def of(
        cls, chosen: CompletionLogProbs, rejected: CompletionLogProbs, settings: ObjectiveSettings
    ) -> "PairLossInputs":
        assert settings.beta
        return cls(
            chosen, rejected, settings.beta, settings.label_smoothing or 0.0, settings.simpo_gamma or 0.0
        )

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.chosen.log_ratio - self.rejected.log_ratio)

    @property
    def lead_per_token(self) -> Tensor:
        return self.chosen.log_ratio / self.chosen.tokens - self.rejected.log_ratio / self.rejected.tokens


def sigmoid(pairs: PairLossInputs) -> Tensor:
    return F.softplus(-pairs.margin)


def sigmoid_norm(pairs: PairLossInputs) -> Tensor:
    return F.softplus(-pairs.beta * pairs.lead_per_token)


def ipo(pairs: PairLossInputs) -> Tensor:
    return (pairs.lead_per_token - 0.5 / pairs.beta).square()


def hinge(pairs: PairLossInputs) -> Tensor:
    return F.relu(1 - pairs.margin)


def robust(pairs: PairLossInputs) -> Tensor:
    """Without bias, if a share `smoothing` of the pairs is the wrong way round."""
    wrong = pairs.smoothing
    return ((1 - wrong) * F.softplus(-pairs.margin) - wrong * F.softplus(pairs.margin)) / (1 - 2 * wrong)


def apo_zero(pairs: PairLossInputs) -> Tensor:
    """Raises the chosen answer and lowers the rejected one."""
    return torch.sigmoid(-pairs.beta * pairs.chosen.log_ratio) + torch.sigmoid(
        pairs.beta * pairs.rejected.log_ratio
    )


def apo_down(pairs: PairLossInputs) -> Tensor:
    """Lowers both, and the rejected one more."""
    return torch.sigmoid(pairs.beta * pairs.chosen.log_ratio) + torch.sigmoid(-pairs.margin)


def simpo(pairs: PairLossInputs) -> Tensor:
    margin = pairs.beta * (pairs.chosen.mean_log_prob - pairs.rejected.mean_log_prob) - pairs.gamma
    return (1 - pairs.smoothing) * F.softplus(-margin) + pairs.smoothing * F.softplus(margin)


def orpo(pairs: PairLossInputs) -> Tensor:
    """Its term of the odds' ratio. Its cross-entropy has another denominator."""
    return pairs.beta * F.softplus(_log_odds(pairs.rejected) - _log_odds(pairs.chosen))


def _log_odds(answers: CompletionLogProbs) -> Tensor:
    # An answer that has been learned by heart would have infinite odds.
    log_prob = answers.mean_log_prob.clamp(max=-1e-7)
    return log_prob - (-torch.expm1(log_prob)).log()


PAIR_LOSSES: dict[str, Callable[[PairLossInputs], Tensor]] = {
    loss.__name__: loss
    for loss in (sigmoid, sigmoid_norm, ipo, hinge, robust, apo_zero, apo_down, simpo, orpo)
}


@dataclass(frozen=True)
class PreferencePair(ExampleGroup):
    answers: tuple[Example, Example]
    """The chosen and the rejected one. `examples` are the same, but for ORPO the chosen one's prompt is scored too."""


class DPOObjective(Objective):
    has_uniform_token_weights = False

    def __init__(
        self,
        settings: ObjectiveSettings,
        reference: ReferenceLogProbs,
        *,
        learns_prompts: bool,
        learns_frames: bool = False,
    ) -> None:
        """`learns_frames` is for older runs, in whose prompts the tokens around an image were learned."""
        self._learns_frames = learns_frames
        self._settings = settings
        self._reference = reference
        self._learns_prompts = learns_prompts and "orpo" in settings.losses
        self.measured = (
            *REWARD_METRIC_KEYS,
            CHOSEN_LOGP_SHIFT_KEY if settings.needs_reference else CHOSEN_LOGP_PER_TOKEN_KEY,
        )

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        pairs: list[ExampleGroup] = []
        for own in zip(indices[::2], indices[1::2], strict=True):
            chosen, rejected = (store[index] for index in own)
            ids = chosen.input_ids
            scored = chosen
            if self._learns_prompts:
                of_images = ids < 0 if self._learns_frames else store.image_store.image_token_mask(ids)
                scored = Example(ids, np.where(of_images, chosen.labels, ids))
            pairs.append(PreferencePair(own, (scored, rejected), (chosen, rejected)))
        return pairs

    def referenced(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        pairs = (
            cast(list[PreferencePair], self.groups(store, indices)) if self._settings.needs_reference else []
        )
        return [ExampleGroup(pair.indices, pair.answers) for pair in pairs]

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        chosen_tokens = sum(
            count_supervised_tokens(pair.answers[0]) for pair in cast(Sequence[PreferencePair], groups)
        )
        return {
            **dict.fromkeys((*PAIR_LOSSES, *REWARD_METRIC_KEYS), len(groups)),
            **dict.fromkeys(("sft", CHOSEN_LOGP_PER_TOKEN_KEY, CHOSEN_LOGP_SHIFT_KEY), chosen_tokens),
            "orpo_cross_entropy": sum(count_supervised_tokens(pair.examples[0]) for pair in groups),
        }

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        scored = [example for pair in groups for example in pair.examples]
        counts = list(map(count_supervised_tokens, scored))
        pairs = self._pairs(log_probs, counts, cast(Sequence[PreferencePair], groups))
        weights = self._settings.losses
        sums = {
            name: weight * PAIR_LOSSES[name](pairs).sum() for name, weight in weights.items() if name != "sft"
        }
        if "sft" in weights:
            sums["sft"] = -weights["sft"] * pairs.chosen.log_prob.sum()
        if "orpo" in weights:
            sums["orpo_cross_entropy"] = -weights["orpo"] * torch.cat(log_probs.split(counts)[::2]).sum()
        return sums | self._measure(pairs)

    def conclude(self, means: dict[str, float]) -> dict[str, float]:
        return add_reward_margin(means)

    def _pairs(
        self, log_probs: Tensor, counts: list[int], groups: Sequence[PreferencePair]
    ) -> PairLossInputs:
        answers = [answer for pair in groups for answer in pair.answers]
        if self._learns_prompts:
            scored = (example.labels[1:] != IGNORE_LABEL for pair in groups for example in pair.examples)
            in_answer = [
                it.labels[1:][is_scored] != IGNORE_LABEL
                for it, is_scored in zip(answers, scored, strict=True)
            ]
            log_probs = log_probs * to_device(np.concatenate(in_answer), log_probs.device)
        totals = torch.stack([part.sum() for part in log_probs.split(counts)])
        reference = [self._reference[it] if self._settings.needs_reference else 0 for it in answers]
        known = to_device(
            np.array([reference, list(map(count_supervised_tokens, answers))], np.float32), log_probs.device
        )
        chosen, rejected = (CompletionLogProbs(totals[side::2], *known[:, side::2]) for side in (0, 1))
        return PairLossInputs.of(chosen, rejected, self._settings)

    @torch.no_grad()
    def _measure(self, pairs: PairLossInputs) -> dict[str, Tensor]:
        has_reference = self._settings.needs_reference
        chosen, rejected = (
            it.log_ratio if has_reference else it.mean_log_prob for it in (pairs.chosen, pairs.rejected)
        )
        return {
            "rewards/chosen": pairs.beta * chosen.sum(),
            "rewards/rejected": pairs.beta * rejected.sum(),
            "rewards/accuracies": (chosen - rejected > (MIN_REWARD_MARGIN if has_reference else 0))
            .float()
            .sum(),
            "logps/chosen": pairs.chosen.log_prob.sum(),
            "logps/rejected": pairs.rejected.log_prob.sum(),
            CHOSEN_LOGP_SHIFT_KEY
            if has_reference
            else CHOSEN_LOGP_PER_TOKEN_KEY: pairs.chosen.log_ratio.sum(),
        }
