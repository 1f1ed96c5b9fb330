"""Reads tabular files: CSV, TSV, Parquet and Arrow."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qlora_dist.data.parse.values import (
    MAX_ROW_CHARACTERS,
    BadRow,
    Row,
    Values,
    column_key,
    parse_json,
    row_too_large_error,
)
from qlora_dist.data.read.streams import COMPRESSIONS, IsHeader, ReadOptions, open_decompressed, read_lines
from qlora_dist.errors import InputError

# Importing pyarrow takes longer than reading a small text file, so only its own formats do that.
if TYPE_CHECKING:
    import pyarrow as pa

HEADER_SEARCH_LINES = 60  # the header is in the first half, and the rest shows whether rows fit it
_MAX_COLUMN_NAME_CHARS = 200  # a longer cell is not compared with the header's names
NO_HEADER_FIX = "If the table has no header, name its columns with --column_names."
TableRecord = tuple[int, list[str]]  # the number of a row's first line, and its cells

_CSV_QUOTING_FIX = (
    'Put a cell in double quotes if it holds a delimiter, a quote or a line break; write a quote in it as "".'
)
# A quoted cell, or the part of one that lies on one line.
_ESCAPED_CELL = re.compile(r'"?(?:[^"]|"")*+"?')

FORMULA_START = re.compile(r"['\s]*[-=+@]|'*[\t\r]")
"""A spreadsheet may compute such a cell, so `generate` writes an apostrophe before it."""
_GENERATED_COLUMNS = {"sample", "answer", "stopped"}

ClassLabelNames = Any
"""A list of names; or, for a column of objects, a mapping from keys to the same."""

_LIST_FEATURE_KEYS = ("feature", "list", "sequence", "large_list")

_BATCH_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class TableHeader:
    """A row that may be a table's header, when the lines are split at one delimiter."""

    line: int  # 0 if --column_names stands in for it
    names: list[str]  # one for each cell; empty where the column has none
    delimiter: str
    spaced: bool = False  # a space follows a delimiter, as in a sentence
    known: bool  # it names the columns of a shape
    known_by_one_name: bool = False  # a word such as "text" is enough, which a title or a cell may well hold
    fits: bool = True  # most rows below have its number of cells
    above: Sequence[TableRecord] = ()  # the rows before it that are not empty
    gaps: int = 0  # the number of empty ones

    @property
    def width(self) -> int:
        """The number of named columns."""
        return sum(map(bool, self.names))

    @property
    def looks_like_header(self) -> bool:
        """Whether this row and those below it look like a table, whatever its names are."""
        return self.fits and self.width > 1 and all(map(_could_be_column_name, self.names))

    def is_full_row(self, cells: Sequence[object]) -> bool:
        """Whether a row above the header has too many cells to be a title."""
        return self.width > 1 and sum(map(bool, cells)) >= max(self.width, 3)

    @cached_property
    def column_positions(self) -> dict[str, int]:
        """Each column's place in a row, by its `column_key`."""
        return {column_key(name): index for index, name in enumerate(self.names) if name}


def find_header(
    by_delimiter: Mapping[str, list[TableRecord]], options: ReadOptions, place: str, lines: Sequence[str] = ()
) -> TableHeader | None:
    """Returns the first row that is a known header, or else the row that looks most like an unknown one.

    `by_delimiter` has the top of the table as each possible delimiter splits it, the likeliest first.
    `lines` is its text, if it has any. `--column_names` takes the place of the search.
    """
    if options.column_names:
        return _header_from_column_names(by_delimiter, options, place)
    rows = [row for it in by_delimiter.items() for row in _header_candidates(*it, options.is_header, lines)]
    # A line with no delimiter in it is the same under each, and stands for the likeliest.
    rows = [row for row in rows if len(row.names) > 1 or row.delimiter == next(iter(by_delimiter))]
    rows.sort(key=lambda row: (row.line, -row.width, -len(row.names)))
    tables = [row for row in rows if row.looks_like_header]
    known = [row for row in rows if row.known and not any(_is_row_of_table(row, table) for table in tables)]
    # A lone word or a sentence may be a title, so it gives way to a header that can be nothing else.
    certain = [it for it in known if it.width > 1 and not it.spaced and (it.fits or not it.known_by_one_name)]
    known.sort(key=lambda row: row.spaced and row.known_by_one_name)
    several = sorted((row for row in tables or rows if row.width > 1), key=lambda row: row.spaced)
    return next(iter(certain or known or several or rows), None)


