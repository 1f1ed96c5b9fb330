"""The loss of a pair under each --loss_type, as TRL defines it. Every tensor is [pairs]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.config.objective import ObjectiveSettings


@dataclass(frozen=True)
class Answers:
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
class Pairs:
    chosen: Answers
    rejected: Answers
    beta: float
    smoothing: float
    gamma: float

    @classmethod
    def of(cls, chosen: Answers, rejected: Answers, settings: ObjectiveSettings) -> "Pairs":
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


def sigmoid(pairs: Pairs) -> Tensor:
    return F.softplus(-pairs.margin)


def sigmoid_norm(pairs: Pairs) -> Tensor:
    return F.softplus(-pairs.beta * pairs.lead_per_token)


def ipo(pairs: Pairs) -> Tensor:
    return (pairs.lead_per_token - 0.5 / pairs.beta).square()


def hinge(pairs: Pairs) -> Tensor:
    return F.relu(1 - pairs.margin)


def robust(pairs: Pairs) -> Tensor:
    """Without bias, if a share `smoothing` of the pairs is the wrong way round."""
    wrong = pairs.smoothing
    return ((1 - wrong) * F.softplus(-pairs.margin) - wrong * F.softplus(pairs.margin)) / (1 - 2 * wrong)


def apo_zero(pairs: Pairs) -> Tensor:
    """Raises the chosen answer and lowers the rejected one."""
    return torch.sigmoid(-pairs.beta * pairs.chosen.log_ratio) + torch.sigmoid(
        pairs.beta * pairs.rejected.log_ratio
    )


def apo_down(pairs: Pairs) -> Tensor:
    """Lowers both, and the rejected one more."""
    return torch.sigmoid(pairs.beta * pairs.chosen.log_ratio) + torch.sigmoid(-pairs.margin)


def simpo(pairs: Pairs) -> Tensor:
    margin = pairs.beta * (pairs.chosen.mean_log_prob - pairs.rejected.mean_log_prob) - pairs.gamma
    return (1 - pairs.smoothing) * F.softplus(-margin) + pairs.smoothing * F.softplus(margin)


def orpo(pairs: Pairs) -> Tensor:
    """Its term of the odds' ratio. Its cross-entropy has another denominator."""
    return pairs.beta * F.softplus(_log_odds(pairs.rejected) - _log_odds(pairs.chosen))


def _log_odds(answers: Answers) -> Tensor:
    # An answer that has been learned by heart would have infinite odds.
    log_prob = answers.mean_log_prob.clamp(max=-1e-7)
    return log_prob - (-torch.expm1(log_prob)).log()


PAIR_LOSSES: dict[str, Callable[[Pairs], Tensor]] = {
    loss.__name__: loss
    for loss in (sigmoid, sigmoid_norm, ipo, hinge, robust, apo_zero, apo_down, simpo, orpo)
}
