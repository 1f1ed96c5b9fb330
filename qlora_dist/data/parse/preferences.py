"""Splits a row of preference data into one or two rows of a prompt and an answer, each good or bad.

Those are then read as sft reads any row, so an answer's tokens are the ones that sft supervises.
"""

import contextlib
import math
import os
import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qlora_dist.config.objective import OBJECTIVE_TRAITS, ObjectiveTraits
from qlora_dist.data.parse.columns import ColumnUsage, canonical_name
from qlora_dist.data.parse.conversation import cell_messages, history_messages, parse_lone_message
from qlora_dist.data.parse.messages import REASONING_KEYS, read_messages
from qlora_dist.data.parse.quality import (
    CHOSEN_COLUMNS,
    KTO_LABEL_COLUMNS,
    REJECTED_COLUMNS,
    parse_desirable_label,
)
from qlora_dist.data.parse.shapes import (
    CONVERSATION_COLUMNS,
    PROMPT_COLUMNS,
    ColumnHints,
    RowSchema,
    detect_schema,
)
from qlora_dist.data.parse.values import BadRow, Values, as_json_objects, as_text, column_key

_PROMPT_IDS = "prompt_ids"
_SHORTEST_REPEAT = 16  # characters
_LARGEST_MARGIN = 1e6
_LAST_ANSWER = "last answer"
_PER_SIDE_COLUMNS = ("tools", "system")
# How the pair was picked, which its order already says.
_PAIR_SCORE_COLUMN = re.compile(
    r"(chosen|rejected)(avg)?(score|rating|model|reward)|(score|rating|model|reward)(chosen|rejected)"
)
# In Anthropic's transcripts, which are plain text.
_ANSWER_MARKER = "\n\nAssistant:"
# What UltraFeedback says of how the completions were made and judged.
_ANNOTATION_COLUMNS = ("completions", "models", "correct_answers", "incorrect_answers")


class RejectedImagesRow(dict[str, object]):
    """A pair's row with the rejected side's own images in it. It stands in the column that named those."""


class PreferenceSide(NamedTuple):
    """One answer of a preference row with its prompt, as a row that sft could read."""

    row: dict[str, object]
    is_good: bool


@dataclass(frozen=True)
class PreferenceFlags:
    """The flags that name the columns of preference data, and the kind of example that is wanted of it."""

    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None
    kind: ObjectiveTraits = field(default_factory=lambda: OBJECTIVE_TRAITS["dpo"], kw_only=True)

    @property
    def expected_columns_hint(self) -> str:
        pairs = "Pairs have `chosen` and `rejected`, or the columns of --chosen_column and --rejected_column."
        if self.kind.has_pairs:
            return (
                f"{pairs} For answers with a label, run kto; for answers alone, sft, or give --objective sft."
            )
        return f"A row has a prompt, an answer, and `label` or the column of --label_column. {pairs}"


