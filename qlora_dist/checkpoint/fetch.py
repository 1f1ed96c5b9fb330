"""Brings a run from its --remote_dir into the output folder, where it then resumes as any other."""

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qlora_dist.checkpoint.folder import (
    BEST_FOLDER,
    CHECKSUMS_FILE,
    FETCHED_FOLDER,
    MERGED_FOLDER,
    MODEL_FILES,
    RESULT_FILE,
    RUN_FILES,
    RunFolder,
    find_damage_to_model,
    model_files,
    staging_folder,
)
from qlora_dist.checkpoint.format import (
    RUN_RECORD_FILE,
    RunRecord,
    find_checkpoint_damage,
    list_checkpoints,
    read_run_record,
)
from qlora_dist.checkpoint.resume import RUN_LENGTH_FLAGS, read_finished_run
from qlora_dist.checkpoint.write import read_best_step
from qlora_dist.errors import InputError
from qlora_dist.remote.snapshots import SNAPSHOTS_FOLDER, Catalog, Snapshot, download_snapshot, list_jobs
from qlora_dist.remote.store import Store
from qlora_dist.result import METRICS_FILE, STATUSES_WITHOUT_MODEL
from qlora_dist.runtime.files import remove, replace_durably

logger = logging.getLogger(__name__)


class Position(NamedTuple):
    """How far a copy of a run has come. The greater is the one to go on from."""

    step: int = 0
    has_ended: bool = False


@dataclass(frozen=True)
class LocalRun:
    """What one disk holds of a run."""

    position: Position
    record: RunRecord | None
    has_foreign_model: bool

    @classmethod
    def read(cls, folder: Path) -> "LocalRun":
        """Only what is whole counts, so that the store makes up for a damaged disk."""
        newest_first = reversed(list_checkpoints(folder).items())
        step, checkpoint = next((it for it in newest_first if not find_checkpoint_damage(it[1])), (0, None))
        position, record = Position(step), read_run_record(checkpoint) if checkpoint else None
        if (ended := read_finished_run(folder)) and (result := ended.result):
            record = ended.record
            if result["status"] in STATUSES_WITHOUT_MODEL or not find_damage_to_model(
                folder, result["steps"]
            ):
                position = Position(result["steps"], has_ended=True)
        has_model = any(any(folder.glob(pattern)) for pattern in MODEL_FILES)
        return cls(position, record, has_model and not (folder / RUN_RECORD_FILE).exists())


def refuse_foreign_files(store: Store) -> None:
    """Refuses a URL that no job of ours has used, and that holds a model or a run."""
    if list_jobs(store, SNAPSHOTS_FOLDER):
        return
    names = store.names_in("")
    patterns = (*MODEL_FILES, RUN_RECORD_FILE, RESULT_FILE, METRICS_FILE, "checkpoint-[0-9]*")
    if taken := next((name for name in names if any(map(Path(name).match, patterns))), None):
        raise InputError(
            f"{store.url} holds {taken}, which no --remote_dir of ours put there.",
            "Give another --remote_dir. If that is a copy of a run's folder, download it as --output_dir to go on.",
        )


def download_if_ahead(store: Store, catalog: Catalog, disks: list[LocalRun], staging: Path) -> bool:
    """Downloads the newest intact snapshot, unless a disk has come as far. Damaged ones leave the catalog."""
    local = max(disks, key=lambda it: it.position)
    faults = [f"the index of {name} is damaged" for name in catalog.unreadable]
    for fault in faults:
        logger.warning(f"In {store.url}, {fault}.")
    candidates = [it for it in catalog.current if it.has_progress]
    for snapshot in candidates:
        damage = download_snapshot(store, snapshot, [RUN_RECORD_FILE], staging)
        if not damage:
            _refuse_two_runs(disks, read_run_record(staging), store.url)
            if Position(snapshot.step, bool(snapshot.result_digest)) <= local.position:
                return False
            logger.info(f"Fetching {_label(snapshot)} from {store.url}")
            damage = download_snapshot(store, snapshot, _names_to_resume(snapshot), staging)
        if not damage:
            catalog.verified.add(snapshot.name)
            return True
        faults.append(f"{_label(snapshot)}: {damage}")
        logger.warning(f"In {store.url}, {_label(snapshot)} is damaged: {damage}.")
        catalog.whole.remove(snapshot)
        remove(staging)
    if faults and local.position == Position() and (candidates or not catalog.whole):
        raise InputError(
            f"No checkpoint in {store.url} is whole ({'; '.join(faults)}).",
            "Restore one from a backup. To start afresh, add --resume never, or give another --remote_dir.",
        )
    if candidates or not catalog.whole or local.position != Position():
        return False
    # It has no checkpoint. As in a folder, it is still a run, and not to be replaced, once it has logged an update.
    is_intact = not download_snapshot(store, catalog.whole[0], [RUN_RECORD_FILE], staging)
    return (
        is_intact and bool(store.size(METRICS_FILE)) and store.download(METRICS_FILE, staging / METRICS_FILE)
    )


