"""Parquet and Arrow files."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from qlora_dist.data.read.class_labels import classes_of_schema, with_names
from qlora_dist.data.read.options import ReadOptions
from qlora_dist.data.read.streams import COMPRESSIONS, open_bytes
from qlora_dist.data.rows.values import MAX_ROW_CHARACTERS, BadRow, Row, parse_json, too_large
from qlora_dist.errors import InputError

_BATCH_ROWS = 256


def read_columnar(path: Path, options: ReadOptions, *, parquet: bool) -> Iterator[Row]:
    number = 0
    try:
        for batch in _batches(path, parquet):
            classes = {} if options.is_lenient else classes_of_schema(batch.schema.metadata)
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for values, size in _rows(batch.slice(start, _BATCH_ROWS)):
                    number += 1
                    yield Row(number, with_names(values, classes) if classes else values, size)
    except pa.ArrowException as error:
        raise InputError(
            f"{path} is not a whole {'Parquet' if parquet else 'Arrow'} file: {error}",
            "Export or copy it again.",
        ) from None


def _batches(path: Path, parquet: bool) -> Iterator[pa.RecordBatch]:
    if path.suffix.lower() in COMPRESSIONS:
        with open_bytes(path) as stream:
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


def _rows(batch: pa.RecordBatch) -> Iterator[tuple[dict[str, Any] | BadRow, int]]:
    # Widening 0.1 to Python's float would print it as 0.10000000149011612.
    columns = [
        column.cast(pa.string()) if column.type == pa.float32() else column for column in batch.columns
    ]
    restore = [field for field in batch.schema if _needs_restoring(field.type)]
    size = batch.nbytes // batch.num_rows
    for index, cells in enumerate(zip(*(column.to_pylist() for column in columns), strict=True)):
        values = dict(zip(batch.schema.names, cells, strict=True))
        try:
            if batch.nbytes > MAX_ROW_CHARACTERS and batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                raise too_large()
            for field in restore:
                values[field.name] = _restore(values[field.name], field.type)
            yield values, size
        except BadRow as bad:
            yield bad, 0


def _needs_restoring(kind: pa.DataType) -> bool:
    if hasattr(kind, "value_field"):
        return _needs_restoring(kind.value_type)
    return isinstance(kind, pa.StructType | pa.MapType | pa.JsonType) or pa.types.is_floating(kind)


def _restore(value: object, kind: pa.DataType) -> object:
    """Undoes what a shared schema did to one value: above all, the null keys it gained from other rows."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(kind, pa.JsonType) and isinstance(value, str):
        return parse_json(value, "A JSON column")
    if isinstance(kind, pa.StructType) and isinstance(value, dict):
        return {it.name: _restore(value[it.name], it.type) for it in kind if value[it.name] is not None}
    if isinstance(kind, pa.MapType) and isinstance(value, list):
        return {key: _restore(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_restore(item, kind.value_type) for item in value]
    return value
