"""Tokenises the sources in worker processes, refuses one that loses too many rows, and writes one cache entry.

loky starts fresh interpreters. A fork would inherit the collectives' threads and the cache's lock, and
multiprocessing's spawn would run the user's main script again.
"""

import json
import os
import pickle
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import loky
import numpy as np
from tqdm import tqdm

from qlora_dist.data.cache import (
    EXAMPLE_INDEX_DTYPE,
    IDS_FILE,
    MASK_FILE,
    ImageStoreWriter,
    append_prompt_records,
    dataset_fingerprint,
    fingerprint_image_files,
)
from qlora_dist.data.file_plan import image_base_folder
from qlora_dist.data.labels import DatasetLabels
from qlora_dist.data.parse.unread import column_counts
from qlora_dist.data.parse.values import Row
from qlora_dist.data.read.files import row_location
from qlora_dist.data.read.sources import DataSource
from qlora_dist.data.render.examples import (
    RowChunk,
    RowTokenizer,
    TokenizedChunk,
    TokenizerTestCase,
    merge_tokenizer_cases,
)
from qlora_dist.data.render.prompts import REWARD_COLUMNS_KEY
from qlora_dist.data.source_plan import SourcePlan
from qlora_dist.data.split import (
    count_train_eval_overlap,
    repeat_by_source_weight,
    split_by_label,
    split_train_eval,
    without_duplicates,
)
from qlora_dist.data.summary import summarise_preferences, summarise_split
from qlora_dist.errors import ExplainedError, InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each one imports transformers for its templates, which costs seconds and some hundred MiB.
_MAX_TOKENIZER_WORKERS = 6
_BYTES_WORTH_A_WORKER = 8 << 20
_WORKER_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
_worker_function: Callable[[object], object]  # in a worker: sent once, since it holds a whole tokenizer


CACHE_RECORD_FILE = "record.json"
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 1 << 19
_CHUNK_ROWS_WITH_IMAGES = 64
_IMAGE_COST = 50
_BAD_ROWS_LISTED = 1000
_MOST_ROWS_LOSING_AN_ANSWER = 0.2
# What is an accident in a few rows, and in most of them shows that the data is misread: the cause, and the fix.
_SIGNS_OF_MISREADING = {
    "no_marker": (
        "lack --response_template",
        "Copy the marker from the text exactly. To leave those rows out, use --bad_rows drop.",
    ),
    "nothing_to_learn": (
        "have no answer to learn",
        "Check that the right columns are read. To leave those rows out, use --bad_rows drop.",
    ),
    "repeats_prompt": (
        "have answers that both start with the prompt, which would stand twice",
        "Give --ignore_columns prompt, or take the prompt out of the answers.",
    ),
    "lost_characters": (
        "have characters that the tokenizer drops or does not know",
        "Choose a model for that script, or add the characters with --train_tokens.",
    ),
}
_FEWEST_ROWS_FOR_A_SIGN = 8


