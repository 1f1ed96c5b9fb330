"""Training on pairs: the mean over an update's pairs of each loss, and any cross-entropy over its chosen tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from qlora_dist.config.objective import ObjectiveSettings
from qlora_dist.data.cache.store import IGNORE_LABEL, Example, TokenStore
from qlora_dist.objectives.base import Group, Objective, count_supervised
from qlora_dist.objectives.pair_losses import PAIR_LOSSES, Answers, Pairs
from qlora_dist.objectives.reference import Reference
from qlora_dist.objectives.rewards import LEAST_LEAD, PER_TOKEN, REWARDS, SHIFT, with_margin
from qlora_dist.ops.segments import to_device


@dataclass(frozen=True)
class Pair(Group):
    answers: tuple[Example, Example]
    """The chosen and the rejected one. `examples` are the same, but for ORPO the chosen one's prompt is scored too."""


class PairPreference(Objective):
    weighs_tokens_alike = False

    def __init__(
        self,
        settings: ObjectiveSettings,
        reference: Reference,
        *,
        learns_prompts: bool,
        learns_frames: bool = False,
    ) -> None:
        """`learns_frames` is for older runs, in whose prompts the tokens around an image were learned."""
        self._learns_frames = learns_frames
        self._settings = settings
        self._reference = reference
        self._learns_prompts = learns_prompts and "orpo" in settings.losses
        self.measured = (*REWARDS, SHIFT if settings.needs_reference else PER_TOKEN)

    def groups(self, store: TokenStore, indices: Sequence[int]) -> list[Group]:
        pairs: list[Group] = []
        for own in zip(indices[::2], indices[1::2], strict=True):
            chosen, rejected = (store[index] for index in own)
            ids = chosen.input_ids
            scored = chosen
            if self._learns_prompts:
                of_images = ids < 0 if self._learns_frames else store.gallery.covered(ids)
                scored = Example(ids, np.where(of_images, chosen.labels, ids))
            pairs.append(Pair(own, (scored, rejected), (chosen, rejected)))
        return pairs

    def referenced(self, store: TokenStore, indices: Sequence[int]) -> list[Group]:
        pairs = cast(list[Pair], self.groups(store, indices)) if self._settings.needs_reference else []
        return [Group(pair.indices, pair.answers) for pair in pairs]

    def denominators(self, groups: Sequence[Group]) -> dict[str, float]:
        chosen_tokens = sum(count_supervised(pair.answers[0]) for pair in cast(Sequence[Pair], groups))
        return {
            **dict.fromkeys((*PAIR_LOSSES, *REWARDS), len(groups)),
            **dict.fromkeys(("sft", PER_TOKEN, SHIFT), chosen_tokens),
            "orpo_cross_entropy": sum(count_supervised(pair.examples[0]) for pair in groups),
        }

    def sums(self, log_probs: Tensor, groups: Sequence[Group]) -> dict[str, Tensor]:
        scored = [example for pair in groups for example in pair.examples]
        counts = list(map(count_supervised, scored))
        pairs = self._pairs(log_probs, counts, cast(Sequence[Pair], groups))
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
        return with_margin(means)

    def _pairs(self, log_probs: Tensor, counts: list[int], groups: Sequence[Pair]) -> Pairs:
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
            np.array([reference, list(map(count_supervised, answers))], np.float32), log_probs.device
        )
        chosen, rejected = (Answers(totals[side::2], *known[:, side::2]) for side in (0, 1))
        return Pairs.of(chosen, rejected, self._settings)

    @torch.no_grad()
    def _measure(self, pairs: Pairs) -> dict[str, Tensor]:
        has_reference = self._settings.needs_reference
        chosen, rejected = (
            it.log_ratio if has_reference else it.mean_log_prob for it in (pairs.chosen, pairs.rejected)
        )
        return {
            "rewards/chosen": pairs.beta * chosen.sum(),
            "rewards/rejected": pairs.beta * rejected.sum(),
            "rewards/accuracies": (chosen - rejected > (LEAST_LEAD if has_reference else 0)).float().sum(),
            "logps/chosen": pairs.chosen.log_prob.sum(),
            "logps/rejected": pairs.rejected.log_prob.sum(),
            SHIFT if has_reference else PER_TOKEN: pairs.chosen.log_ratio.sum(),
        }
