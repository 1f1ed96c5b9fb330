"""The cache of tokenised examples and their images' sizes: memory-mapped entries, named by a hash of their inputs."""

import bisect
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from qlora_dist.data.images import ImageFileResolver, ImageInfo, image_keys_in, thumbnail_data_url
from qlora_dist.errors import InputError
from qlora_dist.runtime.files import fsync_path, replace_durably

logger = logging.getLogger(__name__)

IN_MEMORY_FOLDER = "in-memory"
"""In the cache: the files of rows that were given as Python objects."""
_CHECKSUMS_FILE = "checksums.json"

IGNORE_LABEL = -100
IDS_FILE, MASK_FILE = "ids.uint32", "mask.bool"
_RECORDS_FILE, _RECORD_INDEX_FILE = "prompts.jsonl", "prompts.int64"

# One record for each example. A mix repeats records, never tokens.
EXAMPLE_INDEX_DTYPE = np.dtype(
    [
        ("start", np.int64),
        ("length", np.int64),
        ("supervised", np.int64),
        ("row", np.int64),  # counted within its source; the pieces of a split row share it
        ("digest", np.uint64),  # of the ids and the mask
        ("continues", bool),  # it is of the same conversation or pair as the example before it
        ("is_bad", bool),  # in preference data: the rejected answer of a pair, or one labelled bad
        ("source", np.int32),  # the training sources come first, then the held-out ones
        # Digests of what its row asks: the text before the row's first answer, and before its last.
        ("first_prompt", np.uint64),
        ("last_prompt", np.uint64),
        ("margin", np.float32),  # for a reward model: by how much its pair's chosen answer should lead
        ("answer_length", np.int32),  # of a prompt: that of its record's `answer_ids`
    ]
)

FIRST_STORED_IMAGE_ID = 2**31
"""In a stored id from here on, the rest is an image's place in the table."""
_TABLE_FILE = "images.table"
_PATHS_FILE = "images.paths"
_LOOKED_FOR_FILE = "images.jsonl"
_IMAGE_RECORD_DTYPE = np.dtype(
    [
        ("key", np.int64),
        ("tokens", np.int64),
        ("grid", np.int64, 3),
        ("pixel_values", np.int64),
        ("margins", np.int64, 2),
        ("path", np.int64, 2),
    ]
)


def cache_root(given: str | None) -> Path:
    """Returns the folder that holds the entries."""
    if given is not None:
        return Path(given).expanduser()
    from huggingface_hub.constants import HF_HOME

    return Path(HF_HOME) / "qlora-dist"


def file_digest(path: Path) -> str:
    """Returns a hash of the file's content."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}.", "Check the file's permissions."
        ) from None


def cache_key(inputs: object) -> str:
    """Returns the name of the entry for these inputs."""
    # The code that makes the tokens is an input too, so that no upgrade can serve tokens made by older rules.
    package = Path(__file__).parents[1]
    code = [file_digest(path) for it in ("data", "vision") for path in sorted((package / it).rglob("*.py"))]
    libraries = [version(name) for name in ("transformers", "tokenizers", "openpyxl")]
    return xxhash.xxh3_128_hexdigest(
        json.dumps([inputs, code, libraries], sort_keys=True, default=repr).encode()
    )


def find_or_build_cache(root: Path, key: str, build: Callable[[Path], None]) -> Path:
    """Returns the folder of a whole entry. Of the processes that share `root`, one builds while others wait."""
    entry = root / key
    if not _damaged_files(entry):
        return entry
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / f"{key}.lock")
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            logger.info("Waiting for another process to tokenise the same data.")
            held = lock.acquire()
        with held:
            if damaged := _damaged_files(entry):
                if entry.exists():
                    logger.warning(
                        f"The token cache in {entry} is damaged ({', '.join(damaged)}), and is rebuilt."
                    )
                _build_cache_atomically(entry, build)
    except OSError as error:
        raise InputError(
            f"The token cache in {root} cannot be written: {error}",
            "Give --cache_dir a writable folder with room.",
        ) from None
    return entry


def _damaged_files(entry: Path) -> list[str]:
    """The names of the entry's files that are missing, or not as they were written."""
    try:
        listing = json.loads((entry / _CHECKSUMS_FILE).read_bytes())
        if listing != _checksum_manifest(entry.name, listing["files"]):
            return [_CHECKSUMS_FILE]
        return [name for name, digest in listing["files"].items() if not _has_digest(entry / name, digest)]
    except (OSError, ValueError, LookupError, TypeError):
        return [_CHECKSUMS_FILE]


def _checksum_manifest(key: str, digests: dict[str, str]) -> dict[str, object]:
    """Builds an entry's list of checksums. Its seal shows a changed list, or files made for another key."""
    return {"files": digests, "seal": xxhash.xxh3_128_hexdigest(json.dumps([key, digests]).encode())}


