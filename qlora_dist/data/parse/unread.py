"""Finds the columns and keys of a row that the model would not see, and counts them for warnings and refusals."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from qlora_dist.data.parse.columns import (
    ColumnUsage,
    UnreadKey,
    canonical_name,
    check_not_media,
    has_trainable_content,
    is_copied_into,
    is_empty,
    is_ignorable_metadata,
    is_image_reference,
    is_metadata_name,
    is_short_value,
    is_significant_name,
    may_be_numeric_input,
    may_leak_answer,
)
from qlora_dist.data.parse.conversation import SYSTEM_COLUMNS, is_context_column, prompt_columns
from qlora_dist.data.parse.images import IMAGE_MARKER_START
from qlora_dist.data.parse.messages import is_message, read_messages
from qlora_dist.data.parse.quality import (
    CHOSEN_COLUMNS,
    QUALITY_COLUMNS,
    REJECTED_COLUMNS,
    find_do_not_train_column,
    find_truncation_column,
    preference_data_error,
)
from qlora_dist.data.parse.shapes import (
    CLASS_LABEL_COLUMNS,
    PROMPT_COLUMNS,
    SCHEMA_COLUMNS,
    ColumnHints,
    RowSchema,
)
from qlora_dist.data.parse.values import BadRow, as_json_objects, column_key

_PAIR_COLUMNS = (*CHOSEN_COLUMNS, *REJECTED_COLUMNS)
_FEEDBACK_COLUMNS = frozenset((*QUALITY_COLUMNS, *_PAIR_COLUMNS))
_BESIDE_PROMPT = (*SCHEMA_COLUMNS, *SYSTEM_COLUMNS, *_PAIR_COLUMNS, "history", "chat_template_kwargs")
_KEYS_TRIED = 32  # each costs one more rendering; further ones are reported untried
_LONGEST_NUMBER = 5  # characters, of a label in a table
_WORDS_IN_LABEL, _WORDS_IN_TITLE = 6, 20


@dataclass
class ColumnAuditor:
    """Counts, over rows of one schema, the columns and keys that do not reach the model."""

    shape: RowSchema
    hints: ColumnHints
    label_is_class: bool
    counts: Counter[str]
    first_numbers: Mapping[str, str] = field(default_factory=dict)  # see `FilePlan`
    _printed: dict[UnreadKey, bool] = field(default_factory=dict)

    def begin_row(self, row: Mapping[str, object]) -> ColumnUsage | None:
        """Returns the row for the parsers to read, or None if it says that it is not to be learned."""
        usage = ColumnUsage(row, self.hints.ignored)
        if self.shape.kind == "plain text":
            usage.read(self.shape.main)
        needed = [column for column in (self.shape.main, self.shape.answer) if column]
        for column in needed:
            usage.require(column)
        placed = (*needed, *self.shape.listed, *self.hints.format_fields)
        is_whole = self.hints.has_legacy_rules or len(usage) == len(needed)
        if not is_whole and (cut_off := find_truncation_column(usage, self.shape)) and cut_off not in placed:
            self.counts.update(("marked_bad", f"against:cut off:{cut_off}"))
            return None
        if _FEEDBACK_COLUMNS.isdisjoint(usage):
            return usage
        # A column that the flags place in the text judges nothing.
        usage.columns_read.update(_FEEDBACK_COLUMNS.intersection(placed))
        if against := find_do_not_train_column(
            usage,
            self.shape,
            label_is_class=self.label_is_class,
            has_legacy_rules=self.hints.has_legacy_rules,
        ):
            self.counts.update(("marked_bad", f"against:column:{against}"))
            return None
        if self.shape.kind != "token ids" and usage.find_unread(_PAIR_COLUMNS):
            self._check_answer_is_chosen(usage)
        return usage

    def finish_row(self, usage: ColumnUsage, text: str, render: Callable[[ColumnUsage], str]) -> None:
        """Counts what the parsers left unread. `text` is what `render` made of the row."""
        if usage.is_all_read():
            return
        found = []
        for name, value in usage.row.items():
            column = column_key(name)
            if column in usage.columns_read or (column in SCHEMA_COLUMNS and is_empty(value)):
                continue
            found.append(f"unused:column:{name}")
            if column in usage and self._is_unread(name, value, usage, text):
                found.append(f"unread:column:{name}")
                if self._may_be_needed(name, value, usage, text):
                    found.append(f"lost:column:{name}")
                elif self._is_varying_number(name, value, usage):
                    found.append(f"varies:column:{name}")
                found += [f"pictures:column:{name}"] if is_image_reference(value) else []
        for key, passed_on in usage.unread_keys.items():
            if not (passed_on and self._template_prints_key(key, usage, text, render)):
                found.append(f"unread:{key.place}:{key.name}")
                found += [f"lost:{key.place}:{key.name}"] if key in usage.lost_keys else []
        for entry in found:
            self.counts[entry] += 1

    def _is_unread(self, name: str, value: object, usage: ColumnUsage, text: str) -> bool:
        if is_empty(value):
            return False
        kind = self.shape.kind
        _check_not_media_column(name, value, self.shape, self.hints)
        if "stopped" in usage.columns_read and "sample" in usage:
            return False  # `generate` wrote the row, and its answer came without this column.
        # Of two labels beside a text, either may be the one to learn.
        is_rival = (
            self.shape.answer in CLASS_LABEL_COLUMNS
            and column_key(name) in CLASS_LABEL_COLUMNS
            and not self.hints.answer
        )
        if is_ignorable_metadata(name, value, may_be_answer=kind == "plain text" or is_rival):
            return False
        if kind == "token ids":
            return column_key(name) not in SCHEMA_COLUMNS  # the ids were made from these
        if any(value == usage.get(column or "") for column in (self.shape.main, self.shape.answer)):
            return False
        if not isinstance(value, str):
            return True
        if is_copied_into(value, text) or (column_key(name) == "prompt" and value.strip() in text):
            return False
        return not (column_key(name) == "text" and self._is_rendered_copy_of_row(value, usage))

    def _may_be_needed(self, name: str, value: object, usage: ColumnUsage, text: str) -> bool:
        """Whether the model may need an unread column, so that only the user can leave it out."""
        shape, column = self.shape, column_key(name)
        if shape.kind == "plain text":
            if not (self.hints.text or self.hints.has_marker):
                # Even a number or a topic may be the text's label.
                items = value if isinstance(value, list) else [value]
                is_number = all(isinstance(it, int) for it in items) or len(str(value)) <= _LONGEST_NUMBER
                return is_number or is_metadata_name(name) or has_trainable_content(name, value)
            is_tag = column in CLASS_LABEL_COLUMNS or is_significant_name(name) or is_image_reference(value)
            return has_trainable_content(name, value) and not (
                is_tag and is_short_value(value, _WORDS_IN_LABEL)
            )
        if not has_trainable_content(name, value):
            return column in CLASS_LABEL_COLUMNS
        if any(value == usage.get(rejected) for rejected in REJECTED_COLUMNS):
            return False  # The row itself says that this is not to be learned.
        if "stopped" in usage.columns_read and (column == "prompt" or column.startswith("row_")):
            # `generate` wrote these: the prompt in its template, and the answer that it replaced.
            return False
        if column == "title" and any(map(is_context_column, usage.columns_read)):
            return not is_short_value(value, _WORDS_IN_TITLE)  # It names the passage's source.
        if "image" in column and IMAGE_MARKER_START in text:
            # One word is no loss, such as the id of the image that is shown.
            return is_image_reference(value) or not is_short_value(value, 1)
        # A short copy, such as the final number of a worked answer.
        whole = usage.get(shape.answer or "") if is_significant_name(name) else usage[shape.main]
        return column == "label" or not _occurs_as_word(value, whole)

    def _is_varying_number(self, name: str, value: object, usage: ColumnUsage) -> bool:
        """Whether a number beside a prompt may be an input. One that all rows share tells nothing."""
        return (
            bool(self.shape.answer)
            and not has_trainable_content(name, value)
            and may_be_numeric_input(name, value)
            and self.first_numbers.get(name) != str(value)
            and not _occurs_as_word(value, usage[self.shape.main])
        )

    def _is_rendered_copy_of_row(self, text: str, usage: ColumnUsage) -> bool:
        """Whether a text is the row's own columns once more, joined in some model's template."""
        cells = [usage[column] for column in (self.shape.main, self.shape.answer) if column]
        return all(piece.strip() in text for cell in cells for piece in _texts_in_cell(cell))

    def _template_prints_key(
        self, key: UnreadKey, usage: ColumnUsage, text: str, render: Callable[[ColumnUsage], str]
    ) -> bool:
        """Whether the chat template prints a key that we don't know, so that the text differs without it."""
        if key not in self._printed and len(self._printed) < _KEYS_TRIED:
            try:
                self._printed[key] = render(ColumnUsage(usage.row, self.hints.ignored, hidden=key)) != text
            except BadRow:
                self._printed[key] = True
        return self._printed.get(key, False)

    def _check_answer_is_chosen(self, usage: ColumnUsage) -> None:
        """Refuses a preference pair whose own answer is the rejected one, or lacks the chosen one."""
        shape = self.shape
        own = usage[shape.answer or shape.main]
        chosen, rejected = (
            _texts_in_cell(usage[column])[-1:] if (column := usage.find_unread(columns)) else []
            for columns in (CHOSEN_COLUMNS, REJECTED_COLUMNS)
        )
        if shape.kind == "plain text":
            lacks_answer = bool(chosen and rejected) and chosen[0].strip() not in str(own)
        elif shape.kind == "conversation":
            own = as_json_objects(own, shape.main)
            lacks_answer = not any(
                turn.learn for turn in read_messages(own, ColumnUsage({}, self.hints.ignored))[-1:]
            )
        else:
            lacks_answer = False
        if lacks_answer:
            raise preference_data_error(usage, f"{shape.main!r} does not end in the chosen one", shape.main)
        if rejected and _texts_in_cell(own)[-1:] == rejected != chosen:
            cause = f"{shape.answer or shape.main!r} ends in the rejected one"
            prompt = shape.main if shape.answer else usage.find_unread(PROMPT_COLUMNS)
            raise preference_data_error(usage, cause, prompt)


