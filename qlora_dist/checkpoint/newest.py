"""The newest whole checkpoint, which the ranks agree on even when each node has a disk of its own."""

import logging
from pathlib import Path

from qlora_dist.checkpoint import stored
from qlora_dist.checkpoint.folder import START_AFRESH, RunFolder, partial_folder
from qlora_dist.errors import InputError
from qlora_dist.runtime.files import replace_durably, write_durably

logger = logging.getLogger(__name__)

_ABSENT = "absent"


def newest_whole(folder: RunFolder) -> Path | None:
    """It is copied to the disks that lack it. Newer, damaged ones are moved aside."""
    ranks, own = folder.ranks, stored.list_checkpoints(folder.path)
    damaged: list[tuple[int, int, str]] = []
    for step in sorted({step for steps in ranks.gather(list(own)) for step in steps}, reverse=True):
        faults = _faults_by_disk(folder, own.get(step))
        damaged += [(writer, step, fault) for writer, fault in faults.items() if fault != _ABSENT]
        if whole := sorted(set(folder.writers) - set(faults)):
            for writer, bad_step, fault in damaged:
                disk = "" if folder.is_shared else f" on the disk of rank {writer}"
                logger.warning(f"{stored.checkpoint_name(bad_step)}{disk} is damaged: {fault}.")
            folder.move_aside([own[bad] for writer, bad, _ in damaged if writer == ranks.rank], "damaged")
            checkpoint = folder.path / stored.checkpoint_name(step)
            if faults:
                _copy_between_disks(folder, checkpoint, whole[0], needs_it=ranks.rank in faults)
            ranks.barrier()
            return checkpoint
    if damaged:
        faults_found = "; ".join(f"{stored.checkpoint_name(step)}: {fault}" for _, step, fault in damaged)
        raise InputError(
            f"No checkpoint in {folder.path} is whole ({faults_found}).",
            f"Restore one from a backup. To start afresh, {START_AFRESH}.",
        )
    return None


def _faults_by_disk(folder: RunFolder, own: Path | None) -> dict[int, str]:
    """Why a disk's copy of one checkpoint can't be used, by the disk's writer."""
    ranks = folder.ranks
    damages = ranks.gather(stored.find_damage(own, folder.own_share) if own else _ABSENT)
    faults = {folder.writers[rank]: damage for rank, damage in enumerate(damages) if damage}
    # A node may keep a checkpoint of this step from another attempt, and the ranks must start out equal.
    is_candidate = folder.is_writer and ranks.rank not in faults
    identities = ranks.gather(stored.read_manifest(own).identity if own and is_candidate else None)
    first, *others = [rank for rank, identity in enumerate(identities) if identity] or [0]
    return faults | {
        rank: f"it differs from the copy of rank {first}"
        for rank in others
        if identities[rank] != identities[first]
    }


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
            (partial / name).parent.mkdir(exist_ok=True)
            write_durably(partial / name, content)
        replace_durably(partial, checkpoint)
