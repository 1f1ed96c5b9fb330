"""Tokenised examples on disk, memory-mapped."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qlora_dist.data.pictures.gallery import Gallery

IGNORE_LABEL = -100
IDS_FILE, MASK_FILE = "ids.uint32", "mask.bool"

# One record for each example. A mix repeats records, never tokens.
INDEX = np.dtype(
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
    ]
)


class Example(NamedTuple):
    input_ids: np.ndarray  # a picture's negative key stands for each of its placeholders
    labels: np.ndarray  # unshifted; IGNORE_LABEL where not supervised


class TokenStore:
    def __init__(self, folder: Path, part: str) -> None:
        index = np.load(folder / f"{part}.npy", mmap_mode="r")
        self._ids = np.memmap(folder / IDS_FILE, np.uint32, "r")
        self._mask = np.memmap(folder / MASK_FILE, bool, "r")
        self.gallery = Gallery(folder)
        self._starts = np.array(index["start"])
        self.lengths: np.ndarray = np.array(index["length"])
        # Position 0 is never counted: nothing predicts it.
        self.supervised: np.ndarray = np.array(index["supervised"])
        # For the exact context a conversation may be several examples in a row. True for all but its first.
        self.continues: np.ndarray = np.array(index["continues"])
        self.is_bad: np.ndarray = np.array(index["is_bad"])
        self.origins: np.ndarray = index[["source", "row"]]

    @property
    def has_pairs(self) -> bool:
        """Then each chosen example is followed by its rejected one."""
        return bool((self.continues & self.is_bad).any())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        span = slice(self._starts[index], self._starts[index] + self.lengths[index])
        ids = self.gallery.with_keys(self._ids[span])
        return Example(ids, np.where(self._mask[span], ids, IGNORE_LABEL))


def fingerprint(index: np.ndarray) -> str:
    return hashlib.sha256(index["digest"].astype("<u8").tobytes()).hexdigest()[:32]
