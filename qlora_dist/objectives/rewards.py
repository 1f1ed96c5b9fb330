"""What a preference run logs beside its loss, under TRL's names, and the warning when good answers fade."""

import math
import statistics
from collections.abc import Mapping, Sequence

PER_TOKEN = "logps/chosen_per_token"
SHIFT = "logps/chosen_shift"
"""For each token of the chosen answers: its log-probability, less the reference's."""
REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/accuracies", "logps/chosen", "logps/rejected")
# In nats. Before the first update a lead is only rounding, whose sign would depend on the layout.
LEAST_LEAD = 1e-3
_COLLAPSE = math.log(0.5)
_LINES_TAKEN = 3


def with_margin(means: dict[str, float]) -> dict[str, float]:
    if "rewards/chosen" not in means or "rewards/rejected" not in means:
        return means
    return means | {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}


def find_collapse(lines: Sequence[Mapping[str, float | None]]) -> str | None:
    """A warning if, by a run's latest lines of metrics, a chosen token has lost half its probability."""
    shifts = [value for line in lines if (value := line.get(SHIFT)) is not None]
    if not shifts:
        # With no reference, the first line stands for it.
        levels = [value for line in lines if (value := line.get(PER_TOKEN)) is not None]
        shifts = [level - levels[0] for level in levels]
    held_out = [value for line in lines if (value := line.get(f"eval_{SHIFT}")) is not None]
    shift = min([statistics.median(shifts[-_LINES_TAKEN:] or [0]), *held_out[-1:]])
    if not shift < _COLLAPSE:
        return None
    return (
        f"The chosen answers' probability has collapsed: a token of theirs is {math.exp(shift):.0%} as likely as at"
        " the start. The loss can fall all the same, while the model's answers get worse."
        "\nFix: Lower --learning_rate, raise --beta or, in dpo, add sft to --loss_type."
    )
