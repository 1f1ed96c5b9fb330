"""Opens data files as bytes or lines, and reads plain text as rows."""

import bz2
import csv
import gzip
import io
import logging
import lzma
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from qlora_dist.data.parse.values import MAX_ROW_CHARACTERS, Row, row_too_large_error
from qlora_dist.errors import InputError

logger = logging.getLogger(__name__)

IsHeader = Callable[[list[str]], bool]  # whether these names are the columns of a known schema

_SNIFF_LINES = 40
_LONGEST_LINE = 1 << 16
_MIN_TABLE_ROWS = {"\t": 3, ",": 5, ";": 5, "|": 5}  # of a table that nothing but its regularity shows
_JSON_ROW = re.compile(r"""\s*(\[\s*)?\{\s*(["'])[^"'\n]*\2\s*:""")
_FASTTEXT_LABEL = "__label__"


@dataclass(frozen=True)
class ReadOptions:
    """How the files of one source are read."""

    encoding: str | None
    sample_by: str
    is_header: IsHeader
    sheet: str | None = None
    has_legacy_rules: bool = False  # an older run goes on, which took rows as stored, and read on in doubt
    txt_format: str | None = None
    tsv_quotes: str | None = None
    column_names: tuple[str, ...] = ()
    record_path: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)  # by a speaker's name
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # from a data set's card
    reads_pairs: bool = False  # then a row with several rated completions is one
    # A file is opened several times, and each thing about it is said once.
    note: Callable[[str], None] = field(default_factory=lambda: cache(logger.info))
    in_memory_rows: Sequence[Row] | None = None  # in place of the file's


def _open_zstandard(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), compression="zstd")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def open_decompressed(path: Path) -> Any:
    """Opens a file as bytes, through the decompressor that its suffix names, if any."""
    decompress = COMPRESSIONS.get(path.suffix.lower())
    return decompress(path) if decompress else path.open("rb")


def read_line_chunks(path: Path, encoding: str | None, longest: int) -> Iterator[str]:
    """Yields a file's lines, with their line breaks. One over `longest` characters comes in several pieces."""
    line = 1
    with io.TextIOWrapper(open_decompressed(path), encoding or "utf-8") as stream:
        try:
            # Of the codecs, utf-8 and utf-16-le would keep a byte-order mark.
            piece = stream.readline(longest).removeprefix("\ufeff")
            while piece:
                if "\0" in piece:  # It decodes with no error, and would be learned.
                    raise InputError(
                        f"{path}, line {line}: There is a NUL character, as in UTF-16 or a binary file.",
                        "Remove it, or name the file's encoding, such as --encoding utf-16-le.",
                    )
                yield piece
                line += piece.endswith("\n")
                piece = stream.readline(longest)
        except UnicodeError as error:
            # A whole block of lines is decoded at once. A lone CR that ends the block before goes uncounted.
            if isinstance(error, UnicodeDecodeError):
                line += len(error.object[: error.start + 1].splitlines()) - 1
            raise InputError(
                f"{path}, line {line}: This is not {encoding or 'UTF-8'} text.",
                "Save the file as UTF-8, or name its encoding: --encoding cp1252 for a Western Windows "
                "export, --encoding utf-16 for what Excel calls Unicode text.",
            ) from None


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yields a file's lines, and refuses one that is longer than a row may be."""
    for number, line in enumerate(read_line_chunks(path, encoding, MAX_ROW_CHARACTERS + 2), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_large_error().with_location(f"{path}, line {number}")
        yield line


def read_text_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yields a text file as rows with a column `text`: whole, or by paragraph or line, as `--sample_by` says."""
    sample_by = options.sample_by
    lines: list[str] = []
    first = size = 0
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        blank = line.isspace()
        if blank and not lines:
            continue
        first = first if lines else number
        lines.append(line)
        size += len(line)
        if size > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path}, line {first}: This {sample_by} is over the limit of {MAX_ROW_CHARACTERS:,} "
                "characters.",
                "Split the file, or take smaller examples from it with --sample_by paragraph or line.",
            )
        if sample_by == "line" or (blank and sample_by == "paragraph"):
            yield Row(first, {"text": "".join(lines).rstrip("\n")}, size)
            lines, size = [], 0
    if lines:
        yield Row(first, {"text": "".join(lines).rstrip("\n")}, size)


def check_text_file_is_prose(path: Path, options: ReadOptions) -> None:
    """Refuses a text file that opens like JSON or like a table, whose syntax would be learned as prose."""
    top = islice(read_line_chunks(path, options.encoding, _LONGEST_LINE), _SNIFF_LINES)
    lines = [it for it in top if it.strip()]
    if lines and (found := _sniff_structured_text(lines, options)):
        raise InputError(
            f"{path} is named as plain text, but opens like {found[0]}.",
            f"To read its rows, {found[1]}. To learn it as it stands, give --txt_format text.",
        )


def _sniff_structured_text(lines: list[str], options: ReadOptions) -> tuple[str, str] | None:
    """Returns the format that the lines look like, and how to read them so. None for prose."""
    if opening := _JSON_ROW.match("".join(lines[:3])):
        if opening[2] == "'":
            return "Python's dicts", "write them with json.dumps, and give --txt_format jsonl"
        return "JSON", "give --txt_format jsonl"
    if all(_FASTTEXT_LABEL in line for line in lines):
        return "fastText's labelled lines", "write them as JSON Lines, with `text` and `label`"
    for delimiter, fewest in _MIN_TABLE_ROWS.items():
        flag = f"--txt_format {'tsv' if delimiter == chr(9) else 'csv'}"
        first = [cell.strip(' "\n') for cell in lines[0][:400].split(delimiter)]
        is_spaced = delimiter != "\t" and f"{delimiter} " in lines[0]
        # A sentence may well hold one such word as "text".
        names = [it for it in first if not (is_spaced and options.is_header([it]))]
        if len(first) > 1 and options.is_header(names):
            return "a table", f"give {flag}"
        if _has_constant_cell_count(lines, delimiter, fewest):
            return "a table", f"let its first line name the columns, and give {flag}"
    return None


def _has_constant_cell_count(lines: list[str], delimiter: str, fewest: int) -> bool:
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