@dataclass
class _TokenizedSource:
    plan: SourcePlan
    pieces: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, EXAMPLE_INDEX_DTYPE)])
    counts: Counter[str] = field(default_factory=Counter)
    bad_rows: list[dict[str, Any]] = field(default_factory=list)
    specimens: list[TokenizerTestCase] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TokenCacheBuilder:
    """Tokenises the sources of a run, and writes them as one cache entry."""

    training: list[SourcePlan]
    held_out: list[SourcePlan]
    eval_fraction: float | None
    deduplicate: bool
    show_progress: bool
    shows_images: bool = False
    """Whether the first rows have images. Each takes far longer than its few bytes in a row suggest."""
    stratifies: bool = False
    """Whether `eval_fraction` is taken of each label."""
    applies_weights: bool = True

    @property
    def image_folders(self) -> list[Path]:
        """Where the relative paths of each data file's images start."""
        plans = (*self.training, *self.held_out)
        return [image_base_folder(path, plan.settings) for plan in plans for path in plan.source.files]

    def fingerprint_images(self, entry: Path) -> str | None:
        rules = self.training[0].converter.image_rules
        return fingerprint_image_files(entry, self.image_folders, rules.resolver) if rules else None

    def write(self, folder: Path) -> None:
        """Writes the entry's files into `folder`."""
        first, labels = self.training[0], None
        kind = first.converter.kind
        if kind.imitates and first.converter.needs_answer:
            labels = DatasetLabels.read(
                self.training,
                self.held_out,
                first.settings.asked_choices,
                are_known=self.stratifies and bool(self.eval_fraction),
            )
        results = self._tokenize_sources(folder, labels)
        indexes = [np.concatenate(result.pieces) for result in results]
        for number, (result, index) in enumerate(zip(results, indexes, strict=True)):
            result.pieces.clear()
            index["source"] = number
            if not len(index):
                raise empty_dataset_error(result.plan.source.name, result.counts, result.bad_rows)
            check_dropped_rows(result.plan, result.counts)
        training, held_out = indexes[: len(self.training)], indexes[len(self.training) :]
        if self.deduplicate:  # Before rows are held out, so that none has a duplicate in training.
            training, held_out = without_duplicates(training), without_duplicates(held_out)
            for result, before, after in zip(results, indexes, training + held_out, strict=True):
                result.counts["duplicate"] = len(np.unique(before["row"])) - len(np.unique(after["row"]))
            indexes = training + held_out
        if self.eval_fraction and labels and self.stratifies:
            training, picked = split_by_label(training, self.eval_fraction, labels)
            held_out = [picked]
        elif self.eval_fraction:
            training, picked = split_train_eval(
                training, self.eval_fraction, by_prompt=not first.settings.has_legacy_rules
            )
            held_out = [picked]
        weighted = [
            repeat_by_source_weight(index, it.source.spec.weight if self.applies_weights else 1)
            for index, it in zip(training, self.training, strict=True)
        ]

        train = np.concatenate(weighted)
        np.save(folder / "train.npy", train)
        record: dict[str, Any] = {
            "fingerprint": dataset_fingerprint(train),
            "eval_fingerprint": None,
            "train": summarise_split(train),
            "eval": None,
            "labels": labels and labels.summarise(training, held_out),
            "image_stamp": self.fingerprint_images(folder),
            "specimens": [it for result in results[: len(self.training)] for it in result.specimens],
            "sources": [
                {"examples": len(index), "counts": +result.counts, "bad_rows": result.bad_rows}
                for result, index in zip(results, [*weighted, *indexes[len(weighted) :]], strict=True)
            ],
        }
        if held_out:
            held = np.concatenate(held_out)
            np.save(folder / "eval.npy", held)
            overlap = count_train_eval_overlap(training, held_out)
            record.update(
                eval_fingerprint=dataset_fingerprint(held),
                eval={**summarise_split(held), "in_train": overlap},
            )
        # A weight's repeats are on purpose, so duplicates are counted before them.
        digests = np.concatenate([index["digest"] for index in training])
        if kind.has_pairs:
            digests = digests[::2] ^ digests[1::2]  # An answer may well be in several pairs.
        record["train"]["duplicates"] = len(digests) - len(np.unique(digests))
        if kind.compares_answers:
            record["train"]["preferences"] = summarise_preferences(train, folder, are_pairs=kind.has_pairs)
        (folder / CACHE_RECORD_FILE).write_text(json.dumps(record))

    def _tokenize_sources(self, folder: Path, labels: DatasetLabels | None) -> list[_TokenizedSource]:
        results = [_TokenizedSource(plan) for plan in (*self.training, *self.held_out)]
        origins: deque[tuple[_TokenizedSource, Path]] = deque()
        chunk_rows = _CHUNK_ROWS_WITH_IMAGES if self.shows_images else _CHUNK_ROWS
        image_store = ImageStoreWriter(folder)
        files = [(id(result), path) for result in results for path in result.plan.source.files]
        file_numbers = {file: number for number, file in enumerate(files)}

        def chunks() -> Iterator[tuple[int, RowChunk]]:
            for number, result in enumerate(results):
                read = labels.checked_rows(number) if labels else result.plan.rows()
                for path, rows in _chunk_rows(read, chunk_rows):
                    origins.append((result, path))
                    yield number, result.plan.chunk(path, rows)

        size = sum(_bytes_to_read(result.plan.source) for result in results)
        workers = worker_count(size * (_IMAGE_COST if self.shows_images else 1))
        convert = partial(_tokenize_chunk, [result.plan.converter for result in results])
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
                        are_all_bad = len(converted.bad_rows) > 1 and not len(converted.index)
                        fix = bad.fix + " To leave such rows out, use --bad_rows drop." * (not are_all_bad)
                        raise InputError(f"{row_location(path, number)}: {bad.cause}", fix)
                    if len(result.bad_rows) < _BAD_ROWS_LISTED:
                        file = result.plan.source.files.index(path)
                        result.bad_rows.append(
                            {"file": file, "number": number, "cause": bad.cause, "fix": bad.fix}
                        )
                converted.index["start"] += stored
                converted.index["row"] += result.counts["rows"]
                result.pieces.append(converted.index)
                if converted.records:
                    file = result.plan.source.files.index(path)
                    records = [it._replace(file=file) for it in converted.records]
                    append_prompt_records(folder, converted.index["start"], records)
                result.counts.update(converted.counts)
                result.specimens = merge_tokenizer_cases(result.specimens + converted.specimens)
                ids.write(image_store.append_images(converted.ids, converted.images).tobytes())
                image_store.record_image_references(file_numbers[id(result), path], converted.looked_for)
                mask.write(converted.mask.tobytes())
                stored += len(converted.ids)
                bar.update(converted.counts["rows"])
        return results


