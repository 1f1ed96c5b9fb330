"""The interface of an objective, SFT as its simplest case, and what the preference objectives share.

Sums add over micro-batches and ranks, and denominators come from the whole update, so no layout changes the loss.
"""

import io
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np
import xxhash
from torch import Tensor

from qlora_dist.data.cache import IGNORE_LABEL, Example, TokenizedDataset
from qlora_dist.kernels.head import HeadFunction

REFERENCE_FILE = "reference.npz"

CHOSEN_LOGP_PER_TOKEN_KEY = "logps/chosen_per_token"
CHOSEN_LOGP_SHIFT_KEY = "logps/chosen_shift"
"""For each token of the chosen completions: its log-probability, less the reference's."""
REWARD_METRIC_KEYS = (
    "rewards/chosen",
    "rewards/rejected",
    "rewards/accuracies",
    "logps/chosen",
    "logps/rejected",
)
# In nats. Before the first update a margin is only rounding, whose sign would depend on the layout.
MIN_REWARD_MARGIN = 1e-3
_COLLAPSE_LOG_RATIO = math.log(0.5)
_COLLAPSE_WINDOW = 3


@dataclass(frozen=True)
class ExampleGroup:
    """Examples that must stay in one micro-batch: one example, or a pair."""

    indices: tuple[int, ...]
    """Of the examples in their store."""
    examples: tuple[Example, ...]
    is_trie: ClassVar[bool] = False
    """Whether they share even a single token, as the many short answers to one prompt should."""

    @property
    def supervised(self) -> int:
        """How many log-probabilities the group gets."""
        return sum(map(count_supervised_tokens, self.examples))


def count_supervised_tokens(example: Example) -> int:
    """Count the tokens that carry a loss. Nothing predicts an example's first token."""
    return int((example.labels[1:] != IGNORE_LABEL).sum())


GroupLogProbFn = Callable[[Sequence[ExampleGroup]], list[Tensor]]
"""For each group, its supervised tokens' log-probabilities, with no gradient. All ranks must call it together."""