def _header_from_column_names(
    by_delimiter: Mapping[str, list[TableRecord]], options: ReadOptions, place: str
) -> TableHeader | None:
    """Returns `--column_names` as the header above line 1, with the delimiter that gives as many cells."""
    names, is_header = list(options.column_names), options.is_header
    filled = {it: [cells for _, cells in rows if "".join(cells).strip()] for it, rows in by_delimiter.items()}
    fitting = {it: sum(fits_header(cells, names) for cells in rows) for it, rows in filled.items()}
    # One name fits under any delimiter that the file doesn't use.
    delimiter = max(fitting, key=fitting.__getitem__) if len(names) > 1 else next(iter(fitting))
    if not filled[delimiter]:
        return None
    first = [cell.strip() for cell in filled[delimiter][0]]
    if len(set(map(column_key, names))) < len(names):
        raise InputError(f"--column_names {names} names a column twice.", "Rename one.")
    if not fitting[delimiter]:
        raise InputError(
            f"{place}: The first row has {len(first)} cells, and --column_names names {len(names)}.",
            "Give a name for each column.",
        )
    if is_header(first) and all(len(cell.split()) < 3 and _could_be_column_name(cell) for cell in first):
        raise InputError(
            f"{place} has the header {first}, which --column_names would make an example.",
            "Leave the flag out, or give it only to the source that has no header.",
        )
    return TableHeader(line=0, names=names, delimiter=delimiter, known=is_header(names))


def check_header(header: TableHeader, place: str, note: Callable[[str], None]) -> None:
    """Refuses a header that has a name twice, and logs what stands above it."""
    if len(header.column_positions) < header.width:
        raise InputError(
            f"{place}: The header {header.names} names a column twice.", f"Rename one. {NO_HEADER_FIX}"
        )
    texts = [" ".join(filter(None, cells))[:60] for _, cells in header.above]
    if titles := [text for text in texts if not text.startswith("sep=")]:
        note(f"{place} is the header. What stands above it is left out: {titles}.")


