"""JSON Lines and JSON. An array is read one element at a time, so that its size does not matter."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qlora_dist.data.read.nested import file_rows
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.read.streams import read_lines, read_pieces
from qlora_dist.data.rows.values import (
    JSON_DECODER,
    JSON_FIX,
    MAX_ROW_CHARACTERS,
    BadRow,
    Row,
    check_nesting,
    json_fault,
    parse_json,
    too_deep,
    too_large,
)
from qlora_dist.errors import InputError

_BLOCK = 1 << 16
_LARGEST_OBJECT = 512 << 20  # characters of a file that is one object, which is held whole
_NOT_SPACE = re.compile(r"\S")


def read_json_lines(path: Path, options: ReadOptions) -> Iterator[Row]:
    encoding = options.encoding
    # An array or indented objects under this name are still unambiguous.
    opening = next((piece.strip() for piece in read_pieces(path, encoding, _BLOCK) if piece.strip()), "")
    if opening == "{" or opening.startswith("["):
        yield from read_json(path, options)
        return
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.isspace():
            continue
        try:
            yield Row(number, _as_object(parse_json(line, "The line")), len(line))
        except BadRow as bad:
            yield Row(number, bad, 0)


def read_json(path: Path, options: ReadOptions) -> Iterator[Row]:
    """The elements of an array, objects that follow one another, or the rows within the only object."""
    cursor = _Cursor(path, options.encoding)
    if not cursor.take("["):
        if cursor.peek():
            first = cursor.row(_LARGEST_OBJECT)
            rows = None
            if isinstance(first.values, dict) and not cursor.peek():
                rows = file_rows(first.values, options.is_header, options.record_path)
            if rows is None:
                # One of no known shape is refused anyway, and its keys tell how to read it.
                is_row = isinstance(first.values, dict) and options.is_header(list(first.values))
                rows = [
                    Row(first.number, too_large(), 0) if is_row and first.size > MAX_ROW_CHARACTERS else first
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


def _as_object(value: object) -> dict[str, Any] | BadRow:
    if isinstance(value, dict):
        return value
    return BadRow("The row is not a JSON object.", 'Write it as {"text": ...} or {"messages": [...]}.')


class _Cursor:
    """A position in a JSON file, with as much text after it as the next value needs.

    ijson would respell numbers (1e3 as 1E+3), refuse Python's NaN, and give no line for a row or an error.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self._pieces = read_pieces(path, encoding, _BLOCK)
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
                raise too_large()
            check_nesting(value)
        except BadRow as bad:
            return Row(line, bad, 0)
        return Row(line, _as_object(value), size)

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
                    raise self.error(f"This is not valid JSON: {json_fault(error)}.") from None
            except RecursionError:
                raise self.error(too_deep().cause, too_deep().fix) from None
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
            if size >= max(_BLOCK, len(rest)):
                break
        if pieces:
            self._text, self._at = rest + "".join(pieces), 0
        return bool(pieces)
