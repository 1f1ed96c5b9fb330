"""The options of a multiple-choice question: where a row keeps them, and which one its answer names."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from string import ascii_uppercase

from qlora_dist.data.rows.names import is_empty
from qlora_dist.data.rows.values import BadRow, as_text, parse_json

_LIST_NAME = re.compile(
    r"((answer|multiple|mc|possible)[_ ]?)?(choice|option|ending|candidate|alternative)(s|[_ ]?list)"
    r"|(candidate|possible|mc)[_ ]?(answers|labels)"
)
_ONE_OPTION = re.compile(r"(|option|opt|op|choice|ending|alternative|answer|ans|sol)[_ -]?([a-j]|\d)")
# Columns such as `a` and `b`, or `answer_1` and `answer_2`, are options only if the answer points to one.
_DOUBTFUL_STEMS = ("answer", "ans", "sol")
_OWN_LETTER = re.compile(r"\s*\(?([A-Za-z]) ?[).:]\s*(.+)", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# As pandas writes a list or an array into a table's cell.
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]")
_NUMBER = re.compile(r"(-?\d{1,9})(\.0+)?")


@dataclass(frozen=True)
class Options:
    """One row's options."""

    texts: tuple[str, ...]  # an empty one keeps its letter, and is not shown
    labels: tuple[str, ...] = ()  # the row's own, which its answer goes by
    columns: tuple[str, ...] = ()
    are_numbers: bool = False
    rest: Mapping[str, object] = field(default_factory=dict)  # the options' other keys, for the ledger

    @property
    def lines(self) -> str:
        """The options as the prompt shows them."""
        return "\n".join(f"{_letter(index)}. {text}" for index, text in enumerate(self.texts) if text)

    def answer(self, value: object, index_base: int | None, *, are_named: bool) -> object:
        """Returns the answer to learn. An index or a label becomes the option's letter; text stays as typed."""
        if isinstance(value, list) and value and all(map(_is_single, value)):
            answers = (self.answer(item, index_base, are_named=are_named) for item in value)
            return ", ".join(as_text(answer, "The answer") for answer in answers)
        if not _is_single(value) or is_empty(value):
            return value
        text = as_text(value, "The answer").strip()
        is_spelled_out = text not in self.labels and not _counts(text, index_base) and text in self.texts
        if not is_spelled_out and (index := self.index_of(text, index_base)) is not None:
            return _letter(index)
        if self._are_doubtful() and not are_named:
            raise BadRow(
                f"The columns {list(self.columns)} may be options, but the answer is no letter or index of one.",
                "If they are, list them in --prompt_column after the question's column. If not, place them with"
                " --prompt_template, or name them in --ignore_columns.",
            )
        if not is_spelled_out and (_NUMBER.fullmatch(text) or re.fullmatch("[A-Za-z]", text)):
            raise BadRow(
                f"The answer {text!r} is none of the row's {len(self.texts)} options.", "Correct it."
            )
        return value

    def index_of(self, answer: str, index_base: int | None) -> int | None:
        """Returns the place of the option that an answer names by its label, index, text or letter."""
        letters = [_letter(index) for index in range(len(self.texts))]
        if answer in self.labels:
            index = self.labels.index(answer)
        elif _counts(answer, index_base):
            index = int(float(answer)) - (index_base or 0)
        elif answer in self.texts:
            index = self.texts.index(answer)
        else:
            index = letters.index(answer.upper()) if answer.upper() in letters else -1
        return index if 0 <= index < len(self.texts) and self.texts[index] else None

    def _are_doubtful(self) -> bool:
        stem = (found := _ONE_OPTION.fullmatch(self.columns[0])) and found[1]
        return stem in _DOUBTFUL_STEMS or (stem == "" and len(self.columns) < 4)


