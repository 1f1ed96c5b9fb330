"""DPO and the other losses of a pair of completions, as TRL defines them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.config.objective import ObjectiveSettings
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
    """The summed log-probabilities of the chosen completions, or of the rejected ones. Each tensor is [pairs]."""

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
    """What the loss of a pair is computed from."""

    chosen: CompletionLogProbs
    rejected: CompletionLogProbs
    beta: float
    smoothing: float
    gamma: float

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.chosen.log_ratio - self.rejected.log_ratio)

    @property
    def margin_per_token(self) -> Tensor:
        return self.chosen.log_ratio / self.chosen.tokens - self.rejected.log_ratio / self.rejected.tokens


def sigmoid_loss(pairs: PairLossInputs) -> Tensor:
    return F.softplus(-pairs.margin)


def sigmoid_norm_loss(pairs: PairLossInputs) -> Tensor:
    return F.softplus(-pairs.beta * pairs.margin_per_token)


def ipo_loss(pairs: PairLossInputs) -> Tensor:
    return (pairs.margin_per_token - 0.5 / pairs.beta).square()


def hinge_loss(pairs: PairLossInputs) -> Tensor:
    return F.relu(1 - pairs.margin)


def robust_loss(pairs: PairLossInputs) -> Tensor:
    """Robust DPO: unbiased if a share `smoothing` of the pairs is labelled the wrong way round."""
    wrong = pairs.smoothing
    return ((1 - wrong) * F.softplus(-pairs.margin) - wrong * F.softplus(pairs.margin)) / (1 - 2 * wrong)


def apo_zero_loss(pairs: PairLossInputs) -> Tensor:
    """APO-zero: raises the chosen completion and lowers the rejected one."""
    return torch.sigmoid(-pairs.beta * pairs.chosen.log_ratio) + torch.sigmoid(
        pairs.beta * pairs.rejected.log_ratio
    )


def apo_down_loss(pairs: PairLossInputs) -> Tensor:
    """APO-down: lowers both completions, and the rejected one more."""
    return torch.sigmoid(pairs.beta * pairs.chosen.log_ratio) + torch.sigmoid(-pairs.margin)


def simpo_loss(pairs: PairLossInputs) -> Tensor:
    margin = pairs.beta * (pairs.chosen.mean_log_prob - pairs.rejected.mean_log_prob) - pairs.gamma
    return (1 - pairs.smoothing) * F.softplus(-margin) + pairs.smoothing * F.softplus(margin)


def orpo_loss(pairs: PairLossInputs) -> Tensor:
    """ORPO's odds-ratio term. Its cross-entropy has another denominator."""
    return pairs.beta * F.softplus(_log_odds(pairs.rejected) - _log_odds(pairs.chosen))


def _log_odds(completions: CompletionLogProbs) -> Tensor:
    # A completion that has been learned by heart would have infinite odds.
    log_prob = completions.mean_log_prob.clamp(max=-1e-7)
    return log_prob - (-torch.expm1(log_prob)).log()


PAIR_LOSSES: dict[str, Callable[[PairLossInputs], Tensor]] = {
    "sigmoid": sigmoid_loss,
    "sigmoid_norm": sigmoid_norm_loss,
    "ipo": ipo_loss,
    "hinge": hinge_loss,
    "robust": robust_loss,
    "apo_zero": apo_zero_loss,
    "apo_down": apo_down_loss,
    "simpo": simpo_loss,
    "orpo": orpo_loss,
}


@dataclass(frozen=True)
class PreferencePair(ExampleGroup):
    """A chosen and a rejected completion of one prompt."""

    completions: tuple[Example, Example]
    """The chosen and the rejected one. `examples` are the same, but for ORPO the chosen one's prompt is scored too."""