@dataclass(frozen=True)
class PreferenceColumns:
    """Where the rows of one file keep their good and bad answers."""

    shape: RowSchema
    """The schema of the rows that `split_sides` gives."""
    prompt: str | None
    answer: str
    rejected: str | None = None
    label: str | None = None
    grading: tuple[str, ...] = ()
    """The `canonical_name`s of columns that nothing is lost with."""
    unattributed: tuple[str, ...] = ()
    """Columns that sft would add to an answer. Beside a pair, nothing says whose they are."""
    per_side: tuple[str, ...] = ()
    """Columns of which the rejected side may have its own, with `rejected_` in front."""
    margin: str | None = None
    """For a reward model: the column that says by how much the chosen answer should lead."""
    parses_lone_messages: bool = False
    """Whether an answer that spells one message in JSON, as a table's cell must, is that message."""

    @classmethod
    def detect(
        cls, columns: Iterable[str], flags: PreferenceFlags, hints: ColumnHints
    ) -> "PreferenceColumns | None":
        """Finds a pair's columns or, for kto, those of a labelled answer. None if the row has neither."""
        present = [column_key(name) for name in columns if canonical_name(name) not in hints.ignored]

        def find_column(named: str | None, known: Iterable[str]) -> str | None:
            return next((name for name in ([column_key(named)] if named else known) if name in present), None)

        chosen = find_column(flags.chosen, (*CHOSEN_COLUMNS, "chosen_ids", "chosen_messages"))
        rejected = find_column(flags.rejected, (*REJECTED_COLUMNS, "rejected_ids"))
        margin = find_column(None, ["margin"]) if flags.kind.has_score_head else None
        if rejected and chosen != rejected and not flags.label:
            if chosen == "chosen_ids" and _PROMPT_IDS in present:
                return cls(RowSchema("token ids", "input_ids"), _PROMPT_IDS, chosen, rejected, margin=margin)
            if chosen == "chosen_ids" and flags.kind.has_score_head:  # Whole texts, as TRL has them.
                return cls(RowSchema("token ids", "input_ids"), None, chosen, rejected, margin=margin)
            placed = [name for name in hints.format_fields if name not in (chosen, rejected, "system")]
            prompt = find_column(
                hints.question_column(present), (*PROMPT_COLUMNS, *CONVERSATION_COLUMNS, *placed)
            )
            if not (chosen or flags.chosen) and rejected == "rejected_response" and "messages" in present:
                prompt, chosen = "messages", _LAST_ANSWER  # As ms-swift has it.
            elif not (chosen or flags.chosen) and rejected == "rejected_messages" and "messages" in present:
                prompt, chosen = None if prompt == "messages" else prompt, "messages"
            if chosen and (prompt or not hints.prompt):
                is_alpaca = prompt == "instruction" and "input" in present and len(hints.listed_columns()) < 2
                return cls(
                    hints.make_schema(
                        "Alpaca" if is_alpaca else "prompt and answer", prompt or "prompt", chosen
                    ),
                    prompt,
                    chosen,
                    rejected,
                    grading=tuple(filter(_PAIR_SCORE_COLUMN.fullmatch, map(canonical_name, present))),
                    unattributed=tuple(name for name in present if name in REASONING_KEYS),
                    per_side=() if hints.has_legacy_rules else _PER_SIDE_COLUMNS,
                    margin=margin,
                    parses_lone_messages=not hints.has_legacy_rules,
                )
        if flags.kind.has_pairs or not (label := find_column(flags.label, KTO_LABEL_COLUMNS)):
            return None
        if {_PROMPT_IDS, "completion_ids"} <= set(present):
            return cls(RowSchema("token ids", "input_ids"), _PROMPT_IDS, "completion_ids", label=label)
        own = detect_schema([name for name in present if name != label], hints)
        if own and own.kind == "conversation":
            own = hints.make_schema("prompt and answer", own.main, _LAST_ANSWER)
        if not (own and own.answer):
            return None
        return cls(own, own.main, own.answer, label=label, parses_lone_messages=not hints.has_legacy_rules)

    @property
    def columns(self) -> list[str]:
        names = (self.prompt, self.answer, self.rejected, self.label)
        return [name for name in names if name and name != _LAST_ANSWER]

    def split_sides(self, row: Mapping[str, object]) -> list[PreferenceSide]:
        """Returns a labelled row's one side, or a pair's two with the chosen one first."""
        if not self.rejected:
            return self._build_sides(row)
        own = {name: it for name in self.per_side if (it := row.get(f"rejected_{name}")) is not None}
        variant = next((it for it in row.values() if isinstance(it, RejectedImagesRow)), None)
        sides = self._build_sides(self._shared_columns(row))
        if variant or own:
            sides[1] = self._build_sides(self._shared_columns(variant or row) | own)[1]
        return sides

    def read_margin(self, row: Mapping[str, object]) -> float:
        """Returns a pair's margin, which is 0 if it has none."""
        value = ColumnUsage(row).get(self.margin) if self.margin else None
        if value is None or value == "":
            return 0.0
        with contextlib.suppress(ValueError):
            if isinstance(value, str | int | float) and abs(float(value)) < _LARGEST_MARGIN:
                return float(value)
        raise BadRow(
            f"The column {self.margin!r} is {value!r:.60}, which is no margin.",
            f"Write a number, or give --ignore_columns {self.margin}.",
        )

    def _shared_columns(self, row: Mapping[str, object]) -> dict[str, object]:
        own = [f"rejected_{name}" for name in self.per_side]
        return {
            name: it for name, it in row.items() if name not in own and not isinstance(it, RejectedImagesRow)
        }

    def _build_sides(self, row: Mapping[str, object]) -> list[PreferenceSide]:
        cells = ColumnUsage(row)
        for column in self.columns:
            # Two whole conversations need no prompt beside them.
            is_optional = (
                column == self.prompt and cell_messages(cells.get(self.answer), self.answer) and self.rejected
            )
            if not is_optional:
                cells.require(column)
        prompt, answer = cells.get(self.prompt or ""), cells.get(self.answer)
        if self.answer == _LAST_ANSWER:
            prompt, answer = split_off_last_completion(as_json_objects(prompt, self.shape.main))
        answers = [answer, *([cells[self.rejected]] if self.rejected else [])]
        others = self._other_columns(row, answers)
        if self.parses_lone_messages:
            answers = list(map(parse_lone_message, answers))
        if self.rejected and self.shape.kind != "token ids":
            prompt, answers = self._resolve_prompt(prompt, answers, others)
        labels = [self._parse_label(cells[self.label])] if self.label else [True, False]
        return [
            PreferenceSide(others | self._example_columns(prompt, answer), it)
            for answer, it in zip(answers, labels, strict=True)
        ]

    def repeats_prompt(self, sides: list[PreferenceSide]) -> bool:
        """Whether both answers are texts that start with their prompt, which then stands twice."""
        prompt = sides[0].row.get(self.shape.main)
        if len(sides) < 2 or not isinstance(prompt, str) or len(prompt) < _SHORTEST_REPEAT:
            return False
        return all(str(side.row[self.answer]).startswith(prompt) for side in sides)

    def _other_columns(self, row: Mapping[str, object], answers: list[object]) -> dict[str, object]:
        others: dict[str, object] = {}
        for name, value in row.items():
            column = column_key(name)
            # Such as UltraFeedback's `messages`, which is the chosen side once more.
            is_copy = column in CONVERSATION_COLUMNS and value in answers
            if column in self.unattributed:
                others[f"{name} of the pair"] = value  # So that it is reported.
            elif column == "history" and (entries := history_messages(value)):
                others[name] = [entry | {"weight": 0} for entry in entries]
            elif column not in (*self.columns, self.margin) and not is_copy:
                others[name] = value
        return others

    def _example_columns(self, prompt: object, answer: object) -> dict[str, object]:
        if self.shape.kind != "token ids":
            return {self.shape.main: prompt, self.answer: answer}
        prompt = prompt if self.prompt else []
        if not (isinstance(prompt, list) and isinstance(answer, list)):
            raise BadRow(
                f"The columns {self.columns} don't hold lists of token ids.", "Store each as a list."
            )
        return {"input_ids": prompt + answer, "completion_mask": [0] * len(prompt) + [1] * len(answer)}

    def _parse_label(self, value: object) -> bool:
        if (is_good := parse_desirable_label(self.label or "", value)) is None:
            raise BadRow(
                f"The column {self.label!r} is {value!r:.60}, not good or bad.", "Write true or false."
            )
        return is_good

    def _resolve_prompt(
        self, prompt: object, answers: list[object], others: dict[str, object]
    ) -> tuple[object, list[object]]:
        """Returns a pair's prompt and answers. The prompt may be inside the answers, as what both start with."""
        names = (self.answer, self.rejected or "")
        if any(isinstance(answer, bool) for answer in answers):
            raise BadRow(
                f"The columns {list(names)} hold true or false, not answers.",
                "For labels, run kto with --label_column.",
            )
        chosen, rejected = (cell_messages(answer, name) for answer, name in zip(answers, names, strict=True))
        if self.prompt in CONVERSATION_COLUMNS and prompt in answers:
            prompt = None
        elif asked := cell_messages(prompt, self.shape.main):
            prompt = _strip_chosen_from_prompt(asked, _message_texts(chosen) if chosen else [str(answers[0])])
        if chosen is None or rejected is None:
            texts = (
                as_text(answer, f"The column {name!r}") for answer, name in zip(answers, names, strict=True)
            )
            return (prompt, answers) if prompt is not None else _extract_common_prompt(*texts)
        if (
            isinstance(prompt, list | dict)
            or not (chosen and rejected)
            or {_message_role(chosen[0]), _message_role(rejected[0])} == {"assistant"}
        ):
            if prompt is None:
                raise BadRow(
                    "The row has two answers and no prompt.", "Add one, or name it with --prompt_column."
                )
            return prompt, [chosen, rejected]
        most = min(len(chosen), len(rejected)) - 1
        shared = next((place for place in range(most) if chosen[place] != rejected[place]), most)
        if not shared or {_message_role(chosen[shared]), _message_role(rejected[shared])} != {"assistant"}:
            raise BadRow(
                f"The two conversations first differ or end in message {shared + 1}, which is no answer.",
                "Give both the same prompt, and an answer each.",
            )
        if isinstance(prompt, str) and not any(
            prompt.strip() in text for text in _message_texts(chosen[:shared])
        ):
            others[f"{self.prompt} beside the messages"] = prompt  # So that it is reported.
        return chosen[:shared], [chosen[shared:], rejected[shared:]]


