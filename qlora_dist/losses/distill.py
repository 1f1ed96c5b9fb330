"""Distillation: the mean divergence of the student's next-token distributions from a teacher's, in nats."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from qlora_dist.config.retain import RETAIN_KL
from qlora_dist.data.cache import Example, TokenizedDataset
from qlora_dist.kernels.divergence import Divergence, SoftTargets, TeacherLogits
from qlora_dist.losses.base import ExampleGroup, Objective

_FORWARD_KL = Divergence(0.0)


@dataclass(frozen=True)
class TaughtExample(ExampleGroup):
    """One example of the student's, beside the teacher's form of it."""

    teachers: Example
    """The same supervised tokens, behind the prompt as the teacher's template has it."""


@dataclass
class DistillObjective(Objective):
    """Every supervised token of an update counts alike."""

    teacher: Callable[[Sequence[Example], float], TeacherLogits]
    """Runs the teacher on one micro-batch, at a temperature."""
    divergence: Divergence
    temperature: float = 1.0
    end_tokens: tuple[int, int] | None = None
    """As in `TeacherLogits`."""

    has_uniform_token_weights = True
    takes_noise = False

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        return [TaughtExample((index,), (store[index],), store[index]) for index in indices]

    def head_function(self, groups: Sequence[ExampleGroup]) -> SoftTargets:
        examples = [it.teachers for it in cast(Sequence[TaughtExample], groups)]
        logits = self.teacher(examples, self.temperature)
        return SoftTargets(dataclasses.replace(logits, end_tokens=self.end_tokens), self.divergence)

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        return {"divergence": sum(group.supervised for group in groups)}

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        return {"divergence": -log_probs.sum()}


@dataclass
class RetainObjective(DistillObjective):
    """The second term of an sft update: `weight` times the mean KL(reference || model) on retained rows."""

    divergence: Divergence = _FORWARD_KL
    weight: float = 1.0

    measured = (RETAIN_KL,)
    balances_routers = False

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        return dict.fromkeys(("weighted", RETAIN_KL), sum(group.supervised for group in groups))

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        total = -log_probs.sum()
        return {"weighted": self.weight * total, RETAIN_KL: total}