def _has_digest(path: Path, digest: str) -> bool:
    try:
        return file_digest(path) == digest
    except InputError:
        return False


def _build_cache_atomically(entry: Path, build: Callable[[Path], None]) -> None:
    # Some shared disks lock only within a node, so each node has a draft of its own. Under the lock, a draft
    # of this node can only be what a killed process left behind.
    draft = entry.with_name(f"{entry.name}.{os.uname().nodename}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        build(draft)
        digests = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
        (draft / _CHECKSUMS_FILE).write_text(json.dumps(_checksum_manifest(entry.name, digests)))
        for path in draft.iterdir():
            fsync_path(path)
        try:
            draft.rename(entry)
        except OSError:
            # The entry is damaged, or another node was first with the same content. Other runs may have its
            # sound files open, and a user may have put something there, so only what differs is replaced.
            for name in (*digests, _CHECKSUMS_FILE):
                if not _has_digest(entry / name, file_digest(draft / name)):
                    replace_durably(draft / name, entry / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class Example(NamedTuple):
    """One training example's token ids and labels."""

    input_ids: np.ndarray  # an image's negative key stands for each of its placeholders
    labels: np.ndarray  # unshifted; IGNORE_LABEL where not supervised; may go on for one token past the ids


class PromptRecord(NamedTuple):
    """What is kept of a row beside its prompt's tokens, for its rewards."""

    prompt: str | list[dict[str, Any]] | None
    """The row's own text or messages. None if it has only token ids."""
    expected: str | None = None
    closing: str = ""
    """What a format string puts after each answer."""
    columns: Mapping[str, object] = {}
    file: int = 0
    """Counted within its source."""
    number: int | str = 0
    """As in `Row`."""
    answer_ids: Sequence[int] = ()
    """The tokens of the row's own answer, with the one that ends it, if the run learns on those."""


def append_prompt_records(folder: Path, starts: np.ndarray, records: Sequence[PromptRecord]) -> None:
    """Appends to an entry the records of the examples whose tokens begin at `starts`."""
    with (folder / _RECORDS_FILE).open("ab") as lines, (folder / _RECORD_INDEX_FILE).open("ab") as index:
        for start, record in zip(starts.tolist(), records, strict=True):
            index.write(np.array([start, lines.tell()], np.int64).tobytes())
            lines.write(json.dumps(record, default=str).encode() + b"\n")


class TokenizedDataset:
    """The train or the eval split of a cache entry, memory-mapped."""

    def __init__(self, folder: Path, part: str) -> None:
        index = np.load(folder / f"{part}.npy", mmap_mode="r")
        self.index: np.ndarray = index
        self._folder = folder
        self._ids = np.memmap(folder / IDS_FILE, np.uint32, "r")
        self._mask = np.memmap(folder / MASK_FILE, bool, "r")
        self.image_store = ImageStore(folder)
        self._starts = np.array(index["start"])
        self.lengths: np.ndarray = np.array(index["length"])
        # Position 0 is never counted: nothing predicts it.
        self.supervised: np.ndarray = np.array(index["supervised"])
        # For the exact context a conversation may be several examples in a row. True for all but its first.
        self.continues: np.ndarray = np.array(index["continues"])
        self.is_bad: np.ndarray = np.array(index["is_bad"])
        self.margins: np.ndarray = index["margin"]
        self.answer_lengths: np.ndarray = index["answer_length"]
        self.digests: np.ndarray = index["digest"]
        self.origins: np.ndarray = index[["source", "row"]]

    @property
    def has_pairs(self) -> bool:
        """Whether each chosen example is followed by its rejected one."""
        return bool((self.continues & self.is_bad).any())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        span = slice(self._starts[index], self._starts[index] + self.lengths[index])
        ids = self.image_store.restore_image_keys(self._ids[span])
        return Example(ids, np.where(self._mask[span], ids, IGNORE_LABEL))

    def prompt_records(self, indices: Iterable[int]) -> Iterator[PromptRecord]:
        """Reads the records of these examples. Only a data set of prompts has any."""
        starts, offsets = np.memmap(self._folder / _RECORD_INDEX_FILE, np.int64, "r").reshape(-1, 2).T
        with (self._folder / _RECORDS_FILE).open("rb") as lines:
            for index in indices:
                lines.seek(offsets[bisect.bisect_left(starts, self._starts[index])])
                yield PromptRecord(*json.loads(lines.readline()))


def dataset_fingerprint(index: np.ndarray) -> str:
    """Hashes the tokens and loss masks of a split's examples, in order."""
    return hashlib.sha256(index["digest"].astype("<u8").tobytes()).hexdigest()[:32]


def first_of_each_row(index: np.ndarray) -> np.ndarray:
    """Returns the place in an index of each row's first example."""
    return np.unique(index["source"].astype(np.int64) << 40 | index["row"], return_index=True)[1]


class ImageStore(Mapping[int, ImageInfo]):
    """Memory-mapped index from an image's key to its path and sizes. It holds no pixels."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        has_any = (folder / _TABLE_FILE).exists()
        self.table = (
            np.memmap(folder / _TABLE_FILE, _IMAGE_RECORD_DTYPE, "r")
            if has_any
            else np.zeros(0, _IMAGE_RECORD_DTYPE)
        )
        self._keys, self._places = np.unique(self.table["key"], return_index=True)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._keys)

    def __getitem__(self, key: int) -> ImageInfo:
        place = np.searchsorted(self._keys, key)
        if place == len(self._keys) or self._keys[place] != key:
            raise KeyError(key)
        record = self.table[self._places[place]]
        with (self._folder / _PATHS_FILE).open("rb") as paths:
            paths.seek(record["path"][0])
            path = Path(os.fsdecode(paths.read(record["path"][1])))
        return ImageInfo(
            path,
            int(record["tokens"]),
            tuple(record["grid"].tolist()),
            int(record["pixel_values"]),
            tuple(record["margins"].tolist()),
        )

    def paths(self, ids: np.ndarray) -> list[Path]:
        """Returns the paths of the images in `ids`, in order, and as often as each is shown."""
        keys = ids[ids < 0]
        paths = []
        while len(keys):
            image = self[int(keys[0])]
            paths.append(image.path)
            keys = keys[image.tokens :]
        return paths

    def image_token_mask(self, ids: np.ndarray) -> np.ndarray:
        """Returns which of `ids` belong to an image: its placeholders, and the tokens around and between them."""
        covered, places = np.zeros(len(ids), bool), np.flatnonzero(ids < 0)
        while len(places):
            image = self[int(ids[places[0]])]
            own, places = places[: image.tokens], places[image.tokens :]
            before, after = image.margins
            covered[max(own[0] - before, 0) : own[-1] + 1 + after] = True
        return covered

    def thumbnail_urls(self, ids: Sequence[int]) -> list[str]:
        """Returns a thumbnail's data URL for each image in `ids`."""
        return [shown for key in image_keys_in(ids) if (shown := thumbnail_data_url(self[key].path, key))]

    def restore_image_keys(self, stored: np.ndarray) -> np.ndarray:
        """Converts stored ids to an example's, with the image's key at each placeholder."""
        ids = np.array(stored, np.int64)
        if len(self.table):
            is_image = ids >= FIRST_STORED_IMAGE_ID
            ids[is_image] = self.table["key"][ids[is_image] - FIRST_STORED_IMAGE_ID]
        return ids


class ImageStoreWriter:
    """Writes an `ImageStore` by appending to its files, so that nothing grows in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0

    def append_images(self, ids: np.ndarray, images: Mapping[int, ImageInfo]) -> np.ndarray:
        """Appends the images in `ids`, and returns the ids as they are stored."""
        is_image = ids < 0
        if not is_image.any():
            return ids.astype(np.uint32, copy=False)
        keys, numbers = np.unique(ids[is_image], return_inverse=True)
        with (
            (self._folder / _TABLE_FILE).open("ab") as table,
            (self._folder / _PATHS_FILE).open("ab") as paths,
        ):
            for key in keys.tolist():
                path, *sizes = images[key]
                span = (paths.tell(), paths.write(os.fsencode(path)))
                table.write(np.array((key, *sizes, span), _IMAGE_RECORD_DTYPE).tobytes())
        stored = ids.astype(np.uint32)
        stored[is_image] = FIRST_STORED_IMAGE_ID + self._count + numbers
        self._count += len(keys)
        return stored

    def record_image_references(self, data_file: int, references: Iterable[str]) -> None:
        if listed := list(references):
            with (self._folder / _LOOKED_FOR_FILE).open("a") as file:
                print(json.dumps([data_file, listed]), file=file)


def fingerprint_image_files(entry: Path, folders: Sequence[Path], resolver: ImageFileResolver) -> str | None:
    """Hashes the paths, sizes and times of the image files that an entry looked for. None if there are none.

    `folders` are those of the data files. Hashing every image at every start would take too long.
    """
    if not (entry / _LOOKED_FOR_FILE).exists():
        return None
    stamp = xxhash.xxh3_128()
    with (entry / _LOOKED_FOR_FILE).open() as lines:
        for data_file, references in map(json.loads, lines):
            for path in (resolver.resolve_path(reference, folders[data_file]) for reference in references):
                try:
                    status = path.stat()
                    # A copied file is named by its content, and may be written anew.
                    state = (status.st_size, path.parent == resolver.folder or status.st_mtime_ns)
                except (OSError, ValueError):
                    state = (-1, 0)
                stamp.update(repr((path, state)).encode(errors="backslashreplace"))
    return stamp.hexdigest()