def _tokenize_chunk(converters: list[RowTokenizer], work: tuple[int, RowChunk]) -> TokenizedChunk:
    source_number, chunk = work
    return converters[source_number](chunk)


def _chunk_rows(rows: Iterator[tuple[Path, Row]], most: int) -> Iterator[tuple[Path, list[Row]]]:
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


def _bytes_to_read(source: DataSource) -> int:
    """Estimates a source's size, to choose the number of workers."""
    size = sum(path.stat().st_size for path in source.files)
    stop = source.bounds[1]
    most_rows = source.spec.limit or (int(stop) if stop and stop.isdigit() else None)
    return min(size, 1000 * most_rows) if most_rows else size


def worker_count(data_bytes: int) -> int:
    """Returns how many workers pay off for this much data; 0 means that this process does the work."""
    count = min(_MAX_TOKENIZER_WORKERS, data_bytes // _BYTES_WORTH_A_WORKER, loky.cpu_count())
    return count if count > 1 else 0


def map_in_workers(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Yields `function(item)` for each item, reading only a few items ahead."""
    if not workers:
        yield from map(function, items)
        return
    arguments = (pickle.dumps(function), os.getpid())
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_init_tokenizer_worker, initargs=arguments, env=_WORKER_ENVIRONMENT
    )
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            # Plain pickle is faster than loky's cloudpickle.
            pending.append(pool.submit(_run_worker_item, pickle.dumps(item)))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except loky.BrokenProcessPool as error:
        raise ExplainedError(
            f"A tokenising worker ended. {error}", "If it ran out of memory, give the job more."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _init_tokenizer_worker(pickled_function: bytes, parent: int) -> None:
    global _worker_function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    _worker_function = pickle.loads(pickled_function)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _run_worker_item(pickled_item: bytes) -> object:
    return _worker_function(pickle.loads(pickled_item))


def check_dropped_rows(plan: SourcePlan, counts: Counter[str]) -> None:
    """Refuses a source of which the defaults would lose so much that the rest is other data."""
    settings, rows = plan.settings, counts["rows"]
    if settings.has_legacy_rules:
        return
    if settings.overlong is None and counts["lost_answers"] > _MOST_ROWS_LOSING_AN_ANSWER * rows:
        limit = "--max_length" if settings.max_length else "the model's context"
        if not plan.converter.needs_answer:
            raise InputError(
                f"{plan.source.name}: {counts['lost_answers']:,} of {rows:,} prompts fill {limit}, which is"
                f" {plan.converter.length_limit:,} tokens, and leave no room for a completion.",
                "Raise --max_length, as far as the model's context allows; or give --overlong drop.",
            )
        raise InputError(
            f"{plan.source.name}: in {counts['lost_answers']:,} of {rows:,} rows an answer ends beyond {limit},"
            f" which is {plan.converter.length_limit:,} tokens.",
            f"{'Raise --max_length' if settings.max_length else 'Choose a model with a longer context'}."
            " Or give --overlong whole_answers to leave those answers out, or --overlong truncate to learn"
            " their beginnings, with no end.",
        )
    for key, (cause, fix) in _SIGNS_OF_MISREADING.items():
        is_allowed = settings.bad_rows == "drop" and key in ("no_marker", "nothing_to_learn")
        if counts[key] >= max(rows // 2 + 1, _FEWEST_ROWS_FOR_A_SIGN) and not is_allowed:
            raise InputError(f"{plan.source.name}: {counts[key]:,} of {rows:,} rows {cause}.", fix)


def empty_dataset_error(name: str, counts: Counter[str], bad_rows: list[dict[str, str]]) -> InputError:
    """Builds the refusal of a source that gave no example, by the likeliest cause."""
    start = f"No example of {name} is left to learn from"
    if not counts["rows"]:
        return InputError(f"{start}: its slice holds no rows.", "Widen the slice.")
    if counts["overlong"] and any(column_counts(counts, REWARD_COLUMNS_KEY)):
        return InputError(
            f"{start}: {counts['overlong']:,} prompts fill the length limit, and leave no room for a completion.",
            "Raise --max_length, which counts a prompt and its completion together, or leave it out.",
        )
    if counts["overlong"]:
        lost = (
            "are longer than"
            if counts["drop"]
            else "have their answers, or where those differ, beyond"
            if counts["difference_cut_away"]
            else "have their answers beyond"
        )
        return InputError(
            f"{start}: {counts['overlong']:,} rows {lost} the length limit.",
            "Raise --max_length, as far as the model's context allows. With --overlong truncate, an answer's"
            " beginning is learned with no end.",
        )
    if counts["tied"] == counts["rows"]:
        return InputError(f"{start}: no row rates one completion above another.", "Check the ratings.")
    if counts["no_marker"]:
        return InputError(
            f"{start}: --response_template occurs in none of its rows.",
            "Copy the marker from the text exactly, with its spaces and line breaks.",
        )
    if bad_rows:
        return InputError(
            f"{start}: {counts['bad_rows']:,} rows are bad. {bad_rows[0]['cause']}", bad_rows[0]["fix"]
        )
    if against := [name for _, name, _ in column_counts(counts, "against")]:
        return InputError(
            f"{start}: the columns {against} mark {counts['marked_bad']:,} rows as bad, or as not to be learned.",
            "Add good answers. If those columns mean something else, name them in --ignore_columns.",
        )
    cause = f"{start}: no row has an answer or text to supervise"
    if unread := [name for _, name, _ in column_counts(counts, "unread")][:30]:
        return InputError(
            f"{cause}, and {unread} are not read.",
            "Name an answer's column with --completion_column, and its prompt's or its messages' with "
            "--prompt_column. In a message, put the answer under 'content'.",
        )
    return InputError(f"{cause}.", "Check that the right columns are read.")
