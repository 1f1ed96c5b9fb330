"""What a cache entry knows of its pictures: for each a path and its sizes, and never pixels."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from qlora_dist.data.pictures.files import Shelf, thumbnail
from qlora_dist.data.pictures.keys import keys_in

FIRST_NUMBER = 2**31
"""In a stored id from here on, the rest is a picture's place in the table."""
_TABLE_FILE = "pictures.table"
_PATHS_FILE = "pictures.paths"
_LOOKED_FOR_FILE = "pictures.jsonl"
_RECORD = np.dtype(
    [
        ("key", np.int64),
        ("tokens", np.int64),
        ("grid", np.int64, 3),
        ("pixel_values", np.int64),
        ("margins", np.int64, 2),
        ("path", np.int64, 2),
    ]
)


class Picture(NamedTuple):
    path: Path
    tokens: int
    """Its placeholders."""
    grid: tuple[int, ...]
    """Its patches along time, height and width, if the model's positions have those axes."""
    pixel_values: int
    margins: tuple[int, int] = (0, 0)
    """How many tokens frame it before its first placeholder, and after its last."""


class Gallery(Mapping[int, Picture]):
    """By key, memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        has_any = (folder / _TABLE_FILE).exists()
        self.table = np.memmap(folder / _TABLE_FILE, _RECORD, "r") if has_any else np.zeros(0, _RECORD)
        self._keys, self._places = np.unique(self.table["key"], return_index=True)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._keys)

    def __getitem__(self, key: int) -> Picture:
        place = np.searchsorted(self._keys, key)
        if place == len(self._keys) or self._keys[place] != key:
            raise KeyError(key)
        record = self.table[self._places[place]]
        with (self._folder / _PATHS_FILE).open("rb") as paths:
            paths.seek(record["path"][0])
            path = Path(os.fsdecode(paths.read(record["path"][1])))
        return Picture(
            path,
            int(record["tokens"]),
            tuple(record["grid"].tolist()),
            int(record["pixel_values"]),
            tuple(record["margins"].tolist()),
        )

    def paths(self, ids: np.ndarray) -> list[Path]:
        """Of the pictures that `ids` have, in order, and as often as each is shown."""
        keys = ids[ids < 0]
        paths = []
        while len(keys):
            picture = self[int(keys[0])]
            paths.append(picture.path)
            keys = keys[picture.tokens :]
        return paths

    def covered(self, ids: np.ndarray) -> np.ndarray:
        """Returns which of `ids` belong to an image: its placeholders, and the tokens around and between them."""
        covered, places = np.zeros(len(ids), bool), np.flatnonzero(ids < 0)
        while len(places):
            picture = self[int(ids[places[0]])]
            own, places = places[: picture.tokens], places[picture.tokens :]
            before, after = picture.margins
            covered[max(own[0] - before, 0) : own[-1] + 1 + after] = True
        return covered

    def thumbnails(self, ids: Sequence[int]) -> list[str]:
        """Data URLs of the pictures that `ids` have."""
        return [shown for key in keys_in(ids) if (shown := thumbnail(self[key].path, key))]

    def with_keys(self, stored: np.ndarray) -> np.ndarray:
        """Stored ids as an example's."""
        ids = np.array(stored, np.int64)
        if len(self.table):
            is_picture = ids >= FIRST_NUMBER
            ids[is_picture] = self.table["key"][ids[is_picture] - FIRST_NUMBER]
        return ids


class GalleryWriter:
    """Appends to an entry's files, so that nothing grows in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0

    def stored(self, ids: np.ndarray, pictures: Mapping[int, Picture]) -> np.ndarray:
        """Add the pictures that `ids` have, and return the ids as they are stored."""
        is_picture = ids < 0
        if not is_picture.any():
            return ids.astype(np.uint32, copy=False)
        keys, numbers = np.unique(ids[is_picture], return_inverse=True)
        with (
            (self._folder / _TABLE_FILE).open("ab") as table,
            (self._folder / _PATHS_FILE).open("ab") as paths,
        ):
            for key in keys.tolist():
                path, *sizes = pictures[key]
                span = (paths.tell(), paths.write(os.fsencode(path)))
                table.write(np.array((key, *sizes, span), _RECORD).tobytes())
        stored = ids.astype(np.uint32)
        stored[is_picture] = FIRST_NUMBER + self._count + numbers
        self._count += len(keys)
        return stored

    def note_looked_for(self, data_file: int, references: Iterable[str]) -> None:
        if listed := list(references):
            with (self._folder / _LOOKED_FOR_FILE).open("a") as file:
                print(json.dumps([data_file, listed]), file=file)


def stamp_files(entry: Path, folders: Sequence[Path], shelf: Shelf) -> str | None:
    """Changes when a picture that the entry looked for is changed, moved, added or removed. None if it has none.

    `folders` are those of the data files. Hashing every picture at every start would take too long.
    """
    if not (entry / _LOOKED_FOR_FILE).exists():
        return None
    stamp = xxhash.xxh3_128()
    with (entry / _LOOKED_FOR_FILE).open() as lines:
        for data_file, references in map(json.loads, lines):
            for path in (shelf.locate(reference, folders[data_file]) for reference in references):
                try:
                    status = path.stat()
                    # A file on the shelf is named by its content, and may be written anew.
                    state = (status.st_size, path.parent == shelf.folder or status.st_mtime_ns)
                except (OSError, ValueError):
                    state = (-1, 0)
                stamp.update(repr((path, state)).encode(errors="backslashreplace"))
    return stamp.hexdigest()