@lru_cache(maxsize=256)
def option_columns(columns: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the column that lists the options, or else the columns that hold one each, in their order."""
    if listing := next(filter(_LIST_NAME.fullmatch, columns), None):
        return (listing,)
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for found in filter(None, map(_ONE_OPTION.fullmatch, columns)):
        if found[1] or found[2].isalpha():
            families[found[1]][found[2]] = found[0]
    for family in families.values():
        marks = "".join(sorted(family))
        if len(marks) > 1 and any(run.startswith(marks) for run in ("abcdefghij", "0123456789", "123456789")):
            return tuple(family[mark] for mark in marks)
    return ()


def read_options(row: Mapping[str, object], columns: tuple[str, ...]) -> Options | None:
    """Returns the options in `columns`. None if they hold something else, such as options already in one text."""
    cells = [row.get(column) for column in columns]
    lists = _as_lists(cells[0], columns[0]) if len(cells) == 1 else {"text": cells}
    items, labels = lists.pop("text", []), lists.pop("label", [])
    if not all(item is None or _is_single(item) for item in (*items, *labels)):
        return None
    texts = [as_text(item, "An option").strip() for item in items]
    while texts and not texts[-1]:
        texts.pop()
    own = [found for found in map(_OWN_LETTER.fullmatch, texts) if found]
    if len(texts) > 1 and [found[1].upper() for found in own] == list(ascii_uppercase[: len(texts)]):
        texts = [found[2] for found in own]
    are_numbers = not any(isinstance(item, str) for item in items)
    return Options(tuple(texts), tuple(map(str, labels)), columns, are_numbers, lists) if texts else None


def index_bases(answered: Iterable[tuple[Options, object]]) -> set[int | None]:
    """Returns the readings that fit a file's answers: indices from 0, from 1, or None for answers as typed."""
    alive: set[int | None] = {None, 0, 1}
    is_typed_alike, numbered_from = True, ""
    for options, value in answered:
        for item in value if isinstance(value, list) else [value]:
            if not _is_single(item) or not (text := as_text(item, "The answer").strip()):
                continue
            if text in options.labels or not _NUMBER.fullmatch(text):
                return {None}
            # A row that fits no reading is refused when it is read, by its line.
            alive = {base for base in alive if options.index_of(text, base) is not None} or alive
            is_typed_alike &= isinstance(item, str) != options.are_numbers
            numbered_from = options.columns[0][-1]
        if len(alive) == 1:
            return alive
    if None in alive and is_typed_alike:
        return {None}
    return {int(numbered_from)} if alive == {0, 1} and numbered_from.isdigit() else alive


def _as_lists(cell: object, column: str) -> dict[str, list[object]]:
    """The options' `text`, `label` and any other keys, each with a value for every option."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        cell = _parsed(cell, column)
    if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
        keys = {key for item in cell for key, value in item.items() if not is_empty(value)}
        cell = {key: [item.get(key) for item in cell] for key in keys}
    if not isinstance(cell, dict):
        return {"text": cell} if isinstance(cell, list) else {}
    if all(isinstance(item, list) for item in cell.values()):
        return dict(cell)
    if all(len(key) == 1 or key.isdigit() for key in cell):
        labels = sorted(cell, key=lambda key: (len(key), key))
        return {"text": [cell[label] for label in labels], "label": [*labels]}
    return {}


def _parsed(text: str, column: str) -> object:
    with suppress(BadRow):
        return parse_json(text, repr(column))
    with suppress(ValueError, SyntaxError):
        if _PRINTED_LIST.fullmatch(text):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    return text


def _counts(answer: str, index_base: int | None) -> bool:
    return index_base is not None and bool(_NUMBER.fullmatch(answer))


def _is_single(value: object) -> bool:
    return value is not None and not isinstance(value, list | dict | bytes)


def _letter(index: int) -> str:
    """A to Z, then AA, as a spreadsheet names its columns."""
    return (_letter(index // 26 - 1) if index >= 26 else "") + ascii_uppercase[index % 26]
