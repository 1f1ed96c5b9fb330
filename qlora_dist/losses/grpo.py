"""GRPO: each completion's advantage over the others of its prompt, and the clipped losses, as TRL defines them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from qlora_dist.config.grpo import GRPOSettings
from qlora_dist.config.objective import ObjectiveSettings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.kernels.attention import to_device
from qlora_dist.losses.base import ExampleGroup, Objective

_CLIP_RATIO_KEY = "clip_ratio/region_mean"
# TRL's, which keeps a tiny spread from becoming a large advantage.
_STD_FLOOR = 1e-4
# Relative. 0.1 + 0.2 is no better than 0.3.
_EQUAL_REWARDS = 1e-12


def compute_advantages(rewards: np.ndarray, scale: str | bool) -> np.ndarray:
    """From rewards [prompts, completions] to advantages. One that is NaN, since nothing scored it, gets 0."""
    scored = np.ma.masked_invalid(rewards)
    advantages = scored - scored.mean(axis=1, keepdims=True)
    if scale != "none":
        advantages /= _STD_FLOOR + (scored.std(ddof=1, axis=1 if scale == "group" else None, keepdims=True))
    return np.where(has_equal_rewards(rewards)[:, None], 0.0, advantages.filled(0.0))


def has_equal_rewards(rewards: np.ndarray) -> np.ndarray:
    """For each prompt, whether no completion of it is better than another."""
    scored = np.ma.masked_invalid(rewards)
    return np.ma.filled(
        scored.max(axis=1) - scored.min(axis=1) <= _EQUAL_REWARDS * abs(scored).max(axis=1), True
    )


@dataclass(frozen=True)
class ScoredCompletion(ExampleGroup):
    """A prompt with one completion, of which the sampled tokens are supervised."""

    advantage: float
    old_log_probs: np.ndarray | None = None
    """Under the weights that sampled it. None while those are the live ones."""
    reference_log_probs: np.ndarray | None = None


@dataclass(frozen=True)
class BatchCounts:
    """The size of an update, with the completions that need no pass."""

    completions: int
    tokens: int
    """Those that were sampled, and aren't masked."""


class GRPOObjective(Objective):
    """The clipped policy-gradient loss of one update, with any KL penalty."""

    has_uniform_token_weights = False

    def __init__(
        self, objective: ObjectiveSettings, settings: GRPOSettings, counts: BatchCounts | None = None
    ) -> None:
        [self._loss_type] = objective.losses
        self._beta = objective.beta
        self._settings = settings
        self._counts = counts
        self.temperature = settings.temperature
        self.measured = (_CLIP_RATIO_KEY, *["kl"] * bool(self._beta))
        self.log_probs: dict[int, Tensor] = {}
        """Of the completions that this rank has run, by their index."""

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        raise TypeError("Completions are sampled, and come from no data set.")

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        assert self._counts
        completions, tokens = self._counts.completions, self._counts.tokens
        by_type = {
            "dapo": tokens,
            "grpo": completions,
            "dr_grpo": completions * self._settings.max_completion_length,
        }
        ratios = tokens if self._settings.importance_sampling_level == "token" else completions
        return {"policy": by_type[self._loss_type], _CLIP_RATIO_KEY: ratios, "kl": tokens}

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        own, settings = cast(Sequence[ScoredCompletion], groups), self._settings
        lengths = [it.supervised for it in own]
        self.log_probs |= zip((it.indices[0] for it in own), log_probs.detach().split(lengths), strict=True)

        def per_token(values: Sequence[float]) -> Tensor:
            return to_device(np.repeat(np.array(values, np.float32), lengths), log_probs.device)

        def joined(parts: Sequence[np.ndarray | None]) -> Tensor:
            return to_device(np.concatenate(cast(Sequence[np.ndarray], parts)), log_probs.device)

        is_on_policy = own[0].old_log_probs is None
        log_ratios = log_probs - (
            log_probs.detach() if is_on_policy else joined([it.old_log_probs for it in own])
        )
        ratios = log_ratios.exp()
        if is_by_sequence := settings.importance_sampling_level == "sequence":
            ratios = torch.cat([it.mean().expand(len(it)) for it in log_ratios.split(lengths)]).exp()
        advantages = per_token([it.advantage for it in own])
        high = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high
        free, clipped = ratios * advantages, ratios.clamp(1 - settings.epsilon, 1 + high) * advantages
        losses = -torch.minimum(free, clipped)
        sums = {_CLIP_RATIO_KEY: ((clipped < free) / (per_token(lengths) if is_by_sequence else 1)).sum()}
        if self._beta:
            gaps = joined([it.reference_log_probs for it in own]) - log_probs
            # Schulman's k3. The ratio makes its gradient that of the KL itself.
            kl = (gaps.expm1() - gaps) * log_ratios.exp()
            losses = losses + self._beta * kl
            sums["kl"] = kl.detach().sum()
        if self._loss_type == "grpo":
            losses = losses / per_token(lengths)
        return sums | {"policy": losses.sum()}