def column_counts(counts: Mapping[str, int], topic: str) -> Iterator[tuple[str, str, int]]:
    """Yields the place, the name and the number of rows of what `ColumnAuditor` counted under `topic`.

    The topics are `unused` for any column that is not read, `unread` for the columns and keys that are not
    known to be harmless, `lost` for those of them that the run is refused for, `varies` for numbers that it is
    refused for since they differ between rows, `pictures` for those that name an image,
    and `against` for the columns that kept rows from being learned.
    """
    for key, rows in counts.items():
        if key.startswith(f"{topic}:"):
            _, place, name = key.split(":", 2)
            yield place, name, rows


def refuse_media_columns(row: Mapping[str, object], shape: RowSchema, hints: ColumnHints) -> None:
    """Refuses a row with an image, a sound or a video that its prompt doesn't show."""
    named = (shape.main, shape.answer, *hints.format_fields)
    for name, value in row.items():
        if column_key(name) not in named and canonical_name(name) not in hints.ignored:
            _check_not_media_column(name, value, shape, hints)


def check_prompt_is_complete(row: Mapping[str, object], shape: RowSchema, hints: ColumnHints) -> None:
    """Refuses a row to generate from that has media or prose outside its prompt. Tags and answers may stay."""
    refuse_media_columns(row, shape, hints)
    if not shape.joins or len(row) == 1:
        return
    usage = ColumnUsage(row, hints.ignored)
    own = prompt_columns(tuple(usage), shape)
    asked = str([usage.get(column) for column in own]) + "".join(_texts_in_cell(usage.get(shape.main)))
    placed = (*own, shape.answer, *hints.format_fields, *_BESIDE_PROMPT)
    for name, value in row.items():
        column = column_key(name)
        if column not in usage or column in placed or is_context_column(column) or may_leak_answer(name):
            continue
        words = _WORDS_IN_TITLE if column == "title" else _WORDS_IN_LABEL
        is_prose = (
            isinstance(value, str) and not is_short_value(value, words) and has_trainable_content(name, value)
        )
        if is_prose and str(value).strip() not in asked:
            raise BadRow(
                f"The model would not see the column {name!r}.",
                f"To show it, give {shlex.join(['--prompt_column', json.dumps([name, *own])])}; "
                f"to leave it out, {shlex.join(['--ignore_columns', json.dumps([name])])}.",
            )


