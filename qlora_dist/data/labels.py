"""The labels of a data set: found before it is tokenised, given one spelling each, and counted."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from qlora_dist.config.choices import ChoicesFlag
from qlora_dist.data.cache import first_of_each_row
from qlora_dist.data.parse.columns import ColumnUsage
from qlora_dist.data.parse.images import insert_image_markers
from qlora_dist.data.parse.shapes import CLASS_LABEL_COLUMNS
from qlora_dist.data.parse.values import BadRow, Row, column_key
from qlora_dist.data.render.choices import Choices, answers_are_letters, find_choice, label_key, read_label
from qlora_dist.data.source_plan import SourcePlan, uses_chat_template
from qlora_dist.data.summary import list_labels
from qlora_dist.errors import InputError

# With no --choices, answers are plainly labels if all are this short, and they repeat this often.
_LONGEST_LABEL, _MOST_WORDS, _MOST_LABELS, _FEWEST_ROWS_FOR_EACH = 60, 6, 1000, 4
_MOST_GRADES = 11
_ROWS_SURVEYED, _ROWS_ASKED_FOR_LETTERS = 200_000, 200
_NO_LABEL, _MORE_THAN_TEXT = -1, -2


@dataclass
class DatasetLabels:
    """Each row's label, for the training sources and then the held-out ones."""

    plans: Sequence[SourcePlan]
    training_count: int
    spellings: list[str]
    """The distinct answers, as typed."""
    rows: list[np.ndarray]
    """For each row of each source, its answer's place in `spellings`, or a negative number."""
    choices: Choices | None = None

    @classmethod
    def read(
        cls,
        training: Sequence[SourcePlan],
        held_out: Sequence[SourcePlan],
        asked: ChoicesFlag | None,
        *,
        are_known: bool,
    ) -> "DatasetLabels | None":
        """None unless the answers are plainly labels, or are `asked` or known to be."""
        plans, places, rows = [*training, *held_out], dict[str, int](), []
        for plan in plans:
            if asked:
                _require_answers(plan)
            own = []
            for path, row in plan.rows():
                label = _label_of(plan, path, row)
                lacking = _MORE_THAN_TEXT if label is None else _NO_LABEL
                own.append(places.setdefault(label, len(places)) if label else lacking)
                if not (asked or are_known) and (not _is_short(label) or len(places) > _MOST_LABELS):
                    return None
            rows.append(np.array(own, np.int64))
        labels = cls(plans, len(training), list(places), rows)
        if asked:
            labels.choices = labels.resolve_choices(asked)
        return labels if asked or are_known or labels.are_plainly_labels() else None

    def checked_rows(self, source: int) -> Iterator[tuple[Path, Row]]:
        """Yields a source's rows, with each answer spelled as its choice. One that is none makes a bad row."""
        plan = self.plans[source]
        # The file may have grown since, which is refused once it is read.
        for (path, row), place in zip(plan.rows(), self.rows[source].tolist(), strict=False):
            try:
                if self.choices and place != _NO_LABEL:
                    row = self._as_choice(self.choices, plan, path, row, place)
            except BadRow as bad:
                row = row._replace(values=bad)
            yield path, row

    def strata(self, index: np.ndarray) -> np.ndarray:
        """For each example of a cache's index, a number that its label shares with its other spellings."""
        numbers: dict[str, int] = {}
        alike = [numbers.setdefault(label_key(it), len(numbers)) for it in self.spellings]
        return np.array([*alike, -1, -1])[self._places(index)]

    def summarise(self, training: Sequence[np.ndarray], held_out: Sequence[np.ndarray]) -> dict[str, Any]:
        """Counts the rows of each label that have become examples."""
        choices = self.choices
        if choices and choices.column:
            return {"choices": dataclasses.asdict(choices)}
        names = [(choices and find_choice(it, choices.labels)) or self._trim(it) for it in self.spellings]
        train, held = (self._count(it, names) for it in (training, held_out))
        used = self._count([*training, *held_out], self.spellings)
        warns = bool(choices) or self.plans[0].settings.choices is None  # Not under --choices none.
        return {
            "warns": warns,
            "choices": choices and dataclasses.asdict(choices),
            "train": dict(train.most_common()),
            "eval": dict(held.most_common()),
            "respelled": {a: b for a, b in zip(self.spellings, names, strict=True) if a != b and used[a]},
            "beyond_limit": [_labels_beyond_limit(it) if warns else None for it in self.plans],
        }

    def _places(self, index: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0, *map(len, self.rows)])
        return np.concatenate(self.rows)[starts[index["source"]] + index["row"]]

    def _count(self, indexes: Sequence[np.ndarray], names: Sequence[str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for index in indexes:
            places = self._places(index[first_of_each_row(index)])
            counts.update(names[it] for it in places.tolist() if it >= 0)
        return counts

    def _training_answers(self) -> Counter[str]:
        places = np.concatenate(self.rows[: self.training_count])
        return Counter(self.spellings[it] for it in places[places >= 0].tolist())

    def are_plainly_labels(self) -> bool:
        """Whether the answers repeat often. Many numbers are likely results, unless their column says otherwise."""
        answers = self._training_answers()
        is_named = all(it.shape.answer in CLASS_LABEL_COLUMNS for it in self.plans[0].files.values())
        numbers = sum(not any(map(str.isalpha, it)) for it in answers)
        repeat = answers.total() >= _FEWEST_ROWS_FOR_EACH * max(2, len(answers))
        return repeat and (is_named or numbers <= _MOST_GRADES)

    def _trim(self, label: str) -> str:
        """Many chat templates trim an answer. Elsewhere its space may be all that parts a label from its prompt."""
        return label.strip() if any(map(uses_chat_template, self.plans)) else label

    def resolve_choices(self, asked: ChoicesFlag) -> Choices:
        if asked.column:
            answered = (
                (_usage_of(plan, path, row), plan.files[path].shape, self.spellings[place])
                for plan, places in zip(self.plans, self.rows, strict=True)
                for (path, row), place in zip(plan.rows(), places.tolist(), strict=False)
                if place >= 0
            )
            are_letters = answers_are_letters(asked.column, islice(answered, _ROWS_ASKED_FOR_LETTERS))
            return Choices(column=asked.column, are_letters=are_letters)
        if asked.labels:
            return Choices(list(map(self._trim, asked.labels)))
        answers = self._training_answers()
        labels = Choices.of_answers(self._trim(it) for it, _ in answers.most_common()).labels
        is_many = len(labels) > _MOST_LABELS or not all(map(_is_short, labels))
        if len(labels) < 2 or (is_many and 2 * len(labels) > answers.total()):
            raise InputError(
                f"--choices auto finds {len(labels):,} distinct answer(s) in {answers.total():,} rows:"
                f" {list_labels(labels) or 'none'}. Those are no set of labels.",
                "If the file is sorted by label, take all of it, or shuffle it before a `limit`."
                if len(labels) < 2
                else "Check that the right column is the answer. For free text, leave --choices out.",
            )
        return Choices(labels)

    def _as_choice(self, choices: Choices, plan: SourcePlan, path: Path, row: Row, place: int) -> Row:
        if place == _MORE_THAN_TEXT:
            raise BadRow(
                "The answer has reasoning or calls a tool, and --choices scores a label that comes at once.",
                "Take that out of the rows, or give --choices none.",
            )
        assert not isinstance(row.values, BadRow)
        label, shape = self.spellings[place], plan.files[path].shape
        allowed = choices.of_row(ColumnUsage(row.values, plan.hints.ignored), shape)
        if (choice := find_choice(label, allowed)) is None:
            raise self._unknown_label(label, allowed)
        if choice == label:
            return row
        column = next(it for it in row.values if column_key(it) == (shape.answer or shape.main))
        changed = row._replace(values=row.values | {column: _replace_last(row.values[column], label, choice)})
        if _label_of(plan, path, changed) != choice:
            raise BadRow(
                f"The answer {label!r} differs from {choice!r} only by case or spaces.", "Spell it so."
            )
        return changed

    def _unknown_label(self, label: str, allowed: Collection[str]) -> BadRow:
        cause = f"The answer {label[:200]!r} is none of the {len(allowed):,} choices: {list_labels(allowed)}."
        if self.choices and self.choices.column:
            return BadRow(cause, "Write it as its option is written.")
        return BadRow(
            f"{cause} No model could get it right.",
            "Correct it, add training rows with that label, or list all labels in --choices.",
        )


def _require_answers(plan: SourcePlan) -> None:
    for path, file in plan.files.items():
        if not file.shape.has_prompt:
            raise InputError(
                f"--choices needs prompts with answers, and {path} holds {file.shape.kind}.",
                "Name them with --prompt_column and --completion_column, or give --choices none.",
            )
        column = (asked := plan.settings.asked_choices) and asked.column
        if column and column_key(column) not in map(column_key, file.columns):
            raise InputError(
                f"--choices names the column {column!r}, and {path} has only {list(file.columns)[:30]}.",
                "Correct the name. For a list of answers, write them like [billing,refund].",
            )


def _usage_of(plan: SourcePlan, path: Path, row: Row) -> ColumnUsage:
    """The row as the parsers take it. No image is opened."""
    values = row.checked_values()
    if plan.converter.image_rules and (texts := plan.files[path].text_columns):
        values = insert_image_markers(values, texts, plan.hints.ignored, lambda _: "")
    return ColumnUsage(values, plan.hints.ignored)


def _label_of(plan: SourcePlan, path: Path, row: Row) -> str | None:
    file = plan.files[path]
    with suppress(BadRow):  # It is refused when it is tokenised, by its line.
        return read_label(plan.formatter, _usage_of(plan, path, row), file.shape, file.style)
    return ""


def _is_short(label: str | None) -> bool:
    if label is None or len(label) > _LONGEST_LABEL:
        return False
    return (
        len(label.split()) <= _MOST_WORDS and "\n" not in label.strip() and not label.startswith(("{", "["))
    )


def _replace_last(cell: object, old: str, new: str) -> object:
    """A copy of a cell, with the last text that is `old` replaced, however deep it lies."""
    if isinstance(cell, list | dict):
        for key in reversed(cell) if isinstance(cell, dict) else reversed(range(len(cell))):
            if (item := _replace_last(cell[key], old, new)) is not cell[key]:
                copy = cell.copy()
                copy[key] = item
                return copy
    return new if cell == old or (isinstance(cell, bool) and str(cell).lower() == old) else cell


def _labels_beyond_limit(plan: SourcePlan) -> list[int] | None:
    """How many labels a source has within its limit or slice, and how many without, if those differ."""
    source = plan.source
    if not (source.spec.limit or any(source.bounds)):
        return None
    whole = dataclasses.replace(
        source, spec=dataclasses.replace(source.spec, limit=None), bounds=(None, None)
    )
    kept, every = set[str](), set[str]()
    for found, rows in ((kept, source), (every, whole)):
        with suppress(InputError):  # A fault beyond the limit is none of the run's.
            for path, row in islice(rows.rows(plan.options), _ROWS_SURVEYED):
                if label := _label_of(plan, path, row):
                    found.add(label_key(label))
    return [len(kept), len(kept | every)] if every - kept else None
