"""Reads JSON Lines and JSON, and finds rows that are nested inside other values."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from qlora_dist.data.parse.messages import is_message
from qlora_dist.data.parse.values import (
    JSON_DECODER,
    JSON_FIX,
    MAX_ROW_CHARACTERS,
    BadRow,
    Row,
    Values,
    check_nesting,
    describe_json_error,
    parse_json,
    row_too_deep_error,
    row_too_large_error,
)
from qlora_dist.data.read.streams import IsHeader, ReadOptions, read_line_chunks, read_lines
from qlora_dist.errors import InputError

_MAX_RECORD_PATH_DEPTH = 4
_PATHS_TRIED, _PATHS_ADVISED = 200, 4
_MAX_KEYS_INSPECTED = 30

_READ_BLOCK_CHARS = 1 << 16
_MAX_JSON_OBJECT_CHARS = 512 << 20  # characters of a file that is one object, which is held whole
_NOT_SPACE = re.compile(r"\S")


def read_json_lines(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yields a row for each line of a JSON Lines file."""
    chunks = read_line_chunks(path, options.encoding, _READ_BLOCK_CHARS)
    # An array or indented objects under this name are still unambiguous.
    opening = next((piece.strip() for piece in chunks if piece.strip()), "")
    if opening == "{" or opening.startswith("["):
        yield from read_json_rows(path, options)
        return
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if line.isspace():
            continue
        try:
            yield Row(number, _require_json_object(parse_json(line, "The line")), len(line))
        except BadRow as bad:
            yield Row(number, bad, 0)


