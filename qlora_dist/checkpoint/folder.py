"""A run's output folder: its lock, who writes to it, and which of its files the run wrote."""

import contextlib
import errno
import itertools
import json
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from qlora_dist.checkpoint.format import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    RUN_RECORD_FILE,
    CorruptCheckpointError,
    checkpoint_name,
    find_changed_file,
    read_manifest,
)
from qlora_dist.distributed.ranks import Ranks, first_rank_on_each_disk
from qlora_dist.errors import InputError
from qlora_dist.runtime.files import file_digest, json_bytes, remove, write_atomically, write_durably

logger = logging.getLogger(__name__)

CHECKSUMS_FILE = ".written.json"
# No wider than this: a user's adapter_model.gguf or model.safetensors.bak is not to be moved or uploaded.
_ADAPTER_FILES = (ADAPTER_FILE, "adapter_model.bin", ADAPTER_CONFIG_FILE)
_FULL_MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
MODEL_FILES = (*_ADAPTER_FILES, *_FULL_MODEL_FILES)
_README_FILE = "README.md"
_LARGE_FILE_BYTES = 2**26
_COMMON_OUTPUT_FILES = (_README_FILE, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
ADAPTER_OUTPUT_FILES = (*_ADAPTER_FILES, *_COMMON_OUTPUT_FILES)
FULL_MODEL_OUTPUT_FILES = (*_FULL_MODEL_FILES, *_COMMON_OUTPUT_FILES, "config.json", "generation_config.json")

# Long enough for the ranks of a job that was just killed to be gone.
_LOCK_WAIT_SECONDS = 5
_MOVE_JOURNAL_FILE = ".moving"
_UNWRITABLE_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.ENOTDIR, errno.ENOENT)

START_AFRESH_HINT = "add --resume never, which moves the earlier run aside, or give another --output_dir"

RESULT_FILE = "result.json"
COMPLETIONS_FILE = "completions.jsonl"
TASK_SCORES_FILE = "task_scores.json"
LOCK_FILE = ".lock"
LAST_BATCH_FILE = ".last_batch.json"
MERGED_FOLDER = "merged"
BEST_FOLDER = "best"
DISCARDED_BEST_FOLDER = "old-best"
# What a run writes as it goes, besides the checkpoints.
RUN_FILES = (
    RUN_RECORD_FILE,
    "run_config.yaml",
    "metrics.jsonl",
    "report.html",
    "predictions.jsonl",
    TASK_SCORES_FILE,
    "reference.npz",
    LAST_BATCH_FILE,
    "logs/rank-*.log",
    "runs/**/events.out.tfevents.*",
)
LAUNCH_FILE = ".launch"
REMOTE_JOB_FILE = ".remote_job"
FETCHED_FOLDER = "fetched"
# All that is built under a hidden name. The 32 digits are the mark by which the ranks find their disks.
_STAGED_NAMES = (
    "checkpoint-[0-9]*",
    "final",
    "[0-9a-f]" * 32,
    MERGED_FOLDER,
    BEST_FOLDER,
    DISCARDED_BEST_FOLDER,
    RESULT_FILE,
    COMPLETIONS_FILE,
    CHECKSUMS_FILE,
    LAUNCH_FILE,
    REMOTE_JOB_FILE,
    FETCHED_FOLDER,
    _MOVE_JOURNAL_FILE,
    *(name for name in RUN_FILES if "/" not in name),
)


