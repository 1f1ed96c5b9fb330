"""A run's output folder: who writes to it, the lock against a second job, and moving an earlier run aside."""

import contextlib
import errno
import itertools
import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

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
MODEL_FILES = ("adapter_model.*", "adapter_config.json", "model.safetensors*", "model-*-of-*.safetensors")
_WITH_THE_MODEL = (
    "README.md",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
)
# Checkpoints, logs and the report stay at home: they quote the data.
PUBLISHED_FILES = (*MODEL_FILES, *_WITH_THE_MODEL, "qlora_dist.json")
# What a run writes once it has ended. Anything else in the folder is the user's.
FINAL_FILES = (*MODEL_FILES, *_WITH_THE_MODEL, "merged", RESULT_FILE)
# Besides the checkpoints.
RUN_FILES = (
    *FINAL_FILES,
    "qlora_dist.json",
    "run_config.yaml",
    "metrics.jsonl",
    "report.html",
    "logs",
    "runs",
)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    ranks: Ranks
    writers: list[int]
    """For each rank, the rank that writes to its disk. Each disk gets a copy of the run."""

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

    def move_aside(self, paths: list[Path], label: str) -> None:
        """On the writer. Nothing is overwritten, and the next start finishes a move that a kill cut short."""
        if not self.is_writer or not paths:
            return
        names = (self.path / f"{label}-{number}" for number in itertools.count(1))
        target = next(name for name in names if not name.exists())
        write_atomically(self.path / _MOVE_FILE, json_bytes([target.name, [path.name for path in paths]]))
        self.finish_move()

    def finish_move(self) -> None:
        if not (self.path / _MOVE_FILE).exists():
            return
        target, names = json.loads((self.path / _MOVE_FILE).read_bytes())
        (self.path / target).mkdir(exist_ok=True)
        for path in self.path.iterdir():
            if path.name in names:
                path.rename(self.path / target / path.name)
        (self.path / _MOVE_FILE).unlink()
        logger.warning(f"Moved {', '.join(names)} to {self.path / target}.")


@contextlib.contextmanager
def claim_folder(output_dir: str, ranks: Ranks) -> Iterator[RunFolder]:
    path = Path(output_dir).expanduser()
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            folder = RunFolder(path, ranks, first_rank_on_each_disk(path, ranks))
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
            for leftover in path.glob(".*.partial"):
                remove(leftover)
            folder.finish_move()
        ranks.barrier()
        yield folder


def partial_path(target: Path) -> Path:
    """Whatever has such a name is removed at the next start."""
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