def read_json_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yields the elements of an array, objects that follow one another, or the rows within the only object."""
    parser = _JsonStreamParser(path, options.encoding)
    if parser.consume("["):
        while not parser.consume("]"):
            yield parser.next_row()
            if not parser.consume(",") and parser.peek() != "]":
                raise parser.error_at_line("The array needs a ',' or a ']' here.")
        if parser.peek():
            raise parser.error_at_line("More text follows the array.")
    elif parser.peek():
        first = parser.next_row(_MAX_JSON_OBJECT_CHARS)
        if isinstance(whole := first.values, dict):
            if not parser.peek() and (rows := _rows_from_json_object(whole, options)) is not None:
                yield from rows
                return
            # One of no known shape is refused anyway, and its keys tell how to read it.
            if first.size > MAX_ROW_CHARACTERS and options.is_header(list(whole)):
                first = Row(first.number, row_too_large_error(), 0)
        yield first
        while parser.peek():
            yield parser.next_row()


def _require_json_object(value: object) -> Values | BadRow:
    if isinstance(value, dict):
        return value
    return BadRow("The row is not a JSON object.", 'Write it as {"text": ...} or {"messages": [...]}.')


class _JsonStreamParser:
    """Parses a JSON file one value at a time, and holds only as much text as the next value needs.

    ijson would respell numbers (1e3 as 1E+3), refuse Python's NaN, and give no line for a row or an error.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self._pieces = read_line_chunks(path, encoding, _READ_BLOCK_CHARS)
        self._text = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def consume(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def next_row(self, most: int = MAX_ROW_CHARACTERS) -> Row:
        self.peek()
        value, end = self._decode_value(most)
        line, size = self._line, end - self._at
        self._move_to(end)
        try:
            if size > most:
                raise row_too_large_error()
            check_nesting(value)
        except BadRow as bad:
            return Row(line, bad, 0)
        return Row(line, _require_json_object(value), size)

    def error_at_line(self, cause: str, fix: str = JSON_FIX) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {cause}", fix)

    def _decode_value(self, most: int) -> tuple[Any, int]:
        while True:
            try:
                return JSON_DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_short and len(self._text) - self._at > most:
                    cause = f"The object is over the limit of {most:,} characters."
                    raise self.error_at_line(
                        cause, "Write its rows as JSON Lines, and split long ones."
                    ) from None
                if not (cut_short and self._read_more()):
                    self._move_to(error.pos)
                    raise self.error_at_line(
                        f"This is not valid JSON: {describe_json_error(error)}."
                    ) from None
            except RecursionError:
                raise self.error_at_line(row_too_deep_error().cause, row_too_deep_error().fix) from None
            except BadRow as bad:
                raise self.error_at_line(bad.cause, bad.fix) from None
            except ValueError as error:
                raise self.error_at_line(f"This is not valid JSON: {error}.") from None

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Doubles the text in hand, so that retrying a long value stays linear."""
        rest = self._text[self._at :]
        pieces, size = [], 0
        for piece in self._pieces:
            pieces.append(piece)
            size += len(piece)
            if size >= max(_READ_BLOCK_CHARS, len(rest)):
                break
        if pieces:
            self._text, self._at = rest + "".join(pieces), 0
        return bool(pieces)


def _rows_from_json_object(whole: Values, options: ReadOptions) -> list[Row] | None:
    """Returns the rows of a JSON file that is one object. None if that object is itself a row."""
    named = (options.record_path or "").partition(".")[0]
    if (columns := _rows_from_column_dict(whole)) is not None:
        found = {f"row {number}": it for number, it in enumerate(columns, 1)}
    elif key := named if named and named in whole else _find_records_key(whole, options.is_header):
        # Text beside the rows may be their instruction. Objects there describe the file.
        texts = {name: it for name, it in whole.items() if name != key and _is_text_or_texts(it)}
        if key == named:
            return [Row(key, {**texts, key: whole[key]}, 0)]
        return _container_rows(whole[key], key, texts)
    elif _is_keyed_by_id(whole) and not options.is_header(list(whole)):
        found = {f"key {key!r:.60}": _add_id_column(key, it) for key, it in whole.items()}
    else:
        return None
    return [_row_with_size(place, values) for place, values in found.items()]


def explode_nested_rows(row: Row, path: Sequence[str], outer_place: str) -> Iterator[Row]:
    """Yields the objects that stand under the keys `path` of a row, each with the columns around it."""
    if not path or isinstance(row.values, BadRow):
        yield row
        return
    key, held = path[0], row.values.get(path[0])
    if not isinstance(held, dict | list):
        cause = (
            f"--record_path names {key!r}, and no object or list stands there among {list(row.values)[:30]}."
        )
        yield row._replace(values=BadRow(cause, "Correct the name, or give it to one source only."))
        return
    around = {name: it for name, it in row.values.items() if name != key}
    for inner in _container_rows(held, key if outer_place == key else f"{outer_place}, {key}", around):
        yield from explode_nested_rows(inner, path[1:], str(inner.number))


def squad_record_path(values: Mapping[str, object]) -> tuple[str, ...]:
    """Returns the keys under which a row in SQuAD's layout has its questions; none for any other row."""
    if isinstance(values.get("qas"), list) and "context" in values:
        return ("qas",)
    paragraphs = values.get("paragraphs")
    first = paragraphs[0] if isinstance(paragraphs, list) and paragraphs else None
    return ("paragraphs", "qas") if isinstance(first, dict) and squad_record_path(first) else ()


def suggest_record_path(values: Values, options: ReadOptions, flat_fix: str) -> str:
    """Returns the fix for a row of no known schema: any `--record_path` that may help, and then `flat_fix`."""
    above = [options.record_path] if options.record_path else []
    paths = [shlex.quote(".".join([*above, *path])) for path in candidate_record_paths(values)]
    flags = " or ".join(f"--record_path {path}" for path in paths[:_PATHS_ADVISED])
    return f"If the examples are nested, give {flags}. {flat_fix}" if paths else flat_fix


def candidate_record_paths(values: Values) -> list[tuple[str, ...]]:
    """Returns the first few paths within a row that may lead to examples."""
    found = sorted(islice(_walk_record_paths(values, ()), _PATHS_TRIED), key=lambda it: "train" not in it[0])
    return [path for path, own in found if not _has_speaker_column(own)][: 2 * _PATHS_ADVISED]


def _has_speaker_column(columns: Iterable[str]) -> bool:
    """Whether these are the keys of a dialogue's turn, which is no example by itself."""
    return not {"speaker", "role", "from", "sender", "agent"}.isdisjoint(columns)


def _walk_record_paths(values: Values, above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Values]]:
    """Yields each path that leads to objects or lists, with the first of them as a row."""
    for key, held in islice(values.items(), _MAX_KEYS_INSPECTED):
        if "." in key or not _holds_objects(held, list):
            continue
        first = _container_rows(held[:1] if isinstance(held, list) else held, key, {})[0].values
        if isinstance(first, dict):
            path = (*above, key)
            yield path, first
            if len(path) < _MAX_RECORD_PATH_DEPTH:
                yield from _walk_record_paths(first, path)


