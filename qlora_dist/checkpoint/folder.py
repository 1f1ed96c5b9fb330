"""A run's output folder: who writes to it, the lock against a second job, and moving an earlier run aside."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from qlora_dist.errors import InputError
from qlora_dist.runtime.disks import first_rank_on_each_disk
from qlora_dist.runtime.ranks import Ranks

logger = logging.getLogger(__name__)

# Long enough for the ranks of a job that was just killed to be gone.
_LOCK_WAIT_SECONDS = 5

MODEL_FILES = ("adapter_model.*", "adapter_config.json", "model.safetensors*", "model-*-of-*.safetensors")
# What a run writes once it has ended. Anything else in the folder is the user's.
FINAL_FILES = (
    *MODEL_FILES,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "merged",
    "result.json",
)
RUN_FILES = (
    *FINAL_FILES,
    "checkpoint-[0-9]*",
    "qlora_dist.json",
    "run_config.yaml",
    "metrics.jsonl",
    "logs",
    "runs",
)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    ranks: Ranks
    keepers: list[int]
    """For each rank, the rank that writes to its disk. Each disk gets a copy of the run."""

    @property
    def is_keeper(self) -> bool:
        return self.keepers[self.ranks.rank] == self.ranks.rank

    @property
    def is_shared(self) -> bool:
        return set(self.keepers) == {0}

    @property
    def own_share(self) -> slice:
        """Of work that the ranks on one disk can split."""
        sharers = [
            rank for rank, keeper in enumerate(self.keepers) if keeper == self.keepers[self.ranks.rank]
        ]
        return slice(sharers.index(self.ranks.rank), None, len(sharers))

    def find(self, patterns: Iterable[str]) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.path.glob(pattern)})

    def move_aside(self, paths: list[Path], label: str) -> None:
        """On the keeper. Nothing is overwritten."""
        if not self.is_keeper or not paths:
            return
        names = (self.path / f"{label}-{number}" for number in itertools.count(1))
        target = next(name for name in names if not name.exists())
        target.mkdir()
        for path in paths:
            path.rename(target / path.name)
        logger.warning(f"Moved {', '.join(path.name for path in paths)} to {target}.")


@contextlib.contextmanager
def claim_folder(output_dir: str, ranks: Ranks) -> Iterator[RunFolder]:
    path = Path(output_dir).expanduser()
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            folder = RunFolder(path, ranks, first_rank_on_each_disk(path, ranks))
            if folder.is_keeper:
                # The system releases this lock when its process ends, however it ends.
                stack.enter_context(FileLock(path / ".lock", timeout=_LOCK_WAIT_SECONDS))
        except Timeout:
            raise InputError(
                f"Another job is writing to {path}.",
                f"Give another --output_dir, or stop that job with `touch {path / 'STOP'}`.",
            ) from None
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise InputError(
                f"Can't write to {path}: {error.strerror}.", "Give another --output_dir."
            ) from None
        if folder.is_keeper:
            for leftover in path.glob(".*.partial"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        ranks.barrier()
        yield folder


@contextlib.contextmanager
def partial_folder(target: Path) -> Iterator[Path]:
    """A hidden place in which to build `target`, removed if anything fails."""
    partial = target.with_name(f".{target.name}.partial")
    partial.mkdir(exist_ok=True)
    try:
        yield partial
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
