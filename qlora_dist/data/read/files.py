"""A data file as a stream of rows. No reader infers a type."""

import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path

from qlora_dist.data.read.class_labels import with_names
from qlora_dist.data.read.delimited import read_delimited
from qlora_dist.data.read.json_rows import read_json, read_json_lines
from qlora_dist.data.read.layouts import standard_row
from qlora_dist.data.read.nested import inner_rows, squad_path
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.read.plain_text import refuse_rows_as_text
from qlora_dist.data.read.speakers import with_roles
from qlora_dist.data.read.streams import COMPRESSIONS, read_text
from qlora_dist.data.rows.values import BadRow, Row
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
    return f"{path}, {_place_within(path, number)}"


def read_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yields the rows of a file in any of the formats, flat and under the columns that our shapes have."""
    if options.is_lenient:
        yield from _stored_rows(path, options)
        return
    keys = options.record_path.split(".") if options.record_path else []
    for row in _stored_rows(path, options):
        if options.class_names:
            row = row._replace(values=with_names(row.values, options.class_names))
        for inner in inner_rows(row, keys, _place_within(path, row.number)) if keys else (row,):
            yield from _standard_rows(path, inner, options)


def _place_within(path: Path, number: int | str) -> str:
    if isinstance(number, str):
        return number
    return f"{'row' if format_of(path) in ('parquet', 'arrow') else 'line'} {number}"


def _standard_rows(path: Path, row: Row, options: ReadOptions) -> Iterator[Row]:
    if isinstance(row.values, BadRow):
        yield row
    elif (keys := squad_path(row.values)) and not options.is_header(list(row.values)):
        for it in inner_rows(row, keys, _place_within(path, row.number)):
            yield from _standard_rows(path, it, options)
    else:
        try:
            values = with_roles(row.values, options.roles, options.is_header) if options.roles else row.values
            yield Row(row.number, standard_row(values, options.is_header), row.size)
        except BadRow as bad:
            yield Row(row.number, bad, 0)


def _stored_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    named = format_of(path)
    try:
        match (options.txt_format or named) if named == "text" else named:
            case "jsonl":
                yield from read_json_lines(path, options)
            case "json":
                yield from read_json(path, options)
            case "csv":
                yield from read_delimited(path, options, ",;\t|")
            case "tsv":
                yield from read_delimited(path, options, "\t,;|")
            case "text":
                if not (options.txt_format or options.is_lenient):
                    refuse_rows_as_text(path, options)
                yield from read_text(path, options)
            case "workbook":
                from qlora_dist.data.read.workbook import read_workbook

                yield from read_workbook(path, options)
            case binary_format:
                # Importing pyarrow takes longer than reading a small text file.
                from qlora_dist.data.read.columnar import read_columnar

                yield from read_columnar(path, options, parquet=binary_format == "parquet")
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read: {error}.",
            "Check that it is whole, and that its name ends as its format does.",
        ) from None