@dataclass(frozen=True)
class RunFolder:
    """A run's locked output folder, of which each disk gets a copy."""

    path: Path
    ranks: Ranks
    writers: list[int]
    """For each rank, the rank that writes to its disk. Each disk gets a copy of the run."""
    inputs: Mapping[Path, str] = field(default_factory=dict)
    """What the run reads, with the flag that names it."""

    @property
    def is_writer(self) -> bool:
        return self.writers[self.ranks.rank] == self.ranks.rank

    @property
    def is_shared(self) -> bool:
        return set(self.writers) == {0}

    @property
    def work_slice(self) -> slice:
        """This rank's slice of work that the ranks on one disk can split."""
        neighbours = [
            rank for rank, writer in enumerate(self.writers) if writer == self.writers[self.ranks.rank]
        ]
        return slice(neighbours.index(self.ranks.rank), None, len(neighbours))

    def find(self, patterns: Iterable[str]) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.path.glob(pattern)})

    def broadcast_files(
        self, holder: int, source: Path | None, names: list[str], target: Path | None
    ) -> None:
        """Copy files from the `source` folder of rank `holder` into each rank's `target`, if it gives one.

        All ranks call this. Only the holder's `source` and `names` count.
        """
        source = source if self.ranks.rank == holder else None
        for name in self.ranks.broadcast(names, holder):
            self.ranks.watchdog.tick()
            content = (source / name).read_bytes() if source else b""
            content = content if self.is_shared else self.ranks.broadcast(content, holder)
            if target:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                write_durably(target / name, content)

    def refuse_moving_inputs(self, paths: Iterable[Path]) -> None:
        """Refuse if moving `paths` would take an input away, or a folder or link on the way to one."""
        if not (doomed := {_canonical_path(path): path for path in paths}):
            return
        # The files of a data set share their folders, so each of those is looked up once.
        ways = {
            part: flag
            for given, flag in self.inputs.items()
            for path in (given, given.resolve())
            for part in (path, *path.parents)
        }
        for part, flag in ways.items():
            if hit := doomed.get(_canonical_path(part)):
                raise InputError(
                    f"--{flag} needs {hit}, which this run would move aside or replace.",
                    f"Give another --output_dir, or copy it out of {self.path} and give the copy as --{flag}.",
                )

    def unused_path(self, label: str) -> Path:
        """Return the first path `label-N` in the folder that is not taken."""
        names = (self.path / f"{label}-{number}" for number in itertools.count(1))
        return next(name for name in names if not os.path.lexists(name))

    def move_aside(self, paths: list[Path], label: str) -> None:
        """Move `paths` into a new subfolder `label-N`, on the writer. The next start finishes it after a kill."""
        if not self.is_writer or not paths:
            return
        self.refuse_moving_inputs(paths)
        target = self.unused_path(label)
        moved = [path.relative_to(self.path).as_posix() for path in paths]
        write_atomically(self.path / _MOVE_JOURNAL_FILE, json_bytes([target.name, moved]))
        self.finish_move()

    def finish_move(self) -> None:
        """Carry out the move that the journal file lists, if there is one."""
        if not (self.path / _MOVE_JOURNAL_FILE).exists():
            return
        target, names = json.loads((self.path / _MOVE_JOURNAL_FILE).read_bytes())
        (self.path / target).mkdir(exist_ok=True)
        for name in names:
            path = self.path / name
            if os.path.lexists(path) and ".." not in Path(name).parts:
                (self.path / target / name).parent.mkdir(parents=True, exist_ok=True)
                path.rename(self.path / target / name)
        (self.path / _MOVE_JOURNAL_FILE).unlink()
        shown = dict.fromkeys(
            name.partition("/")[0] for name in names if name not in (CHECKSUMS_FILE, LAST_BATCH_FILE)
        )
        logger.warning(f"Moved {', '.join(shown)} to {self.path / target}.")


def _canonical_path(path: Path) -> Path:
    """Return one spelling for a name in a folder, whatever links lead to that folder."""
    return path.parent.resolve() / path.name


@contextlib.contextmanager
def lock_run_folder(
    output_dir: str, ranks: Ranks, inputs: Mapping[Path, str] | None = None
) -> Iterator[RunFolder]:
    """Lock the folder on each disk, and clear up after a job that was killed there."""
    path = Path(output_dir).expanduser()
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            folder = RunFolder(path, ranks, first_rank_on_each_disk(path, ranks), inputs or {})
            if folder.is_writer:
                # The system releases this lock when its process ends, however it ends.
                stack.enter_context(FileLock(path / LOCK_FILE, timeout=_LOCK_WAIT_SECONDS))
        except Timeout:
            raise InputError(
                f"Another job is writing to {path}.",
                f"Give another --output_dir, or stop that job with `touch {path / 'STOP'}`."
                f" If it is dead, this file system has no real locks: remove {path / LOCK_FILE}.",
            ) from None
        except OSError as error:
            if error.errno not in _UNWRITABLE_ERRNOS:
                raise
            raise InputError(
                f"Can't write to {path}: {error.strerror}.", "Give another --output_dir."
            ) from None
        if folder.is_writer:
            for leftover in folder.find(f".{name}.partial" for name in _STAGED_NAMES):
                remove(leftover)
            folder.finish_move()
        ranks.barrier()
        yield folder


def staging_path(target: Path) -> Path:
    """Return the hidden path at which `target` is built."""
    return target.with_name(f".{target.name}.partial")


@contextlib.contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """Create the hidden folder in which `target` is built, and remove it if anything fails."""
    staging = staging_path(target)
    staging.mkdir(exist_ok=True)
    try:
        yield staging
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise


