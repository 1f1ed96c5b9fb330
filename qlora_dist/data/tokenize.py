"""Reads the sources in worker processes, selects and splits their rows, and writes one cache entry.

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
from qlora_dist.data.source_plan import SourcePlan
from qlora_dist.data.stratify import pick_stratified
from qlora_dist.data.summary import (
    check_dropped_rows,
    empty_dataset_error,
    summarise_preferences,
    summarise_split,
)
from qlora_dist.errors import ExplainedError, InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each one imports transformers for its templates, which costs seconds and some hundred MiB.
_MAX_TOKENIZER_WORKERS = 6
_BYTES_WORTH_A_WORKER = 8 << 20
_WORKER_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
_worker_function: Callable[[object], object]  # in a worker: sent once, since it holds a whole tokenizer

_MOST_ANSWERS_TO_A_PROMPT = 20

CACHE_RECORD_FILE = "record.json"
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 1 << 19
_CHUNK_ROWS_WITH_IMAGES = 64
_IMAGE_COST = 50
_BAD_ROWS_LISTED = 1000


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
        if kind.unit == "answer" and first.converter.needs_answer:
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
        if kind.unit == "pair":
            digests = digests[::2] ^ digests[1::2]  # An answer may well be in several pairs.
        record["train"]["duplicates"] = len(digests) - len(np.unique(digests))
        if kind.compares_answers:
            record["train"]["preferences"] = summarise_preferences(
                train, folder, are_pairs=kind.unit == "pair"
            )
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
                read = labels.checked_rows(number) if labels else result.plan.source.rows(result.plan.options)
                for path, rows in _chunk_rows(read, chunk_rows):
                    origins.append((result, path))
                    yield (
                        number,
                        RowChunk(
                            result.plan.files[path], rows, image_base_folder(path, result.plan.settings)
                        ),
                    )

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


def without_duplicates(indexes: list[np.ndarray]) -> list[np.ndarray]:
    """Keeps the first of the rows that give the same examples, across the sources. A pair is one row."""
    seen: set[bytes] = set()
    kept = []
    for index in indexes:
        rows, starts = np.unique(index["row"], return_index=True)
        firsts = []
        for row, digests in zip(rows, np.split(index["digest"], starts[1:]), strict=True):
            if (content := digests.tobytes()) not in seen:
                seen.add(content)
                firsts.append(row)
        kept.append(index[np.isin(index["row"], firsts)])
    return kept


def prompt_group_keys(indexes: list[np.ndarray]) -> list[np.ndarray]:
    """Returns for each example a key that it shares with all those whose rows have the same prompt.

    That is a row's first prompt, unless so many conversations open with it that it is only a greeting.
    """
    every = np.concatenate(indexes)
    firsts = every["first_prompt"][
        np.unique(every["source"].astype(np.int64) << 40 | every["row"], return_index=True)[1]
    ]
    openings, counts = np.unique(firsts, return_counts=True)
    greetings = openings[counts > min(len(firsts) / 2, max(len(firsts) / 10, _MOST_ANSWERS_TO_A_PROMPT))]
    return [
        np.where(np.isin(it["first_prompt"], greetings), it["last_prompt"], it["first_prompt"])
        for it in indexes
    ]


def count_train_eval_overlap(training: list[np.ndarray], held_out: list[np.ndarray]) -> int:
    """Counts the held-out examples whose prompts are trained on."""
    keys = prompt_group_keys([*training, *held_out])
    trained, held = np.concatenate(training), np.concatenate(held_out)
    is_asked = np.isin(np.concatenate(keys[len(training) :]), np.concatenate(keys[: len(training)]))
    return int((is_asked | np.isin(held["digest"], trained["digest"])).sum())


def split_train_eval(
    indexes: list[np.ndarray], fraction: float, *, by_prompt: bool
) -> tuple[list[np.ndarray], np.ndarray]:
    """Holds out about `fraction` of each source's rows. Returns the rest of each, and the held-out examples."""
    sizes = [len(np.unique(index["row"])) for index in indexes]
    shares = [round(fraction * size) for size in sizes]
    if not any(shares):
        shares[sizes.index(max(sizes))] = 1
    if sum(shares) >= sum(sizes):
        raise InputError(
            f"--eval_fraction {fraction} leaves none of the {sum(sizes):,} usable rows to train on.",
            "Lower it, or add rows. A text file is one row unless --sample_by says otherwise.",
        )
    if by_prompt:
        picks = _pick_eval_prompts(indexes, shares)
    else:
        picks = [_sample_rows(index, share, stream=0) for index, share in zip(indexes, shares, strict=True)]
    if all(pick.all() for pick in picks):
        raise InputError(
            f"--eval_fraction {fraction} leaves no row to train on, since rows with one prompt stay together.",
            "Lower it, add rows with other prompts, or name the held-out rows with --eval_dataset.",
        )
    pairs = list(zip(indexes, picks, strict=True))
    return [index[~pick] for index, pick in pairs], np.concatenate([index[pick] for index, pick in pairs])


