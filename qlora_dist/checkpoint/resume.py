"""What an output folder already holds, and where the run goes on from."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qlora_dist.checkpoint import stored
from qlora_dist.checkpoint.folder import FINAL_FILES, MODEL_FILES, RUN_FILES, RunFolder, partial_folder
from qlora_dist.checkpoint.progress import Progress
from qlora_dist.checkpoint.record import RECORD_FILE, RunRecord, read_record
from qlora_dist.errors import InputError
from qlora_dist.parallel.strategy import Strategy
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import replace_durably, write_durably

logger = logging.getLogger(__name__)

_LAUNCH_FILE = ".launch"
_START_AFRESH = "add --resume never, which moves the earlier run aside, or give another --output_dir"


@dataclass(frozen=True)
class Earlier:
    """What came before this start. All None for a new run."""

    record: RunRecord | None = None
    checkpoint: Path | None = None
    progress: Progress | None = None
    result: dict[str, Any] | None = None
    """Of a run that has ended for good."""
    displaces_run: bool = False
    """The folder holds a run other than the one that goes on."""

    def refuse_changes(self, now: RunRecord, folder: RunFolder) -> None:
        if self.record is not None and (differences := self.record.differences(now)):
            raise InputError(
                f"{self.checkpoint or folder.path} is from a run with another result:\n  "
                + "\n  ".join(differences),
                f"To go on with it, put those back. To start afresh, {_START_AFRESH}.",
            )


def find_earlier_run(folder: RunFolder, resume: str) -> Earlier:
    """All ranks get the same answer. Only damaged checkpoints are moved at this point."""
    ranks = folder.ranks
    if resume != "auto" and any(ranks.gather(_is_restart(folder))):
        earlier = find_earlier_run(folder, "auto")
        if earlier.record is not None:
            logger.info(f"This is a restart, so --resume {resume} has been obeyed already.")
            return earlier
    if resume == "never":
        return Earlier(displaces_run=True)
    if resume != "auto":
        return _from_path(folder, Path(resume).expanduser())
    ended = [own for own in ranks.gather(_ended_run(folder) if folder.is_keeper else None) if own]
    if ended:
        return ended[0]
    if checkpoint := _newest_whole(folder):
        return _from_checkpoint(checkpoint)
    if any(ranks.gather(bool(folder.find(MODEL_FILES)) and not (folder.path / RECORD_FILE).exists())):
        raise InputError(
            f"{folder.path} holds a model that no run of ours wrote there.", f"To train, {_START_AFRESH}."
        )
    return Earlier()


def _is_restart(folder: RunFolder) -> bool:
    mark = folder.path / _LAUNCH_FILE
    return launch.may_be_restart() and mark.exists() and mark.read_text() == launch.launch_id()


def _ended_run(folder: RunFolder) -> Earlier | None:
    path, record = folder.path / "result.json", read_record(folder.path)
    result = json.loads(path.read_bytes()) if record and path.exists() else None
    return Earlier(record, result=result) if result and result["status"] != "stopped" else None


def _from_checkpoint(checkpoint: Path, *, displaces_run: bool = False) -> Earlier:
    manifest = stored.read_manifest(checkpoint)
    if not manifest.has_optimizer:
        raise InputError(
            f"{checkpoint} was saved with --save_only_model, so it has no optimizer state to resume from.",
            f"To start afresh, {_START_AFRESH}; --init_adapter starts the new run from a saved adapter.",
        )
    return Earlier(read_record(checkpoint), checkpoint, manifest.progress, displaces_run=displaces_run)


def _from_path(folder: RunFolder, checkpoint: Path) -> Earlier:
    for rank, damage in enumerate(folder.ranks.gather(stored.find_damage(checkpoint, folder.own_share))):
        if damage:
            raise InputError(
                f"--resume {checkpoint} is not a whole checkpoint for rank {rank}: {damage}.",
                "Give auto, never, or a checkpoint-STEP folder that every node can read.",
            )
    return _from_checkpoint(checkpoint, displaces_run=checkpoint.resolve().parent != folder.path.resolve())


def _newest_whole(folder: RunFolder) -> Path | None:
    """The newest checkpoint that is whole on any disk, copied to the disks that lack it."""
    ranks, own = folder.ranks, stored.list_checkpoints(folder.path)
    damaged: list[tuple[int, int, str]] = []
    for step in sorted({step for steps in ranks.gather(list(own)) for step in steps}, reverse=True):
        reports = ranks.gather(stored.find_damage(own[step], folder.own_share) if step in own else "absent")
        faults = {folder.keepers[rank]: report for rank, report in enumerate(reports) if report}
        damaged += [(keeper, step, fault) for keeper, fault in faults.items() if fault != "absent"]
        if whole := sorted(set(folder.keepers) - set(faults)):
            for keeper, bad_step, fault in damaged:
                logger.warning(
                    f"{stored.checkpoint_name(bad_step)} on the disk of rank {keeper} is damaged: {fault}."
                )
            folder.move_aside(
                [own[bad_step] for keeper, bad_step, _ in damaged if keeper == ranks.rank], "damaged"
            )
            checkpoint = folder.path / stored.checkpoint_name(step)
            if faults:
                _copy_between_disks(folder, checkpoint, whole[0], needs_it=ranks.rank in faults)
            ranks.barrier()
            return checkpoint
    if damaged:
        faults_found = "; ".join(f"{stored.checkpoint_name(step)}: {fault}" for _, step, fault in damaged)
        raise InputError(
            f"No checkpoint in {folder.path} is whole ({faults_found}).",
            f"Restore one from a backup. To start afresh, {_START_AFRESH}.",
        )
    return None


def _copy_between_disks(folder: RunFolder, checkpoint: Path, source: int, *, needs_it: bool) -> None:
    ranks = folder.ranks
    logger.info(f"Copying {checkpoint.name} from the disk of rank {source} to the nodes that lack it.")
    names = [*stored.read_manifest(checkpoint).files, stored.MANIFEST_FILE] if ranks.rank == source else []
    contents = (
        (name, ranks.broadcast((checkpoint / name).read_bytes() if ranks.rank == source else b"", source))
        for name in ranks.broadcast(names, source)
    )
    if not needs_it:
        for _ in contents:
            pass
        return
    with partial_folder(checkpoint) as partial:
        for name, content in contents:
            write_durably(partial / name, content)
        replace_durably(partial, checkpoint)


def clear_the_way(folder: RunFolder, earlier: Earlier) -> None:
    """Once the settings are known to be good: move aside whatever this start would otherwise overwrite."""
    if folder.is_keeper:
        step = earlier.progress.step if earlier.progress else 0
        later = [path for number, path in stored.list_checkpoints(folder.path).items() if number > step]
        if earlier.displaces_run:
            folder.move_aside(folder.find(RUN_FILES), "earlier-run")
        elif later or folder.find(MODEL_FILES):
            folder.move_aside(later + folder.find((*FINAL_FILES, "metrics.jsonl")), "earlier-run")
        (folder.path / "result.json").unlink(missing_ok=True)
        if launch.launch_id():
            (folder.path / _LAUNCH_FILE).write_text(launch.launch_id())
    folder.ranks.barrier()


def restore(checkpoint: Path, strategy: Strategy, trainable: Mapping[str, nn.Parameter]) -> None:
    missing = set(trainable)

    def tensors() -> Iterator[tuple[nn.Parameter, Tensor, dict[str, Tensor]]]:
        for name, weight, state in stored.read_tensors(checkpoint):
            if name not in missing or weight.shape != strategy.shape(trainable[name]):
                raise InputError(
                    f"{checkpoint} holds {name}, which this model lacks.", f"To train, {_START_AFRESH}."
                )
            missing.remove(name)
            strategy.ranks.watchdog.tick()
            yield trainable[name], weight, state

    strategy.restore(tensors())
    if missing:
        raise InputError(f"{checkpoint} lacks {min(missing)}.", f"To train, {_START_AFRESH}.")