def dropped_row_warnings(counts: Mapping[str, int], ignored: Sequence[str], *, is_sft: bool) -> Iterator[str]:
    """Yields a warning for each column that marked rows as bad or cut off, so that they were dropped."""
    for why, name, rows in column_counts(counts, "against"):
        marks = "cut off" if why == "cut off" else "bad, or as not to be learned"
        flag = shlex.join(["--ignore_columns", ",".join([*ignored, name])])
        yield (
            f"Rows dropped because the column {name!r} marks them as {marks}: {rows:,}. "
            f"If it means something else, {flag} learns them too."
        ) + " kto learns from bad answers." * (is_sft and why != "cut off")


def _check_not_media_column(name: str, value: object, shape: RowSchema, hints: ColumnHints) -> None:
    # A text stands by itself if the user has picked it out, or is a web page with the address of an image.
    is_address = isinstance(value, str) and value.startswith("http")
    if not (shape.kind == "plain text" and (hints.text or is_address)):
        check_not_media(name, value, "column")


def _occurs_as_word(value: object, text: object) -> bool:
    is_word = isinstance(text, str) and isinstance(value, str | int | float)
    return is_word and bool(re.search(rf"(?<!\w){re.escape(str(value).strip())}(?!\w)", str(text)))


def _texts_in_cell(cell: object) -> list[str]:
    """Returns the texts in a cell that holds a text, a message or several."""
    entries = cell if isinstance(cell, list) else [cell]
    messages = [entry for entry in entries if isinstance(entry, dict) and is_message(entry)]
    if len(messages) < len(entries):
        return [str(cell)]
    return [str(it.get("content") or it.get("value") or it.get("parts") or "") for it in messages]