class Objective(Protocol):
    """A training objective. Its loss is each of its sums over that sum's denominator, added up."""

    has_uniform_token_weights: bool
    """Whether every log-probability always gets the same gradient. A trained head then needs only one pass."""
    measured: tuple[str, ...] = ()
    """Those of its sums that are only logged, and are no part of the loss."""
    extremes: tuple[str, ...] = ()
    """The names under which the two ends of `pop_range` are logged, if it has any."""
    temperature: float = 1.0
    """What the logits are divided by."""
    takes_noise: bool = True
    """Whether the run's dropout and NEFTune apply to it."""
    balances_routers: bool = True
    """Whether the balance loss of trained routers is added to it. An update has that once."""

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        """Group the examples of an update."""

    def referenced(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        """What the reference must have scored before these examples can be trained on or evaluated."""
        return []

    def prepare(self, groups: list[ExampleGroup], score: GroupLogProbFn, step: int) -> list[ExampleGroup]:
        """Add to the groups what only the whole update can tell, such as a baseline."""
        return groups

    def head_function(self, groups: Sequence[ExampleGroup]) -> HeadFunction | None:
        """What `sums` gets of one micro-batch, if not log-probabilities. All ranks call it, and it may run a model."""
        return None

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        """Count what each sum is divided by, over the whole update."""

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        """Sum each term over one micro-batch. `log_probs` [supervised] has one example after another."""

    def conclude(self, means: dict[str, float]) -> dict[str, float]:
        """Add the metrics that follow from the means of the others."""
        return means

    def pop_range(self) -> list[float]:
        """The least and the greatest value that `sums` has seen on this rank since the last call, if it saw any."""
        return []


class SFTObjective(Objective):
    """Next-token cross-entropy, in which every supervised token of an update counts alike."""

    has_uniform_token_weights = True

    def groups(self, store: TokenizedDataset, indices: Sequence[int]) -> list[ExampleGroup]:
        return [ExampleGroup((index,), (store[index],)) for index in indices]

    def denominators(self, groups: Sequence[ExampleGroup]) -> dict[str, float]:
        return {"cross_entropy": sum(group.supervised for group in groups)}

    def sums(self, log_probs: Tensor, groups: Sequence[ExampleGroup]) -> dict[str, Tensor]:
        return {"cross_entropy": -log_probs.sum()}


@dataclass
class ReferenceLogProbs:
    """Each completion's log-probability under the reference model, which is the run's first weights.

    An example is found by its content, so no order, weight or layout matters.
    """

    log_probs: dict[int, float] = field(default_factory=dict)
    seconds: float = 0.0
    """The time that scoring has taken."""

    def __getitem__(self, example: Example) -> float:
        return self.log_probs[_hash_example(example)]

    def unscored_groups(self, groups: Iterable[ExampleGroup]) -> list[ExampleGroup]:
        return [
            it
            for it in groups
            if any(_hash_example(example) not in self.log_probs for example in it.examples)
        ]

    def add(self, groups: list[ExampleGroup], score: GroupLogProbFn) -> None:
        """Score the groups and keep their log-probabilities. The live model must be the reference."""
        for group, log_probs in zip(groups, score(groups), strict=True):
            parts = log_probs.split(list(map(count_supervised_tokens, group.examples)))
            for example, part in zip(group.examples, parts, strict=True):
                self.log_probs.setdefault(_hash_example(example), part.sum().item())

    def to_bytes(self, model: str) -> bytes:
        """Serialise as an .npz file. `model` tells this reference from others."""
        buffer = io.BytesIO()
        digests = np.fromiter(self.log_probs, np.uint64)
        values = np.fromiter(self.log_probs.values(), np.float32)
        np.savez(buffer, model=model, seconds=self.seconds, digests=digests, log_probs=values)
        return buffer.getvalue()

    @classmethod
    def read(cls, path: Path, model: str | None) -> "ReferenceLogProbs":
        """Load what `to_bytes` wrote. It is empty if there is no file, or if that is of another `model`."""
        if not path.is_file():
            return cls()
        with np.load(path, allow_pickle=False) as stored:
            if model not in (None, str(stored["model"])):
                return cls()
            pairs = zip(stored["digests"].tolist(), stored["log_probs"].tolist(), strict=True)
            return cls(dict(pairs), float(stored["seconds"]))


def _hash_example(example: Example) -> int:
    return xxhash.xxh3_64_intdigest(np.stack(example).astype("<i8").tobytes())


def add_reward_margin(means: dict[str, float]) -> dict[str, float]:
    if "rewards/chosen" not in means or "rewards/rejected" not in means:
        return means
    return means | {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}


def detect_chosen_logp_collapse(lines: Sequence[Mapping[str, float | None]]) -> str | None:
    """A warning if, by a run's latest lines of metrics, a chosen token has lost half its probability."""
    shifts = [value for line in lines if (value := line.get(CHOSEN_LOGP_SHIFT_KEY)) is not None]
    if not shifts:
        # With no reference, the first line stands for it.
        levels = [value for line in lines if (value := line.get(CHOSEN_LOGP_PER_TOKEN_KEY)) is not None]
        shifts = [level - levels[0] for level in levels]
    held_out = [value for line in lines if (value := line.get(f"eval_{CHOSEN_LOGP_SHIFT_KEY}")) is not None]
    shift = min([statistics.median(shifts[-_COLLAPSE_WINDOW:] or [0]), *held_out[-1:]])
    if not shift < _COLLAPSE_LOG_RATIO:
        return None
    return (
        f"The chosen answers' probability has collapsed: a token of theirs is {math.exp(shift):.0%} as likely as at"
        " the start. The loss can fall all the same, while the model's answers get worse."
        "\nFix: Lower --learning_rate, raise --beta or, in dpo, add sft to --loss_type."
    )
