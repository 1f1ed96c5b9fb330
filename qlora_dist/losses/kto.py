"""KTO: each completion's reward, good or bad, is held against a baseline that the whole update shares.

The baseline estimates how far the model has kl from the reference, on completions that belong to other prompts.
"""

import dataclasses
import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from qlora_dist.config.objective import ObjectiveSettings
from qlora_dist.data.cache import IGNORE_LABEL, Example, TokenizedDataset
from qlora_dist.kernels.attention import to_device
from qlora_dist.losses.base import (
    CHOSEN_LOGP_SHIFT_KEY,
    MIN_REWARD_MARGIN,
    REWARD_METRIC_KEYS,
    ExampleGroup,
    GroupLogProbFn,
    Objective,
    ReferenceLogProbs,
    add_reward_margin,
)


@dataclass(frozen=True)
class KTOExample(ExampleGroup):
    """A completion that is labelled good or bad, with what its KL baseline needs."""

    is_good: bool
    mismatched: ExampleGroup | None
    """Its prompt with another row's completion."""
    baseline: float = 0.0


class KTOObjective(Objective):
    """The KTO loss, as TRL defines it, but with one KL baseline for the whole update."""

    has_uniform_token_weights = False
    measured = (*REWARD_METRIC_KEYS, CHOSEN_LOGP_SHIFT_KEY, "kl")

    def __init__(
        self, settings: ObjectiveSettings, reference: ReferenceLogProbs, seed: int, context: int | None
    ) -> None:
        self._settings = settings
        self._reference = reference
        self._seed = seed
        self._context = context

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        rows: list[ExampleGroup] = []
        partners = _kl_partner_indices(len(store), self._seed)
        for index in indices:
            example = store[index]
            mismatched = None
            if "kto" in self._settings.losses:
                mismatched = ExampleGroup(
                    (index,), (self._mismatched_example(example, store[partners[index]]),)
                )
            rows.append(KTOExample((index,), (example,), not store.is_bad[index], mismatched))
        return rows

    def referenced(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        rows = cast(list[KTOExample], self.groups(store, indices))
        # Together, so that their prompt is computed once.
        return [
            ExampleGroup(it.indices, it.examples + (it.mismatched.examples if it.mismatched else ()))
            for it in rows
        ]

    def prepare(self, groups: list[ExampleGroup], score: GroupLogProbFn, step: int) -> list[ExampleGroup]:
        rows = cast(list[KTOExample], groups)
        if not (others := [row.mismatched for row in rows if row.mismatched]):
            return groups
        scores = zip(others, score(others), strict=True)
        kl = statistics.fmean(it.sum().item() - self._reference[group.examples[0]] for group, it in scores)
        return [dataclasses.replace(row, baseline=max(kl, 0.0)) for row in rows]

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        good = [row for row in cast(Sequence[KTOExample], groups) if row.is_good]
        return {
            **dict.fromkeys(("kto", "kl", "rewards/accuracies"), len(groups)),
            **dict.fromkeys(("rewards/chosen", "logps/chosen"), len(good)),
            **dict.fromkeys(("rewards/rejected", "logps/rejected"), len(groups) - len(good)),
            CHOSEN_LOGP_SHIFT_KEY: sum(row.supervised for row in good),
        }

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        settings = self._settings
        assert settings.beta
        known = [
            (
                self._reference[row.examples[0]],
                row.baseline,
                row.is_good,
                settings.desirable_weight if row.is_good else settings.undesirable_weight,
            )
            for row in cast(Sequence[KTOExample], groups)
        ]
        reference, baseline, good, weight = to_device(np.array(known, np.float32), log_probs.device).T
        totals = torch.stack([part.sum() for part in log_probs.split([row.supervised for row in groups])])
        log_ratio = totals - reference
        bad = 1 - good
        margin = (good - bad) * (log_ratio - baseline)
        return {
            "kto": (weight * torch.sigmoid(-settings.beta * margin)).sum(),
            "kl": baseline.sum(),
            "rewards/accuracies": (margin > MIN_REWARD_MARGIN).float().sum(),
            "rewards/chosen": settings.beta * (good * log_ratio).sum(),
            "rewards/rejected": settings.beta * (bad * log_ratio).sum(),
            "logps/chosen": (good * totals).sum(),
            "logps/rejected": (bad * totals).sum(),
            CHOSEN_LOGP_SHIFT_KEY: (good * log_ratio).sum(),
        }

    def conclude(self, means: dict[str, float]) -> dict[str, float]:
        return add_reward_margin(means)

    def _mismatched_example(self, prompt_from: Example, completion_from: Example) -> Example:
        end, start = (int((it.labels != IGNORE_LABEL).argmax()) for it in (prompt_from, completion_from))
        joined = (
            np.concatenate([own[:end], other[start:]])
            for own, other in zip(prompt_from, completion_from, strict=True)
        )
        return Example(*(it[: self._context] for it in joined))


@functools.lru_cache(maxsize=4)
def _kl_partner_indices(count: int, seed: int) -> np.ndarray:
    """For each row, the row whose completion it borrows for the KL baseline.

    That is the one before it in the first epoch's order. It never changes, so the reference scores it once.
    """
    order = np.random.default_rng([seed, 0]).permutation(count)
    partners = np.empty(count, np.int64)
    partners[order] = np.roll(order, 1)
    return partners