def _message_role(entry: object) -> str:
    turns = read_messages([entry], ColumnUsage({}))
    return turns[0].message["role"] if turns else ""


def _message_texts(entries: list[dict[str, object]]) -> list[str]:
    return [str(turn.message["content"]) for turn in read_messages(entries, ColumnUsage({}))]


def _strip_chosen_from_prompt(prompt: list[dict[str, object]], chosen: list[str]) -> list[dict[str, object]]:
    """Removes the chosen answer from a prompt's column that holds the whole chosen conversation."""
    if _message_role(prompt[-1]) != "assistant":
        return prompt
    if len(prompt) > 1 and _message_texts(prompt[-1:]) == chosen[-1:]:
        return prompt[:-1]
    raise BadRow(
        "The prompt ends in an answer that is not the chosen one.", "End it with the user's message."
    )


def split_off_last_completion(messages: list[dict[str, object]]) -> tuple[object, object]:
    """Splits messages after the user's last one. All that follows, with any tool calls, is the answer."""
    asked = [place for place, entry in enumerate(messages) if _message_role(entry) == "user"]
    if not asked or asked[-1] + 1 == len(messages):
        raise BadRow(
            "The conversation doesn't end in an answer to the user.", "Add the answer that is judged."
        )
    return messages[: asked[-1] + 1], messages[asked[-1] + 1 :]


