"""CSV and TSV, as programs and spreadsheets write them. Every cell is text."""

import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from qlora_dist.data.read.streams import read_lines
from qlora_dist.data.rows.values import MAX_ROW_CHARACTERS, BadRow, Row, column_key, too_large
from qlora_dist.errors import InputError

_HEADER_WITHIN_LINES = 30
_QUOTING = (
    'Put a cell in double quotes if it holds a delimiter, a quote or a line break; write a quote in it as "".'
)


class _Header(NamedTuple):
    known: bool
    width: int
    lines_above: int
    delimiter: str
    padded: bool  # a space follows each delimiter, as people type it
    cells: list[str]


def read_delimited(
    path: Path, encoding: str | None, delimiters: str, is_header: Callable[[list[str]], bool]
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = read_lines(path, encoding)
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    header = _find_header(top, delimiters, is_header)
    if header is None:
        return
    names = [cell.strip() for cell in header.cells]
    keys = [column_key(name) for name in names if name]
    if len(set(keys)) < len(keys):
        raise InputError(
            f"{path}, line {header.lines_above + 1}: The header {names} names a column twice.", "Rename one."
        )
    for index, line in enumerate(top[: header.lines_above]):
        if header.width > 1 and sum(map(bool, _cells(line, header.delimiter))) >= max(header.width, 3):
            yield Row(index + 1, BadRow("This row stands above the header.", "Move it down or remove it."), 0)

    body = chain(top[header.lines_above + 1 :], lines)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    number = header.lines_above + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(number, _values(cells, names), sum(map(len, cells)))
            number = header.lines_above + 2 + reader.line_num
    except csv.Error as error:
        # After a stray quote nobody knows where the next row starts, so this one cannot be dropped.
        raise InputError(
            f"{path}, line {number}: The row cannot be split into cells: {error}.", _QUOTING
        ) from None


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(top: list[str], delimiters: str, is_header: Callable[[list[str]], bool]) -> _Header | None:
    """The widest line that names a known shape's columns; failing that, the first one with several cells."""
    candidates = []
    for index, line in enumerate(top):
        for delimiter in delimiters:
            cells = _cells(line, delimiter)
            names = [cell for cell in cells if cell]
            if names and line.strip(delimiters + ' "\n'):
                padded = len(names) > 1 and line.count(delimiter + " ") == line.count(delimiter)
                candidates.append(_Header(is_header(names), len(names), index, delimiter, padded, cells))
    return max(
        candidates,
        key=lambda it: (it.known, it.width if it.known else it.width > 1, -it.lines_above, len(it.cells)),
        default=None,
    )


def _values(cells: list[str], names: list[str]) -> dict[str, str] | BadRow:
    named_width = max(index for index, name in enumerate(names) if name) + 1
    if len(cells) < named_width or any(cell.strip() for cell in cells[named_width:]):
        return BadRow(f"The row has {len(cells)} cells, and the header names {named_width}.", _QUOTING)
    if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
        return too_large()
    values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if len(values) > 1 and all(
        column_key(cell).lstrip("\ufeff") == column_key(name) for name, cell in values.items()
    ):
        return BadRow("The row repeats the header.", "Remove it.")
    return values
