"""Reads a retained set in a run's chat template, and holds a part of it out."""

import copy
import datetime
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qlora_dist.config.data import DataSettings
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenizedDataset, dataset_fingerprint
from qlora_dist.data.parse.columns import IMAGE_REFUSAL
from qlora_dist.data.prepare import prepare_data
from qlora_dist.data.read.sources import report_skipped_files
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.data.render.prompts import RolloutOptions
from qlora_dist.data.split import repeat_by_source_weight, split_train_eval
from qlora_dist.data.summary import dataset_warnings
from qlora_dist.errors import InputError
from qlora_dist.runtime.logs import escape_control_chars, shows_progress_bars

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.1
# Each has a whole distribution at every token, so few rows tell the drift.
_MOST_HELD_OUT = 64
_TEXT_ONLY_ADVICE = "A retained set is text alone, whatever the model. Leave out the rows that have images."
_KEYS_ADVICE = (
    "The flags of --dataset don't apply to a retained set. Its own are keys of its source, as in"
    " --retain_dataset '{path: FILE, prompt_column: NAME}'."
)


@dataclass(frozen=True, kw_only=True)
class RetainedSet:
    """The examples of --retain_dataset. One with no supervised token is a bare prompt."""

    store: TokenizedDataset
    trained: np.ndarray
    """Places in `store`, repeated by their sources' weights."""
    held_out: np.ndarray
    new_tokens: np.ndarray
    """For each example, the most tokens that the reference adds: 0 if it has its answer."""
    sources: list[str]
    """A line about each."""
    warnings: list[str]

    @classmethod
    def read(
        cls,
        settings: Settings,
        tokenizer: "PreTrainedTokenizerBase",
        run: PromptFormat,
        *,
        context_length: int | None,
        vocab_size: int,
    ) -> "RetainedSet":
        """Of the `run`'s format it takes the chat template, with what the saved model gives that by default."""
        wanted = settings.retain
        assert wanted.retain_dataset is not None
        limit = min(wanted.retain_max_length, context_length or wanted.retain_max_length)
        defaults = {"system_prompt": run.opening_system, "chat_template_kwargs": run.variables}
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = run.chat_template
        try:
            data = prepare_data(
                DataSettings(
                    dataset=wanted.retain_dataset,
                    eval_fraction=0.0,
                    cache_dir=settings.data.cache_dir,
                    max_length=limit,
                ),
                tokenizer,
                context_length=context_length,
                vocab_size=vocab_size,
                start_date=datetime.date.fromisoformat(run.date),
                show_progress=shows_progress_bars(),
                inherited={name: it for name, it in defaults.items() if it},
                rollouts=RolloutOptions(wanted.retain_max_new_tokens, takes_any_row=True),
                stratifies=False,
                keeps_every_row=True,
            )
            report_skipped_files([plan.source for plan in data.sources], has_legacy_rules=False)
        except InputError as error:
            fix = _TEXT_ONLY_ADVICE if IMAGE_REFUSAL in error.cause else _in_own_flags(error.fix)
            needs_keys = re.search(r"--(?!retain_)", fix)
            raise InputError(
                f"--retain_dataset: {_in_own_flags(error.cause)}",
                fix + f"\n{_KEYS_ADVICE}" * bool(needs_keys),
            ) from None
        store = data.train
        trained, held_out = _hold_out(store, [plan.source.spec.weight for plan in data.sources])
        room = np.minimum(wanted.retain_max_new_tokens, limit - store.lengths)
        warnings = list(map(_in_own_flags, dataset_warnings(data.summary, for_training=False)))
        for warning in warnings:
            logger.warning(warning)
        return cls(
            store=store,
            trained=trained,
            held_out=held_out,
            new_tokens=np.where(store.supervised, 0, room),
            sources=[
                f"Retained data: {it['name']}: {it['rows']:,} rows of {' and '.join(it['read_as'])}"
                for it in data.summary["sources"]
            ],
            warnings=warnings,
        )

    @property
    def fingerprint(self) -> str:
        """Of the tokens and masks of both parts."""
        return dataset_fingerprint(self.store.index[np.concatenate([self.held_out, self.trained])])

    @property
    def lengths(self) -> np.ndarray:
        """Each example's tokens, with the longest answer that it may get."""
        return self.store.lengths + self.new_tokens

    @property
    def answer_lengths(self) -> np.ndarray:
        """Of those, the tokens at which the two models are compared."""
        return self.store.supervised + self.new_tokens

    @property
    def mean_row_tokens(self) -> float:
        return float(self.lengths[self.trained].sum()) / self.count_rows(self.trained)

    @property
    def longest_written(self) -> int:
        """The most tokens in a bare prompt with its answer. 0 if all rows have theirs."""
        return int(self.lengths[self.new_tokens > 0].max(initial=0))

    def count_rows(self, places: np.ndarray | list[int]) -> int:
        """A conversation may be several examples."""
        return int((~self.store.continues[places]).sum())

    @property
    def counts(self) -> dict[str, int]:
        return {
            "rows": self.count_rows(self.trained),
            "held_out_rows": self.count_rows(self.held_out),
            "bare_prompts": int(np.count_nonzero(self.new_tokens)),
        }

    def describe(self) -> list[str]:
        """Lines for the log and the report."""
        rows, held_out, bare = self.counts.values()
        line = f"Retained: {rows:,} rows, and {held_out:,} held out"
        if bare:
            line += f"; {bare:,} are bare prompts, whose answers get up to {self.new_tokens.max():,} tokens"
        return [*map(escape_control_chars, self.sources), line]

    def first_token_among(self, tokens: Collection[int]) -> int | None:
        """One of `tokens` that some example has, if any does."""
        wanted = np.array(list(tokens), np.int64)
        for place in range(len(self.store)) if tokens else ():
            if len(found := wanted[np.isin(wanted, self.store[place].input_ids)]):
                return int(found[0])
        return None


def _in_own_flags(text: str) -> str:
    return text.replace("--max_length", "--retain_max_length").replace("--dataset ", "--retain_dataset ")


def _hold_out(store: TokenizedDataset, weights: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """The places of the examples to train on, and of the others. No seed changes them, so that runs compare."""
    index = np.array(store.index)
    index["row"] = np.cumsum(~index["continues"]) - 1  # Each piece of a long text is a row here.
    rows = int(index["row"][-1]) + 1
    try:
        kept, held_out = split_train_eval(
            [index[index["source"] == number] for number in range(len(weights))],
            min(_HELD_OUT_SHARE, _MOST_HELD_OUT / rows),
            by_prompt=True,
        )
    except InputError:
        raise InputError(
            f"--retain_dataset has {rows:,} usable row(s), all with one prompt, so none can be held out.",
            "Add rows with other prompts. A text file is one row unless its source has `sample_by: line`.",
        ) from None
    trained = np.concatenate(list(map(repeat_by_source_weight, kept, weights)))
    return index["start"].searchsorted(trained["start"]), index["start"].searchsorted(held_out["start"])
