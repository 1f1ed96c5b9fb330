"""Accounts for all of a row: each column and key is read, or is harmless, or is counted for a refusal."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from qlora_dist.data.parse.columns import (
    Ledger,
    UnreadKey,
    bare_name,
    is_copied,
    is_empty,
    is_harmless,
    is_known_name,
    is_short_value,
    is_telling,
    matters,
    may_be_numeric_input,
    may_hold_answer,
    names_picture,
    refuse_media,
)
from qlora_dist.data.parse.conversation import SYSTEM_COLUMNS, is_input, prompt_columns
from qlora_dist.data.parse.labels import (
    CHOSEN_COLUMNS,
    REJECTED_COLUMNS,
    VERDICT_COLUMNS,
    column_against_learning,
    cut_off_column,
    pairs_refusal,
)
from qlora_dist.data.parse.messages import is_message, read_messages
from qlora_dist.data.parse.shapes import LABELS, PROMPT_COLUMNS, SHAPE_COLUMNS, ColumnHints, Shape
from qlora_dist.data.parse.values import BadRow, as_objects, column_key
from qlora_dist.vision.files import MARK_OPENING

_PAIR_COLUMNS = (*CHOSEN_COLUMNS, *REJECTED_COLUMNS)
_JUDGING_COLUMNS = frozenset((*VERDICT_COLUMNS, *_PAIR_COLUMNS))
_BESIDE_A_PROMPT = (*SHAPE_COLUMNS, *SYSTEM_COLUMNS, *_PAIR_COLUMNS, "history", "chat_template_kwargs")
_KEYS_TRIED = 32  # each costs one more rendering; further ones are reported untried
_LONGEST_NUMBER = 5  # characters, of a label in a table
_WORDS_IN_LABEL, _WORDS_IN_TITLE = 6, 20


def named_counts(counts: Mapping[str, int], topic: str) -> Iterator[tuple[str, str, int]]:
    """Yields the place, the name and the number of rows of what `Accounts` counted under `topic`.

    The topics are `unused` for any column that is not read, `unread` for the columns and keys that are not
    known to be harmless, `lost` for those of them that the run is refused for, `varies` for numbers that it is
    refused for since they differ between rows, `pictures` for those that name one,
    and `against` for the columns that kept rows from being learned.
    """
    for key, rows in counts.items():
        if key.startswith(f"{topic}:"):
            _, place, name = key.split(":", 2)
            yield place, name, rows


def refuse_media_columns(row: Mapping[str, object], shape: Shape, hints: ColumnHints) -> None:
    """Refuses a prompt that comes with a picture, a sound or a video."""
    named = (shape.main, shape.answer, *hints.format_fields)
    for name, value in row.items():
        if column_key(name) not in named and bare_name(name) not in hints.ignored:
            _refuse_media_column(name, value, shape, hints)


def refuse_unasked_prose(row: Mapping[str, object], shape: Shape, hints: ColumnHints) -> None:
    """Refuses a row to answer that has prose outside its prompt. Tags and reference answers just go along."""
    if not shape.joins or len(row) == 1:
        return
    ledger = Ledger(row, hints.ignored)
    own = prompt_columns(tuple(ledger), shape)
    asked = str([ledger.get(column) for column in own]) + "".join(_texts_in_cell(ledger.get(shape.main)))
    placed = (*own, shape.answer, *hints.format_fields, *_BESIDE_A_PROMPT)
    for name, value in row.items():
        column = column_key(name)
        if column not in ledger or column in placed or is_input(column) or may_hold_answer(name):
            continue
        words = _WORDS_IN_TITLE if column == "title" else _WORDS_IN_LABEL
        is_prose = isinstance(value, str) and not is_short_value(value, words) and matters(name, value)
        if is_prose and str(value).strip() not in asked:
            raise BadRow(
                f"The model would not see the column {name!r}.",
                f"To show it, give {shlex.join(['--prompt_column', json.dumps([name, *own])])}; "
                f"to leave it out, {shlex.join(['--ignore_columns', json.dumps([name])])}.",
            )


def against_warnings(counts: Mapping[str, int], ignored: Sequence[str], *, is_sft: bool) -> Iterator[str]:
    """Words how many of a source's rows were dropped on their own word."""
    for why, name, rows in named_counts(counts, "against"):
        marks = "cut off" if why == "cut off" else "bad, or as not to be learned"
        flag = shlex.join(["--ignore_columns", ",".join([*ignored, name])])
        yield (
            f"Rows dropped because the column {name!r} marks them as {marks}: {rows:,}. "
            f"If it means something else, {flag} learns them too."
        ) + " kto learns from bad answers." * (is_sft and why != "cut off")


