"""Reads JSON Lines and JSON, and finds rows that are nested inside other values."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    check_nesting,
    describe_json_error,
    parse_json,
    row_too_deep_error,
    row_too_large_error,
)
from qlora_dist.data.read.streams import ReadOptions, read_line_chunks, read_lines
from qlora_dist.errors import InputError

Values = dict[str, Any]
IsHeader = Callable[[list[str]], bool]

_MAX_RECORD_PATH_DEPTH = 4
_PATHS_TRIED, _PATHS_ADVISED = 200, 4
_MAX_KEYS_INSPECTED = 30

_READ_BLOCK_CHARS = 1 << 16
_MAX_JSON_OBJECT_CHARS = 512 << 20  # characters of a file that is one object, which is held whole
_NOT_SPACE = re.compile(r"\S")


def rows_from_json_object(whole: Values, is_header: IsHeader, record_path: str | None) -> list[Row] | None:
    """Returns the rows of a JSON file that is one object. None if that object is itself a row."""
    if (columns := _rows_from_column_dict(whole)) is not None:
        found = {f"row {number}": it for number, it in enumerate(columns, 1)}
    elif key := _find_records_key(whole, is_header, record_path):
        # Text beside the rows may be their instruction. Objects there describe the file.
        texts = {name: it for name, it in whole.items() if name != key and _is_str_or_str_list(it)}
        if key == (record_path or "").partition(".")[0]:
            return [Row(key, {**texts, key: whole[key]}, 0)]
        return _container_rows(whole[key], key, texts)
    elif _is_keyed_by_id(whole) and not is_header(list(whole)):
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
    """Words how to read a row of no known shape. Each flag has been tried on it. `flat_fix` names columns."""
    above = options.record_path.split(".") if options.record_path else []
    found = sorted(islice(_walk_record_paths(values, ()), _PATHS_TRIED), key=lambda it: "train" not in it[0])
    # A `text` within a row is more often a part of it, such as an answer, than a document.
    known = [
        path
        for path, own, whole in found
        if options.is_header([name for name in whole if name != "text"]) and not _has_speaker_column(own)
    ]
    if known:
        flags = (_record_path_flag([*above, *path]) for path in known[:_PATHS_ADVISED])
        return f"Its rows are nested. Give {' or '.join(flags)}."
    if turns := next((path for path, own, _ in found if _has_speaker_column(own)), None):
        fix = f"If {turns[-1]!r} holds a conversation, call it `messages`, each with `role` and `content`."
    elif found:
        choices = (
            f"{_record_path_flag([*above, *path])} gives the columns {own[:_MAX_KEYS_INSPECTED]}"
            for path, own, _ in found[:_PATHS_ADVISED]
        )
        fix = f"If the examples are nested, first make rows of them: {'; '.join(choices)}."
    else:
        return flat_fix
    return f"{fix} {flat_fix}"


def candidate_record_paths(values: Values) -> list[tuple[str, ...]]:
    """Returns the first few paths within a row that may lead to examples."""
    found = sorted(islice(_walk_record_paths(values, ()), _PATHS_TRIED), key=lambda it: "train" not in it[0])
    return [path for path, own, _ in found if not _has_speaker_column(own)][: 2 * _PATHS_ADVISED]


def _has_speaker_column(columns: list[str]) -> bool:
    """A speaker's words are no example by themselves."""
    return not {"speaker", "role", "from", "sender", "agent"}.isdisjoint(columns)


def _record_path_flag(path: Sequence[str]) -> str:
    return f"--record_path {shlex.quote('.'.join(path))}"


def _walk_record_paths(
    values: Values, above: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], list[str], list[str]]]:
    """Yields each path to objects, with the first one's own columns and those of the row that it becomes."""
    for key, held in islice(values.items(), _MAX_KEYS_INSPECTED):
        first = (
            _container_rows(held[:1] if isinstance(held, list) else held, key, {})
            if _holds_objects(held, list)
            else []
        )
        if first and isinstance(own := first[0].values, dict) and "." not in key:
            path = (*above, key)
            yield path, list(own), [*own, *(name for name in values if name != key)]
            if len(path) < _MAX_RECORD_PATH_DEPTH:
                around = [name for name in values if name != key]
                yield from (
                    (deep, inner, whole + around) for deep, inner, whole in _walk_record_paths(own, path)
                )


def _container_rows(held: Values | list[Any], place: str, around: Values) -> list[Row]:
    """The rows in a list, in an object keyed by id, or the one that an object is."""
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


