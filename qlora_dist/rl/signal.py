"""Notices when the rewards give nothing to learn from, and says why."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from qlora_dist.config.grpo import GRPOSettings
from qlora_dist.losses.grpo import has_equal_rewards
from qlora_dist.rl.rewards import Rewards
from qlora_dist.rl.rollout import Rollout

logger = logging.getLogger(__name__)

_MIN_IDLE_BATCHES = 5
_MOST_VALUES_KEPT = 2
_PROMPTS_BEFORE_WARNING = 64
_NEARLY_ALL = 0.9


@dataclass
class IdleStreak:
    """Counts of the latest batches in a row in which no completion that counts had an advantage."""

    batches: int = 0
    prompts: int = 0
    completions: int = 0
    cut_off: int = 0
    identical_groups: int = 0
    masked_groups: int = 0
    """Those whose rewards differed, but only in completions that are masked."""
    values: dict[str, list[float]] = field(default_factory=dict)
    """A few distinct values of each reward."""

    def add(self, groups: Sequence[Sequence[Rollout]], rewards: Rewards) -> None:
        self.batches += 1
        self.prompts += len(groups)
        self.completions += sum(map(len, groups))
        self.cut_off += sum(not it.stopped for group in groups for it in group)
        self.identical_groups += sum(
            all(it.token_ids == group[0].token_ids for it in group) for group in groups
        )
        self.masked_groups += int((~has_equal_rewards(rewards.total)).sum())
        for name, own in rewards.by_function.items():
            self.values[name] = sorted({*self.values.get(name, ()), *own[~np.isnan(own)].tolist()})[
                :_MOST_VALUES_KEPT
            ]

    def explain(self, settings: GRPOSettings, *, where_to_look: bool = True) -> str:
        """The cause, and on a line of its own the fix."""
        gave = {0: "{} gave only None", 1: "{} gave {:g} to every completion"}
        words = [
            gave.get(len(own), "{} differs only between prompts").format(name, *own)
            for name, own in self.values.items()
        ]
        cause = f"all rewards of a prompt's completions were equal: {'; '.join(words)}"
        fix = (
            "If they gave their worst, the answer or the format was never met. Reward a part of it, ask for it in"
            " the prompt, use easier prompts, or teach it with sft first and give --init_adapter. If they gave their"
            " best, use harder prompts."
        )
        if not any(self.values.values()):
            fix = "Find out why. TRL's accuracy_reward gives None where it can't read the row's solution."
        elif self.cut_off >= _NEARLY_ALL * self.completions:
            share = "all" if self.cut_off == self.completions else f"{self.cut_off:,} of {self.completions:,}"
            masked = "--mask_truncated_completions leaves those out" if self.masked_groups else cause
            cause = f"{share} completions were cut off before their end, and {masked}"
            limit = settings.max_completion_length
            longer = f"--max_completion_length, which is {limit:,}, and any --max_length."
            fix = (
                f"Raise {longer}"
                if self.masked_groups
                else f"If the rewards need a whole completion, raise {longer} {fix}"
            )
        elif self.identical_groups >= _NEARLY_ALL * self.prompts:
            cause = f"a prompt's completions were identical, so {cause}"
            fix = "Unless the task is learned, raise --temperature or --top_p, or lower --learning_rate."
        return (
            f"No signal: {self.prompts:,} prompts in a row gave nothing to learn from, since {cause}."
            f"\nFix: {fix}"
            + " `qlora-dist inspect --objective grpo` shows samples with their rewards."
            * where_to_look
        )


@dataclass
class SignalMonitor:
    """Follows a run's batches. It is stored with each checkpoint."""

    has_had_signal: bool = False
    prompts: int = 0
    varying: list[str] = field(default_factory=list)
    """The rewards that have differed within a group."""
    idle: IdleStreak = field(default_factory=IdleStreak)

    def add(self, groups: Sequence[Sequence[Rollout]], rewards: Rewards, *, has_signal: bool) -> None:
        self.has_had_signal |= has_signal
        if has_signal:
            self.idle = IdleStreak()
        else:
            self.idle.add(groups, rewards)
        constant = [
            name
            for name, own in rewards.by_function.items()
            if name not in self.varying and has_equal_rewards(own).all()
        ]
        self.varying = [name for name in rewards.by_function if name not in constant]
        before, self.prompts = self.prompts, self.prompts + len(groups)
        if self.has_had_signal and constant and before < _PROMPTS_BEFORE_WARNING <= self.prompts:
            logger.warning(
                f"In {self.prompts:,} prompts, {' and '.join(constant)} never told two completions apart, and so has"
                " taught nothing. If it checks a format, that is never or always met."
            )

    def is_out_of_patience(self, settings: GRPOSettings) -> bool:
        patience = settings.no_signal_patience
        return bool(patience) and self.idle.prompts >= patience and self.idle.batches >= _MIN_IDLE_BATCHES
