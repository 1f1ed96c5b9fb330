"""Reads the sources and writes one cache entry: tokens, an index for each part, and the counts."""

import json
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from qlora_dist.data.cache.selection import apply_weight, count_overlap, hold_out, without_duplicates
from qlora_dist.data.cache.store import IDS_FILE, INDEX, MASK_FILE, fingerprint
from qlora_dist.data.cache.workers import map_in_workers, worker_count
from qlora_dist.data.file_plan import picture_folder
from qlora_dist.data.pictures.gallery import GalleryWriter, stamp_files
from qlora_dist.data.preference_summary import summarise_preferences
from qlora_dist.data.read.files import place
from qlora_dist.data.read.sources import Source
from qlora_dist.data.render.convert import Chunk, Converted, Converter
from qlora_dist.data.render.serving import Specimen, best_specimens
from qlora_dist.data.rows.values import Row
from qlora_dist.data.source_plan import SourcePlan
from qlora_dist.data.summary import explain_nothing_left, refuse_great_losses, summarise_part
from qlora_dist.errors import InputError

RECORD_FILE = "record.json"
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 1 << 19
_CHUNK_ROWS_WITH_PICTURES = 64
_PICTURE_COST = 50
_BAD_ROWS_LISTED = 1000


@dataclass
class _Tokenised:
    plan: SourcePlan
    pieces: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, INDEX)])
    counts: Counter[str] = field(default_factory=Counter)
    bad_rows: list[dict[str, Any]] = field(default_factory=list)
    specimens: list[Specimen] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Build:
    """What one cache entry is made from."""

    training: list[SourcePlan]
    held_out: list[SourcePlan]
    eval_fraction: float | None
    deduplicate: bool
    show_progress: bool
    shows_pictures: bool = False
    """Whether the first rows have any. Each takes far longer than its few bytes in a row suggest."""

    @property
    def image_folders(self) -> list[Path]:
        """Where the relative paths of each data file's images start."""
        plans = (*self.training, *self.held_out)
        return [picture_folder(path, plan.settings) for plan in plans for path in plan.source.files]

    def stamp_pictures(self, entry: Path) -> str | None:
        rules = self.training[0].converter.picture_rules
        return stamp_files(entry, self.image_folders, rules.shelf) if rules else None

    def write(self, folder: Path) -> None:
        """Writes the entry's files into `folder`."""
        results = self._tokenise(folder)
        indexes = [np.concatenate(result.pieces) for result in results]
        for number, (result, index) in enumerate(zip(results, indexes, strict=True)):
            result.pieces.clear()
            index["source"] = number
            if not len(index):
                raise explain_nothing_left(result.plan.source.name, result.counts, result.bad_rows)
            refuse_great_losses(result.plan, result.counts)
        training, held_out = indexes[: len(self.training)], indexes[len(self.training) :]
        if self.deduplicate:  # Before rows are held out, so that none has its twin in training.
            training, held_out = without_duplicates(training), without_duplicates(held_out)
            for result, before, after in zip(results, indexes, training + held_out, strict=True):
                result.counts["duplicate"] = len(np.unique(before["row"])) - len(np.unique(after["row"]))
            indexes = training + held_out
        if self.eval_fraction:
            training, picked = hold_out(
                training, self.eval_fraction, by_prompt=self.training[0].settings.rules >= 3
            )
            held_out = [picked]
        weighted = [
            apply_weight(index, it.source.spec.weight)
            for index, it in zip(training, self.training, strict=True)
        ]

        train = np.concatenate(weighted)
        np.save(folder / "train.npy", train)
        record: dict[str, Any] = {
            "fingerprint": fingerprint(train),
            "eval_fingerprint": None,
            "train": summarise_part(train),
            "eval": None,
            "picture_stamp": self.stamp_pictures(folder),
            "specimens": [it for result in results[: len(self.training)] for it in result.specimens],
            "sources": [
                {"examples": len(index), "counts": +result.counts, "bad_rows": result.bad_rows}
                for result, index in zip(results, [*weighted, *indexes[len(weighted) :]], strict=True)
            ],
        }
        if held_out:
            held = np.concatenate(held_out)
            np.save(folder / "eval.npy", held)
            overlap = count_overlap(training, held_out)
            record.update(
                eval_fingerprint=fingerprint(held), eval={**summarise_part(held), "in_train": overlap}
            )
        # A weight's repeats are on purpose, so duplicates are counted before them.
        digests = np.concatenate([index["digest"] for index in training])
        if self.training[0].converter.objective == "dpo":
            digests = digests[::2] ^ digests[1::2]  # An answer may well be in several pairs.
        record["train"]["duplicates"] = len(digests) - len(np.unique(digests))
        if (objective := self.training[0].converter.objective) != "sft":
            record["train"]["preferences"] = summarise_preferences(
                train, folder, are_pairs=objective == "dpo"
            )
        (folder / RECORD_FILE).write_text(json.dumps(record))

    def _tokenise(self, folder: Path) -> list[_Tokenised]:
        results = [_Tokenised(plan) for plan in (*self.training, *self.held_out)]
        origins: deque[tuple[_Tokenised, Path]] = deque()
        chunk_rows = _CHUNK_ROWS_WITH_PICTURES if self.shows_pictures else _CHUNK_ROWS
        gallery = GalleryWriter(folder)
        files = [(id(result), path) for result in results for path in result.plan.source.files]
        file_numbers = {file: number for number, file in enumerate(files)}

        def chunks() -> Iterator[tuple[int, Chunk]]:
            for number, result in enumerate(results):
                for path, rows in _grouped(result.plan.source.rows(result.plan.options), chunk_rows):
                    origins.append((result, path))
                    yield (
                        number,
                        Chunk(result.plan.files[path], rows, picture_folder(path, result.plan.settings)),
                    )

        size = sum(_bytes_to_read(result.plan.source) for result in results)
        workers = worker_count(size * (_PICTURE_COST if self.shows_pictures else 1))
        convert = partial(_convert, [result.plan.converter for result in results])
        stored = 0
        with (
            (folder / IDS_FILE).open("wb") as ids,
            (folder / MASK_FILE).open("wb") as mask,
            tqdm(
                desc="Tokenising", unit=" rows", disable=not self.show_progress, leave=False, delay=1
            ) as bar,
            closing(map_in_workers(convert, chunks(), workers)) as converted_chunks,
        ):
            for converted in converted_chunks:
                result, path = origins.popleft()
                for number, bad in converted.bad_rows:
                    if result.plan.settings.bad_rows != "drop":
                        fix = f"{bad.fix} To leave such rows out, use --bad_rows drop."
                        raise InputError(f"{place(path, number)}: {bad.cause}", fix)
                    if len(result.bad_rows) < _BAD_ROWS_LISTED:
                        file = result.plan.source.files.index(path)
                        result.bad_rows.append(
                            {"file": file, "number": number, "cause": bad.cause, "fix": bad.fix}
                        )
                converted.index["start"] += stored
                converted.index["row"] += result.counts["rows"]
                result.pieces.append(converted.index)
                result.counts.update(converted.counts)
                result.specimens = best_specimens(result.specimens + converted.specimens)
                ids.write(gallery.stored(converted.ids, converted.pictures).tobytes())
                gallery.note_looked_for(file_numbers[id(result), path], converted.looked_for)
                mask.write(converted.mask.tobytes())
                stored += len(converted.ids)
                bar.update(converted.counts["rows"])
        return results


def _convert(converters: list[Converter], work: tuple[int, Chunk]) -> Converted:
    source_number, chunk = work
    return converters[source_number](chunk)


def _grouped(rows: Iterator[tuple[Path, Row]], most: int) -> Iterator[tuple[Path, list[Row]]]:
    group: list[Row] = []
    current, size = Path(), 0
    for path, row in rows:
        if group and (path is not current or len(group) == most or size > _CHUNK_CHARACTERS):
            yield current, group
            group, size = [], 0
        group.append(row)
        current, size = path, size + row.size
    if group:
        yield current, group


def _bytes_to_read(source: Source) -> int:
    """A rough figure, to choose the number of workers."""
    size = sum(path.stat().st_size for path in source.files)
    stop = source.bounds[1]
    most_rows = source.spec.limit or (int(stop) if stop and stop.isdigit() else None)
    return min(size, 1000 * most_rows) if most_rows else size
