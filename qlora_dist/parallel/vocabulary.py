"""A frozen embedding or head whose rows are divided among ranks, and never gathered whole."""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from qlora_dist.ops import sliced_head
from qlora_dist.parallel.waits import Waits
from qlora_dist.runtime.ranks import Ranks


class ShardedTable:
    """A `Table` among the ranks that hold one copy of the model."""

    def __init__(
        self,
        read: Callable[[range], Tensor],
        shape: torch.Size,
        ranks: Ranks,
        group: dist.ProcessGroup | None,
        waits: Waits,
    ) -> None:
        """`read` gives some rows on this rank's device. `group` is None for one rank."""
        self._ranks = ranks
        self._group = group
        self._waits = waits
        self._members = dist.get_world_size(group) if group else 1
        self._member = dist.get_rank(group) if group else 0
        bounds = [shape[0] * member // self._members for member in range(self._members + 1)]
        self._ids = list(itertools.starmap(range, itertools.pairwise(bounds)))
        self.own_rows = self._ids[self._member]
        self.own = read(self.own_rows)

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        width = self.own.shape[1]
        step = max(1, sliced_head.SLICE_ELEMENTS // width)
        for owner, ids in enumerate(self._ids):
            for start in range(0, len(ids), step):
                part = ids[start : start + step]
                is_own = owner == self._member
                rows = self.own[start : start + step] if is_own else self.own.new_empty(len(part), width)
                if self._group:
                    with self._waits.timing():
                        dist.broadcast(rows, group=self._group, group_src=owner)
                yield slice(part.start, part.stop), rows

    def look_up(self, ids: Tensor) -> Tensor:
        """Each rank answers all ranks' ids with its own rows and with zeros, and takes its part of the sum."""
        if self._group is None:
            return self.own.index_select(0, ids)
        with self._waits.timing():
            return self._exchange(ids)

    def _exchange(self, ids: Tensor) -> Tensor:
        (longest,) = self._ranks.max(len(ids))
        own_ids, width = self.own_rows, self.own.shape[1]
        step = max(1, sliced_head.SLICE_ELEMENTS // (width * self._members))
        found = self.own.new_empty(longest, width)
        for asked, answers in zip(
            F.pad(ids, (0, longest - len(ids))).split(step), found.split(step), strict=True
        ):
            everyones = asked.new_empty(self._members, len(asked))
            dist.all_gather(list(everyones), asked, self._group)
            places = everyones.flatten() - own_ids.start
            within = places.clamp(0, len(own_ids) - 1)
            rows = self.own.index_select(0, within).masked_fill_((within != places)[:, None], 0)
            dist.all_reduce(rows, group=self._group)
            answers.copy_(rows.chunk(self._members)[self._member])
        return found[: len(ids)]
