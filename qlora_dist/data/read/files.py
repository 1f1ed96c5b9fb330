"""A data file as a stream of rows. No reader infers a type."""

import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path

from qlora_dist.data.read.delimited import read_delimited
from qlora_dist.data.read.json_rows import read_json, read_json_lines
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.read.streams import COMPRESSIONS, read_text
from qlora_dist.data.rows.values import Row
from qlora_dist.errors import InputError

FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".md": "text",
}


def format_of(path: Path) -> str | None:
    """Returns the format that a file's name stands for, if any."""
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return FORMATS.get(plain.suffix.lower())


def place(path: Path, number: int | str) -> str:
    """Names a row for a message."""
    if isinstance(number, str):
        return f"{path}, {number}"
    return f"{path}, {'row' if format_of(path) in ('parquet', 'arrow') else 'line'} {number}"


def read_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yields the rows of a file in any of the formats."""
    try:
        match format_of(path):
            case "jsonl":
                yield from read_json_lines(path, options.encoding)
            case "json":
                yield from read_json(path, options.encoding)
            case "csv":
                yield from read_delimited(path, options, ",;\t|")
            case "tsv":
                yield from read_delimited(path, options, "\t,;|")
            case "text":
                yield from read_text(path, options)
            case "workbook":
                from qlora_dist.data.read.workbook import read_workbook

                yield from read_workbook(path, options)
            case binary_format:
                # Importing pyarrow takes longer than reading a small text file.
                from qlora_dist.data.read.columnar import read_columnar

                yield from read_columnar(path, parquet=binary_format == "parquet")
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read: {error}.",
            "Check that it is whole, and that its name ends as its format does.",
        ) from None