def _find_records_key(whole: Values, is_header: IsHeader, record_path: str | None) -> str | None:
    if (named := (record_path or "").partition(".")[0]) and named in whole:
        return named
    lists = [key for key, it in whole.items() if isinstance(it, list) and _holds_objects(it)]
    if not lists and not _is_keyed_by_id(whole):
        lists = [
            key for key, it in whole.items() if isinstance(it, dict) and len(it) > 1 and _is_keyed_by_id(it)
        ]
    if len(lists) != 1:
        return None
    held = whole[lists[0]]
    first = held[0] if isinstance(held, list) else next(iter(held.values()))
    if is_message(first) or _has_speaker_column(list(first)):
        return None
    # Such as a list of whole conversations under `conversations`.
    is_only_named_so = is_header(lists) and is_header(list(first))
    return lists[0] if is_only_named_so or not is_header(list(whole)) else None


def _rows_from_column_dict(whole: Values) -> list[Values] | None:
    """The rows of a table that is stored by its columns, as pandas and `Dataset.to_dict` store it."""
    names, rows = whole.get("columns", []), whole.get("data")
    if whole.keys() <= {"columns", "index", "data"} and _is_str_or_str_list(names) and isinstance(rows, list):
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
        and any(map(_is_str_or_str_list, columns))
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
    """A key of several words is no id, and must be accounted for like any other text."""
    name = "key" if len(key.split()) > 1 else "id"
    return values if key in values.values() else {f"row_{name}" if name in values else name: key, **values}


def _holds_objects(held: object, *others: type) -> bool:
    return bool(held) and isinstance(held[0] if isinstance(held, list) else held, (dict, *others))


def _is_str_or_str_list(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, list) and bool(value) and all(isinstance(it, str) for it in value)
    )


def read_json_lines(path: Path, options: ReadOptions) -> Iterator[Row]:
    encoding = options.encoding
    # An array or indented objects under this name are still unambiguous.
    opening = next(
        (piece.strip() for piece in read_line_chunks(path, encoding, _READ_BLOCK_CHARS) if piece.strip()), ""
    )
    if opening == "{" or opening.startswith("["):
        yield from read_json_rows(path, options)
        return
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.isspace():
            continue
        try:
            yield Row(number, _require_json_object(parse_json(line, "The line")), len(line))
        except BadRow as bad:
            yield Row(number, bad, 0)


def read_json_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    """The elements of an array, objects that follow one another, or the rows within the only object."""
    cursor = _JsonStreamParser(path, options.encoding)
    if not cursor.take("["):
        if cursor.peek():
            first = cursor.row(_MAX_JSON_OBJECT_CHARS)
            rows = None
            if isinstance(first.values, dict) and not cursor.peek():
                rows = rows_from_json_object(first.values, options.is_header, options.record_path)
            if rows is None:
                # One of no known shape is refused anyway, and its keys tell how to read it.
                is_row = isinstance(first.values, dict) and options.is_header(list(first.values))
                rows = [
                    Row(first.number, row_too_large_error(), 0)
                    if is_row and first.size > MAX_ROW_CHARACTERS
                    else first
                ]
            yield from rows
        while cursor.peek():
            yield cursor.row()
        return
    while not cursor.take("]"):
        yield cursor.row()
        if not cursor.take(",") and cursor.peek() != "]":
            raise cursor.error("The array needs a ',' or a ']' here.")
    if cursor.peek():
        raise cursor.error("More text follows the array.")


def _require_json_object(value: object) -> dict[str, Any] | BadRow:
    if isinstance(value, dict):
        return value
    return BadRow("The row is not a JSON object.", 'Write it as {"text": ...} or {"messages": [...]}.')


class _JsonStreamParser:
    """A position in a JSON file, with as much text after it as the next value needs.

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

    def take(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def row(self, most: int = MAX_ROW_CHARACTERS) -> Row:
        self.peek()
        value, end = self._decode(most)
        line, size = self._line, end - self._at
        self._move_to(end)
        try:
            if size > most:
                raise row_too_large_error()
            check_nesting(value)
        except BadRow as bad:
            return Row(line, bad, 0)
        return Row(line, _require_json_object(value), size)

    def error(self, cause: str, fix: str = JSON_FIX) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {cause}", fix)

    def _decode(self, most: int) -> tuple[Any, int]:
        while True:
            try:
                return JSON_DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_short and len(self._text) - self._at > most:
                    cause = f"The object is over the limit of {most:,} characters."
                    raise self.error(cause, "Write its rows as JSON Lines, and split long ones.") from None
                if not (cut_short and self._read_more()):
                    self._move_to(error.pos)
                    raise self.error(f"This is not valid JSON: {describe_json_error(error)}.") from None
            except RecursionError:
                raise self.error(row_too_deep_error().cause, row_too_deep_error().fix) from None
            except BadRow as bad:
                raise self.error(bad.cause, bad.fix) from None
            except ValueError as error:
                raise self.error(f"This is not valid JSON: {error}.") from None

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
