"""CSV and TSV, as programs and spreadsheets write them. Every cell is text."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.read.streams import read_lines
from qlora_dist.data.read.tables import (
    NO_HEADER_FIX,
    TOP_LINES,
    Header,
    Record,
    check_header,
    find_header,
    fits_header,
    given_header,
    name_cells,
)
from qlora_dist.data.rows.values import MAX_ROW_CHARACTERS, BadRow, Row, too_large
from qlora_dist.errors import InputError

_QUOTING = (
    'Put a cell in double quotes if it holds a delimiter, a quote or a line break; write a quote in it as "".'
)
# A quoted cell, or the part of one that lies on one line.
_ESCAPED = re.compile(r'"?(?:[^"]|"")*+"?')


def read_delimited(path: Path, options: ReadOptions, delimiters: str) -> Iterator[Row]:
    """Yields the rows below the header, which also decides among the `delimiters`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(read_lines(path, options.encoding), TOP_LINES))
    readings = {it: list(_records(top, it)) for it in delimiters}
    if options.column_names:
        header = given_header(readings, options.column_names, options.is_header, str(path))
    else:
        header = find_header(readings, options.is_header, top)
    if header is None:
        return
    check_header(header, f"{path}, line {header.line}", options.note)
    for line, cells in header.above:
        is_sentence = f"{header.delimiter} " in top[line - 1] and not header.spaced
        if header.fills_row(cells) and not is_sentence:
            fix = f"Move it down or remove it. {NO_HEADER_FIX}"
            yield Row(line, BadRow("This row stands above the header.", fix), 0)
    typed, delimiter = top[header.line - 1] if header.line else "", header.delimiter
    shown = typed or "".join(top)
    padded = header.width > 1 and shown.count(f"{delimiter} ") == shown.count(delimiter)  # as people type it
    if delimiter == "\t" and options.tsv_quotes:
        quoted = options.tsv_quotes == "csv"
    else:
        quoted = delimiter != "\t" or padded or '"' in typed or _uses_quoting(path, options, header)
    line = first = next((number for number, _ in readings[delimiter] if number > header.line), len(top) + 1)
    reader = csv.reader(
        islice(read_lines(path, options.encoding), first - 1, None),
        delimiter=delimiter,
        skipinitialspace=padded,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    try:
        for cells in reader:
            text = "".join(cells)
            # Such as "Dear Sir,", from a semicolon locale.
            if len(header.names) == 1 < len(cells) and text.strip() and not options.is_lenient:
                yield Row(line, _misfit(cells, header), 0)
            elif text.strip():
                yield Row(line, _values(cells, header, len(text), f"{path}, line {line}"), len(text))
            line = first + reader.line_num
    except csv.Error as error:
        # After a stray quote nobody knows where the next row starts, so this one cannot be dropped.
        raise InputError(
            f"{path}, line {line}: The row cannot be split into cells: {error}.", _QUOTING
        ) from None


def _records(lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        yield line, cells
        line = reader.line_num + 1


def _uses_quoting(path: Path, options: ReadOptions, header: Header) -> bool:
    """Tells the two kinds of TSV apart: Excel and pandas quote cells, and Google Sheets and scripts do not."""
    first_quoted = None  # the first line with a cell that starts with a quote
    needs_quoting = has_bare_quote = False
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if number <= header.line or '"' not in line:
            continue
        cells = line.removesuffix("\n").split("\t")
        needs_quoting |= not fits_header(cells, header.names)  # a cell holds a line break or a tab
        for cell in cells:
            is_escaped = bool(_ESCAPED.fullmatch(cell))
            has_bare_quote |= not is_escaped
            if cell.startswith('"'):
                first_quoted = first_quoted or number
                needs_quoting |= is_escaped and ('""' in cell or (header.width == 1 and cell[-1] != '"'))
    if first_quoted and needs_quoting == has_bare_quote and not options.is_lenient:
        raise InputError(
            f"{path}, line {first_quoted}: A cell starts with a quote, and the file does not show whether that"
            " is text.",
            "If quotes belong to the text, give --tsv_quotes text. If they only enclose cells, as Excel and"
            " pandas write them, give --tsv_quotes csv.",
        )
    return needs_quoting or not has_bare_quote


def _values(cells: list[str], header: Header, size: int, place: str) -> dict[str, object] | BadRow:
    if not fits_header(cells, header.names):
        return _misfit(cells, header)
    return too_large() if size > MAX_ROW_CHARACTERS else name_cells(cells, header, place)


def _misfit(cells: list[str], header: Header) -> BadRow:
    return BadRow(f"The row has {len(cells)} cells, and the header names {header.width}.", _QUOTING)