class DPOObjective(Objective):
    """The mean of each --loss_type over an update's pairs, and any cross-entropy over its chosen tokens."""

    has_uniform_token_weights = False

    def __init__(
        self,
        settings: ObjectiveSettings,
        reference: ReferenceLogProbs,
        *,
        learns_prompts: bool,
        learns_image_delimiters: bool = False,
    ) -> None:
        # Only older runs learn the tokens around an image in a prompt.
        self._learns_image_delimiters = learns_image_delimiters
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
                of_images = (
                    ids < 0 if self._learns_image_delimiters else store.image_store.image_token_mask(ids)
                )
                scored = Example(ids, np.where(of_images, chosen.labels, ids))
            pairs.append(PreferencePair(own, (scored, rejected), (chosen, rejected)))
        return pairs

    def referenced(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        pairs = (
            cast(list[PreferencePair], self.groups(store, indices)) if self._settings.needs_reference else []
        )
        return [ExampleGroup(pair.indices, pair.completions) for pair in pairs]

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        chosen_tokens = sum(
            count_supervised_tokens(pair.completions[0]) for pair in cast(Sequence[PreferencePair], groups)
        )
        return {
            **dict.fromkeys((*PAIR_LOSSES, *REWARD_METRIC_KEYS), len(groups)),
            **dict.fromkeys(("sft", CHOSEN_LOGP_PER_TOKEN_KEY, CHOSEN_LOGP_SHIFT_KEY), chosen_tokens),
            "orpo_cross_entropy": sum(count_supervised_tokens(pair.examples[0]) for pair in groups),
        }

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        scored = [example for pair in groups for example in pair.examples]
        counts = list(map(count_supervised_tokens, scored))
        pairs = self._pair_log_probs(log_probs, counts, cast(Sequence[PreferencePair], groups))
        weights = self._settings.losses
        sums = {
            name: weight * PAIR_LOSSES[name](pairs).sum() for name, weight in weights.items() if name != "sft"
        }
        if "sft" in weights:
            sums["sft"] = -weights["sft"] * pairs.chosen.log_prob.sum()
        if "orpo" in weights:
            sums["orpo_cross_entropy"] = -weights["orpo"] * torch.cat(log_probs.split(counts)[::2]).sum()
        return sums | self._reward_metrics(pairs)

    def conclude(self, means: dict[str, float]) -> dict[str, float]:
        return add_reward_margin(means)

    def _pair_log_probs(
        self, log_probs: Tensor, counts: list[int], groups: Sequence[PreferencePair]
    ) -> PairLossInputs:
        completions = [completion for pair in groups for completion in pair.completions]
        if self._learns_prompts:
            scored = (example.labels[1:] != IGNORE_LABEL for pair in groups for example in pair.examples)
            in_completion = [
                it.labels[1:][is_scored] != IGNORE_LABEL
                for it, is_scored in zip(completions, scored, strict=True)
            ]
            log_probs = log_probs * to_device(np.concatenate(in_completion), log_probs.device)
        totals = torch.stack([part.sum() for part in log_probs.split(counts)])
        reference = [self._reference[it] if self._settings.needs_reference else 0 for it in completions]
        known = to_device(
            np.array([reference, list(map(count_supervised_tokens, completions))], np.float32),
            log_probs.device,
        )
        chosen, rejected = (CompletionLogProbs(totals[side::2], *known[:, side::2]) for side in (0, 1))
        settings = self._settings
        assert settings.beta
        return PairLossInputs(
            chosen, rejected, settings.beta, settings.label_smoothing or 0.0, settings.simpo_gamma or 0.0
        )

    @torch.no_grad()
    def _reward_metrics(self, pairs: PairLossInputs) -> dict[str, Tensor]:
        has_reference = self._settings.needs_reference
        chosen, rejected = (
            it.log_ratio if has_reference else it.mean_log_prob for it in (pairs.chosen, pairs.rejected)
        )
        wins = chosen - rejected > (MIN_REWARD_MARGIN if has_reference else 0)
        shift_key = CHOSEN_LOGP_SHIFT_KEY if has_reference else CHOSEN_LOGP_PER_TOKEN_KEY
        return {
            "rewards/chosen": pairs.beta * chosen.sum(),
            "rewards/rejected": pairs.beta * rejected.sum(),
            "rewards/accuracies": wins.float().sum(),
            "logps/chosen": pairs.chosen.log_prob.sum(),
            "logps/rejected": pairs.rejected.log_prob.sum(),
            shift_key: pairs.chosen.log_ratio.sum(),
        }
