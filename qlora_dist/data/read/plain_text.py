"""Tells prose from rows of data in a file named .txt. Excel names its exports so, and editors name anything so."""

import csv
import re
from collections import Counter
from itertools import islice
from pathlib import Path

from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.read.streams import read_pieces
from qlora_dist.errors import InputError

_LINES = 40
_LONGEST_LINE = 1 << 16
_FEWEST_ROWS = {"\t": 3, ",": 5, ";": 5, "|": 5}  # of a table that nothing but its regularity shows
_JSON_ROW = re.compile(r"""\s*(\[\s*)?\{\s*(["'])[^"'\n]*\2\s*:""")
_LABELLED = "__label__"  # fastText's mark


def refuse_rows_as_text(path: Path, options: ReadOptions) -> None:
    """Refuses a text file that opens like JSON or like a table, whose syntax would be learned as prose."""
    lines = [it for it in islice(read_pieces(path, options.encoding, _LONGEST_LINE), _LINES) if it.strip()]
    if lines and (found := _as_rows(lines, options)):
        raise InputError(
            f"{path} is named as plain text, but opens like {found[0]}.",
            f"To read its rows, {found[1]}. To learn it as it stands, give --txt_format text.",
        )


def _as_rows(lines: list[str], options: ReadOptions) -> tuple[str, str] | None:
    """What the lines look like, and how to read them so."""
    if opening := _JSON_ROW.match("".join(lines[:3])):
        if opening[2] == "'":
            return "Python's dicts", "write them with json.dumps, and give --txt_format jsonl"
        return "JSON", "give --txt_format jsonl"
    if all(_LABELLED in line for line in lines):
        return "fastText's labelled lines", "write them as JSON Lines, with `text` and `label`"
    for delimiter, fewest in _FEWEST_ROWS.items():
        flag = f"--txt_format {'tsv' if delimiter == chr(9) else 'csv'}"
        first = [cell.strip(' "\n') for cell in lines[0][:400].split(delimiter)]
        is_spaced = delimiter != "\t" and f"{delimiter} " in lines[0]
        # A sentence may well hold one such word as "text".
        names = [it for it in first if not (is_spaced and options.is_header([it]))]
        if len(first) > 1 and options.is_header(names):
            return "a table", f"give {flag}"
        if _is_regular(lines, delimiter, fewest):
            return "a table", f"let its first line name the columns, and give {flag}"
    return None


def _is_regular(lines: list[str], delimiter: str, fewest: int) -> bool:
    """Whether nearly all lines have the same number of cells. Prose puts a space after its commas."""
    try:
        rows = (
            [line.split("\t") for line in lines]
            if delimiter == "\t"
            else list(csv.reader(lines, delimiter=delimiter))
        )
    except csv.Error:
        return False
    widths = Counter(
        len(cells)
        for cells in rows
        if cells[0].strip() and any(map(str.strip, cells[1:]))
        if delimiter == "\t" or not any(cell.startswith(" ") for cell in cells)
    )
    return max(widths.values(), default=0) >= max(fewest, 0.9 * len(rows))