def _names_to_resume(snapshot: Snapshot) -> list[str]:
    return [name for name in snapshot.files if snapshot.result_digest or name != RESULT_FILE]


def _label(snapshot: Snapshot) -> str:
    return "the finished run" if snapshot.result_digest else str(snapshot.checkpoint)


def _refuse_two_runs(disks: list[LocalRun], remote: RunRecord | None, url: str) -> None:
    lengths = tuple(f"--{name} " for name in RUN_LENGTH_FLAGS)
    for record in filter(None, (disk.record for disk in disks)):
        if remote and (lines := [it for it in remote.differences(record) if not it.startswith(lengths)]):
            raise InputError(
                f"{url} holds another run than --output_dir does. From the one to the other:\n  "
                + "\n  ".join(lines),
                "To go on with the run in --output_dir, give another --remote_dir; with the other, a new --output_dir.",
            )


def fetch_run(folder: RunFolder, store: Store | None, catalog: Catalog | None) -> list[str]:
    """Puts the store's run into rank 0's folder if it is ahead of every disk, and returns the names of its parts.

    All ranks call this, and rank 0 gives the store. The resume copies the checkpoint to the other disks.
    """
    ranks = folder.ranks
    if not ranks.broadcast(bool(catalog and (catalog.whole or catalog.unreadable))):
        return []
    disks = list(filter(None, ranks.gather(LocalRun.read(folder.path) if folder.is_writer else None)))
    if any(disk.has_foreign_model for disk in disks):
        return []  # The resume refuses that folder.
    with contextlib.ExitStack() as stack:
        parts: list[Path] = []
        if store and catalog:
            staging = stack.enter_context(staging_folder(folder.path / FETCHED_FOLDER))
            stack.callback(remove, staging)
            parts = sorted(staging.iterdir()) if download_if_ahead(store, catalog, disks, staging) else []
        names = ranks.broadcast([part.name for part in parts])
        if names and folder.is_writer:
            _move_earlier_result_aside(folder)
        if parts:
            _move_into_place(parts, folder)
    ranks.barrier()
    return names


def _move_earlier_result_aside(folder: RunFolder) -> None:
    """A disk may hold the end of a run that has since been extended, or a damaged model."""
    if (folder.path / RUN_RECORD_FILE).exists():
        if model := model_files(folder.path):
            folder.move_aside(
                [*model, *folder.find([CHECKSUMS_FILE, RESULT_FILE, MERGED_FOLDER])], "earlier-run"
            )
        (folder.path / RESULT_FILE).unlink(missing_ok=True)


def _move_into_place(parts: list[Path], folder: RunFolder) -> None:
    """The record goes first, the checkpoint after what it needs, and the result last: a kill leaves no half run."""
    is_own_folder = (folder.path / RUN_RECORD_FILE).exists()
    taken = []
    for target in (folder.path / part.name for part in parts):
        if target.name.startswith(f".{BEST_FOLDER}-") and read_best_step(target) is not None:
            remove(target)
        elif os.path.lexists(target) and not (is_own_folder and target.name in RUN_FILES):
            taken.append(target)
    folder.move_aside(taken, "replaced")

    def order(part: Path) -> tuple[bool, bool, bool]:
        return part.name == RESULT_FILE, part.name.startswith("checkpoint-"), part.name != RUN_RECORD_FILE

    for part in sorted(parts, key=order):
        replace_durably(part, folder.path / part.name)