def _extract_common_prompt(chosen: str, rejected: str) -> tuple[object, list[object]]:
    """Splits two whole texts into the prompt that they share and their two answers."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if _ANSWER_MARKER in common:
        length = common.rindex(_ANSWER_MARKER) + len(_ANSWER_MARKER)
    else:
        # Before the last space, which belongs to the next word's token; in a script with none, where they part.
        words = re.search(r"\s\S*\Z", common)
        length = words.start() if words else min(len(common), len(chosen) - 1, len(rejected) - 1)
    if length <= 0:
        raise BadRow(
            "The row has no prompt, and its two texts don't start alike.",
            "Name the prompt's column with --prompt_column.",
        )
    return chosen[:length], [chosen[length:], rejected[length:]]


class TiedRow(dict[str, object]):
    """A pair whose row rates no completion above another, so that it teaches no preference."""


def has_rated_completions(values: Values) -> bool:
    cell = values.get("completions")
    return isinstance(cell, list) and all(isinstance(it, dict) and "response" in it for it in cell)


def pair_best_and_worst(values: Values) -> Values:
    """Ranks by `overall_score`, and where that ties or is lacking by the mean of the annotations' ratings."""
    answered = [it for it in values["completions"] if str(it["response"] or "").strip()]
    scales = [[_number(it.get("overall_score")) for it in answered], list(map(_mean_rating, answered))]
    if answered and all(it is None for scale in scales for it in scale):
        raise BadRow(
            "No entry of 'completions' has a rating.",
            "Give each an `overall_score`, or write the pair as `chosen` and `rejected`.",
        )
    # Completions compare only on a scale that all of them have. If there is none, the unrated are left out.
    fullest = max(scales, key=lambda scale: sum(it is not None for it in scale))
    rated = [place for place, it in enumerate(fullest) if it is not None]
    shared = [scale for scale in scales if all(scale[place] is not None for place in rated)]
    ratings = {place: [scale[place] or 0.0 for scale in shared] for place in rated}
    row = {name: it for name, it in values.items() if name not in _ANNOTATION_COLUMNS}
    if rated:
        best, worst = (pick(ratings, key=ratings.__getitem__) for pick in (max, min))
        chosen, rejected = answered[best]["response"], answered[worst]["response"]
        if chosen != rejected:
            return row | {"chosen": chosen, "rejected": rejected}
    return TiedRow(row, chosen="", rejected="")


def _mean_rating(completion: Mapping[str, object]) -> float | None:
    aspects = completion.get("annotations")
    # The first release has each aspect's one annotation in a list.
    entries = [
        entry
        for it in (aspects.values() if isinstance(aspects, dict) else ())
        for entry in (it if isinstance(it, list) else [it])
    ]
    ratings = [_number(it.get("Rating")) for it in entries if isinstance(it, dict)]
    known = [it for it in ratings if it is not None]
    return statistics.fmean(known) if known else _number(completion.get("fine-grained_score"))


def _number(value: object) -> float | None:
    """A rating may be text, and `N/A` where the aspect doesn't apply."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str | int | float) and math.isfinite(number := float(value)):
            return number
    return None
