"""The answers that a row may be given: one list of labels for all rows, or the row's own options."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from qlora_dist.data.parse.columns import ColumnUsage
from qlora_dist.data.parse.conversation import find_options
from qlora_dist.data.parse.shapes import RowSchema, read_choice_options
from qlora_dist.data.parse.values import BadRow, column_key


@dataclass(frozen=True)
class Choices:
    """--choices, as the data has resolved it. A run stores it."""

    labels: list[str] = field(default_factory=list)
    column: str | None = None
    are_letters: bool = True
    """Whether options that the prompt shows with letters are answered by those, and not by their texts."""

    @classmethod
    def of_answers(cls, answers: Iterable[str]) -> "Choices":
        """The distinct answers, sorted. Of those that differ only by case or spaces, the first stands for all."""
        first: dict[str, str] = {}
        for answer in answers:
            first.setdefault(label_key(answer), answer)
        return cls(sorted(first.values()))

    def of_row(self, usage: ColumnUsage, shape: RowSchema) -> Collection[str]:
        """The row's choices, in their order."""
        if self.column is None:
            return self._label_set
        key = column_key(self.column)
        row = {column_key(name): it for name, it in usage.row.items()}
        if key not in row:
            raise BadRow(
                f"--choices names the column {self.column!r}, and the row has only {list(usage.row)[:30]}.",
                "Add that column or, if the name is yours, correct it. A list of answers is like [billing,refund].",
            )
        options = read_choice_options(row, (key,))
        if options is None:
            raise BadRow(
                f"The column {self.column!r} holds no list of choices.",
                'Write it like ["billing", "refund"].',
            )
        shown = find_options(usage, shape) if self.are_letters else None
        if shown and shown.columns == (key,):
            return options.letters
        return dict.fromkeys(filter(None, options.texts))

    @cached_property
    def _label_set(self) -> Mapping[str, None]:
        return dict.fromkeys(self.labels)


def label_key(label: str) -> str:
    """What labels that differ only by case or spaces have in common."""
    return _composed("".join(label.split()).casefold())


def _composed(text: str) -> str:
    """One spelling for an accent, which macOS writes as a character of its own."""
    return unicodedata.normalize("NFC", text)


def find_choice(label: str, choices: Collection[str]) -> str | None:
    """The choice that a row's answer spells, if there is just one."""
    if label in choices:
        return label
    key = label_key(label)
    alike = [it for it in choices if label_key(it) == key]
    alike = [it for it in alike if _composed(it.strip()) == _composed(label.strip())] or alike
    return alike[0] if len(alike) == 1 else None


def answers_are_letters(column: str, answered: Iterable[tuple[ColumnUsage, RowSchema, str]]) -> bool:
    """Whether most of these rows' answers are letters of their options. True if there are no rows."""
    lettered = Choices(column=column)
    votes = [label.strip() in lettered.of_row(usage, shape) for usage, shape, label in answered]
    return 2 * sum(votes) >= len(votes)