@dataclass
class Accounts:
    """Goes through rows of one shape, and adds what it finds to `counts`."""

    shape: Shape
    hints: ColumnHints
    label_is_class: bool
    counts: Counter[str]
    first_numbers: Mapping[str, str] = field(default_factory=dict)  # see `FilePlan`
    _printed: dict[UnreadKey, bool] = field(default_factory=dict)

    def open(self, row: Mapping[str, object]) -> Ledger | None:
        """Returns the ledger for the readers, or None if the row says that it is not to be learned."""
        ledger = Ledger(row, self.hints.ignored)
        if self.shape.kind == "plain text":
            ledger.read(self.shape.main)
        needed = [column for column in (self.shape.main, self.shape.answer) if column]
        for column in needed:
            if ledger.get(column) is None:
                cause = "is null" if column in ledger else f"is missing; the row has {list(row)[:30]}"
                raise BadRow(f"The column {column!r} {cause}.", "Fill it in.")
        placed = (*needed, *self.shape.listed, *self.hints.format_fields)
        is_whole = self.hints.rules < 3 or len(ledger) == len(needed)
        if not is_whole and (cut_off := cut_off_column(ledger, self.shape)) and cut_off not in placed:
            self.counts.update(("marked_bad", f"against:cut off:{cut_off}"))
            return None
        if _JUDGING_COLUMNS.isdisjoint(ledger):
            return ledger
        # A column that the flags place in the text judges nothing.
        ledger.columns_read.update(_JUDGING_COLUMNS.intersection(placed))
        if against := column_against_learning(
            ledger, self.shape, label_is_class=self.label_is_class, rules=self.hints.rules
        ):
            self.counts.update(("marked_bad", f"against:column:{against}"))
            return None
        if self.shape.kind != "token ids" and ledger.find(_PAIR_COLUMNS):
            self._refuse_wrong_side(ledger)
        return ledger

    def close(self, ledger: Ledger, text: str, render: Callable[[Ledger], str]) -> None:
        """Counts what the readers left. `text` is what `render` made of the row."""
        if ledger.is_all_read():
            return
        found = []
        for name, value in ledger.row.items():
            column = column_key(name)
            if column in ledger.columns_read or (column in SHAPE_COLUMNS and is_empty(value)):
                continue
            found.append(f"unused:column:{name}")
            if column in ledger and self._is_unread(name, value, ledger, text):
                found.append(f"unread:column:{name}")
                if self._is_lost(name, value, ledger, text):
                    found.append(f"lost:column:{name}")
                elif self._is_varying_number(name, value, ledger):
                    found.append(f"varies:column:{name}")
                found += [f"pictures:column:{name}"] if names_picture(value) else []
        for key, passed_on in ledger.unread_keys.items():
            if not (passed_on and self._template_reads(key, ledger, text, render)):
                found.append(f"unread:{key.place}:{key.name}")
                found += [f"lost:{key.place}:{key.name}"] if key in ledger.lost_keys else []
        for entry in found:
            self.counts[entry] += 1

    def _is_unread(self, name: str, value: object, ledger: Ledger, text: str) -> bool:
        if is_empty(value):
            return False
        kind = self.shape.kind
        _refuse_media_column(name, value, self.shape, self.hints)
        # Of two labels beside a text, either may be the one to learn.
        is_rival = self.shape.answer in LABELS and column_key(name) in LABELS and not self.hints.answer
        if is_harmless(name, value, may_be_answer=kind == "plain text" or is_rival):
            return False
        if kind == "token ids":
            return column_key(name) not in SHAPE_COLUMNS  # the ids were made from these
        if any(value == ledger.get(column or "") for column in (self.shape.main, self.shape.answer)):
            return False
        if not isinstance(value, str):
            return True
        if is_copied(value, text) or (column_key(name) == "prompt" and value.strip() in text):
            return False
        return not (column_key(name) == "text" and self._is_made_from_row(value, ledger))

    def _is_lost(self, name: str, value: object, ledger: Ledger, text: str) -> bool:
        """Whether the model may need an unread column, so that only the user can leave it out."""
        shape, column = self.shape, column_key(name)
        if shape.kind == "plain text":
            if not (self.hints.text or self.hints.has_marker):
                # Even a number or a topic may be the text's label.
                items = value if isinstance(value, list) else [value]
                is_number = all(isinstance(it, int) for it in items) or len(str(value)) <= _LONGEST_NUMBER
                return is_number or is_known_name(name) or matters(name, value)
            is_tag = column in LABELS or is_telling(name) or names_picture(value)
            return matters(name, value) and not (is_tag and is_short_value(value, _WORDS_IN_LABEL))
        if not matters(name, value):
            return column in LABELS
        if any(value == ledger.get(rejected) for rejected in REJECTED_COLUMNS):
            return False  # The row itself says that this is not to be learned.
        if "stopped" in ledger.columns_read and (column == "prompt" or column.startswith("row_")):
            return (
                False  # `generate` wrote these: the prompt in its template, and the answer that it replaced.
            )
        if column == "title" and any(map(is_input, ledger.columns_read)):
            return not is_short_value(value, _WORDS_IN_TITLE)  # It names the passage's source.
        if "image" in column and MARK_OPENING in text:
            return names_picture(value) or not is_short_value(
                value, 1
            )  # such as the id of the picture that is shown
        # A short copy, such as the final number of a worked answer.
        whole = ledger.get(shape.answer or "") if is_telling(name) else ledger[shape.main]
        return column == "label" or not _is_word_of(value, whole)

    def _is_varying_number(self, name: str, value: object, ledger: Ledger) -> bool:
        """Whether a number beside a prompt may be an input. One that all rows share tells nothing."""
        return (
            bool(self.shape.answer)
            and not matters(name, value)
            and may_be_numeric_input(name, value)
            and self.first_numbers.get(name) != str(value)
            and not _is_word_of(value, ledger[self.shape.main])
        )

    def _is_made_from_row(self, text: str, ledger: Ledger) -> bool:
        """Many data sets carry their columns once more, joined in some model's template."""
        cells = [ledger[column] for column in (self.shape.main, self.shape.answer) if column]
        return all(piece.strip() in text for cell in cells for piece in _texts_in_cell(cell))

    def _template_reads(
        self, key: UnreadKey, ledger: Ledger, text: str, render: Callable[[Ledger], str]
    ) -> bool:
        """A chat template may print keys that we don't know. Then the text differs without them."""
        if key not in self._printed and len(self._printed) < _KEYS_TRIED:
            try:
                self._printed[key] = render(Ledger(ledger.row, self.hints.ignored, hidden=key)) != text
            except BadRow:
                self._printed[key] = True
        return self._printed.get(key, False)

    def _refuse_wrong_side(self, ledger: Ledger) -> None:
        """A preference pair may be learned as it stands only if the row's own answer is not the bad one."""
        shape = self.shape
        own = ledger[shape.answer or shape.main]
        chosen, rejected = (
            _texts_in_cell(ledger[column])[-1:] if (column := ledger.find(columns)) else []
            for columns in (CHOSEN_COLUMNS, REJECTED_COLUMNS)
        )
        if shape.kind == "plain text":
            lacks_answer = bool(chosen and rejected) and chosen[0].strip() not in str(own)
        elif shape.kind == "conversation":
            own = as_objects(own, shape.main)
            lacks_answer = not any(
                turn.learn for turn in read_messages(own, Ledger({}, self.hints.ignored))[-1:]
            )
        else:
            lacks_answer = False
        if lacks_answer:
            raise pairs_refusal(ledger, f"{shape.main!r} does not end in the chosen one", shape.main)
        if rejected and _texts_in_cell(own)[-1:] == rejected != chosen:
            cause = f"{shape.answer or shape.main!r} ends in the rejected one"
            prompt = shape.main if shape.answer else ledger.find(PROMPT_COLUMNS)
            raise pairs_refusal(ledger, cause, prompt)


def _refuse_media_column(name: str, value: object, shape: Shape, hints: ColumnHints) -> None:
    # A text stands by itself if the user has picked it out, or is a web page with the address of a picture.
    is_address = isinstance(value, str) and value.startswith("http")
    if not (shape.kind == "plain text" and (hints.text or is_address)):
        refuse_media(name, value, "column")


def _is_word_of(value: object, text: object) -> bool:
    is_word = isinstance(text, str) and isinstance(value, str | int | float)
    return is_word and bool(re.search(rf"(?<!\w){re.escape(str(value).strip())}(?!\w)", str(text)))


def _texts_in_cell(cell: object) -> list[str]:
    """The texts in a cell that holds a text, a message or several."""
    entries = cell if isinstance(cell, list) else [cell]
    messages = [entry for entry in entries if isinstance(entry, dict) and is_message(entry)]
    if len(messages) < len(entries):
        return [str(cell)]
    return [str(it.get("content") or it.get("value") or it.get("parts") or "") for it in messages]
