"""A run's output folder: who writes to it, the lock against a second job, and moving an earlier run aside."""

import contextlib
import errno
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from qlora_dist.checkpoint.written import LIST_FILE
from qlora_dist.errors import InputError
from qlora_dist.runtime.disks import first_rank_on_each_disk
from qlora_dist.runtime.files import json_bytes, remove, write_atomically
from qlora_dist.runtime.ranks import Ranks

logger = logging.getLogger(__name__)

# Long enough for the ranks of a job that was just killed to be gone.
_LOCK_WAIT_SECONDS = 5
_MOVE_FILE = ".moving"
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.ENOTDIR, errno.ENOENT)

START_AFRESH = "add --resume never, which moves the earlier run aside, or give another --output_dir"

RESULT_FILE = "result.json"
MERGED_FOLDER = "merged"
BEST_FOLDER = "best"
DISCARDED = "old-best"
# What a run writes as it goes, besides the checkpoints.
RUN_FILES = (
    "qlora_dist.json",
    "run_config.yaml",
    "metrics.jsonl",
    "report.html",
    "predictions.jsonl",
    "reference.npz",
    "logs/rank-*.log",
    "runs/**/events.out.tfevents.*",
)
LAUNCH_FILE = ".launch"
# All that is built under a hidden name. The 32 digits are the mark by which the ranks find their disks.
_BUILT_HIDDEN = (
    "checkpoint-[0-9]*",
    "final",
    "[0-9a-f]" * 32,
    *(MERGED_FOLDER, BEST_FOLDER, DISCARDED, RESULT_FILE, LIST_FILE, LAUNCH_FILE, _MOVE_FILE),
    *(name for name in RUN_FILES if "/" not in name),
)


@dataclass(frozen=True)
class RunFolder:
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
    def own_share(self) -> slice:
        """Of work that the ranks on one disk can split."""
        sharers = [
            rank for rank, writer in enumerate(self.writers) if writer == self.writers[self.ranks.rank]
        ]
        return slice(sharers.index(self.ranks.rank), None, len(sharers))

    def find(self, patterns: Iterable[str]) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.path.glob(pattern)})

    def refuse_moving_inputs(self, paths: Iterable[Path]) -> None:
        """Refuse if moving `paths` would take an input away, or a folder or link on the way to one."""
        if not (doomed := {_entry(path): path for path in paths}):
            return
        # The files of a data set share their folders, so each of those is looked up once.
        ways = {
            part: flag
            for given, flag in self.inputs.items()
            for path in (given, given.resolve())
            for part in (path, *path.parents)
        }
        for part, flag in ways.items():
            if hit := doomed.get(_entry(part)):
                raise InputError(
                    f"--{flag} needs {hit}, which this run would move aside or replace.",
                    f"Give another --output_dir, or copy it out of {self.path} and give the copy as --{flag}.",
                )

    def free_name(self, label: str) -> Path:
        """The first `label-N` that is not taken."""
        names = (self.path / f"{label}-{number}" for number in itertools.count(1))
        return next(name for name in names if not os.path.lexists(name))

    def move_aside(self, paths: list[Path], label: str) -> None:
        """On the writer. Nothing is overwritten, and the next start finishes a move that a kill cut short."""
        if not self.is_writer or not paths:
            return
        self.refuse_moving_inputs(paths)
        target = self.free_name(label)
        moved = [path.relative_to(self.path).as_posix() for path in paths]
        write_atomically(self.path / _MOVE_FILE, json_bytes([target.name, moved]))
        self.finish_move()

    def finish_move(self) -> None:
        if not (self.path / _MOVE_FILE).exists():
            return
        target, names = json.loads((self.path / _MOVE_FILE).read_bytes())
        (self.path / target).mkdir(exist_ok=True)
        for name in names:
            path = self.path / name
            if os.path.lexists(path) and ".." not in Path(name).parts:
                (self.path / target / name).parent.mkdir(parents=True, exist_ok=True)
                path.rename(self.path / target / name)
        (self.path / _MOVE_FILE).unlink()
        shown = dict.fromkeys(name.partition("/")[0] for name in names if name != LIST_FILE)
        logger.warning(f"Moved {', '.join(shown)} to {self.path / target}.")


def _entry(path: Path) -> Path:
    """One spelling for a name in a folder, whatever links lead to that folder."""
    return path.parent.resolve() / path.name


@contextlib.contextmanager
def claim_folder(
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
                stack.enter_context(FileLock(path / ".lock", timeout=_LOCK_WAIT_SECONDS))
        except Timeout:
            raise InputError(
                f"Another job is writing to {path}.",
                f"Give another --output_dir, or stop that job with `touch {path / 'STOP'}`."
                f" If it is dead, this file system has no real locks: remove {path / '.lock'}.",
            ) from None
        except OSError as error:
            if error.errno not in _UNWRITABLE:
                raise
            raise InputError(
                f"Can't write to {path}: {error.strerror}.", "Give another --output_dir."
            ) from None
        if folder.is_writer:
            for leftover in folder.find(f".{name}.partial" for name in _BUILT_HIDDEN):
                remove(leftover)
            folder.finish_move()
        ranks.barrier()
        yield folder


def partial_path(target: Path) -> Path:
    """The hidden name under which `target` is built."""
    return target.with_name(f".{target.name}.partial")


@contextlib.contextmanager
def partial_folder(target: Path) -> Iterator[Path]:
    """A hidden place in which to build `target`, removed if anything fails."""
    partial = partial_path(target)
    partial.mkdir(exist_ok=True)
    try:
        yield partial
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