def cells_to_row(cells: Sequence[str | BadRow], header: TableHeader, place: str) -> Values | BadRow:
    """Returns a row's values. Text in a column with no name is kept, under the column's number."""
    values: Values = dict(zip(header.names, cells, strict=False))
    if "" in values or len(cells) != len(header.names):
        values = {}
        for index, (name, cell) in enumerate(zip_longest(header.names, cells, fillvalue="")):
            is_index = index == 0 and str(cell).isdigit()  # as pandas and R write one
            if name or (str(cell).strip() and not is_index):
                values.setdefault(name or f"column {index + 1}", cell)
    named_again = {
        key: index
        for index, cell in enumerate(cells)
        if isinstance(cell, str) and len(cell) <= _MAX_COLUMN_NAME_CHARS
        if (key := column_key(cell).lstrip("\ufeff")) in header.column_positions
    }
    if len(named_again) < max(2, len(header.column_positions) // 2 + 1):
        return values
    if named_again.items() <= header.column_positions.items():
        return BadRow("The row repeats the header.", "Remove it.")
    # Dropping this row would leave those below it in the wrong columns.
    raise InputError(
        f"{place}: The row names the columns again, in another order.",
        "Save each table as a file of its own.",
    )


def fits_header(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a row has a cell for each name, and no text after the last of them."""
    width = len(names)
    while not names[width - 1]:
        width -= 1
    return len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip())


def _header_candidates(
    delimiter: str, records: list[TableRecord], is_header: IsHeader, lines: Sequence[str]
) -> list[TableHeader]:
    filled = [(line, cells) for line, cells in records if "".join(cells).strip(',;|\t "\n')]
    candidates = []
    for index, (line, cells) in enumerate(filled):
        if line > HEADER_SEARCH_LINES // 2:
            break
        names = [cell.strip() for cell in cells]
        given = [name for name in names if name]
        below = [fits_header(row, names) for _, row in filled[index + 1 :]]
        candidates.append(
            TableHeader(
                line=line,
                names=names,
                delimiter=delimiter,
                spaced=len(given) > 1 and delimiter not in ("", "\t") and f"{delimiter} " in lines[line - 1],
                known=is_header(given),
                known_by_one_name=any(is_header([name]) for name in given),
                fits=2 * sum(below) > len(below),
                above=filled[:index],
                gaps=sum(number < line for number, _ in records) - index,
            )
        )
    return candidates


def _could_be_column_name(cell: str) -> bool:
    """Whether a cell may name a column, unlike those of a preamble, such as `Exported:` and `2024-01-02`."""
    return not cell or (any(map(str.isalpha, cell)) and not cell.endswith(":"))


def _is_row_of_table(row: TableHeader, table: TableHeader) -> bool:
    """Whether `row` belongs to a table that begins above it, and only happens to hold a column's name."""
    if table.line >= row.line or (table.spaced and not row.spaced):
        return False
    if table.delimiter != row.delimiter:
        return row.spaced or not row.fits or row.known_by_one_name
    return table.known or (row.known_by_one_name and row.gaps == table.gaps)


def read_csv_rows(path: Path, options: ReadOptions, delimiters: str) -> Iterator[Row]:
    """Yields the rows below the header, which also decides among the `delimiters`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(read_lines(path, options.encoding), HEADER_SEARCH_LINES))
    by_delimiter = {it: list(_csv_records(top, it)) for it in delimiters}
    header = find_header(by_delimiter, options, str(path), top)
    if header is None:
        return
    check_header(header, f"{path}, line {header.line}", options.note)
    for line, cells in header.above:
        is_sentence = f"{header.delimiter} " in top[line - 1] and not header.spaced
        if header.is_full_row(cells) and not is_sentence:
            fix = f"Move it down or remove it. {NO_HEADER_FIX}"
            yield Row(line, BadRow("This row stands above the header.", fix), 0)
    typed, delimiter = top[header.line - 1] if header.line else "", header.delimiter
    shown = typed or "".join(top)
    padded = header.width > 1 and shown.count(f"{delimiter} ") == shown.count(delimiter)  # as people type it
    if delimiter == "\t" and options.tsv_quotes:
        quoted = options.tsv_quotes == "csv"
    else:
        quoted = delimiter != "\t" or padded or '"' in typed or _tsv_uses_quoting(path, options, header)
    line = first = next(
        (number for number, _ in by_delimiter[delimiter] if number > header.line), len(top) + 1
    )
    reader = csv.reader(
        islice(read_lines(path, options.encoding), first - 1, None),
        delimiter=delimiter,
        skipinitialspace=padded,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    is_generated = _GENERATED_COLUMNS.issubset(header.names)
    try:
        for cells in reader:
            if is_generated:
                cells = [it[1:] if it.startswith("'") and FORMULA_START.match(it, 1) else it for it in cells]
            if (text := "".join(cells)).strip():
                # Such as "Dear Sir,", from a semicolon locale.
                is_split = len(header.names) == 1 < len(cells) and not options.has_legacy_rules
                if is_split or not fits_header(cells, header.names):
                    cause = f"The row has {len(cells)} cells, and the header names {header.width}."
                    yield Row(line, BadRow(cause, _CSV_QUOTING_FIX), len(text))
                elif len(text) > MAX_ROW_CHARACTERS:
                    yield Row(line, row_too_large_error(), len(text))
                else:
                    yield Row(line, cells_to_row(cells, header, f"{path}, line {line}"), len(text))
            line = first + reader.line_num
    except csv.Error as error:
        # After a stray quote nobody knows where the next row starts, so this one cannot be dropped.
        raise InputError(
            f"{path}, line {line}: The row cannot be split into cells: {error}.", _CSV_QUOTING_FIX
        ) from None


def _csv_records(lines: Iterable[str], delimiter: str) -> Iterator[TableRecord]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        yield line, cells
        line = reader.line_num + 1


def _tsv_uses_quoting(path: Path, options: ReadOptions, header: TableHeader) -> bool:
    """Tells the two kinds of TSV apart: Excel and pandas quote cells, and Google Sheets and scripts do not."""
    first_quoted = None  # the first line with a cell that starts with a quote
    needs_quoting = has_bare_quote = False
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if number <= header.line or '"' not in line:
            continue
        cells = line.removesuffix("\n").split("\t")
        needs_quoting |= not fits_header(cells, header.names)  # a cell holds a line break or a tab
        for cell in cells:
            is_escaped = bool(_ESCAPED_CELL.fullmatch(cell))
            has_bare_quote |= not is_escaped
            if cell.startswith('"'):
                first_quoted = first_quoted or number
                needs_quoting |= is_escaped and ('""' in cell or (header.width == 1 and cell[-1] != '"'))
    if first_quoted and needs_quoting == has_bare_quote and not options.has_legacy_rules:
        raise InputError(
            f"{path}, line {first_quoted}: A cell starts with a quote, and the file does not show whether that"
            " is text.",
            "If quotes belong to the text, give --tsv_quotes text. If they only enclose cells, as Excel and"
            " pandas write them, give --tsv_quotes csv.",
        )
    return needs_quoting or not has_bare_quote


def class_labels_from_schema(metadata: Mapping[bytes, bytes] | None) -> dict[str, ClassLabelNames]:
    """Returns each column's `ClassLabel` names, from the metadata of a Parquet or Arrow file."""
    try:
        return _find_class_labels(json.loads((metadata or {})[b"huggingface"])["info"]["features"]) or {}
    except (LookupError, TypeError, ValueError):
        return {}


def class_labels_from_readme(info: object, subset: str | None) -> dict[str, ClassLabelNames]:
    """Returns each column's `ClassLabel` names, from the `dataset_info` of a data set's card."""
    entries = [it for it in (info if isinstance(info, list) else [info]) if isinstance(it, dict)]
    own = [it for it in entries if it.get("config_name", "default") == subset] or entries[: len(entries) == 1]
    found = _find_class_labels(own[0].get("features")) if own else None
    return found if isinstance(found, dict) else {}


def decode_class_labels(value: object, classes: ClassLabelNames) -> Any:
    """Returns a row, or a value in it, with each class's name in place of its number."""
    if isinstance(value, list):
        return [decode_class_labels(item, classes) for item in value]
    if isinstance(classes, Mapping):
        if not isinstance(value, dict):
            return value
        return value | {
            key: decode_class_labels(value[key], own) for key, own in classes.items() if key in value
        }
    # A table holds the number as text, or else the name itself.
    if isinstance(value, str) and value not in classes and value.removeprefix("-").isdecimal():
        value = int(value)
    if type(value) is not int:
        return value
    if value == -1:  # No label, as in a test split whose answers are secret.
        return None
    if not 0 <= value < len(classes):
        return BadRow(f"The class {value} is not among the {len(classes)} that have a name.", "Correct it.")
    return classes[value]


def _find_class_labels(feature: object) -> ClassLabelNames | None:
    """Returns the `ClassLabel` names in `datasets` features, as JSON or a card's YAML spells them."""
    if isinstance(feature, list):
        if all(isinstance(it, dict) and isinstance(it.get("name"), str) for it in feature):
            return _find_class_labels({it["name"]: it for it in feature})
        return _find_class_labels(feature[0]) if len(feature) == 1 else None
    if not isinstance(feature, dict):
        return None
    in_yaml = feature.get("class_label")  # unless a column is called so
    is_in_yaml = isinstance(in_yaml, dict) and in_yaml.keys() == {"names"}
    if is_in_yaml or feature.get("_type") == "ClassLabel":
        names = (feature["class_label"] if is_in_yaml else feature).get("names") or ()
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
        return list(map(str, names)) or None
    if isinstance(feature.get("_type") or feature.get("name"), str):
        inner = (
            _find_class_labels(feature[key])
            for key in (*_LIST_FEATURE_KEYS, "dtype", "struct")
            if key in feature
        )
        return next(filter(None, inner), None)
    return {key: found for key, it in feature.items() if (found := _find_class_labels(it))} or None


def read_parquet_or_arrow(path: Path, options: ReadOptions, *, parquet: bool) -> Iterator[Row]:
    """Yields the rows of a Parquet or Arrow file, with each class label by its name."""
    import pyarrow as pa

    number = 0
    try:
        for batch in _record_batches(path, parquet):
            classes = {} if options.has_legacy_rules else class_labels_from_schema(batch.schema.metadata)
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for values, size in _record_batch_rows(batch.slice(start, _BATCH_ROWS)):
                    number += 1
                    yield Row(number, decode_class_labels(values, classes) if classes else values, size)
    except pa.ArrowException as error:
        raise InputError(
            f"{path} is not a whole {'Parquet' if parquet else 'Arrow'} file: {error}",
            "Export or copy it again.",
        ) from None


def _record_batches(path: Path, parquet: bool) -> Iterator["pa.RecordBatch"]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if path.suffix.lower() in COMPRESSIONS:
        with open_decompressed(path) as stream:
            file = pa.BufferReader(stream.read())
    else:
        file = pa.memory_map(str(path))
    if parquet:
        yield from pq.ParquetFile(file).iter_batches(_BATCH_ROWS)
    elif file.read_at(6, 0) == b"ARROW1":
        reader = pa.ipc.open_file(file)
        yield from (reader.get_batch(index) for index in range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)


def _record_batch_rows(batch: "pa.RecordBatch") -> Iterator[tuple[Values | BadRow, int]]:
    # Widening 0.1 to Python's float would print it as 0.10000000149011612.
    columns = [column.cast("string") if column.type == "float32" else column for column in batch.columns]
    restore = [field for field in batch.schema if _arrow_type_needs_restoring(field.type)]
    size = batch.nbytes // batch.num_rows
    for index, cells in enumerate(zip(*(column.to_pylist() for column in columns), strict=True)):
        values = dict(zip(batch.schema.names, cells, strict=True))
        try:
            if batch.nbytes > MAX_ROW_CHARACTERS and batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                raise row_too_large_error()
            for field in restore:
                values[field.name] = _restore_arrow_value(values[field.name], field.type)
            yield values, size
        except BadRow as bad:
            yield bad, 0


def _arrow_type_needs_restoring(kind: "pa.DataType") -> bool:
    import pyarrow as pa

    if hasattr(kind, "value_field"):
        return _arrow_type_needs_restoring(kind.value_type)
    return isinstance(kind, pa.StructType | pa.MapType | pa.JsonType) or pa.types.is_floating(kind)


def _restore_arrow_value(value: object, kind: "pa.DataType") -> object:
    """Undoes what a shared schema did to one value: above all, the null keys it gained from other rows."""
    import pyarrow as pa

    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(kind, pa.JsonType) and isinstance(value, str):
        return parse_json(value, "A JSON column")
    if isinstance(kind, pa.StructType) and isinstance(value, dict):
        filled = (it for it in kind if value[it.name] is not None)
        return {it.name: _restore_arrow_value(value[it.name], it.type) for it in filled}
    if isinstance(kind, pa.MapType) and isinstance(value, list):
        return {key: _restore_arrow_value(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_restore_arrow_value(item, kind.value_type) for item in value]
    return value
