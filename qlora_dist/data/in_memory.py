"""Tables in memory, such as a Dataset or a DataFrame, as the files or the rows that a file of them would give."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from qlora_dist.config.data import DATASET_SPEC_KEYS, PER_DATASET_FLAGS
from qlora_dist.data.cache import IN_MEMORY_FOLDER, cache_root, file_digest
from qlora_dist.data.images import to_json_value
from qlora_dist.data.parse.values import BadRow, Row, parse_json
from qlora_dist.data.read.streams import ReadOptions
from qlora_dist.data.read.tables import read_parquet_or_arrow
from qlora_dist.errors import InputError
from qlora_dist.runtime.files import replace_durably

_ARROW_BATCH_ROWS = 1000
_DATASET_TYPES_FIX = "Give a path, a Dataset, a DataFrame, or a list with a dict for each row."


def save_in_memory_datasets(given: object, flag: str, cache_dir: str | None) -> object:
    """Replace each table in a data flag's value by the path of a file in the cache, named by its content.

    Every rank and a resumed run then read that file.
    """
    if given is None or isinstance(given, str | os.PathLike):
        return given
    if _is_dataset_spec(given):
        assert isinstance(given, Mapping)
        return {**given, "path": save_in_memory_datasets(given["path"], flag, cache_dir)}
    if isinstance(given, list | tuple) and all(
        _is_dataset_spec(it) or not isinstance(it, Mapping) for it in given
    ):
        return [save_in_memory_datasets(entry, flag, cache_dir) for entry in given]
    if type(given).__name__ == "DatasetDict":
        assert isinstance(given, Mapping)
        return _save_splits_to_cache(given, flag, cache_dir)
    if isinstance(given, Mapping):
        if "path" in given:
            return given  # A source with a misspelt key, which is refused by name.
        raise InputError(
            f"{flag} is a dict with no `path`.",
            f"{_DATASET_TYPES_FIX} pandas.DataFrame takes a dict of columns.",
        )
    return _save_splits_to_cache({"rows": given}, flag, cache_dir)


def rows_of_table(table: object, name: str) -> list[object]:
    """The rows of a list, or of a table without what its storage added, such as Arrow's null keys or pandas' NaN."""
    library = type(table).__module__.partition(".")[0]
    if isinstance(table, str | os.PathLike | Mapping) or not (
        isinstance(table, Iterable) or library == "pyarrow"
    ):
        raise InputError(
            f"{name} is a {type(table).__name__}.",
            "Give a list of dicts, a DataFrame, or one split of a data set.",
        )
    if library == "pandas":
        return list(_dataframe_to_rows(table, name))
    if library not in ("datasets", "pyarrow") or not hasattr(table, "num_rows"):
        return list(cast(Iterable[object], table))
    with tempfile.TemporaryDirectory() as folder:
        path = _write_table_file(table, Path(folder, name), name)
        options = ReadOptions(None, "document", lambda _: False)
        rows = list(read_parquet_or_arrow(path, options, parquet=False) if path.suffix == ".arrow" else [])
    for index, row in enumerate(rows):
        if isinstance(row.values, BadRow):
            raise InputError(f"{name}[{index}]: {row.values.cause}", row.values.fix)
    return [row.values for row in rows] if rows else list(cast(Iterable[object], table))


def _is_dataset_spec(entry: object) -> bool:
    return (
        isinstance(entry, Mapping)
        and "path" in entry
        and set(entry) <= {*DATASET_SPEC_KEYS, *PER_DATASET_FLAGS}
    )


def _save_splits_to_cache(splits: Mapping[str, object], flag: str, cache_dir: str | None) -> str:
    """Save tables in the cache. Returns the file or, of named splits, their folder."""
    root = cache_root(cache_dir).absolute() / IN_MEMORY_FOLDER
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as draft:
            files = [_write_table_file(table, Path(draft, split), flag) for split, table in splits.items()]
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


def _write_table_file(table: Any, stem: Path, flag: str) -> Path:
    import pyarrow as pa

    library = type(table).__module__.partition(".")[0]
    if library == "datasets" and not hasattr(table, "num_rows"):
        raise InputError(
            f"{flag} is a stream, and a run must know all its rows.", "Give `list(rows.take(N))`."
        )
    if library == "pandas" and hasattr(table, "columns"):
        return _write_jsonl_rows(_dataframe_to_rows(table, flag), stem, flag)
    if library == "datasets" and table.format["type"] != "custom":
        shown = table.select_columns(table.format["columns"]).with_format("arrow")
        # The features' own metadata has the names of a ClassLabel.
        schema = shown[:0].schema.with_metadata(shown.features.arrow_schema.metadata)
        batches = shown.iter(_ARROW_BATCH_ROWS)
    elif hasattr(table, "__arrow_c_stream__"):
        batches = pa.RecordBatchReader.from_stream(table)
        schema = batches.schema
    elif isinstance(table, Iterable):
        return _write_jsonl_rows(table, stem, flag)
    else:
        raise InputError(f"{flag} is a {type(table).__name__}.", _DATASET_TYPES_FIX)
    path = stem.with_name(f"{stem.name}.arrow")
    with pa.ipc.new_file(str(path), schema) as writer:
        for batch in batches:
            writer.write(batch)
    return path


def _dataframe_to_rows(frame: Any, flag: str) -> list[dict[str, object]]:
    """A DataFrame's rows as dicts. Arrow would refuse a column of mixed types."""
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


def _write_jsonl_rows(rows: Iterable[object], stem: Path, flag: str) -> Path:
    path = stem.with_name(f"{stem.name}.jsonl")
    with path.open("w") as file:
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                raise InputError(
                    f"Row {number} of {flag} is a {type(row).__name__}, not a dict.", _DATASET_TYPES_FIX
                )
            try:
                file.write(json.dumps(dict(row), default=to_json_value) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                odd = [name for name, it in row.items() if not isinstance(it, str | int | float | None)]
                raise InputError(
                    f"Row {number} of {flag} can't be saved: {error}, in one of the columns {odd}.",
                    "Drop that column, or keep it to text, numbers, images, lists and dicts.",
                ) from None
    return path


def as_read_from_json(index: int, row: object) -> Row:
    """A copy of a row in memory, with the values that a JSON file of it would give."""
    if not isinstance(row, Mapping):
        raise InputError(f"rows[{index}] is a {type(row).__name__}, not a dict.", "Give a list of dicts.")
    try:
        line = json.dumps(dict(row), default=to_json_value)
        return Row(index, parse_json(line, "The row"), len(line))
    except BadRow as bad:
        return Row(index, bad, 0)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"rows[{index}] can't be read: {error}.",
            "Keep its values to text, numbers, images, lists and dicts.",
        ) from None


def check_one_example(index: int | str, count: int, length_limit: int | None) -> None:
    """`length_limit` is given if some row was over it."""
    if count == 0 and length_limit:
        raise InputError(
            f"rows[{index}] is over the length limit of {length_limit:,} tokens, or has no answer to learn.",
            "Raise --max_length, or leave the row out. --overlong truncate cuts it.",
        )
    if count == 0:
        raise InputError(
            f"rows[{index}] has no answer to learn.",
            "Give it one that is not marked as bad, or leave the row out.",
        )
    if count > 1:
        raise InputError(
            f"rows[{index}] gives {count:,} examples, and each row must give one.",
            "Split it into several rows. If it is a text over the length limit, --overlong truncate cuts it;"
            " if the chat template rewrites its earlier turns, --exact_context false learns them so.",
        )