def split_by_label(
    indexes: list[np.ndarray], fraction: float, labels: DatasetLabels
) -> tuple[list[np.ndarray], np.ndarray]:
    """Does as `split_train_eval`, with about `fraction` of each label's rows held out."""
    every, prompts = np.concatenate(indexes), np.concatenate(prompt_group_keys(indexes))
    draws = np.concatenate([_stable_random_keys(it["row"], 0) for it in indexes])
    is_held = pick_stratified(every, labels.strata(every), prompts, draws, fraction)
    if not is_held.any():
        raise InputError(
            f"--eval_fraction {fraction} holds out no row, since each label keeps one to train on, and rows with"
            " one prompt stay together.",
            "Raise it, add rows, or name the held-out rows with --eval_dataset.",
        )
    return [every[~is_held & (every["source"] == it)] for it in range(len(indexes))], every[is_held]


def _pick_eval_prompts(indexes: list[np.ndarray], shares: list[int]) -> list[np.ndarray]:
    """Picks whole prompts in a fixed random order, as long as that brings a source closer to its share."""
    keys = prompt_group_keys(indexes)
    held: list[int] = []
    decided = np.zeros(0, np.uint64)  # by an earlier source
    smallest = (np.inf, 0)
    for index, own, share in zip(indexes, keys, shares, strict=True):
        rows, starts = np.unique(index["row"], return_index=True)
        prompts, firsts, sizes = np.unique(own[starts], return_index=True, return_counts=True)
        lacking = share - int(sizes[np.isin(prompts, np.array(held, np.uint64))].sum())
        order = np.argsort(_stable_random_keys(rows, 0)[firsts], kind="stable")
        order = order[~np.isin(prompts[order], decided)]
        for prompt, size in zip(prompts[order].tolist(), sizes[order].tolist(), strict=True):
            if lacking <= 0:
                break
            smallest = min(smallest, (size, prompt))
            if size < 2 * lacking:
                held.append(prompt)
                lacking -= size
        decided = np.concatenate([decided, prompts])
    return [np.isin(own, np.array(held or [smallest[1]], np.uint64)) for own in keys]


def repeat_by_source_weight(index: np.ndarray, weight: float) -> np.ndarray:
    """Repeats a source's rows by its weight: 2.5 gives every row twice, and a fixed half a third time."""
    if weight == 1 or not len(index):
        return index
    copies, share = divmod(weight, 1)
    extra = round(share * len(np.unique(index["row"])))
    return np.concatenate(
        [*[index] * int(copies), index[_sample_rows(index, extra if copies else max(extra, 1), 1)]]
    )


def _sample_rows(index: np.ndarray, count: int, stream: int) -> np.ndarray:
    rows = np.unique(index["row"])
    return np.isin(index["row"], rows[np.argsort(_stable_random_keys(rows, stream), kind="stable")[:count]])


def _stable_random_keys(rows: np.ndarray, stream: int) -> np.ndarray:
    # RandomState's numbers are frozen across numpy's versions. Drawing one for each position, dropped rows
    # included, keeps the choice steady when rows are appended or the length limit changes.
    return np.random.RandomState(stream).random_sample(rows.max(initial=0) + 1)[rows]