def _container_rows(held: Values | list[Any], place: str, around: Values) -> list[Row]:
    """Returns the rows in a list, in an object keyed by id, or the one that an object is."""
    if isinstance(held, list):
        found = {f"{place}[{index}]": it for index, it in enumerate(held)}
    elif _is_keyed_by_id(held):
        found = {f"{place}[{key!r:.60}]": _add_id_column(key, it) for key, it in held.items()}
    else:
        found = {place: held}
    return [_row_with_size(name, _merge_outer_columns(it, around)) for name, it in found.items()]


def _merge_outer_columns(entry: object, around: Values) -> Values | BadRow:
    if isinstance(entry, list):  # As a table's columns with no name are called.
        entry = {f"column {number}": cell for number, cell in enumerate(entry, 1)}
    if not isinstance(entry, dict):
        return BadRow("The entry is not a JSON object.", "Write it as an object, with named fields.")
    outer = {name: it for name, it in around.items() if name not in entry or entry[name] != it}
    return {f"outer_{name}" if name in entry else name: it for name, it in outer.items()} | entry


def _row_with_size(place: str, values: Values | BadRow) -> Row:
    cells = () if isinstance(values, BadRow) else values.values()
    return Row(place, values, sum(len(it if isinstance(it, str) else str(it)) for it in cells))


def _find_records_key(whole: Values, is_header: IsHeader) -> str | None:
    """Returns the one key of a JSON object under which its rows stand, if there is just one."""
    lists = [key for key, it in whole.items() if isinstance(it, list) and _holds_objects(it)]
    if not lists and not _is_keyed_by_id(whole):
        lists = [
            key for key, it in whole.items() if isinstance(it, dict) and len(it) > 1 and _is_keyed_by_id(it)
        ]
    if len(lists) != 1:
        return None
    held = whole[lists[0]]
    first = held[0] if isinstance(held, list) else next(iter(held.values()))
    if is_message(first) or _has_speaker_column(first):
        return None
    # Such as a list of whole conversations under `conversations`.
    is_only_named_so = is_header(lists) and is_header(list(first))
    return lists[0] if is_only_named_so or not is_header(list(whole)) else None


def _rows_from_column_dict(whole: Values) -> list[Values] | None:
    """Returns the rows of a table that is stored by its columns, as pandas and `Dataset.to_dict` store it."""
    names, rows = whole.get("columns", []), whole.get("data")
    if whole.keys() <= {"columns", "index", "data"} and _is_text_or_texts(names) and isinstance(rows, list):
        is_table = all(isinstance(it, list) and len(it) == len(names) for it in rows)
        return [dict(zip(names, it, strict=True)) for it in rows] if is_table else None
    columns = list(whole.values())
    if columns and all(isinstance(it, dict) and it.keys() == columns[0].keys() for it in columns):
        if not (columns[0] and all(key.isdigit() for key in columns[0])):
            return None
        return [{name: column[key] for name, column in whole.items()} for key in columns[0]]
    is_even = all(isinstance(it, list) and len(it) == len(columns[0]) for it in columns)
    if (
        is_even
        and any(map(_is_text_or_texts, columns))
        and not any(it and is_message(it[0]) for it in columns)
    ):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _is_keyed_by_id(held: Values) -> bool:
    """Whether an object's values are rows, which have some key in common."""
    entries = list(held.values())
    if not entries or not all(isinstance(it, dict) for it in entries):
        return False
    if len(entries) == 1:
        return any(map(str.isdigit, next(iter(held))))
    return 2 * sum(not entries[0].keys().isdisjoint(it) for it in entries[1:]) >= len(entries) - 1


def _add_id_column(key: str, values: Values) -> Values:
    """Adds a row's key as its `id`. A key of several words is no id, and is audited like any other text."""
    name = "key" if len(key.split()) > 1 else "id"
    return values if key in values.values() else {f"row_{name}" if name in values else name: key, **values}


def _holds_objects(held: object, *others: type) -> bool:
    return bool(held) and isinstance(held[0] if isinstance(held, list) else held, (dict, *others))


def _is_text_or_texts(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and bool(value) and all(isinstance(it, str) for it in value)
    )
