"""A prompt to sample from, and a rollout: one completion of it, in one turn or several."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qlora_dist.data.cache import IGNORE_LABEL, Example, PromptRecord, TokenizedDataset
from qlora_dist.data.parse.messages import Message
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.read.files import row_location
from qlora_dist.eval.metrics import EvalPrompt


@dataclass(frozen=True)
class PromptRow:
    """A row's tokenised prompt, with what its rewards get."""

    ids: list[int]
    record: PromptRecord
    place: str
    """Its file and line."""

    def as_eval_prompt(self) -> EvalPrompt:
        record = self.record
        return EvalPrompt(
            self.place, dict(record.columns), self.ids, record.expected or "", 0, record.closing
        )


def read_prompt_rows(
    data: PreparedData, store: TokenizedDataset, indices: Iterable[int]
) -> Iterator[PromptRow]:
    """Reads these examples of one of the data's stores."""
    indices = list(indices)
    for index, record in zip(indices, store.prompt_records(indices), strict=True):
        path = data.sources[store.origins["source"][index]].source.files[record.file]
        yield PromptRow(store[index].input_ids.tolist(), record, row_location(path, record.number))


@dataclass
class Rollout:
    """A completion, by the very ids that were sampled, with those of its tools' results between them."""

    token_ids: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """Of the sampled tokens, at the temperature."""
    entropy: float = 0.0
    """Summed over the sampled tokens."""
    messages: list[Message] = field(default_factory=list)
    """The assistant's and the tools', without special tokens."""
    answer: str = ""
    """The last turn, with any special tokens but its stop token."""
    stopped: bool = False
    """Whether the model ended it, and no limit did."""
    tool_calls: int = 0
    tool_failures: int = 0

    def for_rewards(self) -> dict[str, Any]:
        """The fields that a reward depends on, for a JSON file."""
        return {name: vars(self)[name] for name in ("token_ids", "messages", "answer", "stopped")}

    def as_example(self, prompt: list[int]) -> Example:
        ids = np.array(prompt + self.token_ids)
        return Example(ids, np.where([False] * len(prompt) + self.is_sampled, ids, IGNORE_LABEL))
