"""Checks the pictures of some rows, and turns their marks into the tokens that the model's processor gives."""

import functools
import os
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import numpy as np

from qlora_dist.data.pictures.boxes import THOUSANDTHS, Boxes, Frame
from qlora_dist.data.pictures.files import Reference, Shelf, decode, missing, read_file
from qlora_dist.data.pictures.gallery import Picture
from qlora_dist.data.pictures.keys import MARK, key_of, mark
from qlora_dist.data.pictures.rows import rejected_variant, take_pictures
from qlora_dist.data.render.vocabulary import MarkedText, Tokens, Vocabulary
from qlora_dist.data.rows.preferences import RejectedSide
from qlora_dist.data.rows.values import BadRow, column_key
from qlora_dist.errors import InputError

_SIZES_REMEMBERED = 1024
Measures = tuple[str, int, tuple[int, ...], int, tuple[int, int]]
"""An image's text, and the fields of its `Picture` after the path."""


class Processor(Protocol):
    """What the data layer needs of a model's processor."""

    own_template: str | None

    @property
    def placeholder_id(self) -> int: ...
    @property
    def frame_ids(self) -> list[int]: ...
    @property
    def written_token(self) -> str | None: ...
    @property
    def identity(self) -> list[object]: ...
    def require_libraries(self) -> None: ...
    def measure(self, width: int, height: int) -> Measures: ...
    def box_extent(self, grid: tuple[int, ...]) -> tuple[int, int] | None: ...


@dataclass(frozen=True, eq=False)
class PictureRules:
    """How a run reads pictures."""

    processor: Processor
    shelf: Shelf
    box_units: str | None = None
    is_lenient: bool = False
    """Whether an older run goes on, which left boxes alone, and gave both sides of a pair the same images."""

    @functools.lru_cache(_SIZES_REMEMBERED)  # noqa: B019
    def measure(self, width: int, height: int) -> Measures:
        return self.processor.measure(width, height)


@dataclass
class Album:
    """The pictures that have been seen in some rows."""

    rules: PictureRules
    pictures: dict[int, Picture] = field(default_factory=dict)
    looked_for: dict[str, None] = field(default_factory=dict)
    """The files, found or not: as a row names them, or on the shelf."""
    _texts: dict[int, str] = field(default_factory=dict)
    _frames: dict[str, Frame] = field(default_factory=dict)  # by mark

    def take(
        self, row: Mapping[str, object], texts: Iterable[str], ignored: Collection[str], folder: Path
    ) -> dict[str, object]:
        """The row with a mark for each picture. See `take_pictures`."""
        texts = list(texts)
        if self.rules.is_lenient:
            return take_pictures(row, texts, ignored, functools.partial(self.mark_of, folder=folder))
        row, rejected = rejected_variant(row, texts, ignored)
        marked = self._take(row, texts, ignored, folder)
        return marked | {
            name: RejectedSide(self._take(it, texts, ignored, folder)) for name, it in rejected.items()
        }

    def _take(
        self, row: Mapping[str, object], texts: list[str], ignored: Collection[str], folder: Path
    ) -> dict[str, object]:
        frames = []

        def mark_of(reference: Reference) -> str:
            frames.append(self._frames[found := self.mark_of(reference, folder)])
            return found

        marked = take_pictures(row, texts, ignored, mark_of)
        columns = [name for name in marked if column_key(name) in texts]
        return Boxes(frames, self.rules.box_units).settled(marked, columns)

    def mark_of(self, reference: Reference, folder: Path) -> str:
        self.rules.processor.require_libraries()
        path = self.rules.shelf.locate(reference, folder)
        is_shelved = path.parent == self.rules.shelf.folder
        self.looked_for[str(path if is_shelved else reference)] = None
        if isinstance(reference, str) and not os.path.isfile(path):  # noqa: PTH113
            raise missing(path, reference, folder)
        content = read_file(path)
        if (key := key_of(content)) not in self.pictures:
            name = "in the row" if is_shelved else str(path)
            size = decode(content, name).size
            try:
                self._texts[key], tokens, grid, pixel_values, margins = self.rules.measure(*size)
                if not tokens:
                    raise ValueError("it gets no tokens")
            except (ValueError, ZeroDivisionError) as error:
                raise BadRow(
                    f"The model's processor can't take the picture {name}, of {size[0]} x {size[1]}: {error}.",
                    "Crop or pad it.",
                ) from None
            self.pictures[key] = Picture(path, tokens, grid, pixel_values, margins)
            self._frames[mark(key)] = Frame(size, self.rules.processor.box_extent(grid) or THOUSANDTHS)
        return mark(key)

    def encode(self, vocabulary: Vocabulary, texts: list[MarkedText]) -> Tokens:
        """Like `Vocabulary.encode`. With any picture the ids are int64, and its key stands for each placeholder."""
        keys = [int(key) for it in texts for key in MARK.findall(it.text)] if self.pictures else []
        if not keys:
            return vocabulary.encode(texts)
        tokens = vocabulary.encode(list(map(self._expanded, texts)))
        ids = tokens.ids.astype(np.int64)
        has_picture = np.repeat([bool(MARK.search(it.text)) for it in texts], tokens.lengths)
        places = np.flatnonzero(has_picture & (ids == self.rules.processor.placeholder_id))
        wanted = np.repeat(keys, [self.pictures[key].tokens for key in keys])
        if len(places) != len(wanted):
            raise InputError(
                f"The tokenizer gives {len(places):,} picture tokens where the processor has {len(wanted):,}.",
                "Use the model's own tokenizer, and keep the picture's token out of the rows' text.",
            )
        ids[places] = wanted
        frames = [] if self.rules.is_lenient else self.rules.processor.frame_ids
        return tokens._replace(ids=ids, mask=tokens.mask & ~np.isin(ids, frames))

    def _expanded(self, marked: MarkedText) -> MarkedText:
        """With each picture's own text, none of which is supervised."""
        matches = list(MARK.finditer(marked.text))
        starts = [match.start() for match in matches]
        shifts = [0, *accumulate(len(self._texts[int(match[1])]) - len(match[0]) for match in matches)]

        def moved(position: int) -> int:
            return position + shifts[bisect_left(starts, position)]

        spans: list[tuple[int, int]] = []
        for start, end in marked.supervised:
            inside = [edge for match in matches if start <= match.start() < end for edge in match.span()]
            edges = list(map(moved, (start, *inside, end)))
            spans += zip(edges[::2], edges[1::2], strict=True)
        text = MARK.sub(lambda match: self._texts[int(match[1])], marked.text)
        return MarkedText(text, [it for it in spans if it[0] < it[1]], list(map(moved, marked.cuts)))
