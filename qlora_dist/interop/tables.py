"""Rows in memory become a file in the cache, named by its content. Every rank and a resumed run then read that."""

import base64
import datetime
import decimal
import io
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qlora_dist.config.data import SOURCE_FLAGS, SOURCE_KEYS
from qlora_dist.data.cache.entries import IN_MEMORY_FOLDER, cache_root, file_digest
from qlora_dist.errors import InputError
from qlora_dist.runtime.files import replace_durably

_BATCH_ROWS = 1000
_FORMS = "Give a path, a Dataset, a DataFrame, or a list with a dict for each row."


def as_sources(given: object, flag: str, cache_dir: str | None) -> object:
    """What the flag takes, with a path in place of each table."""
    if given is None or isinstance(given, str | os.PathLike):
        return given
    if _is_source(given):
        assert isinstance(given, Mapping)
        return {**given, "path": as_sources(given["path"], flag, cache_dir)}
    if isinstance(given, list | tuple) and all(_is_source(it) or not isinstance(it, Mapping) for it in given):
        return [as_sources(entry, flag, cache_dir) for entry in given]
    if type(given).__name__ == "DatasetDict":
        assert isinstance(given, Mapping)
        return _save(given, flag, cache_dir)
    if isinstance(given, Mapping):
        if "path" in given:
            return given  # A source with a misspelt key, which is refused by name.
        raise InputError(
            f"{flag} is a dict with no `path`.", f"{_FORMS} pandas.DataFrame takes a dict of columns."
        )
    return _save({"rows": given}, flag, cache_dir)


def _is_source(entry: object) -> bool:
    return isinstance(entry, Mapping) and "path" in entry and set(entry) <= {*SOURCE_KEYS, *SOURCE_FLAGS}


def _save(splits: Mapping[str, object], flag: str, cache_dir: str | None) -> str:
    """Returns the file or, of named splits, their folder."""
    root = cache_root(cache_dir).absolute() / IN_MEMORY_FOLDER
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as draft:
            files = [_write(table, Path(draft, split), flag) for split, table in splits.items()]
            contents = [(path.name, file_digest(path)) for path in files]
            folder = root / uuid.uuid5(uuid.NAMESPACE_OID, repr(contents)).hex[:16]
            folder.mkdir(exist_ok=True)
            for path in files:
                replace_durably(path, folder / path.name)
    except OSError as error:
        raise InputError(
            f"The rows can't be saved in {root}: {error}", "Give cache_dir a writable folder with room."
        ) from None
    return str(folder / files[0].name if list(splits) == ["rows"] else folder)


def _write(table: Any, stem: Path, flag: str) -> Path:
    import pyarrow as pa

    library = type(table).__module__.partition(".")[0]
    if library == "datasets" and not hasattr(table, "num_rows"):
        raise InputError(
            f"{flag} is a stream, and a run must know all its rows.", "Give `list(rows.take(N))`."
        )
    if library == "pandas" and hasattr(table, "columns"):
        return _write_rows(_rows_of_frame(table, flag), stem, flag)
    if library == "datasets" and table.format["type"] != "custom":
        shown = table.select_columns(table.format["columns"]).with_format("arrow")
        # The features' own metadata has the names of a ClassLabel.
        schema = shown[:0].schema.with_metadata(shown.features.arrow_schema.metadata)
        batches = shown.iter(_BATCH_ROWS)
    elif hasattr(table, "__arrow_c_stream__"):
        batches = pa.RecordBatchReader.from_stream(table)
        schema = batches.schema
    elif isinstance(table, Iterable):
        return _write_rows(table, stem, flag)
    else:
        raise InputError(f"{flag} is a {type(table).__name__}.", _FORMS)
    path = stem.with_name(f"{stem.name}.arrow")
    with pa.ipc.new_file(str(path), schema) as writer:
        for batch in batches:
            writer.write(batch)
    return path


def _rows_of_frame(frame: Any, flag: str) -> list[dict[str, object]]:
    """Not by Arrow, which refuses a column of mixed types."""
    if not frame.columns.is_unique:
        raise InputError(f"Two columns of {flag} have one name.", "Rename one of them.")
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    # Whole numbers stay whole beside a gap, and 0.1 in float32 stays 0.1.
    frame = frame.copy()
    for name in frame.select_dtypes("floating"):
        column = frame[name]
        is_whole = (
            column.hasnans and (column.dropna().abs() < 2**53).all() and not (column.dropna() % 1).any()
        )
        frame[name] = column.astype("Int64") if is_whole else column.astype("string").astype("Float64")
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _write_rows(rows: Iterable[object], stem: Path, flag: str) -> Path:
    path = stem.with_name(f"{stem.name}.jsonl")
    with path.open("w") as file:
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                raise InputError(f"Row {number} of {flag} is a {type(row).__name__}, not a dict.", _FORMS)
            try:
                file.write(json.dumps(dict(row), default=_plain) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                odd = [name for name, it in row.items() if not isinstance(it, str | int | float | None)]
                raise InputError(
                    f"Row {number} of {flag} can't be saved: {error}, in one of the columns {odd}.",
                    "Drop that column, or keep it to text, numbers, pictures, lists and dicts.",
                ) from None
    return path


def as_pictures(given: object) -> object:
    """What --image takes, with a data URL in place of each picture in memory."""
    if isinstance(given, list | tuple):
        return list(map(as_pictures, given))
    content = _as_png(given) if hasattr(given, "getexif") else given
    return _data_url(content) if isinstance(content, bytes) else given


def _data_url(content: bytes) -> str:
    return f"data:image/unknown;base64,{base64.b64encode(content).decode()}"


def _plain(value: object) -> object:
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    if hasattr(value, "getexif"):  # A PIL image. PNG loses nothing, and keeps its EXIF rotation.
        value = _as_png(value)
    if isinstance(value, bytes):
        _require_picture(value)
        return _data_url(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _require_picture(content: bytes) -> None:
    """Other bytes, such as an encoded text, would be learned as their base64."""
    try:
        from PIL import Image

        Image.open(io.BytesIO(content))
    except ImportError:
        raise TypeError('it holds bytes, and pictures need `pip install "qlora-dist[vision]"`') from None
    except (OSError, Image.DecompressionBombError):
        raise TypeError("it holds bytes that are no usable picture") from None


def _as_png(picture: Any) -> bytes:
    buffer = io.BytesIO()
    stored = picture.convert("RGB") if picture.mode in ("CMYK", "YCbCr", "HSV", "LAB") else picture
    try:
        stored.save(buffer, "PNG", exif=picture.getexif(), compress_level=1)
    except OSError as error:
        raise ValueError(f"its picture is broken ({error})") from None
    return buffer.getvalue()