def write_checksums(folder: Path, target: Path, after_each_file: Callable[[], object] = lambda: None) -> None:
    """Write the SHA-256 of every file in `folder`, by its path there, into the checksum list in `target`."""
    digests = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digests[path.relative_to(folder).as_posix()] = file_digest(path)
        after_each_file()
    write_atomically(target / CHECKSUMS_FILE, json_bytes(digests))


def read_checksums(folder: Path) -> dict[str, str] | None:
    """Read a folder's checksum list. None if it has no readable one."""
    try:
        digests = dict(json.loads((folder / CHECKSUMS_FILE).read_bytes()))
        leads_outside = any(Path(name).is_absolute() or ".." in Path(name).parts for name in digests)
    except (OSError, ValueError, TypeError):
        return None
    return None if leads_outside else digests


def model_files(folder: Path) -> list[Path]:
    """List the files of the model in `folder`: by its checksum list or, without one, by their names."""
    if (digests := read_checksums(folder)) is not None:
        return [folder / name for name in digests if (folder / name).is_file()]
    for patterns in (ADAPTER_OUTPUT_FILES, FULL_MODEL_OUTPUT_FILES):
        paths = {path for pattern in patterns for path in folder.glob(pattern)}
        if any(path.match(pattern) for path in paths for pattern in MODEL_FILES):
            return sorted(paths)
    return []


def find_checksum_mismatch(folder: Path) -> str | None:
    """Describe the first file that differs from the checksum list. The model card is the user's to edit."""
    digests = read_checksums(folder)
    if digests is None:
        return "it has no list of its files"
    return find_changed_file(folder, {name: it for name, it in digests.items() if name != _README_FILE})


def find_damage_to_model(folder: Path, steps: int) -> str | None:
    """Describe any damage to the model that a run wrote after `steps` updates, with or without a checksum list."""
    if read_checksums(folder) is not None:
        return find_checksum_mismatch(folder)
    weights = [path for path in model_files(folder) if path.suffix == ".safetensors"]
    for path in weights:
        try:
            with safe_open(path, "pt"):
                pass
        except (OSError, SafetensorError):
            return f"{path.name} can't be read"
    if not weights:
        return "its weights are missing"
    if expected := _adapter_digest_in_manifest(folder / checkpoint_name(steps)):
        return find_changed_file(folder, {ADAPTER_FILE: expected})
    return None


def expected_adapter_digest(folder: Path) -> str | None:
    """Return the SHA-256 that the adapter of a run's folder or of a checkpoint had when it was written."""
    return (read_checksums(folder) or {}).get(ADAPTER_FILE) or _adapter_digest_in_manifest(folder)


def adapter_digest(folder: Path) -> str | None:
    """The SHA-256 of the adapter in `folder`, if it holds one."""
    path = folder.expanduser() / ADAPTER_FILE
    return file_digest(path) if path.is_file() else None


def _adapter_digest_in_manifest(checkpoint: Path) -> str | None:
    try:
        return read_manifest(checkpoint).files.get(ADAPTER_FILE)
    except CorruptCheckpointError:
        return None


def find_user_files(folder: Path, own: Collection[str]) -> list[Path]:
    """List the files and whole subfolders of `folder` that hold none of the files `own`."""
    ours = {folder / name for name in own}
    ways = {parent for path in ours for parent in path.parents}
    found, unseen = [], [folder]
    while unseen:
        for path in sorted(unseen.pop().iterdir()):
            if path in ways and path.is_dir() and not path.is_symlink():
                unseen.append(path)
            elif path not in ours:
                found.append(path)
    return found


def unmodified_files(folder: Path, digests: Mapping[str, str], list_file: str) -> list[str]:
    """Return the listed files that are still as written. A large one is read only if touched since `list_file`."""
    listed_at = (folder / list_file).stat().st_mtime_ns if digests else 0
    return [
        name
        for name, digest in digests.items()
        if (path := folder / name).is_file()
        and not any(it.is_symlink() for it in (path, path.parent) if it != folder)
        and (_is_large_and_unmodified(path.stat(), listed_at) or file_digest(path) == digest)
    ]


def _is_large_and_unmodified(status: os.stat_result, since: int) -> bool:
    return status.st_size > _LARGE_FILE_BYTES and status.st_ctime_ns < since


def remove_files(folder: Path, names: Collection[str]) -> None:
    """Remove these files, and the subfolders that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()
