"""Which ranks see the same folder."""

import uuid
from pathlib import Path

from qlora_dist.runtime.ranks import Ranks


def first_rank_on_each_disk(folder: Path, ranks: Ranks) -> list[int]:
    """For each rank, the lowest rank whose `folder` is the same one. Found by trying: paths prove nothing."""
    if ranks.world_size == 1:
        return [0]
    mark = folder / f".{uuid.uuid4().hex}.partial"  # Under this name the next start clears it after a kill.
    if ranks.local_rank == 0:
        mark.touch()
    names = ranks.gather(mark.name if ranks.local_rank == 0 else None)
    seen = (rank for rank, name in enumerate(names) if name and (folder / name).exists())
    firsts = ranks.gather(next(seen, ranks.rank))
    mark.unlink(missing_ok=True)
    return firsts
